"""Finds the operands whose memory a kernel may take for its result.

A value is *spare* at an op if a kernel of this function made it, no later op uses it or anything
that may share its memory, and none of those was ever handed to anything but a pure kernel. So
inputs, constants, results and whatever another stream or a user's kernel has seen are never spare.
"""

from __future__ import annotations

import attrs

from mlrt.ir.graph import Function, Op, Value
from mlrt_ops.dims import UNKNOWN
from mlrt_ops.kernel import Kernel
from mlrt_ops.types import TensorType


@attrs.define(eq=False)
class _Memory:
    """Stands for all the values that may share a buffer."""

    last_use: Op | None = None
    escaped: bool = False
    merged_into: _Memory | None = None

    def root(self) -> _Memory:
        found = self
        while found.merged_into is not None:
            found.merged_into = found.merged_into.merged_into or found.merged_into
            found = found.merged_into
        return found


def _plain_kernel(op: Op | None) -> Kernel | None:
    """The op's kernel, if its operands can live on only in tensors that it gives."""
    if op is None or not isinstance(kernel := op.definition, Kernel):
        return None
    gives_tensors = all(isinstance(result.type, TensorType) for result in op.results)
    return kernel if kernel.builtin and kernel.effects.pure and gives_tensors else None


def _fits(operand: Value, result: Value) -> bool:
    """Whether the one's buffer can hold the other. With no dimensions, it may be a scalar."""
    type = operand.type
    is_array = isinstance(type, TensorType) and type.rank > 0 and UNKNOWN not in type.shape
    return is_array and type == result.type


def spare_operands(function: Function) -> dict[Op, list[int]]:
    """The positions of the spare operands of the result's type, for each op that can use them."""
    memories: dict[Value, _Memory] = {}
    fresh: set[Value] = set()

    def memory(value: Value) -> _Memory:
        return memories.setdefault(value, _Memory()).root()

    for op in function.ops:
        kernel = _plain_kernel(op)
        if kernel is not None and not kernel.aliases:
            fresh.update(op.results)
        for value in op.operands:
            if value not in fresh and value not in memories:
                continue  # It cannot see a buffer of ours that has not escaped.
            used = memory(value)
            used.last_use, used.escaped = op, used.escaped or kernel is None
            if kernel is not None and kernel.aliases:
                shared = memories.setdefault(op.results[0], used).root()
                if shared is not used:
                    used.merged_into, shared.escaped = shared, shared.escaped or used.escaped
    for value in function.returns:
        memory(value).escaped = True
    return {
        op: [
            position
            for position, value in enumerate(op.operands)
            if value in fresh and _fits(value, op.results[0])
            if memory(value).last_use is op and not memory(value).escaped
        ]
        for op in function.ops
        if (kernel := _plain_kernel(op)) and kernel.overwrite
    }
