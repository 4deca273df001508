"""Norms have a gradient of 0 at a row of zeros, which does not affect the other rows' gradients."""

import math

import numpy as np
import onnx.parser
import pytest

import mlrt
from tests.frontends.onnx.builders import load

ORDERS = (None, 1, 2, 3, 1.5, 0.5, -1, math.inf)
# Each has a result for each row of a (rows, 2, 4) array.
NORMS = {
    **{f"order {p}": lambda x, p=p: np.linalg.norm(x, p, axis=-1) for p in ORDERS},
    "two axes": lambda x: np.linalg.vector_norm(x, axis=(1, 2), ord=4),
    "frobenius": np.linalg.matrix_norm,
    "squared": lambda x: np.linalg.norm(x, axis=1) ** 2,
    "complex": lambda x: np.linalg.norm(np.fft.fft(x), axis=-1),
    "std": lambda x: x.std(-1),
    "std of a constant": lambda x: (x + 2).std((1, 2), ddof=1),
    "nanstd": lambda x: np.nanstd(x, -1),
    "hypot": lambda x: np.hypot(x[:, 0], x[:, 1]),
    "hypot.reduce": lambda x: np.hypot.reduce(x, -1),
    "arctan2": lambda x: np.arctan2(x[:, 0], x[:, 1]),
}
MODELS = [
    "y = ReduceL2<axes=[2]>(x)",
    "y = LpPool<kernel_shape=[2]>(x)",
    "y = GlobalLpPool<p=3>(x)",
    "s = Mul(x, x) t = ReduceSum(s, last) y = Sqrt(t)",
    """m = ReduceMean<axes=[2]>(x) c = Sub(x, m) s = Mul(c, c) v = ReduceMean<axes=[2]>(s)
       n = Mul(v, four) u = Div(n, three) y = Sqrt(u)""",
    "s = Mul(x, x) m = ReduceMean<axes=[2]>(s) t = Mul(four, m) y = Sqrt(t)",
    "a = Abs(x) s = Pow(a, four) t = ReduceSum(s, last) y = Pow(t, quarter)",
]


def model(body):
    text = f"""<ir_version: 10, opset_import: ["" : 17]> g (double[n, 2, 4] x) => (double[] y)
        <int64[1] last = {{2}}, double three = {{3}}, double four = {{4}},
         double[1] quarter = {{0.25}}> {{ {body} }}"""
    program = load(onnx.parser.parse_model(text))
    return lambda x: program(x)["y"]


def input_with_zero_row(rows):
    x, direction = np.random.default_rng(0).standard_normal((2, rows, 2, 4))
    x[0] = 0
    return x, direction


def check_zero_row(f, rows):
    x, direction = input_with_zero_row(rows)
    gradient = mlrt.grad(lambda x: f(x).sum())(x)
    tangent = mlrt.jvp(f, (x,), (direction,))[1]
    assert not gradient[0].any()
    assert not tangent[0].any()
    run, step = mlrt.function(lambda x: f(x)), 1e-7 * direction
    slopes = (run(x + step) - run(x - step))[1:] / 2e-7
    np.testing.assert_allclose(tangent[1:], slopes, rtol=1e-4, atol=1e-5)
    assert np.vdot(gradient, direction) == pytest.approx(tangent.sum())


@pytest.mark.parametrize("name", NORMS)
def test_a_row_of_zeros(name):
    check_zero_row(NORMS[name], 3)


@pytest.mark.parametrize("name", ["order 2", "std"])
def test_a_row_of_zeros_in_native_code(name):
    check_zero_row(NORMS[name], 5000)


@pytest.mark.parametrize("body", MODELS)
def test_a_row_of_zeros_in_a_model(body):
    check_zero_row(model(body), 3)


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (lambda x: mlrt.nn.normalize(x, epsilon=0.25), 4),
        (model("r = ReduceL2<axes=[2]>(x) c = Max(r, quarter) y = Div(x, c)"), 4),
        (model("y = LpNormalization(x)"), 1),
        (model("y = MeanVarianceNormalization<axes=[2]>(x)"), 0),
    ],
)
def test_normalizing_a_row_of_zeros(f, slope):
    gradient = mlrt.grad(lambda x: f(x).sum())(input_with_zero_row(3)[0])
    np.testing.assert_allclose(gradient[0], slope)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_whole_array_of_zeros_has_finite_second_derivatives(dtype):
    x = np.zeros(5, dtype)
    slope, curvature = mlrt.jvp(mlrt.grad(lambda x: np.linalg.norm(x)), (x,), (x + 1,))
    assert slope.tolist() == curvature.tolist() == [0] * 5


def test_a_zero_element_under_order_one():
    gradient = mlrt.grad(lambda x: np.linalg.norm(x, 0.5))(np.array([0.0, 4.0, 4.0]))
    np.testing.assert_allclose(gradient, [0, 2, 2])


@pytest.mark.parametrize("f", [np.sqrt, model("t = ReduceSum(x, last) y = Sqrt(t)")])
def test_a_plain_root_is_still_infinitely_steep(f):
    assert np.isposinf(mlrt.grad(lambda x: f(x).sum())(np.zeros((1, 2, 4)))).all()


@pytest.mark.parametrize(("dtype", "tiny"), [("float16", 1e-3), ("float32", 1e-20)])
def test_the_gradient_of_an_angle_near_zero_does_not_overflow(dtype, tiny):
    x = np.array([tiny], dtype)
    gradient = mlrt.grad(lambda y: np.arctan2(y, x).sum())(x.copy())
    np.testing.assert_allclose(gradient, 0.5 / tiny, rtol=0.05)
