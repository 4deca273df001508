"""`mlrt.vjp` and `mlrt.jvp`: a function's Jacobian, times a vector on either side."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.api.program import Program
from mlrt.autodiff import boundary
from mlrt.autodiff.activity import Flows, Key
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.autodiff.forward_mode import Forward
from mlrt.autodiff.grad import Python, as_python
from mlrt.autodiff.residuals import gradient_type
from mlrt.errors import InputError
from mlrt.ir.graph import output_name
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.function import compiled_module
from mlrt.tracing.function import function as compiled
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.scope import ACTIVE, call_with_observation, current
from mlrt.tracing.user_functions import invoke
from mlrt.values import pytrees
from mlrt_ops.core.gradient_rule import Term

_PULLBACK = "pullback"


def jvp(function: Python, primals: Sequence[Any], tangents: Sequence[Any], /) -> tuple[Any, Any]:
    """`function(*primals)`, and how fast that changes as the primals move along `tangents`.

    The tangent of a result that is not a float is None.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InputError("jvp takes a tuple of the function's arguments, and one of their tangents")
    python = as_python(function)
    if ACTIVE.get() is None:
        outside = compiled(functools.partial(jvp, python))
        return outside(tuple(primals), tuple(tangents))
    scope = current()
    emitter = ScopeEmitter(scope, user_location())
    given, keys = boundary.sources(tuple(primals), "primals")
    leaves = boundary.alike(tuple(tangents), pytrees.flatten(given)[1], "tangents")
    seeds: dict[Key, Term] = {}
    for key, leaf in zip(keys, leaves, strict=True):
        if key is not None and leaf is not None:
            like = emitter.term(boundary.read(key))
            seeds[key] = boundary.derivative(emitter, leaf, like, "the tangent")
    stretch = boundary.Stretch()
    result = invoke(python, *given)
    outputs = boundary.outputs(result)
    flows, ops, targets = Flows(scope.trace), stretch.ops(), list(filter(None, outputs))
    boundary.refuse_detours(flows, ops, seeds, targets)
    sweep = Forward(flows, emitter, seeds)
    call_with_observation(False, sweep.run, ops, targets)
    return result, boundary.traced([x and emitter.value(sweep.tangent(x)) for x in outputs], result)


def vjp(function: Python, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function from a gradient of that to a tuple of the primals'.

    With `has_aux`, the function gives `(result, anything)`, and this gives that thing last.
    """
    python = as_python(function)
    if ACTIVE.get() is None:
        return _vjp_now(python, primals, has_aux)
    given, keys = boundary.sources(primals, "primals")
    like = boundary.snapshot(given)
    stretch = boundary.Stretch()
    result = invoke(python, *given)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise trace_error("with has_aux, the function must return a pair: its result, and anything")
    result, *aux = result if has_aux else (result,)
    outputs, structure = boundary.outputs(result), pytrees.flatten(result)[1]
    stretch.close()

    def pullback(gradient: Any, /) -> Any:
        leaves = boundary.alike(gradient, structure, "gradients")
        pairs = [(x, g) for x, g in zip(outputs, leaves, strict=True) if x and g is not None]
        targets, seeds = [x for x, _ in pairs], [g for _, g in pairs]
        found = boundary.gradients(stretch.scope, stretch.ops(), keys, targets, seeds)
        return boundary.traced(found, like)

    return (result, pullback, *aux)


def _halves(python: Python, has_aux: bool, *primals: Any) -> Any:
    """Exports the pullback beside the function that is being traced, which gives what it needs."""
    result, pullback, *aux = vjp(python, *primals, has_aux=has_aux)
    outputs, back = boundary.outputs(result), current().inner()
    with back.recording():
        seeds = [value and back.builder.parameter(gradient_type(value)) for value in outputs]
        for value, path in zip(seeds, pytrees.paths(pytrees.flatten(result)[1]), strict=True):
            if value:
                value.name = pytrees.format_path(("gradient", *path))
        found = list(filter(None, boundary.outputs(pullback(boundary.traced(seeds, result)))))
    params = [*filter(None, seeds), *back.captures.values()]
    back.finish(_PULLBACK, params, found, [output_name(index) for index in range(len(found))])
    return result, aux, [bool(value) for value in outputs], list(map(make_tracer, back.captures))


def _vjp_now(python: Python, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    forward = compiled(functools.partial(_halves, python, has_aux))
    result, aux, floats, kept = forward(*primals)
    backward = Program(compiled_module(forward, primals))[_PULLBACK]
    (results, structure), (sources, nesting) = (
        pytrees.flatten(result),
        pytrees.flatten(tuple(primals)),
    )

    def pullback(gradient: Any, /) -> Any:
        try:
            leaves = pytrees.leaves_like(structure, gradient)
        except ValueError as error:
            raise InputError(f"the gradient must nest like the result: {error}") from None
        pairs = itertools.compress(zip(leaves, results, strict=True), floats)
        seeds = [np.zeros_like(like) if g is None else g for g, like in pairs]
        found = iter(backward(*seeds, *kept).values())
        return pytrees.build(nesting, (None if leaf is None else next(found) for leaf in sources))

    return (result, pullback, *aux)
