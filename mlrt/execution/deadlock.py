"""Finds a cycle among a call's waiting streams, and writes the deadlock report."""

from __future__ import annotations

from collections.abc import Mapping

from mlrt.errors import escape_controls
from mlrt.execution.diagnostics import Blocked, waits_of
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Stream

_MAX_LISTED_WAITS = 20


def diagnose(call: Call, certain: bool) -> str | None:
    """Return a deadlock report if streams wait in a cycle, and otherwise None.

    If the scheduler is `certain` that the call is stuck, there is a report even without a cycle.
    """
    blocked = waits_of(call)
    cycle = _find_cycle(blocked)
    if not cycle and not certain:
        return None
    waits = [wait for stream in cycle or blocked if (wait := blocked[stream].wait) is not None]
    lines = [f"deadlock: {'these streams wait in a cycle' if cycle else 'every stream is waiting'}"]
    for index, wait in enumerate(waits[:_MAX_LISTED_WAITS]):
        provider = waits[(index + 1) % len(waits)].function
        suffix = escape_controls(f", which @{provider} must provide") if cycle else ""
        lines.append(f"  {wait}{suffix}")
    if len(waits) > _MAX_LISTED_WAITS:
        lines.append(f"  and {len(waits) - _MAX_LISTED_WAITS} more")
    return "\n".join(lines)


def _find_cycle(blocked: Mapping[Stream, Blocked]) -> list[Stream]:
    """Return streams that each wait for the next, and the last for the first; or an empty list."""
    visited: set[Stream] = set()
    for start in blocked:
        path: dict[Stream, int] = {}  # The streams reached from `start`, with their positions.
        stream: Stream | None = start
        while stream is not None and stream in blocked and stream not in visited:
            visited.add(stream)
            path[stream] = len(path)
            stream = blocked[stream].provider
        if stream in path:
            cycle = list(path)[path[stream] :]
            # A cycle of forwarded futures has no op in it, so report the op that waits for it.
            at_ops = [member for member in path if blocked[member].wait is not None]
            return cycle if not at_ops or at_ops[-1] in cycle else at_ops[-1:]
    return []
