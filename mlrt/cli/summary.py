"""What the commands print for people: plain text, which reads the same when piped."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.cli import tensors
from mlrt.errors import printable
from mlrt.ir.graph import Module, Port
from mlrt.loading import unregistered_kernels
from mlrt.passes.tie_dims import labelled_signature
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TensorType


def of_outputs(outputs: Mapping[str, Array | list[Array]]) -> str:
    blocks = [
        f"{name}: {'None' if value is None else 'an empty list'}\n"
        for name, value in outputs.items()
        if value is None or (isinstance(value, list) and not value)
    ]
    for name, array in tensors.flattened(outputs):
        values = np.array2string(array, max_line_width=78, threshold=200, separator=", ")
        type = _spell(_port(Port(name, types.type_of(array))))
        blocks.append(f"{name}: {type}\n{textwrap.indent(values, '  ')}\n")
    return printable("".join(blocks))


def constant_bytes(module: Module) -> int:
    arrays = (r.constant for f in module.functions.values() for op in f.ops for r in op.results)
    held = [*arrays, *(cell.value for cell in module.variables.values())]
    return sum({id(a): dtypes.compact(a).nbytes for a in held if a is not None}.values())


def facts(module: Module) -> dict[str, Any]:
    functions = module.functions.values()
    kernels = Counter(op.name for function in functions for op in function.ops)
    return {
        "functions": {
            signature.name: {
                "inputs": [_port(port) for port in signature.params],
                "outputs": [_port(port) for port in signature.results],
            }
            for signature in (labelled_signature(module, name) for name in module.exports)
        },
        "variables": [_port(Port(name, cell.type)) for name, cell in module.variables.items()],
        "instructions": kernels.total(),
        "streams": sum(function.signature.is_stream for function in functions),
        "fused_groups": sum(len(unit) > 1 for function in functions for unit in function.units()),
        "constant_bytes": constant_bytes(module),
        "kernels": dict(kernels.most_common()),
        "unregistered_kernels": unregistered_kernels(module),
    }


def _port(port: Port) -> dict[str, Any]:
    dtype = types.dtype_of(port.type)
    shape = port.type.shape if isinstance(port.type, TensorType) else None
    return {
        "name": port.name,
        "type": str(port.type),
        "dtype": None if dtype is None else "string" if dtype == dtypes.STRING else dtype.name,
        "shape": None
        if shape is None
        else [d if isinstance(d, int) else dims.public_name(d) for d in shape],
    }


def _spell(port: Mapping[str, Any]) -> str:
    if port["shape"] is None:
        return str(port["type"])
    return f"{port['dtype']}[{', '.join('?' if d is None else str(d) for d in port['shape'])}]"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def of_program(facts: Mapping[str, Any]) -> str:
    lines = []
    for name, function in facts["functions"].items():
        rows = [
            (kind[:-1], port["name"], _spell(port)) for kind in function for port in function[kind]
        ]
        lines += [printable(f"@{name}"), *_columns(rows), ""]
    if variables := [(port["name"], _spell(port)) for port in facts["variables"]]:
        lines += ["variables", *_columns(variables), ""]
    lines.append(
        f"instructions: {facts['instructions']}, fused groups: {facts['fused_groups']}, "
        f"streams split off: {facts['streams']}, constants: {facts['constant_bytes']:,} bytes"
    )
    return "\n".join([*lines, *_columns([(name, str(n)) for name, n in facts["kernels"].items()])])
