"""Prints a module as text: in the short form, or in MLIR's generic form for other tools."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.ir.graph import ENTRY, Control, Function, Location, Module, Op, Port, Value, output_name
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TENSOR, TensorType, quote
from mlrt_ops.host import mapped_pages

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_MAX_LISTED_ELEMENTS = 64  # Larger constants are printed as raw bytes.


def print_module(module: Module, generic: bool = False, elide: bool = False) -> str:
    """Return the module's text. `generic` selects the strict form that other MLIR tools parse.

    With `elide`, large constants are left out, and the text cannot be parsed as a program.
    """
    printer = _Printer(module.variables, generic, elide)
    blocks = [printer.variables(), *map(printer.function, module.functions.values())]
    return "\n".join(filter(None, ("".join(lines) for lines in blocks)))


def _format_cost(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.{0 if nanoseconds >= 10 * size else 1}f} {unit}"
    return f"{nanoseconds:.0f} ns"


class _Printer:
    """Prints variables and functions, giving each value a unique name in its function."""

    def __init__(self, variables: Mapping[str, Cell], generic: bool, elide: bool) -> None:
        self._variables, self._generic, self._elide = variables, generic, elide
        self._variable_names = {cell: name for name, cell in variables.items()}
        self._value_names: dict[Value, str] = {}
        self._used_names: set[str] = set()

    def variables(self) -> Iterator[str]:
        """Yield a line that declares each variable, with its current value."""
        for name, value in cells.read_all(self._variables).items():
            attributes = {"name": name, "value": value, "type": self._variables[name].type}
            if attributes["type"] == types.type_of(value):
                del attributes["type"]
            dictionary = self._dictionary(attributes)
            generic_line = f'"mlrt.variable"() {dictionary} : () -> ()\n'
            yield generic_line if self._generic else f"mlrt.variable() {dictionary}\n"

    def function(self, function: Function) -> Iterator[str]:
        """Yield the lines of a function."""
        self._value_names, self._used_names = {}, set()
        yield self._header(function)
        for op in function.ops:
            yield self._op(op, function.signature.scheduled)
        location = _format_location(function.return_location)
        if self._generic:
            yield from self._generic_return(function, location)
        else:
            names = ", ".join(self._value_names[value] for value in function.returns)
            yield f"  return {names} {location}\n" if names else f"  return {location}\n"
        yield "}\n"

    def _generic_return(self, function: Function, location: str) -> Iterator[str]:
        """Yield the return, after casts to the declared types, which MLIR requires exactly."""
        names = [self._value_names[value] for value in function.returns]
        declared = [str(port.type) for port in function.signature.results]
        for index, value in enumerate(function.returns):
            if str(value.type) != declared[index]:
                source, names[index] = names[index], self._define(Value(value.type))
                signature = f"({value.type}) -> {declared[index]}"
                yield f'  {names[index]} = "mlrt.cast"({source}) : {signature} {location}\n'
        operands = f" {', '.join(names)} : {', '.join(declared)}" if names else ""
        yield f"  func.return{operands} {location}\n"

    def _define(self, value: Value, preferred_name: str = "") -> str:
        """Name a value, by number if its name is taken or is not a plain identifier."""
        name = preferred_name or value.name
        if name in self._used_names or not _PLAIN_NAME.fullmatch(name):
            name = str(len(self._used_names))
        self._used_names.add(name)
        self._value_names[value] = f"%{name}"
        return self._value_names[value]

    def _header(self, function: Function) -> str:
        signature = function.signature

        def format_port(port: Port, default_name: str) -> str:
            options: dict[str, Any] = {}
            if signature.exported and port.name != default_name:
                options["mlrt.name"] = port.name
            if port.keys is not None:
                options["mlrt.keys"] = port.keys
            return f"{port.type} {self._dictionary(options)}" if options else str(port.type)

        params = []
        for value, port in zip(function.params, signature.params, strict=True):
            name = self._define(value, port.name)
            params.append(f"{name}: {format_port(port, name[1:])}")
        text = f"func.func {_format_symbol(signature.name)}({', '.join(params)})"
        if signature.results:
            results = (format_port(r, output_name(i)) for i, r in enumerate(signature.results))
            text += f" -> ({', '.join(results)})"
        flags = ["exported"] if signature.exported and signature.name != ENTRY else []
        if signature.scheduled:
            flags.append("mlrt.scheduled")
        elif signature.cost_threshold is not None:
            flags.append(f"mlrt.cost_threshold = {signature.cost_threshold}")
        return f"{text} attributes {{{', '.join(flags)}}} {{\n" if flags else f"{text} {{\n"

    def _op(self, op: Op, scheduled: bool) -> str:
        name = op.name if _PLAIN_NAME.fullmatch(op.name) and not self._generic else quote(op.name)
        text = f"{name}({', '.join(self._value_names[value] for value in op.operands)})"
        if op.results:
            text = f"{', '.join(map(self._define, op.results))} = {text}"
        attributes = dict(op.attributes)
        if op.fixed_cost:
            attributes["cost"] = op.cost
        if op.group and scheduled:  # In other functions, the compiler finds the groups again.
            attributes["mlrt.fused"] = op.group
        if attributes:
            text += f" {self._dictionary(attributes)}"
        return f"  {text}{self._trailing_types(op)} {_format_location(op.location)}{_comment(op)}\n"

    def _trailing_types(self, op: Op) -> str:
        """Format the op's ` : types`, which the short form omits where they say nothing."""
        results = ", ".join(str(value.type) for value in op.results)
        if self._generic:
            results = results if len(op.results) == 1 else f"({results})"
            return f" : ({', '.join(map(str, op.operand_types))}) -> {results}"
        is_informative = any(
            types.is_data(r.type) and r.type != TENSOR and r.constant is None for r in op.results
        )
        return f" : {results}" if is_informative else ""

    def _dictionary(self, attributes: Mapping[str, Any]) -> str:
        return f"{{{', '.join(f'{k} = {self._attribute(v)}' for k, v in attributes.items())}}}"

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Cell):
            return quote(self._variable_names[value])
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._attribute, value))}]"
        if isinstance(value, FunctionRef):
            return _format_symbol(value.name)
        if isinstance(value, np.dtype):
            return dtypes.NAMES[value]
        if isinstance(value, np.ndarray):
            dense = f"{self._dense(value)} : {TensorType(value.dtype, value.shape)}"
            # xdsl has no dense strings.
            needs_wrapper = self._generic and value.dtype == dtypes.STRING
            return f"#mlrt.strings<{dense}>" if needs_wrapper else dense
        if isinstance(value, float) and not math.isfinite(value):
            return f"0x{struct.pack('>d', value).hex().upper()} : f64"
        return _format_scalar(value)

    def _dense(self, array: Array) -> str:
        """Format a constant's elements, as raw bytes if there are many or any is not finite."""
        if not array.size:
            return "dense<>"
        array = dtypes.collapse_broadcast(array)
        if array.size > _MAX_LISTED_ELEMENTS and self._elide:
            return "dense_resource<__elided__>"
        is_numeric = array.dtype not in (dtypes.BOOL, dtypes.STRING)
        if is_numeric and (array.size > _MAX_LISTED_ELEMENTS or not np.isfinite(array).all()):
            data = array.tobytes()
            mapped_pages.release(array)
            return f'dense<"0x{data.hex().upper()}">'
        return f"dense<{_format_elements(array)}>"


