"""`TensorSpec`, and `Program.inputs` and `Program.outputs`."""

import numpy as np
import onnx.parser
import pytest

import mlrt
import mlrt.backend
from mlrt import TensorSpec


def identity(type):
    return mlrt.parse(f"func.func @main(%x: {type}) -> {type} {{ return %x }}")


def test_specs_keep_their_order_and_their_names():
    b, a = TensorSpec(("n", None, 3), "float32"), TensorSpec(("n",), "int64")
    program = mlrt.trace(lambda b, a: {"z": b.sum(1), "y": np.concatenate([a, a])}, b, a)
    assert list(program.inputs.items()) == [("b", b), ("a", a)]
    assert list(program.outputs.items()) == [
        ("z", TensorSpec(("n", 3), "float32")),
        ("y", TensorSpec((None,), "int64")),
    ]
    again = mlrt.trace(lambda b, a: program(b, a), **program.inputs)
    assert (again.inputs, again.outputs) == (program.inputs, program.outputs)


@pytest.mark.parametrize(
    ("type", "spec"),
    [
        ("tensor<f32>", TensorSpec((), "float32")),
        ("tensor<*xi8>", TensorSpec(None, "int8")),
        ("!mlrt.optional<tensor<2xf32>>", TensorSpec((2,), "float32")),
        ("!mlrt.list<tensor<?x2xf32>>", TensorSpec((None, 2), "float32")),
        ("!mlrt.tensor", TensorSpec(None, None)),
    ],
)
def test_every_type_has_a_spec(type, spec):
    program = identity(type)
    assert (program.inputs, program.outputs) == ({"x": spec}, {"output_0": spec})


def test_a_list_is_traced_from_the_spec_of_its_items():
    program = identity("!mlrt.list<tensor<2xf32>>")
    example = mlrt.TensorList(element=program.inputs["x"])
    stack = mlrt.trace(lambda x: program(x)["output_0"].stack(), example)
    assert stack([np.ones(2, np.float32)] * 3)["output_0"].shape == (3, 2)


def test_only_the_spec_of_any_tensor_lacks_a_dtype():
    with pytest.raises(mlrt.ProgramError, match="dtype None is not supported"):
        TensorSpec((2,), None)
    with pytest.raises(mlrt.InputError, match="its spec has no dtype"):
        mlrt.trace(np.negative, TensorSpec(None, None))


def test_a_name_that_a_model_repeats_is_shown_as_the_model_has_it():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> '
        "add (float[n] x, float[n] y) => (float[n] z) { z = Add(x, y) }"
    )
    vector = TensorSpec(("n",), "float32")
    assert mlrt.backend.prepare(model).program.inputs == {"x": vector, "y": vector}


@pytest.mark.parametrize("name", ["mnist.onnx", "silero_vad.onnx", "kws_int8.tflite"])
def test_a_model_is_traced_from_its_own_specs(models, name):
    program = mlrt.load(models / name)
    assert tuple(program.outputs) == program.output_names
    traced = mlrt.trace(lambda **inputs: program(**inputs), **program.inputs)
    assert traced.inputs == program.inputs
