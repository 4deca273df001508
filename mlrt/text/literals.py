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

_DTYPE = re.compile(
    "(?:" + "|".join(sorted(map(re.escape, dtypes.BY_NAME), key=len, reverse=True)) + r")(?!\w)"
)
_DIMENSION = re.compile(r"([0-9]{1,19}|\?)\s*x")
_NUMBER = re.compile(
    r"(?P<hex>0x[0-9A-Fa-f]{1,16})|(?P<int>[-+]?[0-9]{1,40}(?![.0-9eE]))"
    r"|[-+]?(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|inf\b|nan\b)"
)
SUFFIX = re.compile(r"[\w$.-]+", re.ASCII)


class _Bits(int):
    """A hexadecimal literal, which for a float type is the bit pattern."""


def parse_dtype(scanner: Scanner) -> DType:
    return dtypes.BY_NAME[scanner.require(_DTYPE, "an element type, such as f32 or i64")[0]]


def parse_type(scanner: Scanner, holder: str = "", lists: int = 0) -> Type:
    """`holder` is "list" or "optional" for the type inside one, and inside so many `lists`."""
    start = scanner.at
    if scanner.accept("!mlrt."):
        name = scanner.require(WORD, "a type's name")[0]
        if name == "list" and lists == types.MAX_LIST_DEPTH:
            raise scanner.error(f"lists nest more than {lists} deep", start)
        if name == "list" or (name == "optional" and not holder):
            scanner.expect("<")
            element = types.anonymous(parse_type(scanner, name, lists + (name == "list")))
            scanner.expect(">")
            return ListType(element) if name == "list" else OptionalType(element)
        if name not in types.NAMED_TYPES or (holder and name != "tensor"):
            held = {"list": " that a list holds", "optional": " that an optional holds", "": ""}
            raise scanner.error(f"!mlrt.{name} is not a type{held[holder]}", start)
        return types.NAMED_TYPES[name]
    if not scanner.keyword("tensor"):
        raise scanner.expected("a type, such as tensor<?x4xf32>")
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
        names = scanner.items("[", scanner.string, "]")
        if len(names) != len(shape):
            raise scanner.error(f"{len(names)} names are given for {len(shape)} dimensions", start)
        for axis, name in enumerate(names):
            if (name and shape[axis] is not UNKNOWN) or name.startswith("?"):
                raise scanner.error("only a ? dimension has a name, and none starts with ?", start)
            shape[axis] = dims.symbol(name) if name else shape[axis]
    scanner.expect(">")
    try:
        return TensorType(dtype, tuple(shape))
    except RuleError as error:
        raise scanner.error(str(error), start) from None


def parse_symbol(scanner: Scanner) -> str:
    scanner.expect("@")
    return scanner.string() if scanner.sees('"') else scanner.require(SUFFIX, "a name")[0]


def parse_dictionary(scanner: Scanner) -> dict[str, Any]:
    result: dict[str, Any] = {}

    def entry() -> None:
        start = scanner.at
        name = scanner.name("an attribute's name")
        if name in result:
            raise scanner.error(f"attribute {name!r} is given twice", start)
        result[name] = _parse_value(scanner) if scanner.accept("=") else True

    scanner.items("{", entry, "}")
    return result


def _parse_value(scanner: Scanner) -> Any:
    if scanner.sees("["):
        return scanner.items("[", lambda: _parse_value(scanner), "]")
    if scanner.sees("@"):
        return FunctionRef(parse_symbol(scanner))
    if scanner.sees("dense_resource"):
        raise scanner.error("this constant was left out; print with `mlrt dis --constants`")
    if scanner.keyword("dense"):
        return _parse_dense(scanner)
    if scanner.accept("#mlrt.strings<dense"):
        strings = _parse_dense(scanner)
        scanner.expect(">")
        return strings
    if scanner.keyword("array"):
        scanner.expect("<")
        parse_dtype(scanner)
        return (
            [] if scanner.accept(">") else scanner.items(":", lambda: _parse_scalar(scanner), ">")
        )
    if dtype := scanner.match(_DTYPE):
        return dtypes.BY_NAME[dtype[0]]
    if scanner.sees(("tensor", "!")):
        return parse_type(scanner)
    start = scanner.at
    value = _parse_scalar(scanner)
    if not isinstance(value, str) and scanner.accept(":"):
        try:
            element = parse_dtype(scanner)
            typed = _element(value, element)
            return float(typed) if dtypes.is_float(element) else typed
        except ValueError as error:
            raise scanner.error(str(error), start) from None
    return int(value) if isinstance(value, _Bits) else value


