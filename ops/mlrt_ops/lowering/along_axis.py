"""Lowering rules for reads and writes along one axis, such as a classifier's loss has."""

from __future__ import annotations

import numpy as np

from mlrt_ops.core.dtypes import F32, F64, I64, Array
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import all_same, derive, nominal, same
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View, dense_strides

_MAX_COPIED_ELEMENTS = 1 << 14  # Copying a tensor this small costs less than a host callback.


def take_along_axis(
    emitter: Emitter, shape: Sizes, x: View, indices: View, axis: int, broadcast: bool
) -> View:
    """Gathers from the flattened tensor, at the sum of an offset for each axis."""
    axis, order = axis % len(shape), x.order
    if x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported(f"native code does not gather {x.dtype}")
    others = [other for other in range(len(shape)) if other != axis]
    if not broadcast and any(shape[other] > x.shape[other] for other in others):
        raise Unsupported("its indices are larger than its tensor")
    in_memory = x.transpose(order)
    if not in_memory.is_contiguous and nominal(x.size) > _MAX_COPIED_ELEMENTS:
        raise Unsupported("its tensor is strided, and a copy would cost more than the lookups")
    steps = dict(zip(order, dense_strides(in_memory.shape, 1), strict=True))
    offsets = [_look_up(emitter, _multiples(x.shape[axis], steps[axis], 0), indices)]
    offsets += [
        _multiples(shape[other], steps[other], len(shape) - other - 1)
        for other in others
        if x.shape[other] != 1
    ]
    flat = emitter.elementwise_into(_sum, View.new(I64, shape), *offsets)
    return emitter.gather(reshape(emitter, (x.size,), in_memory), flat, 0, shape)


def put_along_axis(
    emitter: Emitter,
    shape: Sizes,
    x: View,
    indices: View,
    values: View,
    axis: int,
    broadcast: bool,
    combine: str,
) -> View:
    """Lowers a write of one element in each slice to a comparison of positions with its index."""
    axis %= len(shape)
    if combine not in _UPDATES or x.dtype not in (F32, F64) or values.dtype != x.dtype:
        raise Unsupported(f"native code does not update {x.dtype} along an axis with {combine!r}")
    one_each = (*shape[:axis], 1, *shape[axis + 1 :])
    if not all_same(indices.shape, one_each) or len(values.shape) > len(shape):
        raise Unsupported("native code writes along an axis only with one index for each slice")
    is_uniform = all(same(stride, 0) for stride in x.broadcast(shape).strides)
    if not is_uniform and nominal(x.size) > _MAX_COPIED_ELEMENTS:
        raise Unsupported("NumPy writes to a few elements of it faster than native code copies it")
    chosen = _look_up(emitter, _multiples(shape[axis], 1, 0), indices)
    positions = _multiples(shape[axis], 1, len(shape) - axis - 1)
    result = View.new(x.dtype, shape)
    return emitter.elementwise_into(_UPDATES[combine], result, positions, chosen, x, values)


def _multiples(count: int, step: int, trailing_axes: int) -> View:
    """The first `count` multiples of `step`, along an axis that those of size 1 follow."""
    return View.of_derived(derive(_arange, count, step), I64, (count, *[1] * trailing_axes))


def _arange(count: int, step: int) -> Array:
    return np.arange(0, count * step, step, dtype=I64)


def _look_up(emitter: Emitter, table: View, indices: View) -> View:
    """`table[indices]`. A gather checks each index, and counts a negative one from the end."""
    if indices.dtype.kind not in "iu":
        raise Unsupported(f"native indices must be integers, not {indices.dtype}")
    return emitter.gather(table, indices, 0, indices.shape)


def _sum(first: Expr, *others: Expr) -> Expr:
    return sum(others, first)


_UPDATES = {
    "set": lambda position, chosen, x, value: position.apply("==", chosen).where(value, x),
    "add": lambda position, chosen, x, value: position.apply("==", chosen).where(x + value, x),
}
