"""Conversions between real numbers and quantized ones: real = scale * (q - zero_point).

A scale or a zero point of one element serves the whole tensor. With `axis` it is a vector along
that axis, or, with `block_size` too, has the tensor's shape but for one entry a block. With
neither it broadcasts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, INTS, Attributes, at_least, one_of
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Dim, Shape, ceil_div
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.core.gradient_rule import NotDifferentiable
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_operand, per_result
from mlrt_ops.lowering import reduction as lowering
from mlrt_ops.lowering.quantization import dequantize as dequantize_rule

_I32: DType = np.dtype(np.int32)
_LAYOUT = {"axis": INT(None), "block_size": at_least(1, default=None)}
_BYTES = np.array([[-128, -3, 0], [1, 90, 127]], np.int8)


def _parameter_shape(
    x: Shape, parameter: Shape, axis: int | None, block_size: int | None
) -> list[Dim]:
    """The shape that a scale or a zero point of more than one element must have."""
    if axis is None:
        pairs = zip(reversed(parameter), reversed(x), strict=False)
        return [1 if size == 1 else x_size for size, x_size in pairs][::-1]
    size = x[type_rules.normalize_axis(axis, len(x))]
    if block_size is None:
        return [size]
    shape = list(x)
    shape[axis] = ceil_div(size, block_size) if isinstance(size, int) else dims.UNKNOWN
    return shape


def check_parameters(
    x: Shape, *parameters: Shape, axis: int | None = None, block_size: int | None = None, **_: Any
) -> Shape:
    """Raise `RuleError` unless each scale or zero point in `parameters` fits `x`. Returns `x`."""
    for parameter in parameters:
        if len(parameter) <= 1 and not any(dims.differ(size, 1) for size in parameter):
            continue
        expected = _parameter_shape(x, parameter, axis, block_size)
        if len(parameter) != len(expected) or any(map(dims.differ, parameter, expected)):
            raise RuleError(
                f"a scale or zero point of shape {list(parameter)} does not fit shape {list(x)}: "
                f"it needs one element, or shape {expected}"
            )
    return x


# On small tensors, checking again at every call would take longer than the arithmetic.
_cached = functools.lru_cache(256)
check_parameters_cached = _cached(check_parameters)


def _broadcastable(
    x: Array, parameter: Array, axis: int | None, block_size: int | None = None
) -> Array:
    """Check the shape of `parameter` against that of `x`, and return it `aligned`."""
    if parameter.ndim == 0:
        return parameter
    check_parameters_cached(x.shape, parameter.shape, axis=axis, block_size=block_size)
    return aligned(x, parameter, axis, block_size)


def aligned(x: Array, parameter: Array, axis: int | None, block_size: int | None) -> Array:
    """Return a valid scale or zero point in a shape that broadcasts to `x`, in NumPy or JAX."""
    if parameter.size == 1:
        return parameter.reshape(())
    if axis is None:
        return parameter
    if block_size is None:
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return parameter.take(np.arange(x.shape[axis]) // block_size, axis)


def _require_broadcast(x: Expr, *parameters: Expr, axis: int | None, block_size: Any) -> None:
    """Raise `Unsupported` unless plain broadcasting lines the parameters up with `x`."""
    if axis is not None and any(parameter.rank for parameter in parameters):
        if block_size is not None:
            raise Unsupported("blocked quantization has no native form")
        x.require_last_axis(axis)


def _is_real(dtype: DType) -> bool:
    return dtypes.is_integer(dtype) or dtypes.is_float(dtype)


@functools.cache
def _just_under_half(dtype: DType) -> Any:
    """The largest number below 0.5. Rounding by adding 0.5 would carry that number up to 1."""
    return np.nextafter(dtype.type(0.5), dtype.type(0))


def round_away(x: Array | np.floating[Any]) -> Any:
    """Round to the nearest integer, and ties away from zero, as C's `round` does."""
    return np.trunc(x + np.copysign(_just_under_half(x.dtype), x))


def _quantized_dtype(x: DType, scale: DType, zero_point: DType, **attributes: Any) -> DType:
    type_rules.require_one_float(x, scale)
    if not _is_real(zero_point) or zero_point.itemsize > 4:
        raise RuleError(f"cannot quantize to {type_rules.format_dtypes([zero_point])}")
    return zero_point


