"""The lexer: reads tokens on demand, and builds syntax errors that show the offending line."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable
from typing import TypeVar

from mlrt.errors import ProgramError, escape_controls
from mlrt.ir.graph import Location

Item = TypeVar("Item")

MAX_NESTING = 64  # Keeps the recursive parser far from Python's recursion limit.
WORD = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_SPACE_AND_COMMENTS = re.compile(r"(?:\s+|//[^\n]*)*+")
_STRING = re.compile(r'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_TOKEN_FOR_ERRORS = re.compile(r"[%@!]?[\w$.]{1,40}|.")
_EXCERPT_CHARS = 100  # How much of a long source line is shown on each side of an error.


class Scanner:
    """A cursor over a text. `position` is always the start of the next token.

    The `accept` methods and `match` consume a token only if it is next. `expect`, `require` and the
    methods that return a token raise a ProgramError if it is not.
    """

    def __init__(self, text: str, file: str) -> None:
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._file = file
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", self._text))]
        self._depth = 0
        self._skip_to(0)

    def _skip_to(self, position: int) -> None:
        """Move to `position`, and then past any whitespace and comments."""
        blank = _SPACE_AND_COMMENTS.match(self._text, position)
        assert blank is not None
        self.position = blank.end()

    @property
    def at_end(self) -> bool:
        return self.position == len(self._text)

    def peek(self, text: str | tuple[str, ...]) -> bool:
        """Whether `text`, or one of several texts, is next. Consumes nothing."""
        return self._text.startswith(text, self.position)

    def accept(self, text: str) -> bool:
        is_next = self._text.startswith(text, self.position)
        if is_next:
            self._skip_to(self.position + len(text))
        return is_next

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected_error(f"'{text}'")

    def accept_keyword(self, *words: str) -> bool:
        """Consume the next word if the whole of it is one of `words`."""
        match = WORD.match(self._text, self.position)
        return match is not None and match[0] in words and self.accept(match[0])

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self.position)
        if match is not None:
            self._skip_to(match.end())
        return match

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        """Consume a match of `pattern`. `what` describes the expected token in the error."""
        match = self.match(pattern)
        if match is None:
            raise self.expected_error(what)
        return match

    def string(self) -> str:
        """Consume a quoted string, and return its text with the escapes decoded."""
        start = self.position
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
        """Consume a bare word or a quoted string."""
        return self.string() if self.peek('"') else self.require(WORD, what)[0]

    def bracketed_list(
        self, opening: str, parse_item: Callable[[], Item], closing: str
    ) -> list[Item]:
        """Parse comma-separated items between the brackets `opening` and `closing`."""
        self.expect(opening)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"brackets nest more than {MAX_NESTING} deep")
        items = []
        if not self.accept(closing):
            items.append(parse_item())
            while self.accept(","):
                items.append(parse_item())
            if not self.accept(closing):
                raise self.expected_error(f"',' or '{closing}'")
        self._depth -= 1
        return items

    def location(self, position: int) -> Location:
        line = bisect.bisect_right(self._line_starts, position)
        return Location(self._file, line, position - self._line_starts[line - 1] + 1)

    def expected_error(self, what: str) -> ProgramError:
        token = _TOKEN_FOR_ERRORS.match(self._text, self.position)
        return self.error(f"expected {what}, found {repr(token[0]) if token else 'the end'}")

    def error(self, message: str, position: int | None = None) -> ProgramError:
        """Return an error at `position`, or by default at the next token. The caller raises it."""
        position = self.position if position is None else position
        return self.with_excerpt(self.location(position).error(message), position)

    def with_excerpt(self, error: ProgramError, position: int) -> ProgramError:
        """Return `error`, followed by the source line and a caret under `position`."""
        start = max(self._line_starts[self.location(position).line - 1], position - _EXCERPT_CHARS)
        before, after = (
            escape_controls(part.replace("\t", " ").partition("\n")[0])
            for part in (
                self._text[start:position],
                self._text[position : position + _EXCERPT_CHARS],
            )
        )
        return ProgramError(f"{error}\n  {before}{after}\n  {' ' * len(before)}^")
