"""Event logs that are written by hand, and the critical paths that follow. Times are in ms."""

from collections import Counter

import pytest

from mlrt.eventlog import host_monitor
from mlrt.eventlog.events import PATCHING, BatchWait
from mlrt.eventlog.history import History
from mlrt.eventlog.host_monitor import Collection, LostTime
from mlrt.eventlog.interference import HostHistory
from mlrt.eventlog.native_counters import NativePartEnded, NativeRun, RegionOrigins
from mlrt.eventlog.recording import OpStarted, Recording
from mlrt.ir.op_ids import OpId
from mlrt_scheduler.trace import BATCH, Mark

MS = 1_000_000
OWNER, WORKER, OTHER = 1, 2, 3
A, B, C = (OpId("main", index, name, "", "computes") for index, name in enumerate("abc"))
LOOKUP = OpId("main", 3, "lookup", "", "waits")


def mark(kind, time, thread=OWNER, detail=None):
    return kind, time * MS, thread, None if kind is Mark.PAUSED else "stream", detail


def ended(what, start, end, thread=OWNER, detail=None):
    return what, end * MS, thread, start * MS, detail


def native(start, end, *phases, thread=OWNER):
    """The end of a plan that has a phase for each of A, B and C, which counted these times."""
    origins = RegionOrigins("abc"[: len(phases)], {}, {})
    run = NativeRun([-1, 0, -1, 1, -1, 2], origins, dict(zip("abc", (A, B, C), strict=True)), "r")
    times = [time * MS for time in phases for _ in range(2)]
    return ended(NativePartEnded(run, range(len(times)), None, False), start, end, thread, times)


def lost(start, end, off_cpu=0, asleep=0, preemptions=1, by_helpers=0):
    return LostTime(start * MS, end * MS, off_cpu * MS, asleep * MS, preemptions, by_helpers * MS)


def collection(start, end, thread):
    return Collection(start * MS, end * MS, thread, (end - start) * MS)


def replay(events, wall, collections=(), **by_thread):
    """Return the time of each part of the path, and of each kernel."""
    threads = {globals()[name.upper()]: times for name, times in by_thread.items()}
    history = History(events, 0, wall * MS, OWNER, HostHistory(collections, threads))
    path, parts = history.timeline.critical_path(), Counter()
    assert [span.start for span in path] + [wall * MS] == [0] + [span.end for span in path]
    for span in path:
        parts[span.state] += (span.end - span.start) / MS
        parts["asleep"] += span.asleep / MS
    return dict(+parts), {op_id.name: ns / MS for op_id, ns in history.total_ns.items()}


RUNS = mark(Mark.RUNS, 0)


def test_a_preemption_comes_out_of_the_kernel_that_it_hit():
    events = [RUNS, native(0, 23, 1, 21, 1)]
    parts, kernels = replay(events, 23, owner=[lost(0, 23, off_cpu=20)])
    assert (parts, kernels) == ({"compute": 3, "off_cpu": 20}, {"a": 1, "b": 1, "c": 1})


def test_many_short_preemptions_and_absent_helpers_come_out_of_all_kernels():
    events = [RUNS, native(0, 60, 10, 20, 30)]
    for time in (lost(0, 60, off_cpu=30, preemptions=10), lost(0, 60, by_helpers=30)):
        assert replay(events, 60, owner=[time])[1] == {"a": 5, "b": 10, "c": 15}


def test_absent_helpers_take_only_their_share_of_a_plan_that_is_short_beside_its_python():
    kernels = replay([RUNS, native(0, 100, 10, 20)], 100, owner=[lost(0, 100, by_helpers=50)])[1]
    assert kernels == {"a": 5, "b": 10}


def test_sleep_stays_in_its_kernel_and_waiting_for_the_gil_in_scheduling():
    parts, kernels = replay([RUNS, ended(A, 0, 10)], 10, owner=[lost(0, 10, off_cpu=2, asleep=7)])
    assert (parts, kernels) == ({"compute": 8, "asleep": 7, "off_cpu": 2}, {"a": 8})
    parts, kernels = replay([RUNS, native(0, 15, 10)], 15, owner=[lost(0, 15, asleep=5)])
    assert (parts, kernels) == ({"compute": 10, "scheduling": 5, "asleep": 5}, {"a": 10})


def test_threads_that_are_slow_to_wake_were_off_the_cpu():
    events = [
        RUNS, mark(Mark.PAUSED, 0), mark(Mark.QUEUED, 0), mark(Mark.GOT_SLOT, 0),
        mark(Mark.RUNS, 4, WORKER), ended(A, 4, 6, WORKER), mark(Mark.PAUSED, 6, WORKER),
    ]  # fmt: skip
    woke = {"worker": [lost(-50, 4, off_cpu=3, asleep=50)], "owner": [lost(0, 9, 3, asleep=6)]}
    assert replay(events, 9, **woke)[0] == {"compute": 2, "off_cpu": 6, "scheduling": 1}


def test_a_stream_behind_another_that_is_off_the_cpu_waits_for_the_same_reason():
    other = [
        (kind, time * MS, OWNER, "other", None) for kind, time in ((Mark.READY, 0), (Mark.RUNS, 9))
    ]
    events = [RUNS, other[0], ended(A, 0, 9), other[1], ended(B, 9, 10)]
    parts, _ = replay(events, 10, owner=[lost(0, 9, off_cpu=7)])
    assert parts == {"worker": 2, "off_cpu": 7, "compute": 1}


