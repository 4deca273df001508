"""onnxruntime's layer norms: the RMS form, and those joined to a residual or to embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.normalization import layer_normalization
from mlrt.frontends.onnx.operators.quantization import dequantize
from mlrt.frontends.onnx.registry import contrib_operator, operator
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.types import RuleError

_BERT_EPSILON = 1e-12


def rms_norm(
    node: Node, x: Value, scale: Value, epsilon: float, axes: Sequence[int] = (-1,)
) -> tuple[Value, Value]:
    """Divide `x` by its root mean square, and scale it. Also returns 1 over that divisor."""
    mean_square = node.emit("np.mean", node.emit("np.square", x), axis=list(axes), keepdims=True)
    inverse = node.emit("np.reciprocal", node.emit("np.sqrt", node.add(mean_square, epsilon)))
    return node.multiply(node.multiply(x, inverse), node.cast(node.widen(scale), dtype(x))), inverse


# onnxruntime puts this one in the standard's domain.
@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    node: Node,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Value]:
    """The result has the dtype of `scale`. Narrow floats get float32, whatever `stash_type` is."""
    ndim = 1 if axis == -1 else len(require_shape(x))  # The last axis needs no rank.
    axes = range(type_rules.normalize_axis(axis, ndim) - ndim, 0)
    y, inverse = rms_norm(node, node.widen(x), scale, epsilon, axes)
    return [node.narrow(y, dtype(scale)), inverse]


def _sum(node: Node, first: Value, *others: Value | None) -> Value:
    total = node.widen(first)
    for x in filter(None, others):
        total = node.add(total, node.widen(x))
    return total


@contrib_operator("SkipLayerNormalization")
def skip_layer_normalization(
    node: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
) -> Sequence[Value]:
    """Normalize `x + bias + skip`. The other outputs are two of its statistics, and that sum."""
    total = _sum(node, x, bias, skip)
    y, *statistics = layer_normalization(node, total, gamma, beta, epsilon=epsilon)
    y = node.narrow(y, dtype(x))
    return [y, *statistics, node.narrow(total, dtype(x))] if statistics else [y]


@contrib_operator("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    node: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
) -> Sequence[Value]:
    """The RMS form of SkipLayerNormalization, which takes the mean to be 0."""
    total = _sum(node, x, bias, skip)
    y, inverse = rms_norm(node, total, gamma, epsilon)
    mean = node.emit("mlrt.zeros_like", inverse)
    return [node.narrow(y, dtype(x)), mean, inverse, node.narrow(total, dtype(x))]


def _embed(
    node: Node,
    ids: Sequence[Value | None],
    tables: Sequence[Value | None],
    to_floats: Callable[[int, Value], Value],
) -> Value:
    """Sum the embeddings of words, positions and segments, which `ids` and `tables` list in turn.

    `to_floats(number, rows)` converts the rows that were read from the table with that number.
    """
    words, positions, segments = ids
    assert words is not None
    if (segments is None) != (tables[2] is None):
        raise RuleError("segment_ids and segment_embedding must be given together")
    words = node.with_rank(words, 2)
    indices = words, positions or node.arange(node.dim(words, 1)), segments
    rows = [
        to_floats(number, node.emit("np.take", table, index, axis=0))
        for number, (table, index) in enumerate(zip(tables, indices, strict=True))
        if table
    ]
    return _sum(node, *rows)


def _mask_index(node: Node, ids: Value, mask: Value | None) -> Value:
    """The number of ones in each row of `mask`, or zeros if there is none."""
    if mask is None:
        return node.emit("np.full", node.zero(dtypes.I32), node.shape_of(ids, end=1))
    ones = node.cast(node.emit("np.equal", mask, 1), dtypes.I32)
    return node.cast(node.emit("np.sum", ones, axis=1), dtypes.I32)


@contrib_operator("EmbedLayerNormalization")
def embed_layer_normalization(
    node: Node,
    input_ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """BERT's embedding layer. The other outputs are each row's length, and the embeddings' sum."""
    decode_enum("mask_index_type", mask_index_type, {0: "no output", 1: "lengths"})
    if not (words and positions and gamma and beta):
        raise ValueError("word_embedding, position_embedding, gamma and beta are required")
    ids, tables = (input_ids, position_ids, segment_ids), (words, positions, segments)
    total = _embed(node, ids, tables, lambda _, rows: rows)
    y = node.emit("nn.layer_norm", total, node.widen(gamma), node.widen(beta), epsilon=epsilon)
    y, total = (node.narrow(x, dtype(words)) for x in (y, total))
    return [y, _mask_index(node, input_ids, mask), total]


@contrib_operator("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    node: Node,
    input_ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    words_scale: Value | None = None,
    positions_scale: Value | None = None,
    segments_scale: Value | None = None,
    gamma_scale: Value | None = None,
    beta_scale: Value | None = None,
    words_zero: Value | None = None,
    positions_zero: Value | None = None,
    segments_zero: Value | None = None,
    gamma_zero: Value | None = None,
    beta_zero: Value | None = None,
    *,
    epsilon: float = _BERT_EPSILON,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """EmbedLayerNormalization with 8-bit weights, of which it converts only the rows it reads."""
    decode_enum("mask_index_type", mask_index_type, {0: "no output", 1: "lengths"})
    if not (words and positions and gamma and beta):
        raise ValueError("word_embedding, position_embedding, gamma and beta are required")
    scales = words_scale, positions_scale, segments_scale, gamma_scale, beta_scale
    zeros = words_zero, positions_zero, segments_zero, gamma_zero, beta_zero

    def to_floats(number: int, codes: Value) -> Value:
        if (scale := scales[number]) is None:
            raise ValueError("each table, gamma and beta need a scale")
        return dequantize(node, codes, scale, zeros[number])

    total = _embed(node, (input_ids, None, segment_ids), (words, positions, segments), to_floats)
    y = node.emit("nn.layer_norm", total, to_floats(3, gamma), to_floats(4, beta), epsilon=epsilon)
    return [y, _mask_index(node, input_ids, mask)]
