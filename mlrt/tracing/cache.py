"""The traces that an `mlrt.Function` keeps, and the keys that find them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from mlrt.api.futures import Future
from mlrt.api.lists import TensorList
from mlrt.api.specs import TensorSpec
from mlrt.api.variables import Variable
from mlrt.batching.batcher import Tally
from mlrt.errors import InputError
from mlrt.ir.graph import ENTRY
from mlrt.runtime.entry import Checked
from mlrt.tracing import record
from mlrt.tracing.captured_state import MAX_PLACES, CapturedState
from mlrt.tracing.guards import Guard
from mlrt.tracing.record import Arguments, Output
from mlrt.tracing.scope import Trace, leaked_tracer_error
from mlrt.tracing.tracer import Tracer
from mlrt.values import pytrees
from mlrt_ops.core import dtypes
from mlrt_scheduler import forks

Key: TypeAlias = tuple[Any, ...]

FLOATS = (float, complex)
_NUMERIC = frozenset(dtypes.NAMES) - {dtypes.STRING}
_log = logging.getLogger("mlrt")
_ticks = itertools.count()


def describe(
    items: Iterable[Any], key: list[Any], inputs: Checked, floats: tuple[type, ...], depth: int = 0
) -> None:
    """Add what a trace depends on to `key`, and the leaves that it takes as inputs to `inputs`.

    Every call pays for this, so the usual kinds come first.
    """
    for item in items:
        kind = type(item)
        if kind is np.ndarray and item.dtype in _NUMERIC:
            key += (item.dtype, item.shape)
            inputs.append(item)
        elif kind in floats:
            key.append(kind)
            inputs.append(np.array(item))
        elif kind is int or kind is str or kind is bool or item is None:
            key += (kind, item)
        elif kind is dict and depth < pytrees.MAX_DEPTH:
            key += (kind, tuple(item))
            describe(item.values(), key, inputs, floats, depth + 1)
        elif parts := pytrees.parts(item):
            pytrees.check_depth(depth)
            key += parts[:2]
            describe(parts[2], key, inputs, floats, depth + 1)
        else:
            key.append(_rare(item, inputs))


def _rare(leaf: Any, inputs: Checked) -> Any:
    kind = type(leaf)
    if kind is TensorList:
        described = record.described(leaf)
        inputs.append(record.as_tensor(leaf, described.type))
        return described
    if record.is_array(leaf):
        inputs.append(array := record.as_tensor(leaf))
        return array.dtype, array.shape, isinstance(leaf, np.generic)
    if kind in (*FLOATS, slice):
        return kind, repr(leaf)  # So that -0.0 is not 0.0.
    if isinstance(leaf, pytrees.PLAIN) or kind is MethodType:
        return kind, leaf
    if kind is Variable:
        return leaf._cell
    if isinstance(leaf, Tracer):
        raise leaked_tracer_error()
    if isinstance(leaf, Future | TensorSpec):
        raise InputError(
            f"a {kind.__name__} has no elements to run on: a spec belongs in `signatures` or in "
            "mlrt.trace, and a future needs a function with `signatures`"
        )
    return kind, id(leaf)


class Compiled:
    def __init__(
        self, key: Key, function: Callable[..., Any], arguments: Arguments, batchers: Tally
    ) -> None:
        trace = Trace()
        recording = record.add_function(trace, ENTRY, function, arguments, whole=False)
        self.key, self.guard = key, _guard(trace, function, arguments)
        self.entry = record.program_of(trace, batchers)._entry
        self.used = next(_ticks)
        self._structure, self._leaves = recording.structure, recording.leaves
        self._only_arrays = all(type(x) is Output and x == Output() for x in self._leaves)
        self._kept = (function, arguments)  # What the key holds the ids of.

    def result(self, outputs: dict[str, Any]) -> Any:
        found = iter(outputs.values())
        if not self._only_arrays:
            found = iter(
                [_returned(next(found), x) if type(x) is Output else x for x in self._leaves]
            )
        return next(found) if self._structure is None else pytrees.build(self._structure, found)


def _returned(value: Any, output: Output) -> Any:
    return value.item() if output.weak else TensorList(value) if output.is_list else value


def _guard(trace: Trace, function: Callable[..., Any], arguments: Arguments) -> Guard:
    before, needed = trace.surroundings, trace.context_variables
    assert before is not None
    unread = {id(variable) for variable in before.context_variables if variable not in needed}
    after = CapturedState(function, [*arguments.others(), *needed], unread)
    if not after.is_whole:
        _log.warning(
            "%s can reach more than %d Python values, and a change to the rest will go unnoticed. "
            "Pass what it needs as arguments, or use mlrt.trace.",
            *(name_of(function), MAX_PLACES),
        )
    tallies = {key for key in before.changes() if not before.is_read(key[1])}
    return Guard(after, trace.borrowed_arrays(), tallies)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__qualname__", function))


class Cache:
    """At most `limit` traces; the one that has been unused for longest goes first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.traces: dict[Key, Compiled] = {}
        self.batchers: Tally = {}
        self._has_evicted = False
        self._tracing = forks.new_lock()

    def find(self, key: Key) -> Compiled | None:
        compiled = self.traces.get(key)
        if compiled is None:
            return None
        if not compiled.guard.holds():
            others = (x for x in self.traces.copy().values() if x.key == key and x is not compiled)
            if (found := next((x for x in others if x.guard.holds()), None)) is None:
                return None
            compiled = found
        compiled.used = next(_ticks)
        return compiled

    def compile(self, key: Key, function: Callable[..., Any], arguments: Arguments) -> Compiled:
        with self._tracing:
            if compiled := self.find(key):  # Another thread got there first.
                return compiled
            stale = self.traces.pop(key, None)
            if stale and stale.guard.is_for_another_context():  # Its callers may well be back.
                self.traces[key, id(stale)] = stale
            del stale  # It may hold arrays read-only.
            compiled = self.traces[key] = Compiled(key, function, arguments, self.batchers)
            if len(traces := self.traces.copy()) > self.limit:
                self.traces.pop(min(traces, key=lambda each: traces[each].used), None)
                if not self._has_evicted:
                    self._has_evicted = True
                    _log.warning(
                        "%s has been traced more than %d times. Give it signatures with named "
                        "sizes, or pass ints and strings that keep changing as arrays.",
                        *(name_of(function), self.limit),
                    )
            return compiled
