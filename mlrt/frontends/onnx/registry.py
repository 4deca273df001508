"""The table of ONNX operators, by name and opset, and what their translators work with.

A translator takes a `Node`, then the node's inputs by position (None for an omitted one), then
its attributes by name. So its signature says what it supports, and anything else is refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from mlrt.ir.builder import Builder
from mlrt.ir.graph import Location, Value
from mlrt_ops import dtypes, types
from mlrt_ops.dtypes import DType
from mlrt_ops.types import RuleError, TensorType

OLDEST_OPSET, NEWEST_OPSET = 7, 29

Translator: TypeAlias = Callable[..., Value | Sequence[Value]]
Given = TypeVar("Given", bound=Translator)

_OPERATORS: defaultdict[str, dict[int, Translator]] = defaultdict(dict)


def operator(name: str, since: int = 1) -> Callable[[Given], Given]:
    """Register the translator that serves from opset `since` until a later one takes over."""

    def register(translator: Given) -> Given:
        _OPERATORS[name][since] = translator
        return translator

    return register


def translator_for(name: str, opset: int) -> Translator | None:
    versions = [since for since in _OPERATORS.get(name, ()) if since <= opset]
    return _OPERATORS[name][max(versions)] if versions else None


def supported() -> list[str]:
    return sorted(_OPERATORS)


@attrs.frozen
class Node:
    builder: Builder
    location: Location
    outputs: Sequence[str]  # An omitted one is "".

    def emit(self, kernel: str, *operands: Value | None, **attributes: Any) -> Value:
        """Operands and attributes that are None are left out."""
        given = {name: value for name, value in attributes.items() if value is not None}
        present = [value for value in operands if value is not None]
        return self.builder.emit(kernel, present, given, self.location)[0]

    def constant(self, value: Any, dtype: DType = dtypes.I64) -> Value:
        return self.builder.constant(np.array(value, dtype), self.location)

    def cast(self, x: Value, dtype: DType) -> Value:
        known = types.dtype_of(x.type)
        return x if known is not None and known == dtype else self.emit("np.astype", x, dtype=dtype)

    def sizes(self, x: Value, start: int = 0, end: int = 2**63 - 1) -> Value:
        """Part of the shape of `x`."""
        shape = self.emit("np.shape", x)
        whole = (start, end) == (0, 2**63 - 1)
        return shape if whole else self.emit("nn.slice", shape, starts=[start], ends=[end])


def dtype(x: Value) -> DType:
    found = types.dtype_of(x.type)
    if found is None:
        raise RuleError(f"needs a tensor of known element type, got {x.type}")
    return found


def rank(x: Value) -> int | None:
    return x.type.rank if isinstance(x.type, TensorType) else None


def length(x: Value) -> int | None:
    """The length of a vector, if it is fixed."""
    shape = x.type.shape if isinstance(x.type, TensorType) else ()
    return shape[0] if len(shape) == 1 and isinstance(shape[0], int) else None


def same_dtype(*operands: Value) -> None:
    """ONNX never promotes, so a model that mixes types is broken."""
    if len({dtype(x) for x in operands}) > 1:
        raise RuleError(
            f"its inputs must have one element type, got {', '.join(str(x.type) for x in operands)}"
        )
