"""Rules of convolution, pooling, resizing and sampling."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.sliding_window import axes_of
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.common import each, fitted, indices, most, scattered, static, zeros
from mlrt_ops.gradients.terms import Term, Update, nn, xp

_FAR = 2.0**31


def _of_weights(g: Term, x: Term, weights: Term, groups: int, **window: Any) -> Term:
    """For the convolution of `x` whose result has the gradient `g`."""
    shape = static("the shape of the weights", weights.shape)
    batch, depth, places = x.shape[0], math.prod(shape[1:]), dims.product(g.shape[2:])
    patches = nn.unfold(x, block=shape[2:], **window).reshape([batch, groups, depth, places])
    rows = g.reshape([batch, groups, shape[0] // groups, places])
    if isinstance(places, int) and places < depth:  # A product for each image would be the larger.
        rows, patches = (
            xp.transpose(t, axes=[1, 2, 0, 3]).reshape([*t.shape[1:3], batch * places])
            for t in (rows, patches)
        )
        return (rows @ patches.T).reshape(shape)
    return xp.sum(rows @ patches.T, axis=[0]).reshape(shape)


def conv(at: int, g: Term, y: Term, x: Term, weights: Term, **given: Any) -> Term:
    if at:
        return _of_weights(g, x, weights, **given)
    return nn.conv_transpose(g, weights, size=x.shape[2:], **given)


def conv_transpose(
    at: int,
    g: Term,
    y: Term,
    x: Term,
    weights: Term,
    groups: int,
    output_padding: Sequence[int] | None,
    size: Any,
    **window: Any,
) -> Term:
    """With what was cropped put back as zeros, it is a plain convolution."""
    taps = static("the shape of the weights", weights.shape[2:])
    for index, axis in enumerate(axes_of(x.shape, taps, **window), 2):
        whole = (x.shape[index] - 1) * axis.stride + axis.span
        before = axis.before
        if axis.padding != "explicit":
            extra = output_padding[index - 2] if output_padding else 0
            excess = x.number(whole + extra - y.shape[index])
            before = most((excess + int(axis.padding == "same_lower")) // 2, 0)
        g = fitted(g if before == 0 else g.padded(index, before, 0), index, whole)
    plain = {"strides": window["strides"], "dilations": window["dilations"], "groups": groups}
    return _of_weights(x, g, weights, **plain) if at else nn.conv(g, weights, **plain)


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


def _resize(name: str, g: Term, y: Term, x: Term, *scaling: Term, **given: Any) -> Term:
    size = [x.shape[axis] for axis in given["axes"] or range(x.rank)]
    if not scaling:
        scaling = (g.like([], dtypes.F32),) * 2
    return g.emitter.emit(name, [g, *scaling], given | {"size": size, "fill": 0.0})


def resize(at: int, g: Term, y: Term, x: Term, *scaling: Term, **given: Any) -> Term | None:
    return _settings(at) if at else _resize("nn.rescale_transpose", g, y, x, *scaling, **given)


def resize_transpose(at: int, g: Term, y: Term, x: Term, *rest: Term, **given: Any) -> Term | None:
    return _settings(at) if at else _resize("nn.rescale", g, y, x, *rest, **given)


def _settings(at: int) -> NoReturn:
    raise RuleError(f"it has no gradient by its {'scales' if at == 1 else 'region'}")


def _reflected(at: Term, size: Term, align_corners: bool) -> Term:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return xp.where(
        span > 0, low + span - xp.absolute((at - low) % xp.maximum(2 * span, 1) - span), 0
    )


def _neighbours(
    at: Term, size: Term, mode: str, padding: str, align_corners: bool
) -> list[tuple[Term, Term]]:
    """The index and the weight of each tap along one axis, as `nn.sample` has them."""
    at = xp.where(xp.isnan(at), -_FAR, xp.clip(at, -_FAR, _FAR))
    if padding == "reflection" and mode == "linear":
        at = _reflected(at, size, align_corners)
    floor = xp.floor(at)
    part = at - floor
    if mode == "nearest":
        taps = [(xp.rint(at), zeros(at) + 1)]
    elif mode == "linear":
        taps = [(floor, 1 - part), (floor + 1, part)]
    else:
        near = [(1.25 * d - 2.25) * d * d + 1 for d in (part, 1 - part)]
        far = [(((d - 5) * d + 8) * d - 4) * -0.75 for d in (part + 1, 2 - part)]
        taps = [(floor - 1, far[0]), (floor, near[0]), (floor + 1, near[1]), (floor + 2, far[1])]
    result = []
    for place, weight in taps:
        if padding == "reflection" and mode != "linear":
            place = _reflected(place, size, align_corners)
        inside = xp.clip(place, 0, size - 1)
        weight = xp.where(xp.equal(place, inside), weight, 0) if padding == "zeros" else weight
        result.append((inside.astype(dtypes.I64), weight))
    return result


def sample(at: int, g: Term, y: Term, *operands: Term, **given: Any) -> Term | Update | None:
    def sampled(own: Term) -> Term:
        x, points = (operands[0], own) if at else (own, operands[1])
        points = points.astype(dtypes.F32) if points.dtype.itemsize < 4 else points
        images = indices(x, x.shape[0]).reshape([-1, *[1] * (points.rank - 2)])
        axes = [
            _neighbours(points[..., axis], points.like(x.length(axis + 2)), **given)
            for axis in range(x.rank - 2)
        ]
        terms = []
        for corner in itertools.product(*axes):
            places, weights = zip(*corner, strict=True)
            pixels = xp.getitem(x, images, *places, key="?, :" + ", ?" * len(places))
            terms.append(pixels * functools.reduce(operator.mul, weights)[..., None])
        total: Term = functools.reduce(operator.add, terms)
        return total.moveaxis(-1, 1)

    return g.emitter.pull(sampled, operands[at], g)


def roi_align(
    at: int, g: Term, y: Term, x: Term, boxes: Term, images: Term, least: float, **given: Any
) -> Update:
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
    return Update(lambda total: xp.setitem(total, spread, images, key="?", combine="add"))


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


FOLD = each(lambda g, y, x, size, **window: nn.unfold(g, **window))
UNFOLD = each(lambda g, y, x, **window: nn.fold(g, size=x.shape[2:], **window))
MAX_POOL = each(_max_pool)
SUM_POOL = each(_sum_pool)
AVERAGE_POOL = each(_average_pool)
ROI_MAX_POOL = each(_roi_max_pool)
