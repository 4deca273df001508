"""Adds the ops of a derivative to a scope, at the location of the op that they come from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from mlrt_ops.kernels.shapes import CONST, DIMS


class ScopeEmitter:
    """A term's handle is its value, and the scope that has it: this one, or one around it."""

    def __init__(self, scope: Scope, location: Location) -> None:
        self.scope, self.location = scope, location

    def inner(self) -> ScopeEmitter:
        return ScopeEmitter(Scope(self.scope.trace, self.location, self.scope), self.location)

    def term(self, value: Value, home: Scope | None = None) -> Term:
        return Term(self, (value, home or self.scope), value.type, value.constant)

    def adopt(self, term: Term) -> Term:
        """A term of an enclosing scope, for use here."""
        return self.term(*term.handle)

    def parameter(self, type: Type) -> Term:
        return self.term(self.scope.builder.parameter(type))

    def value(self, term: Term) -> Value:
        value, home = term.handle
        if home is not self.scope and value.constant is not None:
            return self.scope.builder.emit(CONST, (), {"value": value.constant}, self.location)[0]
        return self.scope.resolve(value, home)

    def values(self, terms: Iterable[Term]) -> list[Value]:
        return list(map(self.value, terms))

    def add(
        self,
        definition: Kernel | Control,
        operands: Iterable[Term],
        given: Attributes | None = None,
        declared: Sequence[Type] | None = None,
    ) -> list[Term]:
        inputs = self.values(operands)
        made = self.scope.builder.emit(definition, inputs, given or {}, self.location, declared)
        return list(map(self.term, made))

    def emit(self, name: str, operands: Sequence[Term], given: Mapping[str, Any]) -> Term:
        kernel, inputs, fixed = registry.lookup(name), list(operands), {}
        for key in sorted(given, key=list(kernel.attributes).index):
            setting = given[key]
            if isinstance(setting, list | tuple) and not all(type(n) is int for n in setting):
                setting = self._vector(setting)
            if isinstance(setting, Term):
                inputs.append(setting)
            elif setting is not None:
                fixed[key] = setting
        return self.add(kernel, inputs, fixed)[0]

    def _vector(self, sizes: Sequence[Any]) -> Term:
        if not any(isinstance(size, Term) for size in sizes):
            return self.sizes(sizes)
        each = [size if isinstance(size, Term) else self.sizes([size], True) for size in sizes]
        return xp.stack(*(size.astype(dtypes.I64) for size in each))

    def constant(self, array: Array) -> Term:
        return self.term(self.scope.builder.constant(array, self.location))

    def integer(self, number: int) -> Term:
        return self.constant(np.array(number, dtypes.I64))

    def sizes(self, wanted: Sequence[Dim], scalar: bool = False) -> Term:
        if dims.UNKNOWN in wanted:
            raise types.RuleError("its gradient needs a size that is too involved to keep track of")
        if not any(isinstance(dim, Sym) for dim in wanted):
            return self.constant(np.array(wanted[0] if scalar else wanted, dtypes.I64))
        operands, sizes = dims_operands(wanted, self.scope.source)
        given: dict[str, Any] = {"sizes": sizes}
        return self.add(
            DIMS, map(self.term, operands), given | {"scalar": True} if scalar else given
        )[0]

    def pull(self, function: Callable[[Term], Term], x: Term, g: Term) -> Term | None:
        from mlrt.autodiff.reverse_mode import pull

        source, location = xp.positive(x), self.location
        start = len(self.scope.builder.ops)
        target = function(source)
        (found,) = pull(self.scope, self.scope.builder.ops[start:], [source], [target], [g])
        self.location = location
        return found and self.adopt(found)

    def cast(self, term: Term, type: Type) -> Term:
        """`term`, known to have the dtype, rank and fixed sizes of `type`."""
        wanted = types.anonymous(type)
        if types.implies(term.type, wanted):
            return term
        return self.add(control.CAST, [term], {}, [wanted])[0]

    def conformed(self, term: Term, type: Type) -> Term:
        """`term`, as the derivative of a value of this type."""
        if isinstance(term.type, OptionalType) and not isinstance(type, OptionalType):
            term = rt.optional_get(term)
        dtype, own = types.dtype_of(type), types.dtype_of(term.type)
        if dtype is not None and own is not None and own != dtype:
            narrow = term.core.astype(dtype)
            term = narrow if term.core is term else narrow.broadcast_like(term)
        is_known = isinstance(type, TensorType) and isinstance(term.type, TensorType)
        return term if is_known or not types.is_data(type) else self.cast(term, type)

    def replay(self, ops: Iterable[Op], new: dict[Value, Value]) -> None:
        """Copy ops of another function here. `new` maps its values to ours, and is kept so."""
        for op in ops:
            receives = isinstance(op.definition, Control) and op.definition.receives
            declared = [types.anonymous(value.type) for value in op.results] if receives else None
            operands = [new[value] for value in op.operands]
            made = self.scope.builder.emit(
                op.definition, operands, op.attributes, op.location, declared
            )
            new.update(zip(op.results, made, strict=True))

    def reissue(self, op: Op, operands: Sequence[Value], given: Attributes) -> list[Term]:
        """Make `op` take these operands and attributes, and give the results that it gains. Those
        that it had stay the same values, because traced code may hold them."""
        builder, count = self.scope.builder, len(op.results)
        gained = builder.emit(op.definition, operands, {**op.attributes, **given}, op.location)
        made = builder.ops.pop()
        op.operands, op.attributes = made.operands, made.attributes
        op.results += gained[count:]
        for value in gained[count:]:
            value.op = op
        return list(map(self.term, gained[count:]))
