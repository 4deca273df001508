"""How a window slides over a (batch, channel, spatial...) tensor, for convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.attributes import INTS, one_of
from mlrt_ops.core.bounded_cache import LayoutCache
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.symbolic import is_symbolic, maximum
from mlrt_ops.core.types import RuleError, Type

WINDOW = {  # The attributes that every sliding-window kernel takes.
    "strides": INTS(None),
    "dilations": INTS(None),
    "pads": INTS(None),  # Before each axis, and then after each.
    "padding": one_of("explicit", "same_upper", "same_lower"),
}


@attrs.frozen
class Axis:
    """The geometry of a sliding window along one spatial axis. A *tap* is an element it reads."""

    taps: int  # The number of elements that a window reads.
    stride: int
    dilation: int
    before: int  # The explicit padding at each end.
    after: int
    padding: str  # The `padding` attribute. Unless it is "explicit", `margins` computes the sizes.
    ceil_mode: bool  # Whether the number of windows is rounded up.

    @property
    def span(self) -> int:
        """The distance from a window's first tap to its last, both included."""
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: Dim) -> Dim:
        """The number of windows along an axis of `size`."""
        if self.padding != "explicit":
            slack = size - 1
        else:
            slack = size + (self.before + self.after - self.span)
        if not isinstance(slack, int) or not isinstance(size, int):
            return slack + 1 if self.stride == 1 and not self.ceil_mode else UNKNOWN
        if self.padding != "explicit":
            return slack // self.stride + 1
        count = (slack + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if count < min(1, size):
            raise RuleError(
                f"a window of {self.span} does not fit a padded size of {slack + self.span}"
            )
        # Rounding up never adds a window that starts beyond the input.
        return count - (self.ceil_mode and (count - 1) * self.stride >= size + self.before)

    def margins(self, size: int) -> tuple[int, int]:
        """The padding before and after an axis of `size` that keeps every window in bounds."""
        count = self.count(size)
        assert isinstance(count, int)
        needed = (count - 1) * self.stride + self.span - size
        if self.padding == "explicit":
            if is_symbolic(needed) and not self.ceil_mode:
                return self.before, self.after  # This may be more than enough, but never varies.
            return self.before, maximum(0, needed - self.before)
        needed = maximum(0, needed) if self.span > 1 else 0
        before = needed // 2 if self.padding == "same_upper" else needed - needed // 2
        return before, needed - before


def axes_of(
    x: Shape,
    window: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    padding: str,
    ceil_mode: bool = False,
) -> list[Axis]:
    """The `Axis` for each spatial axis of shape `x`. `window` has the taps along each."""
    rank = len(window)
    if rank < 1 or len(x) != rank + 2:
        raise RuleError(f"a window of {list(window)} needs {rank + 2} dimensions, got {list(x)}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise RuleError(f"needs {rank} strides, {rank} dilations and {2 * rank} pads")
    if min(*window, *strides, *dilations) < 1 or min(pads) < 0:
        raise RuleError("windows, strides and dilations must be positive, and pads not negative")
    per_axis = zip(window, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Axis(*numbers, padding, ceil_mode) for numbers in per_axis]


def transposed_axes(
    x: Shape,
    taps: Sequence[int],
    output_padding: Sequence[int] | None,
    size: Shape | None,
    **window: Any,
) -> tuple[list[Axis], list[Any], list[Any]]:
    """The geometry of a transposed convolution of shape `x`.

    Returns, for the spatial axes: their `Axis`, how much is cropped from the start of each, and the
    result's sizes.
    """
    axes = axes_of(x, taps, **window)
    extras = output_padding or (0,) * len(axes)
    if len(extras) != len(axes) or min(extras) < 0 or (size and len(size) != len(axes)):
        raise RuleError(f"needs {len(axes)} sizes, and as many output paddings, none negative")
    before, sizes = [], []
    for index, (axis, count, extra) in enumerate(zip(axes, x[2:], extras, strict=True)):
        uncropped = (count - 1) * axis.stride + axis.span + extra
        explicit = axis.padding == "explicit"
        length: Dim = uncropped - axis.before - axis.after if explicit else count * axis.stride
        sizes.append(length := size[index] if size else length)
        if isinstance(length, int) and length < 0:
            raise RuleError(f"spatial axis {index} of the result would have size {length}")
        excess = uncropped - length
        if explicit or not isinstance(excess, int):
            before.append(axis.before)
        else:
            before.append(maximum(0, (excess + (axis.padding == "same_lower")) // 2))
    return axes, before, sizes


def window_sizes(x: Sequence[int], axes: Sequence[Axis], count_padding: bool) -> Iterator[Array]:
    """Yield, for each spatial axis, the number of taps that each window's average divides by."""
    for axis, size in zip(axes, x[2:], strict=True):
        before, after = axis.margins(size)
        # What `ceil_mode` adds beyond the padding never counts.
        after = axis.after if axis.padding == "explicit" else after
        low, high = (-before, size + after) if count_padding else (0, size)
        count: Any = axis.count(size)
        starts = np.arange(count) * axis.stride - before
        first, last = (
            np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (low, high)
        )
        yield last - first


def window_viewer(x: Array, axes: Sequence[Axis], fill: Any) -> Callable[[Array], Array]:
    """A function that pads an array with `fill` and views it as windows.

    The function takes arrays with the shape and dtype of `x`. The view is
    (batch, channel, taps..., windows...).
    """
    sizes, dtype = x.shape[2:], x.dtype
    padded_shape, interior = x.shape[:2], [slice(None), slice(None)]
    for axis, size in zip(axes, sizes, strict=True):
        before, after = axis.margins(size)
        padded_shape += (before + size + after,)
        interior.append(slice(before, before + size))
    interior_key = tuple(interior)
    byte_strides = [
        dtype.itemsize * math.prod(padded_shape[index + 1 :]) for index in range(x.ndim)
    ]
    spatial = list(zip(axes, byte_strides[2:], strict=True))
    shape: Any = (*x.shape[:2], *(axis.taps for axis in axes), *map(Axis.count, axes, sizes))
    # A dilation or a stride that is never used may be too large for NumPy, so both are limited.
    tap_strides = (axis.dilation * step if axis.taps > 1 else 0 for axis, step in spatial)
    window_strides = (min(axis.stride, max(padded_shape)) * step for axis, step in spatial)
    strides = (*byte_strides[:2], *tap_strides, *window_strides)

    def view(x: Array) -> Array:
        if padded_shape == x.shape:
            padded = np.ascontiguousarray(x)
        else:
            padded = np.full(padded_shape, fill, dtype) if fill else np.zeros(padded_shape, dtype)
            padded[interior_key] = x
        if not padded.size:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, padded, 0, strides)

    return view


@attrs.frozen
class Planner:
    """Supplies `run` and `prepare` for a kernel that first computes its window geometry.

    `plan(*operands, **attributes)` computes the geometry, which can take longer than the arithmetic
    on a small input. It returns a function that computes the result from any operands of the same
    layout.
    """

    plan: Callable[..., Callable[..., Array]]

    def run(self, *operands: Array, **attributes: Any) -> Array:
        return self.plan(*operands, **attributes)(*operands)

    def prepare(self, *types: Type, **attributes: Any) -> Callable[..., Array]:
        """Return a version of `run` that caches the geometry for each layout of its operands."""
        plans = LayoutCache(functools.partial(self.plan, **attributes))
        return lambda *operands: plans.get(operands)(*operands)
