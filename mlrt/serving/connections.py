"""Accepts connections, and gives each to Hypercorn's trio worker to speak HTTP on.

`hypercorn.trio.serve` would do that too. But there one connection's exception, as from a malformed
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

from mlrt.serving.gate import SILENCE_S

_log = logging.getLogger("mlrt")


async def serve(
    app: ASGIApp, listening: socket.socket, stopped: Callable[[], Awaitable[object]], grace: float
) -> None:
    """The port closes when `stopped` returns, and the last connection `grace` seconds later."""
    config, context = Config(), WorkerContext(None)
    config.loglevel, config.keep_alive_max_requests = "WARNING", 2**62
    speak = functools.partial(TCPServer, ASGIWrapper(app), config, context)  # type: ignore[arg-type]
    streams: set[trio.SocketStream] = set()

    async def connection(stream: trio.SocketStream) -> None:
        streams.add(stream)
        with contextlib.suppress(AttributeError, OSError):  # Linux drops one who stops reading.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_S * 1000)
        try:
            await speak(ConnectionState({}), stream).run()  # type: ignore[arg-type]
        except Exception as error:
            _log.warning("a connection was dropped: %.300a", error)
        finally:
            streams.discard(stream)

    async def cut_off() -> None:
        await context.terminated.wait()
        await trio.sleep(grace)
        for stream in streams:
            stream.socket.close()  # Hypercorn shields its writes from cancellation.
        connections.cancel_scope.cancel()

    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listening))]
    async with trio.open_nursery() as timer:
        timer.start_soon(cut_off)
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                accept = functools.partial(trio.serve_listeners, handler_nursery=connections)
                accepting.start_soon(accept, connection, listeners)
                await stopped()
                accepting.cancel_scope.cancel()
            await context.terminated.set()
        timer.cancel_scope.cancel()
