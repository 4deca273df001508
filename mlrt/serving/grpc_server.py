"""The protocol's gRPC service, on the same event loop and the same `Service` as HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from mlrt.errors import escape_controls
from mlrt.serving import grpc_messages
from mlrt.serving.admission import Ticket, shutdown_error
from mlrt.serving.errors import RequestError
from mlrt.serving.pacing import Steps
from mlrt.serving.protocol import InferenceRequest, InferenceResponse
from mlrt.serving.service import Service, no_model_control_error

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MAX_DETAILS_BYTES = 2000  # Encoding may triple them, and clients refuse over 8 KB of metadata.
_MAX_STREAM_REQUESTS = 64  # In flight for one stream, which is not read while it has so many.
# A client's deadline passes a little before the server's copy of it, and shows as a cancellation.
_DEADLINE_SLACK_S = 0.05
_UPLOAD_TIMEOUT_S = 120  # For a whole message, since gRPC does not show an upload's progress.
_MAX_PENDING_CALLS = 1 << 16  # gRPC cancels calls beyond this many that wait for the event loop.


class GrpcServer:
    """Serves `service` once `listen` is called, until `stop`. Make it on the event loop."""

    def __init__(self, service: Service, keep_alive_s: float) -> None:
        self._service = service
        self._draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        options = {
            "grpc.max_receive_message_length": min(service.limits.max_request_bytes, 2**31 - 1),
            "grpc.max_connection_idle_ms": int(keep_alive_s * 1000),
            "grpc.so_reuseport": 0,  # Or a second server would share the port unnoticed.
            "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
            "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        }
        self._server = grpc.aio.server(options=list(options.items()))
        # Each registered method has its own queue, so health checks do not wait behind inferences.
        self._server.add_registered_method_handlers(_SERVICE_NAME, self._handlers())

    async def listen(self, address: str) -> int:
        """Start serving on HOST:PORT, and return the port. Raises `RuntimeError` if it cannot."""
        port = self._server.add_insecure_port(address)
        await self._server.start()
        return port

    async def stop(self, grace_s: float) -> None:
        """Close the port, and cancel any calls that are left after `grace_s`."""
        self._draining.set_result(None)
        await self._server.stop(grace_s)

    def _handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        service, find = self._service, self._service.catalog.find
        queries: dict[str, Callable[[Any], dict[str, Any]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": True},
            "ServerMetadata": lambda _: service.metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda model: find(model.name, model.version).metadata(),
            "ModelConfig": lambda model: {"config": find(model.name, model.version).config()},
            "ModelStatistics": lambda model: service.statistics(model.name, model.version),
            "RepositoryIndex": lambda request: {"models": service.catalog.index(request.ready)},
            "RepositoryModelLoad": _refuse_model_control,
            "RepositoryModelUnload": _refuse_model_control,
        }
        handlers = {name: _query_handler(name, query) for name, query in queries.items()}
        # Declared as a stream of one request, which is the same on the wire. So the handler starts
        # before the message is read, and an upload is admitted and timed as it is over HTTP.
        handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
        return handlers

    def _model_ready(self, request: Any) -> dict[str, Any]:
        model = self._service.catalog.served.get(request.name)
        return {"ready": model is not None and request.version in ("", model.version)}

    async def _infer(self, _: object, context: Context) -> bytes:
        try:
            with _GrpcTicket(self._service, context) as ticket:
                ticket.admit()
                decoding = ticket.accept(await _read_soon(context))
                response = await self._service.infer(ticket, decoding, ticket.encode)
                ticket.answer(len(response))
                return response
        except RequestError as error:
            refusal = error.copy()
        await _abort(context, refusal)

    async def _stream_infer(self, _: object, context: Context) -> None:
        await _Stream(self._service, context).serve(self._draining)


class _GrpcTicket(Ticket):
    """A ticket that is also bound by its call's deadline, and learns its model from the message."""

    def __init__(self, service: Service, context: Context) -> None:
        super().__init__(service.admission, lambda: f"{context.peer()} gRPC")
        self._service = service
        self._call_timeout: float | None = context.time_remaining()
        self.request_id, self._wants_empty_response = "", False

    def admit(self) -> None:
        self.limit_time(self._call_timeout)
        super().admit()

    def accept(self, data: bytes | None) -> Steps[InferenceRequest]:
        """Find the model that a message names. Returns the steps that decode it."""
        message = grpc_messages.parse_message(data)
        self.name, self.request_id = message.model_name, message.id
        flag = message.parameters.get("triton_enable_empty_final_response")
        self._wants_empty_response = flag is not None and flag.bool_param
        self.model = self._service.catalog.find(message.model_name, message.model_version)
        self.hold_request(len(data or b""))
        return grpc_messages.parse_request(message, self.model)

    def encode(self, _: InferenceRequest, response: InferenceResponse) -> Steps[bytes]:
        return grpc_messages.encode_response(response, self._service.limits.max_response_bytes)

    def wants_last_response(self) -> bool:
        """As in Triton, a stream of items ends with an empty response only on request."""
        assert self.model is not None
        return self._wants_empty_response or bool(self.model.outputs) or not self.model.emits

    def status_if_abandoned(self) -> int:
        waited = asyncio.get_running_loop().time() - self.arrived
        is_late = self._call_timeout is not None and waited > self._call_timeout - _DEADLINE_SLACK_S
        return 504 if is_late else super().status_if_abandoned()


