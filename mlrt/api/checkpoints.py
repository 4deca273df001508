"""Saves the values of variables as safetensors, and restores them all or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlrt import files
from mlrt.api.program import Program
from mlrt.api.variables import Variable
from mlrt.errors import InputError, printable
from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.values import pytrees
from mlrt.values.active_trace import refuse_in_trace
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import STRING, Array
from mlrt_ops.core.types import RuleError

_NATIVE = {
    **{f"{k.upper()}{bits}": np.dtype(f"{k}{bits // 8}") for k in "iuf" for bits in (16, 32, 64)},
    "BOOL": dtypes.BOOL,
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BF16": dtypes.BY_NAME["bf16"],
    "F8_E5M2": dtypes.BY_NAME["f8E5M2"],
    "F8_E4M3": dtypes.BY_NAME["f8E4M3FN"],
}
_READABLE = {**_NATIVE, "C64": np.dtype(np.complex64)}  # Older releases cannot write it.
# A tensor of any other dtype is stored as bytes, and this entry of the metadata has its type.
_TYPES_KEY = "mlrt.types"
_LISTED = 8


def save_checkpoint(path: str | os.PathLike[str], variables: Any) -> None:
    """Write the variables' values, as they are at one instant, to a safetensors file, atomically.

    `variables` is a program, a dict of variables or programs (it may nest), or a list of them.
    """
    from safetensors.numpy import save

    arrays = cells.read_all(_cells(variables))
    foreign = {
        name: (dtypes.NAMES[array.dtype], array.shape)
        for name, array in arrays.items()
        if array.dtype not in _NATIVE.values()
    }
    stored = {
        name: _as_bytes(array) if name in foreign else np.asarray(array, order="C")
        for name, array in arrays.items()
    }
    data = save(stored, {_TYPES_KEY: json.dumps(foreign)} if foreign else None)
    try:
        with files.atomic_write(Path(path)) as file:
            file.write(data)
    except OSError as error:
        raise _problem(path, f"cannot write it: {error.strerror or error}") from error


def load_checkpoint(path: str | os.PathLike[str], variables: Any) -> None:
    """Give the variables the values in a safetensors file, all at one instant.

    If a name, a dtype or a shape does not match, nothing changes.
    """
    wanted, found = _cells(variables), read_safetensors(Path(path))
    problems = [f"it lacks {name!r}" for name in wanted if name not in found]
    problems += [f"there is no variable for its {name!r}" for name in found if name not in wanted]
    admitted: dict[Cell, Array] = {}
    for name, cell in wanted.items():
        if name not in found:
            continue
        try:
            new = cell.admit(found[name])
        except RuleError as error:
            problems.append(f"{name!r} does not fit {error}")
            continue
        kept = admitted.setdefault(cell, new) if cell.mutable else cell.value
        if kept is not new and not _identical(kept, new):
            why = "has another value in the file too" if cell.mutable else "is not mutable"
            problems.append(f"{name!r} would change a variable that {why}")
    if problems:
        more = [f"and {len(problems) - _LISTED} more"] * (len(problems) > _LISTED)
        raise _problem(path, "; ".join(["nothing was restored", *problems[:_LISTED], *more]))
    cells.swap_all(admitted)


def read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError, deserialize

    try:
        data = files.read_bytes(path)
        tensors = dict(deserialize(data))  # type: ignore[no-untyped-call, unused-ignore]
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        foreign = json.loads((header.get("__metadata__") or {}).get(_TYPES_KEY, "{}"))
        return {name: _array(tensors[name], foreign.get(name)) for name in sorted(tensors)}
    except OSError as error:
        raise _problem(path, f"cannot read it: {error.strerror or error}") from error
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _problem(path, f"not a valid .safetensors file: {error}") from error


def _array(tensor: Mapping[str, Any], foreign: Any) -> Array:
    name, shape = foreign or (tensor["dtype"], tensor["shape"])
    dtype = (dtypes.BY_NAME if foreign else _READABLE).get(name)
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


def _identical(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.array_equal(_as_bytes(a), _as_bytes(b))


def _cells(variables: Any) -> dict[str, Cell]:
    refuse_in_trace("using a checkpoint", "Save and load it outside the traced function.")
    leaves, structure = pytrees.flatten(variables)
    result: dict[str, Cell] = {}
    for leaf, path in zip(leaves, pytrees.paths(structure), strict=True):
        if isinstance(leaf, Program):
            found = {pytrees.format_path((*path, n)): v._cell for n, v in leaf.variables.items()}
        elif isinstance(leaf, Variable):
            if leaf.name and not (path and isinstance(path[-1], str)):
                path = (*path[:-1], leaf.name)  # In a list, its name says more than its place.
            found = {pytrees.format_path(path) or "variable_0": leaf._cell}
        else:
            raise InputError(
                "a checkpoint is of variables or programs, alone or in dicts and lists, "
                f"not of a {type(leaf).__name__}"
            )
        for name, cell in found.items():
            if result.setdefault(name, cell) is not cell or name == "__metadata__":
                raise InputError(printable(f"the name {name!r} is taken: give them in a dict"))
    return result


def _problem(path: str | os.PathLike[str], message: str) -> InputError:
    return InputError(printable(f"{os.fspath(path)}: {message}"))
