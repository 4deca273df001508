"""Emits attention from plain kernels, for all the operators that fuse it.

The ops are those that an exporter writes, so that the passes and the planner treat both alike.
Queries, keys and values are (batch, heads, positions, width) here, and in float32 or wider.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

_SWAP_HEADS_AND_POSITIONS = [0, 2, 1, 3]


class Attended(NamedTuple):
    """The result of `attend`. Scores and weights are (batch, heads, queries, keys)."""

    output: Value  # (batch, queries, heads * width)
    scores: Value  # After any cap and biases, and before `visible` applies.
    weights: Value


def split_heads(node: Node, x: Value, heads: Value | int) -> Value:
    """Turn (batch, positions, heads * width) into (batch, heads, positions, width)."""
    if isinstance(heads, int) and heads < 1:
        raise RuleError(f"the number of heads must be positive, got {heads}")
    x = node.with_rank(x, 3)
    x = node.reshape(x, node.shape_of(x, end=2), heads, node.divide(node.dim(x, 2), heads))
    return node.emit("np.transpose", x, axes=_SWAP_HEADS_AND_POSITIONS)


def merge_heads(node: Node, x: Value) -> Value:
    """The inverse of `split_heads`."""
    x = node.emit("np.transpose", x, axes=_SWAP_HEADS_AND_POSITIONS)
    return node.reshape(x, node.shape_of(x, end=2), node.multiply(node.dim(x, 2), node.dim(x, 3)))


def attend(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float = 0.0,
    group_size: int = 1,
    softcap: float = 0.0,
    biases: Sequence[Value | None] = (),
    visible: Value | None = None,
    sinks: Value | None = None,
) -> Attended:
    """Emit `softmax(scale * query @ key.T + biases) @ value`.

    Args:
        scale: 0 stands for 1 over the square root of the width.
        group_size: How many adjacent query heads share each head of the keys and values.
        softcap: If not 0, scores are squeezed into plus or minus this by a tanh, before the biases.
        biases: Each is added to the scores. Those that are None are skipped.
        visible: Where this is false, the weight is 0. Each query must see some key.
        sinks: A score for each head, which takes its share of the weight and has no value.
    """
    key, value = (_repeat_heads(node, node.widen(x), group_size) for x in (key, value))
    scores = node.emit("np.matmul", query, node.emit("np.transpose", key, axes=[0, 1, 3, 2]))
    if scale:
        scores = node.multiply(scores, scale)
    else:
        root = node.emit("np.sqrt", node.cast(node.dim(query, 3), dtype(scores)))
        scores = node.multiply(scores, node.emit("np.reciprocal", root))
    if softcap:
        scores = node.multiply(node.emit("np.tanh", node.divide(scores, softcap)), softcap)
    for bias in filter(None, biases):
        scores = node.add(scores, node.widen(bias))
    masked = node.emit("np.where", visible, scores, -math.inf) if visible else scores
    weights = _softmax(node, masked, sinks)
    return Attended(merge_heads(node, node.emit("np.matmul", weights, value)), scores, weights)


def _repeat_heads(node: Node, x: Value, count: int) -> Value:
    """Repeat each head. A native matmul sees through this, and reads the original."""
    if count == 1:
        return x
    sizes = node.int_vector(node.shape_of(x, end=2), count, node.shape_of(x, start=2))
    repeated = node.emit("np.broadcast_to", node.index(x, ":, :, None"), sizes)
    heads = node.multiply(node.dim(x, 1), count)
    return node.reshape(repeated, node.dim(x, 0), heads, node.shape_of(x, start=2))


def _softmax(node: Node, scores: Value, sinks: Value | None) -> Value:
    if sinks is None:
        return node.emit("nn.softmax", scores, axis=-1)
    sinks, along_keys = node.reshape(node.widen(sinks), -1, 1, 1), {"axis": -1, "keepdims": True}
    largest = node.emit("np.maximum", node.emit("nn.reduce_max", scores, **along_keys), sinks)
    powers, sunk = (node.emit("np.exp", node.subtract(x, largest)) for x in (scores, sinks))
    return node.divide(powers, node.add(node.emit("np.sum", powers, **along_keys), sunk))


class Rotation(NamedTuple):
    """A rotary position embedding. `cos` and `sin` are (batch or 1, 1, positions, pairs)."""

    cos: Value
    sin: Value
    is_interleaved: bool  # Whether a pair is two neighbours, or else one element of each half.

    @classmethod
    def at(cls, node: Node, positions: Value, cos: Value, sin: Value, interleaved: int) -> Rotation:
        """Look up `positions`, which are (batch or 1, positions), in tables of (position, pair)."""
        cos, sin = node.with_rank(cos, 2), node.with_rank(sin, 2)
        # A gather would count a negative position from the end of the table.
        is_valid = node.emit(
            "np.logical_and",
            node.emit("np.greater_equal", positions, 0),
            node.emit("np.less", positions, node.dim(cos, 0)),
        )
        positions = node.ensure(positions, is_valid, "a position is outside cos_cache")
        rows = (node.emit("np.take", table, positions, axis=0) for table in (cos, sin))
        cos, sin = (node.index(node.widen(x), ":, None") for x in rows)
        return cls(cos, sin, bool(interleaved))

    def first(self, node: Node, count: Value) -> Rotation:
        """The rotation of the first `count` positions."""
        cos, sin = (node.index(x, ":?", count, axis=2) for x in (self.cos, self.sin))
        return Rotation(cos, sin, self.is_interleaved)

    def apply(self, node: Node, x: Value) -> Value:
        """Rotate the first pairs of each head. Any other elements are kept."""
        pairs = node.dim(self.cos, 3)
        end, width = node.multiply(pairs, 2), node.dim(x, 3)
        node.require(node.emit("np.less_equal", end, width), "cos_cache is too wide")
        if self.is_interleaved:
            real, imaginary = (node.index(x, f"..., {start}:?:2", end) for start in (0, 1))
        else:
            real, imaginary = node.index(x, "..., :?", pairs), node.index(x, "..., ?:?", pairs, end)
        parts = [
            node.subtract(node.multiply(real, self.cos), node.multiply(imaginary, self.sin)),
            node.add(node.multiply(imaginary, self.cos), node.multiply(real, self.sin)),
        ]
        if self.is_interleaved:
            joined = node.emit("np.stack", *parts, axis=-1)
            parts = [node.reshape(joined, node.shape_of(joined, end=3), end)]
        if not node.is_proved_equal(end, width):
            parts.append(node.index(x, "..., ?:", end))
        return node.emit("np.concatenate", *parts, axis=-1)
