"""The tables of regions, fallbacks and shapes, which the text report and the page both show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from mlrt.formatting import duration, plural, share, short_location

_MAX_SHAPE_COLUMNS = 2
_MAX_REASONS = 3


@attrs.frozen
class Table:
    """A table's text. `align` is as for `formatting.table`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    omitted: int = 0
    notes: Sequence[str] = ()


def tables_of(summary: Mapping[str, Any], max_rows: int) -> Iterator[Table]:
    """Yield the tables that have something to show, from a subject's JSON summary."""
    if summary.get("fallbacks"):
        yield _fallbacks(summary, max_rows)
    if summary.get("regions"):
        yield _regions(summary, max_rows)
    if "shapes" in summary and summary["shapes"]["groups"]:
        yield _shapes(summary["shapes"], max_rows)


def _fallbacks(summary: Mapping[str, Any], max_rows: int) -> Table:
    fallbacks = summary["fallbacks"]
    rows = [
        (
            x["kind"],
            short_location(x["location"]),
            x["cause"],
            f"{x['count']:,}",
            share(x["critical_s"], summary["mean_s"]),
        )
        for x in fallbacks[:max_rows]
    ]
    header = ("of", "where", "cause", "times", "critical")
    return Table("Fallbacks taken", header, rows, "lplrr", len(fallbacks) - max_rows)


def _describe_ops(names: Sequence[str]) -> str:
    if len(names) <= 2:
        return ", ".join(names)
    commonest = ", ".join(name for name, _ in Counter(names).most_common(2))
    return f"{len(names):,} ops: {commonest}, ..."


def _regions(summary: Mapping[str, Any], max_rows: int) -> Table:
    regions = summary["regions"]
    rows = [
        (
            str(number),
            x["backend"],
            _describe_ops(x["ops"]),
            short_location(x["location"]),
            duration(x["total_s"] * 1e9),
            share(x["critical_s"], summary["mean_s"]),
        )
        for number, x in enumerate(regions[:max_rows], 1)
    ]
    numbers: dict[str, list[str]] = {}
    for number, region in enumerate(regions[:max_rows], 1):
        if region["reason"] and region["backend"] == "numpy":
            numbers.setdefault(region["reason"], []).append(f"#{number}")
    notes = [f"{', '.join(which)}: {reason}." for reason, which in numbers.items()][:_MAX_REASONS]
    if summary["masked_share"] is not None:
        notes.append(f"Masks let it skip {summary['masked_share']:.0%} of the positions.")
    header = ("#", "ran in", "kernels", "from", "time", "critical")
    title = "Regions, for an average call"
    return Table(title, header, rows, "rllprr", len(regions) - max_rows, notes)


def _shapes(shapes: Mapping[str, Any], max_rows: int) -> Table:
    names = list(shapes["ranges"])
    shown, others = names[:_MAX_SHAPE_COLUMNS], names[_MAX_SHAPE_COLUMNS:]
    rows = [
        (
            *(x["ranges"].get(name, "-") for name in shown),
            f"{x['calls']:,}",
            duration(x["p50_s"] * 1e9),
        )
        for x in shapes["groups"]
    ]
    notes = [f"Also {name}: {shapes['ranges'][name]}." for name in others[:max_rows]]
    title = f"Latency by size, over {plural(shapes['distinct'], 'different shape')}"
    return Table(title, (*shown, "calls", "median"), rows, "l" * len(shown) + "rr", notes=notes)
