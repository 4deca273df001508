"""Outlining: turns a stream assignment into functions joined by promises and futures.

A value that exists when a stream is launched is passed as an argument. Any other value travels
through a future, as does the signal that an op with ordered effects has run. The root stream
allocates every promise and future, and passes each down to the stream that uses it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Location, Op, Port, Signature, Value
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.types import FUTURE, PROMISE, Type
from mlrt_ops.kernels.creation import CONST

Message: TypeAlias = Value | Op  # What one stream tells another: a value, or that an op has run.
Endpoint: TypeAlias = tuple[Type, Message]  # The promise or the future that carries a message.


@attrs.define(eq=False)
class ChildStream:
    """A non-root stream, which the stream `parent` launches right after the op `after`.

    A `parent` of None is the root stream, and an `after` of None is the function's start.
    """

    parent: ChildStream | None
    after: Op | None


@attrs.define
class StreamAssignment:
    """The assignment of a function's ops to streams."""

    streams: list[ChildStream]  # Parents first.
    stream_of: dict[Op, ChildStream]  # Ops that are not here stay in the root.
    ordering: list[tuple[Op, Op]]  # Pairs of ops whose effects must keep their order.
    # Lists of adjacent ops that no await or promise may interrupt. By default, the fusion groups.
    blocks: Sequence[Sequence[Op]] | None = None


def outline(
    function: Function, assignment: StreamAssignment, signatures: dict[str, Signature]
) -> list[Function]:
    """Build the root function and one for each stream, and add those to `signatures`."""
    routes = _Routes(function, assignment)
    unused_names = (
        name
        for number in itertools.count(1)
        if (name := f"{function.name}_stream_{number}") not in signatures
    )
    names = dict(zip(assignment.streams, unused_names, strict=False))
    for stream, name in names.items():
        ports = tuple(itertools.starmap(_port, enumerate(routes.params[stream])))
        location = routes.blocks[stream][0][0].location
        signatures[name] = Signature(name, ports, (), location, is_stream=True)
    return [
        _StreamBuilder(function, stream, routes, names, signatures).build()
        for stream in (None, *assignment.streams)
    ]


def _port(index: int, param: Value | Endpoint) -> Port:
    if isinstance(param, Value):
        return Port(param.name or str(index), types.erase_internal_dims(param.type))
    return Port(str(index), param[0])


class _Routes:
    """Works out how each value and ordering constraint reaches the stream that needs it."""

    def __init__(self, function: Function, assignment: StreamAssignment) -> None:
        self._stream_of = assignment.stream_of
        self.position: dict[Op | None, int] = {op: i for i, op in enumerate(function.ops, 1)}
        self.position[None] = 0
        self.blocks: defaultdict[ChildStream | None, list[Sequence[Op]]] = defaultdict(list)
        self.params: dict[ChildStream, dict[Value | Endpoint, None]] = {
            s: {} for s in assignment.streams
        }
        self.sent: dict[Message, None] = {}  # The messages that travel through a future.
        self.waits_for: defaultdict[Op, list[Op]] = defaultdict(list)  # Ops of other streams.
        self.launches: defaultdict[Op | None, list[ChildStream]] = defaultdict(list)
        for block in assignment.blocks or function.fusion_groups():
            if block[0].definition is not CONST:
                stream = assignment.stream_of.get(block[0])
                self.blocks[stream].append(block)
                for value in (value for op in block for value in op.operands):
                    self._route(value, stream)
        for value in function.returns:
            self._route(value, None)
        for earlier, later in assignment.ordering:
            if self._route(earlier, assignment.stream_of.get(later)):
                self.waits_for[later].append(earlier)
        for stream in assignment.streams:
            self.launches[stream.after].append(stream)

    def _route(self, message: Message, consumer: ChildStream | None) -> bool:
        """Arrange for `consumer` to get `message`. Returns whether that needs a future."""
        op = message.op if isinstance(message, Value) else message
        producer = None if op is None else self._stream_of.get(op)
        if producer is consumer or (op is not None and op.definition is CONST):
            return False
        path = list(itertools.takewhile(lambda stream: stream is not producer, _lineage(consumer)))
        is_descendant = bool(path) and path[-1].parent is producer
        # A message that exists before the launch needs no future: a value becomes an argument.
        if is_descendant and self.position[op] <= self.position[path[-1].after]:
            if isinstance(message, Value):
                for stream in path:
                    self.params[stream][message] = None
            return False
        self.sent[message] = None
        for kind, holder in ((FUTURE, consumer), (PROMISE, producer)):
            for stream in _lineage(holder):
                self.params[stream][kind, message] = None
        return True