@_cached
def _quantized_range(x: DType, scale: DType, zero_point: DType) -> tuple[DType, Any, Any, bool]:
    """A float dtype that holds the quantized values, their limits, and if they are integers."""
    dtype = _quantized_dtype(x, scale, zero_point)
    exact_dtype = F64 if dtype.itemsize > 2 or x == F64 else F32
    low, high = (np.array(limit, exact_dtype) for limit in dtypes.limits(dtype))
    return exact_dtype, low, high, dtypes.is_integer(dtype)


def _quantize(
    x: Array, scale: Array, zero_point: Array, rounding: str, saturate: bool, **layout: Any
) -> Any:
    """Compute `round(x / scale) + zero_point`, clamped to the zero point's dtype."""
    exact_dtype, low, high, is_integer = _quantized_range(
        x.dtype, scale.dtype, dtype := zero_point.dtype
    )
    steps = dtypes.widen(x / _broadcastable(x, scale, **layout))
    offset = _broadcastable(x, zero_point, **layout).astype(exact_dtype)
    if not is_integer:
        steps = steps - (0 - offset)  # Unlike adding 0, this keeps the sign of a zero.
        return (np.clip(steps, low, high) if saturate else steps).astype(dtype)
    steps = (np.rint if rounding == "even" else round_away)(steps) + offset
    return np.minimum(np.fmax(steps, low), high).astype(dtype)


def _quantize_expr(
    x: Expr, scale: Expr, zero_point: Expr, rounding: str, saturate: bool, **layout: Any
) -> Expr:
    _require_broadcast(x, scale, zero_point, **layout)
    dtype = zero_point.dtype
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise Unsupported(f"native code does not quantize to {dtype}")
    steps: Expr = x if scale.bounds == (1, 1) else x / scale
    if rounding == "away":
        steps = (steps + steps.like(_just_under_half(x.dtype)).apply("copysign", steps)).apply(
            "trunc"
        )
    low, high = (steps.like(limit) - zero_point.cast(x.dtype) for limit in dtypes.limits(dtype))
    steps = (steps > low).where(steps, low)
    steps = (steps < high).where(steps, high)
    # Adding this bias rounds to even, and leaves the integer in the low bits.
    bias, bits = (3 * 2.0**22, _I32) if x.dtype == F32 else (3 * 2.0**51, I64)
    biased: Expr = steps + bias
    return (biased.reinterpret(bits) + zero_point.cast(bits)).cast(dtype)


def _conversion_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    """The cost rule of a conversion. Dtypes that NumPy lacks go one slow element at a time."""
    native = all(x.dtype.kind in "iu" or x.dtype in (F32, F64) for x in operands)
    return per_result(3 if native else 40)(operands, result, attributes)


def _conversion_axis_map(use: KernelUse) -> list[AxisMap]:
    """Axes stay in place, and vector parameters map to `axis`. Blocks leave `axis` unmapped."""
    if use.attributes["axis"] is None:
        return axis_maps.elementwise(use)
    if use.attributes["block_size"] is not None:
        return [
            axis_maps.right_aligned(x.rank, use.first_operand_rank, use.axes())
            for x in use.operands
        ]
    vector_map: AxisMap = [*use.axes()]
    parameter_maps = [vector_map if parameter.rank else [] for parameter in use.operands[1:]]
    return [list(range(use.first_operand_rank)), *parameter_maps]


_NO_GRADIENT = NotDifferentiable("quantized numbers move in steps; differentiate the float model")

define(
    "nn.quantize",
    kind=KernelKind.ELEMENTWISE,
    run=_quantize,
    type_rule=tensor_rule(check_parameters, _quantized_dtype),
    arity=(3, 3),
    attributes={**_LAYOUT, "rounding": one_of("even", "away"), "saturate": BOOL(True)},
    work=_conversion_work,
    scalar_expr=_quantize_expr,
    axis_map=_conversion_axis_map,
    gradient=_NO_GRADIENT,
    examples=[
        example((2, 3), np.float32(0.01), np.uint8(100)),
        example((2, 3), (2,), np.array([1, -2], np.int16), axis=0, rounding="away"),
        example((2, 5), (2, 3), np.zeros((), dtypes.BY_NAME["i4"]), axis=1, block_size=2),
    ],
)


