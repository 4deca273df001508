"""Summarises a profile as plain data: the commands' JSON, from which their tables are made.

Times here are in seconds, under keys that end in `_s`.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from mlrt.profiler.findings import findings_of
from mlrt.profiler.kernel_groups import group_kernels
from mlrt.profiler.records import (
    Call,
    Kernel,
    Percentiles,
    Record,
    Region,
    Subject,
    Totals,
    time_breakdown,
    totals_of,
)

# A kernel is mispredicted if it is off by this factor, and by this share of the call's wall time.
_MISPREDICTION_FACTOR = 1.25
_MISPREDICTION_SHARE = 0.002


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9


def _summarise_percentiles(times: Percentiles) -> dict[str, float]:
    by_key = {"p50_s": times.p50, "p90_s": times.p90, "p99_s": times.p99, "max_s": times.most}
    return {name: ns / 1e9 for name, ns in by_key.items()}


def call_breakdown(subject: Subject, call: Call) -> dict[str, float]:
    """Return the seconds in each part of the critical path. They add up to the wall time."""
    unrecorded = {"unrecorded_s": call.unrecorded / 1e9} if call.unrecorded else {}
    return time_breakdown(call.path, subject.parts) | unrecorded


def mean_breakdown(subject: Subject, totals: Totals) -> dict[str, float]:
    """Return the same for the average call."""
    parts = {part: times.total for part, times in totals.parts.items()}
    if unrecorded := totals.wall - sum(parts.values()):
        parts["unrecorded"] = unrecorded
    return {f"{part}_s": ns / max(1, subject.calls) / 1e9 for part, ns in parts.items()}


def _summarise_call(subject: Subject, call: Call) -> dict[str, Any]:
    peak = max((live_bytes for _, live_bytes in call.memory), default=0)
    return {
        "wall_s": call.wall / 1e9,
        "inputs": dict(call.inputs),
        "split": call_breakdown(subject, call),
        "streams": len(call.streams),
        "peak_bytes": peak,
    }


def _summarise_kernel(kernel: Kernel, critical_ns: int) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "location": kernel.location,
        "waits": kernel.waits,
        "runs": kernel.runs,
        "total_s": kernel.total / 1e9,
        "critical_s": critical_ns / 1e9,
        "measured_s": _seconds(kernel.measured),
        "predicted_s": _seconds(kernel.predicted),
    } | _summarise_percentiles(kernel.each)


def _misprediction_ns(kernel: Kernel, wall: int) -> float:
    """Return the error in a call's time from mispredicting this kernel, or 0 if it is minor."""
    if kernel.measured is None or kernel.predicted is None:
        return 0
    low, high = sorted((kernel.measured, kernel.predicted))
    error = (high - low) * kernel.runs
    is_significant = high > low * _MISPREDICTION_FACTOR and error > wall * _MISPREDICTION_SHARE
    return error if is_significant else 0


def summarise_findings(subject: Subject) -> list[dict[str, Any]]:
    wall = max(1, totals_of(subject).wall)
    return [
        {"kind": x.kind, "share": x.ns / wall, "text": x.text, "advice": x.advice}
        for x in findings_of(subject)
    ]


def _summarise_region(subject: Subject, region: Region) -> dict[str, Any]:
    kernels, calls = [subject.kernels[index] for index in region.kernels], max(1, subject.calls)
    return {
        "backend": region.backend,
        "reason": region.reason,
        "function": kernels[0].function,
        "location": kernels[0].location,
        "ops": [kernel.name for kernel in kernels],
        "total_s": region.total / calls / 1e9,
        "critical_s": region.critical / calls / 1e9,
    }


