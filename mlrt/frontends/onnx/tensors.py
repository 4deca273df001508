"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import numpy_helper

from mlrt_ops import dtypes
from mlrt_ops.dtypes import Array, DType
from mlrt_ops.types import RuleError, TensorType

_MAX_SPARSE_BYTES = 1 << 31


def dtype_of(code: int) -> DType:
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise RuleError(f"element type {code} is not one that ONNX defines") from None
    if dtype not in dtypes.NAMES:
        raise RuleError(f"element type {dtype} is not supported")
    return dtype


def read_tensor(tensor: onnx.TensorProto, model: Path) -> Array:
    type = TensorType(dtype_of(tensor.data_type), tuple(tensor.dims))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _external_bytes(tensor, model)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    if math.prod(tensor.dims) > 8 * tensor.ByteSize():
        raise RuleError(f"a tensor is declared as {type}, but holds too little data")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise RuleError(f"a tensor's data does not make a {type}: {error}") from None
    return array.astype(type.dtype, copy=False)


def read_sparse(sparse: onnx.SparseTensorProto, model: Path) -> Array:
    values, indices = read_tensor(sparse.values, model), read_tensor(sparse.indices, model)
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


def _external_bytes(tensor: onnx.TensorProto, model: Path) -> bytes:
    """`onnx.load` refuses links, and a Hugging Face cache is made of them."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    pure = PureWindowsPath(location)  # It splits at both kinds of slash.
    if not location or "\0" in location or pure.anchor or ".." in pure.parts:
        raise RuleError(f"external data {location!r} must be a relative path without '..'")
    path = model.parent.joinpath(*pure.parts).resolve()
    if not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise RuleError(f"external data {location!r} leads outside the model's folder")
    if not path.is_file():
        raise RuleError(f"external data {location!r} is missing from the model's folder")
    size = path.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except ValueError:
        raise RuleError(f"external data {location!r} has a bad offset or length") from None
    if min(offset, length) < 0 or offset + length > size:
        raise RuleError(f"external data {location!r} is truncated: it has only {size} bytes")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
