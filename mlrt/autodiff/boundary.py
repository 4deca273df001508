"""The boundary between the public API, which handles pytrees of tracers, and the sweeps.

The sweeps handle flat lists of IR values. These functions convert in both directions, and check
the sources, tangents and cotangents that the user supplies.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from mlrt.api.variables import Variable, cell_of, variable_of
from mlrt.autodiff.activity import ActivityAnalysis, DependencyGraph
from mlrt.autodiff.cotangents import Cotangents
from mlrt.autodiff.dependency_nodes import Node
from mlrt.autodiff.no_gradient import no_gradient_error
from mlrt.autodiff.reverse_mode import backpropagate
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.tracing.errors import trace_error, user_location
from mlrt.tracing.scope import Scope, call_unobserved, current
from mlrt.tracing.traced_list import make_tracer
from mlrt.tracing.tracer import Tracer, WeakScalar, coerce, is_scalar
from mlrt.tracing.user_functions import lift
from mlrt.values import pytrees
from mlrt_ops.core import dims, types
from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.core.types import FUTURE, PROMISE, RuleError, is_inexact


def check_source(leaf: Any, description: str) -> Tracer | Variable:
    """Return `leaf` as a tracer or a variable. Raises unless it holds floats that can vary."""
    source = leaf if isinstance(leaf, Variable) else lift(leaf)
    if isinstance(source, Variable) and not source.mutable:
        raise trace_error(f"{description} is a variable that is not mutable, which is a constant")
    source_type = (
        cell_of(source).type if isinstance(source, Variable) else getattr(source, "type", None)
    )
    if source_type is None or not is_inexact(source_type):
        shown = source_type or type(leaf).__name__
        raise trace_error(
            f"only floats have gradients, but {description} is a {shown}", "Convert it to a float."
        )
    return source


def fresh_value(x: Tracer) -> Value:
    """Emit an identity op on `x`, to tell its uses from those of arrays that share its value."""
    return current().emit(control.CAST, [x.value], {})[0]


def prepare_sources(tree: Any, description: str) -> tuple[Any, list[Value | Cell | None]]:
    """Make a source of each leaf of `tree`.

    Returns the tree to pass to the differentiated function, in which each array has a fresh value,
    and each leaf's node: that value, a variable's cell, or None for a leaf that is None.
    """
    leaves, structure = pytrees.flatten(tree)
    nodes: list[Value | Cell | None] = []
    for index, path in enumerate(pytrees.paths(structure)):
        if leaves[index] is None:
            nodes.append(None)
            continue
        source = check_source(leaves[index], pytrees.format_path((description, *path)))
        if isinstance(source, Variable):
            nodes.append(cell_of(source))
        else:
            value = fresh_value(source)
            nodes.append(value)
            owner = "" if is_scalar(source) else "an argument"  # A nonempty owner is read-only.
            leaves[index] = make_tracer(value, owner, weak=isinstance(source, WeakScalar))
    return pytrees.build(structure, iter(leaves)), nodes


def flatten_like(tree: Any, structure: pytrees.Structure, description: str) -> list[Any]:
    """The leaves of a tree of tangents or cotangents, which must have its primals' `structure`."""
    try:
        return pytrees.leaves_like(structure, tree)
    except ValueError as error:
        raise trace_error(
            f"{description} must nest like the values that they are for: {error}"
        ) from None


def check_seed(emitter: ScopeEmitter, leaf: Any, primal: Term, description: str) -> Term:
    """Convert the user's tangent or cotangent for `primal` to its dtype, and check the shape."""
    seed = emitter.term(coerce(lift(leaf), primal.type).value)
    try:
        if seed.is_ranked and primal.is_ranked:
            if seed.rank != primal.rank or any(map(dims.differ, seed.shape, primal.shape)):
                raise RuleError
            if seed.is_complex and not primal.is_complex:
                raise RuleError
            seed = seed.astype(primal.dtype)
            if seed.shape == primal.shape:
                return seed
        else:
            types.implies(seed.type, types.erase_dim_names(primal.type))  # Raises if they conflict.
    except RuleError:
        raise trace_error(
            f"{description} for a {primal.type} must be like it, not a {seed.type}"
        ) from None
    return rt.accumulate(rt.zeros_like(primal), seed)  # This kernel checks the sizes at run time.


