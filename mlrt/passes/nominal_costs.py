"""Gives each op a cost, for nominal shapes.

These costs decide how a function is split into streams. They err on the large side, because a
needless stream costs microseconds: where each stream runs is decided again from the real shapes.
"""

from __future__ import annotations

from collections.abc import Mapping

from mlrt.ir import control
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Sym
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import DISPATCH_NS, per_result

NOMINAL_ELEMENTS = 1 << 18  # Unknown sizes are chosen to give an input about this many.
NOMINAL_TRIPS = 64
_RECURSIVE_NS = 1_000_000
_MAX_NS = 2**62


def estimate_costs(module: Module, measured: Mapping[Op, int] = {}) -> None:
    totals: dict[str, int] = {}
    for function in module.bottom_up():
        _estimate(function, totals)
        for op in function.ops:
            op.cost = measured.get(op, op.cost)
        totals[function.name] = sum(op.cost for op in function.ops)


def _estimate(function: Function, totals: Mapping[str, int]) -> None:
    sizes: dict[str, int] = {}
    nominal: dict[Value, TensorType] = {}
    for value in function.params:
        nominal[value] = _nominal(value.type, sizes, NOMINAL_ELEMENTS)
    for op in function.ops:
        operands = [nominal[value] for value in op.operands]
        # A result of unknown size is taken to be as large as the largest tensor that went in.
        elements = max((dims.static_size(x.shape) or 0 for x in operands), default=0)
        for value in op.results:
            nominal[value] = _nominal(
                value.type, sizes, elements if elements > 64 else NOMINAL_ELEMENTS
            )
        if op.fixed_cost:
            continue
        kernel = op.definition
        if not isinstance(kernel, Kernel):
            op.cost = min(_MAX_NS, _control_cost(op, totals))
        elif kernel.cost is not None:
            op.cost = kernel.cost
        else:
            data = len(operands) - len(kernel.dynamic_names(len(operands), op.attributes))
            attributes = kernel.resolve(op.operand_types, op.attributes)[1]
            try:
                work = kernel.work(operands[:data], nominal[op.results[0]], attributes).picoseconds
            except (ValueError, IndexError):  # Sizes that were guessed apart may not fit together.
                work = per_result(1)(operands, nominal[op.results[0]], attributes).picoseconds
            op.cost = min(_MAX_NS, DISPATCH_NS + _size(work, sizes) // 1000)


def _control_cost(op: Op, totals: Mapping[str, int]) -> int:
    """What the op's own stream spends in it."""
    if op.definition in (control.ASYNC, control.ASYNC_WHILE):
        return 1
    body = max((totals.get(name, _RECURSIVE_NS) for name in op.callees()), default=0)
    return 1 + body * (NOMINAL_TRIPS if op.definition in (control.WHILE, control.MAP_FN) else 1)


def _nominal(type: types.Type, sizes: dict[str, int], elements: int) -> TensorType:
    """`type` with every size fixed. Symbols not yet in `sizes` share out `elements`."""
    if not isinstance(type, TensorType):
        side = int(min(elements, NOMINAL_ELEMENTS) ** 0.5) if types.is_data(type) else 1
        return TensorType(types.dtype_of(type) or dtypes.F32, (side, side))
    if dims.static_size(type.shape) is not None:
        return type
    fresh = []
    for dim in type.shape:
        if isinstance(dim, Sym) and dim.name is not None and dim.name not in sizes:
            if dim.clamps is None:
                fresh.append(dim.name)
            else:
                sizes[dim.name] = _size(dim.clamps, sizes)
    known = dims.static_size(tuple(_size(dim, sizes) for dim in type.shape)) or 1
    for name in fresh:
        sizes[name] = max(1, round((elements / known) ** (1 / len(fresh))))
    shape, room = [], types.MAX_ELEMENTS
    for dim in type.shape:
        shape.append(min(room, _size(dim, sizes)))
        room //= shape[-1] or 1
    return TensorType(type.dtype, tuple(shape))


def _size(dim: dims.Dim, sizes: Mapping[str, int]) -> int:
    size = dims.substitute(dim, sizes, default=1)
    return max(0, size) if isinstance(size, int) else 1
