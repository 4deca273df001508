"""Notices when a cached trace has gone stale, because its function's surroundings changed.

Small arrays are compared at each call. That would cost too much for the rest, which are read-only
for as long as a trace depends on them. A sample of those is compared too, since another view of
the same memory, or another library, can still write.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from mlrt.tracing.surroundings import Key, Survey, all_same, contents, same
from mlrt_ops.dtypes import Array
from mlrt_scheduler import forks

COMPARED_BYTES = 1 << 16  # For one trace, in all.
_SAMPLED = 16  # Elements of each larger array.
_LONG = 256  # Items in a container.

_holds: weakref.WeakValueDictionary[int, _Hold] = weakref.WeakValueDictionary()
_changing = forks.new_lock()
_shape_of = operator.attrgetter("shape")


class _Hold:
    """Keeps an array read-only while it lives. Whoever makes the array writable breaks it.

    The base of a view stays writable, since NumPy lets a view be made writable only while its
    base is.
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
            # A base may be held in its own right.
            held = [base for base in _bases(self.array) if not base.flags.writeable]
            try:
                for array in (*reversed(held), self.array):
                    array.flags.writeable = True
            finally:
                for base in held:
                    base.flags.writeable = False


def _bases(array: Array) -> Iterator[Array]:
    while isinstance(array.base, np.ndarray):
        yield (array := array.base)


def _can_hold(array: Array) -> bool:
    """NumPy never lets an array be writable again if it cannot ask the memory's owner."""
    *_, root = array, *_bases(array)
    if root.flags.owndata or not array.flags.writeable:
        return True
    try:
        with memoryview(root.base) as memory:  # type: ignore[arg-type]
            return memory.c_contiguous and not memory.readonly
    except (TypeError, ValueError, BufferError):
        return False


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

    def __init__(self, survey: Survey, borrowed: Iterable[Array], tallies: Container[Key]) -> None:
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
        room = COMPARED_BYTES
        arrays = {id(x): x for x in (*survey.arrays.values(), *borrowed)}
        # `borrowed` has the base of a passing view such as `w.T`. Holding that would lock `w` in.
        bases = {id(base) for array in arrays.values() for base in _bases(array)}
        bases -= {id(array) for array in survey.arrays.values()}
        for array in sorted(arrays.values(), key=lambda x: x.nbytes):
            if (room := room - array.nbytes) < 0:
                if id(array) not in bases and _can_hold(array):
                    with _changing:
                        self._holds.append(_hold(array))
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
    return np.asarray(array[steps])
