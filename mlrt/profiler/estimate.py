"""What a call would cost, worked out without running it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.api.program import Program
from mlrt.costmodel import input_shapes as shaping
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Prediction, Stage
from mlrt.costmodel.scenario import what_if
from mlrt.costmodel.script import Script
from mlrt.costmodel.simulator import Chain
from mlrt.errors import InputError
from mlrt.ir.op_ids import OpId
from mlrt.profiler import text_reports
from mlrt.profiler.records import time_breakdown
from mlrt.runtime.engine import MAX_WORKERS, check_count, default_workers
from mlrt_scheduler.policy import owner_computes


class Estimate:
    """From `mlrt.cost`. Printing it gives the tables of `mlrt cost`."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    @property
    def predicted_s(self) -> float:
        return float(self._facts["predicted_s"])

    def to_dict(self) -> dict[str, Any]:
        """What `mlrt cost --json` prints."""
        return copy.deepcopy(self._facts)

    def __str__(self) -> str:
        return text_reports.format_estimate(self._facts)

    __repr__ = __str__


def cost(
    program: Program,
    *,
    shapes: Mapping[str, Sequence[int] | int] = {},
    inputs: Mapping[str, Any] = {},
    workers: int | None = None,
    times: Mapping[str, str | float] = {},
    trips: Mapping[str, int] = {},
) -> Estimate:
    """Predict one call of `run_sync`, on an otherwise idle runtime. Nothing is run.

    `shapes` gives inputs' shapes, or named dimensions' sizes. `inputs` gives values, which matter
    where they steer loops and branches. `times` changes named kernels, to a number of seconds, a
    duration ("5ms") or a factor ("0.5x"). `trips` sets loops, named by their bodies.
    """
    if not isinstance(program, Program):
        raise InputError(
            f"cost takes a Program, not a {type(program).__name__}; "
            "for a decorated function, pass function.program(*examples)"
        )
    if workers is None:
        workers = program._engine.pool.size if program._engine else default_workers()
    workers = check_count("workers", workers, 1, MAX_WORKERS)
    entry, (ghosts, assumed) = shaping.fit(program, inputs, shapes)
    script, machine = Script(entry._module, entry.name), Machine.current()
    computes = owner_computes(program._timeout is not None, entry.effects.waits)
    stage = Stage(entry, script, machine, what_if(script.sites, times, trips), workers, computes)
    try:
        prediction = stage.predict(ghosts)
    except InputError as error:
        raise shaping.with_hint(error, assumed) from None
    given = {name: shaping.describe(x.type) for name, x in zip(entry.inputs, ghosts, strict=True)}
    return Estimate(
        {"function": entry.name, "workers": workers, "inputs": given, "assumed_inputs": assumed}
        | {"calibrated": machine.calibrated, "note": machine.note}
        | _facts(prediction)
    )


def _facts(prediction: Prediction) -> dict[str, Any]:
    rehearsal, history = prediction.rehearsal, prediction.history
    critical: Counter[OpId] = Counter()
    link: Chain = prediction.chain
    while link.before is not None:
        if link.op_id is not None:
            critical[link.op_id] += round(link.ns - link.before.ns)
        link = link.before
    tallies = sorted(rehearsal.tallies.items(), key=lambda pair: -pair[1].work_ns)
    work, waiting = (
        sum(tally.work_ns for site, tally in tallies if site.kind == kind)
        for kind in ("computes", "waits")
    )
    path = prediction.chain.ns
    return {
        "predicted_s": prediction.ns / 1e9,
        "work_s": work / 1e9,
        "waiting_s": waiting / 1e9,
        "critical_path_s": path / 1e9,
        "parallelism": (work + waiting) / path if path else 1.0,
        "peak_bytes": history.peak_bytes,
        "constant_bytes": rehearsal.script.constant_bytes,
        "split": time_breakdown(history.timeline.critical_path()),
        "kernels": [
            {
                "name": site.name,
                "location": site.location,
                "waits": site.kind == "waits",
                "runs": round(tally.count),
                "cost_s": tally.work_ns / 1e9,
                "critical_s": critical[site] / 1e9,
                "flops": round(tally.flops),
                "bytes": round(tally.bytes),
            }
            for site, tally in tallies
        ],
        "streams": [
            {
                "function": name,
                "runs": totals["runs"],
                "compute_s": totals["compute_ns"] / 1e9,
                "waiting_s": totals["wait_ns"] / 1e9,
            }
            for name, totals in rehearsal.by_function.items()
        ],
        "assumptions": [
            {"name": a.name, "location": a.location, "what": a.what, "option": a.option or None}
            for a in rehearsal.assumptions.values()
        ],
    }
