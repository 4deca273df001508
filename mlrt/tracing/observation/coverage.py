"""Records the path that a run takes through some functions, instruction by instruction."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any


class Coverage:
    """Edge coverage of the functions in `codes`, through `sys.settrace`."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        # For each function, the offsets of each two instructions that ran one after the other.
        self.edges: dict[CodeType, set[tuple[int, int]]] = {code: set() for code in codes}
        self._edges_by_id = {id(code): edges for code, edges in self.edges.items()}

    def run(self, function: Callable[[], Any]) -> Any:
        """Call `function`. If there is anything to record, a debugger does not see this run."""
        if not self.edges:
            return function()
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before `settrace`.
        try:
            sys.settrace(self._on_call)
            return function()
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The trace function for new frames. It returns the one for the frame's own events."""
        if (edges := self._edges_by_id.get(id(frame.f_code))) is None:
            return None
        last_offset = frame.f_lasti

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last_offset
            if event == "opcode":
                edges.add((last_offset, frame.f_lasti))
                last_offset = frame.f_lasti
            return on_event

        frame.f_trace = on_event  # Python 3.13 wants this before the next line.
        frame.f_trace_opcodes = True
        return on_event
