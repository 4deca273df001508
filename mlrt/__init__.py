"""mlrt: an async dataflow runtime for tensor programs.

The names here, and `mlrt.testing`, are the public API. Every other module is internal.
"""

import importlib
import typing

from mlrt.api.checkpoints import load_checkpoint, save_checkpoint
from mlrt.api.dlpack import to_dlpack
from mlrt.api.futures import Future, Promise
from mlrt.api.kernels import kernel
from mlrt.api.lists import TensorList
from mlrt.api.program import Program, load, parse
from mlrt.api.queues import Queue
from mlrt.api.runtime import Runtime, open_runtime
from mlrt.api.specs import TensorSpec
from mlrt.api.values import from_tensor_proto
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
from mlrt.gradients.functions import grad, stop_gradient, value_and_grad
from mlrt.gradients.products import jvp, vjp
from mlrt.gradients.tape import GradientTape
from mlrt.tracing.batching import batch_function
from mlrt.tracing.control import case, cond, map, try_call, while_loop
from mlrt.tracing.function import Function, export, function, trace
from mlrt.tracing.replicas.group import Replicas
from mlrt.tracing.replicas.parallel import ParallelTensor
from mlrt.tracing.streams import promise, spawn

if typing.TYPE_CHECKING:
    from mlrt import nn
    from mlrt.profiling import Estimate, MemoryReport, Profile, cost, fit_memory, profile

__all__ = [
    "BrokenPromiseError",
    "DeadlineError",
    "DeadlockError",
    "Error",
    "Estimate",
    "Function",
    "Future",
    "GradientTape",
    "InputError",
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
    "Replicas",
    "Runtime",
    "TensorList",
    "TensorSpec",
    "TraceError",
    "Variable",
    "batch_function",
    "case",
    "cond",
    "cost",
    "export",
    "fit_memory",
    "from_tensor_proto",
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

if not typing.TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        """These load on first use, so that programs which only run start sooner."""
        if name not in __all__:
            raise AttributeError(f"module 'mlrt' has no attribute {name!r}")
        if name == "nn":
            return importlib.import_module("mlrt.nn")
        return getattr(importlib.import_module("mlrt.profiling"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
