"""What is said of files and folders that people bring, and that are not models."""

import re

import onnx
import pytest

import mlrt
from mlrt.frontends.file_kinds import as_path


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ("a.safetensors", "a.safetensors", "weights but no graph"),
        ("a.joblib", "a.joblib", "skl2onnx"),
        ("a.onnx.data", "a.onnx.data", "load the .onnx beside it"),
        ("hub/config.json hub/onnx/model.onnx", "hub", "did you mean hub/onnx/model.onnx?"),
        ("hub/a.json hub/a.safetensors", "hub", "it has a.safetensors: this holds weights"),
        ("store/1/model.onnx store/2/model.onnx", "store", "did you mean store/2/model.onnx?"),
        ("net/saved_model.pb net/variables/variables.index", "net/variables", "did you mean net?"),
    ],
)
def test_the_error_says_what_to_load_instead(tmp_path, monkeypatch, files, given, message):
    monkeypatch.chdir(tmp_path)
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    with pytest.raises(mlrt.ProgramError, match=re.escape(message)):
        mlrt.load(given)


@pytest.mark.parametrize("source", [b"\x08\x0a", onnx.ModelProto()])
def test_a_model_in_memory_is_pointed_to_the_backend(source):
    with pytest.raises(TypeError, match=r"load takes a path, not .*mlrt\.backend\.prepare"):
        as_path(source)