@_cached
def _dequantized_dtype(x: DType, scale: DType, zero_point: DType, **attributes: Any) -> DType:
    if x != zero_point or not _is_real(x):
        raise RuleError(
            "needs numbers and zero points of one type, "
            f"got {type_rules.format_dtypes([x, zero_point])}"
        )
    return type_rules.require_one_float(scale)


def _dequantize(x: Array, scale: Array, zero_point: Array, **layout: Any) -> Any:
    dtype = _dequantized_dtype(x.dtype, scale.dtype, zero_point.dtype)
    exact_dtype = F64 if x.dtype.itemsize > 2 else F32
    steps = x.astype(exact_dtype) - _broadcastable(x, zero_point, **layout).astype(exact_dtype)
    wide = _broadcastable(x, dtypes.widen(scale), **layout)
    return (steps.astype(wide.dtype, copy=False) * wide).astype(dtype, copy=False)


def _dequantize_expr(x: Expr, scale: Expr, zero_point: Expr, **layout: Any) -> Expr:
    _require_broadcast(x, scale, zero_point, **layout)
    exact_dtype = F64 if x.dtype.itemsize > 2 else F32
    return (x.cast(exact_dtype) - zero_point.cast(exact_dtype)).cast(scale.dtype) * scale


define(
    "nn.dequantize",
    kind=KernelKind.ELEMENTWISE,
    run=_dequantize,
    type_rule=tensor_rule(check_parameters, _dequantized_dtype),
    arity=(3, 3),
    attributes=_LAYOUT,
    work=_conversion_work,
    scalar_expr=_dequantize_expr,
    lowering=dequantize_rule,
    widens_float16=True,
    axis_map=_conversion_axis_map,
    gradient=_NO_GRADIENT,
    examples=[
        example(_BYTES, np.float32(0.5), np.int8(3)),
        example(_BYTES, (2, 2), np.int8(0), axis=-1, block_size=2),
    ],
)


def _range_dtype(x: DType, low: DType, high: DType, **attributes: Any) -> DType:
    if not dtypes.is_integer(x):
        raise RuleError(f"needs integers, got {type_rules.format_dtypes([x])}")
    return type_rules.require_one_float(low, high)


def _dequantize_range(
    x: Array, low: Array, high: Array, mode: str, narrow_range: bool, axis: int | None
) -> Any:
    """TensorFlow's Dequantize, which takes the real range in place of a scale and a zero point."""
    dtype = _range_dtype(x.dtype, low.dtype, high.dtype)
    lowest, highest = dtypes.limits(x.dtype)
    low, high = (_broadcastable(x, bound, axis).astype(F64) for bound in (low, high))
    if mode == "scaled":
        step = (
            np.maximum(low / (lowest + narrow_range), high / highest) if lowest else high / highest
        )
        return (x.astype(F64) * step).astype(dtype)
    step = (high - low) / (highest - lowest)
    if mode == "min_first":
        # In float32, as TensorFlow does: a symmetric range puts this quotient on a tie.
        narrow = step.astype(F32)
        low = np.where(narrow == 0, low, round_away(low.astype(F32) / narrow) * narrow)
    return (low + (x.astype(F64) - lowest) * step).astype(dtype)


define(
    "nn.dequantize_range",
    kind=KernelKind.ELEMENTWISE,
    run=_dequantize_range,
    type_rule=tensor_rule(check_parameters, _range_dtype),
    arity=(3, 3),
    attributes={
        "mode": one_of("min_combined", "min_first", "scaled"),
        "narrow_range": BOOL(False),
        "axis": INT(None),
    },
    work=per_result(20),
    gradient=_NO_GRADIENT,
    examples=[
        example(_BYTES, np.float32(-1), np.float32(2), mode="min_first"),
        example(_BYTES, (2,), (2,), mode="scaled", axis=0),
    ],
)


def _extent_shape(x: Shape, axis: tuple[int, ...] | None) -> Shape:
    if axis is None:
        return (2,)
    axes = type_rules.normalize_axes(axis, len(x)) or ()
    return (2, *(1 if index in axes else size for index, size in enumerate(x)))


def _extent(x: Array, axis: tuple[int, ...] | None) -> Array:
    """The least and the greatest of `x` and zero: the range that dynamic quantization covers."""
    keepdims: Any = axis is not None
    ends = [end.reduce(x, axis, keepdims=keepdims, initial=0) for end in (np.minimum, np.maximum)]
    return np.array(ends, type_rules.require_one_float(x.dtype))


