"""Parses a model, but leaves the data of its large tensors in the file, to be read later.

Protobuf copies what it parses, and copies it again when a field is read. So parsing a whole file
would hold the weights twice and move them three times. This module walks the wire format of the
large messages, and replaces each large `raw_data`, `float_data` or `double_data` with an
external-data reference into the model's own file. Protobuf then parses what is left.
"""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from mlrt.frontends.onnx.external_data import MODEL_FILE

_LARGE_BYTES = 1 << 16  # A smaller message is cheaper to copy than to walk in Python.
_MAX_DEPTH = 100  # Protobuf's own limit.
_VARINT, _LENGTH_DELIMITED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_FIELD_NUMBER_MASK = 0x1FFFFFFF  # A tag is a 29-bit field number above a 3-bit wire type.
_RAW_DATA = "onnx.TensorProto.raw_data"
# Packed fields that hold the same bytes as `raw_data` would, for these element types.
_FLOAT_FIELDS = {
    "onnx.TensorProto.float_data": (onnx.TensorProto.FLOAT, onnx.TensorProto.COMPLEX64),
    "onnx.TensorProto.double_data": (onnx.TensorProto.DOUBLE, onnx.TensorProto.COMPLEX128),
}
# A message with one of these holds no tensor's bytes, and may have millions of items to walk.
_LONG_LISTS = {
    *(f"onnx.AttributeProto.{name}" for name in ("floats", "ints", "strings")),
    "onnx.TensorProto.string_data",
}


def parse(file: BinaryIO) -> onnx.ModelProto:
    """Parse a model, whose large tensors then refer to `file`. Raises `DecodeError`."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    model: onnx.ModelProto = onnx.ModelProto.FromString(
        _strip_message(file, size, onnx.ModelProto.DESCRIPTOR, 0)
    )
    return model


def _strip_message(file: BinaryIO, length: int, descriptor: Any, depth: int) -> bytes:
    """Read a message of `length` bytes, and encode it again with references for large data.

    `descriptor` is the message's type, or None for bytes that are not a known message.
    """
    if length < _LARGE_BYTES or descriptor is None or depth > _MAX_DEPTH:
        return file.read(length)
    start, parts, reference = file.tell(), [], b""
    end, float_runs = start + length, []
    while file.tell() < end:
        tag = _read_varint(file)
        field = descriptor.fields_by_number.get(tag >> 3 & _FIELD_NUMBER_MASK)
        wire_type = tag & 7
        name = getattr(field, "full_name", None)
        if name in _LONG_LISTS:
            file.seek(start)
            return file.read(length)
        if wire_type == _VARINT:
            parts += [_encode_varint(tag), _encode_varint(_read_varint(file))]
        elif wire_type in _FIXED_BYTES:
            parts += [_encode_varint(tag), file.read(_FIXED_BYTES[wire_type])]
        elif wire_type != _LENGTH_DELIMITED or (size := _read_varint(file)) > end - file.tell():
            raise DecodeError
        elif name == _RAW_DATA:
            reference = _encode_reference(file.tell(), size)
            file.seek(size, os.SEEK_CUR)
        elif name in _FLOAT_FIELDS:
            float_runs.append((field, file.tell(), size))
            file.seek(size, os.SEEK_CUR)
        else:
            content = _strip_message(file, size, field and field.message_type, depth + 1)
            parts += [_encode_varint(tag), _encode_varint(len(content)), content]
    if file.tell() != end:
        raise DecodeError
    if float_runs and not reference:
        field, offset, size = float_runs[0]
        rest = onnx.TensorProto.FromString(b"".join(parts))
        if len(float_runs) > 1 or not _is_whole_value(field, rest):
            file.seek(start)
            return file.read(length)
        reference = _encode_reference(offset, size)
    # The reference comes last, to override the tensor's own `data_location`.
    return b"".join([*parts, reference])


def _is_whole_value(field: Any, rest: onnx.TensorProto) -> bool:
    """Whether a packed run of `field` is all of a tensor's data, given its other fields."""
    return (
        rest.data_type in _FLOAT_FIELDS[field.full_name]
        and not getattr(rest, field.name)
        and rest.data_location != onnx.TensorProto.EXTERNAL
    )


def _encode_reference(offset: int, length: int) -> bytes:
    """The encoded `TensorProto` fields that point to a range of the model's own file."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", MODEL_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    encoded: bytes = tensor.SerializeToString()
    return encoded


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
