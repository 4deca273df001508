"""Tensors during lowering: strided views of buffers that have no address yet.

Offsets and strides are in bytes. Slicing, transposing and broadcasting only make new views, and so
cost nothing when the plan runs. Sizes, strides and offsets may be symbolic (`core.symbolic`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlrt_ops.core import symbolic
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.slice_bounds import positions_of
from mlrt_ops.core.symbolic import any_symbolic, is_symbolic, nominal, same

Sizes: TypeAlias = tuple[int, ...]
Margins: TypeAlias = Sequence[tuple[int, int]]  # The padding before and after each axis.


class Progression(NamedTuple):
    """The values that an integer takes in the trips of a loop: `start + step * trip`."""

    start: int
    step: int
    trips: int

    @property
    def last(self) -> int:
        return self.start + self.step * (self.trips - 1)


class Buffer:
    """A block of memory: a constant, an operand or result of the region, or a temporary."""

    __slots__ = (
        "size",
        "constant",
        "elements",
        "progression",
        "repeat",
        "slot",
        "loop_carried",
        "pack",
        "pack_key",
        "row_length",
        "overread",
        "update",
        "prefix",
    )

    def __init__(self, size: int) -> None:
        self.size = size
        # Offsets count from this array's first element. It is symbolic if it follows from sizes.
        self.constant: Array | None = None
        self.elements: Sizes | None = None  # Those of a small, symbolic constant of integers.
        self.progression: Progression | None = None  # Set for a loop's counter, and the like.
        self.repeat: Any = None  # See `repeats`.
        self.slot: int | None = None  # The position among the region's operands, then results.

        # The rest are the back end's notes, which lowering rules never read.
        self.loop_carried = False  # The contents must survive from one trip of a loop to the next.
        # If set, the contents are `pack()`, a rearrangement of `constant`. All buffers with the
        # same `pack_key` share one packed copy.
        self.pack: Callable[[], Array] | None = None
        self.pack_key: Hashable = None
        self.row_length = 0  # In elements, if a single command writes the whole buffer.
        self.overread = False  # A microkernel reads a little past the end, so pad the buffer.
        self.update: Any = None  # Set if the contents are another tensor with a part replaced.
        self.prefix: Any = None  # Set if the contents are another tensor with more appended.

    @property
    def is_temporary(self) -> bool:
        return self.constant is None and self.slot is None


def dense_strides(shape: Sequence[int], itemsize: int) -> Sizes:
    """The strides of a C-contiguous array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])


def coalesce_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) axes that visit the same addresses in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if same(size, 1):
            continue
        if axes and same(axes[-1][1], size * stride):
            axes[-1] = (axes[-1][0] * size, stride)
        else:
            axes.append((size, stride))
    return axes


