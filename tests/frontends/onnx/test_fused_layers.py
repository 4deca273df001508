"""onnxruntime's fused activations, products and layer norms, against onnxruntime."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import mlrt
from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.frontends.onnx.contrib_builders import check, floats, ints, ours, single, theirs
from tests.helpers import assert_same

X, BIAS = floats(2, 3, 8), floats(8)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_gelu(name, inputs, attributes):
    check(name, inputs, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
@pytest.mark.parametrize("residual", [None, floats(1, 6, 3, 3)])
def test_conv(activation, parameters, residual):
    inputs = [floats(1, 4, 5, 5), floats(6, 2, 3, 3), floats(6), residual]
    window = {"group": 2, "pads": [1] * 4, "strides": [2, 2]}
    check("FusedConv", inputs, activation=activation, activation_params=parameters, **window)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, "") for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, "alpha") for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", "alpha gamma"),
    ],
)
def test_gemm(activation, parameters):
    attributes = {
        f"activation_{name}": len(name) ** -0.5 + at for at, name in enumerate(parameters.split())
    }
    attributes |= {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
    check("FusedGemm", [floats(3, 5), floats(8, 5), BIAS], **attributes)


@pytest.mark.parametrize("flags", range(16))
def test_matmul_with_every_transpose(flags):
    names = "transA", "transB", "transBatchA", "transBatchB"
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    inputs = [floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1)]
    check("FusedMatMul", inputs, alpha=0.5, **attributes)


def test_transposing_a_vector_changes_nothing():
    check("FusedMatMul", [floats(4), floats(5, 4)], transA=1, transB=1)
    a, b = floats(4, 5), floats(4)  # onnxruntime multiplies these wrongly.
    assert_same(ours("TransposeMatMul", [a, b], transA=1, transB=1), [a.T @ b], 1e-5)


@pytest.mark.parametrize(("axis", "scale"), [(-1, BIAS), (1, floats(3, 8)), (-2, floats(3, 8))])
def test_simplified_layer_norm(axis, scale):
    check(
        "SimplifiedLayerNormalization", [X, scale], "y inverse", domain="", axis=axis, epsilon=0.1
    )


def test_simplified_layer_norm_takes_the_dtype_of_its_scale():
    (y,) = ours("SimplifiedLayerNormalization", [X, BIAS.astype(np.float16)], domain="")
    (want,) = theirs("SimplifiedLayerNormalization", [X, BIAS], domain="")
    assert_same([y], [want.astype(np.float16)], 2e-3)


@pytest.mark.parametrize("skip", [floats(2, 3, 8, seed=1), floats(1, 3, 8), floats(3, 8)])
@pytest.mark.parametrize("outputs", ["y", "y _ _ sum", "y mean inverse sum"])
def test_skip_layer_norm(skip, outputs):
    gamma, beta = floats(8, seed=1), floats(8, seed=2)
    check("SkipLayerNormalization", [X, skip, gamma, beta, BIAS], outputs, epsilon=0.1)
    check("SkipLayerNormalization", [X, skip, gamma], outputs)
    check("SkipSimplifiedLayerNormalization", [X, skip, gamma, BIAS], outputs, epsilon=0.1)


def test_a_float16_residual_does_not_overflow_in_its_square():
    inputs = [x.astype(np.float16) for x in (X * 1000, X, BIAS)]
    check("SkipSimplifiedLayerNormalization", inputs, "y _ _ sum", tolerance=2e-3)


IDS, SEGMENTS, MASK = (
    ints([3, 9, 0], [1, 1, 5]),
    ints([0, 1, 1], [1, 0, 0]),
    ints([1, 1, 0], [1, 0, 0]),
)
TABLES = [floats(10, 8), floats(6, 8), floats(2, 8), BIAS, floats(8, seed=1)]


@pytest.mark.parametrize("mask", [None, MASK, ints([0, 1, 1], [1, 0, 1])])
@pytest.mark.parametrize("positions", [None, ints([5, 0, 2]), ints([5, 0, 2], [1, 1, 4])])
def test_embed_layer_norm(mask, positions):
    inputs = [IDS, SEGMENTS, *TABLES, mask, positions]
    check("EmbedLayerNormalization", inputs, "y index sum", constants=range(2, 7))


def test_embed_layer_norm_without_segments():
    inputs = [IDS, None, *TABLES[:2], None, *TABLES[3:]]
    check("EmbedLayerNormalization", inputs, constants=range(2, 7), mask_index_type=0, epsilon=0.1)


def test_a_sequence_longer_than_the_table_of_positions_fails():
    with pytest.raises(mlrt.Error, match="out of"):
        ours("EmbedLayerNormalization", [ints([0] * 7), ints([0] * 7), *TABLES])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embed_layer_norm(dtype, has_segments):
    codes = [(x * 30).astype(np.int8).view(dtype) for x in TABLES]
    scales = [np.float32(0.01 * n) for n in range(1, 6)]
    zeros = [dtype(n) for n in range(5)]
    if not has_segments:
        codes[2] = scales[2] = zeros[2] = None
    inputs = [IDS, SEGMENTS if has_segments else None, *codes, MASK, *scales, *zeros]
    check("QEmbedLayerNormalization", inputs, "y index", constants=[*range(2, 7), *range(8, 18)])


def test_the_domain_needs_no_import():
    model, feed = single("Gelu", [X])
    del model.opset_import[-1]
    assert_same([load(model).run_sync(feed)["y"]], theirs("Gelu", [X]), 1e-5)


def save_optimized(path, level):
    nodes = [node("Conv", "x w", "c"), node("Relu", "c")]
    feed = {"x": floats(1, 16, 8, 8)}
    model = model_of(nodes, feed, "y", {"w": floats(16, 16, 3, 3)})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    return feed, onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def test_what_onnxruntime_saves_at_its_extended_level_loads(tmp_path):
    feed, want = save_optimized(path := tmp_path / "model.onnx", "ORT_ENABLE_EXTENDED")
    assert b"FusedConv" in path.read_bytes()
    assert_same(list(mlrt.load(path).run_sync(feed).values()), want, 1e-4)


def test_a_real_model_with_fused_convolutions(tmp_path):
    path = Path(os.environ.get("MLRT_TEST_ZOO", "")) / "openseeface_det.onnx"
    if not path.exists():
        pytest.skip("MLRT_TEST_ZOO does not name a folder with openseeface_det.onnx")
    mlrt.load(path).save(tmp_path / "saved.mlrt")
    program = mlrt.load(tmp_path / "saved.mlrt")
    feed = dict.fromkeys(program.inputs, floats(1, 3, 224, 224))
    want = onnxruntime_session(path).run(None, feed)
    for left, right in zip(program.run_sync(feed).values(), want, strict=True):
        np.testing.assert_allclose(left, right, 0, 1e-3 * np.ptp(right), strict=True)


@pytest.mark.parametrize(
    ("domain", "name", "advice"),
    [
        ("com.microsoft.nchwc", "Conv", "original .onnx file, or one saved at .*EXTENDED"),
        ("com.ms.internal.nhwc", "Conv", "layout for one machine"),
        ("com.microsoft", "NhwcMaxPool", "layout for one machine"),
        ("com.microsoft", "QLinearConv", "layout for one machine"),
        ("com.microsoft", "EPContext", "compiled for one accelerator"),
        ("com.microsoft", "WhisperBeamSearch", "load the decoder"),
        ("com.microsoft", "PackedAttention", "optimised for a GPU"),
    ],
)
def test_a_model_for_one_machine_is_refused_with_advice(domain, name, advice):
    model, _ = single(name, [X], domain=domain)
    model.opset_import.append(helper.make_opsetid(domain, 1))
    with pytest.raises(mlrt.ProgramError, match=rf"{domain}\.{name} \(1 node\); .*{advice}"):
        load(model)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("FusedGemm", [X[0], X[0]], {"transB": 1, "activation": "Swirl"}, "'swirl', not one of"),
        ("FusedConv", [X, X], {"activation": "Relu", "activation_params": [1.0]}, "0 parameters"),
        ("FusedConv", [X, X], {"colour": 1}, "colour"),
        ("FusedMatMul", [X[0], X[0]], {"transBatchA": 1}, "rank of at least 3"),
        ("EmbedLayerNormalization", [IDS, None, *TABLES], {}, "must be given together"),
        ("EmbedLayerNormalization", [IDS], {}, "are required"),
        (
            "MatMulNBits",
            [X, IDS, X],
            {"K": 8, "N": 1, "block_size": 16, "weight_prepacked": 1},
            "export for a CPU",
        ),
    ],
)
def test_refusals(name, inputs, attributes, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        ours(name, inputs, **attributes)
