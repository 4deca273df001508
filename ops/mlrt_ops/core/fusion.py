"""The members of a fused group, and their formulas."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt_ops.core import float16_expr
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import TensorType, Type, dtype_of


@attrs.frozen
class Member:
    """One kernel of a group. Operands count the group's inputs first, then its members."""

    kernel: Kernel
    attributes: Attributes
    operands: tuple[int, ...]


def operand_expr(position: int, type: TensorType, constant: Array | None) -> Expr:
    """An operand as formulas see it: scalar constants become literals."""
    is_half = type.dtype in float16_expr.FLOAT16_DTYPES
    if constant is not None and constant.ndim == 0:
        return Expr.literal(constant, F32 if is_half else constant.dtype)
    if is_half:
        return float16_expr.loaded(Expr.input(position, float16_expr.STORED, type.rank), type.dtype)
    return Expr.input(position, type.dtype, type.rank)


def kernel_expr(
    kernel: Kernel, given: Attributes, operands: Sequence[Type], exprs: Sequence[Expr]
) -> Expr:
    """If this has a higher rank than the kernel's result, its last axis, of 1, is dropped."""
    data, attributes = kernel.resolve(operands, given)
    if kernel.scalar_expr is None or len(data) < len(operands):
        raise Unsupported(f"{kernel.name} has no fixed elementwise form")
    (result,) = kernel.infer(operands, given)
    assert isinstance(result, TensorType)
    if not kernel.widens_float16 and any(
        dtype_of(x) in float16_expr.FLOAT16_DTYPES for x in (*operands, result)
    ):
        raise Unsupported(f"native {kernel.name} does not take 16-bit floats")
    expr, is_half = (
        kernel.scalar_expr(*exprs, **attributes),
        result.dtype in float16_expr.FLOAT16_DTYPES,
    )
    if expr.dtype != (F32 if is_half else result.dtype):
        raise Unsupported(f"native {kernel.name} cannot give {result.dtype}")
    return float16_expr.rounded(expr, result.dtype) if is_half else expr
