"""Keeps compiled routines on disk. Whatever goes wrong here costs only a compilation.

A file's name is a digest of the routine, the CPU and the code that made it. It starts with a digest
of that name and the rest, so a damaged or misplaced file is never loaded. Files appear by renaming,
so processes that race write the same thing twice.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from mlrt_ops.host import cache_dir

MAX_FILES = 4096  # Some 20 MB. Past it, the older half is removed.
_DIGEST = hashlib.sha256().digest_size


def _path(key: str) -> Path | None:
    folder = cache_dir.folder() / "code"
    if os.environ.get("MLRT_CODE_CACHE") == "0" or not folder.is_absolute():
        return None
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.o"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_ours(status: os.stat_result) -> bool:
    """We run what we read, so nobody else may have been able to write it."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if (path := _path(key)) is not None and path.is_file():
            with path.open("rb") as file:
                data = file.read() if _is_ours(os.fstat(file.fileno())) else b""
            if data[:_DIGEST] == _seal(key, data[_DIGEST:]):
                return data[_DIGEST:]
    return None


def write(key: str, code: bytes) -> None:
    if (path := _path(key)) is None:
        return
    partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, how: os.open(name, how, 0o644)) as file:
                file.write(_seal(key, code) + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if path.name[0] == "0":  # Listing the folder for every file would be slow.
            _trim(path.parent)


def _trim(folder: Path) -> None:
    files = [path for path in folder.iterdir() if path.suffix in (".o", ".partial")]
    if len(files) > MAX_FILES:
        for path in sorted(files, key=lambda path: path.stat().st_mtime)[: len(files) // 2]:
            path.unlink(missing_ok=True)
