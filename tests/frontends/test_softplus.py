"""The translation of Softplus, which the ONNX and SavedModel importers share."""

import numpy as np
from onnx import helper

import mlrt
from tests.frontends.onnx.builders import load, model_of


def test_values_and_two_derivatives_are_right_at_zero_and_far_from_it():
    x = np.float32([-200, -1, -0.0, 0, 1, 200])
    program = load(model_of([helper.make_node("Softplus", ["x"], ["y"])], {"x": x}))
    slope = mlrt.grad(lambda x: program(x)["y"].sum())
    sigmoid = 1 / (1 + np.exp(-x.astype(float)))
    curvature = mlrt.grad(lambda x: slope(x).sum())(x)
    np.testing.assert_allclose(program(x)["y"], np.logaddexp(0, x), atol=1e-6)
    np.testing.assert_allclose(slope(x), sigmoid, atol=1e-6)
    np.testing.assert_allclose(curvature, sigmoid * (1 - sigmoid), atol=1e-6)
