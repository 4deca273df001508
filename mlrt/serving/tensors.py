"""Encodes and decodes the protocol's tensors: as lists of elements, or as bytes.

A large tensor takes many short steps, for `pacing`. Decoding raises `RuleError` for malformed data.
"""

from __future__ import annotations

import itertools
import math
import reprlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mlrt.serving import json_text
from mlrt.serving.pacing import Steps
from mlrt.values import conversion
from mlrt_ops.core import byte_strings, dtypes, types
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
_STRUCT_CODES = {np.dtype(code): code for code in "bhiqBHIQefd"}
_LENGTH = struct.Struct("<I")  # Each string's length in bytes comes before it.
# Limits the product of an empty tensor's other sizes, which are free to send but not to compute on.
_MAX_EMPTY_ELEMENTS = 2**24
STEP_ELEMENTS = 16 << 10  # So many Python objects take about a millisecond to convert.
STEP_BYTES = 1 << 20  # And so many bytes to copy.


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


def from_json(data: Any, dtype: DType, shape: tuple[int, ...]) -> Steps[Array]:
    """Decode `data`, which is a flat list, or is nested as `shape` says."""
    if isinstance(data, json_text.ArrayText):
        return from_elements(data.pieces(shape), len(data), dtype, shape)
    if not isinstance(data, list):
        raise RuleError("its data must be a list")
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if set(map(type, data)) - {list} or set(map(len, data)) - {size}:
                raise json_text.not_nested_error(shape)
            data = list(itertools.chain.from_iterable(data))
    return from_elements([data], len(data), dtype, shape)


def from_elements(
    pieces: Iterable[list[Any]], at_most: int, dtype: DType, shape: tuple[int, ...]
) -> Steps[Array]:
    """Decode flat lists of Python values, of which there are `at_most` so many in all."""
    count, seen = math.prod(shape), 0
    array = np.empty(min(count, at_most), dtype)  # A shape alone must not claim memory.
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    for items in pieces:
        start, seen = seen, seen + len(items)
        if seen <= count:
            if not set(map(type, items)) <= allowed:
                wrong = next(item for item in items if type(item) not in allowed)
                raise RuleError(f"{reprlib.repr(wrong)} is not of datatype {DATATYPES[dtype]}")
            _store(items, array, start)
        yield
    if seen != count:
        raise RuleError(f"shape {list(shape)} has {count} elements, but its data has {seen}")
    return array.reshape(shape)


def _store(items: list[Any], array: Array, start: int) -> None:
    """Write `items` into `array` from `start` on. Raises `RuleError` if one would change."""
    if code := _STRUCT_CODES.get(array.dtype):
        try:  # The usual case, which `struct` checks and converts several times faster than NumPy.
            return struct.pack_into(
                f"={len(items)}{code}", array.data, start * array.itemsize, *items
            )
        except (struct.error, OverflowError):
            pass
    if array.dtype != dtypes.STRING:
        items = conversion.convert(items, TensorType(array.dtype, (len(items),)), {})
    array[start : start + len(items)] = items


def from_bytes(
    data: memoryview, dtype: DType, shape: tuple[int, ...], any_bytes: bool
) -> Steps[Array]:
    """Decode little-endian elements in row-major order, or else length-prefixed strings.

    The strings must be UTF-8, unless `any_bytes`.
    """
    count = math.prod(shape)
    if dtype == dtypes.STRING:
        at_most = len(data) // _LENGTH.size
        return (yield from from_elements(_decode_strings(data, any_bytes), at_most, dtype, shape))
    if len(data) != count * dtype.itemsize:
        raise RuleError(
            f"shape {list(shape)} takes {count * dtype.itemsize} bytes, but got {len(data)}"
        )
    # A copy, since the bytes lie wherever the JSON ended, and kernels want them aligned.
    source = np.frombuffer(data, f"<u{dtype.itemsize}")
    raw, step = np.empty(count, f"u{dtype.itemsize}"), STEP_BYTES // dtype.itemsize
    for start in range(0, count, step):
        raw[start : start + step] = source[start : start + step]
        yield
    if dtype == dtypes.BOOL and raw.max(initial=0) > 1:
        raise RuleError(f"a BOOL is a byte of 0 or 1, not {raw.max()}")
    return raw.view(dtype).reshape(shape)


def decode_string(data: bytes | memoryview, index: int, any_bytes: bool) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        if any_bytes:
            return byte_strings.from_bytes(bytes(data))
        raise RuleError(f"string {index} is not UTF-8") from None


def _decode_strings(data: memoryview, any_bytes: bool) -> Iterator[list[str]]:
    offset = count = 0
    while offset < len(data):
        strings, step_end = [], min(offset + json_text.PIECE_BYTES, len(data))
        while offset < step_end:
            start = offset + _LENGTH.size
            length = _LENGTH.unpack_from(data, offset)[0] if start <= len(data) else 0
            if (offset := start + length) > len(data):
                raise RuleError(f"string {count} runs past the end of its data")
            strings.append(decode_string(data[start:offset], count, any_bytes))
            count += 1
        yield strings


def to_list(array: Array) -> Any:
    return dtypes.widen(array).ravel().tolist()


def to_json(array: Array) -> Iterator[bytes]:
    """Yield the pieces of a flat JSON array's text, without its brackets."""
    flat = array.reshape(-1)
    if array.dtype == dtypes.STRING:
        pieces = _runs_of_strings(flat)
    else:
        starts = range(0, flat.size, STEP_ELEMENTS)
        pieces = (to_list(flat[start : start + STEP_ELEMENTS]) for start in starts)
    for index, items in enumerate(pieces):
        yield b"," * bool(index) + json_text.dumps(items)[1:-1]


def to_bytes(array: Array) -> Iterator[bytes]:
    """Yield the pieces of what `from_bytes` decodes."""
    flat = array.reshape(-1)
    if array.dtype == dtypes.STRING:
        for strings in _runs_of_strings(flat):
            encoded = map(_encode_string, strings)
            yield b"".join(_LENGTH.pack(len(item)) + item for item in encoded)
        return
    width = array.dtype.itemsize
    raw, step = flat.view(f"u{width}"), STEP_BYTES // width
    for start in range(0, raw.size, step):
        yield raw[start : start + step].astype(f"<u{width}", copy=False).tobytes()


def _encode_string(text: str) -> bytes:
    try:
        return byte_strings.to_bytes(text)
    except UnicodeEncodeError:  # A lone surrogate that stands for no byte, as JSON can write.
        return text.encode("utf-8", "surrogatepass")


def _runs_of_strings(flat: Array) -> Iterator[list[Any]]:
    """Yield the strings in lists of bounded cost, however long each string is."""
    strings, size = [], 0
    for item in flat:
        strings.append(item)
        size += len(item) + _LENGTH.size
        if size >= json_text.PIECE_BYTES:
            yield strings
            strings, size = [], 0
    if strings:
        yield strings
