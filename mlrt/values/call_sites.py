"""Tells what a caller's code will do with the result of the call that it is making.

Traced code may await a kernel or a control-flow helper, or not, as it likes. For the same code to
run untraced, those have to give an awaitable exactly where it is awaited.
"""

from __future__ import annotations

import bisect
import dis
import functools
import sys
from types import CodeType
from typing import Any

AWAITED, DISCARDED = "GET_AWAITABLE", "POP_TOP"


def use_of_result() -> str:
    """The name of the instruction that takes the result of the function that calls this one."""
    try:
        frame = sys._getframe(2)
    except ValueError:  # That function is the first of its thread.
        return ""
    offsets, names = _instructions(frame.f_code)
    position = bisect.bisect_right(offsets, frame.f_lasti)
    return names[position] if position < len(names) else ""


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[int], list[str]]:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    return [x.offset for x in instructions], [x.opname for x in instructions]


async def ready(value: Any) -> Any:
    """An awaitable that gives `value` at once."""
    return value
