"""The lowering rule for `mlrt.ensure`, which spares a native plan a host callback."""

from __future__ import annotations

from mlrt_ops.core.dtypes import BOOL, I64
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import all_same
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.folding import counting
from mlrt_ops.lowering.views import Sizes, View

_OUT_OF_RANGE = 2**62


def ensure(emitter: Emitter, shape: Sizes, x: View, condition: View, message: str) -> View:
    """Gathers each element of `x`, by an index that is out of range where `condition` is false.

    That fails the plan, and the region's fallback then raises the error with its message.
    """
    if condition.dtype != BOOL or not all_same(condition.shape, shape):
        raise Unsupported("native code checks only a condition with a bool for each element")
    if x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported(f"native code does not gather {x.dtype}")
    indices = emitter.elementwise_into(_index_if, View.new(I64, shape), counting(shape), condition)
    return emitter.gather(reshape(emitter, (x.size,), x), indices, 0, shape)


def _index_if(index: Expr, condition: Expr) -> Expr:
    return condition.where(index, _OUT_OF_RANGE)
