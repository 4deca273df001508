"""Notices when a cached trace has gone stale, because its function's surroundings changed.

Small arrays are compared at each call. That would cost too much for the rest, which are read-only
for as long as a trace depends on them. A sample of those is compared too, since another view of
the same memory, or another library, can still write.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from mlrt.tracing.surroundings import Key, Survey, all_same, contents
from mlrt_ops.dtypes import Array
from mlrt_scheduler import forks

COMPARED_BYTES = 1 << 16  # For one trace, in all.
_SAMPLED = 16  # Elements of each larger array.
_LONG = 256  # Items in a container.

_holds: weakref.WeakValueDictionary[int, _Hold] = weakref.WeakValueDictionary()
_changing = forks.new_lock()
_shape_of = operator.attrgetter("shape")


class _Hold:
    """Keeps an array read-only while it lives. Whoever makes the array writable breaks it."""

    def __init__(self, array: Array, base: _Hold | None) -> None:
        self.array, self.base, self.broken = array, base, False
        self._restores = array.flags.writeable
        array.flags.writeable = False

    def intact(self) -> bool:
        if self.broken or self.array.flags.writeable:
            return False
        return self.base is None or self.base.intact()

    def __del__(self) -> None:
        with _changing:
            if self.broken or not self._restores:
                return
            # NumPy lets a view be writable only while its base is.
            base = self.base.array if self.base and not self.base.array.flags.writeable else None
            try:
                if base is not None:
                    base.flags.writeable = True
                self.array.flags.writeable = True
            except ValueError:
                pass  # Its owner has since made the base read-only.
            finally:
                if base is not None:
                    base.flags.writeable = False


def _hold(array: Array) -> _Hold:
    old = _holds.get(id(array))
    if old is not None and old.intact():
        return old
    base = _hold(array.base) if isinstance(array.base, np.ndarray) else None
    hold = _holds[id(array)] = _Hold(array, base)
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
        for array in sorted(arrays.values(), key=lambda x: x.nbytes):
            if (room := room - array.nbytes) < 0:
                with _changing:
                    self._holds.append(_hold(array))
                array = _sample(np.asarray(array))
            self._arrays.append(array)
        self._bytes = [*map(np.ndarray.tobytes, self._arrays)]
        self._shapes = [*map(_shape_of, self._arrays)]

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
