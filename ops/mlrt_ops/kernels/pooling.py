"""Kernels that reduce each window of a (batch, channel, spatial...) tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops import dtypes, rules
from mlrt_ops.attributes import BOOL, INTS, Attributes
from mlrt_ops.dims import Shape
from mlrt_ops.dtypes import Array, DType
from mlrt_ops.kernel import define, example, tensor_rule
from mlrt_ops.sliding import WINDOW, Axis, axes_of, windows
from mlrt_ops.types import RuleError, TensorType
from mlrt_ops.work import Work, traffic

_POOL = {"window": INTS, **WINDOW, "ceil_mode": BOOL(False)}
_STILL = Axis(1, 1, 1, 0, 0, "explicit", False)
_FEW_TAPS = 16  # Up to this, a pass for each tap beats NumPy's reduction of short rows.


def _shape(
    x: Shape, column_major: bool = False, count_padding: bool = False, **window: Any
) -> Shape:
    return (*x[:2], *map(Axis.count, axes_of(x, **window), x[2:]))


def _real(x: DType, **attributes: Any) -> DType:
    if not (dtypes.is_float(x) or dtypes.is_integer(x)):
        raise RuleError(f"needs real numbers, got {rules.listed([x])}")
    return x


def _pooled(combine: np.ufunc, x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """One axis at a time, so that the passes are the sum of the window's sides, not the product."""
    for index, axis in enumerate(axes):
        alone = [axis if other == index else _STILL for other in range(len(axes))]
        taps = windows(x, alone, fill)
        taps = taps.squeeze(tuple(2 + other for other in range(len(axes)) if other != index))
        if not 1 < axis.taps <= _FEW_TAPS:
            x = combine.reduce(taps, 2, x.dtype)
            continue
        x = combine(taps[:, :, 0], taps[:, :, 1])
        for tap in range(2, axis.taps):
            combine(x, taps[:, :, tap], out=x)
    return x


def _max_pool(x: Array, **window: Any) -> Array:
    wide = dtypes.widened(x)
    lowest = -np.inf if dtypes.is_float(_real(x.dtype)) else dtypes.limits(x.dtype)[0]
    return _pooled(np.maximum, wide, axes_of(x.shape, **window), lowest).astype(x.dtype, copy=False)


def _sum_pool(x: Array, **window: Any) -> Array:
    total = _pooled(np.add, dtypes.widened(x), axes_of(x.shape, **window), 0)
    return total.astype(x.dtype, copy=False)


def _average_pool(x: Array, count_padding: bool, **window: Any) -> Array:
    rules.one_float(x.dtype)
    axes = axes_of(x.shape, **window)
    total = _pooled(np.add, dtypes.widened(x), axes, 0)
    divisor = np.ones((), total.dtype)
    for axis, size, count in zip(axes, x.shape[2:], total.shape[2:], strict=True):
        before, after = axis.margins(size)
        # What rounding up adds beyond the padding never counts.
        after = axis.after if axis.padding == "explicit" else after
        low, high = (-before, size + after) if count_padding else (0, size)
        starts = np.arange(count) * axis.stride - before
        first, last = (
            np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (low, high)
        )
        divisor = divisor[..., None] * (last - first).astype(total.dtype)
    total /= divisor
    return total.astype(x.dtype, copy=False)


def _taps(x: Array, fill: Any, **window: Any) -> Iterator[Array]:
    """For each position in the window, what it sees in every window."""
    patches = windows(x, axes_of(x.shape, **window), fill)
    return (patches[:, :, *tap] for tap in np.ndindex(window["window"]))


def _max_pool_indices(x: Array, column_major: bool, **window: Any) -> Array:
    order = (0, 1, *range(x.ndim - 1, 1, -1)) if column_major else tuple(range(x.ndim))
    places = np.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    best = _max_pool(x, **window)
    result = np.full(best.shape, -1, dtypes.I64)
    for tap, place in zip(_taps(x, 0, **window), _taps(places, -1, **window), strict=True):
        np.copyto(result, place, where=(result < 0) & ((tap == best) | (tap != tap)))
    return result


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    passes = result.size * sum(attributes["window"])
    return Work((operands[0].size + passes) * 5, traffic(*operands, result))


def _indices_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    return Work(result.size * math.prod(attributes["window"]) * 60, traffic(*operands, result))


define(
    "nn.max_pool",
    run=_max_pool,
    rule=tensor_rule(_shape, _real),
    attributes=_POOL,
    work=_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], ceil_mode=True)],
)
define(
    "nn.max_pool_indices",
    run=_max_pool_indices,
    rule=tensor_rule(_shape, lambda x, **_: dtypes.I64),
    attributes={**_POOL, "column_major": BOOL(False)},
    work=_indices_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], pads=[1, 1, 0, 0], column_major=True)],
)
define(
    "nn.sum_pool",
    run=_sum_pool,
    rule=tensor_rule(_shape, _real),
    attributes=_POOL,
    work=_work,
    examples=[example((2, 3, 7), window=[2], dilations=[2])],
)
define(
    "nn.average_pool",
    run=_average_pool,
    rule=tensor_rule(_shape, rules.one_float),
    attributes={**_POOL, "count_padding": BOOL(False)},
    work=_work,
    examples=[
        example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], padding="same_upper"),
        example((2, 3, 19), window=[17], pads=[1, 2], count_padding=True),
    ],
)
