"""Notices writes to the arrays that a cached trace has copied.

Small ones are compared at each call. That would cost too much for the rest, which are read-only
for as long as a trace depends on them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

import numpy as np

from mlrt_ops.dtypes import Array

COMPARED_BYTES = 1 << 16  # For one trace, in all.

_holds: weakref.WeakValueDictionary[int, _Hold] = weakref.WeakValueDictionary()
_changing = threading.RLock()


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


class Unchanged:
    """Call it to learn whether the arrays still hold what they did."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._copies: list[tuple[Array, tuple[int, ...], bytes]] = []
        self._holds: list[_Hold] = []
        room = COMPARED_BYTES
        for array in sorted({id(x): x for x in arrays}.values(), key=lambda x: x.nbytes):
            if (room := room - array.nbytes) >= 0:
                self._copies.append((array, array.shape, array.tobytes()))
            else:
                with _changing:
                    self._holds.append(_hold(array))

    def __call__(self) -> bool:
        for array, shape, data in self._copies:
            if array.tobytes() != data or array.shape != shape:
                return False
        return all(map(_Hold.intact, self._holds))
