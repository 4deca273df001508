"""How the intra-op pool shares tasks with its helpers."""

import threading

import pytest

from mlrt_ops.cpu.thread_pool import IntraOpPool, Segment
from mlrt_scheduler.pool import Pool


def test_an_error_in_a_shared_task_reaches_the_owner(threads):
    def task(index):
        if index == 5:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(task, 40)


def test_a_helper_that_is_leaving_comes_back_for_the_next_plan(monkeypatch):
    pool, served = Pool(2), []
    threads, leaving, asked, back = IntraOpPool(pool), *(threading.Event() for _ in range(3))

    def serve(*_):
        served.append(1)
        (back if served[1:] else leaving).set()
        asked.wait()

    monkeypatch.setattr("mlrt_ops.cpu.thread_pool._entry_points", lambda: (lambda *_: 0, serve))
    threads.launch(b"", (), Segment(b"", 1, 0, range(0), 1), None)
    leaving.wait()
    threads.launch(b"", (), Segment(b"", 1, 0, range(0), 1), None)
    asked.set()
    assert back.wait(60)
    pool.close()
    assert served == [1, 1]
