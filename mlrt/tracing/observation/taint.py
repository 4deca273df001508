"""Follows a reading through the bytecode of the functions that ran: a forward taint analysis.

Whatever is computed from a reading is followed too: through variables, attributes and containers,
into calls of the user's functions, and out of them. It *reaches the program* if it is an operand
where an op was recorded, decides a branch around ops, or is returned to mlrt. It is followed no
further than a call that prints or logs.

Some steps are guesses, such as taking two attributes of one name for the same. What is found past
one is marked as not certain.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from types import CodeType
from typing import Any, NamedTuple

from mlrt.tracing.observation.bytecode import Instruction
from mlrt.tracing.observation.flowgraph import FlowGraph, Position
from mlrt.tracing.observation.observer import Site

# These add the top of the stack to the container that their argument says how far down to find.
_COLLECTS = (
    *("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE"),
    *("MAP_ADD", "DICT_UPDATE", "DICT_MERGE"),
)
# Of the instructions that pop operands, those whose names start so push no result.
_CONSUMES = ("STORE_", "DELETE_", "POP_", "END_FOR", "RETURN_", "RAISE_", "RERAISE", *_COLLECTS)
_KEEPS_TRUTH = ("TO_BOOL", "UNARY_NOT", "NOP", "EXTENDED_ARG", "KW_NAMES", "JUMP_FORWARD")
_STORES_OUTSIDE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_SINGLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_WHOLE, _SOME_ITEM = object(), object()


class _Value(NamedTuple):
    """A reading, or something computed from one, on the stack before an instruction runs."""

    code: CodeType
    at: int
    depth: int = 0  # How many values lie above it.
    is_timestamp: bool = False  # It is a clock's reading itself, so it is always truthy.
    is_certain: bool = True
    item: Any = _WHOLE  # In a container: the index or key of the tainted item, or `_SOME_ITEM`.

    def on_top(self, code: CodeType, at: int) -> _Value:
        return self._replace(code=code, at=at, depth=0)


class Search:
    """Where some readings go."""

    def __init__(self, graph: FlowGraph, durations: Container[Position] = ()) -> None:
        self.sinks: list[tuple[Position, bool]] = []  # Where they reach the program; if certain.
        self.has_escaped = False  # They may have gone where they cannot be followed.
        self.subtracted: set[tuple[Position, int]] = set()  # Timestamps, with their depths.
        self.codes: set[CodeType] = set()  # The functions that they went through.
        self._graph, self._durations = graph, durations

    def follow(self, sites: list[Site], is_timestamp: bool = False) -> Search:
        pending = [self._result(site, _Value(site.code, 0, 0, is_timestamp)) for site in sites]
        seen = set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self._step(value)
        self.codes = {value.code for value in seen}
        return self

    def _result(self, site: Site, value: _Value) -> _Value:
        """`value`, as what the call at `site` returns."""
        code, at = self._graph.position(site)
        bytecode = self._graph.bytecode(code)
        is_await = bytecode.instructions[at].name == "SEND"  # It jumps once it has the result.
        following = [index for index, _ in bytecode.successors(at)]
        return value.on_top(code, following[-1] if is_await else at + 1)

    def _step(self, value: _Value) -> Iterator[_Value]:
        """What becomes of `value` when its instruction runs."""
        bytecode = self._graph.bytecode(value.code)
        instruction, depth = bytecode.instructions[value.at], value.depth
        name, argument = instruction.name, instruction.argument
        if name == "SWAP":
            swapped = {0: argument - 1, argument - 1: 0}.get(depth, depth)
            yield value._replace(at=value.at + 1, depth=swapped)
        elif depth < _operand_count(instruction):
            yield from self._use(value, instruction)
        else:
            for following, effect in bytecode.taken(value.at):
                if depth + effect >= 0:
                    yield value._replace(at=following, depth=depth + effect)
            if name == "COPY" and depth == argument - 1:
                yield value._replace(at=value.at + 1, depth=0)

    def _use(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        """As `_step`, for an operand of the instruction."""
        here, name = Position(value.code, value.at), instruction.name
        if instruction.is_call and (parameters := self._parameters(value)):
            for code, parameter in parameters:
                yield from self._variable(value, code, parameter, 0)
        elif name == "FOR_ITER":
            yield self._iterate(value)
        elif here in self._graph.op_positions:
            self.sinks.append((here, value.is_certain))
        elif instruction.is_branch:
            yield from self._branch(value, instruction)
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            yield from self._return(value, here)
            self.has_escaped |= name == "YIELD_VALUE"
        elif name.startswith("STORE_"):
            yield from self._store(value, instruction)
        elif name in _COLLECTS:
            yield value._replace(at=value.at + 1, depth=instruction.argument - 1, item=_SOME_ITEM)
        elif not name.startswith(_CONSUMES):
            yield from self._compute(value, instruction)

    def _iterate(self, value: _Value) -> _Value:
        """Taints the variable of a `for` loop over `value`.

        If the iterable is itself tainted, and not just one of its items, so is the trip count.
        """
        successors = self._graph.bytecode(value.code).successors(value.at)
        body = range(value.at + 1, max(index for index, _ in successors))
        has_ops = any(Position(value.code, at) in self._graph.op_positions for at in body)
        if has_ops and value.item is _WHOLE:
            self.sinks.append((Position(value.code, value.at), value.is_certain))
        self.has_escaped = True
        return value._replace(at=value.at + 1)

    def _branch(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        here, bytecode = Position(value.code, value.at), self._graph.bytecode(value.code)
        if instruction.name.endswith("OR_POP"):
            yield value._replace(at=max(index for index, _ in bytecode.successors(value.at)))
        if bytecode.only_logs(value.at):
            return
        self.has_escaped = True
        if value.is_timestamp or instruction.name.endswith("NONE"):
            return  # It goes the same way whatever was read.
        # A check that raises, such as of a deadline, changes no result. But it is made only once.
        is_certain = value.is_certain and not bytecode.only_raises(value.at)
        is_certain &= value.item is _WHOLE  # It may only test whether a container is empty.
        if value.code in self._graph.codes_with_ops:
            self.sinks.append((here, is_certain))
            return
        # Elsewhere the branch decides what its function returns, or stores outside itself.
        if any(each.name in _STORES_OUTSIDE for each in bytecode.instructions):
            self.sinks.append((here, False))
        for position in self._graph.callers:
            if position.code == value.code:
                yield from self._return(value._replace(is_certain=is_certain), position)

    def _return(self, value: _Value, position: Position) -> Iterator[_Value]:
        for site in self._graph.callers.get(position, ()):
            if site is None:
                self.sinks.append((position, value.is_certain))
            else:
                yield self._result(site, value)

    def _compute(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        here, bytecode = Position(value.code, value.at), self._graph.bytecode(value.code)
        if instruction.is_call and value.at in bytecode.logging:
            if value.at + 1 not in bytecode.logging:
                return  # It has been logged.
        elif instruction.is_call:
            # A result is followed. But a call that is made for its effect may keep its argument.
            self.has_escaped |= bytecode.is_discarded(value.at) or here in self._graph.callees
        if value.is_timestamp and (instruction.name, instruction.argument) == ("BINARY_OP", "-"):
            self.subtracted.add((here, value.depth))
            if here in self._durations:
                return
        if instruction.name == "UNPACK_SEQUENCE" and type(value.item) is int:
            yield value._replace(at=value.at + 1, depth=value.item, item=_WHOLE)
        elif (result := self._taint_of_result(value, instruction)) is not None:
            for following, effect in bytecode.successors(value.at):
                for depth in range(max(effect, 0) + 1):
                    yield result._replace(at=following, depth=depth)

    def _taint_of_result(self, value: _Value, instruction: Instruction) -> _Value | None:
        """What is tainted in the instruction's result. None if it takes another item."""
        bytecode, name = self._graph.bytecode(value.code), instruction.name
        result = value._replace(is_timestamp=value.is_timestamp and name in _KEEPS_TRUTH)
        if name == "BUILD_TUPLE":
            return result._replace(item=instruction.argument - 1 - value.depth)
        if name == "BUILD_CONST_KEY_MAP":
            return result._replace(item=bytecode.instructions[value.at - 1].argument[-value.depth])
        if name in ("BUILD_LIST", "BUILD_SET", "BUILD_MAP"):
            return result._replace(item=_SOME_ITEM)
        if value.item is _WHOLE:
            # Text seldom gets back into arithmetic, and an option may be only a label.
            is_text = name.startswith("FORMAT_") or (
                instruction.is_call and bytecode.callee(value.at) == "str"
            )
            is_option = isinstance(bytecode.argument(value.at, value.depth), str)
            return result._replace(is_certain=value.is_certain and not (is_text or is_option))
        if name == "COMPARE_OP":
            return result._replace(item=_WHOLE)
        if instruction.is_subscript and value.depth == 1:
            key = self._key(value)
            if _SOME_ITEM not in (key, value.item):
                return result._replace(item=_WHOLE) if key == value.item else None
        selects = instruction.is_subscript or name.startswith(("UNPACK_", "LOAD_"))
        return result._replace(item=_SOME_ITEM, is_certain=value.is_certain and not selects)

    def _key(self, value: _Value) -> Any:
        """The `k` of a subscript `c[k]`, if it is a constant string or non-negative index."""
        load = self._graph.bytecode(value.code).instructions[value.at - 1]
        key = load.argument if load.name in ("LOAD_CONST", "LOAD_SMALL_INT") else None
        return key if type(key) is str or (type(key) is int and key >= 0) else _SOME_ITEM

    def _store(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        name, variable, code = instruction.name, instruction.argument, value.code
        if name in ("STORE_FAST", "STORE_DEREF"):
            yield from self._variable(value, code, variable, value.at + 1)
            return
        self.has_escaped = True
        if name == "STORE_SUBSCR" and value.depth == 2:
            container, key = self._graph.bytecode(code).instructions[value.at - 2 : value.at]
            if container.name in ("LOAD_FAST", "LOAD_DEREF") and key.name in _SINGLE_LOADS:
                holder = value._replace(is_timestamp=False, item=self._key(value))
                yield from self._variable(holder, code, container.argument, value.at + 1)
        elif name == "STORE_GLOBAL" or (name == "STORE_ATTR" and value.depth == 1):
            for reader in self._graph.codes:
                # Outside the module or the class, the name may well be another's.
                is_near = reader.co_filename == code.co_filename and (
                    name == "STORE_GLOBAL" or _owner(reader) == _owner(code)
                )
                read = value._replace(is_certain=value.is_certain and is_near)
                loads = self._graph.bytecode(reader).loads(name.replace("STORE", "LOAD"), variable)
                yield from (read.on_top(reader, at + 1) for at in loads)

    def _variable(self, value: _Value, code: CodeType, name: str, start: int) -> Iterator[_Value]:
        """The uses of a variable that holds `value` from the instruction at `start` on."""
        graph = self._graph
        if name in (*code.co_cellvars, *code.co_freevars):
            family = [each for each in graph.codes if _root(each) == _root(code)]
            uses = [(x, at) for x in family for at in graph.bytecode(x).loads("LOAD_DEREF", name)]
            if any(graph.reseeds(*use) for use in uses):
                uses = []
        else:
            loads = graph.bytecode(code).uses(name, start, lambda at: graph.reseeds(code, at))
            uses = [(code, at) for at in loads]
        return (value.on_top(each, at + 1) for each, at in uses)

    def _parameters(self, value: _Value) -> list[tuple[CodeType, str]]:
        """The user's functions that a call passed `value` to, and what they call it, if known."""
        bytecode = self._graph.bytecode(value.code)
        argument = bytecode.argument(value.at, value.depth)
        # A C function, such as `sorted`, may also have called some of the user's functions.
        expected = (bytecode.callee(value.at), "__init__", "__call__")
        parameters = []
        for code in self._graph.callees.get(Position(value.code, value.at), ()):
            positional = code.co_varnames[: code.co_argcount]
            keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            is_method = positional[:1] in (("self",), ("cls",))
            names = dict(enumerate(positional[is_method:])) | {x: x for x in keywords}
            if code.co_name not in expected or argument not in names:
                return []
            parameters.append((code, names[argument]))
        return parameters


def _operand_count(instruction: Instruction) -> int:
    """How many values from the top of the stack it uses."""
    name = instruction.name
    if name in ("FOR_ITER", "BEFORE_WITH", "LOAD_METHOD") or name.startswith("UNPACK_"):
        return 1
    if name.startswith(_CONSUMES) or name.endswith("OR_POP"):
        return max(-instruction.effect, name == "RETURN_VALUE")
    return 1 - instruction.effect


def _root(code: CodeType) -> tuple[str, str]:
    """The outermost function around this one. Only functions in the same one share variables."""
    return code.co_filename, code.co_qualname.partition(".<locals>")[0]


def _owner(code: CodeType) -> str:
    """The class or the function in which this one is defined."""
    return code.co_qualname.rpartition(".")[0]
