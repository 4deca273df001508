"""Everything that one call's log says: its timeline, kernel times, hand-offs and memory."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from mlrt.eventlog.native_counters import Ledger, Played
from mlrt.eventlog.recording import Begun, Entered
from mlrt.ir.op_ids import OpId
from mlrt_scheduler.timeline import Lane, Timeline
from mlrt_scheduler.trace import Mark


@attrs.frozen
class Moment:
    stream: int
    time: int
    site: OpId


class History:
    def __init__(self, events: Iterable[Any], began: int, ended: int) -> None:
        self.timeline = timeline = Timeline(began)
        self.times: defaultdict[OpId, list[int]] = defaultdict(list)
        self.entries: Counter[str] = Counter()
        self.stream_names: dict[int, str] = {}
        self.handoffs: list[tuple[Moment, Moment]] = []  # From a promise to an await.
        self.unrecorded = 0  # Nanoseconds at the end, once the log was full.
        self._promises: dict[object, Moment] = {}
        self._begun: dict[int, tuple[OpId, int]] = {}  # By lane.
        self._tapes: dict[object, tuple[Ledger, Counter[int]]] = {}  # Each run's time by origin.
        changes: list[tuple[int, int]] = []
        sizes: dict[int, int] = {}
        freed = 0
        for event in events:
            if type(event) is not tuple:
                freed += sizes.pop(id(event), 0)
                continue
            what, time, thread, subject, detail = event
            if freed:
                changes.append((time, -freed))
                freed = 0
            if what is Mark.FULL:
                self.unrecorded, ended = ended - time, time
                break
            if type(what) is Mark:
                timeline.add(*event)
                if what is Mark.CUT and (lane := timeline.lane(subject)):
                    self._cut_short(lane, time, thread)
                continue
            if type(detail) is tuple:
                sizes[id(detail[0])] = detail[1]
                changes.append((subject, detail[1]))
            if what is not None and (lane := timeline.running(thread)) is not None:
                self._add(lane, *event)
        for ledger, taken in self._tapes.values():
            self.entries.update(ledger.entries)
            for origin, (site, runs) in enumerate(ledger.sites):
                if site.kind != "other":
                    self.times[site] += [taken[origin] // runs] * runs
        timeline.close(ended)
        changes.sort()
        levels = itertools.accumulate(change for _, change in changes)
        self.memory = [(time, level) for (time, _), level in zip(changes, levels, strict=True)]

    def _add(
        self,
        lane: Lane,
        what: OpId | Entered | Begun | Played,
        time: int,
        _: int,
        start: int,
        detail: Any,
    ) -> None:
        if isinstance(what, Begun):
            self._begun[lane.number] = what.site, time
        elif isinstance(what, Played):
            ledger, taken = self._tapes.setdefault(what.run, (what.ledger, Counter()))
            self.stream_names.setdefault(lane.number, next(iter(ledger.entries)))
            for origin, began, ended in what.stretches(start, time, detail):
                site = ledger.sites[origin][0]
                taken[origin] += self.timeline.claim(lane, site, began, ended, True)
        elif isinstance(what, Entered):
            self.entries[what.function] += 1
            self.stream_names.setdefault(lane.number, what.function)
        elif what.kind == "promises":
            self._promises[detail[0]] = Moment(lane.number, time, what)
        elif what.kind == "awaits":
            sources = (self._promises[token] for token in detail if token in self._promises)
            self.handoffs += [(source, Moment(lane.number, time, what)) for source in sources]
        elif what.kind == "calls":
            self.times[what].append(time - start)
        else:
            self._begun.pop(lane.number, None)
            computes = what.kind == "computes"
            self.times[what].append(self.timeline.claim(lane, what, start, time, computes))

    def _cut_short(self, lane: Lane, time: int, thread: int) -> None:
        """An op that failed or was cancelled counts for as long as it lasted."""
        if lane.number in self._begun:
            site, start = self._begun[lane.number]
            computes = site.kind == "computes"
            # Another thread's kernel runs on, and logs its own end.
            if not computes or lane is self.timeline.running(thread):
                del self._begun[lane.number]
                if taken := self.timeline.claim(lane, site, start, time, computes):
                    self.times[site].append(taken)

    @property
    def peak_bytes(self) -> int:
        return max((level for _, level in self.memory), default=0)
