"""GroupQueryAttention against onnxruntime, and the plans that it gets."""

import numpy as np
import pytest

import mlrt
from mlrt_ops.host import growth
from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.frontends.onnx.contrib_builders import check, floats, ints, ours, single, theirs
from tests.helpers import assert_same

NAME, OUTPUTS, HEADS = "GroupQueryAttention", "y keys values", {"num_heads": 4, "kv_num_heads": 2}
ROTARY = {"cos": floats(20, 8), "sin": floats(20, 8, seed=1)}
OPTIONAL = [
    "cos",
    "sin",
    "positions",
    "bias",
    "sinks",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "query_seqlens",
]


def inputs_of(count, past, total, lengths, width=16, packed=False, **optional):
    """The inputs for `count` queries, a cache of length `past`, and `lengths` after the step."""
    batch = len(lengths)
    new = [floats(batch, count, width * heads, seed=n) for n, heads in enumerate((4, 2, 2))]
    cache = [None if past is None else floats(batch, 2, past, width, seed=n) for n in (0, 1)]
    new = [np.concatenate(new, -1), None, None] if packed else new
    return [*new, *cache, ints(*lengths) - 1, np.int32(total), *map(optional.get, OPTIONAL)]


STEPS = {
    "prompt": (4, 0, 4, [4, 4]),
    "prompt without a cache": (4, None, 4, [4]),
    "padded prompt": (6, 0, 6, [6, 2]),
    "prompt in a buffer": (4, 9, 4, [4, 2]),
    "token": (1, 5, 6, [6, 6]),
    "ragged tokens": (1, 5, 6, [6, 3]),
    "ragged tokens in a buffer": (1, 9, 6, [6, 3]),
    "a mask as long as the buffer": (1, 9, 9, [6, 3]),
    "chunk": (3, 5, 8, [8]),
    "chunk in a buffer": (3, 9, 8, [8]),
}


@pytest.mark.parametrize("step", STEPS)
def test_steps(step):
    check(NAME, inputs_of(*STEPS[step]), OUTPUTS, shape_info="static", **HEADS)
    options = {"do_rotary": 1, "local_window_size": 2, "scale": 0.5}
    check(NAME, inputs_of(*STEPS[step], packed=True, **ROTARY), OUTPUTS, **options, **HEADS)


@pytest.mark.parametrize(
    ("step", "inputs", "attributes"),
    [
        ("chunk", {"width": 32, **ROTARY}, {"do_rotary": 1}),
        ("chunk", {"width": 32, **ROTARY}, {"do_rotary": 1, "rotary_interleaved": 1}),
        ("chunk", {"positions": np.array([[2, 9, 4]]), **ROTARY}, {"do_rotary": 1}),
        ("prompt", {"positions": np.array([[2, 9, 4, 0]] * 2), **ROTARY}, {"do_rotary": 1}),
        ("chunk", {"bias": floats(1, 4, 3, 8)}, {"softcap": 1.0}),
        ("ragged tokens in a buffer", {"bias": floats(2, 1, 1, 6)}, {}),
        ("chunk", {}, {"softcap": 2.0, "local_window_size": 3}),
        ("chunk", {"sinks": floats(4)}, {}),
        ("chunk", {}, {"smooth_softmax": 1}),
        ("padded prompt", {}, {"causal": 0}),
    ],
)
def test_options(step, inputs, attributes):
    check(NAME, inputs_of(*STEPS[step], **inputs), OUTPUTS, **attributes, **HEADS)


@pytest.mark.parametrize("mode", [1, 2])
def test_scores_and_weights_as_an_output(mode):
    inputs = inputs_of(*STEPS["chunk in a buffer"], bias=floats(1, 4, 3, 8))
    check(NAME, inputs, f"{OUTPUTS} qk", qk_output=mode, local_window_size=2, **HEADS)


