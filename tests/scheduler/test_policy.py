"""The policy's own rules, and that the scheduler and the simulator both follow them.

The same random programs run on a real `Call`, with a fake clock, and in a `Simulation`. Both log
each decision as a `Mark`, and the two logs must be equal.
"""

import contextvars
import itertools
import random
import threading
import time
import types

import attrs
import pytest

from mlrt.costmodel import simulator
from mlrt.costmodel.calibration_file import Overheads
from mlrt_scheduler import call as call_module
from mlrt_scheduler import policy
from mlrt_scheduler.call import Call, State
from mlrt_scheduler.futures import PENDING
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS, SlotTable
from mlrt_scheduler.pool import Pool
from mlrt_scheduler.trace import Mark, Trace

SEEDS = range(40)
TICK_NS = 33_000  # Work lasts a whole number of these, so none ends exactly with a slice.


def random_program(rng, depth=0):
    """A list of steps, each a kind and its argument."""
    steps = []
    for _ in range(rng.randint(2, 6)):
        kinds = ["light", "light", "heavy", "back edge"] + (["call", "spawn"] if depth < 3 else [])
        kind = rng.choice(kinds)
        if kind in ("call", "spawn"):
            steps.append((kind, random_program(rng, depth + 1)))
        else:
            steps.append((kind, TICK_NS * rng.randint(1, 15)))
    return steps


def frame_of(steps, backend):
    children = []
    for kind, argument in steps:
        if kind == "call":
            yield frame_of(argument, backend)
        elif kind == "spawn":
            children.append(backend.spawn(frame_of(argument, backend)))
        else:
            yield {"light": HEAVY_NS - 1, "heavy": HEAVY_NS, "back edge": BACK_EDGE}[kind]
            yield from backend.spend(argument)
    for child in children:
        if not backend.is_done(child):
            yield child


def decisions(events):
    """Each event as its mark, whether the owner logged it, and the number of its stream."""
    owner, numbers = events[0][2], {None: None}
    return [
        (mark, thread == owner, numbers.setdefault(stream, len(numbers)))
        for mark, _, thread, stream, _ in events
    ]


class RealBackend(Call):
    """A call on one worker slot, whose owner and worker take turns, so that it is deterministic."""

    def __init__(self):
        self.now_ns = 0
        self.may_run_jobs = threading.Event()
        super().__init__(Pool(1), contextvars.Context(), lambda *_: "stuck")

    def spend(self, ns):
        self.now_ns += ns
        return ()

    def is_done(self, stream):
        return stream.value is not PENDING

    def run_job(self, job):
        assert self.may_run_jobs.wait(20)
        return super().run_job(job)

    def run(self, steps, computes):
        self.log_to(Trace())
        self.begin(frame_of(steps, self))
        if computes:
            self.may_run_jobs.set()
        while (state := self.poll(computes)) is not State.ENDED:
            if state is State.WAITING:
                self.may_run_jobs.set()
                while self.activity or self.pool.busy:
                    time.sleep(0.0005)
                with self.pool._lock:  # The worker may still be in the middle of an exchange.
                    self.may_run_jobs.clear()
        self.pool.close()
        assert self.outcome() == (None, None)
        return decisions(self.trace.events)


class SimulatedBackend(simulator.Simulation):
    """Waking a thread takes longer than any program, so here too owner and worker take turns."""

    def __init__(self, computes):
        free = dict.fromkeys(attrs.fields_dict(Overheads), 0)
        super().__init__(Overheads(**free | {"wake": 1e10}), 1, computes)

    def spend(self, ns):
        yield simulator.Busy(0, ns)

    def is_done(self, stream):
        return stream.done


@pytest.fixture
def both_logs(monkeypatch):
    def run(seed, computes):
        steps, real = random_program(random.Random(seed)), RealBackend()
        monkeypatch.setattr(call_module, "perf_counter", lambda: real.now_ns / 1e9)
        simulation = SimulatedBackend(computes)
        assert simulation.run(frame_of(steps, simulation)).done
        return real.run(steps, computes), decisions(simulation.events)

    return run


@pytest.mark.parametrize("computes", [True, False], ids=["owner computes", "worker computes"])
def test_the_scheduler_and_the_simulator_make_the_same_decisions(both_logs, computes):
    marks = set()
    for seed in SEEDS:
        real, simulated = both_logs(seed, computes)
        assert real == simulated, seed
        marks |= {mark for mark, _, _ in real}
    assert marks == {Mark.READY, Mark.RUNS, Mark.PAUSED, Mark.QUEUED, Mark.GOT_SLOT}


COUNTDOWN = itertools.count(0, -1)


def push_in_front(slots, job, *order, push=SlotTable.push):
    push(slots, job, next(COUNTDOWN))


class NewestFirst(SlotTable):
    push = push_in_front


CHANGES = {
    "HEAVY_NS": HEAVY_NS - 1,
    "SLICE_S": policy.SLICE_S / 2,
    "needs_slot": lambda cost, heavy, holds_slot, others_ready: cost >= heavy and not holds_slot,
    "unpreemptible_requests": lambda holds_slot: frozenset(),
    "SlotTable": NewestFirst,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_comparison_fails_if_the_simulator_alone_changes_a_rule(both_logs, monkeypatch, name):
    changed = types.SimpleNamespace(**vars(policy) | {name: CHANGES[name]})
    monkeypatch.setattr(simulator, "policy", changed)
    assert any(real != simulated for real, simulated in (both_logs(seed, True) for seed in SEEDS))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_policy_reaches_both(both_logs, monkeypatch, name):
    before = [both_logs(seed, True)[0] for seed in SEEDS]
    if name == "SlotTable":
        monkeypatch.setattr(SlotTable, "push", push_in_front)
    else:
        monkeypatch.setattr(policy, name, CHANGES[name])
    real, simulated = zip(*(both_logs(seed, True) for seed in SEEDS), strict=True)
    assert list(real) == list(simulated) != before


def test_jobs_start_by_seniority_and_then_by_arrival_while_a_slot_is_free():
    slots = SlotTable(2)
    for job, priority in [("young", 2), ("old", 1), ("withdrawn", 0), ("old, later", 1)]:
        slots.push(job, priority)
    slots.remove("withdrawn")
    assert [slots.exchange(thread) for thread in (1, 2, 3)] == ["old", "old, later", None]
    assert slots.exchange(1, accepts=lambda job: False) is None
    assert (slots.holders, slots.next_job()) == ({2}, "young")


def test_only_a_loop_lowers_the_seniority_of_an_old_call():
    assert policy.seniority_after_slice(1.0, BACK_EDGE, 5.0) == 5.0 - policy.SENIORITY_S
    assert policy.seniority_after_slice(5.0, BACK_EDGE, 5.0) == 5.0
    assert policy.seniority_after_slice(1.0, 0, 5.0) == 1.0
