"""The constants of the `.mlrt` file, which the writer and the reader share."""

from __future__ import annotations

import enum
import struct
import zlib
from collections.abc import Iterable
from typing import Any

MAGIC = b"\x89MLRT\r\n\x1a"  # As PNG's: a transfer in text mode breaks it visibly.
VERSION = 1
ALIGNMENT = 64
# Magic, version, checksum, the file's size, the number of words, where the data starts.
HEADER = struct.Struct("<8sIIQQQ24x")
CHECKED_FROM = 16  # The checksum covers every byte from here on.
ANONYMOUS = -1  # A dimension: its size, or this, or `ANONYMOUS - 1 - string` for a name.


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


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def checksum(parts: Iterable[Any]) -> int:
    result = 0
    for part in parts:
        result = zlib.crc32(part, result)
    return result
