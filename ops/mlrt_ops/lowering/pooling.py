"""Lowering rules for pooling."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import axes_of, window_sizes
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View


def max_pool(emitter: Emitter, shape: Sizes, x: View, **attributes: Any) -> View:
    return emitter.pool("max", x, axes_of(x.shape, **attributes), shape)


def sum_pool(emitter: Emitter, shape: Sizes, x: View, **attributes: Any) -> View:
    return emitter.pool("sum", x, axes_of(x.shape, **attributes), shape)


def average_pool(
    emitter: Emitter, shape: Sizes, x: View, count_padding: bool, **attributes: Any
) -> View:
    """Divides each window's sum by the number of its taps that count, which is a constant."""
    window = axes_of(x.shape, **attributes)
    total, counts = emitter.pool("sum", x, window, shape), np.ones((), x.dtype)
    for sizes in window_sizes(x.shape, window, count_padding):
        if (sizes == sizes[0]).all():
            sizes = sizes[:1]  # Broadcasting keeps the constant small.
        counts = np.multiply.outer(counts, sizes.astype(x.dtype))
    result = View.new(x.dtype, shape, total.order)
    return emitter.elementwise_into(Expr.__truediv__, result, total, View.of(counts))
