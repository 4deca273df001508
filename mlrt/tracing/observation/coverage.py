"""Records the path that a run takes through some functions, instruction by instruction."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any


class Coverage:
    def __init__(self, codes: Iterable[CodeType]) -> None:
        # For each function, the offsets of each two instructions that ran one after the other.
        self.steps: dict[CodeType, set[tuple[int, int]]] = {code: set() for code in codes}
        self._by_id = {id(code): steps for code, steps in self.steps.items()}

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function`. If there is anything to record, a debugger does not see this run."""
        if not self.steps:
            return function()
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before `settrace`.
        try:
            sys.settrace(self._enter)
            return function()
        finally:
            sys.settrace(previous)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if (steps := self._by_id.get(id(frame.f_code))) is None:
            return None
        last = frame.f_lasti

        def step(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last
            if event == "opcode":
                steps.add((last, frame.f_lasti))
                last = frame.f_lasti
            return step

        frame.f_trace = step  # Python 3.13 wants this before the next line.
        frame.f_trace_opcodes = True
        return step
