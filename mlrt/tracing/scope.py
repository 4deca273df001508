"""The function that is being recorded, and those that enclose it.

A branch or a loop's body is a function of its own, which takes what it uses from outside as extra
parameters. While recording, a symbol means the same size in all the scopes of a trace, so shapes
carry over. `Scope.finish` then rebuilds the function with symbols of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlrt.batching.batcher import Batcher
from mlrt.errors import ProgramError, TraceError
from mlrt.ir import control
from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.graph import (
    Control,
    Function,
    Location,
    Module,
    Op,
    Port,
    Signature,
    Value,
    output_name,
)
from mlrt.tracing.captured_state import CapturedState
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.observation.profile_hook import ProfileHook
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.kernels.shapes import CONST, DIMS

if TYPE_CHECKING:
    from mlrt.tracing.loop_types import LoopTypes

ACTIVE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("mlrt.scope", default=None)


def current() -> Scope:
    scope = ACTIVE.get()
    if scope is None or not scope.is_open or scope.trace.thread != threading.get_ident():
        raise leaked_tracer_error()
    return scope


def call_with_observation(
    on: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function`, with its calls observed or not: mlrt's own work is faster without."""
    scope = ACTIVE.get()
    if scope is None or scope.trace.hook is None or scope.trace.thread != threading.get_ident():
        return function(*args, **kwargs)
    return scope.trace.hook.switched(on, function, *args, **kwargs)


def leaked_tracer_error() -> TraceError:
    return trace_error(
        "this traced value is used outside the function, branch or thread that made it",
        "Return it from there instead of storing it; to keep it between calls, use mlrt.Variable.",
    )


def uncatchable_error(problem: str, instead: str = "") -> TraceError:
    """For what NumPy would have done: a handler in the traced code must not take another path."""
    error = current().trace.refused = trace_error(problem, instead)
    return error


