"""The code cache, which keeps object code on disk. Any failure here costs only a compilation.

A file's name is a digest of its key, which names the microkernel, the CPU and mlrt's source. The
file starts with a checksum of the key and the code, so a damaged or misplaced file is never loaded.
Files appear by an atomic rename, so processes that race just write the same thing twice.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from mlrt_ops.host import cache_dir

MAX_FILES = 4096  # Some 20 MB. Past it, the older half is removed.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Shelf(NamedTuple):
    """A folder of the cache, for code other than microkernels."""

    name: str
    max_files: int


def _path(key: str, shelf: Shelf | None = None) -> Path | None:
    """The file for `key`, or None if the cache is off or its folder is a relative path."""
    folder = cache_dir.folder() / (shelf.name if shelf else "code")
    if os.environ.get("MLRT_CODE_CACHE") == "0" or not folder.is_absolute():
        return None
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.o"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root could have written the file, whose contents will be run."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def read(key: str, shelf: Shelf | None = None) -> bytes | None:
    """The object code for `key`, or None if there is no sound file for it."""
    with contextlib.suppress(OSError):
        if (path := _path(key, shelf)) is not None and path.is_file():
            with path.open("rb") as file:
                data = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
            if data[:_CHECKSUM_BYTES] == _checksum(key, data[_CHECKSUM_BYTES:]):
                return data[_CHECKSUM_BYTES:]
    return None


def write(key: str, code: bytes, shelf: Shelf | None = None) -> None:
    """Stores the object code for `key`, if the cache is on and can be written."""
    if (path := _path(key, shelf)) is None:
        return
    partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, how: os.open(name, how, 0o644)) as file:
                file.write(_checksum(key, code) + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if path.name[0] == "0":  # One write in 16, since listing the folder is slow.
            _trim(path.parent, shelf.max_files if shelf else MAX_FILES)


def _trim(folder: Path, max_files: int) -> None:
    """Removes the older half of the files, if there are more than `max_files`."""
    files = [path for path in folder.iterdir() if path.suffix in (".o", ".partial")]
    if len(files) > max_files:
        for path in sorted(files, key=lambda path: path.stat().st_mtime)[: len(files) // 2]:
            path.unlink(missing_ok=True)
