"""Turns the event logs of calls into a profile's records, with predictions beside measurements."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from mlrt.costmodel import abstract_devices, input_shapes
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Prediction, Predictor
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import Error
from mlrt.eventlog import host_monitor
from mlrt.eventlog.history import History, Replayer
from mlrt.ir import device_ops
from mlrt.ir.op_ids import OpId, fingerprint
from mlrt.profiler import downsampling, records, shape_spread
from mlrt.profiler.totals import TotalsBuilder
from mlrt.runtime.call_log import CallLog
from mlrt.runtime.entry import Entry
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import ListType, OptionalType, TensorType
from mlrt_ops.host.garbage import collector_paused
from mlrt_scheduler import timeline

_EVENTS_THAT_CAUSE_COLLECTIONS = 20_000  # With fewer, a full collection is seldom due to them.


@attrs.frozen
class _Predicted:
    """What the cost model says of one call. Times are in nanoseconds."""

    ns: float | None = None  # Including the cost of logging.
    by_op: Mapping[OpId, float] = attrs.Factory(dict)  # Of one run.
    reasons: Mapping[OpId, str] = attrs.Factory(dict)  # Why ops are not native.
    notes: Sequence[str] = ()


def analyse_calls(calls: Sequence[CallLog]) -> list[records.Subject]:
    """Return a subject for each function and number of workers, the most time-consuming first."""
    groups: defaultdict[object, list[CallLog]] = defaultdict(list)
    for call in calls:
        groups[call.entry, call.workers].append(call)
    machine = Machine.current().for_profiled_calls()
    replayer, overlapping = Replayer(), set(_overlapping(calls))
    ordered = sorted(groups.values(), key=lambda group: -sum(call.wall_ns for call in group))
    with collector_paused:  # Collections among a long call's spans would double the time.
        return [_subject(x, machine, replayer, not overlapping.isdisjoint(x)) for x in ordered]


def _percentiles(times: Sequence[int]) -> records.Percentiles:
    values = np.percentile(times, [50, 90, 99, 100], method="inverted_cdf")
    return records.Percentiles(*map(int, values))


def _abstract_value(argument: object) -> AbstractValue:
    """Return the abstract value for a logged input, which is a type or a small array."""
    if isinstance(argument, TensorType | ListType | OptionalType):
        return AbstractValue(argument)
    return AbstractValue.of(argument if isinstance(argument, np.ndarray | np.generic) else None)


def _input_types(call: CallLog) -> list[tuple[str, str]]:
    described = (input_shapes.describe(_abstract_value(argument).type) for argument in call.inputs)
    return list(zip(call.entry.inputs, described, strict=True))


def _predict_call(call: CallLog, history: History, machine: Machine) -> Prediction:
    """Predict a call with these shapes, whose loops and branches go as they really did."""
    counts: dict[OpId | str, int] = dict((*history.runs.items(), *history.function_runs.items()))
    scenario = Scenario(measured_counts=counts, results=dict(history.results))
    entry = call.entry
    caller = Caller(call.blocks, call.timeout, entry.effects.waits)
    predictor = Predictor(
        PlanModel(entry.plan, entry.name), machine, scenario, call.workers, caller
    )
    return predictor.predict([_abstract_value(argument) for argument in call.inputs])


def _overlapping(calls: Sequence[CallLog]) -> Iterator[CallLog]:
    """Yield each call that ran at the same time as another, some more than once."""
    last = None  # Of those that have begun, the one that ends last.
    for call in sorted(calls, key=lambda call: call.began):
        if last is not None and call.began < last.ended:
            yield from (last, call)
        if last is None or call.ended > last.ended:
            last = call


def _subject(
    calls: list[CallLog], machine: Machine, replayer: Replayer, overlapped: bool
) -> records.Subject:
    """Return the record of the calls of one function on one number of workers."""
    # A call that failed has skipped work, so it can be the typical one only if all failed.
    finished = sorted([call for call in calls if not call.failed] or calls, key=_wall_time)
    typical, slowest = finished[(len(finished) - 1) // 2], max(calls, key=_wall_time)
    histories = {call: replayer.history(call) for call in {typical, slowest}}
    try:
        predicted = _predict(typical, histories[typical], machine)
    except Exception as error:  # The measurements are worth having, even if the cost model fails.
        predicted = _Predicted(notes=[f"There is no prediction: {error}."])
    notes = [machine.note, *predicted.notes]
    if overlapped:
        notes.append("Calls overlapped, and the prediction is for one that has the runtime alone.")
    if not host_monitor.measures_threads():
        notes.append("This system does not tell time off the CPU, so kernels' times include it.")
    if (events := sum(len(call.events) for call in calls)) > _EVENTS_THAT_CAUSE_COLLECTIONS:
        notes.append(f"The profile's own {events:,} events may have set off garbage collections.")
    times = _KernelTimes(_workload(typical, histories[typical]))
    totals = TotalsBuilder(histories[typical])
    for call in calls:  # The other histories are not kept, to save memory.
        history = histories.get(call) or replayer.history(call)
        times.add(history, workload := _workload(call, history))
        totals.add(history, workload[0], call.wall_ns, call.failed)
    kernels = times.finish(len(calls), predicted.by_op)
    indices = {op_id: index for index, op_id in enumerate(kernels)}
    timelines = {call: _call_record(call, history, indices) for call, history in histories.items()}
    entry = typical.entry
    location = entry.signature.location
    return records.Subject(
        file=f"{location.file}:{location.line}" if location.line else location.file,
        function=entry.name,
        fingerprint=fingerprint(entry.module),
        workers=typical.workers,
        calls=len(calls),
        failed=sum(call.failed for call in calls),
        wall=_percentiles([call.wall_ns for call in finished]),
        predicted=predicted.ns,
        calibrated=machine.calibrated,
        notes=notes,
        kernels=list(kernels.values()),
        typical=timelines[typical],
        slowest=None if slowest is typical else timelines[slowest],
        totals=totals.finish(list(kernels), _backends(entry), predicted.reasons, overlapped),
    )


def _wall_time(call: CallLog) -> int:
    return call.wall_ns


def _workload(call: CallLog, history: History) -> tuple[shape_spread.CallShapes, Hashable]:
    """Return a call's shapes, and what else decides how much work its kernels have."""
    batch_sizes = tuple(wait.size for wait in history.batches if wait.size > 1)
    return shape_spread.shapes_of(call, history), (batch_sizes, tuple(history.masks))


