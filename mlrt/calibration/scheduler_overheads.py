"""Measures the scheduler's own overheads, with programs that do next to nothing.

Each overhead is the difference between two programs. In their text, `T` is `tensor<i64>`, and `#`
is the number of the repeat.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import numpy as np
import trio

from mlrt.api.kernels import kernel
from mlrt.api.program import Program, first_entry
from mlrt.api.runtime import timeout_of
from mlrt.api.specs import TensorSpec
from mlrt.calibration.typical import typical
from mlrt.costmodel.calibration_file import Overheads
from mlrt.ir import registry
from mlrt.profiler.profiles import profile
from mlrt.runtime.engine import Engine
from mlrt.text import parser

_REPEATS = 40  # Of the op under test, in one program.
_HELPERS = """
func.func @same(%x: T) -> T { return %x }
func.func @nothing() { return }
func.func @step(%x: T) -> (T, tensor<i1>) {
  %one = np.const() {value = dense<1> : tensor<i64>}
  %y = np.subtract(%x, %one)
  %again = np.greater(%y, %one)
  return %y, %again
}
"""
_BODIES = {
    "function": "%v# = mlrt.call(%x) {callee = @same}",
    "stream": "%v# = mlrt.async() {callee = @nothing} mlrt.await_handle(%v#)",
    "promise": "%p#, %f# = mlrt.allocate_futures() {num = 1} mlrt.promise(%p#, %x) "
    "%v# = mlrt.await(%f#)",
    "plain_kernel": "%v# = calibration.plain(%x)",
    "async_kernel": "%v# = calibration.waits(%x)",
    "kernels": "%v# = np.subtract(%x, %x) %w# = np.greater(%v#, %x)",
}
_LOOP = (
    "%go = np.const() {value = dense<true> : tensor<i1>} %v = mlrt.while(%go, %x) {body = @step}"
)
_TIMED_CALLS = 30  # Of each program in each round.
_TIMED_ASYNC_CALLS = 3  # Fewer, since the program of async kernels is far slower.
_IDLE_S = 0.002  # Long enough for a core to go to sleep.
_SWEEP_BYTES = 32 << 20  # As much as a small model's weights.
_WARM_SWEEP = 32 << 10, 600  # It stays in cache, and outlasts the event loop's work for a call.
_QUEUED_JOBS = 8
_LONG_IDLE_S = 0.01  # A usual gap between the requests to such a model.
_EVENTS_PER_TRIP = 3  # The events that a profiled trip of `_LOOP` is taken to log.


def _parse_program(body: str, repeats: int = 1) -> Program:
    """Return a program that repeats `body`. It is not optimised, which would remove most of it."""
    lines = "\n".join(body.replace("#", str(number)) for number in range(repeats))
    text = f"{_HELPERS} func.func @main(%x: T) -> T {{ {lines} %y = np.negative(%x) return %y }}"
    return Program(parser.parse(text.replace("T", "tensor<i64>"), ""))


def _test_programs() -> dict[str, Program]:
    """Return the programs to time, by name.

    A heavy kernel runs on the calling thread unless the call has a timeout, so the difference
    between the last two is the cost of waking a worker and of being woken by it.
    """

    async def waits(x: Any) -> Any:
        await trio.lowlevel.checkpoint()
        return x

    results = [TensorSpec((), np.int64)]
    kernel("calibration.plain", results=results, cost=0)(lambda x: x)
    kernel("calibration.waits", results=results, cost=0)(waits)
    try:
        programs = {name: _parse_program(body, _REPEATS) for name, body in _BODIES.items()}
    finally:
        del registry.USER_KERNELS["calibration.plain"], registry.USER_KERNELS["calibration.waits"]
    heavy = _parse_program("%v = np.negative(%x) {cost = 1000000}")
    return programs | {
        "inline": _parse_program(""),
        "call": _parse_program(_BODIES["function"]),
        "loop": _parse_program(_LOOP),
        "on the caller": heavy,
        "on a worker": heavy.with_options(timeout=60),
    }


def _median_ns(run: Callable[[], object], count: int) -> float:
    timestamps = [perf_counter_ns()]
    for _ in range(count):
        run()
        timestamps.append(perf_counter_ns())
    return float(np.median(np.diff(timestamps)))


class _Sweep:
    """A program whose one kernel reads `size` bytes so many `times`, and notes when it did."""

    def __init__(self, size: int, times: int) -> None:
        ballast = np.broadcast_to(np.ones(size // 8, np.int64), (times, size // 8))
        self.intervals: list[tuple[int, int]] = []

        def sweep(x: Any) -> Any:
            start = perf_counter_ns()
            ballast.max(axis=1)
            self.intervals.append((start, perf_counter_ns()))
            return x

        kernel("calibration.sweep", results=[TensorSpec((), np.int64)])(sweep)
        try:
            self.entry = first_entry(_parse_program("%v = calibration.sweep(%x) {cost = 1000000}"))
        finally:
            del registry.USER_KERNELS["calibration.sweep"]


class SchedulerTimer:
    """Collects the times of the test programs over several rounds."""

    def __init__(self, engine: Engine) -> None:
        x = np.array(_REPEATS + 1)
        programs = _test_programs()
        for name, program in programs.items():
            if name != "inline":  # For the others, it is the scheduler that is measured.
                first_entry(program).inline_form = None
        self._runs = {
            name: functools.partial(
                engine.run_sync, first_entry(program), (x,), {}, timeout_of(program)
            )
            for name, program in programs.items()
        }
        self._awaits = {
            name: functools.partial(engine.run, first_entry(programs[name]), (x,), {}, None)
            for name in ("inline", "on the caller")
        }
        self._sweeps = {"job": _Sweep(*_WARM_SWEEP), "cold_job": _Sweep(_SWEEP_BYTES, 1)}
        self._await_entry = functools.partial(engine.run, args=(x,), kwargs={}, timeout=None)
        self._times: defaultdict[str, list[float]] = defaultdict(list)

    def measure(self) -> None:
        """Time every program once more, and the loop again under the profiler."""
        for name, run in self._runs.items():
            count = _TIMED_ASYNC_CALLS if name == "async_kernel" else _TIMED_CALLS
            self._times[name].append(_median_ns(run, count))
        with profile():
            self._times["logged"].append(_median_ns(self._runs["loop"], _TIMED_CALLS))
        trio.run(self._measure_awaits)
        trio.run(self._measure_sweeps)

    async def _measure_awaits(self) -> None:
        """Time calls from an event loop: light and heavy ones, from a busy loop and an idle one."""
        for name, call in self._awaits.items():
            start = perf_counter_ns()
            async with trio.open_nursery() as nursery:
                for _ in range(_TIMED_CALLS):
                    nursery.start_soon(call)
            self._times[f"{name}, in a burst"].append((perf_counter_ns() - start) / _TIMED_CALLS)
            for _ in range(_TIMED_ASYNC_CALLS * 2):
                await trio.sleep(_IDLE_S)
                start = perf_counter_ns()
                await call()
                self._times[f"{name}, after a pause"].append(perf_counter_ns() - start)

    async def _measure_sweeps(self) -> None:
        """Time what surrounds a kernel that leaves the caches cold, and what lies between jobs."""
        cold = self._sweeps["cold_job"]
        for _ in range(_TIMED_ASYNC_CALLS * 2):
            await trio.sleep(_LONG_IDLE_S)
            start = perf_counter_ns()
            await self._await_entry(cold.entry)
            began, ended = cold.intervals.pop()
            self._times["around a sweep"].append(perf_counter_ns() - start - (ended - began))
        for name, sweep in self._sweeps.items():
            async with trio.open_nursery() as nursery:
                for _ in range(_QUEUED_JOBS):
                    nursery.start_soon(self._await_entry, sweep.entry)
            self._times[name] += [b[0] - a[1] for a, b in itertools.pairwise(sweep.intervals)]
            sweep.intervals.clear()

    def event_loop_rates(self) -> dict[str, float]:
        """Return what a call from a task of its own adds to `direct_call`, and to `call`."""
        ns = {name: typical(times) for name, times in self._times.items()}
        rates = {}
        for path, name in (("inline", "inline"), ("scheduled", "on the caller")):
            busy_ns = ns[f"{name}, in a burst"]
            rates[f"loop.{path}"] = max(0, busy_ns - ns[name])
            rates[f"loop.{path}_from_idle"] = max(0, ns[f"{name}, after a pause"] - busy_ns)
        around_ns = float(np.median(self._times["around a sweep"]))
        rates["loop.cold"] = max(1, around_ns / ns["on the caller, after a pause"])
        for name in self._sweeps:
            rates[f"loop.{name}"] = float(np.median(self._times[name]))
        return rates

    def overheads(self, crowding: float) -> Overheads:
        """Return the overheads so far. `crowding` is measured elsewhere, and is passed through."""
        ns = {name: typical(times) for name, times in self._times.items()}
        per_op = {name: max(0, ns[name] - ns["call"]) / _REPEATS for name in (*_BODIES, "loop")}
        one_kernel = per_op["kernels"] / 2  # That body has two kernels.
        return Overheads(
            direct_call=max(0, ns["inline"] - one_kernel),
            call=max(0, ns["call"] - one_kernel - per_op["function"]),
            function=per_op["function"],
            stream=per_op["stream"],
            promise=per_op["promise"],
            lap=max(0, per_op["loop"] - per_op["kernels"]),
            wake=max(0, ns["on a worker"] - ns["on the caller"]) / 2,
            plain_kernel=per_op["plain_kernel"],
            async_kernel=per_op["async_kernel"],
            logging=max(0, ns["logged"] - ns["loop"]) / (_EVENTS_PER_TRIP * _REPEATS),
            crowding=crowding,
        )
