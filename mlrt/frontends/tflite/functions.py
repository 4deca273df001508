"""Branches and loops, whose bodies are written as if they were inline.

A body is drafted in its caller, where it may use any value. Its ops are then moved to a function
of their own, and what they use from outside becomes parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import attrs

from mlrt.errors import ProgramError
from mlrt.frontends.tflite.emitter import Emitter, dtype
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Function, Location, Op, Port, Signature, Value, output_name
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.types import RuleError, TensorType, Type

# Takes the carried values; gives the next ones, and then whether to go on.
Step = Callable[[Sequence[Value]], Sequence[Value]]
_MAX_RANK = 6  # As many dimensions as most of LiteRT's kernels take.
_CONSTANT_DEPTH = 6  # Enough for weights that are dequantized, joined and transposed.


@attrs.frozen
class _Draft:
    params: Sequence[Value]
    ops: Sequence[Op]
    returns: Sequence[Value]

    def captured(self) -> list[Value]:
        own = {*self.params, *(value for op in self.ops for value in op.results)}
        used = [*(value for op in self.ops for value in op.operands), *self.returns]
        return [v for v in dict.fromkeys(used) if v not in own and not _from_constants(v)]


def _from_constants(x: Value, depth: int = _CONSTANT_DEPTH) -> bool:
    """Such values are computed again inside the function, where they then fold."""
    if x.op is None or not depth or not is_droppable(x.op) or len(x.op.operands) > 4:
        return False
    return all(_from_constants(operand, depth - 1) for operand in x.op.operands)


class Functions:
    """The module's functions so far."""

    def __init__(self) -> None:
        self.built: dict[str, Function] = {}
        self._signatures: dict[str, Signature] = {}
        self._numbers = itertools.count()

    def start(self, name: str, params: Sequence[Port], place: Location, exported: bool) -> Builder:
        return Builder(Signature(name, tuple(params), (), place, exported), self._signatures)

    def finish(self, builder: Builder, results: Sequence[tuple[str, Value]]) -> FunctionRef:
        ports = tuple(Port(name, types.public(value.type)) for name, value in results)
        signature = builder.signature = attrs.evolve(builder.signature, results=ports)
        self.built[signature.name] = builder.finish([v for _, v in results], signature.location)
        self._signatures[signature.name] = signature
        return FunctionRef(signature.name)

    def choose(
        self, node: Emitter, condition: Value, *branches: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        drafts = [self._draft(node, [], lambda _, run=run: run()) for run in branches]  # type: ignore[misc]
        captured = list(dict.fromkeys(value for draft in drafts for value in draft.captured()))
        given = {
            role: self._lift(node, role, draft, captured)
            for role, draft in zip(("then", "else"), drafts, strict=True)
        }
        return node.builder.emit(control.COND, [condition, *captured], given, node.location)

    def for_each_rank(
        self, node: Emitter, x: Value, body: Callable[[Value], Sequence[Value]]
    ) -> Sequence[Value]:
        """`body(x)` for an unranked `x`: a branch for each rank that `body` accepts."""

        def ranked(rank: int) -> Sequence[Value]:
            type = TensorType(dtype(x), (dims.UNKNOWN,) * rank)
            return body(node.builder.emit(control.CAST, [x], {}, node.location, [type])[0])

        drafts, refusals = {}, []
        for rank in range(_MAX_RANK + 1):
            try:
                drafts[rank] = self._draft(node, [], lambda _, rank=rank: ranked(rank))  # type: ignore[misc]
            except (ProgramError, ValueError, LookupError) as error:
                refusals.append(error)
        if not drafts:
            raise refusals[-1]
        if len(drafts) == 1:
            return ranked(*drafts)
        # Any other rank fails the cast of the branch that it falls into.
        actual = node.size(node.emit("np.shape", x), 0)
        below = node.emit("np.less", node.constant([*drafts][:-1], I64), actual)
        index = node.emit("np.sum", node.cast(below, I64))
        captured = list(dict.fromkeys(v for draft in drafts.values() for v in draft.captured()))
        branches = [self._lift(node, "rank", draft, captured) for draft in drafts.values()]
        given = {"branches": branches}
        return node.builder.emit(control.CASE, [index, *captured], given, node.location)

    def repeat(
        self, node: Emitter, condition: Value, carried: Sequence[Value], step: Step
    ) -> Sequence[Value]:
        wanted = [types.anonymous(value.type) for value in carried]
        while True:  # Whatever a trip may change about a shape is forgotten, until nothing is.
            draft = self._draft(node, wanted, step)
            wider = list(map(_covering, wanted, draft.returns))
            if wider == wanted:
                break
            wanted = wider
        captured = draft.captured()
        *following, again = draft.returns
        draft = attrs.evolve(draft, returns=[*following, *captured, again])
        given = {"body": self._lift(node, "body", draft, captured)}
        operands = [condition, *carried, *captured]
        return node.builder.emit(control.WHILE, operands, given, node.location)[: len(carried)]

    def _draft(self, node: Emitter, params: Sequence[Type], body: Step) -> _Draft:
        def fresh(_: dims.Sym) -> dims.Sym:
            return dims.symbol(f"?carried{next(self._numbers)}")

        ops, start = node.builder.ops, len(node.builder.ops)
        values = [Value(types.map_dims(type, fresh)) for type in params]
        try:
            returns = body(values)
            return _Draft(values, ops[start:], returns)
        finally:
            del ops[start:]

    def _lift(
        self, node: Emitter, role: str, draft: _Draft, captured: Sequence[Value]
    ) -> FunctionRef:
        params = [*draft.params, *captured]
        ports = [Port(f"arg{i}", types.anonymous(value.type)) for i, value in enumerate(params)]
        # No signature's key has a slash, so none can have this name.
        builder = self.start(f"{role}/{next(self._numbers)}", ports, node.location, False)
        moved = dict(zip(params, builder.params, strict=True))

        def copy(op: Op) -> None:
            moved.update(zip(op.results, builder.copy(op, [*map(local, op.operands)]), strict=True))

        def local(value: Value) -> Value:
            if value not in moved:
                assert value.op is not None
                copy(value.op)
            return moved[value]

        for op in draft.ops:
            copy(op)
        return self.finish(
            builder, [(output_name(i), local(v)) for i, v in enumerate(draft.returns)]
        )


def _covering(wanted: Type, returned: Value) -> Type:
    if not types.is_tensor(wanted):
        return wanted
    if types.dtype_of(wanted) != types.dtype_of(returned.type):
        raise RuleError(f"a loop turns a {wanted} into a {returned.type}")
    return types.anonymous(types.covering(wanted, returned.type))
