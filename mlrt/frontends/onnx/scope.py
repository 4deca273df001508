"""A function being built from a graph, which may use the values of the graphs around it.

What is known while importing is worked out at once, because ranks, axes and the choice of a
branch hang on it, and those fix the types of functions before any pass runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.errors import ProgramError
from mlrt.ir.builder import Builder
from mlrt.ir.effects import is_droppable
from mlrt.ir.graph import Function, Location, Op, Port, Signature, Value, output_name
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType, Type
from mlrt_ops.kernels.shapes import CONST

_FOLDED_ELEMENTS = 256  # Enough for shapes, pads and scales. The passes fold weights.
_FOLDED_PS = 10**8
_PREPARING_STEPS, _PS_PER_ELEMENT = 8, 2000


class Mismatch(ProgramError):
    """An operator does not fit its operands. That is no fault in a branch that is never taken."""


def known(x: Value) -> Array | None:
    """The elements of `x`, if they are the same in every run."""
    if x.constant is not None:
        return x.constant
    type: Any = x.type
    if getattr(type, "values", None) is None or dims.static_size(type.values) is None:
        return None
    return np.array(type.values, type.dtype).reshape(type.shape)


def _is_within(type: Type, elements: int) -> bool:
    size = dims.static_size(type.shape) if isinstance(type, TensorType) else None
    return size is not None and size <= elements


def _evaluated(
    op: Op, arrays: Sequence[Array | None], elements: int, picoseconds: int
) -> Array | None:
    """The result of `op`, if its operands are known and it keeps within both limits."""
    kernel, result = op.definition, op.results[0].type
    if not (isinstance(kernel, Kernel) and is_droppable(op) and _is_within(result, elements)):
        return None
    if any(array is None for array in arrays):
        return None
    data, attributes = kernel.resolve(op.operand_types, op.attributes)
    work = kernel.work(data, result, attributes).picoseconds  # type: ignore[arg-type]
    if not isinstance(work, int) or work > picoseconds:
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(kernel.bind(op.operand_types, op.attributes)(*arrays), order="C")
    except Exception:
        return None  # If the op ever runs, it reports this itself.


@attrs.frozen
class Functions:
    """The finished functions of a model, and what its scopes know of each other's values."""

    made: dict[str, Function] = attrs.Factory(dict)
    signatures: dict[str, Signature] = attrs.Factory(dict)
    # For each narrow float that is only a rounding of a float32 result, that result.
    unrounded: dict[Value, Value] = attrs.Factory(dict)
    _prepared: dict[Value, Array | None] = attrs.Factory(dict)

    def prepared(self, x: Value, steps: int = _PREPARING_STEPS) -> Array | None:
        """The elements of `x`, if it is a constant or a few cheap steps from constants.

        The passes fold within a function, so a transposed weight would reach a loop's body as an
        argument, and be neither packed nor known there.
        """
        if (array := known(x)) is not None or x.op is None or not steps:
            return array
        if x not in self._prepared:
            arrays = [self.prepared(each, steps - 1) for each in x.op.operands]
            size = sum({id(each): each.size for each in arrays if each is not None}.values())
            self._prepared[x] = _evaluated(x.op, arrays, size, size * _PS_PER_ELEMENT)
        return self._prepared[x]


class Scope:
    def __init__(
        self, functions: Functions, place: Location, rename: Callable[[Type], Type] = types.public
    ) -> None:
        """`rename` gives the type that a value from outside has in here."""
        self.functions, self._place, self._rename = functions, place, rename
        self._builder = Builder(Signature("", (), (), place), functions.signatures)
        self._local: dict[Value, Value] = {}
        self.captured: list[Value] = []  # The outside values that must be passed in.
        self.wide: dict[Value, Value] = {}  # Narrow floats that were cast to float32.
        # The float32 forms of values that hold both stored and computed narrow floats.
        self.twins: dict[Value, Value] = {}

    def parameter(self, type: Type) -> Value:
        return self._own(self._builder.parameter(type))

    def constant(self, array: Array, place: Location) -> Value:
        """It keeps `array` itself, so that functions that share weights save and pack them once."""
        array.flags.writeable = False
        return self._own(self._builder.emit(CONST, (), {"value": array}, place)[0])

    def local(self, x: Value) -> Value:
        """What stands for `x` in this function."""
        if x not in self._local:
            if (source := self.functions.unrounded.get(x)) is not None:
                given = {"dtype": types.dtype_of(x.type)}
                (self._local[x],) = self.emit("np.astype", [source], given, self._place)
                self.functions.unrounded[self._local[x]] = self.local(source)
            elif (array := self.functions.prepared(x)) is not None:
                self._local[x] = self.constant(array, x.op.location if x.op else self._place)
            else:
                self._local[x] = self.parameter(self._rename(x.type))
                self.captured.append(x)
        return self._local[x]

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        given: Attributes,
        place: Location,
        declared: Sequence[Type] | None = None,
    ) -> list[Value]:
        try:
            results = self._builder.emit(name, [*map(self.local, operands)], given, place, declared)
        except ProgramError as error:
            raise Mismatch(str(error)) from None
        folded = self._folded(self._builder.ops[-1])
        return [*map(self._own, results)] if folded is None else [self.constant(folded, place)]

    def sizes(self, sizes: Sequence[Dim], place: Location) -> Value | None:
        """A vector that holds these dimensions, unless one is unknown."""
        if dims.static_size(tuple(sizes)) is not None:
            return self.constant(np.array(sizes, np.int64), place)
        names = sorted({name for size in sizes if isinstance(size, Sym) for name in size.names})
        if UNKNOWN in sizes or not all(name in self._builder.sources for name in names):
            return None
        sources: Any = [self._builder.sources[name] for name in names]
        starts = itertools.accumulate((x.type.rank for x, _ in sources), initial=0)
        spelled = {n: f"d{at + s[1]}" for n, s, at in zip(names, sources, starts, strict=False)}
        given = {"sizes": [dims.spell(size, spelled) for size in sizes]}
        return self.emit("mlrt.dims", [x for x, _ in sources], given, place)[0]

    def finish(self, stem: str, params: Sequence[Value], returns: Sequence[Value]) -> FunctionRef:
        """Make it a private function, whose name starts with `stem`."""
        name = f"{stem}_{len(self.functions.made)}"
        inputs = {f"input_{index}": value for index, value in enumerate(params)}
        outputs = {output_name(index): value for index, value in enumerate(returns)}
        self.define(name, inputs, outputs, exported=False)
        return FunctionRef(name)

    def define(
        self, name: str, inputs: dict[str, Value], outputs: dict[str, Value], exported: bool
    ) -> None:
        params, results = (
            tuple(Port(port, types.public(value.type)) for port, value in side.items())
            for side in (inputs, outputs)
        )
        builder = self._builder
        builder.signature = Signature(name, params, results, self._place, exported)
        builder.params = list(inputs.values())
        self.functions.made[name] = builder.finish(list(outputs.values()), self._place)
        self.functions.signatures[name] = builder.signature

    def _own(self, x: Value) -> Value:
        self._local[x] = x
        return x

    @staticmethod
    def _folded(op: Op) -> Array | None:
        if not is_droppable(op):
            return None
        if (array := known(op.results[0])) is not None:
            return array
        arrays = [known(x) if _is_within(x.type, _FOLDED_ELEMENTS) else None for x in op.operands]
        return _evaluated(op, arrays, _FOLDED_ELEMENTS, _FOLDED_PS)
