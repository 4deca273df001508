"""A cache of what is derived from constant arrays, for as long as those arrays live."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from mlrt_ops.core.dtypes import Array

Value = TypeVar("Value")

_entries: dict[Hashable, tuple[Any, list[weakref.ref[Array]]]] = {}


def derived(compute: Callable[..., Value], arrays: Sequence[Array], *options: Hashable) -> Value:
    """Return `compute(arrays, *options)`, computed once for these very arrays.

    The arrays must never change, and the result must not refer to them, or they would never die.
    """
    key = (compute, *map(id, arrays), *options)
    if (entry := _entries.get(key)) is None:
        entries = _entries  # The module's globals may be gone when the last array dies.
        watchers = [weakref.ref(array, lambda _: entries.pop(key, None)) for array in arrays]
        entry = _entries[key] = compute(arrays, *options), watchers
    value: Value = entry[0]
    return value
