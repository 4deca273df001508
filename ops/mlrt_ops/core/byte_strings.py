"""How a string tensor holds bytes that are not text.

Its elements are always `str`. A byte that is not part of valid UTF-8 becomes a lone surrogate, as
in Python's file names, so any bytes convert to a string and back unchanged.
"""

from __future__ import annotations


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
