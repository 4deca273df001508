"""Removes the subnormal numbers from a trained model's weights.

Weight decay leaves them in dead channels, and an Intel CPU multiplies by them some fifty times more
slowly. Beside weights of an ordinary size, they are 30 orders of magnitude too small to matter.
"""

from __future__ import annotations

import numpy as np

from mlrt_ops.core.dtypes import F32, Array

_MIN_NORMAL = np.finfo(F32).smallest_normal
_MIN_ORDINARY = 2.0**-24
_MIN_SAMPLES = 1 << 13
_SLAB_ELEMENTS = 1 << 18


def has_dead_weights(weights: Array) -> bool:
    """Whether a sample of float32 weights has both subnormal ones and ordinary ones."""
    if weights.dtype != F32:
        return False
    stride = weights.size // (6 * _MIN_SAMPLES) * 6 + 1  # It meets every column of a packed panel.
    sample = np.abs(weights.reshape(-1)[::stride])
    return bool(np.any((sample > 0) & (sample < _MIN_NORMAL)) and np.any(sample > _MIN_ORDINARY))


def flush(weights: Array) -> Array:
    """Sets the subnormal elements of a C-contiguous array to zero in place, and returns it."""
    for start in range(0, weights.size, _SLAB_ELEMENTS):
        slab = weights.reshape(-1)[start : start + _SLAB_ELEMENTS]
        slab[np.abs(slab) < _MIN_NORMAL] = 0
    return weights
