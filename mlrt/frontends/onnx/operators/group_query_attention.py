"""onnxruntime's GroupQueryAttention: a decoder's attention, with its key/value cache.

Each entry of a batch has its own number of tokens, which fill the cache from its start. The cache
that is returned is as long as the one that was given, or as `total_sequence_length` if that is
more. So the same ops serve a cache that grows and one of a fixed size.

No shape depends on the numbers of tokens. A call is thus one native region, however ragged it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlrt.frontends.onnx.attention_builder import Attended, Rotation, attend, split_heads
from mlrt.frontends.onnx.attributes import decode_enum, refuse_options
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.fused_normalization import rms_norm
from mlrt.frontends.onnx.registry import contrib_operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64, I64
from mlrt_ops.core.types import RuleError


class _Tokens(NamedTuple):
    """Where a step's tokens lie in each entry's sequence. Every layer has the same."""

    before: Value  # (batch,) The number of tokens before this step,
    after: Value  # and after it.
    positions: Value  # (batch, queries) Those of the queries. Padding counts on.
    slots: Value  # 0, 1, 2, ... up to `total_sequence_length`.
    has_padded_chunks: bool  # Whether a step after the first may have padding too.


def _locate_tokens(
    node: Node, queries: Value, seqlens_k: Value, total: Value, query_seqlens: Value | None
) -> _Tokens:
    # If `total` is data, the planner ends a region at this op. Later ones use only its shape.
    slots = node.arange(node.cast(node.to_scalar(total), I64))
    after = node.add(node.reshape(node.cast(seqlens_k, I64), -1), 1)
    after = _ensure_between(
        node, after, 1, node.dim(slots, 0), "seqlens_k must be from 0 to total_sequence_length - 1"
    )
    new = node.emit("np.minimum", after, queries)  # A short prompt is padded on the right.
    if query_seqlens:
        message = "query_seqlens must be from 0 to the number of tokens"
        new = _ensure_between(node, node.cast(query_seqlens, I64), 0, new, message)
    before = node.subtract(after, new)
    positions = node.add(node.index(before, ":, None"), node.arange(queries))
    return _Tokens(before, after, positions, slots, query_seqlens is not None)


def _ensure_between(node: Node, x: Value, low: int, high: Value, message: str) -> Value:
    limits = node.emit("np.greater_equal", x, low), node.emit("np.less_equal", x, high)
    return node.ensure(x, node.emit("np.logical_and", *limits), message)


def _zero_rows(node: Node, like: Value, count: Value | int) -> Value:
    sizes = node.int_vector(node.shape_of(like, end=2), count, node.dim(like, 3))
    return node.emit("np.broadcast_to", node.zero(dtype(like)), sizes)


class _Cache(NamedTuple):
    """The keys and the values after a step."""

    presents: list[Value]  # What the operator returns.
    readable: list[Value]  # What the queries may attend to.
    positions: Value  # The position in the sequence of each readable row: (batch or 1, rows).


def _extend(
    node: Node, pairs: Sequence[tuple[Value, Value]], old: Value, tokens: _Tokens
) -> _Cache:
    """Write the new rows after each entry's tokens, in caches that hold the whole sequence.

    A result has three parts: the old rows in use, the rows that a growing cache gains, and the
    unused rows of a buffer, which are not read. Where the plan knows that every entry fills the
    `old` length, the first is a view of the operand, and the concatenation can append in place.
    """
    total, count = node.dim(tokens.slots, 0), node.dim(pairs[0][1], 2)
    # A layer that reads another layer's cache has no new rows.
    starts = node.emit("np.where", node.emit("np.equal", count, 0), tokens.after, tokens.before)
    message = "the cache holds fewer tokens than the lengths say"
    if tokens.has_padded_chunks:
        starts = node.ensure(starts, node.emit("np.less_equal", starts, old), message)
    added = node.emit("np.maximum", node.subtract(total, old), 0)
    added = node.ensure(added, node.emit("np.less_equal", added, count), message)
    used = node.emit("np.minimum", old, total)
    unused, end = node.subtract(old, used), node.int_vector(used)
    presents = []
    for past, new in pairs:
        head = node.emit("nn.slice", past, end, starts=[0], axes=[2])
        head = node.emit("nn.splice", head, new, starts)
        tail = node.emit("nn.splice", _zero_rows(node, new, added), new, node.subtract(starts, old))
        parts = head, tail, _zero_rows(node, new, unused)
        presents.append(node.emit("np.concatenate", *parts, axis=2))
    readable = [node.index(x, ":?", total, axis=2) for x in presents]
    return _Cache(presents, readable, node.index(tokens.slots, "None"))


def _slide(
    node: Node, pairs: Sequence[tuple[Value, Value]], capacity: Value, tokens: _Tokens, window: int
) -> _Cache:
    """Write the new rows to caches that hold the latest tokens, and evict old ones in blocks."""
    block = node.subtract(capacity, window - 1)
    message = "the cache is shorter than local_window_size"
    block = node.ensure(block, node.emit("np.greater", block, 0), message)

    def evicted(count: Value) -> Value:
        excess = node.emit("np.maximum", node.subtract(count, capacity), 0)
        # Native code divides integers only by constants. In float64 the result is exact too.
        blocks = node.emit("np.ceil", node.divide(node.cast(excess, F64), node.cast(block, F64)))
        return node.multiply(node.cast(blocks, I64), block)

    first = evicted(tokens.before)
    starts, shifts = (
        node.subtract(tokens.before, first),
        node.subtract(first, evicted(tokens.after)),
    )
    presents, staged = [], []
    for past, new in pairs:
        roomy = node.emit("np.concatenate", past, new, axis=2)
        staged.append(node.emit("nn.splice", roomy, new, starts))
        presents.append(node.emit("nn.splice", past, staged[-1], shifts))
    positions = node.add(node.index(first, ":, None"), node.arange(node.dim(staged[0], 2)))
    return _Cache(presents, staged, positions)


def _update_cache(
    node: Node,
    pasts: Sequence[Value | None],
    news: Sequence[Value],
    tokens: _Tokens,
    sliding_window: int | None,
) -> _Cache:
    """Add the keys and values `news`. With `sliding_window`, only the latest tokens are kept."""
    if pasts.count(None) == 1 or (sliding_window is not None and None in pasts):
        raise ValueError("it needs both past_key and past_value")
    pairs = []
    for past, new in zip(pasts, news, strict=True):
        pairs.append((node.with_rank(past, 4) if past else _zero_rows(node, new, 0), new))
        check_same_dtype(*pairs[-1])
    length, other = (node.dim(past, 2) for past, _ in pairs)
    message = "past_key and past_value have different lengths"
    length = node.ensure(length, node.equal(length, other), message)
    count, queries = node.dim(news[0], 2), node.dim(tokens.positions, 1)
    if not node.is_proved_equal(count, queries):
        fits = node.emit("np.equal", count, queries), node.emit("np.equal", count, 0)
        message = "there must be as many new keys as queries, or none"
        length = node.ensure(length, node.emit("np.logical_or", *fits), message)
    if sliding_window is None:
        return _extend(node, pairs, length, tokens)
    return _slide(node, pairs, length, tokens, sliding_window)


def _visible(node: Node, tokens: _Tokens, keys: Value, causal: int, window: int) -> Value:
    """Which `keys` each query attends to, as (batch, 1, queries or 1, keys)."""
    keys, end = node.index(keys, ":, None, None"), node.index(tokens.after, ":, None, None, None")
    visible = node.emit("np.less", keys, end)
    if not causal:
        return visible
    positions = node.index(tokens.positions, ":, None, :, None")
    visible = node.emit("np.logical_and", visible, node.emit("np.less_equal", keys, positions))
    if window < 0:
        return visible
    # The window of a padding query may be past the last token. It gets that one, to stay finite.
    start = node.emit("np.minimum", node.subtract(positions, window - 1), node.subtract(end, 1))
    return node.emit("np.logical_and", visible, node.emit("np.greater_equal", keys, start))


def _zero_empty_windows(node: Node, output: Value, tokens: _Tokens, window: int) -> Value:
    """Give zeros for the padding queries whose windows hold no token."""
    starts = node.subtract(tokens.positions, window - 1)
    has_tokens = node.emit("np.less", starts, node.index(tokens.after, ":, None"))
    return node.emit("np.where", node.index(has_tokens, "..., None"), output, 0)


def _separate_heads(
    node: Node, query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> list[Value]:
    """The queries, keys and values, which `query` holds in turn if the others are omitted."""
    if kv_heads < 1 or heads % kv_heads:
        raise RuleError(f"num_heads, {heads}, must be a multiple of kv_num_heads, {kv_heads}")
    if key and value:
        pairs = (query, heads), (key, kv_heads), (value, kv_heads)
        return [split_heads(node, node.widen(x), count) for x, count in pairs]
    if key or value:
        raise ValueError("key and value must be given together")
    packed, middle = split_heads(node, node.widen(query), heads + 2 * kv_heads), heads + kv_heads
    parts = f":{heads}", f"{heads}:{middle}", f"{middle}:"
    return [node.index(packed, part, axis=1) for part in parts]


def _rotary_positions(node: Node, tokens: _Tokens, position_ids: Value | None) -> Value:
    """The positions to rotate by. A first prompt counts on from the first of `position_ids`."""
    if position_ids is None:
        return tokens.positions
    position_ids, count = node.with_rank(position_ids, 2), node.dim(tokens.positions, 1)
    counted = node.add(node.index(position_ids, ":1, :1"), node.arange(count))
    is_first = node.emit("np.equal", count, node.dim(tokens.slots, 0))
    return node.emit("np.where", is_first, counted, node.index(position_ids, ":, :?", count))


def _check_window(causal: int, window: int, is_sliding: int) -> None:
    if window == 0 or (window > 0 and not causal) or (window < 0 and is_sliding):
        raise ValueError(
            f"local_window_size is {window}; it must be -1 unless the attention is causal, "
            "positive with sliding_window_cache, and never 0"
        )


def _qk_outputs(node: Node, attended: Attended, visible: Value, mode: int) -> list[Value]:
    if decode_enum("qk_output", mode, {0: False, 1: True, 2: False}):
        return [node.emit("np.where", visible, attended.scores, 0)]
    return [attended.weights] if mode else []


@contrib_operator("GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> Sequence[Value]:
    """Returns the result, the keys and values to keep, and with `qk_output`, scores or weights."""
    refuse_options(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    if sliding_window_cache and (attention_bias or qk_output):
        raise ValueError("attention_bias and qk_output are not supported with sliding_window_cache")
    _check_window(causal, local_window_size, sliding_window_cache)
    if not (seqlens_k and total_sequence_length):
        raise ValueError("seqlens_k and total_sequence_length are required")
    element = dtype(query)
    query, key, value = _separate_heads(node, query, key, value, num_heads, kv_num_heads)
    tokens = _locate_tokens(
        node, node.dim(query, 2), seqlens_k, total_sequence_length, query_seqlens
    )
    if q_norm_weight:
        query, _ = rms_norm(node, query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight:
        key, _ = rms_norm(node, key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cos_cache and sin_cache):
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        positions = _rotary_positions(node, tokens, position_ids)
        rotation = Rotation.at(node, positions, cos_cache, sin_cache, rotary_interleaved)
        query = rotation.apply(node, query)
        key = rotation.first(node, node.dim(key, 2)).apply(node, key)
    news = [node.cast(x, element) for x in (key, value)]
    sliding_window = local_window_size if sliding_window_cache else None
    cache = _update_cache(node, (past_key, past_value), news, tokens, sliding_window)
    visible = _visible(node, tokens, cache.positions, causal, local_window_size)
    attended = attend(
        node,
        query,
        cache.readable[0],
        cache.readable[1],
        scale=scale,
        group_size=num_heads // kv_num_heads,
        softcap=softcap,
        biases=[attention_bias],
        visible=visible,
        sinks=head_sink or (node.zero(dtype(query)) if smooth_softmax == 1 else None),
    )
    output = attended.output
    if local_window_size > 0:
        output = _zero_empty_windows(node, output, tokens, local_window_size)
    extra = (node.narrow(x, element) for x in _qk_outputs(node, attended, visible, qk_output))
    return [node.narrow(output, element), *cache.presents, *extra]
