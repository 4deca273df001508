"""Python source under construction, with a record of which op each line belongs to.

No text from a program enters the source. Names are made from register numbers and counters,
and everything else is an object in the namespace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import attrs

from mlrt.bytecode.registers import Bytecode
from mlrt.ir.graph import Location, Op, Value
from mlrt.ir.source_functions import SourceFunction
from mlrt_ops.core.types import PROMISE

_TABLES = "__mlrt__"


@attrs.frozen
class FramePosition:
    """Where a linked frame is."""

    function: str
    name: str
    location: Location
    op: Op | None
    operands: list[Any]
    promises: list[Any]  # Those that the frame still has to set.
    added: bool = False  # The compiler made this op.


class Source:
    def __init__(
        self, bytecode: Bytecode, family: SourceFunction, namespace: dict[str, Any]
    ) -> None:
        self.bytecode, self.family = bytecode, family
        self.op: Op | None = None  # The op that new lines belong to; None for the return.
        self._namespace = namespace
        self._lines: list[str] = []
        self._ops: list[Op | None] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)
        self._ops.append(self.op)

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening}:")
        self._indent += " "
        yield
        self._indent = self._indent[:-1]

    def refer(self, thing: object) -> str:
        """The name by which the source can use `thing`."""
        name = f"g{id(thing):x}"
        self._namespace[name] = thing
        return name

    def name(self, value: Value) -> str:
        if value.constant is not None:
            return self.refer(value.constant)
        return f"{'p' if value.type is PROMISE else 'r'}{self.bytecode.register[value]}"

    def names(self, values: Sequence[Value]) -> str:
        """A list with a trailing comma, so that it works as arguments, a tuple or a target."""
        return "".join([f"{self.name(value)}, " for value in values])

    def assign(self, targets: Sequence[Value], expression: str) -> None:
        self.line(f"{self.names(targets)}= {expression}" if targets else expression)

    def release(self, values: Sequence[Value]) -> None:
        if names := [self.name(value) for value in values if value.constant is None]:
            self.line("; ".join([f"{name} = None" for name in names]))

    def define(self, name: str) -> Any:
        exec(compile("\n".join(self._lines), "<mlrt>", "exec"), self._namespace)
        self._lines = []
        self._namespace.setdefault(_TABLES, {})[name] = self
        return self._namespace[name]


def position_of(frame: FrameType, line: int, running: bool = False) -> FramePosition | None:
    """What `frame` was doing at `line`, or None if it is not linked code."""
    source: Source | None = frame.f_globals.get(_TABLES, {}).get(frame.f_code.co_name)
    if source is None:
        return None
    function, op = source.bytecode.function, source._ops[max(line, 1) - 1]
    snapshot = {} if running else frame.f_locals  # Another thread may be changing them.
    held = dict(snapshot)
    if isinstance(snapshot, dict):  # Before Python 3.13 the frame keeps it, and so the tensors.
        snapshot.clear()
    operands = [
        held.get(source.name(value)) if value.constant is None else value.constant
        for value in (function.returns if op is None else op.operands)
    ]
    promises = [item for name, item in held.items() if name[0] == "p" and item is not None]
    family = source.family
    if op is None:
        return FramePosition(
            family.name, "return", function.return_location, None, operands, promises
        )
    return FramePosition(
        family.name, op.name, op.location, op, operands, promises, family.is_compiler_op(op)
    )
