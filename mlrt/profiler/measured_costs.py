"""Corrects a prediction by a profile, as `mlrt cost --profile` does.

The profile's median call is simulated, and each kernel gets the ratio of its measured time to its
predicted one. A ratio carries over to other sizes, batches and numbers of workers.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.costmodel import cost_query
from mlrt.costmodel.accounting import OpTotals
from mlrt.costmodel.cost_query import Question
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Predictor
from mlrt.costmodel.scenario import ResultHint, Scenario, TimeOverride
from mlrt.costmodel.variation import Variation
from mlrt.errors import InputError
from mlrt.formatting import plural
from mlrt.ir.graph import Value
from mlrt.ir.op_ids import OpId, fingerprint
from mlrt.profiler import records
from mlrt.profiler.profiles import Profile, subjects_of
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import TensorType


def with_measurements(
    profile: Profile, entries: Sequence[Entry], question: Question
) -> tuple[Entry, Question, str]:
    """Return the entry that was profiled, the question with its measurements, and a note.

    Raises InputError if the profile is of another program, or of calls that ran in batches.
    """
    entry, subject = _find_subject(profile, entries)
    totals = records.totals_of(subject)
    if totals.batch_members > totals.batch_turns:
        raise InputError(
            "the profile's calls ran in batches, so it does not have the time of one alone: "
            "profile calls that are made one at a time"
        )
    shapes = _input_shapes(subject.typical)
    course = _course_of(entry, totals)
    as_profiled = Question(shapes, {}, subject.workers, {}, {}, question.timeout, course)
    measured = _measure(cost_query.subject_of([entry], as_profiled), subject, course)
    question = attrs.evolve(question, measured=measured)
    unsized = cost_query.subject_of([entry], question).assumed_inputs
    completed = attrs.evolve(
        question, shapes={x: shapes[x] for x in unsized if x in shapes} | dict(question.shapes)
    )
    with contextlib.suppress(InputError):  # The profile's shapes may contradict the user's.
        cost_query.subject_of([entry], completed)
        question = completed
    note = f"Kernels' times are from a profile of {plural(subject.calls, 'call')}."
    if totals.overlapped and subject.workers > 1:
        note += " Those overlapped, and so had less help from idle workers than is assumed."
    return entry, question, note


def _find_subject(profile: Profile, entries: Sequence[Entry]) -> tuple[Entry, records.Subject]:
    errors = []
    for entry in entries:
        try:
            subjects = subjects_of(profile, fingerprint(entry.module))
        except InputError as error:
            errors.append(error)
            continue
        for subject in subjects:
            if subject.function == entry.name and subject.failed < subject.calls:
                return entry, subject
        errors.insert(0, InputError(f"the profile has no call of @{entry.name} that succeeded"))
    raise errors[0]


def _input_shapes(call: records.Call) -> dict[str, Any]:
    """Return the shapes of the inputs that are tensors, from types such as "float32[2, 3]"."""
    shapes = {}
    for name, type in call.inputs:
        with contextlib.suppress(ValueError):
            shapes[name] = json.loads(type[type.index("[") :])
    return shapes


def _course_of(entry: Entry, totals: records.Totals) -> Scenario:
    """Return the trips, branches and open sizes of the median call."""
    ops = {op_id.key: (op, op_id) for op, op_id in entry.plan.op_ids([entry.name]).items()}
    counts: dict[OpId | str, int] = dict(totals.function_runs.items())
    results = {}
    for seen in totals.ops_seen:
        if (key := (seen.function, seen.index)) in ops:
            op, op_id = ops[key]
            counts[op_id] = seen.runs
            if seen.shapes:
                results[op_id] = [list(map(_hint, op.results, run)) for run in seen.shapes]
    return Scenario(measured_counts=counts, results=results)


def _hint(result: Value, shape: Sequence[int] | None) -> ResultHint:
    dtype = types.dtype_of(result.type) or dtypes.F32
    return None if shape is None else TensorType(dtype, tuple(shape))


def _measure(call: cost_query.Subject, subject: records.Subject, course: Scenario) -> Scenario:
    """Return `course` with the corrections that make `call` take as long as it was measured to."""
    machine, caller = Machine.current(), Caller(function_waits=call.entry.effects.waits)
    predictor = Predictor(
        call.model, machine.for_profiled_calls(), call.scenario, subject.workers, caller
    )
    measured_ns = {(x.function, x.index): x.measured for x in subject.kernels}
    times, usual_ns = {}, {"computes": 0.0, "waits": 0.0}
    for op_id, predicted in predictor.predict(call.inputs).interpreter.totals.items():
        if (ns := measured_ns.get(op_id.key)) is None or op_id.kind not in usual_ns:
            continue
        if predicted.count and (predicted.taken_ns or ns):
            # The runs may differ: a real call that skips positions has one for each group of rows.
            ns *= course.measured_counts.get(op_id, predicted.count)
            times[op_id] = _correction(op_id, predicted, ns)
            usual_ns[op_id.kind] += ns
    totals = records.totals_of(subject)

    def relative(quantiles: Sequence[int], kind: str) -> list[float]:
        return [ns / usual_ns[kind] for ns in quantiles if usual_ns[kind]] or [1]

    variation = Variation(
        work=relative(totals.computing, "computes"), waits=relative(totals.waiting, "waits")
    )
    return attrs.evolve(course, measured_times=times, variation=variation)


def _correction(op_id: OpId, predicted: OpTotals, measured_ns: float) -> TimeOverride:
    """Return the change that makes all the op's `predicted` runs take `measured_ns`."""
    if op_id.kind == "computes" and predicted.taken_ns:
        return TimeOverride(factor=measured_ns / predicted.taken_ns)
    # The simulation adds the time of resuming a stream to a wait, and the measurement has it too.
    overhead_ns = predicted.taken_ns - predicted.work_ns
    return TimeOverride(factor=0, fixed_ns=max(0, measured_ns - overhead_ns) / predicted.count)
