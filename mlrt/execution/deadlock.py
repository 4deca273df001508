"""Finds the cycle among a call's waiting streams, and puts it into words."""

from __future__ import annotations

from collections.abc import Mapping

from mlrt.errors import printable
from mlrt.execution.diagnostics import Blocked, waits_of
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Stream

_LISTED = 20


def diagnose(call: Call, certain: bool) -> str | None:
    """The report, if streams wait in a cycle or the scheduler is `certain` that they are stuck."""
    waits = waits_of(call)
    cycle = _cycle(waits)
    if not cycle and not certain:
        return None
    steps = [wait for each in cycle or waits if (wait := waits[each].wait) is not None]
    lines = [f"deadlock: {'these streams wait in a cycle' if cycle else 'every stream is waiting'}"]
    for wait, following in list(zip(steps, steps[1:] + steps[:1], strict=True))[:_LISTED]:
        provider = printable(f", which @{following.function} must provide") if cycle else ""
        lines.append(f"  {wait}{provider}")
    if len(steps) > _LISTED:
        lines.append(f"  and {len(steps) - _LISTED} more")
    return "\n".join(lines)


def _cycle(waits: Mapping[Stream, Blocked]) -> list[Stream]:
    seen: set[Stream] = set()
    for start in waits:
        path: dict[Stream, int] = {}
        stream: Stream | None = start
        while stream is not None and stream in waits and stream not in seen:
            seen.add(stream)
            path[stream] = len(path)
            stream = waits[stream].provider
        if stream in path:
            cycle = list(path)[path[stream] :]
            # A cycle of forwarded futures has no op in it, so show the op that waits for it.
            shown = [each for each in path if waits[each].wait is not None]
            return cycle if not shown or shown[-1] in cycle else shown[-1:]
    return []
