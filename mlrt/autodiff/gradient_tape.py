"""`mlrt.GradientTape`."""

from __future__ import annotations

from typing import Any, Literal, Self

from mlrt.api.variables import Variable
from mlrt.autodiff import boundary
from mlrt.autodiff.activity import Flows, Key, Region
from mlrt.errors import InputError
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Op, Value
from mlrt.tracing.errors import trace_error
from mlrt.tracing.scope import ACTIVE, Scope, current
from mlrt.tracing.tracer import Tracer
from mlrt.values import pytrees
from mlrt_ops.core.types import is_inexact


class GradientTape:
    """In traced code, notes what is computed inside its `with` block, to differentiate it.

    It follows the arrays that it is told to `watch`, and the variables that the block reads unless
    `watch_accessed_variables` is false. Only a `persistent` tape gives more than one gradient.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        if ACTIVE.get() is None:
            raise InputError(
                "mlrt.GradientTape belongs in traced code: decorate with @mlrt.function"
            )
        self._scope: Scope = current()
        self._persistent, self._sees_variables = persistent, watch_accessed_variables
        self._closed: list[boundary.Stretch] = []
        self._open: boundary.Stretch | None = None
        self._arrays: dict[int, tuple[Tracer, Value]] = {}
        self._cells: dict[Cell, None] = {}
        self._borrowed: list[tuple[Tracer, Any]] = []  # From outside this branch or loop.
        self._is_spent = False

    def __enter__(self) -> Self:
        self._check_scope()
        if self._open is not None:
            raise trace_error("this tape is already recording")
        self._open = boundary.Stretch()
        self._scope.trace.open_tapes += 1
        return self

    def __exit__(self, *_: object) -> None:
        if self._open is not None:
            self._open.close()
            self._closed.append(self._open)
            self._scope.trace.open_tapes -= 1
        self._open = None
        while self._borrowed:
            array, state = self._borrowed.pop()
            array.rebind(*state)

    def watch(self, sources: Any, /) -> None:
        """Follow these arrays and variables, which may nest, from here on."""
        self._check_scope()
        made = set(self._recorded())
        for leaf in pytrees.flatten(sources)[0]:
            source = self._source(leaf)
            if isinstance(source, Variable):
                self._cells[source._cell] = None
            elif id(source) not in self._arrays:
                value = source.value
                if value.op not in made or value.constant is not None:
                    before = source.rebind(value := boundary.distinct(source), self._scope)
                    if before[1] is not self._scope:
                        self._borrowed.append((source, before))
                self._arrays[id(source)] = source, value

    def watched_variables(self) -> tuple[Variable, ...]:
        """In the order in which they were made."""
        cells = self._variables(Region(Flows(self._scope.trace), self._recorded()))
        return tuple(map(Variable._of, sorted(cells, key=lambda cell: cell.serial)))

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Literal["none", "zero"] = "none",
    ) -> Any:
        """The gradient of the sum of `target`, nested like `sources`.

        `output_gradients` nests like `target`, and weighs its elements. A source that is not
        watched, or that the target does not depend on, gets None or zeros.
        """
        self._check_scope()
        if unconnected_gradients not in ("none", "zero"):
            raise trace_error(
                f'unconnected_gradients is "none" or "zero", not {unconnected_gradients!r}'
            )
        if self._is_spent:
            raise trace_error("this tape has given its gradient", "For more, pass persistent=True.")
        self._is_spent = not self._persistent
        targets = boundary.outputs(target)
        if None in targets:
            raise trace_error("only floats have gradients, and the target has something else")
        given = [None] * len(targets)
        if output_gradients is not None:
            given = boundary.alike(output_gradients, pytrees.flatten(target)[1], "output_gradients")
        ops = self._recorded()
        region = Region(Flows(self._scope.trace), ops)
        watched: list[Key] = [
            *self._variables(region),
            *(value for _, value in self._arrays.values()),
        ]
        marks: dict[Key, int] = dict.fromkeys(watched, 1)
        region.spread(marks)
        keys = [self._key(self._source(leaf)) for leaf in pytrees.flatten(sources)[0]]
        known = [key if marks.get(key) else None for key in keys]
        found = boundary.gradients(self._scope, ops, known, targets, given, fill=False)
        if unconnected_gradients == "zero":
            found = [value or boundary.zeros(key) for value, key in zip(found, keys, strict=True)]
        return boundary.traced(found, sources)

    def _recorded(self) -> list[Op]:
        return [op for each in (*self._closed, self._open) if each for op in each.ops()]

    def _variables(self, region: Region) -> set[Cell]:
        read = [key for key in region.state() if isinstance(key, Cell) and is_inexact(key.type)]
        return {*self._cells, *(read if self._sees_variables else ())}

    def _key(self, source: Tracer | Variable) -> Value | Cell:
        if isinstance(source, Variable):
            return source._cell
        return self._arrays[id(source)][1] if id(source) in self._arrays else source.value

    @staticmethod
    def _source(leaf: Any) -> Tracer | Variable:
        if not isinstance(leaf, Tracer | Variable):
            raise trace_error(
                f"a tape follows traced arrays and variables, not a {type(leaf).__name__}",
                "Pass it as an argument, or make it an mlrt.Variable.",
            )
        return boundary.checked_source(leaf, "a source")

    def _check_scope(self) -> None:
        if current() is not self._scope:
            raise trace_error(
                "a tape is used only in the function, branch or loop body that made it"
            )
