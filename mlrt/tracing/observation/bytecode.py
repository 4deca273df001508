"""A function's CPython bytecode, in a form that is the same for each version of Python."""

from __future__ import annotations

import bisect
import dis
from collections.abc import Iterator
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
    """Instructions are known by their index."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(_decode(code))
        self._offsets = [instruction.offset for instruction in self.instructions]
        # The instructions of each call that prints or logs, with those of its arguments.
        self.logging: set[int] = set()
        for index, instruction in enumerate(self.instructions):
            if instruction.is_call and self.callee(index) in _LOGGING:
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

    def argument(self, call: int, depth: int) -> int | str | None:
        """The position or keyword of what a call finds this far below the top of the stack."""
        instruction, before = self.instructions[call], self.instructions[call - 1]
        if instruction.name not in ("CALL", "CALL_KW"):
            return None
        has_keywords = instruction.name == "CALL_KW" or before.name == "KW_NAMES"
        keywords = before.argument if has_keywords else ()
        depth -= instruction.name == "CALL_KW"
        if 0 <= depth < len(keywords):
            return str(keywords[-1 - depth])
        return instruction.argument - 1 - depth if 0 <= depth < instruction.argument else None

    def loads(self, name: str, argument: str) -> list[int]:
        pairs = enumerate(self.instructions)
        return [index for index, each in pairs if (each.name, each.argument) == (name, argument)]

    def uses(self, variable: str, start: int) -> Iterator[int]:
        """The loads of a local variable that may see the value that it has at `start`."""
        pending, seen = [start], set()
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            instruction = self.instructions[index]
            if (instruction.name, instruction.argument) == ("LOAD_FAST", variable):
                yield index
            if (instruction.name, instruction.argument) != ("STORE_FAST", variable):
                pending += [following for following, _ in self.successors(index)]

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
