"""Prices the ops of one simulated call, and keeps its totals and its assumptions."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import attrs

from mlrt.batching.batcher import Batcher
from mlrt.costmodel import python_counts
from mlrt.costmodel.abstract_values import AbstractValue, Buffer
from mlrt.costmodel.features import CostFeatures
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.placements import PlacedOp, Placements
from mlrt.costmodel.scenario import Assumption, Scenario
from mlrt.costmodel.simulator import Busy, Chain, Frame, Outside, Simulation
from mlrt.costmodel.step_features import Features, RegionModel
from mlrt.formatting import duration
from mlrt.ir import device_ops
from mlrt.ir.graph import Op
from mlrt.ir.op_ids import OpId
from mlrt.plan.native_region import NativeRegion

_VARIES = " (the first time; later ones differ)"
_PYTHON_BYTES_PER_NS = 20  # Python's own work fills the caches too.
# The part of an async kernel's overhead that its stream spends. The rest passes on other threads.
_STREAM_SHARE_OF_OVERHEAD = 1 / 4


@attrs.define
class OpTotals:
    """The sums over all the runs of one op."""

    count: float = 0
    work_ns: float = 0  # On one worker.
    taken_ns: float = 0  # In this simulation.
    flops: float = 0
    bytes: float = 0
    features: Sequence[Features] = ()  # Of its last run.


class Accounts:
    """The time, memory and assumptions of one simulated call.

    Attributes:
        by_function: For each function or stream, its "runs", "compute_ns" and "wait_ns".
        placements: Where each op ran, and why.
        sharers: The batched functions that the call is in, and whose calls share their passes.
        traffic: The bytes that kernels have moved so far, which decides how cold the caches are.
        has_guessed: Whether any assumption could be wrong about the program's shapes or branches.
    """

    def __init__(
        self,
        op_ids: Mapping[Op, OpId],
        machine: Machine,
        scenario: Scenario,
        simulation: Simulation,
        previous_traffic: int,
    ) -> None:
        """Start the accounts. `previous_traffic` is the `traffic` of the call before this one."""
        self.op_ids, self.scenario, self.simulation = op_ids, scenario, simulation
        self.overheads, self.machine = machine.overheads, machine
        self.totals: defaultdict[OpId, OpTotals] = defaultdict(OpTotals)
        self.by_function: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.assumptions: dict[tuple[Op, str], Assumption] = {}
        self.placements = Placements()
        self.sharers: list[Batcher] = []
        self.traffic, self.has_guessed = 0, False
        self._traffic_at_last_run: defaultdict[object, int] = defaultdict(lambda: -previous_traffic)

    def assume(self, op: Op, what: str, option: str = "", guess: bool = True) -> None:
        """Tell the user that `op` was assumed to do `what`, which `option` overrides."""
        self.has_guessed |= guess
        assumption = Assumption(str(op.location), op.name, what, option)
        first = self.assumptions.setdefault((op, option), assumption)
        if first != assumption and not first.what.endswith(_VARIES):
            self.assumptions[op, option] = attrs.evolve(first, what=first.what + _VARIES)

    def assume_time(self, op: Op, verb: str, ns: float) -> None:
        """Tell the user which time was used for an op that the model cannot price."""
        op_id = self.op_ids[op]
        if op_id in self.scenario.measured_times and op_id not in self.scenario.times:
            return
        source = "as given" if op_id in self.scenario.times else "its stated or default cost"
        time = duration(self.scenario.time(op_id, ns))
        if op.definition in device_ops.ALL and op_id not in self.scenario.times:
            verb, time, source = "takes", "no time", "since the speed of a device is not known"
        self.assume(op, f"{verb} {time}, {source}", "time", guess=False)

    def traffic_since(self, key: object) -> int:
        """Return the bytes that have been touched since `key` last ran."""
        return self.traffic - self._traffic_at_last_run[key]

    def launch(self, key: object, region: NativeRegion, model: RegionModel) -> tuple[Busy, int]:
        """Return the Python time of running a native plan, and the bytes touched since it last ran.

        `key` is the same for the runs that read the same constants.
        """
        plan, rates, outside = model.features, self.machine.rates, self.traffic_since(key)
        cold = python_counts.coldness(self.traffic_since(NativeRegion) + plan.footprint)
        counts = python_counts.of_region(region, model, cold)
        counts["parallel.wake"] = plan.wakes_helpers
        self.traffic += plan.footprint
        self._traffic_at_last_run[key] = self._traffic_at_last_run[NativeRegion] = self.traffic
        return Busy(rates.total(counts)), outside

    def price(self, op: Op, features: Sequence[Features], outside: int = 0) -> Busy:
        """Return how long `op` keeps a thread busy, given how long ago its kernels last ran.

        `outside` is from `launch`, for a kernel in a native plan.
        """
        fixed_ns = compute_ns = serial_ns = 0.0
        for kernel in features:
            price = self.machine.price(kernel, outside)
            if isinstance(kernel, CostFeatures):
                fixed_ns += price.fixed_ns(self.traffic_since(kernel.kernel))
                self.traffic += kernel.bytes + round(price.warm_ns * _PYTHON_BYTES_PER_NS)
                self._traffic_at_last_run[kernel.kernel] = self.traffic
            compute_ns += price.compute_ns
            serial_ns += price.compute_ns * price.serial
        busy = Busy(fixed_ns, compute_ns, serial_ns / compute_ns if compute_ns else 1)
        if not op.fixed_cost:
            return busy
        self.assume_time(op, "computes for", op.cost)
        return busy.lasting(op.cost, stated=True)

    def compute(
        self, placed: PlacedOp, busy: Busy, function: str, features: Sequence[Features] = ()
    ) -> Frame:
        """Keep the thread busy with one op, and return when that began."""
        op_id, simulation = placed.op_id, self.simulation
        scale, start = simulation.stream.scale, simulation.now
        for override in self.scenario.overrides(op_id):
            busy = busy.lasting(override.of(busy.ns), stated=not override.factor)
        yield busy
        placed.compute_ns += busy.ns * scale
        totals = self._count(op_id, busy.ns, start, function, "compute_ns")
        totals.flops += sum(kernel.flops for kernel in features) * scale
        totals.bytes += sum(kernel.bytes for kernel in features) * scale
        totals.features = features
        return start

    def wait_outside(
        self, placed: PlacedOp, overhead_ns: float, function: str, cancellable: bool = True
    ) -> Frame:
        """Wait for an async kernel or a queue, and return when that began."""
        op, simulation = placed.op, self.simulation
        self.assume_time(op, "waits", op.cost)
        ns, scale = self.scenario.time(placed.op_id, op.cost), simulation.stream.scale
        yield Busy(overhead_ns * _STREAM_SHARE_OF_OVERHEAD)
        start = simulation.now
        elsewhere_ns = overhead_ns * (1 - _STREAM_SHARE_OF_OVERHEAD)
        yield Outside((ns + elsewhere_ns) * scale, op.name, cancellable)
        placed.wait_ns += ns * scale
        self._count(placed.op_id, ns, start, function, "wait_ns")
        return start

    def _count(self, op_id: OpId, ns: float, start: float, function: str, kind: str) -> OpTotals:
        """Add a run of `ns` to the op's totals, its function's `kind` and the critical path."""
        stream, totals = self.simulation.stream, self.totals[op_id]
        totals.count += stream.scale
        totals.work_ns += ns * stream.scale
        totals.taken_ns += self.simulation.now - start
        self.by_function[function][kind] += round(ns * stream.scale)
        stream.chain = Chain(stream.chain.ns + ns * stream.scale, op_id, stream.chain)
        return totals

    def log_allocation(self, value: AbstractValue) -> None:
        """Log a new buffer that is no op's result."""
        self.log(None, self.simulation.now, value)

    def log(self, op: Op | None, start: float, result: AbstractValue | None) -> None:
        """Log the end of `op` and its new buffer, as `Recording.op_ended` does for a real call."""
        detail = None
        if result is not None and isinstance(result.memory, Buffer):
            detail = weakref.ref(result.memory, self.simulation.events.append), result.nbytes
        self.simulation.log(op and self.op_ids[op], round(start), detail)
