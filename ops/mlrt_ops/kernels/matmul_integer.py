"""Exact matmul and convolution of quantized integers, after subtracting their zero points.

NumPy multiplies integers with a plain loop, so the float kernels do the work. They make no rounding
error while every partial sum is an integer that the float dtype holds exactly. A sum that could
pass that bound is split along the reduction axis, and its parts are added as integers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import DTYPE, Attributes
from mlrt_ops.core.axis_maps import AxisMap, AxisMapRule, KernelUse
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.core.kernel import Example, Kernel, Tuned, define, example
from mlrt_ops.core.threads import Threads
from mlrt_ops.core.types import (
    TENSOR,
    RuleError,
    TensorType,
    Type,
    UnrankedType,
    dtype_of,
    is_tensor,
)
from mlrt_ops.core.work import Sweep, Work, traffic
from mlrt_ops.kernels.conv import CONV
from mlrt_ops.kernels.matmul import MATMUL, matmul_axis_map
from mlrt_ops.kernels.quantization import check_parameters, check_parameters_cached
from mlrt_ops.lowering.conv import conv_integer
from mlrt_ops.lowering.matmul import matmul_integer

_I32: DType = np.dtype(np.int32)
_MAX_EXACT_INTEGER = {F32: 2**24, F64: 2**53}  # Every integer up to this is exact.
_MIN_PART_LENGTH = 128  # With shorter parts, one pass in float64 is faster than float32.


@functools.cache
def _value_range(dtype: DType) -> int:
    low, high = dtypes.limits(dtype)
    return int(high - low)


@functools.cache
def _check_dtypes(x: DType, w: DType, x_zero: DType, w_zero: DType, dtype: DType) -> None:
    narrow = all(dtypes.is_integer(operand) and operand.itemsize <= 2 for operand in (x, w))
    if not narrow or x != x_zero or w != w_zero:
        raise RuleError(
            "needs integers of at most 16 bits, then a zero point of each one's type, "
            f"got {type_rules.format_dtypes([x, w, x_zero, w_zero])}"
        )
    if dtype not in (_I32, I64):
        raise RuleError(f"sums in i32 or i64, not {type_rules.format_dtypes([dtype])}")


def _subtract_zero_point(x: Array, zero_point: Array, dtype: DType) -> Array:
    result = np.asarray(x).astype(dtype)
    if zero_point.ndim:
        check_parameters_cached(x.shape, zero_point.shape)
        result -= zero_point.astype(dtype).reshape(zero_point.shape if x.ndim else ())
    elif offset := int(zero_point):
        result -= offset
    return result


def _slice_axis(x: Array, axis: int, part: slice) -> Array:
    return x if part == slice(None) else x[(*[slice(None)] * (axis % x.ndim), part)]


@attrs.frozen
class _IntegerKernel:
    """The rules and implementations of an integer kernel, in terms of its float counterpart."""

    float_kernel: Kernel
    x_axis: int  # The reduction axis of the left operand.
    # The reduction axes of the right operand, given its rank. The first one pairs with `x_axis`.
    reduction_axes: Callable[[int], tuple[int, ...]]

    def type_rule(self, operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        if not all(map(is_tensor, operands)):
            raise RuleError("its operands must be tensors")
        operand_dtypes = [dtype for dtype in map(dtype_of, operands) if dtype is not None]
        if len(operand_dtypes) < len(operands):
            return (TENSOR,)
        dtype, float_attributes = attributes["dtype"], _without_dtype(attributes)
        _check_dtypes(*operand_dtypes, dtype=dtype)
        for x, zero_point in zip(operands[:2], operands[2:], strict=True):
            if isinstance(x, TensorType) and isinstance(zero_point, TensorType):
                check_parameters(x.shape, zero_point.shape)
        float_operands = list(map(_as_float, operands[:2]))
        (result,) = self.float_kernel.type_rule(float_operands, float_attributes)
        if isinstance(result, TensorType):
            return (TensorType(dtype, result.shape),)
        return (UnrankedType(dtype),)

    def work(
        self, operands: Sequence[TensorType], result: TensorType, attributes: Attributes
    ) -> Work:
        x, w, y = (TensorType(F32, operand.shape) for operand in (*operands[:2], result))
        work = self.float_kernel.work([x, w], y, _without_dtype(attributes))
        slowdown = 1 if operands[0].dtype.itemsize == operands[1].dtype.itemsize == 1 else 2
        moved = dims.total([work.bytes, traffic(x, x, x, y, result)])
        return attrs.evolve(work, flops=work.flops * slowdown, bytes=moved)

    def split_reduction(
        self, w: Array, max_term: int, attributes: Attributes
    ) -> tuple[DType, list[slice]]:
        """A float dtype, and slices of the reduction axis whose sums are exact in that dtype.

        `max_term` bounds the magnitude of each product in the sum.
        """
        axes = self.reduction_axes(w.ndim) if w.ndim else ()
        reduction_size = math.prod(w.shape[axis] for axis in axes)
        if max_term * reduction_size <= _MAX_EXACT_INTEGER[F32]:
            return F32, [slice(None)]
        length = w.shape[axes[0]]
        if attributes.get("groups", 1) > 1:
            return F64, [slice(None)]
        slice_size = reduction_size // length  # Only the first reduction axis is split.
        fits_f32 = _MAX_EXACT_INTEGER[F32] // max_term >= max(_MIN_PART_LENGTH, slice_size)
        dtype = F32 if fits_f32 else F64
        max_length = max(1, _MAX_EXACT_INTEGER[dtype] // max_term // slice_size)
        step = ceil_div(length, ceil_div(length, max_length))  # Make the parts about equal.
        return dtype, [slice(start, start + step) for start in range(0, length, step)]

    def sum_parts(
        self,
        x: Array,
        w: Array,
        parts: Sequence[slice],
        multiply: Callable[[Array, Array], Any],
        dtype: DType,
    ) -> Any:
        """The sum, in `dtype`, of `multiply` on each of the `parts` of the reduction axis."""
        total = None
        if len(parts) == 1:
            parts = [slice(None)]
        elif not x.ndim or x.shape[self.x_axis] != w.shape[self.reduction_axes(w.ndim)[0]]:
            raise RuleError(f"cannot multiply shape {list(x.shape)} by {list(w.shape)}")
        for part in parts:
            sums = multiply(
                _slice_axis(x, self.x_axis, part),
                _slice_axis(w, self.reduction_axes(w.ndim)[0], part),
            )
            # Through int64, so that a sum too large for int32 wraps as integers do.
            sums = (sums if sums.dtype == F32 else sums.astype(I64)).astype(dtype, copy=False)
            total = sums if total is None else total + sums
        return total

    def run(self, x: Array, w: Array, x_zero: Array, w_zero: Array, **attributes: Any) -> Any:
        dtype = attributes.pop("dtype")
        _check_dtypes(x.dtype, w.dtype, x_zero.dtype, w_zero.dtype, dtype)
        float_dtype, parts = self.split_reduction(
            w, _value_range(x.dtype) * _value_range(w.dtype), attributes
        )
        multiply = functools.partial(self.float_kernel.run, **attributes)
        x = _subtract_zero_point(x, x_zero, float_dtype)
        w = _subtract_zero_point(w, w_zero, float_dtype)
        return self.sum_parts(x, w, parts, multiply, dtype)

    def tune(self, constants: Sequence[Array | None], dtype: DType, **attributes: Any) -> Tuned:
        _, w, _, w_zero = constants
        return _ThreadedRun(self, w is not None and w_zero is not None, dtype, attributes)


class _ThreadedRun:
    """Runs the float kernel on the intra-op pool, and converts constant weights only once."""

    def __init__(
        self,
        kernel: _IntegerKernel,
        has_constant_weights: bool,
        dtype: DType,
        attributes: Attributes,
    ) -> None:
        self._kernel, self._has_constant_weights = kernel, has_constant_weights
        self._dtype, self._attributes = dtype, attributes
        self._weights: dict[DType, tuple[Array, list[slice]]] = {}
        assert kernel.float_kernel.tune is not None
        self._tuned = kernel.float_kernel.tune([None, None], **attributes)

    def __call__(self, threads: Threads, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Any:
        _check_dtypes(x.dtype, w.dtype, x_zero.dtype, w_zero.dtype, self._dtype)
        if not (x.size and w.size and w.ndim):
            return None
        if not self._has_constant_weights:
            float_dtype, parts = self._kernel.split_reduction(
                w, _value_range(x.dtype) * _value_range(w.dtype), self._attributes
            )
            w = _subtract_zero_point(w, w_zero, float_dtype)
        else:
            if x.dtype not in self._weights:
                self._weights[x.dtype] = self._prepare_weights(_value_range(x.dtype), w, w_zero)
            w, parts = self._weights[x.dtype]
        x = _subtract_zero_point(x, x_zero, w.dtype)
        return self._kernel.sum_parts(
            x, w, parts, functools.partial(self._multiply, threads), self._dtype
        )

    def _prepare_weights(self, x_range: int, w: Array, zero: Array) -> tuple[Array, list[slice]]:
        """Constant weights as floats, and the split of the reduction axis that they need."""
        w = _subtract_zero_point(w, zero, F32)
        axes = self._kernel.reduction_axes(w.ndim)
        # The other operand lies in a range `x_range` wide that includes zero, so a partial sum is
        # bounded by the weights of one sign. Real weights stay far below the worst case.
        max_weight_sum = max(np.maximum(sign * w, 0).sum(axes, F64).max() for sign in (1, -1))
        float_dtype, parts = F32, [slice(None)]
        if x_range * max_weight_sum > _MAX_EXACT_INTEGER[F32]:
            float_dtype, parts = self._kernel.split_reduction(
                w, x_range * int(np.abs(w).max()), self._attributes
            )
        return w.astype(float_dtype, copy=False), parts

    def _multiply(self, threads: Threads, x: Array, w: Array) -> Any:
        result = self._tuned(threads, x, w)
        return self._kernel.float_kernel.run(x, w, **self._attributes) if result is None else result


def _without_dtype(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if name != "dtype"}


def _as_float(x: Type) -> Type:
    return TensorType(F32, x.shape) if isinstance(x, TensorType) else UnrankedType(F32)


def _matmul_axis_map(use: KernelUse) -> list[AxisMap]:
    """The axis maps of the operands, and of their zero points, which broadcast against them."""
    operand_maps = matmul_axis_map(use)
    zero_point_maps = [
        ([None] * zero_point.rank + operand_map)[len(operand_map) :]
        for operand_map, zero_point in zip(operand_maps, use.operands[2:], strict=True)
    ]
    return operand_maps + zero_point_maps


def _conv_axis_map(use: KernelUse) -> list[AxisMap]:
    """The axis maps, which keep only the batch axis of the input and of its zero point."""
    maps = use.unmapped(0)
    maps[0] = axis_maps.leading(use.first_operand_rank, 1)
    maps[2] = axis_maps.right_aligned(
        use.operands[2].rank, use.first_operand_rank, range(1, use.first_operand_rank)
    )
    return maps


def _define_integer_kernel(
    name: str,
    kernel: _IntegerKernel,
    *,
    axis_map: AxisMapRule,
    sweep: Sweep,
    lowering: Callable[..., Any],
    examples: Sequence[Example],
) -> Kernel:
    return define(
        name,
        kind=kernel.float_kernel.kind,
        run=kernel.run,
        type_rule=kernel.type_rule,
        arity=(4, 4),
        attributes={**kernel.float_kernel.attributes, "dtype": DTYPE(_I32)},
        work=kernel.work,
        sweep=sweep,
        lowering=lowering,
        tune=kernel.tune,
        axis_map=axis_map,
        examples=examples,
    )


def _bytes(*shape: int) -> Array:
    return (np.arange(math.prod(shape)) * 37).astype(np.uint8).reshape(shape)


_define_integer_kernel(
    "nn.matmul_integer",
    _IntegerKernel(MATMUL, -1, lambda rank: (max(0, rank - 2),)),
    axis_map=_matmul_axis_map,
    sweep=Sweep.INTEGER_MATMUL,
    lowering=matmul_integer,
    examples=[
        example(_bytes(2, 3), _bytes(3, 4), _bytes(2, 1), _bytes(4)),
        example(_bytes(5, 2, 3), _bytes(3), np.uint8(7), np.uint8(0), dtype=I64),
    ],
)
_define_integer_kernel(
    "nn.conv_integer",
    _IntegerKernel(CONV, 1, lambda rank: tuple(range(1, rank)) or (0,)),
    axis_map=_conv_axis_map,
    sweep=Sweep.INTEGER_CONV,
    lowering=conv_integer,
    examples=[
        example(
            _bytes(1, 4, 5), _bytes(2, 2, 3), np.uint8(9), _bytes(2, 1, 1), groups=2, pads=[1, 0]
        )
    ],
)
