"""Keeps large constants in spill files, so that they are resident only while they are being read.

A weight that has been packed is seldom read again, but it cannot be freed: the NumPy kernels, other
plans and `save` still need it. So a loader copies it to a *spill file*, which is an unnamed
temporary file, and maps that read-only. `mapped_pages.release` can then drop its pages, and they
come back by themselves if they are read.

A spill file is written once, before it is mapped, and holds one array or one copied range. It has
no name and no open descriptor, and the system deletes it with its last mapping. So forks can share
it, and nothing needs to be locked or cleaned up.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import logging
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.host import mapped_pages

MIN_BYTES = 1 << 16  # One page fault maps this much, so a smaller array has nothing to gain.
_MAX_FILES = 1 << 14  # A quarter of the mappings that Linux allows a process by default.
_SPARE_DISK_BYTES = 1 << 30  # Left free, so that a model does not fill the disk.
_WARN_BYTES = 1 << 24  # Until this much has had to stay in memory, it is not worth a warning.
_CHUNK_BYTES = 1 << 16  # Larger writes make larger folios, and one fault maps a whole folio.
_MAP_FIXED = 0x10
# Files on these would take as much memory as before, or would make a call wait for the network.
_UNSUITABLE_FILE_SYSTEMS = ("tmpfs", "ramfs", "nfs", "nfs4", "cifs", "smb3")

_log = logging.getLogger("mlrt")
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_unspilled_bytes = 0


def file_range(source: BinaryIO, offset: int, length: int) -> memoryview | None:
    """A read-only, page-aligned copy of part of a file, or None if it is not to be spilled."""
    return _spill(length, functools.partial(_copy_range, source, offset, length))


def array(x: Array) -> Array:
    """A read-only copy of `x` in a spill file, or `x` itself if it is not to be spilled."""
    if x.nbytes < MIN_BYTES or x.dtype.hasobject or not x.flags.c_contiguous:
        return x
    if mapped_pages.mapping_of(x) is not None:
        return x
    data = _spill(x.nbytes, functools.partial(_write, x.reshape(-1).view(np.uint8).data))
    return x if data is None else np.frombuffer(data, x.dtype).reshape(x.shape)


def derived(result: Array, sources: Iterable[Array | None]) -> Array:
    """Spills a constant that was computed from `sources` if any is in a file, and releases those.

    Constants that a program was given in memory are their owner's to manage, so what is derived
    from them alone stays in memory too.
    """
    mapped = [x for x in sources if x is not None and mapped_pages.mapping_of(x) is not None]
    for source in mapped:
        mapped_pages.release(source)
    return array(result) if mapped else result


def settle(x: Array) -> Array:
    """What a loaded program should keep for constant `x`. No page of a file is left resident.

    A small constant is copied out of a large file, since each call that read it there would bring
    in the pages of its neighbours.
    """
    mapping = mapped_pages.mapping_of(x)
    if mapping is None:
        return array(x)
    if x.nbytes < MIN_BYTES <= len(mapping):
        kept = x.copy()
        kept.flags.writeable = False
    else:
        kept = x
    mapped_pages.release(x)
    return kept


def _spill(length: int, fill: Callable[[BinaryIO], None]) -> memoryview | None:
    """Maps a new file that `fill` writes, in the first folder that will take it."""
    if length < MIN_BYTES or sys.platform != "linux" or os.environ.get("MLRT_SPILL") == "0":
        return None
    problems = []
    for folder in _folders():
        try:
            _check_room(folder, length)
            with tempfile.TemporaryFile(dir=folder) as file:
                fill(file)
                file.flush()
                if os.fstat(file.fileno()).st_size != length:
                    return None  # The source has shrunk, which the caller's own read will report.
                return _map(file, length)
        except OSError as error:
            problems.append(f"{folder}: {error.strerror or error}")
    _note_failure(length, problems)
    return None


def _folders() -> list[str]:
    if chosen := os.environ.get("MLRT_SPILL_DIR"):
        return [chosen]
    # Many systems keep /tmp in memory, but /var/tmp has to outlast a reboot.
    return list(dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/var/tmp"]))


def _check_room(folder: str, length: int) -> None:
    """Raises `OSError` unless `folder` is on a local disk with room for `length` more bytes."""
    if (kind := _file_system(os.stat(folder).st_dev)) in _UNSUITABLE_FILE_SYSTEMS:
        raise OSError(f"it is on {kind}, not on a local disk")
    disk = os.statvfs(folder)
    if disk.f_bavail * disk.f_frsize < length + _SPARE_DISK_BYTES:
        raise OSError(f"less than {_SPARE_DISK_BYTES >> 30} GiB would be left free")
    if len(_mappings) >= _MAX_FILES:
        raise OSError(f"this process already has {_MAX_FILES} spill files")


@functools.cache
def _file_system(device: int) -> str | None:
    """The type of the file system on `device`, if /proc tells it. See proc_pid_mountinfo(5)."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return None
    number = b"%d:%d" % (os.major(device), os.minor(device))
    mounts = (fields for fields in map(bytes.split, lines) if fields[2] == number)
    return next((fields[fields.index(b"-") + 1].decode() for fields in mounts), None)


def _note_failure(length: int, problems: Iterable[str]) -> None:
    global _unspilled_bytes
    before, _unspilled_bytes = _unspilled_bytes, _unspilled_bytes + length
    if before < _WARN_BYTES <= _unspilled_bytes:
        _log.warning(
            "weights stay in memory beside their packed copies, because no spill file can be made "
            "(%s). Set MLRT_SPILL_DIR to a folder on a local disk, or MLRT_SPILL=0 to accept this.",
            "; ".join(problems),
        )


def _write(data: memoryview, target: BinaryIO) -> None:
    for start in range(0, len(data), _CHUNK_BYTES):
        target.write(data[start : start + _CHUNK_BYTES])


def _copy_range(source: BinaryIO, offset: int, length: int, target: BinaryIO) -> None:
    """Copies inside the kernel, and stops early if `source` does."""
    reader, writer, end = source.fileno(), target.fileno(), offset + length
    while offset < end:
        try:
            # On Btrfs and XFS, this shares aligned blocks until either file changes them.
            count = os.copy_file_range(reader, writer, end - offset, offset)
        except (OSError, AttributeError):  # The file systems differ, or the call is missing.
            count = os.sendfile(writer, reader, offset, end - offset)
        if not count:
            return
        offset += count


def _map(file: BinaryIO, length: int) -> memoryview:
    """Maps `file` read-only, without keeping a descriptor, since a model may need thousands.

    Before Python 3.13, `mmap.mmap` always keeps one. So the file is mapped over an anonymous
    `mmap.mmap`, which then owns the addresses.
    """
    mapping = mmap.mmap(-1, length, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _libc_mmap()(address, length, mmap.PROT_READ, flags, file.fileno(), 0) != address:
        code = ctypes.get_errno() or errno.ENOMEM
        raise OSError(code, os.strerror(code))
    _mappings.add(mapping)
    return memoryview(mapping)


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function
