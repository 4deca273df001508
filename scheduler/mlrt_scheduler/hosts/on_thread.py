"""Drives a call whose owner is a blocked thread. No event loop is involved."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
from time import monotonic

from mlrt_scheduler import interrupts, policy
from mlrt_scheduler.call import Call, Expired, State
from mlrt_scheduler.deadlock_watch import DeadlockWatch
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.interrupts import MAX_SLEEP_S


def run(call: Call, timeout: float | None, waits: bool) -> None:
    """Poll `call` until it has ended. Only code that `interrupts` protects may call this.

    `waits` says whether the call can wait for anything outside itself.
    """
    deadline = math.inf if timeout is None else monotonic() + timeout
    compute = policy.owner_computes(timeout is not None, waits)
    if call.pool.holds_slot():  # A kernel is calling a program, which runs in the kernel's slot.
        call.heavy_ns = math.inf
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    call.notify = lambda: wakeups.put(None)
    interrupts.on_interrupt(call.abandon)
    interruption, watch = None, DeadlockWatch(call)
    while True:
        if timeout is not None and monotonic() >= deadline:
            call.stop(Expired())
            deadline = math.inf
        state = call.poll(compute)
        if state is State.ENDED:
            break
        if state is State.WAITING:
            sleep_s = min(deadline, watch.check(now := monotonic())) - now
            try:
                interrupts.unprotected(wakeups.get, True, max(0.0, min(MAX_SLEEP_S, sleep_s)))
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
    """Block until `signal` is set or `timeout` has passed.

    This returns early if Ctrl-C has been deferred, so that a protected caller can end.
    """
    deadline = math.inf if timeout is None else monotonic() + timeout
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    signal.subscribe(notify := functools.partial(wakeups.put, None))
    interrupts.on_interrupt(notify)
    try:
        while not (signal.done or interrupts.is_pending()):
            if (remaining_s := deadline - monotonic()) <= 0:
                break
            with contextlib.suppress(queue.Empty):
                interrupts.unprotected(wakeups.get, True, min(MAX_SLEEP_S, remaining_s))
    finally:
        signal.unsubscribe(notify)
