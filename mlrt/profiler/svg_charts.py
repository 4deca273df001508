"""The charts of the HTML report: the timeline, memory over time, and the graph of streams.

All text passes through `element`, which escapes it, since names come from untrusted model files.
"""

from __future__ import annotations

import html
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from mlrt.formatting import duration, one_line, size
from mlrt.profiler.kernel_groups import Group
from mlrt.profiler.records import STATES, Call, Span, Subject

MAX_STREAMS = 60  # The most that are drawn. The Chrome trace has them all.
_RESOLUTION = 4000  # Spans shorter than this fraction of a call are merged.
_MAX_TICKS = 12  # On the time axis.
# The geometry of the stream graph, in pixels.
_BOX_WIDTH = 200
_BOX_HEIGHT = 38
_ROW_PITCH = 50  # From the top of one box to the top of the next.
_COLUMN_PITCH = 290  # From the left of one box to the left of the next.
_MARGIN = 4
_ARROW_BEND = 45  # How far an arrow's control points lie from its ends.
_MAX_NAME_CHARS = 25  # The longest name that fits a stream's box.
_MAX_MEMORY_TICKS = 4
_MIN_KERNELS_FOR_LAYERS = 20  # With fewer, a timeline's bars are wide enough for their own names.


class Markup(str):
    """A string that is already HTML, and so is not escaped again."""


def element(tag: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """Return an HTML or SVG element. Children that are not `Markup`, and attributes, are escaped.

    In an attribute's name, a trailing underscore is dropped, and other underscores become hyphens.
    """
    content = []
    for child in children:
        for item in [child] if isinstance(child, str) else child:
            content.append(item if isinstance(item, Markup) else html.escape(one_line(item)))
    attribute_text = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(one_line(str(value)))}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{attribute_text}>{''.join(content)}</{tag}>")


def _streams_to_draw(call: Call) -> list[int]:
    """Return the root stream, and those with the most time on the critical path or in kernels."""
    critical = _time_by_stream(call.path)
    busy = _time_by_stream(span for span in call.spans if span.kernel is not None)
    ranked = sorted(range(len(call.streams)), key=lambda n: (n > 0, -critical[n], -busy[n]))
    return sorted(ranked[:MAX_STREAMS])


def _time_by_stream(spans: Iterable[Span]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for span in spans:
        totals[span.stream] += span.end - span.start
    return totals


def _merge_short_spans(spans: Sequence[Span], wall: int) -> Iterator[Span]:
    """Merge neighbours too short to tell apart into one span, drawn like the longest of them."""
    for _, group in itertools.groupby(spans, lambda span: _pixel_range(span, wall)):
        members = list(group)
        longest = max(members, key=lambda span: span.end - span.start)
        yield attrs.evolve(longest, start=members[0].start, end=members[-1].end)


def _pixel_range(span: Span, wall: int) -> tuple[int, int]:
    return span.start * _RESOLUTION // wall, span.end * _RESOLUTION // wall


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.3f}%"


def _row(label: str, *content: str | Iterable[str], kind: str = "") -> Markup:
    name = element("div", label, class_="label", title=label)
    return element("div", name, element("div", *content, class_="track"), class_=f"row {kind}")


def _round_step(extent: int, max_ticks: int) -> int:
    """Return the smallest round number that divides `extent` into at most `max_ticks` steps."""
    round_steps: Iterator[int] = (
        digit * 10**power for power in itertools.count() for digit in (1, 2, 5)
    )
    return next(step for step in round_steps if step * max_ticks >= extent)


def _position(start: int, end: int, wall: int) -> str:
    return f"left:{_percent(start, wall)};width:{_percent(end - start, wall)}"


