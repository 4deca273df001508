"""How a string tensor holds bytes that are not text.

Its elements are always `str`. A byte that is not part of valid UTF-8 becomes a lone surrogate, as
in Python's file names, so any bytes convert to a string and back unchanged.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import repeat

_ENCODING, _ERRORS = "utf-8", "surrogateescape"


def from_bytes(data: bytes) -> str:
    return data.decode(_ENCODING, _ERRORS)


def to_bytes(text: str) -> bytes:
    return text.encode(_ENCODING, _ERRORS)


def all_from_bytes(items: Iterable[bytes]) -> list[str]:
    """`from_bytes` of each item, with no Python call for each."""
    return list(map(bytes.decode, items, repeat(_ENCODING), repeat(_ERRORS)))


def all_to_bytes(texts: Iterable[str]) -> Iterator[bytes]:
    """`to_bytes` of each text, with no Python call for each."""
    return map(str.encode, texts, repeat(_ENCODING), repeat(_ERRORS))
