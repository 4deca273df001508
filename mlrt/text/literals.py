"""Parses types and attribute values."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from mlrt.text.scanner import WORD, Scanner
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorType, Type, UnrankedType

# Longest first, so that no name is cut short by one of its prefixes.
_DTYPE = re.compile(
    "(?:" + "|".join(sorted(map(re.escape, dtypes.BY_NAME), key=len, reverse=True)) + r")(?!\w)"
)
_DIMENSION = re.compile(r"([0-9]{1,19}|\?)\s*x")
_NUMBER = re.compile(
    r"(?P<hex>0x[0-9A-Fa-f]{1,16})|(?P<int>[-+]?[0-9]{1,40}(?![.0-9eE]))"
    r"|[-+]?(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|inf\b|nan\b)"
)
_SYMBOL_NAME = re.compile(r"[\w$.-]+", re.ASCII)


class _HexLiteral(int):
    """A hexadecimal literal. As an element of a float type, it is the float's bit pattern."""


def parse_dtype(scanner: Scanner) -> DType:
    return dtypes.BY_NAME[scanner.require(_DTYPE, "an element type, such as f32 or i64")[0]]


def parse_type(scanner: Scanner, container: str = "", list_depth: int = 0) -> Type:
    """Parse a type.

    For an element type, `container` is "list" or "optional", and `list_depth` is the number of
    enclosing lists.
    """
    start = scanner.position
    if scanner.accept("!mlrt."):
        return _parse_mlrt_type(scanner, start, container, list_depth)
    if not scanner.accept_keyword("tensor"):
        raise scanner.expected_error("a type, such as tensor<?x4xf32>")
    scanner.expect("<")
    if scanner.accept("*x"):
        unranked = UnrankedType(parse_dtype(scanner))
        scanner.expect(">")
        return unranked
    shape: list[Dim] = []
    while size := scanner.match(_DIMENSION):
        shape.append(UNKNOWN if size[1] == "?" else int(size[1]))
    dtype = parse_dtype(scanner)
    if scanner.accept(","):
        shape = _parse_dimension_names(scanner, start, shape)
    scanner.expect(">")
    try:
        return TensorType(dtype, tuple(shape))
    except RuleError as error:
        raise scanner.error(str(error), start) from None


def _parse_mlrt_type(scanner: Scanner, start: int, container: str, list_depth: int) -> Type:
    """Parse the rest of a type that begins with `!mlrt.` at position `start`."""
    name = scanner.require(WORD, "a type's name")[0]
    if name == "list" and list_depth == types.MAX_LIST_DEPTH:
        raise scanner.error(f"lists nest more than {list_depth} deep", start)
    if name == "list" or (name == "optional" and not container):
        scanner.expect("<")
        element_depth = list_depth + 1 if name == "list" else list_depth
        element = types.erase_dim_names(parse_type(scanner, name, element_depth))
        scanner.expect(">")
        return ListType(element) if name == "list" else OptionalType(element)
    if name not in types.NAMED_TYPES or (container and name != "tensor"):
        qualifiers = {"list": " that a list holds", "optional": " that an optional holds", "": ""}
        raise scanner.error(f"!mlrt.{name} is not a type{qualifiers[container]}", start)
    return types.NAMED_TYPES[name]


def _parse_dimension_names(scanner: Scanner, start: int, shape: list[Dim]) -> list[Dim]:
    """Parse a list such as `["batch", ""]`, and return `shape` with those dimensions named."""
    names = scanner.bracketed_list("[", scanner.string, "]")
    if len(names) != len(shape):
        raise scanner.error(f"{len(names)} names are given for {len(shape)} dimensions", start)
    named_shape = []
    for name, dim in zip(names, shape, strict=True):
        if (name and dim is not UNKNOWN) or name.startswith("?"):
            raise scanner.error("only a ? dimension has a name, and none starts with ?", start)
        named_shape.append(dims.symbol(name) if name else dim)
    return named_shape


def parse_symbol(scanner: Scanner) -> str:
    """Parse `@name` or `@"name"`, and return the name."""
    scanner.expect("@")
    return scanner.string() if scanner.peek('"') else scanner.require(_SYMBOL_NAME, "a name")[0]


def parse_dictionary(scanner: Scanner) -> dict[str, Any]:
    """Parse `{name = value, ...}`. A name with no value is a flag, and maps to True."""
    attributes: dict[str, Any] = {}

    def parse_entry() -> None:
        start = scanner.position
        name = scanner.name("an attribute's name")
        if name in attributes:
            raise scanner.error(f"attribute {name!r} is given twice", start)
        attributes[name] = _parse_value(scanner) if scanner.accept("=") else True

    scanner.bracketed_list("{", parse_entry, "}")
    return attributes


