"""Queries about an IR value at import time: its dtype, its shape and perhaps its elements."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import RuleError, TensorType, Type

_MAX_CASE = 6  # The largest rank or size that a node is specialised for. Each case adds a branch.


@attrs.define
class NeedsStaticShape(Exception):
    """Raised by a translator that needs an input's rank, or one dimension, which is dynamic.

    The importer catches it, translates the node once for each of `candidate_types`, and emits a
    branch that selects among those at run time.
    """

    value: Value
    axis: int | None  # The dimension that is needed, or None for the rank.

    def candidate_types(self) -> list[Type]:
        """The types to specialise for. In entry `n`, the missing rank or dimension is `n`."""
        element, cases = dtype(self.value), range(_MAX_CASE + 1)
        if self.axis is None:
            return [TensorType(element, (UNKNOWN,) * n) for n in cases]
        others = (UNKNOWN,) * (len(require_shape(self.value)) - 1)
        before, after = others[: self.axis], others[self.axis :]
        return [TensorType(element, (*before, n, *after)) for n in cases]


def dtype(x: Value) -> DType:
    """Return the dtype of `x`. Raises `RuleError` unless `x` is a tensor with a known dtype."""
    element = types.dtype_of(x.type)
    if element is None:
        raise RuleError(f"needs a tensor of known element type, got {x.type}")
    return element


def narrow_dtype(x: Value) -> DType | None:
    """The dtype of a tensor or of a container's tensors, if it is a float narrower than float32."""
    element = types.dtype_of(types.innermost_type(x.type))
    is_narrow = element is not None and dtypes.is_float(element) and element.itemsize < 4
    return element if is_narrow else None


def check_same_dtype(*operands: Value) -> None:
    """Refuse operands of different dtypes. ONNX never promotes, so such a model is broken."""
    if len({dtype(x) for x in operands}) > 1:
        raise RuleError(
            f"its inputs must have one element type, got {', '.join(str(x.type) for x in operands)}"
        )


def rank(x: Value) -> int | None:
    """Return the rank of `x`, or None if it is unknown or `x` is not a tensor."""
    return x.type.rank if isinstance(x.type, TensorType) else None


def require_shape(x: Value) -> Shape:
    """The shape of one of a node's inputs. Raises `NeedsStaticShape` if the rank is unknown."""
    if not isinstance(x.type, TensorType):
        dtype(x)  # Refuses a value that is not a tensor at all.
        raise NeedsStaticShape(x, axis=None)
    return x.type.shape


def require_last_dim(x: Value) -> int:
    """The last dimension of one of a node's inputs. Raises `NeedsStaticShape` if it is dynamic.

    Use this only for a dimension that is always small, since only small sizes are specialised for.
    """
    shape = require_shape(x)
    if not shape:
        raise RuleError("needs at least one dimension, got a scalar")
    if not isinstance(size := shape[-1], int):
        raise NeedsStaticShape(x, len(shape) - 1)
    return size


def static_length(x: Value) -> int | None:
    """The length of `x`, if it is a vector of fixed length."""
    shape = types.shape_of(x.type)
    return shape[0] if len(shape) == 1 and isinstance(shape[0], int) else None


def constant_value(x: Value) -> Array | None:
    """The elements of `x`, if it is a constant or type inference knows all of them."""
    if x.constant is not None:
        return x.constant
    type: Any = x.type
    if not isinstance(x.type, TensorType) or type.values is None:
        return None
    if dims.static_size(type.values) is None:
        return None
    return np.array(type.values, type.dtype).reshape(type.shape)


def symbolic_value(x: Value) -> Any:
    """The elements of `x` as an object array of `Dim`, if type inference tracks them; or None."""
    type: Any = x.type
    values = type.values if isinstance(x.type, TensorType) else None
    return None if values is None else np.array(values, object).reshape(type.shape)
