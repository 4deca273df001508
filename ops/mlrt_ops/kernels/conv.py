"""Convolution, its transpose, and im2col and col2im, over (batch, channel, spatial...) tensors."""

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
from mlrt_ops.core.bounded_cache import LayoutCache
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.sliding_window import (
    WINDOW,
    Axis,
    Planner,
    axes_of,
    transposed_axes,
    window_viewer,
)
from mlrt_ops.core.threads import Threads, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, per_operand, per_result, traffic
from mlrt_ops.gradients import conv as gradients
from mlrt_ops.kernels.matmul import matmul, shared_matmul
from mlrt_ops.lowering import conv as lowering

_PATCH_ELEMENTS = 1 << 22  # A convolution unfolds about this much of its input at a time.
_SLAB_ELEMENTS = 1 << 18  # A transposed one computes this much at a time, or its input's size.
# For the cost rules: the memory traffic of unfolded windows, as a multiple of their bytes.
_IM2COL_TRAFFIC = 8  # In a convolution.
_COL2IM_TRAFFIC = 22  # In a transposed convolution.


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


def _plan_conv(x: Array, weights: Array, groups: int, **window: Any) -> Callable[..., Array]:
    """A function that convolves operands of this layout, by im2col and a matmul."""
    shape: Any = _conv_shape(x.shape, weights.shape, groups, **window)
    dtype = type_rules.require_one_float(x.dtype, weights.dtype)
    depth = math.prod(weights.shape[1:])
    if not math.prod(shape):
        return lambda *_: np.empty(shape, dtype)
    view = window_viewer(x, axes_of(x.shape, weights.shape[2:], **window), 0)
    # Unfolding multiplies memory by the window's size, so take a few images or lines at a time.
    lines_per_step = max(1, _PATCH_ELEMENTS // max(1, groups * depth * math.prod(shape[3:])))
    images_per_step, inner_axes = max(1, lines_per_step // shape[2]), [slice(None)] * (x.ndim - 1)

    def run(x: Array, weights: Array, multiply: Callable[..., Any] = matmul) -> Any:
        patches, filters = view(x), weights.reshape(groups, shape[1] // groups, depth)
        if lines_per_step >= shape[0] * shape[2]:
            columns = patches.reshape(shape[0], groups, depth, math.prod(shape[2:]))
            return multiply(filters, columns).reshape(shape)
        result = np.empty(shape, dtype)
        for image, line in itertools.product(
            range(0, shape[0], images_per_step), range(0, shape[2], lines_per_step)
        ):
            batch, band = slice(image, image + images_per_step), slice(line, line + lines_per_step)
            target = result[batch, :, band]
            columns = patches[(batch, *inner_axes, band)].reshape(
                len(target), groups, depth, math.prod(target.shape[2:])
            )
            target[...] = multiply(filters, columns).reshape(target.shape)
        return result

    return run


def _threaded_matmul(threads: Threads, a: Array, b: Array) -> Any:
    check_cancelled(threads.cancel_flag)
    product = shared_matmul(threads, a, b)
    return matmul(a, b) if product is None else product


def _tune_conv(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    plans = LayoutCache(functools.partial(_plan_conv, **attributes))
    return lambda threads, *operands: plans.get(operands)(
        *operands, functools.partial(_threaded_matmul, threads)
    )


def _conv_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    depth = dims.product(operands[1].shape[1:])
    unfolded = depth * dims.product(result.shape[2:]) * result.shape[0] * attributes["groups"]
    is_native = result.dtype == dtypes.F32  # Then the windows are only read, and never copied.
    moved = (
        traffic(*operands, result)
        + unfolded * (1 if is_native else _IM2COL_TRAFFIC) * result.dtype.itemsize
    )
    return Work(result.size * depth * (2 if is_native else 4), moved, "matrix")


def _batch_axis_map(use: KernelUse) -> list[AxisMap]:
    """Only the batch axis of the first operand maps to the result."""
    return [axis_maps.leading(use.first_operand_rank, 1), *use.unmapped(1)]


CONV = define(
    "nn.conv",
    kind=KernelKind.WINDOW,
    run=Planner(_plan_conv).run,
    prepare=Planner(_plan_conv).prepare,
    type_rule=tensor_rule(_conv_shape, type_rules.require_one_float),
    arity=(2, 2),
    attributes={**WINDOW, "groups": at_least(1, default=1)},
    work=_conv_work,
    tune=_tune_conv,
    axis_map=_batch_axis_map,
    sweep=Sweep.CONV,
    lowering=lowering.conv,
    gradient=gradients.conv,
    examples=[
        example((2, 4, 7, 6), (6, 2, 3, 2), groups=2, strides=[2, 1], pads=[1, 0, 0, 2]),
        example((1, 2, 9), (3, 2, 3), dilations=[2], padding="same_lower"),
    ],
)


def _overlap_add(
    slabs: Iterable[Array], like: Array, axes: Sequence[Axis], before: Sequence[int], size: Any
) -> Array:
    """The transpose of `window_viewer`: add each tap into the input position that it would read.

    `slabs` has one array for each tap, with the shape and dtype of `like`. The sum is then cropped
    to the spatial shape `size`, starting at `before`.
    """
    counts = like.shape[2:]
    uncropped = [
        max((count - 1) * axis.stride + axis.span, start + length)
        for axis, count, start, length in zip(axes, counts, before, size, strict=True)
    ]
    total = dtypes.widen(np.zeros((*like.shape[:2], *uncropped), like.dtype))
    taps = np.ndindex(*(axis.taps for axis in axes))
    for tap, slab in zip(taps, slabs, strict=True) if like.size else ():
        landing: Any = (
            slice(index * axis.dilation, index * axis.dilation + count * axis.stride, axis.stride)
            for index, axis, count in zip(tap, axes, counts, strict=True)
        )
        target = total[(..., *landing)]
        target += slab
    crop: Any = (slice(start, start + length) for start, length in zip(before, size, strict=True))
    return np.ascontiguousarray(total[(..., *crop)], like.dtype)


def _transposed_shape(x: Shape, weights: Shape, groups: int, **window: Any) -> Shape:
    """The shape rule of a transposed convolution.

    The weights are (input channels, output channels / groups, taps...).
    """
    if len(x) != len(weights) or len(x) < 3:
        raise RuleError(f"cannot convolve shape {list(x)} with weights {list(weights)}")
    if dims.differ(x[1], weights[0]) or (isinstance(x[1], int) and x[1] % groups):
        raise RuleError(
            f"weights {list(weights)} in {groups} group(s) do not fit {x[1]} input channels"
        )
    taps = [dim for dim in weights[2:] if isinstance(dim, int)]
    sizes = (
        transposed_axes(x, taps, **window)[2]
        if len(taps) == len(x) - 2
        else [UNKNOWN] * (len(x) - 2)
    )
    return (x[0], weights[1] * groups, *sizes)


def _conv_transpose(
    x: Array, weights: Array, groups: int, multiply: Callable[..., Any] = matmul, **window: Any
) -> Array:
    """Compute a transposed convolution as a matmul for each tap, and an overlap-add."""
    shape: Any = _transposed_shape(x.shape, weights.shape, groups, **window)
    dtype = type_rules.require_one_float(x.dtype, weights.dtype)
    depth, taps = x.shape[1] // groups, weights.shape[2:]
    filters = dtypes.widen(weights).reshape(groups, depth, weights.shape[1], math.prod(taps))
    columns = dtypes.widen(x).reshape(len(x), groups, depth, math.prod(x.shape[2:]))
    like = np.broadcast_to(np.zeros((), columns.dtype), (*shape[:2], *x.shape[2:]))

    def slabs() -> Iterator[Array]:
        """Compute a few taps at a time, to keep memory from growing with the window's size."""
        step = max(1, max(_SLAB_ELEMENTS, x.size) // like.size)
        for first in range(0, filters.shape[3], step):
            tap_filters = filters[..., first : first + step]
            rows = tap_filters.reshape(groups, depth, math.prod(tap_filters.shape[2:])).swapaxes(
                1, 2
            )
            patches = multiply(rows, columns).reshape(*shape[:2], -1, *x.shape[2:])
            yield from np.moveaxis(patches, 2, 0)

    return _overlap_add(slabs(), like, *transposed_axes(x.shape, taps, **window)).astype(
        dtype, copy=False
    )


def _tune_transposed(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    def run(threads: Threads, x: Array, weights: Array, *size: Array) -> Array:
        dynamic: dict[str, Any] = {"size": tuple(size[0].ravel().tolist())} if size else {}
        multiply = functools.partial(_threaded_matmul, threads)
        return _conv_transpose(x, weights, multiply=multiply, **attributes | dynamic)

    return run


def _transposed_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    x, weights = operands
    outputs_per_input = dims.product(weights.shape[1:])
    patches = outputs_per_input * dims.product(x.shape[2:]) * x.shape[0] * attributes["groups"]
    moved = traffic(*operands, result) + patches * _COL2IM_TRAFFIC * result.dtype.itemsize
    return Work(x.size * outputs_per_input * 2, moved, "matrix")


define(
    "nn.conv_transpose",
    kind=KernelKind.WINDOW,
    run=_conv_transpose,
    type_rule=tensor_rule(_transposed_shape, type_rules.require_one_float),
    arity=(2, 2),
    # `size` is the result's spatial shape. With it, explicit pads only say where that starts.
    attributes={
        **WINDOW,
        "groups": at_least(1, default=1),
        "output_padding": INTS(None),
        "size": SIZES(None),
    },
    work=_transposed_work,
    tune=_tune_transposed,
    axis_map=_batch_axis_map,
    lowering=lowering.conv_transpose,
    gradient=gradients.conv_transpose,
    examples=[
        example((2, 4, 3, 2), (4, 3, 3, 2), groups=2, strides=[2, 1], pads=[1, 0, 0, 1]),
        example((1, 2, 4), (2, 3, 3), np.array([7]), strides=[2], padding="same_upper"),
    ],
)


def _folded_shape(x: Shape, block: Shape, size: Shape, **window: Any) -> Shape:
    """The shape rule of `nn.fold`, whose operand `x` is (batch, channels * taps, windows)."""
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
    "nn.fold",  # col2im: the transpose of `nn.unfold`.
    kind=KernelKind.WINDOW,
    run=_fold,
    type_rule=tensor_rule(_folded_shape, lambda x, **_: type_rules.require_numeric(x)[0]),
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
    return window_viewer(x, axes_of(x.shape, block, **window), 0)(x).reshape(shape)


define(
    "nn.unfold",  # im2col: each window becomes a column.
    kind=KernelKind.WINDOW,
    run=_unfold,
    type_rule=tensor_rule(_unfolded_shape, lambda x, **_: type_rules.require_numeric(x)[0]),
    attributes={**WINDOW, "block": SIZES},
    work=per_result(5),
    aliases=True,
    gradient=gradients.UNFOLD,
    examples=[example((2, 3, 4, 5), block=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1])],
)
