"""Turns a plan of streams into functions joined by promises and futures.

A value that exists when a stream is launched is passed as an argument. Any other travels through
a future, as does the signal that an ordered effect is over. The root allocates every pair, and
each end is handed down to the stream that uses it.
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
from mlrt_ops.kernels.shapes import CONST

Message: TypeAlias = Value | Op  # A value, or the fact that an op has run.
End: TypeAlias = tuple[Type, Message]  # The promise or the future for a message.


@attrs.define(eq=False)
class Placement:
    """A stream, which `parent` launches right after the op `after`. None: the root; its start."""

    parent: Placement | None
    after: Op | None


@attrs.define
class Plan:
    streams: list[Placement]  # Parents first.
    placement: dict[Op, Placement]  # Ops that are not here stay in the root.
    ordering: list[tuple[Op, Op]]


def outline(function: Function, plan: Plan, signatures: dict[str, Signature]) -> list[Function]:
    """The root and its streams. Their signatures are added to `signatures`."""
    return _Outliner(function, plan, signatures).run()


class _Outliner:
    def __init__(self, function: Function, plan: Plan, signatures: dict[str, Signature]) -> None:
        self._function, self._plan, self._signatures = function, plan, signatures
        self._position: dict[Op | None, int] = {op: i for i, op in enumerate(function.ops, 1)}
        self._position[None] = 0
        self._units: defaultdict[Placement | None, list[list[Op]]] = defaultdict(list)
        self._params: dict[Placement, dict[Value | End, None]] = {s: {} for s in plan.streams}
        self._sent: dict[Message, None] = {}
        self._signals: defaultdict[Op, list[Op]] = defaultdict(list)  # What each op waits for.
        self._launches: defaultdict[Op | None, list[Placement]] = defaultdict(list)
        self._names: dict[Placement, str] = {}

    def run(self) -> list[Function]:
        function, plan = self._function, self._plan
        for unit in function.units():
            if unit[0].definition is not CONST:
                stream = plan.placement.get(unit[0])
                self._units[stream].append(unit)
                for value in (value for op in unit for value in op.operands):
                    self._route(value, stream)
        for value in function.returns:
            self._route(value, None)
        for earlier, later in plan.ordering:
            if self._route(earlier, plan.placement.get(later)):
                self._signals[later].append(earlier)
        free_names = (
            name
            for number in itertools.count(1)
            if (name := f"{function.name}_stream_{number}") not in self._signatures
        )
        for stream in plan.streams:
            self._launches[stream.after].append(stream)
            name = self._names[stream] = next(free_names)
            ports = (
                Port(item.name or str(index), types.public(item.type))
                if isinstance(item, Value)
                else Port(str(index), item[0])
                for index, item in enumerate(self._params[stream])
            )
            location = self._units[stream][0][0].location
            self._signatures[name] = Signature(name, tuple(ports), (), location, is_stream=True)
        return [self._build(stream) for stream in (None, *plan.streams)]

    def _route(self, message: Message, user: Placement | None) -> bool:
        """Arrange for `user` to get `message`. Returns whether that takes a future."""
        op = message.op if isinstance(message, Value) else message
        maker = None if op is None else self._plan.placement.get(op)
        if maker is user or (op is not None and op.definition is CONST):
            return False
        path = list(itertools.takewhile(lambda stream: stream is not maker, _lineage(user)))
        descends = bool(path) and path[-1].parent is maker
        if descends and self._position[op] <= self._position[path[-1].after]:
            for stream in path if isinstance(message, Value) else ():
                self._params[stream][message] = None  # type: ignore[index]
            return False
        self._sent[message] = None
        for kind, holder in ((FUTURE, user), (PROMISE, maker)):
            for stream in _lineage(holder):
                self._params[stream][kind, message] = None
        return True

    def _build(self, stream: Placement | None) -> Function:
        function = self._function
        signature = function.signature if stream is None else self._signatures[self._names[stream]]
        builder = Builder(signature, self._signatures)
        known: dict[Message | End, Value] = {}
        known.update(
            zip(
                function.params if stream is None else self._params[stream],
                builder.params,
                strict=True,
            )
        )
        handles: list[Value] = []
        heard: set[Op] = set()

        def fetch(values: Sequence[Value], location: Location) -> None:
            for value in values:
                if value in known:
                    continue
                if value.op is not None and value.op.definition is CONST:
                    copy(value.op)
                else:
                    declared = [types.public(value.type)]
                    (known[value],) = builder.emit(
                        control.AWAIT, [known[FUTURE, value]], {}, location, declared
                    )
                    known[value].name = value.name

        def copy(op: Op) -> None:
            known.update(
                zip(op.results, builder.copy(op, [known[v] for v in op.operands]), strict=True)
            )
            builder.ops[-1].origin = self._position[op]

        def launch(after: Op | None) -> None:
            for child in self._launches.get(after, ()):
                name = self._names[child]
                arguments = [known[item] for item in self._params[child]]
                callee = {"callee": FunctionRef(name)}
                handles.extend(
                    builder.emit(control.ASYNC, arguments, callee, self._signatures[name].location)
                )

        if stream is None:
            for definition, kind in ((control.ALLOCATE, Value), (control.ALLOCATE_CONTROL, Op)):
                if messages := [message for message in self._sent if isinstance(message, kind)]:
                    ends = builder.emit(definition, [], {"num": len(messages)}, signature.location)
                    known.update(
                        zip(itertools.product((PROMISE, FUTURE), messages), ends, strict=True)
                    )
            launch(None)
        for unit in self._units[stream]:
            first, last = unit[0], unit[-1]
            for earlier in self._signals.get(first, ()):
                if earlier not in heard:
                    heard.add(earlier)
                    builder.emit(
                        control.AWAIT_CONTROL, [known[FUTURE, earlier]], {}, first.location
                    )
            inside = set(unit)
            for op in unit:  # All of them first, so that a fused group stays in one piece.
                fetch([value for value in op.operands if value.op not in inside], op.location)
            for op in unit:
                copy(op)
            for value in last.results:
                if value in self._sent:
                    builder.emit(
                        control.SET_PROMISE,
                        [known[PROMISE, value], known[value]],
                        {},
                        last.location,
                    )
            if last in self._sent:
                builder.emit(control.PROMISE_CONTROL, [known[PROMISE, last]], {}, last.location)
            launch(last)
        returns = function.returns if stream is None else []
        end = function.return_location if stream is None else self._units[stream][-1][-1].location
        fetch(returns, end)
        if handles:
            builder.emit(
                control.AWAIT_ALL_HANDLE if handles[1:] else control.AWAIT_HANDLE, handles, {}, end
            )
        for op in builder.ops:
            op.cost = op.cost if op.origin else 1
        return builder.finish([known[value] for value in returns], end)


def _lineage(stream: Placement | None) -> Iterator[Placement]:
    """`stream` and its ancestors, without the root."""
    while stream is not None:
        yield stream
        stream = stream.parent
