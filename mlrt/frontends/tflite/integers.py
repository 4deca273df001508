"""The arithmetic that TFLite's integer kernels share.

A step's difference in one layer grows to many in the next ones, so these round exactly as
LiteRT's reference kernels do.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mlrt.frontends.tflite import tensors
from mlrt.frontends.tflite.emitter import I32, Emitter, dtype, pending_order, rank
from mlrt.frontends.tflite.records import Scheme, Tensor
from mlrt.frontends.tflite.registry import Node, Operand
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels.quantization import round_away

I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
U8: DType = np.dtype(np.uint8)

# The range that each fused activation clips to, by its code.
_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}


def bounds(activation: int) -> tuple[float, float]:
    if activation not in _BOUNDS:
        raise RuleError(f"fused activation {activation} is not supported here: only ReLUs are")
    return _BOUNDS[activation]


def activate(node: Emitter, x: Value, activation: int) -> Value:
    """A fused activation, on numbers that are not quantized."""
    return clip(node, x, *bounds(activation)) if activation else x


def clip(node: Emitter, x: Value, low: float, high: float) -> Value:
    return node.map("np.clip", x, low, high) if math.isfinite(high) else node.map("nn.relu", x)


def single(array: Array) -> Array:
    """A scalar if all of the elements are equal, since fused code then needs no array."""
    return array.flat[0] if array.size and (array == array.flat[0]).all() else array


def _convert(
    node: Emitter, kernel: str, x: Value, scheme: Scheme, to: DType, **given: Any
) -> Value:
    if scheme.block_size:
        zeros = single(scheme.zero_points).astype(to)
        return node.emit(kernel, x, scheme.scales, zeros, axis=-1, block_size=scheme.block_size)
    scales, zeros = single(scheme.scales), single(scheme.zero_points).astype(to)
    if not scales.ndim and not zeros.ndim:
        return node.map(kernel, x, scales, zeros, **given)
    # Old converters gave a bias the axis of its weights.
    return node.emit(kernel, x, scales, zeros, axis=scheme.axis if rank(x) > 1 else 0, **given)


def real(node: Emitter, x: Operand) -> Value:
    return _convert(node, "nn.dequantize", x.value, x.scheme, x.dtype) if x.scheme else x.value


def quantize(node: Emitter, x: Value, like: Tensor) -> Value:
    if not like.scheme:
        raise RuleError(f"tensor {like.name!r} has no scale")
    element = tensors.dtype_of(like)
    return _convert(node, "nn.quantize", node.cast(x, F32), like.scheme, element, rounding="away")


def rounded(node: Emitter, x: Value, element: DType, zero_point: int = 0) -> Value:
    """Floats that count steps, as the nearest integers that `element` has."""
    return node.map("nn.quantize", x, 1, element.type(zero_point), rounding="away")


def centred(node: Emitter, x: Operand, element: DType = I32) -> Value:
    wide, zero_point = node.cast(x.value, element), x.scheme.zero_point
    return node.map("np.subtract", wide, zero_point) if zero_point else wide


def fixed_point(ratio: Array | float) -> tuple[Array, Array]:
    """A multiplier of 31 bits and a shift, whose `multiplier / 2**shift` is nearest to `ratio`."""
    # Only a result that was always zero when the model was calibrated has so small a scale.
    fraction, exponent = np.frexp(np.clip(np.asarray(ratio, F64), -(2**30), 2**30))
    multiplier = round_away(fraction * 2.0**31).astype(I64)
    carried = multiplier == 2**31
    multiplier, shift = multiplier >> carried, 31 - exponent - carried
    return np.where(shift > 62, 0, multiplier).astype(I32), np.minimum(shift, 62).astype(I32)


def scaled(node: Emitter, x: Value, ratio: Array | float) -> Value:
    """`x * ratio` in int32. For sums of 64 bits, LiteRT keeps only 16 of the multiplier's."""
    multiplier, shift = fixed_point(ratio)
    if dtype(x) == I32:
        return node.map("nn.multiply_fixed", x, single(multiplier), single(shift), rounding="twice")
    short = np.minimum((multiplier.astype(I64) + (1 << 15)) >> 16, 0x7FFF).astype(I32)
    return node.map("nn.multiply_fixed", x, single(short), single(shift - 16))


