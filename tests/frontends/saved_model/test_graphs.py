"""Signatures, state and the options of `load`, and graphs that are malformed or unsupported."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlrt
from mlrt.frontends.saved_model import protos
from tests.frontends.saved_model.builders import call, constant, function, node, write_model
from tests.frontends.saved_model.recorded_calls import assert_matches, read_calls

X = np.float32([1, -2])


def test_the_default_signature_is_the_entry(saved_models):
    program = mlrt.load(saved_models / "convnet_keras3")
    recorded = read_calls(saved_models / "convnet_keras3")[0]
    for each in (program, program["serve"]):
        assert_matches(each(*recorded.inputs.values())["output_0"], recorded.outputs["output_0"])
    assert program.text().count("nn.conv(") == 2  # The two signatures share one copy.


def test_only_written_variables_are_variables(saved_models):
    program = mlrt.load(saved_models / "state")
    assert sorted(program.variables) == ["history", "total"]
    program.variables["total"].assign(np.float32([1, 2, 3, 4]))
    assert program(np.zeros(60, np.float32))["after"].tolist() == [1, 2, 3, 4]


def test_concurrent_calls_lose_no_update(saved_models):
    program = mlrt.load(saved_models / "v1_counter")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(program["add"], [1] * 200))
    assert program["get"]()["count"] == 205


def test_unsupported_signatures_are_left_out(saved_models, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = mlrt.load(saved_models / "partly_unsupported")
    assert program["double"](X)["output_0"].tolist() == [2, -4]
    missing = r"unsupported operators: Lgamma \(1 node\), PyFunc \(1 node\); mlrt never runs Python"
    for ask in (lambda: program["serving_default"], lambda: program(X)):
        with pytest.raises(mlrt.ProgramError, match=missing):
            ask()
    for name, op in (("reads_file", "ReadFile"), ("writes_file", "WriteFile")):
        assert f"the signature '{name}' is left out: unsupported operators: {op}" in caplog.text
        with pytest.raises(mlrt.ProgramError, match=f"{op}.*never lets a model touch files"):
            program[name]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_a_saved_program_remembers_what_was_left_out(saved_models, tmp_path, suffix):
    mlrt.load(saved_models / "partly_unsupported").save(path := tmp_path / f"model{suffix}")
    program = mlrt.load(path)
    assert program["double"](X)["output_0"].tolist() == [2, -4]
    for ask in (lambda: program["serving_default"], lambda: program(X)):
        with pytest.raises(mlrt.ProgramError, match="Lgamma.*exports 'double'$"):
            ask()


def test_an_unsupported_write_is_not_dropped(tmp_path):
    write_model(
        tmp_path,
        node("v", "VariableV2", dtype="type: DT_FLOAT", shape="shape {}"),
        node("write", "CountUpTo", "v"),
        node("written", "Identity", "write"),
        node("y", "Neg", "x", "^written"),
    )
    model = protos.SavedModel.FromString((file := tmp_path / "saved_model.pb").read_bytes())
    listed = model.meta_graphs[0].meta_info_def.stripped_op_list.op
    listed.add(name="CountUpTo", input_arg=[{"name": "ref", "is_ref": True}])
    file.write_bytes(model.SerializeToString())
    with pytest.raises(mlrt.ProgramError, match="unsupported operators: CountUpTo"):
        mlrt.load(tmp_path)


@pytest.mark.parametrize(("dtype", "tolerance"), [("DT_FLOAT", 2e-5), ("DT_DOUBLE", 1e-7)])
def test_erfc_keeps_its_relative_precision(tmp_path, dtype, tolerance):
    casts = ({"DstT": f"type: {name}"} for name in (dtype, "DT_FLOAT"))
    nodes = node("z", "Cast", "x", **next(casts)), node("y", "Cast", "erfc", **next(casts))
    program = mlrt.load(write_model(tmp_path, node("erfc", "Erfc", "z"), *nodes))
    x = np.float32([*np.linspace(-9, 9, 181), -np.inf, np.inf, np.nan])
    np.testing.assert_allclose(program(x)["y"], list(map(math.erfc, x)), tolerance)


def test_a_gelu_gets_the_fast_form_of_erfc(tmp_path):
    nodes = [
        constant("half", "DT_FLOAT", "float_val: 0.5"),
        constant("root", "DT_FLOAT", "float_val: 0.70710678"),
        node("negated", "Neg", "x"),
        node("scaled", "Mul", "negated", "root"),
        node("erfc", "Erfc", "scaled"),
        node("halved", "Mul", "half", "x"),
    ]
    gelu = mlrt.load(write_model(tmp_path, *nodes, node("y", "Mul", "halved", "erfc")))
    np.testing.assert_allclose(gelu(X)["y"], [0.8413447, -0.0455003], 1e-5)
    assert "np.exp" not in gelu.text()
    normal_cdf = mlrt.load(write_model(tmp_path, *nodes, node("y", "Mul", "half", "erfc")))
    np.testing.assert_allclose(normal_cdf(X * 4)["y"], [0.9999683, 6.22096e-16], 1e-4)


def test_a_separator_that_is_not_utf_8_is_not_saved_as_another(tmp_path):
    nodes = [
        node("text", "AsString", "x"),
        constant("separator", "DT_STRING", r'string_val: "\377"'),
        node("split", "StringSplitV2", "text", "separator"),
        node("y", "StringToNumber", "split:1"),
    ]
    program = mlrt.load(write_model(tmp_path, *nodes))
    assert program(X)["y"].tolist() == [1, -2]
    with pytest.raises(mlrt.ProgramError, match="cannot be written as UTF-8"):
        program.save(tmp_path / "model.mlrt")


def test_an_unsupported_node_that_no_output_needs(tmp_path):
    folder = write_model(tmp_path, node("y", "Neg", "x"), node("loss", "Lgamma", "y"))
    assert mlrt.load(folder)(X)["y"].tolist() == [-1, 2]


def initializer(name):
    return f'collection_def {{ key: "legacy_init_op" value {{ node_list {{ value: "{name}" }} }} }}'


def test_a_failed_initialiser_harms_only_what_it_initialises(tmp_path):
    nodes = [
        node("v", "VariableV2", dtype="type: DT_FLOAT", shape="shape {}"),
        node("first", "PyFunc"),
        node("init", "Assign", "v", "first"),
    ]
    assert mlrt.load(
        write_model(tmp_path, *nodes, node("y", "Neg", "x"), extra=initializer("init"))
    )
    write_model(tmp_path, *nodes, node("y", "Add", "x", "v"), extra=initializer("init"))
    with pytest.raises(mlrt.ProgramError, match="'v' has no value: .*PyFunc is not supported"):
        mlrt.load(tmp_path)


def test_a_table_is_filled_only_from_assets(tmp_path):
    (tmp_path / "words.txt").write_text("a\n")
    nodes = [
        node("table", "HashTableV2", key_dtype="type: DT_STRING", value_dtype="type: DT_INT64"),
        constant("path", "DT_STRING", 'string_val: "words.txt"'),
        node(
            "init",
            "InitializeTableFromTextFileV2",
            "table",
            "path",
            key_index="i: -2",
            value_index="i: -1",
        ),
        node("y", "LookupTableSizeV2", "table"),
    ]
    with pytest.raises(mlrt.ProgramError, match="'words.txt' is not an asset of the model"):
        mlrt.load(write_model(tmp_path, *nodes, extra=initializer("init")))


def chain(depth, calls):
    """Functions f0, f1, ..., of which each calls the next `calls` times."""
    names = ["x", *(f"c{number}:output:0" for number in range(calls))]
    return [
        *(
            function(
                f"f{i}", names[-1], *(call(f"c{n}", f"f{i + 1}", names[n]) for n in range(calls))
            )
            for i in range(depth)
        ),
        function(f"f{depth}", "x"),
    ]


@pytest.mark.parametrize(
    ("nodes", "functions", "message"),
    [
        ([node("y", "Add", "x", "z"), node("z", "Neg", "y")], [], "the graph has a cycle"),
        ([node("y", "Neg", "x", "^y")], [], "the graph has a cycle"),
        ([call("y", "f", "x")], [function("f", "c:output:0", call("c", "f", "x"))], "have a cycle"),
        ([call("y", "f0", "x")], chain(60, 1), "nested over 48 deep"),
        ([call("y", "f0", "x")], chain(40, 2), "used over 32 times each"),
        ([call("y", "f", "x")], [], "the function 'f' does not exist"),
        ([node("y", "Neg", "z")], [], "the node 'z', which does not exist"),
        ([node("y", "Neg", "x"), node("y", "Abs", "x")], [], "two nodes are named 'y'"),
        ([node("y", "Neg", "z:1"), node("z", "Neg", "x")], [], "its output 1 is not supported"),
        ([node("y", "Neg", "p"), node("p", "Placeholder")], [], "does not list it as an input"),
        ([node("y", "Lgamma", "x")], [], r"unsupported operators: Lgamma \(1 node\)"),
        ([node("y", "Identity", "x", "^w"), node("w", "WriteFile")], [], "WriteFile"),
        ([node("y", "RestoreV2", "x", "x", "x")], [], "never lets a model touch files"),
        ([node("y", "Switch", "x", "x")], [], "no Merge follows the Switch 'y'"),
    ],
)
def test_a_graph_that_cannot_run(tmp_path, nodes, functions, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        mlrt.load(write_model(tmp_path, *nodes, functions=functions))


def test_a_function_as_an_operator(tmp_path):
    negate = function("Negate", "n:y:0", node("n", "Neg", "x"))
    folder = write_model(tmp_path, node("y", "Negate", "x"), functions=[negate])
    assert mlrt.load(folder)(X)["y"].tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("op", "mean", "deviation"), [("RandomUniform", 0.5, 0.289), ("RandomStandardNormal", 0, 1)]
)
def test_random_numbers(tmp_path, op, mean, deviation):
    nodes = node("sizes", "Shape", "x"), node("y", op, "sizes", dtype="type: DT_FLOAT")
    program = mlrt.load(write_model(tmp_path, *nodes))
    first, second = (program(np.zeros(10**5, np.float32))["y"] for _ in range(2))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.03)
    assert (first != second).any()


def test_random_integers(tmp_path):
    bounds = [constant(name, "DT_INT32", f"int_val: {n}") for name, n in (("low", -1), ("high", 2))]
    nodes = node("sizes", "Shape", "x"), node("y", "RandomUniformInt", "sizes", "low", "high")
    program = mlrt.load(write_model(tmp_path, *bounds, *nodes))
    assert set(program(np.zeros(1000, np.float32))["y"].tolist()) == {-1, 0, 1}


def test_errors_at_run_time_name_their_cause(saved_models):
    with pytest.raises(mlrt.KernelError, match="an assertion failed: x must be positive"):
        mlrt.load(saved_models / "operators_control_flow")["asserted"](-np.ones((1, 4), "f"))
    parse = mlrt.parse("""
        func.func @main(%x: tensor<?x!mlrt.string>) -> tensor<?x1x!mlrt.string> {
          %y = nn.example_features(%x) {keys = ["a"]}
          return %y
        }""")
    with pytest.raises(mlrt.KernelError, match="record 1 is not a serialized tf.train.Example"):
        parse([b"", b"\xff\xff"])


def test_text_and_bytes_are_alike(saved_models):
    program = mlrt.load(saved_models / "tables")
    for words in (["tea", "é"], [b"tea", "é".encode()], np.array([b"tea", b"\xff"])):
        assert program(words)["output_0"].tolist() == [1.5, 0.25]


def test_shapes_replace_the_declared_ones(saved_models):
    (name,) = mlrt.load(saved_models / "convnet_keras3").input_names
    program = mlrt.load(saved_models / "convnet_keras3", shapes={name: (2, "side", "side", 3)})
    assert program.outputs["output_0"].shape == (2, 4)
    with pytest.raises(mlrt.InputError, match="unknown input 'image'"):
        mlrt.load(saved_models / "convnet_keras3", shapes={"image": (1,)})


def test_trainable_weights_have_gradients(saved_models):
    program = mlrt.load(saved_models / "convnet_keras3", trainable=True)
    assert not [name for name in program.variables if "moving" in name]
    images = np.ones((1, 8, 8, 3), np.float32)
    (bias,) = (x for name, x in program.variables.items() if name.endswith("dense/bias"))

    @mlrt.function
    def gradient(x):
        with mlrt.GradientTape() as tape:
            loss = -np.log(program(x)["output_0"][0, 0])
        return tape.gradient(loss, bias)

    want = program(images)["output_0"][0] - [1, 0, 0, 0]
    np.testing.assert_allclose(gradient(images), want, atol=1e-5)


def test_outputs_name_tensors_inside_functions(tmp_path):
    inner = function("f", "b:y:0", node("a", "Square", "x"), node("b", "Lgamma", "a:y:0"))
    nodes = node("n", "Neg", "x"), call("c", "f", "n"), call("y", "f", "c")
    folder = write_model(tmp_path, *nodes, functions=[inner])
    results = mlrt.load(folder, outputs=["c/a", "n:0"])(X)
    assert {name: x.tolist() for name, x in results.items()} == {"c/a": [1, 4], "n:0": [-1, 2]}
    with pytest.raises(mlrt.InputError, match="unknown tensor 'a': did you mean .*'c/a'"):
        mlrt.load(folder, outputs="a")


def test_outputs_of_a_keras_layer(saved_models):
    folder = saved_models / "convnet_keras3"
    recorded = read_calls(folder)[0]
    program = mlrt.load(folder, outputs="functional/dense/BiasAdd")
    (logits,) = program(**recorded.inputs).values()
    assert_matches(mlrt.nn.softmax(logits), recorded.outputs["output_0"])


def test_sparse_and_ragged_tensors_are_split_into_parts(tmp_path):
    parts = 'indices_tensor_name: "i:0" values_tensor_name: "x:0" dense_shape_tensor_name: "s:0"'
    matrix = "dtype: DT_FLOAT tensor_shape { dim { size: -1 } dim { size: -1 } }"
    components = 'components { name: "d:0" } components { name: "s:0" }'
    signature = f"""signature_def {{ key: "parts" value {{
        inputs {{ key: "a" value {{ coo_sparse {{ {parts} }} {matrix} }} }}
        outputs {{ key: "b" value {{ composite_tensor {{ {components} }} }} }}
    }} }}"""
    nodes = [
        *(node(name, "Placeholder") for name in "is"),
        constant("zero", "DT_FLOAT", ""),
        node("d", "SparseToDense", "i", "s", "x", "zero"),
        node("y", "Neg", "x"),
    ]
    program = mlrt.load(write_model(tmp_path, *nodes, extra=signature))["parts"]
    assert program.input_names == ("a/indices", "a/values", "a/dense_shape")
    results = {name: x.tolist() for name, x in program([[0, 1]], [7], [1, 2]).items()}
    assert results == {"b/0": [[0, 7]], "b/1": [1, 2]}


def test_a_table_whose_keys_are_not_text(tmp_path):
    pair = "dim { size: 2 }"
    nodes = [
        node("table", "HashTableV2", key_dtype="type: DT_STRING", value_dtype="type: DT_FLOAT"),
        constant("keys", "DT_STRING", r'string_val: "\377" string_val: "a"', pair),
        constant("values", "DT_FLOAT", "float_val: 5 float_val: 6", pair),
        node("init", "LookupTableImportV2", "table", "keys", "values"),
        node("y", "LookupTableFindV2", "table", "keys", "x"),
    ]
    program = mlrt.load(write_model(tmp_path, *nodes, extra=initializer("init")))
    assert program(X)["y"].tolist() == [5, 6]


def test_a_back_edge_outside_a_loop(tmp_path):
    write_model(tmp_path, node("y", "Identity", "z"), node("z", "NextIteration", "y"))
    with pytest.raises(mlrt.ProgramError, match="cycle through 'z', which is in no loop"):
        mlrt.load(tmp_path)


def test_reading_a_list_does_not_fill_its_later_slots(tmp_path):
    nodes = [
        constant("any_shape", "DT_INT32", "int_val: -1"),
        constant("slots", "DT_INT32", "int_val: 2000000000"),
        constant("index", "DT_INT32", "int_val: 1"),
        node("empty", "TensorListReserve", "any_shape", "slots", element_dtype="type: DT_FLOAT"),
        node("list", "TensorListSetItem", "empty", "index", "x"),
        node("y", "TensorListGetItem", "list", "index", "any_shape"),
    ]
    assert mlrt.load(write_model(tmp_path, *nodes))(X)["y"].tolist() == [1, -2]
