"""One HTTP request and its response, over ASGI: reading a body within limits, and sending one."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import zlib
from collections.abc import Callable, Sequence
from time import monotonic

from starlette.types import Receive, Scope, Send

from mlrt.serving import json_text
from mlrt.serving.errors import DISCONNECTED, RequestError
from mlrt.serving.pacing import Pacer, Steps

Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")
IDLE_TIMEOUT_S = 30  # The longest that a client may pause within a request's or response's body.
_MIN_BYTES_PER_S = 1000  # Once it has had `IDLE_TIMEOUT_S`, an upload must average this.
_DISCARD_S = 5  # How long the rest of a refused request's body is waited for.
_LINGER_S = 1  # How long it is read after the response, before the connection is closed.
_WATCH_AFTER_S = 0.005
_CHUNK_BYTES = 256 << 10  # How much is decompressed in one step, or given to the server to send.


class ClientWatch(threading.local):
    """Cancels the requests whose clients stall or leave.

    That takes a task for each, which would be a fifth of the cost of a small request. So one timer
    starts them, for the requests that are still there when it fires. Each thread's event loop has
    its own.
    """

    def __init__(self) -> None:
        self._unwatched: dict[Exchange, Callable[[RequestError], None]] = {}
        self._tasks: dict[Exchange, asyncio.Task[None]] = {}
        self._timer_loop: asyncio.AbstractEventLoop | None = None  # None unless the timer is set.

    def add(self, exchange: Exchange, cancel: Callable[[RequestError], None]) -> None:
        self._unwatched[exchange] = cancel
        if self._timer_loop is not (loop := asyncio.get_running_loop()):
            self._timer_loop = loop
            loop.call_later(_WATCH_AFTER_S, self._start_tasks)

    def discard(self, exchange: Exchange) -> None:
        if self._unwatched.pop(exchange, None) is None and exchange in self._tasks:
            self._tasks.pop(exchange).cancel()

    def _start_tasks(self) -> None:
        for exchange, cancel in self._unwatched.items():
            self._tasks[exchange] = asyncio.create_task(exchange.watch_client(cancel))
        self._unwatched, self._timer_loop = {}, None


class Exchange:
    """A request whose headers have arrived.

    Attributes:
        headers: By their names, in lower case.
        has_responded: Whether the response has begun.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.has_responded = False
        self._has_more = True  # Whether some of the body is still to be received.
        self._is_reading = False
        self._began = monotonic()
        self._upload_due = self._began  # More body must come within `IDLE_TIMEOUT_S` of this.
        self._body_read: asyncio.Event | None = None

    def client(self) -> str:
        host, port = self.scope.get("client") or ("-", "-")
        return f"{host}:{port} HTTP"

    def declared_length(self) -> float:
        length = self.headers.get(b"content-length", b"")
        return float(length) if length.isdigit() else 0

    async def read_body(self, hold: Callable[[int], None], pacer: Pacer) -> json_text.Text:
        """Return the body, decompressed. `hold` is told each new size, and raises to refuse it."""
        encoding = self.headers.get(b"content-encoding", b"").decode("latin-1").lower()
        if encoding not in ("", "identity", "gzip", "deflate"):
            raise RequestError(415, f"Content-Encoding {encoding!r} is not gzip or deflate")
        self._is_reading = True
        body: json_text.Text = await self._receive_chunk()
        hold(len(body))
        if self._has_more:
            body = bytearray(body)
            while self._has_more:
                self._upload_due = min(monotonic(), self._began + len(body) / _MIN_BYTES_PER_S)
                body += await self._receive_chunk()
                hold(len(body))
        if self._body_read is not None:
            self._body_read.set()
        if encoding in ("", "identity"):
            return body
        return await pacer.run(_decompress(body, encoding, hold))

    async def _receive_chunk(self) -> bytes:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        if message["type"] != "http.request":
            raise _disconnect_error()
        chunk: bytes = message.get("body", b"")
        return chunk

    async def watch_client(self, cancel: Callable[[RequestError], None]) -> None:
        """Call `cancel` if the body that `read_body` reads stalls, or the client then leaves."""
        self._body_read = asyncio.Event()
        while self._has_more:
            if (patience_s := self._upload_due + IDLE_TIMEOUT_S - monotonic()) <= 0:
                return cancel(RequestError(408, f"the body lagged for over {IDLE_TIMEOUT_S} s"))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        cancel(_disconnect_error())

    async def begin(self, status: int, headers: Headers) -> None:
        self.has_responded = True
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        except OSError:  # Which is how some servers say that the client has left.
            raise _disconnect_error() from None

    async def write(self, pieces: Sequence[bytes], is_last: bool) -> None:
        """Send `pieces` in chunks, so that the server copies little for a slow reader."""
        start = size = 0
        for index, piece in enumerate(pieces):
            if size >= _CHUNK_BYTES:
                await self._send_chunk(b"".join(pieces[start:index]), is_last=False)
                await asyncio.sleep(0)  # Sending itself waits only for a slow client.
                start, size = index, 0
            size += len(piece)
        await self._send_chunk(b"".join(pieces[start:]), is_last)

    async def _send_chunk(self, chunk: bytes, is_last: bool) -> None:
        try:
            await self._send(
                {"type": "http.response.body", "body": chunk, "more_body": not is_last}
            )
        except OSError:
            raise _disconnect_error() from None

    async def refuse(self, error: RequestError, headers: Headers) -> None:
        """Answer with `error`, and deal with what is unread of the body.

        Closing a connection with unread data resets it, and a client that is still sending might
        never see why. So the rest is read and dropped, for a while.
        """
        is_late = error.status in (408, 504)
        awaits_leave = not self._is_reading and b"expect" in self.headers
        if not (is_late or awaits_leave):
            await self._discard(_DISCARD_S)
        body = error_body(error)
        headers = [JSON_TYPE, (b"content-length", b"%d" % len(body)), *headers]
        if error.status == 503:
            headers.append((b"retry-after", b"1"))
        if self._has_more:
            headers.append((b"connection", b"close"))
        await self.begin(error.status, headers)
        if self._has_more:
            await self._send_chunk(body, is_last=False)
            await self._discard(_LINGER_S)
            body = b""
        await self._send_chunk(body, is_last=True)

    async def _discard(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError, RequestError):
            async with asyncio.timeout(seconds):
                while self._has_more:
                    await self._receive_chunk()


def error_body(error: RequestError) -> bytes:
    return json_text.dumps({"error": str(error)})


def _disconnect_error() -> RequestError:
    return RequestError(DISCONNECTED, "the client has left")


def _decompress(
    body: json_text.Text, encoding: str, hold: Callable[[int], None]
) -> Steps[bytearray]:
    stream = zlib.decompressobj(zlib.MAX_WBITS + 32)  # Accepts a gzip or a zlib header.
    result = bytearray()
    for start in range(0, len(body), _CHUNK_BYTES):
        pending: json_text.Text = body[start : start + _CHUNK_BYTES]
        size = math.inf
        while not stream.eof and (pending or size >= _CHUNK_BYTES):
            try:
                chunk = stream.decompress(pending, _CHUNK_BYTES)
            except zlib.error as error:
                raise RequestError(400, f"the body is not valid {encoding}: {error}") from None
            result += chunk
            pending, size = stream.unconsumed_tail, len(chunk)
            hold(len(result))
            yield
    if not stream.eof:
        raise RequestError(400, f"the body's {encoding} stream is cut short")
    return result
