"""The VJP of one kernel op: applies the kernel's built-in rule, or the user's gradient function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt.autodiff.no_gradient import NO_CUSTOM_RULE, no_gradient_error
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.errors import TraceError, escape_controls
from mlrt.ir.graph import Op
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer, coerce
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.gradient_rule import (
    CompositeVJP,
    CustomVJP,
    NotDifferentiable,
    SparseCotangent,
    Term,
    VJPRule,
)
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import RuleError


def operand_cotangents(
    emitter: ScopeEmitter,
    op: Op,
    positions: Sequence[int],
    cotangents: Sequence[Term],
    results: Sequence[Term],
    operands: Sequence[Term],
    expand_composite: Callable[[ScopeEmitter, CompositeVJP], Term | None],
) -> list[Term | SparseCotangent | None]:
    """Emit the cotangents of the operands at `positions`, from `cotangents` of the results.

    `results` and `operands` are the op's primals, as terms of `emitter`. If the rule returns a
    `CompositeVJP`, `expand_composite` differentiates it. None in the list means zero.
    """
    kernel = op.definition
    assert isinstance(kernel, Kernel)
    if isinstance(kernel.gradient, CustomVJP):
        by_operand = _trace_custom_vjp(emitter, op, kernel.gradient, cotangents, results, operands)
        return [by_operand[position] for position in positions]
    rule = _builtin_rule(op, kernel)
    # Operands after the data operands hold attributes. The rule gets such an attribute as a tuple
    # if its value is known while tracing, and otherwise as a term.
    data_types, attributes = kernel.resolve(op.operand_types, op.attributes)
    num_data = len(data_types)
    names = kernel.dynamic_names(len(operands), op.attributes)
    for name, term in zip(names, operands[num_data:], strict=True):
        sizes = attributes[name]
        if not isinstance(sizes, tuple) or dims.static_size(sizes) is None:
            attributes[name] = term

    def apply_rule(position: int) -> Term | SparseCotangent | None:
        if position >= num_data:
            return None
        cotangent = rule(position, *cotangents, *results, *operands[:num_data], **attributes)
        if isinstance(cotangent, CompositeVJP):
            return expand_composite(emitter, cotangent)
        return cotangent

    try:
        return list(map(apply_rule, positions))
    except RuleError as error:
        raise TraceError(escape_controls(f"{op.location}: {op.name}: {error}")) from None


def _builtin_rule(op: Op, kernel: Kernel) -> VJPRule:
    """The kernel's VJP rule. Raises if it has none."""
    rule = kernel.gradient
    if isinstance(rule, NotDifferentiable):
        if rule.unless is None:
            raise no_gradient_error(op, rule.reason)
        return rule.unless
    if not callable(rule):
        raise no_gradient_error(op, "none is defined" if kernel.builtin else NO_CUSTOM_RULE)
    return rule


def _trace_custom_vjp(
    emitter: ScopeEmitter,
    op: Op,
    rule: CustomVJP,
    cotangents: Sequence[Term],
    results: Sequence[Term],
    operands: Sequence[Term],
) -> list[Term | None]:
    """Trace the user's gradient function, and return a checked cotangent for every operand."""

    def tracers(terms: Sequence[Term]) -> tuple[Tracer, ...]:
        return tuple(make_tracer(value, "an argument") for value in emitter.values(terms))

    def tracer_or_tuple(terms: Sequence[Term]) -> Tracer | tuple[Tracer, ...]:
        return tracers(terms)[0] if len(terms) == 1 else tracers(terms)

    with emitter.scope.recording():
        returned = invoke(
            rule.function, tracer_or_tuple(cotangents), tracer_or_tuple(results), *tracers(operands)
        )
        is_sequence = isinstance(returned, tuple | list | pytrees.AwaitableTuple)
        items = list(returned) if is_sequence else [returned]
        if len(items) != len(operands):
            raise _custom_vjp_error(
                op, f"must give one for each of {len(operands)} operands, not {len(items)}"
            )
        return [
            _check_custom_cotangent(emitter, op, index, operands[index], item)
            for index, item in enumerate(items)
        ]


def _check_custom_cotangent(
    emitter: ScopeEmitter, op: Op, index: int, operand: Term, returned: Any
) -> Term | None:
    """Convert what the user's function returned for operand `index`, and check its shape."""
    if returned is None or not types.is_data(operand.type):
        return None
    cotangent = emitter.term(coerce(lift(returned), operand.type).value)
    if not (cotangent.is_ranked and operand.is_ranked):
        return cotangent
    if cotangent.rank != operand.rank or any(map(dims.differ, cotangent.shape, operand.shape)):
        raise _custom_vjp_error(
            op, f"gives a {cotangent.type} for operand {index}, which is a {operand.type}"
        )
    if cotangent.shape == operand.shape:
        return cotangent
    # The shapes can be compared only at run time. `accumulate` does; `np.add` would broadcast.
    zeros = emitter.emit("mlrt.zeros_like", [operand], {})
    return emitter.emit("mlrt.accumulate", [zeros, cotangent.astype(operand.dtype)], {})


def _custom_vjp_error(op: Op, problem: str) -> TraceError:
    return TraceError(escape_controls(f"{op.location}: the gradient of {op.name} {problem}"))
