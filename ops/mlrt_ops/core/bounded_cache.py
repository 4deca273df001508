"""Caches of bounded size, which drop their least recently used entries when full."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from mlrt_ops.core.dtypes import Array

Value = TypeVar("Value")
MAX_ENTRIES = 256  # In each cache, so that a stream of new shapes cannot exhaust memory.
_EVICTION_DIVISOR = 8  # A full cache drops 1/8 of its entries, since each eviction sorts it.
_clock = itertools.count()


class LruCache(Generic[Value]):
    """A dictionary of at most `MAX_ENTRIES` entries.

    A hit only stamps its entry, since moving it would hash the key again. Threads may share a cache
    without a lock: it is iterated only as a copy, and a key that another has dropped is ignored.
    """

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Any]] = {}  # Each is [value, time of last use].

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, default: Any = None) -> Value | Any:
        if (entry := self._entries.get(key)) is None:
            return default
        entry[1] = next(_clock)
        return entry[0]

    def put(self, key: Hashable, value: Value, capacity: int | None = None) -> Value:
        """Stores `value` under `key`, and returns it. `capacity` can lower the limit."""
        self._entries[key] = [value, next(_clock)]
        capacity = min(capacity or MAX_ENTRIES, MAX_ENTRIES)
        if (excess := len(self._entries) - capacity) > 0:
            by_age = sorted(self._entries.copy().items(), key=lambda item: item[1][1])
            for old_key, _ in by_age[: max(excess, capacity // _EVICTION_DIVISOR)]:
                self._entries.pop(old_key, None)
        return value


class LayoutCache(Generic[Value]):
    """Memoises `compute(*operands)` by the operands' layout: their dtypes, shapes and strides."""

    def __init__(self, compute: Callable[..., Value]) -> None:
        self._compute = compute
        self._cache: LruCache[Value] = LruCache()

    def get(self, operands: Sequence[Array]) -> Value:
        key = tuple([(x.dtype, x.shape, x.strides) for x in operands])
        value: Value | None = self._cache.get(key)
        return self._cache.put(key, self._compute(*operands)) if value is None else value