def test_time_that_a_thread_may_have_lost_in_another_call_is_not_this_ones():
    assert replay([RUNS, ended(A, 0, 2)], 2, owner=[lost(-10, 2, off_cpu=8)])[0] == {"compute": 2}


@pytest.mark.parametrize(
    ("event", "thread", "asleep", "expected"),
    [
        (ended(A, 0, 100), OWNER, 0, {"compute": 60, "gc": 40}),
        (ended(A, 0, 100), OTHER, 40, {"compute": 60, "gc": 40}),  # It needed the GIL.
        (ended(A, 0, 100), OTHER, 0, {"compute": 100}),  # It had released the GIL.
        (ended(A, 0, 100), OTHER, 100, {"compute": 100, "asleep": 100}),  # It slept anyway.
        (native(0, 100, 100), OTHER, 0, {"compute": 100}),
        (native(0, 100, 20), OTHER, 30, {"compute": 20, "gc": 30, "scheduling": 50}),
    ],
)
def test_a_collection_counts_only_where_it_held_the_call_up(event, thread, asleep, expected):
    times = [lost(0, 100, asleep=asleep)]
    assert replay([RUNS, event], 100, [collection(10, 50, thread)], owner=times)[0] == expected


def test_a_collection_is_not_counted_again_as_time_off_the_cpu():
    slow = [Collection(0, 40 * MS, OWNER, cpu=10 * MS)]
    parts, _ = replay([RUNS, ended(A, 0, 100)], 100, slow, owner=[lost(0, 100, off_cpu=50)])
    assert parts == {"compute": 40, "gc": 40, "off_cpu": 20}


@pytest.mark.parametrize(("end", "expected"), [(50, {"io": 100}), (99, {"io": 11, "gc": 89})])
def test_a_wait_is_held_up_by_a_collection_only_if_it_ends_just_after(end, expected):
    events = [
        RUNS, ended(OpStarted(LOOKUP), 0, 0), mark(Mark.OUTSIDE, 0, detail="a lookup"),
        mark(Mark.PAUSED, 0), mark(Mark.WOKEN, 100), mark(Mark.RUNS, 100), ended(LOOKUP, 0, 100),
    ]  # fmt: skip
    assert replay(events, 100, [collection(10, end, OWNER)])[0] == expected


GIVES_WAY = [RUNS, mark(Mark.QUEUED, 15), mark(Mark.GOT_SLOT, 65, OTHER), mark(Mark.RUNS, 65)]


def test_a_plan_or_a_kernel_that_gives_way_is_not_charged_for_the_wait():
    expected = {"compute": 30, "worker": 50}
    assert replay([*GIVES_WAY, ended(A, 0, 80)], 80) == (expected, {"a": 30})
    kernels = {"a": 10, "b": 10, "c": 10}
    assert replay([*GIVES_WAY, native(0, 80, 10, 10, 10)], 80) == (expected, kernels)


def test_planning_is_not_the_time_of_its_kernel_and_outlives_an_inline_attempt():
    events = [ended(PATCHING, 0, 2), mark(Mark.RUNS, 3), ended(PATCHING, 3, 7), ended(A, 3, 8)]
    assert replay(events, 8) == ({"planning": 6, "scheduling": 1, "compute": 1}, {"a": 1})


@pytest.mark.parametrize(
    ("last_events", "wall", "expected"),
    [
        ([mark(Mark.WOKEN, 31), mark(Mark.RUNS, 31)], 31, {"batch_compute": 15, "scheduling": 1}),
        ([mark(Mark.CUT, 20)], 20, {"batch_compute": 5}),  # It leaves while the batch runs.
    ],
)
def test_a_member_has_the_path_of_its_batch_for_as_long_as_it_waits(last_events, wall, expected):
    batch = Recording()
    batch.began, batch.ended, batch.has_ended, batch.failed = 10 * MS, 30 * MS, True, False
    batch.events += [mark(Mark.QUEUED, 10), mark(Mark.GOT_SLOT, 15), mark(Mark.RUNS, 15, WORKER)]
    batch.events.append(ended(A, 15, 30, WORKER))
    events = [RUNS, ended(BatchWait("", batch, 2), 0, 0), mark(Mark.OUTSIDE, 0, detail=BATCH)]
    events += [mark(Mark.PAUSED, 0), *last_events]
    assert replay(events, wall)[0] == {"batch_wait": 10, "worker": 5} | expected


@pytest.mark.parametrize(
    ("waited", "sleeps", "helpers", "expected"),
    [
        (10, 0, [], (60, 0, 0)),  # The hypervisor took the other 50.
        (10, 1, [], (10, 50, 0)),
        (60, 0, [90], (60, 0, 15)),
        (60, 0, [10], (60, 0, 0)),
    ],
)
def test_lost_time_follows_from_the_counters(waited, sleeps, helpers, expected):
    time = host_monitor._lost_time(0, 100, 60, host_monitor._Counters(waited, 3, sleeps), helpers)
    assert (time.off_cpu, time.asleep, time.by_helpers) == expected
