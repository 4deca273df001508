"""Renders a profile as one self-contained HTML page, which loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from mlrt.formatting import duration, plural, share, short_location
from mlrt.profiler import json_summary, svg_charts
from mlrt.profiler.records import PARTS, Call, Record, Subject
from mlrt.profiler.svg_charts import Markup, element

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MAX_KERNEL_ROWS = 500
_ZOOMS = (1, 4, 16, 64)  # page.css has a rule for each.


def render(record: Record) -> str:
    head = element(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'),
        element("title", f"Profile of {record.subjects[0].title}"),
        element("style", Markup(Path(__file__).with_name("page.css").read_text("utf-8"))),
    )
    sections = (
        element("section", _subject_section(subject, number))
        for number, subject in enumerate(record.subjects)
    )
    return f"<!doctype html>\n{element('html', head, element('body', sections), lang='en')}\n"


def _time(ns: float | None) -> str:
    return "-" if ns is None else duration(ns)


def _subject_section(subject: Subject, number: int) -> Iterator[Markup]:
    calls = plural(subject.calls, "call")
    if subject.failed:
        calls += f" ({subject.failed} failed)"
    inputs = ", ".join(f"{name} {type}" for name, type in subject.typical.inputs) or "none"
    sentences = [
        f"{calls} on {plural(subject.workers, 'worker')}.",
        f"Inputs: {inputs}.",
        *subject.notes,
    ]
    figures = {"median": subject.typical.wall, "predicted": subject.predicted}
    figures |= {"p90": subject.wall.p90, "p99": subject.wall.p99}
    yield element("h1", subject.title)
    yield element("p", " ".join(sentences), class_="quiet")
    tiles = (element("div", element("b", _time(ns)), name) for name, ns in figures.items())
    yield element("div", tiles, class_="figures")
    yield element("div", _call_section(subject, subject.typical, f"median{number}"))
    if subject.slowest is not None:
        summary = element("summary", f"The slowest call: {duration(subject.slowest.wall)}")
        yield element(
            "details", summary, _call_section(subject, subject.slowest, f"slowest{number}")
        )
    yield element("h2", "Kernels")
    yield _kernel_table(subject)


def _call_section(subject: Subject, call: Call, zoom_group: str) -> Iterator[Markup]:
    """Yield the charts of one call. `zoom_group` must be unique in the page."""
    yield element("h2", "Critical path")
    yield from _critical_path_bar(call)
    heading = element("h2", "Timeline and memory", _zoom_buttons(zoom_group))
    yield element("div", heading, svg_charts.timeline(subject, call), class_="zoomed")
    yield svg_charts.legend()
    yield element("h2", "Streams")
    note = "Dashed arrows start a stream, and solid ones carry a value. The critical path is red."
    if len(call.streams) > svg_charts.MAX_STREAMS:
        note += f" Of {len(call.streams):,} streams, {svg_charts.MAX_STREAMS} are drawn."
    yield element("p", note, class_="quiet")
    yield svg_charts.stream_graph(call)


def _critical_path_bar(call: Call) -> Iterator[Markup]:
    """Yield a bar that is divided as the critical path is, and its legend."""
    bars, legend = [], []
    for key, seconds in json_summary.call_breakdown(call).items():
        part, ns = key.removesuffix("_s"), seconds * 1e9
        if ns:
            bars.append(element("div", class_=part, style=f"flex:{ns:.0f}"))
            label = f"{PARTS.get(part, part)} {duration(ns)} ({share(ns, call.wall)})"
            legend.append(element("span", element("b", class_=part), label))
    yield element("div", bars, class_="split")
    yield element("p", legend, class_="legend")


def _zoom_buttons(group: str) -> Markup:
    """Return radio buttons, which the style sheet turns into zoom levels without a script."""
    buttons = []
    for zoom in _ZOOMS:
        checked = " checked" if zoom == 1 else ""
        button = Markup(f'<input type="radio" name="{group}" value="{zoom}"{checked}>')
        buttons.append(element("label", button, f"{zoom}\N{MULTIPLICATION SIGN}"))
    return element("span", "zoom", buttons, class_="zoom")


def _kernel_table(subject: Subject) -> Markup:
    header = ("kernel", "where", "runs", "in all", "predicted", "measured", "p90", "p99")
    rows = [
        (
            kernel.name,
            short_location(kernel.location),
            f"{kernel.runs:g}",
            *map(
                _time,
                (kernel.total, kernel.predicted, kernel.measured, kernel.each.p90, kernel.each.p99),
            ),
        )
        for kernel in subject.kernels[:_MAX_KERNEL_ROWS]
    ]
    if (omitted := len(subject.kernels) - _MAX_KERNEL_ROWS) > 0:
        rows.append((f"and {omitted:,} more",))
    lines = (element("tr", (element("td", cell) for cell in row)) for row in rows)
    return element("table", element("tr", (element("th", cell) for cell in header)), lines)
