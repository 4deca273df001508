"""Non-maximum suppression that keeps the best few boxes of all classes, as a detector's last step.

Suppressing each class by itself and then merging gives the same boxes as one pass over all the
candidates, best first, in which a box suppresses only its own class. That pass stops as soon as it
has enough boxes, so it sorts and compares only a few of the candidates.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes
from mlrt_ops.core.attributes import FLOAT, Attributes, at_least
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.threads import NEVER_CANCELLED, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic

_BLOCK = 64  # Candidates that are all compared with one another. Each gets a bit of a mask.
# The first band has room for these, beyond half as many again as are wanted.
_SPARE_CANDIDATES = 16
_BAND_GROWTH = 4
# For the cost rule, in flops.
_SCORE_FLOPS = 20
_CALL_FLOPS = 1_500_000
_SELECTED_FLOPS = 30_000


def _shape(boxes: Shape, scores: Shape, count: int, **_: Any) -> Shape:
    if len(scores) != 3 or len(boxes) != 3 or any(map(dims.differ, boxes, (*scores[:2], 4))):
        raise RuleError(f"scores {list(scores)} do not fit boxes {list(boxes)}")
    return (scores[0], count)


def _dtype(boxes: DType, scores: DType, **_: Any) -> DType:
    if (
        boxes.kind != "f"
        or scores.kind not in "fiu"
        or any(map(dtypes.is_extension, (boxes, scores)))
    ):
        raise RuleError(f"needs boxes of floats and scores of numbers, got {boxes} and {scores}")
    return I64


def _select_boxes(
    boxes: Array,
    scores: Array,
    count: int,
    per_class: int,
    max_overlap: float,
    min_score: float,
    *,
    cancel_flag: Any = NEVER_CANCELLED,
) -> Array:
    if boxes.shape != (*scores.shape[:2], 4):
        _shape(boxes.shape, scores.shape, count)
    result = np.full((len(scores), count), -1, I64)
    for image, row in enumerate(result):
        selection = _Selection(boxes[image], count, per_class, max_overlap, cancel_flag)
        for indices, classes in _ranked_candidates(scores[image], min_score, _first_band(count)):
            if selection.extend(indices, classes):
                break
        pairs = zip(selection.indices, selection.classes, strict=True)
        row[: len(selection.indices)] = [i * scores.shape[2] + c for i, c in pairs]
    return result


def _first_band(count: int) -> int:
    return count + count // 2 + _SPARE_CANDIDATES


def suppress(
    boxes: Array, ranked: Array, count: int, max_overlap: Any, cancel_flag: Any
) -> list[int]:
    """Select up to `count` of the boxes of one class. `ranked` has their indices, best first."""
    selection = _Selection(boxes, count, count, max_overlap, cancel_flag)
    size = _first_band(count)
    while len(band := ranked[:size]) and not selection.extend(band, np.zeros_like(band)):
        ranked, size = ranked[size:], size * _BAND_GROWTH
    return selection.indices


def _ranked_candidates(scores: Array, min_score: float, size: int) -> Iterator[tuple[Array, Array]]:
    """Yield the boxes and classes that reach `min_score`, best first, in bands from `size` up."""
    is_exact = scores.dtype.kind == "f" or not math.isfinite(min_score)
    flat = scores.ravel()
    positions = (flat >= (min_score if is_exact else math.ceil(min_score))).nonzero()[0]
    values = flat if len(positions) == len(flat) else flat[positions]
    while len(positions):
        band, band_values, lowest = positions, values, None
        if len(positions) > size:
            lowest = np.partition(values, -size)[-size]
            inside = (values >= lowest).nonzero()[0]
            band, band_values = positions[inside], values[inside]
        indices, classes = np.divmod(band, scores.shape[1])
        descending = -band_values if scores.dtype.kind == "f" else ~band_values
        order = np.lexsort((classes, descending))  # It is stable, so the earlier box wins a tie.
        yield indices[order], classes[order]
        if lowest is None:
            return
        rest = values < lowest
        positions, values, size = positions[rest], values[rest], size * _BAND_GROWTH


class _Selection:
    """The boxes of one image that have been selected so far, and their classes."""

    def __init__(
        self, boxes: Array, count: int, per_class: int, max_overlap: float, cancel_flag: Any
    ) -> None:
        self._boxes, self._count, self._per_class = boxes, count, per_class
        self._max_overlap, self._cancel_flag = max_overlap, cancel_flag
        self._class_counts: Counter[int] = Counter()
        self.indices: list[int] = []
        self.classes: list[int] = []

    def extend(self, indices: Array, classes: Array) -> bool:
        """Select among candidates that are worse than the earlier ones. Returns whether full."""
        applied = 0  # The selected boxes that have suppressed what they can of these candidates.
        while len(indices) and len(self.indices) < self._count:
            check_cancelled(self._cancel_flag)
            if applied < len(self.indices):
                new = slice(applied, applied := min(applied + _BLOCK, len(self.indices)))
                selected = np.array(self.indices[new]), np.array(self.classes[new])
                survives = ~self._suppresses(*selected, indices, classes).any(0)
                if full := [c for c, n in self._class_counts.items() if n == self._per_class]:
                    survives &= ~np.isin(classes, full)
                indices, classes = indices[survives], classes[survives]
            else:
                self._select_in_block(indices[:_BLOCK], classes[:_BLOCK])
                indices, classes = indices[_BLOCK:], classes[_BLOCK:]
        return len(self.indices) == self._count

    def _select_in_block(self, indices: Array, classes: Array) -> None:
        victims = np.zeros((len(indices), _BLOCK), bool)
        victims[:, : len(indices)] = self._suppresses(indices, classes, indices, classes)
        masks = np.packbits(victims, bitorder="little").view("<u8").tolist()
        suppressed, counts = 0, self._class_counts
        for bit, (index, label) in enumerate(zip(indices.tolist(), classes.tolist(), strict=True)):
            if not suppressed >> bit & 1 and counts[label] < self._per_class:
                self.indices.append(index)
                self.classes.append(label)
                if len(self.indices) == self._count:
                    return
                counts[label] += 1
                suppressed |= masks[bit]

    def _suppresses(self, rows: Array, row_classes: Array, columns: Array, classes: Array) -> Array:
        """Whether each box of `rows` overlaps each of `columns` too much, and has its class."""
        a, b = (
            self._boxes.take(rows, 0).T[:, :, None],
            self._boxes.take(columns, 0).T.copy()[:, None],
        )
        sides = np.minimum(a[2:], b[2:])
        sides -= np.maximum(a[:2], b[:2])
        np.maximum(sides, 0, out=sides)
        intersection = sides[0] * sides[1]
        a_sides, b_sides = a[2:] - a[:2], b[2:] - b[:2]
        union = a_sides[0] * a_sides[1] + b_sides[0] * b_sides[1]
        union -= intersection
        # Two empty boxes give NaN, which suppresses nothing.
        suppresses: Array = intersection / union > self._max_overlap
        suppresses &= row_classes[:, None] == classes
        return suppresses


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    scores = operands[1]
    flops = scores.size * _SCORE_FLOPS + result.size * _SELECTED_FLOPS
    return Work(flops + result.shape[0] * _CALL_FLOPS, traffic(scores))


_BOXES = np.array([[[0, 0, 2, 2], [0, 1, 2, 3], [3, 3, 4, 5]]] * 2, np.float32)
define(
    # Takes (batch, box, 4) low and high corners, and (batch, box, class) scores. Gives `count`
    # positions in each image's flattened scores, best first, and -1 for those that are missing.
    # Of equal scores, the lower class wins, and then the earlier box.
    "nn.select_boxes",
    kind=KernelKind.SEARCH,
    run=_select_boxes,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(2, 2),
    attributes={
        "count": at_least(0),
        "per_class": at_least(1),
        "max_overlap": FLOAT,  # A box with a higher intersection over union is suppressed.
        "min_score": FLOAT(-math.inf),
    },
    work=_work,
    axis_map=lambda use: [axis_maps.leading(3, 1)] * 2,
    lowering=lambda emitter, shape, *views, **limits: emitter.select_boxes(*views, **limits),
    tune=lambda constants, **attributes: (
        lambda threads, *operands: _select_boxes(
            *operands, **attributes, cancel_flag=threads.cancel_flag
        )
    ),
    examples=[example(_BOXES, (2, 3, 2), count=5, per_class=2, max_overlap=0.25, min_score=-1.0)],
)
