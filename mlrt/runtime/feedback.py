"""Partitions programs again from what their kernels really cost: once, or as a runtime runs."""

from __future__ import annotations

import logging
import statistics
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic

from mlrt.eventlog.history import History
from mlrt.ir.graph import Module, Op
from mlrt.ir.op_ids import Key, op_ids_of
from mlrt.passes.repartition import repartition
from mlrt.runtime import instrumentation
from mlrt.runtime.entry import Entry
from mlrt.runtime.instrumentation import Observed, Relinked, Watcher
from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Signal

SAMPLES = 5  # Calls that are measured for one decision. Medians ignore a cold first one.
PERIOD_S = 30.0
_NOISE_NS = 20_000
_log = logging.getLogger("mlrt")


def with_costs(module: Module, costs: Mapping[Key, int]) -> Module:
    def measure(whole: Module) -> dict[Op, int]:
        sites = op_ids_of(whole, whole.exports)
        return {op: costs[site.key] for op, site in sites.items() if site.key in costs}

    return repartition(module, measure)


def _outdated(module: Module, costs: Mapping[Key, int]) -> bool:
    """Whether some kernel's cost is so far from the truth that its placement may be wrong."""
    believed: defaultdict[Key, int] = defaultdict(int)
    for op, site in op_ids_of(module, module.exports).items():
        believed[site.key] += op.cost
    pairs = (sorted((cost, believed[key])) for key, cost in costs.items())
    return any(high > 2 * low + _NOISE_NS for low, high in pairs)


class _Tuning:
    """What a runtime has learnt of one entry. It must not keep that entry alive."""

    def __init__(self) -> None:
        self.code: Entry | None = None  # None while the entry's own is the best.
        self.due = 0.0  # When to sample next.
        self.wanted = 0
        self.samples: list[Callable[[], History]] = []


class Feedback:
    """Compiles on a thread of its own. A call holds the code that it began with."""

    def __init__(self, inline: Callable[[], bool]) -> None:
        self._inline = inline
        self.reset()

    def reset(self) -> None:
        self._tunings: weakref.WeakKeyDictionary[Entry, _Tuning] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self.compiling: set[Signal] = set()

    def choose(self, entry: Entry) -> tuple[Entry, Watcher | None]:
        """The code that a call should run and, if it is to be measured, who wants that."""
        tuning = self._tunings.get(entry) or self._tunings.setdefault(entry, _Tuning())
        if not tuning.wanted and monotonic() < tuning.due:
            return tuning.code or entry, None
        with self._lock:
            if monotonic() >= tuning.due:
                tuning.due = float("inf")
                self._start(lambda: self._prepare(tuning, entry))
            if not tuning.wanted:
                return tuning.code or entry, None
            return tuning.code or entry, lambda call: self._collect(tuning, entry, call)

    def _prepare(self, tuning: _Tuning, entry: Entry) -> None:
        instrumentation.traced(tuning.code or entry)
        tuning.wanted = SAMPLES

    @interrupts.protect
    def _collect(self, tuning: _Tuning, entry: Entry, call: Observed) -> None:
        with self._lock:
            if tuning.wanted:
                tuning.samples.append(partial(History, call.events.copy(), call.began, call.ended))
                tuning.wanted -= 1
                if not tuning.wanted:
                    self._start(lambda: self._learn(tuning, entry))

    def _learn(self, tuning: _Tuning, entry: Entry) -> None:
        samples, tuning.samples = tuning.samples, []
        times: defaultdict[Key, list[int]] = defaultdict(list)
        for history in samples:
            for site, taken in history().times.items():
                times[site.key] += taken if site.kind != "calls" else []
        costs = {key: int(statistics.median(taken)) for key, taken in times.items() if taken}
        current = tuning.code or entry
        if _outdated(current._module, costs):
            code = Relinked(entry, with_costs(current._module, costs))
            if "eager" in vars(current):
                code.eager  # noqa: B018 - link it here, not in a call.
            tuning.code = code
            _log.info("@%s is partitioned again, from measured costs", entry.name)
        tuning.due = monotonic() + PERIOD_S

    @interrupts.protect
    def _start(self, work: Callable[[], None]) -> None:
        done = Signal("feedback's compiler")

        def run() -> None:
            try:
                work()
            except Exception:
                _log.exception("feedback has stopped for a program, which keeps its code")
            finally:
                self.compiling.discard(done)
                done.set()

        self.compiling.add(done)
        if self._inline():
            run()
        else:
            threading.Thread(target=run, name="mlrt-feedback", daemon=True).start()
