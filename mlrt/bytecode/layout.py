"""The constants of the `.mlrt` file format, which the writer and the reader share.

A file is a header, then a section of *words* (signed 64-bit integers) that encodes the tables and
the functions, then a data section with the bytes of strings and constants.
"""

from __future__ import annotations

import enum
import struct
import zlib
from collections.abc import Iterable
from typing import Any

from mlrt_ops.host import mapped_pages

MAGIC = b"\x89MLRT\r\n\x1a"  # Like PNG's, it is visibly corrupted by a text-mode transfer.
VERSION = 1
ALIGNMENT = 64  # Of the data section and of each constant: a cache line, and enough for SIMD.
WORD_BYTES = 8
# Magic, version, checksum, file size, number of words, offset of the data section.
HEADER = struct.Struct("<8sIIQQQ24x")
CHECKED_FROM = 16  # The checksum covers every byte from here on.
# A dimension is encoded as its size, as ANONYMOUS_DIM if it is unknown and has no name, or as
# `ANONYMOUS_DIM - 1 - i` if its name is string `i`.
ANONYMOUS_DIM = -1


class TypeTag(enum.IntEnum):
    TENSOR = 0
    UNRANKED = 1
    LIST = 2
    NAMED = 3
    OPTIONAL = 4


class AttributeTag(enum.IntEnum):
    INT = 0
    FLOAT = 1
    BOOL = 2
    STRING = 3
    DTYPE = 4
    TYPE = 5
    CONSTANT = 6
    FUNCTION = 7
    VARIABLE = 8
    LIST = 9


class FunctionFlag(enum.IntFlag):
    EXPORTED = 1
    STREAM = 2
    KEYS = 4  # The ports are followed by the keys of each: a flag and, if it is set, a list.


def align_up(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def checksum(parts: Iterable[Any]) -> int:
    """Return the CRC-32 of the concatenated buffers."""
    crc = 0
    for part in mapped_pages.stream(parts):
        crc = zlib.crc32(part, crc)
    return crc
