"""Lowering rules for the kernels that read or write a part of a tensor, chosen by indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import index_expr
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.slice_bounds import slices_from_bounds
from mlrt_ops.core.symbolic import same
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Progression, Sizes, View

_OUT_OF_RANGE = "its constant index is out of range"
_MAX_EXAMINED_INDICES = 1 << 16  # Finding a pattern in more would slow lowering.
_COMBINERS = {
    "add": Expr.__add__,
    "subtract": Expr.__sub__,
    "multiply": Expr.__mul__,
    "max": Expr.maximum,
    "min": Expr.minimum,
}


def strided_slice(emitter: Emitter, shape: Sizes, x: View, **bounds: Any) -> View:
    for axis, key in enumerate(slices_from_bounds(x.shape, **bounds)):
        if key.stop is not None:
            x = x.index(axis, key)
    return x


def take(emitter: Emitter, shape: Sizes, x: View, indices: View, axis: int | None) -> View:
    """Lowers `np.take` to a view for one index that is known, and otherwise to a gather."""
    if axis is None:
        x, axis = reshape(emitter, (x.size,), x), 0
    axis %= len(x.shape)
    if indices.dtype.kind not in "iu":
        raise Unsupported(f"native indices must be integers, not {indices.dtype}")
    if x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported(f"native code does not gather {x.dtype}")
    if (index := _known_index(indices, x.shape[axis])) is not None:
        return reshape(emitter, shape, x.index(axis, index))
    return emitter.gather(x, indices, axis, shape)


def _known_index(index: View, size: int) -> int | Progression | None:
    """The value of one index into an axis of `size`, or None if only the run can check it."""
    if not same(index.size, 1):
        return None
    if index.is_known:
        return _checked(index.integers[0], size)
    if (values := index.buffer.progression) is None:
        return None
    lowest, end = (0, size) if values.start >= 0 else (-size, 0)
    return values if lowest <= values.start < end and lowest <= values.last < end else None


def _checked(index: int, size: int) -> int:
    if not -size <= index < size:
        raise Unsupported(_OUT_OF_RANGE)
    return index


def getitem(emitter: Emitter, shape: Sizes, x: View, *indices: View, key: str) -> View:
    """Lowers `x[key]` to a view, followed by a gather if one index is an array or a variable."""
    x, arrays = _select_basic(x, key, indices)
    if not arrays:
        return reshape(emitter, shape, x)
    if (selected := _select_evenly(x, arrays)) is not None:
        return reshape(emitter, shape, selected)
    if len(arrays) > 1:
        raise Unsupported("native indexing takes at most one array or variable index")
    ((axis, index),) = arrays.items()
    gathered_shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return reshape(emitter, shape, take(emitter, gathered_shape, x, index, axis))


def setitem(
    emitter: Emitter, shape: Sizes, x: View, values: View, *indices: View, key: str, combine: str
) -> View:
    """Lowers `x[key] = values` to a copy of `x` and a write to a view of that copy."""
    if combine != "set" and (combine not in _COMBINERS or x.dtype not in ("float32", "float64")):
        raise Unsupported(f"native code does not update {x.dtype} with {combine!r}")

    def select(tensor: View) -> View:
        part, arrays = _select_basic(tensor, key, indices)
        selected = _select_evenly(part, arrays) if arrays else part
        if selected is None:
            raise Unsupported("native code writes only to evenly spaced positions that it knows")
        return selected

    old = select(x)
    if (extra := len(values.shape) - len(old.shape)) > 0:
        values = reshape(emitter, values.shape[extra:], values)
    if combine != "set":
        values = emitter.elementwise_into(
            _COMBINERS[combine], View.new(x.dtype, old.shape), old, values
        )
    return emitter.update(x, select, values)


def _select_basic(x: View, key: str, indices: Sequence[View]) -> tuple[View, dict[int, View]]:
    """Applies the key's slices, new axes and known integers. Returns the other indices by axis."""
    if any(index.dtype.kind not in "iu" for index in indices):
        raise Unsupported("native code does not index with a mask")
    parts = list(_fill_holes(index_expr.parse(key), iter(indices)))
    _require_adjacent_indices(parts)
    ellipsis_axes = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    axis, arrays = 0, {}
    for part in parts:
        if part is ...:
            axis += ellipsis_axes
        elif part is None:
            shape, strides = list(x.shape), list(x.strides)
            shape.insert(axis, 1)
            strides.insert(axis, 0)
            x, axis = x.as_strided(shape, strides), axis + 1
        elif isinstance(part, slice):
            x, axis = x.index(axis, part), axis + 1
        elif not isinstance(part, View):
            x = x.index(axis, _checked(part, x.shape[axis]))
        elif not part.shape and (index := _known_index(part, x.shape[axis])) is not None:
            x = x.index(axis, index)
        else:
            arrays[axis], axis = part, axis + 1
    return x, arrays


def _fill_holes(parts: Sequence[Any], indices: Iterator[View]) -> Iterator[Any]:
    """The key, with a view for each index and an integer for each bound that is a hole."""

    def bound(written: Any) -> Any:
        if written != index_expr.HOLE:
            return written
        if not (index := next(indices)).is_known:
            raise Unsupported("a bound of its slice depends on the data")
        return index.integers[0]

    for part in parts:
        if isinstance(part, slice):
            yield slice(bound(part.start), bound(part.stop), bound(part.step))
        else:
            yield next(indices) if part == index_expr.HOLE else part


def _require_adjacent_indices(parts: Sequence[Any]) -> None:
    """Raises `Unsupported` where NumPy would move the axes of index arrays to the front."""
    positions = [i for i, part in enumerate(parts) if isinstance(part, View | int)]
    has_array = any(isinstance(part, View) and part.shape for part in parts)
    if has_array and positions[-1] - positions[0] >= len(positions):
        raise Unsupported("native indexing needs its array indices and integers side by side")


def _select_evenly(x: View, arrays: dict[int, View]) -> View | None:
    """Indexes adjacent axes with constant arrays, if those step evenly and repeat no position."""
    if not all(i.is_constant and i.size <= _MAX_EXAMINED_INDICES for i in arrays.values()):
        return None
    shape = np.broadcast_shapes(*(index.shape for index in arrays.values()))
    strides: list[int | None] = [None] * len(shape)
    skip = 0
    for axis, index in arrays.items():
        values = index.value.reshape((1,) * (len(shape) - len(index.shape)) + index.shape)
        if (line := _as_line(values.astype(np.int64))) is None:
            return None
        start, step, along = line
        last = start + step * (shape[along] - 1) if step else start
        if min(start, last) < 0 or max(start, last) >= x.shape[axis]:
            return None
        skip += start * x.strides[axis]
        if step:
            strides[along] = (strides[along] or 0) + step * x.strides[axis]
    if any(size > 1 and stride is None for size, stride in zip(shape, strides, strict=True)):
        return None
    first, end = min(arrays), max(arrays) + 1
    return x.as_strided(
        (*x.shape[:first], *shape, *x.shape[end:]),
        (*x.strides[:first], *(stride or 0 for stride in strides), *x.strides[end:]),
        skip,
    )


def _as_line(values: Array) -> tuple[int, int, int] | None:
    """Returns (start, step, axis) if `values` is `start + step * (its position along axis)`."""
    start = int(values.flat[0])
    for axis, size in enumerate(values.shape):
        if size > 1 and (step := int(values.take(1, axis).flat[0]) - start):
            line = (start + step * np.arange(size)).reshape(-1, *[1] * (values.ndim - axis - 1))
            return (start, step, axis) if (values == line).all() else None
    return (start, 0, 0) if (values == start).all() else None
