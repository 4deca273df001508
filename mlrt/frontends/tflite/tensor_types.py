"""Converts a TFLite tensor's declaration to mlrt's types."""

from __future__ import annotations

from mlrt.frontends.limits import check_tensor_size
from mlrt.frontends.tflite.schema import Tensor
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError, TensorType


def declared_dtype(tensor: Tensor) -> DType:
    if tensor.dtype is None:
        raise RuleError(f"tensor {tensor.name!r} is a resource or a variant, not data")
    return tensor.dtype


def declared_type(tensor: Tensor) -> TensorType:
    shape = tuple(UNKNOWN if size == -1 else size for size in tensor.shape_signature)
    type = TensorType(declared_dtype(tensor), shape)
    check_tensor_size(type)
    return type


def is_constant(tensor: Tensor) -> bool:
    """Whether the file gives the tensor's value. Empty and all-zero sparse tensors have no data."""
    return bool(tensor.data.size or tensor.sparsity or 0 in tensor.shape)
