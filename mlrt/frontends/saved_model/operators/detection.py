"""The selection of detected boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32, dtype
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.types import RuleError


@operator(
    "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5"
)
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value,
    max_overlap: Value,
    min_score: Value | None = None,
    sigma: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> Sequence[Value]:
    if sigma is not None and node.known(sigma).array:
        raise RuleError("soft suppression is not supported")
    limits = node.to_int64(most), max_overlap, min_score or node.constant(-np.inf, dtype(scores))
    found = node.emit(
        "nn.non_max_suppression",
        node.getitem(boxes, [None]),
        node.getitem(scores, [None, None]),
        *limits,
    )
    chosen = node.getitem(found, [slice(None), 2])
    count = node.size(chosen, 0)
    results = [node.cast(chosen, I32), *([node.emit("np.take", scores, chosen)] if sigma else [])]
    if pad_to_max_output_size:
        index, sizes = [rows.count_up_to(node, count)], node.int_elements(most)
        results = [
            rows.scatter_cropped(node, x, index, sizes, node.zero(dtype(x))) for x in results
        ]
    return [*results, node.cast(node.reshape(node.size_vector([count]), []), I32)]


@operator("CombinedNonMaxSuppression")
def combined_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most_per_class: Value,
    most: Value,
    max_overlap: Value,
    min_score: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> Sequence[Value]:
    """Suppress within each class, and keep each image's best boxes of any class, padded with zeros.

    `boxes` is (image, box, class or 1, corner), and `scores` is (image, box, class).
    """
    images, count, classes = node.sizes(scores)
    by_class = node.transpose(
        node.emit("np.broadcast_to", boxes, node.size_vector([images, count, classes, 4])),
        [0, 2, 1, 3],
    )
    lists = node.compute_size("np.multiply", images, classes)
    by_class = node.reshape(by_class, [lists, count, 4])
    scores = node.reshape(node.transpose(scores, [0, 2, 1]), [lists, 1, count])
    found = node.emit(
        "nn.non_max_suppression",
        by_class,
        scores,
        node.to_int64(most_per_class),
        max_overlap,
        min_score,
    )
    owners, zeros, numbers = (node.getitem(found, [slice(None), column]) for column in range(3))
    found_scores, image_ids = (
        node.getitem(scores, [owners, zeros, numbers]),
        node.emit("np.floor_divide", owners, classes),
    )
    by_score = node.emit("np.argsort", node.emit("np.negative", found_scores))
    order = node.emit(
        "np.take", by_score, node.emit("np.argsort", node.emit("np.take", image_ids, by_score))
    )
    lengths = rows.lengths_from_ids(node, image_ids, images)
    (width,) = node.int_elements(most)
    if pad_per_class:
        width = node.compute_size(
            "np.minimum",
            width,
            node.compute_size("np.multiply", *node.int_elements(most_per_class), classes),
        )
    corners = node.getitem(by_class, [owners, numbers])
    fields = [
        node.emit("np.clip", corners, 0, 1) if clip_boxes else corners,
        found_scores,
        node.cast(node.emit("np.remainder", owners, classes), F32),
    ]
    index = rows.coordinates(node, lengths)
    padded = [
        rows.scatter_cropped(
            node, node.emit("np.take", x, order, axis=0), index, [images, width], node.zero(F32)
        )
        for x in fields
    ]
    return [*padded, node.cast(node.emit("np.minimum", lengths, width), I32)]
