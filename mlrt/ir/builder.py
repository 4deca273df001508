"""Builds functions, inferring and checking types op by op. All IR is created here.

Every dimension of every value has an identity: a size that inference cannot name becomes a fresh
hidden symbol (`?0`, `?1`, ...). A symbol's *source* is the first value that has it in its shape,
from which its size can be read at run time.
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
from mlrt_ops.kernels.creation import CONST


def dims_operands(
    sizes: Sequence[Dim], source: Callable[[str], tuple[Value, int]]
) -> tuple[list[Value], list[str]]:
    """Return the operands and the `sizes` attribute of an `mlrt.dims` op that computes `sizes`.

    `source` maps a symbol's name to a value and an axis that have that size. The op numbers the
    axes of all its operands consecutively, as d0, d1 and so on.
    """
    first_axis: dict[Value, int] = {}
    axis_names: dict[str, str] = {}
    for name in sorted({name for dim in sizes if isinstance(dim, Sym) for name in dim.names}):
        value, axis = source(name)
        if value not in first_axis:
            first_axis[value] = sum(getattr(earlier.type, "rank", 0) for earlier in first_axis)
        axis_names[name] = f"d{first_axis[value] + axis}"
    return list(first_axis), [dims.format_dim(dim, axis_names) for dim in sizes]


class Builder:
    """Builds one function: `emit` appends ops, and `finish` returns the function."""

    def __init__(
        self,
        signature: Signature,
        signatures: Mapping[str, Signature],
        numbers: Iterator[int] | None = None,
    ) -> None:
        """Start a function with `signature`, which may call the functions in `signatures`.

        Hidden symbols are numbered from `numbers`, so builders that share the iterator never give
        two sizes the same symbol.
        """
        self.signature = signature
        self._numbers = numbers or itertools.count()
        self.ops: list[Op] = []
        self.sources: dict[str, tuple[Value, int]] = {}  # A symbol's first value, and its axis.
        self._signatures = signatures
        self._inference_cache: dict[object, Sequence[Type]] = {}
        self.params = [self._new_value(port.type, None) for port in signature.params]
        for value, port in zip(self.params, signature.params, strict=True):
            value.name = port.name

    @classmethod
    def resume(cls, function: Function, count: int, signatures: Mapping[str, Signature]) -> Builder:
        """Return a builder that has the parameters of `function` and its first `count` ops.

        They are shared, not copied, so the new function must replace the old one.
        """
        builder = cls(function.signature, signatures)
        builder.params, builder.ops, builder.sources = function.params, function.ops[:count], {}
        for value in (*builder.params, *(value for op in builder.ops for value in op.results)):
            for axis, dim in enumerate(types.shape_of(value.type)):
                if isinstance(dim, Sym) and (name := dim.name) is not None:
                    builder.sources.setdefault(name, (value, axis))
        taken = frozenset(builder.sources)
        builder._numbers = (number for number in itertools.count() if f"?{number}" not in taken)
        return builder

    def emit(
        self,
        definition: Kernel | Control | str,
        operands: Sequence[Value],
        op_attributes: Attributes,
        location: Location,
        declared: Sequence[Type] | None = None,
        like: Op | None = None,
    ) -> tuple[Value, ...]:
        """Append an op, and return its results. Raises ProgramError if the op is not valid.

        A `declared` result type that inference cannot prove gets a run-time check. The new op takes
        its cost, group and origin from the op `like`.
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
                attributes.normalize(op_attributes, definition.attributes),
                location,
            )
            if like is not None:
                op.cost, op.fixed_cost = like.cost, like.fixed_cost
                op.group, op.origin = like.group, like.origin
            return self._append(op, declared)
        except RuleError as error:
            raise location.error(f"{definition.name}: {error}") from None

    def copy(self, op: Op, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Append a copy of `op`, an op of another function, applied to `operands`."""
        checks_results = isinstance(op.definition, Control) and op.definition.checks_results
        declared = (
            [types.erase_internal_dims(result.type) for result in op.results]
            if checks_results
            else None
        )
        results = self.emit(op.definition, operands, op.attributes, op.location, declared, op)
        for result, original in zip(results, op.results, strict=True):
            result.name = original.name
        return results

    def constant(self, value: Any, location: Location) -> Value:
        """Append a constant that shares the memory of `value`, read-only."""
        array = np.asarray(value).view()
        array.flags.writeable = False
        return self.emit(CONST, (), {"value": array}, location)[0]

    def parameter(self, type: Type) -> Value:
        """Return a new parameter, for a function whose signature is not known yet."""
        return self._new_value(type, None)

    def finish(self, returns: Sequence[Value], location: Location) -> Function:
        """Check `returns` against the signature, and return the finished function."""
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
        """Return the result types of `op`. A kernel's types are cached."""
        definition = op.definition
        if isinstance(definition, Control):
            all_attributes = attributes.with_defaults(op.attributes, definition.attributes)
            return definition.rule(op.operand_types, all_attributes, self._signatures)
        if definition is CONST:  # A constant's array cannot be part of a cache key.
            return definition.infer(op.operand_types, op.attributes)
        key = (definition, *op.operand_types, *op.attributes.items())
        if key not in self._inference_cache:
            self._inference_cache[key] = definition.infer(op.operand_types, op.attributes)
        return self._inference_cache[key]

    def _append(self, op: Op, declared: Sequence[Type] | None) -> tuple[Value, ...]:
        """Give `op` its results and append it, with a cast for each unproved declared type."""
        inferred = self._infer(op)
        if op.definition is control.READ_VARIABLE and not op.attributes["variable"].mutable:
            op.definition, op.attributes = CONST, {"value": op.attributes["variable"].value}
            inferred = self._infer(op)
        if declared is not None and len(declared) != len(inferred):
            raise RuleError(f"gives {len(inferred)} results, but {len(declared)} are declared")
        if (
            declared is not None
            and isinstance(op.definition, Control)
            and op.definition.checks_results
        ):
            pairs = zip(inferred, declared, strict=True)
            inferred = [self._checked_result_type(op, *pair) for pair in pairs]
            declared = None  # The op checks its own results, so it needs no casts.
        op.results = tuple([self._new_value(type, op) for type in inferred])
        self.ops.append(op)
        if declared is None:
            return op.results
        results = list(op.results)
        for index, type in enumerate(declared):
            if not types.implies(results[index].type, type):
                (results[index],) = self.emit(
                    control.CAST, [results[index]], {}, op.location, [type]
                )
        return tuple(results)

    @staticmethod
    def _checked_result_type(op: Op, inferred: Type, declared: Type) -> Type:
        """Return the type of a result that `op` checks against `declared` at run time."""
        if op.definition is not control.CAST and inferred == TENSOR and types.is_data(declared):
            return declared  # Futures and queues carry lists too.
        return inferred if types.implies(inferred, declared) else types.refine(inferred, declared)

    def _new_value(self, type: Type, op: Op | None) -> Value:
        """Create a value, giving each unknown size a hidden symbol and recording new sources."""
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
