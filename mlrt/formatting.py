"""Plain text of at most 80 columns, which reads the same in a terminal and in a pipe."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from mlrt.errors import printable

WIDTH = 80
_GAP = 2
_NARROWEST = 12


def _scaled(number: float, units: Sequence[str], step: int = 1000) -> str:
    power = 0
    while abs(number) >= 999.5 and power < len(units) - 1:
        number, power = number / step, power + 1
    digits = 0 if abs(number) >= 99.95 or not power else 1 if abs(number) >= 9.995 else 2
    return f"{number:.{digits}f} {units[power]}".rstrip()


def duration(ns: float) -> str:
    return _scaled(ns, ("ns", "us", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def amount(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T")).replace(" ", "")


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def paragraph(text: str, indent: str = "") -> list[str]:
    text = one_line(text)
    wide = cell_len(text) > len(text)
    return textwrap.wrap(
        text,
        WIDTH // 2 if wide else WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_on_hyphens=False,
    )


def place(location: str) -> str:
    """A location without the file of a model, whose nodes say more."""
    _, found, node = location.partition(', node "')
    return node.removesuffix('"') if found else location


def _cut(text: str, width: int, keep_end: bool) -> str:
    if cell_len(text) <= width:
        return text
    text = text[-width:] if keep_end else text[:width]
    while cell_len(text) > width - 2:
        text = text[1:] if keep_end else text[:-1]
    return f"..{text}" if keep_end else f"{text}.."


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """`align` has a letter for each column: l for names, r for numbers, and p for places.

    Names lose their ends to fit, and places their starts. Numbers are never cut.
    """
    cells = [[one_line(cell) for cell in row] for row in (header, *rows) if row]
    widths = [min(WIDTH, max(map(cell_len, column))) for column in zip(*cells, strict=True)]
    texts = [index for index, kind in enumerate(align) if kind != "r"]
    for _ in range(sum(widths) + _GAP * len(widths) - WIDTH):
        widest = max(texts, key=lambda index: widths[index])
        widths[widest] -= widths[widest] > _NARROWEST // 2

    def fitted(cell: str, width: int, kind: str) -> str:
        cell = _cut(cell, width, kind == "p")
        padding = " " * (width - cell_len(cell))
        return " " * _GAP + (padding + cell if kind == "r" else cell + padding)

    return ["".join(map(fitted, row, widths, align)).rstrip() for row in cells]


def section(title: str, lines: Sequence[str], more: int = 0) -> list[str]:
    rest = [f"  and {more:,} more; --json has them all"] if more > 0 else []
    return ["", *paragraph(title), *lines, *rest]
