"""Splits programs into streams again, from their kernels' measured costs (`feedback=True`)."""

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
from mlrt.runtime.call_log import CallLog, Watcher
from mlrt.runtime.entry import Entry
from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Signal

SAMPLES = 5  # Calls that are measured for one decision. Medians ignore a cold first one.
PERIOD_S = 30.0  # Between one decision and the samples for the next.
_WRONG_COST_RATIO = 2  # A cost is wrong if it is off by this factor, and by `_NOISE_NS` more.
_NOISE_NS = 20_000  # A cost that is wrong by less than this changes no placement.
_log = logging.getLogger("mlrt")


def with_costs(module: Module, costs: Mapping[Key, int]) -> Module:
    """Return `module`, split into streams again with these costs for its ops."""

    def measure(whole: Module) -> dict[Op, int]:
        op_ids = op_ids_of(whole, whole.exports)
        return {op: costs[op_id.key] for op, op_id in op_ids.items() if op_id.key in costs}

    return repartition(module, measure)


def _has_wrong_costs(module: Module, costs: Mapping[Key, int]) -> bool:
    """Whether some kernel's cost is so far from the truth that its placement may be wrong."""
    assumed: defaultdict[Key, int] = defaultdict(int)
    for op, op_id in op_ids_of(module, module.exports).items():
        assumed[op_id.key] += op.cost
    pairs = (sorted((cost, assumed[key])) for key, cost in costs.items())
    return any(high > _WRONG_COST_RATIO * low + _NOISE_NS for low, high in pairs)


class _Tuning:
    """The feedback state of one entry point. It must not keep that `Entry` alive."""

    def __init__(self) -> None:
        self.code: Entry | None = None  # The recompiled entry, if the original had wrong costs.
        self.due = 0.0  # When to sample next.
        self.samples_wanted = 0
        self.samples: list[Callable[[], History]] = []


class Feedback:
    """One runtime's measurements, and the code that it has recompiled from them.

    It compiles on a thread of its own, unless `is_synchronous()`, as under `mlrt.testing`. A call
    keeps the code that it began with.
    """

    def __init__(self, is_synchronous: Callable[[], bool]) -> None:
        self._is_synchronous = is_synchronous
        self.reset()

    def reset(self) -> None:
        self._tunings: weakref.WeakKeyDictionary[Entry, _Tuning] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self.compiling: set[Signal] = set()

    def choose(self, entry: Entry) -> tuple[Entry, Watcher | None]:
        """Return the code that a call should run, and a watcher if it is to be measured."""
        tuning = self._tunings.get(entry) or self._tunings.setdefault(entry, _Tuning())
        if not tuning.samples_wanted and monotonic() < tuning.due:
            return tuning.code or entry, None
        with self._lock:
            if monotonic() >= tuning.due:
                tuning.due = float("inf")
                self._start(lambda: self._prepare(tuning, entry))
            if not tuning.samples_wanted:
                return tuning.code or entry, None
            return tuning.code or entry, lambda call: self._collect(tuning, entry, call)

    def _prepare(self, tuning: _Tuning, entry: Entry) -> None:
        """Link the logging code in advance, so that no call waits for it, and ask for samples."""
        (tuning.code or entry).with_logging()
        tuning.samples_wanted = SAMPLES

    @interrupts.protect
    def _collect(self, tuning: _Tuning, entry: Entry, call: CallLog) -> None:
        """Keep the log of a measured call, and start `_learn` after the last one."""
        with self._lock:
            if tuning.samples_wanted:
                tuning.samples.append(partial(History, call.events.copy(), call.began, call.ended))
                tuning.samples_wanted -= 1
                if not tuning.samples_wanted:
                    self._start(lambda: self._learn(tuning, entry))

    def _learn(self, tuning: _Tuning, entry: Entry) -> None:
        """Recompile the entry if the samples' median kernel times are far from its costs."""
        samples, tuning.samples = tuning.samples, []
        times: defaultdict[Key, list[int]] = defaultdict(list)
        for history in samples:
            for op_id, durations in history().times.items():
                times[op_id.key] += durations if op_id.kind != "calls" else []
        costs = {
            key: int(statistics.median(durations)) for key, durations in times.items() if durations
        }
        current = tuning.code or entry
        if _has_wrong_costs(current.module, costs):
            tuning.code = current.relink(with_costs(current.module, costs))
            _log.info("@%s is partitioned again, from measured costs", entry.name)
        tuning.due = monotonic() + PERIOD_S

    @interrupts.protect
    def _start(self, work: Callable[[], None]) -> None:
        """Run `work` on a thread of its own, or at once if feedback is synchronous."""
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
        if self._is_synchronous():
            run()
        else:
            threading.Thread(target=run, name="mlrt-feedback", daemon=True).start()
