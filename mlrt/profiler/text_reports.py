"""The tables that the commands print, each made from that command's JSON."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from mlrt import formatting
from mlrt.formatting import amount, paragraph, plural, section, share, short_location, size, table
from mlrt.profiler.records import PARTS

Facts: TypeAlias = Mapping[str, Any]
_ROWS = 12
_FEW = 6
_PARTS = {f"{part}_s": words for part, words in PARTS.items()} | {"unrecorded_s": "not recorded"}


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else formatting.duration(seconds * 1e9)


def _runs(count: float) -> str:
    return amount(count) if count >= 10 or count == int(count) else f"{count:.1f}"


def _change(before: float | None, after: float | None) -> str:
    if not before or after is None:
        return "-"
    return f"{after / before - 1:+.0%}" if after < 10 * before else f"{after / before:,.0f}x"


def _inputs(inputs: Mapping[str, str]) -> list[str]:
    shown = [f"{name} {type}" for name, type in list(inputs.items())[:_ROWS]]
    return paragraph(f"Inputs: {', '.join(shown + ['...'] * (len(inputs) > _ROWS)) or 'none'}")


def _by_name(kernels: Sequence[Facts], *columns: str) -> list[tuple[str, Counter[str]]]:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for kernel in kernels:
        totals[kernel["name"]].update({column: kernel[column] for column in columns})
    return sorted(totals.items(), key=lambda pair: -pair[1][columns[0]])


def _split(title: str, calls: Mapping[str, Facts]) -> list[str]:
    """`calls` has each call's split, by the heading of its column."""
    walls = [sum(split.values()) for split in calls.values()]
    rows = [
        [words]
        + [
            cell
            for split, wall in zip(calls.values(), walls, strict=True)
            for cell in (_time(split.get(part, 0)), share(split.get(part, 0), wall))
        ]
        for part, words in _PARTS.items()
        if any(part in split for split in calls.values())
    ]
    rows.append(["wall time", *(cell for wall in walls for cell in (_time(wall), ""))])
    header = ["", *(cell for name in calls for cell in (name, ""))] if calls.keys() != {""} else []
    return section(title, table(header, rows, "l" + "rr" * len(calls)))


def format_calibration(facts: Facts) -> str:
    rows = [(name.replace("_", " "), _time(seconds)) for name, seconds in facts["times_s"].items()]
    rows.append(("memory bandwidth", f"{size(facts['bytes_per_s'])}/s"))
    rows += [(name, f"{amount(rate)}flop/s") for name, rate in facts["flops_per_s"].items()]
    measured = f"{facts['samples']:,} samples of {facts['kernels']} kernels, on {facts['cpu']}"
    saved = f"Saved to {formatting.one_line(facts['path'])}"
    return "\n".join([*paragraph(measured), "", *table([], rows, "lr"), "", saved])


def format_estimate(facts: Facts) -> str:
    workers, kernels = plural(facts["workers"], "worker"), facts["kernels"]
    lines = paragraph(f"@{facts['function']} on {workers}: {_time(facts['predicted_s'])} predicted")
    lines += _inputs(facts["inputs"]) + paragraph(facts["note"]) + [""]
    waiting = [("waiting", _time(facts["waiting_s"]), "for I/O, in all")] * bool(facts["waiting_s"])
    summary = [
        ("total work", _time(facts["work_s"]), "of kernels, on one worker"),
        *waiting,
        ("critical path", _time(facts["critical_path_s"]), "its longest chain of kernels"),
        ("parallelism", f"{facts['parallelism']:.2f}", "all of them over that chain"),
        ("peak memory", size(facts["peak_bytes"]), f"and {size(facts['constant_bytes'])} constant"),
    ]
    lines += table([], summary, "lrl")
    lines += _split("Where the time would go", {"": facts["split"]})
    whole = facts["work_s"] + facts["waiting_s"]
    named = _by_name(kernels, "cost_s", "runs", "flops", "bytes", "critical_s")
    rows = [
        (
            name,
            _runs(k["runs"]),
            _time(k["cost_s"]),
            share(k["cost_s"], whole),
            _time(k["critical_s"]),
            amount(k["flops"]),
            size(k["bytes"]),
        )
        for name, k in named[:_ROWS]
    ]
    header = ("kernel", "runs", "cost", "share", "critical", "flops", "traffic")
    lines += section("By kernel", table(header, rows, "lrrrrrr"), len(named) - _ROWS)
    costliest = [
        (k["name"], short_location(k["location"]), _runs(k["runs"]), _time(k["cost_s"]))
        for k in kernels[:_FEW]
    ]
    lines += section("Costliest", table(("kernel", "where", "runs", "cost"), costliest, "lprr"))
    streams = sorted(facts["streams"], key=lambda s: -s["compute_s"] - s["waiting_s"])
    functions = [
        (f"@{s['function']}", _runs(s["runs"]), _time(s["compute_s"]), _time(s["waiting_s"]))
        for s in streams[:_ROWS]
    ]
    by_stream = table(("function", "runs", "compute", "waiting"), functions, "lrrr")
    lines += section("By stream and function", by_stream, len(streams) - _ROWS)
    return "\n".join(lines + _assumptions(facts))


