"""A plain kernel that waits for another call, while it holds the worker slot that call needs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import mlrt
from mlrt.runtime.engine import Engine
from mlrt_scheduler import stalls
from tests.helpers import I64, function_of, program

HEAVY = "%r = np.negative(%a) {cost = 9000000} %s = np.square(%r) {cost = 9000000} return %s"


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(stalls, "PERIOD_S", 0.01)
    engine = Engine(1)
    yield engine
    engine.pool.close()
    assert engine.pool.busy == 0
    assert not engine.pool._monitor.thread.is_alive()


def program_on(engine, body):
    loaded = program(function_of(body, types=["I"]))
    loaded._engine = engine
    return loaded


def register_waiting_kernel(name, function):
    """Registers a kernel that calls `function` on another thread, and waits for it."""

    @mlrt.kernel(name, results=[I64])
    def kernel(x):
        with ThreadPoolExecutor(1) as other:
            return other.submit(function, x).result(30)["output_0"]


@pytest.mark.parametrize("caller", ["thread", "trio"])
@pytest.mark.parametrize("timeout", [None, 60])
def test_the_inner_call_gets_a_thread_and_the_log_says_why(engine, caller, timeout, caplog):
    inner = program_on(engine, HEAVY)
    register_waiting_kernel(
        "test.f", inner.run_sync if caller == "thread" else lambda x: trio.run(inner.run, x)
    )
    outer = program_on(engine, "%r = test.f(%a) return %r").with_options(timeout=timeout)
    with ThreadPoolExecutor(3) as callers:
        assert [outputs["output_0"] for outputs in callers.map(outer, [1, 2, 3])] == [1, 4, 9]
    (message,) = caplog.messages
    assert "test.f" in message and "blocking=True" in message


def test_such_kernels_may_nest(engine):
    register_waiting_kernel("test.inner", program_on(engine, HEAVY))
    register_waiting_kernel("test.outer", program_on(engine, "%r = test.inner(%a) return %r"))
    assert program_on(engine, "%r = test.outer(%a) return %r")(3)["output_0"] == 9


def test_a_kernel_that_waits_for_its_own_program_ends_at_its_timeout(engine):
    register_waiting_kernel("test.f", lambda x: loaded(x - 1) if x else {"output_0": x})
    loaded = program_on(engine, "%r = test.f(%a) return %r")
    with pytest.raises(mlrt.DeadlineError):
        loaded.with_options(timeout=0.2)(1)


def test_a_kernel_that_merely_waits_never_runs_more_often_than_there_are_workers(engine):
    running, most, release = set(), [], threading.Event()

    @mlrt.kernel("test.f", results=[I64])
    def wait(x):
        running.add(int(x))
        most.append(len(running))
        release.wait(30)
        running.discard(int(x))
        return x

    waits = program_on(engine, "%r = test.f(%a) return %r")
    with ThreadPoolExecutor(3) as callers:
        results = callers.map(waits, range(3))
        while engine.pool.queued < 2:
            release.wait(0.001)
        assert program_on(engine, HEAVY)(2)["output_0"] == 4  # So the stall has been seen.
        release.set()
        assert len(list(results)) == 3
    assert most == [1, 1, 1]


def test_a_kernel_that_computes_keeps_its_worker_slot(engine, monkeypatch):
    samples, sampled, started, order = [], threading.Event(), threading.Event(), []

    def cpu_seconds(thread):
        samples.append(thread)
        if len(samples) == 5:
            sampled.set()
        return len(samples) * stalls.PERIOD_S

    monkeypatch.setattr(stalls, "_cpu_seconds", cpu_seconds)

    @mlrt.kernel("test.busy", results=[I64])
    def busy(x):
        started.set()
        sampled.wait(30)
        return order.append("busy") or x

    mlrt.kernel("test.next", results=[I64])(lambda x: order.append("next") or x)
    with ThreadPoolExecutor(1) as caller:
        caller.submit(program_on(engine, "%r = test.busy(%a) return %r"), 0)
        started.wait(30)
        program_on(engine, "%r = test.next(%a) return %r")(0)
    assert order == ["busy", "next"]
