"""The errors that mlrt raises."""

from __future__ import annotations

import re
from collections.abc import Sequence


class Error(Exception):
    """The base of every error that mlrt raises."""


class ProgramError(Error):
    """A program could not be parsed, verified, imported, loaded or saved."""


class TraceError(ProgramError):
    """A Python function did something that a program cannot. It names the line."""


class MemoryBudgetError(ProgramError):
    """A program cannot be made to fit a memory budget. It can be for `lowest_peak_bytes`."""

    def __init__(self, message: str, lowest_peak_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes


class InputError(Error):
    """A call's inputs or options do not fit the program."""


class KernelError(Error):
    """A kernel failed. Its own exception is the `__cause__`."""

    def __init__(
        self, message: str, kernel: str = "", location: str = "", operand_types: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.location = location
        self.operand_types = tuple(operand_types)


class BrokenPromiseError(Error):
    """A promise was dropped without being set."""


class DeadlockError(Error):
    """Every stream of a call waits for another."""


class DeadlineError(Error, TimeoutError):
    """A call ran out of time."""


class OverloadedError(Error):
    """A runtime has as many calls in flight and queued as it allows."""


class QueueClosedError(Error):
    """A queue is closed: it takes no more items, or has none left to give."""


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot act on a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def abridge(text: str) -> str:
    """`text` without the middle of any endless name or list that it quotes from a file."""
    text = re.sub(r"(?<!\S)(\S{200})\S{100,}(\S{100})", r"\1...\2", text)
    return text if len(text) <= 4000 else f"{text[:3000]} ... {text[-900:]}"
