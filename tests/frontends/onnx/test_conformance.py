"""ONNX's own conformance cases for single nodes, and the rest of `mlrt.backend`."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import mlrt
import mlrt.backend
from mlrt.frontends.onnx.registry import NEWEST_OPSET
from tests.frontends.onnx.builders import model_of, node

# The domains that mlrt does not support.
REFUSED = {"ai.onnx.preview.training"}
# Patterns for the cases where mlrt gives another result on purpose, with the reasons.
DIFFERENT = {
    "bernoulli": "its expected output comes from one random generator",
    "logsoftmax_small_log_probability.*_expanded(_ver18)?$": "ONNX's reference fails it too",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it takes what ceil_mode adds for padding, which PyTorch and onnxruntime do not"
    ),
}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def check(case):
    prepared = mlrt.backend.prepare(case.model)
    for inputs, wanted in case.data_sets:
        compare(prepared.run(arrays(inputs)), arrays(wanted), case)


def compare(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list | tuple)
        for pair in zip(got, want, strict=True):
            compare(*pair, case)
    else:
        want = np.asarray(want)
        want = want.astype(object) if want.dtype.kind == "U" else want
        Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)


def test_node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Many overflow or divide by zero on purpose.
        cases = load_model_tests(kind="node")
    failures, passed = {}, 0
    for case in cases:
        if any(re.search(pattern, case.name) for pattern in DIFFERENT):
            continue
        if any(entry.version > NEWEST_OPSET for entry in case.model.opset_import):
            continue
        if domains := REFUSED & {entry.domain for entry in case.model.graph.node}:
            with pytest.raises(mlrt.ProgramError, match=f"unsupported.*{min(domains)}"):
                check(case)
            continue
        try:
            check(case)
            passed += 1
        except (AssertionError, mlrt.Error) as error:
            failures[case.name] = str(error)
    assert failures == {}
    assert passed > 0.95 * len(cases)


def test_outputs_are_found_by_position_and_by_name():
    x = np.float32([-1, 2])
    model = model_of([node("Relu", "x", "a"), node("Neg", "x", "b")], {"x": x}, "a b")
    for inputs in (x, [x], {"x": x}):
        outputs = mlrt.backend.run_model(model, inputs)
        assert [outputs[0].tolist(), outputs["b"].tolist()] == [[0, 2], [1, -2]]


def test_run_node_follows_the_opset():
    softmax, x = node("Softmax", "x"), np.zeros((1, 2, 2), "f4")
    assert mlrt.backend.run_node(softmax, [x])[0].max() == 0.5
    assert mlrt.backend.run_node(softmax, [x], opset_version=11)[0].max() == 0.25


def test_run_node_takes_one_array_whole():
    assert mlrt.backend.run_node(node("Relu", "x"), np.float32([[1, -2]]))[0].tolist() == [[1, 0]]


def test_devices_and_compatibility():
    plain, custom = (model_of([node(name, "x")], {"x": 1.0}) for name in ("Relu", "Mystery"))
    assert mlrt.backend.is_compatible(plain)
    assert not mlrt.backend.is_compatible(custom)
    with pytest.raises(TypeError, match="takes a ModelProto, not str"):
        mlrt.backend.is_compatible("model.onnx")
    assert not mlrt.backend.supports_device("CUDA")
    with pytest.raises(mlrt.ProgramError, match="CPU"):
        mlrt.backend.prepare(plain, "CUDA")
