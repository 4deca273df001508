"""mlrt's exception classes, and helpers that make untrusted text safe to put in a message."""

from __future__ import annotations

import re
from collections.abc import Sequence


class Error(Exception):
    """The base class of every error that mlrt raises.

    Example:
        >>> issubclass(mlrt.InputError, mlrt.Error)
        True
    """


class ProgramError(Error):
    """A program could not be parsed, verified, imported, loaded or saved.

    Example:
        >>> try:
        ...     mlrt.parse("not a program")
        ... except mlrt.ProgramError:
        ...     print("refused")
        refused
    """


class TraceError(ProgramError):
    """A traced Python function did something that a program cannot express.

    The message names the line of Python.
    """


class MemoryBudgetError(ProgramError):
    """A program cannot be made to fit a memory budget.

    Attributes:
        lowest_peak_bytes: The lowest peak that was reached, which is a budget that can be met.
    """

    def __init__(self, message: str, lowest_peak_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes


class InputError(Error):
    """A call's inputs or options do not fit the program.

    For example, an input is missing, or has the wrong dtype or shape.
    """


class KernelError(Error):
    """A kernel failed while a program ran. The kernel's exception is the `__cause__`.

    Attributes:
        kernel: The kernel's name, such as "np.matmul".
        location: The source line or the model's node that the op came from.
        operand_types: The types of the op's data operands, as text.
    """

    def __init__(
        self, message: str, kernel: str = "", location: str = "", operand_types: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.location = location
        self.operand_types = tuple(operand_types)


class BrokenPromiseError(Error):
    """A promise was dropped without being set, or failed with an exception that is not mlrt's."""


class DeadlockError(Error):
    """A call cannot finish, because its streams wait for one another."""


class DeadlineError(Error, TimeoutError):
    """A call or a wait did not finish within its timeout. This is also a `TimeoutError`."""


class OverloadedError(Error):
    """A runtime refused a call, because it is full, or because the call would miss its deadline."""


class QueueClosedError(Error):
    """An item was put into a closed queue, or requested from a closed queue that is empty."""


def escape_controls(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot act on a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def abridge(text: str) -> str:
    """Shorten a message that quotes a very long name or list from a file.

    Cuts the middle out of each word of 400 characters or more, and then out of the whole text if
    that is over 4,000.
    """
    text = re.sub(r"(?<!\S)(\S{200})\S{100,}(\S{100})", r"\1...\2", text)
    return text if len(text) <= 4000 else f"{text[:3000]} ... {text[-900:]}"
