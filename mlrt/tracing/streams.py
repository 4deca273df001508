"""`mlrt.spawn` and `mlrt.promise`: streams, promises and futures that traced code makes itself."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn, cast

from mlrt.api.futures import Future, Promise
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names, untraced_streams
from mlrt.tracing.errors import trace_error, usage_error
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer, WeakScalar, coerce
from mlrt.tracing.user_functions import check_functions, invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import types
from mlrt_ops.core.types import Type


class TracedFuture:
    """The `Future` of traced code, whose value another stream of the program provides."""

    def __init__(self, emit_wait: Callable[[], Any]) -> None:
        """Store `emit_wait`, which adds the ops that wait for the value and returns its tracers."""
        self._emit_wait = emit_wait

    def result(self, timeout: float | None = None) -> Any:
        """Make the current stream wait for the value, and return it."""
        if timeout is not None:
            raise trace_error("in a program, a future has no timeout", "Use mlrt.try_call.")
        return self._emit_wait()

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self._emit_wait()

    def done(self) -> NoReturn:
        raise trace_error("a program cannot ask whether a future is ready", "Use mlrt.try_call.")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise trace_error("a future is not an array", "Use its result().")


class TracedPromise:
    """The `Promise` of traced code. Its type is `declared`, or else that of the values set."""

    def __init__(self, declared: Type | None) -> None:
        self._scope = current()
        self._promise, self._future = self._scope.emit(control.ALLOCATE, [], {"num": 1})
        self._declared = self._type = declared

    def set(self, value: Any) -> None:
        """Give the future its value. Exactly one `set` must run in each call of the program."""
        scope = current()
        tracer = coerce(value, self._declared or types.TENSOR)
        try:
            if self._declared is not None:
                types.implies(tracer.type, types.erase_dim_names(self._declared))
            else:  # Each branch of a cond has its own `set`.
                self._type = types.join(self._type or tracer.type, tracer.type)
        except types.RuleError as error:
            raise trace_error(f"this does not fit the promise: {error}") from None
        operands = [scope.resolve(self._promise, self._scope), tracer.value]
        scope.emit(control.SET_PROMISE, operands, {})

    def fail(self, error: Exception) -> NoReturn:
        raise trace_error("a program cannot fail a promise", "Raise the error in a kernel.")

    def _emit_wait(self, weak: bool = False) -> Tracer:
        """Make the active scope wait for the value. `weak` says that it is a Python number."""
        if self._type is None:
            raise trace_error(
                "this future is awaited before its promise is set, so its type is not known",
                "Give it: mlrt.promise(mlrt.TensorSpec(shape, dtype)).",
            )
        scope = current()
        value_type = scope.visible_type(self._type)
        future = scope.resolve(self._future, self._scope)
        (value,) = scope.emit(control.AWAIT, [future], {}, [types.erase_internal_dims(value_type)])
        size_names.inherit([scope.refine_result_type(value, value_type)], [[self._type]])
        return make_tracer(value, weak=weak)


def promise(spec: TensorSpec | None = None) -> tuple[Promise, Future]:
    """Make a promise, and the future that receives its value.

    Outside traced code, the future can be any input of a call. In traced code the two connect
    streams of the program: the promise must be set exactly once and cannot be failed, and the
    future has no `done()` and no timeout.

    Args:
        spec: The type of the value. Traced code needs it if the future is awaited earlier in the
            code than the promise is set.

    Returns:
        The promise and its future.

    Raises:
        InputError: `spec` is not a `TensorSpec`. In traced code this is a `TraceError`.

    Example:
        >>> promise, future = mlrt.promise()
        >>> promise.set(42)
        >>> future.result()
        42
    """
    if spec is not None and not isinstance(spec, TensorSpec):
        raise usage_error(f"a promise takes an mlrt.TensorSpec, not {spec!r}")
    declared = None if spec is None else type_of_spec(spec)
    if ACTIVE.get() is None:
        return untraced_streams.promise(declared)
    traced = TracedPromise(declared)
    # Type checkers see a `Promise` and a `Future`, as they see an array where there is a tracer.
    return cast(Promise, traced), cast(Future, TracedFuture(traced._emit_wait))


def spawn(function: Callable[..., Any], /, *operands: Any) -> Future:
    """Start a function as a stream that runs concurrently with its caller.

    Independent steps of traced code overlap without this. Use it for work that has to wait for a
    promise, or that you want in a stream of its own. The function, branch or loop body that starts
    a stream waits for it before ending.

    Outside a trace the function runs at once, unless some promise is unset. It might then have to
    wait, so it runs on a thread of its own.

    Args:
        function: The function to run. Its result may nest.
        *operands: Its arguments.

    Returns:
        A future of `function(*operands)`. Await it, or call its `result()`.

    Raises:
        Exception: Outside a trace, whatever the function raises if it runs at once.

    Example:
        >>> @mlrt.function
        ... def spread(x):
        ...     lowest = mlrt.spawn(np.min, x)
        ...     return x.max() - lowest.result()
        >>> int(spread(np.array([3, 9, 4])))
        6
    """
    check_functions(function)
    if ACTIVE.get() is None:
        return untraced_streams.spawn(function, operands)
    outer = current()
    scope = outer.inner()
    with scope.recording():
        leaves, structure = pytrees.flatten(invoke(function, *operands))
        leaves = [lift(leaf) for leaf in leaves]
        promises: dict[int, TracedPromise] = {}  # For each traced leaf, by its index.
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer):
                with outer.recording():
                    promises[index] = TracedPromise(declared=None)
                promises[index].set(leaf)
        # Code that has the results must also see the stream's effects, so it waits for a signal
        # that the stream has ended. That costs overlap, so there is a signal only if it is needed.
        end_future: Value | None = None
        if not promises or scope.has_ordered_effects():
            end_promise, end_future = outer.emit(control.ALLOCATE_CONTROL, [], {"num": 1})
            scope.emit(control.PROMISE_CONTROL, [scope.capture(end_promise)], {})
    callee = scope.finish(function, list(scope.captures.values()), [])
    outer.handles += outer.emit(control.ASYNC, list(scope.captures), {"callee": callee})

    def emit_wait() -> Any:
        if end_future is not None:
            current().emit(control.AWAIT_CONTROL, [current().resolve(end_future, outer)], {})
        results = list(leaves)
        for index, leaf_promise in promises.items():
            results[index] = leaf_promise._emit_wait(weak=isinstance(leaves[index], WeakScalar))
        received = [results[index].value for index in promises]
        size_names.equate(received, [[leaves[index].type] for index in promises])
        return pytrees.build(structure, iter(results))

    return cast(Future, TracedFuture(emit_wait))
