"""Kernels that pad a tensor, repeat it, or blank out a triangle of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, index_expr, type_rules
from mlrt_ops.core.attributes import INT, SIZES, Attributes, one_of
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import Work, per_result, traffic
from mlrt_ops.gradients import padding as gradients
from mlrt_ops.lowering import data_movement as lowering

_MAX_GATHERED = 8192  # Up to this many elements, a gather is faster than `np.pad`.


def _refuse_negative(name: str, sizes: Shape) -> None:
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise RuleError(f"{name} cannot be negative, got {list(sizes)}")


def _pad_shape(x: Shape, fill: Shape, before: Shape, after: Shape, mode: str) -> Shape:
    if fill:
        raise RuleError(f"the fill value must be a scalar, got shape {list(fill)}")
    if not len(x) == len(before) == len(after):
        raise RuleError(f"needs widths before and after each of {len(x)} dimensions")
    _refuse_negative("widths", (*before, *after))
    return tuple(a + size + b for a, size, b in zip(before, x, after, strict=True))


@functools.lru_cache(maxsize=64)
def _source_indices(size: int, widths: tuple[int, int], mode: Any) -> Array:
    """The index of the element that each element of a padded axis copies."""
    return np.pad(np.arange(size), widths, mode)


def _pad(x: Array, fill: Array, before: Any, after: Any, mode: Any) -> Array:
    """`np.pad`, with faster paths for a constant fill and for small tensors."""
    shape: Any = _pad_shape(x.shape, fill.shape, before, after, mode)
    if mode != "constant" and x.ndim:
        if not x.size or x.shape == shape or math.prod(shape) > _MAX_GATHERED:
            return np.pad(x, list(zip(before, after, strict=True)), mode)
        for axis, widths in enumerate(zip(before, after, strict=True)):
            if any(widths):
                x = x.take(_source_indices(x.shape[axis], widths, mode), axis)
        return x
    result = np.empty(shape, x.dtype)
    inner: Any = ()
    for width, size in zip(before, x.shape, strict=True):
        if width:
            result[(*inner, slice(width))] = fill
        result[(*inner, slice(width + size, None))] = fill
        inner += (slice(width, width + size),)
    result[(*inner, ...)] = x
    return result


def _pad_dtype(x: DType, fill: DType, **attributes: Any) -> DType:
    if x != fill:
        raise RuleError(
            "the tensor and the fill value need one type, "
            f"got {type_rules.format_dtypes([x, fill])}"
        )
    return x


def _pad_axis_map(use: KernelUse) -> list[AxisMap]:
    """Axes without padding stay in place. The fill value is a scalar, so its map is empty."""
    widths = zip(use.attributes["before"], use.attributes["after"], strict=True)
    return [[axis if pair == (0, 0) else None for axis, pair in enumerate(widths)], []]


define(
    "np.pad",
    kind=KernelKind.COPY,
    run=_pad,
    type_rule=tensor_rule(_pad_shape, _pad_dtype),
    arity=(2, 2),  # Only the constant mode reads the fill value.
    attributes={
        "before": SIZES,
        "after": SIZES,
        "mode": one_of("constant", "edge", "reflect", "symmetric", "wrap"),
    },
    axis_map=_pad_axis_map,
    lowering=lowering.pad,
    gradient=gradients.pad,
    examples=[
        example((2, 3), (), before=[1, 0], after=[0, 2]),
        example((2, 3), (), np.array([1, 0]), np.array([4, 2]), mode="reflect"),
    ],
)


def _tile_shape(x: Shape, reps: Shape) -> Shape:
    _refuse_negative("repetitions", reps)
    x, reps = (1,) * (len(reps) - len(x)) + x, (1,) * (len(x) - len(reps)) + reps
    return tuple(size * count for size, count in zip(x, reps, strict=True))


define(
    "np.tile",
    kind=KernelKind.COPY,
    run=lambda x, reps: (
        np.tile(x, reps) if x.size else np.empty(_tile_shape(x.shape, reps), x.dtype)
    ),
    type_rule=tensor_rule(_tile_shape),
    attributes={"reps": SIZES},
    axis_map=axis_maps.elementwise,  # A repeated axis changes its size, which voids its map.
    replicates=True,
    size_attribute="reps",
    lowering=lowering.tile,
    gradient=gradients.TILE,
    examples=[example((2, 3), reps=[2]), example((3,), np.array([2, 1])), example((0,), reps=[1])],
)


def _repeat_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    counts = operands[1].values if isinstance(operands[1], TensorType) else None

    def shape(x: Shape, repeats: Shape, axis: int) -> Shape:
        axis = type_rules.normalize_axis(axis, len(x))
        length = dims.product(repeats)
        if len(repeats) > 1 or (dims.differ(length, 1) and dims.differ(length, x[axis])):
            raise RuleError(f"counts of shape {list(repeats)} do not fit an axis of {x[axis]}")
        size: Dim = UNKNOWN
        if counts is not None:
            _refuse_negative("counts", counts)
            size = counts[0] * x[axis] if len(counts) == 1 else dims.total(counts)
        return (*x[:axis], size, *x[axis + 1 :])

    return tensor_rule(shape, type_rules.require_integer_indices)(operands, attributes)


def _repeat_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    estimate = operands[0] if result.size is UNKNOWN else result
    return Work(estimate.size * 10, traffic(estimate, estimate))


define(
    "np.repeat",
    kind=KernelKind.COPY,
    run=lambda x, repeats, axis: x.repeat(index_expr.as_index_array(repeats), axis),
    type_rule=_repeat_rule,
    arity=(2, 2),
    attributes={"axis": INT(0)},
    work=_repeat_work,
    shape_operands=slice(1, 2),
    axis_map=axis_maps.along_axis,
    lowering=lowering.repeat,
    gradient=gradients.REPEAT,
    examples=[example((2, 3), np.int64(2), axis=-1), example((2, 3), np.array([0, 3]))],
)


def _triangle_shape(x: Shape, k: Shape) -> Shape:
    type_rules.single_size("k", k)
    if len(x) < 2:
        raise RuleError(f"needs matrices, got shape {list(x)}")
    return x


def _triangle(x: Array, k: Shape, lower: bool) -> Array:
    """`np.tril` if `lower`, else `np.triu`, for any dtype and any `k`."""
    _triangle_shape(x.shape, k)
    rows, columns = x.shape[-2:]
    offset = min(max(type_rules.single_size("k", k), -rows - 1), columns + 1)
    below = np.tri(rows, columns, offset - (not lower), np.bool_)
    blank = np.array("", object) if x.dtype == dtypes.STRING else np.zeros((), x.dtype)
    return np.where(below, x, blank) if lower else np.where(below, blank, x)


for _name in ("tril", "triu"):
    define(
        f"np.{_name}",
        kind=KernelKind.COPY,
        run=lambda x, k, lower=_name == "tril": _triangle(x, k, lower),
        type_rule=tensor_rule(_triangle_shape),
        attributes={"k": SIZES((0,))},
        work=per_result(8),
        axis_map=axis_maps.over_matrices,
        gradient=gradients.triangle(f"np.{_name}"),
        examples=[example((3, 4)), example((2, 3, 3), np.int64(-1))],
    )
