"""What a profile holds, and so its file format. Times are nanoseconds, from a call's start."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import attrs

from mlrt_scheduler.timeline import State

VERSION = 1
PARTS = {
    "compute": "compute",
    "io": "waiting for I/O",
    "worker": "waiting for a worker",
    "scheduling": "scheduling",
}
STATES = PARTS | {"ready": "ready to run", "blocked": "awaiting another stream"}


@attrs.frozen
class Percentiles:
    p50: int
    p90: int
    p99: int
    most: int


@attrs.frozen
class Kernel:
    function: str
    index: int  # With `function`, its `OpId.key`.
    name: str
    location: str
    waits: bool
    runs: float  # In an average call.
    total: float  # Likewise.
    each: Percentiles
    # One run, in calls with the typical call's shapes. None if there was none, or none foreseen.
    measured: float | None
    predicted: float | None


@attrs.frozen
class Span:
    stream: int
    state: State
    start: int
    end: int
    kernel: int | None  # A position in `Subject.kernels`.
    what: str


@attrs.frozen
class Stream:
    function: str
    parent: int | None


@attrs.frozen
class Handoff:
    """From a promise to one of its awaits."""

    source: int
    sent: int
    target: int
    received: int
    location: str


@attrs.frozen
class Call:
    wall: int
    inputs: list[tuple[str, str]]
    streams: list[Stream]
    spans: list[Span]
    path: list[Span]  # The critical one. It covers `wall`, but for `unrecorded`.
    handoffs: list[Handoff]
    memory: list[tuple[int, int]]  # Times, and the bytes of live tensors from then on.
    unrecorded: int

    def __attrs_post_init__(self) -> None:
        ends = [end for handoff in self.handoffs for end in (handoff.source, handoff.target)]
        named = [*ends, *(span.stream for span in (*self.spans, *self.path))]
        parents = [(s.parent, n) for n, s in enumerate(self.streams) if s.parent is not None]
        if any(n >= len(self.streams) for n in named) or any(p >= n for p, n in parents):
            raise ValueError("a call names a stream that it does not have")


@attrs.frozen
class Subject:
    """The calls of one function, on one number of workers."""

    file: str
    function: str
    fingerprint: str
    workers: int
    calls: int
    failed: int
    wall: Percentiles
    predicted: float | None
    calibrated: bool
    notes: list[str]
    kernels: list[Kernel]
    typical: Call  # The median call.
    slowest: Call | None  # None if that is the typical one.
    unprofiled: float | None = None  # The median of as many calls again, with no profiling.

    def __attrs_post_init__(self) -> None:
        spans = [span for call in self.shown.values() for span in (*call.spans, *call.path)]
        if any(span.kernel is not None and span.kernel >= len(self.kernels) for span in spans):
            raise ValueError("a call names a kernel that it does not have")

    @property
    def shown(self) -> dict[str, Call]:
        return {"median": self.typical} | ({"slowest": self.slowest} if self.slowest else {})

    @property
    def title(self) -> str:
        return f"{self.file} @{self.function}".strip()

    def label(self, span: Span) -> str:
        if span.kernel is not None:
            return self.kernels[span.kernel].name
        return span.what or STATES[span.state]


@attrs.frozen
class Record:
    subjects: list[Subject]  # Those that took the most time come first.
    skipped: int  # Calls that began once the profile was full.


class _Timed(Protocol):
    @property
    def state(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def time_breakdown(path: Iterable[_Timed]) -> dict[str, float]:
    parts = dict.fromkeys(PARTS, 0)
    for span in path:
        parts[span.state if span.state in PARTS else "scheduling"] += span.end - span.start
    return {f"{part}_s": ns / 1e9 for part, ns in parts.items()}
