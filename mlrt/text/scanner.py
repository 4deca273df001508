"""Reads tokens on demand, and words syntax errors with their line, column and source line."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable
from typing import TypeVar

from mlrt.errors import ProgramError, printable
from mlrt.ir.graph import Location

Item = TypeVar("Item")

MAX_NESTING = 64
WORD = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_BLANK = re.compile(r"(?:\s+|//[^\n]*)*+")
_STRING = re.compile(r'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_NEXT = re.compile(r"[%@!]?[\w$.]{1,40}|.")
_SHOWN = 100  # Characters of a long source line on each side of the error.


class Scanner:
    """`at` is always the start of the next token."""

    def __init__(self, text: str, file: str) -> None:
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._file = file
        self._lines = [0, *(match.end() for match in re.finditer("\n", self._text))]
        self._depth = 0
        self._skip_to(0)

    def _skip_to(self, position: int) -> None:
        blank = _BLANK.match(self._text, position)
        assert blank is not None
        self.at = blank.end()

    @property
    def ended(self) -> bool:
        return self.at == len(self._text)

    def sees(self, text: str | tuple[str, ...]) -> bool:
        return self._text.startswith(text, self.at)

    def accept(self, text: str) -> bool:
        found = self._text.startswith(text, self.at)
        if found:
            self._skip_to(self.at + len(text))
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(f"'{text}'")

    def keyword(self, *words: str) -> bool:
        match = WORD.match(self._text, self.at)
        return match is not None and match[0] in words and self.accept(match[0])

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self.at)
        if match is not None:
            self._skip_to(match.end())
        return match

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        match = self.match(pattern)
        if match is None:
            raise self.expected(what)
        return match

    def string(self) -> str:
        start = self.at
        body = self.require(_STRING, "a string that ends on its line")[1]
        try:
            if "\\" not in body and body.isascii():
                return body
            data = _ESCAPE.sub(
                lambda m: _ESCAPES.get(m[1]) or bytes.fromhex(m[1].decode()), body.encode()
            )
            return data.decode()
        except ValueError:
            raise self.error("this string has a bad escape, or is not UTF-8", start) from None

    def name(self, what: str) -> str:
        """A bare word or a quoted string."""
        return self.string() if self.sees('"') else self.require(WORD, what)[0]

    def items(self, opening: str, item: Callable[[], Item], closing: str) -> list[Item]:
        """A bracketed list, separated by commas."""
        self.expect(opening)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"brackets nest more than {MAX_NESTING} deep")
        result = []
        if not self.accept(closing):
            result.append(item())
            while self.accept(","):
                result.append(item())
            if not self.accept(closing):
                raise self.expected(f"',' or '{closing}'")
        self._depth -= 1
        return result

    def location(self, position: int) -> Location:
        line = bisect.bisect_right(self._lines, position)
        return Location(self._file, line, position - self._lines[line - 1] + 1)

    def expected(self, what: str) -> ProgramError:
        token = _NEXT.match(self._text, self.at)
        return self.error(f"expected {what}, found {repr(token[0]) if token else 'the end'}")

    def error(self, message: str, position: int | None = None) -> ProgramError:
        position = self.at if position is None else position
        return self.with_excerpt(self.location(position).error(message), position)

    def with_excerpt(self, error: ProgramError, position: int) -> ProgramError:
        start = max(self._lines[self.location(position).line - 1], position - _SHOWN)
        before, after = (
            printable(part.replace("\t", " ").partition("\n")[0])
            for part in (self._text[start:position], self._text[position : position + _SHOWN])
        )
        return ProgramError(f"{error}\n  {before}{after}\n  {' ' * len(before)}^")
