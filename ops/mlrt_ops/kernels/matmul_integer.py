"""Exact matrix products and convolutions of quantized integers, less their zero points.

NumPy multiplies integers with a plain loop, so the float kernels do the work. They make no
rounding error while every partial sum is a whole number that the float can hold, and a product
that could pass that bound is cut along the axis that it sums over.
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
from mlrt_ops.kernels.quantization import check_fit, fitted

_I32: DType = np.dtype(np.int32)
_WHOLE = {F32: 2**24, F64: 2**53}  # Every integer up to this is exact.
_SHORTEST_CUT = 128  # With fewer terms in each part, float64 is the faster way.


@functools.cache
def _span(dtype: DType) -> int:
    low, high = dtypes.limits(dtype)
    return int(high - low)


@functools.cache
def _check_dtypes(x: DType, w: DType, x_zero: DType, w_zero: DType, dtype: DType) -> None:
    narrow = all(dtypes.is_integer(each) and each.itemsize <= 2 for each in (x, w))
    if not narrow or x != x_zero or w != w_zero:
        raise RuleError(
            "needs integers of at most 16 bits, then a zero point of each one's type, "
            f"got {type_rules.listed([x, w, x_zero, w_zero])}"
        )
    if dtype not in (_I32, I64):
        raise RuleError(f"sums in i32 or i64, not {type_rules.listed([dtype])}")


def _centred(x: Array, zero_point: Array, dtype: DType) -> Array:
    result = np.asarray(x).astype(dtype)
    if zero_point.ndim:
        check_fit(x.shape, zero_point.shape)
        result -= zero_point.astype(dtype).reshape(zero_point.shape if x.ndim else ())
    elif offset := int(zero_point):
        result -= offset
    return result


def _along(x: Array, axis: int, part: slice) -> Array:
    return x if part == slice(None) else x[(*[slice(None)] * (axis % x.ndim), part)]


@attrs.frozen
class _Product:
    """An integer kernel, in terms of the float kernel that it shares its attributes with."""

    floats: Kernel
    x_axis: int  # The axis of the left operand that is summed over.
    summed: Callable[[int], tuple[int, ...]]  # Those of the right, given its rank: the same first.

    def rule(self, operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
        if not all(map(is_tensor, operands)):
            raise RuleError("its operands must be tensors")
        known = [dtype for dtype in map(dtype_of, operands) if dtype is not None]
        if len(known) < len(operands):
            return (TENSOR,)
        dtype, given = attributes["dtype"], _without_dtype(attributes)
        _check_dtypes(*known, dtype=dtype)
        for x, zero_point in zip(operands[:2], operands[2:], strict=True):
            if isinstance(x, TensorType) and isinstance(zero_point, TensorType):
                fitted(x.shape, zero_point.shape)
        (result,) = self.floats.type_rule(list(map(_as_float, operands[:2])), given)
        return (
            TensorType(dtype, result.shape)
            if isinstance(result, TensorType)
            else UnrankedType(dtype),
        )

    def work(self, operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
        x, w, y = (TensorType(F32, each.shape) for each in (*operands[:2], result))
        work = self.floats.work([x, w], y, _without_dtype(given))
        slowdown = 1 if operands[0].dtype.itemsize == operands[1].dtype.itemsize == 1 else 2
        moved = dims.total([work.bytes, traffic(x, x, x, y, result)])
        return attrs.evolve(work, flops=work.flops * slowdown, bytes=moved)

    def cuts(self, w: Array, reach: int, attributes: Attributes) -> tuple[DType, list[slice]]:
        """A float type, and parts of the sum that are exact in it, if no term exceeds `reach`."""
        axes = self.summed(w.ndim) if w.ndim else ()
        terms = math.prod(w.shape[axis] for axis in axes)
        if reach * terms <= _WHOLE[F32]:
            return F32, [slice(None)]
        length = w.shape[axes[0]]
        if attributes.get("groups", 1) > 1:
            return F64, [slice(None)]
        dtype = F32 if _WHOLE[F32] // reach >= max(_SHORTEST_CUT, terms // length) else F64
        count = -(-length // max(1, _WHOLE[dtype] // reach // (terms // length)))
        step = -(-length // count)
        return dtype, [slice(at, at + step) for at in range(0, length, step)]

    def add_up(
        self,
        x: Array,
        w: Array,
        parts: Sequence[slice],
        multiply: Callable[[Array, Array], Any],
        dtype: DType,
    ) -> Any:
        total = None
        if len(parts) == 1:
            parts = [slice(None)]
        elif not x.ndim or x.shape[self.x_axis] != w.shape[self.summed(w.ndim)[0]]:
            raise RuleError(f"cannot multiply shape {list(x.shape)} by {list(w.shape)}")
        for part in parts:
            sums = multiply(_along(x, self.x_axis, part), _along(w, self.summed(w.ndim)[0], part))
            # Through int64, so that a sum too large for int32 wraps as integers do.
            sums = (sums if sums.dtype == F32 else sums.astype(I64)).astype(dtype, copy=False)
            total = sums if total is None else total + sums
        return total

    def run(self, x: Array, w: Array, x_zero: Array, w_zero: Array, **attributes: Any) -> Any:
        dtype = attributes.pop("dtype")
        _check_dtypes(x.dtype, w.dtype, x_zero.dtype, w_zero.dtype, dtype)
        exact, parts = self.cuts(w, _span(x.dtype) * _span(w.dtype), attributes)
        multiply = functools.partial(self.floats.run, **attributes)
        x, w = _centred(x, x_zero, exact), _centred(w, w_zero, exact)
        return self.add_up(x, w, parts, multiply, dtype)

    def tune(self, constants: Sequence[Array | None], dtype: DType, **attributes: Any) -> Tuned:
        return _Tuned(
            self, constants[1] is not None and constants[3] is not None, dtype, attributes
        )


class _Tuned:
    """Uses the float kernel's tuned form, and converts constant weights only once."""

    def __init__(
        self, product: _Product, constant: bool, dtype: DType, attributes: Attributes
    ) -> None:
        self._product, self._constant = product, constant
        self._dtype, self._attributes = dtype, attributes
        self._prepared: dict[DType, tuple[Array, list[slice]]] = {}
        assert product.floats.tune is not None
        self._tuned = product.floats.tune([None, None], **attributes)

    def __call__(self, threads: Threads, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Any:
        _check_dtypes(x.dtype, w.dtype, x_zero.dtype, w_zero.dtype, self._dtype)
        if not (x.size and w.size and w.ndim):
            return None
        if not self._constant:
            exact, parts = self._product.cuts(w, _span(x.dtype) * _span(w.dtype), self._attributes)
            w = _centred(w, w_zero, exact)
        else:
            if x.dtype not in self._prepared:
                self._prepared[x.dtype] = self._prepare(_span(x.dtype), w, w_zero)
            w, parts = self._prepared[x.dtype]
        x = _centred(x, x_zero, w.dtype)
        return self._product.add_up(
            x, w, parts, functools.partial(self._multiply, threads), self._dtype
        )

    def _prepare(self, span: int, w: Array, zero: Array) -> tuple[Array, list[slice]]:
        w = _centred(w, zero, F32)
        axes = self._product.summed(w.ndim)
        # The other operand lies in a range of `span` that holds zero, so a partial sum is
        # bounded by the weights of one sign. Real weights stay far below the worst case.
        heaviest = max(np.maximum(sign * w, 0).sum(axes, F64).max() for sign in (1, -1))
        exact, parts = F32, [slice(None)]
        if span * heaviest > _WHOLE[F32]:
            exact, parts = self._product.cuts(w, span * int(np.abs(w).max()), self._attributes)
        return w.astype(exact, copy=False), parts

    def _multiply(self, threads: Threads, x: Array, w: Array) -> Any:
        result = self._tuned(threads, x, w)
        return self._product.floats.run(x, w, **self._attributes) if result is None else result


def _without_dtype(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if name != "dtype"}


def _as_float(x: Type) -> Type:
    return TensorType(F32, x.shape) if isinstance(x, TensorType) else UnrankedType(F32)


def _matmul_axis_map(use: KernelUse) -> list[AxisMap]:
    """Each zero point broadcasts against its operand, and so shares the end of that one's map."""
    operand_maps = matmul_axis_map(use)
    zero_point_maps = [
        ([None] * zero_point.rank + operand_map)[len(operand_map) :]
        for operand_map, zero_point in zip(operand_maps, use.operands[2:], strict=True)
    ]
    return operand_maps + zero_point_maps


def _conv_axis_map(use: KernelUse) -> list[AxisMap]:
    """Only the batch axis is mapped: that of the input, and of its zero point if it has one."""
    maps = use.unmapped(0)
    maps[0] = axis_maps.leading(use.rank, 1)
    maps[2] = axis_maps.right_aligned(use.operands[2].rank, use.rank, range(1, use.rank))
    return maps


def _define(
    name: str,
    product: _Product,
    *,
    axis_map: AxisMapRule,
    sweep: Sweep,
    examples: Sequence[Example],
) -> Kernel:
    return define(
        name,
        kind=product.floats.kind,
        run=product.run,
        type_rule=product.rule,
        arity=(4, 4),
        attributes={**product.floats.attributes, "dtype": DTYPE(_I32)},
        work=product.work,
        sweep=sweep,
        tune=product.tune,
        axis_map=axis_map,
        examples=examples,
    )


def _bytes(*shape: int) -> Array:
    return (np.arange(math.prod(shape)) * 37).astype(np.uint8).reshape(shape)


_define(
    "nn.matmul_integer",
    _Product(MATMUL, -1, lambda rank: (max(0, rank - 2),)),
    axis_map=_matmul_axis_map,
    sweep=Sweep.INTEGER_MATMUL,
    examples=[
        example(_bytes(2, 3), _bytes(3, 4), _bytes(2, 1), _bytes(4)),
        example(_bytes(5, 2, 3), _bytes(3), np.uint8(7), np.uint8(0), dtype=I64),
    ],
)
_define(
    "nn.conv_integer",
    _Product(CONV, 1, lambda rank: tuple(range(1, rank)) or (0,)),
    axis_map=_conv_axis_map,
    sweep=Sweep.INTEGER_CONV,
    examples=[
        example(
            _bytes(1, 4, 5), _bytes(2, 2, 3), np.uint8(9), _bytes(2, 1, 1), groups=2, pads=[1, 0]
        )
    ],
)
