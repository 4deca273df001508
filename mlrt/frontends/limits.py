"""What no importer accepts."""

from __future__ import annotations

from mlrt_ops.core import dims
from mlrt_ops.core.types import RuleError, TensorType, Type

MAX_BYTES = 1 << 36


def check_tensor_size(type: Type) -> None:
    if isinstance(type, TensorType):
        size = dims.static_size(type.shape) or 0
        if size * type.dtype.itemsize > MAX_BYTES:
            raise RuleError(f"a {type} is too large: the limit is {MAX_BYTES >> 30} GiB")
