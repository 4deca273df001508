"""Tells what a caller's code will do with the result of the call that it is making.

Traced code may await a kernel or a control-flow helper, or not, as it likes. For the same code to
run untraced, those have to give an awaitable exactly where it is awaited.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import sys
import types
from collections import ChainMap
from typing import Any, NamedTuple

AWAITED, DISCARDED, COMPARED = "GET_AWAITABLE", "POP_TOP", "COMPARE_OP"
_LOADS_OF_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, type)


class CallSite(NamedTuple):
    """The instruction that a frame is running. With no frame, nothing is known of it."""

    frame: types.FrameType | None

    @classmethod
    def of_caller(cls) -> CallSite:
        """Where the function that calls this one was called."""
        return cls(sys._getframe(1).f_back)

    def operation(self, ahead: int = 0) -> str:
        """The name of the instruction, or of the one that is `ahead` places after it."""
        if self.frame is None:
            return ""
        offsets, instructions = _instructions(self.frame.f_code)
        position = bisect.bisect_right(offsets, self.frame.f_lasti) - 1 + ahead
        return instructions[position].opname if position < len(instructions) else ""

    def use_of_result(self) -> str:
        """The name of the instruction that takes the call's result."""
        return self.operation(ahead=1)

    def calls_a_routine(self) -> bool:
        """Whether the source is seen to call a function, a method or a class here.

        Then a callable object that finds itself called from here was called by C code, which has
        no frame, and which takes its result: `calls.extend(map(kernel, rows))`.
        """
        if (frame := self.frame) is None or not (path := _callee_path(frame.f_code, frame.f_lasti)):
            return False
        callee = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins).get(path[0])
        for name in path[1:]:
            callee = inspect.getattr_static(callee, name, None)
        return isinstance(callee, _ROUTINES)


def use_of_result() -> str:
    """The name of the instruction that takes the result of the function that calls this one."""
    return CallSite(sys._getframe(1).f_back).use_of_result()


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> tuple[list[int], list[dis.Instruction]]:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    return [x.offset for x in instructions], instructions


@functools.lru_cache(maxsize=256)
def _callee_path(code: types.CodeType, offset: int) -> tuple[str, ...]:
    """The names in `a.b.c(...)`, for the call at `offset`. Empty for any other kind of callee."""
    offsets, instructions = _instructions(code)
    *earlier, call = instructions[: bisect.bisect_right(offsets, offset)]
    # The parts of the callee are what starts where the call does in the source, and ends sooner.
    parts = [
        x
        for x in earlier
        if (at := x.positions) is not None
        and call.positions is not None
        and (at.lineno, at.col_offset) == (call.positions.lineno, call.positions.col_offset)
        and at != call.positions
        and x.opname not in ("PUSH_NULL", "NOP")
    ]
    is_path = parts and parts[0].opname.startswith(_LOADS_OF_NAMES)
    if is_path and all(x.opname in _LOADS_OF_ATTRIBUTES for x in parts[1:]):
        return tuple(x.argval for x in parts)
    return ()


async def ready(value: Any) -> Any:
    """An awaitable that gives `value` at once."""
    return value
