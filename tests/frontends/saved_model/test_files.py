"""Finding a SavedModel's files, and refusing those that are missing or damaged."""

import sys

import numpy as np
import pytest

import mlrt
from mlrt.cli import main
from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.bundle import slice_key
from mlrt.frontends.saved_model.sorted_table import read_table
from tests.frontends.saved_model.builders import node, table_block, table_file, write_model
from tests.frontends.saved_model.recorded_calls import read_calls, replay

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
INDEX, SHARD = "variables/variables.index", "variables/variables.data-00000-of-00001"


def test_a_folder_of_versions_gives_the_newest(tmp_path):
    for version, op in (("2", "Neg"), ("0010", "Square"), ("9", "Abs"), ("temp-11", "Exp")):
        write_model(tmp_path / version, node("y", op, "x"))
    assert mlrt.load(tmp_path)([-3])["y"] == 9
    assert mlrt.load(tmp_path / "2")([-3])["y"] == 3
    (tmp_path / "12").mkdir()
    with pytest.raises(mlrt.ProgramError, match="12: this is the newest version, but it has no"):
        mlrt.load(tmp_path)


def test_the_graph_file_names_its_model(copy_of):
    folder = copy_of("tables")
    replay(mlrt.load(folder / "saved_model.pb"), *read_calls(folder))


def test_a_folder_with_no_model(tmp_path):
    with pytest.raises(mlrt.ProgramError, match="holds no model: it has no saved_model.pb"):
        mlrt.load(tmp_path)
    write_model(tmp_path / "export", node("y", "Neg", "x"))
    with pytest.raises(mlrt.ProgramError, match=r"did you mean .*export\?"):
        mlrt.load(tmp_path)


