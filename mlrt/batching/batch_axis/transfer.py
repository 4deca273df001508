"""Transfer functions: the state of a built-in kernel's result, from the states of its operands.

The functions read only the kernel's definition. A kernel that has no `axis_map` is refused.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt.batching.batch_axis import row_indices
from mlrt.batching.batch_axis.list_transfer import list_result_state
from mlrt.batching.batch_axis.states import (
    ACROSS_ROWS,
    ALL_ROWS,
    BATCH_SIZE,
    EMPTY_LIST,
    INVARIANT,
    NO_RULE,
    SIZES,
    USES_BATCH_SIZE,
    USES_ROW_INDEX,
    Batched,
    RowIndices,
    RowsMayMix,
    State,
    depends_on_batch_size,
    size_per_row,
)
from mlrt.ir.graph import Op
from mlrt_ops.core import dims
from mlrt_ops.core.axis_maps import KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.checks import ENSURE
from mlrt_ops.kernels.lists import NEW_LIST
from mlrt_ops.kernels.quantization import EXTENT
from mlrt_ops.kernels.reduction import ALL

_UNRANKED = "has a tensor whose number of dimensions is not known"


def result_state(op: Op, kernel: Kernel, states: Sequence[State]) -> State:
    """Return the state of the result of `op`, whose operands have `states`, none of them `Mixed`.

    Raises `RowsMayMix` unless the rows provably stay independent.
    """
    if kernel is EXTENT and isinstance(states[0], Batched):
        raise RowsMayMix("finds one range for a whole batch, as dynamic quantization does")
    if kernel.kind is KernelKind.RANDOM:
        raise RowsMayMix("draws numbers for a whole batch")
    if kernel is NEW_LIST and not states:
        return EMPTY_LIST
    if all(state in (INVARIANT, EMPTY_LIST) for state in states):
        return INVARIANT
    if kernel.kind is KernelKind.CHECK:
        return _check_state(kernel, states)
    if kernel.kind is KernelKind.LIST:
        return list_result_state(op, kernel, states)
    result = op.results[0].type
    if not isinstance(result, TensorType):
        raise RowsMayMix(_UNRANKED)
    if result.values is not None and UNKNOWN not in result.values:
        return SIZES if any(map(depends_on_batch_size, result.values)) else INVARIANT
    if row_indices.arange_length(op) == BATCH_SIZE:
        return RowIndices(Batched(0))
    use = _kernel_use(op, kernel, result, states)
    return _tensor_state(op, kernel, use, states[: len(use.operands)])


def _check_state(kernel: Kernel, states: Sequence[State]) -> State:
    """Return the state of the result of an assertion kernel, whose last operand is its condition.

    A check may fail a whole batch because of one row, since each request then runs again alone.
    """
    condition = states[-1]
    if not (isinstance(condition, Batched) or condition in (INVARIANT, ALL_ROWS)):
        raise RowsMayMix(USES_BATCH_SIZE)
    return states[0] if kernel is ENSURE else INVARIANT


def _kernel_use(op: Op, kernel: Kernel, result: TensorType, states: Sequence[State]) -> KernelUse:
    """Resolve the op's attributes, which may depend on the batch only through its size."""
    data, attributes = kernel.resolve(op.operand_types, op.attributes)
    tensors = [x for x in data if isinstance(x, TensorType)]
    if len(tensors) < len(data):
        raise RowsMayMix(_UNRANKED)
    if any(state not in (INVARIANT, SIZES) for state in states[len(data) :]):
        raise RowsMayMix("takes its sizes from the rows' values")
    for name, value in attributes.items():
        has_batch_size = isinstance(value, tuple) and any(map(depends_on_batch_size, value))
        if has_batch_size and name != kernel.size_attribute:
            raise RowsMayMix(USES_BATCH_SIZE)
    return KernelUse(tensors, attributes, result, [value.constant for value in op.operands])


def _tensor_state(op: Op, kernel: Kernel, use: KernelUse, states: Sequence[State]) -> State:
    """Return the state of a tensor result, from the states of the data operands."""
    if SIZES in states:
        raise RowsMayMix(USES_BATCH_SIZE)
    if ALL_ROWS in states:
        raise RowsMayMix(ACROSS_ROWS)
    if kernel is ALL and isinstance(states[0], Batched) and not use.result.rank:
        return ALL_ROWS
    if not any(isinstance(state, RowIndices) for state in states):
        return _result_axis(kernel, use, states)
    axes = [state.batched if isinstance(state, RowIndices) else state for state in states]
    if indices := row_indices.derived_indices(op, kernel, states):
        return attrs.evolve(indices, batched=_result_axis(kernel, use, axes))
    return _result_axis(kernel, row_indices.as_gather_of_own_rows(kernel, use, states), axes)


