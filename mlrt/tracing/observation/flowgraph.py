"""What an observer saw, joined to the bytecode of the functions that ran."""

from __future__ import annotations

import functools
import os
from types import CodeType
from typing import NamedTuple

from mlrt.ir.graph import Location
from mlrt.tracing.observation.bytecode import Bytecode
from mlrt.tracing.observation.observer import Observer, Site

_RESEEDS = {
    *(("LOAD_METHOD", name) for name in ("seed", "setstate", "set_state")),
    ("STORE_ATTR", "state"),
}


class Position(NamedTuple):
    code: CodeType
    at: int  # An instruction's index.


class FlowGraph:
    def __init__(self, observer: Observer) -> None:
        steps = observer.coverage.steps
        self.codes = observer.codes
        self.bytecode = functools.cache(lambda code: Bytecode(code, steps.get(code, ())))
        self.op_positions = set(map(self.position, observer.op_sites))
        self.codes_with_ops = {position.code for position in self.op_positions}
        self.callees = {self.position(site): codes for site, codes in observer.callees.items()}
        self.callers = {self.position(site): sites for site, sites in observer.callers.items()}
        # The lines on which `seed` was given None, and so took its seed from the system.
        readings = map(self.position, observer.readings)
        self._unseeded = {
            self._line(x) for x in readings if self.bytecode(x.code).callee(x.at) == "seed"
        }

    def position(self, site: Site) -> Position:
        return Position(site.code, self.bytecode(site.code).running_at(site.offset))

    def location(self, position: Position) -> Location:
        return Location(os.path.basename(position.code.co_filename), self._line(position)[1])

    def _line(self, position: Position) -> tuple[CodeType, int]:
        return position.code, self.bytecode(position.code).instructions[position.at].start[0]

    def reseeds(self, code: CodeType, load: int) -> bool:
        """Whether instruction `load` fetches a random generator to seed it, as in `rng.seed(0)`."""
        following = self.bytecode(code).instructions[load + 1 : load + 3]
        uses = [(x.name, x.argument) for x in following if x.argument != "bit_generator"]
        is_unseeded = self._line(Position(code, load)) in self._unseeded
        return not _RESEEDS.isdisjoint(uses[:1]) and not is_unseeded
