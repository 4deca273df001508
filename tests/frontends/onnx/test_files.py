"""Reading .onnx files: external data, large tensors, and the errors for broken files."""

import io
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mlrt
from mlrt.frontends.onnx import lazy_parser
from tests.frontends.onnx.builders import graph_of, load, model_of, node
from tests.heap import heap_use
from tests.helpers import assert_same, floats

X = floats(2, 4, 9, 8)
ADD = model_of([node("Add", "x w")], {"x": X}, initializers={"w": X})
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def zip_archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (ADD.SerializeToString()[:999], "truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (zip_archive(), "a zip archive"),
        (b"\x1c\0\0\0TFL3", "a TFLite model"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b'{"model": 1}', "not an ONNX model"),
        (model_of([node("Relu", "x")], {"x": X}, opset=99).SerializeToString(), "opset is 99"),
        (model_of([node("Add", "x x")], {"x": X}, opset=6).SerializeToString(), "opsets 7 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(mlrt.ProgramError, match=f"m.onnx: .*{message}"):
        mlrt.load(tmp_path / "m.onnx")


def test_all_unsupported_operators_are_listed_at_once():
    inner = graph_of([node("Softest", "x")])
    nodes = [node("Custom", "x", "a", domain="my.ops", body=inner)]
    nodes += [node("Dot", "a", "b"), node("Dot", "b")]
    listed = r"Dot \(2 nodes\), Softest \(1 node\), my.ops.Custom"
    with pytest.raises(mlrt.ProgramError, match=listed):
        load(model_of(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x b"), node("Relu", "y", "b")], "cycle"),
        ([node("Add", "x missing")], "nothing computes its input 'missing'"),
        ([node("Relu", "x", "z")], "nothing computes output 'y'"),
        ([node("Relu", "x"), node("Neg", "x")], "'y' is defined twice"),
        ([node("Add", "x")], "missing a required argument"),
        ([node("Relu", "x", alpha=0.1)], "alpha"),
        ([node("Elu", "x", beta=0.1)], "beta"),
        ([node("MatMul", "x x")], 'node "MatMul -> y": np.matmul: cannot multiply'),
        ([node("Shape", "x", "s"), node("Add", "x s")], "one element type"),
    ],
)
def test_broken_graphs(nodes, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        load(model_of(nodes, {"x": X}))


def test_unsorted_nodes():
    program = load(model_of([node("Neg", "a"), node("Relu", "x", "a")], {"x": X}))
    assert_same([program.run_sync(X)["y"]], [-X.clip(0)])


@pytest.mark.parametrize(("side", "message"), [(10**4, "too little data"), (10**6, "too large")])
@pytest.mark.parametrize("data", [{"raw_data": b"1234"}, {"float_data": [1]}, {}])
def test_a_tiny_file_that_declares_an_enormous_tensor(side, message, data):
    model = model_of([node("Relu", "w")])
    model.graph.initializer.add(name="w", dims=[side, side], data_type=1, **data)
    with pytest.raises(mlrt.ProgramError, match=f'"w".*{message}'):
        load(model)


def test_a_tiny_file_that_computes_an_enormous_tensor():
    with pytest.raises(mlrt.ProgramError, match="too large"):
        load(model_of([node("ConstantOfShape", "s")], initializers={"s": [10**6, 10**6]}))


def test_sparse_initializers():
    model = model_of([node("Neg", "w")])
    parts = numpy_helper.from_array(np.array([5]), "w"), numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert load(model).run_sync()["y"].tolist() == [[0, 0], [-5, 0]]


def save_external(path, location):
    """Save a model without its weights, which it expects 8 bytes into the file at `location`."""
    model = onnx.ModelProto.FromString(ADD.SerializeToString())
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    weights.external_data.add(key="offset", value="8")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_through_the_links_of_a_hugging_face_cache(tmp_path):
    save_external(tmp_path / "blobs/1", "data/w.bin")
    (tmp_path / "blobs/2").write_bytes(bytes(8) + X.tobytes())
    (tmp_path / "snapshot/data").mkdir(parents=True)
    (tmp_path / "snapshot/M.ONNX").symlink_to("../blobs/1")
    (tmp_path / "snapshot/data/w.bin").symlink_to("../../blobs/2")
    assert_same([mlrt.load(tmp_path / "snapshot/M.ONNX").run_sync(X)["y"]], [2 * X])


def hub_cache(cache, shared):
    """A snapshot of a Hugging Face cache, with the `shared` files in the cache-wide store."""
    repo = cache / "models--me--m"
    for folder in (repo / "snapshots/0/onnx", repo / "blobs", cache / "blobs/a", cache / "blobs/b"):
        folder.mkdir(parents=True)
    (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
    save_external(repo / "blobs/a", "w.bin")
    (repo / "blobs/b").write_bytes(bytes(8) + X.tobytes())
    for name, blob in (("m.onnx", "a"), ("w.bin", "b")):
        (repo / "snapshots/0/onnx" / name).symlink_to(f"../../../blobs/{blob}")
        if name in shared:
            (repo / "blobs" / blob).rename(cache / "blobs" / blob / "hash")
            (repo / "blobs" / blob).symlink_to(f"../../blobs/{blob}/hash")
    return repo / "snapshots/0/onnx/m.onnx"


@pytest.mark.parametrize("shared", ["m.onnx w.bin", "w.bin", "m.onnx", ""])
def test_external_data_in_the_shared_store_of_a_hugging_face_cache(tmp_path, shared):
    model = hub_cache(tmp_path / "hub", shared)
    (tmp_path / "file.onnx").symlink_to(model)
    (tmp_path / "folder").symlink_to(model.parent)
    for path in (model, tmp_path / "file.onnx", tmp_path / "folder/m.onnx"):
        assert_same([mlrt.load(path).run_sync(X)["y"]], [2 * X])


@pytest.mark.parametrize("escape", ["blob", "store", "folder", "unmarked"])
def test_external_data_cannot_leave_a_hugging_face_cache(tmp_path, escape):
    model, store = hub_cache(tmp_path / "hub", "w.bin"), tmp_path / "hub/blobs"
    if escape == "unmarked":
        (store / ".huggingface-shared-blobs").unlink()
    else:
        moved = {"blob": store / "b/hash", "folder": store / "b", "store": store}[escape]
        moved.symlink_to(moved.rename(tmp_path / "outside"))
    with pytest.raises(mlrt.ProgramError, match="leads outside"):
        mlrt.load(model)


def test_external_data_beside_the_file_that_a_link_names(tmp_path):
    save_external(tmp_path / "store/m.onnx", "w.bin")
    (tmp_path / "store/w.bin").write_bytes(bytes(8) + X.tobytes())
    (tmp_path / "link.onnx").symlink_to("store/m.onnx")
    assert_same([mlrt.load(tmp_path / "link.onnx").run_sync(X)["y"]], [2 * X])


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone.bin", "'gone.bin' is missing"),
        ("short.bin", "truncated"),
        ("pointer.bin", "Git LFS pointer"),
        ("../outside.bin", "relative path without"),
        ("..\\outside.bin", "relative path without"),
        ("{}/outside.bin", "relative path without"),
        ("link.bin", "leads outside"),
        ("loop.bin", "'loop.bin' is missing"),
    ],
)
def test_external_data_that_cannot_be_read(tmp_path, location, message):
    path = save_external(tmp_path / "model/m.onnx", location.format(tmp_path))
    (tmp_path / "outside.bin").write_bytes(bytes(8) + X.tobytes())
    (path.parent / "short.bin").write_bytes(X.tobytes())
    (path.parent / "pointer.bin").write_bytes(LFS_POINTER)
    (path.parent / "link.bin").symlink_to("../outside.bin")
    (path.parent / "loop.bin").symlink_to("loop.bin")
    with pytest.raises(mlrt.ProgramError, match=message):
        mlrt.load(path)


LARGE = floats(150, 150)  # Large enough for `lazy_parser` to leave its data in the file.


def model_with_large_tensors():
    """A model with large tensors as initializers, in a Constant node, and in branches."""
    constant = numpy_helper.from_array(LARGE + 1)
    branch = graph_of([node("Add", "sum inner", "z")], {}, "z", initializers={"inner": LARGE + 2})
    nodes = [
        node("Constant", "", "c", value=constant),
        node("Where", "mask w c", "sum"),
        node("If", "go", then_branch=branch, else_branch=branch),
    ]
    model = model_of(
        nodes, {"go": True}, initializers={"w": LARGE, "mask": np.tile(LARGE, (4, 1, 1)) > 0}
    )
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT  # As `onnx.load` sets it.
    return model


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("shift", range(4))
def test_large_tensors_anywhere_in_a_file(tmp_path, shift, mmap):
    model = model_with_large_tensors()
    model.producer_name = "x" * shift
    onnx.save(model, tmp_path / "m.onnx")
    outputs = mlrt.load(tmp_path / "m.onnx", mmap=mmap).run_sync(True)
    assert_same([outputs["y"]], [load(model).run_sync(True)["y"]])


def test_weights_are_read_once(tmp_path):
    initializers = {"w": floats(1000, 1000)}
    onnx.save(
        model_of([node("Add", "x w")], {"x": floats(1)}, initializers=initializers),
        tmp_path / "m.onnx",
    )
    peak = heap_use(lambda: mlrt.load(tmp_path / "m.onnx")).peak
    with open(tmp_path / "m.onnx", "rb") as file:
        assert lazy_parser.parse(file).ByteSize() < 1000 and peak < 1.2 * initializers["w"].nbytes


def test_damage_around_large_tensors_raises_only_mlrt_errors(tmp_path):
    data, refused = model_with_large_tensors().SerializeToString(), 0
    starts = [data.index((LARGE + n).tobytes()) for n in range(3)]
    for offset in (offset for start in starts for offset in range(start - 24, start)):
        for damaged in (
            data[:offset],
            data[:offset] + bytes([data[offset] ^ 0x81]) + data[offset + 1 :],
        ):
            (tmp_path / "m.onnx").write_bytes(damaged)
            try:
                mlrt.load(tmp_path / "m.onnx")
            except mlrt.ProgramError:
                refused += 1
    assert refused > 72


def test_damaged_models_raise_only_mlrt_errors(tmp_path):
    nodes = [
        node("Conv", "x w", "c", strides=[2, 1], auto_pad="SAME_UPPER"),
        node("MaxPool", "c", "p", kernel_shape=[2, 2]),
        node("Reshape", "p shape", "r"),
        node("Softmax", "r", axis=1),
    ]
    initializers = {"w": floats(1, 4, 1, 1), "shape": [0, -1]}
    data, refused = model_of(nodes, {"x": X}, initializers=initializers).SerializeToString(), 0
    for offset in range(len(data)):
        flipped = (
            data[:offset] + bytes([data[offset] ^ bit]) + data[offset + 1 :] for bit in (1, 8, 128)
        )
        for damaged in (data[:offset], *flipped):
            (tmp_path / "m.onnx").write_bytes(damaged)
            try:
                mlrt.load(tmp_path / "m.onnx").run_sync(X)
            except mlrt.Error:
                refused += 1
    assert refused > 2 * len(data)
