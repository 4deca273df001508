"""Parses a model without its large tensors' data, which becomes external data in the same file.

Protobuf copies what it parses, and copies it again when a field is read. So parsing a whole file
would hold the weights twice and move them three times. This walks the wire format instead, only
into the messages that are large, and leaves all the rest to protobuf.
"""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from mlrt.frontends.onnx.external_data import MODEL_FILE

_LARGE_BYTES = 1 << 16
_MAX_DEPTH = 100  # Protobuf's own limit.
_VARINT, _LENGTH_DELIMITED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_RAW_DATA = "onnx.TensorProto.raw_data"


def parse(file: BinaryIO) -> onnx.ModelProto:
    """Raises `DecodeError`."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    model: onnx.ModelProto = onnx.ModelProto.FromString(
        _message(file, size, onnx.ModelProto.DESCRIPTOR, 0)
    )
    return model


def _message(file: BinaryIO, length: int, descriptor: Any, depth: int) -> bytes:
    """The encoding of the next `length` bytes, with references in place of large data."""
    if length < _LARGE_BYTES or descriptor is None or depth > _MAX_DEPTH:
        return file.read(length)
    end, parts, reference = file.tell() + length, [], b""
    while file.tell() < end:
        tag = _read_varint(file)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF), tag & 7
        if wire_type == _VARINT:
            parts += [_varint(tag), _varint(_read_varint(file))]
        elif wire_type in _FIXED_BYTES:
            parts += [_varint(tag), file.read(_FIXED_BYTES[wire_type])]
        elif wire_type != _LENGTH_DELIMITED or (size := _read_varint(file)) > end - file.tell():
            raise DecodeError
        elif field is not None and field.full_name == _RAW_DATA:
            reference = _reference(file.tell(), size)
            file.seek(size, os.SEEK_CUR)
        else:
            content = _message(file, size, field and field.message_type, depth + 1)
            parts += [_varint(tag), _varint(len(content)), content]
    if file.tell() != end:
        raise DecodeError
    return b"".join([*parts, reference])  # Last, to override the tensor's own `data_location`.


def _reference(offset: int, length: int) -> bytes:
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


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
