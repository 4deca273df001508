"""Formulas: what a fusable kernel computes for one element, as a graph of primitives.

A formula is plain data. Passes build one to learn whether a kernel can be fused, and
`native.rows` turns one into vector code. Operands of a primitive have one dtype.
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
    """One node. `detail` is an input's position, a literal's bytes or a function's name."""

    __slots__ = ("op", "args", "dtype", "detail", "rank", "bounds")

    def __init__(
        self, op: str, args: tuple[Expr, ...], dtype: DType, detail: Any = None, rank: int = 0
    ) -> None:
        if dtype.kind not in "iub" and dtype not in (F32, F64):
            raise Unsupported(f"native code does not compute in {dtype}")
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        self.rank: int = max((arg.rank for arg in args), default=rank)
        self.bounds: tuple[int, int] | None = None  # Of an integer input, if they are known.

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
        return value if isinstance(value, Expr) else Expr.literal(value, self.dtype)

    def apply(self, op: str, *others: Operand) -> Expr:
        args = (self, *map(self.like, others))
        if self.dtype.kind not in _KINDS[op] or any(arg.dtype != self.dtype for arg in args):
            raise Unsupported(f"native code has no {op!r} for these {self.dtype} operands")
        return Expr(op, args, BOOL if op[0] in "<>=!" else self.dtype)

    def cast(self, dtype: DType) -> Expr:
        if dtype == self.dtype:
            return self
        if self.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4:
            raise Unsupported(
                f"native code does not cast floats to {dtype}"
            )  # With no one instruction for it, compilers differ out of range.
        if self.op == "literal":
            return Expr.literal(self.constant.astype(dtype), dtype)
        return self.apply("!=", 0) if dtype == BOOL else Expr("cast", (self,), dtype)

    def reinterpret(self, dtype: DType) -> Expr:
        return Expr("bits", (self,), dtype)

    def where(self, yes: Expr, no: Operand) -> Expr:
        return Expr("select", (self.cast(BOOL), yes, yes.like(no)), yes.dtype)

    def by_library(self, name: str, x: Expr, otherwise: Expr) -> Expr:
        """Where this is true, which should be rare, the C library's function of `x`."""
        return Expr("library", (self, x, otherwise), x.dtype, name)

    def provided(self, condition: Expr) -> Expr:
        """Itself. Where `condition` is false, which should be rare, the whole tape fails."""
        return Expr("provided", (condition, self), self.dtype)

    def maximum(self, other: Operand) -> Expr:
        """The larger; NaN if either is."""
        return ((self > other) | self.apply("!=", self)).where(self, other)

    def minimum(self, other: Operand) -> Expr:
        return ((self < other) | self.apply("!=", self)).where(self, other)

    def along(self, *axes: int) -> Expr:
        """Itself, if `axes` is just the last one: native code reduces along rows only."""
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


# A formula in a form that hashes: nodes in dependency order, with arguments as positions.
Node: TypeAlias = tuple[str, tuple[int, ...], DType, Any]


def flatten(root: Expr) -> tuple[Node, ...]:
    """The nodes that `root` needs, equal ones merged. The root is the last."""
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
