"""`mlrt.vjp` and `mlrt.jvp`: a function's Jacobian, times a vector on either side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.api import trees
from mlrt.api.variables import Variable
from mlrt.errors import InputError
from mlrt.gradients import recorded
from mlrt.gradients.emitter import ScopeEmitter
from mlrt.gradients.flows import Flows, Key
from mlrt.gradients.forward import Forward
from mlrt.gradients.functions import Python, as_python
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Value
from mlrt.tracing.bodies import invoke
from mlrt.tracing.function import function as compiled
from mlrt.tracing.refusals import refuse, user_location
from mlrt.tracing.scope import ACTIVE, current
from mlrt_ops.gradients.terms import Term


def jvp(function: Python, primals: Sequence[Any], tangents: Sequence[Any], /) -> tuple[Any, Any]:
    """`function(*primals)`, and how fast that changes as the primals move along `tangents`.

    The tangent of a result that is not a float is None.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InputError("jvp takes a tuple of the function's arguments, and one of their tangents")
    python = as_python(function)
    if ACTIVE.get() is None:
        outside = compiled(recorded.standing_for(python, functools.partial(jvp, python)))
        return outside(tuple(primals), tuple(tangents))  # type: ignore[no-any-return]
    scope = current()
    emitter = ScopeEmitter(scope, user_location())
    given, keys = recorded.sources(tuple(primals), "primals")
    leaves = recorded.alike(tuple(tangents), trees.flatten(given)[1], "tangents")
    seeds: dict[Key, Term] = {}
    for key, leaf in zip(keys, leaves, strict=True):
        if key is not None and leaf is not None:
            like = Variable._of(key).read().value if isinstance(key, Cell) else key
            assert isinstance(like, Value)
            seeds[key] = recorded.derivative(emitter, leaf, emitter.term(like), "the tangent")
    stretch = recorded.Stretch()
    result = invoke(python, *given)
    outputs = recorded.outputs(result)
    sweep = Forward(Flows(scope.trace), emitter, seeds)
    sweep.run(stretch.ops(), list(filter(None, outputs)))
    return result, recorded.traced([x and emitter.value(sweep.tangent(x)) for x in outputs], result)


def vjp(function: Python, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function from a gradient of that to a tuple of the primals'.

    With `has_aux`, the function gives `(result, anything)`, and this gives that thing last.
    """
    python = as_python(function)
    if ACTIVE.get() is None:
        from mlrt.gradients.halves import vjp_now

        return vjp_now(python, primals, has_aux)
    given, keys = recorded.sources(primals, "primals")
    like = trees.build(*recorded.parts(given))
    stretch = recorded.Stretch()
    result = invoke(python, *given)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise refuse("with has_aux, the function must return a pair: its result, and anything")
    result, *aux = result if has_aux else (result,)
    outputs, structure, ops = recorded.outputs(result), trees.flatten(result)[1], stretch.ops()

    def pullback(gradient: Any, /) -> Any:
        leaves = recorded.alike(gradient, structure, "gradients")
        pairs = [(x, g) for x, g in zip(outputs, leaves, strict=True) if x and g is not None]
        targets, seeds = [x for x, _ in pairs], [g for _, g in pairs]
        return recorded.traced(recorded.gradients(stretch.scope, ops, keys, targets, seeds), like)

    return (result, pullback, *aux)


__all__ = ["Callable"]
