"""mlrt: an async dataflow runtime for tensor programs.

The names here, and `mlrt.testing`, are the public API. Every other module is internal.
"""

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
    OverloadedError,
    ProgramError,
    QueueClosedError,
    TraceError,
)
from mlrt.tracing.control import case, cond, map, try_call, while_loop
from mlrt.tracing.function import Function, export, function, trace
from mlrt.tracing.streams import promise, spawn

__all__ = [
    "BrokenPromiseError",
    "DeadlineError",
    "DeadlockError",
    "Error",
    "Function",
    "Future",
    "InputError",
    "KernelError",
    "OverloadedError",
    "Program",
    "ProgramError",
    "Promise",
    "Queue",
    "QueueClosedError",
    "Runtime",
    "TensorList",
    "TensorSpec",
    "TraceError",
    "Variable",
    "case",
    "cond",
    "export",
    "from_tensor_proto",
    "function",
    "kernel",
    "load",
    "load_checkpoint",
    "map",
    "open_runtime",
    "parse",
    "promise",
    "save_checkpoint",
    "spawn",
    "to_dlpack",
    "trace",
    "try_call",
    "while_loop",
]
