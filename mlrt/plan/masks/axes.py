"""Follows axes through the body, by unification.

Each axis is a product of *factors*. A reshape regroups factors, and may split one. Two factors are
united where an op pairs their slices one to one: in an operand and the result, or on the two sides
of a contraction. So one factor comes to stand for the positions, both as queries and as keys, and
removing the same slices wherever it occurs leaves a valid program.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import attrs

from mlrt.ir.graph import Op, Value
from mlrt.plan.masks.flat_code import (
    FlatCode,
    Part,
    attributes_of,
    data_operands,
    kernel_of,
    type_of,
)
from mlrt_ops.core import dims
from mlrt_ops.core.axis_maps import AxisMap, KernelUse, right_aligned
from mlrt_ops.core.dims import UNKNOWN, Dim
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.kernels import einsum


@attrs.define(eq=False)
class Factor:
    """A size along which slices correspond. It is a leaf until it is united or split."""

    size: Dim
    parts: Sequence[Factor] = ()

    def leaves(self) -> tuple[Factor, ...]:
        found, pending = [], [self]
        while pending:
            factor = pending.pop()
            pending += reversed(factor.parts)
            if not factor.parts and factor.size != 1:
                found.append(factor)
        if self.parts:
            self.parts = found  # Shortens the path for next time.
        return tuple(found)


Layout: TypeAlias = tuple[tuple[Factor, ...], ...]  # The factors of each axis, outermost first.


class Use(NamedTuple):
    """One operand of one op. A constant may have other factors in each use."""

    op: Op
    position: int

    @property
    def value(self) -> Value:
        return self.op.operands[self.position]


@attrs.frozen
class Crossing:
    """Axes along which `op` does not work slice by slice: it sums, cuts or makes them, say."""

    op: Op
    factor: Factor
    # The (operand, axis) that it reads: several if they are contracted, and none if it makes one.
    axes: Sequence[tuple[int, int]]


class Axes:
    """The factors of every value in a body.

    Attributes:
        maps: For each op other than a reshape, the result's axis for each axis of each operand.
    """

    def __init__(self, code: FlatCode) -> None:
        self._code = code
        self._factors: dict[Value | Use, list[Factor]] = {}
        self.crossings: list[Crossing] = []
        self.maps: dict[Op, list[AxisMap]] = {}
        for op in code.body:
            self._visit(op)

    def of(self, x: Value | Use) -> Layout:
        """Return the layout of a body's value, or of any operand of a body's op."""
        return tuple(factor.leaves() for factor in self._factors_of(x))

    def _factors_of(self, x: Value | Use) -> list[Factor]:
        value = x.value if isinstance(x, Use) else x
        key = x if self._code.parts[value] is Part.CONSTANT else value
        if key not in self._factors:
            self._factors[key] = list(map(Factor, type_of(value).shape))
        return self._factors[key]

    def _visit(self, op: Op) -> None:
        kernel, values = kernel_of(op), data_operands(op)
        operands = [self._factors_of(Use(op, position)) for position in range(len(values))]
        result = self._factors_of(op.results[0])
        if kernel.reshapes:
            self._unite(op, operands[0], result)
            return
        maps = self.maps[op] = _axis_maps(op, values)
        for position, axis_map in enumerate(maps):
            for axis, target in enumerate(axis_map):
                factor = operands[position][axis]
                if target is not None and dims.same(factor.size, result[target].size):
                    self._unite(op, [factor], [result[target]])
                else:
                    axis_map[axis] = None
        contracted = _contracted_axes(op, values)
        for axes in contracted:
            first, *others = (operands[position][axis] for position, axis in axes)
            self.crossings.append(Crossing(op, first, axes))
            for other in others:
                self._unite(op, [first], [other])
        self._add_unmapped(op, operands, result, {axis for axes in contracted for axis in axes})

    def _add_unmapped(
        self,
        op: Op,
        operands: Sequence[Sequence[Factor]],
        result: Sequence[Factor],
        contracted: set[tuple[int, int]],
    ) -> None:
        kernel, maps = kernel_of(op), self.maps[op]
        made = set(range(len(result)))
        for position, axis_map in enumerate(maps):
            for axis, target in enumerate(axis_map):
                factor = operands[position][axis]
                if target is not None:
                    made.discard(target)
                elif factor.size != 1 and (position, axis) not in contracted:
                    self.crossings.append(Crossing(op, factor, [(position, axis)]))
                    if kernel.kind is KernelKind.NORMALIZATION and factor.size in _sizes(result):
                        target = axis + len(result) - len(axis_map)
                        self._unite(op, [factor], [result[target]])
                        made.discard(target)
        if not is_broadcast(op):
            self.crossings += [Crossing(op, result[axis], ()) for axis in sorted(made)]

    def _unite(self, op: Op, a: Sequence[Factor], b: Sequence[Factor]) -> None:
        """Unite two products of factors. Those that cannot be paired are crossed by `op`."""
        left, right = (deque(leaf for x in side for leaf in x.leaves()) for side in (a, b))
        while left and right and _unite_first(left, right, is_reversed=False):
            pass
        left.reverse()
        right.reverse()
        while left and right and _unite_first(left, right, is_reversed=True):
            pass
        self.crossings += [Crossing(op, factor, ()) for factor in (*left, *right)]


def _sizes(factors: Sequence[Factor]) -> list[Dim]:
    return [factor.size for factor in factors]


def _unite_first(left: deque[Factor], right: deque[Factor], is_reversed: bool) -> bool:
    """Unite and remove the first factor of each side, splitting the larger if need be."""
    for side in (left, right):  # An earlier step may have changed a factor that occurs twice.
        leaves = side.popleft().leaves()
        side.extendleft(leaves if is_reversed else reversed(leaves))
    for large, small in ((left, right), (right, left)):
        x, y = large[0], small[0]
        rest = 1 if x is y else dims.exact_quotient(x.size, y.size)
        if rest is not UNKNOWN:
            large.popleft()
            small.popleft()
            if rest != 1:
                large.appendleft(Factor(rest))
                x.parts = (large[0], y) if is_reversed else (y, large[0])
            elif x is not y:
                x.parts = (y,)
            return True
    return False


def is_broadcast(op: Op) -> bool:
    kernel = kernel_of(op)
    return kernel.replicates and kernel.kind is KernelKind.VIEW


def _axis_maps(op: Op, values: Sequence[Value]) -> list[AxisMap]:
    kernel, result = kernel_of(op), type_of(op.results[0])
    use = KernelUse(
        list(map(type_of, values)), attributes_of(op), result, [x.constant for x in op.operands]
    )
    if is_broadcast(op):
        return [right_aligned(use.first_operand_rank, result.rank)]
    return list(map(list, kernel.axis_map(use))) if kernel.axis_map else use.unmapped(0)


def _contracted_axes(op: Op, values: Sequence[Value]) -> list[list[tuple[int, int]]]:
    """Return each set of (operand, axis) over which a product sums."""
    shapes = [type_of(value).shape for value in values]
    sets = []
    if op.name == "np.matmul":
        sets = [[(0, len(shapes[0]) - 1), (1, max(len(shapes[1]) - 2, 0))]]
    elif op.name == "np.einsum":
        terms, output = einsum.labels(op.attributes["subscripts"], list(map(len, shapes)))
        by_label: dict[object, list[tuple[int, int]]] = {}
        for position, term in enumerate(terms):
            for axis, label in enumerate(term):
                if label not in output:
                    by_label.setdefault(label, []).append((position, axis))
        sets = list(by_label.values())
    wide = ([(i, axis) for i, axis in axes if shapes[i][axis] != 1] for axes in sets)
    return [axes for axes in wide if axes]