def check_no_path_through_outer_streams(
    analysis: ActivityAnalysis, ops: Sequence[Op], sources: Iterable[Node], targets: Iterable[Node]
) -> None:
    """Raise if `ops` send an active value to an outer stream, and then await an outer future.

    The future may depend on the value through ops outside `ops`, which the sweeps do not see.
    """
    inside = set(ops)
    operands = (value for op in ops for value in op.operands)
    if not any(value.type == PROMISE and value.op not in inside for value in operands):
        return
    graph, masks = DependencyGraph(analysis, ops), dict.fromkeys(sources, 1)
    graph.propagate(masks)
    needed, producers = graph.needed_for(targets), graph.producers()
    senders = [
        op
        for node, op in producers.items()
        if isinstance(node, Value) and node.op not in inside and masks.get(node)
    ]
    if not senders:
        return
    # With streams among the ops, even an op that is written earlier may run after the sender.
    for op in ops if graph.is_concurrent else ops[ops.index(senders[0]) :]:
        if any(x.type == FUTURE and x in needed and x not in producers for x in op.operands):
            raise no_gradient_error(
                senders[0],
                f"it sends a value out of the differentiated code, and {op.location} waits for a "
                "future from there, which may depend on it; start that stream inside",
            )


def emit_gradients(
    primal_scope: Scope,
    ops: Sequence[Op],
    sources: Sequence[Node | None],
    targets: Sequence[Any],
    seeds: Sequence[Any],
    instantiate_zeros: bool = True,
) -> list[Value | None]:
    """Emit the backward pass of `ops` into the current scope, and return each source's cotangent.

    `seeds` has the user's cotangent for each target value, where None means ones. A source that no
    target depends on gets zeros if `instantiate_zeros`, or else None. A None source gets None.
    """
    cotangents = Cotangents(ActivityAnalysis(primal_scope.trace), primal_scope, current())
    emitter = cotangents.emitter
    emitter.location = location = user_location()
    for target, seed in zip(targets, seeds, strict=True):
        primal = cotangents.primal(target)
        if seed is not None:
            cotangents.add(target, check_seed(emitter, seed, primal, "the gradient"))
        elif types.is_tensor(target.type):
            cotangents.add(target, primal.coerce(1).broadcast_like(primal))
        else:
            raise trace_error(
                "a TensorList has no gradient of ones: stack it, or give its gradient"
            )
    nodes = list(filter(None, sources))
    check_no_path_through_outer_streams(cotangents.analysis, ops, nodes, targets)
    call_unobserved(backpropagate, cotangents, ops, nodes)
    emitter.location = location
    return [
        emitter.value(cotangents.total(node))
        if node is not None and (instantiate_zeros or cotangents.has(node))
        else None
        for node in sources
    ]


def tracers_like(values: Sequence[Value | None], tree: Any) -> Any:
    """Wrap `values` in tracers, nested like `tree`. A weak scalar's derivative is weak too."""
    leaves, structure = pytrees.flatten(tree)
    tracers = (
        None if value is None else make_tracer(value, weak=isinstance(leaf, WeakScalar))
        for value, leaf in zip(values, leaves, strict=True)
    )
    return pytrees.build(structure, tracers)


def inexact_values(tree: Any) -> list[Value | None]:
    """The value of each leaf of `tree`, or None for a leaf that cannot have a derivative."""
    leaves = [lift(leaf) for leaf in pytrees.flatten(tree)[0]]
    return [x.value if isinstance(x, Tracer) and is_inexact(x.type) else None for x in leaves]


def read_source(source: Value | Cell) -> Value:
    """The source's value. For a variable, this emits a read."""
    return variable_of(source).read().value if isinstance(source, Cell) else source


def copy_containers(tree: Any) -> Any:
    """Copy the containers of `tree` but not its leaves, since a function may mutate them."""
    leaves, structure = pytrees.flatten(tree)
    return pytrees.build(structure, iter(leaves))
