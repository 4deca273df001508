"""A loaded model's large weights are held once, and are still there for whatever needs them."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper

import mlrt
from tests.faults import needs_fork, succeeds_in_child
from tests.frontends.onnx.builders import model_of, node
from tests.heap import heap_use
from tests.helpers import assert_same, floats
from tests.spill_fixtures import resident_bytes, spill_files

WIDTH = 512
X = floats(64, WIDTH)
LAYERS = [(floats(WIDTH, WIDTH, seed=n) / 20, floats(WIDTH, seed=n + 9)) for n in range(6)]
WEIGHT_BYTES = sum(weights.nbytes for weights, _ in LAYERS)


def network(x):
    for weights, bias in LAYERS:
        x = np.tanh(x @ weights + bias)
    return x


def onnx_model(stored=lambda weights: weights, restore=None, **attributes):
    """`network`, with weights `stored` in another form, which the operator `restore` undoes."""
    nodes, initializers = [], {}
    for n, (weights, bias) in enumerate(LAYERS):
        initializers |= {f"s{n}": stored(weights), f"b{n}": bias}
        nodes += [
            node(restore or "Identity", f"s{n}", f"w{n}", **attributes),
            node("Gemm", f"x{n} w{n} b{n}", f"h{n}"),
            node("Tanh", f"h{n}", f"x{n + 1}"),
        ]
    return model_of(nodes, {"x0": X}, f"x{len(LAYERS)}", initializers, shape_info="dynamic")


def saved_onnx(folder, model, **options):
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def in_typed_fields(folder):
    model = onnx_model()
    for tensor in model.graph.initializer:
        tensor.float_data.extend(np.frombuffer(tensor.raw_data, np.float32).tolist())
        tensor.ClearField("raw_data")
    return saved_onnx(folder, model)


def in_bytecode(folder):
    mlrt.trace(network, mlrt.TensorSpec((None, WIDTH), "float32")).save(folder / "m.mlrt")
    return folder / "m.mlrt"


def in_tflite(folder):
    from tests.frontends.tflite.model_builder import Model

    graph = Model().graph()
    x = graph.input(shape=(-1, WIDTH))
    for weights, bias in LAYERS:
        x = graph.op("FULLY_CONNECTED", x, graph.constant(weights.T.copy()), graph.constant(bias))
        x = graph.op("TANH", x)
    (folder / "m.tflite").write_bytes(graph.returns(x).bytes())
    return folder / "m.tflite"


FORMATS = {
    "onnx": lambda folder: saved_onnx(folder, onnx_model()),
    "external": lambda folder: saved_onnx(folder, onnx_model(), save_as_external_data=True),
    "float_data": in_typed_fields,
    "transposed": lambda folder: saved_onnx(folder, onnx_model(np.transpose, "Transpose")),
    "cast": lambda folder: saved_onnx(
        folder, onnx_model(np.float64, "Cast", to=onnx.TensorProto.FLOAT)
    ),
    "mlrt": in_bytecode,
    "tflite": in_tflite,
}


@pytest.fixture(scope="module", params=FORMATS)
def path(request, tmp_path_factory):
    return FORMATS[request.param](tmp_path_factory.mktemp(request.param))


def check(program, x=X):
    assert_same([*program.run_sync(x).values()], [network(x)], 1e-4)


def test_only_the_packed_weights_are_resident(path, spill_folder, tmp_path, launches):
    assert heap_use(lambda: mlrt.load(path)).peak < WEIGHT_BYTES / 2
    program = mlrt.load(path)
    assert spill_files(spill_folder) and resident_bytes(spill_folder) == 0
    for rows in (64, 64, 1):  # A single row may be packed in another way.
        check(program, X[:rows])
        assert launches and resident_bytes(spill_folder) == 0
    program.save(tmp_path / "again.mlrt")
    assert resident_bytes(spill_folder) == 0
    check(mlrt.load(tmp_path / "again.mlrt"))


def test_a_mapped_file_is_not_left_resident_either(path, spill_folder):
    assert heap_use(lambda: mlrt.load(path, mmap=True)).peak < WEIGHT_BYTES / 2
    check(program := mlrt.load(path, mmap=True))
    assert resident_bytes(spill_folder) + resident_bytes(path.parent) < WEIGHT_BYTES / 2
    del program


def test_without_spill_files_the_weights_are_in_memory(path, spill_folder, monkeypatch):
    monkeypatch.setenv("MLRT_SPILL", "0")
    assert heap_use(lambda: mlrt.load(path)).peak > WEIGHT_BYTES
    program = mlrt.load(path)
    assert not spill_files(spill_folder)
    check(program)


@pytest.fixture(params=["onnx", "mlrt"])
def released(request, spill_folder, tmp_path):
    """A program that has packed and released its weights, and whose file has been emptied."""
    program = mlrt.load(path := FORMATS[request.param](tmp_path))
    os.truncate(path, 0)
    check(program)
    assert spill_files(spill_folder) and resident_bytes(spill_folder) == 0
    return program


def test_released_weights_serve_numpy_and_text(released, spill_folder, monkeypatch):
    check(mlrt.parse(released.text()))
    assert resident_bytes(spill_folder) == 0
    monkeypatch.setenv("MLRT_NATIVE", "0")
    check(mlrt.trace(lambda x: released(x), X))


def test_released_weights_serve_gradients(released):
    got = mlrt.grad(lambda x: sum(released(x).values()).sum())(X)
    assert_same([got], [mlrt.grad(lambda x: network(x).sum())(X)], 1e-4)


@needs_fork
def test_a_child_and_its_parent_each_keep_the_weights(released, tmp_path):
    def save_and_check():
        released.save(tmp_path / "again.mlrt")
        check(mlrt.load(tmp_path / "again.mlrt"))

    assert succeeds_in_child(save_and_check)
    save_and_check()


def test_a_program_that_is_shipped_is_spilled_where_it_arrives(released, spill_folder):
    serialisation = pytest.importorskip("mlrt.dask.serialisation")
    before = len(spill_files(spill_folder))
    check(arrived := serialisation.deserialise(serialisation.serialise(released)))
    assert len(spill_files(spill_folder)) > before and resident_bytes(spill_folder) == 0
    del arrived


def test_only_the_rows_that_are_read_of_a_table_are_resident(spill_folder, tmp_path):
    table, ids = floats(32_768, 128), np.array([5, 20_000])
    model = model_of([node("Gather", "table ids")], {"ids": ids}, initializers={"table": table})
    program = mlrt.load(saved_onnx(tmp_path, model))
    assert_same([program.run_sync(ids)["y"]], [table[ids]])
    assert 0 < resident_bytes(spill_folder) <= table.nbytes / 2


def test_floats_in_several_runs_are_joined(tmp_path):
    """Protobuf concatenates the occurrences of a repeated field, so one run need not be all."""
    weights = LAYERS[0][0]
    halves = [onnx.TensorProto(float_data=half.ravel().tolist()) for half in np.split(weights, 2)]
    whole = helper.make_tensor("w", onnx.TensorProto.FLOAT, weights.shape, weights)
    model = model_of([node("MatMul", "x w")], {"x": X})
    model.graph.initializer.append(whole)
    one_run = onnx.TensorProto(float_data=whole.float_data).SerializeToString()
    two_runs = b"".join(half.SerializeToString() for half in halves)
    # A doc string makes room for the second run's header, so that no enclosing length changes.
    model.graph.initializer[0].doc_string = "." * (len(two_runs) - len(one_run) - 2)
    padding = onnx.TensorProto(doc_string=model.graph.initializer[0].doc_string)
    data = model.SerializeToString().replace(padding.SerializeToString(), b"")
    (tmp_path / "m.onnx").write_bytes(data.replace(one_run, two_runs))
    assert_same([mlrt.load(tmp_path / "m.onnx")(X)["y"]], [X @ weights], 1e-4)
