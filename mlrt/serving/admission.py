"""The limits on requests, and the `Ticket` that holds one request to them, over either protocol."""

from __future__ import annotations

import asyncio
import math
import numbers
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import attrs

from mlrt.errors import DeadlineError, InputError
from mlrt.option_checks import check_count
from mlrt.serving.errors import DISCONNECTED, RequestError, as_request_error
from mlrt.serving.models import Model

MAX_TIMEOUT_S = 86_400
_MAX_BUFFERED = 8  # All requests, or all responses, may take this many times the limit for one.
_SMALL_BYTES = 64 << 10  # A message of up to this size is never refused for the size of others.


def check_timeout(seconds: object) -> None:
    if not (isinstance(seconds, numbers.Real) and 0 <= float(seconds) <= MAX_TIMEOUT_S):
        raise InputError(f"a timeout must be from 0 to {MAX_TIMEOUT_S} seconds, not {seconds!r}")


def _is_count(_: object, option: attrs.Attribute[int], value: Any) -> None:
    check_count(option.name, value, 1)


@attrs.frozen(kw_only=True)
class Limits:
    """The options of `InferenceApp` and `mlrt serve` that have these names."""

    timeout: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(lambda _, __, x: check_timeout(x))
    )
    max_requests: int = attrs.field(default=256, validator=_is_count)
    max_request_bytes: int = attrs.field(default=64 << 20, validator=_is_count)
    max_response_bytes: int = attrs.field(default=256 << 20, validator=_is_count)


class _Buffers:
    """Counts the bytes that the server holds for all requests, or for all responses."""

    def __init__(self, kind: str, limit: int) -> None:
        self._kind, self._limit, self._total = kind, limit, 0
        self._sizes: dict[Ticket, int] = {}

    def check(self, size: float) -> None:
        if size > self._limit:
            raise RequestError(413, f"the {self._kind} is over the limit of {self._limit} bytes")

    def hold(self, ticket: Ticket, size: int) -> None:
        """Count `size` bytes for `ticket`, in place of what it had. Raises if that is too many."""
        self.check(size)
        if size > _SMALL_BYTES:
            self.release(ticket)
            if self._total + size > _MAX_BUFFERED * self._limit:
                raise RequestError(503, f"the server is overloaded with large {self._kind}s")
            self._sizes[ticket] = size
            self._total += size

    def release(self, ticket: Ticket) -> None:
        self._total -= self._sizes.pop(ticket, 0)


class Admission:
    """What all requests share. `record` is called once for each, when its outcome is known.

    Attributes:
        in_flight: The requests that hold one of the places.
        requests: The bytes of their bodies.
        responses: The bytes of responses that are being sent.
    """

    def __init__(self, limits: Limits, record: Callable[[Ticket, int, float], None]) -> None:
        self.limits, self.record = limits, record
        self.in_flight: set[Ticket] = set()
        self.requests = _Buffers("request", limits.max_request_bytes)
        self.responses = _Buffers("response", limits.max_response_bytes)
        self.is_closed = False

    def close(self) -> None:
        """Cancel the requests in flight with a 503, and refuse all later ones."""
        self.is_closed = True
        for ticket in self.in_flight:
            ticket.cancel(shutdown_error())


def shutdown_error() -> RequestError:
    return RequestError(503, "the server is shutting down")


class Ticket:
    """One inference request, for a `with` block from its arrival to the end of its response.

    The block is cancelled at the request's deadline, or by `cancel`. Any failure leaves it as a
    `RequestError`.

    Attributes:
        client: Who asked, and over which protocol, for the access log.
        name: The model's name, as the client gave it.
        model: The version that answers, once that is known.
        deadline: On the event loop's clock.
        queued_s: How long its call has waited for workers and for batches.
    """

    def __init__(self, admission: Admission, client: Callable[[], str], name: str = "") -> None:
        self._admission, self.client, self.name = admission, client, name
        self.model: Model | None = None
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop = task, task.get_loop()
        self.arrived, self.deadline, self.queued_s = self._loop.time(), math.inf, 0.0
        self._timeout = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._cancelled_by: RequestError | None = None
        self._is_recorded = False

    def __enter__(self) -> Self:
        self.limit_time(self._admission.limits.timeout)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._admission.responses.release(self)
        # As in `asyncio.timeout`: if the task has been cancelled from outside too, that wins.
        if self._cancelled_by and not self._task.uncancel() and kind is asyncio.CancelledError:
            error = self._cancelled_by.copy()
        if isinstance(error, DeadlineError) and self._loop.time() >= self.deadline:
            error = self._deadline_error()  # The call's own message has only the time it was left.
        if isinstance(error, Exception):
            raise self._refusal(error) from None
        self._finish(200 if error is None else self.status_if_abandoned())

    def status_if_abandoned(self) -> int:
        """Return the status to record if the whole task is cancelled."""
        return DISCONNECTED

    def admit(self) -> None:
        """Take one of the places for requests in flight, or raise a 503."""
        admission = self._admission
        if admission.is_closed:
            raise shutdown_error()
        if len(admission.in_flight) >= (limit := admission.limits.max_requests):
            raise RequestError(503, f"the server is overloaded, with {limit} requests in flight")
        admission.in_flight.add(self)

    def hold_request(self, size: int) -> None:
        self._admission.requests.hold(self, size)

    def hold_response(self, size: int) -> None:
        self._admission.responses.hold(self, size)

    def limit_time(self, seconds: float | None) -> None:
        """Bring the deadline forward, to `seconds` after the request's arrival."""
        if seconds is not None and seconds < self._timeout:
            self._timeout, self.deadline = seconds, self.arrived + seconds
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(self.deadline, self._expire)

    def time_left(self) -> float | None:
        """Return the seconds until the deadline, if any. Raises a 504 once it has passed."""
        if self.deadline == math.inf:
            return None
        if (seconds := self.deadline - self._loop.time()) <= 0:
            raise self._deadline_error()
        return seconds

    def cancel(self, reason: RequestError) -> None:
        """Cancel the block, from outside it. It then raises `reason`."""
        if not (self._is_recorded or self._cancelled_by):
            self._cancelled_by = reason
            self._task.cancel()

    def answer(self, size: int) -> None:
        """Note that a successful response of `size` bytes is ready. Nothing cancels it now."""
        self.hold_response(size)
        self._finish(200)

    def _refusal(self, error: Exception) -> RequestError:
        refusal = as_request_error(error, f"model {self.name[:100]}").copy()
        self._finish(refusal.status)
        return refusal

    def _finish(self, status: int) -> None:
        """Record the outcome and give up the place, unless that is done."""
        if not self._is_recorded:
            self._is_recorded = True
            if self._timer is not None:
                self._timer.cancel()
            self._admission.in_flight.discard(self)
            self._admission.requests.release(self)
            self._admission.record(self, status, self._loop.time() - self.arrived)

    def _expire(self) -> None:
        self.cancel(self._deadline_error())

    def _deadline_error(self) -> RequestError:
        return RequestError(
            504, f"the request did not finish within its timeout of {self._timeout:g} s"
        )
