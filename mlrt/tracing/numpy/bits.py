"""Packing of bits into bytes, and unpacking."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import emit, flatten_if_no_axis
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, max_size


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    a, axis = flatten_if_no_axis(a, axis)
    return np.moveaxis(emit("np.packbits", np.moveaxis(a, axis, -1), bitorder=bitorder), -1, axis)


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    a, axis = flatten_if_no_axis(a, axis)
    bits = emit("np.unpackbits", np.moveaxis(a, axis, -1), bitorder=bitorder)
    if count is not None:
        missing = max_size(as_integer(count) - bits.shape[-1], 0)
        bits = np.pad(bits, [(0, 0)] * (a.ndim - 1) + [(0, missing)])[..., :count]
    return np.moveaxis(bits, -1, axis)
