import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import mlrt
from tests.helpers import assert_same, floats


def model_of(nodes, inputs, outputs=("y",), stored=None, opset=17, shape=lambda x: x.shape):
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape(x))
        for name, x in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()]
    graph = helper.make_graph(
        nodes, "g", infos, [onnx.ValueInfoProto(name=n) for n in outputs], tensors
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


@pytest.fixture
def load(tmp_path):
    def load(model):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return mlrt.load(tmp_path / "model.onnx")

    return load


def peer(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options)


X = floats(2, 4, 9, 8)
WINDOWS = [
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
    {"auto_pad": "SAME_UPPER", "strides": [3, 1]},
    {"auto_pad": "VALID", "dilations": [2, 3]},
]
CASES = [
    *(
        ("Conv", 11, [X, floats(6, 2, 3, 2), floats(6)], {"group": 2, **window})
        for window in WINDOWS
    ),
    *(("MaxPool", 12, [X], {"kernel_shape": [3, 2], **window}) for window in WINDOWS),
    (
        "MaxPool",
        12,
        [X],
        {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "storage_order": 1},
    ),
    ("Conv", 11, [floats(2, 16, 200, 200), floats(8, 16, 3, 3)], {}),
    ("Conv", 11, [floats(1, 2, 5, 6, 7), floats(3, 2, 2, 3, 1)], {}),
    *(("Softmax", opset, [X], {"axis": axis}) for opset in (11, 13) for axis in (0, 1, -2, 3)),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
    ("Slice", 13, [X, np.array([-99]), np.array([-100]), np.array([2]), np.array([-1])], {}),
    ("Slice", 13, [X, np.array([1, 3]), np.array([2, 0]), None, np.array([1, -2])], {}),
    ("Unsqueeze", 11, [X], {"axes": [5, 0]}),
    ("Reshape", 13, [X, np.array([0, -1, 0])], {}),
    ("Gather", 11, [X, np.array([[-1], [0]], "i4")], {"axis": -2}),
    ("ReduceMean", 11, [X], {"axes": [0, -1], "keepdims": 0}),
    ("ReduceMean", 18, [np.array([[-7, 2], [3, 4]], "i4"), np.array([1])], {}),
    ("ReduceMean", 18, [X, np.array([], "i8")], {}),
    ("Div", 14, [np.array([-7, 7, 9]), np.array([2, -2, 3])], {}),
    ("Pow", 15, [np.array([2, -1, 1, 3]), np.array([-1, -3, -2, 3])], {}),
    ("Pow", 15, [np.array([2, 9], "i4"), np.array([0.5, 0.5], "f4")], {}),
    ("MatMul", 13, [floats(8), X.transpose(0, 1, 3, 2).copy()], {}),
    ("Cast", 13, [np.array(["1.5", "-INF", "1e3"], object)], {"to": onnx.TensorProto.FLOAT}),
    ("Not", 13, [X > 0], {}),
]
KNOWLEDGE = {
    "static": lambda x: x.shape,
    "dynamic": lambda x: [None] * x.ndim,
    "unranked": lambda x: None,
}


@pytest.mark.parametrize("knowledge", [*KNOWLEDGE, "constant"])
@pytest.mark.parametrize(
    ("name", "opset", "operands", "given"), CASES, ids=[case[0] for case in CASES]
)
def test_operators_match_onnxruntime(load, name, opset, operands, given, knowledge):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    inputs = {n: x for n, x in zip(names, operands, strict=True) if n}
    outputs = ["y", "indices"] if name == "MaxPool" else ["y"]
    nodes = [helper.make_node(name, names, outputs, **given)]
    want = peer(model_of(nodes, inputs, outputs, opset=opset).SerializeToString()).run(None, inputs)
    stored = {n: inputs.pop(n) for n in list(inputs)[1:]} if knowledge == "constant" else {}
    model = model_of(
        nodes, inputs, outputs, stored, opset, KNOWLEDGE.get(knowledge, KNOWLEDGE["dynamic"])
    )
    assert_same(list(load(model).run_sync(inputs).values()), want, 1e-4)


def test_all_unsupported_operators_are_listed_at_once(load):
    inner = helper.make_graph([helper.make_node("Softest", ["x"], ["h"])], "inner", [], [])
    nodes = [
        helper.make_node("Custom", ["x"], ["a"], domain="my.ops", body=inner),
        helper.make_node("Dot", ["a"], ["b"]),
        helper.make_node("Dot", ["b"], ["y"]),
    ]
    with pytest.raises(
        mlrt.ProgramError, match=r"Dot \(2 nodes\), Softest \(1 node\), my.ops.Custom"
    ):
        load(model_of(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Add", ["x", "b"], ["y"]), ("Relu", ["y"], ["b"])], "cycle"),
        ([("Add", ["x", "ghost"], ["y"])], "nothing computes its input 'ghost'"),
        ([("Relu", ["x"], ["z"])], "nothing computes output 'y'"),
        ([("Add", ["x"], ["y"])], "missing a required argument"),
        ([("MatMul", ["x", "x"], ["y"])], 'node "MatMul -> y": np.matmul: cannot multiply'),
    ],
)
def test_broken_graphs(load, nodes, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        load(model_of([helper.make_node(*node) for node in nodes], {"x": X}))


def test_unsorted_nodes_and_unknown_attributes(load):
    nodes = [helper.make_node("Neg", ["a"], ["y"]), helper.make_node("Relu", ["x"], ["a"])]
    np.testing.assert_array_equal(load(model_of(nodes, {"x": X})).run_sync(X)["y"], -X.clip(0))
    with pytest.raises(mlrt.ProgramError, match="alpha"):
        load(model_of([helper.make_node("Relu", ["x"], ["y"], alpha=0.1)], {"x": X}))


def test_external_data(tmp_path):
    model = model_of([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X}, stored={"w": X})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    np.testing.assert_array_equal(mlrt.load(tmp_path / "m.onnx").run_sync(X)["y"], 2 * X)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(mlrt.ProgramError, match="'w.bin' is missing"):
        mlrt.load(tmp_path / "m.onnx")


def test_damaged_models_raise_only_mlrt_errors(tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], strides=[2, 1], auto_pad="SAME_UPPER"),
        helper.make_node("MaxPool", ["c"], ["p"], kernel_shape=[2, 2]),
        helper.make_node("Reshape", ["p", "shape"], ["r"]),
        helper.make_node("Softmax", ["r"], ["y"], axis=1),
    ]
    data = model_of(
        nodes, {"x": X}, stored={"w": floats(1, 4, 1, 1), "shape": [0, -1]}
    ).SerializeToString()
    refused = 0
    for at in range(len(data)):
        for damaged in (
            data[:at],
            *(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for bit in (1, 8, 128)),
        ):
            (tmp_path / "m.onnx").write_bytes(damaged)
            try:
                mlrt.load(tmp_path / "m.onnx").run_sync(X)
            except mlrt.Error:
                refused += 1
    assert refused > 2 * len(data)


