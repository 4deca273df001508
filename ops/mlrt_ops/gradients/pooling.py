"""VJP rules of pooling, over sliding windows and over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import SparseCotangent, Term, nn, xp
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import arange, zeros_like


def _max_pool(g: Term, y: Term, x: Term, **window: Any) -> Term:
    """The partial of max pooling. The first of several equal maxima gets the whole cotangent."""
    return nn.max_pool_gradient(g, x, **window)


def _max_pool_gradient(g: Term, y: Term, cotangent: Term, x: Term, **window: Any) -> Term:
    """The partial of `nn.max_pool_gradient` by its cotangent: `g` at each window's maximum."""
    argmax = nn.max_pool_indices(x, **window)  # It is -1 for a window that is all padding.
    return xp.getitem(g.ravel().pad_axis(0, 0, 1), argmax, key="?")


def _sum_pool(
    g: Term, y: Term, x: Term, window: Sequence[int], ceil_mode: bool, **attributes: Any
) -> Term:
    """The partial of sum pooling: a transposed convolution of each plane with ones."""
    if isinstance(channels := x.shape[1], int) and channels:
        ones = g.coerce(np.ones((channels, 1, *window)))
        return nn.conv_transpose(g, ones, size=x.shape[2:], groups=channels, **attributes)
    planes = g.reshape([x.shape[0] * x.shape[1], 1, *y.shape[2:]])
    ones = g.coerce(np.ones((1, 1, *window)))
    return nn.conv_transpose(planes, ones, size=x.shape[2:], **attributes).reshape(x.shape)


def _average_pool(g: Term, y: Term, x: Term, count_padding: bool, **window: Any) -> Term:
    """The partial of average pooling.

    Scale the VJP of sum pooling. Pooling ones both ways gives each window's divisor.
    """
    ones = xp.full(g.coerce(1), shape=[1, 1, *x.shape[2:]])
    averages = nn.average_pool(ones, count_padding=count_padding, **window)
    counts = nn.sum_pool(ones, **window)
    return _sum_pool(g * xp.where(counts > 0, averages / xp.maximum(counts, 1), 0), y, x, **window)


def roi_align(
    position: int,
    g: Term,
    y: Term,
    x: Term,
    boxes: Term,
    images: Term,
    least: float,
    **attributes: Any,
) -> SparseCotangent:
    """The rule of RoIAlign, which exists only for the images and in mode "average".

    Average pooling of a box is separable: `rows.T @ image @ columns` for two weight matrices.

    Pooling an identity matrix along one axis yields that axis's weights. `images` has the batch
    index of each box, and `least` is the minimum length of a box's side.
    """
    if position != 0 or attributes["mode"] != "average":
        raise RuleError('it has a gradient only by its images, and only in mode "average"')

    def axis_weights(axis: int) -> Term:
        """The weights (box, 1, pixel, bin) of `axis`: 0 for the height, 1 for the width."""
        start, end, size = boxes[:, 1 - axis], boxes[:, 3 - axis], x.shape[2 + axis]
        pixels, zeros = arange(x, size), zeros_like(start)
        identity = x.coerce(xp.equal(pixels[:, None], pixels))[None, :, :, None]
        spans = xp.stack(zeros, start, zeros + 1, xp.maximum(end, start + least), axis=1)
        settings = attributes | {"size": [attributes["size"][axis], 1]}
        return nn.roi_align(identity, spans, zeros_like(images), **settings)[:, None, :, :, 0]

    per_box = axis_weights(0) @ g @ axis_weights(1).T
    return SparseCotangent(lambda total: xp.setitem(total, per_box, images, key="?", combine="add"))


def _roi_max_pool(g: Term, y: Term, x: Term, boxes: Term, images: Term, size: Any) -> Term:
    """Find each bin's largest pixel, by pooling the pixels' sorted ranks within their plane.

    Ranks start at 1, because an empty bin gives 0.
    """
    rank_dtype = dtypes.F32 if x.dtype.itemsize < 4 else x.dtype
    flat_shape = [*x.shape[:2], dims.product(x.shape[2:])]
    order = xp.argsort(x.reshape(flat_shape))
    ranks = (xp.argsort(order) + 1).astype(rank_dtype).reshape(x.shape)
    top_ranks = nn.roi_max_pool(ranks, boxes.astype(rank_dtype), images, size=size)
    top_ranks = top_ranks.astype(dtypes.I64)
    image, channel = images[:, None, None, None], arange(x, x.shape[1])[:, None, None]
    argmax = xp.getitem(order, image, channel, top_ranks - 1, key="?, ?, ?")
    zeros, g = xp.full(g.coerce(0), shape=flat_shape), xp.where(top_ranks > 0, g, 0)
    total = xp.setitem(zeros, g, image, channel, argmax, key="?, ?, ?", combine="add")
    return total.reshape(x.shape)


MAX_POOL = from_partials(_max_pool)
MAX_POOL_GRADIENT = from_partials(_max_pool_gradient)
SUM_POOL = from_partials(_sum_pool)
AVERAGE_POOL = from_partials(_average_pool)
ROI_MAX_POOL = from_partials(_roi_max_pool)