def _parse_scalar(scanner: Scanner) -> Any:
    if scanner.sees('"'):
        return scanner.string()
    if scanner.keyword("true"):
        return True
    if scanner.keyword("false"):
        return False
    number = scanner.require(_NUMBER, "a value")
    if number["hex"]:
        return _Bits(number[0], 16)
    return int(number[0]) if number["int"] else float(number[0])


def _parse_nested(scanner: Scanner) -> Any:
    if scanner.sees("["):
        return scanner.items("[", lambda: _parse_nested(scanner), "]")
    if scanner.sees("("):
        return tuple(scanner.items("(", lambda: _parse_scalar(scanner), ")"))
    return _parse_scalar(scanner)


def _parse_dense(scanner: Scanner) -> Array:
    scanner.expect("<")
    start = scanner.at
    literal = [] if scanner.sees(">") else _parse_nested(scanner)
    scanner.expect(">")
    scanner.expect(":")
    type = parse_type(scanner)
    if not isinstance(type, TensorType) or dims.static_size(type.shape) is None:
        raise scanner.error(f"a constant needs a tensor type of fixed shape, not {type}", start)
    try:
        array = _dense(literal, type.dtype, type.shape)
    except ValueError as error:
        raise scanner.error(f"not a {type}: {error}", start) from None
    array.flags.writeable = False
    return array


def _dense(literal: Any, dtype: DType, shape: Any) -> Array:
    """One element stands for all, and takes no more memory than one."""
    size = math.prod(shape)
    if isinstance(literal, str) and dtype != STRING:
        if not literal.startswith("0x") or dtype == BOOL:
            raise ValueError('a string here must be raw bytes, "0x...", which i1 does not take')
        flat = np.frombuffer(bytes.fromhex(literal[2:]), dtype)
        if flat.size not in (1, size):
            raise ValueError(f"the bytes hold {flat.size} elements")
    else:
        level = [literal]
        for extent in shape if isinstance(literal, list) and (size or literal) else ():
            if not all(isinstance(row, list) and len(row) == extent for row in level):
                raise ValueError("the brackets do not match its shape")
            level = [item for row in level for item in row]
        flat = np.array([_element(item, dtype) for item in level if size or item != []], dtype)
    return flat.reshape(shape) if flat.size == size else np.broadcast_to(flat.reshape(()), shape)


def _element(item: Any, dtype: DType) -> Any:
    number = isinstance(item, int | float) and not isinstance(item, bool)
    if dtype == STRING and isinstance(item, str):
        return item
    if dtype == BOOL and isinstance(item, int) and item in (0, 1):
        return bool(item)
    if dtype.kind == "c" and (number or (isinstance(item, tuple) and len(item) == 2)):
        parts = (item, 0) if number else item
        return complex(*(_element(part, np.dtype(f"f{dtype.itemsize // 2}")) for part in parts))
    if number and (dtypes.is_float(dtype) or dtypes.is_integer(dtype)):
        low, high = dtypes.limits(dtype)
        if dtypes.is_integer(dtype):
            if isinstance(item, int) and low <= item <= high:
                return int(item)
        elif isinstance(item, _Bits):
            if item < 256**dtype.itemsize:
                return np.frombuffer(item.to_bytes(dtype.itemsize, "little"), dtype)[0]
        else:
            with np.errstate(over="ignore"):
                rounded = np.array(float(item)).astype(dtype)[()]
            if math.isfinite(rounded) == math.isfinite(item):
                return rounded
    raise ValueError(f"{str(item)[:40]} is not a value of type {dtypes.NAMES[dtype]}")