def _comment(op: Op) -> str:
    """Return a trailing comment with the op's estimated cost and fusion group, if it has any."""
    notes = []
    is_bookkeeping = isinstance(op.definition, Control) and not any(op.callees())
    if op.cost > 1 and not op.fixed_cost and not is_bookkeeping:
        notes.append(_format_cost(op.cost))
    if op.group:
        notes.append(f"fused {op.group}")
    return f"  // {', '.join(notes)}" if notes else ""


def _format_elements(array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return _format_scalar(array)
    return (
        f"[{', '.join(map(_format_elements, array))}]" if array.ndim else _format_scalar(array[()])
    )


def _format_scalar(value: Any) -> str:
    if isinstance(value, str):
        # Encoding raises on a lone surrogate, which `quote` would silently replace in the data.
        return quote(value.encode().decode())
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, np.complexfloating):
        return f"({_format_scalar(value.real)}, {_format_scalar(value.imag)})"
    if isinstance(value, float) or (isinstance(value, np.generic) and dtypes.is_float(value.dtype)):
        # NumPy prints the shortest digits that round-trip. MLIR requires a decimal point.
        text = str(value if isinstance(value, np.floating) else float(value))
        return text if "." in text else text.replace("e", ".0e")
    return str(value)


def _format_symbol(name: str) -> str:
    return f"@{name if _PLAIN_NAME.fullmatch(name) else quote(name)}"


def _format_location(location: Location) -> str:
    position = f"{quote(location.file)}:{location.line}:{location.column}"
    return f"loc({quote(location.node)}({position}))" if location.node else f"loc({position})"
