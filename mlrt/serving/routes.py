"""The protocol's routes, and the status that each error gets."""

from __future__ import annotations

import importlib.metadata
import logging
import math
from collections.abc import Mapping

import prometheus_client as prometheus
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlrt.api.program import as_program
from mlrt.api.runtime import Runnable, Runtime
from mlrt.errors import (
    DeadlineError,
    Error,
    InputError,
    KernelError,
    OverloadedError,
    escape_controls,
)
from mlrt.ir.registry import RESERVED
from mlrt.serving import protocol
from mlrt.serving.metrics import Metrics
from mlrt.serving.middleware import RequestLimiter, error_response

_log = logging.getLogger("mlrt")


class Service:
    """The handlers of the routes. `app` is the whole ASGI application, with its middleware."""

    def __init__(
        self,
        models: Mapping[str, Runnable],
        runtime: Runtime,
        timeout: float | None,
        max_requests: int,
        max_bytes: int,
    ) -> None:
        self._models = {name: as_program(model) for name, model in models.items()}
        self._runtime, self._timeout = runtime, timeout
        self._metadata = {
            name: protocol.model_metadata(name, program) for name, program in self._models.items()
        }
        self._metrics = Metrics(self._models, runtime, lambda: self.app.in_flight)
        routes = [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._health),
            Route("/v2/health/ready", self._health),
            Route("/metrics", self._scrape),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.insert(0, Route(f"{model}/infer", self._infer, methods=["POST"]))
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._model_ready),
            ]
        handlers = dict.fromkeys([HTTPException, Error, Exception], _handle_error)
        router = Starlette(routes=routes, exception_handlers=handlers)
        self.app: RequestLimiter = RequestLimiter(
            router, max_requests, max_bytes, self._metrics.record
        )

    async def _server_metadata(self, request: Request) -> Response:
        version = importlib.metadata.version("mlrt")
        return JSONResponse(
            {"name": "mlrt", "version": version, "extensions": ["binary_tensor_data"]}
        )

    async def _health(self, request: Request) -> Response:
        """Report the server as healthy, which it is whenever it can answer.

        Models load before the port opens, and the port closes when draining begins.
        """
        return JSONResponse({"live": True, "ready": True})

    async def _scrape(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._metrics.registry)
        return Response(text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    def _model_name(self, request: Request) -> str:
        """Return the model that the path names. Raises a 404 for an unknown model or version."""
        name: str = request.path_params["name"]
        if name not in self._models:
            raise HTTPException(404, f"there is no model {name!r}: there are {list(self._models)}")
        if request.path_params.get("version", protocol.VERSION) != protocol.VERSION:
            raise HTTPException(404, f"model {name!r} has only version {protocol.VERSION}")
        return name

    async def _model_metadata(self, request: Request) -> Response:
        return JSONResponse(self._metadata[self._model_name(request)])

    async def _model_ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._model_name(request), "ready": True})

    async def _infer(self, request: Request) -> Response:
        program = self._models[name := self._model_name(request)]
        length = request.headers.get(protocol.JSON_LENGTH_HEADER)
        inference = protocol.parse_request(request.scope.pop("body"), length, program.output_names)
        limits = (inference.timeout, self._timeout)
        timeout = min(math.inf if limit is None else limit for limit in limits)
        with trio.move_on_at(request.scope["arrived"] + timeout) as deadline:
            results = await self._runtime.run(program, inference.inputs)
        if deadline.cancelled_caught:
            raise DeadlineError(f"the request did not finish within its timeout of {timeout} s")
        body, json_length = protocol.encode_response(name, inference, results)
        if json_length is None:
            return Response(body, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(json_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    status = _http_status(error)
    if not isinstance(error, Error):  # Starlette raises the error again, and Hypercorn logs it.
        return error_response(status, f"the server failed with {type(error).__name__}")
    if status == 500:
        # Keep it on one line: it may quote a client, who could otherwise forge a line of the log.
        _log.error("%s", escape_controls(f"{request.scope['path']}: {error}").replace("\n", "\\n"))
    return error_response(status, str(error))


def _http_status(error: Exception) -> int:
    if isinstance(error, KernelError) and not isinstance(error.__cause__, MemoryError):
        # A built-in kernel fails only on bad input, such as a token that is out of range.
        return 400 if error.kernel.startswith(RESERVED) else 500
    statuses = {InputError: 400, OverloadedError: 503, DeadlineError: 504}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 500)
