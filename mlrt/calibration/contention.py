"""Measures what native code loses to a pause before it, and to a busy core beside it."""

from __future__ import annotations

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mlrt.calibration.native_times import PlanTimer
from mlrt.costmodel.native_rates import NativeRates
from mlrt.runtime.engine import Engine

_PAUSES_NS = (1e6, 3e6, 9e6)
_WARM_UPS = 4  # A cache takes a few runs to give up what it held before.
_IDLE_RATES = (0, *np.geomspace(0.03, 100, 36).tolist())  # In bytes a nanosecond.
_RUNS_BESIDE = 3


class PauseTimer:
    """Times plans of a few sizes after pauses, in which others take the caches."""

    def __init__(self, timers: Sequence[PlanTimer]) -> None:
        self._timers = timers
        self._slowdowns: defaultdict[tuple[PlanTimer, float], list[float]] = defaultdict(list)

    def measure(self, engine: Engine) -> None:
        for timer in self._timers:
            for pause_ns in _PAUSES_NS:
                warm_ns = min(timer.time_commands(engine) for _ in range(_WARM_UPS))
                time.sleep(pause_ns / 1e9)
                self._slowdowns[timer, pause_ns].append(timer.time_commands(engine) / warm_ns)

    def idle_bytes_per_ns(self, rates: NativeRates) -> float:
        """Return the traffic in a pause that best explains the times, the least if several do."""

        def error(rate: float) -> float:
            return sum(
                np.log(timer.price(rates, rate * ns) / timer.price(rates, 0) / np.median(seen)) ** 2
                for (timer, ns), seen in self._slowdowns.items()
            )

        return float(f"{min(_IDLE_RATES, key=lambda rate: round(error(rate), 3)):.3g}")


class CrowdingTimer:
    """Times plans while another thread runs the first of them. The two may even share a core."""

    def __init__(self, timers: Sequence[PlanTimer]) -> None:
        self._neighbours, self._timers = timers[:1], timers[1:]
        self._ratios: defaultdict[PlanTimer, list[float]] = defaultdict(list)

    def _time_each(self, engine: Engine) -> list[float]:
        return [min(x.time_commands(engine) for _ in range(_RUNS_BESIDE)) for x in self._timers]

    def measure(self, engine: Engine) -> None:
        """`engine` has one worker."""
        alone, is_done = self._time_each(engine), threading.Event()

        def keep_busy() -> None:
            while self._neighbours and not is_done.is_set():
                self._neighbours[0].time_commands(engine)

        thread = threading.Thread(target=keep_busy, name="mlrt-calibration")
        thread.start()
        try:
            beside = self._time_each(engine)
        finally:
            is_done.set()
            thread.join()
        for timer, alone_ns, beside_ns in zip(self._timers, alone, beside, strict=True):
            self._ratios[timer].append(beside_ns / alone_ns)

    def slowdown(self) -> float:
        """Return how many times longer a kernel takes beside another."""
        ratios = [statistics.median(ratios) for ratios in self._ratios.values()]
        return round(max(1, statistics.fmean(ratios or [1])), 3)
