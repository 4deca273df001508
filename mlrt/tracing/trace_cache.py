"""The compiled traces that an `mlrt.Function` keeps, and the keys that find them.

A cached trace serves a call if the arguments give the same key, and the trace's guard holds. The
key has the arguments' nesting, the types of the inputs, and every other leaf by value or by id.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from mlrt.api.futures import Future
from mlrt.api.lists import TensorList
from mlrt.api.program import first_entry
from mlrt.api.specs import TensorSpec
from mlrt.api.variables import Variable, cell_of
from mlrt.batching.batcher import Tally
from mlrt.errors import InputError
from mlrt.ir.graph import ENTRY
from mlrt.runtime.binding import Checked
from mlrt.tracing import record
from mlrt.tracing.arguments import Arguments, as_tensor, describe_leaf, is_array
from mlrt.tracing.captured_state import MAX_WATCHED, CapturedState
from mlrt.tracing.guards import Guard
from mlrt.tracing.record import Output
from mlrt.tracing.scope import Trace, leaked_tracer_error
from mlrt.tracing.tracer import Tracer
from mlrt.values import pytrees
from mlrt_ops.core import dtypes
from mlrt_scheduler import forks

Key: TypeAlias = tuple[Any, ...]

FLOATS = (float, complex)
_NUMERIC_DTYPES = frozenset(dtypes.NAMES) - {dtypes.STRING}
_MAX_MEMO_SIZE = 256  # Bounds the tables by which a `Function` remembers kinds of arguments.
_log = logging.getLogger("mlrt")
_ticks = itertools.count()  # A logical clock, for finding the least recently used trace.


def extend_key(
    items: Iterable[Any],
    key: list[Any],
    inputs: Checked,
    input_numbers: tuple[type, ...],
    depth: int = 0,
) -> None:
    """Append to `key` what a trace depends on in `items`, and to `inputs` the program's inputs.

    `input_numbers` has the classes of the Python numbers that are inputs, and not constants. Every
    call pays for this function, so the usual classes come first.
    """
    for item in items:
        cls = type(item)
        if cls is np.ndarray and item.dtype in _NUMERIC_DTYPES:
            key += (item.dtype, item.shape)
            inputs.append(item)
        elif cls in input_numbers:
            key.append(cls)
            inputs.append(np.array(item))
        elif cls is int or cls is str or cls is bool or item is None:
            key += (cls, item)
        elif cls is dict and depth < pytrees.MAX_DEPTH:
            key += (cls, tuple(item))
            extend_key(item.values(), key, inputs, input_numbers, depth + 1)
        elif parts := pytrees.parts(item):  # The container's class, keys and items.
            pytrees.check_depth(depth)
            key += parts[:2]
            extend_key(parts[2], key, inputs, input_numbers, depth + 1)
        else:
            key.append(_uncommon_leaf_key(item, inputs))


def _uncommon_leaf_key(leaf: Any, inputs: Checked) -> Any:
    """The part of a key for any other leaf. If the leaf is an input, it is added to `inputs`."""
    cls = type(leaf)
    if cls is TensorList:
        list_input = describe_leaf(leaf)
        inputs.append(as_tensor(leaf, list_input.type))
        return list_input
    if is_array(leaf):
        inputs.append(array := as_tensor(leaf))
        return array.dtype, array.shape, isinstance(leaf, np.generic)
    if cls in (*FLOATS, slice):
        return cls, repr(leaf)  # So that -0.0 is not 0.0.
    if isinstance(leaf, pytrees.PLAIN) or cls is MethodType:
        return cls, leaf
    if cls is Variable:
        return cell_of(leaf)
    if isinstance(leaf, Tracer):
        raise leaked_tracer_error()
    if isinstance(leaf, Future | TensorSpec):
        raise InputError(
            f"a {cls.__name__} has no elements to run on: a spec belongs in `signatures` or in "
            "mlrt.trace, and a future needs a function with `signatures`"
        )
    return cls, id(leaf)


class CompiledTrace:
    """A function, traced and compiled for one key, with the guard of its captured state."""

    def __init__(
        self, key: Key, function: Callable[..., Any], arguments: Arguments, batchers: Tally
    ) -> None:
        trace = Trace()
        recording = record.add_function(trace, ENTRY, function, arguments, output_literals=False)
        self.key, self.guard = key, _make_guard(trace, function, arguments)
        self.program = record.program_of(trace, batchers)
        self.entry = first_entry(self.program)
        self.last_used = next(_ticks)
        self._structure, self._leaves = recording.structure, recording.leaves
        self._only_arrays = all(type(x) is Output and x == Output() for x in self._leaves)
        # The key has the ids of objects in these, which must not be reused while it is cached.
        self.function, self.arguments = function, arguments

    def build_result(self, outputs: dict[str, Any]) -> Any:
        """Rebuild the Python function's result from the program's flat outputs."""
        leaves = iter(outputs.values())
        if not self._only_arrays:
            leaves = iter(
                [_to_python(next(leaves), x) if type(x) is Output else x for x in self._leaves]
            )
        return next(leaves) if self._structure is None else pytrees.build(self._structure, leaves)


def _to_python(value: Any, output: Output) -> Any:
    """Convert an output to the Python number or `TensorList` that the function returned, if so."""
    if output.weak:
        return value.item()
    return TensorList(value) if output.is_list else value


def _make_guard(trace: Trace, function: Callable[..., Any], arguments: Arguments) -> Guard:
    """A guard for the captured state as it is after tracing, which may have set some of it up."""
    before, used_variables = trace.captured_state, trace.context_variables
    assert before is not None
    unused_ids = {id(x) for x in before.context_variables if x not in used_variables}
    after = CapturedState(function, [*arguments.static_leaves(), *used_variables], unused_ids)
    if not after.is_complete:
        _log.warning(
            "%s can reach more than %d Python values, and a change to the rest will go unnoticed. "
            "Pass what it needs as arguments, or use mlrt.trace.",
            name_of(function),
            MAX_WATCHED,
        )
    write_only = {key for key in before.changes() if not before.is_read(key.name)}
    return Guard(after, trace.snapshot_sources(), write_only)


def memoize(memo: dict[Key, Any], key: Key, value: Any) -> None:
    """Store `value` in `memo`, which is first emptied if it is full."""
    if len(memo) >= _MAX_MEMO_SIZE:
        memo.clear()
    memo[key] = value


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__qualname__", function))


class TraceCache:
    """Keeps at most `limit` traces, and evicts the least recently used. `find` takes no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # The latest trace for a key is under that key. One for another value of a context variable
        # or a thread-local is under `(key, id(trace))`.
        self.traces: dict[Key, CompiledTrace] = {}
        self.batchers: Tally = {}  # Of all the traces, so that statistics survive an eviction.
        self._has_evicted = False
        self._compile_lock = forks.new_lock()

    def find(self, key: Key) -> CompiledTrace | None:
        """A trace for `key` whose guard holds, if there is one."""
        compiled = self.traces.get(key)
        if compiled is None:
            return None
        if not compiled.guard.holds():
            others = (x for x in self.traces.copy().values() if x.key == key and x is not compiled)
            if (other := next((x for x in others if x.guard.holds()), None)) is None:
                return None
            compiled = other
        compiled.last_used = next(_ticks)
        return compiled

    def latest(self, instance_id: int | None) -> CompiledTrace | None:
        """The most recently used trace whose key starts with `instance_id`. It may be stale."""
        traces = (x for x in self.traces.copy().values() if x.key[0] == instance_id)
        return max(traces, key=lambda compiled: compiled.last_used, default=None)

    def compile(
        self, key: Key, function: Callable[..., Any], arguments: Arguments
    ) -> CompiledTrace:
        """Trace and compile `function`, and keep the result under `key`."""
        with self._compile_lock:
            if compiled := self.find(key):  # Another thread got there first.
                return compiled
            stale = self.traces.pop(key, None)
            # A trace for another value of a context variable may be needed again.
            if stale and stale.guard.is_for_another_context():
                self.traces[key, id(stale)] = stale
            del stale  # Its guard may keep arrays read-only.
            compiled = self.traces[key] = CompiledTrace(key, function, arguments, self.batchers)
            self._evict_if_full(function)
            return compiled

    def _evict_if_full(self, function: Callable[..., Any]) -> None:
        traces = self.traces.copy()  # Another thread may clear the cache.
        if len(traces) <= self.limit:
            return
        self.traces.pop(min(traces, key=lambda key: traces[key].last_used), None)
        if not self._has_evicted:
            self._has_evicted = True
            _log.warning(
                "%s has been traced more than %d times. Give it signatures with named "
                "sizes, or pass ints and strings that keep changing as arrays.",
                name_of(function),
                self.limit,
            )
