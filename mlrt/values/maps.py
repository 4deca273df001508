"""Converts between dicts and matrices, for the inputs and outputs that have `Port.keys`.

Inside a program such a value is a matrix, with a row for each dict and a column for each key. So
kernels, batching and pricing need no type for maps, and dicts exist only where users see them.
"""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import attrs
import numpy as np

from mlrt.ir.graph import Module, Port
from mlrt.values import conversion
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError, UnrankedType

_MIN_ROWS_BY_COLUMN, _MAX_KEYS_BY_COLUMN = 12, 16  # Where filling dicts by column is faster.


def to_dicts(matrix: Array, port: Port) -> list[dict[Any, Any]]:
    """Return a dict for each row of an output. Empty `keys` number the columns."""
    keys = port.keys or range(matrix.shape[1])
    if len(matrix) < _MIN_ROWS_BY_COLUMN or len(keys) > _MAX_KEYS_BY_COLUMN:
        return list(map(dict, map(zip, repeat(keys), matrix.tolist())))
    # Making a list and a `zip` for each row would take longer than setting a few items.
    dicts = list(map(dict.copy, repeat(dict.fromkeys(keys), len(matrix))))
    for key, column in zip(keys, matrix.T.tolist(), strict=True):
        collections.deque(map(operator.setitem, dicts, repeat(key), column), maxlen=0)
    return dicts


def holds_dicts(argument: Any) -> bool:
    """Whether `argument` is a dict or a list of dicts, and not the matrix that they stand for."""
    first = argument[0] if isinstance(argument, list | tuple) and argument else argument
    return isinstance(first, Mapping)


def is_only_input(argument: Mapping[Any, Any], params: Sequence[Port]) -> bool:
    """Whether a call's one argument is a map input itself, and not the inputs by name."""
    if len(params) != 1 or params[0].keys is None:
        return False
    return argument.keys() != {params[0].name} and all(map(np.isscalar, argument.values()))


def to_matrix(argument: Any, port: Port) -> Array:
    """Return a dict, or a list of dicts, as the matrix of an input. Raises `RuleError`.

    A key that the port lacks is ignored, and one that a dict lacks gives 0 or the empty string.
    """
    dtype, keys = types.dtype_of(port.type), port.keys or ()
    assert dtype is not None
    has_text_keys = bool(keys) and isinstance(keys[0], str)
    dicts = [argument] if isinstance(argument, Mapping) else argument
    dicts = [_with_checked_keys(row, has_text_keys) for row in dicts]
    if keys:
        blank = "" if dtype == dtypes.STRING else 0
        rows = [list(map(row.get, keys, repeat(blank))) for row in dicts]
    else:
        rows = [[row[key] for key in sorted(row)] for row in dicts]
    matrix: Array = conversion.convert(rows, UnrankedType(dtype), {})
    return matrix


def _with_checked_keys(row: Any, has_text_keys: bool) -> Mapping[Any, Any]:
    """Refuse keys of the wrong type, which would otherwise all be ignored."""
    if not isinstance(row, Mapping):
        raise RuleError(f"expected a list of dicts, but it holds a {type(row).__name__}")
    if not has_text_keys:
        return {_integer_key(key): value for key, value in row.items()}
    for key in row:
        if not isinstance(key, str):
            raise RuleError(f"its keys must be strings, not {key!r:.60}")
    return row


def _integer_key(key: Any) -> int:
    with contextlib.suppress(TypeError, ValueError):
        return int(key) if isinstance(key, str) else operator.index(key)  # JSON has only text keys.
    raise RuleError(f"its keys must be integers, not {key!r:.60}")


def without_keys(module: Module) -> Module:
    """Return a module whose outputs are matrices, not dicts: `module` itself if all are already."""
    changed = {}
    for name, function in module.functions.items():
        signature = function.signature
        if any(port.keys is not None for port in signature.results):
            results = tuple(Port(port.name, port.type) for port in signature.results)
            signature = attrs.evolve(signature, results=results)
            changed[name] = attrs.evolve(function, signature=signature)
    return Module(module.functions | changed) if changed else module
