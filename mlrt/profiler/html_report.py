"""A profile as one page, which loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from mlrt.formatting import duration, plural, share, short_location
from mlrt.profiler import json_summary, svg_charts
from mlrt.profiler.records import PARTS, Call, Record, Subject
from mlrt.profiler.svg_charts import Markup, element

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_KERNELS = 500
_ZOOMS = (1, 4, 16, 64)


def page(record: Record) -> str:
    head = element(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        element("title", f"Profile of {record.subjects[0].title}"),
        element("style", Markup(Path(__file__).with_name("page.css").read_text("utf-8"))),
    )
    sections = (element("section", _subject(s, n)) for n, s in enumerate(record.subjects))
    return f"<!doctype html>\n{element('html', head, element('body', sections), lang='en')}\n"


def _time(ns: float | None) -> str:
    return "-" if ns is None else duration(ns)


def _subject(subject: Subject, number: int) -> Iterator[Markup]:
    calls = plural(subject.calls, "call") + f" ({subject.failed} failed)" * bool(subject.failed)
    inputs = ", ".join(f"{name} {type}" for name, type in subject.typical.inputs) or "none"
    about = [
        f"{calls} on {plural(subject.workers, 'worker')}.",
        f"Inputs: {inputs}.",
        *subject.notes,
    ]
    figures = {"median": subject.typical.wall, "predicted": subject.predicted}
    figures |= {"p90": subject.wall.p90, "p99": subject.wall.p99}
    yield element("h1", subject.title)
    yield element("p", " ".join(about), class_="quiet")
    tiles = (element("div", element("b", _time(ns)), name) for name, ns in figures.items())
    yield element("div", tiles, class_="figures")
    yield element("div", _call(subject, subject.typical, f"median{number}"))
    if subject.slowest is not None:
        summary = element("summary", f"The slowest call: {duration(subject.slowest.wall)}")
        yield element("details", summary, _call(subject, subject.slowest, f"slowest{number}"))
    yield element("h2", "Kernels")
    yield _kernels(subject)


def _call(subject: Subject, call: Call, key: str) -> Iterator[Markup]:
    split = {
        name.removesuffix("_s"): seconds * 1e9 for name, seconds in json_summary.split(call).items()
    }
    parts = {part: f"{PARTS.get(part, part)} {duration(ns)}" for part, ns in split.items() if ns}
    bars = (element("div", class_=part, style=f"flex:{split[part]:.0f}") for part in parts)
    keys = (
        element("span", element("b", class_=part), f"{words} ({share(split[part], call.wall)})")
        for part, words in parts.items()
    )
    yield element("h2", "Critical path")
    yield element("div", bars, class_="split")
    yield element("p", keys, class_="legend")
    zooms = (
        element(
            "label",
            Markup(f'<input type="radio" name="{key}" value="{zoom}"{" checked" * (zoom == 1)}>'),
            f"{zoom}\N{MULTIPLICATION SIGN}",
        )
        for zoom in _ZOOMS
    )
    heading = element("h2", "Timeline and memory", element("span", "zoom", zooms, class_="zoom"))
    yield element("div", heading, svg_charts.timeline(subject, call), class_="zoomed")
    yield svg_charts.legend()
    yield element("h2", "Streams")
    note = "Dashed arrows start a stream, and solid ones carry a value. The critical path is red."
    if len(call.streams) > svg_charts.MOST_STREAMS:
        note += f" Of {len(call.streams):,} streams, {svg_charts.MOST_STREAMS} are drawn."
    yield element("p", note, class_="quiet")
    yield svg_charts.stream_graph(call)


def _kernels(subject: Subject) -> Markup:
    header = ("kernel", "where", "runs", "in all", "predicted", "measured", "p90", "p99")
    rows = [
        (
            k.name,
            short_location(k.location),
            f"{k.runs:g}",
            *map(_time, (k.total, k.predicted, k.measured, k.each.p90, k.each.p99)),
        )
        for k in subject.kernels[:_MOST_KERNELS]
    ]
    if (more := len(subject.kernels) - _MOST_KERNELS) > 0:
        rows.append((f"and {more:,} more",))
    lines = (element("tr", (element("td", cell) for cell in row)) for row in rows)
    return element("table", element("tr", (element("th", cell) for cell in header)), lines)
