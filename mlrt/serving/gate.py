"""What stands between Hypercorn and the routes: limits, and cancelling for a client that left.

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

DISCONNECTED = 499  # In metrics only. It is nginx's code for this.
SILENCE_S = 30  # The longest pause within a body.
_DISCARDING_S = 5  # How long a refused body is read.
_BODIES = 8  # All bodies held at once may be so many times the largest allowed.
_MAX_MESSAGE = 2000


def error_response(status: int, message: str) -> Response:
    body = json.dumps({"error": message[:_MAX_MESSAGE]})
    return Response(body, status, {"retry-after": "1"} if status == 503 else {}, "application/json")


@attrs.define(eq=False)
class _Exchange:
    scope: trio.CancelScope
    status: int = 0  # Once the response has begun.
    held: int = 0  # Bytes.
    gone: bool = False


class Gate:
    """The routes find the body in `scope["body"]`, and when it began in `scope["arrived"]`."""

    def __init__(
        self,
        app: ASGIApp,
        max_requests: int,
        max_bytes: int,
        record: Callable[[Scope, int, float], None],
    ) -> None:
        self._app, self._record = app, record
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._admitted: set[_Exchange] = set()
        self._held = 0
        self._deadline = math.inf

    @property
    def in_flight(self) -> int:
        return len(self._admitted)

    def drain(self, seconds: float) -> None:
        """Requests that are not answered by then are cancelled, and told so."""
        self._deadline = trio.current_time() + seconds
        for exchange in self._admitted:
            exchange.scope.deadline = self._deadline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = _Exchange(trio.CancelScope(deadline=self._deadline))
        scope["arrived"] = trio.current_time()

        async def respond(message: Message) -> None:
            if not exchange.status:
                exchange.status, exchange.scope.deadline = message["status"], math.inf
                self._dismiss(exchange, scope)
            await send(message)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not exchange.status:  # Hypercorn says the same when a response is complete.
                exchange.gone = True
                exchange.scope.cancel()

        refusal = None
        try:
            with exchange.scope:
                try:
                    scope["body"] = await self._read(scope, receive, exchange)
                except HTTPException as error:
                    refusal = error_response(error.status_code, error.detail)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                if "body" in scope and not exchange.gone:
                    exchange.scope = trio.CancelScope(deadline=self._deadline)
                    with exchange.scope:
                        await self._app(scope, trio.sleep_forever, respond)
                if not (exchange.status or exchange.gone):
                    refusal = refusal or error_response(503, "the server is shutting down")
                    await refusal(scope, receive, respond)
                nursery.cancel_scope.cancel()
        finally:
            if not exchange.status:
                self._dismiss(exchange, scope)

    def _dismiss(self, exchange: _Exchange, scope: Scope) -> None:
        self._admitted.discard(exchange)
        self._hold(exchange, 0)
        scope.pop("body", None)
        self._record(scope, exchange.status or DISCONNECTED, trio.current_time() - scope["arrived"])

    def _hold(self, exchange: _Exchange, size: int) -> HTTPException | None:
        self._held, exchange.held = self._held + size - exchange.held, size
        if size > self._max_bytes:
            return self._too_large()
        if size and self._held > _BODIES * self._max_bytes:
            return HTTPException(503, "the server is overloaded with large requests")
        return None

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"the request is over the limit of {self._max_bytes} bytes")

    async def _read(self, scope: Scope, receive: Receive, exchange: _Exchange) -> bytes:
        refusal, chunks, more = None, [], True
        headers = Headers(scope=scope)
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_bytes:
            refusal = self._too_large()  # Before it takes a place or bytes that others could use.
        elif scope["method"] == "POST":  # Health and metrics answer under any load.
            if len(self._admitted) < self._max_requests:
                self._admitted.add(exchange)
            else:
                refusal = HTTPException(
                    503, f"the server is overloaded, with {self._max_requests} requests in flight"
                )
        with trio.CancelScope() as reading:
            while more:
                now = trio.current_time()
                reading.deadline = scope["arrived"] + _DISCARDING_S if refusal else now + SILENCE_S
                message = await receive()
                exchange.gone, more = (
                    message["type"] != "http.request",
                    message.get("more_body", False),
                )
                if refusal is None:
                    chunks.append(message.get("body", b""))
                    if refusal := self._hold(exchange, exchange.held + len(chunks[-1])):
                        chunks.clear()
                        self._hold(exchange, 0)
        if refusal or more:
            raise refusal or HTTPException(408, f"the body paused for over {SILENCE_S} s")
        body = self._decoded(b"".join(chunks), headers.get("content-encoding"))
        if refusal := self._hold(exchange, len(body)):
            raise refusal
        return body

    def _decoded(self, body: bytes, encoding: str | None) -> bytes:
        if (encoding or "identity").lower() == "identity":
            return body
        if str(encoding).lower() not in ("gzip", "deflate"):
            raise HTTPException(415, f"Content-Encoding {encoding!r} is not gzip or deflate")
        stream = zlib.decompressobj(zlib.MAX_WBITS + 32)  # With either header.
        try:
            body = stream.decompress(body, self._max_bytes + 1)
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        if not stream.eof and len(body) <= self._max_bytes:
            raise HTTPException(400, f"the body's {encoding} stream is cut short")
        return body