def _result_axis(kernel: Kernel, use: KernelUse, states: Sequence[State]) -> Batched:
    """Return the result's batch axis. No other axis of the result may depend on the batch size."""
    x, result = use.operands[0].shape, use.result.shape
    if kernel.replicates and states[0] is INVARIANT:
        batched = _axis_after_replication(x, result)
    elif kernel.reshapes and isinstance(states[0], Batched):
        batched = _axis_after_reshape(x, states[0], result)
    else:
        batched = _axis_from_axis_map(kernel, use, states)
    # Inference may have lost a size that carries the batch size, so check the attribute too.
    for axis, size in [*enumerate(result), *_requested_sizes(kernel, use)]:
        if depends_on_batch_size(size) and axis != batched.axis:
            raise RowsMayMix(USES_BATCH_SIZE)
    return batched


def _requested_sizes(kernel: Kernel, use: KernelUse) -> list[tuple[int, Dim]]:
    """Return (result axis, size) for the sizes in the op's attribute that use the batch size."""
    if kernel.size_attribute is None:
        return []
    sizes, rank = use.attributes[kernel.size_attribute], use.result.rank
    if "axes" not in use.attributes:
        axes = range(rank - len(sizes), rank)
    else:
        axes = use.attributes["axes"] or range(len(sizes))
    return [
        (axis % rank, size)
        for axis, size in zip(axes, sizes, strict=True)
        if depends_on_batch_size(size)
    ]


def _axis_after_replication(x: Shape, result: Shape) -> Batched:
    """Return the axis along which an invariant tensor is repeated for each row."""
    aligned = (1,) * (len(result) - len(x)) + x
    for axis, size in enumerate(result):
        if size_per_row(size) is not UNKNOWN and aligned[axis] == 1:
            return Batched(axis)
    raise RowsMayMix(USES_BATCH_SIZE)


def _quotient(a: Dim, b: Dim) -> Dim:
    return 1 if dims.same(a, b) else dims.exact_quotient(a, b)


def _axis_after_reshape(x: Shape, batched: Batched, result: Shape) -> Batched:
    """Return the batch axis of `x` once it is reshaped to `result`.

    The rows stay apart if the sizes before them, or those after them, keep their product.
    """
    inner = _quotient(size_per_row(x[batched.axis]), batched.outer)
    before = dims.product(x[: batched.axis]) * batched.outer
    after = dims.product(x[batched.axis + 1 :]) * inner
    for axis, size in enumerate(result):
        outer = _quotient(before, dims.product(result[:axis]))
        if outer is UNKNOWN:
            new_inner = _quotient(after, dims.product(result[axis + 1 :]))
            outer = _quotient(size_per_row(size), new_inner)
        if _quotient(size_per_row(size), outer) is not UNKNOWN:
            return Batched(axis, outer)
    raise RowsMayMix("gives a shape in which the rows cannot be told apart")


def _axis_from_axis_map(kernel: Kernel, use: KernelUse, states: Sequence[State]) -> Batched:
    """Return the one result axis that the batch axes of all the operands map to."""
    if kernel.axis_map is None:
        raise RowsMayMix(NO_RULE)
    operands = list(zip(use.operands, kernel.axis_map(use), states, strict=True))
    targets: set[Batched] = set()
    for x, axis_map, state in operands:
        if isinstance(state, Batched):
            target = axis_map[state.axis]
            if target is None or not dims.same(x.shape[state.axis], use.result.shape[target]):
                raise RowsMayMix(ACROSS_ROWS)
            targets.add(Batched(target, state.outer))
    if len(targets) != 1:
        raise RowsMayMix(ACROSS_ROWS if targets else USES_BATCH_SIZE)
    (batched,) = targets
    # Any other axis that maps there must broadcast, or each row would get a different slice of it.
    for x, axis_map, state in operands:
        batch_axis = state.axis if isinstance(state, Batched) else None
        for axis, target in enumerate(axis_map):
            if target == batched.axis and axis != batch_axis and x.shape[axis] != 1:
                raise RowsMayMix(USES_ROW_INDEX)
    return batched
