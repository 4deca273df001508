"""How programs, kernels and variables find out that they are used by code that is being traced."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from mlrt.api.program import Program
    from mlrt.ir.cells import Cell
    from mlrt_ops.core.kernel import Kernel
    from mlrt_ops.core.types import Type


class Recorder(Protocol):
    """Adds a step to the trace in place of taking it. The module `mlrt.tracing.calls` is one."""

    def refuse(self, problem: str, instead: str = "") -> Exception: ...

    def call_program(
        self, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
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
    """For a step that a program cannot take, and so would be taken only while it is traced."""
    if recorder := RECORDER.get():
        raise recorder.refuse(f"{what} would happen once, here, and not at each call", instead)
