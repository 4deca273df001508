"""Dictionaries used as caches of bounded size, which drop their oldest entries when full."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mlrt_ops.core.dtypes import Array

Value = TypeVar("Value")
MAX_ENTRIES = 256  # In each cache, so that a stream of new shapes cannot exhaust memory.
_EVICTION_DIVISOR = 8  # A full cache drops 1/8 of its entries, since each eviction copies it.


def remember(cache: dict[object, Value], key: object, value: Value) -> Value:
    """Store `value` under `key` and return it. A cache that overflows drops its oldest eighth.

    Threads may share `cache` without a lock: it is iterated only as a copy, and a key that another
    thread has dropped is ignored.
    """
    cache[key] = value
    if len(cache) > MAX_ENTRIES:
        for old_key in list(cache.copy())[: MAX_ENTRIES // _EVICTION_DIVISOR]:
            cache.pop(old_key, None)
    return value


class LayoutCache(Generic[Value]):
    """Memoises `compute(*operands)` by the operands' layout: their dtypes, shapes and strides."""

    def __init__(self, compute: Callable[..., Value]) -> None:
        self._compute = compute
        self._cache: dict[object, Value] = {}

    def get(self, operands: Sequence[Array]) -> Value:
        key = tuple([(x.dtype, x.shape, x.strides) for x in operands])
        value = self._cache.get(key)
        return remember(self._cache, key, self._compute(*operands)) if value is None else value
