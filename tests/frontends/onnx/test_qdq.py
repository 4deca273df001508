"""Models in QDQ form: which of their operators run in integers, and what those compute."""

import numpy as np
import pytest

from tests.frontends.onnx.builders import graph_of, load, model_of, node, onnxruntime_session
from tests.helpers import floats

IMAGES = {"x": floats(2, 6, 9, 8)}
ROWS = {"x": floats(2, 5, 40)}


class Graph:
    """Builds a model in QDQ form. Each method returns the name of its result."""

    def __init__(self, activations="i1"):
        self.nodes, self.constants, self.activations = [], {}, activations

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def op(self, name, *inputs, **attributes):
        names = " ".join(x if isinstance(x, str) else self.constant(x) for x in inputs)
        self.nodes.append(node(name, names, result := f"v{len(self.nodes)}", **attributes))
        return result

    def rounded(self, x, scale=2**-5, zero=7):
        parameters = np.float32(scale), np.array(zero + 120 * (self.activations == "u1"))
        parameters = parameters[0], parameters[1].astype(self.activations)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def weights(self, *shape, axis=None, dtype="i1", zero=0):
        """Their scales are powers of 2, so that float arithmetic on them is exact too."""
        codes = np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)
        self.scale = np.float32(2.0 ** -(9 if axis is None else 8 + np.arange(shape[axis]) % 3))
        zeros = np.full(self.scale.shape, zero, dtype)
        return self.op("DequantizeLinear", codes, self.scale, zeros, axis=axis or 0)

    def bias(self, count, input_scale=2**-5, offset=0):
        codes = np.arange(count, dtype=np.int32) * 997 - 5000 + offset
        return self.op("DequantizeLinear", codes, np.float32(self.scale * input_scale), axis=0)

    def check(self, feed, *outputs, present=(), absent=("nn.conv", "np.matmul"), atol=0):
        """Compares with onnxruntime's float operators, and looks at the kernels that are left."""
        outputs = " ".join(outputs)
        model = model_of(self.nodes, feed, outputs, self.constants, opset=21, shape_info="dynamic")
        program, session = load(model), onnxruntime_session(model)
        for inputs in (feed, {name: x[:1] for name, x in feed.items()}):
            pairs = zip(program.run_sync(inputs).values(), session.run(None, inputs), strict=True)
            for got, want in pairs:
                np.testing.assert_allclose(got, want, 0, atol, strict=True)
                assert len(np.unique(want)) > 2
        text = program.text()
        assert all(f"{name}(" in text for name in present)
        assert not any(f"{name}(" in text for name in absent)
        return text


