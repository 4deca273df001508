"""Builds functions, inferring and checking types as it goes. All IR is made here.

Every dimension of every value gets an identity: a size that inference cannot name becomes a
fresh hidden symbol, whose *source* is the first value that has it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.ir import control, registry
from mlrt.ir.graph import Control, Function, Location, Op, Signature, Value
from mlrt_ops.core import attributes, dims, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TENSOR, RuleError, TensorType, Type
from mlrt_ops.kernels.shapes import CONST


def dims_operands(
    wanted: Sequence[Dim], source: Callable[[str], tuple[Value, int]]
) -> tuple[list[Value], list[str]]:
    """The operands and `sizes` of an `mlrt.dims` that gives `wanted`."""
    offsets: dict[Value, int] = {}
    spelled: dict[str, str] = {}
    for name in sorted({n for dim in wanted if isinstance(dim, Sym) for n in dim.names}):
        value, axis = source(name)
        offset = offsets.setdefault(value, sum(getattr(v.type, "rank", 0) for v in offsets))
        spelled[name] = f"d{offset + axis}"
    return list(offsets), [dims.spell(dim, spelled) for dim in wanted]


class Builder:
    def __init__(
        self,
        signature: Signature,
        signatures: Mapping[str, Signature],
        numbers: Iterator[int] | None = None,
    ) -> None:
        """Builders that share `numbers` never give two sizes the same hidden symbol."""
        self.signature = signature
        self._numbers = numbers or itertools.count()
        self.ops: list[Op] = []
        self.sources: dict[str, tuple[Value, int]] = {}  # A symbol's first value, and its axis.
        self._signatures = signatures
        self._inferred: dict[object, Sequence[Type]] = {}
        self.params = [self._value(port.type, None) for port in signature.params]
        for value, port in zip(self.params, signature.params, strict=True):
            value.name = port.name

    def emit(
        self,
        definition: Kernel | Control | str,
        operands: Sequence[Value],
        given: Attributes,
        location: Location,
        declared: Sequence[Type] | None = None,
        like: Op | None = None,
    ) -> tuple[Value, ...]:
        """Add an op. A `declared` result type that inference cannot prove gets a run-time check.

        The op takes its cost, group and origin from `like`.
        """
        try:
            if isinstance(definition, str):
                definition = registry.lookup(definition)
        except RuleError as error:
            raise location.error(str(error)) from None
        try:
            op = Op(
                definition,
                tuple(operands),
                attributes.normalize(given, definition.attributes),
                location,
            )
            if like is not None:
                op.cost, op.fixed_cost = like.cost, like.fixed_cost
                op.group, op.origin = like.group, like.origin
            return self._add(op, declared)
        except RuleError as error:
            raise location.error(f"{definition.name}: {error}") from None

    def copy(self, op: Op, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Add an op like `op`, which belongs to another function."""
        receives = isinstance(op.definition, Control) and op.definition.receives
        declared = [types.public(result.type) for result in op.results] if receives else None
        results = self.emit(op.definition, operands, op.attributes, op.location, declared, op)
        for new, old in zip(results, op.results, strict=True):
            new.name = old.name
        return results

    def constant(self, value: Any, location: Location) -> Value:
        array = np.asarray(value).view()
        array.flags.writeable = False
        return self.emit(CONST, (), {"value": array}, location)[0]

    def parameter(self, type: Type) -> Value:
        """A value that no op makes, for a function whose signature is not known yet."""
        return self._value(type, None)

    def finish(self, returns: Sequence[Value], location: Location) -> Function:
        ports = self.signature.results
        if len(returns) != len(ports):
            raise location.error(
                f"@{self.signature.name} declares {len(ports)} results, but returns {len(returns)}"
            )
        for value, port in zip(returns, ports, strict=True):
            try:
                types.implies(value.type, port.type)
            except RuleError as error:
                raise location.error(f"result {port.name!r}: {error}") from None
        return Function(self.signature, self.params, self.ops, list(returns), location)

    def _infer(self, op: Op) -> Sequence[Type]:
        definition = op.definition
        if isinstance(definition, Control):
            filled = attributes.with_defaults(op.attributes, definition.attributes)
            return definition.rule(op.operand_types, filled, self._signatures)
        if definition is CONST:
            return definition.infer(op.operand_types, op.attributes)
        key = (definition, *op.operand_types, *op.attributes.items())
        if key not in self._inferred:
            self._inferred[key] = definition.infer(op.operand_types, op.attributes)
        return self._inferred[key]

    def _add(self, op: Op, declared: Sequence[Type] | None) -> tuple[Value, ...]:
        inferred = self._infer(op)
        if op.definition is control.READ_VARIABLE and not op.attributes["variable"].mutable:
            op.definition, op.attributes = CONST, {"value": op.attributes["variable"].value}
            inferred = self._infer(op)
        if declared is not None and len(declared) != len(inferred):
            raise RuleError(f"gives {len(inferred)} results, but {len(declared)} are declared")
        if declared is not None and isinstance(op.definition, Control) and op.definition.receives:
            inferred = [self._received(op, *pair) for pair in zip(inferred, declared, strict=True)]
            declared = None
        op.results = tuple([self._value(type, op) for type in inferred])
        self.ops.append(op)
        if declared is None:
            return op.results
        return tuple(
            value
            if types.implies(value.type, type)
            else self.emit(control.CAST, [value], {}, op.location, [type])[0]
            for value, type in zip(op.results, declared, strict=True)
        )

    @staticmethod
    def _received(op: Op, inferred: Type, declared: Type) -> Type:
        if op.definition is not control.CAST and inferred == TENSOR and types.is_data(declared):
            return declared  # Futures and queues carry lists too.
        return inferred if types.implies(inferred, declared) else types.refine(inferred, declared)

    def _value(self, type: Type, op: Op | None) -> Value:
        value = Value(type, op)
        if not isinstance(type, TensorType):
            return value
        shape = None
        for axis, dim in enumerate(type.shape):
            if dim is UNKNOWN:
                shape = shape or list(type.shape)
                shape[axis] = dim = dims.symbol(f"?{next(self._numbers)}")
            if isinstance(dim, Sym) and (name := dim.name) is not None:
                self.sources.setdefault(name, (value, axis))
        if shape is not None:
            value.type = TensorType(type.dtype, tuple(shape))
        return value
