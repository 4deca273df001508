"""Gradient rules: pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import (
    SparseCotangent,
    Term,
    nn,
    xp,
)
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.array_ops import (
    indices,
    scattered,
    zeros,
)
from mlrt_ops.gradients.combinators import from_partials


def _max_pool(g: Term, y: Term, x: Term, **window: Any) -> Term:
    """The first of equal elements takes all."""
    places = nn.max_pool_indices(x, **window)
    return scattered(xp.where(places >= 0, g, 0), places, x)


def _sum_pool(
    g: Term, y: Term, x: Term, window: Sequence[int], ceil_mode: bool, **given: Any
) -> Term:
    planes = g.reshape([x.shape[0] * x.shape[1], 1, *y.shape[2:]])
    ones = g.like(np.ones((1, 1, *window)))
    return nn.conv_transpose(planes, ones, size=x.shape[2:], **given).reshape(x.shape)


def _average_pool(g: Term, y: Term, x: Term, count_padding: bool, **window: Any) -> Term:
    ones = xp.full(g.like(1), shape=[1, 1, *x.shape[2:]])
    filled = nn.average_pool(ones, count_padding=count_padding, **window)
    seen = nn.sum_pool(ones, **window)
    return _sum_pool(g * xp.where(seen > 0, filled / xp.maximum(seen, 1), 0), y, x, **window)


def roi_align(
    at: int, g: Term, y: Term, x: Term, boxes: Term, images: Term, least: float, **given: Any
) -> SparseCotangent:
    """Each box is a matrix on either side of its image. Pooling an identity gives that matrix."""
    if at or given["mode"] != "average":
        raise RuleError('it has a gradient only by its images, and only in mode "average"')

    def matrices(axis: int) -> Term:
        start, end, size = boxes[:, 1 - axis], boxes[:, 3 - axis], x.shape[2 + axis]
        steps, nothing = indices(x, size), zeros(start)
        identity = x.like(xp.equal(steps[:, None], steps))[None, :, :, None]
        spans = xp.stack(nothing, start, nothing + 1, xp.maximum(end, start + least), axis=1)
        settings = given | {"size": [given["size"][axis], 1]}
        return nn.roi_align(identity, spans, zeros(images), **settings)[:, None, :, :, 0]

    spread = matrices(0) @ g @ matrices(1).T
    return SparseCotangent(lambda total: xp.setitem(total, spread, images, key="?", combine="add"))


def _roi_max_pool(g: Term, y: Term, x: Term, boxes: Term, images: Term, size: Any) -> Term:
    """Pooling each pixel's rank in its plane tells which one won. An empty bin gives 0."""
    wide = dtypes.F32 if x.dtype.itemsize < 4 else x.dtype
    planes = [*x.shape[:2], dims.product(x.shape[2:])]
    order = xp.argsort(x.reshape(planes))
    ranks = (xp.argsort(order) + 1).astype(wide).reshape(x.shape)
    won = nn.roi_max_pool(ranks, boxes.astype(wide), images, size=size).astype(dtypes.I64)
    image, channel = images[:, None, None, None], indices(x, x.shape[1])[:, None, None]
    places = xp.getitem(order, image, channel, won - 1, key="?, ?, ?")
    nothing, kept = xp.full(g.like(0), shape=planes), xp.where(won > 0, g, 0)
    found = xp.setitem(nothing, kept, image, channel, places, key="?, ?, ?", combine="add")
    return found.reshape(x.shape)


MAX_POOL = from_partials(_max_pool)
SUM_POOL = from_partials(_sum_pool)
AVERAGE_POOL = from_partials(_average_pool)
ROI_MAX_POOL = from_partials(_roi_max_pool)
