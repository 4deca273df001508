"""The tables of the HTML report. Kernels are grouped, and what took little time is folded away."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from mlrt.formatting import duration, plural, share, short_location
from mlrt.profiler.detail_tables import Table
from mlrt.profiler.kernel_groups import Group
from mlrt.profiler.records import Kernel, Subject
from mlrt.profiler.svg_charts import Markup, element

Item = TypeVar("Item")

_MAX_SHOWN = 12  # Of groups, or of the rows of one table. The rest are folded,
_MIN_SHARE = 0.01  # and so are those with less than this share of the time.
_MAX_GROUPS = 300
_MAX_KERNELS = 3000  # The page lists only the most time-consuming ones. The JSON has them all.


def _time(ns: float | None) -> str:
    return "-" if ns is None else duration(ns)


def _table(
    header: Sequence[str], rows: Iterable[Sequence[str]], align: str, kind: str = ""
) -> Markup:
    def line(tag: str, cells: Sequence[str]) -> Markup:
        pairs = zip(cells, align, strict=True)
        return element("tr", (element(tag, cell, class_=letter) for cell, letter in pairs))

    table = element("table", line("th", header), (line("td", row) for row in rows), class_=kind)
    return element("div", table, class_="scrolls")


def detail_table(table: Table) -> Iterator[Markup]:
    yield element("h2", table.title)
    yield _table(table.header, table.rows[:_MAX_SHOWN], table.align)
    if rest := table.rows[_MAX_SHOWN:]:
        yield _folded(f"{len(rest):,} more", _table(table.header, rest, table.align))
    if table.omitted > 0:
        yield element("p", f"The JSON has {table.omitted:,} more.", class_="quiet")
    yield from (element("p", note, class_="quiet") for note in table.notes)


def _folded(label: str, *content: str | Iterable[str]) -> Markup:
    return element("details", element("summary", label), *content, class_="tail")


def _head_and_tail(
    items: Sequence[Item], times: Sequence[float]
) -> tuple[Sequence[Item], Sequence[Item]]:
    """Divide items, the most time-consuming first, into those to show and those to fold."""
    threshold = sum(times) * _MIN_SHARE
    count = max(1, sum(time >= threshold for time in times[:_MAX_SHOWN]))
    if len(items) - count < 3:  # Folding would save next to nothing.
        count = len(items)
    return items[:count], items[count:]


def _breakable(name: str) -> Markup:
    """Let a long name wrap between its parts."""
    parts = re.split(r"(?<=[+/])", name)
    return element("span", (x for part in parts for x in (part, Markup("<wbr>"))))


def _meter(part: float, whole: float) -> Markup:
    width = f"width:{100 * part / whole if whole else 0:.1f}%"
    return element("span", element("span", style=width), class_="meter")


def kernel_sections(subject: Subject, groups: Sequence[Group]) -> Iterator[Markup]:
    """Yield the kernels by where they come from and, if that says something else, by name."""
    kernels, whole = subject.kernels, sum(kernel.total for kernel in subject.kernels)
    if len(kernels) <= _MAX_SHOWN or len(groups) == 1:
        if kernels:
            yield element("h2", "Kernels, for an average call")
            yield from _kernel_tables(kernels[:_MAX_KERNELS], whole)
        return
    yield element("h2", "Kernels by layer or source line, for an average call")
    head, tail = _head_and_tail(groups, [group.total for group in groups])
    yield from (_group(subject, group, head[0].total, whole) for group in head)
    if tail:
        label = _tail_label(len(tail), sum(group.total for group in tail), whole)
        yield _folded(label, (_group(subject, x, head[0].total, whole) for x in tail[:_MAX_GROUPS]))
    yield element("h2", "Kernels by name")
    yield from _name_tables(kernels, whole)


def _tail_label(count: int, total: float, whole: float) -> str:
    return f"{count:,} more, which take {duration(total)} together ({share(total, whole)})"


def _group(subject: Subject, group: Group, largest: float, whole: float) -> Markup:
    """Return a row that opens to show the group's kernels."""
    listed = [subject.kernels[index] for index in group.kernels if index < _MAX_KERNELS]
    count = plural(len(group.kernels), "kernel")
    name = element("span", group.name, element("i", listed[0].name) if len(listed) == 1 else "")
    cells = (element("span", x) for x in (count, duration(group.total), share(group.total, whole)))
    summary = element("summary", name, _meter(group.total, largest), cells)
    return element("details", summary, _kernel_tables(listed, whole, group.scope), class_="group")


def _kernel_tables(kernels: Sequence[Kernel], whole: float, scope: str = "") -> Iterator[Markup]:
    """Yield a table of the main kernels, and one of the rest. Nodes' names omit `scope`."""
    header = ("kernel", "where", "runs", "in all", "share", "one run", "predicted", "p99")

    def row(kernel: Kernel) -> tuple[str, ...]:
        where = short_location(kernel.location)
        if scope and where != kernel.location:
            where = where.lstrip("/").removeprefix(f"{scope}/")
        totals = f"{round(kernel.runs, 1):,g}", duration(kernel.total), share(kernel.total, whole)
        one_run = kernel.each.p50 if kernel.measured is None else kernel.measured
        times = map(_time, (one_run, kernel.predicted, kernel.each.p99))
        return _breakable(kernel.name), _breakable(where), *totals, *times

    head, tail = _head_and_tail(kernels, [kernel.total for kernel in kernels])
    yield _table(header, map(row, head), "lprrrrrr", "kernels")
    if tail:
        label = _tail_label(len(tail), sum(kernel.total for kernel in tail), whole)
        yield _folded(label, _table(header, map(row, tail), "lprrrrrr", "kernels"))


def _name_tables(kernels: Sequence[Kernel], whole: float) -> Iterator[Markup]:
    totals: Counter[str] = Counter()
    for kernel in kernels:
        totals.update({kernel.name: kernel.total})
    counts = Counter(kernel.name for kernel in kernels)

    def table(members: Sequence[tuple[str, int]]) -> Markup:
        rows = (
            (name, _meter(ns, whole), f"{counts[name]:,}", duration(ns), share(ns, whole))
            for name, ns in members
        )
        return _table(("kernel", "", "places", "in all", "share"), rows, "llrrr", "names")

    ranked = totals.most_common()
    head, tail = _head_and_tail(ranked, [ns for _, ns in ranked])
    yield table(head)
    if tail:
        label = _tail_label(len(tail), sum(ns for _, ns in tail), whole)
        yield _folded(label, table(tail[:_MAX_GROUPS]))
