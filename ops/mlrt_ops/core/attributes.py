"""The kinds of attribute that ops declare, and how given values are checked against them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.types import RuleError, Type

Attributes: TypeAlias = Mapping[str, Any]
REQUIRED: Any = object()


@attrs.frozen
class FunctionRef:
    name: str


@attrs.frozen
class Kind:
    """A kind of attribute. `convert` gives a value's normal form, or None for a wrong one."""

    description: str
    convert: Callable[[Any], Any]
    default: Any = REQUIRED
    dynamic: bool = False  # Whether an integer operand may stand in for it.

    def __call__(self, default: Any) -> Kind:
        return attrs.evolve(self, default=default)


def _instance(kind: Any) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, kind) else None


def _integer(value: Any) -> int | None:
    return value if type(value) is int and -(2**63) <= value < 2**63 else None


def _float(value: Any) -> float | None:
    return float(value) if type(value) is float or _integer(value) is not None else None


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def each(value: Any) -> tuple[Any, ...] | None:
        items = tuple(map(convert, value if isinstance(value, tuple | list) else [value]))
        return None if None in items else items

    return each


def one_of(*choices: str) -> Kind:
    return Kind(
        " or ".join(f'"{choice}"' for choice in choices),
        lambda value: value if isinstance(value, str) and value in choices else None,
        choices[0],
    )


def at_least(low: int) -> Kind:
    return Kind(
        f"an integer of at least {low}",
        lambda value: value if _integer(value) is not None and value >= low else None,
    )


INT = Kind("an integer", _integer)
INTS = Kind("a list of integers", _each(_integer))
SIZES = Kind("a list of integers", _each(_integer), dynamic=True)
FLOAT = Kind("a number", _float)
BOOL = Kind("true or false", _instance(bool))
STRING = Kind("a string", _instance(str))
STRINGS = Kind("a list of strings", _each(_instance(str)))
DTYPE = Kind("an element type, such as f32", _instance(np.dtype))
TYPE = Kind("a type, such as tensor<4xf32>", _instance(Type))
DENSE = Kind("a dense<...> tensor", _instance(np.ndarray))
FUNCTION = Kind("a function, such as @f", _instance(FunctionRef))
FUNCTIONS = Kind("a list of functions", _each(_instance(FunctionRef)))


def normalize(given: Attributes, declared: Mapping[str, Kind]) -> dict[str, Any]:
    """The given attributes in normal form, without their defaults."""
    result = {}
    for name, value in given.items():
        if name not in declared:
            known = ", ".join(declared) or "none"
            raise RuleError(f"unknown attribute {name!r} (it takes: {known})")
        result[name] = declared[name].convert(value)
        if result[name] is None:
            raise RuleError(f"attribute {name!r} must be {declared[name].description}")
    return result


def with_defaults(given: Attributes, declared: Mapping[str, Kind]) -> dict[str, Any]:
    result = {name: given.get(name, kind.default) for name, kind in declared.items()}
    for name, value in result.items():
        if value is REQUIRED:
            raise RuleError(f"attribute {name!r} is missing: {declared[name].description}")
    return result
