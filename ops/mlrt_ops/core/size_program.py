"""Replays the record of a `symbolic.ShapeEnv` for other inputs: checks its guards, and computes."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import Any

from mlrt_ops.core.symbolic import ShapeEnv, Symbolic

MISS: Any = object()  # What a program returns for inputs that fail a guard.
# Rough times, for telling the scheduler how long a replay takes.
_BUILTIN_NS = 100
_CALL_NS = 5_000
_UNARY, _VARIADIC, _EXTEND = -1, -2, -3  # The codes of instructions that are not binary.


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
        position = {id(x): index for index, x in enumerate([*self._constants, *env.inputs])}
        self._functions: list[Callable[..., Any]] = []
        # The positions of a binary function's operands, or else a code and a position.
        self._lefts, self._rights = array.array("i"), array.array("i")
        self._selectors: list[Callable[[list[Any]], Any]] = []  # Each gets a function's arguments.
        self.ns, end = 0, len(position)
        starts: dict[int, int] = {}  # Where the items of each unpacked sequence begin.
        for node in steps:
            function, positions = node.function, [position[id(x)] for x in node.operands]
            if function is operator.getitem:  # All the items are added at once.
                sequence, index = node.operands
                if id(sequence) not in starts:
                    self._add(function, _EXTEND, positions[0])
                    starts[id(sequence)], end = end, end + len(sequence.value)
                position[id(node)] = starts[id(sequence)] + index
                continue
            if len(positions) == 2:
                self._add(function, *positions)
            elif len(positions) == 1:
                self._add(function, _UNARY, *positions)
            else:
                self._selectors.append(operator.itemgetter(*positions))
                self._add(function, _VARIADIC, len(self._selectors) - 1)
            position[id(node)], end = end, end + 1
        self._root = position[id(root)]

    def _add(self, function: Callable[..., Any], left: int, right: int) -> None:
        self._functions.append(function)
        self._lefts.append(left)
        self._rights.append(right)
        self.ns += _BUILTIN_NS if isinstance(function, BuiltinFunctionType) else _CALL_NS

    def run(self, inputs: Sequence[Any]) -> Any:
        """Returns the value of the root, or MISS.

        Guards are checked in the order in which they were made, so a derived function gets only
        arguments that the planner could have given it.
        """
        table = [*self._constants, *inputs]
        for function, left, right in zip(self._functions, self._lefts, self._rights, strict=True):
            if left >= 0:
                if (value := function(table[left], table[right])) is False:  # It is a guard.
                    return MISS
                table.append(value)
            elif left == _VARIADIC:
                table.append(function(*self._selectors[right](table)))
            elif left == _UNARY:
                table.append(function(table[right]))
            else:
                table += table[right]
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
