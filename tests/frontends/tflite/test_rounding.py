"""Operators whose integer results depend on the last bits of a scale or a position.

Round scales put many results on a rounding tie, where those bits decide. Random scales rarely do.
"""

import numpy as np
import pytest

from mlrt.frontends.tflite import affine_sum
from tests.frontends.tflite.cases import quantize_weights
from tests.frontends.tflite.model_builder import Model, compare

I8, U8, I16, F32 = np.int8, np.uint8, np.int16, np.float32


def round_scales(count, per_case):
    return np.random.default_rng(0).integers(1, 30, (count, per_case)) / 100


def all_integers(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(
    "name", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"]
)
def test_convolution_and_fully_connected(name, dtype, tmp_path):
    x, graph, results = all_integers(dtype).reshape(1, 16, 16, 1), Model().graph(), []
    shape = {"DEPTHWISE_CONV_2D": (1, 1, 1, 16), "FULLY_CONNECTED": (16, 1)}.get(
        name, (16, 1, 1, 1)
    )
    options = {"stride_h": 1, "stride_w": 1} if "CONV" in name else {}
    scales = round_scales(40, 3)
    for source, weight, target in scales:
        x_tensor = graph.input(dtype, x.shape, (source, 100))
        w = graph.constant(np.arange(1, 17, dtype=dtype).reshape(shape), (weight, 0))
        bias = graph.constant(np.arange(16, dtype=np.int32), (source * weight, 0))
        transposed = name == "TRANSPOSE_CONV"
        operands = [graph.constant([1, 16, 16, 16]), w, x_tensor] if transposed else [x_tensor, w]
        results.append(graph.op(name, *operands, bias, dtype=dtype, scheme=(target, 90), **options))
    compare(graph.returns(*results), tmp_path, *[x] * len(scales))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("ABS", I16, {}),
        ("RELU", I16, {}),
        ("RELU6", I8, {}),
        ("RELU_N1_TO_1", U8, {}),
        ("LEAKY_RELU", I8, {"alpha": 0.1}),
        ("QUANTIZE", U8, {}),
        ("HARD_SWISH", I8, {}),
        ("CONCATENATION", U8, {}),
    ],
)
def test_rescaling(name, dtype, options, tmp_path):
    x, graph, results, scales = all_integers(dtype), Model().graph(), [], round_scales(60, 2)
    zeros = (0, 0) if dtype == I16 else (30, 70)
    for source, target in (zip(pair, zeros, strict=True) for pair in scales):
        x_tensor = graph.input(dtype, x.shape, source)
        results.append(graph.op(name, x_tensor, dtype=dtype, scheme=target, **options))
    compare(graph.returns(*results), tmp_path, *[x] * len(scales))


@pytest.mark.parametrize(("name", "dtype", "activation"), [("ADD", I8, 1), ("SUB", U8, 0)])
def test_sums_of_every_pair_of_bytes(name, dtype, activation, tmp_path, monkeypatch):
    found, find = [], affine_sum.find
    monkeypatch.setattr(affine_sum, "find", lambda *args: found.append(find(*args)) or found[-1])
    x, graph, results, rng = all_integers(dtype), Model().graph(), [], np.random.default_rng(0)
    pair = [np.ascontiguousarray(side) for side in np.meshgrid(x, x)]
    scales = [*round_scales(8, 3), *rng.uniform(0.01, 0.3, (8, 3)), (0.3, 1e-5, 0.002)]
    for triple in scales:
        *sources, target = zip(triple, rng.choice(x, 3).tolist(), strict=True)
        operands = [graph.input(dtype, (256, 256), source) for source in sources]
        options = {"dtype": dtype, "scheme": target, "fused_activation_function": activation}
        results.append(graph.op(name, *operands, **options))
    compare(graph.returns(*results), tmp_path, *pair * len(scales))
    assert any(found) and not all(found)  # Both formulas were used.


def test_prelu(tmp_path):
    x, graph = all_integers(I16), Model().graph()
    operands = graph.input(I16, x.shape, (0.0013, 0)), graph.constant(I8([77]), (0.0031, 0))
    compare(graph.returns(graph.op("PRELU", *operands, dtype=I16, scheme=(0.0017, 0))), tmp_path, x)


@pytest.mark.parametrize(("source", "target"), [(0.08, 0.04), (0.32, 0.02), (0.04, 0.08)])
def test_rsqrt(source, target, tmp_path):
    x, graph = all_integers(I8), Model().graph()
    y = graph.op("RSQRT", graph.input(I8, x.shape, (source, -128)), dtype=I8, scheme=(target, -128))
    compare(graph.returns(y), tmp_path, x)


