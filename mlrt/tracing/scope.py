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
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrt.errors import ProgramError, TraceError
from mlrt.ir.builder import Builder
from mlrt.ir.control import Control
from mlrt.ir.graph import Function, Location, Port, Signature, Value, output_name
from mlrt.tracing.refusals import refuse, user_location
from mlrt_ops import dims, dtypes, types
from mlrt_ops.attributes import Attributes
from mlrt_ops.dims import UNKNOWN, Dim, Sym
from mlrt_ops.dtypes import Array
from mlrt_ops.kernel import Kernel
from mlrt_ops.kernels.shapes import DIMS
from mlrt_ops.types import Type

ACTIVE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("mlrt.scope", default=None)


def current() -> Scope:
    scope = ACTIVE.get()
    if scope is None or not scope.is_open or scope.trace.thread != threading.get_ident():
        raise leaked()
    return scope


def leaked() -> TraceError:
    return refuse(
        "this traced value is used outside the function, branch or thread that made it",
        "Return it from there instead of storing it; to keep it between calls, use mlrt.Variable.",
    )


class Trace:
    """What the scopes of one program share."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.functions: dict[str, Function] = {}
        self.signatures: dict[str, Signature] = {}
        self.numbers = itertools.count()
        self.refused: TraceError | None = None  # Stands even if the traced code catches it.
        self.borrowed: dict[int, Array] = {}  # The user's arrays that became constants.
        self._snapshots: dict[object, Array] = {}

    def snapshot(self, array: Array) -> Array:
        """A copy, so that later writes to `array` change nothing; one for all its uses."""
        stored = dtypes.compact(array)
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        known = self._snapshots.get(key)
        if known is None or dtypes.compact(known).tobytes() != stored.tobytes():
            known = self._snapshots[key] = np.broadcast_to(np.array(stored, order="C"), array.shape)
        return known

    def unused_name(self, stem: str) -> str:
        stem = re.sub(r"\W", "", stem, flags=re.ASCII) or "function"
        names = (f"{stem}_{next(self.numbers)}" for _ in itertools.count())
        return next(name for name in names if name not in self.signatures)

    def add(self, function: Function) -> None:
        self.functions[function.name] = function
        self.signatures[function.name] = function.signature


class Scope:
    def __init__(self, trace: Trace, parent: Scope | None = None) -> None:
        self.trace, self.parent = trace, parent
        self.is_open = True
        self.location = user_location()
        self.builder = Builder(Signature("", (), ()), trace.signatures, trace.numbers)
        self.captures: dict[Value, Value] = {}  # From the parent's values to parameters.

    @contextlib.contextmanager
    def recording(self) -> Iterator[Scope]:
        token = ACTIVE.set(self)
        try:
            yield self
        finally:
            ACTIVE.reset(token)
            self.is_open = False

    def emit(
        self,
        definition: Kernel | Control | str,
        operands: Sequence[Value],
        given: Attributes,
        declared: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        location = user_location()
        try:
            return self.builder.emit(definition, operands, given, location, declared)
        except ProgramError as error:
            raise refuse(str(error).removeprefix(f"{location}: ")) from None

    def constant(self, array: Array) -> Value:
        return self.builder.constant(array, user_location())

    def reach(self, value: Value, home: Scope) -> Value:
        """`value`, which belongs to `home`, as a value of this scope."""
        if home is self:
            return value
        if self.parent is None:
            raise leaked()
        outer = self.parent.reach(value, home)
        if outer.constant is not None:
            return self.constant(outer.constant)
        return self.capture(outer)

    def capture(self, outer: Value) -> Value:
        if outer not in self.captures:
            self.captures[outer] = self.builder.parameter(outer.type)
        return self.captures[outer]

    def sizes(self, wanted: Sequence[Dim], scalar: bool = False) -> Value:
        """These sizes as a tensor, read from the shapes that have them."""
        offsets: dict[Value, int] = {}
        spelled: dict[str, str] = {}
        for name in sorted({n for dim in wanted if isinstance(dim, Sym) for n in dim.names}):
            source, axis = self._source(name)
            offset = offsets.setdefault(source, sum(getattr(v.type, "rank", 0) for v in offsets))
            spelled[name] = f"d{offset + axis}"
        given: dict[str, Any] = {"sizes": [dims.spell(dim, spelled) for dim in wanted]}
        return self.emit(DIMS, list(offsets), given | {"scalar": True} if scalar else given)[0]

    def _source(self, name: str) -> tuple[Value, int]:
        if name in self.builder.sources:
            return self.builder.sources[name]
        if self.parent is None:
            raise leaked()
        value, axis = self.parent._source(name)
        return self.capture(value), axis

    def finish(
        self,
        name: str,
        params: Sequence[Value],
        returns: Sequence[Value],
        declared: Sequence[Type] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Function:
        """Add the function to the trace. It is exported if `outputs` names its results."""
        names: dict[Sym, Dim] = {}

        def named(dim: Sym) -> Dim:
            if dims.public_name(dim) or dim is UNKNOWN:
                return dim
            if outputs is not None:
                return UNKNOWN
            return names.setdefault(dim, dims.symbol(f"_{next(self.trace.numbers)}"))

        ports = [
            Port(value.name or f"arg{index}", types.map_dims(value.type, named))
            for index, value in enumerate(params)
        ]
        signature = Signature(name, tuple(ports), (), self.location, outputs is not None)
        builder = Builder(signature, self.trace.signatures)
        bound = set(builder.sources)
        new = dict(zip(params, builder.params, strict=True))
        for op in self.builder.ops:
            results = builder.copy(op, [new[value] for value in op.operands])
            new.update(zip(op.results, results, strict=True))
        found = [
            types.map_dims(new[value].type, lambda dim: dim if dim.name in bound else UNKNOWN)
            for value in returns
        ]
        labels = outputs or [output_name(index) for index in range(len(returns))]
        builder.declare(list(map(Port, labels, map(types.public, declared or found))))
        function = builder.finish([new[value] for value in returns], self.location)
        self.trace.add(function)
        return function


def location_of(function: object) -> Location | None:
    code = getattr(function, "__code__", None)
    return code and Location(
        code.co_filename.replace("\\", "/").rpartition("/")[2], code.co_firstlineno
    )
