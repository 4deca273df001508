import contextvars
import threading

import pytest

from mlrt_scheduler import cpu_limits
from mlrt_scheduler.call import Call, State
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.pool import Pool
from mlrt_scheduler.semaphores import FifoSemaphore


def call_of(pool, frame):
    call = Call(pool, contextvars.Context(), repr)
    call.begin(frame(call))
    return call


def test_light_work_stays_home_and_heavy_work_moves_with_what_follows_it():
    threads = []

    def frame(call):
        for cost in (1, HEAVY_NS, 1):
            yield cost
            threads.append(threading.get_ident())

    pool = Pool(1)
    on_thread.run(call_of(pool, frame), None, waits=True)
    assert threads[0] == threading.get_ident() != threads[1] == threads[2]
    threads.clear()
    pool.close()
    on_thread.run(call_of(Pool(1), frame), None, waits=False)  # A free caller takes a seat itself.
    assert threads == [threading.get_ident()] * 3


def test_the_oldest_call_goes_first():
    order, release = [], threading.Event()

    def blocker(call):
        yield HEAVY_NS
        release.wait(20)

    def named(name):
        def frame(call):
            yield HEAVY_NS
            order.append(name)

        return frame

    pool = Pool(1)
    first, older, younger = (
        call_of(pool, frame) for frame in (blocker, named("older"), named("younger"))
    )
    for call in (first, younger, older):
        while call.poll() is State.RUNNABLE:
            pass
    release.set()
    for call in (first, younger, older):
        on_thread.run(call, None, waits=True)
    pool.close()
    assert order == ["older", "younger"]


def test_a_signal_wakes_each_subscriber_once():
    signal, woken = Signal("test"), []
    signal.subscribe(lambda: woken.append("before"))
    assert signal.set(1) and not signal.set(2)
    signal.subscribe(lambda: woken.append("after"))
    assert (woken, signal.value) == (["before", "after"], 1)


def test_a_line_serves_in_order_and_skips_those_who_left():
    line = FifoSemaphore("test")
    first, second, third = line.request(), line.request(), line.request()
    second.release()
    assert first.signal.done and not third.signal.done
    first.release()
    assert third.signal.done and not second.signal.done


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_budget_follows_affinity_and_cgroup_quota(
    tmp_path, monkeypatch, membership, files, want
):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_limits.usable_cpus(tmp_path) == want
