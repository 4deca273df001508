"""Follows the batch through a function, and through those that it calls.

The ops are built again on operands whose batch axis has one symbol for its size, so that type
inference says where that size goes. Whatever cannot be proved apart counts as mixed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

import attrs

from mlrt.batching.batch_axis import idioms
from mlrt.batching.batch_axis.kernels import state_of
from mlrt.batching.batch_axis.states import (
    BATCH,
    EMPTY,
    SAME,
    Mixed,
    Mixes,
    Rows,
    State,
    counts_rows,
)
from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes.rejoin import rejoin
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType, RuleError, TensorType, Type

SHARED = -1  # In place of a batch axis: every request has the whole value.
EVERYTHING = "*"  # In place of a kernel's name.
_OWN = "is your own kernel"
_MAX_DEPTH = 64
_MAX_VISITS = 64  # Of an op, on average, so that nested calls and loops take bounded time.
_ALLOCATES = (control.ALLOCATE, control.ALLOCATE_CONTROL)
_ONLY_ORDER = (
    control.AWAIT_HANDLE,
    control.AWAIT_ALL_HANDLE,
    control.PROMISE_CONTROL,
    control.AWAIT_CONTROL,
    control.AWAIT_ALL_CONTROL,
)


@attrs.frozen
class Found:
    """A result."""

    axis: int  # That of its rows, or SHARED.
    type: Type  # A size that does not follow from the parameters' is unknown, or hidden.


def analyse(
    module: Module, name: str, axes: Sequence[int], assumed: Collection[str] = ()
) -> list[Found]:
    """`axes` has the batch axis of each parameter. Raises `ProgramError` if rows may mix.

    The kernels in `assumed` are taken to keep rows apart, and to give them along their first axis.
    """
    signature, walk = module.functions[name].signature, _Walk(module, assumed)
    if EVERYTHING in assumed:
        try:
            return analyse(module, name, axes)
        except ProgramError:
            results = (port.type for port in signature.results)
            return [Found(_declared_axis(signature, axes, type), type) for type in results]
    numbers = itertools.count()

    def named(size: Sym) -> Dim:
        return dims.symbol(f"#size{next(numbers)}") if size is UNKNOWN else size

    params = [
        walk.parameter(types.map_dims(port.type, named), SAME if axis == SHARED else Rows(axis))
        for port, axis in zip(signature.params, axes, strict=True)
    ]
    found = []
    for port, value in zip(signature.results, walk.function(name, params, 0), strict=True):
        state, shape = walk.states[value], getattr(value.type, "shape", None)
        if isinstance(state, Mixed):
            raise _refusal(state)
        if state is SAME and types.is_tensor(value.type):
            found.append(Found(SHARED, value.type))
        elif isinstance(state, Rows) and (
            shape[state.axis] == BATCH if shape else types.is_tensor(value.type)
        ):
            found.append(Found(state.axis, value.type))
        else:
            place = value.op.location if value.op else signature.location
            raise place.error(
                f"@{name} cannot be batched: its result {port.name!r} is not a tensor with one "
                "slice for each row of the batch"
            )
    return found


def _declared_axis(signature: Signature, axes: Sequence[int], result: Type) -> int:
    ports = zip(signature.params, axes, strict=True)
    sizes = {port.type.shape[axis] for port, axis in ports if axis != SHARED}  # type: ignore[union-attr]
    shape = getattr(result, "shape", ())
    named = [at for at, size in enumerate(shape) if size in sizes - {UNKNOWN}]
    free = [at for at, size in enumerate(shape) if isinstance(size, Sym)]
    return (named or free or [0])[0]


def _refusal(mixed: Mixed) -> ProgramError:
    kernel = mixed.op.definition
    own = mixed.reason.startswith(_OWN)
    way = f"[{kernel.name!r}] if it keeps rows apart" if own else "True to batch it all the same"
    return mixed.op.location.error(
        f"an answer could depend on its batch-mates, because {kernel.name} {mixed.reason}. "
        f"Give assume_independent={way}."
    )


def _with_rows(type: Type, axis: int) -> Type:
    if not isinstance(type, TensorType) or axis >= type.rank:
        return type
    return TensorType(type.dtype, (*type.shape[:axis], BATCH, *type.shape[axis + 1 :]))


class _Walk:
    def __init__(self, module: Module, assumed: Collection[str]) -> None:
        self._module, self._assumed = module, assumed
        self._numbers = itertools.count()
        self._builder = Builder(Signature("", (), ()), module.signatures, self._numbers)
        self._functions: dict[str, Function] = {}
        self._futures: dict[Value, Value] = {}  # From a future to its promise, and on to a value.
        self._joined: dict[Op, list[Value]] = {}  # The operands that each concatenation last had.
        self._budget = _MAX_VISITS * sum(len(each.ops) for each in module.functions.values())
        self.states: dict[Value, State] = {}

    def parameter(self, type: Type, state: State) -> Value:
        """A value that has one slice for each row, if it has rows."""
        return self._unnamed(
            _with_rows(type, state.axis) if isinstance(state, Rows) else type, state
        )

    def function(self, name: str, arguments: Sequence[Value], depth: int) -> list[Value]:
        if name not in self._functions:
            self._functions[name] = rejoin(self._module, name)
        function = self._functions[name]
        self._budget -= len(function.ops)
        if depth > _MAX_DEPTH or self._budget < 0:
            raise function.signature.location.error(
                f"@{name} is recursive, or nested too deeply, to prove that its rows are "
                "independent. Give assume_independent=True to batch it all the same."
            )
        new = dict(zip(function.params, arguments, strict=True))
        for op in function.ops:
            operands = [new[value] for value in op.operands]
            try:
                results = self._op(op, operands, depth + 1)
            except (Mixes, RuleError) as error:
                mixed = error.args[0] if isinstance(error, Mixes) else f"fails on a batch: {error}"
                mixed = mixed if isinstance(mixed, Mixed) else Mixed(op, mixed)
                if not (isinstance(op.definition, Kernel) and op.definition.effects.pure):
                    raise _refusal(mixed) from None
                results = [self.parameter(types.anonymous(x.type), mixed) for x in op.results]
            new.update(zip(op.results, results, strict=True))
        return [new[value] for value in function.returns]

    def _noted(self, value: Value, state: State) -> Value:
        """Small integers that no row affects get symbols, since they may go on to be sizes."""
        self.states[value], type = state, value.type
        if state is SAME and isinstance(type, TensorType) and type.dtype == dtypes.I64:
            count = dims.static_size(type.shape)
            if count is not None and count <= types.MAX_RANK:
                known = type.values or (UNKNOWN,) * count
                named = (
                    dims.symbol(f"?{next(self._numbers)}") if x is UNKNOWN else x for x in known
                )
                value.type = attrs.evolve(type, values=tuple(named))
        return value

    def _op(self, op: Op, operands: list[Value], depth: int) -> Sequence[Value]:
        definition, callees = op.definition, list(op.callees())
        if isinstance(definition, Kernel):
            if definition.builtin:
                return [self._kernel(op, definition, operands)]
            return self._user_kernel(op, definition, operands)
        if definition is control.CALL:
            return self.function(callees[0], operands, depth)
        if definition is control.BATCH:
            count = len(self._module.functions[callees[0]].params)
            if EVERYTHING not in op.attributes.get("assume_independent", ()):
                return self.function(callees[0], operands[:count], depth)
        if definition in (control.COND, control.CASE, control.WHILE):
            self._require_same(operands[0])
            if definition is control.WHILE:
                return self._loop(op, callees[0], operands[1:], depth)
            branches = [self.function(name, operands[1:], depth) for name in callees]
            return [self._either(op, values) for values in zip(*branches, strict=True)]
        if definition is control.CAST:
            return [self._cast(operands[0], op.results[0].type)]
        if definition is control.READ_VARIABLE:
            return [self.parameter(op.attributes["variable"].type, SAME)]
        return self._stream_op(op, operands, depth)

    def _stream_op(self, op: Op, operands: list[Value], depth: int) -> Sequence[Value]:
        """A stream is followed where it starts, so it may await only what is set by then."""
        definition = op.definition
        if definition in (control.AWAIT, control.AWAIT_ALL):
            values = []
            for value in operands:
                seen = set()
                while value in self._futures and value not in seen:
                    seen.add(value)
                    value = self._futures[value]
                if not types.is_data(value.type):
                    raise Mixes("waits for a value that cannot be followed")
                values.append(value)
            return [self._cast(v, r.type) for v, r in zip(values, op.results, strict=True)]
        results = [self.parameter(value.type, SAME) for value in op.results]
        if definition is control.ASYNC:
            self.function(next(op.callees()), operands, depth)
        elif definition in _ALLOCATES:
            half = len(results) // 2
            self._futures.update(zip(results[half:], results[:half], strict=True))
        elif definition in (control.SET_PROMISE, control.PROMISE_FUTURE):
            self._futures[operands[0]] = operands[1]
        elif definition in control.WRITES or getattr(definition, "order", None):
            raise Mixes("changes what other requests see")
        elif definition not in _ONLY_ORDER:
            raise Mixes("is not known to keep the rows of a batch apart")
        return results

    def _require_unmixed(self, operands: Sequence[Value]) -> list[State]:
        states = [self.states[value] for value in operands]
        for state in states:
            if isinstance(state, Mixed):
                raise Mixes(state)
        return states

    def _kernel(self, op: Op, kernel: Kernel, operands: list[Value]) -> Value:
        join = op.operands[0].op if operands else None
        if join in self._joined and (part := idioms.column(op, self._joined[join], join)):
            op, operands = attrs.evolve(op, attributes={"key": "..., 0"}), [part]
        if kernel.name == "np.concatenate":
            self._joined[op] = operands
        states = self._require_unmixed(operands)
        try:
            made = idioms.rebuilt(self._builder, op, kernel, operands)
        except ProgramError:
            raise Mixes("does not take a batch of every size") from None
        result, state = made.results[0], state_of(made, kernel, states)
        if isinstance(state, Rows) and kernel.name.startswith("mlrt.list"):
            return self.parameter(result.type, state)
        return self._noted(result, state)

    def _user_kernel(self, op: Op, kernel: Kernel, operands: list[Value]) -> list[Value]:
        states = self._require_unmixed(operands)
        results = [types.anonymous(value.type) for value in op.results]
        if all(state is SAME for state in states):
            if kernel.effects.pure or kernel.name in self._assumed:
                return [self.parameter(type, SAME) for type in results]
            raise Mixes(f"{_OWN}, and would run once for a whole batch")
        if kernel.name not in self._assumed:
            raise Mixes(f"{_OWN}, which mlrt cannot see into")
        for value, state in zip(operands, states, strict=True):
            leads = state == Rows(0) and getattr(value.type, "shape", (BATCH,))[:1] == (BATCH,)
            if not (leads or state is SAME):
                raise Mixes("takes a tensor whose first axis is not the batch")
        if not all(types.is_tensor(type) and getattr(type, "rank", 1) for type in results):
            raise Mixes("gives a result that has no axis for the batch")
        return [self.parameter(type, Rows(0)) for type in results]

    def _require_same(self, selector: Value) -> None:
        if self._require_unmixed([selector]) != [SAME]:
            raise Mixes("decides once for a whole batch")

    def _cast(self, value: Value, declared: Type) -> Value:
        """If it fails for a batch, its requests run alone. So it only adds to what is known."""
        state, old = self.states[value], value.type
        if isinstance(old, TensorType) and isinstance(declared, TensorType):
            pairs = zip(old.shape, declared.shape, strict=False)
            shape = [b if isinstance(b, int) and not counts_rows(a) else a for a, b in pairs]
            if tuple(shape) == old.shape or old.rank != declared.rank:
                return value
            return self._unnamed(TensorType(old.dtype, tuple(shape)), state)
        if isinstance(declared, TensorType) and state is SAME:
            return self.parameter(types.anonymous(declared), SAME)
        return value

    def _either(self, op: Op, values: Sequence[Value]) -> Value:
        """One of `values`, chosen in the same way for any batch."""
        known = [(value.type, self.states[value]) for value in values]
        return self._unnamed(*functools.reduce(functools.partial(_joined, op), known))

    def _unnamed(self, type: Type, state: State) -> Value:
        return self._noted(self._builder.parameter(type), state)

    def _loop(self, op: Op, body: str, initial: list[Value], depth: int) -> list[Value]:
        known = [(value.type, self.states[value]) for value in initial]
        while True:  # A round that is not the last loosens a size or a state, so this ends.
            *after, again = self.function(body, [self._unnamed(*each) for each in known], depth)
            self._require_same(again)
            pairs = zip(known, after, strict=True)
            before, known = known, [_joined(op, old, (x.type, self.states[x])) for old, x in pairs]
            if known == before:
                return [self._unnamed(*each) for each in known]


def _joined(op: Op, a: tuple[Type, State], b: tuple[Type, State]) -> tuple[Type, State]:
    type = types.either(a[0], b[0])
    first, second = (
        other if mine is EMPTY else mine for mine, other in ((a[1], b[1]), (b[1], a[1]))
    )
    for state in (first, second):
        if isinstance(state, Mixed):
            return type, state
    alike = first in (SAME, EMPTY) or a[0] == b[0]
    if isinstance(first, Rows):
        shape = getattr(type, "shape", None)
        alike = isinstance(type, ListType) or bool(shape and counts_rows(shape[first.axis]))
    if first == second and alike:
        return type, first
    return type, Mixed(op, "does not keep the rows in one place")
