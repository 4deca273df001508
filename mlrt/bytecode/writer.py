"""Encodes a module as a `.mlrt` file. The same module always gives the same bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from mlrt.bytecode import layout
from mlrt.bytecode.layout import AttributeTag, FunctionFlag, TypeTag
from mlrt.bytecode.registers import Instruction, allocate
from mlrt.ir import cells
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Location, Module, Port, Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import ListType, OptionalType, TensorType, Type, UnrankedType
from mlrt_ops.host import mapped_pages


def write(module: Module, file: BinaryIO) -> None:
    encoder = _Encoder(module.variables)
    functions = _with_count([encoder.function(function) for function in module.functions.values()])
    tables = [word for table in encoder.tables for word in _with_count(list(table.rows))]
    word_bytes = np.array(tables + functions, "<i8").tobytes()
    data_start = layout.align_up(layout.HEADER.size + len(word_bytes))
    body = [word_bytes, bytes(data_start - layout.HEADER.size - len(word_bytes)), *encoder.data]

    def header(checksum: int) -> bytes:
        sizes = (data_start + encoder.data_size, len(word_bytes) // layout.WORD_BYTES, data_start)
        return layout.HEADER.pack(layout.MAGIC, layout.VERSION, checksum, *sizes)

    file.write(header(layout.checksum([header(0)[layout.CHECKED_FROM :], *body])))
    file.writelines(mapped_pages.stream(body))


def _with_count(rows: Sequence[Iterable[int]]) -> list[int]:
    """Encode a list: its length, and then the words of each row."""
    return [len(rows), *(word for row in rows for word in row)]


class _Table:
    """A table of the file: its encoded rows, and the index of the row for each key."""

    def __init__(self) -> None:
        self.rows: list[Sequence[int]] = []
        self.index: dict[Any, int] = {}

    def add(self, key: Any, row: Sequence[int]) -> None:
        self.index[key] = len(self.rows)
        self.rows.append(row)


class _Encoder:
    """Encodes functions as words, and collects the tables and the data that they refer to.

    `_string`, `_type` and `_constant` return a table index, and add the entry if it is new.
    """

    def __init__(self, variables: Mapping[str, Cell]) -> None:
        self.tables = [_Table() for _ in range(4)]
        self._strings, self._types, self._constants, self._variables = self.tables
        self.data: list[Any] = []  # The buffers that make up the data section.
        self.data_size = 0
        # Constants are deduplicated by id(), so these arrays must stay alive.
        self._variable_values = cells.read_all(variables)
        for name, cell in variables.items():
            row = [
                self._string(name),
                self._type(cell.type),
                self._constant(self._variable_values[name]),
            ]
            self._variables.add(cell, row)

    def function(self, function: Function) -> list[int]:
        signature, bytecode = function.signature, allocate(function)
        register = bytecode.register
        flags = FunctionFlag(0)
        if signature.exported:
            flags |= FunctionFlag.EXPORTED
        if signature.is_stream:
            flags |= FunctionFlag.STREAM
        ports = (*signature.params, *signature.results)
        if any(port.keys is not None for port in ports):
            flags |= FunctionFlag.KEYS
        words = [self._string(signature.name), flags, signature.cost_threshold or 0]
        words += [*self._location(signature.location), bytecode.count]
        words += [*self._ports(signature.params), *self._ports(signature.results)]
        for port in ports if flags & FunctionFlag.KEYS else ():
            words += [0] if port.keys is None else [1, *self._attribute(port.keys)]
        words.append(len(bytecode.instructions))
        for instruction in bytecode.instructions:
            words += self._instruction(instruction, register)
        return [
            *words,
            *(register[v] for v in function.returns),
            *self._location(function.return_location),
        ]

    def _instruction(self, instruction: Instruction, register: Mapping[Value, int]) -> list[int]:
        op = instruction.op
        words = [self._string(op.name), op.cost, op.fixed_cost, op.group, op.origin]
        words += self._location(op.location)
        uses = zip(op.operands, instruction.last_uses, strict=True)
        words += _with_count([(register[value], last) for value, last in uses])
        words += _with_count(
            [(register[v], self._type(v.type), self._string(v.name)) for v in op.results]
        )
        words += _with_count(
            [(self._string(k), *self._attribute(v)) for k, v in op.attributes.items()]
        )
        return words

    def _append_data(self, data: Any, alignment: int) -> tuple[int, int]:
        """Append bytes to the data section, and return their offset and length."""
        padding = -self.data_size % alignment
        self.data += [bytes(padding), data]
        self.data_size += padding + len(data)
        return self.data_size - len(data), len(data)

    def _string(self, text: str) -> int:
        if text not in self._strings.index:
            self._strings.add(text, self._append_data(text.encode(errors="replace"), 1))
        return self._strings.index[text]

    def _exact_string(self, text: str) -> int:
        """A string that results depend on. Raises on a lone surrogate, which `_string` replaces."""
        text.encode()
        return self._string(text)

    def _location(self, location: Location) -> list[int]:
        return [
            self._string(location.file),
            location.line,
            location.column,
            self._string(location.node),
        ]

    def _ports(self, ports: Sequence[Port]) -> list[int]:
        return _with_count([(self._string(port.name), self._type(port.type)) for port in ports])

    def _type(self, type: Type) -> int:
        # Internal dimension names are dropped. A type that is already in the table has none.
        if (
            type not in self._types.index
            and (type := types.erase_internal_dims(type)) not in self._types.index
        ):
            row: list[int]
            if isinstance(type, TensorType):
                sizes = [(self._dimension(dim),) for dim in type.shape]
                row = [TypeTag.TENSOR, self._string(dtypes.NAMES[type.dtype]), *_with_count(sizes)]
            elif isinstance(type, UnrankedType):
                row = [TypeTag.UNRANKED, self._string(dtypes.NAMES[type.dtype])]
            elif isinstance(type, ListType):
                row = [TypeTag.LIST, self._type(type.element)]
            elif isinstance(type, OptionalType):
                row = [TypeTag.OPTIONAL, self._type(type.element)]
            else:
                row = [TypeTag.NAMED, self._string(type.name)]
            self._types.add(type, row)
        return self._types.index[type]

    def _dimension(self, dim: dims.Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim.name is None:
            return layout.ANONYMOUS_DIM
        return layout.ANONYMOUS_DIM - 1 - self._string(dim.name)

    def _constant(self, array: Array) -> int:
        if id(array) not in self._constants.index:
            stored = dtypes.collapse_broadcast(array).reshape(-1)
            if array.dtype == dtypes.STRING:
                stored = np.array([self._exact_string(text) for text in stored], "<i8")
            offset_and_length = self._append_data(
                np.ascontiguousarray(stored).view(np.uint8).data, layout.ALIGNMENT
            )
            self._constants.add(
                id(array), [self._type(TensorType(array.dtype, array.shape)), *offset_and_length]
            )
        return self._constants.index[id(array)]

    def _attribute(self, value: Any) -> Sequence[int]:
        match value:
            case bool():
                return AttributeTag.BOOL, value
            case int():
                return AttributeTag.INT, value
            case float():
                return AttributeTag.FLOAT, *struct.unpack("<q", struct.pack("<d", value))
            case str():
                return AttributeTag.STRING, self._exact_string(value)
            case np.dtype():
                return AttributeTag.DTYPE, self._string(dtypes.NAMES[value])
            case np.ndarray():
                return AttributeTag.CONSTANT, self._constant(value)
            case FunctionRef():
                return AttributeTag.FUNCTION, self._string(value.name)
            case Cell():
                return AttributeTag.VARIABLE, self._variables.index[value]
            case tuple():
                return AttributeTag.LIST, *_with_count([self._attribute(item) for item in value])
        return AttributeTag.TYPE, self._type(value)
