"""Reads tensors from `-i` arguments and files, and writes outputs as JSON or .npz."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrt import files
from mlrt.api.checkpoints import read_safetensors
from mlrt.api.specs import TensorSpec
from mlrt.errors import InputError
from mlrt.values import maps
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array

_BUNDLES = (".npz", ".json", ".safetensors")  # Files that hold several inputs, by name.


def read_inputs(arguments: Sequence[str], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """Return the inputs that the `-i` arguments supply. `specs` are the program's inputs."""
    inputs: dict[str, Any] = {}
    for argument in arguments:
        for name, value in _read_argument(argument, specs).items():
            if name in inputs:
                raise InputError(f"input {name!r} is given twice")
            inputs[name] = value
    return inputs


def _read_argument(argument: str, specs: Mapping[str, TensorSpec]) -> Mapping[str, Any]:
    """Read one `-i` argument: NAME=VALUE, or a file of several inputs."""
    # Names and paths may hold "=" themselves, so try the program's own names first.
    if names := [name for name in specs if argument.startswith(f"{name}=")]:
        name = max(names, key=len)
        return {name: _read_value(name, argument[len(name) + 1 :], specs[name])}
    named_argument = f"-i {next(iter(specs), 'NAME')}={argument[:80]}"
    if argument.lower().endswith(_BUNDLES) and ("=" not in argument or Path(argument).is_file()):
        if not isinstance(bundle := _read_file(Path(argument)), dict):
            raise InputError(f"{argument}: expected inputs by name; for one, use {named_argument}")
        return bundle
    name, equals, text = argument.partition("=")
    if equals:  # It names nested inputs, or the call will refuse it, with the names that there are.
        return {name: _read_value(name, text, TensorSpec(None, None))}
    raise InputError(
        f"-i {argument[:80]}: expected NAME=VALUE, as in {named_argument}, "
        f"or a file of several inputs: {', '.join(_BUNDLES)}"
    )


def _read_value(name: str, text: str, spec: TensorSpec) -> Any:
    """Read the VALUE of NAME=VALUE: a file, JSON, or the bare text of a single string."""
    if text.lower().endswith((".npy", ".json")):
        return _read_file(Path(text).expanduser())
    takes_strings = spec.dtype == dtypes.STRING
    takes_bare_text = takes_strings and spec.shape in ((), (1,))
    try:
        value = _parse_json(text)
    except ValueError as error:
        if takes_bare_text:
            return text if spec.shape == () else [text]
        example = """'["a", "b"]'""" if takes_strings else "'[1, 2.5]', true or NaN"
        advice = f"JSON is as in {example}"
        if text.lower().endswith(_BUNDLES):
            advice = f"That file holds inputs by name, so give it alone: -i {text[:80]}"
        raise InputError(
            f"input {name!r}: {text[:80]!r} is neither JSON ({error}) nor a .npy or .json file. "
            f"{advice}"
        ) from None
    if takes_bare_text and not isinstance(value, str | list | None):  # Such as 2024, or true.
        return text if spec.shape == () else [text]
    return value


def _parse_json(text: str) -> Any:
    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise ValueError("an object gives the same name twice")
        return result

    try:
        return json.loads(text, object_pairs_hook=reject_duplicates)
    except RecursionError:
        raise ValueError("brackets nest too deeply") from None


def _read_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return read_safetensors(path)
    try:
        if suffix == ".json":
            return _parse_json(files.decode_text(files.read_bytes(path)))
        with files.open_unchanging(path) as file:
            if suffix == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from error
    except Exception as error:  # Each of the three readers has errors of its own.
        if "allow_pickle" in str(error):  # Unpickling could run any code.
            advice = "save numbers, or strings with .astype(str)"
            raise InputError(f"{path}: it holds Python objects; {advice}") from error
        raise InputError(f"{path}: not a valid {suffix} file: {error}") from error


def _to_portable_dtype(array: Array) -> Array:
    """Return the same values in a dtype that NumPy alone can store, without pickling."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)


def to_json_value(value: Any) -> Any:
    """Return an output or an item as JSON data. A complex number becomes its two parts."""
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if value.dtype.kind == "c":
        return np.stack([value.real, value.imag], -1).tolist()
    return (value if value.dtype == dtypes.STRING else _to_portable_dtype(value)).tolist()


def flatten_outputs(outputs: Mapping[str, Array | list[Array]]) -> list[tuple[str, Array]]:
    """Return a name for each tensor, with `name[i]` for a list's. Empty optionals are left out.

    A list of dicts becomes one table, with a named field for each key.
    """
    result: list[tuple[str, Array]] = []
    for name, value in outputs.items():
        if maps.holds_dicts(value):
            result.append((name, _as_table(value)))
        elif isinstance(value, list):
            result += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
        elif value is not None:
            result.append((name, value))
    return result


def _as_table(dicts: Any) -> Array:
    from numpy.lib import recfunctions  # It imports `numpy.ma`, which is slow.

    matrix = np.array([list(row.values()) for row in dicts])
    return recfunctions.unstructured_to_structured(matrix, names=list(map(str, dicts[0])))


def write_outputs(outputs: Mapping[str, Array | list[Array]], path: Path) -> None:
    """Write the outputs to a .npz file, atomically."""
    try:
        # Not `np.savez`, which takes names as keywords, and so refuses an output named "file".
        with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in flatten_outputs(outputs):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _to_portable_dtype(array), allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error
