"""The tables that `mlrt calibrate`, `cost`, `profile` and `compare` print.

Each report is made from the summary that its command prints with `--json`, so the two agree.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from mlrt import formatting
from mlrt.formatting import amount, paragraph, plural, section, share, short_location, size, table
from mlrt.profiler import detail_tables
from mlrt.profiler.records import BASIC_PARTS, PARTS

Summary: TypeAlias = Mapping[str, Any]  # A JSON object. Its times are in seconds.
# The most rows in a table, and in a minor one, so that a report fits on about one screen.
_MAX_ROWS = 12
_MAX_MINOR_ROWS = 6
_PART_LABELS = {f"{part}_s": label for part, label in PARTS.items()} | {
    "unrecorded_s": "not recorded"
}


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else formatting.duration(seconds * 1e9)


def _runs(count: float) -> str:
    return amount(count) if count >= 10 or count == int(count) else f"{count:.1f}"


def _change(before: float | None, after: float | None) -> str:
    """Format the change from `before` to `after` as a percentage, or as a factor if it is large."""
    if not before or after is None:
        return "-"
    return f"{after / before - 1:+.0%}" if after < 10 * before else f"{after / before:,.0f}x"


def _inputs(inputs: Mapping[str, str]) -> list[str]:
    items = [f"{name} {type}" for name, type in list(inputs.items())[:_MAX_ROWS]]
    if len(inputs) > _MAX_ROWS:
        items.append("...")
    return paragraph(f"Inputs: {', '.join(items) or 'none'}")


def _name_and_location(kernel: Summary) -> tuple[str, str]:
    return kernel["name"], short_location(kernel["location"])


def _totals_by_name(kernels: Sequence[Summary], *columns: str) -> list[tuple[str, Counter[str]]]:
    """Sum `columns` over the kernels of each name, and sort by the first column, largest first."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for kernel in kernels:
        totals[kernel["name"]].update({column: kernel[column] for column in columns})
    return sorted(totals.items(), key=lambda pair: -pair[1][columns[0]])


def _breakdown_section(title: str, breakdowns: Mapping[str, Summary]) -> list[str]:
    """Tabulate critical paths side by side. `breakdowns` has each by the heading of its column."""
    parts = [
        part
        for part in _PART_LABELS
        if part.removesuffix("_s") in BASIC_PARTS or any(x.get(part) for x in breakdowns.values())
    ]
    header, footer = [""], ["wall time"]
    rows = {part: [_PART_LABELS[part]] for part in parts}
    for heading, times in breakdowns.items():
        wall = sum(times.values())
        header += [heading, ""]
        for part, row in rows.items():
            row += [_time(times.get(part, 0)), share(times.get(part, 0), wall)]
        footer += [_time(wall), ""]
    align = "l" + "rr" * len(breakdowns)
    return section(title, table(header if any(header) else [], [*rows.values(), footer], align))


def format_calibration(summary: Summary) -> str:
    rows = [
        (name.replace("_", " "), _time(seconds)) for name, seconds in summary["times_s"].items()
    ]
    rows.append(("memory bandwidth", f"{size(summary['bytes_per_s'])}/s"))
    rows += [(name, f"{amount(rate)}flop/s") for name, rate in summary["flops_per_s"].items()]
    measured = (
        f"{summary['samples']:,} samples of {summary['kernels']} kernels, on {summary['cpu']}"
    )
    saved = f"Saved to {formatting.one_line(summary['path'])}"
    return "\n".join([*paragraph(measured), "", *table([], rows, "lr"), "", saved])


def format_estimate(summary: Summary) -> str:
    workers, predicted = plural(summary["workers"], "worker"), _time(summary["predicted_s"])
    lines = paragraph(f"@{summary['function']} on {workers}: {predicted} predicted")
    lines += [*_inputs(summary["inputs"]), *paragraph(summary["note"]), ""]
    lines += _estimate_totals(summary)
    lines += _breakdown_section("Where the time would go", {"": summary["split"]})
    lines += _estimate_kernel_sections(summary)
    lines += _estimate_stream_section(summary["streams"])
    return "\n".join(lines + _assumptions(summary))


def _estimate_totals(summary: Summary) -> list[str]:
    rows = [("total work", _time(summary["work_s"]), "of kernels, on one worker")]
    if summary["waiting_s"]:
        rows.append(("waiting", _time(summary["waiting_s"]), "for I/O, in all"))
    rows += [
        ("critical path", _time(summary["critical_path_s"]), "its longest chain of kernels"),
        ("parallelism", f"{summary['parallelism']:.2f}", "all of them over that chain"),
        (
            "peak memory",
            size(summary["peak_bytes"]),
            f"and {size(summary['constant_bytes'])} constant",
        ),
    ]
    return table([], rows, "lrl")


