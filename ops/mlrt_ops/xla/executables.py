"""Compiles a function of JAX arrays for one device, and launches it.

JAX's settings are changed only for the current thread, and only inside these functions.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable

from mlrt_ops.core.types import TensorType
from mlrt_ops.cpu import microkernels
from mlrt_ops.cpu.llvm import code_cache
from mlrt_ops.xla.devices import Setting, XlaDevice, call_with

# By default XLA may skip a rounding to 16 bits, and a fast minimum may drop a NaN.
_OPTIONS: dict[str, Any] = {
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_min_max": False,
    "xla_gpu_enable_fast_min_max": False,
}
_LAUNCH_SETTINGS: list[Setting] = [
    # Passing a NumPy array is a transfer that the plan asks for, and `device_put` takes 60 µs.
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
]
_CACHE = code_cache.Shelf("xla", max_files=512)
_JAXLIB_VERSION = importlib.metadata.version("jaxlib")
_log = logging.getLogger("mlrt")


@contextlib.contextmanager
def _tracing_settings() -> Iterator[None]:
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def trace(function: Callable[..., Any], operands: Sequence[TensorType], device: XlaDevice) -> Any:
    """Run `function` on JAX's tracers of these types. The result is for `Executable`."""
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device.sharding) for x in operands]
    with _tracing_settings():
        # With its unused arguments, the text of the function says all that its cache key needs.
        return jax.jit(function, out_shardings=device.sharding, keep_unused=True).trace(*specs)


class Executable:
    """A traced function, compiled for `device` or loaded from the persistent cache."""

    def __init__(self, traced: Any, device: XlaDevice) -> None:
        self._settings = _LAUNCH_SETTINGS
        # Without 64-bit types, JAX would narrow such arguments.
        if any(x.dtype.itemsize >= 8 for x in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
            self._settings = [*_LAUNCH_SETTINGS, (jax.enable_x64, True)]
        with _tracing_settings():
            lowered = traced.lower()
            # JAX's cache has one folder for the whole process, so that is the user's to choose.
            if jax.config.values["jax_compilation_cache_dir"]:
                self._compiled = lowered.compile(_OPTIONS)
            else:
                self._compiled = _load_or_compile(lowered, device)

    def launch(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Run on `jax.Array`s and NumPy arrays, and block until the results are ready."""
        results: Sequence[Any] = call_with(self._settings, self._compiled, arrays)
        for result in results:
            result.block_until_ready()
        return results


def _load_or_compile(lowered: Any, device: XlaDevice) -> Any:
    handle = device.handle
    key = repr(
        (
            (jax.__version__, _JAXLIB_VERSION, handle.client.platform_version),
            (handle.id, handle.device_kind, microkernels.host_features()),
            (_OPTIONS, os.environ.get("XLA_FLAGS")),
            lowered.as_text(),
        )
    )
    try:
        if (stored := code_cache.read(key, _CACHE)) is not None:
            code, in_tree, out_tree = pickle.loads(stored)
            return serialize_executable.deserialize_and_load(
                code, in_tree, out_tree, handle.client, [handle]
            )
    except Exception as error:
        _log.warning("a cached XLA executable cannot be loaded, so it is compiled: %s", error)
    compiled = lowered.compile(_OPTIONS)
    try:
        code_cache.write(key, pickle.dumps(serialize_executable.serialize(compiled)), _CACHE)
    except (ValueError, RuntimeError, pickle.PicklingError) as error:
        _log.info("an XLA executable cannot be cached: %s", error)
    return compiled
