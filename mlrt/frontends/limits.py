"""The limit on the size of a tensor, which every importer enforces."""

from __future__ import annotations

from mlrt_ops.core import dims
from mlrt_ops.core.types import RuleError, TensorType, Type

# A tiny file can declare a tensor of any size. Above this, it is refused before any allocation.
MAX_BYTES = 1 << 36


def check_tensor_size(type: Type) -> None:
    """Raise `RuleError` if `type` is a tensor whose static size is over `MAX_BYTES`."""
    if isinstance(type, TensorType):
        size = dims.static_size(type.shape) or 0
        if size * type.dtype.itemsize > MAX_BYTES:
            raise RuleError(f"a {type} is too large: the limit is {MAX_BYTES >> 30} GiB")
