"""Models as onnxruntime's quantizer writes them, in each of its forms."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import mlrt
from mlrt_ops.core.dims import ceil_div
from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session, value_info
from tests.helpers import floats

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES = {"x": floats(2, 4, 9, 8)}
ROWS = {"x": floats(2, 5, 72)}


def weights(**shapes):
    return {name: floats(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())}


def with_inferred_shapes(model, y):
    model.graph.output[0].CopyFrom(value_info("y", y, "dynamic"))
    del model.opset_import[1]
    return onnx.shape_inference.infer_shapes(model)


def vision_model():
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1]),
        node("Relu", "c", "r"),
        node("Conv", "r d", "e", group=6, pads=[1, 1, 1, 1]),
        node("Sigmoid", "e", "s"),
        node("Mul", "e s", "m"),
        node("Add", "m r", "a"),
        node("LeakyRelu", "a", "l", alpha=0.2),
        node("Where", "mask l c", "h"),
        node("MaxPool", "h", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", "a", "q", kernel_shape=[3, 2], strides=[2, 2]),
        node("Concat", "p q", "j", axis=1),
        node("Resize", "j _ twice", "u"),
        node("GlobalAveragePool", "u", "g"),
        node("Flatten", "g", "f"),
        node("Gemm", "f v k", "o", transB=1),
        node("MatMul", "o z", "t"),
        node("Softmax", "t", "y"),
    ]
    initializers = weights(w=(6, 4, 3, 3), b=(6,), d=(6, 1, 3, 3), v=(7, 12), k=(7,), z=(7, 5))
    initializers |= {"mask": floats(9, 8) > 0, "twice": np.float32([1, 1, 2, 2])}
    return with_inferred_shapes(model_of(nodes, IMAGES, "y", initializers, opset=21), floats(2, 5))


def dense_model(width=72):
    nodes = [node("MatMul", "x w", "p"), node("Gather", "table ids", "e"), node("Add", "p e")]
    initializers = weights(w=(width, 96), table=(50, 96)) | {"ids": np.array([3, 49, 0, -1, 7])}
    return with_inferred_shapes(
        model_of(nodes, ROWS, "y", initializers, opset=21), floats(2, 5, 96)
    )


def check_file(path, feed, tolerance, *expected):
    """Check that a model uses the `expected` operators, and that mlrt agrees with onnxruntime.

    `tolerance` is relative to the range of the output.
    """
    used = {entry.op_type for entry in onnx.load(path).graph.node}
    assert used >= set(expected)
    mlrt.load(path).save(saved := path.with_suffix(".mlrt"))
    (got,), (want,) = (
        mlrt.load(saved).run_sync(feed).values(),
        onnxruntime_session(path).run(None, feed),
    )
    np.testing.assert_allclose(got, want, 0, tolerance * np.ptp(want), strict=True)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([IMAGES])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "activations", "weights", "options"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, {}),
        (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt4, {}),
        (QuantFormat.QDQ, QuantType.QUInt16, QuantType.QUInt8, {"UseQDQContribOps": True}),
        (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QUInt8, {}),
        (QuantFormat.QOperator, QuantType.QInt8, QuantType.QInt8, {}),
    ],
)
def test_static(form, activations, weights, options, per_channel, tmp_path):
    onnx.save(vision_model(), source := tmp_path / "source.onnx")
    options = {"ForceQuantizeNoInputCheck": True, **options}
    types = {"activation_type": activations, "weight_type": weights, "extra_options": options}
    path = tmp_path / "model.onnx"
    # Without a reduced range, some CPUs saturate onnxruntime's sums.
    attributes = {"per_channel": per_channel, "reduce_range": weights == QuantType.QInt8}
    quantization.quantize_static(source, path, Calibration(), form, **attributes, **types)
    names = "Conv MatMul Add Mul Sigmoid LeakyRelu Where Concat AveragePool Softmax"
    expected = [f"QLinear{name}" for name in names.split()] * (form == QuantFormat.QOperator)
    check_file(path, IMAGES, 0.02, "QuantizeLinear", *expected)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic(weights, per_channel, tmp_path):
    path, options = tmp_path / "model.onnx", {"per_channel": per_channel, "reduce_range": True}
    quantization.quantize_dynamic(dense_model(), path, weight_type=weights, **options)
    check_file(path, ROWS, 1e-6, "DynamicQuantizeLinear", "MatMulInteger")


def test_dynamic_convolutions(tmp_path):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(vision_model(), path, weight_type=QuantType.QUInt8)
    check_file(path, IMAGES, 1e-4, "ConvInteger")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_lstm(per_channel, tmp_path):
    lstm = node("LSTM", "x w r b", direction="bidirectional", hidden_size=8)
    initializers, path = weights(w=(2, 32, 72), r=(2, 32, 8), b=(2, 64)), tmp_path / "model.onnx"
    model = with_inferred_shapes(model_of([lstm], ROWS, "y", initializers), floats(2, 2, 5, 8))
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    check_file(path, ROWS, 1e-4, "DynamicQuantizeLSTM")


def check_contrib_operator(name, inputs, initializers, **attributes):
    """Compare a `com.microsoft` operator on an input and a list of constants with onnxruntime."""
    names = [f"c{index}" if x is not None else "_" for index, x in enumerate(initializers)]
    constants = {name: x for name, x in zip(names, initializers, strict=True) if x is not None}
    names.insert(int(name.startswith("Gather")), "x")
    operator = node(name, " ".join(names), domain="com.microsoft", **attributes)
    model = model_of([operator], {"x": inputs}, "y", constants, opset=21)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (got,), (want,) = (
        load(model).run_sync(inputs).values(),
        onnxruntime_session(model).run(None, {"x": inputs}),
    )
    np.testing.assert_allclose(got, want, 0, 1e-5 * np.ptp(want), strict=True)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("bits", "zeros"), [(2, None), (4, None), (4, "u"), (4, "f"), (8, "u")])
def test_matmul_n_bits(bits, zeros):
    points = {"u": random_bytes(10, ceil_div(3 * bits, 8)), "f": floats(10, 3) + 8}.get(zeros)
    initializers = [random_bytes(10, 3, 4 * bits), floats(10, 3), points, None, floats(10)]
    check_contrib_operator(
        "MatMulNBits", ROWS["x"], initializers, K=72, N=10, bits=bits, block_size=32
    )


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    sizes = {"K": 72, "N": 5, "block_size": 16}
    check_contrib_operator(
        "MatMulBnb4", ROWS["x"], [random_bytes(180), floats(23)], quant_type=kind, **sizes
    )


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int4", "uint4"])
def test_a_table_quantized_in_blocks(dtype, with_zeros):
    data, zeros = (
        random_bytes(9, n).astype(dtype) for n in ((24, 2) if dtype == "uint8" else (48, 3))
    )
    initializers = [data, floats(9, 3), zeros if with_zeros else None]
    check_contrib_operator(
        "GatherBlockQuantized", np.array([[8, 0], [-2, 3]]), initializers, block_size=16
    )


def test_a_matmul_that_the_optimizer_has_fused():
    initializers = [random_bytes(72, 6), np.abs(floats(6)), random_bytes(6), floats(6)]
    check_contrib_operator("DynamicQuantizeMatMul", ROWS["x"], initializers)


def test_pooling_with_channels_last():
    scheme = [np.float32(0.1), np.uint8(7), np.float32(0.0731), np.uint8(30)]
    check_contrib_operator(
        "QLinearGlobalAveragePool", random_bytes(2, 5, 3, 4), scheme, channels_last=1
    )
