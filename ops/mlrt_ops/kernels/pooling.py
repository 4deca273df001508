"""Max, sum and average pooling of (batch, channel, spatial...) tensors."""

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
from mlrt_ops.core.dims import Shape, ceil_div
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.sliding_window import WINDOW, Axis, Planner, axes_of, window_sizes, window_viewer
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, traffic
from mlrt_ops.gradients import pooling as gradients
from mlrt_ops.lowering import pooling as lowering

_POOL = {"window": INTS, **WINDOW, "ceil_mode": BOOL(False)}
_FEW_TAPS = 16  # Up to this, a pass for each tap beats NumPy's reduction of short rows.
# For the cost rules.
_ELEMENT_FLOPS = 4  # For each element of one pass.
_ROW_FLOPS = 100  # For each row of one pass.
_INDEX_TAP_FLOPS = 130  # For each tap of `max_pool_indices`.


def _shape(
    x: Shape, column_major: bool = False, count_padding: bool = False, **window: Any
) -> Shape:
    return (*x[:2], *map(Axis.count, axes_of(x, **window), x[2:]))


def _real_dtype(x: DType, **attributes: Any) -> DType:
    if not (dtypes.is_float(x) or dtypes.is_integer(x)):
        raise RuleError(f"needs real numbers, got {type_rules.format_dtypes([x])}")
    return x


def _plan_axis(
    combine: np.ufunc, fill: Any, dimension: int, axis: Axis, size: int
) -> Callable[[Array], Array]:
    """A function that pools one dimension, of `size`, with `combine`, whose identity is `fill`.

    The function makes a pass for each tap, over all windows, or else for each window, over all
    taps: whichever takes fewer passes.
    """
    count: Any = axis.count(size)
    before, outer = axis.margins(size)[0], (slice(None),) * dimension
    by_tap = axis.taps <= max(count, _FEW_TAPS)
    # A pass reads `length` elements that are `step` apart, and starts `gap` after the previous one.
    if by_tap:
        pass_count, gap, length, step = axis.taps, axis.dilation, count, axis.stride
    else:
        pass_count, gap, length, step = count, axis.stride, axis.taps, axis.dilation
    passes = []  # (key into the result, key into the input)
    for index in range(pass_count):
        start = index * gap - before
        # Only the elements from `first` to `last` are inside the input. The rest are padding.
        first, last = max(0, ceil_div(-start, step)), min(length, ceil_div(size - start, step))
        if first < last:
            source = slice(start + first * step, start + (last - 1) * step + 1, step)
            target = slice(first, last) if by_tap else slice(index, index + 1)
            passes.append(((*outer, target), (*outer, source)))
    # A tap that is inside the input for every window can initialise the result.
    every_window = (*outer, slice(0, count))
    passes.sort(key=lambda keys: keys[0] != every_window)
    initial = passes.pop(0)[1] if by_tap and passes and passes[0][0] == every_window else None

    def run(x: Array) -> Array:
        if initial is not None:
            result = x[initial].copy()
        else:
            shape = (*x.shape[:dimension], count, *x.shape[dimension + 1 :])
            result = np.full(shape, fill, x.dtype)
        for target, source in passes:
            if by_tap:
                combine(part := result[target], x[source], out=part)
            else:
                combine.reduce(x[source], dimension, x.dtype, result[target], keepdims=True)
        return result

    return run


def _plan_pool(combine: np.ufunc, fill: Any, x: Array, **window: Any) -> Callable[[Array], Array]:
    """A function that pools arrays shaped like `x`. Narrow floats come out as float32.

    Axes are pooled one at a time, so the number of passes is the sum of the window's sides, and
    not their product.
    """
    sides = zip(itertools.count(2), axes_of(x.shape, **window), x.shape[2:])
    steps = [dtypes.widen, *(_plan_axis(combine, fill, *side) for side in sides)]
    return lambda x: functools.reduce(lambda y, step: step(y), steps, x)


def _plan_max_pool(x: Array, **window: Any) -> Callable[[Array], Array]:
    lowest = -np.inf if dtypes.is_float(_real_dtype(x.dtype)) else dtypes.limits(x.dtype)[0]
    pool = _plan_pool(np.maximum, lowest, x, **window)
    return lambda x: pool(x).astype(x.dtype, copy=False)


def _plan_sum_pool(x: Array, **window: Any) -> Callable[[Array], Array]:
    pool = _plan_pool(np.add, 0, x, **window)
    return lambda x: pool(x).astype(x.dtype, copy=False)


