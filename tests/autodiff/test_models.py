"""Gradients of imported models, by their inputs and by their weights."""

import numpy as np
import onnx
import pytest

import mlrt
from tests.helpers import floats

MODEL = """
<ir_version: 9, opset_import: ["" : 19]>
model (float[n, 2] x) => (float y)
<float[2, 2] "layer.w" = {1, 2, 3, 4}, float[2] "layer.b" = {0, 0}, float[2] other = {0, 0},
 float[2] scales = {1, 2}, float gain = {3}>
{
  h = Gemm <transB = 1> (x, "layer.w", "layer.b")
  k = Add(h, other)
  wide = Resize(k, , scales)
  square = Mul(wide, wide)
  total = ReduceSum <keepdims = 0> (square)
  y = Mul(total, gain)
}"""
X, W = floats(3, 2), np.float32([[1, 2], [3, 4]])


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_gradient_of_a_program_serves_every_size_and_saves(path, tmp_path):
    gradient = mlrt.grad(mlrt.load(path), "x")
    gradient.save(tmp_path / "saliency.mlrt")
    for x in (X, X[:1]):
        np.testing.assert_allclose(gradient(x=x), 12 * x @ W.T @ W, 1e-5)
        np.testing.assert_array_equal(
            mlrt.load(tmp_path / "saliency.mlrt")(x=x)["output_0"], gradient(x)
        )
    assert gradient.cached_traces == 1


def test_weights_become_variables_of_their_own_and_stay_so_when_saved(path, tmp_path):
    mlrt.load(path, trainable=True).save(tmp_path / "model.mlrt")
    model = mlrt.load(tmp_path / "model.mlrt")
    assert set(model.variables) == {"layer.w", "layer.b", "other"}
    gradient = mlrt.grad(lambda weights, x: model(x)["y"])
    gradients = gradient(model.variables, X)
    np.testing.assert_allclose(gradients["layer.w"], 12 * W @ X.T @ X, 1e-5)
    np.testing.assert_allclose(gradients["layer.b"], 12 * (X @ W.T).sum(0), 1e-5)
    model.variables["layer.w"].assign(2 * W)
    np.testing.assert_allclose(gradient(model.variables, X)["other"], 2 * gradients["other"], 1e-5)
    assert gradient.cached_traces == 1


def test_weights_are_chosen_by_name(path, tmp_path):
    assert set(mlrt.load(path, trainable=["layer.*", "gain"]).variables) == {
        "layer.w",
        "layer.b",
        "gain",
    }
    with pytest.raises(mlrt.InputError, match="no float weight is named 'head.*'.* 'layer.w'"):
        mlrt.load(path, trainable="head.*")
    mlrt.load(path).save(tmp_path / "model.mlrt")
    with pytest.raises(mlrt.ProgramError, match="compiling has folded its weights"):
        mlrt.load(tmp_path / "model.mlrt", trainable=True)


@pytest.mark.parametrize(
    ("name", "shape"), [("mnist.onnx", (1, 1, 28, 28)), ("hello_world_f32.tflite", (1, 1))]
)
def test_a_step_down_a_real_models_gradient_does_as_it_says(models, name, shape):
    model, x = mlrt.load(models / name, trainable=True), np.abs(floats(*shape))
    loss = mlrt.value_and_grad(lambda weights, x: np.sum(next(iter(model(x).values())) ** 2))
    before, gradients = loss(model.variables, x)
    step = 0.002 * before / sum(np.sum(g * g) for g in gradients.values())
    for key, variable in model.variables.items():
        variable.assign_sub(step * gradients[key])
    assert 1 - loss(model.variables, x)[0] / before == pytest.approx(0.002, rel=0.05)


BRANCHING = """
<ir_version: 9, opset_import: ["" : 19]>
model (float[1, 2] x, bool flat) => (float y)
{
  w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
  either = If(flat) <
    then_branch = a () => (float[] z) <float[2] v = {1, 1}> { r = Squeeze(x)  z = Mul(r, v) },
    else_branch = b () => (float[] z) { z = Identity(x) }>
  h = MatMul(either, w)
  both = Concat <axis = -1> (h, either)
  smooth = Softplus(both)
  elu = Elu(both)
  sum = Add(smooth, elu)
  y = ReduceSum <keepdims = 0> (sum)
}"""


@pytest.mark.parametrize("flat", [True, False])
def test_unknown_ranks_inner_weights_and_activations_at_their_edges(tmp_path, flat):
    onnx.save(onnx.parser.parse_model(BRANCHING), tmp_path / "model.onnx")
    model = mlrt.load(tmp_path / "model.onnx", trainable=True)
    gradient = mlrt.grad(lambda weights, x: model(x, np.bool_(flat))["y"], (0, 1))
    gradients, by_x = gradient(model.variables, np.float32([[0, 200]]))
    np.testing.assert_allclose(by_x, [[2 * 3 + 1.5, 2 * 7 + 2]])
    np.testing.assert_allclose(gradients["w"], [[0, 0], [400, 400]])
    np.testing.assert_allclose(gradients["v"], [0, 200 * 16 * flat])
