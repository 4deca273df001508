"""The lowering rule for `nn.dequantize`, where plain broadcasting of bytes does not express it."""

from __future__ import annotations

import functools

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, I32
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import pin, same
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View

_U8 = np.dtype(np.uint8)


def _real(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return (x.cast(I32) - zero_point.cast(I32)).cast(F32) * scale


def _real_of_fields(x: Expr, scale: Expr, zero_point: Expr, mask: int, sign: int) -> Expr:
    """Dequantizes integers that are stored in the low bits of bytes, such as int4.

    Flipping the sign bit of both operands makes them unsigned, and keeps their difference.
    """
    x, zero_point = (field.apply("and", mask).apply("xor", sign) for field in (x, zero_point))
    return _real(x, scale, zero_point)


# By dtype. These are made once, because expressions are cached by their functions' identity.
_OF_FIELDS = {
    dtypes.BY_NAME[f"{kind}{bits}"]: functools.partial(
        _real_of_fields, mask=(1 << bits) - 1, sign=(kind == "i") << (bits - 1)
    )
    for kind in ("i", "ui")
    for bits in (2, 4)
}


def dequantize(
    emitter: Emitter,
    shape: Sizes,
    x: View,
    scale: View,
    zero_point: View,
    axis: int | None,
    block_size: int | None,
) -> View:
    if scale.dtype != F32 or not dtypes.is_integer(x.dtype) or x.dtype.itemsize > 2:
        raise Unsupported(f"native code does not dequantize {x.dtype} to {scale.dtype} this way")
    function = _OF_FIELDS.get(x.dtype) or _real
    if x.dtype in _OF_FIELDS:
        x, zero_point = x.reinterpret(_U8), zero_point.reinterpret(_U8)
    result = View.new(F32, shape, x.order)
    parameters = [p.as_strided((), ()) if same(p.size, 1) else p for p in (scale, zero_point)]
    if axis is None or not any(p.shape for p in parameters):
        return emitter.elementwise_into(function, result, x, *parameters)
    axis %= len(shape)
    if block_size is None:
        parameters = [_with_axes_of_one(p, 1, len(shape) - axis - 1) for p in parameters]
        return emitter.elementwise_into(function, result, x, *parameters)
    whole, rest = divmod(pin(shape[axis]), block_size)
    for first, count, size in ((0, whole, block_size), (whole, 1, rest)):
        if count and size:
            target, part = (_blocks(v, axis, first * block_size, count, size) for v in (result, x))
            of_blocks = [_blocks(p, axis, first, count, 1) if p.shape else p for p in parameters]
            emitter.elementwise_into(function, target, part, *of_blocks)
    return result


def _with_axes_of_one(x: View, position: int, count: int) -> View:
    shape, strides = list(x.shape), list(x.strides)
    shape[position:position], strides[position:position] = [1] * count, [0] * count
    return x.as_strided(shape, strides)


def _blocks(x: View, axis: int, start: int, count: int, size: int) -> View:
    """Part of `axis`, from `start` on, split into (count, size)."""
    shape, strides, stride = list(x.shape), list(x.strides), x.strides[axis]
    shape[axis : axis + 1], strides[axis : axis + 1] = (count, size), (size * stride, stride)
    return x.as_strided(shape, strides, start * stride)
