"""Chooses the trace of a `Function` that serves a call, and compiles it if there is none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import (
    Any,
)

from mlrt.errors import InputError, escape_controls
from mlrt.runtime.binding import Checked
from mlrt.tracing import placeholder_arguments, record
from mlrt.tracing.arguments import (
    Arguments,
    bind_arguments,
    describe_leaf,
    is_array,
    needs_no_arguments,
)
from mlrt.tracing.scope import Trace
from mlrt.tracing.signatures import Signatures
from mlrt.tracing.trace_cache import (
    FLOATS,
    CompiledTrace,
    Key,
    TraceCache,
    extend_key,
    memoize,
    name_of,
)
from mlrt.values import pytrees


class TraceSelector:
    """A Python function with its traces. Copies of a `Function` with other options share one.

    Attributes:
        function: The Python function, which may be a bound method.
        instance_id: The id of a bound method's instance, or None. It is part of each cache key.
        signatures: The declared signatures, or None if there are none.
        cache: The compiled traces, of all the instances.
    """

    __slots__ = ("function", "instance_id", "signatures", "cache", "_needs_float_values")

    def __init__(
        self, function: Callable[..., Any], signatures: Sequence[Any], max_traces: int
    ) -> None:
        self.function = function
        self.instance_id: int | None = None
        self.signatures = Signatures(signatures) if signatures else None
        self.cache = TraceCache(max_traces)
        # The keys under which tracing failed with floats as inputs, so they must be constants.
        self._needs_float_values: dict[Key, bool] = {}

    def bound_to(self, instance: object) -> TraceSelector:
        """Return the selector for the function as a method of `instance`."""
        bound = object.__new__(TraceSelector)  # Each call of a method pays for this, so no `copy`.
        bound.function, bound.instance_id = MethodType(self.function, instance), id(instance)
        bound.signatures, bound.cache = self.signatures, self.cache
        bound._needs_float_values = self._needs_float_values
        return bound

    def latest(self) -> CompiledTrace | None:
        """The most recently used trace, which may be stale."""
        return self.cache.latest(self.instance_id)

    def for_call(
        self, args: Any, kwargs: Any, input_numbers: tuple[type, ...] = FLOATS
    ) -> tuple[CompiledTrace, Sequence[Any]]:
        """The trace for a call, compiled now if need be, and the inputs of its program.

        Floats are inputs, so that a new value costs no trace. If tracing fails that way, perhaps
        because Python branches on one, it is tried again with no `input_numbers`.
        """
        if self.signatures:
            index, converted = self.signatures.match_call(self.function, args, kwargs)
            if compiled := self.cache.find(declared_key := (self.instance_id, index)):
                return compiled, converted
            arguments = self.signatures.arguments(self.function)[index]
            return self.cache.compile(declared_key, self.function, arguments), converted
        key_parts: list[Any] = [self.instance_id]
        inputs = Checked()
        extend_key(args, key_parts, inputs, input_numbers)
        if kwargs:
            key_parts.append(...)  # Tells keywords from a last argument that is a dict.
            extend_key([kwargs], key_parts, inputs, input_numbers)
        if compiled := self.cache.find(key := tuple(key_parts)):
            return compiled, inputs
        if key not in self._needs_float_values:
            bind_arguments(self.function, args, kwargs)  # Raises if they do not fit.
            leaves, structure = pytrees.flatten((args, kwargs))
            arguments = Arguments(
                structure,
                [
                    describe_leaf(x) if type(x) in input_numbers or is_array(x) else x
                    for x in leaves
                ],
            )
            try:
                return self.cache.compile(key, self.function, arguments), inputs
            except Exception:
                if not any(type(leaf) in input_numbers for leaf in leaves):
                    raise
            memoize(self._needs_float_values, key, True)
        return self.for_call(args, kwargs, input_numbers=())

    def for_description(
        self, shapes: Mapping[str, Sequence[int] | int], inputs: Mapping[str, Any]
    ) -> CompiledTrace:
        """Return the trace for the call that `shapes` and `inputs` describe."""
        latest = self.latest()
        args, kwargs = placeholder_arguments.make_arguments(
            self.function, latest.arguments if latest else None, shapes, inputs
        )
        try:
            bind_arguments(self.function, args, kwargs)
        except InputError as error:
            raise InputError(
                f"{error}; give each parameter by name, in `shapes` or in `inputs`"
            ) from None
        return self.for_call(args, kwargs)[0]

    def for_arguments(self, key: Key, arguments: Arguments) -> CompiledTrace:
        return self.cache.find(key) or self.cache.compile(key, self.function, arguments)

    def default_calls(self) -> list[tuple[Key, Arguments]]:
        """The cache key and the arguments of each trace to use when no call is described."""
        if self.signatures:
            declared = enumerate(self.signatures.arguments(self.function))
            return [((self.instance_id, index), arguments) for index, arguments in declared]
        if latest := self.latest():
            return [(latest.key, latest.arguments)]
        if needs_no_arguments(self.function):
            return [((self.instance_id,), Arguments.from_examples(self.function, (), {}))]
        raise _NotTracedError(
            escape_controls(
                f"{name_of(self.function)} has not been traced, so its inputs are not known: "
                "call it first, give it `signatures`, pass `shapes` or `inputs` where they are "
                "taken, or use its program(*examples)"
            )
        )

    def export(self, trace: Trace, name: str) -> None:
        """Record the function in `trace`, as an exported function for each of its signatures."""
        for overload, arguments in zip(overload_names(name), self._to_export(name), strict=False):
            record.add_function(trace, overload, self.function, arguments)

    def _to_export(self, name: str) -> list[Arguments]:
        """The `Arguments` of each signature, or else of the one call to export."""
        try:
            if self.signatures:
                return self.signatures.arguments(self.function)
            return [Arguments.from_examples(self.function, (), {})]
        except InputError as error:
            if not self.signatures and (latest := self.latest()):
                return [latest.arguments]
            hint = "" if self.signatures else ": give it `signatures`, or use mlrt.trace"
            raise InputError(f"{name!r} cannot be exported: {error}{hint}") from None


class _NotTracedError(InputError, AttributeError):
    """The error for asking about a `Function` whose arguments are not known yet.

    It is an `AttributeError` too, so that `hasattr` and `inspect.getmembers` work on any function.
    """


def overload_names(name: str) -> Iterator[str]:
    """The exported names of a function's signatures: "f", "f#1", "f#2" and so on."""
    return itertools.chain([name], (f"{name}#{n}" for n in itertools.count(1)))
