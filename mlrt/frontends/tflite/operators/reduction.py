"""Reductions along axes and over segments, and cumulative sums."""

from __future__ import annotations

from mlrt.frontends.emitter import (
    Size,
    dtype,
    rank,
    static_axis,
)
from mlrt.frontends.lowerings import reduction
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import (
    bit_length,
    quantize_multiplier,
    saturate_to_output,
    subtract_zero_point,
)
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes

_KERNELS = {
    "SUM": "np.sum",
    "REDUCE_PROD": "np.prod",
    "REDUCE_ANY": "np.any",
    "REDUCE_ALL": "np.all",
    "REDUCE_MAX": "nn.reduce_max",
    "REDUCE_MIN": "nn.reduce_min",
}

operator("MEAN")(reduction.mean)
operator("CUMSUM")(reduction.cumsum)


@operator("SUM", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
def reduce(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(reduction.reduce(node, _KERNELS[node.name], x, axes, keep_dims), dtype(x))


@operator("REDUCE_MAX", "REDUCE_MIN", takes="integers")
def reduce_max_or_min(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    result = reduction.reduce(node, _KERNELS[node.name], x, axes, keep_dims)
    if not dtypes.is_float(dtype(x)):
        return result
    # LiteRT starts from the lowest or highest finite number, not from an infinity.
    if node.name == "REDUCE_MAX":
        return node.elementwise("np.maximum", result, reduction.identity("MAX", dtype(x)))
    return node.elementwise("np.minimum", result, reduction.identity("MIN", dtype(x)))


@quantized("MEAN", "SUM")
def mean_or_sum_quantized(
    node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False
) -> Value:
    """Sum in integers, and rescale to the output in fixed point, as LiteRT does."""
    total = reduction.reduce(node, "np.sum", subtract_zero_point(node, x), axes.value, keep_dims)
    multiplier, shift = map(int, quantize_multiplier(x.scale / node.scale))
    count: Size = 1
    if node.name == "MEAN":
        counts = (
            node.emit("np.prod", node.emit("np.shape", tensor)) for tensor in (x.value, total)
        )
        count = node.compute_size(
            "np.floor_divide", *(node.compute_size("np.maximum", n, 1) for n in counts)
        )
    # The division by `count` is folded into the multiplier. To keep its precision, the multiplier
    # is first shifted left by about as many bits as `count` has.
    count_bits = bit_length(node, node.emit("np.maximum", count, 1))
    extra_bits = node.compute_size(
        "np.minimum", node.compute_size("np.subtract", count_bits, 1), min(32, 62 - shift)
    )
    widened = node.compute_size("np.left_shift", multiplier, extra_bits)
    factors = (
        node.compute_size("np.floor_divide", widened, count),
        node.compute_size("np.add", shift, extra_bits),
    )
    return saturate_to_output(
        node, node.elementwise("nn.multiply_fixed", total, *factors, rounding="twice")
    )


@operator("ARG_MAX", "ARG_MIN", takes="integers")
def arg_max_or_min(node: Node, x: Value, axis: Value) -> Value:
    kernel = "np.argmax" if node.name == "ARG_MAX" else "np.argmin"
    indices = node.emit(kernel, x, axis=static_axis(axis, rank(x)))
    return node.cast(indices, node.dtype)


@operator(*(f"UNSORTED_SEGMENT_{kind}" for kind in reduction.COMBINE))
def unsorted_segments(node: Node, x: Value, ids: Value, count: Value) -> Value:
    return reduction.reduce_segments(
        node, x, ids, node.int_elements(count)[0], node.name.rpartition("_")[2]
    )


@operator("SEGMENT_SUM")
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    last = node.emit("np.max", node.emit("np.pad", node.to_int64(ids), -1, before=[1], after=[0]))
    return reduction.reduce_segments(node, x, ids, node.compute_size("np.add", last, 1), "SUM")
