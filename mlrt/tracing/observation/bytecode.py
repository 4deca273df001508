"""A function's CPython bytecode, in a form that is the same for each version of Python."""

from __future__ import annotations

import bisect
import dis
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import attrs

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_NAMED = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_LOGGING = {"print", "pprint", "debug", "info", "warn", "warning", "error", "exception", "critical"}
# These count as logging only if their result is discarded, which rules out `np.log`.
_WRITING = {"log", "write"}


@attrs.frozen
class Instruction:
    name: str
    argument: Any
    effect: int  # On the stack's height, if it does not jump.
    offset: int
    start: tuple[int, int]  # The line and column of its expression; -1 for what is not known.
    jump: tuple[int, int] | None = None  # The target's offset, and the effect if it goes there.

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
    for raw in dis.get_instructions(code):
        name, argument = raw.opname, raw.argval
        line, _, column, _ = raw.positions or (None,) * 4
        start = (line or -1, -1 if column is None else column)
        if "_FAST" in name:  # From 3.13 on, one instruction may load or store two variables.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            variables = argument if isinstance(argument, tuple) else (argument,)
            for verb, variable in zip(verbs, variables, strict=True):
                effect = {"LOAD": 1, "STORE": -1, "DELETE": 0}[verb]
                yield Instruction(f"{verb}_FAST", variable, effect, raw.offset, start)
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
        elif name == "LOAD_ATTR" and effect:
            name = "LOAD_METHOD"
        jump = None
        if raw.opcode in _JUMPS:
            jump = argument, dis.stack_effect(raw.opcode, raw.arg, jump=True)
        yield Instruction(name, argument, effect, raw.offset, start, jump)


class Bytecode:
    """Instructions are known by their index.

    `steps` are as `Coverage` records them. Without any, every path may have been taken.
    """

    def __init__(self, code: CodeType, steps: Iterable[tuple[int, int]] = ()) -> None:
        self.instructions = list(_decode(code))
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._steps = {
            (self._past_idle(self.running_at(first)), self._past_idle(self.running_at(second)))
            for first, second in steps
        }
        self._ran = {index for step in self._steps for index in step}
        # The instructions of each call that prints or logs, with those of its arguments.
        self.logging: set[int] = set()
        for index, instruction in enumerate(self.instructions):
            callee = self.callee(index) if instruction.is_call else None
            if callee in _LOGGING or (callee in _WRITING and self.is_discarded(index)):
                self.logging.update(self._expression(index))

    def running_at(self, offset: int) -> int:
        """The instruction that a frame with this `f_lasti` is in."""
        return bisect.bisect_right(self._offsets, offset) - 1

    def successors(self, index: int) -> Iterator[tuple[int, int]]:
        """Each instruction that may run next, and how the stack's height changes on the way."""
        instruction = self.instructions[index]
        if instruction.name not in (*_ENDS, *_GOTOS):
            yield index + 1, instruction.effect
        if instruction.jump:
            yield bisect.bisect_left(self._offsets, instruction.jump[0]), instruction.jump[1]

    def taken(self, index: int) -> list[tuple[int, int]]:
        """As `successors`, but without a branch target that coverage shows was never taken."""
        successors = list(self.successors(index))
        if not (self.instructions[index].is_branch and index in self._ran):
            return successors
        return [each for each in successors if (index, self._past_idle(each[0])) in self._steps]

    def _past_idle(self, index: int) -> int:
        """Python may or may not report the instructions that do nothing."""
        while self.instructions[index].name in _IDLE:
            index += 1
        return index

    def _may_have_run(self, index: int) -> bool:
        return not self._ran or self._past_idle(index) in self._ran

    def _handlers_of(self, index: int) -> list[int]:
        """Where an exception in this instruction goes, if one may have."""
        offset = self._offsets[index]
        targets = (each.target for each in self._handlers if each.start <= offset < each.end)
        return [*filter(self._may_have_run, map(self.running_at, targets))]

    def is_discarded(self, call: int) -> bool:
        return self.instructions[call + 1].name == "POP_TOP"

    def _expression(self, last: int) -> range:
        first, start = last, self.instructions[last].start
        while first and self.instructions[first - 1].start >= start:
            first -= 1
        return range(first, last + 1)

    def callee(self, call: int) -> str | None:
        """The last name in the expression that is called, such as "info" in `log.info(...)`."""
        start = self.instructions[call].start
        for index in reversed(self._expression(call)) if start[1] >= 0 else ():
            instruction = self.instructions[index]
            if instruction.name in _NAMED and instruction.start == start:
                return str(instruction.argument)
        return None

    def keywords(self, call: int) -> tuple[str, ...]:
        before = self.instructions[call - 1]
        has_keywords = self.instructions[call].name == "CALL_KW" or before.name == "KW_NAMES"
        return tuple(before.argument) if has_keywords else ()

    def argument(self, call: int, depth: int) -> int | str | None:
        """The position or keyword of what a call finds this far below the top of the stack."""
        instruction, keywords = self.instructions[call], self.keywords(call)
        if instruction.name not in ("CALL", "CALL_KW"):
            return None
        depth -= instruction.name == "CALL_KW"
        if 0 <= depth < len(keywords):
            return str(keywords[-1 - depth])
        return instruction.argument - 1 - depth if 0 <= depth < instruction.argument else None

    def loads(self, name: str, argument: str) -> list[int]:
        pairs = enumerate(self.instructions)
        found = (index for index, each in pairs if (each.name, each.argument) == (name, argument))
        return [*filter(self._may_have_run, found)]

    def uses(self, variable: str, start: int, resets: Callable[[int], bool]) -> Iterator[int]:
        """The loads of a local variable that may see the value that it has at `start`.

        `resets` tells whether a load is made to overwrite the value in place.
        """
        pending, seen = [start], set()
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            instruction = self.instructions[index]
            if (instruction.name, instruction.argument) == ("LOAD_FAST", variable):
                if resets(index):
                    continue
                yield index
            if (instruction.name, instruction.argument) != ("STORE_FAST", variable):
                pending += [following for following, _ in self.taken(index)]
                pending += self._handlers_of(index)

    def only_raises(self, branch: int) -> bool:
        """Whether one side of this branch goes straight to a `raise`."""
        for side, _ in self.successors(branch):
            ends = (x.name for x in self.instructions[side:] if x.jump or x.name in _ENDS)
            if next(ends, None) == "RAISE_VARARGS":
                return True
        return False

    def only_logs(self, branch: int) -> bool:
        """Whether all that this branch decides is what gets logged."""
        ends = {self._past_logging(following) for following, _ in self.successors(branch)}
        return branch in self.logging or len(ends) == 1

    def _past_logging(self, index: int) -> int:
        for _ in self.instructions:  # A loop may do nothing else.
            name = self.instructions[index].name
            discards = name == "POP_TOP" and index - 1 in self.logging
            if not (index in self.logging or discards or name in (*_GOTOS, *_IDLE)):
                break
            index = next(self.successors(index))[0]
        return index
