"""Measures what calls cost when an event loop makes them: the `loop` rates of `native_rates`.

The costs around a kernel are measured twice: with one that stays in cache, and with one that fills
the caches, as a model's weights do. `mlrt.costmodel.loaded_simulation` says where each is spent.
"""

from __future__ import annotations

import functools
import itertools
import os
import statistics
from collections import defaultdict
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple

import numpy as np
import trio

from mlrt.api.kernels import kernel
from mlrt.api.program import Program, first_entry
from mlrt.api.specs import TensorSpec
from mlrt.calibration.typical import typical
from mlrt.costmodel.calibration_file import Overheads
from mlrt.ir import registry
from mlrt.runtime.engine import Engine
from mlrt.tracing.function import trace

_ROWS = TensorSpec(("rows",), np.int64)
_BURST = 30  # Of calls that do next to nothing.
_SWEEPS = 6  # Of each kind, in each round.
_PAUSE_S = 0.004  # A usual gap between requests, and long enough for a core to go to sleep.
_TIMER_TICK_S = 0.001  # Event loops round their timeouts up to this, so pauses vary over it.
# Bytes, and how often they are read. Both outlast the event loop's work for a call.
_SWEEP_SIZES = {"warm": (32 << 10, 600), "cold": (32 << 20, 1)}
_BATCH_SIZE = 2
_CROWDED_CPUS, _CROWDED_CLIENTS, _CROWDED_TURNS = 2, 6, 4


class _Moment(NamedTuple):
    wall: int
    cpu: int  # Of the thread.


