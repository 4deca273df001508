"""Kernels that reduce each window of a (batch, channel, spatial...) tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INTS, Attributes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.sliding_window import WINDOW, Axis, Planner, axes_of, windows
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, traffic
from mlrt_ops.gradients import pool as gradients

_POOL = {"window": INTS, **WINDOW, "ceil_mode": BOOL(False)}
_FEW_TAPS = 16  # Up to this, a pass for each tap beats NumPy's reduction of short rows.


def _shape(
    x: Shape, column_major: bool = False, count_padding: bool = False, **window: Any
) -> Shape:
    return (*x[:2], *map(Axis.count, axes_of(x, **window), x[2:]))


def _real(x: DType, **attributes: Any) -> DType:
    if not (dtypes.is_float(x) or dtypes.is_integer(x)):
        raise RuleError(f"needs real numbers, got {type_rules.listed([x])}")
    return x


def _along(
    combine: np.ufunc, fill: Any, place: int, axis: Axis, size: int
) -> Callable[[Array], Array]:
    """Pools one axis, in whichever takes fewer steps: tap by tap, or window by window."""
    count: Any = axis.count(size)
    before, outer = axis.margins(size)[0], (slice(None),) * place
    by_tap = axis.taps <= max(count, _FEW_TAPS)
    turns, (steps, step), gap = axis.taps, (count, axis.stride), axis.dilation
    if not by_tap:
        turns, (steps, step), gap = count, (axis.taps, axis.dilation), axis.stride
    passes = []
    for turn in range(turns):
        start = turn * gap - before
        first, last = max(0, -(start // step)), min(steps, -((start - size) // step))
        if first < last:  # The rest is padding.
            source = slice(start + first * step, start + (last - 1) * step + 1, step)
            target = slice(first, last) if by_tap else slice(turn, turn + 1)
            passes.append(((*outer, target), (*outer, source)))
    # A tap that no window misses can start the result.
    passes.sort(key=lambda each: each[0][-1] != slice(0, count))
    starts = by_tap and bool(passes) and passes[0][0][-1] == slice(0, count)

    def run(x: Array) -> Array:
        if starts:
            result = x[passes[0][1]].copy()
        else:
            result = np.full((*x.shape[:place], count, *x.shape[place + 1 :]), fill, x.dtype)
        for target, source in passes[starts:]:
            if by_tap:
                combine(part := result[target], x[source], out=part)
            else:
                combine.reduce(x[source], place, x.dtype, result[target], keepdims=True)
        return result

    return run


def _pooling(combine: np.ufunc, fill: Any, x: Array, **window: Any) -> Callable[[Array], Array]:
    """One axis at a time, so that the passes are the sum of the window's sides, not the product.

    Narrow floats come out widened.
    """
    sides = zip(itertools.count(2), axes_of(x.shape, **window), x.shape[2:])
    steps = [dtypes.widened, *(_along(combine, fill, *side) for side in sides)]
    return lambda x: functools.reduce(lambda y, step: step(y), steps, x)


def _max_pool(x: Array, **window: Any) -> Callable[[Array], Array]:
    lowest = -np.inf if dtypes.is_float(_real(x.dtype)) else dtypes.limits(x.dtype)[0]
    pooled = _pooling(np.maximum, lowest, x, **window)
    return lambda x: pooled(x).astype(x.dtype, copy=False)


def _sum_pool(x: Array, **window: Any) -> Callable[[Array], Array]:
    pooled = _pooling(np.add, 0, x, **window)
    return lambda x: pooled(x).astype(x.dtype, copy=False)


def window_sizes(x: Sequence[int], axes: Sequence[Axis], count_padding: bool) -> Iterator[Array]:
    """Along each axis, how many taps of each window count."""
    for axis, size in zip(axes, x[2:], strict=True):
        before, after = axis.margins(size)
        # What rounding up adds beyond the padding never counts.
        after = axis.after if axis.padding == "explicit" else after
        low, high = (-before, size + after) if count_padding else (0, size)
        count: Any = axis.count(size)
        starts = np.arange(count) * axis.stride - before
        first, last = (
            np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (low, high)
        )
        yield last - first


def _average_pool(x: Array, count_padding: bool, **window: Any) -> Callable[[Array], Array]:
    wide = type_rules.one_float(x.dtype) if x.itemsize >= 4 else dtypes.F32
    pooled, axes = _pooling(np.add, 0, x, **window), axes_of(x.shape, **window)
    counts = [sizes.astype(wide) for sizes in window_sizes(x.shape, axes, count_padding)]

    def run(x: Array) -> Array:
        total = pooled(x)
        total /= functools.reduce(np.multiply.outer, counts)
        return total.astype(x.dtype, copy=False)

    return run


def _taps(x: Array, fill: Any, **window: Any) -> Iterator[Array]:
    """For each position in the window, what it sees in every window."""
    patches = windows(x, axes_of(x.shape, **window), fill)(x)
    return (patches[:, :, *tap] for tap in np.ndindex(window["window"]))


def _max_pool_indices(x: Array, column_major: bool, **window: Any) -> Array:
    """The first tap that sees the maximum has the highest mark. Only padding gives -1."""
    best, count = _max_pool(x, **window)(x), math.prod(window["window"])
    marks, has_nan = np.zeros(best.shape, np.min_scalar_type(count)), (best != best).any()
    inside = _taps(np.ones((1, 1, *x.shape[2:]), marks.dtype), 0, **window)
    for mark, tap, is_real in zip(range(count, 0, -1), _taps(x, 0, **window), inside, strict=True):
        hit = (tap == best) | (tap != tap) if has_nan else tap == best
        np.maximum(marks, hit * (is_real * mark), out=marks)
    plane = x.shape[2:]
    starts = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]) * math.prod(plane)
    offsets = np.zeros((), dtypes.I64)
    for at, (axis, size) in enumerate(zip(axes_of(x.shape, **window), plane, strict=True)):
        step = math.prod(plane[:at] if column_major else plane[at + 1 :])
        firsts = np.arange(best.shape[2 + at]) * axis.stride - axis.margins(size)[0]
        starts = np.add.outer(starts, firsts * step)
        offsets = np.add.outer(offsets, np.arange(axis.taps) * axis.dilation * step)
    starts += np.append(0, offsets.ravel()[::-1]).take(marks)
    return starts if marks.all() else np.where(marks, starts, -1)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    passes = result.size * sum(attributes["window"])
    rows = dims.product(result.shape[:-1]) * sum(attributes["window"])  # NumPy pays for each.
    return Work((operands[0].size + passes) * 4 + rows * 100, traffic(*operands, result))


def _indices_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    return Work(result.size * math.prod(attributes["window"]) * 130, traffic(*operands, result))


def _axis_map(use: KernelUse) -> list[AxisMap]:
    return [axis_maps.leading(use.rank, 2)]  # The batch and the channels.


define(
    "nn.max_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_max_pool).run,
    prepare=Planner(_max_pool).prepare,
    type_rule=tensor_rule(_shape, _real),
    attributes=_POOL,
    work=_work,
    axis_map=_axis_map,
    sweep=Sweep.POOL,
    gradient=gradients.MAX_POOL,
    examples=[example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], ceil_mode=True)],
)
define(
    "nn.max_pool_indices",
    kind=KernelKind.WINDOW,
    run=_max_pool_indices,
    type_rule=tensor_rule(_shape, lambda x, **_: dtypes.I64),
    attributes={**_POOL, "column_major": BOOL(False)},
    work=_indices_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], pads=[1, 1, 0, 0], column_major=True)],
)
define(
    "nn.sum_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_sum_pool).run,
    prepare=Planner(_sum_pool).prepare,
    type_rule=tensor_rule(_shape, _real),
    attributes=_POOL,
    work=_work,
    axis_map=_axis_map,
    gradient=gradients.SUM_POOL,
    examples=[example((2, 3, 7), window=[2], dilations=[2])],
)
define(
    "nn.average_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_average_pool).run,
    prepare=Planner(_average_pool).prepare,
    type_rule=tensor_rule(_shape, type_rules.one_float),
    attributes={**_POOL, "count_padding": BOOL(False)},
    work=_work,
    axis_map=_axis_map,
    sweep=Sweep.POOL,
    gradient=gradients.AVERAGE_POOL,
    examples=[
        example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], padding="same_upper"),
        example((2, 3, 19), window=[17], pads=[1, 2], count_padding=True),
    ],
)
