"""Lowering rules for the kernels that view, join, repeat, pad or fill without arithmetic."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.symbolic import nominal, same
from mlrt_ops.lowering import repeats
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View


def reshape(emitter: Emitter, shape: Sizes, x: View, /, **_: Any) -> View:
    """A view of `x` if its strides allow, and otherwise of a contiguous copy."""
    if (result := x.try_reshape(shape)) is None:
        result = emitter.copy(x, View.new(x.dtype, x.shape)).try_reshape(shape)
        assert result is not None
        repeats.note_if_repeat(x, result)
    return result


def repeat(emitter: Emitter, shape: Sizes, x: View, counts: View, axis: int) -> View:
    if not counts.is_constant or counts.size != 1:
        raise Unsupported("native code repeats each element the same, constant number of times")
    axis %= len(shape)
    return reshape(emitter, shape, repeats.with_new_axis(x, axis + 1, counts.integers[0], 0))


def broadcast(emitter: Emitter, shape: Sizes, x: View, /, **_: Any) -> View:
    return x.broadcast(shape)


def zeros_like(emitter: Emitter, shape: Sizes, x: View) -> View:
    return View.zero(x.dtype).broadcast(shape)


def transpose(emitter: Emitter, shape: Sizes, x: View, axes: Sizes | None) -> View:
    return x.transpose(range(len(shape))[::-1] if axes is None else axes)


def concatenate(emitter: Emitter, shape: Sizes, *parts: View, axis: int) -> View:
    """Copies the parts into a buffer that has the memory order of the largest variable one."""
    if any(part.dtype != parts[0].dtype for part in parts):
        raise Unsupported("native code joins only tensors of one dtype")
    if len(parts) == 1:
        return parts[0]
    largest = max(parts, key=lambda part: (not part.is_known, nominal(part.size)))
    result, start = View.new(largest.dtype, shape, largest.order), 0
    for part in parts:
        emitter.copy(part, result.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return result


def stack(emitter: Emitter, shape: Sizes, *parts: View, axis: int) -> View:
    part_shape = _with_size(shape, axis % len(shape), 1)
    expanded = [reshape(emitter, part_shape, part) for part in parts]
    return concatenate(emitter, shape, *expanded, axis=axis)


def tile(emitter: Emitter, shape: Sizes, x: View, reps: Sizes) -> View:
    """Lowers `np.tile` to a view that has an axis of repeats before each axis, and a reshape."""
    x = reshape(emitter, (1,) * (len(shape) - len(x.shape)) + x.shape, x)
    counts = (1,) * (len(shape) - len(reps)) + tuple(reps)
    sizes = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    strides = [stride for inner in x.strides for stride in (0, inner)]
    return reshape(emitter, shape, x.as_strided(sizes, strides))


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
        if not (same(head_size, 0) and same(tail_size, 0)):
            head, tail = _padding_views(x, axis, head_size, tail_size, mode)
            padded_shape = _with_size(x.shape, axis, head_size + x.shape[axis] + tail_size)
            x = concatenate(emitter, padded_shape, head, x, tail, axis=axis)
    return x


def _padding_views(x: View, axis: int, before: int, after: int, mode: str) -> tuple[View, View]:
    """Views of `x` that hold the padding before and after one axis."""
    if mode == "edge":
        return (
            x.narrow(axis, 0, 1).broadcast(_with_size(x.shape, axis, before)),
            x.narrow(axis, x.shape[axis] - 1, 1).broadcast(_with_size(x.shape, axis, after)),
        )
    size = x.shape[axis]
    if before >= size or after >= size:
        raise Unsupported(f"native {mode} padding must be shorter than its axis")
    # The padding is the nearest part of a copy of the tensor, which is mirrored unless it wraps.
    neighbour = x if mode == "wrap" else x.index(axis, slice(None, None, -1))
    skip = 1 if mode == "reflect" else 0  # A reflection does not repeat the edge.
    return neighbour.narrow(axis, size - skip - before, before), neighbour.narrow(axis, skip, after)
