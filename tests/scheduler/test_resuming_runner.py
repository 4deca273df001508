import contextvars
import random
import sys
import threading

import pytest

from mlrt_scheduler.call import Call, Deadlock, Expired
from mlrt_scheduler.futures import PENDING, new_future
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.pool import Pool
from mlrt_scheduler.runners.resuming_runner import ResumingRunner
from mlrt_scheduler.tasks import Task


@pytest.fixture
def run():
    """A function that runs a frame as a call, and returns the call's outcome."""
    pool, interval = Pool(2), sys.getswitchinterval()

    def run(frame, timeout=60):
        call = Call(pool, contextvars.Context(), lambda *_: "stuck")
        call.begin(frame(call))
        on_thread.run(call, timeout, waits=True)
        assert not call.streams
        return call.outcome()

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)
    pool.close()


def blocking(call, function):
    task = Task(call, function, contextvars.Context(), "a test")
    yield task.start(ResumingRunner())
    return task.signal.value, task.signal.error


def test_heavy_work_after_a_task_gets_a_slot_and_the_task_holds_none(run):
    def frame(call):
        in_task, _ = yield blocking(call, call.pool.holds_slot)
        yield HEAVY_NS
        return in_task, call.pool.holds_slot()

    assert run(frame) == ((False, True), None)


def test_the_next_task_does_not_keep_another_from_starting(run):
    barrier = threading.Barrier(3, timeout=60)

    def frame(call):
        yield blocking(call, int)
        for _ in range(2):
            call.spawn(blocking(call, barrier.wait))
        return (yield blocking(call, barrier.wait))[1]

    assert run(frame) == (None, None)


def test_a_deadlock_after_a_task_is_noticed(run):
    def frame(call):
        yield blocking(call, int)
        yield new_future()

    assert isinstance(run(frame)[1], Deadlock)


def test_calls_that_stop_at_random_moments_close_every_frame(run):
    rng = random.Random(0)
    for _ in range(200):
        open_frames, costs = [], rng.choices([0, 0, 0, HEAVY_NS], k=8)

        def chain(call, costs, open_frames=open_frames):
            open_frames.append(None)
            try:
                for cost in costs:
                    assert (yield blocking(call, lambda cost=cost: cost)) == (cost, None)
                    yield cost
            finally:
                open_frames.pop()

        def frame(call, costs=costs):
            for stream in [call.spawn(chain(call, costs[start:])) for start in range(3)]:
                if stream.value is PENDING:
                    yield stream

        _, error = run(frame, rng.choice([60, rng.random() * 2e-3]))
        assert isinstance(error, Expired | None) and not open_frames
