"""Runs a blocking call that is over within milliseconds on its caller's thread, with no scheduler.

Setting up a call takes some 75 µs once kernels have emptied the caches. A function that has one
stream and no effects can do without, and start again as a real call if it turns out to be long.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from mlrt.execution.context import Services
from mlrt.ir import control
from mlrt.ir.graph import Module
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS

if TYPE_CHECKING:
    from mlrt.runtime.entry import Entry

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


def run_briefly(services: Services, entry: Entry, arguments: Sequence[Any]) -> list[Any] | None:
    """The results, or None if the call needs the scheduler after all."""
    call = _BriefCall(services, entry)
    frames = [entry.generator(call, 0, *arguments)]
    try:
        return call.run(frames, services.pool.holds_slot())
    except _HasStreams:
        entry.is_brief &= call.announced < HEAVY_NS
        return None
    finally:
        while frames:
            frames.pop().close()


class _BriefCall:
    """To linked code, it stands in for the call."""

    attention, announced = False, 0

    def __init__(self, services: Services, entry: Entry) -> None:
        self._pool, self.threads, self._entry = services.pool, services.threads, entry
        self._began = perf_counter()

    def spawn(self, frame: Frame) -> None:
        raise _HasStreams

    def run(self, frames: list[Frame], seated: bool) -> list[Any] | None:
        """Resumes the stack `frames`, whose innermost is the last."""
        sent = None
        while not self.attention:
            try:
                request, sent = frames[-1].send(sent), None
            except StopIteration as returned:
                frames.pop()
                if not frames:
                    return returned.value or []
                sent = returned.value
                continue
            if type(request) is GeneratorType:
                frames.append(request)
            if type(request) is GeneratorType or request is BACK_EDGE:
                if (perf_counter() - self._began) * 1e9 > BRIEF_NS:
                    self._entry.is_brief = False
                    break
            elif self.announced + request > BRIEF_NS:
                self._entry.is_brief &= self.announced < HEAVY_NS  # Never waste much work twice.
                break
            else:
                self.announced += request
                if request >= HEAVY_NS and not seated:
                    return self._run_seated(frames)
        return None

    @interrupts.protect  # Light work holds nothing, and so is spared the cost of this.
    def _run_seated(self, frames: list[Frame]) -> list[Any] | None:
        if not self._pool.try_acquire_slot():
            return None
        try:
            self.threads = self.threads.for_one_call()
            interrupts.on_interrupt(self._abandon)
            return self.run(frames, seated=True)
        finally:
            self._pool.release_slot()

    def _abandon(self) -> None:
        self.attention = True
        self.threads.cancel_flag[0] = 1
