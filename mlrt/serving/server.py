"""Listens for HTTP and gRPC, serves until told to stop, and then drains."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from mlrt.errors import InputError
from mlrt.serving import connections
from mlrt.serving.repository import Repository
from mlrt.serving.routes import Routes
from mlrt.serving.service import Service

if TYPE_CHECKING:
    from mlrt.serving.grpc_server import GrpcServer

_CLOSE_GRACE_S = 2  # Time after the drain in which to send 503 to the cancelled requests.


@attrs.frozen(kw_only=True)
class Settings:
    """The options of `mlrt serve` that are about its ports. Times are in seconds."""

    host: str
    port: int
    grpc_port: int | None
    keep_alive: float
    drain_timeout: float


async def serve(
    service: Service,
    repository: Repository | None,
    settings: Settings,
    started: Callable[[str], object],
    stopped: Callable[[], Awaitable[object]],
) -> None:
    """Serve until `stopped()` returns, and then drain. `started` gets each protocol's URL."""
    with _listening_errors(settings.host, settings.port):
        listener = connections.listen(settings.host, settings.port)
    with listener:
        host, port = listener.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        urls, grpc_server = [f"http://{url_host}:{port}"], None
        if settings.grpc_port is not None:
            from mlrt.serving.grpc_server import GrpcServer  # Slow to import.

            with _listening_errors(settings.host, settings.grpc_port):
                if settings.grpc_port:  # gRPC's own error does not say why a port is refused.
                    connections.listen(host, settings.grpc_port).close()
                grpc_server = GrpcServer(service, settings.keep_alive)
                grpc_port = await grpc_server.listen(f"{url_host}:{settings.grpc_port}")
            urls.append(f"grpc://{url_host}:{grpc_port}")
        http_server = connections.HttpServer(Routes(service), settings.keep_alive)
        serving = asyncio.create_task(http_server.serve([listener]))
        try:
            if repository is not None:
                repository.watch()
            for url in urls:
                started(url)
            await stopped()
        finally:
            await _drain(service, http_server, serving, grpc_server, settings.drain_timeout)


async def _drain(
    service: Service,
    http_server: connections.HttpServer,
    serving: asyncio.Task[None],
    grpc_server: GrpcServer | None,
    seconds: float,
) -> None:
    """Close the ports, and give requests `seconds` to finish before they are cancelled."""
    loop, grace = asyncio.get_running_loop(), seconds + _CLOSE_GRACE_S
    http_server.should_exit = True
    timers = [
        loop.call_later(seconds, service.admission.close),
        loop.call_later(grace, http_server.abort_connections),
    ]
    if grpc_server is not None:
        await grpc_server.stop(grace)
    await serving
    for timer in timers:
        timer.cancel()


@contextlib.contextmanager
def _listening_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, RuntimeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else error
        raise InputError(f"cannot listen on {host!r}, port {port}: {reason}") from None


def serve_until_signalled(
    service: Service,
    repository: Repository | None,
    settings: Settings,
    started: Callable[[str], object],
) -> None:
    """Run `serve` on a new event loop, until SIGTERM or Ctrl-C."""

    async def main() -> None:
        stop_signals, stopping = (signal.SIGTERM, signal.SIGINT), asyncio.Event()
        loop = asyncio.get_running_loop()

        def stop(*_: object) -> None:
            loop.call_soon_threadsafe(stopping.set)
            for number in stop_signals:  # A second signal ends the process at once.
                signal.signal(number, signal.SIG_DFL)

        # Not `add_signal_handler`, which loses a signal if the workers' wake-ups fill its pipe.
        handlers = {number: signal.signal(number, stop) for number in stop_signals}
        try:
            await serve(service, repository, settings, started, stopping.wait)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    asyncio.run(main())