def _extent_axis_map(use: KernelUse) -> list[AxisMap]:
    """The axes that are not reduced follow the one that holds the two ends."""
    reduced = use.axes()
    return [[None if axis in reduced else axis + 1 for axis in range(use.first_operand_rank)]]


EXTENT = define(
    "nn.extent",
    kind=KernelKind.REDUCTION,
    run=_extent,
    type_rule=tensor_rule(_extent_shape, type_rules.require_one_float),
    attributes={"axis": INTS(None)},
    work=per_operand(2),
    axis_map=_extent_axis_map,
    lowering=lowering.extent,
    gradient=_NO_GRADIENT,
    examples=[example((2, 0)), example((2, 3, 4), axis=[1, -1])],
)


@_cached
def _fixed_dtype(*operands: DType, rounding: str) -> DType:
    if any(dtype.kind != "i" for dtype in operands):
        raise RuleError(f"needs signed integers, got {type_rules.format_dtypes(operands)}")
    return _I32


def multiply_fixed(x: Array, multiplier: Array, shift: Array, rounding: str) -> Any:
    """`x * multiplier / 2**shift` in integers, for shifts from 0 to 62.

    Rounded "once", ties go up. Rounded "twice", as gemmlowp does, ties go up after the
    first 31 bits of the shift, and away from zero after the rest.
    """
    _fixed_dtype(x.dtype, multiplier.dtype, shift.dtype, rounding=rounding)
    # A scalar shift is handled as a Python number, which is many times quicker.
    minimum: Any = np.minimum if shift.ndim else min
    bits = minimum(np.maximum(shift, 0, dtype=I64) if shift.ndim else max(int(shift), 0), 62)
    first = bits if rounding == "once" else minimum(bits, 31)
    value = (np.multiply(x, multiplier, dtype=I64) + (1 << first >> 1)) >> first
    if rounding == "twice":
        second = bits - first
        value = (value + (1 << second >> 1) + (value >> 63) * (second > 0)) >> second
    return value.astype(_I32)


def _fixed_expr(x: Expr, multiplier: Expr, shift: Expr, rounding: str) -> Expr:
    """The scalar expression of `multiply_fixed`."""

    def half(bits: Expr) -> Expr:
        return bits.like(1).apply("shl", bits).apply("shr", 1)

    narrow = max(x.dtype.itemsize, multiplier.dtype.itemsize) <= 4
    if (
        rounding == "twice"
        and narrow
        and multiplier.bounds
        and shift.bounds in ((31, 62), (32, 62))
    ):
        # The usual case. After the first rounding it fits in 32 bits, which are far quicker.
        high = x.cast(_I32).apply("mul_q31", multiplier.cast(_I32))
        if shift.bounds == (32, 62):
            halves = (high + high.apply("shr", 31)).apply("shr", shift.cast(_I32) - 32)
            return (halves + 1).apply("shr", 1)
        bits = shift.cast(_I32) - 31
        mask = bits.like(1).apply("shl", bits) - 1
        threshold = mask.apply("shr", 1) - high.apply("shr", 31)
        return high.apply("shr", bits) + (high.apply("and", mask) > threshold).cast(_I32)
    shift = shift.cast(I64).maximum(0).minimum(62)
    first = shift if rounding == "once" else shift.minimum(31)
    value = (x.cast(I64) * multiplier.cast(I64) + half(first)).apply("shr", first)
    if rounding == "twice":
        second = shift - first
        below = (value < 0).apply("and", second > 0).cast(I64)
        value = (value + half(second) - below).apply("shr", second)
    return value.cast(_I32)


define(
    "nn.multiply_fixed",
    kind=KernelKind.ELEMENTWISE,
    run=multiply_fixed,
    type_rule=tensor_rule(type_rules.broadcast, _fixed_dtype),
    arity=(3, 3),
    attributes={"rounding": one_of("once", "twice")},
    work=per_result(10),
    scalar_expr=_fixed_expr,
    axis_map=axis_maps.elementwise,
    examples=[
        example(_BYTES, np.int32(3), np.int32(1)),
        example(_BYTES, np.int32(2**30), np.array([30, 31, 33]), rounding="twice"),
    ],
)
