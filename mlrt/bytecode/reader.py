"""Decodes a `.mlrt` file into a verified module.

Nothing in the file is trusted: every word is range-checked, and every op is type-checked again.
"""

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
from mlrt.errors import ProgramError, abridge, escape_controls
from mlrt.ir import registry
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import KEYS, Function, Location, Module, Op, Port, Signature, Value
from mlrt.ir.verify import verify
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType, OptionalType, TensorType, Type, UnrankedType
from mlrt_ops.kernels.creation import CONST

Item = TypeVar("Item")

_MAX_LINE_OR_COLUMN = 10**9  # Exclusive. The text format allows nine digits.


@attrs.frozen
class _DecodedInstruction:
    name: str
    metadata: Op  # A dummy op that carries the location, cost, fusion group and origin.
    operands: list[tuple[int, int]]  # Register and last-use flag.
    results: list[tuple[int, Type, str]]  # Register, type and name.
    attributes: dict[str, Any]


@attrs.frozen
class _DecodedFunction:
    signature: Signature
    instructions: list[_DecodedInstruction]
    returns: list[int]  # Registers.
    return_location: Location


def read(path: Path, mmap: bool = False, placeholders: bool = False) -> Module:
    """Load the file at `path`. With `mmap`, constants are views of the mapped file."""
    contents = files.read_aligned(path, mmap)
    try:
        return decode(contents, {}, placeholders)
    except ProgramError as error:
        raise ProgramError(f"{escape_controls(str(path))}: {error}") from None


def decode(
    contents: memoryview, kernels: Mapping[str, Kernel], placeholders: bool = False
) -> Module:
    """Decode a file's bytes. Constants are views of `contents`.

    `kernels` take precedence over registered kernels of the same name. With `placeholders`, a
    user's kernel need not be registered, but the module cannot be run.
    """
    try:
        decoded = _Decoder(*_split_sections(contents)).functions()
    except ValueError as error:
        raise ProgramError(abridge(escape_controls(str(error)))) from None
    signatures = {function.signature.name: function.signature for function in decoded}
    if len(signatures) < len(decoded):
        raise ProgramError("two functions have the same name")
    module = Module(
        {f.signature.name: _build_function(f, signatures, kernels, placeholders) for f in decoded}
    )
    verify(module)
    return module


def _split_sections(contents: memoryview) -> tuple[list[int], memoryview]:
    """Check the header and the checksum, and return the words and the data section."""
    header = bytes(contents[: layout.HEADER.size])
    if not layout.MAGIC.startswith(header[: len(layout.MAGIC)]):
        raise ValueError("not a .mlrt file, or a damaged one: its magic number is wrong")
    if len(header) < layout.HEADER.size:
        raise ValueError(f"the file is truncated: it has only {len(header)} bytes")
    _, version, checksum, size, word_count, data_start = layout.HEADER.unpack(header)
    if version > layout.VERSION:
        raise ValueError(
            f"its format version is {version}, newer than this mlrt reads ({layout.VERSION}): "
            "upgrade mlrt, or compile the program again"
        )
    if version < 1:
        raise ValueError("the file is damaged: there is no format version 0")
    if size != len(contents):
        problem = "truncated" if size > len(contents) else "damaged"
        raise ValueError(
            f"the file is {problem}: it has {len(contents)} bytes, but should have {size}"
        )
    if checksum != layout.checksum([contents[layout.CHECKED_FROM :]]):
        raise ValueError("the file is damaged: its checksum does not match")
    if (
        data_start % layout.ALIGNMENT
        or not layout.HEADER.size + layout.WORD_BYTES * word_count <= data_start <= size
    ):
        raise ValueError("the file is malformed: its sections overlap or are misaligned")
    words = np.frombuffer(contents, "<i8", word_count, layout.HEADER.size).tolist()
    return words, contents[data_start:]


