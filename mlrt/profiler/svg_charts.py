"""The pictures on a profile's page. Every text passes through `element`, which escapes it."""

from __future__ import annotations

import html
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from mlrt.formatting import duration, one_line, size
from mlrt.profiler.records import STATES, Call, Span, Subject

MOST_STREAMS = 60  # Drawn. The trace has them all.
_RESOLUTION = 4000  # Spans shorter than this fraction of a call are merged.
_BOX, _ROW, _COLUMN = (200, 38), 50, 290


class Markup(str):
    """Text that is HTML already."""


def element(tag: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    parts = (part for c in children for part in ([c] if isinstance(c, str) else c))
    inner = "".join(p if isinstance(p, Markup) else html.escape(one_line(p)) for p in parts)
    given = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(one_line(str(value)))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{given}>{inner}</{tag}>")


def chosen_streams(call: Call) -> list[int]:
    """The first, and those that matter most."""
    critical, busy = _totals(call.path), _totals(s for s in call.spans if s.kernel is not None)
    ranked = sorted(range(len(call.streams)), key=lambda n: (n > 0, -critical[n], -busy[n]))
    return sorted(ranked[:MOST_STREAMS])


def _totals(spans: Iterable[Span]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for span in spans:
        totals[span.stream] += span.end - span.start
    return totals


def _coarse(spans: Sequence[Span], wall: int) -> Iterator[Span]:
    """Short neighbours become one span, which looks like the longest of them."""
    for _, group in itertools.groupby(spans, lambda s: _slot(s, wall)):
        members = list(group)
        longest = max(members, key=lambda span: span.end - span.start)
        yield attrs.evolve(longest, start=members[0].start, end=members[-1].end)


def _slot(span: Span, wall: int) -> tuple[int, int]:
    return span.start * _RESOLUTION // wall, span.end * _RESOLUTION // wall


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.3f}%"


def _row(label: str, *content: str | Iterable[str], kind: str = "") -> Markup:
    name = element("div", label, class_="label", title=label)
    return element("div", name, element("div", *content, class_="track"), class_=f"row {kind}")


def timeline(subject: Subject, call: Call) -> Markup:
    """Streams and memory, on one time axis."""
    wall = max(1, call.wall)

    def bar(span: Span) -> Markup:
        label, length = subject.label(span), span.end - span.start
        where = "" if span.kernel is None else f" at {subject.kernels[span.kernel].location}"
        place = f"left:{_percent(span.start, wall)};width:{_percent(length, wall)}"
        title = f"{label}{where}: {duration(length)}"
        text = element("i", label) if span.state != "scheduling" else ""
        return element("div", text, class_=f"bar {span.state}", style=place, title=title)

    lanes: defaultdict[int, list[Span]] = defaultdict(list)
    for span in call.spans:
        lanes[span.stream].append(span)
    step = next(n * 10**p for p in itertools.count() for n in (1, 2, 5) if n * 10**p * 12 >= wall)
    ticks = (
        element("span", duration(time), style=f"left:{_percent(time, wall)}")
        for time in range(0, wall - step // 2, step)
    )
    rows = [_row("", ticks, kind="axis")]
    rows.append(_row("critical path", map(bar, _coarse(call.path, wall)), kind="path"))
    for number in chosen_streams(call):
        label = f"{number} @{call.streams[number].function}"
        rows.append(_row(label, map(bar, _coarse(lanes[number], wall))))
    peak = max((level for _, level in call.memory), default=0)
    rows.append(_row(f"memory, to {size(peak)}", _memory(call, wall, peak), kind="memory"))
    return element("div", element("div", rows, class_="rows"), class_="timeline")


def _memory(call: Call, wall: int, peak: int) -> Markup:
    points, height = ["0,100"], 100.0
    for x, group in itertools.groupby(call.memory, lambda change: change[0] * _RESOLUTION // wall):
        heights = [100 - 96 * level / max(1, peak) for _, level in group]
        points += [f"{x},{y:.1f}" for y in (height, min(heights), heights[-1])]
        height = heights[-1]
    outline = " ".join([*points, f"{_RESOLUTION},{height:.1f} {_RESOLUTION},100"])
    return element(
        "svg",
        element("polygon", points=outline),
        viewBox=f"0 0 {_RESOLUTION} 100",
        preserveAspectRatio="none",
        role="img",
        aria_label="Memory over time",
    )


def legend() -> Markup:
    keys = (element("span", element("b", class_=state), words) for state, words in STATES.items())
    return element("p", keys, class_="legend")


def _places(call: Call, streams: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Each stream is drawn one column to the right of the one that started it."""
    depths: list[int] = []
    for stream in call.streams:
        depths.append(0 if stream.parent is None else depths[stream.parent] + 1)
    columns = sorted({depths[number] for number in streams})
    filled: Counter[int] = Counter()
    places = {}
    for number in streams:
        column = columns.index(depths[number])
        places[number] = (4 + column * _COLUMN, 4 + filled[column] * _ROW)
        filled[column] += 1
    return places


def _curve(source: tuple[int, int], target: tuple[int, int]) -> str:
    """Between the facing sides of two boxes. Arrows to the left run lower, so that both show."""
    (x, y), (to_x, to_y), (width, height) = source, target, _BOX
    leaves_right, enters_right = to_x >= x, to_x <= x
    drop = height * (1 + leaves_right * enters_right + 2 * (not leaves_right)) // 4
    x, to_x, y, to_y = x + width * leaves_right, to_x + width * enters_right, y + drop, to_y + drop
    out, back = (45 if right else -45 for right in (leaves_right, enters_right))
    return f"M{x},{y} C{x + out},{y} {to_x + back},{to_y} {to_x},{to_y}"


def stream_graph(call: Call) -> Markup:
    places = _places(call, chosen_streams(call))
    edges = {(s.parent, n): "starts" for n, s in enumerate(call.streams) if s.parent is not None}
    edges |= {(handoff.source, handoff.target): "promise" for handoff in call.handoffs}
    turns = (number for number, _ in itertools.groupby(span.stream for span in call.path))
    for pair in itertools.pairwise(turns):
        edges[pair] = f"{edges.get(pair, 'promise')} critical"
    shapes = [
        element("path", d=_curve(places[a], places[b]), class_=f"edge {kind}")
        for (a, b), kind in edges.items()
        if a != b and a in places and b in places
    ]
    critical = _totals(call.path)
    computed, waited = (_totals(s for s in call.spans if s.state == k) for k in ("compute", "io"))
    for number, (x, y) in places.items():
        name = f"{number} @{call.streams[number].function}"
        times = f"{duration(computed[number])} compute"
        times += f", {duration(waited[number])} I/O" * bool(waited[number])
        shapes.append(
            element(
                "g",
                element("title", f"{name}: {duration(critical[number])} on the critical path"),
                element("rect", width=_BOX[0], height=_BOX[1], rx=5),
                element(
                    "text", name if len(name) < 26 else f"{name[:11]}..{name[-12:]}", x=8, y=16
                ),
                element("text", times, x=8, y=31, class_="small"),
                class_="node critical" if critical[number] else "node",
                transform=f"translate({x},{y})",
            )
        )
    head = element("path", d="M0,0 L9,4 L0,8", fill="context-stroke")
    box = {"markerWidth": 9, "markerHeight": 8, "refX": 9, "refY": 4}
    marker = element("marker", head, id="head", orient="auto", markerUnits="userSpaceOnUse", **box)
    width, height = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    picture = element("svg", marker, shapes, width=width + _COLUMN, height=height + _ROW)
    return element("div", picture, class_="graph")
