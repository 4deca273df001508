"""An abstract interpreter that follows the batch axis through a function and its callees.

It rebuilds each op on operands whose batch axis has the size `BATCH_SIZE`, so that type inference
shows where that size goes, and gives each value a `State`. A value whose rows cannot be proved
independent is `Mixed`. That is an error only if the value reaches a result or an effect.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

import attrs

from mlrt.batching.batch_axis import exporter_idioms
from mlrt.batching.batch_axis.states import (
    BATCH_SIZE,
    EMPTY_LIST,
    INVARIANT,
    MOVES_BATCH_AXIS,
    NO_RULE,
    Batched,
    Mixed,
    RowsMayMix,
    State,
    depends_on_batch_size,
)
from mlrt.batching.batch_axis.transfer import result_state
from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes.rejoin import rejoin
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.kernel import Kernel, KernelKind
from mlrt_ops.core.types import ListType, RuleError, TensorType, Type
from mlrt_ops.kernels.concatenate import CONCATENATE

SHARED = -1  # In place of a batch axis: every request has the whole value.
EVERYTHING = "*"  # In place of a kernel's name in `assumed`: trust the whole function.
_USER_KERNEL = "is your own kernel"
_MAX_DEPTH = 64  # Of nested calls. It also stops recursion.
_MAX_VISITS = 64  # Of an op, on average, so that nested calls and loops take bounded time.
_ALLOCATES = (control.ALLOCATE, control.ALLOCATE_CONTROL)
_ORDERING_OPS = (
    control.AWAIT_HANDLE,
    control.AWAIT_ALL_HANDLE,
    control.PROMISE_CONTROL,
    control.AWAIT_CONTROL,
    control.AWAIT_ALL_CONTROL,
)


@attrs.frozen
class ResultAxis:
    """The batch axis and the inferred type of a result of the function."""

    axis: int  # The result's batch axis, or SHARED.
    type: Type  # A size that does not follow from the parameters' sizes is unknown or internal.


def infer_result_axes(
    module: Module, name: str, axes: Sequence[int], assumed: Collection[str] = ()
) -> list[ResultAxis]:
    """Return the batch axis of each result of function `name`, given its parameters' `axes`.

    The user's kernels in `assumed` are trusted to keep rows apart, along their first axis.
    Raises `ProgramError` if rows may mix, unless `assumed` holds EVERYTHING.
    """
    signature = module.functions[name].signature
    if EVERYTHING in assumed:
        try:
            return infer_result_axes(module, name, axes)
        except ProgramError:
            declared = (port.type for port in signature.results)
            return [ResultAxis(_guess_axis(signature, axes, type), type) for type in declared]
    interpreter, symbol_ids = _Interpreter(module, assumed), itertools.count()

    def name_size(size: Sym) -> Dim:
        return dims.symbol(f"#size{next(symbol_ids)}") if size is UNKNOWN else size

    params = []
    for port, axis in zip(signature.params, axes, strict=True):
        state = INVARIANT if axis == SHARED else Batched(axis)
        params.append(interpreter.new_input(types.map_dims(port.type, name_size), state))
    results = []
    values = interpreter.visit_function(name, params, 0)
    for port, value in zip(signature.results, values, strict=True):
        result_axis = _result_axis(value.type, interpreter.states[value])
        if result_axis is None:
            location = value.op.location if value.op else signature.location
            raise location.error(
                f"@{name} cannot be batched: its result {port.name!r} is not a tensor with one "
                "slice for each row of the batch"
            )
        results.append(ResultAxis(result_axis, value.type))
    return results


def _result_axis(type: Type, state: State) -> int | None:
    """Return the axis along which to split a result, or SHARED, or None if there is none."""
    if isinstance(state, Mixed):
        raise _refusal(state)
    if not types.is_tensor(type):
        return None
    if not isinstance(state, Batched):
        return SHARED if state is INVARIANT else None
    shape = types.shape_of(type)
    return state.axis if not shape or shape[state.axis] == BATCH_SIZE else None


def _guess_axis(signature: Signature, axes: Sequence[int], result: Type) -> int:
    """Guess a result's batch axis: the first with a batch size, or else a symbolic size, or 0."""
    ports = zip(signature.params, axes, strict=True)
    batch_sizes = {port.type.shape[axis] for port, axis in ports if axis != SHARED}  # type: ignore[union-attr]
    shape = types.shape_of(result)
    batch_sized = [axis for axis, size in enumerate(shape) if size in batch_sizes - {UNKNOWN}]
    symbolic = [axis for axis, size in enumerate(shape) if isinstance(size, Sym)]
    return (batch_sized or symbolic or [0])[0]


