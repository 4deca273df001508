"""Branches, loops, functions, sequences and defaults."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import mlrt
from tests.frontends.onnx.builders import (
    SHAPE_INFO,
    assert_matches_onnxruntime,
    graph_of,
    load,
    model_of,
    node,
)
from tests.helpers import assert_same, floats

X = floats(2, 3)
COUNTERS = {"i": 0, "go": True}


def branches(then, otherwise):
    sides = {"then_branch": then, "else_branch": otherwise}
    return {side: graph_of(nodes, {}, nodes[-1].output[0]) for side, nodes in sides.items()}


def test_branches_see_outer_values_and_may_differ_in_rank():
    inner = node("If", "d", "t", **branches([node("Neg", "r", "u")], [node("Abs", "x", "v")]))
    nodes = [
        node("Relu", "x", "r"),
        node("If", "c", "z", **branches([inner], [node("ReduceSum", "x", "s", keepdims=0)])),
        node("Add", "z z"),
    ]
    feeds = [{"x": X, "c": c, "d": d} for c in (True, False) for d in (True, False)]
    assert_matches_onnxruntime(model_of(nodes, feeds[0]), *feeds)


def test_a_branch_that_does_not_fit_fails_only_when_taken():
    choice = branches([node("MatMul", "x x", "a")], [node("Neg", "x", "b")])
    program = load(model_of([node("If", "c", **choice)], {"c": True, "x": X}))
    assert_same([program.run_sync(False, X)["y"]], [-X])
    with pytest.raises(mlrt.KernelError, match="MatMul -> a.*cannot multiply"):
        program.run_sync(True, X)


def doubling_loop(inputs, shape_info):
    """A Loop that doubles `x` until its sum passes `limit`, and collects each value * index."""
    steps = [
        node("Add", "v v", "next"),
        node("ReduceSum", "next", "total", keepdims=0),
        node("Less", "total limit", "again"),
        node("Cast", "i", "number", to=1),
        node("Mul", "next number", "row"),
    ]
    body = graph_of(steps, COUNTERS | {"v": X}, "again next row")
    example = {"n": 0, "c": True, "x": X, "limit": np.float32(0)}
    return model_of([node("Loop", inputs, "y rows", body=body)], example, "y rows", {}, shape_info)


@pytest.mark.parametrize("shape_info", SHAPE_INFO)
@pytest.mark.parametrize("inputs", ["n c x", "n _ x", "_ c x"])
def test_loops_end_by_count_or_by_condition(inputs, shape_info):
    feeds = [{"n": n, "c": True, "x": abs(X), "limit": np.float32(99)} for n in (1, 3, 50)]
    assert_matches_onnxruntime(doubling_loop(inputs, shape_info), *feeds)


@pytest.mark.parametrize("shape_info", ["static", "dynamic"])
@pytest.mark.parametrize(("count", "condition"), [(0, True), (-1, True), (5, False)])
def test_a_loop_of_no_iterations_gives_empty_scan_outputs_of_the_right_shape(
    count, condition, shape_info
):
    outputs = load(doubling_loop("n c x", shape_info)).run_sync(count, condition, X, 99)
    assert_same(list(outputs.values()), [X, np.empty((0, 2, 3), "f4")])


def test_a_deadline_stops_an_endless_loop():
    program = load(doubling_loop("_ c x", "static")).with_options(timeout=0.01)
    with pytest.raises(mlrt.DeadlineError):
        program.run_sync(0, True, 0 * X, 1)


def test_weights_that_are_transposed_outside_a_loop_are_constants_inside():
    steps = [node("MatMul", "v transposed", "next"), node("Identity", "go", "again")]
    body = graph_of(steps, COUNTERS | {"v": floats(2, 20)}, "again next")
    nodes = [node("Transpose", "w", "transposed"), node("Loop", "n _ x", body=body)]
    model = model_of(
        nodes, feed := {"n": 3, "x": floats(2, 20)}, initializers={"w": floats(20, 20) / 4}
    )
    assert_matches_onnxruntime(model, feed)
    ops = [op for function in load(model)._module.functions.values() for op in function.ops]
    assert [op.operands[1].constant is not None for op in ops if op.name == "np.matmul"] == [True]


def test_a_carried_value_may_grow():
    steps = [node("Concat", "v x", "next", axis=0), node("Identity", "go", "again")]
    body = graph_of(steps, COUNTERS | {"v": X}, "again next", shape_info="dynamic")
    nodes = [node("Loop", "n _ x", "z", body=body), node("Shape", "z")]
    assert_matches_onnxruntime(
        model_of(nodes, {"n": 0, "x": X}, "y z"), *({"n": n, "x": X} for n in (0, 4))
    )


def test_nested_loops_fill_a_sequence():
    again = node("Identity", "go", "again")
    steps = [node("Mul", "j i", "p"), node("SequenceInsert", "list p", "more")]
    steps.append(node("Identity", "on", "still"))
    inner = graph_of(steps, {"j": 0, "on": True, "list": [0]}, "still more")
    outer = [node("Loop", "i _ items", "longer", body=inner), again]
    body = graph_of(outer, COUNTERS | {"items": [0]}, "again longer")
    nodes = [node("SequenceEmpty", "", "none", dtype=7), node("Loop", "n _ none", body=body)]
    assert_matches_onnxruntime(model_of(nodes, {"n": 0}), {"n": 0}, {"n": 4})


def running_sum(state):
    steps = [node("Add", "sum item", "next"), node("Neg", "next", "row")]
    return graph_of(steps, {"sum": state, "item": state}, "next row")


@pytest.mark.parametrize("shape_info", SHAPE_INFO)
@pytest.mark.parametrize(("backwards", "axis"), [(0, 0), (1, -1)])
def test_scan(backwards, axis, shape_info):
    attributes = {"scan_input_axes": [1], "scan_output_axes": [axis], "num_scan_inputs": 1}
    attributes |= {"scan_input_directions": [backwards], "scan_output_directions": [1 - backwards]}
    feed = {"s": floats(2), "x": X}
    nodes = [node("Scan", "s x", "y rows", body=running_sum(floats(2)), **attributes)]
    assert_matches_onnxruntime(model_of(nodes, feed, "y rows", {}, shape_info), feed)


def test_a_scan_of_an_empty_tensor():
    nodes = [node("Scan", "s x", "y rows", body=running_sum(X[0]), num_scan_inputs=1)]
    program = load(model_of(nodes, {"x": X}, "y rows", {"s": X[0]}, "dynamic"))
    assert_same(list(program.run_sync(X[:0]).values()), [X[0], X[:0]])


def test_scan_of_opset_8_has_a_batch_and_lengths():
    feed = {"lengths": np.array([4, 2]), "s": X, "x": floats(2, 4, 3)}
    attributes = {"body": running_sum(X[0]), "num_scan_inputs": 1, "directions": [1]}
    assert_matches_onnxruntime(
        model_of([node("Scan", "lengths s x", "y r", **attributes)], feed, "y r", opset=8), feed
    )


def function(name, nodes, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, **options)


def with_attribute_reference(proto, name, outer):
    proto.attribute.add(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT)
    return proto


def test_functions_nest_and_pass_attributes_on():
    leak = [with_attribute_reference(node("LeakyRelu", "a", "b"), "alpha", "slope")]
    twice = [with_attribute_reference(node("Leak", "a", "x", domain="local"), "slope", "first")]
    twice.append(node("Leak", "x", "b", domain="local"))
    functions = [
        function("Leak", leak, attribute_protos=[helper.make_attribute("slope", 0.5)]),
        function("Twice", twice, attributes=["first"]),
    ]
    nodes = [node("Twice", "x", domain="local", first=0.25)]
    program = load(model_of(nodes, {"x": np.float32([0, 0])}, functions=functions))
    assert program.run_sync([-8, 8])["y"].tolist() == [-1, 8]


def test_a_function_that_calls_itself_or_multiplies_is_refused():
    def function_calling(name, callee):
        calls = [node(callee, "a", "c", domain="local"), node(callee, "c", "b", domain="local")]
        return function(name, calls)

    call, last = [node("F0", "x", domain="local")], function("F30", [node("Neg", "a", "b")])
    with pytest.raises(mlrt.ProgramError, match="'F0' calls itself"):
        load(model_of(call, {"x": X}, functions=[function_calling("F0", "F0")]))
    chain = [function_calling(f"F{n}", f"F{n + 1}") for n in range(30)]
    with pytest.raises(mlrt.ProgramError, match="over 1,000,000 nodes"):
        load(model_of(call, {"x": X}, functions=[*chain, last]))


def test_an_initializer_that_is_an_input_is_a_default(tmp_path):
    graph = [node("Sub", "x w")], {"w": X, "x": X}, "y", {"w": X}
    load(model_of(*graph)).save(tmp_path / "saved.mlrt")
    program = mlrt.load(tmp_path / "saved.mlrt")
    assert_same([program.run_sync(3 * X)["y"]], [3 * X - X])
    assert_same([program.run_sync(x=X, w=-X)["y"]], [2 * X])
    with pytest.raises(mlrt.InputError, match="w"):  # IR version 3 had to list them all.
        load(model_of(*graph, ir_version=3, opset=8)).run_sync(x=X, w=X)


def test_weights_that_branches_share_are_saved_once(tmp_path):
    weights = floats(3, 10_000)
    choice = branches([node("MatMul", "x w", "a")], [node("Gemm", "x w", "b", alpha=2.0)])
    model = model_of([node("If", "c", **choice)], {"c": True, "x": X}, initializers={"w": weights})
    load(model).save(tmp_path / "saved.mlrt")
    assert (tmp_path / "saved.mlrt").stat().st_size < 1.1 * weights.nbytes


def test_sequences_in_and_out():
    nodes = [
        node("SequenceInsert", "items x at", "more"),
        node("SequenceErase", "more", "y"),
        node("ConcatFromSequence", "more", "z", axis=0),
    ]
    feeds = [{"items": [X, X[:1]], "x": -X, "at": position} for position in (0, -1, 2)]
    assert_matches_onnxruntime(model_of(nodes, feeds[0], "y z"), *feeds)


def test_optionals():
    choice = branches([node("OptionalGetElement", "o", "a")], [node("Neg", "x", "b")])
    nodes = [node("OptionalHasElement", "o", "c"), node("If", "c", **choice)]
    model = model_of(nodes, {"x": X, "o": X})
    declared = model.graph.input[1].type
    declared.CopyFrom(helper.make_optional_type_proto(declared))
    program = load(model)
    got = [program.run_sync(X, *rest)["y"] for rest in ([2 * X], [None], [])]
    assert_same(got, [2 * X, -X, -X])
