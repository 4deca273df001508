"""The reference interpreter, which defines what programs mean. Tests use it as an oracle.

It runs IR on one thread with plain NumPy kernels, and checks every value against its inferred type.
Each stream is a generator, and streams switch only where one must wait. The interpreter has no
clock, so `try_call` falls back on errors alone. Queues are unbounded.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.errors import DeadlockError, Error, QueueClosedError
from mlrt.ir import control
from mlrt.ir.graph import Control, Module, Op, Value
from mlrt.ir.item_structure import item_builder
from mlrt.ir.kernel_errors import kernel_error
from mlrt_ops.core import types
from mlrt_ops.core.attributes import Attributes, with_defaults
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorList

Condition: TypeAlias = Callable[[], object]  # Returns a true value once a wait is over.
# Yields a condition each time that it must wait, and returns its results.
Coroutine: TypeAlias = Generator[Condition, None, Sequence[Any]]
Slot: TypeAlias = list[Any]  # A promise and its future, or a handle: empty until it is set.

_CALLS = (control.CALL, control.BATCH, control.COND, control.CASE, control.WHILE, control.TRY)
_QUEUE_OPS = (control.ENQUEUE, control.DEQUEUE, control.DEQUEUE_OR, control.CLOSE_QUEUE)


@attrs.define(eq=False)
class _Stream:
    coroutine: Coroutine
    handle: Slot  # Receives the coroutine's results.
    is_ready: Condition


def interpret(
    module: Module, name: str, arguments: Sequence[Any], items: list[Any] | None = None
) -> Sequence[Any]:
    """Run function `name` of `module` to its end, and return its results.

    What the function emits is appended to `items`.
    """
    with np.errstate(all="ignore"):
        return _Interpreter(module, [] if items is None else items).run(name, arguments)


def _wait(future: Slot) -> Generator[Condition, None, Any]:
    if not future:
        yield lambda: future
    return future[0]


def _run_kernel(kernel: Kernel, op: Op, args: list[Any]) -> list[Any]:
    result = kernel.bind(op.operand_types, op.attributes)(*args)
    if kernel.effects.waits_on in ("trio", "asyncio"):  # The result is a coroutine.
        library = __import__(kernel.effects.waits_on)
        result = library.run(result if library.__name__ == "asyncio" else lambda: result)
    return [result] if kernel.builtin else list(result)


def _as_item(value: Any) -> Any:
    if isinstance(value, TensorList):
        return list(map(_as_item, value.items()))
    return None if value is None else np.array(value)


class _Interpreter:
    """Runs one call: its streams in turn, and the queues that they share."""

    def __init__(self, module: Module, items: list[Any]) -> None:
        self._module, self._items = module, items
        self._streams: list[_Stream] = []
        self._queues: defaultdict[str, deque[Any]] = defaultdict(deque)
        self._closed: set[str] = set()

    def run(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Call a function, and resume ready streams in turn until all have ended."""
        root = self._spawn(self._call(name, arguments))
        while self._streams:
            stream = next((stream for stream in self._streams if stream.is_ready()), None)
            if stream is None:
                raise DeadlockError("every stream waits for another")
            self._streams.remove(stream)
            try:
                stream.is_ready = next(stream.coroutine)
            except StopIteration as stop:
                stream.handle.append(stop.value)
            else:
                self._streams.append(stream)
        return list(root[0])

    def _spawn(self, coroutine: Coroutine) -> Slot:
        """Add a stream, and return its handle."""
        handle: Slot = []
        self._streams.append(_Stream(coroutine, handle, lambda: True))
        return handle

    def _call(self, name: str, arguments: Sequence[Any]) -> Coroutine:
        """Run a function's ops in order, checking each value against its type."""
        function = self._module.functions[name]
        values: dict[Value, Any] = {}
        sizes: dict[str, int] = {}

        def bind(ir_values: Sequence[Value], items: Sequence[Any]) -> None:
            for value, item in zip(ir_values, items, strict=True):
                types.check(item, value.type, sizes)
                values[value] = item

        bind(function.params, arguments)
        for op in function.ops:
            operands = [values[value] for value in op.operands]
            try:
                bind(op.results, (yield from self._execute(op, operands)))
            except Error:
                raise
            except Exception as error:
                op_error = kernel_error(op.name, op.location, operands, error)
                raise op_error from op_error.__cause__
        results = [values[value] for value in function.returns]
        for item, port in zip(results, function.signature.results, strict=True):
            try:
                types.check(item, port.type, sizes)
            except types.RuleError as error:
                raise kernel_error("return", function.return_location, results, error) from error
        return results

    def _execute(self, op: Op, args: list[Any]) -> Coroutine:
        definition = op.definition
        if isinstance(definition, Kernel):
            return _run_kernel(definition, op, args)
        attributes = with_defaults(op.attributes, definition.attributes)
        if definition is control.CAST:  # `_call` checks the result's type.
            return args
        if definition is control.EMIT:
            build = item_builder(attributes["structure"], len(args))
            self._items.append(build(map(_as_item, args)))
            return []
        if definition in _CALLS:
            return (yield from self._execute_call(op, attributes, args))
        if definition in _QUEUE_OPS:
            return (yield from self._execute_queue_op(definition, attributes["queue"], args))
        if "variable" in attributes:
            return (yield from self._execute_variable_op(op, args))
        return (yield from self._execute_stream_op(op, attributes, args))

    def _execute_call(self, op: Op, attributes: Attributes, args: list[Any]) -> Coroutine:
        """Execute an op that calls functions and waits for their results."""
        match op.definition:
            case control.BATCH:  # Each call is a batch of its own, which needs no fills.
                callee = attributes["callee"]
                args = args[: len(self._module.functions[callee.name].params)]
            case control.COND:
                callee = attributes["then" if control.selector_value(args[0], "b") else "else"]
                args = args[1:]
            case control.CASE:
                branches = attributes["branches"]
                callee, args = branches[control.branch_index(args[0], len(branches))], args[1:]
            case control.WHILE:
                condition, *carried = args
                while control.selector_value(condition, "b"):
                    *carried, condition = yield from self._call(attributes["body"].name, carried)
                return carried
            case control.TRY:
                # A separate interpreter, so that a failure also abandons the attempt's streams.
                attempt = _Interpreter(self._module, self._items)
                attempt._queues, attempt._closed = self._queues, self._closed
                try:
                    return attempt.run(attributes["callee"].name, args)
                except Error:
                    return (yield from self._call(attributes["fallback"].name, args))
            case _:
                callee = attributes["callee"]
        return (yield from self._call(callee.name, args))

    def _execute_variable_op(self, op: Op, args: list[Any]) -> Coroutine:
        cell = op.attributes["variable"]
        if op.definition is control.UPDATE_VARIABLE:
            args = list((yield from self._call(op.attributes["callee"].name, [cell.value, *args])))
        if op.definition in control.WRITES:
            cell.swap(cell.admit(np.array(args[0])))
        return [cell.value] if op.results else []

    def _execute_stream_op(self, op: Op, attributes: Attributes, args: list[Any]) -> Coroutine:
        """Execute an op on streams, promises or futures, or a concurrent loop."""
        match op.definition:
            case control.ASYNC:
                return [self._spawn(self._call(attributes["callee"].name, args))]
            case control.ALLOCATE | control.ALLOCATE_CONTROL:
                slots: list[Slot] = [[] for _ in range(attributes["num"])]
                return [*slots, *slots]  # As promises, then as futures.
            case control.SET_PROMISE | control.PROMISE_CONTROL:
                args[0].append(args[1] if len(args) > 1 else None)
                return []
            case control.PROMISE_FUTURE:
                self._spawn(self._forward([args[0]], [args[1]]))
                return []
            case control.MAP_FN:
                body, carried_count = attributes["body"].name, attributes["carried"]
                return (yield from self._map_fn(body, args, carried_count, len(op.results)))
            case control.ASYNC_WHILE:
                results: list[Slot] = [[] for _ in op.results]
                self._spawn(self._async_while(attributes["body"].name, args, results))
                return results
        values = []  # The remaining ops are the awaits.
        for future in args:
            values.append((yield from _wait(future)))
        return values[: len(op.results)]  # Awaiting a handle or a control future gives no value.

    def _forward(self, promises: Sequence[Slot], futures: Sequence[Slot]) -> Coroutine:
        """Set each promise to the value of the corresponding future."""
        for promise, future in zip(promises, futures, strict=True):
            promise.append((yield from _wait(future)))
        return []

    def _carry(self, futures: list[Slot]) -> tuple[list[Slot], list[Slot]]:
        """Return the next iteration's futures, and this iteration's (future, promise) arguments."""
        promises: list[Slot] = [[] for _ in futures]
        return promises, [slot for pair in zip(futures, promises, strict=True) for slot in pair]

    def _map_fn(
        self, body: str, args: list[Any], carried_count: int, result_count: int
    ) -> Coroutine:
        """Run a `map_fn` serially. Returns the carried values, then the result lists."""
        futures = [[value] for value in args[1 : carried_count + 1]]
        invariants = args[carried_count + 1 :]
        rows = []
        for index in range(control.selector_value(args[0], "iu")):
            futures, pairs = self._carry(futures)
            rows.append((yield from self._call(body, [*pairs, np.int64(index), *invariants])))
        finals: list[Slot] = [[] for _ in futures]
        yield from self._forward(finals, futures)
        lists = [TensorList([row[i] for row in rows]) for i in range(result_count - carried_count)]
        return [*(slot[0] for slot in finals), *lists]

    def _async_while(self, body: str, args: list[Any], results: list[Slot]) -> Coroutine:
        """Run an `async_while` serially, and set `results` to the last carried values."""
        condition, futures = args[0], [[value] for value in args[1 : len(results) + 1]]
        while control.selector_value(condition, "b"):
            futures, pairs = self._carry(futures)
            next_condition: Slot = []
            yield from self._call(body, [next_condition, *pairs, *args[len(results) + 1 :]])
            condition = yield from _wait(next_condition)
        return (yield from self._forward(results, futures))

    def _execute_queue_op(self, definition: Control, name: str, args: list[Any]) -> Coroutine:
        queue = self._queues[name]
        if definition is control.CLOSE_QUEUE:
            self._closed.add(name)
            return []
        if definition is control.ENQUEUE and name not in self._closed:
            queue.append(args[0])
            return []
        yield lambda: queue or name in self._closed
        if definition is control.DEQUEUE_OR:
            return [queue.popleft(), np.True_] if queue else [args[0], np.False_]
        if definition is control.DEQUEUE and queue:
            return [queue.popleft()]
        raise QueueClosedError(f"queue {name!r} is closed")
