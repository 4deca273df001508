"""Python source under construction, with a record of which op each line belongs to.

No text from a program enters the source. Names are made from register numbers and counters,
and everything else is an object in the namespace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from mlrt.bytecode.registers import Bytecode
from mlrt.execution.line_tables import LINE_TABLES, PROMISE_PREFIX, LineTable
from mlrt.ir.graph import Op, Value
from mlrt.ir.source_functions import SourceFunction
from mlrt_ops.core.types import PROMISE


class Source:
    """The text of one generated function."""

    def __init__(
        self, bytecode: Bytecode, function: SourceFunction, namespace: dict[str, Any]
    ) -> None:
        self.bytecode, self.function = bytecode, function
        self.op: Op | None = None  # The op that new lines belong to; None for the return.
        self._namespace = namespace
        self._lines: list[str] = []
        self._line_ops: list[Op | None] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)
        self._line_ops.append(self.op)

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """Write the header `opening`, and indent the lines that are written inside the `with`."""
        self.line(f"{opening}:")
        self._indent += " "
        yield
        self._indent = self._indent[:-1]

    def refer(self, thing: object) -> str:
        """Put `thing` in the namespace, and return the name by which the source can use it."""
        name = f"g{id(thing):x}"
        self._namespace[name] = thing
        return name

    def name(self, value: Value) -> str:
        """Return the name of the local that holds `value`, or of the global for a constant."""
        if value.constant is not None:
            return self.refer(value.constant)
        return f"{PROMISE_PREFIX if value.type is PROMISE else 'r'}{self.bytecode.register[value]}"

    def names(self, values: Sequence[Value]) -> str:
        """Return the names with a trailing comma, to serve as arguments, a tuple or a target."""
        return "".join([f"{self.name(value)}, " for value in values])

    def assign(self, targets: Sequence[Value], expression: str) -> None:
        self.line(f"{self.names(targets)}= {expression}" if targets else expression)

    def release(self, values: Sequence[Value]) -> None:
        """Write a line that clears the locals of `values`, so that their buffers are freed."""
        if names := [self.name(value) for value in values if value.constant is None]:
            self.line("; ".join([f"{name} = None" for name in names]))

    def define(self, name: str) -> Any:
        """Compile the source, and return the function `name` that it defines."""
        exec(compile("\n".join(self._lines), "<mlrt>", "exec"), self._namespace)
        self._lines = []
        table = LineTable(self.function, self.bytecode.function, self._line_ops, self.name)
        self._namespace.setdefault(LINE_TABLES, {})[name] = table
        return self._namespace[name]
