"""A function's CPython bytecode, in a form that is the same for each version of Python.

Besides the instructions, this answers the questions about one function that the taint analysis
asks: what runs next, what a call calls, which loads see a store, and which code only logs.
"""

from __future__ import annotations

import bisect
import dis
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import attrs

_JUMP_OPCODES = {*dis.hasjrel, *dis.hasjabs}
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_NAMED_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_NO_OPS = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_LOCAL_EFFECTS = {"LOAD": 1, "STORE": -1, "DELETE": 0}  # On the stack's height.
# The names of the functions that log.
_LOGGERS = {"print", "pprint", "debug", "info", "warn", "warning", "error", "exception", "critical"}
# Functions that count as logging only if their result is discarded, which rules out `np.log`.
_WRITERS = {"log", "write"}


class SourcePoint(NamedTuple):
    """A point in the source. Either number is -1 if it is not known."""

    line: int
    column: int


class Jump(NamedTuple):
    target_offset: int
    effect: int  # On the stack's height, if the jump is taken.


@attrs.frozen
class Instruction:
    """One bytecode instruction, with the same name and argument in every version of Python."""

    name: str
    argument: Any
    effect: int  # On the stack's height, if it does not jump.
    offset: int
    start: SourcePoint  # Where its expression starts.
    jump: Jump | None = None

    @property
    def is_call(self) -> bool:
        return self.name in _CALLS

    @property
    def is_branch(self) -> bool:
        return "JUMP" in self.name and "_IF_" in self.name

    @property
    def is_subscript(self) -> bool:
        return self.name == "BINARY_SUBSCR" or (self.name, self.argument) == ("BINARY_OP", "[]")


def _decode(code: CodeType) -> Iterator[Instruction]:
    """The instructions of `code`, without the differences between Python's versions that matter."""
    for raw in dis.get_instructions(code):
        name, argument = raw.opname, raw.argval
        line, _, column, _ = raw.positions or (None,) * 4
        start = SourcePoint(line or -1, -1 if column is None else column)
        if "_FAST" in name:
            yield from _decode_local_access(raw, start)
            continue
        effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
        if name == "PRECALL":  # In 3.11 it is said to pop the arguments of the CALL that follows.
            continue
        if name == "CALL":
            effect = -1 - argument
        elif name == "KW_NAMES":
            argument = code.co_consts[raw.arg or 0]
        elif name == "BINARY_OP":
            argument = raw.argrepr
        elif name == "LOAD_ATTR" and effect:  # From 3.12 on, it loads methods too.
            name = "LOAD_METHOD"
        jump = None
        if raw.opcode in _JUMP_OPCODES:
            jump = Jump(argument, dis.stack_effect(raw.opcode, raw.arg, jump=True))
        yield Instruction(name, argument, effect, raw.offset, start, jump)


def _decode_local_access(raw: dis.Instruction, start: SourcePoint) -> Iterator[Instruction]:
    """An instruction for each local variable. From 3.13 on, `raw` may load or store two."""
    verbs = [part for part in raw.opname.split("_") if part in _LOCAL_EFFECTS]
    variables = raw.argval if isinstance(raw.argval, tuple) else (raw.argval,)
    for verb, variable in zip(verbs, variables, strict=True):
        yield Instruction(f"{verb}_FAST", variable, _LOCAL_EFFECTS[verb], raw.offset, start)


