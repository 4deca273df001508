"""Describes programs and their outputs, for `mlrt info` and `mlrt run`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.cli import tensor_io
from mlrt.errors import escape_controls
from mlrt.ir.graph import Module, Port
from mlrt.loading import unregistered_kernels
from mlrt.passes.tie_dims import labelled_signature
from mlrt.values import maps, pytrees
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TensorType

_EDGE_DICTS = 5  # Of a longer list, so many are printed from each end.
_LISTED_KEYS = 8


def format_outputs(outputs: Mapping[str, Array | list[Array]]) -> str:
    blocks = [
        f"{name}: {'None' if value is None else 'an empty list'}\n"
        for name, value in outputs.items()
        if value is None or (isinstance(value, list) and not value)
    ]
    for name, array in tensor_io.flatten_outputs(outputs):
        if maps.holds_dicts(dicts := outputs.get(name)):
            blocks.append(_format_dicts(name, dicts))
            continue
        values = np.array2string(array, max_line_width=78, threshold=200, separator=", ")
        type = _format_type(_describe_port(Port(name, types.type_of(array))))
        blocks.append(f"{name}: {type}\n{textwrap.indent(values, '  ')}\n")
    return escape_controls("".join(blocks))


def _format_dicts(name: str, dicts: Any) -> str:
    """Format an output that is a list of dicts, with one on each line. A long list is abridged."""

    def format_dict(row: Mapping[Any, Any]) -> str:
        values = (f"{value:.8g}" if isinstance(value, float) else value for value in row.values())
        return f"  {{{', '.join(map('{!r}: {}'.format, row, values))}}}\n"

    if len(dicts) > 2 * _EDGE_DICTS:
        first, last = dicts[:_EDGE_DICTS], dicts[-_EDGE_DICTS:]
        lines = [*map(format_dict, first), "  ...\n", *map(format_dict, last)]
    else:
        lines = list(map(format_dict, dicts))
    return f"{name}: a list of dicts, of length {len(dicts)}\n{''.join(lines)}"


def format_item(name: str, item: Any) -> str:
    """Format an emitted item as outputs are, with each leaf under its path."""
    leaves, structure = pytrees.flatten(item)
    blocks = []
    for path, leaf in zip(pytrees.paths(structure), leaves, strict=True):
        label = pytrees.format_path((name, *path))
        if isinstance(leaf, str):
            blocks.append(escape_controls(f"{label}: {leaf!r}\n"))
        else:
            blocks.append(format_outputs({label: leaf}))
    return "".join(blocks) or f"{name}: empty\n"


def constant_bytes(module: Module) -> int:
    """Return the stored size of the module's constants and variables, each array counted once."""
    ops = (op for function in module.functions.values() for op in function.ops)
    arrays = [result.constant for op in ops for result in op.results]
    arrays += [cell.value for cell in module.variables.values()]
    distinct = {id(array): array for array in arrays if array is not None}
    return sum(dtypes.collapse_broadcast(array).nbytes for array in distinct.values())


def describe_program(module: Module) -> dict[str, Any]:
    """Return the data that `mlrt info --json` prints."""
    functions = module.functions.values()
    kernels = Counter(op.name for function in functions for op in function.ops)
    return {
        "functions": {
            signature.name: {
                "inputs": [_describe_port(port) for port in signature.params],
                "outputs": [_describe_port(port) for port in signature.results],
            }
            for signature in (labelled_signature(module, name) for name in module.exports)
        },
        "variables": [
            _describe_port(Port(name, cell.type)) for name, cell in module.variables.items()
        ],
        "instructions": kernels.total(),
        "streams": sum(function.signature.is_stream for function in functions),
        "fused_groups": sum(
            len(group) > 1 for function in functions for group in function.fusion_groups()
        ),
        "constant_bytes": constant_bytes(module),
        "kernels": dict(kernels.most_common()),
        "unregistered_kernels": unregistered_kernels(module),
    }


def _describe_port(port: Port) -> dict[str, Any]:
    """Return the name, type, dtype and shape of `port`, as JSON data.

    An unknown dtype or rank is None. A size is a number, a name, or None if it has neither.
    Only a port that takes or gives dicts has `keys`.
    """
    dtype_name = shape = None
    if (dtype := types.dtype_of(port.type)) is not None:
        dtype_name = "string" if dtype == dtypes.STRING else dtype.name
    if isinstance(port.type, TensorType):
        shape = [dim if isinstance(dim, int) else dims.public_name(dim) for dim in port.type.shape]
    described = {"name": port.name, "type": str(port.type), "dtype": dtype_name, "shape": shape}
    return described if port.keys is None else {**described, "keys": list(port.keys)}


def _format_type(port: Mapping[str, Any]) -> str:
    """Format the type of a described port, as in `float32[batch, 128]`."""
    if port["shape"] is None:
        return str(port["type"])
    sizes = ", ".join("?" if dim is None else str(dim) for dim in port["shape"])
    if (keys := port.get("keys")) is None:
        return f"{port['dtype']}[{sizes}]"
    listed = [*map(repr, keys[:_LISTED_KEYS]), *["..."] * (len(keys) > _LISTED_KEYS)]
    return f"{port['dtype']}[{sizes}] as dicts, with keys {', '.join(listed) or 'of any integers'}"


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[escape_controls(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def format_program(description: Mapping[str, Any]) -> str:
    """Format the result of `describe_program`."""
    lines = []
    for name, function in description["functions"].items():
        rows = [("input", port["name"], _format_type(port)) for port in function["inputs"]]
        rows += [("output", port["name"], _format_type(port)) for port in function["outputs"]]
        lines += [escape_controls(f"@{name}"), *_align_columns(rows), ""]
    if variables := [(port["name"], _format_type(port)) for port in description["variables"]]:
        lines += ["variables", *_align_columns(variables), ""]
    lines.append(
        f"instructions: {description['instructions']}, "
        f"fused groups: {description['fused_groups']}, "
        f"streams split off: {description['streams']}, "
        f"constants: {description['constant_bytes']:,} bytes"
    )
    lines += _align_columns([(name, str(count)) for name, count in description["kernels"].items()])
    return "\n".join(lines)
