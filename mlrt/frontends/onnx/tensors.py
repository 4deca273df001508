"""ONNX's types and stored tensors."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlrt.frontends.limits import check_tensor_size as check_tensor_size
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type, UnrankedType

_MAX_SPARSE_BYTES = 1 << 31
_PACKED_BITS = {"i2": 2, "ui2": 2, "i4": 4, "ui4": 4, "f4E2M1FN": 4, "f6E2M3FN": 6, "f6E3M2FN": 6}


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def dtype_of(code: int) -> DType:
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise RuleError(f"element type {code} is not one that ONNX defines") from None
    if dtype not in dtypes.NAMES:
        raise RuleError(f"element type {dtype} is not supported")
    return dtype


def bits(dtype: DType) -> int:
    """The width of an element in a file."""
    return _PACKED_BITS.get(dtypes.NAMES[dtype], 8 * dtype.itemsize)


def declared(proto: onnx.TypeProto) -> Type:
    kind = proto.WhichOneof("value")
    if kind == "sequence_type":
        element = declared(proto.sequence_type.elem_type)
        if not types.is_tensor(element):
            raise RuleError(f"a sequence can hold only tensors, not {element}")
        return ListType(types.anonymous(element))
    if kind == "optional_type":
        content = declared(proto.optional_type.elem_type)
        if isinstance(content, OptionalType):
            raise RuleError("an optional cannot hold another")
        return OptionalType(types.anonymous(content))
    if kind != "tensor_type":
        raise RuleError(f"it is of kind {kind}; tensors, sequences and optionals are supported")
    dtype = dtype_of(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return UnrankedType(dtype)
    return TensorType(dtype, tuple(map(_dimension, proto.tensor_type.shape.dim)))


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = text(dim.dim_param)
    # Exporters also use these words for "any size", on dimensions that are not equal.
    placeholder = name.startswith("?") or name.lower() in ("", "none", "-1", "unk", "dynamic", "*")
    return UNKNOWN if placeholder else dims.symbol(name)


def describe(type: Type | None) -> onnx.TypeProto:
    """The reverse of `declared`."""
    if isinstance(type, ListType):
        return helper.make_sequence_type_proto(describe(type.element))
    if isinstance(type, OptionalType):
        return helper.make_optional_type_proto(describe(type.element))
    if not isinstance(type, TensorType | UnrankedType):
        return onnx.TypeProto()
    sizes = getattr(type, "shape", None)
    sizes = None if sizes is None else [n if isinstance(n, int) else None for n in sizes]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), sizes)


def read_tensor(tensor: onnx.TensorProto, external: ExternalData | None) -> Array:
    type = TensorType(dtype_of(tensor.data_type), tuple(tensor.dims))
    check_tensor_size(type)
    count, is_external = math.prod(tensor.dims), tensor.data_location == onnx.TensorProto.EXTERNAL
    needed = -(-count * bits(type.dtype) // 8)
    if is_external or tensor.HasField("raw_data"):
        data = _external_bytes(tensor, external, needed) if is_external else tensor.raw_data
        if len(data) < needed:
            raise RuleError(f"a tensor is declared as {type}, but holds too little data")
        plain = bits(type.dtype) >= 8 and type.dtype not in (dtypes.STRING, dtypes.BOOL)
        if plain and len(data) == needed:
            array = np.frombuffer(data, type.dtype).reshape(tensor.dims)
            return array if array.flags.aligned else array.copy()
        tensor = onnx.TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data)
        )
    elif count > 8 * tensor.ByteSize():
        raise RuleError(f"a tensor is declared as {type}, but holds too little data")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise RuleError(f"a tensor's data does not make a {type}: {error}") from None
    return array.astype(type.dtype, copy=False)


def read_sparse(sparse: onnx.SparseTensorProto, external: ExternalData | None) -> Array:
    values, indices = read_tensor(sparse.values, external), read_tensor(sparse.indices, external)
    type = TensorType(values.dtype, tuple(sparse.dims))
    if math.prod(sparse.dims) * values.itemsize > _MAX_SPARSE_BYTES:
        raise RuleError(f"a sparse {type} would take over 2 GiB when dense")
    dense = (
        np.full(sparse.dims, "", object)
        if values.dtype == object
        else np.zeros(sparse.dims, values.dtype)
    )
    try:
        dense.reshape(-1)[
            indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        ] = values
    except (IndexError, ValueError, TypeError) as error:
        raise RuleError(f"a sparse tensor's indices do not fit: {error}") from None
    return dense


def _external_bytes(
    tensor: onnx.TensorProto, external: ExternalData | None, needed: int
) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = text(entries.get("location", ""))
    if external is None:
        raise RuleError(f"external data {location!r} is not loaded, and the model has no folder")
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", needed))
    except ValueError:
        raise RuleError(f"external data {location!r} has a bad offset or length") from None
    return external.read(location, offset, length)
