"""Estimates each op's cost at compile time, with nominal sizes for dimensions that are unknown.

These costs decide how a function is split into streams. They err on the large side, because a
needless stream costs only microseconds: whether a stream gets a thread is decided again at run
time, from the real shapes.
"""

from __future__ import annotations

from collections.abc import Mapping

from mlrt.ir import control, device_ops
from mlrt.ir.graph import Function, Module, Op
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Sym
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import DISPATCH_NS, per_result

NOMINAL_ELEMENTS = 1 << 18  # Unknown sizes are chosen to give an input about this many.
NOMINAL_TRIPS = 64  # The trip count assumed for every loop.
_RECURSIVE_NS = 1_000_000  # Assumed for a recursive call, whose callee has no total yet.
_MAX_NS = 2**62  # Nested loops multiply, and a cost must still fit in 64 bits.
_MAX_SHAPE_ELEMENTS = 64  # An operand this small may be a shape, and says nothing of the result.


def estimate_costs(module: Module, measured: Mapping[Op, int] = {}) -> None:
    """Set `Op.cost` throughout `module`, in place. A cost in `measured` overrides the estimate."""
    function_costs: dict[str, int] = {}
    for function in module.bottom_up():
        _estimate_function(function, function_costs)
        for op in function.ops:
            op.cost = measured.get(op, op.cost)
        function_costs[function.name] = sum(op.cost for op in function.ops)


def _estimate_function(function: Function, function_costs: Mapping[str, int]) -> None:
    """Propagate nominal types through `function`, and set the cost of each op from them."""
    sizes: dict[str, int] = {}
    nominal_types = {
        value: _nominal_type(value.type, sizes, NOMINAL_ELEMENTS) for value in function.params
    }
    for op in function.ops:
        operands = [nominal_types[value] for value in op.operands]
        # A result of unknown size is taken to be as large as the largest operand.
        largest = max((dims.static_size(operand.shape) or 0 for operand in operands), default=0)
        elements = largest if largest > _MAX_SHAPE_ELEMENTS else NOMINAL_ELEMENTS
        for value in op.results:
            nominal_types[value] = _nominal_type(value.type, sizes, elements)
        if op.fixed_cost:
            continue
        kernel = op.definition
        if not isinstance(kernel, Kernel):
            op.cost = min(_MAX_NS, _control_cost(op, function_costs))
        elif kernel.cost is not None:
            op.cost = kernel.cost
        else:
            work_ps = _work_ps(op, kernel, operands, nominal_types[op.results[0]])
            op.cost = min(_MAX_NS, DISPATCH_NS + _nominal_size(work_ps, sizes) // 1000)


def _work_ps(op: Op, kernel: Kernel, operands: list[TensorType], result: TensorType) -> dims.Dim:
    """Return the picoseconds that the kernel's work rule predicts for these nominal types."""
    data_count = len(operands) - len(kernel.dynamic_names(len(operands), op.attributes))
    _, attributes = kernel.resolve(op.operand_types, op.attributes)
    try:
        return kernel.work(operands[:data_count], result, attributes).picoseconds
    except (ValueError, IndexError):  # Sizes that were guessed separately may not fit together.
        return per_result(1)(operands, result, attributes).picoseconds


def _control_cost(op: Op, function_costs: Mapping[str, int]) -> int:
    """Return the time that a control op takes in its own stream, including its callees."""
    if op.definition in (control.ASYNC, control.ASYNC_WHILE):
        return 1
    if op.definition in device_ops.ALL:  # They wait, for a time that nothing here can know.
        return 0
    callee_cost = max((function_costs.get(name, _RECURSIVE_NS) for name in op.callees()), default=0)
    return 1 + callee_cost * (
        NOMINAL_TRIPS if op.definition in (control.WHILE, control.MAP_FN) else 1
    )


def _nominal_type(type: types.Type, sizes: dict[str, int], elements: int) -> TensorType:
    """Return `type` with a number for every size.

    Symbols that are not yet in `sizes` are added to it, with equal sizes chosen so that the tensor
    has about `elements` elements. A value of unknown rank is taken to be a square matrix.
    """
    if not isinstance(type, TensorType):
        side = int(min(elements, NOMINAL_ELEMENTS) ** 0.5) if types.is_data(type) else 1
        return TensorType(types.dtype_of(type) or dtypes.F32, (side, side))
    if dims.static_size(type.shape) is not None:
        return type
    unsized = []
    for dim in type.shape:
        if isinstance(dim, Sym) and dim.name is not None and dim.name not in sizes:
            if dim.clamps is None:
                unsized.append(dim.name)
            else:  # The symbol is min(dim.clamps, a limit), so take its upper bound.
                sizes[dim.name] = _nominal_size(dim.clamps, sizes)
    sized_elements = dims.static_size(tuple(_nominal_size(dim, sizes) for dim in type.shape)) or 1
    for name in unsized:
        sizes[name] = max(1, round((elements / sized_elements) ** (1 / len(unsized))))
    shape, elements_left = [], types.MAX_ELEMENTS
    for dim in type.shape:
        shape.append(min(elements_left, _nominal_size(dim, sizes)))
        elements_left //= shape[-1] or 1
    return TensorType(type.dtype, tuple(shape))


def _nominal_size(dim: dims.Dim, sizes: Mapping[str, int]) -> int:
    """Evaluate `dim` with `sizes`, taking any other symbol to be 1."""
    size = dims.substitute(dim, sizes, default=1)
    return max(0, size) if isinstance(size, int) else 1
