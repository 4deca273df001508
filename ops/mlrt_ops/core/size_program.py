"""Replays the record of a `symbolic.ShapeEnv` for other inputs: checks its guards, and computes."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core.symbolic import ShapeEnv, Symbolic

MISS: Any = object()  # What a program returns for inputs that fail a guard.
# Rough times, for telling the scheduler how long a replay takes.
_BINARY_NS = 100
_CALL_NS = 3_000


class SizeProgram:
    """Computes one symbolic value, `root`, from the inputs of its environment.

    The program is a few flat lists and holds no node, so the garbage collector has little to visit.
    It runs on a table of values: the constants, the inputs, and then each instruction's result.

    Attributes:
        ns: About how long `run` takes.
    """

    def __init__(self, env: ShapeEnv, root: Any) -> None:
        steps = _live_steps(env, root)
        operands = [root, *(x for node in steps for x in node.operands)]
        constants = {id(x): x for x in operands if type(x) is not Symbolic}
        self._constants = list(constants.values())
        table = [*self._constants, *env.inputs, *steps]
        position = {id(x): index for index, x in enumerate(table)}
        self._root = position[id(root)]
        self._functions: list[Callable[..., Any]] = []
        # The positions of a binary function's operands. Any other function is given the table.
        self._lefts, self._rights = array.array("i"), array.array("i")
        self.ns = 0
        for node in steps:
            function, positions = node.function, [position[id(x)] for x in node.operands]
            if len(positions) != 2:
                function, positions = _on_table(function, positions), [-1, -1]
            self._functions.append(function)
            self._lefts.append(positions[0])
            self._rights.append(positions[1])
            self.ns += _CALL_NS if hasattr(function, "__code__") else _BINARY_NS

    def run(self, inputs: Sequence[Any]) -> Any:
        """Returns the value of the root, or MISS.

        Guards are checked in the order in which they were made, so a derived function gets only
        arguments that the planner could have given it.
        """
        table = [*self._constants, *inputs]
        append = table.append
        for function, left, right in zip(self._functions, self._lefts, self._rights, strict=True):
            value = function(table) if left < 0 else function(table[left], table[right])
            if value is False:  # Only a guard gives a bool.
                return MISS
            append(value)
        return table[self._root]


def _live_steps(env: ShapeEnv, root: Any) -> list[Symbolic]:
    """The guards, and the nodes that they or `root` are computed from, in order."""
    live = {id(root), *map(id, env.guards)}
    steps = []
    for node in reversed(env.nodes):
        if id(node) in live and node.function is not None:
            live.update(map(id, node.operands))
            steps.append(node)
    return steps[::-1]


def _on_table(function: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    select = operator.itemgetter(*positions)
    if len(positions) == 1:
        return lambda table: function(select(table))
    return lambda table: function(*select(table))
