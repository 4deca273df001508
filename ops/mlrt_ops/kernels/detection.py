"""Kernels of object detection: pooling over regions of images, and choosing among boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.attributes import FLOAT, INTS, Attributes, at_least, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.threads import NEVER_CANCELLED, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work
from mlrt_ops.gradients import pool as gradients

_BOXES = np.array([[0, 0, 3, 2], [1, 0.5, 2, 4]], np.float32)
_MAX_SAMPLES = 1 << 16  # Along one side of a region.


def _pooled_shape(x: Shape, boxes: Shape, images: Shape, size: Sequence[int], **_: Any) -> Shape:
    """Each box is (left, top, right, bottom) in pixels, and `images` says which it lies in."""
    ranked = (len(x), len(boxes), len(images), len(size)) == (4, 2, 1, 2)
    if not ranked or dims.differ(boxes[1], 4) or dims.differ(boxes[0], images[0]) or min(size) < 1:
        raise RuleError(
            f"cannot pool boxes {list(boxes)} of images {list(x)} to a size of {list(size)}"
        )
    return (boxes[0], x[1], *size)


def _pooled_dtype(x: DType, boxes: DType, images: DType, **attributes: Any) -> DType:
    return type_rules.indexed(type_rules.one_float(x, boxes), images)


def _over_regions(pool: Any) -> Any:
    def run(x: Array, boxes: Array, images: Array, size: Sequence[int], **given: Any) -> Array:
        shape: Any = _pooled_shape(x.shape, boxes.shape, images.shape, size)
        if images.size and not 0 <= images.min() <= images.max() < len(x):
            raise IndexError(f"a box names an image that is not among the {len(x)}")
        result, wide = np.empty(shape, x.dtype), dtypes.widened(x)
        for target, box, image in zip(result, dtypes.widened(boxes), images, strict=True):
            target[...] = pool(wide[image], box, size, **given)
        return result

    return run


def _samples(
    start: Any, length: Any, bins: int, each: int, size: int
) -> tuple[list[tuple[Array, Array]], int]:
    """The (indices, weights) on either side of every sample, and how many are in a bin."""
    each = max(1, each or math.ceil(length / bins))
    if bins * each > _MAX_SAMPLES:
        raise RuleError(f"a side of a box has over {_MAX_SAMPLES} samples")
    # Summed in onnxruntime's order, since the last bit decides whether a sample is inside.
    step = length / bins
    edges = start + np.arange(bins, dtype=start.dtype) * step
    at = np.add.outer(edges, (np.arange(each, dtype=start.dtype) + 0.5) * step / each).ravel()
    inside = (at >= -1) & (at <= size)
    at = at.clip(0, size - 1)
    low = np.floor(at)
    sides = [(low, 1 - (at - low)), (np.minimum(low + 1, size - 1), at - low)]
    return [(place.astype(np.intp), weight * inside) for place, weight in sides], each


def _align(
    image: Array, box: Array, size: Sequence[int], mode: str, samples: int, least: float
) -> Any:
    left, top, right, bottom = box
    height, width = (np.maximum(side, least) for side in (bottom - top, right - left))
    if not samples and min(height, width) <= 0:
        return 0
    rows, tall = _samples(top, height, size[0], samples, image.shape[1])
    columns, wide = _samples(left, width, size[1], samples, image.shape[2])
    combine = np.add if mode == "average" else np.maximum
    corners = [
        band.take(x, 2) * np.outer(down, across)
        for band, down in ((image.take(y, 1), down) for y, down in rows)
        for x, across in columns
    ]
    grid = combine.reduce(corners).reshape(len(image), size[0], tall, size[1], wide)
    pooled = combine.reduce(combine.reduce(grid, 2), 3)
    return pooled / (tall * wide) if mode == "average" else pooled


def _max_pool(image: Array, box: Array, size: Sequence[int]) -> Array:
    left, top, right, bottom = np.trunc(box + np.copysign(0.5, box, dtype=box.dtype))
    empty = np.zeros(size, bool)
    for axis, first, last in ((1, top, bottom), (2, left, right)):
        bins = size[axis - 1]
        edges = np.arange(bins + 1, dtype=box.dtype) * (np.maximum(last - first + 1, 1) / bins)
        starts, ends = (
            (edge + first).clip(0, image.shape[axis]).astype(np.intp)
            for edge in (np.floor(edges[:-1]), np.ceil(edges[1:]))
        )
        lines = image.swapaxes(0, axis)
        parts = [lines[a:b].max(0, initial=-np.inf) for a, b in zip(starts, ends, strict=True)]
        image = np.stack(parts).swapaxes(0, axis)
        empty |= np.expand_dims(ends <= starts, 2 - axis)
    return np.where(empty, 0, image)


def _pool_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    return Work(result.size * 500 + result.shape[0] * 1_000_000)


define(
    "nn.roi_align",
    kind=KernelKind.RESAMPLING,
    run=_over_regions(_align),
    type_rule=tensor_rule(_pooled_shape, _pooled_dtype),
    arity=(3, 3),
    attributes={
        "size": INTS,
        "mode": one_of("average", "max"),  # As in ONNX, "max" is of the weighted corners.
        "samples": at_least(0)(0),  # Along a bin's side. 0 is about one for each pixel.
        "least": FLOAT(-math.inf),  # Shorter sides are stretched to this.
    },
    work=_pool_work,
    gradient=gradients.roi_align,
    examples=[example((2, 3, 5, 4), _BOXES, np.array([1, 0]), size=[2, 3])],
)
define(
    "nn.roi_max_pool",
    kind=KernelKind.RESAMPLING,
    run=_over_regions(_max_pool),
    type_rule=tensor_rule(_pooled_shape, _pooled_dtype),
    arity=(3, 3),
    attributes={"size": INTS},
    work=_pool_work,
    gradient=gradients.ROI_MAX_POOL,
    examples=[example((2, 3, 5, 4), _BOXES, np.array([1, 0]), size=[2, 3])],
)


def _suppressed_shape(boxes: Shape, scores: Shape, *limits: Shape) -> Shape:
    ranked = len(boxes) == len(scores) == 3 and not any(limits)
    if not ranked or any(map(dims.differ, boxes, (scores[0], scores[2], 4))):
        raise RuleError(f"scores {list(scores)} do not fit boxes {list(boxes)}")
    return (UNKNOWN, 3)


def _suppress(
    boxes: Array,
    scores: Array,
    most: Array,
    overlap: Array,
    least: Array,
    *,
    cancel_flag: Any = NEVER_CANCELLED,
) -> Array:
    _suppressed_shape(boxes.shape, scores.shape, most.shape, overlap.shape, least.shape)
    kept = []
    for batch, (corners, classes) in enumerate(zip(boxes, scores, strict=True)):
        low, high = (f(corners[:, :2], corners[:, 2:]).T for f in (np.minimum, np.maximum))
        table = np.vstack([low, high, (high - low).prod(0)])
        for kind, score in enumerate(classes):
            left = np.flatnonzero(score > least)
            left = left[np.argsort(-score[left], kind="stable")]
            for _ in range(min(int(most), len(left))):
                if not len(left):
                    break
                check_cancelled(cancel_flag)
                kept.append((batch, kind, left[0]))
                best, others = table[:, left[:1]], table.take(left := left[1:], 1)
                sides = np.minimum(best[2:4], others[2:4]) - np.maximum(best[:2], others[:2])
                shared = np.maximum(sides, 0).prod(0)
                left = left[~(shared / (best[4] + others[4] - shared) > overlap)]
    return np.array(kept, dtypes.I64).reshape(-1, 3)


def _suppress_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    """It depends on the scores. This is for a few kept boxes, each compared with all the rest."""
    boxes, scores = operands[:2]
    return Work(scores.size * 500 + boxes.size * 2500 + 1_000_000)


define(
    # Takes (batch, box, two corners), (batch, class, box) scores, the most boxes to keep in a
    # class, the overlap that is allowed and the score to beat. Gives (batch, class, box) rows.
    "nn.non_max_suppression",
    kind=KernelKind.SEARCH,
    run=_suppress,
    type_rule=tensor_rule(_suppressed_shape, lambda *_: dtypes.I64),
    arity=(5, 5),
    work=_suppress_work,
    tune=lambda constants: (
        lambda threads, *operands: _suppress(*operands, cancel_flag=threads.cancel_flag)
    ),
    shape_operands=slice(None),
    examples=[example(_BOXES[None], (1, 3, 2), np.int64(2), np.float32(0.1), np.float32(-1))],
)
