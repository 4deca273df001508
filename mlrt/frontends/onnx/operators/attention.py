"""onnxruntime's Attention, QAttention and MultiHeadAttention, and its encodings of positions.

A mask lowers a score by `mask_filter_value`, and does not exclude its key.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from mlrt.frontends.onnx.attention_builder import (
    Attended,
    Rotation,
    attend,
    merge_heads,
    split_heads,
)
from mlrt.frontends.onnx.attributes import Ints, refuse_options
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.contrib_quantization import matmul_to_float
from mlrt.frontends.onnx.operators.matmul import matmul
from mlrt.frontends.onnx.registry import contrib_operator
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import RuleError

_MASK_FILTER_VALUE = -10000.0


def _is_sum(index: Value) -> bool:
    """Whether `index` counts the ones of a mask, and so has just an end for each row.

    Telling that from the batch's size instead would keep calls from being batched.
    """
    while index.op is not None and index.op.name == "np.astype":
        (index,) = index.op.operands
    return index.op is not None and index.op.name == "np.sum"


def _unmasked_by_index(node: Node, index: Value, batch: Value, keys: Value) -> Value:
    """The (batch, keys) that a vector leaves open.

    It starts with an end for each row. If its length is twice the batch, a start for each follows.
    If it is 3 * batch + 2, the rest repeats the ends as running totals.
    """
    index, length, positions = node.cast(index, dtypes.I64), node.dim(index, 0), node.arange(keys)
    if _is_sum(index) or node.is_proved_equal(length, batch):
        return node.emit("np.less", positions, node.index(index, ":, None"))
    lengths = node.add(node.multiply(batch, [1, 2, 3]), [0, 0, 2])
    is_form = node.emit("np.equal", length, lengths)
    node.require(node.emit("np.any", is_form), "the length of the mask does not fit the batch")
    ends = node.index(index, ":?, None", batch)
    last = node.index(index, "?:, None", node.subtract(length, batch))
    starts = node.emit("np.where", node.index(is_form, "1"), last, 0)
    is_before_end = node.emit("np.less", positions, ends)
    return node.emit("np.logical_and", is_before_end, node.emit("np.less_equal", starts, positions))


def _attend_with_mask(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
    past_length: Value | None = None,
) -> Attended:
    """Attention with a mask in any of its forms, and with the attributes that operators share."""
    keys, offsets = node.dim(key, 2), None
    zero, filtered = (node.constant(x, dtype(query)) for x in (0, mask_filter_value))
    if mask is not None:
        if not 1 <= (ndim := len(require_shape(mask))) <= 3:
            raise RuleError(f"its mask must have a rank of 1, 2 or 3, got {mask.type}")
        if ndim == 1:
            is_open = _unmasked_by_index(node, mask, node.dim(query, 0), keys)
        else:
            is_open = node.emit("np.greater", mask, 0)
        is_open = node.index(is_open, ":, None" if ndim == 3 else ":, None, None")
        offsets = node.emit("np.where", is_open, zero, filtered)
    if unidirectional:
        positions = node.add(node.arange(node.dim(query, 2)), past_length or 0)
        # The last query sees every key, even if there are more keys than positions.
        is_last = node.emit("np.equal", positions, node.index(positions, "-1:"))
        positions = node.emit("np.where", is_last, keys, positions)
        is_past = node.emit("np.less_equal", node.arange(keys), node.index(positions, ":, None"))
        lowest = node.constant(dtypes.limits(dtypes.F32)[0], dtype(query))
        offsets = node.emit("np.where", is_past, offsets or zero, lowest)
    return attend(node, query, key, value, scale=scale, biases=(bias, offsets))


def _cut_in_three(node: Node, x: Value, edges: Sequence[Value]) -> list[Value]:
    """Cut the last axis of `x` into the parts for queries, keys and values."""
    return [node.index(x, "..., ?:?", *pair) for pair in itertools.pairwise(edges)]


def _edges(node: Node, x: Value, sizes: Sequence[Value] | None = None) -> list[Value]:
    """Where the last axis of `x` is cut into three parts, which are equal if `sizes` is None."""
    total = node.dim(x, -1)
    edges = [
        node.constant(0),
        *itertools.accumulate(sizes or [node.divide(total, 3)] * 3, node.add),
    ]
    message = "the sizes of queries, keys and values do not add up to that of the weights or bias"
    node.require(node.equal(edges[-1], total), message)
    return edges


def _self_attention(
    node: Node,
    projections: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    element: dtypes.DType,
    *,
    num_heads: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    """Attention after its projections. The cache has the keys and then the values along axis 0."""
    refuse_options(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
    )
    query, key, value = (split_heads(node, x, num_heads) for x in projections)
    caches = []
    if past or any(node.outputs[1:]):
        caches = [node.cast(node.emit("np.stack", key, value), element)]
    if past:
        past = node.with_rank(past, 5)
        caches = [node.emit("np.concatenate", past, *caches, axis=3)]
        key, value = node.index(caches[0], "0"), node.index(caches[0], "1")
    attended = _attend_with_mask(
        node,
        query,
        key,
        value,
        mask,
        bias,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        past_length=past and node.dim(past, 3),
    )
    return [node.narrow(attended.output, element), *caches]


@contrib_operator("Attention")
def attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    qkv_hidden_sizes: Ints = None,
    **attributes: Any,
) -> Sequence[Value]:
    """Self-attention, with the weights that project `x` to queries, keys and values.

    There is a product for each, so that queries can be computed for fewer rows than the others.
    """
    refuse_options(past_sequence_length=past_sequence_length)
    if qkv_hidden_sizes and len(qkv_hidden_sizes) != 3:
        raise ValueError(f"qkv_hidden_sizes must be three numbers, got {qkv_hidden_sizes}")
    weights = node.with_rank(weights, 2)
    sizes = list(map(node.constant, qkv_hidden_sizes or ()))
    parts = _cut_in_three(node, weights, _edges(node, weights, sizes))
    projections = [matmul(node, node.widen(x), node.widen(part)) for part in parts]
    if bias:
        biases = _cut_in_three(node, node.widen(bias), _edges(node, bias, sizes))
        projections = list(map(node.add, projections, biases))
    return _self_attention(
        node, projections, mask_index, past, attention_bias, dtype(x), **attributes
    )


@contrib_operator("QAttention")
def quantized_attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> Sequence[Value]:
    """Attention whose projections are in 8 bits. The rest is in floats."""
    packed = matmul_to_float(node, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    projections = _cut_in_three(node, node.widen(packed), _edges(node, packed))
    return _self_attention(node, projections, mask_index, past, None, dtype(bias), **attributes)


def _unpack(node: Node, packed: Value, count: int) -> list[Value]:
    """Cut (batch, positions, heads, count, width) into tensors with their heads merged."""
    packed = node.with_rank(packed, 5)
    node.require(
        node.equal(node.dim(packed, 3), node.constant(count)), f"must pack {count} tensors"
    )
    hidden = node.multiply(node.dim(packed, 2), node.dim(packed, 4))
    parts = (node.index(packed, str(number), axis=3) for number in range(count))
    return [node.reshape(x, node.shape_of(x, end=2), hidden) for x in parts]


def _separate_heads(
    node: Node, query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    """The queries, keys and values of MultiHeadAttention, from any of its layouts."""
    if key is None and value is None:
        query, key, value = _unpack(node, query, 3)
    elif key is None:
        raise ValueError("its input 'key' is required with 'value'")
    elif value is None:
        key, value = _unpack(node, key, 2)
    # Keys and values that already have heads come from a cache, and have had their biases.
    has_heads = len(require_shape(key)) == 4
    parts = [node.widen(x) for x in (query, key, value)]
    if bias:
        hidden = node.dim(query, 2)
        rest = node.subtract(node.dim(bias, 0), node.multiply(hidden, 2))
        edges = _edges(node, bias, [hidden, hidden, rest])
        biases = _cut_in_three(node, node.widen(bias), edges)[: 1 if has_heads else 3]
        parts[: len(biases)] = map(node.add, parts, biases)
    if has_heads:
        return [split_heads(node, parts[0], heads), key, node.with_rank(value, 4)]
    return [split_heads(node, x, heads) for x in parts]


@contrib_operator("MultiHeadAttention")
def multi_head_attention(
    node: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    """Self- or cross-attention. The other outputs are the keys, the values and the scores."""
    refuse_options(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    element = dtype(query)
    query, key, value = _separate_heads(node, query, key, value, bias, num_heads)
    key, value = node.narrow(key, element), node.narrow(value, element)
    if past_key and past_value:
        past_key, past_value = node.with_rank(past_key, 4), node.with_rank(past_value, 4)
        key = node.emit("np.concatenate", past_key, key, axis=2)
        value = node.emit("np.concatenate", past_value, value, axis=2)
    attended = _attend_with_mask(
        node,
        query,
        key,
        value,
        key_padding_mask,
        attention_bias,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        past_length=past_key and node.dim(past_key, 2),
    )
    output, scores = (node.narrow(x, element) for x in (attended.output, attended.scores))
    return [output, key, value, scores]


@contrib_operator("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Rotate `x`, with or without an axis of heads. A single position is that of the first row."""
    refuse_options(is_packed_batching=is_packed_batching, scale=scale != 1)
    has_heads, y = len(require_shape(x)) == 4, node.widen(x)
    width = node.multiply(node.dim(cos_cache, 1), 2)
    if not has_heads:
        if rotary_embedding_dim and not num_heads:
            raise ValueError("rotary_embedding_dim needs num_heads")
        heads = num_heads if rotary_embedding_dim else node.divide(node.dim(x, 2), width)
        y = split_heads(node, y, heads)
    rotated = node.constant(rotary_embedding_dim) if rotary_embedding_dim else node.dim(y, 3)
    node.require(node.equal(rotated, width), "cos_cache must have a column for each rotated pair")
    if len(require_shape(position_ids)) < 2:
        steps = node.index(node.arange(node.dim(y, 2)), "None")
        position_ids = node.add(node.to_scalar(position_ids), steps)
    else:  # One column would broadcast, and give every row the same position.
        fits = node.equal(node.dim(position_ids, 1), node.dim(y, 2))
        position_ids = node.ensure(position_ids, fits, "position_ids needs one for each token")
    rotation = Rotation.at(node, position_ids, cos_cache, sin_cache, interleaved)
    y = rotation.apply(node, y)
    return node.narrow(y if has_heads else merge_heads(node, y), dtype(x))


