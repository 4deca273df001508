"""The data of a profile. The fields of these classes are also the keys of its file format.

Times are in nanoseconds. Points in time count from the start of their call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import attrs

from mlrt_scheduler.timeline import State

VERSION = 1
# The parts that a call's critical path is divided into, with their labels.
PARTS = {
    "compute": "compute",
    "io": "waiting for I/O",
    "worker": "waiting for a worker",
    "scheduling": "scheduling",
}
# The states that a stream's timeline can show.
STATES = PARTS | {"ready": "ready to run", "blocked": "awaiting another stream"}


@attrs.frozen
class Percentiles:
    p50: int
    p90: int
    p99: int
    most: int  # The maximum.


@attrs.frozen
class Kernel:
    """The measurements of one op or fusion group, over all the calls of a `Subject`."""

    function: str
    index: int  # With `function`, the op's `OpId.key`.
    name: str
    location: str
    waits: bool
    runs: float  # How many times it runs in an average call.
    total: float  # Its total time in an average call.
    each: Percentiles  # Of the time of one run.
    # The time of one run, in calls that have the typical call's shapes. None if the kernel did not
    # run in such a call, or in the prediction.
    measured: float | None
    predicted: float | None


@attrs.frozen
class Span:
    """An interval during which one stream is in one state."""

    stream: int
    state: State
    start: int
    end: int
    kernel: int | None  # An index into `Subject.kernels`.
    what: str  # What the stream waits for, if that is known.


@attrs.frozen
class Stream:
    function: str
    parent: int | None  # The index of the stream that started this one.


@attrs.frozen
class Handoff:
    """The passing of a value from the stream that sets a promise to a stream that awaits it."""

    source: int
    sent: int
    target: int
    received: int
    location: str


@attrs.frozen
class Call:
    """The timeline of one call."""

    wall: int
    inputs: list[tuple[str, str]]  # Names and types.
    streams: list[Stream]  # Parents come before their children.
    spans: list[Span]
    path: list[Span]  # The critical path. With `unrecorded`, its spans add up to `wall`.
    handoffs: list[Handoff]
    memory: list[tuple[int, int]]  # Times, and the bytes of live tensors from then on.
    unrecorded: int  # The time after the call's event log was full.

    def __attrs_post_init__(self) -> None:
        indices = [span.stream for span in (*self.spans, *self.path)]
        indices += [end for handoff in self.handoffs for end in (handoff.source, handoff.target)]
        has_bad_parent = any(
            stream.parent is not None and stream.parent >= index
            for index, stream in enumerate(self.streams)
        )
        if has_bad_parent or any(index >= len(self.streams) for index in indices):
            raise ValueError("a call names a stream that it does not have")


@attrs.frozen
class Subject:
    """The profile of one function: all its calls on one number of workers."""

    file: str
    function: str
    fingerprint: str  # Of the program: see `op_ids.fingerprint`.
    workers: int
    calls: int
    failed: int
    wall: Percentiles
    predicted: float | None  # The wall time of the typical call, by the cost model.
    calibrated: bool  # Whether the prediction used this machine's own calibration.
    notes: list[str]
    kernels: list[Kernel]  # The most time-consuming first.
    typical: Call  # The median call.
    slowest: Call | None  # None if that is the typical one.
    unprofiled: float | None = None  # The median wall time of further calls without profiling.

    def __attrs_post_init__(self) -> None:
        spans = [span for call in self.timelines.values() for span in (*call.spans, *call.path)]
        if any(span.kernel is not None and span.kernel >= len(self.kernels) for span in spans):
            raise ValueError("a call names a kernel that it does not have")

    @property
    def timelines(self) -> dict[str, Call]:
        """The calls whose timelines are kept, by the name that reports give them."""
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
    """A whole profile."""

    subjects: list[Subject]  # The most time-consuming first.
    skipped: int  # How many calls began after the profile was full.


class _Timed(Protocol):
    """A `Span` of this module, or of the scheduler's timeline."""

    @property
    def state(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def time_breakdown(path: Iterable[_Timed]) -> dict[str, float]:
    """Return the seconds that a critical path spends in each of `PARTS`, keyed as in JSON."""
    parts = dict.fromkeys(PARTS, 0)
    for span in path:
        parts[span.state if span.state in PARTS else "scheduling"] += span.end - span.start
    return {f"{part}_s": ns / 1e9 for part, ns in parts.items()}
