"""Turns the event logs of calls into a profile's records, with predictions beside measurements."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from mlrt.costmodel import input_shapes
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Prediction, Predictor
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import Error
from mlrt.eventlog.history import History
from mlrt.ir.op_ids import OpId, fingerprint
from mlrt.profiler import downsampling, records
from mlrt.runtime.call_log import CallLog
from mlrt_ops.core.types import ListType, OptionalType, TensorType
from mlrt_scheduler import timeline


def analyse_calls(calls: Sequence[CallLog]) -> list[records.Subject]:
    """Return a subject for each function and number of workers, the most time-consuming first."""
    groups: defaultdict[object, list[CallLog]] = defaultdict(list)
    for call in calls:
        groups[call.entry, call.workers].append(call)
    machine = Machine.current()
    ordered = sorted(groups.values(), key=lambda group: -sum(call.wall_ns for call in group))
    return [_subject(group, machine) for group in ordered]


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
    scenario = Scenario(measured_counts=counts)
    entry = call.entry
    caller = Caller(call.blocks, call.timeout, entry.effects.waits)
    predictor = Predictor(
        PlanModel(entry.plan, entry.name), machine, scenario, call.workers, caller
    )
    return predictor.predict([_abstract_value(argument) for argument in call.inputs])


def _any_overlap(calls: Sequence[CallLog]) -> bool:
    by_start = sorted(calls, key=lambda call: call.began)
    return any(after.began < before.ended for before, after in itertools.pairwise(by_start))


def _subject(calls: list[CallLog], machine: Machine) -> records.Subject:
    """Return the record of the calls of one function on one number of workers."""
    # A call that failed has skipped work, so it can be the typical one only if all failed.
    finished = sorted([call for call in calls if not call.failed] or calls, key=_wall_time)
    typical, slowest = finished[(len(finished) - 1) // 2], max(calls, key=_wall_time)
    histories = {call: call.history() for call in {typical, slowest}}
    notes = [machine.note]
    if _any_overlap(calls):
        notes.append("Calls overlapped, and the prediction is for one that has the runtime alone.")
    try:
        predicted_ns, predicted_by_op = _predicted_times(typical, histories[typical], machine)
    except Exception as error:  # The measurements are worth having, even if the cost model fails.
        predicted_ns, predicted_by_op = None, {}
        notes.append(f"There is no prediction: {error}.")
    kernels = _kernel_records(calls, typical, histories, predicted_by_op)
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
        predicted=predicted_ns,
        calibrated=machine.calibrated,
        notes=notes,
        kernels=list(kernels.values()),
        typical=timelines[typical],
        slowest=None if slowest is typical else timelines[slowest],
    )


def _wall_time(call: CallLog) -> int:
    return call.wall_ns


def _predicted_times(
    call: CallLog, history: History, machine: Machine
) -> tuple[float, dict[OpId, float]]:
    """Return the predicted nanoseconds of the call, with its logging, and of one run of each op."""
    if call.has_future_inputs:
        raise Error("its inputs were futures")
    prediction = _predict_call(call, history, machine)
    totals = prediction.interpreter.totals
    by_op = {op_id: op.taken_ns / op.count for op_id, op in totals.items()}
    return prediction.ns + machine.overheads.logging * len(call.events), by_op


def _kernel_records(
    calls: Sequence[CallLog],
    typical: CallLog,
    histories: Mapping[CallLog, History],
    predicted_by_op: Mapping[OpId, float],
) -> dict[OpId, records.Kernel]:
    """Return the record of each op that ran, the most time-consuming first.

    `histories` has the histories that are already built. The others are not kept, to save memory.
    """
    run_times: defaultdict[OpId, list[int]] = defaultdict(list)
    runs: Counter[OpId] = Counter()
    totals: Counter[OpId] = Counter()
    # The mean time of a run, in each call that has the same shapes as the typical call.
    comparable_means: defaultdict[OpId, list[float]] = defaultdict(list)
    typical_inputs = _input_types(typical)
    for call in calls:
        is_comparable = _input_types(call) == typical_inputs
        history = histories.get(call) or call.history()
        for op_id, times in history.times.items():
            if op_id.kind != "calls":
                run_times[op_id] += times
                runs[op_id] += history.runs[op_id]
                totals[op_id] += history.total_ns[op_id]
                if is_comparable:
                    comparable_means[op_id].append(history.total_ns[op_id] / history.runs[op_id])
    kernels = {}
    for op_id, total in totals.most_common():
        means = comparable_means[op_id]
        kernels[op_id] = records.Kernel(
            function=op_id.function,
            index=op_id.index,
            name=op_id.name,
            location=op_id.location,
            waits=op_id.kind == "waits",
            runs=runs[op_id] / len(calls),
            total=total / len(calls),
            each=_percentiles(run_times[op_id]),
            measured=statistics.median(means) if means else None,
            predicted=predicted_by_op.get(op_id),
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
                span.waiting_for,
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
        path=span_records(history.timeline.critical_path()),
        handoffs=handoffs,
        memory=[(relative(time), live_bytes) for time, live_bytes in memory],
        unrecorded=history.unrecorded,
    )
