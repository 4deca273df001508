"""The IR function that is being recorded (a `Scope`), and the program that it is in (a `Trace`).

A branch or a loop's body is a function of its own, recorded in an inner scope. It *captures* the
values that it uses from the scopes around it, which means that it takes them as extra parameters.

While recording, a symbol means the same size in all the scopes of a trace, so shapes carry over
from one scope to another. `Scope.finish` then rebuilds the function with symbols of its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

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
from mlrt_ops.kernels.creation import CONST, DIMS

# The scope that ops are added to, or None outside a trace.
ACTIVE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("mlrt.scope", default=None)

_MAX_STEM_LENGTH = 40  # Keeps generated function names readable in the program's text.


def current() -> Scope:
    """The active scope. Raises if this thread is not recording, so a tracer must have leaked."""
    scope = ACTIVE.get()
    if scope is None or not scope.is_open or scope.trace.thread != threading.get_ident():
        raise leaked_tracer_error()
    return scope


def call_with_observation(
    enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` with the observer's profile hook on or off.

    The user's code must be observed (see `observation`), but mlrt's own runs faster without.
    """
    scope = ACTIVE.get()
    if scope is None or scope.trace.hook is None or scope.trace.thread != threading.get_ident():
        return function(*args, **kwargs)
    return scope.trace.hook.call_with_events(enabled, function, *args, **kwargs)


# `call_with_observation` for the user's code, and for mlrt's own.
call_observed = functools.partial(call_with_observation, True)
call_unobserved = functools.partial(call_with_observation, False)


def leaked_tracer_error() -> TraceError:
    return trace_error(
        "this traced value is used outside the function, branch or thread that made it",
        "Return it from there instead of storing it; to keep it between calls, use mlrt.Variable.",
    )


def uncatchable_error(problem: str, instead: str = "") -> TraceError:
    """A `trace_error` that fails the trace even if the traced code catches it.

    Use it for an operation that NumPy would have carried out. An `except` block that handled the
    error would make the program take a path that the untraced function does not.
    """
    error = current().trace.fatal_error = trace_error(problem, instead)
    return error


class Trace:
    """The functions recorded so far for one program, and the state that its scopes share."""

    def __init__(self, reserved_names: Container[str] = ()) -> None:
        """Start an empty trace. `reserved_names` are of functions that will be exported later."""
        self.thread = threading.get_ident()
        self.functions: dict[str, Function] = {}
        self.signatures: dict[str, Signature] = {}
        self.numbers = itertools.count()  # Makes the names of functions and symbols unique.
        self.fatal_error: TraceError | None = None  # See `uncatchable_error`.
        # The errors for sizes that NumPy has read as 0, and has yet to hand back. See `Tracer`.
        self.unclaimed_sizes: list[TraceError] = []
        self.has_scalar_inputs = False  # Whether a number or a string argument is traced.
        # The functions that were copied in from other modules (see `linking`).
        self.linked: dict[tuple[Module, str, str], FunctionRef] = {}
        self.batchers: dict[str, Batcher] = {}  # Of linked functions, by their callees' new names.
        self.size_names: dict[Dim, set[str]] = {}  # See the module `size_names`.
        # These three describe the exported function that is being recorded: what it can reach,
        # the context variables that its program depends on, and the hook that observes its calls.
        self.captured_state: CapturedState | None = None
        self.context_variables: Sequence[contextvars.ContextVar[Any]] = ()
        self.hook: ProfileHook | None = None
        self.open_tapes = 0  # How many `GradientTape`s are recording.
        self._initial_error_modes = np.geterr()
        self._reserved_names = reserved_names
        self._snapshot_sources: list[list[weakref.ref[Array]]] = []  # An array, and its base.
        self._snapshots: dict[object, Array] = {}  # By the source's address and layout.

    def snapshot(self, array: Array) -> Array:
        """A read-only copy of `array`, so that later writes to `array` leave the program alone.

        Uses of the same memory share one copy, for as long as the contents stay the same.
        """
        sources = [x for x in (array, array.base) if isinstance(x, np.ndarray)]
        self._snapshot_sources.append([weakref.ref(source) for source in sources])
        elements = dtypes.collapse_broadcast(array)
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        snapshot = self._snapshots.get(key)
        if snapshot is None or dtypes.collapse_broadcast(snapshot).tobytes() != elements.tobytes():
            snapshot = np.broadcast_to(np.array(elements, order="C"), array.shape)
            self._snapshots[key] = snapshot
        return snapshot

    def snapshot_sources(self) -> list[Array]:
        """The arrays that `snapshot` copied and that still exist. A dead view gives its base."""
        arrays = []
        for references in self._snapshot_sources:
            alive = [array for reference in references if (array := reference()) is not None]
            arrays += alive[:1]
        return arrays

    def check_error_state(self) -> None:
        """Raise if the traced code has asked NumPy to raise on floating-point errors."""
        modes = np.geterr()
        if modes != self._initial_error_modes and not {"raise", "call"}.isdisjoint(modes.values()):
            raise trace_error(
                "a program gives infinity or NaN, so it cannot raise as np.errstate asks",
                "Test the result with np.isfinite.",
            )

    def has_ordered_effects(self, callee: FunctionRef) -> bool:
        """Whether `callee`, or a function that it calls, has an effect whose order is visible."""
        functions = Module(self.functions).bottom_up([callee.name])
        return any(_is_ordered(op) for function in functions for op in function.ops)

    def unused_name(self, stem: str) -> str:
        """A name for a new function: `stem`, made an identifier, and a number."""
        stem = re.sub(r"\W", "", stem, flags=re.ASCII)[:_MAX_STEM_LENGTH] or "function"
        while True:
            name = f"{stem}_{next(self.numbers)}"
            if name not in self.signatures and name not in self._reserved_names:
                return name

    def add(self, function: Function) -> None:
        self.functions[function.name] = function
        self.signatures[function.name] = function.signature


