"""Applies a kernel's gradient rule, or a user's function, to one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.autodiff.activity import UNDEFINED, no_gradient
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.errors import TraceError, printable
from mlrt.ir.graph import Op
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.tracer import Tracer, coerce
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.gradient_rule import CustomVJP, NotDifferentiable, SparseCotangent, Term
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError, TensorType


def partials(
    emitter: ScopeEmitter,
    op: Op,
    positions: Sequence[int],
    given: Sequence[Term],
    results: Sequence[Term],
    operands: Sequence[Term],
) -> list[Term | SparseCotangent | None]:
    """The gradients of the operands at these positions, if `given` are those of the results."""
    kernel = op.definition
    assert isinstance(kernel, Kernel)
    rule = kernel.gradient
    if isinstance(rule, CustomVJP):
        found = _custom(emitter, op, rule, given, results, operands)
        return [found[at] for at in positions]
    if isinstance(rule, NotDifferentiable):
        if rule.unless is None:
            raise no_gradient(op, rule.reason)
        rule = rule.unless
    if not callable(rule):
        raise no_gradient(op, "none is defined" if kernel.builtin else UNDEFINED)
    data, attributes = kernel.resolve(op.operand_types, op.attributes)
    names = kernel.dynamic_names(len(operands), op.attributes)
    for name, term in zip(names, operands[len(data) :], strict=True):
        sizes = attributes[name]
        if not isinstance(sizes, tuple) or dims.static_size(sizes) is None:
            attributes[name] = term
    terms = (*given, *results, *operands[: len(data)])
    try:
        return [rule(at, *terms, **attributes) if at < len(data) else None for at in positions]
    except RuleError as error:
        raise TraceError(printable(f"{op.location}: {op.name}: {error}")) from None


def _custom(
    emitter: ScopeEmitter,
    op: Op,
    rule: CustomVJP,
    given: Sequence[Term],
    results: Sequence[Term],
    operands: Sequence[Term],
) -> list[Term | None]:
    def traced(terms: Sequence[Term]) -> tuple[Tracer, ...]:
        return tuple(make_tracer(value, "an argument") for value in emitter.values(terms))

    def problem(text: str) -> TraceError:
        return TraceError(printable(f"{op.location}: the gradient of {op.name} {text}"))

    def checked(index: int, found: Any) -> Term | None:
        if found is None:
            return None
        operand = operands[index]
        term = emitter.term(coerce(lift(found), operand.type).value)
        if not (isinstance(term.type, TensorType) and isinstance(operand.type, TensorType)):
            return term
        if term.rank != operand.rank or any(map(dims.differ, term.shape, operand.shape)):
            raise problem(f"gives a {term.type} for operand {index}, which is a {operand.type}")
        if term.shape == operand.shape:
            return term
        # Only the run can tell whether they are alike, and adding would broadcast if not.
        blank = emitter.emit("mlrt.zeros_like", [operand], {})
        return emitter.emit("mlrt.accumulate", [blank, term.astype(operand.dtype)], {})

    with emitter.scope.recording():
        pair = [each[0] if len(each) == 1 else each for each in map(traced, (given, results))]
        returned = invoke(rule.function, *pair, *traced(operands))
        is_several = isinstance(returned, tuple | list | pytrees.AwaitableTuple)
        items = list(returned) if is_several else [returned]
        if len(items) != len(operands):
            raise problem(f"must give one for each of {len(operands)} operands, not {len(items)}")
        return [
            checked(index, item) if types.is_data(operands[index].type) else None
            for index, item in enumerate(items)
        ]
