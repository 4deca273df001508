"""Runs a program many times to profile it, as `mlrt profile` does."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from mlrt.api.program import Program, entries_of
from mlrt.api.runtime import timeout_of
from mlrt.costmodel import input_shapes
from mlrt.costmodel.input_shapes import Shapes
from mlrt.errors import DeadlineError, KernelError
from mlrt.profiler.profiles import Profile, annotate, profile
from mlrt.runtime.engine import Engine

# Unless the number of runs is given, each series lasts this long, within these limits on its runs.
_SERIES_S = 1.0
_MIN_RUNS = 3
_MAX_RUNS = 200


def _time_series(run: Callable[[], object], count: int | None) -> list[float]:
    """Call `run` repeatedly, and return the seconds that each call took."""
    times: list[float] = []
    deadline = perf_counter() + _SERIES_S
    while len(times) < (count or (_MAX_RUNS if perf_counter() < deadline else _MIN_RUNS)):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return times


def profile_runs(
    program: Program,
    engine: Engine,
    given_inputs: Mapping[str, Any],
    shapes: Shapes,
    count: int | None,
) -> Profile:
    """Time a series of unprofiled calls, then return the profile of another series.

    Inputs that are not among `given_inputs` are generated, with `shapes`.
    """
    entry, abstract_inputs, unsized = input_shapes.match_signature(
        entries_of(program), given_inputs, shapes
    )
    missing = {
        name: abstract
        for name, abstract in zip(entry.inputs, abstract_inputs, strict=True)
        if name not in given_inputs
    }
    inputs = dict(given_inputs)

    def run() -> None:
        with contextlib.suppress(DeadlineError):  # Where such a call's time went is worth seeing.
            engine.run_sync(entry, (), inputs, timeout_of(program))

    # Warm up, and find integers that the program accepts. 1 suits masks, counts and nearly all
    # indices, and 0 suits the other indices.
    errors = []
    for integer_fill in (1, 0):
        inputs |= {
            name: input_shapes.generate_input(abstract, integer_fill)
            for name, abstract in missing.items()
        }
        try:
            run()
            break
        except KernelError as error:
            errors.append(error)
            if not missing:
                raise
    else:
        errors[0].args = (f"{errors[0]}\nInputs were generated: give valid ones with -i",)
        raise input_shapes.with_hint(errors[0], unsized)
    unprofiled_times = _time_series(run, count)
    with profile():
        run()  # Profiled calls run code of their own, which also has to warm up.
    with profile() as result:
        _time_series(run, count)
    notes = []
    if missing:
        notes.append(f"Generated: {', '.join(missing)}.")
    if unsized:
        notes.append(f"Unknown sizes of {', '.join(unsized)} are 1; see --shape.")
    annotate(result, notes, statistics.median(unprofiled_times) * 1e9)
    return result
