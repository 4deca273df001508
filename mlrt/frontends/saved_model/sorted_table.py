"""Reads a sorted table in LevelDB's format, which is what a variable bundle's index is.

The file is a run of blocks and then a footer, which locates an index block. That block's values
locate the data blocks. A block holds key-value pairs, and is followed by a byte that names its
compression and by a checksum.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import cramjam
import google_crc32c
import numpy as np

from mlrt_ops.core.types import RuleError

MAX_KEY_BYTES = 4096  # Keys share prefixes, so without a limit a small file could fill memory.
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_MASK_OFFSET = 0xA282EAD8
_UNCOMPRESSED, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # Three bytes copy at most 64.


def checksum(*parts: bytes | memoryview) -> int:
    """The CRC-32C of the joined `parts`, *masked* as TensorFlow stores it: rotated and offset."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, np.frombuffer(part, np.uint8))
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) % 2**32


def read_varints(data: bytes | memoryview, offset: int, count: int) -> tuple[list[int], int]:
    """Read `count` variable-length integers at `offset`. Returns them, and the next offset."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if offset >= len(data) or shift >= 64:
            raise RuleError("it is damaged: a number is cut short")
        byte, offset = data[offset], offset + 1
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number)
            number = shift = 0
    return numbers, offset


def read_table(data: bytes) -> dict[bytes, bytes]:
    """Return the table's contents. Raises `RuleError` if it is damaged."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise RuleError("it is truncated, or is not the index of a variable bundle")
    (_, _, index_offset, index_size), _ = read_varints(data, len(data) - _FOOTER_BYTES, 4)
    contents: dict[bytes, bytes] = {}
    end_of_previous = 0
    for _, handle in _read_block(data, index_offset, index_size):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end_of_previous:
            raise RuleError("it is damaged: its blocks overlap")
        contents.update(_read_block(data, offset, size))
        end_of_previous = offset + size + _TRAILER_BYTES
    return contents


def _decompress(block: bytes, compression: int) -> bytes:
    if compression == _UNCOMPRESSED:
        return block
    with contextlib.suppress(cramjam.DecompressionError):
        (size,), _ = read_varints(block, 0, 1)
        if compression == _SNAPPY and size <= _MAX_SNAPPY_RATIO * len(block):
            return bytes(cramjam.snappy.decompress_raw(block))
    raise RuleError("it is damaged: a block cannot be decompressed")


def _read_block(data: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield the pairs of one block. Each key is stored as a suffix to a part of the last key."""
    end = start + size
    if end + _TRAILER_BYTES > len(data):
        raise RuleError("it is damaged: a block lies beyond its end")
    if checksum(data[start : end + 1]).to_bytes(4, "little") != data[end + 1 : end + 5]:
        raise RuleError("it is damaged: a block's checksum is wrong")
    contents = _decompress(data[start:end], data[end])
    # The pairs are followed by 32-bit offsets for searching, and then by the number of those.
    pairs_size = len(contents) - 4 * (int.from_bytes(contents[-4:], "little") + 1)
    if pairs_size < 0:
        raise RuleError("it is damaged: a block is too short")
    block, offset, key = contents[:pairs_size], 0, b""
    while offset < len(block):
        (shared, unshared, value_size), offset = read_varints(block, offset, 3)
        if shared > len(key) or offset + unshared + value_size > len(block):
            raise RuleError("it is damaged: an entry does not fit in its block")
        if shared + unshared > MAX_KEY_BYTES:
            raise RuleError(f"a variable's name is over {MAX_KEY_BYTES} bytes long")
        key = key[:shared] + block[offset : offset + unshared]
        offset += unshared + value_size
        yield key, block[offset - value_size : offset]
