"""Conversion between dtypes, strings included."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import DTYPE
from mlrt_ops.core.dtypes import STRING, Array, DType
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import per_result
from mlrt_ops.gradients.combinators import pass_through


def _astype(x: Array, dtype: DType) -> Array:
    """`x.astype(dtype)`, extended to strings, complex to real, and all pairs of ml_dtypes."""
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return np.array([str(item) for item in x.flat], object).reshape(x.shape)
    if x.dtype == STRING:
        return np.array([_parse_number(item, dtype) for item in x.flat], dtype).reshape(x.shape)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if not np.can_cast(x.dtype, dtype, "unsafe"):  # ml_dtypes lacks some pairs of its own types.
        x = x.astype(dtypes.F32)
    return x.astype(dtype)


def _cast_expr(x: Expr, dtype: DType) -> Expr:
    """The scalar expression of a cast. A cast to a 16-bit float gives float32.

    The rounding to 16 bits happens when the result is stored, in `float16_expr.store`. A float64
    is cast directly instead, because going through float32 would round twice.
    """
    return x.cast(dtypes.F32 if dtype in FLOAT16_DTYPES and x.dtype != dtypes.F64 else dtype)


def _prepare_cast(x: TensorType, dtype: DType) -> Callable[..., Any] | None:
    """NumPy's plain `astype`, if both dtypes are NumPy's own real ones and they differ."""
    are_numpy_reals = all(d.kind in "biuf" and not dtypes.is_extension(d) for d in (x.dtype, dtype))
    return operator.methodcaller("astype", dtype) if are_numpy_reals and x.dtype != dtype else None


def _parse_number(text: str, dtype: DType) -> complex:
    if dtype.kind == "c":
        return complex(text)
    is_integer = dtypes.is_integer(dtype) and text.strip().lstrip("+-").isdigit()
    return int(text) if is_integer else float(text)  # Through a float, long integers lose digits.


ASTYPE = define(
    "np.astype",
    kind=KernelKind.ELEMENTWISE,
    run=_astype,
    type_rule=tensor_rule(type_rules.same_shape, lambda x, dtype: dtype),
    attributes={"dtype": DTYPE},
    work=per_result(1),
    aliases=True,
    scalar_expr=_cast_expr,
    widens_float16=True,
    prepare=_prepare_cast,
    identity_operand=lambda x: 0,
    axis_map=axis_maps.elementwise,
    gradient=pass_through,
    examples=[
        example(np.array([[7, -7, 0], [3, 1, -128]], np.int8), dtype=dtypes.F32),
        example((2, 3), dtype=STRING),
    ],
)
