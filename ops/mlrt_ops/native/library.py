"""The native code of this process: each routine is loaded once, from the cache if it is there."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlrt_ops.native import cache, jit
from mlrt_ops.tapes import words
from mlrt_ops.tapes.routines import Formula, Gather, Product, Routine


@functools.cache
def _version() -> str | None:
    """The part of the cache key that all routines share. None if there are no sources to hash."""
    digest = _source_digest(Path(__file__).parent.parent)
    return digest and f"{digest} {sys.platform} {words.LENGTH} {words.ITEMS} {jit.target()}"


def _source_digest(package: Path) -> str | None:
    """Covers the whole package, so that no edit or move can leave stale code in use."""
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() if sources else None


def _load(what: str, write: Callable[[], Any], *names: str) -> jit.Library:
    key = _version() and f"{_version()} {what}"
    code = cache.read(key) if key else None
    if code is None:
        code = jit.compile(write())
        if key:
            cache.write(key, code)
    return jit.Library(code, *names)


def module_of(routine: Routine) -> Any:
    from mlrt_ops.native import moves, products, rows

    if isinstance(routine, Formula):
        return rows.formula(routine)
    if isinstance(routine, Product):
        return products.product(routine)
    return moves.gather(routine) if isinstance(routine, Gather) else moves.transpose(routine)


@jit.once
def routine(wanted: Routine) -> jit.Library:
    return _load(repr(wanted), lambda: module_of(wanted), "routine")


def _driver() -> Any:
    from mlrt_ops.native.driver import driver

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
    if not words.objects_lie_as_expected():
        raise OSError("it needs 64-bit CPython")
    jit.check_executable_memory()
    entry_points()
