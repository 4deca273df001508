"""Adds up the histories of all the calls of a function: critical paths, regions and fallbacks."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from mlrt.costmodel.variation import quantiles_of
from mlrt.eventlog.events import PATCHING, FellBack
from mlrt.eventlog.history import ALONE, Fallback, History, Placement
from mlrt.ir.op_ids import OpId
from mlrt.profiler import records, shape_spread
from mlrt.profiler.shape_spread import CallShapes
from mlrt_scheduler.timeline import Lane, Span

_MOST = 0.75  # See `records.Part.calls`.
_QUANTILES = 100
_MAX_SAVED_RUNS = 32

_DEVICE_BACKENDS: dict[str, records.Backend] = {
    "xla.compile": "xla",
    "xla.launch": "xla",
    "xla.to_device": "transfer",
    "xla.to_host": "transfer",
}


class TotalsBuilder:
    """Takes calls one at a time, so that their histories need not all be in memory."""

    def __init__(self, typical: History) -> None:
        self._typical = typical
        self._computing: list[int] = []  # A time for each call that succeeded.
        self._waiting: list[int] = []
        self._shapes: list[tuple[CallShapes, int]] = []
        self._parts: defaultdict[str, list[int]] = defaultdict(list)  # A time for each call.
        self._critical: Counter[OpId] = Counter()
        self._asleep: Counter[OpId | None] = Counter()
        self._waits: Counter[str] = Counter()
        self._placements: Counter[Placement] = Counter()
        self._fallbacks: defaultdict[FellBack, list[int]] = defaultdict(list)
        self._batch_sizes: list[int] = []
        self._patching = self._computed_positions = self._positions = 0

    def add(self, history: History, shapes: CallShapes, wall: int, failed: bool) -> None:
        path = history.critical_path
        parts: Counter[str] = Counter()
        for span in path:
            parts[records.part_of(span.state)] += (ns := span.end - span.start)
            self._asleep[span.op_id] += span.asleep if span.state != "planning" else 0
            if span.op_id is not None:
                self._critical[span.op_id] += ns
            elif span.state == "io":
                self._waits[span.what] += ns
            elif span.what == PATCHING.what:
                self._patching += ns
        self._shapes.append((shapes, wall))
        for part, ns in parts.items():
            self._parts[part].append(ns)
        if not failed:
            by_kind: Counter[str] = Counter()
            for op_id, ns in history.total_ns.items():
                by_kind[op_id.kind] += ns
            slowdown = wall / max(1, wall - parts["off_cpu"])
            self._computing.append(round(by_kind["computes"] * slowdown))
            self._waiting.append(round(by_kind["waits"] * slowdown))
        self._placements.update(history.placements)
        for fallback, ns in _times_on_path(history, path):
            self._fallbacks[fallback.event].append(ns)
        self._batch_sizes += [wait.size for wait in history.batches]
        self._computed_positions += sum(mask.computed for mask in history.masks)
        self._positions += sum(mask.total for mask in history.masks)

    def finish(
        self,
        kernels: Sequence[OpId],
        backends: Mapping[OpId, records.Backend],
        reasons: Mapping[OpId, str],
        overlapped: bool,
    ) -> records.Totals:
        """Return the record.

        Args:
            kernels: The ops of `Subject.kernels`.
            backends: What runs each of them, unless native code does.
            reasons: Why some are not native.
        """
        fallbacks = [
            records.Fallback(event.kind, event.location, event.cause, len(times), sum(times))
            for event, times in self._fallbacks.items()
        ]
        regions = self._regions(kernels, backends, reasons)
        return records.Totals(
            wall=sum(wall for _, wall in self._shapes),
            parts={x: _part(self._parts[x]) for x in records.PARTS},
            patching=self._patching,
            awaiting_gil=self._asleep[None],
            waits=dict(self._waits.most_common()),
            critical=[self._critical[op_id] for op_id in kernels],
            asleep=[self._asleep[op_id] for op_id in kernels],
            regions=sorted(regions, key=lambda region: -region.total),
            fallbacks=sorted(fallbacks, key=lambda fallback: (-fallback.critical, -fallback.count)),
            shapes=shape_spread.spread(self._shapes),
            batch_turns=len(self._batch_sizes),
            batch_members=sum(self._batch_sizes),
            positions=self._positions,
            computed_positions=self._computed_positions,
            overlapped=overlapped,
            computing=list(map(int, quantiles_of(self._computing, _QUANTILES))),
            waiting=list(map(int, quantiles_of(self._waiting, _QUANTILES))),
            function_runs=dict(self._typical.function_runs),
            ops_seen=list(_ops_seen(self._typical)),
        )

    def _regions(
        self,
        kernels: Sequence[OpId],
        backends: Mapping[OpId, records.Backend],
        reasons: Mapping[OpId, str],
    ) -> Iterator[records.Region]:
        """Yield each native region, and each stretch of other kernels that ran in the same way."""
        indices = {op_id: index for index, op_id in enumerate(kernels)}
        placed = sorted((x for x in self._placements if x[0] in indices), key=lambda x: x[0].key)
        op_totals: Counter[OpId] = Counter()
        for op_id, region in placed:
            op_totals[op_id] += self._placements[op_id, region]

        def way_of(placement: Placement) -> tuple[records.Backend, str | None]:
            op_id, region = placement
            if region is None:
                of_device = _DEVICE_BACKENDS.get(op_id.name)
                return of_device or backends.get(op_id, "numpy"), reasons.get(op_id)
            return "native", None

        for members in _adjacent(placed, way_of):
            times = [(op_id, self._placements[op_id, region]) for op_id, region in members]
            backend, reason = way_of(members[0])
            yield records.Region(
                backend,
                reason,
                kernels=[indices[op_id] for op_id, _ in members],
                total=sum(ns for _, ns in times),
                # A kernel that ran in two ways has its time on the path divided in proportion.
                critical=sum(self._critical[x] * ns // (op_totals[x] or 1) for x, ns in times),
            )


def _ops_seen(history: History) -> Iterator[records.OpSeen]:
    for op_id, count in history.runs.items():
        runs = history.results.get(op_id, [])[:_MAX_SAVED_RUNS]
        if runs or count != 1 or op_id.kind == "calls":
            yield records.OpSeen(*op_id.key, count, [list(map(_shape_of, run)) for run in runs])


def _shape_of(hint: object) -> list[int] | None:
    """Return the shape of a logged result, which is a small array or a type."""
    shape = getattr(hint, "shape", [None])
    return list(shape) if all(isinstance(size, int) for size in shape) else None


def _part(times: Sequence[int]) -> records.Part:
    sums = list(itertools.accumulate(sorted(times, reverse=True), initial=0))
    return records.Part(sums[-1], bisect.bisect_left(sums, _MOST * sums[-1]))


def _adjacent(
    placed: Sequence[Placement], way_of: Callable[[Placement], object]
) -> Collection[list[Placement]]:
    """Group placements, which are in program order, by native region or else by adjacency."""
    groups: defaultdict[object, list[Placement]] = defaultdict(list)
    stretch, previous = 0, -1
    for placement in placed:
        op_id, region = placement
        if region is None or region is ALONE:
            stretch += op_id.index > previous + 1
            previous, region = op_id.index, (op_id.function, stretch, way_of(placement))
        groups[region].append(placement)
    return groups.values()


def _times_on_path(history: History, path: Sequence[Span]) -> Iterator[tuple[Fallback, int]]:
    """Yield each fallback, with the time that the critical path spent in what was given up."""
    ends = [span.end for span in path] if history.fallbacks else []
    lanes = history.timeline.lanes
    for fallback in history.fallbacks:
        first = bisect.bisect_right(ends, fallback.start)
        spans = path[first : bisect.bisect_left(ends, fallback.end) + 1]
        yield (
            fallback,
            sum(
                max(0, min(span.end, fallback.end) - max(span.start, fallback.start))
                for span in spans
                if _descends(lanes, span.stream, fallback.stream)
            ),
        )


def _descends(lanes: Sequence[Lane], stream: int | None, ancestor: int) -> bool:
    while stream is not None and stream > ancestor:  # Parents come before their children.
        stream = lanes[stream].parent
    return stream == ancestor
