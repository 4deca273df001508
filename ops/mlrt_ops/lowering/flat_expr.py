"""A scalar expression in the flat, interned form that a back end is given."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import REDUCTIONS, Expr, Node, flatten


@attrs.frozen(eq=False)
class FlatExpr:
    """A scalar expression as a list of nodes, interned by `of`.

    Equal expressions are normally one object, so hashing is by identity, which is fast.
    """

    nodes: tuple[Node, ...]  # In dependency order. The last one is the result.
    positions: tuple[int, ...]  # The operand that each input node reads, in the nodes' order.
    reductions: int  # The number of nodes that reduce along the last axis.

    @staticmethod
    def of(root: Expr) -> FlatExpr:
        return _intern(flatten(root))


@functools.lru_cache(1024)
def _intern(nodes: tuple[Node, ...]) -> FlatExpr:
    positions = tuple(detail for op, _, _, detail in nodes if op == "input")
    return FlatExpr(nodes, positions, sum(op in REDUCTIONS for op, _, _, _ in nodes))


@functools.cache
def trace_function(function: Callable[..., Expr], *dtypes: DType) -> FlatExpr:
    """The expression that `function` builds from inputs of these dtypes.

    The cache is unbounded and keyed by the function's identity, so pass no fresh closures.
    """
    inputs = (Expr.input(position, dtype, 1) for position, dtype in enumerate(dtypes))
    return FlatExpr.of(function(*inputs))
