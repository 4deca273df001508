"""ASGI middleware that limits requests and bodies, and cancels the work of clients that left.

A body is read to its end even if the request is refused. Otherwise the connection would be reset
under a client that is still sending, and that client would never see why.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable

import attrs
import trio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DISCONNECTED = 499  # The status, in metrics only, for a client that left. It is nginx's code.
IDLE_TIMEOUT_S = 30  # The longest that a client may pause within a request's or response's body.
_DISCARD_TIMEOUT_S = 5  # How long a refused request's body is read, from the request's arrival.
_MAX_BUFFERED_BODIES = 8  # All bodies together may take this many times the limit for one.
_MAX_MESSAGE_CHARS = 2000  # An error's message may quote a client's input, of any length.


def error_response(status: int, message: str) -> Response:
    body = json.dumps({"error": message[:_MAX_MESSAGE_CHARS]})
    return Response(body, status, {"retry-after": "1"} if status == 503 else {}, "application/json")


@attrs.define(eq=False)
class _RequestState:
    """The progress of a request, and what it counts against the limits."""

    cancel_scope: trio.CancelScope
    status: int = 0  # Zero until the response has begun.
    buffered_bytes: int = 0
    disconnected: bool = False


class RequestLimiter:
    """Reads each request's whole body, within the limits, and then passes the request to `app`.

    `app` finds the decompressed body in `scope["body"]`, and the time of the request's arrival in
    `scope["arrived"]`. `record(scope, status, seconds)` is called once for each request.
    """

    def __init__(
        self,
        app: ASGIApp,
        max_requests: int,
        max_bytes: int,
        record: Callable[[Scope, int, float], None],
    ) -> None:
        self._app, self._record = app, record
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._admitted: set[_RequestState] = set()
        self._buffered_bytes = 0
        self._drain_deadline = math.inf

    @property
    def in_flight(self) -> int:
        return len(self._admitted)

    def drain(self, seconds: float) -> None:
        """Give requests `seconds` to finish. Those that take longer are cancelled, with a 503."""
        self._drain_deadline = trio.current_time() + seconds
        for state in self._admitted:
            state.cancel_scope.deadline = self._drain_deadline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = _RequestState(trio.CancelScope(deadline=self._drain_deadline))
        scope["arrived"] = trio.current_time()

        async def respond(message: Message) -> None:
            if not state.status:
                state.status, state.cancel_scope.deadline = message["status"], math.inf
                self._finish(state, scope)
            await send(message)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not state.status:  # Hypercorn also sends this message when a response is complete.
                state.disconnected = True
                state.cancel_scope.cancel()

        refusal = None
        try:
            with state.cancel_scope:
                try:
                    scope["body"] = await self._read_body(scope, receive, state)
                except HTTPException as error:
                    refusal = error_response(error.status_code, error.detail)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(cancel_on_disconnect)
                if "body" in scope and not state.disconnected:
                    state.cancel_scope = trio.CancelScope(deadline=self._drain_deadline)
                    with state.cancel_scope:  # The app has nothing left to receive.
                        await self._app(scope, trio.sleep_forever, respond)
                if not (state.status or state.disconnected):
                    refusal = refusal or error_response(503, "the server is shutting down")
                    await refusal(scope, receive, respond)
                nursery.cancel_scope.cancel()
        finally:
            if not state.status:
                self._finish(state, scope)

    def _finish(self, state: _RequestState, scope: Scope) -> None:
        """Release what the request counted against the limits, and record its outcome."""
        self._admitted.discard(state)
        self._set_buffered(state, 0)
        scope.pop("body", None)
        self._record(scope, state.status or DISCONNECTED, trio.current_time() - scope["arrived"])

    def _set_buffered(self, state: _RequestState, size: int) -> HTTPException | None:
        """Count `size` bytes as held for a request. Returns a refusal if that breaks a limit."""
        self._buffered_bytes += size - state.buffered_bytes
        state.buffered_bytes = size
        if size > self._max_bytes:
            return self._too_large()
        if size and self._buffered_bytes > _MAX_BUFFERED_BODIES * self._max_bytes:
            return HTTPException(503, "the server is overloaded with large requests")
        return None

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"the request is over the limit of {self._max_bytes} bytes")

    def _admit(self, state: _RequestState, method: str, headers: Headers) -> HTTPException | None:
        """Count a request as in flight, or return a refusal, from its headers alone."""
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_bytes:
            return self._too_large()  # Before it takes a place or bytes that others could use.
        if method != "POST":  # Health and metrics answer under any load.
            return None
        if len(self._admitted) >= self._max_requests:
            return HTTPException(
                503, f"the server is overloaded, with {self._max_requests} requests in flight"
            )
        self._admitted.add(state)
        return None

    async def _read_body(self, scope: Scope, receive: Receive, state: _RequestState) -> bytes:
        """Return the decompressed body. Raises `HTTPException` if the request is refused."""
        headers = Headers(scope=scope)
        refusal = self._admit(state, scope["method"], headers)
        chunks, has_more = [], True
        with trio.CancelScope() as reading:
            while has_more:
                if refusal:
                    reading.deadline = scope["arrived"] + _DISCARD_TIMEOUT_S
                else:
                    reading.deadline = trio.current_time() + IDLE_TIMEOUT_S
                message = await receive()
                state.disconnected = message["type"] != "http.request"
                has_more = message.get("more_body", False)
                if refusal is None:
                    chunks.append(message.get("body", b""))
                    if refusal := self._set_buffered(state, state.buffered_bytes + len(chunks[-1])):
                        chunks.clear()
                        self._set_buffered(state, 0)
        if refusal or has_more:
            raise refusal or HTTPException(408, f"the body paused for over {IDLE_TIMEOUT_S} s")
        body = self._decompress(b"".join(chunks), headers.get("content-encoding"))
        if refusal := self._set_buffered(state, len(body)):
            raise refusal
        return body

    def _decompress(self, body: bytes, encoding: str | None) -> bytes:
        """Decompress at most one byte more than the limit, which the caller then refuses."""
        if (encoding or "identity").lower() == "identity":
            return body
        if str(encoding).lower() not in ("gzip", "deflate"):
            raise HTTPException(415, f"Content-Encoding {encoding!r} is not gzip or deflate")
        stream = zlib.decompressobj(zlib.MAX_WBITS + 32)  # Accepts a gzip or a zlib header.
        try:
            body = stream.decompress(body, self._max_bytes + 1)
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        if not stream.eof and len(body) <= self._max_bytes:
            raise HTTPException(400, f"the body's {encoding} stream is cut short")
        return body
