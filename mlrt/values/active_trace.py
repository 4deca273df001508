"""Lets programs, kernels and variables find out that traced code is using them.

Those objects are in a lower layer than the tracer, and cannot import it. During a trace,
`RECORDER` holds the object through which they record their work instead of doing it.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from mlrt.ir.cells import Cell
    from mlrt_ops.core.kernel import Kernel
    from mlrt_ops.core.types import Type


class Recorder(Protocol):
    """Adds ops to the active trace. The module `mlrt.tracing.calls` implements and documents it."""

    def refuse(self, problem: str, instead: str = "") -> Exception: ...

    # `program` is an `mlrt.Program`, whose module imports this one.
    def call_program(
        self, program: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]: ...

    def call_kernel(self, kernel: Kernel, args: Sequence[Any], declared: Sequence[Type]) -> Any: ...

    def read_variable(self, cell: Cell) -> Any: ...

    def assign_variable(self, cell: Cell, value: Any) -> None: ...

    def update_variable(self, cell: Cell, change: Callable[[Any], Any]) -> Any: ...

    def new_list(self, items: Sequence[Any], element: Any) -> Any: ...


RECORDER: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar(
    "mlrt.recorder", default=None
)


def refuse_in_trace(what: str, instead: str) -> None:
    """If code is being traced, raise a `TraceError` for an action that a program cannot repeat.

    `what` names the action, and `instead` is advice for the user.
    """
    if recorder := RECORDER.get():
        raise recorder.refuse(f"{what} would happen once, here, and not at each call", instead)
