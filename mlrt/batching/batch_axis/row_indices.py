"""Follows row indices, as in `x[arange(len(x)), column]`, which exporters use in attention masks.

A row's index differs from batch to batch, so it may not reach a result. It may only be reshaped,
turned into a flat offset (`index * stride + column`), and used to gather from that same row.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from mlrt.batching.batch_axis.states import (
    BATCH_SIZE,
    INVARIANT,
    USES_ROW_INDEX,
    Batched,
    RowIndices,
    RowsMayMix,
    State,
)
from mlrt.ir.graph import Op, Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.axis_maps import KernelUse
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels.creation import ARANGE
from mlrt_ops.kernels.elementwise import ADD, MULTIPLY


def arange_length(op: Op) -> Dim:
    """Return `n` if `op` is `arange(n)` in int64, else UNKNOWN."""
    if op.definition is not ARANGE or not _returns_int64(op):
        return UNKNOWN
    start, stop, step = (getattr(x, "values", None) for x in op.operand_types)
    length: Dim = stop[0] if stop and (start, step) == ((0,), (1,)) else UNKNOWN
    return length


def _returns_int64(op: Op) -> bool:
    return bool(getattr(op.results[0].type, "dtype", None) == dtypes.I64)


def _upper_bound(value: Value) -> Dim:
    """Return an `n` such that every element of `value` is in `range(n)`, or UNKNOWN."""
    while (op := value.op) and isinstance(op.definition, Kernel) and op.definition.copies_elements:
        value = op.operands[0]
    return UNKNOWN if op is None else arange_length(op)


def _index_operands(states: Sequence[State]) -> list[tuple[int, RowIndices]]:
    return [
        (position, state) for position, state in enumerate(states) if isinstance(state, RowIndices)
    ]


def derived_indices(op: Op, kernel: Kernel, states: Sequence[State]) -> RowIndices | None:
    """Return the result's state if an op on row indices yields row indices too, else None.

    The caller must correct the state's batch axis, which is still that of the operand.
    """
    position, indices = _index_operands(states)[0]
    if sum(state is not INVARIANT for state in states) > 1:
        return None
    if kernel.copies_elements:
        return indices if position == 0 else None
    if kernel not in (MULTIPLY, ADD) or indices.span != 1 or not _returns_int64(op):
        return None
    other = op.operands[1 - position]
    if kernel is ADD:
        return attrs.evolve(indices, span=_upper_bound(other))
    factors: Sequence[Dim] = getattr(other.type, "values", None) or ()
    return attrs.evolve(indices, stride=indices.stride * factors[0]) if len(factors) == 1 else None


def as_gather_of_own_rows(kernel: Kernel, use: KernelUse, states: Sequence[State]) -> KernelUse:
    """Restate a gather by row indices as one from a tensor that has one slice for each row.

    Raises `RowsMayMix` unless every index provably stays inside its own row of the first operand.
    """
    (position, indices), *other_indices = _index_operands(states)
    x, source = use.operands[0], states[0]
    if (
        other_indices
        or kernel.kind is not KernelKind.GATHER
        or kernel.axis_map is None
        or not (isinstance(source, Batched) and source.outer == 1)
        or not dims.same(x.shape[source.axis], BATCH_SIZE * indices.stride)
        or not dims.is_nonnegative(indices.stride - indices.span)
        or kernel.axis_map(use)[0][source.axis] is not None  # The gather is on another axis.
    ):
        raise RowsMayMix(USES_ROW_INDEX)
    shape = list(x.shape)
    shape[source.axis] = use.operands[position].shape[indices.batched.axis]
    operands = [TensorType(x.dtype, tuple(shape)), *use.operands[1:]]
    return attrs.evolve(use, operands=operands, counting_indices={position: indices.batched.axis})
