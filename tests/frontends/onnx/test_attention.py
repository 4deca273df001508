"""onnxruntime's Attention, QAttention, MultiHeadAttention and RotaryEmbedding, against it."""

import numpy as np
import onnx
import pytest

import mlrt
from tests.frontends.onnx.builders import assert_matches_onnxruntime
from tests.frontends.onnx.contrib_builders import check, floats, ints, ours, single, theirs
from tests.helpers import assert_same

X, WEIGHTS, BIAS = floats(2, 3, 6), floats(6, 24) / 2, floats(24)
Q, K, V = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 12)


def masks(keys):
    """A mask of each form for two rows of three queries, by name."""
    return {
        "none": None,
        "ends": ints(keys - 1, 1),
        "ends and starts": ints(keys, keys - 1, 1, 0),
        "ends and totals": ints(2, 1, 0, 3, 6, 0, 2, 3),
        "keys": ints([1] * (keys - 1) + [0], [0] + [1] * (keys - 1)),
        "queries and keys": (floats(2, 3, keys) > -0.5).astype(np.int32),
    }


# A mild filter shows exactly where and how often it is added.
@pytest.mark.parametrize("mask", masks(3))
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_masks(mask, unidirectional):
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -2.0}
    check("Attention", [X, WEIGHTS, BIAS, masks(3)[mask]], **options)


@pytest.mark.parametrize("past", [0, 4])
def test_attention_with_a_cache(past):
    inputs = [X, WEIGHTS, BIAS, masks(3 + past)["keys"], floats(2, 2, 2, past, 4)]
    check("Attention", inputs, "y present", num_heads=2, unidirectional=1, scale=0.3)


def test_attention_with_a_bias_and_narrower_values():
    inputs = [X, WEIGHTS, BIAS, None, None, floats(1, 2, 3, 3)]
    check("Attention", inputs, num_heads=2, qkv_hidden_sizes=[10, 10, 4], constants=[1, 2])


def test_attention_needs_no_bias_and_no_ranks():
    want = theirs("Attention", [X, WEIGHTS, 0 * BIAS, ints(2, 3)], num_heads=2)
    got = ours("Attention", [X, WEIGHTS, None, ints(2, 3)], shape_info="unranked", num_heads=2)
    assert_same(got, want, 1e-4)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("past", [None, floats(2, 2, 2, 2, 4)])
def test_quantized_attention(per_column, past):
    x, weights = (X * 30 + 128).astype(np.uint8), (WEIGHTS * 30).astype(np.int8)
    scale = np.abs(BIAS) / 50 if per_column else np.float32(0.02)
    zero = np.ones(np.shape(scale), np.int8)
    inputs = [x, weights, BIAS, np.float32(0.03), scale, ints(3, 2), np.uint8(120), zero, past]
    outputs, is_causal = ("y", 0) if past is None else ("y present", 1)
    check("QAttention", inputs, outputs, num_heads=2, unidirectional=is_causal, constants=[1, 4, 7])


@pytest.mark.parametrize("mask", [name for name in masks(5) if name != "ends and starts"])
def test_cross_attention(mask):
    inputs = [Q, K, V, floats(28), masks(5)[mask], floats(2, 1, 3, 5)]
    check("MultiHeadAttention", inputs, shape_info="static", num_heads=2, mask_filter_value=-2.0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_multi_head_attention_with_a_cache(count, dtype):
    new = [floats(2, count, 8, seed=seed).astype(dtype) for seed in range(3)]
    past = [floats(2, 2, 4, 4, seed=seed).astype(dtype) for seed in range(2)]
    inputs = [*new, BIAS.astype(dtype), masks(4 + count)["keys"], None, *past]
    options = {
        "num_heads": 2,
        "unidirectional": 1,
        "tolerance": 1e-4 if dtype == np.float32 else 5e-3,
    }
    check("MultiHeadAttention", inputs, "y keys values", **options)


def test_unidirectional_attention_to_more_keys_than_queries():
    check("MultiHeadAttention", [Q, K, V], num_heads=2, unidirectional=1)


def test_keys_and_values_from_an_encoder_get_no_bias():
    inputs = [Q, floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), BIAS]
    check("MultiHeadAttention", inputs, num_heads=2)


