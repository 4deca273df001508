"""The members of a fusion group, and how their scalar expressions are built."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt_ops.core import float16_expr
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.float16_expr import FLOAT16_DTYPES
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import TensorType, Type, dtype_of


@attrs.frozen
class Member:
    """One kernel of a fusion group.

    `operands` are indices into the group's inputs followed by the results of its members.
    """

    kernel: Kernel
    attributes: Attributes
    operands: tuple[int, ...]


def operand_expr(position: int, type: TensorType, constant: Array | None) -> Expr:
    """The scalar expression for input `position` of a group. A scalar constant is a literal."""
    is_float16 = type.dtype in FLOAT16_DTYPES
    if constant is not None and constant.ndim == 0:
        return Expr.literal(constant, F32 if is_float16 else constant.dtype)
    if is_float16:
        bits = Expr.input(position, float16_expr.STORAGE_DTYPE, type.rank)
        return float16_expr.load(bits, type.dtype)
    return Expr.input(position, type.dtype, type.rank)


def kernel_expr(
    kernel: Kernel, attributes: Attributes, operands: Sequence[Type], exprs: Sequence[Expr]
) -> Expr:
    """The scalar expression of `kernel` applied to `exprs`, whose types are `operands`.

    A reduction's expression keeps its last axis, with size 1, even if the kernel's result does not.
    Raises `Unsupported` if the kernel has no scalar expression for these types and attributes.
    """
    data, resolved = kernel.resolve(operands, attributes)
    if kernel.scalar_expr is None or len(data) < len(operands):
        raise Unsupported(f"{kernel.name} has no fixed elementwise form")
    (result,) = kernel.infer(operands, attributes)
    assert isinstance(result, TensorType)
    uses_float16 = any(dtype_of(x) in FLOAT16_DTYPES for x in (*operands, result))
    if uses_float16 and not kernel.widens_float16:
        raise Unsupported(f"native {kernel.name} does not take 16-bit floats")
    expr = kernel.scalar_expr(*exprs, **resolved)
    returns_float16 = result.dtype in FLOAT16_DTYPES
    if expr.dtype != (F32 if returns_float16 else result.dtype):
        raise Unsupported(f"native {kernel.name} cannot give {result.dtype}")
    return float16_expr.round_to(expr, result.dtype) if returns_float16 else expr
