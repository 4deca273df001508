"""Maps from a kernel's operand axes to its result axes, and the rules that families share.

Axis `a` of an operand maps to axis `b` of the result if slice `i` of the result along `b` reads
only slice `i` of the operand along `a`, and in the same way for every `i`. Any other axis maps to
None. For example, a matrix product has the maps `[0, None]` and `[None, 1]`.

A map holds only where both axes have the same size, or the operand's has size 1 and broadcasts.
The caller checks that. Batching uses the maps to prove that the rows of a batch stay independent,
and the optimiser to compute only the rows that a result needs.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

import attrs

from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TensorType

AxisMap: TypeAlias = list[int | None]  # The result axis for each axis of one operand.


@attrs.frozen
class KernelUse:
    """One application of a kernel to tensors of known rank."""

    operands: Sequence[TensorType]  # Without the operands that supply dynamic attributes.
    attributes: Attributes  # With their defaults.
    result: TensorType
    constants: Sequence[Array | None]  # The value of each operand, or None if it is not constant.
    # For an index operand that counts 0, 1, 2, ... along one of its axes: its position -> that
    # axis. Gathering with such an index keeps each slice in its place.
    counting_indices: Mapping[int, int] = attrs.Factory(dict)

    @property
    def first_operand_rank(self) -> int:
        return self.operands[0].rank

    def axes(self, attribute: str = "axis") -> list[int]:
        """The first operand's axes that `attribute` names, as non-negative numbers.

        Returns every axis if the attribute is left out, or is known only at run time.
        """
        axes = self.attributes[attribute]
        axes = (axes,) if isinstance(axes, int) else axes
        if not isinstance(axes, tuple) or not all(isinstance(axis, int) for axis in axes):
            return list(range(self.first_operand_rank))
        return [axis % max(self.first_operand_rank, 1) for axis in axes]

    def unmapped(self, start: int) -> list[AxisMap]:
        """Maps in which no axis reaches the result, for the operands from position `start` on."""
        return [[None] * x.rank for x in self.operands[start:]]


AxisMapRule: TypeAlias = Callable[[KernelUse], list[AxisMap]]  # One map for each data operand.
# A NumPy key with a part for each axis, and None for each new axis. A tuple lists the elements of
# an index array, whatever its shape.
ConstantKey: TypeAlias = tuple[int | slice | tuple[int, ...] | None, ...]
ConstantKeyRule: TypeAlias = Callable[[KernelUse], ConstantKey | None]


def right_aligned(rank: int, end: int, excluding: Container[int] = ()) -> AxisMap:
    """The map of an operand that broadcasts against the first `end` axes of the result.

    The result axes in `excluding` are left unmapped.
    """
    return [None if axis in excluding or axis < 0 else axis for axis in range(end - rank, end)]


def leading(rank: int, count: int) -> AxisMap:
    """The map that keeps the first `count` axes in place, and leaves the others unmapped."""
    return [axis if axis < count else None for axis in range(rank)]


def elementwise(use: KernelUse) -> list[AxisMap]:
    """The rule of a kernel whose operands all broadcast to the result."""
    return [right_aligned(x.rank, use.result.rank) for x in use.operands]


def reduction(use: KernelUse) -> list[AxisMap]:
    """The rule of a kernel that reduces the axes in its `axis` attribute, and may drop them."""
    reduced = use.axes()
    if use.result.rank == use.first_operand_rank:
        return [right_aligned(use.first_operand_rank, use.first_operand_rank, reduced)]
    remaining = [axis for axis in range(use.first_operand_rank) if axis not in reduced]
    return [
        [
            None if axis in reduced else remaining.index(axis)
            for axis in range(use.first_operand_rank)
        ]
    ]


def along_axis(use: KernelUse) -> list[AxisMap]:
    """The rule of a kernel that works along its first operand's `axis`, and keeps the others."""
    return [
        right_aligned(use.first_operand_rank, use.first_operand_rank, use.axes()),
        *use.unmapped(1),
    ]


def along_last_axis(use: KernelUse) -> list[AxisMap]:
    """The rule of a kernel that works along the last axis of its only operand."""
    return [leading(use.first_operand_rank, use.first_operand_rank - 1)]


def over_matrices(use: KernelUse) -> list[AxisMap]:
    """The rule of a kernel that works on each matrix in the last two axes of its only operand."""
    return [leading(use.first_operand_rank, use.first_operand_rank - 2)]


def table_lookup(queries: int) -> AxisMapRule:
    """The rule of a kernel that looks up each element of operand `queries` in its other ones."""

    def rule(use: KernelUse) -> list[AxisMap]:
        maps = use.unmapped(0)
        maps[queries] = list(range(use.result.rank))
        return maps

    return rule