class _Decoder:
    """Reads the words in order. The constructor reads the four tables, and `functions` the rest.

    A `_read_*_entry` method decodes an entry of a table. `_string` and `_type` read an index into
    one.
    """

    def __init__(self, words: list[int], data: memoryview) -> None:
        self._words, self._data = words, data
        self._position = 0
        # The entries' lengths may not add up to more than the data section. Otherwise, overlapping
        # entries could make a small file decode to a huge module.
        self._unclaimed_bytes = len(data)
        self._strings = self._list(self._read_string_entry)
        self._types: list[Type] = []  # Filled one at a time, since a type may use earlier ones.
        self._list(lambda: self._types.append(self._read_type_entry()))
        self._constants = self._list(self._read_constant_entry)
        self._variables = self._list(self._read_variable_entry)

    def functions(self) -> list[_DecodedFunction]:
        functions = self._list(self._function)
        if self._position != len(self._words):
            raise self._malformed("words are left over")
        return functions

    def _malformed(self, problem: str) -> ValueError:
        return ValueError(f"the file is malformed at word {self._position - 1}: {problem}")

    def _word(self, what: str = "a number", low: int = 0, high: int = 2**63) -> int:
        """Read one word, which must be in `range(low, high)`. `what` names it in the error."""
        self._position += 1
        if self._position > len(self._words):
            raise self._malformed("it ends too soon")
        word = self._words[self._position - 1]
        if not low <= word < high:
            raise self._malformed(f"{word} is out of range for {what}")
        return word

    def _flag(self) -> int:
        return self._word("a flag", low=0, high=2)

    def _signed(self) -> int:
        return self._word(low=-(2**63))

    def _list(self, read_item: Callable[[], Item]) -> list[Item]:
        """Read a count, and then that many items."""
        return [
            read_item() for _ in range(self._word("a count", 0, len(self._words) - self._position))
        ]

    def _table_entry(self, table: Sequence[Item], what: str) -> Item:
        """Read an index, and return that entry of `table`."""
        return table[self._word(what, 0, len(table))]

    def _string(self) -> str:
        return self._table_entry(self._strings, "a string")

    def _type(self) -> Type:
        return self._table_entry(self._types, "a type")

    def _dtype(self) -> DType:
        name = self._string()
        if name not in dtypes.BY_NAME:
            raise self._malformed(f"unknown element type {name[:40]!r}")
        return dtypes.BY_NAME[name]

    def _bytes(self, alignment: int) -> memoryview:
        """Read an offset and a length, and return those bytes of the data section."""
        offset = self._word("an offset", 0, len(self._data) + 1)
        length = self._word("a length", 0, min(self._unclaimed_bytes, len(self._data) - offset) + 1)
        if offset % alignment:
            raise self._malformed("a constant is misaligned")
        self._unclaimed_bytes -= length
        return self._data[offset : offset + length]

    def _read_string_entry(self) -> str:
        try:
            return str(self._bytes(1), "utf-8")
        except UnicodeDecodeError:
            raise self._malformed("a string is not UTF-8") from None

    def _dimension(self) -> Dim:
        word = self._word("a dimension", layout.ANONYMOUS_DIM - len(self._strings))
        if word >= layout.ANONYMOUS_DIM:
            return UNKNOWN if word == layout.ANONYMOUS_DIM else word
        dim = dims.symbol(self._strings[layout.ANONYMOUS_DIM - 1 - word])
        if not dims.public_name(dim):
            raise self._malformed("a dimension's name is empty or starts with ?")
        return dim

    def _read_type_entry(self) -> Type:
        match self._word("a type's tag", 0, len(TypeTag)):
            case TypeTag.TENSOR:
                return TensorType(self._dtype(), tuple(self._list(self._dimension)))
            case TypeTag.UNRANKED:
                return UnrankedType(self._dtype())
            case TypeTag.LIST if types.is_data(element := self._type()):
                if not isinstance(element, OptionalType):
                    return ListType(types.erase_dim_names(element))
            case TypeTag.OPTIONAL if types.is_data(element := self._type()):
                if not isinstance(element, OptionalType):
                    return OptionalType(types.erase_dim_names(element))
            case TypeTag.NAMED if (name := self._string()) in types.NAMED_TYPES:
                return types.NAMED_TYPES[name]
        raise self._malformed("unknown type")

    def _read_constant_entry(self) -> Array:
        type, data = self._type(), self._bytes(layout.ALIGNMENT)
        if not isinstance(type, TensorType) or dims.static_size(type.shape) is None:
            raise self._malformed(f"a constant cannot be a {type}")
        shape: Any = type.shape
        is_string = type.dtype == dtypes.STRING
        width = layout.WORD_BYTES if is_string else type.dtype.itemsize
        if len(data) not in (width, width * math.prod(shape)):
            raise self._malformed(f"{len(data)} bytes do not make a {type}")
        flat = np.frombuffer(data, "<u8" if is_string else type.dtype)
        if is_string:
            if flat.max(initial=0) >= len(self._strings):
                raise self._malformed("a constant names a string that is not there")
            flat = np.array([self._strings[index] for index in flat], object)
            flat.flags.writeable = False
        has_all_elements = flat.size == math.prod(shape)
        return flat.reshape(shape) if has_all_elements else np.broadcast_to(flat.reshape(()), shape)

    def _read_variable_entry(self) -> Cell:
        name, type, value = (
            self._string(),
            self._type(),
            self._table_entry(self._constants, "a constant"),
        )
        try:
            return Cell(name, type, value)
        except types.RuleError as error:
            raise self._malformed(str(error)) from None

    def _attribute(self, tag_limit: int = len(AttributeTag)) -> Any:
        """Read an attribute's value. Only tags below `tag_limit` are allowed."""
        match self._word("an attribute's tag", 0, tag_limit):
            case AttributeTag.INT:
                return self._signed()
            case AttributeTag.FLOAT:
                return struct.unpack("<d", struct.pack("<q", self._signed()))[0]
            case AttributeTag.BOOL:
                return bool(self._flag())
            case AttributeTag.STRING:
                return self._string()
            case AttributeTag.DTYPE:
                return self._dtype()
            case AttributeTag.TYPE:
                return self._type()
            case AttributeTag.CONSTANT:
                return self._table_entry(self._constants, "a constant")
            case AttributeTag.FUNCTION:
                return FunctionRef(self._string())
            case AttributeTag.VARIABLE:
                return self._table_entry(self._variables, "a variable")
        # The tag is LIST. Lists do not nest.
        return self._list(lambda: self._attribute(tag_limit=AttributeTag.LIST))

    def _location(self) -> Location:
        return Location(
            self._string(),
            self._word("a line", 0, _MAX_LINE_OR_COLUMN),
            self._word("a column", 0, _MAX_LINE_OR_COLUMN),
            self._string(),
        )

    def _ports(self) -> tuple[Port, ...]:
        return tuple(self._list(lambda: Port(self._string(), self._type())))

    def _with_keys(self, port: Port) -> Port:
        if not self._flag():
            return port
        if (keys := KEYS.convert(self._attribute())) is None:
            raise self._malformed(f"a port's keys must be {KEYS.description}")
        try:
            return Port(port.name, port.type, keys)
        except types.RuleError as error:
            raise self._malformed(str(error)) from None

    def _function(self) -> _DecodedFunction:
        name, flags, threshold = self._string(), self._word("flags", 0, 8), self._word()
        location, register_count = self._location(), self._word()
        params, results = self._ports(), self._ports()
        exported, is_stream, has_keys = (bool(flags & flag) for flag in FunctionFlag)
        if has_keys:
            params, results = (tuple(map(self._with_keys, ports)) for ports in (params, results))
        signature = Signature(
            name, params, results, location, exported, threshold or None, is_stream
        )
        if register_count < len(params):
            raise self._malformed(f"@{name} has more parameters than registers")
        instructions = self._list(lambda: self._instruction(register_count))
        returns = [self._word("a register", 0, register_count) for _ in results]
        return _DecodedFunction(signature, instructions, returns, self._location())

    def _instruction(self, register_count: int) -> _DecodedInstruction:
        def read_operand() -> tuple[int, int]:
            return self._word("a register", 0, register_count), self._flag()

        def read_result() -> tuple[int, Type, str]:
            return self._word("a register", 0, register_count), self._type(), self._string()

        name, cost = self._string(), self._word("a cost")
        fixed_cost = bool(self._flag())
        group, origin = self._word(), self._word()
        metadata = Op(
            CONST,
            (),
            {},
            self._location(),
            cost=cost,
            fixed_cost=fixed_cost,
            group=group,
            origin=origin,
        )
        operands, results = self._list(read_operand), self._list(read_result)
        attributes = dict(self._list(lambda: (self._string(), self._attribute())))
        return _DecodedInstruction(name, metadata, operands, results, attributes)


def _build_function(
    function: _DecodedFunction,
    signatures: Mapping[str, Signature],
    kernels: Mapping[str, Kernel],
    placeholders: bool,
) -> Function:
    """Convert registers back to SSA values. The builder checks each instruction's types."""
    builder = Builder(function.signature, signatures)
    registers = dict(enumerate(builder.params))

    def read_register(register: int, last_use: int, location: Location) -> Value:
        if register not in registers:
            raise location.error(f"register {register} is read while it holds nothing")
        return registers.pop(register) if last_use else registers[register]

    for instruction in function.instructions:
        metadata = instruction.metadata
        operands = [read_register(*operand, metadata.location) for operand in instruction.operands]
        declared = [type for _, type, _ in instruction.results]
        definition = kernels.get(instruction.name, instruction.name)
        if placeholders and registry.is_unregistered(instruction.name):
            definition = registry.placeholder(instruction.name, declared)
        results = builder.emit(
            definition, operands, instruction.attributes, metadata.location, declared, metadata
        )
        for (register, _, name), value in zip(instruction.results, results, strict=True):
            registers[register], value.name = value, name
    end = function.return_location
    return builder.finish(
        [read_register(register, last_use=False, location=end) for register in function.returns],
        end,
    )
