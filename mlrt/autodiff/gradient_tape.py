"""`mlrt.GradientTape`: reverse mode over the ops that a `with` block records."""

from __future__ import annotations

from typing import Any, Literal, Self

from mlrt.api.variables import Variable, cell_of, variable_of
from mlrt.autodiff import boundary
from mlrt.autodiff.activity import ActivityAnalysis, DependencyGraph
from mlrt.autodiff.dependency_nodes import Node
from mlrt.autodiff.op_span import OpSpan
from mlrt.errors import InputError
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.tracer import Tracer
from mlrt.values import pytrees
from mlrt_ops.core.types import is_inexact


class GradientTape:
    """Records what traced code computes inside a `with` block, in order to differentiate it.

    A tape can be used only in the function, branch or loop body that created it. Tapes may nest,
    for higher derivatives.

    Args:
        persistent: Whether `gradient` may be called more than once.
        watch_accessed_variables: Whether to watch every float variable that the block reads. Arrays
            must always be passed to `watch`.

    Raises:
        InputError: If it is created outside traced code.

    Example:
        >>> @mlrt.function
        ... def slope(x):
        ...     with mlrt.GradientTape() as tape:
        ...         tape.watch(x)
        ...         y = x * x
        ...     return tape.gradient(y, x)
        >>> slope(np.array([1.0, 2.0]))
        array([2., 4.])
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        if ACTIVE.get() is None:
            raise InputError(
                "mlrt.GradientTape belongs in traced code: decorate with @mlrt.function"
            )
        self._scope: Scope = current()
        self._persistent, self._watch_accessed_variables = persistent, watch_accessed_variables
        self._closed_spans: list[OpSpan] = []
        self._open_span: OpSpan | None = None
        # By `id` of the tracer: the tracer, which this keeps alive, and its value when watched.
        self._watched_arrays: dict[int, tuple[Tracer, Value]] = {}
        self._watched_cells: dict[Cell, None] = {}
        # Tracers of enclosing scopes that `watch` rebound, with the bindings to restore on exit.
        self._outer_bindings: list[tuple[Tracer, Any]] = []
        self._is_spent = False

    def __enter__(self) -> Self:
        self._check_scope()
        if self._open_span is not None:
            raise trace_error("this tape is already recording")
        self._open_span = OpSpan()
        self._scope.trace.open_tapes += 1
        return self

    def __exit__(self, *_: object) -> None:
        if self._open_span is not None:
            self._open_span.close()
            self._closed_spans.append(self._open_span)
            self._scope.trace.open_tapes -= 1
        self._open_span = None
        while self._outer_bindings:
            array, binding = self._outer_bindings.pop()
            array.rebind(*binding)

    def watch(self, sources: Any, /) -> None:
        """Track what is computed from these arrays and variables, from this point on.

        Args:
            sources: A traced float array or a variable, or nested containers of them.

        Raises:
            TraceError: If a leaf is neither a traced float array nor a mutable float variable.
        """
        self._check_scope()
        recorded = set(self._recorded_ops())
        for leaf in pytrees.flatten(sources)[0]:
            source = self._check_source(leaf)
            if isinstance(source, Variable):
                self._watched_cells[cell_of(source)] = None
            elif id(source) not in self._watched_arrays:
                value = source.value
                # Other arrays may share an older value or a constant, and they are not watched.
                if value.op not in recorded or value.constant is not None:
                    value = boundary.fresh_value(source)
                    old_value, old_scope = source.rebind(value, self._scope)
                    if old_scope is not self._scope:
                        self._outer_bindings.append((source, (old_value, old_scope)))
                self._watched_arrays[id(source)] = source, value

    def watched_variables(self) -> tuple[Variable, ...]:
        """Return the variables that the tape watches, in the order of their creation."""
        graph = DependencyGraph(ActivityAnalysis(self._scope.trace), self._recorded_ops())
        cells = sorted(self._all_watched_cells(graph), key=lambda cell: cell.serial)
        return tuple(map(variable_of, cells))

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Literal["none", "zero"] = "none",
    ) -> Any:
        """Compute the gradient of the sum of `target` with respect to `sources`.

        Args:
            target: A float array that the block computed, or nested containers of them.
            sources: A traced array or a variable, or nested containers of them.
            output_gradients: Cotangents that weigh the elements of `target`, nested like it. The
                default is ones.
            unconnected_gradients: What a source gets if it is not watched, or if the target does
                not depend on it: None for "none", or zeros for "zero".

        Returns:
            The gradients, nested like `sources`.

        Raises:
            TraceError: If a target or a source is not a float, if the target depends on a source
                through an op that has no gradient, or on a second call without `persistent`.
        """
        self._check_scope()
        if unconnected_gradients not in ("none", "zero"):
            raise trace_error(
                f'unconnected_gradients is "none" or "zero", not {unconnected_gradients!r}'
            )
        if self._is_spent:
            raise trace_error("this tape has given its gradient", "For more, pass persistent=True.")
        self._is_spent = not self._persistent
        targets = boundary.inexact_values(target)
        if None in targets:
            raise trace_error("only floats have gradients, and the target has something else")
        seeds = [None] * len(targets)
        if output_gradients is not None:
            structure = pytrees.flatten(target)[1]
            seeds = boundary.flatten_like(output_gradients, structure, "output_gradients")
        ops = self._recorded_ops()
        tracked = self._tracked_nodes(ops)
        nodes = [self._node_of(self._check_source(leaf)) for leaf in pytrees.flatten(sources)[0]]
        tracked_sources = [node if node in tracked else None for node in nodes]
        gradients = boundary.emit_gradients(
            self._scope, ops, tracked_sources, targets, seeds, instantiate_zeros=False
        )
        if unconnected_gradients == "zero":
            gradients = [
                gradient or _emit_zeros(node)
                for gradient, node in zip(gradients, nodes, strict=True)
            ]
        return boundary.tracers_like(gradients, sources)

    def _recorded_ops(self) -> list[Op]:
        spans = [*self._closed_spans, self._open_span]
        return [op for span in spans if span is not None for op in span.ops()]

    def _tracked_nodes(self, ops: list[Op]) -> set[Node]:
        """The watched arrays and variables, and everything that `ops` compute from them."""
        graph = DependencyGraph(ActivityAnalysis(self._scope.trace), ops)
        masks: dict[Node, int] = dict.fromkeys(self._all_watched_cells(graph), 1)
        masks.update((value, 1) for _, value in self._watched_arrays.values())
        graph.propagate(masks)
        return {node for node, mask in masks.items() if mask}

    def _all_watched_cells(self, graph: DependencyGraph) -> set[Cell]:
        cells = set(self._watched_cells)
        if self._watch_accessed_variables:
            state = graph.state_nodes()
            cells.update(node for node in state if isinstance(node, Cell) and is_inexact(node.type))
        return cells

    def _node_of(self, source: Tracer | Variable) -> Value | Cell:
        """The node to differentiate by. For a watched array, that is its value when watched."""
        if isinstance(source, Variable):
            return cell_of(source)
        if id(source) in self._watched_arrays:
            return self._watched_arrays[id(source)][1]
        return source.value

    @staticmethod
    def _check_source(leaf: Any) -> Tracer | Variable:
        if not isinstance(leaf, Tracer | Variable):
            raise trace_error(
                f"a tape follows traced arrays and variables, not a {type(leaf).__name__}",
                "Pass it as an argument, or make it an mlrt.Variable.",
            )
        return boundary.check_source(leaf, "a source")

    def _check_scope(self) -> None:
        if current() is not self._scope:
            raise trace_error(
                "a tape is used only in the function, branch or loop body that made it"
            )


def _emit_zeros(source: Value | Cell) -> Value:
    return current().emit("mlrt.zeros_like", [boundary.read_source(source)], {})[0]
