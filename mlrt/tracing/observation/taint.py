"""Follows a call's result through the bytecode of the functions that ran: a forward taint analysis.

Whatever is computed from a tainted value is tainted too, and is followed through variables,
attributes and containers, into calls of the user's functions, and out of them. A value *reaches the
program* at a sink: where it is an operand of an instruction that recorded an op, decides a branch
around ops, or is returned to mlrt. It is followed no further than a call that prints or logs.

Some steps are guesses, such as assuming that two attributes with one name are the same. A sink
that is found past a guess is marked as not certain.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from types import CodeType
from typing import Any, NamedTuple

from mlrt.tracing.observation.bytecode import Instruction
from mlrt.tracing.observation.flowgraph import FlowGraph, Position
from mlrt.tracing.observation.observer import CodeOffset

# Instructions that add the top of the stack to a container, whose depth is their argument.
_COLLECTS = (
    *("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE"),
    *("MAP_ADD", "DICT_UPDATE", "DICT_MERGE"),
)
# The prefixes of the instructions that pop operands and push no result.
_CONSUMES = ("STORE_", "DELETE_", "POP_", "END_FOR", "RETURN_", "RAISE_", "RERAISE", *_COLLECTS)
# After one of these, the truth value on top of the stack still does not depend on the timestamp.
_KEEPS_TRUTH = ("TO_BOOL", "UNARY_NOT", "NOP", "EXTENDED_ARG", "KW_NAMES", "JUMP_FORWARD")
_NONLOCAL_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
# Instructions that push one value and pop none, so each is a whole expression.
_SINGLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")

# Values of `_Taint.item`.
_WHOLE = object()  # The value itself is tainted.
_SOME_ITEM = object()  # The value is a container, and which item is tainted is not known.


class _Taint(NamedTuple):
    """A tainted value on the stack, just before an instruction runs."""

    code: CodeType
    pc: int  # The program counter: the instruction's index.
    depth: int = 0  # How many values lie above it.
    is_timestamp: bool = False  # The value is a clock's reading, so it is always truthy.
    is_certain: bool = True
    item: Any = _WHOLE  # `_WHOLE`, `_SOME_ITEM`, or the index or key of the tainted item.

    @property
    def position(self) -> Position:
        return Position(self.code, self.pc)

    def on_top(self, code: CodeType, pc: int) -> _Taint:
        """The same value, on top of the stack before another instruction."""
        return self._replace(code=code, pc=pc, depth=0)


class Sink(NamedTuple):
    """An instruction at which a tainted value reaches the program."""

    position: Position
    is_certain: bool


class TaintAnalysis:
    """Finds where the results of some calls go. The subtractions at `durations` end a taint.

    Each private method that takes a `_Taint` yields the taints that follow from it.
    """

    def __init__(self, graph: FlowGraph, durations: Container[Position] = ()) -> None:
        self.sinks: list[Sink] = []
        self.has_escaped = False  # A value may have gone where it cannot be followed.
        # The subtractions that took a timestamp, each with the depth of that operand.
        self.subtraction_operands: set[tuple[Position, int]] = set()
        self.codes: set[CodeType] = set()  # The functions that the values went through.
        self._graph, self._durations = graph, durations

    def follow(self, calls: list[CodeOffset], is_timestamp: bool = False) -> TaintAnalysis:
        """Follow the results of `calls`, and fill in the attributes. Returns this analysis."""
        pending = [
            self._as_call_result(call, _Taint(call.code, 0, is_timestamp=is_timestamp))
            for call in calls
        ]
        visited = set()
        while pending:
            if (taint := pending.pop()) not in visited:
                visited.add(taint)
                pending += self._step(taint)
        self.codes = {taint.code for taint in visited}
        return self

    def _as_call_result(self, call: CodeOffset, taint: _Taint) -> _Taint:
        """`taint`, moved to where `call` leaves its result."""
        code, pc = self._graph.position(call)
        bytecode = self._graph.bytecode(code)
        is_await = bytecode.instructions[pc].name == "SEND"  # SEND jumps when it has the result.
        successors = [index for index, _ in bytecode.successors(pc)]
        return taint.on_top(code, successors[-1] if is_await else pc + 1)

    def _step(self, taint: _Taint) -> Iterator[_Taint]:
        """Run one instruction, which either uses the value or leaves it on the stack."""
        bytecode = self._graph.bytecode(taint.code)
        instruction, depth = bytecode.instructions[taint.pc], taint.depth
        name, argument = instruction.name, instruction.argument
        if name == "SWAP":
            swapped = {0: argument - 1, argument - 1: 0}.get(depth, depth)
            yield taint._replace(pc=taint.pc + 1, depth=swapped)
        elif depth < _operand_count(instruction):
            yield from self._step_operand(taint, instruction)
        else:
            for successor, effect in bytecode.taken_successors(taint.pc):
                if depth + effect >= 0:
                    yield taint._replace(pc=successor, depth=depth + effect)
            if name == "COPY" and depth == argument - 1:
                yield taint._replace(pc=taint.pc + 1, depth=0)

    def _step_operand(self, taint: _Taint, instruction: Instruction) -> Iterator[_Taint]:
        """Run an instruction that has the value as an operand."""
        position, name = taint.position, instruction.name
        if instruction.is_call and (parameters := self._receiving_parameters(taint)):
            for code, parameter in parameters:
                yield from self._variable_uses(taint, code, parameter, 0)
        elif name == "FOR_ITER":
            yield self._step_iteration(taint)
        elif position in self._graph.op_positions:
            self.sinks.append(Sink(position, taint.is_certain))
        elif instruction.is_branch:
            yield from self._step_branch(taint, instruction)
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            yield from self._step_return(taint, position)
            self.has_escaped |= name == "YIELD_VALUE"
        elif name.startswith("STORE_"):
            yield from self._step_store(taint, instruction)
        elif name in _COLLECTS:
            yield taint._replace(pc=taint.pc + 1, depth=instruction.argument - 1, item=_SOME_ITEM)
        elif not name.startswith(_CONSUMES):
            yield from self._step_computation(taint, instruction)

    def _step_iteration(self, taint: _Taint) -> _Taint:
        """Taint the variable of a `for` loop over the value.

        If the iterable is itself tainted, and not just one of its items, so is the trip count.
        """
        successors = self._graph.bytecode(taint.code).successors(taint.pc)
        body = range(taint.pc + 1, max(index for index, _ in successors))
        has_ops = any(Position(taint.code, pc) in self._graph.op_positions for pc in body)
        if has_ops and taint.item is _WHOLE:
            self.sinks.append(Sink(taint.position, taint.is_certain))
        self.has_escaped = True
        return taint._replace(pc=taint.pc + 1)

    def _step_branch(self, taint: _Taint, instruction: Instruction) -> Iterator[_Taint]:
        """Run a conditional jump on the value."""
        bytecode = self._graph.bytecode(taint.code)
        if instruction.name.endswith("OR_POP"):  # `and` or `or`, whose result may be the value.
            yield taint._replace(pc=max(index for index, _ in bytecode.successors(taint.pc)))
        if bytecode.only_logs(taint.pc):
            return
        self.has_escaped = True
        if taint.is_timestamp or instruction.name.endswith("NONE"):
            return  # The branch goes the same way whatever was read.
        # A check that raises, such as of a deadline, changes no result. But it is made only once.
        is_certain = taint.is_certain and not bytecode.only_raises(taint.pc)
        is_certain &= taint.item is _WHOLE  # A branch on a container may only test for emptiness.
        if taint.code in self._graph.codes_with_ops:
            self.sinks.append(Sink(taint.position, is_certain))
            return
        # In a function with no ops, the branch decides what it returns, or stores outside itself.
        if any(other.name in _NONLOCAL_STORES for other in bytecode.instructions):
            self.sinks.append(Sink(taint.position, is_certain=False))
        for position in self._graph.callers:
            if position.code == taint.code:
                yield from self._step_return(taint._replace(is_certain=is_certain), position)

    def _step_return(self, taint: _Taint, position: Position) -> Iterator[_Taint]:
        """Hand the value to each call that the return or yield at `position` went back to."""
        for call in self._graph.callers.get(position, ()):
            if call is None:
                self.sinks.append(Sink(position, taint.is_certain))
            else:
                yield self._as_call_result(call, taint)

    def _step_computation(self, taint: _Taint, instruction: Instruction) -> Iterator[_Taint]:
        """Run an instruction that pushes results which it computes from the value."""
        position, bytecode = taint.position, self._graph.bytecode(taint.code)
        if instruction.is_call and taint.pc in bytecode.logging_indices:
            if taint.pc + 1 not in bytecode.logging_indices:
                return  # This is the logging call itself, not a call in one of its arguments.
        elif instruction.is_call:
            # A result is followed. But a call that is made for its effect may keep its argument.
            self.has_escaped |= bytecode.is_discarded(taint.pc) or position in self._graph.callees
        if taint.is_timestamp and (instruction.name, instruction.argument) == ("BINARY_OP", "-"):
            self.subtraction_operands.add((position, taint.depth))
            if position in self._durations:
                return
        if instruction.name == "UNPACK_SEQUENCE" and type(taint.item) is int:
            yield taint._replace(pc=taint.pc + 1, depth=taint.item, item=_WHOLE)
        elif (result := self._result_taint(taint, instruction)) is not None:
            for successor, effect in bytecode.successors(taint.pc):
                for depth in range(max(effect, 0) + 1):
                    yield result._replace(pc=successor, depth=depth)

    def _result_taint(self, taint: _Taint, instruction: Instruction) -> _Taint | None:
        """Return the taint of the instruction's result, or None if it selects an untainted item."""
        bytecode, name = self._graph.bytecode(taint.code), instruction.name
        result = taint._replace(is_timestamp=taint.is_timestamp and name in _KEEPS_TRUTH)
        if name == "BUILD_TUPLE":
            return result._replace(item=instruction.argument - 1 - taint.depth)
        if name == "BUILD_CONST_KEY_MAP":  # The instruction before it loads the tuple of keys.
            return result._replace(item=bytecode.instructions[taint.pc - 1].argument[-taint.depth])
        if name == "BUILD_MAP" and taint.depth % 2 == 0:  # A value, with its key just below it.
            return result._replace(item=self._constant_key(taint, taint.depth + 1))
        if name in ("BUILD_LIST", "BUILD_SET", "BUILD_MAP"):
            return result._replace(item=_SOME_ITEM)
        if taint.item is _WHOLE:
            # Text seldom gets back into arithmetic, and a keyword argument may be only a label.
            is_text = name.startswith("FORMAT_") or (
                instruction.is_call and bytecode.callee(taint.pc) == "str"
            )
            is_keyword = isinstance(bytecode.argument_at(taint.pc, taint.depth), str)
            return result._replace(is_certain=taint.is_certain and not (is_text or is_keyword))
        # From here on, the operand is a container with a tainted item.
        if name == "COMPARE_OP":
            return result._replace(item=_WHOLE)
        if instruction.is_subscript and taint.depth == 1:
            key = self._constant_key(taint)
            if _SOME_ITEM not in (key, taint.item):
                return result._replace(item=_WHOLE) if key == taint.item else None
        selects = instruction.is_subscript or name.startswith(("UNPACK_", "LOAD_"))
        return result._replace(item=_SOME_ITEM, is_certain=taint.is_certain and not selects)

    def _constant_key(self, taint: _Taint, depth: int = 0) -> Any:
        """The key at this depth, if it is a constant string or index from 0, else `_SOME_ITEM`."""
        key = self._graph.bytecode(taint.code).constant_at(taint.pc, depth)
        return key if type(key) is str or (type(key) is int and key >= 0) else _SOME_ITEM

    def _step_store(self, taint: _Taint, instruction: Instruction) -> Iterator[_Taint]:
        """Run a store, and go on at the loads that may read the value back."""
        name, code = instruction.name, taint.code
        if name in ("STORE_FAST", "STORE_DEREF"):
            yield from self._variable_uses(taint, code, instruction.argument, taint.pc + 1)
            return
        self.has_escaped = True
        if name == "STORE_SUBSCR" and taint.depth == 2:  # `container[key] = value`
            container, key = self._graph.bytecode(code).instructions[taint.pc - 2 : taint.pc]
            if container.name in ("LOAD_FAST", "LOAD_DEREF") and key.name in _SINGLE_LOADS:
                item_taint = taint._replace(is_timestamp=False, item=self._constant_key(taint))
                yield from self._variable_uses(item_taint, code, container.argument, taint.pc + 1)
        elif name == "STORE_GLOBAL" or (name == "STORE_ATTR" and taint.depth == 1):
            yield from self._loads_by_name(taint, instruction)

    def _loads_by_name(self, taint: _Taint, store: Instruction) -> Iterator[_Taint]:
        """The loads, in any function that ran, of the global or the attribute that `store` sets."""
        load_name = store.name.replace("STORE", "LOAD")
        for reader in self._graph.codes:
            # Outside the module or the class, the same name may well mean something else.
            is_near = reader.co_filename == taint.code.co_filename and (
                store.name == "STORE_GLOBAL" or _parent_name(reader) == _parent_name(taint.code)
            )
            loaded = taint._replace(is_certain=taint.is_certain and is_near)
            for pc in self._graph.bytecode(reader).loads(load_name, store.argument):
                yield loaded.on_top(reader, pc + 1)

    def _variable_uses(
        self, taint: _Taint, code: CodeType, name: str, start: int
    ) -> Iterator[_Taint]:
        """The loads of a variable of `code` that holds the value from instruction `start` on."""
        graph = self._graph
        if name in (*code.co_cellvars, *code.co_freevars):
            # The order in which closures run is not known, so any of their loads may see it.
            closures = [x for x in graph.codes if _outermost(x) == _outermost(code)]
            uses = [(x, pc) for x in closures for pc in graph.bytecode(x).loads("LOAD_DEREF", name)]
            if any(graph.reseeds(*use) for use in uses):
                uses = []
        else:
            loads = graph.bytecode(code).uses(name, start, lambda pc: graph.reseeds(code, pc))
            uses = [(code, pc) for pc in loads]
        return (taint.on_top(reader, pc + 1) for reader, pc in uses)

    def _receiving_parameters(self, taint: _Taint) -> list[tuple[CodeType, str]]:
        """The user's functions that a call passed the value to, each with its parameter's name.

        The list is empty unless that is known for every function that the call ran.
        """
        bytecode = self._graph.bytecode(taint.code)
        argument = bytecode.argument_at(taint.pc, taint.depth)
        # A C function, such as `sorted`, may also have called some of the user's functions.
        expected_names = (bytecode.callee(taint.pc), "__init__", "__call__")
        parameters = []
        for code in self._graph.callees.get(taint.position, ()):
            names = _parameter_names(code)
            if code.co_name not in expected_names or argument not in names:
                return []
            parameters.append((code, names[argument]))
        return parameters


def _parameter_names(code: CodeType) -> dict[Any, str]:
    """The parameter that takes an argument, by the argument's position and by its keyword."""
    positional = code.co_varnames[: code.co_argcount]
    keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if positional[:1] in (("self",), ("cls",)):
        positional = positional[1:]
    return dict(enumerate(positional)) | {keyword: keyword for keyword in keywords}


def _operand_count(instruction: Instruction) -> int:
    """How many values from the top of the stack the instruction uses."""
    name = instruction.name
    if name in ("FOR_ITER", "BEFORE_WITH", "LOAD_METHOD") or name.startswith("UNPACK_"):
        return 1
    if name.startswith(_CONSUMES) or name.endswith("OR_POP"):
        return max(-instruction.effect, 1 if name == "RETURN_VALUE" else 0)
    return 1 - instruction.effect


def _outermost(code: CodeType) -> tuple[str, str]:
    """The outermost function around this one. Only functions in the same one share variables."""
    return code.co_filename, code.co_qualname.partition(".<locals>")[0]


def _parent_name(code: CodeType) -> str:
    """The class or the function in which this one is defined."""
    return code.co_qualname.rpartition(".")[0]