def _estimate_kernel_sections(summary: Summary) -> list[str]:
    kernels, total_s = summary["kernels"], summary["work_s"] + summary["waiting_s"]
    by_name = _totals_by_name(kernels, "cost_s", "runs", "flops", "bytes", "critical_s")
    rows = [
        (
            name,
            _runs(totals["runs"]),
            _time(totals["cost_s"]),
            share(totals["cost_s"], total_s),
            _time(totals["critical_s"]),
            amount(totals["flops"]),
            size(totals["bytes"]),
        )
        for name, totals in by_name[:_MAX_ROWS]
    ]
    header = ("kernel", "runs", "cost", "share", "critical", "flops", "traffic")
    lines = section("By kernel", table(header, rows, "lrrrrrr"), len(by_name) - _MAX_ROWS)
    costliest = [
        (*_name_and_location(kernel), _runs(kernel["runs"]), _time(kernel["cost_s"]))
        for kernel in kernels[:_MAX_MINOR_ROWS]
    ]
    return lines + section(
        "Costliest", table(("kernel", "where", "runs", "cost"), costliest, "lprr")
    )


def _estimate_stream_section(streams: Sequence[Summary]) -> list[str]:
    longest = sorted(streams, key=lambda stream: -stream["compute_s"] - stream["waiting_s"])
    rows = [
        (
            f"@{stream['function']}",
            _runs(stream["runs"]),
            _time(stream["compute_s"]),
            _time(stream["waiting_s"]),
        )
        for stream in longest[:_MAX_ROWS]
    ]
    lines = table(("function", "runs", "compute", "waiting"), rows, "lrrr")
    return section("By stream and function", lines, len(streams) - _MAX_ROWS)


def _assumptions(summary: Summary) -> list[str]:
    """Return the section that lists an estimate's assumptions.

    Assumptions that an option can override come first. Those that differ only in their location are
    merged.
    """
    locations_of: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    ordered = sorted(summary["assumptions"], key=lambda item: item["option"] or "", reverse=True)
    for assumption in ordered:
        key = assumption["name"], assumption["what"], assumption["option"]
        locations_of[key].append(short_location(assumption["location"]))
    sentences = [f"Unknown sizes of {name} are 1 (--shape)" for name in summary["assumed_inputs"]]
    for (name, claim, option), locations in locations_of.items():
        others = f" and {len(locations) - 1} more" if len(locations) > 1 else ""
        override = f" (--{option})" if option else ""
        sentences.append(f"{name} at {locations[0]}{others} {claim}{override}")
    lines = [line for sentence in sentences[:_MAX_ROWS] for line in paragraph(sentence, "  ")]
    return section("Assumed", lines, len(sentences) - _MAX_ROWS) if sentences else []


def format_profile(summary: Summary) -> str:
    blocks = ["\n".join(_subject(subject)) for subject in (summary, *summary["others"])]
    if summary["skipped"]:
        blocks.append(f"The profile was full, and left out {plural(summary['skipped'], 'call')}.")
    return f"\n\n{'-' * formatting.WIDTH}\n".join(blocks)


def _heading(summary: Summary) -> str:
    failed = f" ({summary['failed']:,} failed)" if summary["failed"] else ""
    calls = f"{plural(summary['calls'], 'call')}{failed} on {plural(summary['workers'], 'worker')}"
    return f"{summary['file']} @{summary['function']}: {calls}".strip()


def _subject(summary: Summary) -> list[str]:
    """Return the report of one function's calls."""
    lines = paragraph(_heading(summary)) + _findings(summary) + [""] + _inputs(summary["inputs"])
    lines += [line for note in summary["notes"] for line in paragraph(note)] + [""]
    lines += _latency_table(summary)
    breakdowns = {"median": summary["split"]}
    if summary["slowest"]:
        breakdowns["slowest"] = summary["slowest"]["split"]
        if "mean_split" in summary:
            breakdowns["mean"] = summary["mean_split"]
    lines += _breakdown_section("Critical path", breakdowns)
    for detail in detail_tables.tables_of(summary, _MAX_MINOR_ROWS):
        rows = table(detail.header, detail.rows, detail.align)
        lines += section(detail.title, rows, detail.omitted)
        lines += [line for note in detail.notes for line in paragraph(note, "  ")]
    lines += _layer_section(summary["layers"])
    if summary["kernels"]:  # Calls may have failed before their first.
        lines += _per_call_section(summary) + _per_run_sections(summary)
    return lines


def _findings(summary: Summary) -> list[str]:
    lines, advised = [], set()
    for finding in summary["findings"]:
        text = paragraph(f"{' ' * 4}{finding['text']}", " " * 4)  # It hangs by eight columns.
        lines += [f"  {finding['share']:4.0%}{text[0][6:]}", *text[1:]]
        if finding["advice"] not in advised:
            advised.add(finding["advice"])
            lines += paragraph(f"{' ' * 4}Try: {finding['advice']}", " " * 4)
    return section("Findings, by their share of the latency", lines) if lines else []


