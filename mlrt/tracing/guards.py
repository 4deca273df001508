"""Notices when a cached trace has gone stale, because its function's captured state has changed.

Small arrays are compared at each call. That would cost too much for large arrays, so a *hold* (see
`read_only`) keeps each read-only for as long as a trace depends on it. A sample of its elements is
compared too, since another view of the same memory, or another library, can still write.
"""

from __future__ import annotations

import collections
import operator
import sys
import weakref
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from mlrt.tracing import read_only
from mlrt.tracing.captured_state import CapturedState, StateKey, all_same, contents, is_same
from mlrt.tracing.read_only import ReadOnlyHold
from mlrt_ops.core.dtypes import Array

# The most bytes of arrays that one guard compares whole. This takes a few microseconds a call.
_COMPARED_BYTES = 1 << 16
# The same limit for arrays that could never be made writable again. It is higher, since making
# one of those read-only is permanent.
_COMPARED_UNRESTORABLE_BYTES = 1 << 20
_SAMPLE_SIZE = 16  # Roughly how many elements of each larger array are compared.
_LONG_CONTAINER = 256  # With more items than this, a container is compared by `==`, for speed.

# The sampled views of all guards, by id. `_hidden_base_ids` counts their references to bases.
_samples: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_shape_of = operator.attrgetter("shape")


class Guard:
    """Tells, quickly, whether a function's captured state is still as it was."""

    def __init__(
        self, state: CapturedState, constants: Sequence[Array], write_only: Container[StateKey]
    ) -> None:
        """Remember the values in `state`, and the arrays that the trace copied as `constants`.

        `write_only` is the state to ignore, which the function changes but never reads, such as a
        count of its runs.
        """
        bindings = [
            binding
            for key, binding in state.bindings.items()
            if key not in write_only and binding.value is not np  # Nobody rebinds `np`.
        ]
        self._readers = [binding.read for binding in bindings]
        self._values = [binding.value for binding in bindings]
        context_ids = {*map(id, state.context_variables), *map(id, state.thread_locals)}
        self._context_bindings = [
            binding for key, binding in state.bindings.items() if key.object_id in context_ids
        ]
        self._short_containers: list[tuple[Any, list[Any]]] = []  # Each with its items.
        self._long_containers: list[tuple[Any, Any]] = []  # Each with a copy.
        for key, (container, items) in state.containers.items():
            if key in write_only:
                continue
            if len(items) > _LONG_CONTAINER:
                self._long_containers.append((container, container.copy()))
            else:
                self._short_containers.append((container, items))
        self._arrays, self._holds = _watch_arrays([*state.arrays.values()], constants)
        self._bytes = [*map(np.ndarray.tobytes, self._arrays)]
        self._shapes = [*map(_shape_of, self._arrays)]

    def is_for_another_context(self) -> bool:
        """Whether a context variable or a thread-local differs, so the guard may hold elsewhere."""
        return not all(is_same(read(), value) for read, value in self._context_bindings)

    def holds(self) -> bool:
        """Whether nothing has changed. Every call runs this, so its loops are in C if possible."""
        if self._readers and not all(
            map(operator.is_, map(operator.call, self._readers), self._values)
        ):
            values = [read() for read in self._readers]
            if not all_same(values, self._values):
                return False
            self._values = values  # They are equal, and will be identical next time.
        for container, old_items in self._short_containers:
            items = contents(container)
            identical = len(items) == len(old_items) and all(map(operator.is_, items, old_items))
            if not (identical or all_same(items, old_items)):
                return False
        for container, copy in self._long_containers:
            try:
                if container != copy:  # Several times faster, and it too tries identity first.
                    return False
            except (ValueError, RuntimeError):  # `!=` reached two distinct arrays.
                return False
        if self._arrays and (
            [*map(np.ndarray.tobytes, self._arrays)] != self._bytes
            or [*map(_shape_of, self._arrays)] != self._shapes
        ):
            return False
        return not self._holds or all(map(ReadOnlyHold.is_intact, self._holds))


def _watch_arrays(
    captured: Sequence[Array], constants: Sequence[Array]
) -> tuple[list[Array], list[ReadOnlyHold]]:
    """Choose how to detect changes to the arrays that a traced function captured.

    The smallest arrays are compared whole at each call, up to a budget of bytes. The others are
    made read-only, and only a sample of their elements is compared.

    Returns the arrays and samples to compare, and the objects that keep arrays read-only.
    """
    compared, holds = [], []
    budgets = {True: _COMPARED_BYTES, False: _COMPARED_UNRESTORABLE_BYTES}  # By `is_restorable`.
    with read_only.LOCK:
        hidden_ids = _hidden_base_ids(captured, constants)
        arrays = {id(x): x for x in (*captured, *constants) if id(x) not in hidden_ids}
        for array in sorted(arrays.values(), key=lambda x: x.nbytes):
            is_restorable = read_only.is_restorable(array)
            budgets[is_restorable] -= array.nbytes
            if budgets[is_restorable] >= 0:
                compared.append(array)
                continue
            holds.append(read_only.hold(array))
            if isinstance(array.base, np.ndarray) and id(array.base) not in hidden_ids:
                holds.append(read_only.hold(array.base))
            compared.append(_sample(np.asarray(array)))
    return compared, holds


def _hidden_base_ids(captured: Sequence[Array], constants: Sequence[Array]) -> set[int]:
    """The ids of the bases to which only these views refer, such as `np.load` and `reshape` leave.

    Nobody can write to such a base, and holding it would keep its views from being made writable.
    """
    views = {id(x): x for x in (*captured, *constants, *_samples.values())}.values()
    # The references that are accounted for: from views to their bases, and from `constants`.
    references = collections.Counter([*(id(x.base) for x in views), *map(id, constants)])
    references.update(id(x) for x in views)  # The references from `views` itself.
    # `getrefcount` counts its own argument too.
    return {id(x.base) for x in views if sys.getrefcount(x.base) <= references[id(x.base)] + 1}


def _sample(array: Array) -> Array:
    """A view of about `_SAMPLE_SIZE` elements, spread evenly over the array."""
    long_axes = sum(size > 1 for size in array.shape)
    per_axis = round(_SAMPLE_SIZE ** (1 / max(1, long_axes)))
    index: Any = (*(slice(None, None, size // per_axis + 1) for size in array.shape), ...)
    sample = np.asarray(array[index])
    _samples[id(sample)] = sample
    return sample