def _parse_value(scanner: Scanner) -> Any:
    """Parse an attribute's value: a list, a function, a constant, a type or a scalar."""
    if scanner.peek("["):
        return scanner.bracketed_list("[", lambda: _parse_value(scanner), "]")
    if scanner.peek("@"):
        return FunctionRef(parse_symbol(scanner))
    if scanner.peek("dense_resource"):
        raise scanner.error("this constant was left out; print with `mlrt dis --constants`")
    if scanner.accept_keyword("dense"):
        return _parse_dense(scanner)
    if scanner.accept("#mlrt.strings<dense"):
        strings = _parse_dense(scanner)
        scanner.expect(">")
        return strings
    if scanner.accept_keyword("array"):
        scanner.expect("<")
        parse_dtype(scanner)
        return (
            []
            if scanner.accept(">")
            else scanner.bracketed_list(":", lambda: _parse_scalar(scanner), ">")
        )
    if dtype := scanner.match(_DTYPE):
        return dtypes.BY_NAME[dtype[0]]
    if scanner.peek(("tensor", "!")):
        return parse_type(scanner)
    start = scanner.position
    value = _parse_scalar(scanner)
    if not isinstance(value, str) and scanner.accept(":"):
        try:
            scalar_type = parse_dtype(scanner)
            typed = _convert_element(value, scalar_type)
            return float(typed) if dtypes.is_float(scalar_type) else typed
        except ValueError as error:
            raise scanner.error(str(error), start) from None
    return int(value) if isinstance(value, _HexLiteral) else value


def _parse_scalar(scanner: Scanner) -> Any:
    if scanner.peek('"'):
        return scanner.string()
    if scanner.accept_keyword("true"):
        return True
    if scanner.accept_keyword("false"):
        return False
    number = scanner.require(_NUMBER, "a value")
    if number["hex"]:
        return _HexLiteral(number[0], 16)
    return int(number[0]) if number["int"] else float(number[0])


def _parse_nested(scanner: Scanner) -> Any:
    """Parse a dense literal's elements. Brackets give lists, and a complex number gives a tuple."""
    if scanner.peek("["):
        return scanner.bracketed_list("[", lambda: _parse_nested(scanner), "]")
    if scanner.peek("("):
        return tuple(scanner.bracketed_list("(", lambda: _parse_scalar(scanner), ")"))
    return _parse_scalar(scanner)


def _parse_dense(scanner: Scanner) -> Array:
    """Parse the `<elements> : type` that follows `dense`, as a read-only array."""
    scanner.expect("<")
    start = scanner.position
    literal = [] if scanner.peek(">") else _parse_nested(scanner)
    scanner.expect(">")
    scanner.expect(":")
    type = parse_type(scanner)
    if not isinstance(type, TensorType) or dims.static_size(type.shape) is None:
        raise scanner.error(f"a constant needs a tensor type of fixed shape, not {type}", start)
    try:
        array = _dense_array(literal, type.dtype, type.shape)
    except ValueError as error:
        raise scanner.error(f"not a {type}: {error}", start) from None
    array.flags.writeable = False
    return array


def _dense_array(literal: Any, dtype: DType, shape: Any) -> Array:
    """Return the array for a dense literal. A single element is broadcast, and stored only once."""
    size = math.prod(shape)
    if isinstance(literal, str) and dtype != STRING:
        if not literal.startswith("0x") or dtype == BOOL:
            raise ValueError('a string here must be raw bytes, "0x...", which i1 does not take')
        flat = np.frombuffer(bytes.fromhex(literal[2:]), dtype)
        if flat.size not in (1, size):
            raise ValueError(f"the bytes hold {flat.size} elements")
    else:
        flat = np.array([_convert_element(item, dtype) for item in _flatten(literal, shape)], dtype)
    return flat.reshape(shape) if flat.size == size else np.broadcast_to(flat.reshape(()), shape)


def _flatten(literal: Any, shape: Any) -> list[Any]:
    """Return the elements of nested lists, which must match `shape`. A scalar is one element."""
    if not isinstance(literal, list):
        return [literal]
    is_empty = 0 in shape
    if is_empty and not literal:  # `dense<>` fits every empty shape.
        return []
    items = [literal]
    for extent in shape:
        if not all(isinstance(row, list) and len(row) == extent for row in items):
            raise ValueError("the brackets do not match its shape")
        items = [item for row in items for item in row]
    return items


def _convert_element(item: Any, dtype: DType) -> Any:
    """Convert a parsed scalar to `dtype`. Raises ValueError for a wrong kind or an overflow."""
    is_number = isinstance(item, int | float) and not isinstance(item, bool)
    if dtype == STRING and isinstance(item, str):
        return item
    if dtype == BOOL and isinstance(item, int) and item in (0, 1):
        return bool(item)
    if dtype.kind == "c" and (is_number or (isinstance(item, tuple) and len(item) == 2)):
        real, imaginary = (item, 0) if is_number else item
        part_type = np.dtype(f"f{dtype.itemsize // 2}")
        return complex(_convert_element(real, part_type), _convert_element(imaginary, part_type))
    if is_number and dtypes.is_integer(dtype):
        low, high = dtypes.limits(dtype)
        if isinstance(item, int) and low <= item <= high:
            return int(item)
    elif is_number and dtypes.is_float(dtype) and (value := _to_float(item, dtype)) is not None:
        return value
    raise ValueError(f"{str(item)[:40]} is not a value of type {dtypes.NAMES[dtype]}")


def _to_float(number: float, dtype: DType) -> Any:
    """Return `number` as a scalar of the float type `dtype`, or None if it does not fit."""
    if isinstance(number, _HexLiteral):
        if number >= 256**dtype.itemsize:
            return None
        return np.frombuffer(number.to_bytes(dtype.itemsize, "little"), dtype)[0]
    with np.errstate(over="ignore"):
        rounded = np.array(float(number)).astype(dtype)[()]
    return rounded if math.isfinite(rounded) == math.isfinite(number) else None
