"""Maps a Python frame of generated code back to the op that it is running."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import attrs

from mlrt.ir.graph import Function, Location, Op, Value
from mlrt.ir.source_functions import SourceFunction

LINE_TABLES = "__mlrt__"  # The global of generated code that maps function names to their tables.
PROMISE_PREFIX = "p"  # The locals that hold promises, and no others, start with this.


@attrs.frozen(eq=False)
class LineTable:
    """The debug information of one generated function."""

    source: SourceFunction
    function: Function
    line_ops: Sequence[Op | None]  # None for a line that checks or returns the results.
    local_name: Callable[[Value], str]


@attrs.frozen
class FramePosition:
    """The op at which a frame of generated code stands."""

    function: str  # As the user wrote it, and not one of its streams.
    name: str
    location: Location
    op: Op | None  # None at the function's return.
    operands: list[Any]
    promises: list[Any]  # The promises that the frame still has to set.
    is_compiler_op: bool = False


def position_of(frame: FrameType, line: int, running: bool = False) -> FramePosition | None:
    """Return the op that `frame` was running at `line`, or None if it is not generated code.

    The locals of a frame that is `running` are not read, since another thread may be changing them.
    """
    table: LineTable | None = frame.f_globals.get(LINE_TABLES, {}).get(frame.f_code.co_name)
    if table is None:
        return None
    function, source, op = table.function, table.source, table.line_ops[max(line, 1) - 1]
    snapshot = {} if running else frame.f_locals
    local_values = dict(snapshot)
    if isinstance(snapshot, dict):  # Before Python 3.13, it would keep the tensors alive.
        snapshot.clear()
    operands = [
        local_values.get(table.local_name(value)) if value.constant is None else value.constant
        for value in (function.returns if op is None else op.operands)
    ]
    promises = [
        item
        for name, item in local_values.items()
        if name[0] == PROMISE_PREFIX and item is not None
    ]
    if op is None:
        location = function.return_location
        return FramePosition(source.name, "return", location, None, operands, promises)
    is_compiler_op = source.is_compiler_op(op)
    return FramePosition(source.name, op.name, op.location, op, operands, promises, is_compiler_op)
