"""Finds the file that a path stands for, and says what to do about one that is no model of ours."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from mlrt import files
from mlrt.errors import ProgramError, escape_controls

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SUFFIXES = (".mlrt", ".mlir", ".onnx", ".tflite")
_ORT_IDENTIFIER = b"ORTM"  # A flatbuffer has its identifier after its first four bytes.
_ORT_ADVICE = "this is onnxruntime's own .ort format; load the .onnx file that it was made from"
# What to do instead, for the formats that people bring most often.
_ADVICE = {
    suffix: advice
    for suffixes, advice in {
        ".h5 .hdf5 .keras": "export a Keras model with `model.export(folder)`, "
        "and load that folder",
        ".pb": "a SavedModel's graph is named saved_model.pb; a frozen graph has no signature, "
        "so save it with `tf.compat.v1.saved_model.simple_save`",
        ".pt .pt2 .pth": "pass a PyTorch module to `mlrt.from_torch`, or load its ONNX export",
        ".safetensors .gguf": "this holds weights but no graph, so load the model's ONNX export, "
        "or pass its PyTorch module to `mlrt.from_torch`",
        ".pkl .pickle .joblib": "export a scikit-learn model to ONNX with skl2onnx, "
        "or one of LightGBM or XGBoost with onnxmltools",
        ".onnx_data .data": "if this is an ONNX model's external data, load the .onnx beside it",
    }.items()
    for suffix in suffixes.split()
}
_MAX_SEARCHED_FOLDERS = 100  # For a hint. The folder may be a large one, named by mistake.


def file_error(path: Path, message: str) -> ProgramError:
    return ProgramError(escape_controls(f"{path}: {message}"))


def as_path(source: object) -> Path:
    """The argument of `mlrt.load` as a path. onnxruntime also takes a model that is in memory."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    raise TypeError(
        f"load takes a path, not {type(source).__name__}; for an ONNX model in memory, use "
        "`mlrt.backend.prepare(model).program`, where `onnx.load_from_string` gives `model`"
    )


def refuse_other_files(path: Path, suffix: str, header: bytes) -> None:
    """Raise if the file's suffix or its first bytes show that it is no model that mlrt can read."""
    if suffix == ".ort" or header[4:8] == _ORT_IDENTIFIER:
        raise file_error(path, _ORT_ADVICE)
    if suffix not in _SUFFIXES:
        formats = f"unknown kind of file; mlrt loads {', '.join(_SUFFIXES)} and SavedModels"
        raise file_error(path, f"{formats}; {_ADVICE[suffix]}" if suffix in _ADVICE else formats)
    if not header:
        raise file_error(path, "the file is empty")
    if header == files.LFS_POINTER:
        raise file_error(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def find_saved_model(folder: Path) -> Path:
    """The graph file of the SavedModel in `folder`, or else in its highest numbered subfolder."""
    entries = sorted(folder.iterdir())
    versions = [x for x in entries if x.name.isascii() and x.name.isdigit() and x.is_dir()]
    newest = max(versions, key=lambda version: int(version.name), default=None)
    for candidates in (entries, sorted(newest.iterdir()) if newest else []):
        if graphs := [x for x in candidates if x.name.lower() in SAVED_MODEL_FILES]:
            return graphs[0]
    if newest:  # An older version would silently be another model.
        problem = "this is the newest version, but it has no saved_model.pb"
    else:
        problem = "this folder holds no model: it has no saved_model.pb, and no numbered versions"
    raise file_error(newest or folder, problem + _hint(newest or folder))


def _hint(folder: Path) -> str:
    """The end of the message for a folder that is no SavedModel: a model nearby, or advice."""
    entries = sorted(folder.iterdir())
    # A Hugging Face repository keeps its exports one folder down.
    subfolders = filter(os.path.isdir, entries[:_MAX_SEARCHED_FOLDERS])
    for entry in itertools.chain(entries, *(sorted(x.glob("*")) for x in subfolders)):
        if entry.suffix.lower() in _SUFFIXES:
            return f"; did you mean {entry}?"
        if entry.name.lower() in SAVED_MODEL_FILES:
            return f"; did you mean {entry.parent}?"
    if os.path.exists(folder.parent / SAVED_MODEL_FILES[0]):
        return f"; did you mean {folder.parent}?"
    known = (x for x in entries if x.suffix.lower() in _ADVICE)
    return next((f"; it has {x.name}: {_ADVICE[x.suffix.lower()]}" for x in known), "")
