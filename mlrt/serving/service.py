"""`Service`: the models, the runtime and the limits, and the one path that every inference takes.

HTTP and gRPC only translate. Each opens a ticket, and hands it to `infer` with the steps that
decode its request and encode a response.
"""

from __future__ import annotations

import contextvars
import functools
import importlib.metadata
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from mlrt.api.program import Program, as_program
from mlrt.api.runtime import Runnable, chosen_engine, portable_options, timeout_of, with_engine
from mlrt.errors import InputError, OverloadedError
from mlrt.runtime.engine import Engine, Request
from mlrt.serving import protocol
from mlrt.serving.admission import Admission, Limits, Ticket
from mlrt.serving.errors import RequestError, one_line
from mlrt.serving.metrics import Metrics
from mlrt.serving.models import Catalog, Model
from mlrt.serving.pacing import Pacer, Steps
from mlrt.serving.protocol import InferenceRequest, InferenceResponse

Encoded = TypeVar("Encoded")
Encoder: TypeAlias = Callable[[InferenceRequest, InferenceResponse], Steps[Encoded]]
Shapes: TypeAlias = Mapping[str, Sequence[int] | int]

_EXTENSIONS = (
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
)
_log = logging.getLogger("mlrt")
_access_log = logging.getLogger("mlrt.access")
_CALLER: contextvars.ContextVar[Ticket | None] = contextvars.ContextVar("mlrt.ticket", default=None)


def _note_queue_time(call: Request) -> None:
    """Charge a call's waits to the request that made it. Its task is the call's owner."""
    if (ticket := _CALLER.get()) is not None:
        ticket.queued_s += call.queued_s


def no_model_control_error() -> RequestError:
    return RequestError(400, "clients cannot load or unload models: the repository decides")


class Service:
    """Runs requests for the models in its `catalog`."""

    def __init__(self, limits: Limits, workers: int | None, access_log: bool = False) -> None:
        self.limits, self._has_access_log = limits, access_log
        # A bare engine needs no event loop and no closing, and a mounted app gets no lifespan.
        self._engine = Engine(workers, shed=True)
        self._engine.on_call_end = _note_queue_time
        self.catalog, self.pacer = Catalog(), Pacer()
        # Apart, or under overload a result would miss its deadline behind arrivals and refusals.
        self._response_pacer = Pacer()
        self.admission = Admission(limits, self._record)
        self.metrics = Metrics(self.catalog, self._engine, lambda: len(self.admission.in_flight))

    def prepare(self, name: str, version: str, runnable: Runnable, shapes: Shapes) -> Model:
        """Return a model that is warmed up for `shapes`, and ready for the catalog. This blocks."""
        program = as_program(runnable)
        if chosen_engine(program) is None:
            program = with_engine(program, self._engine)
        model = Model(name, version, program)
        try:
            model.program.warm_up([shapes])
        except InputError as error:
            if shapes:
                raise
            # The sizes that had to be assumed say nothing against the model.
            _log.warning("%s", one_line(f"{name} is not warmed up: {error}"))
        return model

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        version = importlib.metadata.version("mlrt")
        return {"name": "mlrt", "version": version, "extensions": list(_EXTENSIONS)}

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Return Triton's statistics of one model, or of all if `name` is empty."""
        models = [self.catalog.find(name, version)] if name else self.catalog.models()
        return {"model_stats": [model.statistics() for model in models]}

    async def infer(
        self,
        ticket: Ticket,
        decoding: Steps[InferenceRequest],
        encode: Encoder[Encoded],
        send_item: Callable[[Encoded], Awaitable[None]] | None = None,
    ) -> Encoded:
        """Run an admitted request, and return its response.

        With `send_item` it is part of a stream, and that gets a response for each emitted item.
        """
        model, began = ticket.model, perf_counter()
        assert model is not None
        request = await self.pacer.run(decoding)
        ticket.limit_time(request.timeout)
        if model.output_sizes.sizing_inputs:
            limit = self.limits.max_response_bytes
            await model.output_sizes.check(request.inputs, request.outputs, limit)
        program, decoded = _with_options(model.program, request, ticket), perf_counter()
        caller = _CALLER.set(ticket)
        try:
            if send_item is None or not model.emits:
                outputs = await program.run(request.inputs)
            else:
                async with program.stream(request.inputs) as items:
                    async for item in items:
                        response = InferenceResponse(
                            model.name,
                            model.version,
                            request.id,
                            protocol.item_tensors(item),
                            False,
                        )
                        await send_item(await self._response_pacer.run(encode(request, response)))
                    outputs = await items.result()
        except OverloadedError:
            self.metrics.shed.labels(model.name).inc()
            raise
        finally:
            _CALLER.reset(caller)
        computed, wanted = perf_counter(), {name: outputs[name] for name in request.outputs}
        is_final = None if send_item is None else True
        response = InferenceResponse(model.name, model.version, request.id, wanted, is_final)
        encoded = await self._response_pacer.run(encode(request, response))
        durations = model.durations
        durations["compute_input"].add(decoded - began)
        durations["queue"].add(ticket.queued_s)
        durations["compute_infer"].add(max(0, computed - decoded - ticket.queued_s))
        durations["compute_output"].add(perf_counter() - computed)
        return encoded

    def _record(self, ticket: Ticket, status: int, seconds: float) -> None:
        self.metrics.record(ticket.name, status, seconds, ticket.queued_s)
        if (model := ticket.model) is not None:
            model.record(status == 200, seconds)
        if self._has_access_log:
            name = f"{model.name}/{model.version}" if model else ascii(ticket.name[:100])
            _access_log.info("%s %s %d %.1f ms", ticket.client(), name, status, seconds * 1e3)


def _with_options(program: Program, request: InferenceRequest, ticket: Ticket) -> Program:
    """Give a request's deadline and priority to its call. They add to the program's own."""
    ticket.limit_time(timeout_of(program))
    if (timeout := ticket.time_left()) is None and not request.priority:
        return program
    priority = request.priority + portable_options(program).get("priority", 0)
    return program.with_options(timeout=timeout, priority=priority)
