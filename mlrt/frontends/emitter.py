"""Emits ops for the TFLite and SavedModel importers, and undoes two of TensorFlow's conventions.

Its layout is NHWC, but mlrt's convolution and pooling kernels are NCHW. The transpose back to
NHWC after such a kernel is treated as *pending*: elementwise ops are applied to its operand and the
transpose is emitted again after them, so that the next convolution's transpose cancels it.

It computes shapes in int32, but type inference tracks sizes only through int64. The cast from
int64 to int32 is therefore pending in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt.frontends.limits import check_tensor_size
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Location, Value
from mlrt_ops.core import dims, dtypes, index_expr, type_rules, types
from mlrt_ops.core.constant_folding import fold_kernel
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import MAX_KNOWN_VALUES, RuleError, TensorType
from mlrt_ops.kernels import KERNELS

I32: DType = np.dtype(np.int32)
# An operand. A Python number takes the dtype of the first non-boolean tensor operand.
ValueLike: TypeAlias = Value | Array | np.generic | float
# A size: an int if it is known at import, else a scalar computed at run time.
Size: TypeAlias = Value | int
# The kernels that the emitter looks back through.
_TRANSPOSE, _ASTYPE = KERNELS["np.transpose"], KERNELS["np.astype"]
_JOINS = (KERNELS["np.stack"], KERNELS["np.concatenate"])
_SMALL_SEARCHES = (KERNELS["np.nonzero"], KERNELS["np.unique"])


class UnknownRank(RuleError):
    """The error for a translator that needs the rank of an unranked tensor.

    The importer catches it, and runs the translator again for each rank.
    """


def dtype(x: Value) -> DType:
    element_type = types.dtype_of(x.type)
    if element_type is None:
        raise RuleError(f"needs a tensor, got {x.type}")
    return element_type


def shape(x: Value) -> Shape:
    if not isinstance(x.type, TensorType):
        raise UnknownRank(f"needs a tensor of known rank, got {x.type}")
    return x.type.shape


def rank(x: Value) -> int:
    return len(shape(x))


def _inferred_values(x: Value) -> Shape | None:
    """The elements of `x`, which may be symbolic, if type inference tracks them. Else None."""
    return x.type.values if isinstance(x.type, TensorType) else None


def static_values(x: Value) -> list[int] | None:
    """The elements of a small integer tensor if all are known at import, else None."""
    values: Any = _inferred_values(x)
    return None if values is None or dims.static_size(values) is None else list(values)


def require_static_values(x: Value, what: str) -> list[int]:
    """Return `static_values(x)`, or raise an error that calls the operand `what`."""
    if (values := static_values(x)) is None:
        raise RuleError(f"its {what} must be constant integers")
    return values


def static_axis(axis: Value, tensor_rank: int) -> int:
    """The non-negative axis that a constant operand names, in a tensor of rank `tensor_rank`."""
    if len(axes := require_static_values(axis, "axis")) != 1:
        raise RuleError(f"needs one axis, got {axes}")
    return type_rules.normalize_axis(axes[0], tensor_rank)


def _source_of(x: Value, kernel: Kernel) -> Value | None:
    """The first operand of the op that produced `x`, if that op is a `kernel`."""
    return x.op.operands[0] if x.op is not None and x.op.definition is kernel else None


def pending_permutation(x: Value) -> tuple[int, ...] | None:
    """The axes of the transpose that produced `x`, or None if no transpose did."""
    return x.op.attributes["axes"] if x.op is not None and x.op.definition is _TRANSPOSE else None


def _pending_int64(x: Value) -> Value | None:
    """If `x` is an int32 cast of int64 sizes that type inference tracks, those int64 sizes."""
    source = _source_of(x, _ASTYPE)
    if source is None or _inferred_values(source) is None:
        return None
    return source if (dtype(source), dtype(x)) == (I64, I32) else None


def is_small(x: Value) -> bool:
    """Whether `x` has a static size that is small enough for inference to track its elements."""
    size = dims.static_size(x.type.shape) if isinstance(x.type, TensorType) else None
    return size is not None and size <= MAX_KNOWN_VALUES


@attrs.frozen
class Emitter:
    """Adds ops to a function, all with one source location."""

    builder: Builder
    location: Location

    def constant(self, value: Any, element_type: DType | None = None) -> Value:
        return self.builder.constant(np.asarray(value, element_type), self.location)

    def zero(self, element_type: DType) -> Value:
        """A scalar 0, or for strings the empty one."""
        return self.constant("" if element_type == dtypes.STRING else 0, element_type)

    def _as_values(self, operands: Sequence[ValueLike]) -> list[Value]:
        """Turn the operands that are numbers or arrays into constants."""
        operand_dtypes = (types.dtype_of(x.type) for x in operands if isinstance(x, Value))
        number_dtype = next(
            (dt for dt in operand_dtypes if dt is not None and dt != dtypes.BOOL), I64
        )
        return [
            x
            if isinstance(x, Value)
            else self.constant(x, None if isinstance(x, np.ndarray | np.generic) else number_dtype)
            for x in operands
        ]

    def emit(self, name: str, *operands: ValueLike | None, **attributes: Any) -> Value:
        """Emit the kernel `name`. Operands and attributes that are None are left out."""
        kernel = KERNELS[name]
        present = [x for x in operands if x is not None]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        # Trailing operands may stand in for attributes, such as a shape. Those must be int64.
        data_count = len(present) - len(kernel.dynamic_names(len(present), attributes))
        data = self._as_values(present[:data_count])
        values = [*data, *map(self.to_int64, self._as_values(present[data_count:]))]
        symbolic = data[kernel.symbolic_operands or slice(0)]
        if any(map(_pending_int64, symbolic)) and all(dtype(x) == I32 for x in symbolic):
            # This is shape arithmetic: do it in int64, and keep the cast pending.
            return self.cast(self.emit(name, *map(self.to_int64, values), **attributes), I32)
        (result,) = self.builder.emit(kernel, values, attributes, self.location)
        check_tensor_size(result.type)
        return self._fold_if_small(result)

    def _fold_if_small(self, x: Value) -> Value:
        """Fold a small, known `x` to a constant, since later operators may need its elements."""
        op: Any = x.op
        if (values := static_values(x)) is not None:
            return self.constant(np.array(values, dtype(x)).reshape(shape(x)))
        # A search of small operands has a small result too, though inference cannot tell its size.
        is_search = op.definition in _SMALL_SEARCHES
        if (is_search or is_small(x)) and all(
            v.constant is not None and is_small(v) for v in op.operands
        ):
            # An op that fails is left unfolded, and reports its error if it is ever run.
            constants = dict(enumerate(v.constant for v in op.operands))
            if folded := fold_kernel(op.definition, op.attributes, op.operand_types, constants):
                return self.constant(folded.value)
        return x

    def elementwise(self, name: str, *operands: ValueLike, **attributes: Any) -> Value:
        """Emit an elementwise kernel, keeping its operands' pending transpose pending."""
        values = self._as_values(operands)
        if not all(isinstance(x.type, TensorType) for x in values):
            return self.emit(name, *values, **attributes)
        order = pending_permutation(max(values, key=rank))
        if order is None:
            return self.emit(name, *values, **attributes)
        untransposed = [self.untranspose(x, order) if rank(x) else x for x in values]
        return self.transpose(self.emit(name, *untransposed, **attributes), order)

    def ensure(self, x: Value, condition: Value, message: str) -> Value:
        """Return `x`, checking that `condition` is all true: at import if known, else when run."""
        if condition.constant is None:
            return self.emit("mlrt.ensure", x, condition, message=message)
        if not condition.constant.all():
            raise RuleError(message)
        return x

    def untranspose(self, x: Value, order: Sequence[int]) -> Value:
        """Undo a transpose by `order`, after adding any leading axes that `x` needs to match it."""
        if missing := len(order) - rank(x):
            x = self.emit("np.expand_dims", x, axis=list(range(missing)))
        return self.transpose(x, np.argsort(order).tolist())

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        """Transpose `x`, merging with its pending transpose. Emits nothing if the two cancel."""
        order = type_rules.normalize_axes(axes, rank(x)) or []
        if len(order) != rank(x):
            raise RuleError(f"cannot transpose {x.type} by {list(axes)}")
        if (pending := pending_permutation(x)) and (source := _source_of(x, _TRANSPOSE)):
            x, order = source, [pending[axis] for axis in order]
        return x if order == sorted(order) else self.emit("np.transpose", x, axes=order)

    def channels_first(self, x: Value) -> Value:
        """Transpose from NHWC to the kernels' NCHW, for any number of spatial axes."""
        return self.transpose(x, [0, -1, *range(1, rank(x) - 1)])

    def channels_last(self, x: Value) -> Value:
        """Transpose from the kernels' NCHW to NHWC, for any number of spatial axes."""
        return self.transpose(x, [0, *range(2, rank(x)), 1])

    def cast(self, x: Value, element_type: DType) -> Value:
        return (
            x if dtype(x) == element_type else self.elementwise("np.astype", x, dtype=element_type)
        )

    def to_int64(self, x: Value) -> Value:
        """Convert sizes or indices to int64, dropping a pending cast if there is one."""
        if not dtypes.is_integer(dtype(x)):
            raise RuleError(f"needs integers, got {x.type}")
        return _pending_int64(x) or self.cast(x, I64)

    def size(self, x: Value, axis: int) -> Size:
        """Return `x.shape[axis]`: an int if it is static, and otherwise a scalar value."""
        size = shape(x)[type_rules.normalize_axis(axis, rank(x))]
        return (
            size if isinstance(size, int) else self.emit("np.take", self.emit("np.shape", x), axis)
        )

    def sizes(self, x: Value) -> list[Size]:
        return [self.size(x, axis) for axis in range(rank(x))]

    def compute_size(self, name: str, *sizes: Size) -> Size:
        """Apply the kernel `name` to sizes. The result is an int if it is known at import."""
        result = self.emit(name, *sizes)
        return values[0] if (values := static_values(result)) else result

    def product(self, sizes: Sequence[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            total = self.compute_size("np.multiply", total, size)
        return total

    def replace_negative(self, size: Size, replacement: Size) -> Size:
        """Return `replacement` if `size` is negative, and otherwise `size`."""
        if isinstance(size, int):
            return replacement if size < 0 else size
        return self.compute_size("np.where", self.emit("np.less", size, 0), replacement, size)

    def int_elements(self, vector: Value, count: int | None = None) -> list[Size]:
        """The elements of a short integer tensor: ints where known, and otherwise scalar values.

        `count` gives the number of elements, for when the tensor's type does not.
        """
        op = vector.op
        is_join = op is not None and op.definition in _JOINS
        if op and is_join and is_small(vector) and rank(vector) == 1:
            return [item for part in op.operands for item in self.int_elements(part)]
        if count is not None and not is_small(vector):
            vector = self.reshape(vector, [count])
        if not is_small(vector):
            raise RuleError(f"needs a short list of integers of fixed length, got {vector.type}")
        vector = self.to_int64(vector)
        count = dims.static_size(shape(vector)) or 0
        values: Sequence[Any] = _inferred_values(vector) or [None] * count
        return [
            value if isinstance(value, int) else self.emit("np.take", vector, index)
            for index, value in enumerate(values)
        ]

    def size_vector(self, sizes: Sequence[Size]) -> Value:
        """Pack sizes into an int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, I64)
        return self.emit("np.stack", *sizes)

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        return self.emit("np.reshape", x, self.size_vector(sizes))

    def getitem(self, x: Value, index: Sequence[Any]) -> Value:
        """`x[index]`. Any number in the index expression may be a run-time value."""
        text, operands = _format_index(index)
        return self.emit("np.getitem", x, *operands, key=text)

    def setitem(
        self, x: Value, index: Sequence[Any], values: ValueLike, combine: str = "set"
    ) -> Value:
        """A copy of `x` after `x[index] = values`, or after the update that `combine` names."""
        text, operands = _format_index(index)
        return self.emit("np.setitem", x, values, *operands, key=text, combine=combine)

    def index_axis(self, x: Value, axis: int, index: Any) -> Value:
        """Apply the integer or slice `index` to one axis of `x`."""
        return self.getitem(x, [*[slice(None)] * type_rules.normalize_axis(axis, rank(x)), index])


def _format_index(index: Sequence[Any]) -> tuple[str, list[Value]]:
    """The text of an index expression, and the values that fill its holes, in order."""
    operands: list[Value] = []

    def with_holes(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(with_holes(part.start), with_holes(part.stop), with_holes(part.step))
        if isinstance(part, Value):
            operands.append(part)
            return index_expr.HOLE
        return part

    return index_expr.format_key([with_holes(part) for part in index]), operands
