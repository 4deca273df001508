"""What was loaded does not depend on its files."""

import os
import shutil

import numpy as np
import onnx
import pytest

import mlrt
from mlrt import files
from mlrt.cli import tensor_io
from tests.frontends.onnx.builders import model_of, node
from tests.helpers import assert_same, floats

X, W = floats(200, 200), floats(200, 200) + 1


def traced(suffix):
    def save(folder, weights):
        mlrt.trace(lambda x: x + weights, X).save(folder / f"m{suffix}")
        return folder / f"m{suffix}"

    return save


def exported(**options):
    def save(folder, weights):
        model = model_of([node("Add", "x w")], {"x": X}, initializers={"w": weights})
        onnx.save(model, folder / "m.onnx", **options)
        return folder / "m.onnx"

    return save


def converted(folder, weights):
    from tests.frontends.tflite.model_builder import Model

    graph = Model().graph()
    y = graph.op("ADD", graph.input(shape=X.shape), graph.constant(weights))
    (folder / "m.tflite").write_bytes(graph.returns(y).bytes())
    return folder / "m.tflite"


FORMATS = {
    "mlrt": traced(".mlrt"),
    "mlir": traced(".mlir"),
    "onnx": exported(),
    "external": exported(save_as_external_data=True, location="w.bin"),
    "tflite": converted,
}
each_format = pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)


@each_format
def test_a_program_outlives_its_files(tmp_path, save):
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    program = mlrt.load(save(old, W))
    save(new, -W)
    shutil.copytree(new, old, dirs_exist_ok=True)  # In place, as `cp` writes.
    assert_same(list(program(X).values()), [X + W])
    for path in old.iterdir():
        os.truncate(path, 0)
    program.save(tmp_path / "again.mlrt")
    assert_same(list(mlrt.load(tmp_path / "again.mlrt")(X).values()), [X + W])


@each_format
def test_a_mapped_program_outlives_a_rename(tmp_path, save):
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    program = mlrt.load(save(old, W), mmap=True)
    save(new, -W)
    for path in new.iterdir():
        path.replace(old / path.name)
    assert_same(list(program(X).values()), [X + W])


@each_format
def test_a_file_that_is_written_during_the_load_is_refused(tmp_path, monkeypatch, save):
    path, version_of = save(tmp_path, W), files.version_of
    largest = max(tmp_path.iterdir(), key=os.path.getsize)

    def and_then_a_write(file):
        version = version_of(file)
        os.utime(largest, ns=(0, largest.stat().st_mtime_ns + 10**10))
        return version

    monkeypatch.setattr(files, "version_of", and_then_a_write)
    with pytest.raises(mlrt.ProgramError, match="changed while it was being read"):
        mlrt.load(path)


def test_checkpoints_and_command_line_inputs_outlive_their_files(tmp_path):
    variable = mlrt.Variable(W)
    mlrt.save_checkpoint(checkpoint := tmp_path / "w.safetensors", {"w": variable})
    variable.assign(X)
    mlrt.load_checkpoint(checkpoint, {"w": variable})
    np.save(array := tmp_path / "x.npy", X)
    specs = dict.fromkeys(["x", "w"], mlrt.TensorSpec(None, "float32"))
    inputs = tensor_io.read_inputs([f"x={array}", str(checkpoint)], specs)
    for path in (checkpoint, array):
        path.write_bytes(bytes(path.stat().st_size))
    assert_same([np.asarray(variable), inputs["w"], inputs["x"]], [W, W, X])
