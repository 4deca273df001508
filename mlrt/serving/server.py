"""Listens, serves until told to stop, and then drains."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping

import attrs
import trio

from mlrt.api.runtime import Runnable, open_runtime
from mlrt.errors import InputError
from mlrt.serving import connections
from mlrt.serving.routes import Service

_BACKLOG = 4096  # Room for a burst of connections, which would otherwise be dropped.
_CLOSE_GRACE_S = 2  # Time after the drain in which to send 503 to the cancelled requests.


@attrs.frozen(kw_only=True)
class Settings:
    """The options of `mlrt serve` that apply to the whole server. Times are in seconds."""

    host: str
    port: int
    workers: int | None
    timeout: float | None
    max_requests: int
    max_request_bytes: int
    drain_timeout: float


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code > 0 else error
        raise InputError(f"cannot listen on {host!r}, port {port}: {reason}") from None


async def serve(
    models: Mapping[str, Runnable],
    settings: Settings,
    started: Callable[[str], object],
    stopped: Callable[[], Awaitable[object]],
) -> None:
    """Serve `models` until `stopped()` returns, and then drain. `started` gets the server's URL."""
    async with open_runtime(settings.workers) as runtime:
        service = Service(
            models, runtime, settings.timeout, settings.max_requests, settings.max_request_bytes
        )

        async def drain() -> None:
            await stopped()
            service.app.drain(settings.drain_timeout)

        listener = _listen(settings.host, settings.port)
        host, port = listener.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        started(f"http://{url_host}:{port}")
        grace = settings.drain_timeout + _CLOSE_GRACE_S
        await connections.serve(service.app, listener, drain, grace)


def serve_until_signalled(
    models: Mapping[str, Runnable], settings: Settings, started: Callable[[str], object]
) -> None:
    """Run `serve` under trio until SIGTERM or Ctrl-C."""

    async def main() -> None:
        stop_signals = (signal.SIGTERM, signal.SIGINT)
        with trio.open_signal_receiver(*stop_signals) as signals:

            async def stopped() -> None:
                await anext(signals)
                for number in stop_signals:  # A second signal ends the process at once.
                    signal.signal(number, signal.SIG_DFL)

            await serve(models, settings, started, stopped)

    trio.run(main)
