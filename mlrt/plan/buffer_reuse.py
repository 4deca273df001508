"""Finds the operands whose memory a kernel may take for its result.

A value is *spare* at an op if a kernel of this function made it, no later op uses it or anything
that may share its memory, and none of those was ever handed to anything but a pure kernel. So
inputs, constants, results and whatever another stream or a user's kernel has seen are never spare.
A loop's body also *owns* a parameter if each trip hands the next a buffer that nothing else sees.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.ir.union_find import UnionFindNode
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType


@attrs.define(eq=False)
class _Memory(UnionFindNode):
    """Stands for all the values that may share a buffer."""

    last_use: Op | None = None
    escaped: bool = False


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


class _Buffers:
    """What becomes of the buffers that a function makes, and of the parameters that it owns."""

    def __init__(self, function: Function, owned: Sequence[int]) -> None:
        self._function = function
        self._memories: dict[Value, _Memory] = {}
        self._fresh = {function.params[position] for position in owned}
        for op in function.ops:
            self._follow(op)
        self._returned = Counter(map(self._memory, function.returns))

    def _memory(self, value: Value) -> _Memory:
        return self._memories.setdefault(value, _Memory()).root()

    def _follow(self, op: Op) -> None:
        kernel = _plain_kernel(op)
        if kernel is not None and not kernel.aliases:
            self._fresh.update(op.results)
        for value in op.operands:
            if value not in self._fresh and value not in self._memories:
                continue  # It cannot see a buffer of ours that has not escaped.
            used = self._memory(value)
            used.last_use, used.escaped = op, used.escaped or kernel is None
            if kernel is not None and kernel.aliases:
                shared = self._memories.setdefault(op.results[0], used).root()
                if shared is not used:
                    used.merged_into, shared.escaped = shared, shared.escaped or used.escaped

    def is_private(self, value: Value, times_returned: int) -> bool:
        memory = self._memory(value)
        return (
            value in self._fresh and not memory.escaped and self._returned[memory] == times_returned
        )

    def spare(self) -> dict[Op, list[int]]:
        return {
            op: [
                position
                for position, value in enumerate(op.operands)
                if self.is_private(value, 0) and self._memory(value).last_use is op
                if _fits(value, op.results[0])
            ]
            for op in self._function.ops
            if (kernel := _plain_kernel(op)) and kernel.in_place
        }


def spare_operands(function: Function, owned: Sequence[int]) -> dict[Op, list[int]]:
    """The positions of the spare operands of the result's type, for each op that can use them."""
    return _Buffers(function, owned).spare()


def owned_parameters(functions: Sequence[Function], roots: Sequence[str]) -> dict[str, list[int]]:
    """For each loop's body, the carried values to copy before the first trip and then write to."""
    calls = [(name, op) for f in functions for op in f.ops for name in op.callees()]
    others = {name for name, op in calls if op.definition is not control.WHILE}
    bodies = {name for name, _ in calls} - others - set(roots)
    return {f.name: _worth_owning(f) for f in functions if f.name in bodies}


def _worth_owning(body: Function) -> list[int]:
    made = _Buffers(body, ())
    private = [at for at in range(len(body.params)) if made.is_private(body.returns[at], 1)]
    # A kernel with a formula may run as native code, which makes a new buffer anyway.
    written = {
        op.operands[position]
        for op, positions in spare_operands(body, private).items()
        for position in positions
        if not getattr(op.definition, "scalar_expr", None)
    }
    return [at for at in private if body.params[at] in written]