def _assumptions(facts: Facts) -> list[str]:
    """Those that can be overridden come first, and repeats are counted."""
    places: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for each in sorted(facts["assumptions"], key=lambda each: each["option"] or "", reverse=True):
        places[each["name"], each["what"], each["option"]].append(short_location(each["location"]))
    sentences = [f"Unknown sizes of {name} are 1 (--shape)" for name in facts["assumed_inputs"]]
    for (name, what, option), where in places.items():
        others = f" and {len(where) - 1} more" * (len(where) > 1)
        sentences.append(f"{name} at {where[0]}{others} {what}" + f" (--{option})" * bool(option))
    lines = [line for sentence in sentences[:_ROWS] for line in paragraph(sentence, "  ")]
    return section("Assumed", lines, len(sentences) - _ROWS) if sentences else []


def format_profile(facts: Facts) -> str:
    blocks = ["\n".join(_subject(subject)) for subject in (facts, *facts["others"])]
    if facts["skipped"]:
        blocks.append(f"The profile was full, and left out {plural(facts['skipped'], 'call')}.")
    return f"\n\n{'-' * formatting.WIDTH}\n".join(blocks)


def _heading(facts: Facts) -> str:
    failed = f" ({facts['failed']:,} failed)" * bool(facts["failed"])
    calls = f"{plural(facts['calls'], 'call')}{failed} on {plural(facts['workers'], 'worker')}"
    return f"{facts['file']} @{facts['function']}: {calls}".strip()


def _subject(facts: Facts) -> list[str]:
    lines = paragraph(_heading(facts)) + _inputs(facts["inputs"])
    lines += [line for note in facts["notes"] for line in paragraph(note)] + [""]
    columns = {"predicted": "predicted_s", "median": "measured_s", "p90": "p90_s", "p99": "p99_s"}
    columns |= {"max": "max_s"} | ({"unprofiled": "unprofiled_s"} if facts["unprofiled_s"] else {})
    cells = [*(_time(facts[key]) for key in columns.values()), size(facts["peak_bytes"])]
    lines += table([*columns, "peak memory"], [cells], "r" * len(cells))
    slowest = {"slowest": facts["slowest"]["split"]} if facts["slowest"] else {}
    lines += _split("Critical path", {"median": facts["split"]} | slowest)
    kernels = facts["kernels"]
    typical = [
        k | {key: (k[key] or 0) * k["runs"] for key in ("measured_s", "predicted_s")}
        for k in kernels
    ]
    named = _by_name(typical, "measured_s", "runs", "predicted_s", "critical_s")
    rows = [
        (
            name,
            _runs(k["runs"]),
            _time(k["predicted_s"] or None),
            _time(k["measured_s"]),
            share(k["critical_s"], facts["measured_s"]),
        )
        for name, k in named[:_ROWS]
    ]
    by_kernel = table(("kernel", "runs", "predicted", "measured", "critical"), rows, "lrrrr")
    lines += section("By kernel, for one call", by_kernel, len(named) - _ROWS)
    header = ("kernel", "where", "predicted", "measured")

    def row(k: Facts) -> tuple[str, ...]:
        return (
            k["name"],
            short_location(k["location"]),
            _time(k["predicted_s"]),
            _time(k["measured_s"]),
        )

    costliest = [(*row(k), _time(k["p99_s"])) for k in kernels[:_ROWS]]
    each = table((*header, "p99"), costliest, "lprrr")
    lines += section("Costliest, for one run", each, len(kernels) - _ROWS)
    wrong = [(*row(k), _change(k["predicted_s"], k["measured_s"])) for k in facts["mispredictions"]]
    if wrong:
        lines += section("Worst mispredictions", table((*header, "by"), wrong[:_FEW], "lprrr"))
    return lines


def format_comparison(facts: Facts) -> str:
    before, after = facts["before"], facts["after"]
    lines = paragraph(f"Before: {_heading(before)}") + paragraph(f"After: {_heading(after)}")
    if before["inputs"] != after["inputs"]:
        lines += paragraph("The median calls' inputs differ in shape.")

    def cells(old: float, new: float) -> tuple[str, ...]:
        return _time(old), _time(new), _change(old, new)

    header = ("before", "after", "change")
    wall = [(p, *cells(before[f"{p}_s"], after[f"{p}_s"])) for p in ("p50", "p90", "p99")]
    old, new = before["peak_bytes"], after["peak_bytes"]
    memory = ("peak memory", size(old), size(new), _change(old, new))
    lines += ["", *table(("", *header), [*wall, memory], "lrrr")]
    lines += _split("Critical path", {"before": before["split"], "after": after["split"]})
    rows = [
        (k["name"], short_location(k["location"]), *cells(k["before_s"], k["after_s"]))
        for k in facts["kernels"][:_ROWS]
    ]
    if any(row[1] for row in rows):
        changed = table(("kernel", "where", *header), rows, "lprrr")
    else:
        changed = table(("kernel", *header), [(row[0], *row[2:]) for row in rows], "lrrr")
    return "\n".join(lines + section("Largest changes", changed, len(facts["kernels"]) - _ROWS))