def _layer_section(layers: Sequence[Summary]) -> list[str]:
    """Tabulate the layers or source lines, if they say more than the kernels do."""
    if len(layers) < 2 or all(layer["kernels"] == 1 for layer in layers):
        return []
    total_s = sum(layer["total_s"] for layer in layers)
    rows = [
        (
            layer["name"],
            amount(layer["kernels"]),
            _time(layer["total_s"]),
            share(layer["total_s"], total_s),
        )
        for layer in layers[:_MAX_MINOR_ROWS]
    ]
    lines = table(("where", "kernels", "time", "share"), rows, "prrr")
    return section("By layer or line, for an average call", lines, len(layers) - _MAX_MINOR_ROWS)


def _latency_table(summary: Summary) -> list[str]:
    keys = {"predicted": "predicted_s", "median": "measured_s"}
    keys |= {"p90": "p90_s", "p99": "p99_s", "max": "max_s"}
    if summary["unprofiled_s"]:
        keys["unprofiled"] = "unprofiled_s"
    cells = [*(_time(summary[key]) for key in keys.values()), size(summary["peak_bytes"])]
    return table([*keys, "peak memory"], [cells], "r" * len(cells))


def _per_call_section(summary: Summary) -> list[str]:
    """Tabulate the time of all the runs in one call, for each kernel name."""
    per_call = [
        kernel | {key: (kernel[key] or 0) * kernel["runs"] for key in ("measured_s", "predicted_s")}
        for kernel in summary["kernels"]
    ]
    by_name = _totals_by_name(per_call, "measured_s", "runs", "predicted_s", "critical_s")
    rows = [
        (
            name,
            _runs(totals["runs"]),
            _time(totals["predicted_s"] or None),
            _time(totals["measured_s"]),
            share(totals["critical_s"], summary["measured_s"]),
        )
        for name, totals in by_name[:_MAX_ROWS]
    ]
    lines = table(("kernel", "runs", "predicted", "measured", "critical"), rows, "lrrrr")
    return section("By kernel, for one call", lines, len(by_name) - _MAX_ROWS)


def _per_run_sections(summary: Summary) -> list[str]:
    """Tabulate the time of one run of the costliest kernels, and of the worst predicted."""
    kernels, header = summary["kernels"], ("kernel", "where", "predicted", "measured")

    def cells(kernel: Summary) -> tuple[str, ...]:
        return (
            *_name_and_location(kernel),
            _time(kernel["predicted_s"]),
            _time(kernel["measured_s"]),
        )

    rows = [(*cells(kernel), _time(kernel["p99_s"])) for kernel in kernels[:_MAX_ROWS]]
    costliest = table((*header, "p99"), rows, "lprrr")
    lines = section("Costliest, for one run", costliest, len(kernels) - _MAX_ROWS)
    mispredicted = [
        (*cells(kernel), _change(kernel["predicted_s"], kernel["measured_s"]))
        for kernel in summary["mispredictions"][:_MAX_MINOR_ROWS]
    ]
    if mispredicted:
        lines += section("Worst mispredictions", table((*header, "by"), mispredicted, "lprrr"))
    return lines


def format_comparison(summary: Summary) -> str:
    before, after = summary["before"], summary["after"]
    lines = paragraph(f"Before: {_heading(before)}") + paragraph(f"After: {_heading(after)}")
    if before["inputs"] != after["inputs"]:
        lines += paragraph("The median calls' inputs differ in shape.")

    def cells(old: float, new: float) -> tuple[str, ...]:
        return _time(old), _time(new), _change(old, new)

    header = ("before", "after", "change")
    wall = [
        (percentile, *cells(before[f"{percentile}_s"], after[f"{percentile}_s"]))
        for percentile in ("p50", "p90", "p99")
    ]
    old, new = before["peak_bytes"], after["peak_bytes"]
    memory = ("peak memory", size(old), size(new), _change(old, new))
    lines += ["", *table(("", *header), [*wall, memory], "lrrr")]
    lines += _breakdown_section(
        "Critical path", {"before": before["split"], "after": after["split"]}
    )
    rows = [
        (*_name_and_location(kernel), *cells(kernel["before_s"], kernel["after_s"]))
        for kernel in summary["kernels"][:_MAX_ROWS]
    ]
    if any(row[1] for row in rows):
        changed = table(("kernel", "where", *header), rows, "lprrr")
    else:
        changed = table(("kernel", *header), [(row[0], *row[2:]) for row in rows], "lrrr")
    return "\n".join(
        lines + section("Largest changes", changed, len(summary["kernels"]) - _MAX_ROWS)
    )
