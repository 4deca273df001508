"""Follows a reading through the bytecode of the functions that ran: a forward taint analysis.

Whatever is computed from a reading is followed too: through variables and attributes, into calls
of the user's functions, and out of them. It *reaches the program* if it is an operand where an op
was recorded, decides a branch, or is returned to mlrt. It is followed no further than a call that
prints or logs, or a container that it is added to.
"""

from __future__ import annotations

import contextvars
import functools
import os
from collections.abc import Container, Iterator
from types import CodeType
from typing import Any, NamedTuple

from mlrt.ir.graph import Location
from mlrt.tracing.observation.bytecode import Bytecode, Instruction
from mlrt.tracing.observation.observer import Observer, Site, Source

# These add the top of the stack to the container that their argument says how far down to find.
_COLLECTS = (
    *("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE"),
    *("MAP_ADD", "DICT_UPDATE", "DICT_MERGE"),
)
# Of the instructions that pop operands, those whose names start so push no result.
_CONSUMES = ("STORE_", "DELETE_", "POP_", "END_FOR", "RETURN_", "RAISE_", "RERAISE", *_COLLECTS)
_KEEPS_TRUTH = ("TO_BOOL", "UNARY_NOT", "NOP", "EXTENDED_ARG", "KW_NAMES", "JUMP_FORWARD")


class Position(NamedTuple):
    code: CodeType
    at: int  # An instruction's index.


class _Value(NamedTuple):
    """A reading, or something computed from one, on the stack before an instruction runs."""

    code: CodeType
    at: int
    depth: int  # How many values lie above it.
    is_timestamp: bool  # It is a clock's reading itself, so it is true whenever it is read.
    is_fresh: bool  # It has not been stored or returned yet.


class Dataflow:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.bytecode = functools.cache(Bytecode)
        self.op_positions = set(map(self.position, observer.op_sites))
        self.callees = {self.position(site): codes for site, codes in observer.callees.items()}
        self.callers = {self.position(site): sites for site, sites in observer.callers.items()}

    def position(self, site: Site) -> Position:
        return Position(site.code, self.bytecode(site.code).running_at(site.offset))

    def location(self, position: Position) -> Location:
        line, _ = self.bytecode(position.code).instructions[position.at].start
        return Location(os.path.basename(position.code.co_filename), line)

    def frozen_reading(self) -> tuple[Source, Position, Position] | None:
        """A reading that reaches the program: its source, where it is made, and where it does."""
        readings = self.observer.readings
        # The difference of two timestamps is a duration, which timers keep and compare freely.
        # One that does reach the program differs between two runs.
        clocks = [site for site, source in readings.items() if source is Source.CLOCK]
        operands = _Search(self).follow(clocks, is_timestamp=True).subtracted
        durations = {place for place, depth in operands if (place, 1 - depth) in operands}
        for site, source in readings.items():
            if source is Source.CLOCK or not self._is_overwritten(self.position(site)):
                search = _Search(self, durations).follow([site], source is Source.CLOCK)
                if search.sinks:
                    return source, self.position(site), search.sinks[0]
        return None

    def _is_overwritten(self, entropy: Position) -> bool:
        """NumPy seeds some generators from the system, only to replace their state."""
        bytecode = self.bytecode(entropy.code)
        callee, call = bytecode.callee(entropy.at), bytecode.instructions[entropy.at]
        is_seeded = callee == "RandomState" and (call.name, call.argument) != ("CALL", 0)
        return is_seeded or callee in ("jumped", None)

    def context_variables(self) -> list[contextvars.ContextVar[Any]]:
        """Those that the program may depend on. One that is only logged must cause no new trace."""

        def matters(site: Site, is_direct: bool) -> bool:
            search = _Search(self).follow([site])
            if is_direct:
                return bool(search.sinks) or search.has_escaped
            # A library's decorator may read its own, and return what the user's function does.
            return bool(search.sinks) and self.position(site) not in self.op_positions

        reads = self.observer.context_reads.items()
        return [variable for variable, sites in reads if any(map(matters, sites, sites.values()))]