def _blame(op: Op, error: RowsMayMix | RuleError) -> Mixed:
    """Return the state of the results of `op`, whose interpretation raised `error`."""
    if isinstance(error, RuleError):
        return Mixed(op, f"fails on a batch: {error}")
    (cause,) = error.args
    return cause if isinstance(cause, Mixed) else Mixed(op, cause)


def _refusal(mixed: Mixed) -> ProgramError:
    kernel = mixed.op.definition
    if mixed.reason.startswith(_USER_KERNEL):
        advice = f"[{kernel.name!r}] if it keeps rows apart"
    else:
        advice = "True to batch it all the same"
    return mixed.op.location.error(
        f"an answer could depend on its batch-mates, because {kernel.name} {mixed.reason}. "
        f"Give assume_independent={advice}."
    )


def _with_batch_size(type: Type, axis: int) -> Type:
    if not isinstance(type, TensorType) or axis >= type.rank:
        return type
    return TensorType(type.dtype, (*type.shape[:axis], BATCH_SIZE, *type.shape[axis + 1 :]))


class _Interpreter:
    """Rebuilds the ops of a module, and records the state of each new value in `states`."""

    def __init__(self, module: Module, assumed: Collection[str]) -> None:
        self._module, self._assumed = module, assumed
        self._symbol_ids = itertools.count()
        self._builder = Builder(Signature("", (), ()), module.signatures, self._symbol_ids)
        self._functions: dict[str, Function] = {}
        self._futures: dict[Value, Value] = {}  # From future to promise, and promise to value.
        self._concatenated: dict[Op, list[Value]] = {}  # Each concatenation's latest operands.
        self._budget = _MAX_VISITS * sum(len(f.ops) for f in module.functions.values())
        self.states: dict[Value, State] = {}

    def new_input(self, type: Type, state: State) -> Value:
        """Return a new value of `type`, whose batch axis, if it has one, has size `BATCH_SIZE`."""
        if isinstance(state, Batched):
            type = _with_batch_size(type, state.axis)
        return self._new_value(type, state)

    def visit_function(self, name: str, arguments: Sequence[Value], depth: int) -> list[Value]:
        """Interpret function `name` on `arguments`, and return its results."""
        if name not in self._functions:
            self._functions[name] = rejoin(self._module, name)
        function = self._functions[name]
        self._budget -= len(function.ops)
        if depth > _MAX_DEPTH or self._budget < 0:
            raise function.signature.location.error(
                f"@{name} is recursive, or nested too deeply, to prove that its rows are "
                "independent. Give assume_independent=True to batch it all the same."
            )
        rebuilt = dict(zip(function.params, arguments, strict=True))
        for op in function.ops:
            operands = [rebuilt[value] for value in op.operands]
            try:
                results = self._visit_op(op, operands, depth + 1)
            except (RowsMayMix, RuleError) as error:
                mixed = _blame(op, error)
                if not (isinstance(op.definition, Kernel) and op.definition.effects.pure):
                    raise _refusal(mixed) from None
                results = [self.new_input(types.erase_dim_names(x.type), mixed) for x in op.results]
            rebuilt.update(zip(op.results, results, strict=True))
        return [rebuilt[value] for value in function.returns]

    def _record(self, value: Value, state: State) -> Value:
        """Record the state of `value`, and return the value.

        Small invariant integers get a symbol for each unknown element, since they may become sizes.
        """
        self.states[value], type = state, value.type
        if state is INVARIANT and isinstance(type, TensorType) and type.dtype == dtypes.I64:
            count = dims.static_size(type.shape)
            if count is not None and count <= types.MAX_RANK:
                elements = type.values or (UNKNOWN,) * count
                named = (
                    dims.symbol(f"?{next(self._symbol_ids)}") if x is UNKNOWN else x
                    for x in elements
                )
                value.type = attrs.evolve(type, values=tuple(named))
        return value

    def _visit_op(self, op: Op, operands: list[Value], depth: int) -> Sequence[Value]:
        definition, callees = op.definition, list(op.callees())
        if isinstance(definition, Kernel):
            if definition.builtin:
                return [self._visit_kernel(op, definition, operands)]
            return self._visit_user_kernel(op, definition, operands)
        if definition is control.CALL:
            return self.visit_function(callees[0], operands, depth)
        if definition is control.BATCH:
            count = len(self._module.functions[callees[0]].params)
            if EVERYTHING not in op.attributes.get("assume_independent", ()):
                return self.visit_function(callees[0], operands[:count], depth)
        if definition in (control.COND, control.CASE, control.WHILE):
            self._require_invariant(operands[0])
            if definition is control.WHILE:
                return self._visit_loop(op, callees[0], operands[1:], depth)
            branches = [self.visit_function(name, operands[1:], depth) for name in callees]
            return [self._merge_branches(op, values) for values in zip(*branches, strict=True)]
        if definition is control.CAST:
            return [self._visit_cast(operands[0], op.results[0].type)]
        if definition is control.READ_VARIABLE:
            return [self.new_input(op.attributes["variable"].type, INVARIANT)]
        return self._visit_stream_op(op, operands, depth)

    def _visit_stream_op(self, op: Op, operands: list[Value], depth: int) -> Sequence[Value]:
        """Interpret an op on streams, promises or futures. Any other control op is refused.

        A stream is interpreted where it starts, so it may await only promises set by then.
        """
        definition = op.definition
        if definition in (control.AWAIT, control.AWAIT_ALL):
            values = []
            for value in operands:
                visited = set()
                while value in self._futures and value not in visited:
                    visited.add(value)
                    value = self._futures[value]
                if not types.is_data(value.type):
                    raise RowsMayMix("waits for a value that cannot be followed")
                values.append(value)
            return [self._visit_cast(v, r.type) for v, r in zip(values, op.results, strict=True)]
        results = [self.new_input(value.type, INVARIANT) for value in op.results]
        if definition is control.ASYNC:
            self.visit_function(next(op.callees()), operands, depth)
        elif definition in _ALLOCATES:
            half = len(results) // 2
            self._futures.update(zip(results[half:], results[:half], strict=True))
        elif definition in (control.SET_PROMISE, control.PROMISE_FUTURE):
            self._futures[operands[0]] = operands[1]
        elif definition in control.WRITES or getattr(definition, "order", None):
            raise RowsMayMix("changes what other requests see")
        elif definition not in _ORDERING_OPS:
            raise RowsMayMix(NO_RULE)
        return results

    def _require_unmixed(self, operands: Sequence[Value]) -> list[State]:
        states = [self.states[value] for value in operands]
        for state in states:
            if isinstance(state, Mixed):
                raise RowsMayMix(state)
        return states

    def _visit_kernel(self, op: Op, kernel: Kernel, operands: list[Value]) -> Value:
        producer = op.operands[0].op if operands else None
        if producer in self._concatenated:
            column = exporter_idioms.extracted_column(op, producer, self._concatenated[producer])
            if column is not None:
                op, operands = attrs.evolve(op, attributes={"key": "..., 0"}), [column]
        if kernel is CONCATENATE:
            self._concatenated[op] = operands
        states = self._require_unmixed(operands)
        try:
            rebuilt = exporter_idioms.rebuild_op(self._builder, op, kernel, operands)
        except ProgramError:
            raise RowsMayMix("does not take a batch of every size") from None
        result, state = rebuilt.results[0], result_state(rebuilt, kernel, states)
        if isinstance(state, Batched) and kernel.kind is KernelKind.LIST:
            return self.new_input(result.type, state)
        return self._record(result, state)

    def _visit_user_kernel(self, op: Op, kernel: Kernel, operands: list[Value]) -> list[Value]:
        """Interpret a user's kernel, which may take batched operands only if it is `assumed`."""
        states = self._require_unmixed(operands)
        results = [types.erase_dim_names(value.type) for value in op.results]
        if all(state is INVARIANT for state in states):
            if kernel.effects.pure or kernel.name in self._assumed:
                return [self.new_input(type, INVARIANT) for type in results]
            raise RowsMayMix(f"{_USER_KERNEL}, and would run once for a whole batch")
        if kernel.name not in self._assumed:
            raise RowsMayMix(f"{_USER_KERNEL}, which mlrt cannot see into")
        for value, state in zip(operands, states, strict=True):
            # An operand of unknown rank is trusted to lead with the batch.
            shape = value.type.shape if isinstance(value.type, TensorType) else (BATCH_SIZE,)
            batch_axis_is_first = state == Batched(0) and shape[:1] == (BATCH_SIZE,)
            if not (batch_axis_is_first or state is INVARIANT):
                raise RowsMayMix("takes a tensor whose first axis is not the batch")
        if not all(types.is_tensor(type) and getattr(type, "rank", 1) for type in results):
            raise RowsMayMix("gives a result that has no axis for the batch")
        return [self.new_input(type, Batched(0)) for type in results]

    def _require_invariant(self, selector: Value) -> None:
        if self._require_unmixed([selector]) != [INVARIANT]:
            raise RowsMayMix("decides once for a whole batch")

    def _visit_cast(self, value: Value, declared: Type) -> Value:
        """Return `value` with the static sizes of `declared`, except where the batch size is.

        The run-time check is safe to ignore: if it fails for a batch, the requests run alone.
        """
        state, old = self.states[value], value.type
        if isinstance(old, TensorType) and isinstance(declared, TensorType):
            pairs = zip(old.shape, declared.shape, strict=False)
            shape = [
                b if isinstance(b, int) and not depends_on_batch_size(a) else a for a, b in pairs
            ]
            if tuple(shape) == old.shape or old.rank != declared.rank:
                return value
            return self._new_value(TensorType(old.dtype, tuple(shape)), state)
        if isinstance(declared, TensorType) and state is INVARIANT:
            return self.new_input(types.erase_dim_names(declared), INVARIANT)
        return value

    def _merge_branches(self, op: Op, values: Sequence[Value]) -> Value:
        """Return a value that covers all of `values`, the branches' alternatives for one result."""
        alternatives = [(value.type, self.states[value]) for value in values]
        return self._new_value(*functools.reduce(functools.partial(_join, op), alternatives))

    def _new_value(self, type: Type, state: State) -> Value:
        return self._record(self._builder.parameter(type), state)

    def _visit_loop(self, op: Op, body: str, initial: list[Value], depth: int) -> list[Value]:
        """Visit the body until the types and states of the carried values reach a fixed point."""
        carried = [(value.type, self.states[value]) for value in initial]
        while True:  # Every round but the last loosens a size or a state, so this ends.
            arguments = [self._new_value(type, state) for type, state in carried]
            *results, condition = self.visit_function(body, arguments, depth)
            self._require_invariant(condition)
            joined = [
                _join(op, before, (result.type, self.states[result]))
                for before, result in zip(carried, results, strict=True)
            ]
            if joined == carried:
                return [self._new_value(type, state) for type, state in joined]
            carried = joined


def _join(op: Op, a: tuple[Type, State], b: tuple[Type, State]) -> tuple[Type, State]:
    """Return the type and state that cover `a` and `b`, blaming `op` if their batch axes differ."""
    (a_type, a_state), (b_type, b_state) = a, b
    type = types.join(a_type, b_type)
    if a_state is EMPTY_LIST:
        a_state = b_state
    elif b_state is EMPTY_LIST:
        b_state = a_state
    for state in (a_state, b_state):
        if isinstance(state, Mixed):
            return type, state
    if isinstance(a_state, Batched):
        shape = types.shape_of(type)
        keeps_batch_size = bool(shape and depends_on_batch_size(shape[a_state.axis]))
        types_agree = isinstance(type, ListType) or keeps_batch_size
    else:
        types_agree = a_state in (INVARIANT, EMPTY_LIST) or a_type == b_type
    if a_state == b_state and types_agree:
        return type, a_state
    return type, Mixed(op, MOVES_BATCH_AXIS)
