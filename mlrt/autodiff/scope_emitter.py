"""`ScopeEmitter` adds the ops of a derivative to a scope of the trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.ir import control, registry
from mlrt.ir.builder import dims_operands
from mlrt.ir.graph import Control, Location, Op, Value
from mlrt.tracing.scope import Scope
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.dims import Dim, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.gradient_rule import Term, rt, xp
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import OptionalType, TensorType, Type
from mlrt_ops.kernels.creation import CONST, DIMS


class ScopeEmitter:
    """Implements the `Emitter` protocol of gradient rules, on a `Scope`.

    A term's handle is `(value, owner)`, where the owner is this scope or an enclosing one. A value
    of an enclosing scope is captured only when an op uses it.

    New ops get the source location `location`. As forward or reverse mode walks over the primal
    ops, it sets `location` to that of the op being differentiated.
    """

    def __init__(self, scope: Scope, location: Location) -> None:
        self.scope, self.location = scope, location

    def inner(self) -> ScopeEmitter:
        """An emitter for a new function nested in this scope, such as a loop body."""
        return ScopeEmitter(Scope(self.scope.trace, self.location, self.scope), self.location)

    def term(self, value: Value, owner: Scope | None = None) -> Term:
        """Wrap a value of the scope `owner`, by default this one, as a term of this emitter."""
        return Term(self, (value, owner or self.scope), value.type, value.constant)

    def adopt(self, term: Term) -> Term:
        """Rebind a term of another emitter, so that operations on it are emitted here."""
        return self.term(*term.handle)

    def parameter(self, type: Type) -> Term:
        return self.term(self.scope.builder.parameter(type))

    def value(self, term: Term) -> Value:
        """The term's value in this scope. An outer value is captured, or copied if constant."""
        value, owner = term.handle
        if owner is not self.scope and value.constant is not None:
            return self.scope.builder.emit(CONST, (), {"value": value.constant}, self.location)[0]
        return self.scope.resolve(value, owner)

    def values(self, terms: Iterable[Term]) -> list[Value]:
        return list(map(self.value, terms))

    def add(
        self,
        definition: Kernel | Control,
        operands: Iterable[Term],
        attributes: Attributes | None = None,
        result_types: Sequence[Type] | None = None,
    ) -> list[Term]:
        """Append an op, and return its results. `result_types` is for ops that declare them."""
        results = self.scope.builder.emit(
            definition, self.values(operands), attributes or {}, self.location, result_types
        )
        return list(map(self.term, results))

    def emit(self, name: str, operands: Sequence[Term], attributes: Mapping[str, Any]) -> Term:
        """Append the kernel `name`, and return its result. Attributes may be dynamic."""
        kernel, inputs, static_attributes = registry.lookup(name), list(operands), {}
        # Attributes computed at run time become trailing operands, in the kernel's order.
        for key in sorted(attributes, key=list(kernel.attributes).index):
            setting = attributes[key]
            if isinstance(setting, list | tuple) and not all(type(n) is int for n in setting):
                setting = self._size_vector(setting)
            if isinstance(setting, Term):
                inputs.append(setting)
            elif setting is not None:
                static_attributes[key] = setting
        return self.add(kernel, inputs, static_attributes)[0]

    def _size_vector(self, sizes: Sequence[Any]) -> Term:
        """An int64 vector from a mix of ints, symbols and scalar terms."""
        if not any(isinstance(size, Term) for size in sizes):
            return self.sizes(sizes)
        scalars = [
            size if isinstance(size, Term) else self.sizes([size], scalar=True) for size in sizes
        ]
        return xp.stack(*(scalar.astype(dtypes.I64) for scalar in scalars))

    def constant(self, array: Array) -> Term:
        return self.term(self.scope.builder.constant(array, self.location))

    def integer(self, number: int) -> Term:
        return self.constant(np.array(number, dtypes.I64))

    def sizes(self, shape: Sequence[Dim], scalar: bool = False) -> Term:
        """Emit `shape` as an int64 vector, or with `scalar` its only size as a scalar."""
        if dims.UNKNOWN in shape:
            raise types.RuleError("its gradient needs a size that is too involved to keep track of")
        if not any(isinstance(dim, Sym) for dim in shape):
            return self.constant(np.array(shape[0] if scalar else shape, dtypes.I64))
        operands, sizes = dims_operands(shape, self.scope.source)
        attributes: dict[str, Any] = {"sizes": sizes}
        if scalar:
            attributes["scalar"] = True
        return self.add(DIMS, map(self.term, operands), attributes)[0]

    def cast(self, term: Term, type: Type) -> Term:
        """Return `term` with the given type, checked at run time unless inference proves it."""
        target = types.erase_dim_names(type)
        if types.implies(term.type, target):
            return term
        return self.add(control.CAST, [term], {}, [target])[0]

    def conform(self, derivative: Term, primal_type: Type) -> Term:
        """Convert a tangent or a cotangent to its primal's dtype and kind of type."""
        if isinstance(derivative.type, OptionalType) and not isinstance(primal_type, OptionalType):
            derivative = rt.optional_get(derivative)
        dtype, current_dtype = types.dtype_of(primal_type), types.dtype_of(derivative.type)
        if dtype is not None and current_dtype is not None and current_dtype != dtype:
            converted = derivative.unbroadcast.astype(dtype)
            if derivative.is_broadcast:
                converted = converted.broadcast_like(derivative)
            derivative = converted
        both_ranked = isinstance(primal_type, TensorType) and derivative.is_ranked
        if both_ranked or not types.is_data(primal_type):
            return derivative
        return self.cast(derivative, primal_type)

    def allocate_futures(self, count: int) -> tuple[list[Term], list[Term]]:
        """Return `count` new promises, and their futures."""
        results = self.add(control.ALLOCATE, [], {"num": count}) if count else []
        return results[:count], results[count:]

    def ready_futures(self, terms: Sequence[Term]) -> list[Term]:
        """Return futures that already hold these terms."""
        promises, futures = self.allocate_futures(len(terms))
        for promise, term in zip(promises, terms, strict=True):
            self.add(control.SET_PROMISE, [promise, term])
        return futures

    def await_future(self, future: Term, type: Type) -> Term:
        """Wait for a future whose value is known to have this type."""
        return self.add(control.AWAIT, [future], {}, [types.erase_dim_names(type)])[0]

    def copy_ops(self, ops: Iterable[Op], value_map: dict[Value, Value]) -> None:
        """Append copies of another function's ops.

        `value_map` maps that function's values to this scope's, and gains the ops' results.
        """
        for op in ops:
            result_types = None
            if isinstance(op.definition, Control) and op.definition.checks_results:
                result_types = [types.erase_dim_names(value.type) for value in op.results]
            operands = [value_map[value] for value in op.operands]
            results = self.scope.builder.emit(
                op.definition, operands, op.attributes, op.location, result_types
            )
            value_map.update(zip(op.results, results, strict=True))

    def extend_op(self, op: Op, operands: Sequence[Value], attributes: Attributes) -> list[Term]:
        """Change `op` in place to take these operands and attributes; return the results it gains.

        The existing results remain the same objects, because traced code may hold them.
        """
        builder, old_count = self.scope.builder, len(op.results)
        # A temporary op has the builder check the operands and infer the results' types.
        merged = {**op.attributes, **attributes}
        new_results = builder.emit(op.definition, operands, merged, op.location)[old_count:]
        temporary = builder.ops.pop()
        op.operands, op.attributes = temporary.operands, temporary.attributes
        op.results += new_results
        for value in new_results:
            value.op = op
        return list(map(self.term, new_results))

    @contextlib.contextmanager
    def inserting_before(self, op: Op) -> Iterator[None]:
        """Move the ops that the `with` block emits in front of `op`, when the block ends."""
        ops = self.scope.builder.ops
        start = len(ops)
        yield
        position = next(index for index in reversed(range(start)) if ops[index] is op)
        ops[position:] = [*ops[start:], *ops[position:start]]
