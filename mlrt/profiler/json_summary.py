"""A profile's findings as plain data: the commands' JSON, from which their tables are made."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mlrt.profiler.records import Call, Kernel, Percentiles, Record, Subject, time_breakdown

_NOTICEABLE = 1.25  # A prediction this many times off is a misprediction,
_NOTICEABLE_SHARE = 0.002  # if that amounts to this much of the call.


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9


def _spread(times: Percentiles) -> dict[str, float]:
    found = {"p50_s": times.p50, "p90_s": times.p90, "p99_s": times.p99, "max_s": times.most}
    return {name: ns / 1e9 for name, ns in found.items()}


def split(call: Call) -> dict[str, float]:
    """Its values add up to the call's wall time."""
    rest = {"unrecorded_s": call.unrecorded / 1e9} if call.unrecorded else {}
    return time_breakdown(call.path) | rest


def _call(call: Call) -> dict[str, Any]:
    peak = max((level for _, level in call.memory), default=0)
    return {
        "wall_s": call.wall / 1e9,
        "inputs": dict(call.inputs),
        "split": split(call),
        "streams": len(call.streams),
        "peak_bytes": peak,
    }


def _kernel(kernel: Kernel, critical_ns: int) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "location": kernel.location,
        "waits": kernel.waits,
        "runs": kernel.runs,
        "total_s": kernel.total / 1e9,
        "critical_s": critical_ns / 1e9,
        "measured_s": _seconds(kernel.measured),
        "predicted_s": _seconds(kernel.predicted),
    } | _spread(kernel.each)


def _error(kernel: Kernel, wall: int) -> float:
    """How much of a call the misprediction of this kernel amounts to; 0 if it is slight."""
    if kernel.measured is None or kernel.predicted is None:
        return 0
    low, high = sorted((kernel.measured, kernel.predicted))
    error = (high - low) * kernel.runs
    return error if high > low * _NOTICEABLE and error > wall * _NOTICEABLE_SHARE else 0


def of_subject(subject: Subject) -> dict[str, Any]:
    critical: Counter[int | None] = Counter()
    for span in subject.typical.path:
        critical[span.kernel] += span.end - span.start
    kernels = [_kernel(kernel, critical[index]) for index, kernel in enumerate(subject.kernels)]
    errors = Counter({i: _error(k, subject.typical.wall) for i, k in enumerate(subject.kernels)})
    return {
        "file": subject.file,
        "function": subject.function,
        "workers": subject.workers,
        "calls": subject.calls,
        "failed": subject.failed,
        "measured_s": subject.typical.wall / 1e9,
        "predicted_s": _seconds(subject.predicted),
        "unprofiled_s": _seconds(subject.unprofiled),
        **_spread(subject.wall),
        **_call(subject.typical),
        "slowest": subject.slowest and _call(subject.slowest),
        "calibrated": subject.calibrated,
        "notes": list(subject.notes),
        "kernels": kernels,
        "mispredictions": [kernels[index] for index, error in errors.most_common() if error],
    }


def of_record(record: Record) -> dict[str, Any]:
    first, *others = map(of_subject, record.subjects)
    return first | {"others": others, "skipped": record.skipped}


def of_comparison(before: Subject, after: Subject, by_name: bool) -> dict[str, Any]:
    rows: dict[object, dict[str, Any]] = {}
    for side, subject in (("before_s", before), ("after_s", after)):
        for kernel in subject.kernels:
            key = kernel.name if by_name else (kernel.function, kernel.index)
            blank = {"name": kernel.name, "location": "" if by_name else kernel.location}
            row = rows.setdefault(key, blank | {"before_s": 0.0, "after_s": 0.0})
            # A median, so that one cold call does not look like a change.
            each = kernel.each.p50 if kernel.measured is None else kernel.measured
            row[side] += each * kernel.runs / 1e9
    sides = [of_subject(subject) for subject in (before, after)]
    for side_facts in sides:
        del side_facts["kernels"], side_facts["mispredictions"]
    changes = sorted(rows.values(), key=lambda row: -abs(row["after_s"] - row["before_s"]))
    return {"before": sides[0], "after": sides[1], "kernels": changes}
