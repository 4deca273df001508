"""The state of a backward sweep: the cotangent that each node has accumulated so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs

from mlrt.autodiff.activity import ActivityAnalysis
from mlrt.autodiff.dependency_nodes import Node, WrittenState
from mlrt.autodiff.scope_emitter import ScopeEmitter
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Location, Op, Value
from mlrt.tracing.scope import Scope
from mlrt_ops.core import dims
from mlrt_ops.core.gradient_rule import SparseCotangent, Term, rt, xp
from mlrt_ops.core.types import FUTURE, TensorType
from mlrt_ops.gradients.term_helpers import zeros_like


class Cotangents:
    """Sums the contributions to each node's cotangent.

    The primal ops are in `primal_scope`. The backward pass is emitted into `backward_scope`, which
    is the same scope or one nested in it.
    """

    def __init__(
        self, analysis: ActivityAnalysis, primal_scope: Scope, backward_scope: Scope
    ) -> None:
        self.analysis = analysis
        self.primal_emitter = ScopeEmitter(primal_scope, primal_scope.location)
        self.emitter = ScopeEmitter(backward_scope, primal_scope.location)
        self._totals: dict[Node, Term] = {}
        # Sparse contributions are added last, so that they update the dense total and need no
        # array of zeros of their own.
        self._sparse: dict[Node, list[tuple[SparseCotangent, Location]]] = {}

    def primal(self, value: Value) -> Term:
        """A value of the primal scope, as a term for use in the backward pass."""
        return self.emitter.term(value, self.primal_emitter.scope)

    def has(self, node: Node) -> bool:
        return node in self._totals or node in self._sparse

    def add(self, node: Node, cotangent: Term | SparseCotangent | None) -> None:
        """Add a contribution to the node's cotangent. None means zero."""
        if cotangent is None:
            return
        assert not isinstance(node, WrittenState)
        if isinstance(cotangent, SparseCotangent):
            self._sparse.setdefault(node, []).append((cotangent, self.emitter.location))
            return
        cotangent = self.emitter.conform(cotangent, node.type)
        if (total := self._totals.get(node)) is None:
            self._totals[node] = cotangent
        elif not isinstance(node.type, TensorType):
            self._totals[node] = rt.accumulate(total, cotangent)
        elif total.is_broadcast and cotangent.is_broadcast:
            self._totals[node] = (total.unbroadcast + cotangent.unbroadcast).broadcast_like(total)
        else:  # One of the two has the full shape, so the sum has it too.
            self._totals[node] = total.unbroadcast + cotangent.unbroadcast

    def total(self, node: Node) -> Term:
        """The sum of the node's contributions so far, or zeros if there are none."""
        total = self._totals.get(node) or self.zeros(node)
        current_location = self.emitter.location
        for cotangent, location in self._sparse.pop(node, ()):
            self.emitter.location = location
            total = cotangent.add_to(total)
        self.emitter.location = current_location
        self._totals[node] = total
        return total

    def pop(self, node: Node) -> Term:
        """Return the node's total, and reset it to no contributions."""
        self.total(node)
        return self._totals.pop(node)

    def zeros(self, node: Node) -> Term:
        """Emit a zero cotangent for the node. A future's is shaped like the future's value."""
        assert not isinstance(node, WrittenState)
        if isinstance(node, Cell):
            if isinstance(node.type, TensorType) and dims.static_size(node.type.shape) is not None:
                zero = self.emitter.integer(0).coerce(0, node.type.dtype)
                return xp.full(zero, shape=node.type.shape)
            return zeros_like(*self.emitter.add(control.READ_VARIABLE, [], {"variable": node}))
        if node.type != FUTURE:
            return zeros_like(self.primal(node))
        # A future that the function allocated cannot be a residual, but the future's value can.
        emitter = self.emitter if node.op is None else self.primal_emitter
        (value,) = emitter.add(control.AWAIT, [self.primal(node)])
        return zeros_like(self.emitter.adopt(value))


@attrs.frozen
class BackwardStep:
    """One op of a backward sweep. Its VJP turns output cotangents into contributions to inputs."""

    op: Op
    cotangents: Cotangents
    output_cotangents: dict[Node, Term]  # Only of the outputs that have one.
    active_inputs: set[Node]  # The inputs that depend on a source.
    wanted_inputs: set[Node]  # The active inputs that an output with a cotangent depends on.

    def cotangent_of(self, output: Node) -> Term:
        """The cotangent of one of the op's outputs, or zeros if it has none."""
        return self.output_cotangents.get(output) or self.cotangents.zeros(output)


# The type of `reverse_mode.backpropagate`. The VJP of a call is handed that function, to recurse
# into the callee.
Backpropagate: TypeAlias = Callable[[Cotangents, Sequence[Op], Iterable[Node]], None]
