"""The transfer function of the kernels on tensor lists.

A list's type forgets sizes, so the items of a batched list must have exactly one slice for each
row, all along the same axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.batching.batch_axis.states import (
    BATCH_SIZE,
    EMPTY_LIST,
    INVARIANT,
    MOVES_BATCH_AXIS,
    NO_RULE,
    Batched,
    RowsMayMix,
    State,
)
from mlrt.ir.graph import Op
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels import lists

_STORES = (lists.APPEND, lists.SET, lists.INSERT)  # The last operand is the item to store.
_KEEP_ITEMS = (lists.NEW_LIST, lists.GET, lists.ERASE, *_STORES)


def list_result_state(op: Op, kernel: Kernel, states: Sequence[State]) -> State:
    """Return the state of a list kernel's result, if an operand depends on the batch."""
    if kernel is lists.LENGTH:
        return INVARIANT
    batched = _common_axis(kernel, states)
    for x, state in zip(op.operand_types, states, strict=True):
        if not (isinstance(x, TensorType) and isinstance(state, Batched)):
            continue
        if x.shape[state.axis] != BATCH_SIZE:
            raise RowsMayMix(NO_RULE)
    if kernel in _KEEP_ITEMS:
        return batched
    if kernel is lists.UNSTACK and batched.axis:
        return Batched(batched.axis - 1)
    result = op.results[0].type
    if kernel is lists.STACK and isinstance(result, TensorType):
        new_axis = op.attributes.get("axis", 0) % result.rank
        return Batched(batched.axis + (batched.axis >= new_axis))
    raise RowsMayMix(NO_RULE)


def _common_axis(kernel: Kernel, states: Sequence[State]) -> Batched:
    """Return the batch axis that the list and its new items share. Positions must be invariant."""
    items, positions = list(states[:1]), states[1:]
    if kernel is lists.NEW_LIST:
        items, positions = list(states), []
    elif kernel is lists.STACK:
        positions = []  # A second operand is only the result for an empty list.
    elif kernel in _STORES:
        items = [states[-1]] if states[0] is EMPTY_LIST else [states[0], states[-1]]
        positions = states[1:-1]
    first = items[0]
    items_agree = all(state == first for state in items)
    if isinstance(first, Batched) and items_agree and all(x is INVARIANT for x in positions):
        return first
    raise RowsMayMix(MOVES_BATCH_AXIS)
