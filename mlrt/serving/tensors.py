"""Encodes and decodes the protocol's tensors: as lists in the JSON, or as bytes after the JSON.

The decoding functions raise `RuleError` for malformed data.
"""

from __future__ import annotations

import itertools
import math
import reprlib
import struct
from typing import Any

import numpy as np

from mlrt.values import conversion
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import RuleError, TensorType

DTYPES: dict[str, DType] = {
    "BOOL": dtypes.BOOL,
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": dtypes.BY_NAME["bf16"],
    "BYTES": dtypes.STRING,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# The JSON values that a dtype accepts, by its `kind`. Other kinds accept int and float.
_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool, int}}
_LENGTH = struct.Struct("<I")  # Each string's length in bytes comes before it.
# Limits the product of an empty tensor's other sizes, which are free to send but not to compute on.
_MAX_EMPTY_ELEMENTS = 2**24


def parse_type(datatype: Any, shape: Any) -> tuple[DType, tuple[int, ...]]:
    """Return the dtype and shape for a tensor's "datatype" and "shape" fields."""
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise RuleError(f"datatype {reprlib.repr(datatype)} is not one of {', '.join(DTYPES)}")
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise RuleError(f"shape {reprlib.repr(shape)} is not a list of sizes")
    if len(shape) > types.MAX_RANK:
        raise RuleError(f"it has {len(shape)} dimensions; the limit is {types.MAX_RANK}")
    if math.prod(filter(None, shape)) > (_MAX_EMPTY_ELEMENTS if 0 in shape else types.MAX_ELEMENTS):
        raise RuleError(f"shape {reprlib.repr(shape)} is too large")
    return DTYPES[datatype], tuple(shape)


def from_json(data: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Decode `data`, which is a flat list, or is nested as `shape` says."""
    if not isinstance(data, list):
        raise RuleError("its data must be a list")
    count = math.prod(shape)
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(row) is list and len(row) == size for row in data):
                raise RuleError(f"its data is not nested as shape {list(shape)} says")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != count:
        raise RuleError(f"shape {list(shape)} has {count} elements, but its data has {len(data)}")
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    if not set(map(type, data)) <= allowed:
        wrong = next(item for item in data if type(item) not in allowed)
        raise RuleError(f"{reprlib.repr(wrong)} is not of datatype {DATATYPES[dtype]}")
    if dtype == dtypes.STRING:
        return np.array(data, object).reshape(shape)
    array: Array = conversion.convert(data, TensorType(dtype, (count,)), {})
    return array.reshape(shape)


def from_bytes(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Decode little-endian elements in row-major order, or else length-prefixed strings."""
    count = math.prod(shape)
    if dtype == dtypes.STRING:
        strings = _decode_strings(data)
        if len(strings) != count:
            raise RuleError(f"shape {list(shape)} has {count} strings, but got {len(strings)}")
        return np.array(strings, object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise RuleError(
            f"shape {list(shape)} takes {count * dtype.itemsize} bytes, but got {len(data)}"
        )
    # A copy, since the bytes lie wherever the JSON ended, and kernels want them aligned.
    raw = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
    if dtype == dtypes.BOOL and raw.max(initial=0) > 1:
        raise RuleError(f"a BOOL is a byte of 0 or 1, not {raw.max()}")
    return raw.view(dtype).reshape(shape)


def _decode_strings(data: memoryview) -> list[str]:
    strings: list[str] = []
    offset = 0
    while offset < len(data):
        start = offset + _LENGTH.size
        length = _LENGTH.unpack_from(data, offset)[0] if start <= len(data) else 0
        if (offset := start + length) > len(data):
            raise RuleError(f"string {len(strings)} runs past the end of its data")
        try:
            strings.append(str(data[start:offset], "utf-8"))
        except UnicodeDecodeError:
            raise RuleError(f"string {len(strings)} is not UTF-8") from None
    return strings


def to_json(array: Array) -> Any:
    return dtypes.widen(array).ravel().tolist()


def to_bytes(array: Array) -> bytes:
    if array.dtype == dtypes.STRING:
        encoded = (item.encode("utf-8", "surrogatepass") for item in array.flat)
        return b"".join(_LENGTH.pack(len(item)) + item for item in encoded)
    width = array.dtype.itemsize
    return array.view(f"u{width}").astype(f"<u{width}", copy=False).tobytes()
