"""Emits kernels, and undoes two of TFLite's conventions on the way.

TFLite puts channels last, where our window kernels put them first. So a transposition stays
pending: elementwise work is done beneath it, and the next convolution cancels it.

TFLite computes shapes in int32, where inference follows sizes through int64 alone. So the cast
from int64 stays pending in the same way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.frontends.limits import check_tensor_size
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Location, Value
from mlrt_ops.core import dims, dtypes, index_expr, type_rules, types
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.types import MAX_KNOWN_VALUES, RuleError, TensorType
from mlrt_ops.kernels import KERNELS

I32: DType = np.dtype(np.int32)
# A Python number takes the element type of the first operand that has one.
Given: TypeAlias = Value | Array | np.generic | float
Size: TypeAlias = Value | int


class UnknownRank(RuleError):
    """A translator needs the rank of a tensor that may have any."""


def dtype(x: Value) -> DType:
    found = types.dtype_of(x.type)
    if found is None:
        raise RuleError(f"needs a tensor, got {x.type}")
    return found


def shape(x: Value) -> Shape:
    if not isinstance(x.type, TensorType):
        raise UnknownRank(f"needs a tensor of known rank, got {x.type}")
    return x.type.shape


def rank(x: Value) -> int:
    return len(shape(x))


def known(x: Value) -> list[int] | None:
    """The elements of a small integer tensor, if no run can change them."""
    values: Any = getattr(x.type, "values", None)
    return None if values is None or dims.static_size(values) is None else list(values)


def fixed(x: Value, what: str) -> list[int]:
    if (values := known(x)) is None:
        raise RuleError(f"its {what} must be constant integers")
    return values


def axis_of(axis: Value, count: int) -> int:
    """A constant operand that names one of `count` axes."""
    if len(given := fixed(axis, "axis")) != 1:
        raise RuleError(f"needs one axis, got {given}")
    return type_rules.normalize_axis(given[0], count)


def _beneath(x: Value, kernel: str) -> Value | None:
    return x.op.operands[0] if x.op is not None and x.op.name == kernel else None


def pending_order(x: Value) -> tuple[int, ...] | None:
    """The axes of the transposition that made `x`, if one did."""
    return x.op.attributes["axes"] if x.op is not None and x.op.name == "np.transpose" else None


def _sizes_beneath(x: Value) -> Value | None:
    source = _beneath(x, "np.astype")
    is_sizes = source is not None and getattr(source.type, "values", None) is not None
    return source if source and is_sizes and (dtype(source), dtype(x)) == (I64, I32) else None


def is_small(x: Value) -> bool:
    size = dims.static_size(x.type.shape) if isinstance(x.type, TensorType) else None
    return size is not None and size <= MAX_KNOWN_VALUES


@attrs.frozen
class Emitter:
    builder: Builder
    location: Location

    def constant(self, value: Any, element: DType | None = None) -> Value:
        return self.builder.constant(np.asarray(value, element), self.location)

    def _values(self, operands: Sequence[Given]) -> list[Value]:
        typed = (types.dtype_of(x.type) for x in operands if isinstance(x, Value))
        element = next((each for each in typed if each is not None and each != dtypes.BOOL), I64)
        return [
            x
            if isinstance(x, Value)
            else self.constant(x, None if isinstance(x, np.ndarray | np.generic) else element)
            for x in operands
        ]

    def emit(self, name: str, *operands: Given | None, **attributes: Any) -> Value:
        """Operands and attributes that are None are left out."""
        kernel, present = KERNELS[name], [x for x in operands if x is not None]
        given = {key: value for key, value in attributes.items() if value is not None}
        data = len(present) - len(kernel.dynamic_names(len(present), given))
        values = [*self._values(present[:data]), *map(self.wide, self._values(present[data:]))]
        loose = values[:data][kernel.symbolic_operands or slice(0)]
        if any(map(_sizes_beneath, loose)) and all(dtype(x) == I32 for x in loose):
            return self.cast(self.emit(name, *map(self.wide, values), **given), I32)
        (result,) = self.builder.emit(kernel, values, given, self.location)
        check_tensor_size(result.type)
        return self._settled(result)

    def _settled(self, x: Value) -> Value:
        """`x` as a constant if it is a small one, since later operators may need its elements."""
        op: Any = x.op
        if (values := known(x)) is not None:
            return self.constant(np.array(values, dtype(x)).reshape(shape(x)))
        if is_small(x) and all(v.constant is not None and is_small(v) for v in op.operands):
            run = op.definition.bind(op.operand_types, op.attributes)
            # If it fails and is ever run, it reports that itself.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                return self.constant(run(*(v.constant for v in op.operands)))
        return x

    def map(self, name: str, *operands: Given, **attributes: Any) -> Value:
        """Emit an elementwise kernel."""
        values = self._values(operands)
        if not all(isinstance(x.type, TensorType) for x in values):
            return self.emit(name, *values, **attributes)
        order = pending_order(max(values, key=rank))
        if order is None:
            return self.emit(name, *values, **attributes)
        inner = [self.beneath(x, order) if rank(x) else x for x in values]
        return self.transpose(self.emit(name, *inner, **attributes), order)

    def ensure(self, x: Value, condition: Value, message: str) -> Value:
        """`x`, unless part of `condition` is false: that fails now if it is known, else then."""
        if condition.constant is None:
            return self.emit("mlrt.ensure", x, condition, message=message)
        if not condition.constant.all():
            raise RuleError(message)
        return x

    def beneath(self, x: Value, order: Sequence[int]) -> Value:
        """What `order` transposes into `x`, once that has as many axes."""
        if missing := len(order) - rank(x):
            x = self.emit("np.expand_dims", x, axis=list(range(missing)))
        return self.transpose(x, np.argsort(order).tolist())

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        order = type_rules.normalize_axes(axes, rank(x)) or []
        if len(order) != rank(x):
            raise RuleError(f"cannot transpose {x.type} by {list(axes)}")
        if (earlier := pending_order(x)) and (source := _beneath(x, "np.transpose")):
            x, order = source, [earlier[axis] for axis in order]
        return x if order == sorted(order) else self.emit("np.transpose", x, axes=order)

    def channels_first(self, x: Value) -> Value:
        return self.transpose(x, [0, -1, *range(1, rank(x) - 1)])

    def channels_last(self, x: Value) -> Value:
        return self.transpose(x, [0, *range(2, rank(x)), 1])

    def cast(self, x: Value, element: DType) -> Value:
        return x if dtype(x) == element else self.map("np.astype", x, dtype=element)

    def wide(self, x: Value) -> Value:
        """Sizes or indices, in int64."""
        if not dtypes.is_integer(dtype(x)):
            raise RuleError(f"needs integers, got {x.type}")
        return _sizes_beneath(x) or self.cast(x, I64)

    def size(self, x: Value, axis: int) -> Size:
        size = shape(x)[type_rules.normalize_axis(axis, rank(x))]
        return (
            size if isinstance(size, int) else self.emit("np.take", self.emit("np.shape", x), axis)
        )

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(rank(x))]

    def compute(self, name: str, *sizes: Size) -> Size:
        """Arithmetic on sizes."""
        result = self.emit(name, *sizes)
        return values[0] if (values := known(result)) else result

    def unless_negative(self, size: Size, otherwise: Size) -> Size:
        if isinstance(size, int):
            return otherwise if size < 0 else size
        return self.compute("np.where", self.emit("np.less", size, 0), otherwise, size)

    def items(self, vector: Value, count: int | None = None) -> list[Size]:
        """The elements of a short tensor of integers: numbers where they are known.

        `count` says how many there are, in case its type does not.
        """
        op = vector.op
        joined = op is not None and op.name in ("np.stack", "np.concatenate")
        if op and joined and is_small(vector) and rank(vector) == 1:
            return [item for part in op.operands for item in self.items(part)]
        if count is not None and not is_small(vector):
            vector = self.reshape(vector, [count])
        if not is_small(vector):
            raise RuleError(f"needs a short list of integers of fixed length, got {vector.type}")
        vector = self.wide(vector)
        count = dims.static_size(shape(vector)) or 0
        values = getattr(vector.type, "values", None) or [None] * count
        return [
            value if isinstance(value, int) else self.emit("np.take", vector, index)
            for index, value in enumerate(values)
        ]

    def vector(self, items: Sequence[Size]) -> Value:
        if all(isinstance(item, int) for item in items):
            return self.constant(items, I64)
        return self.emit("np.stack", *items)

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        return self.emit("np.reshape", x, self.vector(sizes))

    def index(self, x: Value, key: Sequence[Any]) -> Value:
        """`x[key]`, where values may stand for any of the key's numbers."""
        text, operands = _spelled(key)
        return self.emit("np.getitem", x, *operands, key=text)

    def write(self, x: Value, key: Sequence[Any], values: Given, combine: str = "set") -> Value:
        """`x` after `x[key] = values`."""
        text, operands = _spelled(key)
        return self.emit("np.setitem", x, values, *operands, key=text, combine=combine)

    def along(self, x: Value, axis: int, part: Any) -> Value:
        return self.index(x, [*[slice(None)] * type_rules.normalize_axis(axis, rank(x)), part])


def _spelled(key: Sequence[Any]) -> tuple[str, list[Value]]:
    operands: list[Value] = []

    def item(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(item(part.start), item(part.stop), item(part.step))
        if isinstance(part, Value):
            operands.append(part)
            return index_expr.HOLE
        return part

    return index_expr.spell([item(part) for part in key]), operands
