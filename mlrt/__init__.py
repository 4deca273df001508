"""mlrt: an async dataflow runtime for tensor programs.

The names here, and `mlrt.testing`, are the public API. Every other module is internal.
"""

from mlrt.api.futures import Future, Promise, promise
from mlrt.api.kernels import TensorSpec, kernel
from mlrt.api.program import Program, load, parse
from mlrt.api.queues import Queue
from mlrt.api.runtime import Runtime, open_runtime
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
from mlrt.tracing.record import trace

__all__ = [
    "BrokenPromiseError",
    "DeadlineError",
    "DeadlockError",
    "Error",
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
    "TensorSpec",
    "TraceError",
    "kernel",
    "load",
    "open_runtime",
    "parse",
    "promise",
    "trace",
]
