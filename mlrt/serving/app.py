"""`InferenceApp`, the public ASGI application."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from mlrt.api.runtime import Runnable
from mlrt.errors import InputError
from mlrt.serving.admission import Limits
from mlrt.serving.preparation import ModelOptions
from mlrt.serving.repository import POLL_INTERVAL_S, Repository
from mlrt.serving.routes import Routes
from mlrt.serving.service import Service

_DEFAULTS = Limits()


class InferenceApp:
    """The HTTP routes of `mlrt serve`, as an ASGI application for a server that runs on asyncio.

    Making one loads and warms up its models. It has nothing to start or stop, so it works where it
    is mounted in another application, and gets no lifespan events. docs/serving.md has the routes.

    Args:
        models: The programs or decorated functions to serve, by name. Each is served as it is, so
            pass `program.batched()` for batching.
        repository: A folder laid out as NAME/VERSION/, whose models are served too, and batched
            where they can be. It is watched from the first request on.
        workers: How many threads may compute at once, for all the models that have no runtime
            from `with_options`. The default is that of `mlrt.open_runtime`.
        timeout: The seconds from a request's arrival until it gets a 504.
        max_requests: The most requests in flight. Others get a 503.
        max_request_bytes: The largest request body, decompressed. A larger one gets a 413.
        max_response_bytes: The largest response body. A request for a larger one gets a 413.

    Raises:
        InputError: A name or an option is not valid, or the repository cannot be read.
        ProgramError: One of `models` takes or gives values that the protocol cannot carry.

    Example:
        >>> from starlette.applications import Starlette
        >>> negate = mlrt.trace(lambda x: -x, mlrt.TensorSpec(("n",), "float32"))
        >>> site = Starlette()
        >>> site.mount("/inference", InferenceApp({"negate": negate.batched()}, timeout=5))
    """

    def __init__(
        self,
        models: Mapping[str, Runnable] = {},
        *,
        repository: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        timeout: float | None = None,
        max_requests: int = _DEFAULTS.max_requests,
        max_request_bytes: int = _DEFAULTS.max_request_bytes,
        max_response_bytes: int = _DEFAULTS.max_response_bytes,
    ) -> None:
        if not isinstance(models, Mapping):
            raise InputError(f"models must map names to programs, not be a {type(models).__name__}")
        for name, runnable in models.items():
            if not isinstance(runnable, Runnable):
                raise InputError(
                    f"model {name!r} must be an mlrt.Program, as from mlrt.load, or a function "
                    f"decorated with @mlrt.function, not {type(runnable).__name__}"
                )
        limits = Limits(
            timeout=timeout,
            max_requests=max_requests,
            max_request_bytes=max_request_bytes,
            max_response_bytes=max_response_bytes,
        )
        service = Service(limits, workers)
        for name, runnable in models.items():
            service.catalog.served[name] = service.prepare(name, "1", runnable, {})
        self._routes, self._repository = Routes(service), None
        if repository is not None:
            load = functools.partial(ModelOptions().load, service)
            self._repository = Repository(Path(repository), service, load, POLL_INTERVAL_S)

    async def __call__(
        self,
        scope: MutableMapping[str, Any],
        receive: Callable[[], Awaitable[MutableMapping[str, Any]]],
        send: Callable[[MutableMapping[str, Any]], Awaitable[None]],
    ) -> None:
        if self._repository is not None:
            self._repository.watch()
        await self._routes(scope, receive, send)
