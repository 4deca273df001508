"""The table of ONNX operators, by name and opset, and what their translators work with.

A translator takes a `Node`, then the node's inputs by position (None for an omitted one), then
its attributes by name. So its signature says what it supports, and anything else is refused.
An operator with no translator is expanded from its standard function body.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from mlrt.frontends.onnx.scope import Scope, known
from mlrt.ir.graph import Location, Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError, TensorType, Type

OLDEST_OPSET, NEWEST_OPSET = 7, 29
END = 2**63 - 1
_MOST_TRIED = 6  # The largest rank that an operator is built for, when only the run can tell.

Translator: TypeAlias = Callable[..., Value | Sequence[Value]]
Given = TypeVar("Given", bound=Translator)
Ints: TypeAlias = list[int] | None
Operand: TypeAlias = Value | float | list[int]

_OPERATORS: defaultdict[str, dict[int, Translator]] = defaultdict(dict)


def operator(
    name: str, since: int = 1, wide: bool = False, moves: bool = False
) -> Callable[[Given], Given]:
    """Register the translator that serves from opset `since` until a later one takes over.

    A `wide` one sees floats narrower than float32 as float32, which is both faster and more exact.
    One that only `moves` or selects elements does so if they were computed in float32. Stored
    ones stay narrow, so that gathering from a table of weights does not widen all of it.
    """

    def register(translator: Given) -> Given:
        adapt = _in_float32 if wide else _without_rounding if moves else None
        _OPERATORS[name][since] = adapt(translator) if adapt else translator
        return translator

    return register


def _on_widened(
    translator: Translator, node: Node, inputs: Sequence[Value | None], attributes: dict[str, Any]
) -> Sequence[Value]:
    wide = [x and node.widened(x) for x in inputs]
    try:
        results = translator(node, *wide, **attributes)
    except Undecided as undecided:
        own = dict(zip(wide, inputs, strict=True)).get(undecided.value)
        raise Undecided(own or undecided.value, undecided.axis) from None
    return [results] if isinstance(results, Value) else results


def _narrowed(node: Node, results: Sequence[Value], narrow: DType) -> Sequence[Value]:
    return [node.narrowed(y, narrow) if dtypes.is_float(dtype(y)) else y for y in results]


def _in_float32(translator: Translator) -> Translator:
    @functools.wraps(translator)
    def translate(node: Node, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
        assert inputs[0] is not None
        narrow = dtype(inputs[0])
        results = _on_widened(translator, node, inputs, attributes)
        return _narrowed(node, results, narrow) if dtypes.is_float(narrow) else results

    return translate


def _without_rounding(translator: Translator) -> Translator:
    @functools.wraps(translator)
    def translate(node: Node, *inputs: Value | None, **attributes: Any) -> Value | Sequence[Value]:
        narrow = {x: kind for x in inputs if x and (kind := narrow_dtype(x))}
        if (
            len(set(narrow.values())) != 1
            or all(node.unrounded(x) is x for x in narrow)
            # Of a container, a float32 form cannot be made afterwards.
            or not all(types.is_tensor(x.type) or node.unrounded(x) is not x for x in narrow)
            or inputs[0] not in narrow
        ):
            return translator(node, *inputs, **attributes)
        wide = _on_widened(translator, node, inputs, attributes)
        computed = node.scope.functions.unrounded
        if all(x in computed or rank(x) == 0 for x in narrow) and all(
            types.is_tensor(y.type) for y in wide
        ):
            return _narrowed(node, wide, next(iter(narrow.values())))
        # Both forms are built, and the passes drop the one that nothing reads. So a cache of keys
        # that is extended and given back is not widened and rounded again for that.
        given = translator(node, *inputs, **attributes)
        results = []
        for y, twin in zip([given] if isinstance(given, Value) else given, wide, strict=True):
            if narrow_dtype(y):
                node.scope.twins[y] = twin
            results.append(y if narrow_dtype(y) else twin)
        return results

    return translate


def translator_for(name: str, opset: int) -> Translator | None:
    versions = [since for since in _OPERATORS.get(name, ()) if since <= opset]
    return _OPERATORS[name][max(versions)] if versions else None


@attrs.frozen
class Node:
    scope: Scope
    location: Location
    outputs: Sequence[str]  # An omitted one is "".

    def emit(self, kernel: str, *operands: Operand | None, **attributes: Any) -> Value:
        """Operands and attributes that are None are left out.

        A number has the dtype of the last value among the operands, and a list is of int64.
        """
        like = next((x for x in reversed(operands) if isinstance(x, Value)), None)
        present = [
            x
            if isinstance(x, Value)
            else self.constant(x, dtypes.I64 if isinstance(x, list) or not like else dtype(like))
            for x in operands
            if x is not None
        ]
        given = {name: value for name, value in attributes.items() if value is not None}
        return self.scope.emit(kernel, present, given, self.location)[0]

    def add(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.add", a, b)

    def subtract(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.subtract", a, b)

    def multiply(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.multiply", a, b)

    def divide(self, a: Operand, b: Operand) -> Value:
        """Integers are truncated."""
        return self.emit("nn.divide", a, b)

    def constant(self, value: Any, dtype: DType = dtypes.I64) -> Value:
        with np.errstate(over="ignore"):
            return self.scope.constant(np.array(value, dtype), self.location)

    def zero(self, dtype: DType) -> Value:
        return self.constant("" if dtype == dtypes.STRING else 0, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        found = types.dtype_of(x.type)
        return x if found is not None and found == dtype else self.emit("np.astype", x, dtype=dtype)

    def unrounded(self, x: Value) -> Value:
        """What `x` was in float32, before it was rounded. If it never was, `x` itself."""
        x = self.scope.local(x)
        return self.scope.functions.unrounded.get(x) or self.scope.twins.get(x, x)

    def widened(self, x: Value) -> Value:
        """A narrow float in float32. If it was computed in float32, it is never rounded at all."""
        if not narrow_dtype(x) or not narrow_dtype(x := self.unrounded(x)):
            return x
        if x not in self.scope.wide:
            self.scope.wide[x] = self.cast(x, dtypes.F32)
        return self.scope.wide[x]

    def narrowed(self, x: Value, target: DType) -> Value:
        y = self.cast(x, target)
        if narrow_dtype(y) and dtype(x) == dtypes.F32:
            self.scope.functions.unrounded[y] = self.scope.local(x)
        return y

    def checked(self, x: Value, type: Type) -> Value:
        """`x`, which the run refuses unless it is of this type."""
        if types.implies(x.type, type):
            return x
        if isinstance(type, TensorType) and type.dtype == dtype(x) != dtype(self.unrounded(x)):
            wide = self.checked(self.unrounded(x), TensorType(dtypes.F32, type.shape))
            return self.narrowed(wide, type.dtype)
        return self.scope.emit("mlrt.cast", [x], {}, self.location, [type])[0]

    def with_rank(self, x: Value, count: int) -> Value:
        return self.checked(x, TensorType(dtype(x), (UNKNOWN,) * count))

    def require(self, condition: Value, message: str) -> None:
        """Fail unless every element of `condition` is true: now if that is known, else then."""
        if (array := known(condition)) is None:
            self.emit("mlrt.assert", condition, message=message)
        elif not array.all():
            raise RuleError(message)

    def equal(self, a: Value, b: Value) -> Value:
        """Decided now where both hold sizes, which are never negative."""
        result = self.emit("np.equal", a, b)
        left, right = symbols(a), symbols(b)
        if left is None or right is None or known(result) is not None:
            return result
        pairs = list(np.broadcast(left, right))
        same = [dims.same(x, y) for x, y in pairs]
        apart = [dims.nonnegative(x - y - 1) or dims.nonnegative(y - x - 1) for x, y in pairs]
        decided = np.logical_or(same, apart).all()
        sizes: Any = shape(result)
        return self.constant(np.reshape(same, sizes), dtypes.BOOL) if decided else result

    def sizes(self, x: Value, start: int = 0, end: int = END) -> Value:
        """Part of the shape of `x`."""
        whole = self.emit("np.shape", x)
        if (start, end) == (0, END):
            return whole
        return self.emit("nn.slice", whole, starts=[start], ends=[end])

    def size(self, x: Value, axis: int) -> Value:
        """One dimension of `x`, as a scalar."""
        return self.emit("np.take", self.sizes(x), self.constant(axis))

    def scalar(self, x: Value) -> Value:
        """Exporters often give a vector of one element where the standard has a scalar."""
        return x if rank(x) == 0 else self.emit("np.reshape", x, shape=[])

    def vector(self, *parts: Value | int) -> Value:
        """Integers and vectors of them, end to end."""
        flat = [
            self.emit("np.reshape", self.cast(part, dtypes.I64), shape=[-1])
            if isinstance(part, Value)
            else self.constant([part])
            for part in parts
        ]
        return self.emit("np.concatenate", *flat) if flat else self.constant([])

    def reshape(self, x: Value, *parts: Value | int) -> Value:
        return self.emit("np.reshape", x, self.vector(*parts))

    def arange(self, count: Value | int) -> Value:
        end = count if isinstance(count, Value) else self.constant(count)
        return self.emit("np.arange", 0, end, 1)

    def index(self, x: Value, key: str, *operands: Value, axis: int = 0) -> Value:
        """`x[key]`, with the key starting at `axis`. Each `?` in it stands for an operand."""
        if abs(axis) > types.MAX_RANK:
            raise RuleError(f"axis {axis} is out of range")
        key, *pieces = key.split("?")
        variables = []
        for operand, piece in zip(operands, pieces, strict=True):
            fixed = known(operand)  # In the key itself, it costs nothing in each run.
            if fixed is not None and fixed.ndim == 0 and fixed.dtype.kind == "i":
                key += f"{fixed}{piece}"
            else:
                key += f"?{piece}"
                variables.append(operand)
        parts = [*":" * axis, key] if axis >= 0 else ["...", key, *":" * (-axis - 1)]
        return self.emit("np.getitem", x, *variables, key=", ".join(parts))


@attrs.define
class Undecided(Exception):
    """A translator needs more of an input's type than is known: it is built for each case."""

    value: Value
    axis: int | None  # The dimension that is needed, or None for the rank.

    def cases(self) -> list[Type]:
        element, tried = dtype(self.value), range(_MOST_TRIED + 1)
        if self.axis is None:
            return [TensorType(element, (UNKNOWN,) * count) for count in tried]
        rest = (UNKNOWN,) * (len(shape(self.value)) - 1)
        return [TensorType(element, (*rest[: self.axis], n, *rest[self.axis :])) for n in tried]


