"""Lowering rules for pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import Axis, axes_of, window_sizes
from mlrt_ops.core.symbolic import derive
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View

_ONE_TAP = Axis(1, stride=1, dilation=1, before=0, after=0, padding="explicit", ceil_mode=False)
_MIN_TAPS_SAVED = 2.5  # The ratio of taps from which a pass for each axis pays, as at 5 x 5.


def max_pool(emitter: Emitter, shape: Sizes, x: View, **attributes: Any) -> View:
    """Takes the maximum of a large window along one axis at a time, which reads fewer taps."""
    window = axes_of(x.shape, **attributes)
    taps = [axis.taps for axis in window]
    if any(axis.stride > 1 for axis in window) or math.prod(taps) < _MIN_TAPS_SAVED * sum(taps):
        return emitter.pool("max", x, window, shape)
    for index, axis in enumerate(window):
        alone = [axis if other == index else _ONE_TAP for other in range(len(window))]
        x = emitter.pool("max", x, alone, (*shape[: index + 3], *x.shape[index + 3 :]))
    return x


def sum_pool(emitter: Emitter, shape: Sizes, x: View, **attributes: Any) -> View:
    return emitter.pool("sum", x, axes_of(x.shape, **attributes), shape)


def average_pool(
    emitter: Emitter, shape: Sizes, x: View, count_padding: bool, **attributes: Any
) -> View:
    """Divides each window's sum by the number of its taps that count, which is known."""
    window = axes_of(x.shape, **attributes)
    total = emitter.pool("sum", x, window, shape)
    if any(_may_lose_taps(axis, count_padding) for axis in window):
        counts = derive(_window_counts, x.dtype, tuple(window), count_padding, *x.shape[2:])
        divisor = View.of_derived(counts, x.dtype, shape[2:])
    else:
        divisor = View.of(x.dtype.type(math.prod(axis.taps for axis in window)))
    result = View.new(x.dtype, shape, total.order)
    return emitter.elementwise_into(Expr.__truediv__, result, total, divisor)


def _may_lose_taps(axis: Axis, count_padding: bool) -> bool:
    """Whether some window along `axis` may have taps that do not count."""
    is_padded = axis.padding != "explicit" or axis.before > 0 or axis.after > 0
    return axis.ceil_mode or (is_padded and not count_padding)


def _window_counts(dtype: DType, window: Sequence[Axis], count_padding: bool, *sizes: int) -> Array:
    """The number of taps that count in each window, for an image of these spatial `sizes`."""
    counts = window_sizes((1, 1, *sizes), window, count_padding)
    return functools.reduce(np.multiply.outer, counts).astype(dtype)
