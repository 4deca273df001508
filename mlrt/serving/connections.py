"""Accepts connections, and gives each to Hypercorn's trio worker to speak HTTP on.

This replaces `hypercorn.trio.serve`, in which one connection's exception, as from a malformed
header, ends the server, and a client that never reads its response holds up the exit.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
from collections.abc import Awaitable, Callable

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp

from mlrt.serving.middleware import IDLE_TIMEOUT_S

_log = logging.getLogger("mlrt")


async def serve(
    app: ASGIApp, listening: socket.socket, stopped: Callable[[], Awaitable[object]], grace: float
) -> None:
    """Serve `app` until `stopped()` returns.

    The port then closes at once, and any connections that are left close `grace` seconds later.
    """
    config, context = Config(), WorkerContext(None)
    config.loglevel, config.keep_alive_max_requests = "WARNING", 2**62
    http_connection = functools.partial(TCPServer, ASGIWrapper(app), config, context)  # type: ignore[arg-type]
    streams: set[trio.SocketStream] = set()

    async def handle_connection(stream: trio.SocketStream) -> None:
        streams.add(stream)
        # Only Linux has this option, which drops a client that stops reading.
        with contextlib.suppress(AttributeError, OSError):
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, IDLE_TIMEOUT_S * 1000)
        try:
            await http_connection(ConnectionState({}), stream).run()  # type: ignore[arg-type]
        except Exception as error:
            _log.warning("a connection was dropped: %.300a", error)
        finally:
            streams.discard(stream)

    async def close_after_grace() -> None:
        await context.terminated.wait()
        await trio.sleep(grace)
        for stream in streams:
            stream.socket.close()  # Hypercorn shields its writes from cancellation.
        connections.cancel_scope.cancel()

    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listening))]
    async with trio.open_nursery() as timer:
        timer.start_soon(close_after_grace)
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                accept = functools.partial(trio.serve_listeners, handler_nursery=connections)
                accepting.start_soon(accept, handle_connection, listeners)
                await stopped()
                accepting.cancel_scope.cancel()
            await context.terminated.set()
        timer.cancel_scope.cancel()
