"""Replays one call's script for many concurrent calls, which `await program.run` on one loop."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable

import attrs

from mlrt.batching import policy
from mlrt.batching.batcher import Batcher
from mlrt.costmodel import scripts
from mlrt.costmodel.batch_costs import BatchCosts
from mlrt.costmodel.loaded_simulation import LoadedSimulation, LoopCosts
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.scripts import (
    Acquire,
    Await,
    Batchable,
    BeginJoin,
    BeginPass,
    Fulfil,
    Release,
    Script,
    Spawn,
)
from mlrt.costmodel.simulated_batches import JoinQueue, PassQueue, Queue
from mlrt.costmodel.simulator import Busy, Frame, Future, Outside, Stream
from mlrt.costmodel.variation import Pace, Variation
from mlrt.errors import DeadlockError

_MAX_REPEATS = 256  # Of one batchable step. The rest of a longer loop is replayed as running alone.


@attrs.frozen
class Workload:
    """A recorded call, with what it takes to price its batches."""

    script: Script
    is_inline: bool
    machine: Machine
    batch_costs: BatchCosts
    loop_costs: LoopCosts
    variation: Variation


@attrs.define(eq=False)
class _CallState:
    """What the streams of one replayed call share."""

    pace: Pace
    futures: defaultdict[Future, Future] = attrs.Factory(lambda: defaultdict(Future))
    streams: list[Stream] = attrs.Factory(list)
    passes_left: int = 0
    is_sharing: bool = False
    trips_owed: float = 0  # The fraction that rounding each step's `repeats` has left over.


class Replay:
    """A simulated runtime with `workers` workers, on which `call` makes the workload's calls.

    Unless calls `vary`, each takes the average time.
    """

    def __init__(self, workload: Workload, workers: int, cores: int, vary: bool = True) -> None:
        self._workload, self._costs, loop = workload, workload.batch_costs, workload.loop_costs
        self.simulation = LoadedSimulation(workload.machine, loop, workers, cores)
        self._paces = workload.variation.draws() if vary else workload.variation.mean()
        self._mean_work = next(workload.variation.mean()).work
        self.queues: dict[Hashable, Queue] = {}
        self.resource_ns: Counter[str] = Counter()  # How long each has been held.
        self.in_flight = self._calls_sharing = 0
        self._resources: dict[str, deque[Future]] = {}  # Those that are held, with their waiters.
        self._half, self._batch_half = self.simulation.half_of_call, Busy(loop.batch / 2)
        turns = [x for x, _ in scripts.walk(workload.script) if isinstance(x, Batchable)]
        passes, self._takes_turns = [x for x in turns if isinstance(x, BeginPass)], bool(turns)
        self._largest_pass: defaultdict[Batcher, int] = defaultdict(int)
        for step in passes:
            size = self._costs.subject(step).weight_bytes
            self._largest_pass[step.batcher] = max(size, self._largest_pass[step.batcher])
        self._passes = len(passes)

    def call(self, on_end: Callable[[float], object]) -> None:
        """Start a call now. At its end, `on_end` gets its latency."""
        simulation, workload, pace = self.simulation, self._workload, next(self._paces)
        slowdown = workload.variation.after_pause(simulation.idle_ns)
        state = _CallState(pace._replace(kernels=pace.kernels * slowdown), passes_left=self._passes)
        began = simulation.now
        self.in_flight += 1

        def ended() -> None:
            self.in_flight -= 1
            self._calls_sharing -= state.is_sharing
            on_end(simulation.now - began)

        simulation.start_call(self._play_call(state), ended, self._half)

    def _play_call(self, state: _CallState) -> Frame:
        is_cold = self._takes_turns and self.simulation.has_slept()
        yield self._half
        if is_cold:
            yield Busy(self.simulation.costs.member_wake)
        if self._workload.is_inline:  # No other task runs until it has ended.
            work = [_paced(x, state.pace) for x in self._workload.script if type(x) is Busy]
            yield Busy(sum(x.fixed_ns for x in work), sum(x.compute_ns for x in work))
        else:
            yield from self._play_to_end(self._workload.script, state)

    def _play_to_end(self, script: Script, state: _CallState) -> Frame:
        """Play a script, and wait for any stream that it abandoned, which may hold a resource."""
        yield from self._play(script, state)
        for stream in state.streams:
            if not stream.done:
                yield stream

    def _play(self, script: Script, state: _CallState, done: Future | None = None) -> Frame:
        simulation, pace = self.simulation, state.pace
        for step in script:
            kind = type(step)
            if kind is Busy:
                yield _paced(step, pace)
            elif kind is Outside and step.description != scripts.TIMEOUT:
                yield Outside(step.ns * pace.waits, step.description, step.cancellable)
            elif kind is Await:
                if not (future := state.futures[step.future]).done:
                    yield future
            elif kind is Fulfil:
                simulation.fulfil(state.futures[step.future], None)
            elif kind is Spawn:
                frame = self._play(step.script, state, state.futures[step.done])
                state.streams.append(simulation.spawn(frame))
            elif kind is Acquire:
                yield from self._acquire(step.resource)
            elif kind is Release:
                self._release(step.resource)
            elif kind is BeginJoin or kind is BeginPass:
                yield from self._batchable(step, state)
            else:
                yield step
        if done is not None:
            simulation.fulfil(done, None)

    def _acquire(self, resource: str) -> Frame:
        if resource in self._resources:
            self._resources[resource].append(turn := Future())
            yield turn
        else:
            self._resources[resource] = deque()
            self.resource_ns[resource] -= round(self.simulation.now)

    def _release(self, resource: str) -> None:
        if waiters := self._resources[resource]:
            self.simulation.signal(waiters.popleft())
        else:
            del self._resources[resource]
            self.resource_ns[resource] += round(self.simulation.now)

    def _batchable(self, step: Batchable, state: _CallState) -> Frame:
        subject = self._costs.subject(step)
        if is_pass := isinstance(step, BeginPass):
            largest = self._largest_pass[step.batcher]
            merges = subject.rows and policy.is_worth_sharing(subject.weight_bytes, largest)
            self._calls_sharing += not state.is_sharing
            state.is_sharing = True
        else:
            merges = 0 < subject.rows < step.batcher.max_rows
        repeats = step.repeats
        if merges:
            state.trips_owed += repeats
            turns = min(_MAX_REPEATS, round(state.trips_owed))
            state.trips_owed -= turns
            queue = self.queues.get(subject.key) or self._new_queue(step, subject.key)
            for _ in range(turns):
                yield from queue.take_turn(step, subject, lambda: self._play_alone(step, state))
            repeats = max(0, state.trips_owed) if turns == _MAX_REPEATS else 0
            state.trips_owed -= repeats
        if repeats:
            yield from self._play_alone(step, state, repeats)
        if is_pass:
            state.passes_left -= 1
            if state.passes_left <= 0 and state.is_sharing:
                state.is_sharing, self._calls_sharing = False, self._calls_sharing - 1

    def finish(self) -> None:
        """Run until every call has ended. Raises DeadlockError if some never would."""
        self.simulation.run_until_stopped()
        if self.in_flight:
            raise DeadlockError("concurrent calls of this program would wait for one another")

    def _play_alone(self, step: Batchable, state: _CallState, repeats: float = 1) -> Frame:
        """Play a batchable step's own script, which has futures of its own."""
        pace = state.pace._replace(work=state.pace.work * repeats)
        return self._play_to_end(step.alone, _CallState(pace))

    def _new_queue(self, step: Batchable, key: Hashable) -> Queue:
        arguments = self.simulation, step, self._start_batch
        if isinstance(step, BeginPass):
            self.queues[key] = PassQueue(*arguments, lambda: self._calls_sharing)
        else:
            self.queues[key] = JoinQueue(*arguments)
        return self.queues[key]

    def _start_batch(self, step: Batchable, calls: int, on_end: Callable[[], None]) -> Stream:
        script, factor = self._costs.script(step, calls, self.simulation.workers)
        # A batch averages its members' sizes, but the machine's speed varies for it as a whole.
        pace = next(self._paces)._replace(work=self._mean_work * factor)

        def play() -> Frame:
            yield self._batch_half
            yield from self._play_to_end(script, _CallState(pace))

        return self.simulation.start_call(play(), on_end, self._batch_half)


def _paced(busy: Busy, pace: Pace) -> Busy:
    factor = pace.work if busy.serial is None else pace.work * pace.kernels
    return Busy(busy.fixed_ns * pace.work, busy.compute_ns * factor, busy.serial)
