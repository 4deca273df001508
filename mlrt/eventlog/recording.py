"""What linked code logs when a call is profiled. Only a second, traced link of it calls these."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from mlrt.eventlog.native_counters import Ledger, Played
from mlrt.ir.op_ids import OpId
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler.futures import Future
from mlrt_scheduler.trace import Trace

if TYPE_CHECKING:
    from mlrt_ops.cpu.native_plan import NativePlan

_ARRAY = np.ndarray
_SMALL_BYTES = 1024  # Following a smaller buffer would take longer than making it.


@attrs.frozen
class Entered:
    """The event for the start of a function."""

    function: str


@attrs.frozen
class Begun:
    """The event for the start of an op that may fail or be cancelled, and so never log its end."""

    site: OpId


class Recording(Trace):
    """An op's detail is its new buffer, as (token, bytes), or the promises that it set or read.

    A buffer's token is logged alone, with no time, when the buffer is freed. Nothing here keeps
    a tensor alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: dict[int, weakref.ref[Any]] = {}

    def borrow(self, arguments: Sequence[Any]) -> None:
        """Views of these are not new memory."""
        for array in arguments:
            if type(array) is _ARRAY:
                owner = array.base if type(array.base) is _ARRAY else array
                self._buffers[id(owner)] = weakref.ref(owner)

    def playing(self, tape: NativePlan, ledger: Ledger, made: Sequence[Any]) -> Callable[..., None]:
        """As `tape.advance`, but logging. `made` is the run's new buffers."""
        run, clock = object(), ctypes.c_int64 * len(ledger.origins)
        for array in made:
            self._made(array, perf_counter_ns())

        def advance(threads: IntraOpPool, part: Any, arrays: Any, no_times: None) -> None:
            times, start = clock(), perf_counter_ns()
            try:
                tape.advance(threads, part, arrays, times)
            finally:
                if part.counters:
                    played = Played(ledger, run, part.counters)
                    self.note((played, perf_counter_ns(), get_ident(), start, times))
            for position, *_ in getattr(part, "allocated", ()):
                self._made(arrays[position], start)

        return advance

    def _made(self, array: Any, when: int) -> None:
        """It may be a view of memory that is kept for longer."""
        if array.nbytes >= _SMALL_BYTES:
            token = self._buffers[id(array)] = weakref.ref(array, self.note)
            self.note((None, when, get_ident(), when, (token, array.nbytes)))

    def ran(self, site: OpId | None, start: int, result: Any = None) -> None:
        end, detail = perf_counter_ns(), None
        if type(result) is _ARRAY and result.nbytes >= _SMALL_BYTES:
            owner = result.base
            if owner is None:
                owner = result
            elif type(owner) is not _ARRAY or not result.flags.writeable:  # Of a constant.
                owner = None
            if owner is not None and (
                (old := self._buffers.get(id(owner))) is None or old() is None
            ):
                token = self._buffers[id(owner)] = weakref.ref(owner, self.note)
                detail = token, owner.nbytes
        self.note((site, end, get_ident(), start, detail))

    def entered(self, what: Entered | Begun) -> int:
        self.note((what, now := perf_counter_ns(), get_ident(), 0, None))
        return now

    def sets(self, site: OpId, promise: Future) -> None:
        """Called first, since a waiter may run on another thread at once."""
        now = perf_counter_ns()
        promise.setter = token = object()
        self.note((site, now, get_ident(), now, [token]))

    def got(self, site: OpId, *futures: Future) -> None:
        now = perf_counter_ns()
        self.note((site, now, get_ident(), now, [getattr(f, "setter", None) for f in futures]))
