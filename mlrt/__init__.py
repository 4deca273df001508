"""mlrt: an async dataflow runtime for tensor programs.

The public API is the names here, and those of `mlrt.nn`, `mlrt.testing`, `mlrt.backend`,
`mlrt.dask` and `mlrt.serving`. Every other module is internal.
"""

import importlib
import typing

from mlrt.api.devices import Device, devices
from mlrt.api.futures import Future, Promise
from mlrt.api.items import AsyncItems, Items
from mlrt.api.kernels import kernel
from mlrt.api.lists import TensorList
from mlrt.api.loading import load, parse
from mlrt.api.program import Program
from mlrt.api.queues import Queue
from mlrt.api.runtime import Runnable, Runtime, open_runtime
from mlrt.api.specs import TensorSpec
from mlrt.api.statistics import CallStatistics, RuntimeStatistics
from mlrt.api.variables import Variable
from mlrt.errors import (
    BrokenPromiseError,
    DeadlineError,
    DeadlockError,
    Error,
    InputError,
    KernelError,
    MemoryBudgetError,
    OverloadedError,
    ProgramError,
    QueueClosedError,
    TraceError,
)
from mlrt.execution.diagnostics import Wait
from mlrt.execution.try_call_fallbacks import FallbackStatistics
from mlrt.values.conversion import from_tensor_proto
from mlrt.values.dlpack import to_dlpack

if typing.TYPE_CHECKING:
    from mlrt import nn
    from mlrt.api.checkpoints import load_checkpoint, save_checkpoint
    from mlrt.autodiff.grad import grad, stop_gradient, value_and_grad
    from mlrt.autodiff.gradient_tape import GradientTape
    from mlrt.autodiff.jvp_vjp import jvp, vjp
    from mlrt.batching.batcher import BatchStatistics
    from mlrt.costmodel.explanation import Explanation, Region
    from mlrt.profiler.cost_estimate import Estimate, cost
    from mlrt.profiler.profiles import Profile, profile
    from mlrt.remat.fit_memory import MemoryReport, fit_memory
    from mlrt.tracing.batching import batch_function
    from mlrt.tracing.control_flow import case, cond, map, try_call, while_loop
    from mlrt.tracing.emitting import emit
    from mlrt.tracing.function import Function, export, function, trace
    from mlrt.tracing.pytorch import from_torch
    from mlrt.tracing.replicas.group import Replicas
    from mlrt.tracing.replicas.parallel_tensor import ParallelTensor
    from mlrt.tracing.streams import promise, spawn

__all__ = [
    "AsyncItems",
    "BatchStatistics",
    "BrokenPromiseError",
    "CallStatistics",
    "DeadlineError",
    "DeadlockError",
    "Device",
    "Error",
    "Estimate",
    "Explanation",
    "FallbackStatistics",
    "Function",
    "Future",
    "GradientTape",
    "InputError",
    "Items",
    "KernelError",
    "MemoryBudgetError",
    "MemoryReport",
    "OverloadedError",
    "ParallelTensor",
    "Profile",
    "Program",
    "ProgramError",
    "Promise",
    "Queue",
    "QueueClosedError",
    "Region",
    "Replicas",
    "Runnable",
    "Runtime",
    "RuntimeStatistics",
    "TensorList",
    "TensorSpec",
    "TraceError",
    "Variable",
    "Wait",
    "batch_function",
    "case",
    "cond",
    "cost",
    "devices",
    "emit",
    "export",
    "fit_memory",
    "from_tensor_proto",
    "from_torch",
    "function",
    "grad",
    "jvp",
    "kernel",
    "load",
    "load_checkpoint",
    "map",
    "nn",
    "open_runtime",
    "parse",
    "profile",
    "promise",
    "save_checkpoint",
    "spawn",
    "stop_gradient",
    "to_dlpack",
    "trace",
    "try_call",
    "value_and_grad",
    "vjp",
    "while_loop",
]

# These load on first use, so that a process which only runs programs starts sooner.
_LAZY = {
    "api.checkpoints": "load_checkpoint save_checkpoint",
    "autodiff.grad": "grad stop_gradient value_and_grad",
    "autodiff.jvp_vjp": "jvp vjp",
    "autodiff.gradient_tape": "GradientTape",
    "batching.batcher": "BatchStatistics",
    "costmodel.explanation": "Explanation Region",
    "profiler.cost_estimate": "Estimate cost",
    "profiler.profiles": "Profile profile",
    "remat.fit_memory": "MemoryReport fit_memory",
    "tracing.batching": "batch_function",
    "tracing.control_flow": "case cond map try_call while_loop",
    "tracing.emitting": "emit",
    "tracing.function": "Function export function trace",
    "tracing.pytorch": "from_torch",
    "tracing.replicas.group": "Replicas",
    "tracing.replicas.parallel_tensor": "ParallelTensor",
    "tracing.streams": "promise spawn",
}

if not typing.TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name == "nn":
            return importlib.import_module("mlrt.nn")
        for module, names in _LAZY.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"mlrt.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'mlrt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