class Scope:
    """One IR function while it is recorded: an exported function, a branch or a loop's body."""

    def __init__(self, trace: Trace, location: Location, parent: Scope | None = None) -> None:
        self.trace, self.parent = trace, parent
        self.is_open = False  # True within `recording`.
        self.location = location
        self.handles: list[Value] = []  # The streams to join before the function returns.
        self.builder = Builder(Signature("", (), ()), trace.signatures, trace.numbers)
        self.captures: dict[Value, Value] = {}  # From the parent's values to parameters.
        # What the module `loop_types` remembers about the innermost loop around this scope.
        self.loop_types: object = parent.loop_types if parent else None

    def inner(self) -> Scope:
        """A new scope inside this one, located at the user's current line."""
        return Scope(self.trace, user_location(), self)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Scope]:
        """Make this the active scope. A scope may be entered again, to add more ops."""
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
        attributes: Attributes,
        declared: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        """Add an op at the user's line, and return its results, whose types may be `declared`."""
        location = user_location()
        self.trace.check_error_state()
        try:
            return self.builder.emit(definition, operands, attributes, location, declared)
        except ProgramError as error:
            raise trace_error(str(error).removeprefix(f"{location}: ")) from None

    def constant(self, array: Array) -> Value:
        """Add a constant. `array` is read-only and is not copied: passes know large ones by id."""
        return self.emit(CONST, (), {"value": array})[0]

    def resolve(self, value: Value, owner: Scope) -> Value:
        """`value`, which belongs to the scope `owner`, as a value of this scope.

        Each scope in between captures the value, unless it is a constant, which is emitted again.
        """
        if owner is self:
            return value
        if self.parent is None:
            raise leaked_tracer_error()
        outer_value = self.parent.resolve(value, owner)
        if outer_value.constant is not None:
            return self.constant(outer_value.constant)
        return self.capture(outer_value)

    def capture(self, outer_value: Value) -> Value:
        """The parameter through which this scope receives a value of its parent."""
        if outer_value not in self.captures:
            self.captures[outer_value] = self.builder.parameter(outer_value.type)
        return self.captures[outer_value]

    def splice(self, other: Scope, value_map: dict[Value, Value]) -> None:
        """Add copies of the ops of `other`, whose parent is this scope or one around it.

        `value_map` must give a value of this scope for each parameter of `other` that is not a
        capture. It gains an entry for every other value of `other`.
        """
        assert other.parent is not None
        for outer_value, param in other.captures.items():
            value_map[param] = self.resolve(outer_value, other.parent)
        for op in other.builder.ops:
            try:
                results = self.builder.copy(op, [value_map[value] for value in op.operands])
            except ProgramError as error:
                raise TraceError(str(error)) from None
            value_map.update(zip(op.results, results, strict=True))
        self.handles += [value_map[handle] for handle in other.handles]

    def emit_sizes(self, sizes: Sequence[Dim], scalar: bool = False) -> Value:
        """Symbolic sizes as an integer tensor, computed from the shapes that have their symbols."""
        operands, expressions = dims_operands(sizes, self.source)
        attributes: dict[str, Any] = {"sizes": expressions}
        if scalar:
            attributes["scalar"] = True
        return self.emit(DIMS, operands, attributes)[0]

    def source(self, name: str) -> tuple[Value, int]:
        """A value of this scope, and its axis, whose size is the symbol `name`."""
        if name in self.builder.sources:
            return self.builder.sources[name]
        if self.parent is None:
            raise leaked_tracer_error()
        value, axis = self.parent.source(name)
        return self.capture(value), axis

    def visible_type(self, type: Type) -> Type:
        """`type`, with UNKNOWN for each size whose symbol belongs to a scope that has ended."""
        return types.map_dims(
            type, lambda dim: dim if all(map(self._is_visible, dim.names)) else UNKNOWN
        )

    def _is_visible(self, symbol_name: str) -> bool:
        if symbol_name in self.builder.sources:
            return True
        return self.parent is not None and self.parent._is_visible(symbol_name)

    def refine_result_type(self, value: Value, type: Type) -> Value:
        """If `value` is the result of a control op, give it the sizes that `type` has.

        The op's own type rule sees only its callees' signatures, which have symbols of their own.
        Returns `value`.
        """
        is_control_result = value.op is not None and isinstance(value.op.definition, Control)
        visible, old = self.visible_type(type), value.type
        if is_control_result and isinstance(visible, TensorType) and isinstance(old, TensorType):
            value.type = types.refine(old, visible)
        return value

    def has_ordered_effects(self) -> bool:
        """Whether an op so far, or a function that one calls, has an effect of visible order."""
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
        """Add the recorded function to the trace, and return a reference to it.

        Args:
            name: The name of an exported function. For any other, a string or a Python function
                from which to derive an unused name.
            params: All of its parameters in order, captures included.
            returns: The values that it returns.
            outputs: The names of its results, if the function is exported.
            renamed: Symbols that its signature must use for some of the parameters' sizes.
        """
        if self.handles:
            self.builder.emit(control.AWAIT_ALL_HANDLE, self.handles, {}, self.location)
        if outputs is None:
            name = self.trace.unused_name(str(getattr(name, "__name__", name)))
        signature = self._signature(str(name), params, returns, outputs, dict(renamed or {}))
        builder = Builder(signature, self.trace.signatures)
        value_map = dict(zip(params, builder.params, strict=True))
        for op in self.builder.ops:
            results = builder.copy(op, [value_map[value] for value in op.operands])
            value_map.update(zip(op.results, results, strict=True))
        self.trace.add(builder.finish([value_map[value] for value in returns], self.location))
        return FunctionRef(signature.name)

    def _signature(
        self,
        name: str,
        params: Sequence[Value],
        returns: Sequence[Value],
        outputs: Sequence[str] | None,
        new_dims: dict[Sym, Dim],
    ) -> Signature:
        """The signature for `finish`. `new_dims` maps the trace's sizes to the signature's.

        A size that the user has named keeps its name. Any other size of a parameter gets a fresh
        symbol, or is unknown in an exported function. A result can mention only parameters' sizes.
        """
        exported = outputs is not None
        fresh_names = (f"#{n}" for n in itertools.count() if f"#{n}" not in self.builder.sources)

        def param_dim(dim: Sym) -> Dim:
            # UNKNOWN gets no symbol, because the items of a list may differ in such a size.
            if dim is UNKNOWN or dims.public_name(dim):
                new_dims[dim] = dim
            elif dim not in new_dims:
                new_dims[dim] = UNKNOWN if exported else dims.symbol(next(fresh_names))
            return new_dims[dim]

        def result_dim(dim: Sym) -> Dim:
            return new_dims.get(dim, UNKNOWN)

        param_ports = tuple(
            Port(value.name or f"arg{index}", types.map_dims(value.type, param_dim))
            for index, value in enumerate(params)
        )
        result_names = outputs or map(output_name, itertools.count())
        result_types = [types.map_dims(value.type, result_dim) for value in returns]
        result_ports = tuple(map(Port, result_names, result_types))
        return Signature(name, param_ports, result_ports, self.location, exported=exported)


def _is_ordered(op: Op) -> bool:
    """Whether `op` writes to a variable, emits, or uses a queue or another resource."""
    if isinstance(op.definition, Kernel):
        return op.definition.effects.resource is not None
    return op.definition.order is not None or op.definition in control.WRITES
