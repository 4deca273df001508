"""Prints modules, in the short form or in the strict one that other MLIR tools parse."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.ir.graph import ENTRY, Control, Function, Location, Module, Op, Value, output_name
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TENSOR, TensorType, quote

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_LARGEST_LISTED = 64  # Larger constants are printed as raw bytes.


def print_module(module: Module, generic: bool = False, elide: bool = False) -> str:
    """With `elide`, large constants are left out, and the text no longer parses as a program."""
    printer = _Printer(module.variables, generic, elide)
    blocks = [printer.variables(), *map(printer.function, module.functions.values())]
    return "\n".join(filter(None, ("".join(lines) for lines in blocks)))


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.{0 if nanoseconds >= 10 * size else 1}f} {unit}"
    return f"{nanoseconds:.0f} ns"


class _Printer:
    def __init__(self, variables: Mapping[str, Cell], generic: bool, elide: bool) -> None:
        self._variables, self._generic, self._elide = variables, generic, elide
        self._labels = {cell: name for name, cell in variables.items()}
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()

    def variables(self) -> Iterator[str]:
        for name, value in cells.read_all(self._variables).items():
            given = {"name": name, "value": value, "type": self._variables[name].type}
            if given["type"] == types.type_of(value):
                del given["type"]
            listed = self._dictionary(given)
            strict = f'"mlrt.variable"() {listed} : () -> ()\n'
            yield strict if self._generic else f"mlrt.variable() {listed}\n"

    def function(self, function: Function) -> Iterator[str]:
        self._names, self._taken = {}, set()
        yield self._header(function)
        for op in function.ops:
            yield self._op(op, function.signature.scheduled)
        returned = [self._names[value] for value in function.returns]
        declared = [str(port.type) for port in function.signature.results]
        for index, value in enumerate(function.returns if self._generic else ()):
            if str(value.type) != declared[index]:  # MLIR wants exactly the declared type.
                source, returned[index] = returned[index], self._define(Value(value.type))
                signature = f"({value.type}) -> {declared[index]}"
                place = _location(function.return_location)
                yield f'  {returned[index]} = "mlrt.cast"({source}) : {signature} {place}\n'
        words = ["func.return" if self._generic else "return", ", ".join(returned)]
        if self._generic and returned:
            words += [":", ", ".join(declared)]
        yield f"  {' '.join(filter(None, words))} {_location(function.return_location)}\n}}\n"

    def _define(self, value: Value, wanted: str = "") -> str:
        name = wanted or value.name
        if name in self._taken or not _PLAIN_NAME.fullmatch(name):
            name = str(len(self._taken))
        self._taken.add(name)
        self._names[value] = f"%{name}"
        return self._names[value]

    def _header(self, function: Function) -> str:
        signature = function.signature

        def port(type: types.Type, name: str, default: str) -> str:
            named = signature.exported and name != default
            return f"{type} {{mlrt.name = {quote(name)}}}" if named else str(type)

        params = []
        for value, each in zip(function.params, signature.params, strict=True):
            name = self._define(value, each.name)
            params.append(f"{name}: {port(each.type, each.name, name[1:])}")
        text = f"func.func {_symbol(signature.name)}({', '.join(params)})"
        if signature.results:
            results = (
                port(r.type, r.name, output_name(i)) for i, r in enumerate(signature.results)
            )
            text += f" -> ({', '.join(results)})"
        flags = ["exported"] * (signature.exported and signature.name != ENTRY)
        if signature.scheduled:
            flags.append("mlrt.scheduled")
        elif signature.cost_threshold is not None:
            flags.append(f"mlrt.cost_threshold = {signature.cost_threshold}")
        return f"{text} attributes {{{', '.join(flags)}}} {{\n" if flags else f"{text} {{\n"

    def _op(self, op: Op, scheduled: bool) -> str:
        name = op.name if _PLAIN_NAME.fullmatch(op.name) and not self._generic else quote(op.name)
        text = f"{name}({', '.join(self._names[value] for value in op.operands)})"
        if op.results:
            text = f"{', '.join(map(self._define, op.results))} = {text}"
        given = {**op.attributes, **({"cost": op.cost} if op.fixed_cost else {})}
        if op.group and scheduled:  # Elsewhere, groups are worked out again.
            given["mlrt.fused"] = op.group
        if given:
            text += f" {self._dictionary(given)}"
        results = ", ".join(str(value.type) for value in op.results)
        if self._generic:
            results = results if len(op.results) == 1 else f"({results})"
            text += f" : ({', '.join(map(str, op.operand_types))}) -> {results}"
        elif any(
            types.is_data(r.type) and r.type != TENSOR and r.constant is None for r in op.results
        ):
            text += f" : {results}"
        notes = [f"fused {op.group}"] * bool(op.group)
        trivial = isinstance(op.definition, Control) and not any(op.callees())
        if op.cost > 1 and not op.fixed_cost and not trivial:
            notes.insert(0, duration(op.cost))
        return f"  {text} {_location(op.location)}{'  // ' * bool(notes)}{', '.join(notes)}\n"

    def _dictionary(self, given: Mapping[str, Any]) -> str:
        return f"{{{', '.join(f'{k} = {self._attribute(v)}' for k, v in given.items())}}}"

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Cell):
            return quote(self._labels[value])
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, FunctionRef):
            return _symbol(value.name)
        if isinstance(value, np.dtype):
            return dtypes.NAMES[value]
        if isinstance(value, np.ndarray):
            dense = f"{self._dense(value)} : {TensorType(value.dtype, value.shape)}"
            opaque = self._generic and value.dtype == dtypes.STRING  # xdsl has no dense strings.
            return f"#mlrt.strings<{dense}>" if opaque else dense
        if isinstance(value, float) and not math.isfinite(value):
            return f"0x{struct.pack('>d', value).hex().upper()} : f64"
        return _scalar(value)

    def _dense(self, array: Array) -> str:
        if not array.size:
            return "dense<>"
        array = dtypes.compact(array)
        if array.size > _LARGEST_LISTED and self._elide:
            return "dense_resource<__elided__>"
        numeric = array.dtype not in (dtypes.BOOL, dtypes.STRING)
        if numeric and (array.size > _LARGEST_LISTED or not np.isfinite(array).all()):
            return f'dense<"0x{array.tobytes().hex().upper()}">'
        return f"dense<{_nested(array)}>"


def _nested(array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return _scalar(array)
    return f"[{', '.join(map(_nested, array))}]" if array.ndim else _scalar(array[()])


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return quote(value.encode().decode())  # A name may lose a lone surrogate; data may not.
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, np.complexfloating):
        return f"({_scalar(value.real)}, {_scalar(value.imag)})"
    if isinstance(value, float) or (isinstance(value, np.generic) and dtypes.is_float(value.dtype)):
        # NumPy's own floats print as briefly as reads back the same; MLIR needs a point.
        text = str(value if isinstance(value, np.floating) else float(value))
        return text if "." in text else text.replace("e", ".0e")
    return str(value)


def _symbol(name: str) -> str:
    return f"@{name if _PLAIN_NAME.fullmatch(name) else quote(name)}"


def _location(location: Location) -> str:
    place = f"{quote(location.file)}:{location.line}:{location.column}"
    return f"loc({quote(location.node)}({place}))" if location.node else f"loc({place})"