def test_float16():
    inputs = inputs_of(*STEPS["ragged tokens"], **ROTARY)
    inputs = [x.astype(np.float16) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    check(NAME, inputs, OUTPUTS, do_rotary=1, tolerance=5e-3, **HEADS)


def test_a_layer_that_only_reads_a_cache():
    inputs = inputs_of(2, 6, 6, [6], **ROTARY)
    inputs[1:3] = [x[:, :0] for x in inputs[1:3]]
    check(NAME, inputs, OUTPUTS, do_rotary=1, **HEADS)


def test_what_follows_the_tokens_in_a_buffer_is_never_read():
    inputs = inputs_of(*STEPS["ragged tokens in a buffer"])
    want = theirs(NAME, inputs, OUTPUTS, **HEADS)
    for cache in inputs[3:5]:
        cache[0, :, 5:] = cache[1, :, 2:] = np.nan
    assert_same(ours(NAME, inputs, OUTPUTS, **HEADS), want, 1e-4)


def test_padded_chunks():
    """Only the rows of real tokens are specified."""
    inputs = inputs_of(3, 9, 9, [5, 4], query_seqlens=ints(3, 1), **ROTARY)
    got, want = (run(NAME, inputs, OUTPUTS, do_rotary=1, **HEADS) for run in (ours, theirs))
    for y, keys, values in (got, want):
        y[1, 1:] = keys[1, :, 4:] = values[1, :, 4:] = 0
    assert_same(got, want, 1e-4)


@pytest.mark.parametrize(
    ("count", "total", "resident"), [(3, 3, 3), (7, 7, 4), (1, 6, 3), (1, 8, 5), (4, 11, 5)]
)
def test_a_cache_as_long_as_the_window(count, total, resident):
    inputs = inputs_of(count, 5, total, [total], **ROTARY)
    options = {"do_rotary": 1, "sliding_window_cache": 1, "local_window_size": 3, **HEADS}
    got, want = (run(NAME, inputs, OUTPUTS, **options) for run in (ours, theirs))
    for cache in (*got[1:], *want[1:]):
        cache[:, :, resident:] = 0
    assert_same(got, want, 1e-4)


def test_norms_of_queries_and_keys():
    """onnxruntime has these only on a GPU, so it is given normalized inputs."""
    weights = {"q_norm": floats(16), "k_norm": floats(16, seed=1)}
    inputs = inputs_of(*STEPS["chunk"], **ROTARY, **weights)
    options = {"do_rotary": 1, **HEADS}
    got = ours(NAME, inputs, OUTPUTS, qk_norm_epsilon=0.5, k_norm_epsilon=0.25, **options)
    for at, weight, epsilon in zip((0, 1), weights.values(), (0.5, 0.25), strict=True):
        x = inputs[at].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight
        inputs[at] = x.reshape(1, 3, -1)
    assert_same(got, theirs(NAME, inputs[:9], OUTPUTS, **options), 1e-4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (inputs_of(1, 9, 4, [6]), "seqlens_k must be from 0 to total_sequence_length - 1"),
        ([floats(1, 1, 64), *inputs_of(3, 9, 6, [6])[1:]], "as many new keys as queries"),
        (inputs_of(1, 9, 4, [0]), "seqlens_k must be from 0"),
        (inputs_of(1, 3, 6, [6]), "the cache holds fewer tokens than the lengths say"),
        (inputs_of(3, 3, 6, [6], query_seqlens=ints(1)), "the cache holds fewer tokens"),
        (inputs_of(3, 9, 6, [6], query_seqlens=ints(4)), "query_seqlens must be from 0"),
    ],
)
def test_wrong_lengths_fail(inputs, message):
    with pytest.raises(mlrt.KernelError, match=message):
        ours(NAME, inputs, OUTPUTS, **HEADS)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type is not supported"),
        ({"kv_num_heads": 3}, "must be a multiple of kv_num_heads"),
        ({"do_rotary": 1}, "needs cos_cache"),
        ({"causal": 0, "local_window_size": 2}, "local_window_size is 2"),
        ({"sliding_window_cache": 1}, "local_window_size is -1"),
        ({"qk_output": 3}, "qk_output is 3"),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        ours(NAME, inputs_of(*STEPS["token"]), OUTPUTS, **HEADS | attributes)


def decoder():
    """One layer, with its lengths read from a mask as onnxruntime-genai's builder does it."""
    nodes = [
        node("ReduceSum", "mask axis", "lengths", keepdims=0),
        node("Sub", "lengths axis", "last"),
        node("Cast", "last", "seqlens", to=6),
        node("Shape", "mask", "shape", start=1),
        node("Cast", "shape", "total", to=6),
        node("MatMul", "x w", "qkv"),
        node(
            NAME,
            "qkv _ _ k v seqlens total cos sin",
            OUTPUTS,
            domain="com.microsoft",
            do_rotary=1,
            **HEADS,
        ),
    ]
    cache = floats(1, 2, 0, 16)
    feed = {"x": floats(1, 1, 64), "mask": np.ones((1, 1), np.int64), "k": cache, "v": cache}
    constants = {"axis": np.array([1]), "w": floats(64, 128) / 8, **ROTARY}
    return model_of(nodes, feed, OUTPUTS, constants, shape_info="dynamic")


@pytest.mark.parametrize("step", ["prompt", "ragged tokens", "ragged tokens in a buffer", "chunk"])
def test_a_decoder_is_one_native_region(step):
    count, past, total, lengths = STEPS[step]
    mask = (np.arange(total) < np.array(lengths)[:, None]).astype(np.int64)
    cache = floats(len(lengths), 2, past, 16)
    feed = {"x": floats(len(lengths), count, 64), "mask": mask, "k": cache, "v": -cache}
    program = load(model := decoder())
    assert [region.reason for region in program.explain(inputs=feed).regions] == [None]
    want = onnxruntime_session(model).run(None, feed)
    assert_same(list(program.run_sync(feed).values()), want, 1e-4)


@pytest.mark.parametrize("emits", [False, True])
def test_a_loop_appends_to_the_cache_in_place(monkeypatch, emits):
    """A loop that emits is planned as clusters, and otherwise as a whole function."""
    program, empty, steps = load(decoder()), floats(1, 2, 0, 16), 15

    def step(state):
        count, x, keys, values = state
        mask = np.ones((1, keys.shape[2] + 1), np.int64, like=x)
        y, keys, values = program(x, mask, keys, values).values()
        if emits and not isinstance(y, np.ndarray):
            mlrt.emit(y)
        return count + 1, y, keys, values

    def generate(x, limit):
        return mlrt.while_loop(lambda state: state[0] < limit, step, (0, x, empty, empty))[1:]

    want = state = (0, floats(1, 1, 64), empty, empty)
    for _ in range(steps):
        want = step(want)
    in_place, lengthen = [], growth.lengthen

    def spy(prefix, shape):
        longer = lengthen(prefix, shape)
        in_place.append(np.shares_memory(prefix, longer))
        return longer

    monkeypatch.setattr(growth, "lengthen", spy)
    assert_same(mlrt.function(generate)(state[1], np.int64(steps)), want[1:], 1e-4)
    assert sum(in_place) > steps  # There are two caches, and a store is copied when it doubles.


def test_a_saved_model_gives_the_same_results(tmp_path):
    model, feed = single(NAME, inputs_of(*STEPS["ragged tokens"]), OUTPUTS, **HEADS)
    load(model).save(path := tmp_path / "model.mlrt")
    want = onnxruntime_session(model).run(None, feed)
    assert_same(list(mlrt.load(path).run_sync(feed).values()), want, 1e-4)
