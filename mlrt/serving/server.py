"""Listens, serves until told to stop, and then drains."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping

import attrs
import trio

from mlrt.api.program import Program
from mlrt.api.runtime import open_runtime
from mlrt.errors import InputError
from mlrt.serving import connections
from mlrt.serving.routes import Service

_BACKLOG = 4096
_LAST_WORDS_S = 2  # After the drain, to tell the requests that were cancelled.


@attrs.frozen(kw_only=True)
class Settings:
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
    models: Mapping[str, Program],
    settings: Settings,
    started: Callable[[str], object],
    stopped: Callable[[], Awaitable[object]],
) -> None:
    """`started` gets the address. Draining begins when `stopped` returns."""
    async with open_runtime(settings.workers) as runtime:
        service = Service(
            models, runtime, settings.timeout, settings.max_requests, settings.max_request_bytes
        )

        async def drain() -> None:
            await stopped()
            service.gate.drain(settings.drain_timeout)

        listener = _listen(settings.host, settings.port)
        host, port = listener.getsockname()[:2]
        started(f"http://{f'[{host}]' if ':' in host else host}:{port}")
        grace = settings.drain_timeout + _LAST_WORDS_S
        await connections.serve(service.gate, listener, drain, grace)


def serve_until_signalled(
    models: Mapping[str, Program], settings: Settings, started: Callable[[str], object]
) -> None:
    async def main() -> None:
        stops = (signal.SIGTERM, signal.SIGINT)
        with trio.open_signal_receiver(*stops) as signals:

            async def stopped() -> None:
                await anext(signals)
                for each in stops:  # A second one ends the process at once.
                    signal.signal(each, signal.SIG_DFL)

            await serve(models, settings, started, stopped)

    trio.run(main)