class _Search:
    """Where some readings go."""

    def __init__(self, flow: Dataflow, durations: Container[Position] = ()) -> None:
        self.sinks: list[Position] = []  # Where they reach the program.
        self.has_escaped = False  # They may have gone where they cannot be followed.
        self.subtracted: set[tuple[Position, int]] = set()  # Timestamps, with their depths.
        self._flow, self._durations = flow, durations

    def follow(self, sites: list[Site], is_timestamp: bool = False) -> _Search:
        pending = [self._result(site, is_timestamp, is_fresh=True) for site in sites]
        seen = set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self._step(value)
        return self

    def _result(self, site: Site, is_timestamp: bool, is_fresh: bool) -> _Value:
        """What the call at `site` returns."""
        code, at = self._flow.position(site)
        bytecode = self._flow.bytecode(code)
        is_await = bytecode.instructions[at].name == "SEND"  # It jumps once it has the result.
        following = [index for index, _ in bytecode.successors(at)]
        return _Value(code, following[-1] if is_await else at + 1, 0, is_timestamp, is_fresh)

    def _step(self, value: _Value) -> Iterator[_Value]:
        """What becomes of `value` when its instruction runs."""
        bytecode = self._flow.bytecode(value.code)
        instruction, depth = bytecode.instructions[value.at], value.depth
        name, argument = instruction.name, instruction.argument
        if name == "SWAP":
            swapped = {0: argument - 1, argument - 1: 0}.get(depth, depth)
            yield value._replace(at=value.at + 1, depth=swapped)
        elif depth < _operand_count(instruction):
            yield from self._use(value, instruction)
        else:
            for following, effect in bytecode.successors(value.at):
                if depth + effect >= 0:
                    yield value._replace(at=following, depth=depth + effect)
            if name == "COPY" and depth == argument - 1:
                yield value._replace(at=value.at + 1, depth=0)

    def _use(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        """As `_step`, for an operand of the instruction."""
        here, name = Position(value.code, value.at), instruction.name
        bytecode = self._flow.bytecode(value.code)
        if instruction.is_call and (parameters := self._parameters(value)):
            for code, parameter in parameters:
                yield from self._variable(value, code, parameter, 0)
        elif name == "FOR_ITER":
            body = range(value.at + 1, max(index for index, _ in bytecode.successors(value.at)))
            if any(Position(value.code, at) in self._flow.op_positions for at in body):
                self.sinks.append(here)
            self.has_escaped = True
            yield value._replace(at=value.at + 1, is_fresh=False)
        elif here in self._flow.op_positions:
            self.sinks.append(here)
        elif "JUMP" in name and "_IF_" in name:
            is_constant = value.is_timestamp or name.endswith("NONE")
            if not bytecode.only_logs(value.at):
                self.has_escaped = True
                self.sinks += [here] * (not is_constant)
            if name.endswith("OR_POP"):
                yield value._replace(at=max(index for index, _ in bytecode.successors(value.at)))
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            for site in self._flow.callers.get(here, ()):
                if site is None:
                    self.sinks.append(here)
                else:
                    yield self._result(site, value.is_timestamp, is_fresh=False)
            self.has_escaped |= name == "YIELD_VALUE"
        elif name.startswith("STORE_"):
            yield from self._store(value, instruction)
        elif name in _COLLECTS:
            yield value._replace(at=value.at + 1, depth=instruction.argument - 1)
        elif not name.startswith(_CONSUMES):
            yield from self._compute(value, instruction)

    def _compute(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        here, bytecode = Position(value.code, value.at), self._flow.bytecode(value.code)
        if instruction.is_call and value.at not in bytecode.logging:
            self.has_escaped = True
        elif instruction.is_call and value.at + 1 not in bytecode.logging:
            return  # It has been logged.
        if value.is_timestamp and (instruction.name, instruction.argument) == ("BINARY_OP", "-"):
            self.subtracted.add((here, value.depth))
            if here in self._durations:
                return
        is_timestamp = value.is_timestamp and instruction.name in _KEEPS_TRUTH
        is_fresh = value.is_fresh and not instruction.name.startswith("UNPACK_")
        for following, effect in bytecode.successors(value.at):
            for depth in range(max(effect, 0) + 1):
                yield _Value(value.code, following, depth, is_timestamp, is_fresh)

    def _store(self, value: _Value, instruction: Instruction) -> Iterator[_Value]:
        name, variable = instruction.name, instruction.argument
        if name in ("STORE_FAST", "STORE_DEREF"):
            # Had it been put in a variable that holds a traced value, an op would have come first.
            # So this store is in a branch that was not taken, or takes another item of a tuple.
            if value.is_fresh or variable in self._flow.observer.untraced[value.code]:
                yield from self._variable(value, value.code, variable, value.at + 1)
            else:
                self.has_escaped = True
            return
        self.has_escaped = True
        if name == "STORE_GLOBAL" or (name == "STORE_ATTR" and value.depth == 1):
            for code in self._flow.observer.codes:
                loads = self._flow.bytecode(code).loads(name.replace("STORE", "LOAD"), variable)
                yield from (_Value(code, at + 1, 0, value.is_timestamp, False) for at in loads)

    def _variable(self, value: _Value, code: CodeType, name: str, start: int) -> Iterator[_Value]:
        """The uses of a variable that holds `value` from the instruction at `start` on."""
        bytecode = self._flow.bytecode
        if name in (*code.co_cellvars, *code.co_freevars):
            family = [each for each in self._flow.observer.codes if _root(each) == _root(code)]
            uses = [(x, at) for x in family for at in bytecode(x).loads("LOAD_DEREF", name)]
        else:
            uses = [(code, at) for at in bytecode(code).uses(name, start)]
        return (_Value(each, at + 1, 0, value.is_timestamp, False) for each, at in uses)

    def _parameters(self, value: _Value) -> list[tuple[CodeType, str]]:
        """The user's functions that a call passed `value` to, and what they call it, if known."""
        bytecode = self._flow.bytecode(value.code)
        argument = bytecode.argument(value.at, value.depth)
        # A C function, such as `sorted`, may also have called some of the user's functions.
        expected = (bytecode.callee(value.at), "__init__", "__call__")
        parameters = []
        for code in self._flow.callees.get(Position(value.code, value.at), ()):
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
