"""Elementwise operators that take more than one kernel."""

from __future__ import annotations

import functools

import numpy as np

from mlrt.frontends.emitter import (
    I32,
    Emitter,
    dtype,
    rank,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, DType


def rsqrt(node: Emitter, x: Value) -> Value:
    return node.elementwise("np.reciprocal", node.elementwise("np.sqrt", x))


def squared_difference(node: Emitter, a: Value, b: Value) -> Value:
    return node.elementwise("np.square", node.elementwise("np.subtract", a, b))


def add_n(node: Emitter, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(node.elementwise, "np.add"), others, first)


def floor_division(node: Emitter, a: Value, b: Value, wants_quotient: bool) -> Value:
    """The quotient rounded down, or else its remainder."""
    if not dtypes.is_integer(dtype(a)) or (b.constant is not None and b.constant.all()):
        return node.elementwise("np.floor_divide" if wants_quotient else "np.remainder", a, b)
    # NumPy gives 0 for an integer divisor of 0, which must be an error. So the result is built from
    # `nn.divide`, which fails on 0 but rounds towards zero.
    truncated = node.elementwise("nn.divide", a, b)
    was_rounded_up = node.elementwise(
        "np.not_equal", node.elementwise("np.fmod", a, b), node.elementwise("np.remainder", a, b)
    )
    quotient = node.elementwise("np.subtract", truncated, node.cast(was_rounded_up, dtype(a)))
    return (
        quotient
        if wants_quotient
        else node.elementwise("np.subtract", a, node.elementwise("np.multiply", quotient, b))
    )


def right_shift(node: Emitter, x: Value, bits: Value) -> Value:
    return node.elementwise(
        "np.right_shift", x, node.elementwise("np.clip", bits, 0, dtype(x).itemsize * 8 - 1)
    )


def bitcast(node: Emitter, x: Value, *, type: DType) -> Value:
    """Reinterpret bits. Narrower elements add a last axis, and wider ones remove it."""
    old_size, new_size = dtype(x).itemsize, type.itemsize
    x = node.emit("np.expand_dims", x, axis=-1) if new_size < old_size else x
    x = node.emit("np.view", x, dtype=type)
    return node.emit("np.squeeze", x, axis=-1) if new_size > old_size else x


def select_rows(node: Emitter, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Like `select`, except that a vector of conditions chooses whole rows."""
    if rank(condition) == 1 < rank(if_true):
        condition = node.emit("np.expand_dims", condition, axis=list(range(1, rank(if_true))))
    return select(node, condition, if_true, if_false)


def select(node: Emitter, condition: Value, if_true: Value, if_false: Value) -> Value:
    return node.elementwise("np.where", condition, if_true, if_false)


def bucketize(node: Emitter, x: Value, *, boundaries: list[float]) -> Value:
    return node.cast(node.emit("np.searchsorted", np.array(boundaries, F32), x, side="right"), I32)
