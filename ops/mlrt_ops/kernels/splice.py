"""Writes rows into a key/value cache, at a position of its own for each entry of a batch.

`nn.splice(x, rows, starts)` has the shape of `x`. Along axis -2, entry `b` is `x` up to
`starts[b]`, then `rows`, and then zeros. Rows that fall outside `x` at either end are dropped.
A scatter could do this too, but has no native form, and never returns its operand unchanged.
"""

from __future__ import annotations

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.gradient_rule import LinearRule, Term, nn
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.lowering import splice as lowering


def _shape(x: Shape, rows: Shape, starts: Shape) -> Shape:
    if len(x) < 3 or len(rows) != len(x) or len(starts) != 1:
        raise RuleError(
            "needs two tensors of one rank of at least 3, and a vector of starts, "
            f"got shapes {list(x)}, {list(rows)} and {list(starts)}"
        )
    if any(map(dims.differ, (*x[:-2], x[-1], x[0]), (*rows[:-2], rows[-1], starts[0]))):
        raise RuleError(f"cannot write rows {list(rows)} into {list(x)} at starts {list(starts)}")
    return x


def _dtype(x: DType, rows: DType, starts: DType) -> DType:
    if x != rows or x == dtypes.STRING or starts.kind != "i":
        raise RuleError(
            f"needs numbers of one dtype and signed integer starts, got {x}, {rows} and {starts}"
        )
    return x


def _splice(x: Array, rows: Array, starts: Array) -> Array:
    _shape(x.shape, rows.shape, starts.shape)
    _dtype(x.dtype, rows.dtype, starts.dtype)
    length = x.shape[-2]
    if (starts >= length).all():
        return x
    result = np.zeros(x.shape, x.dtype)
    for entry, start in enumerate(starts.tolist()):
        first, end = (min(max(edge, 0), length) for edge in (start, start + rows.shape[-2]))
        result[entry, ..., :first, :] = x[entry, ..., :first, :]
        if first < end:
            result[entry, ..., first:end, :] = rows[entry, ..., first - start : end - start, :]
    return result


def _axis_map(use: KernelUse) -> list[AxisMap]:
    rank = use.first_operand_rank
    return [*(axis_maps.right_aligned(rank, rank, [rank - 2]) for _ in range(2)), [0]]


def _gradient(position: int, g: Term, y: Term, x: Term, rows: Term, starts: Term) -> Term:
    zeros = g.coerce(0).broadcast_like(rows)
    return nn.splice(g, zeros, starts) if position == 0 else nn.splice(zeros, g, -starts)


SPLICE = define(
    "nn.splice",
    kind=KernelKind.COPY,
    run=_splice,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(3, 3),
    aliases=True,
    axis_map=_axis_map,
    lowering=lowering.splice,
    gradient=LinearRule(_gradient, linear_operands=(0, 1)),
    examples=[
        example((4, 2, 5, 3), (4, 2, 2, 3), np.array([1, -1, 4, 7])),
        example((2, 5, 3), (2, 1, 3), np.array([0, 4], np.int32)),
        example((2, 5, 3), (2, 1, 3), np.array([5, 6])),
        example((2, 2, 3), (2, 4, 3), np.array([0, 0])),
    ],
)
