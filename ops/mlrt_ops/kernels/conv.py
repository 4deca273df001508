"""Convolution and its transpose, over (batch, channel, spatial...) tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import INTS, SIZES, Attributes, at_least
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.layout_cache import PlanCache
from mlrt_ops.core.sliding_window import WINDOW, Axis, Planner, axes_of, windows
from mlrt_ops.core.threads import Threads, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, per_operand, per_result, traffic
from mlrt_ops.gradients import conv as gradients
from mlrt_ops.kernels.matmul import matmul, shared_matmul

_PATCH_ELEMENTS = 1 << 22  # A convolution unfolds about this much of its input at a time.
_SPREAD_ELEMENTS = 1 << 18  # Its transpose makes this much at a time, or as much as its input.


def _conv_shape(x: Shape, weights: Shape, groups: int, **window: Any) -> Shape:
    if len(x) != len(weights) or len(x) < 3:
        raise RuleError(f"cannot convolve shape {list(x)} with weights {list(weights)}")
    if dims.differ(x[1], weights[1] * groups) or (
        isinstance(weights[0], int) and weights[0] % groups
    ):
        raise RuleError(
            f"weights {list(weights)} in {groups} group(s) do not fit {x[1]} input channels"
        )
    taps = [dim for dim in weights[2:] if isinstance(dim, int)]
    if len(taps) < len(x) - 2:
        return (x[0], weights[0], *[UNKNOWN] * (len(x) - 2))
    return (x[0], weights[0], *map(Axis.count, axes_of(x, taps, **window), x[2:]))


def _unfolding(x: Array, weights: Array, groups: int, **window: Any) -> Callable[..., Array]:
    """Convolves by copying each window into a column, and multiplying."""
    shape: Any = _conv_shape(x.shape, weights.shape, groups, **window)
    dtype, depth = type_rules.one_float(x.dtype, weights.dtype), math.prod(weights.shape[1:])
    if not math.prod(shape):
        return lambda *_: np.empty(shape, dtype)
    view = windows(x, axes_of(x.shape, weights.shape[2:], **window), 0)
    # Unfolding multiplies memory by the window's size, so take a few images or lines at a time.
    lines = max(1, _PATCH_ELEMENTS // max(1, groups * depth * math.prod(shape[3:])))
    images, whole = max(1, lines // shape[2]), [slice(None)] * (x.ndim - 1)

    def run(x: Array, weights: Array, multiply: Callable[..., Any] = matmul) -> Any:
        patches, filters = view(x), weights.reshape(groups, shape[1] // groups, depth)
        if lines >= shape[0] * shape[2]:
            columns = patches.reshape(shape[0], groups, depth, math.prod(shape[2:]))
            return multiply(filters, columns).reshape(shape)
        result = np.empty(shape, dtype)
        for image, line in itertools.product(range(0, shape[0], images), range(0, shape[2], lines)):
            batch, band = slice(image, image + images), slice(line, line + lines)
            target = result[batch, :, band]
            columns = patches[(batch, *whole, band)].reshape(
                len(target), groups, depth, math.prod(target.shape[2:])
            )
            target[...] = multiply(filters, columns).reshape(target.shape)
        return result

    return run


def _multiply(threads: Threads, a: Array, b: Array) -> Any:
    check_cancelled(threads.cancel_flag)
    product = shared_matmul(threads, a, b)
    return matmul(a, b) if product is None else product


def _tune_conv(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    plans = PlanCache(functools.partial(_unfolding, **attributes))
    return lambda threads, *operands: plans.get(operands)(
        *operands, functools.partial(_multiply, threads)
    )


def _conv_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    depth = dims.product(operands[1].shape[1:])
    unfolded = depth * dims.product(result.shape[2:]) * result.shape[0] * attributes["groups"]
    native = result.dtype == dtypes.F32  # Then the windows are only read, and never copied.
    moved = traffic(*operands, result) + unfolded * (1 if native else 8) * result.dtype.itemsize
    return Work(result.size * depth * (2 if native else 4), moved, "matrix")


def _batch_axis_map(use: KernelUse) -> list[AxisMap]:
    return [axis_maps.leading(use.rank, 1), *use.unmapped(1)]


CONV = define(
    "nn.conv",
    kind=KernelKind.WINDOW,
    run=Planner(_unfolding).run,
    prepare=Planner(_unfolding).prepare,
    type_rule=tensor_rule(_conv_shape, type_rules.one_float),
    arity=(2, 2),
    attributes={**WINDOW, "groups": at_least(1)(1)},
    work=_conv_work,
    tune=_tune_conv,
    axis_map=_batch_axis_map,
    sweep=Sweep.CONV,
    gradient=gradients.conv,
    examples=[
        example((2, 4, 7, 6), (6, 2, 3, 2), groups=2, strides=[2, 1], pads=[1, 0, 0, 2]),
        example((1, 2, 9), (3, 2, 3), dilations=[2], padding="same_lower"),
    ],
)


def _overlap_add(
    slabs: Iterable[Array], like: Array, axes: Sequence[Axis], before: Sequence[int], size: Any
) -> Array:
    """Undoes `windows`, adding up what lands in one place, and then crops to `size`.

    There is a slab for each tap, with the shape and dtype of `like`.
    """
    counts = like.shape[2:]
    whole = [
        max((count - 1) * axis.stride + axis.span, at + length)
        for axis, count, at, length in zip(axes, counts, before, size, strict=True)
    ]
    total = dtypes.widened(np.zeros((*like.shape[:2], *whole), like.dtype))
    taps = np.ndindex(*(axis.taps for axis in axes))
    for tap, slab in zip(taps, slabs, strict=True) if like.size else ():
        places: Any = (
            slice(at * axis.dilation, at * axis.dilation + count * axis.stride, axis.stride)
            for at, axis, count in zip(tap, axes, counts, strict=True)
        )
        target = total[(..., *places)]
        target += slab
    kept: Any = (slice(at, at + length) for at, length in zip(before, size, strict=True))
    return np.ascontiguousarray(total[(..., *kept)], like.dtype)


def spread(
    x: Shape,
    taps: Sequence[int],
    output_padding: Sequence[int] | None,
    size: Shape | None,
    **window: Any,
) -> tuple[list[Axis], list[Any], list[Any]]:
    """A transposed convolution's axes, what it crops from the start of each, and their sizes."""
    axes = axes_of(x, taps, **window)
    extras = output_padding or (0,) * len(axes)
    if len(extras) != len(axes) or min(extras) < 0 or (size and len(size) != len(axes)):
        raise RuleError(f"needs {len(axes)} sizes, and as many output paddings, none negative")
    before, sizes = [], []
    for index, (axis, count, extra) in enumerate(zip(axes, x[2:], extras, strict=True)):
        whole = (count - 1) * axis.stride + axis.span + extra
        explicit = axis.padding == "explicit"
        length: Dim = whole - axis.before - axis.after if explicit else count * axis.stride
        sizes.append(length := size[index] if size else length)
        if isinstance(length, int) and length < 0:
            raise RuleError(f"spatial axis {index} of the result would have size {length}")
        excess = whole - length
        if explicit or not isinstance(excess, int):
            before.append(axis.before)
        else:
            before.append(max(0, (excess + (axis.padding == "same_lower")) // 2))
    return axes, before, sizes


def _transposed_shape(x: Shape, weights: Shape, groups: int, **window: Any) -> Shape:
    """The weights are (input channels, output channels / groups, taps...)."""
    if len(x) != len(weights) or len(x) < 3:
        raise RuleError(f"cannot convolve shape {list(x)} with weights {list(weights)}")
    if dims.differ(x[1], weights[0]) or (isinstance(x[1], int) and x[1] % groups):
        raise RuleError(
            f"weights {list(weights)} in {groups} group(s) do not fit {x[1]} input channels"
        )
    taps = [dim for dim in weights[2:] if isinstance(dim, int)]
    sizes = spread(x, taps, **window)[2] if len(taps) == len(x) - 2 else [UNKNOWN] * (len(x) - 2)
    return (x[0], weights[1] * groups, *sizes)


def _conv_transpose(
    x: Array, weights: Array, groups: int, multiply: Callable[..., Any] = matmul, **window: Any
) -> Array:
    shape: Any = _transposed_shape(x.shape, weights.shape, groups, **window)
    dtype = type_rules.one_float(x.dtype, weights.dtype)
    depth, taps = x.shape[1] // groups, weights.shape[2:]
    filters = dtypes.widened(weights).reshape(groups, depth, weights.shape[1], math.prod(taps))
    columns = dtypes.widened(x).reshape(len(x), groups, depth, math.prod(x.shape[2:]))
    like = np.broadcast_to(np.zeros((), columns.dtype), (*shape[:2], *x.shape[2:]))

    def slabs() -> Iterator[Array]:
        """All taps at once would multiply memory by the window's size."""
        step = max(1, max(_SPREAD_ELEMENTS, x.size) // like.size)
        for first in range(0, filters.shape[3], step):
            some = filters[..., first : first + step]
            rows = some.reshape(groups, depth, math.prod(some.shape[2:])).swapaxes(1, 2)
            patches = multiply(rows, columns).reshape(*shape[:2], -1, *x.shape[2:])
            yield from np.moveaxis(patches, 2, 0)

    return _overlap_add(slabs(), like, *spread(x.shape, taps, **window)).astype(dtype, copy=False)


def _tune_transposed(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    def run(threads: Threads, x: Array, weights: Array, *size: Array) -> Array:
        late: dict[str, Any] = {"size": tuple(size[0].ravel().tolist())} if size else {}
        multiply = functools.partial(_multiply, threads)
        return _conv_transpose(x, weights, multiply=multiply, **attributes | late)

    return run


def _transposed_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    x, weights = operands
    reach = dims.product(weights.shape[1:])
    patches = reach * dims.product(x.shape[2:]) * x.shape[0] * attributes["groups"]
    moved = traffic(*operands, result) + patches * 22 * result.dtype.itemsize
    return Work(x.size * reach * 2, moved, "matrix")


define(
    "nn.conv_transpose",
    kind=KernelKind.WINDOW,
    run=_conv_transpose,
    type_rule=tensor_rule(_transposed_shape, type_rules.one_float),
    arity=(2, 2),
    # `size` is the result's spatial shape. With it, explicit pads only say where that starts.
    attributes={
        **WINDOW,
        "groups": at_least(1)(1),
        "output_padding": INTS(None),
        "size": SIZES(None),
    },
    work=_transposed_work,
    tune=_tune_transposed,
    axis_map=_batch_axis_map,
    gradient=gradients.conv_transpose,
    examples=[
        example((2, 4, 3, 2), (4, 3, 3, 2), groups=2, strides=[2, 1], pads=[1, 0, 0, 1]),
        example((1, 2, 4), (2, 3, 3), np.array([7]), strides=[2], padding="same_upper"),
    ],
)


def _folded_shape(x: Shape, block: Shape, size: Shape, **window: Any) -> Shape:
    """`x` is (batch, channels * taps, windows)."""
    if len(x) != 3 or len(block) != len(size):
        raise RuleError(f"cannot fold shape {list(x)} by {list(block)} into {list(size)}")
    channels = dims.exact_quotient(x[1], dims.product(block))
    if channels is UNKNOWN and dims.static_size((x[1], *block)) is not None:
        raise RuleError(f"{x[1]} rows do not divide into blocks of {list(block)}")
    return (x[0], channels, *size)


def _fold(x: Array, block: tuple[int, ...], size: tuple[int, ...], **window: Any) -> Array:
    shape: Any = _folded_shape(x.shape, block, size)
    axes = axes_of(shape, block, **window)
    counts: Any = list(map(Axis.count, axes, size))
    before = [axis.margins(length)[0] for axis, length in zip(axes, size, strict=True)]
    slabs = np.moveaxis(x.reshape(*shape[:2], math.prod(block), *counts), 2, 0)
    return _overlap_add(slabs, slabs[0], axes, before, size)


define(
    "nn.fold",
    kind=KernelKind.WINDOW,
    run=_fold,
    type_rule=tensor_rule(_folded_shape, lambda x, **_: type_rules.numeric(x)[0]),
    attributes={**WINDOW, "size": SIZES, "block": SIZES},
    work=per_operand(10),
    axis_map=_batch_axis_map,
    gradient=gradients.FOLD,
    examples=[example((2, 12, 6), size=[3, 4], block=[2, 2])],
)


def _unfolded_shape(x: Shape, block: Shape, **window: Any) -> Shape:
    taps = [dim for dim in block if isinstance(dim, int)]
    if len(x) < 3 or len(taps) < len(block):
        return (*x[:1], UNKNOWN, UNKNOWN)
    counts = map(Axis.count, axes_of(x, taps, **window), x[2:])
    return (x[0], x[1] * math.prod(taps), dims.product(counts))


def _unfold(x: Array, block: tuple[int, ...], **window: Any) -> Array:
    shape: Any = _unfolded_shape(x.shape, block, **window)
    return windows(x, axes_of(x.shape, block, **window), 0)(x).reshape(shape)


define(
    "nn.unfold",  # Each window as a column: what `nn.fold` takes.
    kind=KernelKind.WINDOW,
    run=_unfold,
    type_rule=tensor_rule(_unfolded_shape, lambda x, **_: type_rules.numeric(x)[0]),
    attributes={**WINDOW, "block": SIZES},
    work=per_result(5),
    aliases=True,
    gradient=gradients.UNFOLD,
    examples=[example((2, 3, 4, 5), block=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1])],
)
