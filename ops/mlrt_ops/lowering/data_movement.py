"""Lowering rules for the kernels that view, gather, join, pad or fill without arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import index_expr
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.slice_bounds import slices_from_bounds
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View

_OUT_OF_RANGE = "its constant index is out of range"


def reshape(emitter: Emitter, shape: Sizes, x: View, /, **_: Any) -> View:
    """A view of `x` if its strides allow, and otherwise of a contiguous copy."""
    result = x.try_reshape(shape) or emitter.copy(x, View.new(x.dtype, x.shape)).try_reshape(shape)
    assert result is not None
    return result


def broadcast(emitter: Emitter, shape: Sizes, x: View, /, **_: Any) -> View:
    return x.broadcast(shape)


def zeros_like(emitter: Emitter, shape: Sizes, x: View) -> View:
    return View.zero(x.dtype).broadcast(shape)


def transpose(emitter: Emitter, shape: Sizes, x: View, axes: Sizes | None) -> View:
    return x.transpose(range(len(shape))[::-1] if axes is None else axes)


def strided_slice(emitter: Emitter, shape: Sizes, x: View, **bounds: Any) -> View:
    for axis, key in enumerate(slices_from_bounds(x.shape, **bounds)):
        x = x.index(axis, key)
    return x


def take(emitter: Emitter, shape: Sizes, x: View, indices: View, axis: int | None) -> View:
    """Lowers `np.take` to a view for a single constant index, and otherwise to a gather."""
    if axis is None:
        x, axis = reshape(emitter, (x.size,), x), 0
    axis %= len(x.shape)
    if indices.dtype.kind not in "iu":
        raise Unsupported(f"native indices must be integers, not {indices.dtype}")
    if x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported(f"native code does not gather {x.dtype}")
    if indices.is_constant and indices.size == 1:
        return reshape(emitter, shape, _index_checked(x, axis, indices.value.item()))
    return emitter.gather(x, indices, axis, shape)


def _index_checked(x: View, axis: int, key: slice | int) -> View:
    """Indexes one axis of `x`. Raises `Unsupported` if an integer `key` is out of range."""
    if isinstance(key, int) and not -x.shape[axis] <= key < x.shape[axis]:
        raise Unsupported(_OUT_OF_RANGE)
    return x.index(axis, key)


def getitem(emitter: Emitter, shape: Sizes, x: View, *indices: View, key: str) -> View:
    """Lowers `x[key]` to a view, followed by a gather if one index is an array or a variable."""
    parts = _index_parts(key, indices)
    ellipsis_axes = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    axis, gathered_axis = 0, None
    for part in parts:
        if part is ...:
            axis += ellipsis_axes
        elif part == index_expr.HOLE:
            gathered_axis = axis
            axis += 1
        elif part is not None:  # None only adds an axis, which the final reshape does.
            x = _index_checked(x, axis, part)
            if isinstance(part, slice):
                axis += 1
    if gathered_axis is not None:
        (index,) = indices
        gathered_shape = (*x.shape[:gathered_axis], *index.shape, *x.shape[gathered_axis + 1 :])
        x = take(emitter, gathered_shape, x, index, gathered_axis)
    return reshape(emitter, shape, x)


def _index_parts(key: str, indices: Sequence[View]) -> Sequence[Any]:
    """The parsed index expression with constant scalars filled in, and at most one hole left."""
    if any(index.dtype.kind not in "iu" for index in indices):
        raise Unsupported("native code does not index with a mask")
    if all(index.is_constant and not index.shape for index in indices):
        try:
            parts: Sequence[Any] = index_expr.key_builder(key)([index.value for index in indices])
        except IndexError:
            raise Unsupported(_OUT_OF_RANGE) from None
        return parts
    parts = index_expr.parse(key)
    if len(indices) > 1:
        raise Unsupported("native indexing takes at most one array or variable index")
    if index_expr.HOLE not in parts:
        raise Unsupported("a bound of its slice depends on the data")
    if indices[0].shape and any(isinstance(part, int) for part in parts):
        # NumPy may then move the index's axes to the front.
        raise Unsupported("native indexing does not mix an array index with integers")
    return parts


def concatenate(emitter: Emitter, shape: Sizes, *parts: View, axis: int) -> View:
    """Copies the parts into a buffer that has the memory order of the largest variable one."""
    if any(part.dtype != parts[0].dtype for part in parts):
        raise Unsupported("native code joins only tensors of one dtype")
    if len(parts) == 1:
        return parts[0]
    largest = max(parts, key=lambda part: (not part.is_constant, part.size))
    result, start = View.new(largest.dtype, shape, largest.order), 0
    for part in parts:
        end = start + part.shape[axis]
        emitter.copy(part, result.index(axis, slice(start, end)))
        start = end
    return result


def stack(emitter: Emitter, shape: Sizes, *parts: View, axis: int) -> View:
    part_shape = _with_size(shape, axis % len(shape), 1)
    expanded = [reshape(emitter, part_shape, part) for part in parts]
    return concatenate(emitter, shape, *expanded, axis=axis)


def _with_size(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def pad(
    emitter: Emitter, shape: Sizes, x: View, fill: View, before: Sizes, after: Sizes, mode: str
) -> View:
    """Lowers `np.pad` to copies of `x`, and of the fill value or of views of the edges of `x`."""
    margins = list(zip(before, after, strict=True))
    if mode == "constant":
        result = View.new(x.dtype, shape, x.order)
        interior, borders = result.split_margins(margins)
        emitter.copy(x, interior)
        for border in borders:
            emitter.copy(fill, border)
        return result
    for axis, (head_size, tail_size) in enumerate(margins):
        if head_size or tail_size:
            head, tail = _padding_views(x, axis, head_size, tail_size, mode)
            padded_shape = _with_size(x.shape, axis, head_size + x.shape[axis] + tail_size)
            x = concatenate(emitter, padded_shape, head, x, tail, axis=axis)
    return x


def _padding_views(x: View, axis: int, before: int, after: int, mode: str) -> tuple[View, View]:
    """Views of `x` that hold the padding before and after one axis."""
    if mode == "edge":
        return (
            x.index(axis, slice(1)).broadcast(_with_size(x.shape, axis, before)),
            x.index(axis, slice(-1, None)).broadcast(_with_size(x.shape, axis, after)),
        )
    size = x.shape[axis]
    if max(before, after) >= size:
        raise Unsupported(f"native {mode} padding must be shorter than its axis")
    # The padding is the nearest part of a copy of the tensor, which is mirrored unless it wraps.
    neighbour = x if mode == "wrap" else x.index(axis, slice(None, None, -1))
    skip = 1 if mode == "reflect" else 0  # A reflection does not repeat the edge.
    return (
        neighbour.index(axis, slice(size - skip - before, size - skip)),
        neighbour.index(axis, slice(skip, skip + after)),
    )
