"""Softmax and layer normalisation. Floats narrower than float32 are computed in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, transcendental, type_rules
from mlrt_ops.core.attributes import FLOAT, INT, Attributes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, example
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result
from mlrt_ops.gradients import normalization as gradients
from mlrt_ops.kernels.activation import define_float_kernel


def _softmax(x: Array, axis: int) -> Any:
    powers = np.exp(x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf))
    return powers / np.add.reduce(powers, axis, keepdims=True)


def _softmax_expr(x: Expr, axis: int) -> Expr:
    powers = transcendental.exp(x - x.require_last_axis(axis).apply("row_max"))
    return powers * (x.like(1) / powers.apply("row_sum"))


def _softmax_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    is_native = attributes["axis"] in (-1, result.rank - 1)
    return per_result(12 if is_native else 5 * result.dtype.itemsize)(operands, result, attributes)


def _softmax_shape(x: Shape, axis: int) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    return x


def _layer_norm(x: Array, scale: Array, bias: Array, axis: int, epsilon: float) -> Any:
    _layer_norm_shape(x.shape, scale.shape, bias.shape, axis, epsilon)
    axes = tuple(range(axis % x.ndim, x.ndim))
    count = math.prod(x.shape[axis:])
    centred = x - np.add.reduce(x, axes, keepdims=True) / count
    variance = np.add.reduce(centred * centred, axes, keepdims=True) / count
    return centred / np.sqrt(variance + epsilon) * scale + bias


def _layer_norm_expr(x: Expr, scale: Expr, bias: Expr, axis: int, epsilon: float) -> Expr:
    centred = x - x.require_last_axis(axis).row_mean()
    deviation = ((centred * centred).row_mean() + epsilon).apply("sqrt")
    return centred * (x.like(1) / deviation) * scale + bias


def _layer_norm_shape(x: Shape, scale: Shape, bias: Shape, axis: int, epsilon: float) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    broadcast = type_rules.broadcast(x, scale, bias)
    if len(broadcast) > len(x) or any(map(dims.differ, broadcast, x)):
        raise RuleError(f"scale {list(scale)} and bias {list(bias)} do not fit shape {list(x)}")
    return x


def _layer_norm_axis_map(use: KernelUse) -> list[AxisMap]:
    """The axes before `axis` stay in place. The normalised axes are unmapped."""
    normalized = range(use.axes()[0], use.first_operand_rank)
    return [
        axis_maps.right_aligned(x.rank, use.first_operand_rank, normalized) for x in use.operands
    ]


define_float_kernel(
    "nn.softmax",
    _softmax,
    kind=KernelKind.NORMALIZATION,
    shape=_softmax_shape,
    work=_softmax_work,
    attributes={"axis": INT(-1)},
    scalar_expr=_softmax_expr,
    axis_map=axis_maps.along_axis,
    gradient=gradients.SOFTMAX,
    examples=[example((2, 3)), example((2, 3, 4), axis=1), example((2, 0))],
)
define_float_kernel(
    "nn.layer_norm",
    _layer_norm,
    kind=KernelKind.NORMALIZATION,
    shape=_layer_norm_shape,
    work=per_result(8),
    arity=(3, 3),
    attributes={"axis": INT(-1), "epsilon": FLOAT(1e-5)},
    scalar_expr=_layer_norm_expr,
    axis_map=_layer_norm_axis_map,
    gradient=gradients.layer_norm,
    examples=[example((2, 3), (3,), (3,)), example((2, 3, 4), (3, 4), (4,), axis=1)],
)
