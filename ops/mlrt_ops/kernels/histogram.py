"""Counts, or sums of weights, for each bin."""

from __future__ import annotations

import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr, type_rules
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import F64, I64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import per_operand, per_operand_read
from mlrt_ops.gradients import reduction as gradients

_MIN_DIRECT_BINNING = 1 << 17  # From this many float64s, computing bins beats sorting.
_BINS = np.array([3, 1, 3], np.int32)
_EDGES = np.array([-1.0, 0.0, 0.25, 2.0])


def _histogram_shape(x: Shape, edges: Shape, *weights: Shape) -> Shape:
    type_rules.require_vectors(x, edges, *weights)
    return (UNKNOWN if edges[0] == 0 else edges[0] - 1,)


def _are_evenly_spaced(edges: Array) -> bool:
    even = np.linspace(edges[0], edges[-1], edges.size)
    return bool(edges.size > 1 and (even[1:] > even[:-1]).all() and (even == edges).all())


def _histogram(x: Array, edges: Array, *weights: Array) -> Array:
    if not edges.size:
        raise RuleError("needs at least one edge")
    x = x.astype(np.uint8) if x.dtype == dtypes.BOOL else x  # NumPy converts too, but warns.
    weight = weights[0] if weights else None
    if (
        x.size >= _MIN_DIRECT_BINNING
        and x.dtype == edges.dtype == dtypes.F64
        and _are_evenly_spaced(edges)
    ):
        return np.histogram(x, edges.size - 1, (edges[0], edges[-1]), weights=weight)[0]
    return np.histogram(x, edges, weights=weight)[0]


define(
    "np.histogram",  # Takes values, the edges of the bins, and optional weights.
    kind=KernelKind.REDUCTION,
    run=_histogram,
    type_rule=tensor_rule(
        _histogram_shape, lambda *operands: type_rules.probe_dtype(_histogram, *operands)
    ),
    arity=(2, 3),
    work=per_operand(50),
    gradient=gradients.HISTOGRAM,
    examples=[example((9,), _EDGES), example((9,), _EDGES, (9,))],
)


def _bincount(x: Array, *weights: Array) -> Array:
    counts = np.bincount(
        index_expr.as_index_array(x), *(w.astype(F64, copy=False) for w in weights)
    )
    return counts.astype(F64, copy=False) if weights else counts


def _bincount_shape(x: Shape, *weights: Shape) -> Shape:
    if len(x) != 1 or any(len(w) != 1 or dims.differ(w[0], x[0]) for w in weights):
        raise RuleError("needs one dimension, and as many weights as values")
    return (UNKNOWN,)


def _bincount_dtype(x: DType, *weights: DType) -> DType:
    if any(w.kind in dtypes.COMPLEX_OR_STRING_KINDS for w in weights):
        raise RuleError(f"weights must be real, got {type_rules.format_dtypes(weights)}")
    return type_rules.require_integer_indices(F64 if weights else I64, x)


define(
    "np.bincount",
    kind=KernelKind.REDUCTION,
    run=_bincount,
    type_rule=tensor_rule(_bincount_shape, _bincount_dtype),
    arity=(1, 2),
    work=per_operand_read(20),
    shape_operands=slice(1),
    gradient=gradients.BINCOUNT,
    examples=[example(_BINS), example(_BINS, (3,))],
)
