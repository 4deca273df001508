"""Between traced code's arrays and the sweeps' values: what is differentiated, and by what."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from mlrt.api.variables import Variable
from mlrt.autodiff.activity import Flows, Key, Region, no_gradient
from mlrt.autodiff.emitter import ScopeEmitter
from mlrt.autodiff.reverse_mode import Reverse
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.scope import Scope, call_with_observation, current
from mlrt.tracing.tracer import Tracer, WeakScalar, coerce, is_scalar
from mlrt.tracing.user_functions import lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.core.types import FUTURE, PROMISE, RuleError, TensorType, is_inexact


class Stretch:
    """The ops that a scope records from now on, until it is closed."""

    def __init__(self) -> None:
        self.scope = current()
        # Not a position: a gradient may put ops in front of earlier ones.
        self._before = next(reversed(self.scope.builder.ops), None)
        self._after: Stretch | None = None

    def close(self) -> None:
        self._after = Stretch()

    def ops(self) -> list[Op]:
        ops = self.scope.builder.ops
        return ops[self._start() : self._after._start() if self._after else None]

    def _start(self) -> int:
        ops = self.scope.builder.ops
        start = len(ops)
        while start and ops[start - 1] is not self._before:
            start -= 1
        return start


def checked_source(leaf: Any, what: str) -> Tracer | Variable:
    source = leaf if isinstance(leaf, Variable) else lift(leaf)
    if isinstance(source, Variable) and not source.mutable:
        raise trace_error(f"{what} is a variable that is not mutable, which is a constant")
    kind = source._cell.type if isinstance(source, Variable) else getattr(source, "type", None)
    if kind is None or not is_inexact(kind):
        shown = kind or type(leaf).__name__
        raise trace_error(
            f"only floats have gradients, but {what} is a {shown}", "Convert it to a float."
        )
    return source


def distinct(x: Tracer) -> Value:
    """A value of its own for the elements of `x`, which other arrays may hold too."""
    return current().emit(control.CAST, [x.value], {})[0]


def sources(tree: Any, what: str) -> tuple[Any, list[Value | Cell | None]]:
    """`tree` with arrays to hand to the function, and for each leaf what its gradient is of."""
    leaves, structure = pytrees.flatten(tree)
    keys: list[Value | Cell | None] = []
    for index, path in enumerate(pytrees.paths(structure)):
        if leaves[index] is None:
            keys.append(None)
            continue
        source = checked_source(leaves[index], pytrees.format_path((what, *path)))
        if isinstance(source, Variable):
            keys.append(source._cell)
        else:
            keys.append(value := distinct(source))
            owner = "an argument" * (not is_scalar(source))
            leaves[index] = make_tracer(value, owner, isinstance(source, WeakScalar))
    return pytrees.build(structure, iter(leaves)), keys


def alike(tree: Any, structure: pytrees.Structure, what: str) -> list[Any]:
    try:
        return pytrees.leaves_like(structure, tree)
    except ValueError as error:
        raise trace_error(f"{what} must nest like the values that they are for: {error}") from None


def derivative(emitter: ScopeEmitter, given: Any, like: Term, what: str) -> Term:
    """What the user gives as the derivative of `like`, checked and in its dtype."""
    term = emitter.term(coerce(lift(given), like.type).value)
    try:
        if term.is_ranked and like.is_ranked:
            if term.rank != like.rank or any(map(dims.differ, term.shape, like.shape)):
                raise RuleError
            if term.is_complex and not like.is_complex:
                raise RuleError
            term = term.astype(like.dtype)
            if term.shape == like.shape:
                return term
        else:
            types.implies(term.type, types.anonymous(like.type))
    except RuleError:
        raise trace_error(f"{what} for a {like.type} must be like it, not a {term.type}") from None
    return rt.accumulate(rt.zeros_like(like), term)  # Which checks the sizes in the run.


def is_one_number(value: Value) -> bool:
    type = value.type
    return isinstance(type, TensorType) and all(size == 1 for size in type.shape)


def refuse_detours(
    flows: Flows, ops: Sequence[Op], keys: Iterable[Key], targets: Iterable[Key]
) -> None:
    """What `ops` send to an outside stream may come back in its future, and is not followed."""
    inside = set(ops)
    if not any(x.type == PROMISE and x.op not in inside for op in ops for x in op.operands):
        return
    region, marks = Region(flows, ops), dict.fromkeys(keys, 1)
    region.spread(marks)
    needed = region.needed_for(targets)
    makers = {key: op for op, links in region.links.items() for key, _ in links}
    senders = [
        op
        for key, op in makers.items()
        if isinstance(key, Value) and key.op not in inside and marks.get(key)
    ]
    if not senders:
        return
    for op in ops[0 if region.is_concurrent else ops.index(senders[0]) :]:
        if any(x.type == FUTURE and x in needed and x not in makers for x in op.operands):
            raise no_gradient(
                senders[0],
                f"it sends a value out of the differentiated code, and {op.location} waits for a "
                "future from there, which may depend on it; start that stream inside",
            )


def gradients(
    home: Scope,
    ops: Sequence[Op],
    keys: Sequence[Key | None],
    targets: Sequence[Any],
    given: Sequence[Any],
    fill: bool = True,
) -> list[Value | None]:
    """The gradients of `keys`, in the current scope. A target's own is ones if `given` has None.

    Without `fill`, it is None where no target depends on the key.
    """
    sweep = Reverse(Flows(home.trace), home, current())
    back = sweep.back
    back.location = location = user_location()
    for target, g in zip(targets, given, strict=True):
        like = sweep.primal(target)
        if g is not None:
            sweep.add(target, derivative(back, g, like, "the gradient"))
        elif types.is_tensor(target.type):
            sweep.add(target, like.like(1).broadcast_like(like))
        else:
            raise trace_error(
                "a TensorList has no gradient of ones: stack it, or give its gradient"
            )
    refuse_detours(sweep.flows, ops, filter(None, keys), targets)
    call_with_observation(False, sweep.run, ops, filter(None, keys))
    back.location = location
    return [
        back.value(sweep.total(key)) if key and (fill or sweep.has(key)) else None for key in keys
    ]


def traced(values: Sequence[Value | None], like: Any) -> Any:
    """These values, nested as `like` is."""
    leaves, structure = pytrees.flatten(like)
    pairs = zip(values, leaves, strict=True)
    return pytrees.build(
        structure, (x and make_tracer(x, weak=isinstance(y, WeakScalar)) for x, y in pairs)
    )


def outputs(tree: Any) -> list[Value | None]:
    """For each leaf that can have a derivative, its value."""
    leaves = [lift(leaf) for leaf in pytrees.flatten(tree)[0]]
    return [x.value if isinstance(x, Tracer) and is_inexact(x.type) else None for x in leaves]


def read(key: Value | Cell) -> Value:
    return Variable._of(key).read().value if isinstance(key, Cell) else key


def zeros(key: Value | Cell) -> Value:
    return current().emit("mlrt.zeros_like", [read(key)], {})[0]


def snapshot(tree: Any) -> Any:
    """The same leaves in containers of their own, since a function may change those it gets."""
    leaves, structure = pytrees.flatten(tree)
    return pytrees.build(structure, iter(leaves))
