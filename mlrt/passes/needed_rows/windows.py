"""Windows: the rows that are needed along an axis, and those that a selection reads."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, TypeAlias

import attrs

from mlrt.ir.graph import Location, Op
from mlrt_ops.core.axis_maps import ConstantKey, KernelUse
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

# Saving less than the rest of an axis does not pay for the strided reads.
_MAX_SHARE = 0.75
_TO_THE_END = 2**31 - 1  # Exporters write an open bound as this number, or a larger one.


@attrs.frozen
class Window:
    """The rows `start:stop` of an axis, cut short as a Python slice is if the axis is too short.

    Both bounds count from the front, or else `start` is negative and both count from the end. A
    `stop` of 0 is then the end itself.
    """

    start: int
    stop: int
    # For a single index, which fails unless its row exists: the place that the error names.
    required_by: Location | None = attrs.field(default=None, eq=lambda place: place is None)
    # If a reshape has merged the axis with its neighbours: the sizes (outer, own, inner).
    merged: tuple[Dim, Dim, Dim] | None = None

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_anchored(self) -> bool:
        """Whether it touches an end of the axis. It then also holds the one row of a broadcast."""
        return 0 in (self.start, self.stop)

    @property
    def key(self) -> tuple[Any, ...]:
        """The parts of a NumPy key that take the window from its axis, and keep the axis."""
        if self.required_by is not None:
            return self.start, None
        return (slice(self.start or None, self.stop or None),)

    def fits(self, size: Dim) -> bool:
        """Whether an axis of `size` may hold all its rows."""
        return not isinstance(size, int) or (-size <= self.start and self.stop <= size)

    def count(self, size: Dim) -> int | None:
        """The number of its rows on an axis of `size`, or None if only a run can tell."""
        return self.length if self.required_by is not None or isinstance(size, int) else None

    def from_front(self, size: int) -> Window:
        """The same rows of an axis of `size`, counted from the front."""
        shift = size if self.start < 0 else 0
        return attrs.evolve(self, start=self.start + shift, stop=self.stop + shift)

    def within(self, outer: Window, size: Dim) -> Window:
        """This window's place in `outer`, which is its union with others on an axis of `size`."""
        if not isinstance(size, int):
            return self  # `outer` is anchored at the end from which this one counts.
        inner, shift = self.from_front(size), outer.from_front(size).start
        return attrs.evolve(inner, start=inner.start - shift, stop=inner.stop - shift)


Windows: TypeAlias = dict[int, Window]  # By axis. All of any other axis is needed.


def union(a: Windows, b: Windows, shape: tuple[Dim, ...]) -> Windows:
    """Windows that cover both `a` and `b`, on a tensor of `shape`."""
    covers = {axis: _cover(a[axis], b[axis], shape[axis]) for axis in a if axis in b}
    return {axis: window for axis, window in covers.items() if window is not None}


def _cover(a: Window, b: Window, size: Dim) -> Window | None:
    if a == b:
        return a
    if a.merged or b.merged:
        return None
    if isinstance(size, int):
        a, b = a.from_front(size), b.from_front(size)
        return _if_small(Window(min(a.start, b.start), max(a.stop, b.stop)), size)
    # An anchored window moves no row, so an index that is out of range fails as it was written.
    if a.start < 0 and b.start < 0:
        return Window(min(a.start, b.start), 0)
    return Window(0, max(a.stop, b.stop)) if min(a.start, b.start) >= 0 else None


def _if_small(window: Window, size: Dim) -> Window | None:
    is_large = isinstance(size, int) and window.length > size * _MAX_SHARE
    return None if is_large or window.length <= 0 else window


def _window_of(part: int | slice | tuple[int, ...], size: Dim, location: Location) -> Window | None:
    """The range of an axis of `size` that one index reads, or None if that saves too little."""
    if isinstance(part, slice):
        return _slice_window(part, size)
    if isinstance(part, int):
        window = Window(part, part + 1, location)
    elif min(part) < 0 <= max(part):
        return None
    else:  # An anchored window, so that the indices stay as they are.
        window = Window(min(part), 0) if min(part) < 0 else Window(0, max(part) + 1)
    return _if_small(window, size) if window.fits(size) else None


def _slice_window(part: slice, size: Dim) -> Window | None:
    if part.step is not None and part.step < 0:
        return None
    start, stop = part.start or 0, part.stop
    if isinstance(size, int):
        first, end, _ = part.indices(size)
        shift = size if start < 0 and first else 0
        return _if_small(Window(first - shift, end - shift), size)
    if stop is not None and stop >= _TO_THE_END:
        stop = None
    if -_TO_THE_END < start < 0 and (stop is None or stop < 0):
        return _if_small(Window(start, stop or 0), size)
    return _if_small(Window(start, stop), size) if start >= 0 and stop is not None else None


def kernel_use(op: Op) -> KernelUse | None:
    """What an axis rule needs to know of `op`. None unless it is a kernel on ranked tensors."""
    kernel = op.definition
    if not isinstance(kernel, Kernel) or not kernel.builtin or len(op.results) != 1:
        return None
    operands, result = op.operand_types, op.results[0].type
    if not isinstance(result, TensorType) or not all(isinstance(x, TensorType) for x in operands):
        return None
    data, attributes = kernel.resolve(operands, op.attributes)
    return KernelUse(data, attributes, result, [value.constant for value in op.operands])  # type: ignore[arg-type]


@attrs.frozen
class Selection:
    """An op that is `x[key]`, for a key of constant indices, slices and new axes."""

    key: ConstantKey
    windows: Windows  # What it reads of `x`.

    @property
    def has_arrays(self) -> bool:
        """Whether the key has index arrays. The op then selects from its windows as it is."""
        return any(isinstance(part, tuple) for part in self.key)

    def key_within(self, passed_on: Container[int]) -> list[Any]:
        """The key that selects the same from `x` once that is cut to the windows.

        The op selects all of each axis in `passed_on`, though perhaps by the size that it had.
        """
        key, axes = list(self.key), (at for at, part in enumerate(self.key) if part is not None)
        for axis, position in enumerate(axes):
            part = key[position]
            if axis in self.windows and isinstance(part, int):
                key[position] = 0
            elif isinstance(part, slice) and (axis in self.windows or axis in passed_on):
                key[position] = slice(None, None, None if part.step == 1 else part.step)
        return key


def selection_of(op: Op) -> Selection | None:
    """`op` as a selection from its first operand, if it is one."""
    rule = op.definition.constant_key if isinstance(op.definition, Kernel) else None
    if rule is None or op.fixed_cost or (use := kernel_use(op)) is None:
        return None
    if (key := rule(use)) is None:
        return None
    parts = [part for part in key if part is not None]
    has_arrays = any(isinstance(part, tuple) for part in parts)
    windows = {
        axis: _window_of(part, use.operands[0].shape[axis], op.location)
        for axis, part in enumerate(parts)
        if isinstance(part, tuple) or not has_arrays
    }
    return Selection(key, {axis: window for axis, window in windows.items() if window})
