"""Evaluates ops on constants while a model is being imported.

The passes fold constants too, but two cases cannot wait for them:

- Ranks, axes and the choice of a branch depend on small integer computations, and they fix the
  signatures of functions before any pass runs. `fold_small` evaluates those as they are emitted.
- The passes fold within one function. A weight that is transposed outside a loop would reach the
  loop's body as an argument, and could not be packed or folded there. `WeightFolder` evaluates it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx.static_info import constant_value, dtype
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims
from mlrt_ops.core.constant_folding import fold_kernel
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.quantized_weights import MIN_NARROW_ELEMENTS
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.host import spill

_SMALL_ELEMENTS = 256  # Enough for shapes, pads and scales.
_SMALL_PICOSECONDS = 10**8  # 0.1 ms of estimated work, which keeps the import fast.
# A weight is folded through a short chain of ops, each about as cheap as a copy.
_WEIGHT_MAX_DEPTH = 8
_WEIGHT_PICOSECONDS_PER_ELEMENT = 2000


def fold_small(op: Op) -> Array | None:
    """The result of `op`, if inference knows it, or if it is a small computation on constants."""
    if not is_droppable(op):
        return None
    if (array := constant_value(op.results[0])) is not None:
        return array
    arrays = [
        constant_value(x) if _has_at_most(x.type, _SMALL_ELEMENTS) else None for x in op.operands
    ]
    return _evaluate(op, arrays, _SMALL_ELEMENTS, _SMALL_PICOSECONDS)


class WeightFolder:
    """Evaluates values of any size that are a few cheap ops away from constants, once each."""

    def __init__(self) -> None:
        self._cache: dict[Value, Array | None] = {}

    def fold(self, x: Value, max_depth: int = _WEIGHT_MAX_DEPTH) -> Array | None:
        """Return the elements of `x`, or None if they cannot be computed cheaply.

        Folding stops at any op whose result has more elements than its operands together.
        """
        if (array := constant_value(x)) is not None or x.op is None or not max_depth:
            return array
        if x not in self._cache:
            arrays = [self.fold(operand, max_depth - 1) for operand in x.op.operands]
            distinct_sizes = {id(array): array.size for array in arrays if array is not None}
            size = sum(distinct_sizes.values())
            self._cache[x] = _evaluate(x.op, arrays, size, size * _WEIGHT_PICOSECONDS_PER_ELEMENT)
        return self._cache[x]

    def is_widened(self, x: Value) -> bool:
        """Whether `x` is a large constant made wider, and perhaps then transposed.

        That is left to the passes, which keep weights narrow wherever they can.
        """
        if x.op is not None and x.op.name == "np.transpose":
            x = x.op.operands[0]
        if x.op is None or x.op.name not in ("np.astype", "nn.dequantize"):
            return False
        stored, *parameters = map(self.fold, x.op.operands)
        if stored is None or any(parameter is None for parameter in parameters):
            return False
        is_wider = dtype(x) == F32 and stored.itemsize < F32.itemsize
        return is_wider and stored.size >= MIN_NARROW_ELEMENTS


def _has_at_most(type: Type, elements: int) -> bool:
    size = dims.static_size(type.shape) if isinstance(type, TensorType) else None
    return size is not None and size <= elements


def _evaluate(
    op: Op, arrays: Sequence[Array | None], max_elements: int, max_picoseconds: int
) -> Array | None:
    """Fold a pure op on `arrays`. Returns None if one is missing, or if a limit is exceeded.

    An op that fails also returns None. It stays in the program, and reports its error if it runs.
    """
    kernel, result = op.definition, op.results[0].type
    if not (isinstance(kernel, Kernel) and is_droppable(op) and _has_at_most(result, max_elements)):
        return None
    if any(array is None for array in arrays):
        return None
    data, attributes = kernel.resolve(op.operand_types, op.attributes)
    work = kernel.work(data, result, attributes).picoseconds  # type: ignore[arg-type]
    if not isinstance(work, int) or work > max_picoseconds:
        return None
    folded = fold_kernel(kernel, op.attributes, op.operand_types, dict(enumerate(arrays)))
    return None if folded is None else spill.derived(np.asarray(folded.value, order="C"), arrays)
