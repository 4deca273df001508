"""The VJP rules of `np.matmul` and `nn.matmul_quantized`."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import CompositeVJP, Term, xp
from mlrt_ops.gradients.combinators import holomorphic
from mlrt_ops.gradients.term_helpers import sum_to


def _as_matrix(x: Term) -> Term:
    """Merge all axes but the last."""
    if x.is_ranked:
        return x.reshape([dims.product(x.shape[:-1]), x.shape[-1]])
    return x.reshape([xp.prod(xp.shape(x)[:-1]), x.length(-1)])


def _left_cotangent(g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        return g[..., None] * b
    if b.rank == 2:
        return g @ b.T
    if a.rank == 1:
        return sum_to((b @ g[..., None])[..., 0], a)
    return sum_to(g @ b.T, a, (*y.shape[:-1], a.shape[-1]))


def _right_cotangent(g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        return g.ravel() @ _as_matrix(a)
    if b.rank == 2:  # One matmul over the whole batch, instead of a batch of results to sum.
        return _as_matrix(a).T @ _as_matrix(g)
    if a.rank == 1:
        return a[:, None] * g[..., None, :]
    return sum_to(a.T @ g, b, (*y.shape[:-2], *b.shape[-2:]))


def _matmul(position: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    partial = _left_cotangent if position == 0 else _right_cotangent
    return partial(g, y, y.coerce(a), y.coerce(b))


MATMUL = holomorphic(_matmul)


def _dequantized_matmul(
    x: Term,
    codes: Term,
    scale: Term,
    zero: Term,
    block_indices: Any = None,
    *,
    depth: int,
    bits: int,
    block_size: int | None,
    round_input: bool,
) -> Term:
    """`nn.matmul_quantized` in simpler kernels. A gradient passes straight through any rounding."""
    dtype = x.dtype if x.dtype.itemsize > 4 else dtypes.F32
    if block_indices is None:
        block_indices = np.arange(depth) // (block_size or depth)

    def for_each_code(parameter: Term) -> Term:
        parameter = parameter.astype(dtype)
        if parameter.shape[-1:] in ((), (1,)):
            return parameter
        return xp.take(parameter, block_indices, axis=1)

    if bits < 8:
        fields = xp.right_shift(codes[..., None], np.arange(0, 8, bits, dtype=np.uint8))
        fields = xp.bitwise_and(fields, (1 << bits) - 1)
        codes = fields.reshape([codes.shape[0], codes.shape[1] * (8 // bits)])
    weights = (codes[:, :depth].astype(dtype) - for_each_code(zero)) * for_each_code(scale)
    return (x.astype(dtype) @ weights.T).astype(x.dtype)


def matmul_quantized(
    position: int, g: Term, y: Term, /, *operands: Term, **attributes: Any
) -> CompositeVJP:
    def of_one_operand(operand: Term) -> Term:
        terms = [*operands[:position], operand, *operands[position + 1 :]]
        return _dequantized_matmul(*terms, **attributes)

    return CompositeVJP(of_one_operand, operands[position], g)
