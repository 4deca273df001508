"""The lowering rule for `nn.splice`, which writes rows into a key/value cache."""

from __future__ import annotations

import math

import numpy as np

from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import same
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.folding import counting, is_few_integers
from mlrt_ops.lowering.views import Sizes, View


def splice(emitter: Emitter, shape: Sizes, x: View, rows: View, starts: View) -> View:
    """Lowers to one pass that selects each element, or to a view if known starts allow that."""
    length, count = shape[-2], rows.shape[-2]
    if is_few_integers(starts):
        if all(start >= length for start in starts.integers):
            return x
        if all(start == 0 for start in starts.integers) and count >= length:
            return rows.narrow(len(shape) - 2, 0, length)
    if x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported(f"native code does not move {x.dtype}")
    starts = reshape(emitter, (shape[0], *[1] * (len(shape) - 1)), starts)
    positions, row_count = counting((length, 1)), View.of_integers([count], I64, ())
    if not same(count, 1):  # Repeat the first and last rows, until there is one at each position.
        blocks, indices = counting((*shape[:-2], 1, 1)), View.new(I64, (*shape[:-1], 1))
        emitter.elementwise_into(_nearest_row, indices, blocks, positions, starts, row_count)
        table = reshape(emitter, (math.prod(rows.shape[:-1]), shape[-1]), rows)
        rows = emitter.gather(table, indices.index(len(shape) - 1, 0), 0, shape)
    bits = np.dtype(f"u{x.dtype.itemsize}")
    result, *sources = (view.reinterpret(bits) for view in (View.new(x.dtype, shape), x, rows))
    emitter.elementwise_into(_select, result, *sources, positions, starts, row_count)
    return result.reinterpret(x.dtype)


def _nearest_row(block: Expr, position: Expr, start: Expr, count: Expr) -> Expr:
    return block * count + (position - start.cast(I64)).maximum(0).minimum(count - 1)


def _select(old: Expr, new: Expr, position: Expr, start: Expr, count: Expr) -> Expr:
    start = start.cast(I64)
    return (position < start).where(old, (position - start < count).where(new, 0))