def flip_a_bit(data):
    return data[:20] + bytes([data[20] ^ 1]) + data[21:]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, None, "the file is missing"),
        (SHARD, lambda data: data[:-1], r"it is truncated: it has [\d,]+ of [\d,]+ bytes"),
        (SHARD, lambda data: LFS_POINTER, "this is a Git LFS pointer"),
        (SHARD, flip_a_bit, "it is damaged: the checksum of '.*' is wrong"),
        (INDEX, None, "the file is missing"),
        (INDEX, lambda data: data[:-1], "it is truncated"),
        (INDEX, lambda data: LFS_POINTER, "this is a Git LFS pointer"),
        (INDEX, flip_a_bit, "it is damaged: a block's checksum is wrong"),
        ("saved_model.pb", lambda data: b"", "the file is empty"),
        ("saved_model.pb", lambda data: data[:-100], "it is truncated"),
        ("saved_model.pb", lambda data: LFS_POINTER, "this is a Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named(copy_of, name, change, message, mmap):
    path = (folder := copy_of("v1_dynamic_rnn")) / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(mlrt.ProgramError, match=f"{path.name}: {message}"):
        mlrt.load(folder, mmap=mmap)


def test_a_tensor_that_no_signature_uses_is_checked_too(copy_of):
    path = (folder := copy_of("convnet_keras3")) / SHARD
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(mlrt.ProgramError, match="checksum of '_CHECKPOINTABLE_OBJECT_GRAPH' is"):
        mlrt.load(folder)


def test_every_shard_must_be_there(copy_of):
    folder = copy_of("state")
    shards = sorted(folder.glob("variables/*.data-*"))
    assert len(shards) > 1
    shards[-1].unlink()
    with pytest.raises(mlrt.ProgramError, match=f"{shards[-1].name}: the file is missing"):
        mlrt.load(folder)


def test_variables_of_another_model(copy_of, saved_models):
    folder = copy_of("v1_dynamic_rnn")
    for name in (INDEX, SHARD):
        (folder / name).write_bytes((saved_models / "v1_control_flow" / name).read_bytes())
    with pytest.raises(mlrt.ProgramError, match="it lacks '.*', so it may belong to another model"):
        mlrt.load(folder)


def test_a_compressed_index(copy_of):
    folder = copy_of("v1_dynamic_rnn")
    block = table_block(read_table((folder / INDEX).read_bytes()))
    (folder / INDEX).write_bytes(table_file(block, compression=1))
    replay(mlrt.load(folder), read_calls(folder)[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": 4}, "4 bytes cannot hold 'weights'"),
        ({"shard_id": 1}, "a tensor has no place in any shard"),
        ({"dtype": 3}, "the saved value of the variable 'weights': expected"),
        ({"slices": [{"extent": [{}, {}]}]}, "the slices of 'weights' do not make up its shape"),
    ],
)
def test_an_entry_that_does_not_fit(copy_of, fields, message):
    folder = copy_of("v1_control_flow")
    table = read_table((folder / INDEX).read_bytes())
    table[b"weights"] += protos.BundleEntry(**fields).SerializeToString()
    (folder / INDEX).write_bytes(table_file(table_block(table)))
    with pytest.raises(mlrt.ProgramError, match=message):
        mlrt.load(folder)


def test_the_keys_of_slices_sort_as_their_numbers_do():
    numbers = [-1, 0, 63, 64, 8191, 8192, 2**20, 2**40, 2**63 - 1]
    keys = [slice_key(b"v", [(number, 1)]) for number in numbers]
    assert keys == sorted(set(keys))


def test_a_missing_asset(copy_of):
    (folder := copy_of("tables")).joinpath("assets/prices.csv").unlink()
    with pytest.raises(mlrt.ProgramError, match="prices.csv: the file is missing"):
        mlrt.load(folder)


@pytest.mark.parametrize("name", ["../outside.txt", "/outside.txt"])
def test_an_asset_must_be_in_the_folder(tmp_path, name):
    asset = f'asset_file_def {{ tensor_info {{ name: "a:0" }} filename: "{name}" }}'
    with pytest.raises(mlrt.ProgramError, match="is outside the model's folder"):
        mlrt.load(write_model(tmp_path, node("y", "Neg", "x"), extra=asset))


def test_the_graph_for_serving_is_chosen(tmp_path):
    assert mlrt.load(write_model(tmp_path, node("y", "Neg", "x"), tags=["train", "serve"]))
    with pytest.raises(mlrt.ProgramError, match="no graph is tagged 'serve': it has train; eval"):
        mlrt.load(write_model(tmp_path, node("y", "Neg", "x"), tags=["train", "eval"]))


def test_a_program_does_not_depend_on_its_folder(copy_of):
    folder = copy_of("tables")
    program, calls = mlrt.load(folder), read_calls(folder)
    for path in folder.glob("*/*"):
        path.write_bytes(b"")
    replay(program, calls[-1])
    assert str(folder) not in program.text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.ort", b"x", "onnxruntime's own .ort format; load the .onnx file"),
        ("model.onnx", b"\x14\0\0\0ORTM\0\0", "onnxruntime's own .ort format"),
        ("model.H5", b"x", r"model\.export\(folder\)"),
        ("model.keras", b"x", r"model\.export\(folder\)"),
        ("frozen.pb", b"x", "a frozen graph has no signature"),
        ("model.pth", b"x", "mlrt.from_torch"),
    ],
)
def test_other_formats_get_advice(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(mlrt.ProgramError, match=message):
        mlrt.load(tmp_path / name)


def test_without_the_extra(saved_models, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mlrt.frontends.saved_model")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(mlrt.frontends, "saved_model")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(mlrt.ProgramError, match="needs an extra: pip install .*tensorboard"):
        mlrt.load(saved_models / "state")


@pytest.mark.parametrize(
    "arguments",
    ["info", "dis", "explain", "cost", "run -i x=[2]", "profile -i x=[2]", "compile -o out.mlrt"],
)
def test_commands_take_a_folder(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model" / "1", node("y", "Neg", "x"))
    command, *options = arguments.split()
    monkeypatch.setattr(sys, "argv", ["mlrt", command, "model", *options])
    with pytest.raises(SystemExit) as exited:
        main()
    assert exited.value.code == 0
    if command == "compile":
        assert mlrt.load("out.mlrt")(np.float32([2]))["y"] == -2


def test_an_asset_may_link_only_to_the_models_own_files(copy_of, tmp_path):
    asset = (folder := copy_of("tables")) / "assets/prices.csv"
    asset.symlink_to(inside := asset.rename(folder / "prices"))
    replay(mlrt.load(folder), read_calls(folder)[0])
    inside.symlink_to(inside.rename(tmp_path / "private"))
    with pytest.raises(mlrt.ProgramError, match="prices.csv: it is a link that leads outside"):
        mlrt.load(folder)
