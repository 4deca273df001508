"""Kernels of object detection: RoIAlign, RoI max pooling and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.attributes import FLOAT, INTS, Attributes, at_least, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.threads import NEVER_CANCELLED
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work
from mlrt_ops.gradients import pooling as gradients
from mlrt_ops.host import blas
from mlrt_ops.kernels.box_selection import suppress

_Taps: TypeAlias = list[tuple[Array, Array]]

_BOXES = np.array([[0, 0, 3, 2], [1, 0.5, 2, 4]], np.float32)
_MAX_SAMPLES = 1 << 16  # Along one side of a box, so that a huge box cannot exhaust memory.
_READS_PER_RESULT = 16  # Four samples of four pixels, to judge whether a transposed copy pays.
# For the cost rules, in flops. Each box or call also pays for a loop in Python.
_POOLED_ELEMENT_FLOPS = 500
_SCORE_FLOPS = 500
_COORDINATE_FLOPS = 2500
_PYTHON_LOOP_FLOPS = 1_000_000


def _pooled_shape(x: Shape, boxes: Shape, images: Shape, size: Sequence[int], **_: Any) -> Shape:
    """The shape rule of RoI pooling: (boxes, channels, *size).

    Each box is (left, top, right, bottom) in pixels. `images` has each box's batch index.
    """
    ranked = (len(x), len(boxes), len(images), len(size)) == (4, 2, 1, 2)
    if not ranked or dims.differ(boxes[1], 4) or dims.differ(boxes[0], images[0]) or min(size) < 1:
        raise RuleError(
            f"cannot pool boxes {list(boxes)} of images {list(x)} to a size of {list(size)}"
        )
    return (boxes[0], x[1], *size)


def _pooled_dtype(x: DType, boxes: DType, images: DType, **attributes: Any) -> DType:
    return type_rules.require_integer_indices(type_rules.require_one_float(x, boxes), images)


def _for_each_box(pool: Any) -> Any:
    """A kernel's `run` that calls `pool(image, box, size, **attributes)` for each box."""

    def run(x: Array, boxes: Array, images: Array, size: Sequence[int], **attributes: Any) -> Array:
        shape: Any = _pooled_shape(x.shape, boxes.shape, images.shape, size)
        if images.size and not 0 <= images.min() <= images.max() < len(x):
            raise IndexError(f"a box names an image that is not among the {len(x)}")
        result, wide = np.empty(shape, x.dtype), dtypes.widen(x)
        if result.size * _READS_PER_RESULT > x.size:  # A pixel's channels are then read together.
            wide = np.moveaxis(np.ascontiguousarray(np.moveaxis(wide, 1, -1)), -1, 1)
        with blas.one_thread:
            for target, box, image in zip(result, dtypes.widen(boxes), images, strict=True):
                target[...] = pool(wide[image], box, size, **attributes)
        return result

    return run


def _sample_taps(start: Any, length: Any, bins: int, per_bin: int, size: int) -> tuple[_Taps, int]:
    """Linear interpolation along one side of a box, in an image axis of `size`.

    Returns the (indices, weights) of the pixels before and after every sample, and the number of
    samples in a bin. If `per_bin` is 0, there is about one sample for each pixel.
    """
    per_bin = max(1, per_bin or math.ceil(length / bins))
    if bins * per_bin > _MAX_SAMPLES:
        raise RuleError(f"a side of a box has over {_MAX_SAMPLES} samples")
    # Summed in onnxruntime's order, since the last bit decides whether a sample is inside.
    step = length / bins
    edges = start + np.arange(bins, dtype=start.dtype) * step
    positions = np.add.outer(
        edges, (np.arange(per_bin, dtype=start.dtype) + 0.5) * step / per_bin
    ).ravel()
    inside = (positions >= -1) & (positions <= size)
    positions = positions.clip(0, size - 1)
    low = np.floor(positions)
    sides = [(low, 1 - (positions - low)), (np.minimum(low + 1, size - 1), positions - low)]
    return [(index.astype(np.intp), weight * inside) for index, weight in sides], per_bin


def _roi_align(
    image: Array, box: Array, size: Sequence[int], mode: str, samples: int, least: float
) -> Any:
    """Pool one box of an image, by combining bilinear samples in each bin."""
    left, top, right, bottom = box
    height, width = (np.maximum(side, least) for side in (bottom - top, right - left))
    if not samples and min(height, width) <= 0:
        return 0
    rows, samples_down = _sample_taps(top, height, size[0], samples, image.shape[1])
    columns, samples_across = _sample_taps(left, width, size[1], samples, image.shape[2])
    if mode == "average":
        return _sum_bins(image, rows, columns, size) / (samples_down * samples_across)
    corners = [
        image[:, y[:, None], x] * np.outer(down, across)
        for y, down in rows
        for x, across in columns
    ]
    grid = np.maximum.reduce(corners)
    return grid.reshape(len(image), size[0], samples_down, size[1], samples_across).max((2, 4))


