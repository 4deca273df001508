"""Finds the operands whose memory a kernel may overwrite with its result.

An operand is *spare* at an op if all of these hold:
- A kernel of the same function allocated its buffer.
- No later op uses it, or any value that may alias it, and none of those is returned.
- Its buffer has not *escaped*: it was only ever passed to pure built-in kernels, or emitted.
So inputs, constants, results, and whatever another stream or a user's kernel saw are never spare.
Nor are the operands and the result of an append in place (`growth`), which share memory.

A `while` body also *owns* a carried parameter if each trip hands the next a buffer that nothing
else can see. The initial value is then copied once, and the parameter counts as allocated there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Function, Op, Value
from mlrt.ir.union_find import UnionFindNode
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType


def spare_operands(
    function: Function, owned: Sequence[int], appends: Container[Op]
) -> dict[Op, list[int]]:
    """For each op that can work in place, return the positions of the operands it may overwrite.

    `owned` lists the positions of the parameters that `function` owns.
    """
    aliases = _AliasAnalysis(function, owned, appends)
    return {
        op: [position for position, value in enumerate(op.operands) if aliases.is_spare(value, op)]
        for op in function.ops
        if (kernel := _non_escaping_kernel(op)) and kernel.in_place
    }


def owned_parameters(
    functions: Sequence[Function], roots: Sequence[str], appends: Container[Op] = ()
) -> dict[str, list[int]]:
    """Return the positions of the owned parameters of each function that is only a `while` body."""
    calls = [(name, op) for f in functions for op in f.ops for name in op.callees()]
    called_otherwise = {name for name, op in calls if op.definition is not control.WHILE}
    bodies = {name for name, _ in calls} - called_otherwise - set(roots)
    return {f.name: _parameters_worth_owning(f, appends) for f in functions if f.name in bodies}


def _parameters_worth_owning(body: Function, appends: Container[Op]) -> list[int]:
    """Return the parameters that `body` could own, and would then overwrite."""
    aliases = _AliasAnalysis(body, (), appends)
    candidates = [
        position
        for position in range(len(body.params))
        if aliases.is_private(body.returns[position], times_returned=1)
    ]
    # A kernel with a scalar expression may run as native code, which makes a new buffer anyway.
    overwritten = {
        op.operands[position]
        for op, positions in spare_operands(body, candidates, appends).items()
        for position in positions
        if not getattr(op.definition, "scalar_expr", None)
    }
    return [position for position in candidates if body.params[position] in overwritten]


@attrs.define(eq=False)
class _AliasSet(UnionFindNode):
    """Values that may share a buffer. Only the fields of the set's root are up to date."""

    last_use: Op | None = None
    escaped: bool = False


class _AliasAnalysis:
    """Follows the buffers that one function allocates or owns: aliases, last uses and escapes."""

    def __init__(self, function: Function, owned: Sequence[int], appends: Container[Op]) -> None:
        self._alias_sets: dict[Value, _AliasSet] = {}
        self._allocated = {function.params[position] for position in owned}
        for op in function.ops:
            self._visit(op, None if op in appends else _non_escaping_kernel(op))
        self._times_returned = Counter(map(self._alias_set, function.returns))

    def is_private(self, value: Value, times_returned: int) -> bool:
        """Whether `value` is a local buffer that never escapes, returned just so many times."""
        aliases = self._alias_set(value)
        return (
            value in self._allocated
            and not aliases.escaped
            and self._times_returned[aliases] == times_returned
        )

    def is_spare(self, operand: Value, op: Op) -> bool:
        """Whether `op` may write its result into the buffer of `operand`."""
        return (
            self.is_private(operand, times_returned=0)
            and self._alias_set(operand).last_use is op
            and _can_hold(operand, op.results[0])
        )

    def _alias_set(self, value: Value) -> _AliasSet:
        return self._alias_sets.setdefault(value, _AliasSet()).root()

    def _visit(self, op: Op, kernel: Kernel | None) -> None:
        if kernel is not None and not kernel.aliases:
            self._allocated.update(op.results)
        for operand in op.operands:
            if operand not in self._allocated and operand not in self._alias_sets:
                continue  # Any of this function's buffers that it aliases has escaped already.
            operand_set = self._alias_set(operand)
            operand_set.last_use = op
            if kernel is None:
                operand_set.escaped |= op.definition is not control.EMIT  # That takes a copy.
            elif kernel.aliases:
                result_set = self._alias_sets.setdefault(op.results[0], operand_set).root()
                if result_set is not operand_set:
                    operand_set.merged_into = result_set
                    result_set.escaped |= operand_set.escaped


def _non_escaping_kernel(op: Op) -> Kernel | None:
    """Return the op's kernel, if its operands' buffers can outlive it only in its own results."""
    if not isinstance(kernel := op.definition, Kernel):
        return None
    returns_tensors = all(isinstance(result.type, TensorType) for result in op.results)
    return kernel if kernel.builtin and kernel.effects.pure and returns_tensors else None


def _can_hold(operand: Value, result: Value) -> bool:
    """Whether `operand` is certainly an array of the type of `result`.

    A value of rank 0 does not qualify, since it may be a NumPy scalar, which is immutable.
    """
    type = operand.type
    is_array = isinstance(type, TensorType) and type.rank > 0 and UNKNOWN not in type.shape
    return is_array and type == result.type