def _backends(entry: Entry) -> dict[OpId, records.Backend]:
    """Return what runs each op that is not a built-in kernel."""
    return {
        op_id: "user" if isinstance(op.definition, Kernel) else "control"
        for op, op_id in entry.plan.op_ids([entry.name]).items()
        if not (isinstance(op.definition, Kernel) and op.definition.builtin)
    }


def _predict(call: CallLog, history: History, machine: Machine) -> _Predicted:
    if call.has_future_inputs:
        raise Error("its inputs were futures")
    prediction = _predict_call(call, history, machine)
    interpreter = prediction.interpreter
    by_op = {op_id: op.taken_ns / op.count for op_id, op in interpreter.totals.items()}
    by_op = {op_id: ns for op_id, ns in by_op.items() if op_id.name not in device_ops.LOGGED_NAMES}
    notes = [abstract_devices.NOTE] if call.entry.is_placed else []
    if any(wait.size > 1 for wait in history.batches):
        by_op = {}
        notes.append("The median call ran in a batch, so its kernels have no prediction.")
    if interpreter.assumed_shapes:
        notes.append(f"The prediction guessed the size of {', '.join(interpreter.assumed_shapes)}.")
    reasons = {
        op.op_id: op.placement.reason
        for region in interpreter.placements.regions()
        for op in region
        if op.placement.reason
    }
    logging_ns = machine.overheads.logging * len(call.events)
    return _Predicted(prediction.ns + logging_ns, by_op, reasons, notes)


class _KernelTimes:
    """Collects the times of each op that ran, from one call after another."""

    def __init__(self, typical_workload: object) -> None:
        self._typical_workload = typical_workload
        self._run_times: defaultdict[OpId, list[int]] = defaultdict(list)
        self._runs: Counter[OpId] = Counter()
        self._totals: Counter[OpId] = Counter()
        # The mean time of a run, in each call that has the same workload as the typical call.
        self._comparable_means: defaultdict[OpId, list[float]] = defaultdict(list)

    def add(self, history: History, workload: object) -> None:
        is_comparable = workload == self._typical_workload
        for op_id, times in history.times.items():
            if op_id.kind != "calls":
                runs, total = history.runs[op_id], history.total_ns[op_id]
                self._run_times[op_id] += times
                self._runs[op_id] += runs
                self._totals[op_id] += total
                if is_comparable:
                    self._comparable_means[op_id].append(total / runs)

    def finish(self, calls: int, predicted: Mapping[OpId, float]) -> dict[OpId, records.Kernel]:
        """Return the record of each op, the most time-consuming first."""
        kernels = {}
        for op_id, total in self._totals.most_common():
            means = self._comparable_means[op_id]
            kernels[op_id] = records.Kernel(
                function=op_id.function,
                index=op_id.index,
                name=op_id.name,
                location=op_id.location,
                waits=op_id.kind == "waits",
                runs=self._runs[op_id] / calls,
                total=total / calls,
                each=_percentiles(self._run_times[op_id]),
                measured=statistics.median(means) if means else None,
                predicted=predicted.get(op_id),
            )
        return kernels


def _call_record(call: CallLog, history: History, kernel_indices: dict[OpId, int]) -> records.Call:
    """Return the timeline of one call, downsampled, with times counted from its start."""

    def relative(time: int) -> int:
        return min(max(0, time - call.began), call.wall_ns)

    def span_records(spans: Sequence[timeline.Span]) -> list[records.Span]:
        return [
            records.Span(
                span.stream,
                span.state,
                relative(span.start),
                relative(span.end),
                kernel_indices.get(span.op_id),
                span.what,
            )
            for span in downsampling.merge_spans(spans, call.wall_ns)
        ]

    lanes, names = history.timeline.lanes, history.stream_names
    streams = [records.Stream(names.get(lane.number, ""), lane.parent) for lane in lanes]
    handoffs = [
        records.Handoff(
            sent.stream,
            relative(sent.time),
            received.stream,
            relative(received.time),
            sent.op_id.location,
        )
        for sent, received in history.handoffs
    ]
    memory = downsampling.thin_memory(history.memory)
    return records.Call(
        wall=call.wall_ns,
        inputs=_input_types(call),
        streams=streams or [records.Stream(call.entry.name, None)],
        spans=span_records([span for lane in lanes for span in lane.spans]),
        path=span_records(history.critical_path),
        handoffs=handoffs,
        memory=[(relative(time), live_bytes) for time, live_bytes in memory],
        unrecorded=history.unrecorded,
    )
