"""Joins what an observer noted to the bytecode of the functions that ran."""

from __future__ import annotations

import functools
import os
from types import CodeType
from typing import NamedTuple

from mlrt.ir.graph import Location
from mlrt.tracing.observation.bytecode import Bytecode
from mlrt.tracing.observation.observer import CodeOffset, Observer

# The instructions, with their arguments, that start to replace a random generator's state.
_RESEEDS = {
    *(("LOAD_METHOD", name) for name in ("seed", "setstate", "set_state")),
    ("STORE_ATTR", "state"),
}


class Position(NamedTuple):
    """An instruction of the user's code."""

    code: CodeType
    pc: int  # The program counter: the index in `Bytecode.instructions`.


class FlowGraph:
    """The control flow of one run: each function's bytecode, and the calls and returns between.

    `codes`, `callees` and `callers` are the observer's, with `Position`s for keys.
    """

    def __init__(self, observer: Observer) -> None:
        edges = observer.coverage.edges
        self.codes = observer.codes
        self.bytecode = functools.cache(lambda code: Bytecode(code, edges.get(code, ())))
        self.op_positions = set(map(self.position, observer.op_offsets))  # Where ops were recorded.
        self.codes_with_ops = {position.code for position in self.op_positions}
        self.callees = {self.position(call): codes for call, codes in observer.callees.items()}
        self.callers = {self.position(exit): calls for exit, calls in observer.callers.items()}
        # The lines on which `seed` was given None, and so took its seed from the system.
        reads = map(self.position, observer.nondeterministic_reads)
        self._unseeded_lines = {
            self._line(read) for read in reads if self.bytecode(read.code).callee(read.pc) == "seed"
        }

    def position(self, offset: CodeOffset) -> Position:
        return Position(offset.code, self.bytecode(offset.code).index_at(offset.offset))

    def location(self, position: Position) -> Location:
        return Location(os.path.basename(position.code.co_filename), self._line(position)[1])

    def _line(self, position: Position) -> tuple[CodeType, int]:
        return position.code, self.bytecode(position.code).instructions[position.pc].start.line

    def reseeds(self, code: CodeType, load: int) -> bool:
        """Whether instruction `load` fetches a random generator to seed it, as in `rng.seed(0)`."""
        following = self.bytecode(code).instructions[load + 1 : load + 3]
        uses = [(x.name, x.argument) for x in following if x.argument != "bit_generator"]
        is_unseeded = self._line(Position(code, load)) in self._unseeded_lines
        return not _RESEEDS.isdisjoint(uses[:1]) and not is_unseeded