def _plan_average_pool(x: Array, count_padding: bool, **window: Any) -> Callable[[Array], Array]:
    wide = type_rules.require_one_float(x.dtype) if x.itemsize >= 4 else dtypes.F32
    pool, axes = _plan_pool(np.add, 0, x, **window), axes_of(x.shape, **window)
    counts = [sizes.astype(wide) for sizes in window_sizes(x.shape, axes, count_padding)]

    def run(x: Array) -> Array:
        total = pool(x)
        total /= functools.reduce(np.multiply.outer, counts)
        return total.astype(x.dtype, copy=False)

    return run


def _tap_views(x: Array, fill: Any, **window: Any) -> Iterator[Array]:
    """Yield an array for each tap, of the element that the tap reads in every window."""
    patches = window_viewer(x, axes_of(x.shape, **window), fill)(x)
    return (patches[:, :, *tap] for tap in np.ndindex(window["window"]))


def max_pool_indices(x: Array, column_major: bool, **window: Any) -> Array:
    """The flat index into `x` of each window's first maximum, or -1 if it holds only padding.

    Each tap marks the windows whose maximum it reads. Earlier taps have higher marks, and the
    highest mark wins.
    """
    best, count = _plan_max_pool(x, **window)(x), math.prod(window["window"])
    marks, has_nan = np.zeros(best.shape, np.min_scalar_type(count)), (best != best).any()
    inside = _tap_views(np.ones((1, 1, *x.shape[2:]), marks.dtype), 0, **window)
    for mark, tap, is_inside in zip(
        range(count, 0, -1), _tap_views(x, 0, **window), inside, strict=True
    ):
        hit = (tap == best) | (tap != tap) if has_nan else tap == best
        np.maximum(marks, hit * (is_inside * mark), out=marks)
    plane = x.shape[2:]
    starts = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]) * math.prod(plane)
    offsets = np.zeros((), dtypes.I64)
    for index, (axis, size) in enumerate(zip(axes_of(x.shape, **window), plane, strict=True)):
        step = math.prod(plane[:index] if column_major else plane[index + 1 :])
        window_starts = np.arange(best.shape[2 + index]) * axis.stride - axis.margins(size)[0]
        starts = np.add.outer(starts, window_starts * step)
        offsets = np.add.outer(offsets, np.arange(axis.taps) * axis.dilation * step)
    starts += np.append(0, offsets.ravel()[::-1]).take(marks)
    return starts if marks.all() else np.where(marks, starts, -1)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    passes = result.size * sum(attributes["window"])
    rows = dims.product(result.shape[:-1]) * sum(attributes["window"])  # NumPy pays for each.
    return Work(
        (operands[0].size + passes) * _ELEMENT_FLOPS + rows * _ROW_FLOPS, traffic(*operands, result)
    )


def _indices_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    return Work(
        result.size * math.prod(attributes["window"]) * _INDEX_TAP_FLOPS, traffic(*operands, result)
    )


def _axis_map(use: KernelUse) -> list[AxisMap]:
    """The batch and channel axes stay in place. The spatial axes are unmapped."""
    return [axis_maps.leading(use.first_operand_rank, 2)]  # The batch and the channels.


define(
    "nn.max_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_plan_max_pool).run,
    prepare=Planner(_plan_max_pool).prepare,
    type_rule=tensor_rule(_shape, _real_dtype),
    attributes=_POOL,
    work=_work,
    axis_map=_axis_map,
    sweep=Sweep.POOL,
    lowering=lowering.max_pool,
    gradient=gradients.MAX_POOL,
    examples=[example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], ceil_mode=True)],
)
define(
    "nn.max_pool_indices",
    kind=KernelKind.WINDOW,
    run=max_pool_indices,
    type_rule=tensor_rule(_shape, lambda x, **_: dtypes.I64),
    attributes={**_POOL, "column_major": BOOL(False)},
    work=_indices_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], pads=[1, 1, 0, 0], column_major=True)],
)
define(
    "nn.sum_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_plan_sum_pool).run,
    prepare=Planner(_plan_sum_pool).prepare,
    type_rule=tensor_rule(_shape, _real_dtype),
    attributes=_POOL,
    work=_work,
    axis_map=_axis_map,
    lowering=lowering.sum_pool,
    gradient=gradients.SUM_POOL,
    examples=[example((2, 3, 7), window=[2], dilations=[2])],
)
define(
    "nn.average_pool",
    kind=KernelKind.WINDOW,
    run=Planner(_plan_average_pool).run,
    prepare=Planner(_plan_average_pool).prepare,
    type_rule=tensor_rule(_shape, type_rules.require_one_float),
    attributes={**_POOL, "count_padding": BOOL(False)},
    work=_work,
    axis_map=_axis_map,
    sweep=Sweep.POOL,
    lowering=lowering.average_pool,
    gradient=gradients.AVERAGE_POOL,
    examples=[
        example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], padding="same_upper"),
        example((2, 3, 19), window=[17], pads=[1, 2], count_padding=True),
    ],
)
