"""File I/O for models and data: consistent reads, aligned buffers and atomic writes."""

from __future__ import annotations

import codecs
import contextlib
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from mlrt_ops.host import spill

LFS_POINTER = b"version https://git-lfs"  # The start of a file that Git LFS has not fetched.
_ALIGNMENT = 64  # A cache line, which is enough for any element type.
_CHANGED = "it changed while it was being read"

# A file's inode, size and modification time.
Version: TypeAlias = tuple[int, int, int] | None


def version_of(file: BinaryIO) -> Version:
    """Return a stamp that changes with each write or replacement. None for a pipe or a device."""
    status = os.fstat(file.fileno())
    is_regular = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_regular else None


def check_version(file: BinaryIO, version: Version) -> None:
    """Raise `OSError` if the file's stamp differs from `version`."""
    if version_of(file) != version:
        raise OSError(_CHANGED)


@contextlib.contextmanager
def open_unchanging(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and raise `OSError` on exit if the file changed in the meantime."""
    with path.open("rb") as file:
        version = version_of(file)
        yield file
        check_version(file, version)


def read_bytes(path: Path) -> bytes:
    with open_unchanging(path) as file:
        return file.read()


def read_aligned(path: Path, mmap: bool = False) -> memoryview:
    """Return a whole file as a read-only buffer, aligned so that arrays can be views of it.

    The buffer is a private copy, or with `mmap` a memory mapping of the file.
    """
    with open_unchanging(path) as file:
        return map_file(file) if mmap else read_range(file, 0, file.seek(0, os.SEEK_END))


def read_range(file: BinaryIO, offset: int, length: int) -> memoryview:
    """Copy part of a file into an aligned, read-only buffer. A large one is in a spill file."""
    if (spilled := spill.file_range(file, offset, length)) is not None:
        return spilled
    memory = aligned_memory(length)
    file.seek(offset)
    if file.readinto(memory) != length:  # type: ignore[attr-defined]
        raise OSError(_CHANGED)
    return memory.toreadonly()


def map_file(file: BinaryIO) -> memoryview:
    """Map a whole file into memory, read-only."""
    if not os.fstat(file.fileno()).st_size:  # An empty file cannot be mapped.
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def aligned_memory(length: int) -> memoryview:
    """Allocate `length` uninitialised bytes that start on a cache line."""
    buffer = np.empty(length + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:length].data


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only once it is complete and on disk."""
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")
