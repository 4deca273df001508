"""From the logs of calls to a profile's records, with predictions beside the measurements."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mlrt.costmodel import input_shapes
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Prediction, Stage
from mlrt.costmodel.scenario import Scenario
from mlrt.costmodel.script import Script
from mlrt.errors import Error
from mlrt.eventlog.history import History
from mlrt.ir.op_ids import OpId, fingerprint
from mlrt.profiler import downsampling, records
from mlrt.runtime.instrumentation import Observed
from mlrt_ops.core.types import ListType, OptionalType, TensorType
from mlrt_scheduler import timeline


def subjects(calls: Sequence[Observed]) -> list[records.Subject]:
    groups: defaultdict[object, list[Observed]] = defaultdict(list)
    for call in calls:
        groups[call.entry, call.workers].append(call)
    machine = Machine.current()
    ordered = sorted(groups.values(), key=lambda group: -sum(call.wall for call in group))
    return [_subject(group, machine) for group in ordered]


def _percentiles(times: Sequence[int]) -> records.Percentiles:
    found = np.percentile(times, [50, 90, 99, 100], method="inverted_cdf")
    return records.Percentiles(*map(int, found))


def _ghost(given: object) -> AbstractValue:
    if isinstance(given, TensorType | ListType | OptionalType):
        return AbstractValue(given)
    return AbstractValue.of(given if isinstance(given, np.ndarray | np.generic) else None)


def _shapes(call: Observed) -> list[tuple[str, str]]:
    described = (input_shapes.describe(_ghost(given).type) for given in call.inputs)
    return list(zip(call.entry.inputs, described, strict=True))


def predict(call: Observed, history: History, machine: Machine) -> Prediction:
    """For this call's shapes, with its loops and branches as they really went."""
    seen: dict[OpId | str, int] = {site: len(times) for site, times in history.times.items()}
    scenario = Scenario(seen=seen | dict(history.entries))
    script = Script(call.entry._module, call.entry.name)
    stage = Stage(call.entry, script, machine, scenario, call.workers, call.computes)
    return stage.predict([_ghost(given) for given in call.inputs])


def _overlap(calls: Sequence[Observed]) -> bool:
    in_order = sorted(calls, key=lambda call: call.began)
    return any(after.began < before.ended for before, after in itertools.pairwise(in_order))


def _subject(calls: list[Observed], machine: Machine) -> records.Subject:
    # A call that failed has skipped work, so it is typical only if all did.
    finished = sorted([c for c in calls if not c.failed] or calls, key=lambda call: call.wall)
    typical, slowest = finished[(len(finished) - 1) // 2], max(calls, key=lambda call: call.wall)
    times: defaultdict[OpId, list[int]] = defaultdict(list)
    alike: defaultdict[OpId, list[float]] = defaultdict(list)
    shown = {call: call.history() for call in {typical, slowest}}
    usual = _shapes(typical)
    for call in calls:
        same = _shapes(call) == usual
        for site, taken in (shown.get(call) or call.history()).times.items():
            if site.kind != "calls":
                times[site] += taken
                if same:
                    alike[site].append(statistics.fmean(taken))
    history, notes = shown[typical], [machine.note]
    if _overlap(calls):
        notes.append("Calls overlapped, and the prediction is for one that has the runtime alone.")
    foreseen: dict[OpId, float] = {}
    predicted = None
    try:
        if typical.deferred:
            raise Error("its inputs were futures")
        prediction = predict(typical, history, machine)
        predicted = prediction.ns + machine.overheads.logging * len(typical.events)
        foreseen = {
            site: tally.taken_ns / tally.count
            for site, tally in prediction.rehearsal.tallies.items()
        }
    except Exception as error:  # What was measured is worth having, whatever the model lacks.
        notes.append(f"There is no prediction: {error}.")
    totals = Counter({site: sum(taken) for site, taken in times.items()})
    positions = {site: position for position, (site, _) in enumerate(totals.most_common())}
    kernels = [
        records.Kernel(
            *(*site.key, site.name, site.location, site.kind == "waits"),
            runs=len(times[site]) / len(calls),
            total=totals[site] / len(calls),
            each=_percentiles(times[site]),
            measured=statistics.median(alike[site]) if alike[site] else None,
            predicted=foreseen.get(site),
        )
        for site in positions
    ]
    entry, place = typical.entry, typical.entry.signature.location
    return records.Subject(
        file=f"{place.file}:{place.line}" if place.line else place.file,
        function=entry.name,
        fingerprint=fingerprint(entry._module),
        workers=typical.workers,
        calls=len(calls),
        failed=sum(call.failed for call in calls),
        wall=_percentiles([call.wall for call in finished]),
        predicted=predicted,
        calibrated=machine.calibrated,
        notes=notes,
        kernels=kernels,
        typical=_call(typical, history, positions),
        slowest=None if slowest is typical else _call(slowest, shown[slowest], positions),
    )


def _call(call: Observed, history: History, positions: dict[OpId, int]) -> records.Call:
    def since(time: int) -> int:
        return min(max(0, time - call.began), call.wall)

    def span(s: timeline.Span) -> records.Span:
        kernel = positions.get(s.op_id)
        return records.Span(s.stream, s.state, since(s.start), since(s.end), kernel, s.waiting_for)

    lanes, names = history.timeline.lanes, history.stream_names
    return records.Call(
        wall=call.wall,
        inputs=_shapes(call),
        streams=[records.Stream(names.get(lane.number, ""), lane.parent) for lane in lanes]
        or [records.Stream(call.entry.name, None)],
        spans=list(
            map(span, downsampling.spans([s for lane in lanes for s in lane.spans], call.wall))
        ),
        path=list(map(span, downsampling.spans(history.timeline.critical_path(), call.wall))),
        handoffs=[
            records.Handoff(a.stream, since(a.time), b.stream, since(b.time), a.site.location)
            for a, b in history.handoffs
        ],
        memory=[(since(time), level) for time, level in downsampling.levels(history.memory)],
        unrecorded=history.unrecorded,
    )
