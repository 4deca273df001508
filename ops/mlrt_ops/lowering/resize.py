"""Lowers resizing to a gather for each tap of each axis, and a weighted sum of those."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt_ops.core import resampling
from mlrt_ops.core.dtypes import F32, I64, Array, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import derive, nominal, same, unpack
from mlrt_ops.core.types import RuleError
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_WIDE_PIXEL = 16  # In elements.
_WHOLE_AXIS = np.array([0.0, 1.0])


def resize(emitter: Emitter, shape: Sizes, x: View, *scaling: View, **attributes: Any) -> View:
    """Lowers `nn.resize`, or `nn.rescale`, whose `scaling` is its scales and its region."""
    mode = attributes["mode"]
    if attributes["antialias"] or attributes["coordinates"] == "tf_crop_and_resize":
        raise Unsupported("native resizing neither antialiases nor crops")
    if x.dtype.itemsize not in (1, 2, 4, 8) or (mode != "nearest" and x.dtype != F32):
        raise Unsupported(f"native {mode} resizing does not take {x.dtype}")
    if scaling and not scaling[0].is_constant:
        raise Unsupported("its scales are not constant")
    axes = resampling.resized_axes(len(shape), attributes.pop("size"), attributes["axes"])
    try:
        scales, _, precision = resampling.scales_and_regions(
            len(axes), scaling[0].value if scaling else None, region=None, crops=False
        )
    except RuleError as error:
        raise Unsupported(str(error)) from None
    settings, scale_of = tuple(attributes.items()), dict(zip(axes, scales, strict=True))
    # Inner axes are the slow ones to gather along, so they go while the tensor is small.
    grows = nominal(View.new(x.dtype, shape).size) > nominal(x.size)
    # But a consumer can be fused with a last gather of whole pixels, if they are wide enough.
    innermost = x.order[-1]
    pixel = x.shape[innermost] if same(x.shape[innermost], shape[innermost]) else 0
    by_pixel = mode == "nearest" and nominal(pixel) >= _WIDE_PIXEL
    for axis in reversed(x.order) if grows and not by_pixel else x.order:
        scale, old_size, new_size = scale_of.get(axis), x.shape[axis], shape[axis]
        if scale not in (None, 1) or not (same(old_size, new_size) or old_size == new_size):
            taps = derive(_taps, old_size, new_size, scale, precision, settings)
            x = _resize_axis(emitter, x, axis, new_size, _TAPS[mode], *unpack(taps))
    return x


@functools.lru_cache(256)
def _taps(
    old_size: int, new_size: int, scale: float | None, precision: DType, settings: Any
) -> tuple[Array, Array]:
    """The indices and the float32 weights for one axis, each with a row for every tap."""
    step = resampling.plan_axis(
        0, old_size, new_size, scale, _WHOLE_AXIS, precision, dict(settings)
    )
    indices = np.minimum(np.maximum(step.indices, 0, dtype=I64), old_size - 1)
    return indices, np.empty(0, F32) if step.weights is None else step.weights.astype(F32)


def _resize_axis(
    emitter: Emitter, x: View, axis: int, size: int, taps: int, indices: Array, weights: Array
) -> View:
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    index_rows = View.of_derived(indices, I64, (taps, size))
    terms = [emitter.gather(x, index_rows.index(0, tap), axis, shape) for tap in range(taps)]
    if taps == 1:
        return terms[0]
    weight_rows = View.of_derived(weights, F32, (taps, size, *[1] * (len(shape) - axis - 1)))
    factors = [weight_rows.index(0, tap) for tap in range(taps)]
    result = View.new(F32, shape, terms[0].order)
    return emitter.elementwise_into(_weighted_sum, result, *terms, *factors)


def _weighted_sum(*operands: Expr) -> Expr:
    """The first half of `operands` times the second half, summed."""
    count = len(operands) // 2
    return functools.reduce(Expr.__add__, map(Expr.__mul__, operands[:count], operands[count:]))
