"""Constants that are written as TensorFlow's serialized TensorProto."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt_ops.core import byte_strings, dtypes, types
from mlrt_ops.core.attributes import Kind
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example
from mlrt_ops.core.proto_schema import Field, message_classes
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import free

_MAX_FILLED_BYTES = 2**31  # The largest tensor that a short list of values may fill.
# The fields that list values, by number: protobuf's type, and the dtype that holds it.
_FIELDS = {
    5: ("FLOAT", "f4"),
    6: ("DOUBLE", "f8"),
    7: ("INT32", "i4"),
    8: ("BYTES", "O"),
    9: ("FLOAT", "f4"),
    10: ("INT64", "i8"),
    11: ("BOOL", "?"),
    12: ("DOUBLE", "f8"),
    13: ("INT32", "u2"),
    16: ("UINT32", "u4"),
    17: ("UINT64", "u8"),
}
_STRINGS = 8
_HALF, _FLOAT8 = 13, 18  # The numbers of the fields that hold bit patterns.
# TensorFlow's dtypes, by number, and the field of each. Quantized types read as their integers.
_DTYPES = {
    1: ("f32", 5),
    2: ("f64", 6),
    3: ("i32", 7),
    4: ("ui8", 7),
    5: ("i16", 7),
    6: ("i8", 7),
    7: ("!mlrt.string", 8),
    8: ("complex<f32>", 9),
    9: ("i64", 10),
    10: ("i1", 11),
    11: ("i8", 7),
    12: ("ui8", 7),
    13: ("i32", 7),
    14: ("bf16", _HALF),
    15: ("i16", 7),
    16: ("ui16", 7),
    17: ("ui16", 7),
    18: ("complex<f64>", 12),
    19: ("f16", _HALF),
    22: ("ui32", 16),
    23: ("ui64", 17),
    24: ("f8E5M2", _FLOAT8),
    25: ("f8E4M3FN", _FLOAT8),
    26: ("f8E4M3FNUZ", _FLOAT8),
    28: ("f8E5M2FNUZ", _FLOAT8),
    29: ("i4", 7),
    30: ("ui4", 7),
}


@functools.cache
def _message_class() -> Any:
    """The message's schema, built here so that TensorFlow need not be installed."""
    schema: dict[str, list[Field]] = {
        "Dim": [("size", 1, "INT64", False)],
        "Shape": [("dim", 2, "Dim", True), ("unknown_rank", 3, "BOOL", False)],
        "Tensor": [
            *[("dtype", 1, "INT32", False), ("shape", 2, "Shape", False)],
            *[("content", 4, "BYTES", False), (f"values{_FLOAT8}", _FLOAT8, "BYTES", False)],
            *[(f"values{number}", number, kind, True) for number, (kind, _) in _FIELDS.items()],
        ],
    }
    return message_classes("tensor", schema)["Tensor"]


def dtype_from_number(number: int) -> DType | None:
    """The dtype for a value of TensorFlow's `DataType`, or None if mlrt has no such dtype."""
    return dtypes.BY_NAME[_DTYPES[number][0]] if number in _DTYPES else None


def decode(data: bytes, binary: bool = False) -> Array:
    """The tensor in a serialized TensorProto, read-only. Raises `RuleError` if it is invalid.

    Strings must be UTF-8, unless `binary` is set.
    """
    from google.protobuf.message import DecodeError

    try:
        proto = _message_class().FromString(data)
        if proto.dtype not in _DTYPES:
            raise ValueError(f"TensorFlow's dtype {proto.dtype} is not supported")
        if proto.shape.unknown_rank:
            raise ValueError("its rank is unknown")
        name, field = _DTYPES[proto.dtype]
        dtype, shape = dtypes.BY_NAME[name], tuple(dim.size for dim in proto.shape.dim)
        TensorType(dtype, shape)  # Raises if the shape is invalid.
        if content := proto.content:
            array = _from_bytes(content, dtype, math.prod(shape)).reshape(shape)
        else:
            array = _fill_shape(_from_values(getattr(proto, f"values{field}"), field, dtype), shape)
        if dtype == STRING and not binary:
            for text in dtypes.collapse_broadcast(array).flat:
                text.encode()  # Raises for a byte that was not UTF-8.
    except (DecodeError, ValueError, OverflowError) as error:
        raise RuleError(f"not a valid TensorProto: {error}") from None
    array.flags.writeable = False
    return array


