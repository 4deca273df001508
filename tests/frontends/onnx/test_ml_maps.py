"""ZipMap's lists of dicts and the dicts that are inputs, through every way to use a program."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mlrt
from mlrt.api.program import module_of, with_module
from mlrt.values import maps
from tests.cli.conftest import mlrt as command  # noqa: F401
from tests.frontends.onnx.builders import load, node, onnxruntime_session
from tests.frontends.onnx.ml_builders import (
    FEATURES,
    assert_same_outputs,
    check_with_onnxruntime,
    edge_rows,
    ml_model,
    ml_node,
    random_trees,
)
from tests.helpers import floats, gather

LABELS = ["cat", 'd"\n', "é"]
X = edge_rows(np.random.default_rng(0), 12)
GOLDEN = Path(__file__).with_name("golden_keys_v1.mlrt")


def forest_model():
    """A classifier as skl2onnx writes it, whose scores are an output both as dicts and not."""
    rng = np.random.default_rng(0)
    trees = random_trees(rng, "class", lambda tree: dict(enumerate(rng.random(3))), trees=9)
    nodes = [
        ml_node("TreeEnsembleClassifier", "x", "label s", classlabels_strings=LABELS, **trees),
        ml_node("ZipMap", "s", classlabels_strings=LABELS),
    ]
    model = ml_model(nodes, {"x": X}, "label y s")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = FEATURES
    return model


@pytest.fixture(scope="module")
def program():
    return load(forest_model())


@pytest.fixture(scope="module")
def want():
    return onnxruntime_session(forest_model()).run(None, {"x": X})


def test_zip_map_gives_a_list_of_dicts_of_floats(program, want):
    outputs = program.run_sync(X)
    assert outputs["y"] == want[1]
    assert type(outputs["y"][0]["cat"]) is float
    assert_same_outputs(outputs.values(), want)
    assert program.run_sync(X[:0])["y"] == []
    assert program.outputs["y"] == mlrt.TensorSpec((None, 3), "float32")


def test_zip_map_of_a_vector_with_integer_keys():
    model = ml_model(ml_node("ZipMap", classlabels_int64s=[9, -2]), {"x": floats(2)})
    check_with_onnxruntime(model, x=floats(2))
    with pytest.raises(mlrt.KernelError, match="ZipMap"):
        load(model).run_sync(floats(3))


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_dicts_survive_saving(program, want, tmp_path, suffix):
    program.save(path := tmp_path / f"model{suffix}")
    assert_same_outputs(mlrt.load(path).run_sync(X).values(), want, tolerance=0)


def test_a_saved_file_with_keys_and_trees_still_loads():
    outputs = mlrt.load(GOLDEN).run_sync([{"size": 1.0, "weight": 5.0}, {"size": 3.0}])
    assert outputs == {"scores": [{7: 0.25, 9: 0.75}, {7: 1.0, 9: 0.0}]}


@pytest.mark.parametrize(
    ("port", "message"),
    [
        ("tensor<?x3xf32> {mlrt.keys = [1, 2]}", "2 keys cannot name the columns"),
        ("tensor<2xf32> {mlrt.keys = [1, 2]}", "only a matrix can have keys"),
        ('tensor<?x2xf32> {mlrt.keys = [1, "a"]}', "a list of integers, or a list of strings"),
    ],
)
def test_keys_must_fit_their_port(port, message):
    with pytest.raises(mlrt.ProgramError, match=f":1:.*{message}"):
        mlrt.parse(f"func.func @main(%x: {port}) {{ return }}")


async def test_each_request_of_a_batch_gets_its_own_dicts(program, want):
    batched = program.batched(max_batch_size=12, max_delay=60)
    outputs = await gather(batched, [(X[:5],), (X[5:6],), (X[6:],)])
    assert [output["y"] for output in outputs] == [want[1][:5], want[1][5:6], want[1][6:]]
    assert batched.batch_statistics().batches == 1


async def test_a_future_gives_dicts(program, want):
    async with mlrt.open_runtime() as runtime:
        assert await runtime.start(program, X)["y"] == want[1]


def test_without_keys_gives_the_matrix(program, want):
    plain = with_module(program, maps.without_keys(module_of(program)))
    np.testing.assert_array_equal(plain.run_sync(X)["y"], want[2])
    assert maps.without_keys(module_of(plain)) is module_of(plain)


def test_traced_code_can_use_every_output_but_the_dicts(program, want):
    np.testing.assert_array_equal(mlrt.function(lambda x: program(x)["s"] * 2)(X), want[2] * 2)
    for use in (lambda y: y[0]["cat"], list, np.asarray, lambda y: y):
        with pytest.raises(mlrt.TraceError, match="'y' is a list of dicts"):
            mlrt.function(lambda x, use=use: use(program(x)["y"]))(X)


def test_the_commands_show_and_save_dicts(command, want):  # noqa: F811
    onnx.save(forest_model(), "m.onnx")
    np.save("x.npy", X)
    assert json.loads(command("run m.onnx -i x=x.npy --json -o out.npz"))["y"] == want[1]
    assert np.load("out.npz")["y"]["é"].tolist() == [row["é"] for row in want[1]]
    assert "y: a list of dicts, of length 12\n  {'cat': " in command("run m.onnx -i x=x.npy")
    assert "float32[?, 3] as dicts, with keys 'cat', " in command("info m.onnx")
    assert (
        json.loads(command("info m.onnx --json"))["functions"]["main"]["outputs"][1]["keys"]
        == LABELS
    )


def test_trees_are_native_and_priced_by_their_rows(program):
    few, many = (program.explain(shapes={"x": (rows, FEATURES)}) for rows in (1, 100_000))
    costs = [sum(r.cost_s for r in plan.regions if r.reason is None) for plan in (few, many)]
    assert 0 < costs[0] < costs[1] / 100


def with_map_input(nodes, key, value, outputs="y"):
    model = ml_model(nodes, {}, outputs)
    declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    model.graph.input.append(helper.make_value_info("x", declared))
    return model


def test_dict_vectorizers_take_one_dict_or_a_list_or_the_matrix():
    nodes = [
        ml_node("DictVectorizer", string_vocabulary=["b", "x", "a"]),
        ml_node("DictVectorizer", "x", "z", string_vocabulary=["c", "b"]),
    ]
    model = with_map_input(nodes, TensorProto.STRING, TensorProto.FLOAT, "y z")
    row = {"a": 1.5, "b": 2.0, "c": 3.0, "other": 4.0}
    check_with_onnxruntime(model, x=row)
    program = load(model)
    assert program.run_sync(row)["y"].tolist() == [[2, 0, 1.5]]
    assert program.run_sync({"x": 1, "b": 2})["y"].tolist() == [[2, 1, 0]]
    with pytest.raises(mlrt.InputError, match="unknown input 'X'"):
        program.run_sync({"X": row})
    assert program.run_sync({"x": [row, {}]})["z"].tolist() == [[3, 2], [0, 0]]
    assert program.run_sync(np.float32([[1, 2, 3, 4]]))["z"].tolist() == [[4, 1]]
    for bad, message in [({1: 2.0}, "keys must be strings"), ({"a": "b"}, "'b' cannot be")]:
        with pytest.raises(mlrt.InputError, match=f"input 'x': .*{message}"):
            program.run_sync(x=bad)
    with pytest.raises(mlrt.TraceError, match="takes a tensor<.x4xf32>, and not dicts"):
        mlrt.function(lambda a: program(x={"a": a}))(np.float32(1))


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64"])
def test_cast_map(form, cast_to, tmp_path):
    cast = ml_node("CastMap", cast_to=cast_to, map_form=form, max_map=5)
    model = with_map_input(cast, TensorProto.INT64, TensorProto.FLOAT)
    check_with_onnxruntime(model, x={3: 1.5, 0: -2.0, 4: 7.0})
    load(model).save(tmp_path / "m.mlrt")
    from_json = mlrt.load(tmp_path / "m.mlrt").run_sync(x={"3": 2.0})["y"]
    assert from_json.tolist() == [[2] if form == "DENSE" else [0, 0, 0, 2, 0]]


@pytest.mark.parametrize(("cast_to", "row"), [("TO_FLOAT", [0, 2.5]), ("TO_STRING", ["", "2.5"])])
def test_cast_map_of_strings(cast_to, row):
    cast = ml_node("CastMap", cast_to=cast_to, map_form="SPARSE", max_map=2)
    model = with_map_input(cast, TensorProto.INT64, TensorProto.STRING)
    assert load(model).run_sync(x={1: "2.5"})["y"].tolist() == [row]


def test_maps_pass_through_identity():
    nodes = [
        node("Identity", "x", "a"),
        ml_node("DictVectorizer", "a", "b", int64_vocabulary=[4, 2]),
        ml_node("ZipMap", "b", "c", classlabels_strings=["four", "two"]),
        node("Identity", "c"),
    ]
    program = load(with_map_input(nodes, TensorProto.INT64, TensorProto.FLOAT))
    assert program.run_sync(x={2: 1.0}) == {"y": [{"four": 0, "two": 1}]}


def test_other_uses_of_maps_are_refused():
    nodes = [ml_node("ZipMap", "x", "z", classlabels_int64s=[1, 2]), node("SequenceLength", "z")]
    with pytest.raises(mlrt.ProgramError, match="SequenceLength cannot take 'z', which holds maps"):
        load(ml_model(nodes, {"x": floats(1, 2)}))
    with pytest.raises(mlrt.ProgramError, match="DictVectorizer: its input must be a map"):
        load(ml_model(ml_node("DictVectorizer", int64_vocabulary=[1]), {"x": floats(1, 1)}))


def test_a_real_export_of_scikit_learn(tmp_path):
    path = Path(os.environ.get("MLRT_TEST_ZOO", ""), "sklearn_tree.onnx")
    if not path.is_file():
        pytest.skip("MLRT_TEST_ZOO does not name a folder with sklearn_tree.onnx")
    program, x = mlrt.load(path), floats(500, 20)
    want = onnxruntime_session(path).run(None, dict.fromkeys(program.inputs, x))
    program.save(tmp_path / "m.mlrt")
    for loaded in (program, mlrt.load(tmp_path / "m.mlrt")):
        assert_same_outputs(loaded.run_sync(x).values(), want)
