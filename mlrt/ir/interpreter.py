"""The reference interpreter: what programs mean, with nothing done for speed.

It runs IR on one thread with plain NumPy kernels, and checks every value against its inferred
type. Streams take turns, switching only where one must wait. There is no time here, so
`try_call` falls back on errors alone, and queues are unbounded.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt.errors import DeadlockError, Error, QueueClosedError
from mlrt.ir import control
from mlrt.ir.failures import kernel_error
from mlrt.ir.graph import Control, Module, Op, Value
from mlrt_ops.core import attributes, types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorList

Steps: TypeAlias = Generator[Callable[[], object], None, Sequence[Any]]  # Yields what it waits for.
Cell: TypeAlias = list[Any]  # A promise, future or handle: empty until set.


def interpret(module: Module, name: str, arguments: Sequence[Any]) -> Sequence[Any]:
    with np.errstate(all="ignore"):
        return _Interpreter(module).run(name, arguments)


def _wait(cell: Cell) -> Generator[Callable[[], object], None, Any]:
    if not cell:
        yield lambda: cell
    return cell[0]


class _Interpreter:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._streams: list[tuple[Steps, Cell, Callable[[], object]]] = []
        self._queues: defaultdict[str, deque[Any]] = defaultdict(deque)
        self._closed: set[str] = set()

    def run(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        root = self._spawn(self._call(name, arguments))
        while self._streams:
            index = next((i for i, stream in enumerate(self._streams) if stream[2]()), None)
            if index is None:
                raise DeadlockError("every stream waits for another")
            steps, done, _ = self._streams.pop(index)
            try:
                self._streams.append((steps, done, next(steps)))
            except StopIteration as returned:
                done.append(returned.value)
        return list(root[0])

    def _spawn(self, steps: Steps) -> Cell:
        done: Cell = []
        self._streams.append((steps, done, lambda: True))
        return done

    def _call(self, name: str, arguments: Sequence[Any]) -> Steps:
        function = self._module.functions[name]
        values: dict[Value, Any] = {}
        sizes: dict[str, int] = {}

        def bind(names: Sequence[Value], given: Sequence[Any]) -> None:
            for value, item in zip(names, given, strict=True):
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
                explained = kernel_error(op.name, op.location, operands, error)
                raise explained from explained.__cause__
        results = [values[value] for value in function.returns]
        for item, port in zip(results, function.signature.results, strict=True):
            try:
                types.check(item, port.type, sizes)
            except types.RuleError as error:
                raise kernel_error("return", function.return_location, results, error) from error
        return results

    def _execute(self, op: Op, args: list[Any]) -> Steps:
        definition = op.definition
        if isinstance(definition, Kernel):
            result = definition.bind(op.operand_types, op.attributes)(*args)
            if definition.effects.waits_on in ("trio", "asyncio"):
                library = __import__(definition.effects.waits_on)
                result = library.run(result if library.__name__ == "asyncio" else lambda: result)
            return [result] if definition.builtin else list(result)
        given = attributes.with_defaults(op.attributes, definition.attributes)
        names = list(op.callees())
        match definition:
            case control.CALL:
                return (yield from self._call(names[0], args))
            case control.BATCH:  # Each call is a batch of its own, which needs no fills.
                count = len(self._module.functions[names[0]].params)
                return (yield from self._call(names[0], args[:count]))
            case control.COND:
                branch = given["then" if control.selector_value(args[0], "b") else "else"]
                return (yield from self._call(branch.name, args[1:]))
            case control.CASE:
                return (
                    yield from self._call(
                        names[control.branch_index(args[0], len(names))], args[1:]
                    )
                )
            case control.WHILE:
                condition, *carried = args
                while control.selector_value(condition, "b"):
                    *carried, condition = yield from self._call(names[0], carried)
                return carried
            case control.CAST:
                return args
            case control.ASYNC:
                return [self._spawn(self._call(names[0], args))]
            case control.ALLOCATE | control.ALLOCATE_CONTROL:
                return [[] for _ in range(given["num"])] * 2
            case control.SET_PROMISE | control.PROMISE_CONTROL:
                args[0].append(args[1] if args[1:] else None)
                return []
            case control.PROMISE_FUTURE:
                self._spawn(self._forward([args[0]], [args[1]]))
                return []
            case control.MAP_FN:
                return (yield from self._map(names[0], args, given["carried"], len(op.results)))
            case control.ASYNC_WHILE:
                results: list[Cell] = [[] for _ in op.results]
                self._spawn(self._pipeline(names[0], args, results))
                return results
            case control.TRY:
                attempt = _Interpreter(self._module)
                attempt._queues, attempt._closed = self._queues, self._closed
                try:
                    return attempt.run(given["callee"].name, args)
                except Error:
                    return (yield from self._call(given["fallback"].name, args))
            case control.ENQUEUE | control.DEQUEUE | control.DEQUEUE_OR | control.CLOSE_QUEUE:
                return (yield from self._use_queue(definition, given["queue"], args))
            case control.READ_VARIABLE:
                return [given["variable"].value]
            case control.ASSIGN_VARIABLE | control.UPDATE_VARIABLE:
                cell = given["variable"]
                if names:
                    args = list((yield from self._call(names[0], [cell.value, *args])))
                cell.swap(cell.admit(np.array(args[0])))
                return [cell.value] * len(op.results)
        awaited = []  # What is left is the await family.
        for cell in args:
            awaited.append((yield from _wait(cell)))
        return awaited[: len(op.results)]

    def _forward(self, promises: Sequence[Cell], futures: Sequence[Cell]) -> Steps:
        for promise, future in zip(promises, futures, strict=True):
            promise.append((yield from _wait(future)))
        return []

    def _iteration(self, futures: list[Cell]) -> tuple[list[Cell], list[Cell]]:
        """The next iteration's futures, and this one's (future, promise) arguments."""
        promises: list[Cell] = [[] for _ in futures]
        return promises, [cell for pair in zip(futures, promises, strict=True) for cell in pair]

    def _map(self, body: str, args: list[Any], carried: int, results: int) -> Steps:
        futures, rows = [[value] for value in args[1 : carried + 1]], []
        for index in range(control.selector_value(args[0], "iu")):
            futures, pairs = self._iteration(futures)
            rows.append(
                (yield from self._call(body, [*pairs, np.int64(index), *args[carried + 1 :]]))
            )
        finals: list[Cell] = [[] for _ in futures]
        yield from self._forward(finals, futures)
        lists = [TensorList([row[i] for row in rows]) for i in range(results - carried)]
        return [*(cell[0] for cell in finals), *lists]

    def _pipeline(self, body: str, args: list[Any], results: list[Cell]) -> Steps:
        condition, futures = args[0], [[value] for value in args[1 : len(results) + 1]]
        while control.selector_value(condition, "b"):
            futures, pairs = self._iteration(futures)
            again: Cell = []
            yield from self._call(body, [again, *pairs, *args[len(results) + 1 :]])
            condition = yield from _wait(again)
        return (yield from self._forward(results, futures))

    def _use_queue(self, definition: Control, name: str, args: list[Any]) -> Steps:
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
