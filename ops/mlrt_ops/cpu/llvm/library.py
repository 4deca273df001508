"""The native code of this process: each routine is loaded once, from the cache if it is there."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlrt_ops
from mlrt_ops.cpu import encoding
from mlrt_ops.cpu.llvm import code_cache, jit
from mlrt_ops.cpu.microkernels import Formula, Gather, Product, Routine


@functools.cache
def _version() -> str | None:
    """The part of the cache key that all routines share. None if there are no sources to hash."""
    digest = _source_digest(Path(mlrt_ops.__file__).parent)
    return digest and f"{digest} {sys.platform} {encoding.LENGTH} {encoding.ITEMS} {jit.target()}"


def _source_digest(package: Path) -> str | None:
    """Covers the whole package, so that no edit or move can leave stale code in use."""
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() if sources else None


def _load(what: str, write: Callable[[], Any], *names: str) -> jit.Library:
    key = _version() and f"{_version()} {what}"
    code = code_cache.read(key) if key else None
    if code is None:
        code = jit.compile(write())
        if key:
            code_cache.write(key, code)
    return jit.Library(code, *names)


def module_of(routine: Routine) -> Any:
    from mlrt_ops.cpu.llvm import data_movement, elementwise, gemm

    if isinstance(routine, Formula):
        return elementwise.formula(routine)
    if isinstance(routine, Product):
        return gemm.product(routine)
    return (
        data_movement.gather(routine)
        if isinstance(routine, Gather)
        else data_movement.transpose(routine)
    )


@jit.once
def routine(wanted: Routine) -> jit.Library:
    return _load(repr(wanted), lambda: module_of(wanted), "routine")


def _driver() -> Any:
    from mlrt_ops.cpu.llvm.driver import driver

    return driver()


@jit.once
def entry_points() -> tuple[Callable[..., int], Callable[..., None]]:
    """`run` for a tape's owner, and `serve` for helpers. See `driver`."""
    library = _load("driver", _driver, "run", "serve")
    # A helper may still be in this code while the interpreter exits, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, library.engine)))
    address, text = ctypes.c_void_p, ctypes.c_char_p
    run = ctypes.CFUNCTYPE(ctypes.c_int64, text, address, text, *[address] * 4)
    serve = ctypes.CFUNCTYPE(None, *[address] * 3)
    return run(library.entry), serve(library.addresses["serve"])


def check_support() -> None:
    """Raises OSError if this process cannot run tapes."""
    if not encoding.objects_lie_as_expected():
        raise OSError("it needs 64-bit CPython")
    jit.check_executable_memory()
    entry_points()
