"""Programs and fixtures for the tests of priorities, preemption and shedding."""

import threading

import numpy as np
import pytest
import trio

import mlrt
from mlrt_scheduler import urgency
from mlrt_scheduler.stalls import KernelRun
from tests.helpers import I64

_desk_names = set()


@pytest.fixture
def no_fair_turns(monkeypatch):
    """Fair turns go by real time, so on a busy host one could change the order that a test sees."""
    monkeypatch.setattr(urgency, "FAIR_SHARE", 0)


@pytest.fixture
def desks_never_stall(monkeypatch):
    """On a slow host the pool would take an occupied `Desk` for a stall, and add a thread."""
    sample = KernelRun.sample
    monkeypatch.setattr(
        KernelRun, "sample", lambda run, thread: run.name in _desk_names or sample(run, thread)
    )


async def until(condition):
    """Poll for something that a worker thread brings about."""
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.001)


class Desk:
    """A program whose kernel logs its input. For input 0 it then keeps its worker until `open`."""

    def __init__(self, cost_s=0.001, pure=False, name="app.serve"):
        self.log, self.open = [], threading.Event()
        _desk_names.add(name)

        @mlrt.kernel(name, results=[I64], cost=cost_s * 1e9, pure=pure)
        def serve(x):
            self.log.append(int(x))
            assert x or self.open.wait(60)
            return x

        self.kernel = serve
        self.program = mlrt.trace(lambda x: serve(x), np.int64(0))

    async def occupy(self, runtime, **options):
        started = len(self.log)
        future = runtime.start(self.program.with_options(**options), 0)["output_0"]
        await until(lambda: len(self.log) > started)
        return future

    async def enqueue(self, runtime, number, **options):
        """Start a call, and return its future once it waits for a worker or a place in flight."""
        future = runtime.start(self.program.with_options(**options), number)["output_0"]
        await trio.testing.wait_all_tasks_blocked()
        return future