@pytest.mark.parametrize("scale", [0.00021, 0.00047, 0.0009])
def test_softmax_with_a_beta(scale, tmp_path):
    x, graph = np.random.default_rng(0).choice(all_integers(I16), (20_000, 4)), Model().graph()
    x_tensor = graph.input(I16, x.shape, (scale, 0))
    y = graph.op("SOFTMAX", x_tensor, dtype=I16, scheme=(2**-15, 0), beta=0.4)
    compare(graph.returns(y), tmp_path, x)


@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize("name", ["EQUAL", "LESS", "GREATER_EQUAL"])
def test_comparisons_of_different_scales(name, dtype, tmp_path):
    a, b, graph = all_integers(dtype)[:, None], all_integers(dtype), Model().graph()
    operands = graph.input(dtype, a.shape, (0.013, 9)), graph.input(dtype, b.shape, (0.002, 100))
    compare(graph.returns(graph.op(name, *operands, dtype=bool)), tmp_path, a, b)


def test_fake_quant_on_ties(tmp_path):
    x, graph = F32((np.arange(-80, 190) + 0.5) * F32(4.4 / 255)), Model().graph()
    y = graph.op("FAKE_QUANT", graph.input(F32, x.shape), min=-1.3, max=3.1, num_bits=8)
    compare(graph.returns(y), tmp_path, x)


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("corners", [False, True])
def test_nearest_resize(corners, centres, tmp_path):
    x, graph = np.arange(14 * 62, dtype=F32).reshape(1, 14, 62, 1), Model().graph()
    x_tensor = graph.input(F32, x.shape)
    options = {"align_corners": corners, "half_pixel_centers": centres}
    sizes = [graph.constant([rows, 7 * rows - 6]) for rows in range(1, 30)]
    results = [graph.op("RESIZE_NEAREST_NEIGHBOR", x_tensor, size, **options) for size in sizes]
    compare(graph.returns(*results), tmp_path, x)


def test_svdf(tmp_path):
    rng, graph, results, scales = np.random.default_rng(0), Model().graph(), [], round_scales(40, 5)
    x = rng.choice(all_integers(I8), (200, 4))
    for source, feature, time, state, target in scales / [1, 1, 10, 50, 1]:
        operands = [
            graph.input(I8, x.shape, (source, 3)),
            graph.constant(rng.integers(-9, 9, (64, 4), I8), (feature, 0)),
            graph.constant(rng.integers(-99, 99, (64, 2), I16), (time, 0)),
            graph.constant(np.zeros(64, np.int32), (state * time, 0)),
            graph.tensor(I16, [200, 128], (state, 0), is_variable=True),
        ]
        options = {"rank": 1, "fused_activation_function": 1}
        results.append(graph.op("SVDF", *operands, dtype=I8, scheme=(target, 0), **options))
    compare(graph.returns(*results), tmp_path, *[x] * len(scales))


@pytest.mark.parametrize("projected", [False, True])
def test_an_lstm_is_exact_over_many_cells(projected, tmp_path):
    """Rounding a product twice instead of once changes about one result in 2**16."""
    rng, graph, batch, cells = np.random.default_rng(0), Model().graph(), 1000, 64
    x, hidden = rng.choice(all_integers(I8), (batch, 40, cells)), (0.0071, 0)

    def weights():
        return graph.constant(*quantize_weights(rng.normal(0, 0.1, (cells, cells)), I8))

    def bias():
        return graph.constant(rng.integers(-999, 999, cells, np.int32), (1e-4, 0))

    operands = [graph.input(I8, x.shape, (0.021, 3)), *(weights() for _ in range(8)), -1, -1, -1]
    operands += [*(bias() for _ in range(4)), *([weights(), bias()] if projected else [-1, -1])]
    for dtype, scheme in ((I8, hidden), (I16, (2**-11, 0))):
        operands.append(graph.tensor(dtype, [batch, cells], scheme, is_variable=True))
    intermediates = [*(graph.tensor(shape=[0]) for _ in range(4)), graph.tensor(I8, [0], hidden)]
    options = {"intermediates": intermediates, "fused_activation_function": 4, "scheme": hidden}
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, *[-1] * 4, dtype=I8, **options)
    compare(graph.returns(y), tmp_path, x)