def summarise_totals(subject: Subject, totals: Totals) -> dict[str, Any]:
    """Return what is known of all the calls together. Times are those of an average call."""
    shapes, calls = totals.shapes, max(1, subject.calls)
    names = [name for name, _ in shapes.tensors]
    return {
        "mean_s": totals.wall / calls / 1e9,
        "mean_split": mean_breakdown(subject, totals),
        "regions": [_summarise_region(subject, region) for region in totals.regions],
        "fallbacks": [
            {"kind": x.kind, "location": x.location, "cause": x.cause, "count": x.count}
            | {"critical_s": x.critical / calls / 1e9}
            for x in totals.fallbacks
        ],
        "shapes": {
            "distinct": shapes.distinct,
            "ranges": dict(shapes.tensors),
            "groups": [
                {"ranges": dict(zip(names, x.types, strict=False)), "calls": x.calls}
                | {"p50_s": x.wall / 1e9}
                for x in shapes.groups
            ],
        },
        "mean_batch_size": totals.batch_members / totals.batch_turns
        if totals.batch_turns
        else None,
        "masked_share": 1 - totals.computed_positions / totals.positions
        if totals.positions
        else None,
    }


def summarise_subject(subject: Subject) -> dict[str, Any]:
    """Return one function's findings, latency, critical path, regions and kernels."""
    critical_ns: Counter[int | None] = Counter()
    for span in subject.typical.path:
        critical_ns[span.kernel] += span.end - span.start
    kernels = [
        _summarise_kernel(kernel, critical_ns[index])
        for index, kernel in enumerate(subject.kernels)
    ]
    errors = [_misprediction_ns(kernel, subject.typical.wall) for kernel in subject.kernels]
    worst_first = sorted(range(len(errors)), key=errors.__getitem__, reverse=True)
    return {
        "findings": summarise_findings(subject),
        "file": subject.file,
        "function": subject.function,
        "workers": subject.workers,
        "calls": subject.calls,
        "failed": subject.failed,
        "measured_s": subject.typical.wall / 1e9,
        "predicted_s": _seconds(subject.predicted),
        "unprofiled_s": _seconds(subject.unprofiled),
        **_summarise_percentiles(subject.wall),
        **_summarise_call(subject, subject.typical),
        "slowest": subject.slowest and _summarise_call(subject, subject.slowest),
        "calibrated": subject.calibrated,
        "notes": list(subject.notes),
        **(summarise_totals(subject, subject.totals) if subject.totals else {}),
        "layers": [
            {"name": x.name, "kernels": len(x.kernels), "total_s": x.total / 1e9}
            for x in group_kernels(subject)
        ],
        "kernels": kernels,
        "mispredictions": [kernels[index] for index in worst_first if errors[index]],
    }


def summarise_record(record: Record) -> dict[str, Any]:
    """Return the summary of the first subject, with those of the rest under "others"."""
    first, *others = map(summarise_subject, record.subjects)
    return first | {"others": others, "skipped": record.skipped}


def summarise_comparison(before: Subject, after: Subject, by_name: bool) -> dict[str, Any]:
    """Return both subjects' summaries, and each kernel's time per call, largest change first.

    Kernels are matched by op id. With `by_name`, all those with one name are added up instead.
    """
    rows: dict[object, dict[str, Any]] = {}
    for side, subject in (("before_s", before), ("after_s", after)):
        for kernel in subject.kernels:
            key = kernel.name if by_name else (kernel.function, kernel.index)
            names = {"name": kernel.name, "location": "" if by_name else kernel.location}
            row = rows.setdefault(key, names | {"before_s": 0.0, "after_s": 0.0})
            # A median, so that one cold call does not look like a change.
            run_ns = kernel.each.p50 if kernel.measured is None else kernel.measured
            row[side] += run_ns * kernel.runs / 1e9
    summaries = [summarise_subject(subject) for subject in (before, after)]
    for summary in summaries:
        del summary["kernels"], summary["mispredictions"], summary["layers"]
        summary.pop("regions", None)
    changes = sorted(rows.values(), key=lambda row: -abs(row["after_s"] - row["before_s"]))
    return {"before": summaries[0], "after": summaries[1], "kernels": changes}
