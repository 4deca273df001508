"""`mlrt.nn`, eager and traced, against its definitions written plainly in float64."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import mlrt
from mlrt import nn
from tests.helpers import floats

erf = np.vectorize(math.erf, otypes=[float])
W, V, ROW = floats(4, 3, 3, 2, seed=1), floats(5, 6, seed=2), floats(6, seed=3)
CHANNELS = np.float32([0.5, 1, 2])
COLUMN = CHANNELS[:, None, None]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def windows(x, size, stride, pad=0, fill=0):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::stride, ::stride]


def conv_transpose(x, weight, stride):
    height, width = (n * stride for n in x.shape[2:])
    result = np.zeros((len(x), weight.shape[1], height - stride + 3, width - stride + 2))
    for i, j in itertools.product(range(3), range(2)):
        part = result[:, :, i : i + height : stride, j : j + width : stride]
        part += np.einsum("nchw,co->nohw", x, weight[:, :, i, j])
    return result


def resized(x, width):
    positions = (np.arange(width) + 0.5) * x.shape[-1] / width - 0.5
    return np.apply_along_axis(lambda row: np.interp(positions, range(len(row)), row), -1, x)


def attention(x):
    allowed = np.tri(4, dtype=bool) & [True, False, True, True]
    return softmax(np.where(allowed, x @ x.mT / math.sqrt(6), -np.inf)) @ x


# Each takes an array of shape (batch, 3, 4, 6).
CASES = {
    "relu": (nn.relu, lambda x: x * (x > 0)),
    "relu6": (lambda x: nn.relu6(x * 4), lambda x: np.clip(x * 4, 0, 6)),
    "leaky_relu": (nn.leaky_relu, lambda x: np.maximum(x, x / 100)),
    "elu": (lambda x: nn.elu(x, 2), lambda x: np.where(x > 0, x, 2 * (np.exp(x) - 1))),
    "selu": (
        nn.selu,
        lambda x: 1.0507009873555 * np.where(x > 0, x, 1.6732632423544 * np.expm1(x)),
    ),
    "erf": (nn.erf, erf),
    "gelu": (nn.gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    "gelu tanh": (
        lambda x: nn.gelu(x, "tanh"),
        lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "sigmoid": (nn.sigmoid, sigmoid),
    "silu": (nn.silu, lambda x: x * sigmoid(x)),
    "softplus": (nn.softplus, lambda x: np.logaddexp(x, 0)),
    "log_sigmoid": (nn.log_sigmoid, lambda x: np.log(sigmoid(x))),
    "mish": (nn.mish, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "softsign": (nn.softsign, lambda x: x / (1 + abs(x))),
    "hard_sigmoid": (nn.hard_sigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "hard_swish": (nn.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "glu": (nn.glu, lambda x: x[..., :3] * sigmoid(x[..., 3:])),
    "softmax": (lambda x: nn.softmax(x, 1), lambda x: softmax(x, 1)),
    "log_softmax": (nn.log_softmax, lambda x: np.log(softmax(x))),
    "logsumexp": (lambda x: nn.logsumexp(x, (1, 3)), lambda x: np.log(np.exp(x).sum((1, 3)))),
    "normalize": (nn.normalize, lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    "layer_norm": (
        lambda x: nn.layer_norm(x, ROW, V[0], axis=2),
        lambda x: standardised(x, (2, 3)) * ROW + V[0],
    ),
    "rms_norm": (
        lambda x: nn.rms_norm(x, ROW),
        lambda x: x * ROW / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
    ),
    "batch_norm": (
        lambda x: nn.batch_norm(x, -CHANNELS, CHANNELS * 2, CHANNELS, CHANNELS + 1),
        lambda x: (x + COLUMN) / np.sqrt(COLUMN.astype(float) * 2 + 1e-5) * COLUMN + COLUMN + 1,
    ),
    "group_norm": (
        lambda x: nn.group_norm(x, 3, CHANNELS),
        lambda x: standardised(x, (2, 3)) * COLUMN,
    ),
    "linear": (lambda x: nn.linear(x, V, V[:, 0]), lambda x: x @ V.T + V[:, 0]),
    "embedding": (
        lambda x: nn.embedding(x.argmax(2), V).astype(x.dtype),
        lambda x: V[x.argmax(2)],
    ),
    "one_hot": (
        lambda x: nn.one_hot(x.argmax(3), 5, x.dtype),
        lambda x: np.eye(6, 5)[x.argmax(3)],
    ),
    "top_k": (
        lambda x: np.concatenate([y.astype(x.dtype) for y in nn.top_k(x, 2, 2)], 2),
        lambda x: np.concatenate(
            [-np.sort(-x, 2)[:, :, :2], np.argsort(-x, 2, stable=True)[:, :, :2]], 2
        ),
    ),
    "attention": (lambda x: nn.attention(x, x, x, np.arange(4) != 1, causal=True), attention),
    "conv": (
        lambda x: nn.conv(x, W, ROW[:4], stride=2, padding=1),
        lambda x: np.einsum("nchwij,ocij->nohw", windows(x, (3, 2), 2, 1), W) + ROW[:4, None, None],
    ),
    "conv_transpose": (
        lambda x: nn.conv_transpose(x, W[:3], stride=2),
        lambda x: conv_transpose(x, W[:3], 2),
    ),
    "max_pool": (
        lambda x: nn.max_pool(x, 3, 2, 1),
        lambda x: windows(x, (3, 3), 2, 1, -np.inf).max((4, 5)),
    ),
    "average_pool": (
        lambda x: nn.average_pool(x, 3, 1, "same"),
        lambda x: np.nanmean(windows(x, (3, 3), 1, 1, np.nan), (4, 5)),
    ),
    "resize": (lambda x: nn.resize(x, (4, 9)), lambda x: resized(x, 9)),
}


def test_every_function_has_a_case():
    assert {name.split()[0] for name in CASES} == set(nn.__all__)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_eager_and_traced_follow_the_definition(name, dtype):
    function, definition = CASES[name]
    program = mlrt.trace(function, mlrt.TensorSpec(("batch", 3, 4, 6), dtype))
    tolerance = {"float32": 2e-5, "float64": 1e-11, "bfloat16": 1e-2}[dtype]
    for batch in (2, 0, 300) if name != "resize" else (2,):  # The last runs as native code.
        x = (floats(batch, 3, 4, 6) * 2).astype(dtype)
        want = definition(x.astype(float))
        for got in (function(x), program.run_sync(x)["output_0"]):
            assert (got.dtype, got.shape) == (x.dtype, want.shape)
            np.testing.assert_allclose(got.astype(float), want, tolerance, tolerance)


@pytest.mark.parametrize("size", [1, 9000])
@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (nn.sigmoid, [0, 0, 1, 1]),
        (nn.softplus, [0, 0, 1e4, np.inf]),
        (nn.log_sigmoid, [-np.inf, -1e4, 0, 0]),
        (nn.elu, [-1, -1, 1e4, np.inf]),
        (lambda x: nn.log_softmax(x[:, :3]), [-np.inf, -2e4, 0]),
        (lambda x: nn.logsumexp(x[..., None], -1), [-np.inf, -1e4, 1e4, np.inf]),
    ],
)
def test_nothing_overflows_on_the_way(function, wanted, size):
    x = np.tile(np.float32([-np.inf, -1e4, 1e4, np.inf]), (size, 1))
    for got in (function(x), mlrt.trace(function, x).run_sync(x)["output_0"]):
        assert got[-1].tolist() == wanted


def test_every_argument_can_be_given_by_name():
    def by_name(x):
        return nn.attention(value=x, key=x, query=x, causal=True)

    x = floats(4, 6)
    for got in (by_name(x), mlrt.function(by_name)(x)):
        np.testing.assert_allclose(got, nn.attention(x, x, x, causal=True), atol=1e-6)


@pytest.mark.parametrize("sizes", [np.array([2, 3]), (np.int64(2), np.int32(3))])
def test_sizes_can_be_numpy_integers(sizes):
    x = floats(1, 3, 4, 6)
    for function in (nn.resize, nn.max_pool):
        np.testing.assert_array_equal(function(x, sizes), function(x, (2, 3)))
    np.testing.assert_allclose(mlrt.function(nn.resize)(x, sizes), nn.resize(x, (2, 3)), atol=1e-6)


@pytest.mark.parametrize(("function", "curvature"), [(nn.softplus, 0.25), (nn.log_sigmoid, -0.25)])
def test_logistic_losses_have_their_derivatives_at_zero(function, curvature):
    assert mlrt.grad(function)(0.0) == 0.5
    assert mlrt.grad(mlrt.grad(function))(0.0) == curvature


def test_integers_become_float64_and_small_floats_stay():
    assert nn.sigmoid([0, 1]).dtype == np.float64
    assert nn.softmax(np.ones(2, ml_dtypes.float8_e4m3fn)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.gelu(x, "fast"), '"none" or "tanh"'),
        (lambda x: nn.conv(x, W[:, :2]), "3 input channels"),
        (lambda x: nn.max_pool(x, 2, padding="full"), '"same", "valid"'),
        (lambda x: nn.group_norm(x, 2), "3 channels do not divide"),
        (lambda x: nn.softmax(x * 1j), "needs real numbers"),
        (lambda x: nn.top_k(x, 7), "7"),
        (lambda x: nn.resize(x[0, 0], 2), "at least 3 dimensions, got 2"),
        (lambda x: nn.max_pool(x[0, 0], 2), "at least 3 dimensions, got 2"),
        (lambda x: nn.batch_norm(x[0, 0, 0], 0, 1), "at least 2 dimensions, got 1"),
        (lambda x: nn.group_norm(x, 0), "do not divide into 0 groups"),
        (lambda x: nn.layer_norm(x, (6,)), "takes factors, not the shape"),
        (lambda x: nn.linear(x, V.T[:, :2]), "its last size must be 6"),
        (lambda x: nn.one_hot(x.argmax(), 2.5), "integer"),
        (lambda x: nn.one_hot(x.argmax(), -1), "zero or more"),
    ],
)
def test_mistakes_are_named(function, message):
    x = floats(1, 3, 4, 6)
    with pytest.raises(mlrt.InputError, match=message):
        function(x)
    with pytest.raises(mlrt.TraceError, match=f"test_nn.py.*{message}"):
        mlrt.trace(function, x)
