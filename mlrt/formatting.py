"""Formats numbers, paragraphs and tables for reports.

The output is plain text of at most 80 columns, which reads the same in a terminal and in a pipe.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from mlrt.errors import escape_controls

WIDTH = 80
_GAP = 2  # Spaces before each column of a table.
_MIN_COLUMN_WIDTH = 6  # Cutting a column further would leave little but the "..".


def _with_unit(number: float, units: Sequence[str]) -> str:
    """Format `number` to three significant digits. Each of `units` is 1000 of the one before."""
    power = 0
    while abs(number) >= 999.5 and power < len(units) - 1:  # 999.5 would round to four digits.
        number, power = number / 1000, power + 1
    if abs(number) >= 99.95 or power == 0:
        decimals = 0
    elif abs(number) >= 9.995:
        decimals = 1
    else:
        decimals = 2
    return f"{number:.{decimals}f} {units[power]}".rstrip()


def duration(ns: float) -> str:
    return _with_unit(ns, ("ns", "us", "ms", "s"))


def size(count: float) -> str:
    """Format a number of bytes, as in "1.50 MB"."""
    return _with_unit(count, ("B", "kB", "MB", "GB", "TB"))


def amount(count: float) -> str:
    """Format a count, as in "1.50M"."""
    return _with_unit(count, ("", "k", "M", "G", "T")).replace(" ", "")


def share(part: float, whole: float) -> str:
    """Format a fraction as a percentage, or as "-" if `whole` is zero."""
    return f"{part / whole:.0%}" if whole else "-"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def one_line(text: str) -> str:
    """Escape the control characters and line breaks in `text`."""
    return escape_controls(text).replace("\n", "\\n")


def paragraph(text: str, indent: str = "") -> list[str]:
    """Wrap `text` into lines. Lines after the first are indented twice by `indent`."""
    text = one_line(text)
    has_wide_characters = cell_len(text) > len(text)
    return textwrap.wrap(
        text,
        WIDTH // 2 if has_wide_characters else WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_on_hyphens=False,
    )


def short_location(location: str) -> str:
    """Return only the node's name if `location` is a node of a model, else all of `location`."""
    _, separator, node = location.partition(', node "')
    return node.removesuffix('"') if separator else location


def _truncate(text: str, width: int, keep_end: bool) -> str:
    """Cut `text` to `width` terminal cells, marking the cut with ".."."""
    if cell_len(text) <= width:
        return text
    text = text[-width:] if keep_end else text[:width]
    while cell_len(text) > width - 2:
        text = text[1:] if keep_end else text[:-1]
    return f"..{text}" if keep_end else f"{text}.."


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """Return the lines of a table that fits the page. `header` may be empty.

    `align` has a letter for each column:
      l  a name: aligned left, and cut at its end if the table is too wide;
      p  a path or a location: aligned left, and cut at its start;
      r  a number: aligned right, and never cut.
    """
    cells = [[one_line(cell) for cell in row] for row in (header, *rows) if row]
    widths = [min(WIDTH, max(map(cell_len, column))) for column in zip(*cells, strict=True)]
    text_columns = [index for index, kind in enumerate(align) if kind != "r"]
    excess = sum(widths) + _GAP * len(widths) - WIDTH
    for _ in range(excess):
        widest = max(text_columns, key=lambda index: widths[index])
        if widths[widest] > _MIN_COLUMN_WIDTH:
            widths[widest] -= 1

    def format_cell(cell: str, width: int, kind: str) -> str:
        cell = _truncate(cell, width, keep_end=kind == "p")
        padding = " " * (width - cell_len(cell))
        return " " * _GAP + (padding + cell if kind == "r" else cell + padding)

    return ["".join(map(format_cell, row, widths, align)).rstrip() for row in cells]


def section(title: str, lines: Sequence[str], omitted: int = 0) -> list[str]:
    """Return `lines` under a title, with a note if `omitted` rows were left out."""
    footer = [f"  and {omitted:,} more; the JSON has them all"] if omitted > 0 else []
    return ["", *paragraph(title), *lines, *footer]
