"""The kinds of attribute that ops declare, and the checking of attribute values against them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.types import RuleError, Type

Attributes: TypeAlias = Mapping[str, Any]
REQUIRED: Any = object()  # The `default` of an attribute that has none.


@attrs.frozen
class FunctionRef:
    """The value of an attribute that names a function of the module, as `@name` does in text."""

    name: str


@attrs.frozen
class Kind:
    """A kind of attribute. `convert` returns a value in normal form, or None if it is invalid."""

    description: str
    convert: Callable[[Any], Any]
    default: Any = REQUIRED
    dynamic: bool = False  # Whether an integer operand may supply the value at run time.

    def __call__(self, default: Any) -> Kind:
        """Return a copy of this kind that has a default value. `INT(0)` defaults to 0."""
        return attrs.evolve(self, default=default)


def _instance_of(cls: Any) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, cls) else None


def _integer(value: Any) -> int | None:
    return value if type(value) is int and -(2**63) <= value < 2**63 else None


def _float(value: Any) -> float | None:
    return float(value) if type(value) is float or _integer(value) is not None else None


def _list_of(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A converter that applies `convert` to each item of a list, or to a single value."""

    def convert_items(value: Any) -> tuple[Any, ...] | None:
        items = tuple(map(convert, value if isinstance(value, tuple | list) else [value]))
        return None if None in items else items

    return convert_items


def one_of(*choices: str) -> Kind:
    """The kind of a string attribute among `choices`. The first choice is the default."""
    return Kind(
        " or ".join(f'"{choice}"' for choice in choices),
        lambda value: value if isinstance(value, str) and value in choices else None,
        choices[0],
    )


def at_least(low: int, *, default: Any = REQUIRED) -> Kind:
    """The kind of an integer attribute whose value must be `low` or more."""
    return Kind(
        f"an integer of at least {low}",
        lambda value: value if _integer(value) is not None and value >= low else None,
        default,
    )


INT = Kind("an integer", _integer)
INTS = Kind("a list of integers", _list_of(_integer))
SIZES = Kind("a list of integers", _list_of(_integer), dynamic=True)
FLOAT = Kind("a number", _float)
BOOL = Kind("true or false", _instance_of(bool))
STRING = Kind("a string", _instance_of(str))
STRINGS = Kind("a list of strings", _list_of(_instance_of(str)))
DTYPE = Kind("an element type, such as f32", _instance_of(np.dtype))
TYPE = Kind("a type, such as tensor<4xf32>", _instance_of(Type))
DENSE = Kind("a dense<...> tensor", _instance_of(np.ndarray))
FUNCTION = Kind("a function, such as @f", _instance_of(FunctionRef))
FUNCTIONS = Kind("a list of functions", _list_of(_instance_of(FunctionRef)))


def normalize(attributes: Attributes, declared: Mapping[str, Kind]) -> dict[str, Any]:
    """Check `attributes` against the `declared` kinds, and convert them. Defaults are not added."""
    result = {}
    for name, value in attributes.items():
        if name not in declared:
            names = ", ".join(declared) or "none"
            raise RuleError(f"unknown attribute {name!r} (it takes: {names})")
        result[name] = declared[name].convert(value)
        if result[name] is None:
            raise RuleError(f"attribute {name!r} must be {declared[name].description}")
    return result


def with_defaults(attributes: Attributes, declared: Mapping[str, Kind]) -> dict[str, Any]:
    """Every declared attribute's value. Raises `RuleError` if a required one is missing."""
    result = {name: attributes.get(name, kind.default) for name, kind in declared.items()}
    for name, value in result.items():
        if value is REQUIRED:
            raise RuleError(f"attribute {name!r} is missing: {declared[name].description}")
    return result
