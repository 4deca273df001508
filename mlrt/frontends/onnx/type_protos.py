"""Converts between ONNX's types (`TypeProto`, element type codes) and mlrt's."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type, UnrankedType

_PACKED_BITS = {"i2": 2, "ui2": 2, "i4": 4, "ui4": 4, "f4E2M1FN": 4, "f6E2M3FN": 6, "f6E3M2FN": 6}
# Exporters use these names for "any size", on dimensions that need not be equal.
_PLACEHOLDER_NAMES = ("", "none", "-1", "unk", "dynamic", "*")


def decode_name(name: str | bytes) -> str:
    """A name from a model, as `str`. Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def dtype_of(code: int) -> DType:
    """The dtype for a `TensorProto.DataType` code."""
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise RuleError(f"element type {code} is not one that ONNX defines") from None
    if dtype not in dtypes.NAMES:
        raise RuleError(f"element type {dtype} is not supported")
    return dtype


def element_bits(dtype: DType) -> int:
    """The bits that one element takes in an ONNX file, which packs types of under 8 bits."""
    return _PACKED_BITS.get(dtypes.NAMES[dtype], 8 * dtype.itemsize)


def from_proto(proto: onnx.TypeProto) -> Type:
    """The mlrt type for an ONNX type. Raises `RuleError` if mlrt has none."""
    kind = proto.WhichOneof("value")
    if kind == "sequence_type":
        element = from_proto(proto.sequence_type.elem_type)
        if not types.is_tensor(element):
            raise RuleError(f"a sequence can hold only tensors, not {element}")
        return ListType(types.erase_dim_names(element))
    if kind == "optional_type":
        content = from_proto(proto.optional_type.elem_type)
        if isinstance(content, OptionalType):
            raise RuleError("an optional cannot hold another")
        return OptionalType(types.erase_dim_names(content))
    if kind != "tensor_type":
        raise RuleError(f"it is of kind {kind}; tensors, sequences and optionals are supported")
    dtype = dtype_of(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return UnrankedType(dtype)
    return TensorType(dtype, tuple(map(_dim_from_proto, proto.tensor_type.shape.dim)))


def _dim_from_proto(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = decode_name(dim.dim_param)
    is_placeholder = name.startswith("?") or name.lower() in _PLACEHOLDER_NAMES
    return UNKNOWN if is_placeholder else dims.symbol(name)


def to_proto(type: Type | None) -> onnx.TypeProto:
    """The ONNX type for an mlrt type, without the names of its dimensions. None gives no type."""
    if isinstance(type, ListType):
        return helper.make_sequence_type_proto(to_proto(type.element))
    if isinstance(type, OptionalType):
        return helper.make_optional_type_proto(to_proto(type.element))
    if not isinstance(type, TensorType | UnrankedType):
        return onnx.TypeProto()
    sizes = None
    if isinstance(type, TensorType):
        sizes = [n if isinstance(n, int) else None for n in type.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), sizes)
