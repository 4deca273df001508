"""`Node`, through which a translator emits the IR for one ONNX node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.frontends.onnx.scope import Scope
from mlrt.frontends.onnx.static_info import (
    constant_value,
    dtype,
    narrow_dtype,
    rank,
    require_shape,
    symbolic_value,
)
from mlrt.ir.graph import Location, Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError, TensorType, Type

SLICE_END = 2**63 - 1  # As the end of a slice, ONNX's way to say "to the end of the axis".

Translator: TypeAlias = Callable[..., Value | Sequence[Value]]
Operand: TypeAlias = Value | float | list[int]


@attrs.frozen
class Node:
    """The ONNX node that is being translated. Its methods emit ops at the node's location.

    Methods such as `shape_of` and `dim` return IR values, so they work on dynamic shapes too.
    For what is known at import time, see `static_info`.
    """

    scope: Scope
    location: Location
    outputs: Sequence[str]  # The names of the node's outputs. An omitted output is "".

    def in_new_scope(
        self, capture_type: Callable[[Type], Type] = types.erase_internal_dims
    ) -> Node:
        """This node, emitting into a new function: a branch, or the body of a loop."""
        return attrs.evolve(self, scope=Scope(self.scope.module, self.location, capture_type))

    def emit(self, kernel: str, *operands: Operand | None, **attributes: Any) -> Value:
        """Emit an op, and return its first result. Operands and attributes of None are left out.

        A Python number becomes a constant with the dtype of the last `Value` among the operands,
        or int64 if there is none. A list becomes an int64 constant.
        """
        last_value = next((x for x in reversed(operands) if isinstance(x, Value)), None)
        values = [
            x if isinstance(x, Value) else self._literal(x, last_value)
            for x in operands
            if x is not None
        ]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        return self.scope.emit(kernel, values, attributes, self.location)[0]

    def _literal(self, literal: float | list[int], like: Value | None) -> Value:
        if like is None or isinstance(literal, list):
            return self.constant(literal, dtypes.I64)
        return self.constant(literal, dtype(like))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.add", a, b)

    def subtract(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.subtract", a, b)

    def multiply(self, a: Operand, b: Operand) -> Value:
        return self.emit("np.multiply", a, b)

    def divide(self, a: Operand, b: Operand) -> Value:
        """`a / b`. The quotient of integers is truncated towards zero."""
        return self.emit("nn.divide", a, b)

    def constant(self, value: Any, dtype: DType = dtypes.I64) -> Value:
        with np.errstate(over="ignore"):
            return self.scope.constant(np.array(value, dtype), self.location)

    def zero(self, dtype: DType) -> Value:
        """A scalar zero, or the empty string."""
        return self.constant("" if dtype == dtypes.STRING else 0, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        """Emit a cast of `x` to `dtype`, unless `x` has that dtype already."""
        current = types.dtype_of(x.type)
        if current is not None and current == dtype:
            return x
        return self.emit("np.astype", x, dtype=dtype)

    # Narrow floats, such as float16. `narrow_floats` describes the policy.

    def skip_rounding(self, x: Value) -> Value:
        """The float32 value that `x` is a rounding of, or `x` itself if there is none."""
        x = self.scope.capture(x)
        return self.scope.module.unrounded.get(x) or self.scope.float32_copies.get(x, x)

    def widen(self, x: Value) -> Value:
        """A narrow float in float32: its unrounded form, or else a cast. Other dtypes are kept."""
        if not narrow_dtype(x):
            return x
        x = self.skip_rounding(x)
        if not narrow_dtype(x):
            return x
        if x not in self.scope.float32_casts:
            self.scope.float32_casts[x] = self.cast(x, dtypes.F32)
        return self.scope.float32_casts[x]

    def narrow(self, x: Value, target: DType) -> Value:
        """Cast `x`. If that rounds float32 to a narrow float, remember `x` for `skip_rounding`."""
        y = self.cast(x, target)
        if narrow_dtype(y) and dtype(x) == dtypes.F32:
            self.scope.module.unrounded[y] = self.scope.capture(x)
        return y

    # Checks.

    def with_type(self, x: Value, type: Type) -> Value:
        """`x` with its type refined to `type`, by a run-time check if inference cannot prove it."""
        if types.implies(x.type, type):
            return x
        if isinstance(type, TensorType) and type.dtype == dtype(x) != dtype(self.skip_rounding(x)):
            # Check the float32 form instead, so that the result still has one.
            wide = self.with_type(self.skip_rounding(x), TensorType(dtypes.F32, type.shape))
            return self.narrow(wide, type.dtype)
        return self.scope.emit("mlrt.cast", [x], {}, self.location, [type])[0]

    def with_rank(self, x: Value, ndim: int) -> Value:
        """Return `x` with its rank fixed at `ndim`, by a run-time check if the rank is unknown."""
        return self.with_type(x, TensorType(dtype(x), (UNKNOWN,) * ndim))

    def require(self, condition: Value, message: str) -> None:
        """Fail unless all of `condition` is true: at import if it is constant, else at run time."""
        if (array := constant_value(condition)) is None:
            self.emit("mlrt.assert", condition, message=message)
        elif not array.all():
            raise RuleError(message)

    def ensure(self, x: Value, condition: Value, message: str) -> Value:
        """Return `x`, checked when it is used. Unlike those of `require`, equal checks are merged.

        The check is native if `condition` has the shape of `x`.
        """
        return self.emit("mlrt.ensure", x, condition, message=message)

    def is_proved_equal(self, a: Value, b: Value) -> bool:
        """Whether `a == b` everywhere, whatever the inputs are."""
        outcome = constant_value(self.equal(a, b))
        return outcome is not None and bool(outcome.all())

    def equal(self, a: Value, b: Value) -> Value:
        """Emit `a == b`. The result is a constant if symbolic sizes prove every element."""
        result = self.emit("np.equal", a, b)
        left, right = symbolic_value(a), symbolic_value(b)
        if left is None or right is None or constant_value(result) is not None:
            return result
        pairs = list(np.broadcast(left, right))
        same = [dims.same(x, y) for x, y in pairs]
        differ = [
            dims.is_nonnegative(x - y - 1) or dims.is_nonnegative(y - x - 1) for x, y in pairs
        ]
        is_decided = np.logical_or(same, differ).all()
        shape: Any = require_shape(result)
        return self.constant(np.reshape(same, shape), dtypes.BOOL) if is_decided else result

    # Shapes and indexing.

    def shape_of(self, x: Value, start: int = 0, end: int = SLICE_END) -> Value:
        """`x.shape[start:end]`, as an int64 vector."""
        shape = self.emit("np.shape", x)
        if (start, end) == (0, SLICE_END):
            return shape
        return self.emit("nn.slice", shape, starts=[start], ends=[end])

    def dim(self, x: Value, axis: int) -> Value:
        """`x.shape[axis]`, as a scalar."""
        return self.emit("np.take", self.shape_of(x), self.constant(axis))

    def rank_of(self, x: Value) -> Value:
        """`x.ndim`, as a scalar."""
        return self.dim(self.shape_of(x), 0)

    def fill_per_axis(self, fill: int, x: Value) -> Value:
        """An int64 vector that holds `fill` once for each axis of `x`."""
        return self.emit("np.full", fill, self.shape_of(self.shape_of(x)))

    def to_scalar(self, x: Value) -> Value:
        """Reshape to rank 0. Exporters often give a one-element vector where ONNX has a scalar."""
        return x if rank(x) == 0 else self.emit("np.reshape", x, shape=[])

    def int_vector(self, *parts: Value | int) -> Value:
        """Concatenate integers and vectors of integers into one int64 vector."""
        vectors = [
            self.emit("np.reshape", self.cast(part, dtypes.I64), shape=[-1])
            if isinstance(part, Value)
            else self.constant([part])
            for part in parts
        ]
        return self.emit("np.concatenate", *vectors) if vectors else self.constant([])

    def reshape(self, x: Value, *parts: Value | int) -> Value:
        """Reshape `x` to the concatenation of `parts`, which are sizes and vectors of sizes."""
        return self.emit("np.reshape", x, self.int_vector(*parts))

    def arange(self, count: Value | int) -> Value:
        end = count if isinstance(count, Value) else self.constant(count)
        return self.emit("np.arange", 0, end, 1)

    def index(self, x: Value, expression: str, *operands: Value, axis: int = 0) -> Value:
        """Index `x` with an expression in NumPy's syntax, starting at `axis`.

        Each `?` is replaced by an operand: `index(x, "?:?", a, b, axis=1)` is `x[:, a:b]`.
        """
        if abs(axis) > types.MAX_RANK:
            raise RuleError(f"axis {axis} is out of range")
        expression, *suffixes = expression.split("?")
        dynamic_operands = []
        for operand, suffix in zip(operands, suffixes, strict=True):
            # A constant integer is written into the expression, where it costs nothing per run.
            array = constant_value(operand)
            if array is not None and array.ndim == 0 and array.dtype.kind == "i":
                expression += f"{array}{suffix}"
            else:
                expression += f"?{suffix}"
                dynamic_operands.append(operand)
        if axis >= 0:
            parts = [":"] * axis + [expression]
        else:
            parts = ["...", expression] + [":"] * (-axis - 1)
        return self.emit("np.getitem", x, *dynamic_operands, key=", ".join(parts))


def as_sequence(results: Value | Sequence[Value]) -> Sequence[Value]:
    """Wrap a translator's result in a list, if the translator returned a single value."""
    return [results] if isinstance(results, Value) else results