@contrib_operator("RelativePositionBias")
def relative_position_bias(
    node: Node,
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: int = 0,
) -> Value:
    """T5's bias, as (1, heads, queries, keys). The optimiser writes it even for a CPU.

    Each short distance has a bucket, and longer ones share buckets that widen geometrically.
    `table` is declared as (buckets, heads), but is stored a head at a time.
    """
    count, heads = require_shape(node.with_rank(table, 2))
    if not (isinstance(count, int) and isinstance(heads, int)):
        raise RuleError(f"its table needs a fixed shape, got {table.type}")
    per_side = count // 2 if is_bidirectional else count
    if not 0 < (exact := per_side // 2) < max_distance:
        raise ValueError(f"max_distance, {max_distance}, does not fit {count} buckets")
    queries, keys = (node.arange(node.to_scalar(x)) for x in (query_length, key_length))
    lag = node.subtract(node.index(queries, ":, None"), keys)
    distance = node.emit("np.abs", lag) if is_bidirectional else node.emit("np.maximum", lag, 0)
    # These are the model's own steps in float32, whose rounding decides where a bucket ends.
    ratio = node.divide(node.cast(node.emit("np.maximum", distance, exact), dtypes.F32), exact)
    share = node.divide(node.emit("np.log", ratio), math.log(max_distance / exact))
    far = node.add(node.cast(node.multiply(share, per_side - exact), dtypes.I64), exact)
    far = node.emit("np.minimum", far, per_side - 1)
    buckets = node.emit("np.where", node.emit("np.less", distance, exact), distance, far)
    if is_bidirectional:
        is_ahead = node.emit("np.less", lag, 0)
        buckets = node.emit("np.where", is_ahead, node.add(buckets, per_side), buckets)
    return node.emit("np.take", node.reshape(table, 1, heads, count), buckets, axis=2)