@pytest.mark.parametrize(
    ("activations", "weights"),
    [("i1", {}), ("u1", {"axis": 0}), ("i1", {"axis": 0, "dtype": "u1", "zero": 131})],
)
def test_a_network_stays_in_integers(activations, weights):
    g = Graph(activations)
    x = g.rounded("x")
    a = g.op("Conv", x, g.weights(16, 6, 3, 3, **weights), g.bias(16), pads=[1, 1, 1, 1])
    a = g.rounded(g.op("Relu", a))
    b = g.op("Conv", a, g.weights(16, 1, 3, 3, **weights), g.bias(16), group=16, pads=[1] * 4)
    b = g.rounded(g.op("Clip", b, np.float32(-0.7), np.float32(1.3)), 2**-6, -20)
    c = g.rounded(g.op("Add", a, b), 2**-4)
    d = g.rounded(g.op("Concat", c, b, axis=1), 2**-4)
    d = g.rounded(g.op("MaxPool", d, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 2**-4)
    d = g.rounded(g.op("Conv", d, g.weights(4, 16, 1, 1, **weights), group=2))
    y = g.op("Gemm", g.op("Flatten", d), g.weights(10, 80, **weights), g.bias(10), transB=1)
    text = g.check(IMAGES, g.rounded(y, 2**-3), present=["nn.conv_integer", "nn.matmul_integer"])
    assert text.count("nn.dequantize(") == 3  # For the sum, for one part of Concat, and at the end.


def test_one_plan_serves_many_image_sizes(templates, native_plans):
    g = Graph()
    a = g.rounded(g.op("Conv", g.rounded("x"), g.weights(16, 6, 3, 3), g.bias(16), pads=[1] * 4))
    b = g.rounded(g.op("Conv", a, g.weights(16, 16, 1, 1)))
    y = g.op("Conv", g.rounded(g.op("Add", a, b)), g.weights(8, 16, 3, 3), strides=[2, 2])
    model = model_of(g.nodes, IMAGES, g.rounded(y), g.constants, opset=21, shape_info="dynamic")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 6
    program, session = load(model), onnxruntime_session(model)
    for size in range(41, 49):
        x = floats(2, 6, size, 90 - size)
        (got,), (want,) = program.run_sync(x).values(), session.run(None, {"x": x})
        np.testing.assert_array_equal(got, want, strict=True)
    assert len(native_plans) == 8
    assert len(templates) <= 2


@pytest.mark.parametrize("axis", [None, 1, -1])
def test_matmul(axis):
    g = Graph()
    y = g.op("MatMul", g.rounded("x"), g.weights(40, 24, axis=axis))
    g.check(ROWS, y, g.rounded(y), present=["nn.matmul_integer"])


def test_transposed_operands():
    g = Graph("u1")
    x, w = g.op("Transpose", g.rounded("x"), perm=[1, 0, 2]), g.weights(24, 40, axis=0)
    g.check(ROWS, g.op("MatMul", x, g.op("Transpose", w)), present=["nn.matmul_integer"])


def test_weights_that_the_model_quantizes_itself():
    g = Graph()
    w = g.rounded(g.constant(floats(20, 6, 3, 3)), zero=0)
    y = g.op("Conv", g.rounded("x"), w, floats(20).round(1) // 0.25)
    g.check(IMAGES, y, present=["nn.conv_integer"])


def test_a_bias_with_its_own_scale():
    g = Graph()
    y = g.op("Conv", g.rounded("x"), g.weights(8, 6, 1, 1, axis=0), g.bias(8, 2**-3))
    g.check(IMAGES, g.rounded(y), present=["nn.conv_integer"])


def test_a_bias_that_would_overflow_the_sums():
    g = Graph()
    y = g.op("Conv", g.rounded("x"), g.weights(8, 6, 3, 3), g.bias(8, offset=2**31 - 3000))
    g.check(IMAGES, y, present=["nn.conv_integer"], atol=0.05)


def test_bytes_that_are_inputs_and_outputs_keep_their_type():
    g, parameters = Graph(), (np.float32(2**-5), np.int8(-3))
    y = g.op("Conv", g.op("DequantizeLinear", "x", *parameters), g.weights(8, 6, 3, 3))
    feed = {"x": (IMAGES["x"] * 30).astype("i1")}
    g.check(feed, g.op("QuantizeLinear", y, *parameters), present=["nn.conv_integer"])


def test_scales_along_the_reduction_axis_are_left_to_floats():
    g = Graph()
    y = g.op("Conv", g.rounded("x"), g.weights(8, 6, 3, 3, axis=1))
    g.check(IMAGES, y, present=["nn.conv"], absent=["nn.conv_integer"])


def test_a_sum_that_could_overflow_is_left_to_floats():
    g, depth = Graph("u1"), 70_000
    w = g.op("DequantizeLinear", np.full((depth, 4), 127, "i1"), np.float32(2**-7))
    feed = {"x": np.float32([[255], [100], [3]]).repeat(depth, 1)}
    y = g.op("MatMul", g.rounded("x", 1, -120), w)
    (got,) = load(model_of(g.nodes, feed, y, g.constants, opset=21)).run_sync(feed).values()
    np.testing.assert_allclose(got[:, 0], feed["x"].sum(1) * 127 / 128, 1e-3)


def test_a_branch_reads_outer_bytes():
    g = Graph()
    x, w = g.rounded("x"), g.weights(8, 6, 3, 3, axis=0)
    branches = {
        "then_branch": graph_of([node("Conv", f"{x} {w}", "t")], outputs="t"),
        "else_branch": graph_of([node("Conv", f"{x} {w}", "e", strides=[2, 2])], outputs="e"),
    }
    is_positive = g.op("Greater", g.op("ReduceMax", "x", keepdims=0), np.float32(0))
    g.check(IMAGES, g.rounded(g.op("If", is_positive, **branches)), present=["nn.conv_integer"])


def test_rounding_is_that_of_qlinearconv():
    g, scales = Graph("u1"), np.float32([0.0213, 0.0031, 0.0477])
    codes = np.random.default_rng(0).integers(-64, 64, (32, 6, 3, 3)).astype("i1")
    x = g.op("QuantizeLinear", "x", scales[0], np.uint8(120))
    operands = (x, scales[0], np.uint8(120)), (codes, scales[1], np.int8(0))
    fused = g.op("QLinearConv", *operands[0], *operands[1], scales[2], np.uint8(99))
    y = g.op("Conv", *(g.op("DequantizeLinear", *operand) for operand in operands))
    y, feed = g.op("QuantizeLinear", y, scales[2], np.uint8(99)), {"x": floats(8, 6, 40, 40)}
    model = model_of(g.nodes, feed, f"{y} {fused}", g.constants, opset=21)
    got, _ = load(model).run_sync(feed).values()
    plain, want = onnxruntime_session(model).run(None, feed)
    np.testing.assert_array_equal(got, want, strict=True)
    assert np.abs(got - plain.astype(int)).max() <= 1
