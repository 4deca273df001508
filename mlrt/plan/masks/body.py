"""The body as a native region for any number of rows and positions, and the data that it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes.fuse import fuse
from mlrt.plan.linear_code import ModuleCode
from mlrt.plan.masks.axes import Axes, Factor, Layout, Use, is_broadcast
from mlrt.plan.masks.flat_code import (
    CannotSkip,
    FlatCode,
    Part,
    attributes_of,
    concrete,
    data_operands,
    kernel_of,
    type_of,
)
from mlrt.plan.masks.proof import Proof, has_factor
from mlrt.plan.native_region import NativeRegion
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Shape, Sym
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.types import TensorType

ROWS, POSITIONS = "rows", "positions"  # The sizes of a group.


@attrs.frozen
class Slicing:
    """Where a tensor has its rows and positions, once it is reshaped to its factors."""

    dtype: DType
    factors: Shape  # For the whole batch.
    row_axis: int | None
    position_axes: tuple[int, ...]
    whole_shape: Shape
    group_shape: Shape  # In terms of ROWS and POSITIONS.

    def gather(self, x: Array, rows: Array, positions: Array, sizes: Mapping[str, int]) -> Array:
        """Return a group's part of `x`. `positions` has the indices for each of `rows`."""
        x = x.reshape(concrete(self.factors, sizes))
        if self.row_axis is None:
            positions = positions[:1]  # The rows of a group then all have the same.
        part = np.empty(self._group_factors(x.shape, positions), self.dtype)
        moved, index = self._index(rows, positions)
        front = range(len(moved))
        np.moveaxis(part, moved, front)[...] = np.moveaxis(x, moved, front)[index]
        return part.reshape(concrete(self.group_shape, sizes))

    def scatter(
        self, whole: Array, part: Array, rows: Array, positions: Array, sizes: Mapping[str, int]
    ) -> None:
        """Write a group's part of an output to `whole`, which is C-contiguous."""
        whole = whole.reshape(concrete(self.factors, sizes))
        part = part.reshape(self._group_factors(whole.shape, positions))
        moved, index = self._index(rows, positions)
        front = range(len(moved))
        np.moveaxis(whole, moved, front)[index] = np.moveaxis(part, moved, front)

    def _group_factors(self, shape: Sequence[int], positions: Array) -> list[int]:
        rows, length = positions.shape
        return [
            rows if axis == self.row_axis else length if axis in self.position_axes else size
            for axis, size in enumerate(shape)
        ]

    def _index(self, rows: Array, positions: Array) -> tuple[list[int], tuple[Any, ...]]:
        """Return the axes to move to the front, and the index that then selects the group."""
        count = len(self.position_axes)
        index = [
            np.expand_dims(positions, [1 + other for other in range(count) if other != axis])
            for axis in range(count)
        ]
        if self.row_axis is None:
            return list(self.position_axes), (*[x[0] for x in index], ...)
        return [self.row_axis, *self.position_axes], (rows.reshape(-1, *[1] * count), *index)


