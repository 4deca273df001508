"""Emits non-maximum suppression, as one command with a row for each image."""

from __future__ import annotations

import numpy as np

from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.copy import contiguous, reshape
from mlrt_ops.cpu.encoding import BoxSelectionParams
from mlrt_ops.cpu.microkernels import BoxSelectionKernel
from mlrt_ops.lowering.views import View

_MAX_SCORES = 1 << 24  # Of one image. Each takes a word of the arena.
# The cost model, for the reference machine.
_NS_PER_SCORE = 3.0
_NS_PER_PAIR = 2.0


def select_boxes(
    commands: CommandList,
    boxes: View,
    scores: View,
    count: int,
    per_class: int,
    max_overlap: float,
    min_score: float,
) -> View:
    """Emits `nn.select_boxes`. An output row has the result, and then the microkernel's tables."""
    images, box_count, classes = scores.shape
    if boxes.dtype != F32 or scores.dtype not in (F32, np.uint8, np.int8):
        raise Unsupported("native code needs float32 boxes, and scores of float32 or bytes")
    if not count or not 0 < (size := box_count * classes) <= _MAX_SCORES:
        raise Unsupported("it has no scores, or too many")
    rows = [
        reshape(commands, contiguous(commands, x), (images, columns))
        for x, columns in ((boxes, box_count * 4), (scores, size))
    ]
    output = View.new(I64, (images, 3 * count + size))
    if scores.dtype != F32:  # Integers are compared with the exact threshold.
        min_score = np.ceil(np.clip(min_score, -256, 256))
    with np.errstate(over="ignore"):
        overlap_bits, score_bits = np.array([max_overlap, min_score], F32).view(np.int32).tolist()
    commands.add(
        Command(
            BoxSelectionKernel(scores.dtype),
            (images,),
            output.shape[1],
            [Access(x, "row") for x in (*rows, output)],
            images * (size * _NS_PER_SCORE + count * count * _NS_PER_PAIR),
            BoxSelectionParams(box_count, classes, count, per_class, overlap_bits, score_bits),
            splits_columns=False,
        )
    )
    return contiguous(commands, output.as_strided((images, count), output.strides))
