"""Subnormal constant weights, which are slow to multiply by."""

import numpy as np

import mlrt
from tests.helpers import floats

X = np.full((64, 96), 1e30, np.float32)


def product(weights):
    return mlrt.trace(lambda x: x @ weights, X)(X)["output_0"]


def test_a_dead_channel_counts_as_zero(native_plans):
    weights = floats(96, 480)
    weights[:, 7] = 1e-40
    got = product(weights)
    assert not got[:, 7].any()
    np.testing.assert_allclose(got, X @ weights, atol=1e26)


def test_weights_that_are_all_tiny_are_kept(native_plans):
    weights = np.full((96, 480), 1e-40, np.float32)
    np.testing.assert_allclose(product(weights), X @ weights, rtol=1e-4)
    assert native_plans


def test_a_batch_norms_dead_channel_gives_zeros(tmp_path):
    import onnx

    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[1, 2] x) => (float[1, 2] y) <float[2] mean = {0, 0}, float[2] variance = {1, 1}> {
        y = BatchNormalization <epsilon = 0.0> (x, tiny, tiny, mean, variance)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.5, 1e-40]), "tiny"))
    onnx.save(model, tmp_path / "model.onnx")
    assert mlrt.load(tmp_path / "model.onnx")(np.float32([[2, 2]]))["y"].tolist() == [[1.5, 0]]
