"""Modules, functions, ops and values. A function is one block; control flow calls functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from mlrt.errors import ProgramError, abridge, printable
from mlrt.ir import cells
from mlrt_ops.core.attributes import Attributes, FunctionRef, Kind
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import Type, quote
from mlrt_ops.kernels.shapes import CONST

ENTRY = "main"
SCHEDULED = 2**62  # The cost threshold of a function that no pass may change.


@attrs.frozen
class Location:
    """A line of a text file, or a named node of a model."""

    file: str = ""
    line: int = 0
    column: int = 0
    node: str = ""

    def __str__(self) -> str:
        place = printable(self.file) or "<unknown>"
        if self.line:
            place += f":{self.line}" + f":{self.column}" * bool(self.column)
        return f"{place}, node {quote(self.node)}" if self.node else place

    def error(self, message: str) -> ProgramError:
        return ProgramError(abridge(f"{self}: {printable(message)}"))


@attrs.define(eq=False, repr=False)
class Value:
    type: Type
    op: Op | None = None  # None for a parameter.
    name: str = ""  # As written in text, for messages.

    @property
    def constant(self) -> Array | None:
        is_constant = self.op is not None and self.op.definition is CONST
        return self.op.attributes["value"] if self.op and is_constant else None


@attrs.frozen(eq=False)
class Control:
    name: str
    rule: Callable[[Sequence[Type], Attributes, Mapping[str, Signature]], Sequence[Type]]
    attributes: Mapping[str, Kind] = attrs.Factory(dict)
    # Its tensors come from elsewhere, so their types are as declared, and checked on arrival.
    receives: bool = False
    barrier: bool = False  # Effects before it stay before it, and those after, after.
    waits: bool = False  # It can wait for something outside the call.
    order: str | None = None  # Ops that share this keep their program order.


@attrs.define(eq=False, repr=False)
class Op:
    definition: Kernel | Control
    operands: tuple[Value, ...]
    attributes: Attributes
    location: Location
    results: tuple[Value, ...] = ()
    cost: int = 0  # Nanoseconds: given if `fixed_cost`, else estimated for nominal shapes.
    fixed_cost: bool = False
    group: int = 0  # Neighbours that share a nonzero group are fused.
    # Its position, from 1, before the function was split into streams. 0 on the ops that
    # splitting added. With it the split can be undone exactly.
    origin: int = 0

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def operand_types(self) -> list[Type]:
        return [value.type for value in self.operands]

    def callees(self) -> Iterator[str]:
        for value in self.attributes.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, FunctionRef):
                    yield item.name


@attrs.frozen
class Port:
    """A parameter or a result, as callers see it."""

    name: str
    type: Type


@attrs.frozen
class Signature:
    name: str
    params: tuple[Port, ...]
    results: tuple[Port, ...]
    location: Location = Location()
    exported: bool = False
    cost_threshold: int | None = None  # Overrides the cost that earns a stream of its own.
    is_stream: bool = False  # The compiler split it from its one caller.

    @property
    def scheduled(self) -> bool:
        """Its order, repeated ops, fused groups and streams were planned, as for a budget."""
        return self.cost_threshold == SCHEDULED


@attrs.define(eq=False, repr=False)
class Function:
    signature: Signature
    params: list[Value]
    ops: list[Op]
    returns: list[Value]
    return_location: Location

    @property
    def name(self) -> str:
        return self.signature.name

    def units(self) -> list[list[Op]]:
        """The ops in order, with each fused group together and every other op alone."""
        result: list[list[Op]] = []
        for op in self.ops:
            if op.group and result and result[-1][-1].group == op.group:
                result[-1].append(op)
            else:
                result.append([op])
        return result


@attrs.define(eq=False, repr=False)
class Module:
    functions: dict[str, Function]

    @property
    def signatures(self) -> dict[str, Signature]:
        return {name: function.signature for name, function in self.functions.items()}

    @property
    def exports(self) -> list[str]:
        return [name for name, function in self.functions.items() if function.signature.exported]

    @property
    def variables(self) -> dict[str, cells.Cell]:
        ops = (op for function in self.functions.values() for op in function.ops)
        return cells.named(op.attributes["variable"] for op in ops if "variable" in op.attributes)

    def bottom_up(self, roots: list[str] | None = None) -> list[Function]:
        """The functions reachable from `roots` (default: all), callees first but for cycles."""
        order: list[Function] = []
        seen: set[str] = set()
        stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(roots or self.functions))]
        while stack:
            name = next((callee for callee in stack[-1][1] if callee not in seen), None)
            if name is not None:
                seen.add(name)
                stack.append((name, (c for op in self.functions[name].ops for c in op.callees())))
            elif (finished := stack.pop()[0]) is not None:
                order.append(self.functions[finished])
        return order


def output_name(index: int) -> str:
    return f"output_{index}"
