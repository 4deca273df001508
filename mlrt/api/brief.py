"""Runs a blocking call that is over within milliseconds on its caller's thread, with no scheduler.

Setting up a call takes some 75 µs once kernels have emptied the caches. A function that has one
stream and no effects can do without, and start again as a real call if it turns out to be long.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from mlrt.ir import control
from mlrt.ir.graph import Module
from mlrt.link.invocation import Services
from mlrt_ops.kernel import Kernel
from mlrt_ops.team import Halted
from mlrt_scheduler import interrupts
from mlrt_scheduler.call import HEAVY_NS, LAP
from mlrt_scheduler.futures import Frame

if TYPE_CHECKING:
    from mlrt.api.entry import Entry

BRIEF_NS = 3_000_000
_INLINE = (control.CALL, control.COND, control.CASE, control.WHILE, control.CAST)


class _HasStreams(Exception):
    pass


def can_restart(module: Module, name: str, taped: bool) -> bool:
    """A function with tapes can, though it has streams for when no tape suits."""
    return taped or all(
        op.definition.builtin and op.definition.effects.pure
        if isinstance(op.definition, Kernel)
        else op.definition in _INLINE or op.definition is control.READ_VARIABLE
        for function in module.bottom_up([name])
        for op in function.ops
    )


@interrupts.protect
def run_briefly(services: Services, entry: Entry, arguments: Sequence[Any]) -> list[Any] | None:
    """The results, or None if the call needs the scheduler after all."""
    call = _BriefCall(services)
    interrupts.on_interrupt(call.abandon)
    return call.run(entry, arguments)


class _BriefCall:
    """To linked code, it stands in for the call."""

    attention = False

    def __init__(self, services: Services) -> None:
        self._pool, self.team = services.pool, services.team.for_one_call()

    def abandon(self) -> None:
        self.attention = True
        self.team.halt[0] = 1

    def spawn(self, frame: Frame) -> None:
        raise _HasStreams

    def run(self, entry: Entry, arguments: Sequence[Any]) -> list[Any] | None:
        frame = entry.generator(self, 0, *arguments)
        callers: list[Frame] = []
        began, announced, sent, seated = perf_counter(), 0, None, False
        try:
            while not self.attention:
                try:
                    request, sent = frame.send(sent), None
                except StopIteration as returned:
                    if not callers:
                        return returned.value or []
                    frame, sent = callers.pop(), returned.value
                    continue
                if type(request) is GeneratorType:
                    callers.append(frame)
                    frame = request
                if type(request) is GeneratorType or request is LAP:
                    if (perf_counter() - began) * 1e9 > BRIEF_NS:
                        entry.is_brief = False
                        return None
                else:
                    if announced + request > BRIEF_NS:
                        entry.is_brief &= announced < HEAVY_NS  # Never waste much work twice.
                        return None
                    announced += request
                    if request >= HEAVY_NS and not self._pool.seated():
                        seated = True
                        if not self._pool.take_seat():
                            return None
        except _HasStreams:
            entry.is_brief &= announced < HEAVY_NS
        except Halted:
            pass
        finally:
            if seated:
                self._pool.exchange(None, (), None)
        return None
