"""Lowers convolution and pooling. Both put the channels innermost, and leave their results so.

What a window sees along a line of such an image is one run of memory, so a convolution is a
matrix product whose rows are never unfolded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis, axes_of
from mlrt_ops.cpu import gemm, winograd
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.elementwise import compute, copy
from mlrt_ops.cpu.gemm import FEW_COLUMNS, I16, I32, Terms, combine, in_panels, routine_for
from mlrt_ops.cpu.microkernels import Combining
from mlrt_ops.kernels.conv import spread
from mlrt_ops.kernels.pool import window_sizes
from mlrt_ops.lowering.data_movement import surround, zero
from mlrt_ops.lowering.views import Sizes, View

_MOST_RUNS, _MOST_PHASES = 1 << 14, 64
_EXACT_TAPS = 2**24 // 255**2  # Products of bytes add up exactly in float32 this far.


def channels_last(x: View) -> View:
    return x.transpose([0, *range(2, len(x.shape)), 1])


def channels_first(x: View) -> View:
    return x.transpose([0, -1, *range(1, len(x.shape) - 1)])


def padded(
    draft: CommandList,
    x: View,
    margins: Sequence[tuple[int, int]],
    fill: Any,
    write: Callable[[View, View], object] | None = None,
) -> View:
    """A new image, with channels last like `x`, of the dtype of `fill`."""
    margins = [(0, 0), *margins, (0, 0)]
    shape = tuple(size + sum(each) for size, each in zip(x.shape, margins, strict=True))

    def inside(target: View) -> object:
        return copy(draft, x, target) if write is None else write(x, target)

    return surround(draft, View.new(fill.dtype, shape), margins, inside, View.of(fill))


def _margins(x: View, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    return list(map(Axis.margins, axes, x.shape[1:-1]))


def _image(draft: CommandList, x: View, axes: Sequence[Axis], fill: Any, overread: bool) -> View:
    """`x` with its channels side by side, and padded so that every window is whole."""
    margins = _margins(x, axes)
    apart = x.shape[-1] > 1 and x.strides[-1] != x.dtype.itemsize
    if apart or any(map(any, margins)) or (overread and not x.buffer.is_temporary):
        x = padded(draft, x, margins, x.dtype.type(fill))
    x.buffer.overread |= overread
    return x


def _corners(x: View, axes: Sequence[Axis], shape: Sizes) -> View:
    """The first pixel of each window."""
    steps = (axis.stride * step for axis, step in zip(axes, x.strides[1:], strict=False))
    return x.as_strided((shape[0], *shape[2:], x.shape[-1]), (x.strides[0], *steps, x.strides[-1]))


def _terms(x: View, axes: Sequence[Axis], channels: int | None) -> Terms:
    """Each tap gives `channels` terms, or else one for each channel apart."""
    taps = [
        (axis.taps, axis.dilation * step)
        for axis, step in zip(axes, x.strides[1:], strict=False)
        if axis.taps > 1
    ]
    length, step = channels or 1, x.dtype.itemsize
    if channels is None and taps:
        length, step = taps.pop()
    while taps and taps[-1][1] == length * step:
        length *= taps.pop()[0]
    if math.prod(count for count, _ in taps) > _MOST_RUNS:
        raise Unsupported("its window has too many taps")
    each = itertools.product(
        *(range(0, count * gap, gap) if gap else [0] * count for count, gap in taps)
    )
    return Terms(list(map(sum, each)), length, step)


def _depthwise(
    draft: CommandList, shape: Sizes, x: View, w: View, w_zero: View | None, axes: Sequence[Axis]
) -> View:
    routine = routine_for("taps", shape[1])
    terms, order = _terms(x, axes, None), [*range(1, len(shape)), 0]
    w_zero = w_zero and w_zero.broadcast(w.shape).transpose(order)
    panels = in_panels(draft, w.transpose(order), w_zero, 0, terms, routine)
    result = View.new(F32, (shape[0], *shape[2:], shape[1]))
    return channels_first(combine(draft, routine, _corners(x, axes, shape), terms, panels, result))


def _filter(
    draft: CommandList, x: View, w: View, w_zero: View | None, axes: Sequence[Axis], result: View
) -> View:
    """`w` is (groups, taps..., channels, filters), and `result` has its channels first."""
    groups, *_, channels, filters = w.shape
    terms = _terms(x, axes, channels)
    combining: Combining = "dots" if filters <= FEW_COLUMNS else "matrix"
    if w_zero is not None:
        combining, terms = "pairs", Terms(terms.starts, -(-terms.length // 2), 4)
    routine = routine_for(combining, filters)
    a, target = (
        y.as_strided((groups, *y.shape[:-1], count), (count * y.dtype.itemsize, *y.strides))
        for y, count in (
            (_corners(x, axes, result.shape), channels),
            (channels_last(result), filters),
        )
    )
    combine(draft, routine, a, terms, in_panels(draft, w, w_zero, 1, terms, routine), target)
    return result


def _filtered(
    draft: CommandList,
    shape: Sizes,
    x: View,
    w: View,
    w_zero: View | None,
    axes: Sequence[Axis],
    groups: int,
) -> View:
    def by_group(y: View) -> View:
        y, filters = y.broadcast(w.shape), shape[1] // groups
        y = y.as_strided((groups, filters, *w.shape[1:]), (y.strides[0] * filters, *y.strides))
        return y.transpose([0, *range(3, len(y.shape)), 2, 1])

    result = View.new(F32 if w_zero is None else I32, (shape[0], *shape[2:], shape[1]))
    return _filter(draft, x, by_group(w), w_zero and by_group(w_zero), axes, channels_first(result))


def conv(draft: CommandList, shape: Sizes, x: View, w: View, groups: int, **window: Any) -> View:
    if x.dtype != F32:
        raise Unsupported("native convolution takes only float32")
    axes, x = axes_of(x.shape, w.shape[2:], **window), channels_last(x)
    if groups == shape[1] == x.shape[-1] > 1:
        overread = bool(groups % routine_for("taps", groups).width)
        return _depthwise(draft, shape, _image(draft, x, axes, 0, overread), w, None, axes)
    if groups == 1 and winograd.suits(shape, w, axes):
        margins = [
            (a, b + size % 2) for (a, b), size in zip(_margins(x, axes), shape[2:], strict=True)
        ]
        image = padded(draft, x, margins, F32.type(0))
        return channels_first(winograd.convolve(draft, shape, image, w))
    return _filtered(draft, shape, _image(draft, x, axes, 0, False), w, None, axes, groups)


def _phases(axis: Axis, size: int, crop: int, length: int) -> list[tuple[slice, slice, Axis]]:
    """A transposed convolution along one axis, as an ordinary one for each residue of its stride.

    Each has the results that it gives, its taps, and its window. Residues that no tap reaches
    are left out.
    """
    found, period = [], axis.stride // math.gcd(axis.stride, axis.dilation)
    for first in range(min(period, axis.taps)):
        taps = range(first, axis.taps, period)
        start = (first * axis.dilation - crop) % axis.stride
        if count := len(range(start, length, axis.stride)):
            gap = period * axis.dilation // axis.stride
            before = (taps[-1] * axis.dilation - crop - start) // axis.stride
            after = count + (len(taps) - 1) * gap - size - before
            window = Axis(len(taps), 1, gap, before, after, "explicit", False)
            found.append((slice(start, None, axis.stride), slice(taps[-1], None, -period), window))
    return found


def conv_transpose(
    draft: CommandList, shape: Sizes, x: View, w: View, groups: int, **window: Any
) -> View:
    axes, crops, _ = spread(x.shape, w.shape[2:], **window)
    phases = list(map(_phases, axes, x.shape[2:], crops, shape[2:]))
    if x.dtype != F32 or not all(phases) or math.prod(a.stride for a in axes) > _MOST_PHASES:
        raise Unsupported("its dtype or strides have no native form")
    if not (w.is_constant and np.isfinite(w.value).all()):
        raise Unsupported(
            "its weights are not finite constants"
        )  # A zero of the padding would turn an infinite weight into NaN.
    margins = [
        (max(0, *(a.before for _, _, a in each)), max(0, *(a.after for _, _, a in each)))
        for each in phases
    ]
    image = padded(draft, channels_last(x), margins, F32.type(0))
    result = channels_first(View.new(F32, (shape[0], *shape[2:], shape[1])))
    channels = w.shape[0] // groups
    w = w.as_strided((groups, channels, *w.shape[1:]), (w.strides[0] * channels, *w.strides))
    for phase in itertools.product(*phases):
        seen, taps, target = image, w, result
        for at, ((place, chosen, axis), (margin, _)) in enumerate(zip(phase, margins, strict=True)):
            seen = seen.index(1 + at, slice(margin - axis.before, None))
            taps, target = taps.index(3 + at, chosen), target.index(2 + at, place)
        filters = taps.transpose([0, *range(3, len(taps.shape)), 1, 2])
        _filter(draft, seen, filters, None, [axis for _, _, axis in phase], target)
    for at, each in enumerate(phases):
        reached = {place.start for place, _, _ in each}
        for start in set(range(min(axes[at].stride, shape[2 + at]))) - reached:
            copy(draft, zero(x), result.index(2 + at, slice(start, None, axes[at].stride)))
    return result


def _real(x: Expr, zero_point: Expr) -> Expr:
    return (x.cast(I32) - zero_point.cast(I32)).cast(F32)


def _whole(x: Expr) -> Expr:
    return x.cast(I32)


def conv_integer(
    draft: CommandList,
    shape: Sizes,
    x: View,
    w: View,
    x_zero: View,
    w_zero: View,
    groups: int,
    dtype: DType,
    **window: Any,
) -> View:
    gemm.check_bytes(x, w, dtype)
    axes = axes_of(x.shape, w.shape[2:], **window)
    x, offsets = channels_last(x), channels_last(x_zero.broadcast(x.shape))
    margins = _margins(x, axes)
    if groups == shape[1] == x.shape[-1] > 1 and math.prod(w.shape[2:]) <= _EXACT_TAPS:
        x = padded(
            draft, x, margins, F32.type(0), lambda x, to: compute(draft, _real, to, x, offsets)
        )
        x.buffer.overread = True
        sums = _depthwise(draft, shape, x, w, w_zero, axes)
        return compute(draft, _whole, View.new(I32, shape, sums.order), sums)
    x = padded(draft, x, margins, I16.type(0), lambda x, to: gemm.centre(draft, x, offsets, to))
    return _filtered(draft, shape, x, w, w_zero, axes, groups)


def _pooled(draft: CommandList, shape: Sizes, x: View, combining: Combining, **window: Any) -> View:
    if x.dtype not in (F32, F64):
        raise Unsupported("native pooling takes only floats and small integers")
    if draft.alone and x.strides[1] != x.dtype.itemsize:
        raise Unsupported(
            "NumPy pools this layout sooner"
        )  # NumPy pools it sooner than its channels can be put innermost.
    axes, routine = axes_of(x.shape, **window), routine_for(combining, shape[1], x.dtype)
    fill, overread = -np.inf if combining == "max" else 0, bool(shape[1] % routine.width)
    x = _image(draft, channels_last(x), axes, fill, overread)
    result = View.new(x.dtype, (shape[0], *shape[2:], shape[1]))
    combine(draft, routine, _corners(x, axes, shape), _terms(x, axes, None), None, result)
    return channels_first(result)


def _widened(x: Expr) -> Expr:
    return x.cast(F32)


_NARROWED = {
    dtype: lambda x, dtype=dtype: x.cast(I32).cast(dtype)
    for dtype in (np.dtype(np.int8), np.dtype(np.uint8), I16)
}


def max_pool(draft: CommandList, shape: Sizes, x: View, **window: Any) -> View:
    if x.dtype not in _NARROWED:
        return _pooled(draft, shape, x, "max", **window)
    axes = axes_of(x.shape, **window)
    if not all(sizes.all() for sizes in window_sizes(x.shape, axes, False)):
        raise Unsupported(
            "a window lies wholly in the padding"
        )  # Such a window would give minus infinity.
    wide = compute(draft, _widened, View.new(F32, x.shape, x.order), x)
    wide = _pooled(draft, shape, wide, "max", **window)
    return compute(draft, _NARROWED[x.dtype], View.new(x.dtype, shape, wide.order), wide)


def sum_pool(draft: CommandList, shape: Sizes, x: View, **window: Any) -> View:
    return _pooled(draft, shape, x, "sum", **window)


def average_pool(
    draft: CommandList, shape: Sizes, x: View, count_padding: bool, **window: Any
) -> View:
    total, counts = _pooled(draft, shape, x, "sum", **window), np.ones((), x.dtype)
    for sizes in window_sizes(x.shape, axes_of(x.shape, **window), count_padding):
        even = sizes[:1] if (sizes == sizes[0]).all() else sizes
        counts = np.multiply.outer(counts, even.astype(x.dtype))
    divisors = View.of(counts)
    return compute(draft, Expr.__truediv__, View.new(x.dtype, shape, total.order), total, divisors)
