"""Notices when a cached trace has gone stale, because its function's surroundings changed.

Small arrays are compared at each call. That would cost too much for the rest, which are read-only
for as long as a trace depends on them. A sample of those is compared too, since another view of
the same memory, or another library, can still write.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import sys
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from mlrt.tracing.captured_state import CapturedState, Key, all_same, contents, same
from mlrt_ops.core.dtypes import Array
from mlrt_scheduler import forks

COMPARED_BYTES = 1 << 16  # For one trace, in all.
# The same, for arrays that NumPy would not let be writable again, such as unpickled ones.
COMPARED_FOREIGN_BYTES = 1 << 20
_SAMPLED = 16  # Elements of each larger array.
_LONG = 256  # Items in a container.

_holds: weakref.WeakValueDictionary[int, _Hold] = weakref.WeakValueDictionary()
_samples: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_changing = forks.new_lock()
_shape_of = operator.attrgetter("shape")


class _Hold:
    """Keeps an array read-only until this object is collected.

    If the user makes the array writable, `intact` turns false, and the function is traced again.
    """

    def __init__(self, array: Array) -> None:
        self.array, self.broken = array, False
        self._restores = array.flags.writeable
        array.flags.writeable = False

    def intact(self) -> bool:
        return not (self.broken or self.array.flags.writeable)

    def __del__(self) -> None:
        with _changing:
            if self.broken or not self._restores:
                return
            # NumPy lets a view be made writable only while its base is, and that may be held too.
            held = [base for base in _bases(self.array) if not base.flags.writeable]
            with contextlib.suppress(ValueError):  # See `_is_restorable`.
                for array in (*reversed(held), self.array):
                    array.flags.writeable = True
            for base in held:
                base.flags.writeable = False


def _bases(array: Array) -> Iterator[Array]:
    while isinstance(array.base, np.ndarray):
        yield (array := array.base)


def _is_restorable(array: Array) -> bool:
    """NumPy never lets an array be writable again if it cannot ask the memory's owner."""
    *_, root = array, *_bases(array)
    if root.flags.owndata or not array.flags.writeable:
        return True
    try:
        with memoryview(root.base) as memory:  # type: ignore[arg-type]
            return memory.c_contiguous and not memory.readonly
    except (TypeError, ValueError, BufferError):
        return False


def _hidden_bases(surveyed: Sequence[Array], borrowed: Sequence[Array]) -> set[int]:
    """The ids of the bases to which only these views refer, such as `np.load` and `reshape` leave.

    Nobody can write to such a base, and holding it would keep its views from being made writable.
    """
    views = {id(x): x for x in (*surveyed, *borrowed, *_samples.values())}.values()
    known = collections.Counter([*(id(x.base) for x in views), *map(id, borrowed)])
    known.update(id(x) for x in views)  # The references of `views` itself.
    # `getrefcount` counts its own argument too.
    return {id(x.base) for x in views if sys.getrefcount(x.base) <= known[id(x.base)] + 1}


def _hold(array: Array) -> _Hold:
    old = _holds.get(id(array))
    if old is not None and old.intact():
        return old
    hold = _holds[id(array)] = _Hold(array)
    if old is not None:
        hold._restores |= old._restores
        old.broken = True
    return hold


class Guard:
    """Tells, quickly, whether the surroundings are still as `survey` found them.

    `tallies` are what the function itself changes, such as a count of its runs.
    """

    def __init__(
        self, survey: CapturedState, borrowed: Sequence[Array], tallies: Container[Key]
    ) -> None:
        places = [
            place
            for key, place in survey.places.items()
            if key not in tallies and place[1] is not np
        ]
        self._reads, self._values = [read for read, _ in places], [value for _, value in places]
        holders = {*map(id, survey.context_variables), *map(id, survey.thread_locals)}
        self._per_context = [place for key, place in survey.places.items() if key[0] in holders]
        self._short: list[tuple[Any, list[Any]]] = []
        self._long: list[tuple[Any, Any]] = []
        for key, (container, items) in survey.containers.items():
            if key not in tallies and len(items) > _LONG:
                self._long.append((container, container.copy()))
            elif key not in tallies:
                self._short.append((container, items))
        self._arrays: list[Array] = []
        self._holds: list[_Hold] = []
        room = {True: COMPARED_BYTES, False: COMPARED_FOREIGN_BYTES}  # By `_is_restorable`.
        surveyed = [*survey.arrays.values()]
        with _changing:
            hidden = _hidden_bases(surveyed, borrowed)
            arrays = {id(x): x for x in (*surveyed, *borrowed) if id(x) not in hidden}
            for array in sorted(arrays.values(), key=lambda x: x.nbytes):
                room[is_restorable := _is_restorable(array)] -= array.nbytes
                if room[is_restorable] < 0:
                    self._holds.append(_hold(array))
                    if isinstance(array.base, np.ndarray) and id(array.base) not in hidden:
                        self._holds.append(_hold(array.base))
                    array = _sample(np.asarray(array))
                self._arrays.append(array)
        self._bytes = [*map(np.ndarray.tobytes, self._arrays)]
        self._shapes = [*map(_shape_of, self._arrays)]

    def is_for_another_context(self) -> bool:
        """Whether a context variable or a thread-local differs, so that it may hold elsewhere."""
        return not all(same(read(), value) for read, value in self._per_context)

    def holds(self) -> bool:
        if self._reads and not all(
            map(operator.is_, map(operator.call, self._reads), self._values)
        ):
            values = [read() for read in self._reads]
            if not all_same(values, self._values):
                return False
            self._values = values
        for container, items in self._short:
            now = contents(container)
            identical = len(now) == len(items) and all(map(operator.is_, now, items))
            if not (identical or all_same(now, items)):
                return False
        for container, copy in self._long:
            try:
                if container != copy:  # Several times faster, and it too tries identity first.
                    return False
            except (ValueError, RuntimeError):  # It got as far as comparing two arrays.
                return False
        if self._arrays and (
            [*map(np.ndarray.tobytes, self._arrays)] != self._bytes
            or [*map(_shape_of, self._arrays)] != self._shapes
        ):
            return False
        return not self._holds or all(map(_Hold.intact, self._holds))


def _sample(array: Array) -> Array:
    each = round(_SAMPLED ** (1 / max(1, sum(size > 1 for size in array.shape))))
    steps: Any = (*(slice(None, None, size // each + 1) for size in array.shape), ...)
    sample = np.asarray(array[steps])
    _samples[id(sample)] = sample
    return sample