class Bytecode:
    """The instructions of one function. Methods take and return them by index.

    `edges` are the pairs of offsets that ran in succession, as `Coverage` records them. Without
    any, every path may have been taken.
    """

    def __init__(self, code: CodeType, edges: Iterable[tuple[int, int]] = ()) -> None:
        self.instructions = list(_decode(code))
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._edges = {
            (self._skip_no_ops(self.index_at(first)), self._skip_no_ops(self.index_at(second)))
            for first, second in edges
        }
        self._executed = {index for edge in self._edges for index in edge}
        # The instructions of each call that prints or logs, with those of its arguments.
        self.logging_indices: set[int] = set()
        for index, instruction in enumerate(self.instructions):
            callee = self.callee(index) if instruction.is_call else None
            if callee in _LOGGERS or (callee in _WRITERS and self.is_discarded(index)):
                self.logging_indices.update(self._expression(index))

    def index_at(self, offset: int) -> int:
        """The instruction that a frame with this `f_lasti` is in."""
        return bisect.bisect_right(self._offsets, offset) - 1

    def successors(self, index: int) -> Iterator[tuple[int, int]]:
        """Each instruction that may run next, and how the stack's height changes on the way."""
        instruction = self.instructions[index]
        if instruction.name not in (*_EXITS, *_GOTOS):
            yield index + 1, instruction.effect
        if jump := instruction.jump:
            yield bisect.bisect_left(self._offsets, jump.target_offset), jump.effect

    def taken_successors(self, index: int) -> list[tuple[int, int]]:
        """Return the `successors`, without a branch target that coverage shows was never taken."""
        successors = list(self.successors(index))
        if not (self.instructions[index].is_branch and index in self._executed):
            return successors
        return [
            (successor, effect)
            for successor, effect in successors
            if (index, self._skip_no_ops(successor)) in self._edges
        ]

    def _skip_no_ops(self, index: int) -> int:
        """The next instruction that does something. Python may or may not report the others."""
        while self.instructions[index].name in _NO_OPS:
            index += 1
        return index

    def _may_have_run(self, index: int) -> bool:
        return not self._executed or self._skip_no_ops(index) in self._executed

    def _handlers_of(self, index: int) -> list[int]:
        """The handlers of an exception in this instruction, less any that are known not to run."""
        offset = self._offsets[index]
        targets = (entry.target for entry in self._handlers if entry.start <= offset < entry.end)
        return [*filter(self._may_have_run, map(self.index_at, targets))]

    def is_discarded(self, call: int) -> bool:
        """Whether the call's result is thrown away."""
        return self.instructions[call + 1].name == "POP_TOP"

    def _expression(self, last: int) -> range:
        """The instructions of the expression that ends with `last`, by source position."""
        first, start = last, self.instructions[last].start
        while first and self.instructions[first - 1].start >= start:
            first -= 1
        return range(first, last + 1)

    def callee(self, call: int) -> str | None:
        """The last name in the expression that is called, such as "info" in `log.info(...)`."""
        start = self.instructions[call].start
        if start.column < 0:
            return None
        for index in reversed(self._expression(call)):
            instruction = self.instructions[index]
            if instruction.name in _NAMED_LOADS and instruction.start == start:
                return str(instruction.argument)
        return None

    def keywords(self, call: int) -> tuple[str, ...]:
        """The names of the call's keyword arguments."""
        previous = self.instructions[call - 1]
        has_keywords = self.instructions[call].name == "CALL_KW" or previous.name == "KW_NAMES"
        return tuple(previous.argument) if has_keywords else ()

    def argument_at(self, call: int, depth: int) -> int | str | None:
        """The position or keyword of the call's argument that is `depth` below the stack's top."""
        instruction, keywords = self.instructions[call], self.keywords(call)
        if instruction.name not in ("CALL", "CALL_KW"):
            return None
        if instruction.name == "CALL_KW":
            depth -= 1  # The tuple of keywords is on top.
        if 0 <= depth < len(keywords):
            return str(keywords[-1 - depth])
        return instruction.argument - 1 - depth if 0 <= depth < instruction.argument else None

    def constant_at(self, index: int, depth: int) -> Any:
        """The constant that is `depth` below the stack's top at `index`, or None if not known."""
        for previous in reversed(range(1, index)):
            instruction = self.instructions[previous]
            if instruction.jump or self.instructions[previous - 1].jump:
                break
            if depth == 0:
                is_constant = instruction.name in ("LOAD_CONST", "LOAD_SMALL_INT")
                return instruction.argument if is_constant else None
            depth -= instruction.effect
        return None

    def loads(self, name: str, argument: str) -> list[int]:
        """The instructions with this name and argument that may have run."""
        return [
            index
            for index, instruction in enumerate(self.instructions)
            if (instruction.name, instruction.argument) == (name, argument)
            and self._may_have_run(index)
        ]

    def uses(self, variable: str, start: int, resets: Callable[[int], bool]) -> Iterator[int]:
        """The loads of a local variable that may see the value that it has at `start`.

        `resets` tells whether a load is made in order to overwrite the value in place.
        """
        pending, visited = [start], set()
        while pending:
            if (index := pending.pop()) in visited:
                continue
            visited.add(index)
            instruction = self.instructions[index]
            if (instruction.name, instruction.argument) == ("LOAD_FAST", variable):
                if resets(index):
                    continue
                yield index
            if (instruction.name, instruction.argument) != ("STORE_FAST", variable):
                pending += [successor for successor, _ in self.taken_successors(index)]
                pending += self._handlers_of(index)

    def only_raises(self, branch: int) -> bool:
        """Whether one side of this branch goes straight to a `raise`."""
        for side, _ in self.successors(branch):
            block_ends = (x.name for x in self.instructions[side:] if x.jump or x.name in _EXITS)
            if next(block_ends, None) == "RAISE_VARARGS":
                return True
        return False

    def only_logs(self, branch: int) -> bool:
        """Whether this branch decides nothing but what gets logged."""
        ends = {self._skip_logging(successor) for successor, _ in self.successors(branch)}
        return branch in self.logging_indices or len(ends) == 1

    def _skip_logging(self, index: int) -> int:
        """The first instruction, from `index` on, that does more than log or jump."""
        for _ in self.instructions:  # A bound, since a loop may do nothing else.
            name = self.instructions[index].name
            drops_result = name == "POP_TOP" and index - 1 in self.logging_indices
            if not (index in self.logging_indices or drops_result or name in (*_GOTOS, *_NO_OPS)):
                break
            index, _effect = next(self.successors(index))
        return index