def test_mnist(models):
    loaded, session = mlrt.load(models / "mnist.onnx"), peer(models / "mnist.onnx")
    x = floats(1, 1, 28, 28)
    assert_same(list(loaded.run_sync(x).values()), session.run(None, {"Input3": x}), 1e-4)


IN_A_NEW_PROCESS = """
import sys, numpy as np, mlrt
assert "onnx" not in sys.modules and "llvmlite" not in sys.modules
program = mlrt.load(sys.argv[1] + "/minilm.mlrt")
for index in range(int(sys.argv[2])):
    case = dict(np.load(f"{sys.argv[1]}/{index}.npz"))
    want = case.pop("want")
    np.testing.assert_allclose(program.run_sync(case)["last_hidden_state"], want, 0, 1e-4)
assert "onnx" not in sys.modules
"""


def test_minilm_from_saved_bytecode_in_a_new_process(minilm, tmp_path):
    loaded, session = mlrt.load(minilm), peer(minilm)
    loaded.save(tmp_path / "minilm.mlrt")
    chance = np.random.default_rng(0)
    shapes = [(1, 1), (1, 2), (1, 17), (3, 7), (5, 33), (1, 128), (16, 40), (1, 512)]
    for index, (batch, length) in enumerate(shapes):
        mask = (np.arange(length) < chance.integers(1, length + 1, (batch, 1))).astype("i8")
        mask[1:2] = 0  # A row that is all padding.
        inputs = {
            "input_ids": chance.integers(0, 30522, mask.shape) * mask,
            "attention_mask": mask,
            "token_type_ids": chance.integers(0, 2, mask.shape),
        }
        np.savez(tmp_path / f"{index}.npz", want=session.run(None, inputs)[0], **inputs)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path, str(len(shapes))], check=True)

    assert loaded.run_sync(*np.zeros((3, 0, 5), "i8"))["last_hidden_state"].shape == (0, 5, 384)
    with pytest.raises(
        mlrt.KernelError, match='word_embeddings/Gather".*index 30522 is out of bounds'
    ):
        loaded.run_sync([[30522]], [[1]], [[0]])
    with pytest.raises(mlrt.KernelError, match="embeddings/Add_1.*513"):
        loaded.run_sync(*np.zeros((3, 1, 513), "i8"))
