"""The log that generated code writes when a call is profiled.

An event is `(what, time, thread, start, detail)`, as in `mlrt_scheduler.trace`. For an op that has
ended, `what` is its `OpId`. The detail is then a new buffer, as `(token, bytes)`, or the tokens of
the promises that it set or read. When a buffer is freed, its token is logged alone, with no time.
Nothing here keeps a tensor alive.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from mlrt.eventlog.native_counters import NativePartEnded, RegionOrigins
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_scheduler.futures import Future
from mlrt_scheduler.trace import Mark, Trace

if TYPE_CHECKING:
    from mlrt_ops.cpu.native_plan import Launchable, NativePlan
_ARRAY = np.ndarray
_MIN_TRACKED_BYTES = 1024  # Tracking a smaller buffer would take longer than allocating it.


@attrs.frozen
class FunctionEntered:
    """The event for the start of a function or a stream."""

    function: str


@attrs.frozen
class OpStarted:
    """The start of an op that may fail or be cancelled, and so never log its end."""

    op_id: OpId


class Recording(Trace):
    """The event log of one profiled call, which generated code adds to."""

    def __init__(self) -> None:
        super().__init__()
        self.failed = True  # A call that never logs its end has failed.
        self._buffers: dict[int, weakref.ref[Any]] = {}  # By the id of the array that owns each.

    def begin(self, arguments: Sequence[Any]) -> None:
        """Start the log, or start it again after an inline attempt has given up."""
        self.events.clear()
        for array in arguments:  # Views of the inputs do not count as new memory.
            if type(array) is _ARRAY:
                owner = array.base if type(array.base) is _ARRAY else array
                self._buffers[id(owner)] = weakref.ref(owner)
        self.began = perf_counter_ns()

    def begin_inline(self, arguments: Sequence[Any]) -> None:
        self.begin(arguments)
        self.mark(Mark.RUNS, "inline")  # There is no scheduler to log the start of its one stream.

    def end(self, failed: bool) -> None:
        self.ended, self.failed = perf_counter_ns(), failed
        self._buffers.clear()

    def logging_advance(
        self,
        plan: NativePlan,
        origins: RegionOrigins,
        op_ids: Mapping[Op, OpId],
        new_arrays: Sequence[Any],
    ) -> Callable[..., int | None]:
        """Return a version of `plan.advance` that logs, for a run that allocated `new_arrays`."""
        run, counter_array = object(), ctypes.c_int64 * len(plan.counter_origins)
        for array in new_arrays:
            self._allocated(array, perf_counter_ns())

        def advance(threads: IntraOpPool, part: Launchable, arrays: Any) -> int | None:
            times, start, trips = counter_array(), perf_counter_ns(), None
            try:
                trips = plan.advance(threads, part, arrays, times)
            finally:
                if part.counters:
                    event = NativePartEnded(
                        origins, op_ids, run, plan.counter_origins, part.counters, trips
                    )
                    self.note((event, perf_counter_ns(), get_ident(), start, times))
            for position, *_ in getattr(part, "allocated", ()):
                self._allocated(arrays[position], start)
            return trips

        return advance

    def _allocated(self, array: Any, time: int) -> None:
        """Track `array` itself, although it may be a view of an arena that is kept for longer."""
        if array.nbytes >= _MIN_TRACKED_BYTES:
            token = self._buffers[id(array)] = weakref.ref(array, self.note)
            self.note((None, time, get_ident(), time, (token, array.nbytes)))

    def started(self, event: FunctionEntered | OpStarted) -> int:
        """Log `event`, and return the time."""
        self.note((event, now := perf_counter_ns(), get_ident(), 0, None))
        return now

    def op_ended(self, op_id: OpId | None, start: int, result: Any = None) -> None:
        """Log an op with its result; or, if `op_id` is None, a further result of the same op."""
        end, detail = perf_counter_ns(), None
        if type(result) is _ARRAY and result.nbytes >= _MIN_TRACKED_BYTES:
            owner = result.base
            if owner is None:
                owner = result
            elif type(owner) is not _ARRAY or not result.flags.writeable:  # It views a constant.
                owner = None
            if owner is not None and (
                (tracked := self._buffers.get(id(owner))) is None or tracked() is None
            ):
                token = self._buffers[id(owner)] = weakref.ref(owner, self.note)
                detail = token, owner.nbytes
        self.note((op_id, end, get_ident(), start, detail))

    def setting_promise(self, op_id: OpId, promise: Future) -> None:
        """Log that `promise` is about to be set. Afterwards, a waiter may already be running."""
        now = perf_counter_ns()
        promise.setter = token = object()
        self.note((op_id, now, get_ident(), now, [token]))

    def awaited(self, op_id: OpId, *futures: Future) -> None:
        """Log an await, with the tokens that link it to the ops that set its futures."""
        now = perf_counter_ns()
        self.note((op_id, now, get_ident(), now, [getattr(f, "setter", None) for f in futures]))
