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

from mlrt.api.program import Program
from mlrt.api.runtime import Runtime
from mlrt.errors import DeadlineError, Error, InputError, KernelError, OverloadedError, printable
from mlrt.ir.registry import RESERVED
from mlrt.serving import protocol
from mlrt.serving.gate import Gate, error_response
from mlrt.serving.metrics import Metrics

_log = logging.getLogger("mlrt")


class Service:
    """`gate` is the ASGI application."""

    def __init__(
        self,
        models: Mapping[str, Program],
        runtime: Runtime,
        timeout: float | None,
        max_requests: int,
        max_bytes: int,
    ) -> None:
        self._models, self._runtime, self._timeout = models, runtime, timeout
        self._metadata = {name: protocol.metadata(name, each) for name, each in models.items()}
        self._metrics = Metrics(models, runtime, lambda: self.gate.in_flight)
        routes = [
            Route("/v2", self._server),
            Route("/v2/health/live", self._health),
            Route("/v2/health/ready", self._health),
            Route("/metrics", self._scrape),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.insert(0, Route(f"{model}/infer", self._infer, methods=["POST"]))
            routes += [Route(model, self._model), Route(f"{model}/ready", self._ready)]
        handlers = dict.fromkeys([HTTPException, Error, Exception], _refuse)
        app = Starlette(routes=routes, exception_handlers=handlers)
        self.gate: Gate = Gate(app, max_requests, max_bytes, self._metrics.record)

    async def _server(self, request: Request) -> Response:
        version = importlib.metadata.version("mlrt")
        return JSONResponse(
            {"name": "mlrt", "version": version, "extensions": ["binary_tensor_data"]}
        )

    async def _health(self, request: Request) -> Response:
        """Models load before the port opens, and it closes when draining begins."""
        return JSONResponse({"live": True, "ready": True})

    async def _scrape(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._metrics.registry)
        return Response(text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    def _name(self, request: Request) -> str:
        name: str = request.path_params["name"]
        if name not in self._models:
            raise HTTPException(404, f"there is no model {name!r}: there are {list(self._models)}")
        if request.path_params.get("version", protocol.VERSION) != protocol.VERSION:
            raise HTTPException(404, f"model {name!r} has only version {protocol.VERSION}")
        return name

    async def _model(self, request: Request) -> Response:
        return JSONResponse(self._metadata[self._name(request)])

    async def _ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._name(request), "ready": True})

    async def _infer(self, request: Request) -> Response:
        program = self._models[name := self._name(request)]
        length = request.headers.get(protocol.JSON_LENGTH)
        asked = protocol.parse(request.scope.pop("body"), length, program.output_names)
        timeout = min(math.inf if each is None else each for each in (asked.timeout, self._timeout))
        with trio.move_on_at(request.scope["arrived"] + timeout) as limited:
            results = await self._runtime.run(program, asked.inputs)
        if limited.cancelled_caught:
            raise DeadlineError(f"the request did not finish within its timeout of {timeout} s")
        body, json_length = protocol.answer(name, asked, results)
        if json_length is None:
            return Response(body, media_type="application/json")
        headers = {protocol.JSON_LENGTH: str(json_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    status = _status(error)
    if not isinstance(error, Error):  # Starlette raises it again, and Hypercorn logs it.
        return error_response(status, f"the server failed with {type(error).__name__}")
    if status == 500:
        # On one line, since it may quote a client, who could otherwise forge the next.
        _log.error("%s", printable(f"{request.scope['path']}: {error}").replace("\n", "\\n"))
    return error_response(status, str(error))


def _status(error: Exception) -> int:
    if isinstance(error, KernelError) and not isinstance(error.__cause__, MemoryError):
        # A built-in kernel fails only for what it is given, as with a token that is out of range.
        return 400 if error.kernel.startswith(RESERVED) else 500
    statuses = {InputError: 400, OverloadedError: 503, DeadlineError: 504}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 500)
