"""Kernels over one-dimensional series and tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.attributes import Attributes, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_operand, per_result, traffic
from mlrt_ops.gradients import conv as conv_gradients
from mlrt_ops.gradients import reduction as reduction_gradients
from mlrt_ops.gradients import sampling as gradients
from mlrt_ops.host import blas

_COUNTED = 1 << 17  # From this many float64s, working out each one's bin beats sorting them.
_EDGES = np.array([-1.0, 0.0, 0.25, 2.0])


def _vectors(*shapes: Shape) -> None:
    if any(len(shape) != 1 for shape in shapes):
        raise RuleError(f"needs one dimension, got shapes {[list(shape) for shape in shapes]}")


def _interpolated(x: Shape, points: Shape, values: Shape) -> Shape:
    _vectors(points, values)
    if dims.differ(points[0], values[0]):
        raise RuleError(f"got {points[0]} points, but {values[0]} values")
    return x


define(
    "np.interp",
    run=np.interp,
    rule=tensor_rule(_interpolated, lambda *each: type_rules.probed(np.interp, *each)),
    arity=(3, 3),
    work=per_result(300),
    gradient=gradients.interp,
    examples=[example((2, 3), _EDGES, (4,))],
)


def _slid(a: Shape, v: Shape, mode: str) -> Shape:
    _vectors(a, v)
    if 0 in (*a, *v):
        raise RuleError("neither operand can be empty")
    whole, shorter = a[0] + v[0], dims.least(a[0], v[0])
    return ({"full": whole - 1, "same": whole - shorter, "valid": whole - 2 * shorter + 1}[mode],)


def _sliding_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    a, v = operands
    return Work(a.size * v.size * 10 + (a.size + v.size) * 40, 2 * traffic(a, v), "matrix")


def _sliding(function: Any) -> None:
    def run(a: Array, v: Array, mode: str) -> Any:
        if min(a.size, v.size) < blas.THREADLESS_ELEMENTS:
            return function(a, v, mode)
        with blas.one_thread:
            return function(a, v, mode)

    define(
        f"np.{function.__name__}",
        run=run,
        rule=tensor_rule(_slid, lambda a, v, mode: type_rules.probed(function, a, v)),
        arity=(2, 2),
        attributes={"mode": one_of("full", "same", "valid")},
        work=_sliding_work,
        gradient=conv_gradients.convolve_or_correlate(function is np.correlate),
        examples=[example((3,), (6,), mode=mode) for mode in ("full", "same", "valid")],
    )


_sliding(np.convolve)
_sliding(np.correlate)


def _binned(x: Shape, edges: Shape, *weights: Shape) -> Shape:
    _vectors(x, edges, *weights)
    return (UNKNOWN if edges[0] == 0 else edges[0] - 1,)


def _are_even(edges: Array) -> bool:
    even = np.linspace(edges[0], edges[-1], edges.size)
    return bool(edges.size > 1 and (even[1:] > even[:-1]).all() and (even == edges).all())


def _histogram(x: Array, edges: Array, *weights: Array) -> Array:
    if not edges.size:
        raise RuleError("needs at least one edge")
    x = x.astype(np.uint8) if x.dtype == dtypes.BOOL else x  # NumPy would, with a warning.
    weight = weights[0] if weights else None
    if x.size >= _COUNTED and x.dtype == edges.dtype == dtypes.F64 and _are_even(edges):
        return np.histogram(x, edges.size - 1, (edges[0], edges[-1]), weights=weight)[0]
    return np.histogram(x, edges, weights=weight)[0]


define(
    "np.histogram",  # Of values, the edges of the bins, and perhaps weights.
    run=_histogram,
    rule=tensor_rule(_binned, lambda *each: type_rules.probed(_histogram, *each)),
    arity=(2, 3),
    work=per_operand(50),
    gradient=reduction_gradients.HISTOGRAM,
    examples=[example((9,), _EDGES), example((9,), _EDGES, (9,))],
)


def _packed(x: Shape, bitorder: str) -> Shape:
    type_rules.normalize_axis(-1, len(x))
    return (*x[:-1], -(-x[-1] // 8) if isinstance(x[-1], int) else UNKNOWN)


def _unpacked(x: Shape, bitorder: str) -> Shape:
    return (*x[:-1], x[type_rules.normalize_axis(-1, len(x))] * 8)


def _bits(function: Any, shape: Any) -> None:
    def dtype(x: DType, bitorder: str) -> DType:
        return type_rules.probed(function, x)

    define(
        f"np.{function.__name__}",  # Along the last axis.
        run=lambda x, bitorder: function(x, -1, bitorder=bitorder),
        rule=tensor_rule(shape, dtype),
        attributes={"bitorder": one_of("big", "little")},
        work=per_operand(2),
        examples=[example(np.eye(2, 9, dtype=dtypes.BY_NAME["ui8"]))],
    )


_bits(np.packbits, _packed)
_bits(np.unpackbits, _unpacked)
