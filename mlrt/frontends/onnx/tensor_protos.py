"""Reads the tensors that a model stores (`TensorProto`, `SparseTensorProto`) as arrays."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import numpy_helper

from mlrt.frontends.limits import check_tensor_size
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt.frontends.onnx.type_protos import decode_name, dtype_of, element_bits
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.host import mapped_pages

_MAX_SPARSE_BYTES = 1 << 31  # A sparse tensor is made dense, however small its file is.


def read_dense(tensor: onnx.TensorProto, external: ExternalData | None) -> Array:
    """Read a tensor, as a view of its raw bytes where possible.

    The declared size is checked against the data before anything is allocated.
    """
    type = TensorType(dtype_of(tensor.data_type), tuple(tensor.dims))
    check_tensor_size(type)
    count = math.prod(tensor.dims)
    byte_count = dims.ceil_div(count * element_bits(type.dtype), 8)
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    if is_external or tensor.HasField("raw_data"):
        data = (
            _external_bytes(tensor, external, byte_count, type.dtype.alignment)
            if is_external
            else tensor.raw_data
        )
        if len(data) < byte_count:
            raise RuleError(f"a tensor is declared as {type}, but holds too little data")
        can_view = element_bits(type.dtype) >= 8 and type.dtype not in (dtypes.STRING, dtypes.BOOL)
        if can_view and len(data) == byte_count:
            array = np.frombuffer(data, type.dtype).reshape(tensor.dims)
            return array if array.flags.aligned else array.copy()
        # ONNX decodes the rest, from a tensor that holds the data itself.
        tensor = onnx.TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data)
        )
        mapped_pages.release(memoryview(data))
    elif count > 8 * tensor.ByteSize():  # No encoding takes less than a bit per element.
        raise RuleError(f"a tensor is declared as {type}, but holds too little data")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise RuleError(f"a tensor's data does not make a {type}: {error}") from None
    return array.astype(type.dtype, copy=False)


def read_sparse(sparse: onnx.SparseTensorProto, external: ExternalData | None) -> Array:
    """Read a sparse tensor as a dense array. Its indices are flat, or a row of coordinates each."""
    values, indices = read_dense(sparse.values, external), read_dense(sparse.indices, external)
    type = TensorType(values.dtype, tuple(sparse.dims))
    if math.prod(sparse.dims) * values.itemsize > _MAX_SPARSE_BYTES:
        raise RuleError(f"a sparse {type} would take over 2 GiB when dense")
    dense = (
        np.full(sparse.dims, "", object)
        if values.dtype == object
        else np.zeros(sparse.dims, values.dtype)
    )
    try:
        if indices.ndim != 1:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
        dense.reshape(-1)[indices] = values
    except (IndexError, ValueError, TypeError) as error:
        raise RuleError(f"a sparse tensor's indices do not fit: {error}") from None
    return dense


def _external_bytes(
    tensor: onnx.TensorProto, external: ExternalData | None, default_length: int, alignment: int
) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = decode_name(entries.get("location", ""))
    if external is None:
        raise RuleError(f"external data {location!r} is not loaded, and the model has no folder")
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", default_length))
    except ValueError:
        raise RuleError(f"external data {location!r} has a bad offset or length") from None
    return external.read(location, offset, length, alignment)
