"""Adds to the simulator what an event loop and its workers cost one another when they serve calls.

Calls that follow one another on a thread keep their cores awake and Python's code in cache. Under
random traffic they do not, and the event loop needs a core too.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

from mlrt.costmodel.machine import Machine
from mlrt.costmodel.simulator import OWNER, Busy, Simulation, Stream, Thread

_DEEP_SLEEP_NS = 200_000  # For about so long, an idle core polls or sleeps only lightly.


class LoopCosts(NamedTuple):
    """The nanoseconds that a call from an event loop adds to one of `run_sync`."""

    call: float  # On the loop. About as much is before the call's work as after.
    member: float  # On the loop, for each turn that a call takes in a batch.
    member_wake: float  # What `wake` grows by, for a call that will take turns.
    batch: float  # On the loop, to start a batch and to deliver its results.
    job: float  # On a worker, between two jobs.
    wake: float  # On a thread that has slept, while its core wakes and its code returns to cache.
    crowded: float  # What `call` grows by, if the loop wakes on a core that a worker was using.
    timer: float  # How late the loop's timers are.

    @staticmethod
    def of(machine: Machine, is_inline: bool, coldness: float) -> LoopCosts:
        """Return the costs of calls that take `coldness` of the caches, from 0 to 1."""
        rates = machine.rates

        def interpolated(name: str) -> float:
            return rates.total({f"loop.warm_{name}": 1 - coldness, f"loop.cold_{name}": coldness})

        return LoopCosts(
            call=rates["loop.inline" if is_inline else "loop.scheduled"],
            member=rates["loop.member"],
            member_wake=interpolated("member_wake"),
            batch=interpolated("batch"),
            job=interpolated("job"),
            wake=rates["loop.inline_wake"] if is_inline else interpolated("wake"),
            crowded=interpolated("crowded"),
            timer=rates["loop.timer"],
        )


class LoadedSimulation(Simulation):
    """Simulates `workers` workers and an event loop, on `cores` cores. It keeps no log."""

    def __init__(self, machine: Machine, costs: LoopCosts, workers: int, cores: int) -> None:
        super().__init__(machine.overheads, workers, computes=False)
        self.events = deque(maxlen=0)
        self.costs, self._has_spare_core = costs, cores > workers
        self._last_active: defaultdict[int, float] = defaultdict(float)  # By thread.
        self.half_of_call = Busy(costs.call / 2)  # The loop's work before a call's own, or after.
        self._last_computed = 0.0
        self._preempted_ns = 0.0  # Taken from the workers, and not yet added to a kernel's time.
        self._crowded_halves = 0  # How many more halves of a call find the loop's code cold.

    @property
    def idle_ns(self) -> float:
        """How long ago any kernel last computed."""
        return 0 if self._slots.holders else self.now - self._last_computed

    def has_slept(self, thread: int = OWNER) -> bool:
        return self.now - self._last_active[thread] > _DEEP_SLEEP_NS

    def _trade_jobs(self, thread: int, job: Stream) -> Thread:
        yield from super()._trade_jobs(thread, job)
        yield from self._spend(Busy(self.costs.job), 1, thread, holds_slot=True)

    def _spend(self, busy: Busy, scale: float, thread: int, holds_slot: bool) -> Thread:
        is_crowded = thread == OWNER and not self._has_spare_core and self._are_all_workers_busy()
        cold_ns = 0.0
        if self.has_slept(thread):
            cold_ns = self.costs.wake
            self._crowded_halves = 2 if thread == OWNER else self._crowded_halves
        if is_crowded and busy is self.half_of_call and self._crowded_halves:
            cold_ns, self._crowded_halves = (
                cold_ns + self.costs.crowded / 2,
                self._crowded_halves - 1,
            )
        if cold_ns:
            busy = Busy(busy.fixed_ns + cold_ns / scale, busy.compute_ns, busy.serial)
            # A loop that had no time to spare would not sleep, so this is no limit on the rate.
            self.python_ns -= cold_ns
            self.owner_ns -= cold_ns if thread == OWNER else 0
        self._preempted_ns += busy.ns * scale if is_crowded else 0
        yield from super()._spend(busy, scale, thread, holds_slot)
        if busy.compute_ns:
            if thread != OWNER and (lost_ns := self._preempted_ns):
                self._preempted_ns, self.worker_ns = 0, self.worker_ns + lost_ns
                yield lost_ns
            self._last_computed = self.now
        self._last_active[thread] = self.now

    def _are_all_workers_busy(self) -> bool:
        """Whether each has a job or helps with one. A kernel waits for its slowest helper."""
        kernels = (kernel for kernel, _ in self._kernels.values())
        helpers = sum(kernel.threads - 1 for kernel in kernels if kernel.serial < 1)
        return round(len(self._slots.holders) + helpers) >= self.workers
