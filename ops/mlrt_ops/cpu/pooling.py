"""Emits sum and max pooling, with the stencil microkernel unless the window is very large."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis, window_sizes
from mlrt_ops.core.symbolic import decide
from mlrt_ops.cpu import nhwc, reduction, stencil
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.lowering.emitter_protocol import ReduceOp
from mlrt_ops.lowering.views import Sizes, View

_MAX_STENCIL_TAPS = 1024  # The stencil has one running sum, and a longer one would lose digits.
# Their maximum is taken in float32, which holds them exactly.
_SMALL_INTEGERS = tuple(map(np.dtype, ["int8", "uint8", "int16"]))


def pool(
    commands: CommandList, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Emits sum or max pooling."""
    assert op != "min"
    if op == "max" and x.dtype in _SMALL_INTEGERS:
        if decide(_has_empty_window, tuple(window), *x.shape):
            # Such a window's maximum would be minus infinity, which no integer can hold.
            raise Unsupported("one of its windows lies wholly in the padding")
    elif x.dtype not in (F32, F64):
        raise Unsupported(f"native {op} pooling has no {x.dtype} microkernel")
    elif math.prod(axis.taps for axis in window) > _MAX_STENCIL_TAPS:
        return _reduce_windows(commands, op, nhwc.channels_last(x), window, shape)
    return stencil.emit(commands, op, nhwc.channels_last(x), None, window, shape, x.dtype)


def _reduce_windows(
    commands: CommandList, op: ReduceOp, image: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Pools an NHWC image as a reduction, over a view that has an axis for each of the window's."""
    fill = image.dtype.type(-math.inf if op == "max" else 0)
    image = nhwc.pad(commands, image, nhwc.window_margins(image, window), fill)
    origins = nhwc.channels_first(nhwc.window_origins(image, window, shape))
    steps = [
        axis.dilation * stride for axis, stride in zip(window, image.strides[1:], strict=False)
    ]
    windows = origins.as_strided(
        (*shape, *(axis.taps for axis in window)), (*origins.strides, *steps)
    )
    return reduction.reduce(commands, op, windows, range(len(shape), len(windows.shape)))


def _has_empty_window(window: Sequence[Axis], *shape: int) -> bool:
    return not all(sizes.all() for sizes in window_sizes(shape, window, count_padding=False))
