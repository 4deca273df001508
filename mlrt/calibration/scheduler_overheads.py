"""Measures the scheduler's own overheads, with programs that do next to nothing.

Each overhead is the difference between two programs. In their text, `T` is `tensor<i64>`, and `#`
is the number of the repeat.
"""

from __future__ import annotations

import functools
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
        self._times: defaultdict[str, list[float]] = defaultdict(list)

    def measure(self) -> None:
        """Time every program once more, and the loop again under the profiler."""
        for name, run in self._runs.items():
            count = _TIMED_ASYNC_CALLS if name == "async_kernel" else _TIMED_CALLS
            self._times[name].append(_median_ns(run, count))
        with profile():
            self._times["logged"].append(_median_ns(self._runs["loop"], _TIMED_CALLS))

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
