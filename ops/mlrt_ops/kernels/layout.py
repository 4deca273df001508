"""Kernels that rearrange, select or join elements without computing on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, type_rules
from mlrt_ops.core.attributes import BOOL, INT, INTS, SIZES, Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.gradient_rule import LinearRule
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, free, traffic
from mlrt_ops.gradients import indexing as indexing_gradients
from mlrt_ops.gradients import layout as gradients

_FIRST = slice(1)
_FAR = 2**62  # Exporters write "to the end" as a number past this, which no size reaches.


def _reshape(x: Array, shape: tuple[int, ...], copy_zeros: bool) -> Array:
    if min(shape, default=1) < 1:  # NumPy would take any negative size as -1.
        shape = _reshaped(x.shape, shape, copy_zeros)  # type: ignore[assignment]
    return x.reshape(shape)


def _reshaped(x: Shape, shape: Shape, copy_zeros: bool) -> Shape:
    problem = f"cannot reshape {list(x)} to {list(shape)}"
    if shape.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in shape):
        raise RuleError(f"{problem}: only one size may be negative, and it must be -1")
    if copy_zeros and 0 in shape[len(x) :]:
        raise RuleError(f"{problem}: a 0 has no dimension to copy")
    size = dims.product(x)
    # A symbol that turns out to be 0 would copy a size, unless that could only fail.
    lone = sum(not (isinstance(dim, int) and dim > 0) for dim in shape) == 1
    trusted = not copy_zeros or (lone and dims.same(size, dims.product(shape)))
    result: list[Dim] = []
    for index, dim in enumerate(shape):
        if isinstance(dim, int):
            result.append(x[index] if copy_zeros and dim == 0 else dim)
        elif dims.nonnegative(dim) and (trusted or x[index : index + 1] == (dim,)):
            result.append(dim)
        else:
            result.append(UNKNOWN)
    if -1 in result:
        rest = dims.product(dim for dim in result if dim != -1)
        missing = dims.exact_quotient(size, rest)
        if missing is UNKNOWN and isinstance(size, int) and isinstance(rest, int):
            raise RuleError(f"{problem}: {size} elements do not divide by {rest}")
        result[result.index(-1)] = missing
    elif dims.differ(size, dims.product(result)):
        raise RuleError(f"{problem}: {size} elements are not {dims.product(result)}")
    return tuple(result)


def _prepare_reshape(x: TensorType, shape: Shape, copy_zeros: bool) -> Callable[..., Any] | None:
    return None if 0 in shape else operator.methodcaller("reshape", shape)


def _prepare_expand(x: TensorType, axis: Shape) -> Callable[..., Any]:
    rank = x.rank + len(axis)
    new = type_rules.normalize_axes(axis, rank) or ()
    return operator.itemgetter((*(None if at in new else slice(None) for at in range(rank)), ...))


define(
    "np.reshape",
    run=_reshape,
    prepare=_prepare_reshape,
    forwards=lambda x, *shape: None if shape else 0,
    rule=tensor_rule(_reshaped),
    attributes={"shape": SIZES, "copy_zeros": BOOL(False)},
    work=free,
    aliases=True,
    symbolic=_FIRST,
    gradient=gradients.RESHAPE,
    examples=[
        example((2, 6), shape=[3, -1]),
        example((2, 6), np.array([0, 2, 3]), copy_zeros=True),
    ],
)


def _transposed(x: Shape, axes: tuple[int, ...] | None) -> Shape:
    if axes is None:
        return x[::-1]
    if len(axes) != len(x):
        raise RuleError(f"axes {list(axes)} are not a permutation of {len(x)} dimensions")
    return tuple(x[axis] for axis in type_rules.normalize_axes(axes, len(x)) or ())


define(
    "np.transpose",
    run=lambda x, axes: x.transpose(axes),
    prepare=lambda x, axes: operator.methodcaller("transpose", axes),
    rule=tensor_rule(_transposed),
    attributes={"axes": INTS(None)},
    work=free,
    aliases=True,
    symbolic=_FIRST,
    gradient=gradients.TRANSPOSE,
    examples=[example((2, 3)), example((2, 3, 4), axes=[1, -1, 0])],
)


def _expanded(x: Shape, axis: Shape) -> Shape:
    rank = len(x) + len(axis)
    axes = type_rules.normalize_axes(axis, rank)
    if axes is None:
        return (UNKNOWN,) * rank
    rest = iter(x)
    return tuple(1 if index in axes else next(rest) for index in range(rank))


define(
    "np.expand_dims",
    run=lambda x, axis: x.reshape(_expanded(x.shape, axis)),
    prepare=_prepare_expand,
    rule=tensor_rule(_expanded),
    attributes={"axis": SIZES},
    work=free,
    aliases=True,
    symbolic=_FIRST,
    gradient=gradients.RESHAPE,
    examples=[example((2, 3), axis=[-1, 0])],
)


def _squeezed(x: Shape, axis: Shape | None) -> Shape | None:
    if axis is None:
        return None if dims.static_size(x) is None else tuple(dim for dim in x if dim != 1)
    axes = type_rules.normalize_axes(axis, len(x))
    if axes is None:
        return (UNKNOWN,) * (len(x) - len(axis))
    if any(dims.differ(x[index], 1) for index in axes):
        raise RuleError(f"cannot squeeze axes {axes} of shape {list(x)}: their sizes must be 1")
    return tuple(dim for index, dim in enumerate(x) if index not in axes)


define(
    "np.squeeze",
    run=lambda x, axis: x.squeeze(axis),
    rule=tensor_rule(_squeezed),
    attributes={"axis": SIZES(None)},
    work=free,
    aliases=True,
    symbolic=_FIRST,
    gradient=gradients.RESHAPE,
    examples=[example((1, 3, 1)), example((1, 3, 1), axis=-1)],
)


def _broadcast_to(x: Shape, shape: Shape) -> Shape:
    whole = type_rules.broadcast(x, shape)
    if len(whole) > len(shape) or any(map(dims.differ, whole, shape)):
        raise RuleError(f"cannot broadcast shape {list(x)} to {list(shape)}")
    return shape


define(
    "np.broadcast_to",
    run=np.broadcast_to,
    forwards=lambda x, *shape: None if shape else 0,
    rule=tensor_rule(_broadcast_to),
    attributes={"shape": SIZES},
    work=free,
    aliases=True,
    gradient=gradients.BROADCAST,
    examples=[example((3, 1), shape=[2, 3, 4])],
)


def _agreed(shapes: Sequence[Shape], skip: int | None = None) -> list[Dim]:
    """The one shape that all have, apart from the axis `skip`."""
    result = list(shapes[0])
    for shape in shapes[1:]:
        if len(shape) != len(result) or any(
            dims.differ(a, b)
            for i, (a, b) in enumerate(zip(result, shape, strict=True))
            if i != skip
        ):
            raise RuleError(f"cannot join shape {list(shapes[0])} with {list(shape)}")
        result = [b if isinstance(b, int) else a for a, b in zip(result, shape, strict=True)]
    return result


def _concatenated(*shapes: Shape, axis: int) -> Sequence[Dim]:
    axis = type_rules.normalize_axis(axis, len(shapes[0]))
    result = _agreed(shapes, axis)
    result[axis] = dims.total(shape[axis] for shape in shapes)
    return result


def _stacked(*shapes: Shape, axis: int) -> Sequence[Dim]:
    result = _agreed(shapes)
    result.insert(type_rules.normalize_axis(axis, len(result) + 1), len(shapes))
    return result


for _join, _shape in ((np.concatenate, _concatenated), (np.stack, _stacked)):
    define(
        f"np.{_join.__name__}",
        run=lambda *parts, axis, join=_join: join(parts, axis),
        rule=tensor_rule(_shape, type_rules.promoted),
        arity=(1, None),
        attributes={"axis": INT(0)},
        symbolic=slice(None),
        gradient=LinearRule(getattr(gradients, _join.__name__)),
        examples=[example((2, 3), (2, 3), (2, 3), axis=-1)],
    )


def _take(x: Array, indices: Array, axis: int | None) -> Array:
    type_rules.indexed(x.dtype, indices.dtype)
    shape = _taken(x.shape, indices.shape, axis)
    if indices.size and (indices.dtype == np.uint64 or not x.size):
        # NumPy would wrap the first, and checks nothing for the second.
        size = x.size if axis is None else x.shape[axis]
        for index in (int(indices.min()), int(indices.max())):
            if not -size <= index < size:
                raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return x.take(indices.reshape(-1).astype(np.intp, copy=False), axis).reshape(shape)  # type: ignore[arg-type]


def _prepare_take(x: TensorType, indices: TensorType, axis: int | None) -> Any:
    """Where nothing is left for `_take` to guard against."""
    if not (indices.rank and indices.dtype.kind == "i" and dims.static_size(x.shape)):
        return None
    return lambda x, indices: x.take(indices, axis)


def _taken(x: Shape, indices: Shape, axis: int | None) -> Shape:
    if axis is None:
        return indices
    axis = type_rules.normalize_axis(axis, len(x))
    return (*x[:axis], *indices, *x[axis + 1 :])


def _take_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    return Work(operands[1].size * 20, traffic(result, result))


define(
    "np.take",
    run=_take,
    prepare=_prepare_take,
    rule=tensor_rule(_taken, type_rules.indexed),
    arity=(2, 2),
    attributes={"axis": INT(None)},
    work=_take_work,
    symbolic=_FIRST,
    gradient=indexing_gradients.TAKE,
    examples=[example((4, 3), np.array([[0, -1]]), axis=0), example((4, 3), np.int32(7))],
)


def _slice_axes(rank: int, starts: Shape, ends: Shape, axes: Any, steps: Any) -> list[Any] | None:
    """(axis, start, end, step) for each sliced axis; None if the axes are not known yet."""
    axes = range(len(starts)) if axes is None else axes
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise RuleError("starts, ends, axes and steps must be equally long")
    if 0 in steps:
        raise RuleError("a step cannot be 0")
    known = type_rules.normalize_axes(axes, rank)
    return None if known is None else list(zip(known, starts, ends, steps, strict=True))


def _bounds(size: int, start: int, end: int, step: int) -> slice:
    # Going backwards from before the first element still yields it, unlike in Python.
    return slice(max(start, -size) if step < 0 else start, end, step)


def slices(x: Sequence[int], starts: Shape, ends: Shape, axes: Any, steps: Any) -> list[slice]:
    index = [slice(None)] * len(x)
    for axis, *bounds in _slice_axes(len(x), starts, ends, axes, steps) or ():
        index[axis] = _bounds(x[axis], *bounds)
    return index


def _slice(x: Array, **bounds: Any) -> Any:
    index: Any = (*slices(x.shape, **bounds), ...)
    return np.asarray(x)[index]


def _sliced_dim(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if all(isinstance(number, int) for number in (size, start, end, step)):
        return len(range(size)[_bounds(size, start, end, step)])  # type: ignore[arg-type]
    if (start, step) == (0, 1):
        if dims.same(end, size) or (isinstance(end, int) and end > _FAR):
            return size
        for loose, limit in ((size, end), (end, size)):
            if isinstance(loose, Sym) and dims.nonnegative(loose) and isinstance(limit, int):
                return dims.at_most(loose, limit) if limit > 0 else UNKNOWN
    return UNKNOWN


def _sliced(x: Shape, starts: Shape, ends: Shape, axes: Any, steps: Any) -> Sequence[Dim]:
    sliced = _slice_axes(len(x), starts, ends, axes, steps)
    if sliced is None:
        return (UNKNOWN,) * len(x)
    result = list(x)
    for axis, *bounds in sliced:
        result[axis] = _sliced_dim(x[axis], *bounds)
    return result


define(
    "nn.slice",
    run=_slice,
    rule=tensor_rule(_sliced),
    attributes={"starts": SIZES, "ends": SIZES, "axes": SIZES(None), "steps": SIZES(None)},
    work=free,
    aliases=True,
    symbolic=_FIRST,
    gradient=indexing_gradients.SLICE,
    examples=[
        example((4, 5), starts=[1], ends=[99]),
        example((4, 5), np.array([-1]), np.array([0]), axes=[1], steps=[-2]),
    ],
)
