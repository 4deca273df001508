"""Operators against onnxruntime, at old and new opsets, with static, dynamic and unranked inputs.

`python -m tests.frontends.onnx.test_operators 500` is the long form.
"""

import sys

import numpy as np
import pytest

import mlrt
from tests.frontends.onnx.builders import SHAPE_INFO, load, model_of, node, onnxruntime_session
from tests.frontends.onnx.operator_cases import CASE_GENERATORS, Draw
from tests.helpers import assert_same, floats


def check(family, seed):
    """Compare one random case with onnxruntime. Its later inputs may become initializers."""
    draw = Draw(seed)
    name, opset, operands, attributes, count = CASE_GENERATORS[family](draw)
    while operands[-1] is None:
        operands.pop()
    names = ["_" if x is None else f"x{index}" for index, x in enumerate(operands)]
    inputs = {n: np.array(x, order="C") for n, x in zip(names, operands, strict=True) if n != "_"}
    outputs = " ".join(f"y{index}" for index in range(count))
    nodes = [node(name, " ".join(names), outputs, **attributes)]
    initializers = {n: inputs.pop(n) for n in list(inputs)[1:]} if draw.flag() else {}
    shape_info = draw.choice(list(SHAPE_INFO))
    try:
        want = onnxruntime_session(model_of(nodes, inputs, outputs, initializers, opset=opset)).run(
            None, inputs
        )
        program = load(model_of(nodes, inputs, outputs, initializers, shape_info, opset=opset))
        assert_same(list(program.run_sync(inputs).values()), want, 1e-4)
    except Exception as error:
        shown = [x if x is None or x.size < 9 else x.shape for x in operands]
        error.add_note(f"seed {seed}, {shape_info}: {name}-{opset} {attributes} of {shown}")
        raise


@pytest.mark.parametrize("family", CASE_GENERATORS)
def test_random_cases_match_onnxruntime(family):
    for seed in range(25):
        check(family, seed)


def run(name, *operands, opset=22, outputs="y", **attributes):
    inputs = {f"x{index}": np.asarray(x) for index, x in enumerate(operands)}
    nodes = [node(name, " ".join(inputs), outputs, **attributes)]
    return load(model_of(nodes, inputs, outputs, {}, "dynamic", opset=opset)).run_sync(inputs)["y"]


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "result_shape"),
    [
        ("Conv", [(0, 2, 5), (3, 2, 2)], {}, (0, 3, 4)),
        ("Conv", [(1, 2, 0), (2, 1, 3)], {"pads": [1, 1], "group": 2}, (1, 2, 0)),
        ("ConvTranspose", [(0, 2, 5), (2, 3, 2)], {}, (0, 3, 6)),
        ("MaxPool", [(0, 2, 5)], {"kernel_shape": [2]}, (0, 2, 4)),
        ("LRN", [(1, 0, 2, 2)], {"size": 3}, (1, 0, 2, 2)),
        ("Softmax", [(3, 0)], {}, (3, 0)),
        ("Hardmax", [(3, 0)], {}, (3, 0)),
        ("Flatten", [(0, 2, 3)], {}, (0, 6)),
        ("MatMul", [(2, 0), (0, 3)], {}, (2, 3)),
        ("LSTM", [(0, 2, 3), (1, 8, 3), (1, 8, 2)], {"hidden_size": 2}, (0, 1, 2, 2)),
        ("GRU", [(4, 0, 3), (1, 6, 3), (1, 6, 2)], {"hidden_size": 2}, (4, 1, 0, 2)),
    ],
)
def test_empty_tensors(name, shapes, attributes, result_shape):
    got = run(name, *(floats(*shape) for shape in shapes), **attributes)
    assert_same([got], [np.zeros(result_shape, "f4")])


def test_one_hot_wraps_negative_indices_only_from_opset_11():
    operands = np.array([-1]), np.array(3), np.float32([0, 1])
    assert run("OneHot", *operands, opset=9).tolist() == [[0, 0, 0]]
    assert run("OneHot", *operands, opset=11).tolist() == [[0, 0, 1]]


def test_what_ceil_mode_adds_is_not_padding():
    attributes = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert run("AveragePool", np.float32([[[1, 3, 8]]]), **attributes).tolist() == [[[2, 8]]]


def test_zero_padding_is_zero_beside_an_infinity():
    image, outside = np.full((1, 1, 2, 2), np.inf, "f4"), np.full((1, 1, 1, 2), 5, "f4")
    assert run("GridSample", image, outside).item() == 0


def test_an_operator_that_needs_a_size_gets_it_in_float16_too():
    assert run("DFT", np.ones((1, 2, 1), "f2")).tolist() == [[[2, 0], [0, 0]]]


def test_random_operators_follow_their_distributions():
    probabilities = np.float32([0, 0.2, 1]) * np.ones((4000, 1), "f4")
    np.testing.assert_allclose(
        run("Bernoulli", probabilities, seed=1.0).mean(0), probabilities[0], atol=0.03
    )
    normal = run("RandomNormalLike", probabilities, mean=3.0, scale=2.0, seed=1.0)
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.1)
    samples = run("Multinomial", np.log(np.float32([[1, 3]])), sample_size=4000, seed=1.0)
    assert samples.mean() == pytest.approx(0.75, abs=0.03)


def test_unseeded_draws_are_neither_folded_nor_merged():
    nodes = [node("RandomUniform", "", name, shape=[4]) for name in "ab"]
    program = load(model_of(nodes, {}, "a b"))
    draws = [*program.run_sync().values(), *program.run_sync().values()]
    assert len({draw.tobytes() for draw in draws}) == 4


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("Div", ([1], [0]), "zero"),
        ("Gather", ([1], [1]), "out of bounds"),
        ("Reshape", ([1, 2], [3]), "reshape"),
        ("TopK", ([1, 2], [3]), "cannot pick 3 of 2"),
    ],
)
def test_bad_values_fail_the_run_and_name_the_node(name, operands, message):
    with pytest.raises(mlrt.KernelError, match=f'node "{name} -> y".*{message}'):
        run(name, *operands)


if __name__ == "__main__":
    for family in sys.argv[2:] or CASE_GENERATORS:
        for seed in range(int(sys.argv[1])):
            check(family, seed)
