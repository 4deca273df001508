"""Lookups in hash tables whose contents are known at import."""

from __future__ import annotations

import re

import numpy as np

from mlrt.frontends.emitter import Emitter, rank
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import I64, STRING, Array

# Integer keys index an array directly, in native code, if that takes at most this many slots for
# each key, plus the allowance.
_SLOTS_PER_KEY = 8
_SPARE_SLOTS = 4096
_SURROGATE = re.compile("[\ud800-\udfff]")


def find(node: Emitter, keys: Array, values: Array, queries: Value, default: Value) -> Value:
    """The row of `values` for each query, or `default` if it is none of the distinct `keys`."""
    # An attribute is saved as UTF-8, so keys with other bytes are searched for, as numbers are.
    if keys.dtype == STRING and not _SURROGATE.search("".join(keys.tolist())):
        positions = node.emit("nn.string_index", queries, keys=keys.tolist())
    else:
        order = np.argsort(keys)
        positions, values = _positions(node, keys[order], queries), values[order]
    is_one_row = default.constant is not None and default.constant.ndim < values.ndim
    last_row = np.empty((1, *values.shape[1:]), values.dtype)
    last_row[...] = default.constant if is_one_row else "" if values.dtype == STRING else 0
    found = node.emit("np.take", np.concatenate([values, last_row]), positions, axis=0)
    if is_one_row:
        return found
    is_present = node.emit("np.less", positions, len(keys))
    if values.ndim > 1:
        is_present = node.emit(
            "np.expand_dims", is_present, axis=[*range(rank(queries), rank(found))]
        )
    return node.emit("np.where", is_present, found, default)


def _positions(node: Emitter, keys: Array, queries: Value) -> Value:
    """The position of each query among the sorted `keys`, or else their number."""
    if not len(keys):
        return node.emit("np.full", 0, node.emit("np.shape", queries))
    low, high = keys[[0, -1]].tolist()
    if keys.dtype.kind == "i" and high - low <= _SLOTS_PER_KEY * len(keys) + _SPARE_SLOTS:
        slots = np.full(high - low + 1, len(keys), I64)
        slots[keys.astype(I64) - low] = np.arange(len(keys))
        clipped = node.emit("np.clip", queries, low, high)
        nearest = node.emit("np.take", slots, node.emit("np.subtract", node.to_int64(clipped), low))
        return node.emit("np.where", node.emit("np.equal", clipped, queries), nearest, len(keys))
    nearest = node.emit("np.minimum", node.emit("np.searchsorted", keys, queries), len(keys) - 1)
    is_present = node.emit("np.equal", node.emit("np.take", keys, nearest), queries)
    return node.emit("np.where", is_present, nearest, len(keys))
