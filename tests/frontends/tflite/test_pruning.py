"""`mlrt.load(outputs=...)` for TFLite models."""

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.model_builder import RESOURCE, Model

X = np.float32([-1, 2])


def load(model, folder, outputs):
    (path := folder / "model.tflite").write_bytes(model.bytes())
    return mlrt.load(path, outputs=outputs)


def named(graph, tensor, name):
    graph.table.tensors[tensor].name = name
    return tensor


def unsupported(graph, x):
    return graph.add("CUSTOM", [x], [graph.tensor()], custom="Mystery")[0]


def test_what_comes_after_the_cut_need_not_be_supported(tmp_path):
    model = Model()
    main, branch, other = model.graph(), model.graph(), model.graph()
    x, flag = main.input(shape=[2]), main.input(bool)
    relu = named(main, main.op("RELU", x), "relu")
    chosen = main.op("IF", flag, relu, then_subgraph_index=1, else_subgraph_index=1)
    main.returns(chosen)
    branch.returns(named(branch, unsupported(branch, branch.input(shape=[2])), "inner"))
    y = other.input(shape=[2])
    negated = named(other, other.op("NEG", y), "negated")
    other.returns(negated)
    model.add_signature("first", main, {"x": x, "flag": flag}, {"chosen": chosen})
    model.add_signature("second", other, {"y": y}, {"result": negated})

    program = load(model, tmp_path, ["relu"])
    assert program(X, True)["relu"].tolist() == [0, 2]
    assert program["first"](x=X, flag=True)["relu"].tolist() == [0, 2]
    assert load(model, tmp_path, ["result", "negated"])(y=X)["result"].tolist() == [1, -2]
    for outputs, error, message in [
        ("chosen", mlrt.ProgramError, "unsupported operators: custom Mystery"),
        ("inner", mlrt.InputError, "inside a branch or a loop"),
        ("rel", mlrt.InputError, "did you mean 'relu'"),
        (["relu", "negated"], mlrt.InputError, "no one signature has all"),
    ]:
        with pytest.raises(error, match=message):
            load(model, tmp_path, outputs)
    named(main, chosen, "relu")
    with pytest.raises(mlrt.InputError, match="2 tensors are named 'relu'"):
        load(model, tmp_path, "relu")


def test_the_writes_that_a_tensor_depends_on_stay(tmp_path):
    model = Model()
    main, initializer = model.graph(), model.graph()

    def handle(graph, name):
        return graph.op("VAR_HANDLE", dtype=RESOURCE, shared_name=name, container="")

    initializer.add("ASSIGN_VARIABLE", [handle(initializer, "sum"), initializer.constant(X)], [])
    main.add("CALL_ONCE", [], [], init_subgraph_index=1)
    x = main.input(shape=[2])
    before = named(main, main.op("READ_VARIABLE", handle(main, "sum"), shape=[2]), "before")
    after = main.op("ADD", before, x, shape=[2])
    main.add("ASSIGN_VARIABLE", [handle(main, "sum"), after], [])
    main.add("ASSIGN_VARIABLE", [handle(main, "other"), unsupported(main, after)], [])
    program = load(main.returns(after), tmp_path, "before")
    assert [program(X)["before"].tolist() for _ in range(3)] == [[-1, 2], [-2, 4], [-3, 6]]
    assert list(program.variables) == ["sum"]
