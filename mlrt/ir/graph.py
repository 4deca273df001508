"""The IR's data structures: modules, functions, ops and values.

A function is one block of ops in SSA form. There are no nested regions: a control op, such as a
branch or a loop, names the functions that it calls in its attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from mlrt.errors import ProgramError, abridge, escape_controls
from mlrt.ir import cells
from mlrt_ops.core.attributes import INTS, STRINGS, Attributes, FunctionRef, Kind
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType, Type, quote
from mlrt_ops.kernels.creation import CONST

ENTRY = "main"  # The name of the default entry point.
# A `Signature.cost_threshold` that no op reaches. It marks a function that no pass may change.
SCHEDULED = 2**62

Keys: TypeAlias = tuple[int, ...] | tuple[str, ...]
KEYS = Kind(
    "a list of integers, or a list of strings",
    lambda keys: INTS.convert(keys) or STRINGS.convert(keys),
)


@attrs.frozen
class Location:
    """A line of a text file, or a named node of a model.

    `device` is where traced code has placed the op. It is here because every pass and every
    derivative keeps an op's location. It is never printed or saved.
    """

    file: str = ""
    line: int = 0
    column: int = 0
    node: str = ""
    device: str = ""

    def __str__(self) -> str:
        text = escape_controls(self.file) or "<unknown>"
        if self.line:
            text += f":{self.line}:{self.column}" if self.column else f":{self.line}"
        return f"{text}, node {quote(self.node)}" if self.node else text

    def error(self, message: str) -> ProgramError:
        """Return an error whose message starts with this location."""
        return ProgramError(abridge(f"{self}: {escape_controls(message)}"))


@attrs.define(eq=False, repr=False)
class Value:
    """An SSA value: a function's parameter, or a result of an op."""

    type: Type
    op: Op | None = None  # None for a parameter.
    name: str = ""  # As written in text, for messages.

    @property
    def constant(self) -> Array | None:
        """The value's elements if a constant op defines it, else None."""
        is_constant = self.op is not None and self.op.definition is CONST
        return self.op.attributes["value"] if self.op and is_constant else None


@attrs.frozen(eq=False)
class Control:
    """The definition of a control op, which the runtime executes itself. See `mlrt.ir.control`."""

    name: str
    # Checks the operand types and attributes, and returns the result types.
    rule: Callable[[Sequence[Type], Attributes, Mapping[str, Signature]], Sequence[Type]]
    attributes: Mapping[str, Kind] = attrs.Factory(dict)
    # The op checks its results against their declared types at run time, because inference cannot
    # see where they come from (a future or a queue, say).
    checks_results: bool = False
    barrier: bool = False  # No op with effects may move across this op.
    waits: bool = False  # The op can block on something outside the call: a queue, a timer.
    order: str | None = None  # Ops with the same ordering key keep their program order.


@attrs.define(eq=False, repr=False)
class Op:
    """An instruction: a kernel or a control op, applied to operands."""

    definition: Kernel | Control
    operands: tuple[Value, ...]
    attributes: Attributes
    location: Location
    results: tuple[Value, ...] = ()
    cost: int = 0  # Nanoseconds, estimated for nominal shapes unless `fixed_cost`.
    fixed_cost: bool = False  # The cost was declared or measured, and is not estimated again.
    group: int = 0  # Adjacent ops with the same nonzero number form a fusion group.
    # The op's position, from 1, before its function was split into streams, or 0 if splitting
    # added the op. `rejoin` uses the positions to undo the split exactly.
    origin: int = 0

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def operand_types(self) -> list[Type]:
        return [value.type for value in self.operands]

    def callees(self) -> Iterator[str]:
        """Yield the names of the functions that the op's attributes refer to."""
        for value in self.attributes.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, FunctionRef):
                    yield item.name


@attrs.frozen
class Port:
    """The name and type of a function's parameter or result.

    With `keys`, the value is a matrix, which callers see as a list of dicts: one for each row, with
    these keys for its columns. An input whose `keys` are empty takes dicts with any integer keys,
    and has their values in the order of those keys. See `mlrt.values.maps`.
    """

    name: str
    type: Type
    keys: Keys | None = attrs.field(default=None)

    @keys.validator
    def _check_keys(self, _: object, keys: Keys | None) -> None:
        if keys is None:
            return
        if not isinstance(self.type, TensorType) or self.type.rank != 2:
            raise RuleError(f"only a matrix can have keys, not a {self.type}")
        if keys and self.type.shape[1] != len(keys):
            raise RuleError(f"{len(keys)} keys cannot name the columns of a {self.type}")


@attrs.frozen
class Signature:
    """A function's name, parameters and results, with the attributes that steer its compilation."""

    name: str
    params: tuple[Port, ...]
    results: tuple[Port, ...]
    location: Location = Location()
    exported: bool = False
    cost_threshold: int | None = None  # Overrides the least cost that is worth a separate stream.
    is_stream: bool = False  # The compiler outlined this function from its only caller.

    @property
    def scheduled(self) -> bool:
        """Whether passes must keep the function's op order, duplicates, groups and streams.

        `mlrt.fit_memory` marks the functions that it has planned in this way.
        """
        return self.cost_threshold == SCHEDULED


@attrs.define(eq=False, repr=False)
class Function:
    """A function: a single block of ops in execution order, and the values that it returns."""

    signature: Signature
    params: list[Value]
    ops: list[Op]
    returns: list[Value]
    return_location: Location

    @property
    def name(self) -> str:
        return self.signature.name

    def fusion_groups(self) -> list[list[Op]]:
        """Return the ops in order, with one list for each fusion group or unfused op."""
        groups: list[list[Op]] = []
        for op in self.ops:
            if op.group and groups and groups[-1][-1].group == op.group:
                groups[-1].append(op)
            else:
                groups.append([op])
        return groups


@attrs.define(eq=False, repr=False)
class Module:
    """A whole program: functions by name. The exported ones are its entry points."""

    functions: dict[str, Function]
    # For each function of a model that could not be imported, the reason. See `omitted.py`.
    omitted: Mapping[str, str] = attrs.Factory(dict)

    @property
    def signatures(self) -> dict[str, Signature]:
        return {name: function.signature for name, function in self.functions.items()}

    @property
    def exports(self) -> list[str]:
        return [name for name, function in self.functions.items() if function.signature.exported]

    @property
    def variables(self) -> dict[str, cells.Cell]:
        """The variables that the module's ops use, each under a unique name."""
        ops = (op for function in self.functions.values() for op in function.ops)
        return cells.by_unique_name(
            op.attributes["variable"] for op in ops if "variable" in op.attributes
        )

    def bottom_up(self, roots: list[str] | None = None) -> list[Function]:
        """Return the functions reachable from `roots` (default: all), in post-order.

        Callees come before their callers, except in a cycle of calls.
        """
        order: list[Function] = []
        visited: set[str] = set()
        # Each entry is a function's name and its remaining callees. The roots have no caller.
        stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(roots or self.functions))]
        while stack:
            caller, callees = stack[-1]
            name = next((callee for callee in callees if callee not in visited), None)
            if name is not None:
                visited.add(name)
                ops = self.functions[name].ops
                stack.append((name, (callee for op in ops for callee in op.callees())))
            else:
                stack.pop()
                if caller is not None:
                    order.append(self.functions[caller])
        return order


def output_name(index: int) -> str:
    """Return the default name of a function's result."""
    return f"output_{index}"
