"""Scalar expressions: what a fusable kernel computes for one element, as a graph of primitives.

An expression is plain data. Passes build one to learn whether a kernel can be fused, and a backend
turns it into vector code. The arguments of a primitive all have one dtype. A primitive in
`REDUCTIONS` reduces along the last axis.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from mlrt_ops.core.dtypes import BOOL, F32, F64, DType

Operand: TypeAlias = "Expr | float"

REDUCTIONS = ("row_sum", "row_max", "row_min")

# The dtype kinds that each primitive takes.
_KINDS = {
    **dict.fromkeys(["add", "sub", "mul", "neg", "abs"], "fiu"),
    **dict.fromkeys(["div", "fma", "sqrt", "floor", "ceil", "rint", "trunc", "copysign"], "f"),
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], "fiub"),
    **dict.fromkeys(["and", "or", "xor"], "iub"),
    **dict.fromkeys(["shl", "shr", "quotient"], "iu"),
    "mul_q31": "i",  # (a * b + 2**30) >> 31, of int32 and with a 64-bit product.
    **dict.fromkeys([*REDUCTIONS, "row_length"], "f"),
}


class Unsupported(Exception):
    """Native code does not cover these dtypes or attributes, so NumPy will do the work.

    `reason` is a clause that can be shown to a user, such as "np.sort has no native form".
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Expr:
    """One node of a scalar expression.

    `detail` is an input's position, a literal's bytes or a C function's name. `rank` is the highest
    rank among the inputs that the node depends on.
    """

    __slots__ = ("op", "args", "dtype", "detail", "rank", "bounds")

    def __init__(
        self, op: str, args: tuple[Expr, ...], dtype: DType, detail: Any = None, rank: int = 0
    ) -> None:
        if dtype.kind not in "iub" and dtype not in (F32, F64):
            raise Unsupported(f"native code does not compute in {dtype}")
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        self.rank: int = max((arg.rank for arg in args), default=rank)
        self.bounds: tuple[int, int] | None = None  # The range of a whole-number input, if known.

    @staticmethod
    def input(position: int, dtype: DType, rank: int) -> Expr:
        return Expr("input", (), dtype, position, rank)

    @staticmethod
    def literal(value: Any, dtype: DType) -> Expr:
        return Expr("literal", (), dtype, np.array(value, dtype).tobytes())

    @property
    def constant(self) -> Any:
        """A literal's value; None for any other node."""
        return np.frombuffer(self.detail, self.dtype)[0] if self.op == "literal" else None

    def like(self, value: Operand) -> Expr:
        """`value` as an expression. A Python number becomes a literal of this node's dtype."""
        return value if isinstance(value, Expr) else Expr.literal(value, self.dtype)

    def apply(self, op: str, *others: Operand) -> Expr:
        """The primitive `op` of this node and `others`. A comparison gives a boolean."""
        args = (self, *map(self.like, others))
        if self.dtype.kind not in _KINDS[op] or any(arg.dtype != self.dtype for arg in args):
            raise Unsupported(f"native code has no {op!r} for these {self.dtype} operands")
        return Expr(op, args, BOOL if op[0] in "<>=!" else self.dtype)

    def cast(self, dtype: DType) -> Expr:
        if dtype == self.dtype:
            return self
        if self.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4:
            # No single instruction does this, so compilers disagree on values out of range.
            raise Unsupported(f"native code does not cast floats to {dtype}")
        if self.op == "literal":
            return Expr.literal(self.constant.astype(dtype), dtype)
        return self.apply("!=", 0) if dtype == BOOL else Expr("cast", (self,), dtype)

    def reinterpret(self, dtype: DType) -> Expr:
        """The same bits, read as `dtype`."""
        return Expr("bits", (self,), dtype)

    def where(self, yes: Expr, no: Operand) -> Expr:
        """`yes` where this node is true, and `no` elsewhere."""
        return Expr("select", (self.cast(BOOL), yes, yes.like(no)), yes.dtype)

    def call_library(self, name: str, x: Expr, otherwise: Expr) -> Expr:
        """Select the C library's `name(x)` where this node is true, and `otherwise` elsewhere.

        The call is slow, so the condition should rarely hold.
        """
        return Expr("library", (self, x, otherwise), x.dtype, name)

    def provided(self, condition: Expr) -> Expr:
        """Return this value with a guard, which fails the native plan if `condition` is ever false.

        A failure is costly, so it should be rare.
        """
        return Expr("provided", (condition, self), self.dtype)

    def maximum(self, other: Operand) -> Expr:
        """The larger of the two, or NaN if either is NaN."""
        return ((self > other) | self.apply("!=", self)).where(self, other)

    def minimum(self, other: Operand) -> Expr:
        return ((self < other) | self.apply("!=", self)).where(self, other)

    def require_last_axis(self, *axes: int) -> Expr:
        """Return this node, or raise `Unsupported` unless `axes` is just the last axis."""
        if self.rank == 0 or axes not in ((-1,), (self.rank - 1,)):
            raise Unsupported("fused native code works along the last axis only")
        return self

    def row_mean(self) -> Expr:
        return self.apply("row_sum") / self.apply("row_length")

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __neg__(self) -> Expr:
        return self.apply("neg")

    def __abs__(self) -> Expr:
        return self.apply("abs")

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("<", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.apply(">", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)


# A node of a flattened, hashable expression: (op, positions of its arguments, dtype, detail).
Node: TypeAlias = tuple[str, tuple[int, ...], DType, Any]


def flatten(root: Expr) -> tuple[Node, ...]:
    """The nodes that `root` needs, in dependency order, with equal ones merged."""
    nodes: dict[Node, int] = {}
    position: dict[int, int] = {}
    stack = [root]
    while stack:
        expr = stack[-1]
        if pending := [arg for arg in expr.args if id(arg) not in position]:
            stack += reversed(pending)
            continue
        node = (expr.op, tuple(position[id(a)] for a in expr.args), expr.dtype, expr.detail)
        position[id(stack.pop())] = nodes.setdefault(node, len(nodes))
    return tuple(nodes)