class _StreamBuilder:
    """Builds the function of one stream, or of the root if `stream` is None."""

    def __init__(
        self,
        function: Function,
        stream: ChildStream | None,
        routes: _Routes,
        names: dict[ChildStream, str],
        signatures: dict[str, Signature],
    ) -> None:
        self._function, self._stream, self._routes = function, stream, routes
        self._names, self._signatures = names, signatures
        signature = function.signature if stream is None else signatures[names[stream]]
        self._builder = Builder(signature, signatures)
        params = function.params if stream is None else routes.params[stream]
        # From the original function's values, and from endpoints, to this function's values.
        self._values: dict[Message | Endpoint, Value] = dict(
            zip(params, self._builder.params, strict=True)
        )
        self._handles: list[Value] = []
        self._awaited_ops: set[Op] = set()

    def build(self) -> Function:
        function, builder, handles = self._function, self._builder, self._handles
        blocks = self._routes.blocks[self._stream]
        if self._stream is None:
            self._allocate_futures()
            self._launch_streams(None)
            returns, end = function.returns, function.return_location
        else:
            returns, end = [], blocks[-1][-1].location
        for block in blocks:
            self._await_inputs(block)
            for op in block:
                self._copy(op)
            self._send_outputs(block)
            self._launch_streams(block[-1])
        self._receive(returns, end)
        if handles:
            join = control.AWAIT_ALL_HANDLE if len(handles) > 1 else control.AWAIT_HANDLE
            builder.emit(join, handles, {}, end)
        for op in builder.ops:
            op.cost = op.cost if op.origin else 1
        return builder.finish([self._values[value] for value in returns], end)

    def _allocate_futures(self) -> None:
        location = self._function.signature.location
        for definition, kind in ((control.ALLOCATE, Value), (control.ALLOCATE_CONTROL, Op)):
            if messages := [message for message in self._routes.sent if isinstance(message, kind)]:
                results = self._builder.emit(definition, [], {"num": len(messages)}, location)
                endpoints = itertools.product((PROMISE, FUTURE), messages)
                self._values.update(zip(endpoints, results, strict=True))

    def _await_inputs(self, block: Sequence[Op]) -> None:
        """Await the operands of `block`, and the ordered effects, that come from other streams."""
        for op in block:
            for earlier in self._routes.waits_for.get(op, ()):
                if earlier not in self._awaited_ops:
                    self._awaited_ops.add(earlier)
                    future = self._values[FUTURE, earlier]
                    self._builder.emit(control.AWAIT_CONTROL, [future], {}, op.location)
        inside = set(block)
        for op in block:
            self._receive([value for value in op.operands if value.op not in inside], op.location)

    def _receive(self, values: Sequence[Value], location: Location) -> None:
        """Make `values` available in this stream: copy constants, and await the others."""
        for value in values:
            if value in self._values:
                continue
            if value.op is not None and value.op.definition is CONST:
                self._copy(value.op)
            else:
                future, declared = (
                    self._values[FUTURE, value],
                    [types.erase_internal_dims(value.type)],
                )
                (awaited,) = self._builder.emit(control.AWAIT, [future], {}, location, declared)
                awaited.name = value.name
                self._values[value] = awaited

    def _copy(self, op: Op) -> None:
        results = self._builder.copy(op, [self._values[value] for value in op.operands])
        self._values.update(zip(op.results, results, strict=True))
        self._builder.ops[-1].origin = self._routes.position[op]

    def _send_outputs(self, block: Sequence[Op]) -> None:
        """Set the promises that tell other streams the results of `block`, or that it has run."""
        emit, sent = self._builder.emit, self._routes.sent
        for op in block:
            for value in op.results:
                if value in sent:
                    operands = [self._values[PROMISE, value], self._values[value]]
                    emit(control.SET_PROMISE, operands, {}, op.location)
            if op in sent:
                emit(control.PROMISE_CONTROL, [self._values[PROMISE, op]], {}, op.location)

    def _launch_streams(self, after: Op | None) -> None:
        for child in self._routes.launches.get(after, ()):
            name = self._names[child]
            arguments = [self._values[param] for param in self._routes.params[child]]
            location = self._signatures[name].location
            callee = {"callee": FunctionRef(name)}
            self._handles += self._builder.emit(control.ASYNC, arguments, callee, location)


def _lineage(stream: ChildStream | None) -> Iterator[ChildStream]:
    """Yield `stream` and its ancestors, without the root."""
    while stream is not None:
        yield stream
        stream = stream.parent
