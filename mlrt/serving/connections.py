"""Configures uvicorn, and adds the two limits on a request's head that it lacks.

The event loop is asyncio's own. uvloop accepts only one connection in each iteration, so while the
loop is busy a burst waits unseen in the accept queue, with health checks behind it.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mlrt.serving.http_exchange import IDLE_TIMEOUT_S

BACKLOG = 4096  # Room for a burst of connections, which would otherwise be dropped.
_MAX_HEAD_BYTES = 64 << 10
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n"


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Its connections inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Only Linux has this option, which drops a client that stops reading.
    with contextlib.suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, IDLE_TIMEOUT_S * 1000)
    return listener


class HttpServer(uvicorn.Server):
    """Serves `app` from `serve` until `should_exit`, and then until its connections have closed."""

    def __init__(self, app: ASGIApp, keep_alive_s: float) -> None:
        self._transports: set[asyncio.Transport] = set()

        class Connection(_LimitedConnection):
            open_transports, patience_s = self._transports, keep_alive_s

        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=math.ceil(keep_alive_s),
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller, who stops gRPC too."""
        yield

    def abort_connections(self) -> None:
        for transport in self._transports.copy():
            transport.abort()


class _LimitedConnection(HttpToolsProtocol):
    """Closes a connection whose request's head is endless, or never comes.

    It overrides only methods of `asyncio.Protocol`, and the callbacks that httptools documents.
    """

    open_transports: set[asyncio.Transport]
    patience_s: float
    _head_bytes: int | None = 0  # Received since the last request. None during a request's body.
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._transport: asyncio.Transport = transport
        self.open_transports.add(transport)
        self._close_after(max(self.patience_s, IDLE_TIMEOUT_S))

    def connection_lost(self, exc: Exception | None) -> None:
        self.open_transports.discard(self._transport)
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes == 0 and b"h2c\r\n" in data:
            # Java's client offers HTTP/2 by default, and httptools then skips the request's body.
            head, blank_line, rest = data.partition(b"\r\n\r\n")
            data = _H2C_OFFER.sub(b"", head) + blank_line + rest
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes and self._head_bytes > _MAX_HEAD_BYTES:
            self._transport.write(_HEAD_TOO_LARGE)
            self._transport.close()
        elif self._head_bytes and self._timer is None:
            self._close_after(IDLE_TIMEOUT_S)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._close_after(None)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _close_after(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._transport.close)
