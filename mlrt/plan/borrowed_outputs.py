"""Finds the outputs that a native region can return without computing or copying them.

Such an output is *borrowed*: it is an operand, a view of an operand, or a constant. An output may
share memory only with what it could share memory with in NumPy too, because `buffer_reuse` lets
later kernels overwrite any value that NumPy would have newly allocated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import types
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.symbolic import is_symbolic
from mlrt_ops.lowering.views import View

_ANY_CONSTANT = object()  # In a set of alias sources: the value may be a view of a constant.


class Borrowed(NamedTuple):
    """An output that needs no commands: an operand, a view of an operand, or a constant."""

    operand: int | None  # The operand's position, or None for a constant.
    view: View | None  # None for the operand itself.
    needs_copy: bool = False  # For a folded constant, where NumPy would return a new array.


def alias_sources(
    ops: Sequence[Op], inputs: Sequence[Value], variables: Sequence[Cell]
) -> dict[Value, set[object]]:
    """Map each value of a region to the memory that it might share if `ops` ran in NumPy.

    A source is `_ANY_CONSTANT`, or the position of an operand: `inputs` and then `variables`.
    """
    sources: dict[Value, set[object]] = {value: {index} for index, value in enumerate(inputs)}
    for op in ops:
        kernel = builtin_kernel(op)
        shared: set[object] = set()
        if op.definition is control.READ_VARIABLE:
            shared.add(len(inputs) + list(variables).index(op.attributes["variable"]))
        elif op.definition is control.CAST or (kernel is not None and kernel.aliases):
            shared.update(*(sources.get(value, {_ANY_CONSTANT}) for value in op.operands))
        sources.update(dict.fromkeys(op.results, shared))
    return sources


def try_borrow(result: View, sources: set[object]) -> Borrowed | None:
    """Return how to borrow `result`, given its `alias_sources`, or None if it needs a buffer."""
    if not result.is_known:
        return Borrowed(result.buffer.slot, result) if result.buffer.slot in sources else None
    if _ANY_CONSTANT in sources and not is_symbolic(result.buffer.constant):
        return Borrowed(None, result)
    return Borrowed(None, result, needs_copy=True) if is_small_array(result) else None


def is_small_array(array: Array | View) -> bool:
    """Whether `array` has few enough elements, and no strings, to be built into a native plan."""
    return types.has_few_elements(array.size) and not array.dtype.hasobject
