"""`mlrt.jvp` and `mlrt.vjp`: Jacobian-vector and vector-Jacobian products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt.api.program import Program, module_of
from mlrt.autodiff import boundary
from mlrt.autodiff.activity import ActivityAnalysis
from mlrt.autodiff.dependency_nodes import Node, cotangent_type
from mlrt.autodiff.forward_mode import ForwardSweep
from mlrt.autodiff.grad import as_python_function
from mlrt.autodiff.op_span import OpSpan
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.errors import InputError
from mlrt.ir.graph import output_name
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.function import function as compile_function
from mlrt.tracing.polymorphic_function import selector_of
from mlrt.tracing.scope import ACTIVE, call_unobserved, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.user_functions import invoke
from mlrt.values import pytrees
from mlrt_ops.core.gradient_rule import Term

_PULLBACK_NAME = "pullback"


def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], /
) -> tuple[Any, Any]:
    """Evaluate `function` and its Jacobian-vector product, in forward mode.

    Outside traced code this compiles at each call, so put repeated use in an `@mlrt.function`.

    Args:
        function: A traceable function, or a `Program`.
        primals: A tuple of the arguments, which may nest.
        tangents: The direction to differentiate in, nested like `primals`. None means zeros.

    Returns:
        `(result, tangent)`, where the tangent nests like the result. The tangent of a leaf that is
        not a float is None.

    Raises:
        InputError: If `function` is not callable, or `primals` or `tangents` is no tuple or list.
        TraceError: If a primal is not a float, a tangent does not match its primal, or the result
            depends on a primal through an op that has no gradient.

    Example:
        >>> mlrt.jvp(np.square, (np.array([1.0, 2.0]),), (np.ones(2),))
        (array([1., 4.]), array([2., 4.]))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InputError("jvp takes a tuple of the function's arguments, and one of their tangents")
    primal_function = as_python_function(function)
    if ACTIVE.get() is None:
        compiled = compile_function(functools.partial(jvp, primal_function))
        return compiled(tuple(primals), tuple(tangents))
    scope = current()
    emitter = ScopeEmitter(scope, user_location())
    arguments, sources = boundary.prepare_sources(tuple(primals), "primals")
    leaves = boundary.flatten_like(tuple(tangents), pytrees.flatten(arguments)[1], "tangents")
    seeds: dict[Node, Term] = {}
    for source, leaf in zip(sources, leaves, strict=True):
        if source is not None and leaf is not None:
            primal = emitter.term(boundary.read_source(source))
            seeds[source] = boundary.check_seed(emitter, leaf, primal, "the tangent")

    span = OpSpan()
    result = invoke(primal_function, *arguments)
    outputs = boundary.inexact_values(result)
    analysis, ops, targets = ActivityAnalysis(scope.trace), span.ops(), list(filter(None, outputs))
    boundary.check_no_path_through_outer_streams(analysis, ops, seeds, targets)
    sweep = ForwardSweep(analysis, emitter, seeds)
    call_unobserved(sweep.run, ops, targets)
    output_tangents = [
        None if output is None else emitter.value(sweep.tangent(output)) for output in outputs
    ]
    return result, boundary.tracers_like(output_tangents, result)


def vjp(function: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `function`, and return a function for its vector-Jacobian products.

    Outside traced code this compiles at each call, so put repeated use in an `@mlrt.function`.

    Args:
        function: A traceable function, or a `Program`.
        *primals: The arguments, which may nest.
        has_aux: Whether `function` returns `(result, aux)`. Only the result is differentiated.

    Returns:
        `(result, pullback)`, or `(result, pullback, aux)` with `has_aux`. `pullback` takes a
        cotangent that nests like the result, in which None means zeros, and returns a tuple of the
        primals' cotangents. It may be called more than once.

    Raises:
        InputError: If `function` is not callable.
        TraceError: If a primal is not a float, or the result depends on a primal through an op that
            has no gradient. In traced code, the call of `pullback` raises the latter.

    Example:
        >>> result, pullback = mlrt.vjp(np.square, np.array([1.0, 2.0]))
        >>> pullback(np.array([1.0, 0.0]))
        (array([2., 0.]),)
    """
    primal_function = as_python_function(function)
    if ACTIVE.get() is None:
        return _vjp_outside_trace(primal_function, primals, has_aux)
    arguments, sources = boundary.prepare_sources(primals, "primals")
    original_arguments = boundary.copy_containers(arguments)
    span = OpSpan()
    result = invoke(primal_function, *arguments)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise trace_error("with has_aux, the function must return a pair: its result, and anything")
    result, *aux = result if has_aux else (result,)
    outputs, structure = boundary.inexact_values(result), pytrees.flatten(result)[1]
    span.close()

    def pullback(gradient: Any, /) -> Any:
        leaves = boundary.flatten_like(gradient, structure, "gradients")
        targets, seeds = [], []
        for output, leaf in zip(outputs, leaves, strict=True):
            if output is not None and leaf is not None:
                targets.append(output)
                seeds.append(leaf)
        cotangents = boundary.emit_gradients(span.scope, span.ops(), sources, targets, seeds)
        return boundary.tracers_like(cotangents, original_arguments)

    return (result, pullback, *aux)


def _vjp_outside_trace(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[Any, ...]:
    """Compile the primal function and its pullback as one module, and run the former."""
    forward = compile_function(functools.partial(_trace_with_pullback, function, has_aux))
    result, aux, is_inexact, residuals = forward(*primals)
    compiled, _ = selector_of(forward).for_call(primals, {})
    backward = Program(module_of(compiled.program))[_PULLBACK_NAME]
    result_leaves, result_structure = pytrees.flatten(result)
    primal_leaves, primal_structure = pytrees.flatten(tuple(primals))

    def pullback(gradient: Any, /) -> Any:
        try:
            leaves = pytrees.leaves_like(result_structure, gradient)
        except ValueError as error:
            raise InputError(f"the gradient must nest like the result: {error}") from None
        pairs = itertools.compress(zip(leaves, result_leaves, strict=True), is_inexact)
        seeds = [np.zeros_like(output) if seed is None else seed for seed, output in pairs]
        cotangents = iter(backward(*seeds, *residuals).values())
        return pytrees.build(
            primal_structure, (None if leaf is None else next(cotangents) for leaf in primal_leaves)
        )

    return (result, pullback, *aux)


def _trace_with_pullback(function: Callable[..., Any], has_aux: bool, *primals: Any) -> Any:
    """Trace `function`, and export its pullback as a second function of the same module.

    Returns the result, the aux value in a list (empty without `has_aux`), a flag for each leaf of
    the result that says whether it has a cotangent, and the residuals. The exported pullback takes
    those cotangents, and then the residuals.
    """
    result, pullback, *aux = vjp(function, *primals, has_aux=has_aux)
    outputs, backward = boundary.inexact_values(result), current().inner()
    with backward.recording():
        seeds = [
            None if output is None else backward.builder.parameter(cotangent_type(output))
            for output in outputs
        ]
        for seed, path in zip(seeds, pytrees.paths(pytrees.flatten(result)[1]), strict=True):
            if seed is not None:
                seed.name = pytrees.format_path(("gradient", *path))
        cotangents = pullback(boundary.tracers_like(seeds, result))
        returns = list(filter(None, boundary.inexact_values(cotangents)))
    params = [*filter(None, seeds), *backward.captures.values()]
    names = [output_name(index) for index in range(len(returns))]
    backward.finish(_PULLBACK_NAME, params, returns, names)
    is_inexact = [output is not None for output in outputs]
    return result, aux, is_inexact, list(map(make_tracer, backward.captures))
