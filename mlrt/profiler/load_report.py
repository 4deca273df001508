"""The part of `mlrt cost --rate` that compares a program under load, with batching and without."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlrt import formatting
from mlrt.costmodel import cost_query, load
from mlrt.costmodel.cost_query import Question
from mlrt.costmodel.machine import Machine
from mlrt.errors import Error, InputError
from mlrt.formatting import amount, paragraph, plural, section, table
from mlrt.ir import control
from mlrt.runtime.entry import Entry

_MIN_RATE, _MAX_RATE = 1e-3, 1e9
_MODES = {"unbatched": "without batching", "batched": "with batching"}


def check_rate(rate: Any) -> float:
    is_number = isinstance(rate, numbers.Real) and not isinstance(rate, bool)
    if not (is_number and _MIN_RATE <= rate <= _MAX_RATE):
        raise InputError(f"rate must be from 0.001 to 1e9 requests a second, not {rate!r}")
    return float(rate)


def has_batching(subject: cost_query.Subject) -> bool:
    return any(op.definition is control.BATCH for op in subject.model.op_ids)


def summarize(
    subject: cost_query.Subject,
    machine: Machine,
    question: Question,
    rate: float,
    batched_entries: Callable[[], Sequence[Entry]],
) -> dict[str, Any]:
    """Return the keys that a rate adds to an estimate. Those of the program as given come first.

    `batched_entries` gives the program with batching. It is not used if the program has some.
    """

    def predict(variant: cost_query.Subject) -> dict[str, Any]:
        return load.predict(variant, machine, question.workers, question.timeout, rate)

    is_batched = has_batching(subject)
    given, note = predict(subject), None
    modes: dict[str, Any] = {"unbatched": given, "batched": None}
    if is_batched:
        modes = {"unbatched": predict(load.without_batches(subject)), "batched": given}
    else:
        try:
            modes["batched"] = predict(cost_query.subject_of(batched_entries(), question))
        except Error as error:
            note = f"It cannot be batched: {error}"
    return {"rate": rate, **given, "is_batched": is_batched, **modes, "batching_note": note}


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else formatting.duration(seconds * 1e9)


def _rate(rate: float) -> str:
    return f"{amount(rate) if rate >= 10 else f'{rate:.3g}'}/s"


def format_load(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines of the report on load."""
    modes = {label: summary[key] for key, label in _MODES.items() if summary[key]}
    cells: dict[str, Callable[[Mapping[str, Any]], str]] = {
        "utilisation": lambda x: f"{x['utilisation']:.0%}",
        "p50": lambda x: _time(x["p50_s"]),
        "p95": lambda x: _time(x["p95_s"]),
        "p99": lambda x: _time(x["p99_s"]),
        "calls in a batch": lambda x: f"{x['mean_batch']:.1f}" if x["mean_batch"] else "-",
        "highest rate": lambda x: _rate(x["max_rate"]),
        "limited by": lambda x: x["bottleneck"],
        "workers needed": lambda x: str(x["workers_needed"] or "-"),
    }
    rows = [(name, *map(cell, modes.values())) for name, cell in cells.items()]
    lines = [*table(("", *modes), rows, "l" + "r" * len(modes)), ""]
    for label, outcome in modes.items():
        lines += paragraph(f"{label.capitalize()}, {_verdict(summary['rate'], outcome)}", "  ")
    if summary["batching_note"]:
        lines += paragraph(summary["batching_note"], "  ")
    rate, workers = _rate(summary["rate"]), plural(summary["workers"], "worker")
    lines += paragraph(
        "Near the highest rate, a small error in a call's time is a large one in its latency, so "
        "confirm this with a load test.",
        "  ",
    )
    cores = plural(summary["cores"], "core")
    return section(f"At {rate}, arriving at random, on {workers} and {cores}", lines)


def _verdict(rate: float, outcome: Mapping[str, Any]) -> str:
    portion = rate / outcome["max_rate"]
    verdict = f"this is {f'{portion:.0%}' if portion >= 0.01 else 'under 1%'} of the highest rate."
    if not outcome["sustainable"]:
        verdict = "this rate cannot be sustained: the queue would grow without end."
    comfortable = f"under {load.COMFORTABLE_LOAD:.0%} load"
    if (needed := outcome["with_workers_needed"]) is None:
        return f"{verdict} No number of workers keeps one process {comfortable}."
    times = f"p50 {_time(needed['p50_s'])} and p95 {_time(needed['p95_s'])}"
    return f"{verdict} It needs {plural(needed['workers'], 'core')} to stay {comfortable}: {times}."