def bit_length(node: Emitter, x: Value) -> Value:
    return node.emit("np.searchsorted", 1 << np.arange(63), x, side="right")


def step_bounds(node: Node, low: float, high: float) -> tuple[int, int]:
    """The integers that stand for a range of real numbers in the result."""
    with np.errstate(over="ignore"):
        steps = round_away(np.array([low, high], F32) / node.scheme.scale) + node.scheme.zero_point
    least, most = np.clip(steps.astype(F64), *dtypes.limits(node.dtype))
    return int(least), int(most)


def stored(node: Node, steps: Value, limits: tuple[float, float] = _BOUNDS[0]) -> Value:
    """The result, from its distance to the zero point. `limits` are in real numbers."""
    if zero_point := node.scheme.zero_point:
        steps = node.map("np.add", steps, zero_point)
    return node.cast(node.map("np.clip", steps, *step_bounds(node, *limits)), node.dtype)


def saturated(node: Emitter, steps: Value, element: DType, zero_point: int = 0) -> Value:
    steps = node.map("np.add", steps, zero_point) if zero_point else steps
    return node.cast(node.map("np.clip", steps, *dtypes.limits(element)), element)


def look_up(node: Emitter, table: Array, x: Value) -> Value:
    """`table` has an entry for each integer of `x`'s type, from the lowest."""
    lowest = dtypes.limits(dtype(x))[0]
    order = pending_order(x) or range(rank(x))
    # A negative index counts from the end.
    return node.transpose(
        node.emit("np.take", np.roll(table, lowest), node.beneath(x, order)), order
    )


def signed_weights(node: Emitter, w: Operand) -> Operand:
    """The first converters declared the int8 weights of float layers as uint8."""
    if w.dtype != U8 or not w.scheme or w.scheme.zero_points.any():
        return w
    return Operand(node.emit("np.view", w.value, dtype=I8), w.scheme)


def quantize_rows(
    node: Emitter, x: Value, axes: list[int], asymmetric: bool
) -> tuple[Value, Value, Value]:
    """Floats as int8, for dynamic-range weights: the integers, the scales and the zero points."""
    if dtype(x) != F32:
        raise RuleError(
            f"weights that are quantized need an input of f32 or integers, got {x.type}"
        )
    extent = node.emit("nn.extent", x, axis=axes)
    low, high = (node.index(extent, [end]) for end in (0, 1))
    if not asymmetric:
        reach = node.emit("np.maximum", node.emit("np.negative", low), high)
        reach = node.emit("np.where", node.emit("np.equal", reach, 0), 127, reach)
        steps = node.emit("np.multiply", x, node.emit("np.divide", 127, reach))
        return rounded(node, steps, I8), node.emit("np.divide", reach, 127), node.constant(0, I8)
    step = node.emit("np.divide", node.cast(node.emit("np.subtract", high, low), F64), 255)
    step = node.emit("np.where", node.emit("np.equal", step, 0), 1, step)
    below, above = (node.emit("np.divide", node.cast(end, F64), step) for end in (low, high))
    # The zero point is found from the end that is nearer to zero.
    nearer = node.emit("np.less", node.emit("np.subtract", 1, below), above)
    from_ends = node.emit("np.subtract", -128, below), node.emit("np.subtract", 127, above)
    zero = rounded(node, node.emit("np.where", nearer, *from_ends), I8)
    step = node.cast(step, F32)
    steps = node.emit("np.multiply", x, node.emit("np.reciprocal", step))
    return node.emit("nn.quantize", steps, 1, zero, rounding="away"), step, zero
