"""Saves the values of variables as safetensors, and restores them all or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlrt import files
from mlrt.api.program import as_program
from mlrt.api.runtime import Runnable
from mlrt.api.variables import Variable, cell_of
from mlrt.errors import InputError, escape_controls
from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.values import pytrees
from mlrt.values.active_trace import refuse_in_trace
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import STRING, Array
from mlrt_ops.core.types import RuleError

# The dtypes that are written as they are, by their names in safetensors.
_WRITABLE = {
    **{f"{k.upper()}{bits}": np.dtype(f"{k}{bits // 8}") for k in "iuf" for bits in (16, 32, 64)},
    "BOOL": dtypes.BOOL,
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BF16": dtypes.BY_NAME["bf16"],
    "F8_E5M2": dtypes.BY_NAME["f8E5M2"],
    "F8_E4M3": dtypes.BY_NAME["f8E4M3FN"],
}
_READABLE = {**_WRITABLE, "C64": np.dtype(np.complex64)}  # Older releases cannot write it.
# A tensor of any other dtype is stored as bytes, and this entry of the metadata has its type.
_TYPES_KEY = "mlrt.types"
_MAX_LISTED_PROBLEMS = 8
_HEADER_START = 8  # A safetensors file begins with the size of its JSON header, in 8 bytes.


def save_checkpoint(path: str | os.PathLike[str], variables: Any) -> None:
    """Write the variables' values, as they are at one instant, to a safetensors file, atomically.

    Args:
        path: The file to create or replace.
        variables: A variable, a program or a decorated function; or dicts and lists of those, which
            may nest. The name of each tensor is its path there, such as "model.weights".

    Raises:
        InputError: `variables` holds anything else, two variables would have one name, or the file
            cannot be written.

    Example:
        >>> step = mlrt.Variable(7)
        >>> mlrt.save_checkpoint("state.safetensors", {"step": step})
        >>> step += 1
        >>> mlrt.load_checkpoint("state.safetensors", {"step": step})
        >>> int(step)
        7
    """
    from safetensors.numpy import save

    arrays = cells.read_all(_cells_by_name(variables))
    byte_types = {
        name: (dtypes.NAMES[array.dtype], array.shape)
        for name, array in arrays.items()
        if array.dtype not in _WRITABLE.values()
    }
    stored = {
        name: _as_bytes(array) if name in byte_types else np.asarray(array, order="C")
        for name, array in arrays.items()
    }
    data = save(stored, {_TYPES_KEY: json.dumps(byte_types)} if byte_types else None)
    try:
        with files.atomic_write(Path(path)) as file:
            file.write(data)
    except OSError as error:
        raise _file_error(path, f"cannot write it: {error.strerror or error}") from error


def load_checkpoint(path: str | os.PathLike[str], variables: Any) -> None:
    """Give the variables the values in a safetensors file, all at one instant.

    Args:
        path: A file from `save_checkpoint`, which has an example, or any other safetensors file.
        variables: As for `save_checkpoint`.

    Raises:
        InputError: The file cannot be read, or a name, a dtype or a shape in it does not match.
            No variable has then changed.
    """
    cells_by_name, tensors = _cells_by_name(variables), read_safetensors(Path(path))
    problems = [f"it lacks {name!r}" for name in cells_by_name if name not in tensors]
    problems += [
        f"there is no variable for its {name!r}" for name in tensors if name not in cells_by_name
    ]
    new_values: dict[Cell, Array] = {}
    for name, cell in cells_by_name.items():
        if name not in tensors:
            continue
        try:
            value = cell.admit(tensors[name])
        except RuleError as error:
            problems.append(f"{name!r} does not fit {error}")
            continue
        # One variable may be listed under several names, whose tensors must then agree.
        final = new_values.setdefault(cell, value) if cell.mutable else cell.value
        if final is not value and not _have_same_bits(final, value):
            why = "has another value in the file too" if cell.mutable else "is not mutable"
            problems.append(f"{name!r} would change a variable that {why}")
    if problems:
        if (unlisted := len(problems) - _MAX_LISTED_PROBLEMS) > 0:
            problems[_MAX_LISTED_PROBLEMS:] = [f"and {unlisted} more"]
        raise _file_error(path, "; ".join(["nothing was restored", *problems]))
    cells.swap_all(new_values)


def read_safetensors(path: Path) -> dict[str, Array]:
    """Return the file's tensors, sorted by name. Raises `InputError` if it cannot be read."""
    from safetensors import SafetensorError, deserialize

    try:
        data = files.read_bytes(path)
        tensors = dict(deserialize(data))  # type: ignore[no-untyped-call, unused-ignore]
        header_size = int.from_bytes(data[:_HEADER_START], "little")
        header = json.loads(data[_HEADER_START : _HEADER_START + header_size])
        byte_types = json.loads((header.get("__metadata__") or {}).get(_TYPES_KEY, "{}"))
        return {
            name: _decode_tensor(tensors[name], byte_types.get(name)) for name in sorted(tensors)
        }
    except OSError as error:
        raise _file_error(path, f"cannot read it: {error.strerror or error}") from error
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _file_error(path, f"not a valid .safetensors file: {error}") from error


def _decode_tensor(tensor: Mapping[str, Any], byte_type: Any) -> Array:
    """Return a safetensors tensor as an array.

    `byte_type` is the dtype's name and the shape, if the tensor was stored as bytes.
    """
    name, shape = byte_type or (tensor["dtype"], tensor["shape"])
    dtype = (dtypes.BY_NAME if byte_type else _READABLE).get(name)
    if dtype is None:
        raise ValueError(f"its dtype {name!r} is not supported")
    if dtype != STRING:
        return np.frombuffer(tensor["data"], dtype).reshape(shape)
    texts = json.loads(tensor["data"])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError("a tensor of strings holds something else")
    return np.array(texts, object).reshape(shape)


def _as_bytes(array: Array) -> Array:
    strings = array.dtype == STRING
    data = json.dumps(array.ravel().tolist()).encode() if strings else array.tobytes()
    return np.frombuffer(data, np.uint8)


def _have_same_bits(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.array_equal(_as_bytes(a), _as_bytes(b))


def _cells_by_name(variables: Any) -> dict[str, Cell]:
    refuse_in_trace("using a checkpoint", "Save and load it outside the traced function.")
    leaves, structure = pytrees.flatten(variables)
    by_name: dict[str, Cell] = {}
    for leaf, path in zip(leaves, pytrees.paths(structure), strict=True):
        for name, variable in _variables_at(leaf, path).items():
            cell = cell_of(variable)
            if by_name.setdefault(name, cell) is not cell or name == "__metadata__":
                raise InputError(
                    escape_controls(f"the name {name!r} is taken: give them in a dict")
                )
    return by_name


def _variables_at(leaf: Any, path: pytrees.Path) -> dict[str, Variable]:
    """Return the variables of the leaf at `path` in the user's argument, by name in the file."""
    if isinstance(leaf, Runnable):
        variables = as_program(leaf).variables.items()
        return {pytrees.format_path((*path, name)): variable for name, variable in variables}
    if not isinstance(leaf, Variable):
        raise InputError(
            "a checkpoint is of variables or programs, alone or in dicts and lists, "
            f"not of a {type(leaf).__name__}"
        )
    if leaf.name and not (path and isinstance(path[-1], str)):
        path = (*path[:-1], leaf.name)  # In a list, its name says more than its position.
    return {pytrees.format_path(path) or "variable_0": leaf}


def _file_error(path: str | os.PathLike[str], message: str) -> InputError:
    return InputError(escape_controls(f"{os.fspath(path)}: {message}"))
