import contextvars
import threading

from mlrt_scheduler.call import Call, State
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.pool import Pool


def call_of(pool, frame):
    call = Call(pool, contextvars.Context(), repr)
    call.begin(frame(call))
    return call


def test_light_work_stays_on_the_owner_and_heavy_work_moves_with_what_follows_it():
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
    on_thread.run(call_of(Pool(1), frame), None, waits=False)  # A free caller takes a slot itself.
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
