"""Emits sum and max pooling over NHWC images, with SIMD lanes along the channels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.sliding_window import Axis, window_sizes
from mlrt_ops.core.symbolic import decide
from mlrt_ops.cpu import nhwc, stencil
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.lowering.emitter_protocol import ReduceOp
from mlrt_ops.lowering.views import Sizes, View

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
    return stencil.emit(commands, op, nhwc.channels_last(x), None, window, shape, x.dtype)


def _has_empty_window(window: Sequence[Axis], *shape: int) -> bool:
    return not all(sizes.all() for sizes in window_sizes(shape, window, count_padding=False))
