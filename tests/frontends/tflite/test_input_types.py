"""Inputs whose shapes are not as declared: resized ones, and those of unknown rank."""

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.model_builder import (
    Model,
    assert_close,
    compare,
    interpreter,
    invoke,
    load,
)
from tests.helpers import floats


def save(model, folder):
    (folder / "model.tflite").write_bytes(model.bytes())
    return folder / "model.tflite"


def conv_model(shape, **fields):
    graph = Model().graph()
    x = graph.input(shape=shape, name="image", **fields)
    weights = graph.constant(floats(4, 3, 3, 3)), graph.constant(floats(4))
    y = graph.op("CONV_2D", x, *weights, stride_h=2, stride_w=2, shape=(1, 4, 4, 4))
    graph.model.add_signature("detect", graph, {"pixels": x}, {"y": y})
    return graph.returns(y)


@pytest.mark.parametrize("name", ["image", "pixels"])
@pytest.mark.parametrize(
    "shape", [(2, 11, 6, 3), np.array([2, 11, 6, 3]), (None, "h", None, 3), (None,) * 4, None]
)
def test_a_resized_input_is_as_in_litert(tmp_path, name, shape):
    model, x = conv_model((1, 8, 8, 3)), floats(2, 11, 6, 3)
    program = mlrt.load(save(model, tmp_path), shapes={name: shape})
    for function in (program, program["detect"]):
        assert_close(function.run_sync(x), invoke(interpreter(model.bytes()), [x]))


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"img": (1,)}, mlrt.InputError, "unknown input 'img': it takes 'image', 'pixels'"),
        ({"image": (1, 9, 9, 3), "pixels": None}, mlrt.InputError, "are one input"),
        ({"image": (1, 9, 9, 5)}, mlrt.ProgramError, "CONV_2D"),
        ({"image": (9, 3)}, mlrt.ProgramError, "CONV_2D"),
    ],
)
def test_shapes_that_do_not_fit(tmp_path, shapes, error, message):
    with pytest.raises(error, match=message):
        mlrt.load(save(conv_model((1, 8, 8, 3)), tmp_path), shapes=shapes)


@pytest.mark.parametrize("has_rank", [True, False], ids=["new converter", "old converter"])
def test_inputs_of_unknown_rank(tmp_path, has_rank):
    graph = Model().graph()
    x, y = graph.input(), graph.input()
    total = graph.op("ADD", graph.op("SOFTMAX", graph.op("EXP", x), beta=1), y)
    means = graph.op("MEAN", total, graph.constant([-1], has_rank=has_rank), keep_dims=True)
    model = graph.returns(graph.op("SQUEEZE", means, squeeze_dims=[-1]))
    for left, right in [((5,), ()), ((2, 5), (1,)), ((3, 1, 5), (2, 1)), ((2, 1, 2, 3), (3,))]:
        compare(model, tmp_path, floats(*left), np.asarray(floats(*right)))


def test_an_operator_that_takes_one_rank_checks_it(tmp_path):
    compare(model := conv_model(()), tmp_path, floats(1, 7, 9, 3))
    with pytest.raises(mlrt.KernelError, match="CONV_2D"):
        load(model, tmp_path).run_sync(floats(7, 9, 3))


def doubling_model(shape, **fields):
    graph = Model().graph()
    return graph.returns(graph.op("MUL", graph.input(**fields), graph.constant([2.0]), shape=shape))


def test_a_file_that_cannot_tell_a_scalar_from_any_rank_takes_both(tmp_path):
    for shape in ((), (1,), (2, 3)):
        compare(doubling_model(()), tmp_path, np.asarray(floats(*shape)))


@pytest.mark.parametrize("model", [doubling_model((), has_rank=True), doubling_model((1,))])
def test_a_known_scalar_accepts_no_other_rank(tmp_path, model):
    program = load(model, tmp_path)
    assert program.run_sync(np.float32([3]))["t2"].tolist() == [6]
    with pytest.raises(mlrt.InputError, match="expected tensor<f32>"):
        program.run_sync(floats(2))