class Trace:
    """What the scopes of one program share."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self.thread = threading.get_ident()
        self.functions: dict[str, Function] = {}
        self.signatures: dict[str, Signature] = {}
        self.numbers = itertools.count()
        self.refused: TraceError | None = None  # Stands even if the traced code catches it.
        self.adopted: dict[tuple[Module, str], FunctionRef] = {}
        self.batchers: dict[str, Batcher] = {}  # Of adopted programs, by their callees' new names.
        self.size_names: dict[Dim, set[str]] = {}  # See the module of that name.
        self.surroundings: CapturedState | None = (
            None  # Of the exported function that is being recorded.
        )
        self.context_variables: Sequence[contextvars.ContextVar[Any]] = ()  # That it depends on.
        self.hook: ProfileHook | None = None  # Through which the running function is observed.
        self.open_tapes = 0
        self._errors = np.geterr()
        self._reserved = reserved
        self._borrowed: list[list[weakref.ref[Array]]] = []
        self._snapshots: dict[object, Array] = {}

    def snapshot(self, array: Array) -> Array:
        """A copy, so that later writes to `array` change nothing; one for all its uses."""
        owners = [x for x in (array, array.base) if isinstance(x, np.ndarray)]
        self._borrowed.append([weakref.ref(x) for x in owners])
        stored = dtypes.compact(array)
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        known = self._snapshots.get(key)
        if known is None or dtypes.compact(known).tobytes() != stored.tobytes():
            known = self._snapshots[key] = np.broadcast_to(np.array(stored, order="C"), array.shape)
        return known

    def borrowed_arrays(self) -> list[Array]:
        """Those that were copied and are still there; of a view that has gone, its base."""
        alive = ([x for ref in refs if (x := ref()) is not None] for refs in self._borrowed)
        return [arrays[0] for arrays in alive if arrays]

    def check_error_state(self) -> None:
        if (modes := np.geterr()) != self._errors and not {"raise", "call"}.isdisjoint(
            modes.values()
        ):
            raise trace_error(
                "a program gives infinity or NaN, so it cannot raise as np.errstate asks",
                "Test the result with np.isfinite.",
            )

    def has_ordered_effects(self, callee: FunctionRef) -> bool:
        functions = Module(self.functions).bottom_up([callee.name])
        return any(_is_ordered(op) for function in functions for op in function.ops)

    def unused_name(self, stem: str) -> str:
        stem = re.sub(r"\W", "", stem, flags=re.ASCII)[:40] or "function"
        names = (f"{stem}_{next(self.numbers)}" for _ in itertools.count())
        return next(
            name for name in names if name not in self.signatures and name not in self._reserved
        )

    def add(self, function: Function) -> None:
        self.functions[function.name] = function
        self.signatures[function.name] = function.signature


class Scope:
    def __init__(self, trace: Trace, location: Location, parent: Scope | None = None) -> None:
        self.trace, self.parent = trace, parent
        self.is_open = False
        self.location = location
        self.handles: list[Value] = []  # Of the streams that it must join before it returns.
        self.builder = Builder(Signature("", (), ()), trace.signatures, trace.numbers)
        self.captures: dict[Value, Value] = {}  # From the parent's values to parameters.
        self.loop: LoopTypes | None = parent.loop if parent else None  # The innermost around it.

    def inner(self) -> Scope:
        return Scope(self.trace, user_location(), self)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Scope]:
        token, was_open = ACTIVE.set(self), self.is_open
        self.is_open = True
        try:
            yield self
        finally:
            ACTIVE.reset(token)
            self.is_open = was_open

    def emit(
        self,
        definition: Kernel | Control | str,
        operands: Sequence[Value],
        given: Attributes,
        declared: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        location = user_location()
        self.trace.check_error_state()
        try:
            return self.builder.emit(definition, operands, given, location, declared)
        except ProgramError as error:
            raise trace_error(str(error).removeprefix(f"{location}: ")) from None

    def constant(self, array: Array) -> Value:
        """`array` is read-only, and is kept as it is: passes know large constants by id."""
        return self.emit(CONST, (), {"value": array})[0]

    def resolve(self, value: Value, home: Scope) -> Value:
        """`value`, which belongs to `home`, as a value of this scope."""
        if home is self:
            return value
        if self.parent is None:
            raise leaked_tracer_error()
        outer = self.parent.resolve(value, home)
        if outer.constant is not None:
            return self.constant(outer.constant)
        return self.capture(outer)

    def capture(self, outer: Value) -> Value:
        if outer not in self.captures:
            self.captures[outer] = self.builder.parameter(outer.type)
        return self.captures[outer]

    def splice(self, other: Scope, new: dict[Value, Value]) -> None:
        """Add copies of the ops of `other`, whose parent is this scope or one around it.

        `new` has a value for each of its own parameters, and gains one for each of its results.
        """
        assert other.parent is not None
        for outer, param in other.captures.items():
            new[param] = self.resolve(outer, other.parent)
        for op in other.builder.ops:
            try:
                results = self.builder.copy(op, [new[value] for value in op.operands])
            except ProgramError as error:
                raise TraceError(str(error)) from None
            new.update(zip(op.results, results, strict=True))
        self.handles += [new[handle] for handle in other.handles]

    def sizes(self, wanted: Sequence[Dim], scalar: bool = False) -> Value:
        """These sizes as a tensor, read from the shapes that have them."""
        operands, sizes = dims_operands(wanted, self.source)
        given: dict[str, Any] = {"sizes": sizes}
        return self.emit(DIMS, operands, given | {"scalar": True} if scalar else given)[0]

    def source(self, name: str) -> tuple[Value, int]:
        if name in self.builder.sources:
            return self.builder.sources[name]
        if self.parent is None:
            raise leaked_tracer_error()
        value, axis = self.parent.source(name)
        return self.capture(value), axis

    def visible_type(self, type: Type) -> Type:
        """`type`, without the sizes that were found only in scopes that have ended."""
        return types.map_dims(type, lambda dim: dim if all(map(self._sees, dim.names)) else UNKNOWN)

    def _sees(self, name: str) -> bool:
        return name in self.builder.sources or (self.parent is not None and self.parent._sees(name))

    def refine_result_type(self, value: Value, type: Type) -> Value:
        """Give the result of a control op the sizes that it is known to have."""
        made = value.op is not None and isinstance(value.op.definition, Control)
        known, old = self.visible_type(type), value.type
        if made and isinstance(known, TensorType) and isinstance(old, TensorType):
            value.type = types.refine(old, known)
        return value

    def has_ordered_effects(self) -> bool:
        """Whether it does anything so far whose order others could see."""
        ops = self.builder.ops
        return any(map(_is_ordered, ops)) or any(
            self.trace.has_ordered_effects(FunctionRef(name)) for op in ops for name in op.callees()
        )

    def finish(
        self,
        name: object,
        params: Sequence[Value],
        returns: Sequence[Value],
        outputs: Sequence[str] | None = None,
        renamed: Mapping[Sym, Dim] | None = None,
    ) -> FunctionRef:
        """Add the function to the trace: exported as `name`, if `outputs` names its results, or
        else under a name like that of `name`, which may be a Python function.

        `renamed` has the symbols that its signature must use for some of the parameters' sizes.
        """
        names = dict(renamed or {})
        unused = (f"#{n}" for n in itertools.count() if f"#{n}" not in self.builder.sources)

        def named(dim: Sym) -> Dim:
            if dim is UNKNOWN or dims.public_name(dim):  # A list's items may differ.
                names[dim] = dim
            elif dim not in names:
                names[dim] = UNKNOWN if outputs is not None else dims.symbol(next(unused))
            return names[dim]

        def ports(labels: Iterable[str], values: Sequence[Value], size: Any) -> tuple[Port, ...]:
            found = [types.map_dims(value.type, size) for value in values]
            return tuple(map(Port, labels, found))

        if self.handles:
            self.builder.emit(control.AWAIT_ALL_HANDLE, self.handles, {}, self.location)
        if outputs is None:
            name = self.trace.unused_name(str(getattr(name, "__name__", name)))
        signature = Signature(
            str(name),
            ports((x.name or f"arg{i}" for i, x in enumerate(params)), params, named),
            ports(
                outputs or map(output_name, itertools.count()),
                returns,
                lambda dim: names.get(dim, UNKNOWN),
            ),
            self.location,
            exported=outputs is not None,
        )
        builder = Builder(signature, self.trace.signatures)
        new = dict(zip(params, builder.params, strict=True))
        for op in self.builder.ops:
            results = builder.copy(op, [new[value] for value in op.operands])
            new.update(zip(op.results, results, strict=True))
        self.trace.add(builder.finish([new[value] for value in returns], self.location))
        return FunctionRef(signature.name)


def _is_ordered(op: Op) -> bool:
    if isinstance(op.definition, Kernel):
        return op.definition.effects.resource is not None
    return op.definition.order is not None or op.definition in control.WRITES