def _sum_bins(image: Array, rows: _Taps, columns: _Taps, size: Sequence[int]) -> Array:
    """The weighted sum of each bin's pixels: down and then across, as stacks of matrix products."""
    (y, down), (x, across) = (
        [np.stack(sides, 1).reshape(bins, 1, -1) for sides in zip(*taps, strict=True)]
        for taps, bins in zip((rows, columns), size, strict=True)
    )
    pixels = image.transpose(1, 2, 0)[y.reshape(-1, 1), x.ravel()]
    lines = down @ pixels.reshape(size[0], down.shape[-1], x.size * len(image))
    sums: Array = across @ lines.reshape(*size, across.shape[-1], len(image))
    return sums[:, :, 0].transpose(2, 0, 1)


def _roi_max_pool(image: Array, box: Array, size: Sequence[int]) -> Array:
    """Pool one box of an image, by the maximum of each bin's pixels. An empty bin is 0."""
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
    return Work(result.size * _POOLED_ELEMENT_FLOPS + result.shape[0] * _PYTHON_LOOP_FLOPS)


define(
    "nn.roi_align",
    kind=KernelKind.RESAMPLING,
    run=_for_each_box(_roi_align),
    type_rule=tensor_rule(_pooled_shape, _pooled_dtype),
    arity=(3, 3),
    attributes={
        "size": INTS,
        "mode": one_of("average", "max"),  # As in ONNX, "max" is of the weighted corners.
        "samples": at_least(0, default=0),  # Along a bin's side. 0 is about one for each pixel.
        "least": FLOAT(-math.inf),  # Shorter sides are stretched to this.
    },
    work=_pool_work,
    gradient=gradients.roi_align,
    examples=[example((2, 3, 5, 4), _BOXES, np.array([1, 0]), size=[2, 3])],
)
define(
    "nn.roi_max_pool",
    kind=KernelKind.RESAMPLING,
    run=_for_each_box(_roi_max_pool),
    type_rule=tensor_rule(_pooled_shape, _pooled_dtype),
    arity=(3, 3),
    attributes={"size": INTS},
    work=_pool_work,
    gradient=gradients.ROI_MAX_POOL,
    examples=[example((2, 3, 5, 4), _BOXES, np.array([1, 0]), size=[2, 3])],
)


def _nms_shape(boxes: Shape, scores: Shape, *limits: Shape) -> Shape:
    ranked = len(boxes) == len(scores) == 3 and not any(limits)
    if not ranked or any(map(dims.differ, boxes, (scores[0], scores[2], 4))):
        raise RuleError(f"scores {list(scores)} do not fit boxes {list(boxes)}")
    return (UNKNOWN, 3)


def _nms(
    boxes: Array,
    scores: Array,
    max_boxes: Array,
    max_overlap: Array,
    min_score: Array,
    *,
    cancel_flag: Any = NEVER_CANCELLED,
) -> Array:
    """Non-maximum suppression. Returns a (batch, class, box) row for each selected box.

    For each class, select the best box, drop those that overlap it too much, and repeat.
    """
    _nms_shape(boxes.shape, scores.shape, max_boxes.shape, max_overlap.shape, min_score.shape)
    count = int(max_boxes)
    selected: list[tuple[int, int, int]] = []
    for batch, (corners, class_scores) in enumerate(zip(boxes, scores, strict=True)):
        ordered = np.hstack([f(corners[:, :2], corners[:, 2:]) for f in (np.minimum, np.maximum)])
        is_candidate = class_scores > min_score
        for label in np.flatnonzero(is_candidate.any(1)).tolist() if count > 0 else ():
            candidates = is_candidate[label].nonzero()[0]
            ranked = candidates[np.argsort(-class_scores[label, candidates], kind="stable")]
            kept = suppress(ordered, ranked, count, max_overlap, cancel_flag)
            selected += ((batch, label, box) for box in kept)
    return np.array(selected, dtypes.I64).reshape(-1, 3)


def _nms_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    """The cost rule of `_nms`. It assumes that the scores select only a few boxes."""
    boxes, scores = operands[:2]
    return Work(scores.size * _SCORE_FLOPS + boxes.size * _COORDINATE_FLOPS + _PYTHON_LOOP_FLOPS)


define(
    # Takes (batch, box, two corners), (batch, class, box) scores, the most boxes to keep in a
    # class, the overlap that is allowed and the score to beat. Gives (batch, class, box) rows.
    "nn.non_max_suppression",
    kind=KernelKind.SEARCH,
    run=_nms,
    type_rule=tensor_rule(_nms_shape, lambda *_: dtypes.I64),
    arity=(5, 5),
    work=_nms_work,
    tune=lambda constants: (
        lambda threads, *operands: _nms(*operands, cancel_flag=threads.cancel_flag)
    ),
    shape_operands=slice(None),
    examples=[example(_BOXES[None], (1, 3, 2), np.int64(2), np.float32(0.1), np.float32(-1))],
)
