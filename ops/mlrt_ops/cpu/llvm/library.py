"""Loads the microkernels and the driver, once per process, from the code cache if possible."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlrt_ops
from mlrt_ops.cpu.llvm import builtin, code_cache, jit, object_layout
from mlrt_ops.cpu.microkernels import (
    MICROKERNEL_SYMBOL,
    BoxSelectionKernel,
    ElementwiseKernel,
    GatherKernel,
    GemmKernel,
    InterleaveKernel,
    Microkernel,
    NarrowGemmKernel,
    PackKernel,
    RoundBlocksKernel,
    StageKernel,
    StencilKernel,
    TreeKernel,
    WinogradKernel,
)


@functools.cache
def _cache_key_prefix() -> str | None:
    """The part of the cache key that all code shares. None if there are no sources to hash."""
    digest = _source_digest(Path(mlrt_ops.__file__).parent)
    layout = f"{object_layout.TUPLE_LENGTH} {object_layout.TUPLE_ITEMS} {object_layout.BYTES_DATA}"
    return digest and f"{digest} {sys.platform} {layout} {jit.target()}"


def _source_digest(package: Path) -> str | None:
    """A hash of every source file of `package`, so that no edit leaves stale code in use."""
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() if sources else None


def _load(description: str, generate: Callable[[], Any], *symbols: str) -> jit.Library:
    """Loads the code that `description` identifies. On a cache miss, it calls `generate`."""
    prefix = _cache_key_prefix()
    key = prefix and f"{prefix} {description}"
    object_code = code_cache.read(key) if key else None
    if object_code is None:
        object_code = jit.compile(generate())
        if key:
            code_cache.write(key, object_code)
    return jit.Library(object_code, *symbols)


def generate_microkernel(kernel: Microkernel) -> Any:
    """The microkernel's LLVM module."""
    # The generators are imported late, because a process with a warm cache never needs them.
    from mlrt_ops.cpu.llvm import (
        box_selection,
        data_movement,
        elementwise,
        gemm,
        lockstep,
        narrow_gemm,
        planar_stencil,
        round_blocks,
        stencil,
        trees,
        winograd,
    )

    if isinstance(kernel, ElementwiseKernel):
        return elementwise.generate(kernel)
    if isinstance(kernel, RoundBlocksKernel):
        return round_blocks.generate(kernel)
    if isinstance(kernel, NarrowGemmKernel):
        return narrow_gemm.generate(kernel)
    if isinstance(kernel, GemmKernel):
        return gemm.generate(kernel)
    if isinstance(kernel, StencilKernel):
        return (planar_stencil if kernel.is_planar else stencil).generate(kernel)
    if isinstance(kernel, WinogradKernel):
        return winograd.generate(kernel)
    if isinstance(kernel, InterleaveKernel):
        return data_movement.generate_interleave(kernel)
    if isinstance(kernel, PackKernel):
        return data_movement.generate_pack(kernel)
    if isinstance(kernel, GatherKernel):
        return data_movement.generate_gather(kernel)
    if isinstance(kernel, TreeKernel):
        return trees.generate(kernel)
    if isinstance(kernel, BoxSelectionKernel):
        return box_selection.generate(kernel)
    if isinstance(kernel, StageKernel):
        return lockstep.generate()
    return data_movement.generate_transpose()


@jit.memoize
def load_microkernel(kernel: Microkernel) -> jit.Library:
    return _load(repr(kernel), lambda: generate_microkernel(kernel), MICROKERNEL_SYMBOL)


def _generate_driver() -> Any:
    from mlrt_ops.cpu.llvm import driver

    return driver.generate()


@jit.memoize
def entry_points() -> tuple[Callable[..., int | bytes], Callable[..., None]]:
    """The driver's `run` and `serve`, as functions that release the GIL. See `driver`."""
    library = _load("driver", _generate_driver, builtin.SYMBOL, "serve")
    launch, definition = builtin.make(library.addresses[builtin.SYMBOL])
    # A helper may still be in this code while the interpreter exits, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, library.engine, definition)))
    return launch, ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.addresses["serve"])


def check_support() -> None:
    """Raises OSError if this process cannot run native plans."""
    if not object_layout.is_as_expected():
        raise OSError("it needs 64-bit CPython")
    jit.check_executable_memory()
    entry_points()