def _layer_bars(call: Call, groups: Sequence[Group], wall: int) -> Iterator[Markup]:
    """Yield a bar for each stretch of the critical path whose kernels come from one place."""
    group_of = {index: group for group in groups for index in group.kernels}
    spans = (span for span in _merge_short_spans(call.path, wall) if span.kernel is not None)
    for group, members in itertools.groupby(spans, lambda span: group_of[span.kernel or 0]):
        first, *rest = members
        start, end = first.start, (rest[-1] if rest else first).end
        title, style = f"{group.name}: {duration(end - start)}", _position(start, end, wall)
        short_name = element("i", group.scope.rpartition("/")[2])
        yield element("div", short_name, class_="bar layer", style=style, title=title)


def timeline(subject: Subject, call: Call, groups: Sequence[Group]) -> Markup:
    """Return the critical path, the streams and the memory use, on one time axis."""
    wall = max(1, call.wall)

    def bar(span: Span) -> Markup:
        label, length = subject.label(span), span.end - span.start
        where = "" if span.kernel is None else f" at {subject.kernels[span.kernel].location}"
        style = _position(span.start, span.end, wall)
        title = f"{label}{where}: {duration(length)}"
        text = element("i", label) if span.state != "scheduling" else ""
        return element("div", text, class_=f"bar {span.state}", style=style, title=title)

    lanes: defaultdict[int, list[Span]] = defaultdict(list)
    for span in call.spans:
        lanes[span.stream].append(span)
    step = _round_step(wall, _MAX_TICKS)
    ticks = (
        element("span", duration(time), style=f"left:{_percent(time, wall)}")
        for time in range(0, wall - wall // _MAX_TICKS, step)
    )
    rows = [_row("", ticks, kind="axis")]
    if len(subject.kernels) >= _MIN_KERNELS_FOR_LAYERS and len(groups) > 1:
        rows.append(_row("layer or line", _layer_bars(call, groups, wall)))
    rows.append(_row("critical path", map(bar, _merge_short_spans(call.path, wall)), kind="path"))
    for number in _streams_to_draw(call) if len(call.streams) > 1 else ():
        label = f"{number} @{call.streams[number].function}"
        rows.append(_row(label, map(bar, _merge_short_spans(lanes[number], wall))))
    rows.append(_memory_row(call, wall))
    return element("div", element("div", rows, class_="rows"), class_="timeline")


def _memory_row(call: Call, wall: int) -> Markup:
    """Return the chart of live bytes, with a scale beside it and a line at each of its ticks."""
    if not (peak := max((live_bytes for _, live_bytes in call.memory), default=0)):
        return _row("memory", element("span", "no new tensor of 1 kB or more", class_="quiet"))
    step = _round_step(peak, _MAX_MEMORY_TICKS)
    ticks = range(0, peak + step, step)
    places = {tick: f"bottom:{_percent(tick, ticks[-1])}" for tick in ticks}
    scale = (element("span", size(tick), class_="tick", style=at) for tick, at in places.items())
    label = element("div", "memory", element("small", f"peak {size(peak)}"), scale, class_="label")
    lines = (element("span", class_="gridline", style=at) for at in places.values())
    track = element("div", lines, _memory_chart(call, wall, ticks[-1]), class_="track")
    return element("div", label, track, class_="row memory")


def _memory_chart(call: Call, wall: int, top: int) -> Markup:
    """Return a step chart of live bytes. Each pixel column shows its peak and its last level."""
    points, height = ["0,100"], 100.0
    for x, group in itertools.groupby(call.memory, lambda change: change[0] * _RESOLUTION // wall):
        heights = [100 - 100 * live_bytes / top for _, live_bytes in group]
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


def legend(call: Call) -> Markup:
    """Return the colours of the states that the call's streams were in."""
    seen = {span.state for span in (*call.spans, *call.path)}
    keys = (element("span", element("b", class_=x), STATES[x]) for x in STATES if x in seen)
    return element("p", keys, class_="legend")


def _box_positions(call: Call, streams: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return the top left corner of each stream's box, one column to the right of its parent."""
    depths: list[int] = []
    for stream in call.streams:
        depths.append(0 if stream.parent is None else depths[stream.parent] + 1)
    drawn_depths = sorted({depths[number] for number in streams})
    rows_used: Counter[int] = Counter()
    positions = {}
    for number in streams:
        column = drawn_depths.index(depths[number])
        positions[number] = (
            _MARGIN + column * _COLUMN_PITCH,
            _MARGIN + rows_used[column] * _ROW_PITCH,
        )
        rows_used[column] += 1
    return positions


def _arrow_path(source: tuple[int, int], target: tuple[int, int]) -> str:
    """Return the SVG path of a curve between the facing sides of two boxes.

    Each direction attaches at its own height, so that arrows in both directions show.
    """
    (x, y), (to_x, to_y) = source, target
    if to_x > x:  # From the right side to the left side.
        x, quarters, out_bend, in_bend = x + _BOX_WIDTH, 1, _ARROW_BEND, -_ARROW_BEND
    elif to_x < x:  # From the left side to the right side.
        to_x, quarters, out_bend, in_bend = to_x + _BOX_WIDTH, 3, -_ARROW_BEND, _ARROW_BEND
    else:  # In one column, a loop on the right.
        x = to_x = x + _BOX_WIDTH
        quarters, out_bend, in_bend = 2, _ARROW_BEND, _ARROW_BEND
    offset = _BOX_HEIGHT * quarters // 4
    y, to_y = y + offset, to_y + offset
    return f"M{x},{y} C{x + out_bend},{y} {to_x + in_bend},{to_y} {to_x},{to_y}"


def _edge_classes(call: Call) -> dict[tuple[int, int], str]:
    """Return the CSS classes of the arrow between each pair of related streams."""
    edges = {
        (stream.parent, number): "starts"
        for number, stream in enumerate(call.streams)
        if stream.parent is not None
    }
    edges |= {(handoff.source, handoff.target): "promise" for handoff in call.handoffs}
    path_streams = (number for number, _ in itertools.groupby(span.stream for span in call.path))
    for pair in itertools.pairwise(path_streams):
        edges[pair] = f"{edges.get(pair, 'promise')} critical"
    return edges


def _stream_boxes(call: Call, positions: dict[int, tuple[int, int]]) -> Iterator[Markup]:
    critical = _time_by_stream(call.path)
    compute = _time_by_stream(span for span in call.spans if span.state.endswith("compute"))
    io = _time_by_stream(span for span in call.spans if span.state == "io")
    for number, (x, y) in positions.items():
        name = f"{number} @{call.streams[number].function}"
        short_name = name if len(name) <= _MAX_NAME_CHARS else f"{name[:11]}..{name[-12:]}"
        times = f"{duration(compute[number])} compute"
        if io[number]:
            times += f", {duration(io[number])} I/O"
        yield element(
            "g",
            element("title", f"{name}: {duration(critical[number])} on the critical path"),
            element("rect", width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5),
            element("text", short_name, x=8, y=16),
            element("text", times, x=8, y=31, class_="small"),
            class_="node critical" if critical[number] else "node",
            transform=f"translate({x},{y})",
        )


def stream_graph(call: Call) -> Markup:
    """Return a box for each stream, with arrows for starting streams and for passing values."""
    positions = _box_positions(call, _streams_to_draw(call))
    arrows = [
        element(
            "path", d=_arrow_path(positions[source], positions[target]), class_=f"edge {classes}"
        )
        for (source, target), classes in _edge_classes(call).items()
        if source != target and source in positions and target in positions
    ]
    head = element("path", d="M0,0 L9,4 L0,8", fill="context-stroke")
    box = {"markerWidth": 9, "markerHeight": 8, "refX": 9, "refY": 4}
    marker = element("marker", head, id="head", orient="auto", markerUnits="userSpaceOnUse", **box)
    width = max((x for x, _ in positions.values()), default=0) + _COLUMN_PITCH
    height = max((y for _, y in positions.values()), default=0) + _ROW_PITCH
    boxes = _stream_boxes(call, positions)
    picture = element("svg", marker, arrows, boxes, width=width, height=height)
    return element("div", picture, class_="graph")
