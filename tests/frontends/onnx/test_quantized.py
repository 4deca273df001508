"""Models as onnxruntime's quantizer writes them, in each of its forms."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import mlrt
from tests.frontends.onnx.builders import info, load, model_of, node, peer
from tests.helpers import floats

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES = {"x": floats(2, 4, 9, 8)}
ROWS = {"x": floats(2, 5, 72)}


def weights(**shapes):
    return {name: floats(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())}


def declared(model, y):
    model.graph.output[0].CopyFrom(info("y", y, "dynamic"))
    del model.opset_import[1]
    return onnx.shape_inference.infer_shapes(model)


def vision():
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
    stored = weights(w=(6, 4, 3, 3), b=(6,), d=(6, 1, 3, 3), v=(7, 12), k=(7,), z=(7, 5))
    stored |= {"mask": floats(9, 8) > 0, "twice": np.float32([1, 1, 2, 2])}
    return declared(model_of(nodes, IMAGES, "y", stored, opset=21), floats(2, 5))


def dense(width=72):
    nodes = [node("MatMul", "x w", "p"), node("Gather", "table ids", "e"), node("Add", "p e")]
    stored = weights(w=(width, 96), table=(50, 96)) | {"ids": np.array([3, 49, 0, -1, 7])}
    return declared(model_of(nodes, ROWS, "y", stored, opset=21), floats(2, 5, 96))


def agrees(path, feed, share, *expected):
    used = {each.op_type for each in onnx.load(path).graph.node}
    assert used >= set(expected)
    mlrt.load(path).save(saved := path.with_suffix(".mlrt"))
    (got,), (want,) = mlrt.load(saved).run_sync(feed).values(), peer(path).run(None, feed)
    np.testing.assert_allclose(got, want, 0, share * np.ptp(want), strict=True)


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
    onnx.save(vision(), source := tmp_path / "source.onnx")
    options = {"ForceQuantizeNoInputCheck": True, **options}
    types = {"activation_type": activations, "weight_type": weights, "extra_options": options}
    path = tmp_path / "model.onnx"
    # Without a reduced range, some CPUs saturate onnxruntime's sums.
    given = {"per_channel": per_channel, "reduce_range": weights == QuantType.QInt8}
    quantization.quantize_static(source, path, Calibration(), form, **given, **types)
    names = "Conv MatMul Add Mul Sigmoid LeakyRelu Where Concat AveragePool Softmax"
    expected = [f"QLinear{name}" for name in names.split()] * (form == QuantFormat.QOperator)
    agrees(path, IMAGES, 0.02, "QuantizeLinear", *expected)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
def test_dynamic(weights, per_channel, tmp_path):
    path, options = tmp_path / "model.onnx", {"per_channel": per_channel, "reduce_range": True}
    quantization.quantize_dynamic(dense(), path, weight_type=weights, **options)
    agrees(path, ROWS, 1e-6, "DynamicQuantizeLinear", "MatMulInteger")


def test_dynamic_convolutions(tmp_path):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(vision(), path, weight_type=QuantType.QUInt8)
    agrees(path, IMAGES, 1e-4, "ConvInteger")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_lstm(per_channel, tmp_path):
    lstm = node("LSTM", "x w r b", direction="bidirectional", hidden_size=8)
    stored, path = weights(w=(2, 32, 72), r=(2, 32, 8), b=(2, 64)), tmp_path / "model.onnx"
    model = declared(model_of([lstm], ROWS, "y", stored), floats(2, 2, 5, 8))
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    agrees(path, ROWS, 1e-4, "DynamicQuantizeLSTM")


def own(name, inputs, stored, **attributes):
    """One of onnxruntime's operators on "x", and on constants that `stored` lists in order."""
    names = [f"c{at}" if x is not None else "_" for at, x in enumerate(stored)]
    constants = {name: x for name, x in zip(names, stored, strict=True) if x is not None}
    names.insert(int(name.startswith("Gather")), "x")
    operator = node(name, " ".join(names), domain="com.microsoft", **attributes)
    model = model_of([operator], {"x": inputs}, "y", constants, opset=21)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (got,), (want,) = load(model).run_sync(inputs).values(), peer(model).run(None, {"x": inputs})
    np.testing.assert_allclose(got, want, 0, 1e-5 * np.ptp(want), strict=True)


def packed(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("bits", "zeros"), [(2, None), (4, None), (4, "u"), (4, "f"), (8, "u")])
def test_weights_of_a_few_bits(bits, zeros):
    points = {"u": packed(10, -(-3 * bits // 8)), "f": floats(10, 3) + 8}.get(zeros)
    stored = [packed(10, 3, 4 * bits), floats(10, 3), points, None, floats(10)]
    own("MatMulNBits", ROWS["x"], stored, K=72, N=10, bits=bits, block_size=32)


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_as_codes(kind):
    sizes = {"K": 72, "N": 5, "block_size": 16}
    own("MatMulBnb4", ROWS["x"], [packed(180), floats(23)], quant_type=kind, **sizes)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int4", "uint4"])
def test_a_table_quantized_in_blocks(dtype, with_zeros):
    data, zeros = (packed(9, n).astype(dtype) for n in ((24, 2) if dtype == "uint8" else (48, 3)))
    stored = [data, floats(9, 3), zeros if with_zeros else None]
    own("GatherBlockQuantized", np.array([[8, 0], [-2, 3]]), stored, block_size=16)


def test_a_product_that_the_optimizer_has_fused():
    stored = [packed(72, 6), np.abs(floats(6)), packed(6), floats(6)]
    own("DynamicQuantizeMatMul", ROWS["x"], stored)


def test_pooling_with_channels_last():
    scheme = [np.float32(0.1), np.uint8(7), np.float32(0.0731), np.uint8(30)]
    own("QLinearGlobalAveragePool", packed(2, 5, 3, 4), scheme, channels_last=1)