class View:
    """A strided tensor in a `Buffer`. A view is never changed once it is made.

    Inside a loop, the view starts `trip_stride` bytes further on with each trip.
    """

    __slots__ = ("buffer", "offset", "dtype", "shape", "strides", "trip_stride")

    def __init__(
        self,
        buffer: Buffer,
        offset: int,
        dtype: DType,
        shape: Sizes,
        strides: Sizes,
        trip_stride: int = 0,
    ) -> None:
        self.buffer, self.offset, self.dtype = buffer, offset, dtype
        self.shape, self.strides, self.trip_stride = shape, strides, trip_stride

    @staticmethod
    def new(dtype: DType, shape: Sizes, order: Sequence[int] | None = None) -> View:
        """A dense view of a new temporary. `order` lists the axes in memory, outermost first."""
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= shape[axis]
        return View(Buffer(step), 0, dtype, shape, tuple(strides))

    @staticmethod
    def of(constant: Any) -> View:
        """A view of a constant array or scalar."""
        array = np.asarray(constant)
        buffer = Buffer(array.nbytes)
        buffer.constant = array
        return View(buffer, 0, array.dtype, array.shape, array.strides)

    @staticmethod
    def of_derived(array: Array, dtype: DType, shape: Sizes) -> View:
        """A view of a C-contiguous array that may be symbolic, and has this dtype and shape."""
        view = View.new(dtype, shape)
        view.buffer.constant = array
        return view

    @staticmethod
    def of_integers(elements: Sequence[int], dtype: DType, shape: Sizes) -> View:
        """A view of a few integers, which may be symbolic."""
        array = symbolic.derive(_integer_array, dtype, shape, *elements)
        view = View.of_derived(array, dtype, shape)
        view.buffer.elements = tuple(elements)
        return view

    @staticmethod
    def zero(dtype: DType) -> View:
        return View.of(np.zeros((), dtype))

    @staticmethod
    def operand(slot: int, dtype: DType, shape: Sizes, strides: Sizes) -> View:
        """A view of the region's operand at position `slot`."""
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        buffer.slot = slot
        return View(buffer, 0, dtype, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_known(self) -> bool:
        """Whether the elements follow from constants and sizes, and so are known before a run.

        Those of a packed buffer are not: its `constant` is only what they will be made from.
        """
        buffer = self.buffer
        return buffer.constant is not None and buffer.pack is None and same(self.trip_stride, 0)

    @property
    def is_constant(self) -> bool:
        """Whether the view is known, and the same for every shape that the plan serves."""
        return self.is_known and not (is_symbolic(self.buffer.constant) or self.has_symbolic_layout)

    @property
    def has_symbolic_layout(self) -> bool:
        return is_symbolic(self.offset) or any_symbolic(self.shape) or any_symbolic(self.strides)

    @property
    def is_contiguous(self) -> bool:
        axes = coalesce_axes(self.shape, self.strides)
        return not axes or (len(axes) == 1 and same(axes[0][1], self.dtype.itemsize))

    @property
    def has_strided_rows(self) -> bool:
        """Whether the last axis may have several elements, which are not adjacent in memory."""
        return bool(self.shape) and not (
            same(self.strides[-1], self.dtype.itemsize) or same(self.shape[-1], 1)
        )

    @property
    def order(self) -> list[int]:
        """The axes in memory order, outermost first. Axes of size 1 keep their positions."""
        is_long = [is_symbolic(size) or size > 1 for size in self.shape]
        long_axes = [axis for axis, long in enumerate(is_long) if long]
        by_stride = iter(sorted(long_axes, key=lambda axis: -abs(nominal(self.strides[axis]))))
        return [next(by_stride) if long else axis for axis, long in enumerate(is_long)]

    @property
    def value(self) -> Array:
        """The elements of a known view. Unless it is constant, the array is symbolic."""
        base = self.buffer.constant
        assert base is not None and self.buffer.pack is None
        if is_symbolic(base) or self.has_symbolic_layout:
            layout = (self.offset, *self.shape, *self.strides)
            identity = base.key if is_symbolic(base) else id(base)  # type: ignore[attr-defined]
            key = ("value", identity, self.dtype, *symbolic.key_of(layout))
            # At the nominal sizes, a symbolic layout might not fit the buffer.
            compute = symbolic.defer if self.has_symbolic_layout else symbolic.derive
            return compute(_value_of, base, self.dtype, *layout, key=key)
        is_whole = (self.dtype, self.shape, self.strides) == (base.dtype, base.shape, base.strides)
        return base if is_whole and not self.offset else self.as_array(base)

    @property
    def integers(self) -> Sizes:
        """The elements of a known view of a few integers, in C order. They may be symbolic."""
        if self.is_constant:
            return tuple(self.value.ravel().tolist())
        elements = self.buffer.elements
        if elements is None or self.has_symbolic_layout or self.dtype.kind == "b":
            return tuple(symbolic.unpack(symbolic.derive(_listed, self.value)))
        positions = self.as_array(np.arange(len(elements)).astype(self.dtype))
        return tuple(elements[position] for position in positions.ravel().tolist())

    def is_same_as(self, other: View) -> bool:
        """Whether the two are the same elements of one buffer, whatever the sizes."""
        mine, theirs = ((x.offset, x.trip_stride, *x.shape, *x.strides) for x in (self, other))
        is_alike = self.buffer is other.buffer and self.dtype == other.dtype
        return is_alike and len(mine) == len(theirs) and symbolic.all_same(mine, theirs)

    def simplified(self) -> View:
        """The same view, whose symbolic sizes take in what the guards so far have shown."""
        if not self.has_symbolic_layout:
            return self
        shape, strides = (tuple(map(symbolic.simplify, x)) for x in (self.shape, self.strides))
        offset = symbolic.simplify(self.offset)
        return View(self.buffer, offset, self.dtype, shape, strides, self.trip_stride)

    def concrete(self) -> View:
        """The view for each shape in turn: a symbolic value if the view has any symbols.

        Its buffer is a copy that has only a slot or a constant, and holds on to no symbol.
        """
        buffer = self.buffer
        layout = (self.offset, *self.shape, *self.strides)
        return symbolic.defer(_view_of, buffer.constant, buffer.slot, self.dtype, *layout)

    def as_array(self, memory: Array, start: int = 0) -> Array:
        """The view as an array, if its buffer begins `start` bytes after `memory[0, ..., 0]`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if memory.flags.c_contiguous:
            raw = memory.reshape(-1).view(np.uint8)
            return np.ndarray(self.shape, self.dtype, raw, start + self.offset, self.strides)
        address = memory.__array_interface__["data"][0] + start + self.offset
        return np.asarray(_ArrayInterface(memory, address, self)).view(self.dtype)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        """Any other view of the buffer, which starts `skip` bytes after this one."""
        offset = self.offset + skip
        return View(self.buffer, offset, self.dtype, tuple(shape), tuple(strides), self.trip_stride)

    def reinterpret(self, dtype: DType) -> View:
        """The same bits as another dtype of the same size."""
        return View(self.buffer, self.offset, dtype, self.shape, self.strides, self.trip_stride)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.as_strided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def broadcast(self, shape: Sequence[int]) -> View:
        """The view in a broadcast shape. Axes that had size 1 get a stride of 0."""
        added = len(shape) - len(self.shape)
        strides = [0] * added
        for size, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True):
            is_kept = size is wanted and is_symbolic(size)  # It needs no guard against being 1.
            strides.append(stride if is_kept or size > 1 else 0)
        return self.as_strided(shape, strides)

    def index(self, axis: int, key: slice | int | Progression) -> View:
        """Indexes one axis as NumPy would. Any key but a slice drops the axis, and is in range."""
        shape, strides = list(self.shape), list(self.strides)
        stride = strides[axis]
        if isinstance(key, slice):
            start, step, shape[axis] = positions_of(shape[axis], key)
            if not is_symbolic(shape[axis]) and shape[axis] <= 1:
                # A step that is never taken may be too large for 64 bits.
                return self.as_strided(shape, strides, start * stride if shape[axis] else 0)
            strides[axis] = stride * step
            return self.as_strided(shape, strides, start * stride)
        start, step = key[:2] if isinstance(key, Progression) else (key, 0)
        start += shape[axis] if start < 0 else 0
        del shape[axis], strides[axis]
        result = self.as_strided(shape, strides, start * stride)
        result.trip_stride += step * stride
        return result

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        """Slices one axis at positions that are in range, which takes no guards."""
        shape, strides = list(self.shape), list(self.strides)
        skip = start * strides[axis]
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.as_strided(shape, strides, skip)

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if that may need a copy."""
        axes, strides = coalesce_axes(self.shape, self.strides), []
        remaining: int | None = 1
        step = self.dtype.itemsize
        for size in reversed(shape):
            if axes and same(remaining, 1) and not same(size, 1):
                remaining, step = axes.pop()
            # All the sizes that are left have to lie in the outermost axis.
            if axes and (remaining := symbolic.quotient(remaining or 0, size)) is None:
                return None
            strides.append(step)
            step *= size
        return self.as_strided(shape, strides[::-1])

    def split_margins(self, margins: Margins) -> tuple[View, list[View]]:
        """The interior of a padded tensor, and disjoint views that cover its margins."""
        interior, borders = self, []
        for axis in self.order:
            before, after = margins[axis]
            end = self.shape[axis] - after
            if not same(before, 0):
                borders.append(interior.narrow(axis, 0, before))
            if not same(after, 0):
                borders.append(interior.narrow(axis, end, after))
            interior = interior.narrow(axis, before, end - before)
        return interior, borders


def _integer_array(dtype: DType, shape: Sizes, *elements: int) -> Array:
    return np.array(elements, dtype).reshape(shape)


def _listed(array: Array) -> list[int]:
    return list(map(int, array.flat))


def _view_of(constant: Array | None, slot: int | None, dtype: DType, *layout: int) -> View:
    """The view whose `layout` is an offset, a shape and strides, in a new buffer."""
    rank = len(layout) // 2
    shape, strides = layout[1 : 1 + rank], layout[1 + rank :]
    buffer = Buffer(math.prod(shape) * dtype.itemsize)
    buffer.constant, buffer.slot = constant, slot
    return View(buffer, layout[0], dtype, shape, strides)


def _value_of(constant: Array, dtype: DType, *layout: int) -> Array:
    return _view_of(constant, None, dtype, *layout).value


class _ArrayInterface:
    """Presents a view of non-contiguous memory to NumPy, and keeps the memory's owner alive."""

    def __init__(self, owner: Array, address: int, view: View) -> None:
        self.owner = owner
        opaque = f"|V{view.dtype.itemsize}"
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": opaque,
            "descr": [("", opaque)],  # The default, but NumPy 2.1 crashes without it.
            "shape": view.shape,
            "strides": view.strides,
        }