def _from_bytes(content: bytes, dtype: DType, size: int) -> Array:
    """The `size` elements in the message's raw `tensor_content`."""
    if dtype == STRING:
        return _from_values(_split_strings(content, size), _STRINGS, dtype)
    if len(content) != size * dtype.itemsize:
        raise ValueError(f"its {len(content)} bytes do not make {size} elements of {dtype}")
    return np.frombuffer(content, np.uint8) != 0 if dtype == BOOL else np.frombuffer(content, dtype)


def _split_strings(content: bytes, count: int) -> list[bytes]:
    """Split raw content into `count` strings. Each one's length comes first, as a varint."""
    lengths: list[int] = []
    offset = length = shift = 0
    while len(lengths) < count and offset < len(content) and shift < 64:
        length, shift = length | (content[offset] & 127) << shift, shift + 7
        if content[offset] < 128:
            lengths.append(length)
            length = shift = 0
        offset += 1
    if len(lengths) < count or offset + sum(lengths) != len(content):
        raise ValueError(f"its {len(content)} bytes do not make {count} strings")
    return [content[offset : (offset := offset + length)] for length in lengths]


def _from_values(values: Any, field: int, dtype: DType) -> Array:
    """The elements in `values`, which is the message's field number `field`."""
    if dtype == STRING:
        return np.array([byte_strings.from_bytes(text) for text in values], object)
    if field == _FLOAT8:
        return np.frombuffer(values, dtype)
    flat = np.array(list(values), _FIELDS[field][1])
    if field == _HALF or dtype.kind == "c":
        return flat.view(dtype)
    if not np.array_equal(flat.astype(dtype).astype(flat.dtype), flat, equal_nan=True):
        raise ValueError(f"a value does not fit in {dtype}")
    return flat.astype(dtype)


def _fill_shape(flat: Array, shape: tuple[int, ...]) -> Array:
    """The elements of `flat` in `shape`.

    A short list repeats its last value, an empty one gives zeros, and a long one is cut.
    """
    size = math.prod(shape)
    if len(flat) >= size:
        return flat[:size].reshape(shape)
    if len(flat) < 2:
        zero = np.array([""], object) if flat.dtype == STRING else np.zeros(1, flat.dtype)
        return np.broadcast_to((flat if len(flat) else zero).reshape(()), shape)
    if size * flat.itemsize > _MAX_FILLED_BYTES:
        raise ValueError(f"{len(flat)} values would fill {size} elements; the limit is 2 GiB")
    return np.concatenate([flat, np.broadcast_to(flat[-1:], size - len(flat))]).reshape(shape)


class _Serialized(str):
    """The attribute's text, which is printed and saved unchanged, with its decoded `array`."""

    array: Array


def _convert_attribute(text: Any) -> _Serialized | None:
    if isinstance(text, _Serialized):
        return text
    try:
        data = bytes.fromhex(text.removeprefix("0x"))
    except (AttributeError, ValueError):
        return None
    result = _Serialized(text)
    result.array = decode(data)
    return result


def _array(tensor_proto: str) -> Array:
    serialized = _convert_attribute(tensor_proto)
    assert serialized is not None
    return serialized.array


define(
    "mlrt.const_tensor_proto",
    kind=KernelKind.CREATION,
    run=_array,
    type_rule=lambda _, attributes: (types.constant_type(_array(**attributes)),),
    arity=(0, 0),
    attributes={"tensor_proto": Kind('bytes in hexadecimal, "0x..."', _convert_attribute)},
    work=free,
    cost=1,
    aliases=True,
    examples=[example(tensor_proto="0x08031204120208033A020102")],
)
