"""Builds one IR function from an ONNX graph.

An ONNX subgraph can use any value of the graphs around it, but an IR function sees only its
parameters. A `Scope` captures each outer value on first use. It also folds small constant
computations as they are emitted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.errors import ProgramError
from mlrt.frontends.onnx.constant_folding import WeightFolder, fold_small
from mlrt.frontends.onnx.map_ports import MapPorts
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Keys, Location, Port, Signature, Value, output_name
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import Attributes, FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import Type
from mlrt_ops.kernels.creation import CONST


class OperandMismatch(ProgramError):
    """The error for operands that an operator rejects. In a branch, it is deferred to run time."""


@attrs.frozen
class ModuleState:
    """The state that all the scopes of one model share."""

    functions: dict[str, Function] = attrs.Factory(dict)  # The finished ones.
    signatures: dict[str, Signature] = attrs.Factory(dict)
    # Maps a narrow float value that is the rounding of a float32 result to that result.
    unrounded: dict[Value, Value] = attrs.Factory(dict)
    # For `qdq`: the operands and the axis of each `nn.dequantize`, even of one that has folded,
    dequantized: dict[Value, tuple[Value, Value, Value, int | None]] = attrs.Factory(dict)
    unsigned: dict[Value, Value] = attrs.Factory(dict)  # the uint8 form of an int8,
    scaled_sums: set[Value] = attrs.Factory(set)  # and the float results of integer kernels.
    weight_folder: WeightFolder = attrs.Factory(WeightFolder)
    maps: MapPorts = attrs.Factory(MapPorts)


class Scope:
    """An IR function under construction."""

    def __init__(
        self,
        module: ModuleState,
        location: Location,
        capture_type: Callable[[Type], Type] = types.erase_internal_dims,
    ) -> None:
        """Start an empty function. `capture_type` maps an outer value's type to its parameter's."""
        self.module, self._location, self._capture_type = module, location, capture_type
        self._builder = Builder(Signature("", (), (), location), module.signatures)
        # Maps an outer value to its capture here, and each value of this function to itself.
        self._locals: dict[Value, Value] = {}
        self.captured: list[Value] = []  # The outer values that the caller must pass in.
        self.float32_casts: dict[Value, Value] = {}  # By narrow value, so each is cast only once.
        # By narrow value that mixes stored and computed elements: the same, built in float32.
        self.float32_copies: dict[Value, Value] = {}

    def parameter(self, type: Type) -> Value:
        return self._mark_local(self._builder.parameter(type))

    def constant(self, array: Array, location: Location) -> Value:
        """Emit a constant that holds `array` itself, which becomes read-only.

        It is not copied, so weights that several functions share are saved and packed once.
        """
        array.flags.writeable = False
        return self._mark_local(self._builder.emit(CONST, (), {"value": array}, location)[0])

    def capture(self, x: Value) -> Value:
        """Return this function's value for `x`, which is `x` itself unless `x` is an outer value.

        An outer value becomes a constant if it can be folded, and otherwise a parameter. A rounded
        narrow float is captured in float32 and rounded again here, so both forms are available.
        Weights are likewise captured narrow, and widened here.
        """
        if x not in self._locals:
            if (source := self.module.unrounded.get(x)) is not None:
                attributes = {"dtype": types.dtype_of(x.type)}
                (self._locals[x],) = self.emit("np.astype", [source], attributes, self._location)
                self.module.unrounded[self._locals[x]] = self.capture(source)
            elif x.op is not None and self.module.weight_folder.is_widened(x):
                op = x.op
                (self._locals[x],) = self.emit(op.name, op.operands, op.attributes, op.location)
            elif (array := self.module.weight_folder.fold(x)) is not None:
                self._locals[x] = self.constant(array, x.op.location if x.op else self._location)
            else:
                self._locals[x] = self.parameter(self._capture_type(x.type))
                self.captured.append(x)
            if x in self.module.dequantized:
                self.module.dequantized[self._locals[x]] = self.module.dequantized[x]
        return self._locals[x]

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        attributes: Attributes,
        location: Location,
        declared: Sequence[Type] | None = None,
    ) -> list[Value]:
        """Add an op, capturing its operands. Returns its results, or a constant if it folds."""
        try:
            local_operands = [*map(self.capture, operands)]
            results = self._builder.emit(name, local_operands, attributes, location, declared)
        except ProgramError as error:
            raise OperandMismatch(str(error)) from None
        if (array := fold_small(self._builder.ops[-1])) is not None:
            return [self.constant(array, location)]
        return [*map(self._mark_local, results)]

    def dims_vector(self, sizes: Sequence[Dim], location: Location) -> Value | None:
        """An int64 vector of these dimensions, or None if this function cannot compute them all."""
        if dims.static_size(tuple(sizes)) is not None:
            return self.constant(np.array(sizes, np.int64), location)
        names = sorted({name for size in sizes if isinstance(size, Sym) for name in size.names})
        if UNKNOWN in sizes or not all(name in self._builder.sources for name in names):
            return None
        sources: Any = [self._builder.sources[name] for name in names]
        # `mlrt.dims` calls its operands' dimensions d0, d1, ..., counting on across operands.
        offsets = itertools.accumulate((x.type.rank for x, _ in sources), initial=0)
        variables = {
            name: f"d{offset + axis}"
            for name, (_, axis), offset in zip(names, sources, offsets, strict=False)
        }
        attributes = {"sizes": [dims.format_dim(size, variables) for size in sizes]}
        return self.emit("mlrt.dims", [x for x, _ in sources], attributes, location)[0]

    def finish_private(
        self, prefix: str, params: Sequence[Value], returns: Sequence[Value]
    ) -> FunctionRef:
        """Finish as a private function, with a unique name that starts with `prefix`."""
        name = f"{prefix}_{len(self.module.functions)}"
        inputs = {f"input_{index}": value for index, value in enumerate(params)}
        outputs = {output_name(index): value for index, value in enumerate(returns)}
        self.finish(name, inputs, outputs, exported=False)
        return FunctionRef(name)

    def finish(
        self, name: str, inputs: dict[str, Value], outputs: dict[str, Value], exported: bool
    ) -> None:
        """Give the function its signature, and add it to the module."""
        builder = self._builder
        keys = self.module.maps.keys if exported else {}
        builder.signature = Signature(
            name, _ports(inputs, keys), _ports(outputs, keys), self._location, exported
        )
        builder.params = list(inputs.values())
        self.module.functions[name] = builder.finish(list(outputs.values()), self._location)
        self.module.signatures[name] = builder.signature

    def _mark_local(self, x: Value) -> Value:
        self._locals[x] = x
        return x


def _ports(values: dict[str, Value], keys: dict[str, Keys]) -> tuple[Port, ...]:
    return tuple(
        Port(name, types.erase_internal_dims(value.type), keys.get(name))
        for name, value in values.items()
    )
