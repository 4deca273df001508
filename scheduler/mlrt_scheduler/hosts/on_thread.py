"""A call whose home is a blocked thread. No event loop is involved."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
from time import monotonic

from mlrt_scheduler import interrupts
from mlrt_scheduler.call import Call, Expired, State
from mlrt_scheduler.deadlock_watch import Watch
from mlrt_scheduler.futures import Signal

_LONGEST_NAP_S = 0.2  # A signal that another thread received is handled when this one wakes.


def run(call: Call, timeout: float | None, waits: bool) -> None:
    """For protected code. `waits` says whether the call can wait for anything outside itself."""
    deadline = math.inf if timeout is None else monotonic() + timeout
    # A home that has a clock or the outside to watch must stay free to do so.
    compute = timeout is None and not waits
    if call.pool.holds_slot():
        call.heavy_ns = math.inf  # A kernel is calling a program: it uses the seat that it has.
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    call.notify = lambda: bell.put(None)
    interrupts.on_interrupt(call.abandon)
    interruption, watch = None, Watch(call)
    while True:
        if timeout is not None and monotonic() >= deadline:
            call.stop(Expired())
            deadline = math.inf
        state = call.poll(compute)
        if state is State.ENDED:
            break
        if state is State.WAITING:
            nap = min(deadline, watch.due(now := monotonic())) - now
            try:
                interrupts.unprotected(bell.get, True, max(0.0, min(_LONGEST_NAP_S, nap)))
            except queue.Empty:
                pass
            except BaseException as error:
                if interruption is not None or interrupts.is_pending():
                    raise  # A second Ctrl-C gives up on the kernels that are still running.
                interruption = error
                call.abandon()
    if interruption is not None:
        raise interruption


@interrupts.protect
def wait(signal: Signal, timeout: float | None) -> None:
    """Returns early if Ctrl-C has been deferred, so that its protected caller can end."""
    deadline = math.inf if timeout is None else monotonic() + timeout
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    signal.subscribe(ring := functools.partial(bell.put, None))
    interrupts.on_interrupt(ring)
    try:
        while not (signal.done or interrupts.is_pending()) and (left := deadline - monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                interrupts.unprotected(bell.get, True, min(_LONGEST_NAP_S, left))
    finally:
        signal.unsubscribe(ring)
