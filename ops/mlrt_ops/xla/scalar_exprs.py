"""Lowers an elementwise kernel from the scalar expression in its record."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.scalar_expr import Expr, Node, Unsupported, flatten
from mlrt_ops.xla import rules
from mlrt_ops.xla.rules import Traced

# The primitives that are missing serve the CPU's own transcendental functions, and its reductions.
_PRIMITIVES: dict[str, Callable[..., Traced]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(jnp, name) for name in ("sqrt", "floor", "ceil", "rint", "trunc", "copysign")},
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "quotient": lax.div,
    "div": rules.divide,
    "select": jnp.where,
}
_SUPPORTED = {*_PRIMITIVES, "input", "literal", "cast"}


def expression_of(
    kernel: Kernel, operands: Sequence[tuple[DType, int]], attributes: Attributes
) -> Sequence[Node] | None:
    """Return the kernel's expression for operands of these dtypes and ranks, if XLA can run it."""
    if kernel.scalar_expr is None or kernel.kind is not KernelKind.ELEMENTWISE:
        return None
    try:
        inputs = [
            Expr.input(position, rules.wide_dtype(dtype) if kernel.widens_float16 else dtype, rank)
            for position, (dtype, rank) in enumerate(operands)
        ]
        nodes = flatten(kernel.scalar_expr(*inputs, **attributes))
    except Unsupported:
        return None
    return nodes if _SUPPORTED.issuperset(node[0] for node in nodes) else None


def evaluate(nodes: Sequence[Node], operands: Sequence[Traced]) -> Traced:
    values: list[Any] = []
    for op, positions, dtype, detail in nodes:
        arguments = [values[position] for position in positions]
        if op == "input":
            values.append(operands[detail].astype(dtype))
        elif op == "literal":
            values.append(literal(np.frombuffer(detail, dtype).reshape(())))
        elif op == "cast":
            values.append(rules.convert(arguments[0], dtype))
        else:
            values.append(_PRIMITIVES[op](*arguments))
    return values[-1]


def literal(array: Any) -> Traced:
    """Return a constant. XLA may not see a float's value, or it would turn `x + c - c` into `x`."""
    constant = jnp.asarray(array)
    return constant if array.dtype.kind in "iub" else lax.optimization_barrier(constant)
