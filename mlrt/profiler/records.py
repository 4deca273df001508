"""The data of a profile. The fields of these classes are also the keys of its file format.

Times are in nanoseconds. Points in time count from the start of their call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from mlrt.eventlog.events import FallbackKind
from mlrt_scheduler.timeline import State

VERSION = 2
# The parts that a call's critical path is divided into, with their labels.
PARTS = {
    "compute": "compute",
    "batch_compute": "its batch's kernels",
    "io": "waiting for I/O",
    "worker": "waiting for a worker",
    "batch_wait": "waiting for a batch",
    "planning": "planning and compiling",
    "gc": "garbage collection",
    "off_cpu": "kept off the CPU",
    "scheduling": "scheduling",
}
# Those that a prediction has, and a profile of version 1.
BASIC_PARTS = ("compute", "io", "worker", "scheduling")
# The states that a stream's timeline can show.
STATES = PARTS | {"ready": "ready to run", "blocked": "awaiting another stream"}
# As in `explain`.
Backend: TypeAlias = Literal["native", "numpy", "user", "control", "xla", "transfer"]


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
class Part:
    """One of `PARTS`, over all calls."""

    total: int
    calls: int  # The fewest that have three quarters of it between them.


@attrs.frozen
class Region:
    """Kernels that really ran in the same way: as one native plan, or next to one another."""

    backend: Backend
    reason: str | None  # Why they are not native, if that is known.
    kernels: list[int]  # Indices into `Subject.kernels`, in program order.
    total: int
    critical: int  # The part of `total` that was on critical paths.


@attrs.frozen
class Fallback:
    """The fallbacks that were taken at one place, for one cause."""

    kind: FallbackKind
    location: str
    cause: str
    count: int
    critical: int  # The time that critical paths spent in what was then given up.


@attrs.frozen
class ShapeGroup:
    """Calls of about the same size."""

    types: list[str]  # The range of each of `ShapeSpread.tensors`.
    calls: int
    wall: int  # The median.


@attrs.frozen
class ShapeSpread:
    """How shapes vary between calls: those of inputs, and those that kernels choose."""

    distinct: int
    tensors: list[tuple[str, str]]  # The name of each that varies, and its range.
    groups: list[ShapeGroup]  # The smallest first. There are none if nothing varies.


@attrs.frozen
class OpSeen:
    """How the median call ran an op. A kernel that ran once, with no open results, has none."""

    function: str
    index: int
    runs: int
    shapes: list[list[list[int] | None]]  # For each of its first runs, that of each result.


@attrs.frozen
class Totals:
    """Sums over all calls of a `Subject`. Times are on critical paths, except `Region.total`."""

    wall: int
    parts: dict[str, Part]
    patching: int = 0  # The planning that only fitted a template to new sizes.
    awaiting_gil: int = 0  # The scheduling in which the thread slept.
    waits: dict[str, int] = attrs.Factory(dict)  # For I/O outside kernels, by what was awaited.
    critical: list[int] = attrs.Factory(list)  # For each of `Subject.kernels`.
    asleep: list[int] = attrs.Factory(list)  # The part of `critical` in which the thread slept.
    regions: list[Region] = attrs.Factory(list)  # The most time-consuming first.
    fallbacks: list[Fallback] = attrs.Factory(list)
    shapes: ShapeSpread = ShapeSpread(1, [], [])
    batch_turns: int = 0  # How often a call queued for a batch.
    batch_members: int = 0  # The sizes of those batches, added up. A call that ran alone adds 1.
    positions: int = 0  # Of the regions that skipped masked positions.
    computed_positions: int = 0
    overlapped: bool = False  # Whether some calls, of any function, ran at the same time as these.
    # For `cost`: evenly spaced quantiles of a call's time in kernels, on any path, with their
    # share of the time that it was kept off the CPU.
    computing: list[int] = attrs.Factory(list)
    waiting: list[int] = attrs.Factory(list)
    # Also for `cost`, and of the median call alone.
    function_runs: dict[str, int] = attrs.Factory(dict)
    ops_seen: list[OpSeen] = attrs.Factory(list)

    def check(self, kernel_count: int) -> None:
        indices = [index for region in self.regions for index in region.kernels]
        if {len(self.critical), len(self.asleep)} != {kernel_count} or any(
            index >= kernel_count for index in indices
        ):
            raise ValueError("its totals name a kernel that it does not have")
        if self.parts.keys() != PARTS.keys() or not all(x.kernels for x in self.regions):
            raise ValueError("its totals are incomplete")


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
    totals: Totals | None = None  # None if the profile was recorded in version 1.

    def __attrs_post_init__(self) -> None:
        spans = [span for call in self.timelines.values() for span in (*call.spans, *call.path)]
        if any(span.kernel is not None and span.kernel >= len(self.kernels) for span in spans):
            raise ValueError("a call names a kernel that it does not have")
        if self.totals is not None:
            self.totals.check(len(self.kernels))

    @property
    def parts(self) -> Iterable[str]:
        """The parts of a critical path that were measured."""
        return BASIC_PARTS if self.totals is None else PARTS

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


def _from_version_1(record: Any) -> Any:
    """Version 2 added `Subject.totals`, and more states of spans. Damage is left to the reader."""
    subjects = record.get("subjects") if isinstance(record, dict) else None
    for subject in subjects if isinstance(subjects, list) else ():
        if isinstance(subject, dict):
            subject["totals"] = None
    return record


MIGRATIONS = {1: _from_version_1}


def totals_of(subject: Subject) -> Totals:
    """Return the subject's totals. For version 1, they are those of its median call alone."""
    if subject.totals is not None:
        return subject.totals
    parts: Counter[str] = Counter()
    critical: Counter[int | None] = Counter()
    for span in subject.typical.path:
        parts[part_of(span.state)] += span.end - span.start
        critical[span.kernel] += span.end - span.start
    return Totals(
        subject.typical.wall,
        {part: Part(parts[part], 1) for part in BASIC_PARTS},
        critical=[critical[index] for index in range(len(subject.kernels))],
        asleep=[0] * len(subject.kernels),
    )


class _Timed(Protocol):
    """A `Span` of this module, or of the scheduler's timeline."""

    @property
    def state(self) -> str: ...
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def part_of(state: str) -> str:
    return state if state in PARTS else "scheduling"


def time_breakdown(path: Iterable[_Timed], parts: Iterable[str] = BASIC_PARTS) -> dict[str, float]:
    """Return the seconds that a path spends in `parts` and in any others, keyed as in JSON."""
    times = Counter(dict.fromkeys(parts, 0))
    for span in path:
        times[part_of(span.state)] += span.end - span.start
    return {f"{part}_s": ns / 1e9 for part, ns in times.items()}
