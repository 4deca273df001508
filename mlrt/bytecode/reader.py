"""Decodes a `.mlrt` file, trusting nothing in it."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from mlrt import files
from mlrt.bytecode import layout
from mlrt.bytecode.layout import AttributeTag, FunctionFlag, TypeTag
from mlrt.errors import ProgramError, abridge, printable
from mlrt.ir import registry
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Location, Module, Op, Port, Signature, Value
from mlrt.ir.verify import verify
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType, OptionalType, TensorType, Type, UnrankedType
from mlrt_ops.host import mapped_pages
from mlrt_ops.kernels.shapes import CONST

Item = TypeVar("Item")


@attrs.frozen
class _Instruction:
    name: str
    marks: Op  # Holds the location, cost, group and origin.
    operands: list[tuple[int, int]]  # Register and last-use flag.
    results: list[tuple[int, Type, str]]  # Register, type and name.
    attributes: dict[str, Any]


@attrs.frozen
class _Function:
    signature: Signature
    instructions: list[_Instruction]
    returns: list[int]
    return_location: Location


def read(path: Path, mmap: bool = False, placeholders: bool = False) -> Module:
    whole = files.read_aligned(path, mmap)
    try:
        module = decode(whole, {}, placeholders)
    except ProgramError as error:
        raise ProgramError(f"{printable(str(path))}: {error}") from None
    if mmap:
        mapped_pages.release(
            np.frombuffer(whole, np.uint8)
        )  # The checksum read even what no call will.
    return module


def decode(whole: memoryview, kernels: Mapping[str, Kernel], placeholders: bool = False) -> Module:
    """`kernels` come before the registered ones. Constants are views of `whole`.

    With `placeholders`, a user's kernel need not be registered, and the module cannot be run.
    """
    try:
        decoded = _Decoder(*_sections(whole)).functions()
    except ValueError as error:
        raise ProgramError(abridge(printable(str(error)))) from None
    signatures = {function.signature.name: function.signature for function in decoded}
    if len(signatures) < len(decoded):
        raise ProgramError("two functions have the same name")
    module = Module(
        {f.signature.name: _build(f, signatures, kernels, placeholders) for f in decoded}
    )
    verify(module)
    return module


def _sections(whole: memoryview) -> tuple[list[int], memoryview]:
    header = bytes(whole[: layout.HEADER.size])
    if not layout.MAGIC.startswith(header[: len(layout.MAGIC)]):
        raise ValueError("not a .mlrt file, or a damaged one: its magic number is wrong")
    if len(header) < layout.HEADER.size:
        raise ValueError(f"the file is truncated: it has only {len(header)} bytes")
    _, version, checksum, size, count, start = layout.HEADER.unpack(header)
    if version > layout.VERSION:
        raise ValueError(
            f"its format version is {version}, newer than this mlrt reads ({layout.VERSION}): "
            "upgrade mlrt, or compile the program again"
        )
    if version < 1:
        raise ValueError("the file is damaged: there is no format version 0")
    if size != len(whole):
        problem = "truncated" if size > len(whole) else "damaged"
        raise ValueError(
            f"the file is {problem}: it has {len(whole)} bytes, but should have {size}"
        )
    if checksum != layout.checksum([whole[layout.CHECKED_FROM :]]):
        raise ValueError("the file is damaged: its checksum does not match")
    if start % layout.ALIGNMENT or not layout.HEADER.size + 8 * count <= start <= size:
        raise ValueError("the file is malformed: its sections overlap or are misaligned")
    return np.frombuffer(whole, "<i8", count, layout.HEADER.size).tolist(), whole[start:]


class _Decoder:
    def __init__(self, words: list[int], data: memoryview) -> None:
        self._words, self._data = words, data
        self._at = 0
        self._unclaimed = len(data)  # Overlapping entries could make a small file decode hugely.
        self._strings = self._list(self._new_string)
        self._types: list[Type] = []
        self._list(lambda: self._types.append(self._new_type()))
        self._constants = self._list(self._new_constant)
        self._variables = self._list(self._new_variable)

    def functions(self) -> list[_Function]:
        functions = self._list(self._function)
        if self._at != len(self._words):
            raise self._malformed("words are left over")
        return functions

    def _malformed(self, problem: str) -> ValueError:
        return ValueError(f"the file is malformed at word {self._at - 1}: {problem}")

    def _word(self, what: str = "a number", low: int = 0, high: int = 2**63) -> int:
        self._at += 1
        if self._at > len(self._words):
            raise self._malformed("it ends too soon")
        word = self._words[self._at - 1]
        if not low <= word < high:
            raise self._malformed(f"{word} is out of range for {what}")
        return word

    def _signed(self) -> int:
        return self._word(low=-(2**63))

    def _list(self, item: Callable[[], Item]) -> list[Item]:
        return [item() for _ in range(self._word("a count", 0, len(self._words) - self._at))]

    def _entry(self, table: Sequence[Item], what: str) -> Item:
        return table[self._word(what, 0, len(table))]

    def _string(self) -> str:
        return self._entry(self._strings, "a string")

    def _type(self) -> Type:
        return self._entry(self._types, "a type")

    def _dtype(self) -> DType:
        name = self._string()
        if name not in dtypes.BY_NAME:
            raise self._malformed(f"unknown element type {name[:40]!r}")
        return dtypes.BY_NAME[name]

    def _bytes(self, alignment: int) -> memoryview:
        offset = self._word("an offset", 0, len(self._data) + 1)
        length = self._word("a length", 0, min(self._unclaimed, len(self._data) - offset) + 1)
        if offset % alignment:
            raise self._malformed("a constant is misaligned")
        self._unclaimed -= length
        return self._data[offset : offset + length]

    def _new_string(self) -> str:
        try:
            return str(self._bytes(1), "utf-8")
        except UnicodeDecodeError:
            raise self._malformed("a string is not UTF-8") from None

    def _dimension(self) -> Dim:
        word = self._word("a dimension", layout.ANONYMOUS - len(self._strings))
        if word >= layout.ANONYMOUS:
            return UNKNOWN if word == layout.ANONYMOUS else word
        dim = dims.symbol(self._strings[layout.ANONYMOUS - 1 - word])
        if not dims.public_name(dim):
            raise self._malformed("a dimension's name is empty or starts with ?")
        return dim

    def _new_type(self) -> Type:
        match self._word("a type's tag", 0, len(TypeTag)):
            case TypeTag.TENSOR:
                return TensorType(self._dtype(), tuple(self._list(self._dimension)))
            case TypeTag.UNRANKED:
                return UnrankedType(self._dtype())
            case TypeTag.LIST if types.is_data(element := self._type()):
                if not isinstance(element, OptionalType):
                    return ListType(types.anonymous(element))
            case TypeTag.OPTIONAL if types.is_data(element := self._type()):
                if not isinstance(element, OptionalType):
                    return OptionalType(types.anonymous(element))
            case TypeTag.NAMED if (name := self._string()) in types.NAMED_TYPES:
                return types.NAMED_TYPES[name]
        raise self._malformed("unknown type")

    def _new_constant(self) -> Array:
        type, data = self._type(), self._bytes(layout.ALIGNMENT)
        if not isinstance(type, TensorType) or dims.static_size(type.shape) is None:
            raise self._malformed(f"a constant cannot be a {type}")
        shape: Any = type.shape
        strings = type.dtype == dtypes.STRING
        width = 8 if strings else type.dtype.itemsize
        if len(data) not in (width, width * math.prod(shape)):
            raise self._malformed(f"{len(data)} bytes do not make a {type}")
        flat = np.frombuffer(data, "<u8" if strings else type.dtype)
        if strings:
            if flat.max(initial=0) >= len(self._strings):
                raise self._malformed("a constant names a string that is not there")
            flat = np.array([self._strings[index] for index in flat], object)
            flat.flags.writeable = False
        whole = flat.size == math.prod(shape)
        return flat.reshape(shape) if whole else np.broadcast_to(flat.reshape(()), shape)

    def _new_variable(self) -> Cell:
        name, type, value = self._string(), self._type(), self._entry(self._constants, "a constant")
        try:
            return Cell(name, type, value)
        except types.RuleError as error:
            raise self._malformed(str(error)) from None

    def _attribute(self, tags: int = len(AttributeTag)) -> Any:
        match self._word("an attribute's tag", 0, tags):
            case AttributeTag.INT:
                return self._signed()
            case AttributeTag.FLOAT:
                return struct.unpack("<d", struct.pack("<q", self._signed()))[0]
            case AttributeTag.BOOL:
                return bool(self._word("a flag", 0, 2))
            case AttributeTag.STRING:
                return self._string()
            case AttributeTag.DTYPE:
                return self._dtype()
            case AttributeTag.TYPE:
                return self._type()
            case AttributeTag.CONSTANT:
                return self._entry(self._constants, "a constant")
            case AttributeTag.FUNCTION:
                return FunctionRef(self._string())
            case AttributeTag.VARIABLE:
                return self._entry(self._variables, "a variable")
        return self._list(lambda: self._attribute(tags=AttributeTag.LIST))  # Lists don't nest.

    def _location(self) -> Location:
        return Location(
            self._string(),
            self._word("a line", 0, 10**9),
            self._word("a column", 0, 10**9),
            self._string(),
        )

    def _ports(self) -> tuple[Port, ...]:
        return tuple(self._list(lambda: Port(self._string(), self._type())))

    def _function(self) -> _Function:
        name, flags, threshold = self._string(), self._word("flags", 0, 4), self._word()
        location, registers = self._location(), self._word()
        params, results = self._ports(), self._ports()
        exported, is_stream = (bool(flags & flag) for flag in FunctionFlag)
        signature = Signature(
            name, params, results, location, exported, threshold or None, is_stream
        )
        if registers < len(params):
            raise self._malformed(f"@{name} has more parameters than registers")
        instructions = self._list(lambda: self._instruction(registers))
        returns = [self._word("a register", 0, registers) for _ in results]
        return _Function(signature, instructions, returns, self._location())

    def _instruction(self, registers: int) -> _Instruction:
        name, cost, fixed = self._string(), self._word("a cost"), bool(self._word("a flag", 0, 2))
        group, origin = self._word(), self._word()
        marks = Op(CONST, (), {}, self._location(), (), cost, fixed, group, origin)
        return _Instruction(
            name,
            marks,
            self._list(
                lambda: (self._word("a register", 0, registers), self._word("a flag", 0, 2))
            ),
            self._list(
                lambda: (self._word("a register", 0, registers), self._type(), self._string())
            ),
            dict(self._list(lambda: (self._string(), self._attribute()))),
        )


def _build(
    function: _Function,
    signatures: Mapping[str, Signature],
    kernels: Mapping[str, Kernel],
    placeholders: bool,
) -> Function:
    """Back from registers to values, which checks every instruction's types again."""
    builder = Builder(function.signature, signatures)
    held = dict(enumerate(builder.params))

    def read(register: int, last_use: int, location: Location) -> Value:
        if register not in held:
            raise location.error(f"register {register} is read while it holds nothing")
        return held.pop(register) if last_use else held[register]

    for instruction in function.instructions:
        marks = instruction.marks
        operands = [read(*operand, marks.location) for operand in instruction.operands]
        declared = [type for _, type, _ in instruction.results]
        definition = kernels.get(instruction.name, instruction.name)
        if placeholders and registry.is_unregistered(instruction.name):
            definition = registry.placeholder(instruction.name, declared)
        results = builder.emit(
            definition, operands, instruction.attributes, marks.location, declared, marks
        )
        for (register, _, name), value in zip(instruction.results, results, strict=True):
            held[register], value.name = value, name
    end = function.return_location
    return builder.finish([read(register, False, end) for register in function.returns], end)
