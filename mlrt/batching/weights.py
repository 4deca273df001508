"""Surveys a function's constant weights, to tell whether its calls gain from sharing them."""

from __future__ import annotations

from typing import NamedTuple

from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt.plan.growth import find_appends
from mlrt.plan.thresholds import MIN_SHARED_TRIP_BYTES
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.einsum import EINSUM


class Weights(NamedTuple):
    """Bytes of the constants that a function's kernels multiply with."""

    total: int
    shareable: int  # Those of native matrix products, outside the loops that will be native.


def survey(module: Module, name: str) -> Weights:
    """Return the weights of the function `name` and of all that it calls."""
    by_function: dict[str, Weights] = {}
    growing = find_appends(module).bodies
    for function in module.bottom_up([name]):
        total, shareable = _own_weights(function)
        for op in function.ops:
            for callee in op.callees():
                weights = by_function.get(callee, Weights(0, 0))  # It is absent if recursive.
                is_light_loop = (
                    op.definition is control.WHILE and weights.total < MIN_SHARED_TRIP_BYTES
                )
                total += weights.total
                shareable += 0 if is_light_loop and callee not in growing else weights.shareable
        by_function[function.name] = Weights(total, shareable)
    return by_function[name]


def _own_weights(function: Function) -> Weights:
    # For each value that follows from constants alone, such as dequantized weights: their bytes.
    stored: dict[Value, int] = {}
    total = shareable = 0
    for op in function.ops:
        if (kernel := builtin_kernel(op)) is None:
            continue
        sizes = [
            x.constant.nbytes if x.constant is not None else stored.get(x) for x in op.operands
        ]
        known_bytes = sum(filter(None, sizes))
        if None not in sizes:
            stored.update(dict.fromkeys(op.results, known_bytes))
        elif kernel.kind in (KernelKind.CONTRACTION, KernelKind.WINDOW):
            total += known_bytes
            is_matmul = kernel.kind is KernelKind.CONTRACTION and kernel.lowering is not None
            # The rows that calls share are those of the left operand. An einsum may have none.
            has_rows = sizes[0] is None and kernel is not EINSUM
            if is_matmul and has_rows and _has_native_dtype(op):
                shareable += known_bytes
    return Weights(total, shareable)


def _has_native_dtype(product: Op) -> bool:
    """Whether native code has such a product: one of bytes, or of floats of up to 32 bits."""
    left, result = product.operands[0].type, product.results[0].type
    assert isinstance(left, TensorType) and isinstance(result, TensorType)
    if result.dtype.kind in "iu":
        return left.dtype.itemsize == 1
    return result.dtype.itemsize <= 4
