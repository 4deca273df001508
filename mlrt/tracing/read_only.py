"""Keeps NumPy arrays read-only for as long as a cached trace depends on their contents.

All the traces that depend on an array share one `ReadOnlyHold`. When the last of them is dropped,
the hold is collected, and the array becomes writable again.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_scheduler import forks

LOCK = forks.new_lock()  # Held while holds are made or released.
_holds: weakref.WeakValueDictionary[int, ReadOnlyHold] = weakref.WeakValueDictionary()  # By id.


class ReadOnlyHold:
    """Keeps an array read-only until this object is collected.

    If the user makes the array writable, `is_intact` turns false, and the function is traced again.
    """

    def __init__(self, array: Array) -> None:
        self._array = array
        self._is_replaced = False  # The user broke this hold, and a newer one has the array.
        self._was_writable = array.flags.writeable
        array.flags.writeable = False

    def is_intact(self) -> bool:
        """Whether this hold still keeps the array read-only."""
        return not (self._is_replaced or self._array.flags.writeable)

    def __del__(self) -> None:
        with LOCK:
            if self._is_replaced or not self._was_writable:
                return
            # NumPy lets a view be made writable only while its base is, and that may be held too.
            read_only_bases = [base for base in _bases(self._array) if not base.flags.writeable]
            with contextlib.suppress(ValueError):  # See `is_restorable`.
                for array in (*reversed(read_only_bases), self._array):
                    array.flags.writeable = True
            for base in read_only_bases:
                base.flags.writeable = False


def hold(array: Array) -> ReadOnlyHold:
    """The array's hold, which is new unless it has an intact one. The caller holds `LOCK`."""
    old = _holds.get(id(array))
    if old is not None and old.is_intact():
        return old
    new = _holds[id(array)] = ReadOnlyHold(array)
    if old is not None:
        new._was_writable |= old._was_writable
        old._is_replaced = True
    return new


def is_restorable(array: Array) -> bool:
    """Whether the array's flags could be put back after a hold.

    NumPy never lets an array be writable again if it cannot ask the memory's owner, as for one that
    was unpickled.
    """
    *_, root = array, *_bases(array)
    if root.flags.owndata or not array.flags.writeable:
        return True
    try:
        with memoryview(root.base) as memory:  # type: ignore[arg-type]
            return memory.c_contiguous and not memory.readonly
    except (TypeError, ValueError, BufferError):
        return False


def _bases(array: Array) -> Iterator[Array]:
    """The array of which `array` is a view, the one of which that is a view, and so on."""
    while isinstance(array.base, np.ndarray):
        yield (array := array.base)