class _Stream:
    """One call of `ModelStreamInfer`.

    Its requests run concurrently, so they can share batches. Those for models that emit are
    answered as their items come, and the others in the order of their arrival.
    """

    def __init__(self, service: Service, context: Context) -> None:
        self._service, self._context = service, context
        self._room = asyncio.Semaphore(min(_MAX_STREAM_REQUESTS, service.limits.max_requests))
        self._writing = asyncio.Lock()
        self._last_in_order: asyncio.Task[Any] | None = None

    async def serve(self, draining: asyncio.Future[None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._read(tasks))
            await asyncio.wait([reading, draining], return_when=asyncio.FIRST_COMPLETED)
            is_cut_short = reading.cancel()  # An idle stream must not hold up the exit.
        if is_cut_short:
            await _abort(self._context, shutdown_error())

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        while await self._room.acquire() and isinstance(data := await self._context.read(), bytes):
            tasks.create_task(self._answer(data))

    async def _answer(self, data: bytes) -> None:
        ticket, earlier = _GrpcTicket(self._service, self._context), None

        async def send_item(response: bytes) -> None:
            ticket.hold_response(len(response))
            await self._write(response)

        try:
            with ticket:
                try:
                    decoding = ticket.accept(data)
                finally:
                    if ticket.model is None or not ticket.model.emits:
                        earlier, self._last_in_order = self._last_in_order, asyncio.current_task()
                ticket.admit()
                response = await self._service.infer(ticket, decoding, ticket.encode, send_item)
                ticket.answer(len(response))
                if ticket.wants_last_response():
                    await self._write(response, earlier)
        except RequestError as error:
            response = grpc_messages.encode_stream_error(_details(error), ticket.request_id)
            await self._write(response, earlier)
        finally:
            self._room.release()

    async def _write(self, response: bytes, earlier: asyncio.Task[Any] | None = None) -> None:
        if earlier is not None and not earlier.done():
            await asyncio.wait([earlier])
        # gRPC allows one write at a time, and one that is cancelled is still under way.
        await self._writing.acquire()
        writing = asyncio.ensure_future(self._context.write(response))
        writing.add_done_callback(self._end_write)
        await asyncio.wait([writing])
        if writing.cancelled() or writing.exception():
            raise asyncio.CancelledError  # The call is over, and gRPC is about to cancel it.

    def _end_write(self, writing: asyncio.Future[None]) -> None:
        self._writing.release()
        if not writing.cancelled():
            writing.exception()  # Marks it as seen, in case the writer has left.


async def _read_soon(context: Context) -> bytes | None:
    """Return the call's one message, or None if it has none."""
    try:
        async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
            data = await context.read()
    except TimeoutError:
        raise RequestError(408, f"the request did not arrive in {_UPLOAD_TIMEOUT_S} s") from None
    return data if isinstance(data, bytes) else None


def _query_handler(method: str, query: Callable[[Any], dict[str, Any]]) -> Any:
    """Return the handler of a method whose response is what `query` gives, in its JSON form."""
    response_type = getattr(service_pb2, f"{method}Response")

    async def handle(request: Any, context: Context) -> Any:
        try:
            return json_format.ParseDict(
                query(request), response_type(), ignore_unknown_fields=True
            )
        except RequestError as error:
            await _abort(context, error)

    request_type = getattr(service_pb2, f"{method}Request")
    return grpc.unary_unary_rpc_method_handler(
        handle, request_type.FromString, response_type.SerializeToString
    )


def _refuse_model_control(_: Any) -> NoReturn:
    raise no_model_control_error()


def _details(error: RequestError) -> str:
    return escape_controls(str(error)).encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")


async def _abort(context: Context, error: RequestError) -> NoReturn:
    await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), _details(error))
