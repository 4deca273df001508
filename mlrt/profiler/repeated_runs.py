"""Runs a program many times to profile it, as `mlrt profile` does."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from mlrt.api.program import Program
from mlrt.costmodel import input_shapes as shaping
from mlrt.costmodel.input_shapes import Shapes
from mlrt.errors import DeadlineError, KernelError
from mlrt.profiler.profiles import Profile, profile
from mlrt.runtime.engine import Engine

_SECONDS = 1.0  # For each of the two series, unless the number of runs is given.
_FEWEST, _MOST = 3, 200


def _series(run: Callable[[], object], count: int | None) -> list[float]:
    times: list[float] = []
    until = perf_counter() + _SECONDS
    while len(times) < (count or (_MOST if perf_counter() < until else _FEWEST)):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return times


def profile_runs(
    program: Program, engine: Engine, given: Mapping[str, Any], shapes: Shapes, count: int | None
) -> Profile:
    """Inputs that are not `given` are generated."""
    entry, (ghosts, assumed) = shaping.fit(program, given, shapes)
    missing = {name: x for name, x in zip(entry.inputs, ghosts, strict=True) if name not in given}
    inputs = dict(given)

    def run() -> None:
        with contextlib.suppress(DeadlineError):  # Where such a call's time went is worth seeing.
            engine.run_sync(entry, (), inputs, program._timeout)

    # Ones suit masks, counts and nearly all indices; zeros suit the other indices.
    errors = []
    for whole in (1, 0):
        inputs |= {name: shaping.generate(ghost, whole) for name, ghost in missing.items()}
        try:
            run()
            break
        except KernelError as error:
            errors.append(error)
            if not missing:
                raise
    else:
        errors[0].args = (f"{errors[0]}\nInputs were generated: give valid ones with -i",)
        raise shaping.with_hint(errors[0], assumed)
    plain = _series(run, count)
    with profile():
        run()  # Profiled calls run code of their own, which also has to warm up.
    with profile() as taken:
        _series(run, count)
    notes = [f"Generated: {', '.join(missing)}."] * bool(missing)
    notes += [f"Unknown sizes of {', '.join(assumed)} are 1; see --shape."] * bool(assumed)
    taken._annotate(notes, statistics.median(plain) * 1e9)
    return taken