def dtype(x: Value) -> DType:
    found = types.dtype_of(x.type)
    if found is None:
        raise RuleError(f"needs a tensor of known element type, got {x.type}")
    return found


def narrow_dtype(x: Value) -> DType | None:
    """The type of the floats in a tensor or a container, if it is narrower than float32."""
    found = types.dtype_of(types.innermost(x.type))
    return found if found is not None and dtypes.is_float(found) and found.itemsize < 4 else None


def rank(x: Value) -> int | None:
    return x.type.rank if isinstance(x.type, TensorType) else None


def shape(x: Value) -> Shape:
    """The shape of one of the node's inputs, for a translator that cannot do without the rank."""
    if not isinstance(x.type, TensorType):
        dtype(x)
        raise Undecided(x, None)
    return x.type.shape


def last_size(x: Value) -> int:
    """The last dimension of one of the node's inputs, where that is a small number."""
    if not shape(x):
        raise RuleError("needs at least one dimension, got a scalar")
    if not isinstance(size := shape(x)[-1], int):
        raise Undecided(x, len(shape(x)) - 1)
    return size


def length(x: Value) -> int | None:
    """The length of a vector, if it is fixed."""
    sizes = x.type.shape if isinstance(x.type, TensorType) else ()
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) else None


def symbols(x: Value) -> Any:
    """The elements of `x` as an array of dimensions, if inference has them."""
    type: Any = x.type
    values = getattr(type, "values", None)
    return None if values is None else np.array(values, object).reshape(type.shape)


def same_dtype(*operands: Value) -> None:
    """ONNX never promotes, so a model that mixes types is broken."""
    if len({dtype(x) for x in operands}) > 1:
        raise RuleError(
            f"its inputs must have one element type, got {', '.join(str(x.type) for x in operands)}"
        )


def choice(name: str, given: Any, meanings: dict[Any, Any]) -> Any:
    """What an attribute with a fixed set of values stands for."""
    if given not in meanings:
        raise ValueError(f"{name} is {given!r}, not one of {', '.join(map(repr, meanings))}")
    return meanings[given]
