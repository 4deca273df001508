"""Collects the module's functions, and outlines branch and loop bodies into new ones.

A translator writes a body as if it were inline: the body's ops are first emitted into the enclosing
function, where they may use any value. They are then moved to a function of their own, and the
values that they capture become its parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import attrs

from mlrt.errors import ProgramError
from mlrt.frontends.emitter import Emitter, dtype
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Function, Location, Op, Port, Signature, Value, output_name
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.types import RuleError, TensorType, Type

# Takes the carried values. Returns their next values, followed by the next condition.
LoopBody = Callable[[Sequence[Value]], Sequence[Value]]
_MAX_RANK = 6  # As many dimensions as most of TensorFlow's kernels take.
_CONSTANT_DEPTH = 6  # Enough for weights that are dequantized, joined and transposed.
_CONSTANT_FAN_IN = 4  # Enough to join the weights of an LSTM's gates.


@attrs.frozen
class _Region:
    """The recorded ops of a body, not yet in any function."""

    params: Sequence[Value]
    ops: Sequence[Op]
    returns: Sequence[Value]

    def captured(self) -> list[Value]:
        """The values from outside that the body uses, and that must be passed to it."""
        defined = {*self.params, *(value for op in self.ops for value in op.results)}
        used = [*(value for op in self.ops for value in op.operands), *self.returns]
        return [
            v for v in dict.fromkeys(used) if v not in defined and not _derives_from_constants(v)
        ]


def _derives_from_constants(x: Value, depth: int = _CONSTANT_DEPTH) -> bool:
    """Whether `x` depends only on constants. A body recomputes such a value, which then folds."""
    if x.op is None or not depth or not is_droppable(x.op) or len(x.op.operands) > _CONSTANT_FAN_IN:
        return False
    return all(_derives_from_constants(operand, depth - 1) for operand in x.op.operands)


class ModuleBuilder:
    """The functions of the module that is being imported."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._signatures: dict[str, Signature] = {}
        self._next_id = itertools.count()

    def start(
        self, name: str, params: Sequence[Port], location: Location, exported: bool
    ) -> Builder:
        """Return a builder for a new function, which `finish` adds to the module."""
        return Builder(Signature(name, tuple(params), (), location, exported), self._signatures)

    def finish(self, builder: Builder, results: Sequence[tuple[str, Value]]) -> FunctionRef:
        """Add the function to the module, with the (name, value) pairs of `results` as outputs."""
        ports = tuple(Port(name, types.erase_internal_dims(value.type)) for name, value in results)
        signature = builder.signature = attrs.evolve(builder.signature, results=ports)
        self.functions[signature.name] = builder.finish([v for _, v in results], signature.location)
        self._signatures[signature.name] = signature
        return FunctionRef(signature.name)

    def emit_cond(
        self, emitter: Emitter, condition: Value, *branches: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        """Emit an `mlrt.cond`. `branches` are the callbacks that emit its then and else bodies."""
        regions = [self._record(emitter, [], lambda _, run=run: run()) for run in branches]  # type: ignore[misc]
        captured = list(dict.fromkeys(value for region in regions for value in region.captured()))
        attributes = {
            role: self._outline(emitter, role, region, captured)
            for role, region in zip(("then", "else"), regions, strict=True)
        }
        return emitter.builder.emit(
            control.COND, [condition, *captured], attributes, emitter.location
        )

    def emit_case(
        self, emitter: Emitter, index: Value, branches: Sequence[Callable[[], Sequence[Value]]]
    ) -> Sequence[Value]:
        """Emit an `mlrt.case`, which runs the body that callback number `index` emits."""
        regions = [self._record(emitter, [], lambda _, run=run: run()) for run in branches]  # type: ignore[misc]
        return self._emit_regions_as_case(emitter, index, regions, "case")

    def _emit_regions_as_case(
        self, emitter: Emitter, index: Value, regions: Sequence[_Region], role: str
    ) -> Sequence[Value]:
        captured = list(dict.fromkeys(value for region in regions for value in region.captured()))
        attributes = {"branches": [self._outline(emitter, role, x, captured) for x in regions]}
        return emitter.builder.emit(control.CASE, [index, *captured], attributes, emitter.location)

    def emit_update(self, emitter: Emitter, cell: Cell, update: Callable[[Value], Value]) -> Value:
        """Atomically replace a variable's value by `update` of it, and return the new value."""
        region = self._record(emitter, [cell.type], lambda old: [update(*old)])
        captured = region.captured()
        callee = self._outline(emitter, "update", region, captured)
        attributes = {"variable": cell, "callee": callee}
        (new,) = emitter.builder.emit(
            control.UPDATE_VARIABLE, captured, attributes, emitter.location
        )
        return new

    def emit_for_each_rank(
        self, emitter: Emitter, x: Value, body: Callable[[Value], Sequence[Value]]
    ) -> Sequence[Value]:
        """Emit `body(x)` for an unranked `x`, as a branch for each rank that `body` accepts."""

        def emit_for_rank(rank: int) -> Sequence[Value]:
            type = TensorType(dtype(x), (dims.UNKNOWN,) * rank)
            return body(emitter.builder.emit(control.CAST, [x], {}, emitter.location, [type])[0])

        regions, errors = {}, []
        for rank in range(_MAX_RANK + 1):
            try:
                regions[rank] = self._record(emitter, [], lambda _, rank=rank: emit_for_rank(rank))  # type: ignore[misc]
            except (ProgramError, ValueError, LookupError) as error:
                errors.append(error)
        if not regions:
            raise errors[-1]
        if len(regions) == 1:
            return emit_for_rank(*regions)
        # The branch's index is the number of accepted ranks below the actual rank. A rank that
        # no branch accepts fails the cast in the branch that it selects.
        actual_rank = emitter.size(emitter.emit("np.shape", x), 0)
        is_exceeded = emitter.emit("np.less", emitter.constant([*regions][:-1], I64), actual_rank)
        index = emitter.emit("np.sum", emitter.cast(is_exceeded, I64))
        return self._emit_regions_as_case(emitter, index, list(regions.values()), "rank")

    def emit_while(
        self, emitter: Emitter, condition: Value, carried: Sequence[Value], body: LoopBody
    ) -> Sequence[Value]:
        """Emit an `mlrt.while`, and return the final carried values."""
        carried_types = [types.erase_dim_names(value.type) for value in carried]
        while True:  # Widen the carried types until an iteration preserves them.
            region = self._record(emitter, carried_types, body)
            widened = list(map(_widen, carried_types, region.returns))
            if widened == carried_types:
                break
            carried_types = widened
        captured = region.captured()
        *next_values, next_condition = region.returns
        region = attrs.evolve(region, returns=[*next_values, *captured, next_condition])
        attributes = {"body": self._outline(emitter, "body", region, captured)}
        operands = [condition, *carried, *captured]
        results = emitter.builder.emit(control.WHILE, operands, attributes, emitter.location)
        return results[: len(carried)]

    def _record(self, emitter: Emitter, params: Sequence[Type], body: LoopBody) -> _Region:
        """Run `body` on new values of types `params`, and take out the ops that it emits."""

        def fresh_symbol(_: dims.Sym) -> dims.Sym:
            return dims.symbol(f"?carried{next(self._next_id)}")

        ops, start = emitter.builder.ops, len(emitter.builder.ops)
        values = [Value(types.map_dims(type, fresh_symbol)) for type in params]
        try:
            returns = body(values)
            return _Region(values, ops[start:], returns)
        finally:
            del ops[start:]

    def _outline(
        self, emitter: Emitter, role: str, region: _Region, captured: Sequence[Value]
    ) -> FunctionRef:
        """Copy a region into a new function, which takes its parameters and then `captured`."""
        params = [*region.params, *captured]
        ports = [
            Port(f"arg{i}", types.erase_dim_names(value.type)) for i, value in enumerate(params)
        ]
        # No signature's key has a slash, so no exported function can have this name.
        builder = self.start(
            f"{role}/{next(self._next_id)}", ports, emitter.location, exported=False
        )
        copies = dict(zip(params, builder.params, strict=True))

        def copy_op(op: Op) -> None:
            results = builder.copy(op, [*map(copy_of, op.operands)])
            copies.update(zip(op.results, results, strict=True))

        def copy_of(value: Value) -> Value:
            if value not in copies:  # It derives from constants, so it is recomputed here.
                assert value.op is not None
                copy_op(value.op)
            return copies[value]

        for op in region.ops:
            copy_op(op)
        return self.finish(
            builder, [(output_name(i), copy_of(v)) for i, v in enumerate(region.returns)]
        )


def _widen(carried: Type, returned: Value) -> Type:
    """A type that covers both a carried value's type and what the loop body returns for it."""
    if not types.is_tensor(carried):
        return types.erase_dim_names(types.join(carried, returned.type))
    if types.dtype_of(carried) != types.dtype_of(returned.type):
        raise RuleError(f"a loop turns a {carried} into a {returned.type}")
    return types.erase_dim_names(types.join_tensors(carried, returned.type))
