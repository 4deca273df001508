"""The protocol's HTTP routes, as an ASGI application over a `Service`."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import prometheus_client as prometheus
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from mlrt.serving import http_messages, json_text, protocol
from mlrt.serving.admission import Ticket
from mlrt.serving.errors import RequestError, as_request_error
from mlrt.serving.http_exchange import IDLE_TIMEOUT_S, JSON_TYPE, ClientWatch, Exchange, error_body
from mlrt.serving.models import Model
from mlrt.serving.pacing import Steps
from mlrt.serving.protocol import InferenceRequest, InferenceResponse
from mlrt.serving.service import Service, no_model_control_error

_EXCHANGE = "mlrt.exchange"  # The key of the `Exchange` in an ASGI scope.
# The usual request skips the router, which would be a twentieth of a small one's cost.
_INFER_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)/infer")
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


@attrs.frozen
class _Endpoint:
    """A route's handler that answers through the `Exchange`, without Starlette's objects."""

    handle: Callable[[Exchange], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handle(scope[_EXCHANGE])


class Routes:
    """The ASGI application. Only inference counts against the limits, so the rest answers."""

    def __init__(self, service: Service) -> None:
        self._service, self._watch = service, ClientWatch()
        models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        infer, infer_stream = _Endpoint(self._infer), _Endpoint(self._infer_stream)
        routes = [
            *(Route(f"{model}/infer", infer, methods=["POST"]) for model in models),
            Route("/v2/health/live", self._health),
            Route("/v2/health/ready", self._health),
            Route("/v2", self._server_metadata),
            Route("/metrics", self._scrape),
            Route("/v2/models/stats", self._all_statistics),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2/repository/models/{name}/load", self._model_control, methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", self._model_control, methods=["POST"]),
        ]
        for model in models:
            routes += [
                Route(f"{model}/infer_stream", infer_stream, methods=["POST"]),
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/config", self._model_config),
                Route(f"{model}/stats", self._statistics),
            ]
        self._router = Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        exchange = Exchange(scope, receive, send)
        # With an "app", the router raises its errors. An outer app's parameters are not ours.
        scope = exchange.scope = {"app": self, **scope, _EXCHANGE: exchange, "path_params": {}}
        try:
            if scope["method"] == "POST" and (match := _INFER_PATH.fullmatch(scope["path"])):
                scope["path_params"] = match.groupdict()
                return await self._infer(exchange)
            return await self._router(scope, receive, send)
        except HTTPException as error:
            refusal = RequestError(error.status_code, _routing_problem(error, scope))
            headers = Headers(error.headers).raw
            if scope["method"] == "POST":
                self._service.metrics.record("", refusal.status, 0, 0)
        except Exception as error:
            refusal, headers = as_request_error(error, scope["path"]).copy(), []
        finally:
            self._watch.discard(exchange)
            del scope[_EXCHANGE]  # Or the two would be a cycle, left to the garbage collector.
        await self._service.pacer.turn()  # So that health checks overtake a burst's refusals too.
        with contextlib.suppress(RequestError):  # The client has left.
            if exchange.has_responded:
                await exchange.write([b"data: ", error_body(refusal), b"\n\n"], is_last=True)
            else:
                await exchange.refuse(refusal, headers)

    async def _infer(self, exchange: Exchange) -> None:
        with self._ticket(exchange) as ticket:
            decoding = await self._receive(exchange, ticket)
            pieces, json_length = await self._service.infer(ticket, decoding, self._encode)
            ticket.answer(size := sum(map(len, pieces)))
            headers = [JSON_TYPE, (b"content-length", b"%d" % size)]
            if json_length is not None:
                headers[0] = (b"content-type", b"application/octet-stream")
                headers.append((http_messages.JSON_LENGTH_HEADER, b"%d" % json_length))
            await exchange.begin(200, headers)
            await exchange.write(pieces, is_last=True)

    async def _infer_stream(self, exchange: Exchange) -> None:
        """Answer with server-sent events. The status waits for the first, so that it can be 400."""

        async def send(event: list[bytes], is_last: bool = False) -> None:
            (ticket.answer if is_last else ticket.hold_response)(sum(map(len, event)))
            if not exchange.has_responded:
                await exchange.begin(200, list(_EVENT_HEADERS))
            await exchange.write(event, is_last)

        with self._ticket(exchange) as ticket:
            decoding = await self._receive(exchange, ticket)
            last = await self._service.infer(ticket, decoding, self._encode_event, send)
            await send(last, is_last=True)

    def _ticket(self, exchange: Exchange) -> Ticket:
        name = exchange.scope["path_params"]["name"]
        return Ticket(self._service.admission, exchange.client, name)

    async def _receive(self, exchange: Exchange, ticket: Ticket) -> Steps[InferenceRequest]:
        """Admit a request and read its body. Returns the steps that decode it."""
        service = self._service
        service.admission.requests.check(exchange.declared_length())  # A retry would not help.
        ticket.model = model = self._model(exchange.scope)
        ticket.admit()
        self._watch.add(exchange, ticket.cancel)
        body = await exchange.read_body(ticket.hold_request, service.pacer)
        json_length = exchange.headers.get(http_messages.JSON_LENGTH_HEADER)
        return http_messages.parse_request(body, json_length, model)

    def _encode(
        self, request: InferenceRequest, response: InferenceResponse
    ) -> Steps[tuple[list[bytes], int | None]]:
        limit = self._service.limits.max_response_bytes
        return http_messages.encode_response(response, request.outputs, limit)

    def _encode_event(self, _: InferenceRequest, response: InferenceResponse) -> Steps[list[bytes]]:
        limit = self._service.limits.max_response_bytes
        pieces, _length = yield from http_messages.encode_response(response, {}, limit)
        return [b"data: ", *pieces, b"\n\n"]

    def _model(self, scope: Scope) -> Model:
        path = scope["path_params"]
        return self._service.catalog.find(path["name"], path.get("version", ""))

    async def _server_metadata(self, request: Request) -> Response:
        return _json(self._service.metadata)

    async def _health(self, request: Request) -> Response:
        """Report the server as healthy, which it is whenever it can answer.

        Models load and warm up before the port opens, and the port closes when draining begins.
        """
        return _json({"live": True, "ready": True})

    async def _scrape(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._service.metrics.registry)
        return Response(text, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _model_metadata(self, request: Request) -> Response:
        return _json(self._model(request.scope).metadata())

    async def _model_ready(self, request: Request) -> Response:
        return _json({"name": self._model(request.scope).name, "ready": True})

    async def _model_config(self, request: Request) -> Response:
        return _json(self._model(request.scope).config())

    async def _statistics(self, request: Request) -> Response:
        path = request.path_params
        return _json(self._service.statistics(path["name"], path.get("version", "")))

    async def _all_statistics(self, request: Request) -> Response:
        if model := self._service.catalog.served.get("stats"):  # Its metadata has this same path.
            return _json(model.metadata() | self._service.statistics("", ""))
        return _json(self._service.statistics("", ""))

    async def _index(self, request: Request) -> Response:
        def check_size(size: int) -> None:
            if size > json_text.PIECE_BYTES:
                raise RequestError(413, f"the request is over {json_text.PIECE_BYTES} bytes")

        try:
            async with asyncio.timeout(IDLE_TIMEOUT_S):
                body = await request.scope[_EXCHANGE].read_body(check_size, self._service.pacer)
        except TimeoutError:
            raise RequestError(408, f"the body took over {IDLE_TIMEOUT_S} s") from None
        only_ready = protocol.field(
            json_text.loads(body or b"{}"), "ready", bool, "the request", False
        )
        return _json(self._service.catalog.index(only_ready))

    async def _model_control(self, request: Request) -> Response:
        raise no_model_control_error()


def _routing_problem(error: HTTPException, scope: Scope) -> str:
    """Say why the router refused a request. Its own message is only the name of the status."""
    if allowed := Headers(error.headers).get("allow"):
        return f"this route takes {allowed}, not {scope['method']}"
    root = scope.get("root_path", "")
    return f"there is no such route: for inference, POST to {root}/v2/models/NAME/infer"


def _json(content: Any) -> Response:
    return Response(json_text.dumps(content), media_type="application/json")
