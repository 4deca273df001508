"""Matrix products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops import blas, dims, dtypes, rules
from mlrt_ops.attributes import Attributes
from mlrt_ops.dims import Shape
from mlrt_ops.dtypes import F32, Array
from mlrt_ops.kernel import Tuned, define, example, tensor_rule
from mlrt_ops.team import Team
from mlrt_ops.types import RuleError, TensorType
from mlrt_ops.work import Work, traffic

# Below this many multiply-adds, compiling a kernel would take longer than it could ever save.
_NATIVE_PRODUCTS = 1 << 21
_NATIVE_WEIGHTS = 1 << 16
_SPLIT_PRODUCTS = 1 << 24
_SPLIT_ROWS = 256


def matmul(a: Array, b: Array) -> Any:
    if a.dtype.itemsize < 4 and dtypes.is_float(a.dtype) and a.dtype == b.dtype:
        return matmul(a.astype(F32), b.astype(F32)).astype(a.dtype)  # NumPy has no fast loop.
    if a.size + b.size < blas.THREADLESS_ELEMENTS:
        return np.matmul(a, b)
    with blas.one_thread:
        return np.matmul(a, b)


def _shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise RuleError(f"cannot multiply shape {list(a)} by {list(b)}: one is a scalar")
    rows = b[-2] if len(b) > 1 else b[0]
    if dims.differ(a[-1], rows):
        raise RuleError(
            f"cannot multiply shape {list(a)} by {list(b)}: "
            f"the left has {a[-1]} columns but the right has {rows} rows"
        )
    return (*rules.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _dtype(a: dtypes.DType, b: dtypes.DType) -> dtypes.DType:
    rules.numeric(a, b)
    return a if a == b else np.matmul.resolve_dtypes((a, b, None))[-1]


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    # Only float32 runs at the full rate, and NumPy's integer product is a plain loop.
    slowdown = 1 if result.dtype == F32 else 40 if result.dtype.kind in "iub" else 2
    flops = result.size * operands[0].shape[-1] * 2 * slowdown
    return Work(flops, traffic(*operands, result), "matrix")


class TunedMatmul:
    """Chooses by shape and dtype: native code, NumPy split by rows, or (None) plain NumPy."""

    def __init__(self, weights: Array | None) -> None:
        self._weights = weights if weights is not None and weights.ndim == 2 else None

    @functools.cached_property
    def _native(self) -> Tuned:
        from mlrt_ops.native.gemm import Gemm

        return Gemm(self._weights)

    def __call__(self, team: Team, a: Array, b: Array) -> Any:
        if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
            return None
        products = max(a.size * b.shape[-1], b.size * a.shape[-2])
        if a.dtype == F32 and b.dtype == F32 and a.size and b.size:
            packed = self._weights is not None
            worth_it = products >= _NATIVE_PRODUCTS or (packed and b.size >= _NATIVE_WEIGHTS)
            # With few rows or columns, most of a native tile would be padding.
            if worth_it and b.shape[-1] >= 8 and (packed or a.shape[-2] >= 4):
                return self._native(team, a, b)
        if products >= _SPLIT_PRODUCTS and a.shape[-2] >= 2 * _SPLIT_ROWS:
            return _split_by_rows(team, a, b)
        return None


def _split_by_rows(team: Team, a: Array, b: Array) -> Array:
    shape: Any = _shape(a.shape, b.shape)
    result = np.empty(shape, _dtype(a.dtype, b.dtype))

    def block(index: int) -> None:
        rows = (..., slice(index * _SPLIT_ROWS, (index + 1) * _SPLIT_ROWS), slice(None))
        result[rows] = matmul(a[rows], b)

    team.each(block, -(-a.shape[-2] // _SPLIT_ROWS))
    return result


define(
    "np.matmul",
    run=matmul,
    rule=tensor_rule(_shape, _dtype),
    arity=(2, 2),
    work=_work,
    tune=lambda constants: TunedMatmul(constants[1]),
    examples=[example((2, 3), (3, 4)), example((5, 1, 2, 3), (4, 3, 2)), example((3,), (2, 3, 4))],
)
