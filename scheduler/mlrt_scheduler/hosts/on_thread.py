"""A call whose home is a blocked thread. No event loop is involved."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from time import monotonic

from mlrt_scheduler.call import Abandoned, Call, Expired, State
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.watch import Watch

_LONGEST_NAP_S = 0.2  # A signal that another thread received is handled when this one wakes.


def run(call: Call, timeout: float | None, waits: bool) -> None:
    """`waits` says whether the call can wait for anything outside itself."""
    deadline = math.inf if timeout is None else monotonic() + timeout
    # A home that has a clock or the outside to watch must stay free to do so.
    compute = timeout is None and not waits
    if call.pool.seated():
        call.heavy = math.inf  # A kernel is calling a program: it uses the seat that it has.
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    call.ring = lambda: bell.put(None)
    interruption, watch = None, Watch(call)
    while True:
        try:
            if timeout is not None and monotonic() >= deadline:
                call.stop(Expired())
                deadline = math.inf
            state = call.poll(compute)
            if state is State.ENDED:
                break
            if state is State.WAITING:
                nap = min(deadline, watch.due(now := monotonic())) - now
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=max(0.0, min(_LONGEST_NAP_S, nap)))
        except BaseException as error:
            if interruption is not None:
                raise  # A second Ctrl-C gives up on the kernels that are still running.
            interruption = error
            call.stop(Abandoned())
    if interruption is not None:
        raise interruption


def wait(signal: Signal, timeout: float | None) -> None:
    resolved = threading.Lock()
    resolved.acquire()
    signal.subscribe(resolved.release)
    try:
        resolved.acquire(
            timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        )
    finally:
        signal.unsubscribe(resolved.release)
