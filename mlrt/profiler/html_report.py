"""Renders a profile as one self-contained HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlrt.formatting import duration, plural, share
from mlrt.profiler import detail_tables, html_tables, json_summary, svg_charts
from mlrt.profiler.kernel_groups import Group, group_kernels
from mlrt.profiler.records import PARTS, Call, Record, Subject
from mlrt.profiler.svg_charts import Markup, element

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MAX_DETAIL_ROWS = 200
_MAX_INPUTS = 8
_MIN_PART_SHARE = 0.005  # A smaller part of a critical path would read as 0%.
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
    summary, groups = json_summary.summarise_subject(subject), group_kernels(subject)
    calls = plural(subject.calls, "call")
    if subject.failed:
        calls += f" ({subject.failed} failed)"
    yield element("h1", subject.title)
    yield element("p", f"{calls} on {plural(subject.workers, 'worker')}.", class_="quiet")
    yield from _findings(summary["findings"])
    figures = {"median": subject.typical.wall, "predicted": subject.predicted}
    figures |= {"p90": subject.wall.p90, "p99": subject.wall.p99}
    if subject.unprofiled:
        figures["unprofiled"] = subject.unprofiled
    tiles = (element("div", element("b", _time(ns)), name) for name, ns in figures.items())
    yield element("div", tiles, class_="figures")
    yield element("p", _with_code(" ".join(subject.notes)), class_="quiet")
    if subject.slowest is not None and "mean_split" in summary:
        yield element("h2", "Critical path of all calls, on average")
        yield from _critical_path_bar(summary["mean_split"])
    yield element("h2", f"The median call: {duration(subject.typical.wall)}")
    yield element("div", _call_section(subject, subject.typical, groups, f"median{number}"))
    if subject.slowest is not None:
        heading = element("summary", f"The slowest call: {duration(subject.slowest.wall)}")
        charts = _call_section(subject, subject.slowest, groups, f"slowest{number}")
        yield element("details", heading, charts, class_="slowest")
    for table in detail_tables.tables_of(summary, _MAX_DETAIL_ROWS):
        yield from html_tables.detail_table(table)
    yield from html_tables.kernel_sections(subject, groups)


def _with_code(text: str) -> list[str]:
    """Return the pieces of `text`, with those between backticks marked as code."""
    pieces = re.split(r"`([^`]+)`", text)
    return [element("code", x) if index % 2 else x for index, x in enumerate(pieces)]


def _findings(findings: Sequence[Mapping[str, Any]]) -> Iterator[Markup]:
    items = [
        element(
            "li",
            element("b", f"{finding['share']:.0%}"),
            element("p", _with_code(finding["text"])),
            element("p", _with_code(f"Try: {finding['advice']}"), class_="quiet"),
        )
        for finding in findings
    ]
    if items:
        yield element("h2", "Findings, by their share of the latency")
        yield element("ol", items, class_="findings")


def _call_section(
    subject: Subject, call: Call, groups: Sequence[Group], zoom_group: str
) -> Iterator[Markup]:
    """Yield the charts of one call. `zoom_group` must be unique in the page."""
    inputs = [f"{name} {type}" for name, type in call.inputs[:_MAX_INPUTS]]
    if len(call.inputs) > _MAX_INPUTS:
        inputs.append(f"and {len(call.inputs) - _MAX_INPUTS:,} more")
    yield element("p", f"Inputs: {', '.join(inputs) or 'none'}.", class_="quiet")
    yield from _critical_path_bar(json_summary.call_breakdown(subject, call))
    heading = element("h3", "Timeline and memory", _zoom_buttons(zoom_group))
    yield element("div", heading, svg_charts.timeline(subject, call, groups), class_="zoomed")
    yield svg_charts.legend(call)
    if len(call.streams) > 1:
        note = (
            "Dashed arrows start a stream, and solid ones carry a value. The critical path is red."
        )
        if len(call.streams) > svg_charts.MAX_STREAMS:
            note += f" Of {len(call.streams):,} streams, {svg_charts.MAX_STREAMS} are drawn."
        yield element("h3", "Streams")
        yield element("p", note, class_="quiet")
        yield svg_charts.stream_graph(call)


def _critical_path_bar(breakdown: Mapping[str, float]) -> Iterator[Markup]:
    """Yield a bar that is divided as a critical path is, and its legend, the largest part first."""
    bars, legend, wall_s = [], [], sum(breakdown.values())
    for key, seconds in sorted(breakdown.items(), key=lambda item: -item[1]):
        part, ns = key.removesuffix("_s"), seconds * 1e9
        if ns and seconds >= wall_s * _MIN_PART_SHARE:
            label = f"{PARTS.get(part, 'not recorded')} {duration(ns)} ({share(seconds, wall_s)})"
            bars.append(element("div", class_=part, style=f"flex:{ns:.0f}", title=label))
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
