"""The status and the message with which each failure of a request is answered.

Both protocols use HTTP's status codes inside the server. gRPC translates them at its edge.
"""

from __future__ import annotations

import logging

from mlrt.errors import (
    DeadlineError,
    Error,
    InputError,
    KernelError,
    OverloadedError,
    escape_controls,
)
from mlrt.ir.registry import RESERVED

DISCONNECTED = 499  # The status, in metrics only, for a client that left. It is nginx's code.
_MAX_MESSAGE_CHARS = 2000  # An error's message may quote a client's input, of any length.
_STATUSES = {InputError: 400, OverloadedError: 503, DeadlineError: 504}
_log = logging.getLogger("mlrt")


class RequestError(Exception):
    """Ends a request with `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARS])
        self.status = status

    def copy(self) -> RequestError:
        """Return the same answer without the traceback, which holds the request's data."""
        return RequestError(self.status, str(self))


def one_line(text: str) -> str:
    """Make text safe for a log. It may quote a client, who could otherwise forge a line."""
    return escape_controls(text).replace("\n", "\\n")


def as_request_error(error: Exception, where: str) -> RequestError:
    """Return the answer for `error`. One that is not the client's fault is logged with `where`."""
    if isinstance(error, RequestError):
        return error
    if not isinstance(error, Error):
        _log.error("%s: the server failed", one_line(where), exc_info=error)
        return RequestError(500, f"the server failed with {type(error).__name__}")
    if (status := _status_of(error)) == 500:
        _log.error("%s", one_line(f"{where}: {error}"))
    return RequestError(status, str(error))


def _status_of(error: Error) -> int:
    if isinstance(error, KernelError) and not isinstance(error.__cause__, MemoryError):
        # A built-in kernel fails only on bad input, such as a token that is out of range.
        return 400 if error.kernel.startswith(RESERVED) else 500
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