def test_the_scores_as_an_output():
    inputs = [Q, K, K + 1, None, masks(5)["keys"], floats(1, 2, 3, 5)]
    model, feed = single("MultiHeadAttention", inputs, "y keys values scores", num_heads=2)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_matches_onnxruntime(model, feed)


def test_packed_inputs():
    """onnxruntime has these layouts only on a GPU, so it is given the parts."""
    packed = floats(2, 3, 2, 3, 4)
    parts = [packed[:, :, :, number].reshape(2, 3, 8) for number in range(3)]
    want = theirs("MultiHeadAttention", [*parts, BIAS], num_heads=2)
    for inputs in ([packed, None], [parts[0], packed[:, :, :, 1:]]):
        assert_same(ours("MultiHeadAttention", [*inputs, None, BIAS], num_heads=2), want, 1e-4)


POSITIONS = np.array([[4, 0, 6], [1, 2, 3]])


@pytest.mark.parametrize("x", [floats(2, 3, 16), floats(2, 2, 3, 8)])
@pytest.mark.parametrize("positions", [POSITIONS, np.array([2])])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("pairs", "attributes"),
    [(4, {}), (4, {"num_heads": 2}), (2, {"num_heads": 2, "rotary_embedding_dim": 4})],
)
def test_rotary_embedding(x, positions, interleaved, pairs, attributes):
    inputs = [x, positions, floats(7, pairs), floats(7, pairs, seed=1)]
    check(
        "RotaryEmbedding",
        inputs,
        constants=[2, 3] * interleaved,
        interleaved=interleaved,
        **attributes,
    )


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_position_outside_the_tables_fails(shift):
    with pytest.raises(mlrt.KernelError, match="a position is outside cos_cache"):
        ours("RotaryEmbedding", [Q, POSITIONS + shift, floats(7, 4), floats(7, 4)])


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Attention", [X, WEIGHTS], {"do_rotary": 1}, "do_rotary is not supported"),
        ("Attention", [X, WEIGHTS], {"past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("Attention", [X, WEIGHTS], {"qkv_hidden_sizes": [8, 8, 4]}, "do not add up"),
        ("Attention", [X, WEIGHTS], {"colour": 1}, "colour"),
        ("Attention", [X, WEIGHTS, None, ints(1, 1, 1)], {}, "does not fit the batch"),
        ("Attention", [X, WEIGHTS, None, ints([[[1]]])], {}, "rank of 1, 2 or 3"),
        ("MultiHeadAttention", [Q, K, V, *[None] * 6, ints(1)], {}, "cache_indirection"),
        ("MultiHeadAttention", [Q, K, V, *[None] * 3, K], {}, "must be given together"),
        (
            "RotaryEmbedding",
            [Q, POSITIONS, X[0], X[0]],
            {"rotary_embedding_dim": 4},
            "a column for",
        ),
        ("RotaryEmbedding", [Q, POSITIONS, X[0], X[0]], {"is_packed_batching": 1}, "is_packed"),
    ],
)
def test_refusals(name, inputs, attributes, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        ours(name, inputs, shape_info="static", num_heads=2, **attributes)


@pytest.mark.parametrize(
    ("is_bidirectional", "buckets"),
    [(0, [7, 7, 6, 6, 6, 5, 5, 4, 4, 3, 2, 1, 0, 0, 0]), (1, [3] * 7 + [2] * 4 + [1, 0, 5, 6])],
)
def test_relative_position_bias_has_the_buckets_of_t5(is_bidirectional, buckets):
    """onnxruntime has no kernel of it for a CPU. These are transformers' buckets for query 12."""
    by_head, lengths = floats(3, 8), [np.array(15)] * 2
    options = {"max_distance": 15, "is_bidirectional": is_bidirectional, "constants": [0]}
    (bias,) = ours("RelativePositionBias", [by_head.reshape(8, 3), *lengths], **options)
    assert bias.shape == (1, 3, 15, 15)
    np.testing.assert_array_equal(bias[0, :, 12], by_head[:, buckets])


def test_one_column_of_positions_is_not_repeated_for_each_token():
    inputs = [floats(2, 3, 16), np.array([[2], [3]]), floats(9, 4), floats(9, 4, seed=1)]
    with pytest.raises(mlrt.KernelError, match="position_ids needs one for each token"):
        ours("RotaryEmbedding", inputs)
