"""Streams, promises and futures that traced code makes itself."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn

from mlrt.api import futures
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.graph import Value
from mlrt.tracing import size_names
from mlrt.tracing.errors import trace_error
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.scope import ACTIVE, current
from mlrt.tracing.tracer import Tracer, WeakScalar, coerce
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import types
from mlrt_ops.core.types import Type


class TracedFuture:
    """Stands for a value that another stream provides."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        self._wait = wait

    def result(self) -> Any:
        """Make this stream wait for the value."""
        return self._wait()

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return self._wait()

    def done(self) -> NoReturn:
        raise trace_error("a program cannot ask whether a future is ready", "Use mlrt.try_call.")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise trace_error("a future is not an array", "Use its result().")


class TracedPromise:
    def __init__(self, declared: Type | None) -> None:
        self._home = current()
        self._promise, self._future = self._home.emit(control.ALLOCATE, [], {"num": 1})
        self._declared = self._type = declared

    def set(self, value: Any) -> None:
        """Exactly one `set` must run."""
        scope = current()
        given = coerce(value, self._declared or types.TENSOR)
        try:
            if self._declared is not None:
                types.implies(given.type, types.anonymous(self._declared))
            else:  # Each branch of a cond has its own `set`.
                self._type = types.either(self._type or given.type, given.type)
        except types.RuleError as error:
            raise trace_error(f"this does not fit the promise: {error}") from None
        scope.emit(control.SET_PROMISE, [scope.resolve(self._promise, self._home), given.value], {})

    def fail(self, error: Exception) -> NoReturn:
        raise trace_error("a program cannot fail a promise", "Raise the error in a kernel.")

    def _receive(self, weak: bool = False) -> Tracer:
        if self._type is None:
            raise trace_error(
                "this future is awaited before its promise is set, so its type is not known",
                "Give it: mlrt.promise(mlrt.TensorSpec(shape, dtype)).",
            )
        scope = current()
        known, future = scope.visible_type(self._type), scope.resolve(self._future, self._home)
        (value,) = scope.emit(control.AWAIT, [future], {}, [types.public(known)])
        size_names.inherit([scope.refine_result_type(value, known)], [[self._type]])
        return make_tracer(value, weak=weak)


def promise(spec: TensorSpec | None = None) -> tuple[Any, Any]:
    """A promise and its future. The future can be any input of a call.

    In traced code they join streams of the program, and `spec` is needed if the future is awaited
    earlier in the code than the promise is set.
    """
    if ACTIVE.get() is None:
        if spec is not None:
            raise InputError("a promise takes a spec only in traced code")
        return futures.promise()
    if spec is not None and not isinstance(spec, TensorSpec):
        raise trace_error(f"a promise takes an mlrt.TensorSpec, not {spec!r}")
    made = TracedPromise(None if spec is None else type_of_spec(spec))
    return made, TracedFuture(made._receive)


def spawn(function: Callable[..., Any], /, *operands: Any) -> TracedFuture:
    """In traced code, start `function(*operands)` as a stream, and give a future of its result.

    The stream ends before the function, branch or loop body that started it does.
    """
    if ACTIVE.get() is None:
        raise InputError("mlrt.spawn belongs in traced code: decorate with @mlrt.function")
    outer = current()
    scope = outer.inner()
    with scope.recording():
        leaves, structure = pytrees.flatten(invoke(function, *operands))
        leaves = [lift(leaf) for leaf in leaves]
        promises: dict[int, TracedPromise] = {}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tracer):
                with outer.recording():
                    promises[index] = TracedPromise(None)
                promises[index].set(leaf)
        # Whoever has its results must also see its effects. That costs overlap, so only if needed.
        ended: Value | None = None
        if not promises or scope.has_ordered_effects():
            signal, ended = outer.emit(control.ALLOCATE_CONTROL, [], {"num": 1})
            scope.emit(control.PROMISE_CONTROL, [scope.capture(signal)], {})
    callee = scope.finish(function, list(scope.captures.values()), [])
    outer.handles += outer.emit(control.ASYNC, list(scope.captures), {"callee": callee})

    def wait() -> Any:
        if ended is not None:
            current().emit(control.AWAIT_CONTROL, [current().resolve(ended, outer)], {})
        results = [
            promises[index]._receive(isinstance(leaf, WeakScalar)) if index in promises else leaf
            for index, leaf in enumerate(leaves)
        ]
        received = [results[index].value for index in promises]
        size_names.equate(received, [[leaves[index].type] for index in promises])
        return pytrees.build(structure, iter(results))

    return TracedFuture(wait)