class _Sweep:
    """A program whose one kernel reads `size` bytes so many `times`, and notes when it did."""

    def __init__(self, size: int, times: int, batch_size: int = _BATCH_SIZE) -> None:
        ballast = np.broadcast_to(np.ones(size // 8, np.int64), (times, size // 8))
        self.runs: list[tuple[_Moment, _Moment]] = []

        @kernel("calibration.sweep", results=[_ROWS])
        def sweep(x: Any) -> Any:
            start = _Moment(perf_counter_ns(), thread_time_ns())
            ballast.max(axis=1)
            self.runs.append((start, _Moment(perf_counter_ns(), thread_time_ns())))
            return x

        try:
            self.alone = trace(lambda x: sweep(x), _ROWS)
            self.batched = self.alone.batched(batch_size, assume_independent=True)
        finally:
            del registry.USER_KERNELS["calibration.sweep"]

    def gaps(self) -> list[_Moment]:
        """Return the times between the kernel's runs so far, and forget those."""
        pairs, self.runs = itertools.pairwise(self.runs), []
        return [_Moment(b.wall - a.wall, b.cpu - a.cpu) for (_, a), (b, _) in pairs]


class EventLoopTimer:
    """Collects the times of calls from tasks over several rounds. `engine` has one worker."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._row = engine, np.zeros(1, np.int64)
        self._inline = trace(lambda x: -x, _ROWS)
        self._empty = _Sweep(8, 1, _BURST)
        self._sweeps = {name: _Sweep(*size) for name, size in _SWEEP_SIZES.items()}
        self._times: defaultdict[str, list[float]] = defaultdict(list)

    def measure(self) -> None:
        trio.run(self._measure)
        if hasattr(os, "sched_setaffinity"):
            self._measure_crowded()

    def _measure_crowded(self) -> None:
        """Time calls with a worker on each CPU that the loop may use. Workers inherit its CPUs."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cpus := sorted(allowed)[:_CROWDED_CPUS])
        engine = Engine(len(cpus))
        try:
            for name, sweep in self._sweeps.items():
                self._times[f"{name} crowded"].append(trio.run(self._time_lost, engine, sweep))
        finally:
            engine.pool.close()
            os.sched_setaffinity(0, allowed)

    async def _time_lost(self, engine: Engine, sweep: _Sweep) -> float:
        """Return the time for each call that workers which always have a job spend outside it."""

        async def client() -> None:
            for _ in range(_CROWDED_TURNS):
                await engine.run(first_entry(sweep.alone), (self._row,), {}, None)

        async with trio.open_nursery() as nursery:
            for _ in range(_CROWDED_CLIENTS):
                nursery.start_soon(client)
        workers = engine.pool.size
        runs, sweep.runs = sweep.runs[workers:-workers], []  # Without the start and the end.
        period_ns = (runs[-1][1].wall - runs[0][1].wall) / (len(runs) - 1)
        return workers * period_ns - statistics.fmean(end.cpu - start.cpu for start, end in runs)

    async def _time(self, program: Program, calls: int = 1) -> float:
        """Return the time of so many concurrent calls."""
        call = functools.partial(self._engine.run, first_entry(program), (self._row,), {}, None)
        start = perf_counter_ns()
        if calls == 1:
            await call()
        else:
            async with trio.open_nursery() as nursery:
                for _ in range(calls):
                    nursery.start_soon(call)
        return perf_counter_ns() - start

    async def _pause(self, number: int) -> None:
        pause_s, start = _PAUSE_S + _TIMER_TICK_S * (number + 0.5) / _SWEEPS, perf_counter_ns()
        await trio.sleep(pause_s)
        self._times["timer"].append(perf_counter_ns() - start - pause_s * 1e9)

    async def _measure(self) -> None:
        times, empty = self._times, self._empty
        bursts = {"inline": self._inline, "scheduled": empty.alone, "batched": empty.batched}
        for name, program in bursts.items():
            await self._time(program, _BURST)
            cpu_start = thread_time_ns()  # The worker's part is measured apart.
            await self._time(program, _BURST)
            times[name].append((thread_time_ns() - cpu_start) / _BURST)
        for number in range(_SWEEPS):
            await self._pause(number)
            times["inline after a pause"].append(await self._time(self._inline))
        for name, sweep in self._sweeps.items():
            for what, program in (("around", sweep.alone), ("around a turn", sweep.batched)):
                for number in range(_SWEEPS):
                    await self._pause(number)
                    ns, (start, end) = await self._time(program), sweep.runs.pop()
                    times[f"{name} {what}"].append(ns - (end.wall - start.wall))
            await self._time(sweep.alone, _SWEEPS)
            times[f"{name} between jobs"] += [gap.cpu for gap in sweep.gaps()]
            await self._time(sweep.batched, _SWEEPS * _BATCH_SIZE)
            times[f"{name} between batches"] += [gap.wall for gap in sweep.gaps()]

    def rates(self, overheads: Overheads) -> dict[str, float]:
        """Return what each step takes beyond `overheads`, and beyond the steps before it."""
        burst = {name: typical(self._times[name]) for name in ("inline", "scheduled", "batched")}
        # These are medians, since a core that is slow to wake is no disturbance here.
        ns = {name: statistics.median(times) for name, times in self._times.items()}
        jobs = {x: max(0, ns[f"{x} between jobs"] - overheads.plain_kernel) for x in self._sweeps}
        own_ns = overheads.call + overheads.plain_kernel
        call_ns = max(burst["inline"], burst["scheduled"] - overheads.call)
        rates = {
            "inline": burst["inline"] - overheads.direct_call,
            "inline_wake": ns["inline after a pause"] - burst["inline"],
            "scheduled": call_ns,
            "member": burst["batched"] - call_ns - overheads.call,
            "timer": ns["timer"],
        }
        for name, job_ns in jobs.items():
            hand_offs_ns = job_ns + 2 * overheads.wake
            # The loop wakes twice for a call, and the worker once.
            wake_ns = max(0, ns[f"{name} around"] - own_ns - call_ns - hand_offs_ns) / 3
            known_ns = hand_offs_ns + 2 * wake_ns + own_ns + _BATCH_SIZE * call_ns / 2
            batch_ns = max(call_ns, ns[f"{name} between batches"] - known_ns)
            turn_ns = ns[f"{name} around a turn"] - ns[f"{name} around"] - rates["member"]
            steps = {"job": job_ns, "wake": wake_ns, "batch": batch_ns, "member_wake": turn_ns}
            steps["crowded"] = ns.get(f"{name} crowded", 0) - job_ns - wake_ns - own_ns - call_ns
            rates |= {f"{name}_{step}": step_ns for step, step_ns in steps.items()}
        return {f"loop.{name}": round(max(0, rate)) for name, rate in rates.items()}