class Body:
    """The body of a proved region, rebuilt for a group of rows.

    Attributes:
        inputs: For each input of `region`: the prelude's value, and how to take a group's part.
        outputs: The same for the body's values that are outputs.
        originals: The module's op that each op of `region` stands for.
        shares_positions: Whether the rows of a group must all have the same positions, because
            they share a tensor that has some, such as position embeddings.
    """

    def __init__(self, code: FlatCode, axes: Axes, proof: Proof) -> None:
        self._code, self._axes, self._proof = code, axes, proof
        self._builder = Builder(Signature("", (), ()), {})
        self._copies: dict[Value, Value] = {}
        self._params: dict[tuple[Value, Slicing], Value] = {}
        self.originals: dict[Op, Op] = {}
        for op in code.body:  # First, so that every size has a source.
            for use in (Use(op, position) for position in range(len(data_operands(op)))):
                self._add_param(use)
        for op in code.body:
            self._rebuild(op)
        self.inputs = list(self._params)
        outputs = dict.fromkeys(filter(code.is_body, code.outputs))
        self.outputs = [(x, self._slicing(x, axes.of(x))) for x in outputs]
        self.shares_positions = any(x.position_axes and x.row_axis is None for _, x in self.inputs)
        self.region = self._finish([self._copies[x] for x in outputs])

    def _finish(self, outputs: list[Value]) -> NativeRegion:
        params, signature = list(self._params.values()), self._builder.signature
        function = Function(signature, params, self._builder.ops, outputs, signature.location)
        fuse(Module({function.name: function}))
        ops = [op for op in function.ops if op.results[0].constant is None]
        return NativeRegion.of_ops(ModuleCode(Module({})), ops, params, outputs, (), ())

    def group_shape(self, layout: Layout) -> Shape:
        symbols: dict[Factor | None, Sym] = {
            self._proof.rows: dims.symbol(ROWS),
            self._proof.positions: dims.symbol(POSITIONS),
        }
        return tuple(dims.product(symbols.get(x, x.size) for x in axis) for axis in layout)

    def _slicing(self, value: Value, layout: Layout) -> Slicing:
        factors, proof = [x for axis in layout for x in axis], self._proof
        if factors.count(proof.rows) > 1:  # type: ignore[arg-type]
            raise CannotSkip("it has an input with two axes of rows")
        return Slicing(
            type_of(value).dtype,
            tuple(x.size for x in factors),
            next((axis for axis, x in enumerate(factors) if x is proof.rows), None),
            tuple(axis for axis, x in enumerate(factors) if x is proof.positions),
            type_of(value).shape,
            self.group_shape(layout),
        )

    def _add_param(self, use: Use) -> Value | None:
        """Return the parameter for an operand, or None if the body computes it or holds it."""
        part, layout, proof = self._code.parts[use.value], self._axes.of(use), self._proof
        is_sliced = has_factor(layout, proof.rows) or has_factor(layout, proof.positions)
        if part is Part.BODY or (part is Part.CONSTANT and not is_sliced):
            return None
        key = use.value, (slicing := self._slicing(use.value, layout))
        if key not in self._params:
            type = TensorType(slicing.dtype, slicing.group_shape)
            self._params[key] = self._builder.parameter(type)
        return self._params[key]

    def _copy_of(self, value: Value) -> Value:
        if value not in self._copies:  # It follows from constants.
            assert value.op is not None
            operands = list(map(self._copy_of, value.op.operands))
            self._copies[value] = self._emit(value.op, value.op.name, operands, value.op.attributes)
        return self._copies[value]

    def _emit(self, op: Op, name: str, operands: Sequence[Value], attributes: Any) -> Value:
        (result,) = self._builder.emit(name, operands, attributes, op.location)
        self.originals[self._builder.ops[-1]] = self._code.originals[op]
        return result

    def _rebuild(self, op: Op) -> None:
        uses = (Use(op, position) for position in range(len(data_operands(op))))
        operands = [self._add_param(use) or self._copy_of(use.value) for use in uses]
        name, attributes, result = op.name, dict(op.attributes), op.results[0]
        shape = self.group_shape(self._axes.of(result))
        if kernel_of(op).reshapes or is_broadcast(op):
            name, attributes = "np.broadcast_to" if is_broadcast(op) else "np.reshape", {}
            operands.append(self._sizes(op, shape))
        else:
            for supplied in kernel_of(op).dynamic_names(len(op.operands), op.attributes):
                attributes[supplied] = attributes_of(op)[supplied]
                if not isinstance(attributes[supplied], tuple) or not all(
                    isinstance(x, int) for x in attributes[supplied]
                ):
                    raise CannotSkip(f"takes its {supplied} from a size or from the data", op)
        copy = self._copies[result] = self._emit(op, name, operands, attributes)
        if op in self._code.guessed:  # A group has all the positions that a slice selects.
            copy.type = TensorType(type_of(copy).dtype, shape)
        elif type_of(copy).shape != shape:
            raise CannotSkip("has a shape that cannot be followed", op)

    def _sizes(self, op: Op, shape: Shape) -> Value:
        """Return a tensor that holds `shape`."""
        try:
            operands, sizes = dims_operands(shape, self._builder.sources.__getitem__)
        except KeyError:
            raise CannotSkip("has a shape that cannot be followed", op) from None
        if not operands:
            return self._builder.constant(np.array(shape, np.int64), op.location)
        return self._emit(op, "mlrt.dims", operands, {"sizes": sizes})
