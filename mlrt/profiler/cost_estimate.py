"""`mlrt.cost`: what a call would cost, worked out without running it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.api.program import entries_of, prepare_question, resolve
from mlrt.api.runtime import Runnable
from mlrt.costmodel import cost_query
from mlrt.costmodel.prediction import Prediction
from mlrt.costmodel.simulator import Chain
from mlrt.errors import InputError
from mlrt.ir.op_ids import OpId
from mlrt.profiler import load_report, measured_costs, text_reports
from mlrt.profiler.profiles import Profile, check_profile
from mlrt.profiler.records import time_breakdown
from mlrt.runtime.entry import Entry


class Estimate:
    """A prediction from `mlrt.cost`. Printing it gives the tables of the command `mlrt cost`."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self._summary = summary

    @property
    def predicted_s(self) -> float:
        """The call's latency, in seconds."""
        return float(self._summary["predicted_s"])

    @property
    def utilisation(self) -> float | None:
        """How busy the `rate` keeps the workers, or whatever else limits it. Over 1 is too much.

        This and the properties below are None for a prediction without a `rate`.
        """
        return self._summary.get("utilisation")

    @property
    def p50_s(self) -> float | None:
        """The median latency at the `rate`, in seconds. None if that cannot be sustained."""
        return self._summary.get("p50_s")

    @property
    def p95_s(self) -> float | None:
        """The 95th percentile of the latency at the `rate`. None if that cannot be sustained."""
        return self._summary.get("p95_s")

    @property
    def max_rate(self) -> float | None:
        """The most requests a second that the workers can sustain."""
        return self._summary.get("max_rate")

    @property
    def workers_needed(self) -> int | None:
        """The fewest workers for which the `rate` is under 75% of `max_rate`; None if none is."""
        return self._summary.get("workers_needed")

    def to_dict(self) -> dict[str, Any]:
        """Return the prediction as JSON-compatible data, as `mlrt cost --json` prints it."""
        return copy.deepcopy(self._summary)

    def __str__(self) -> str:
        under_load = load_report.format_load(self._summary) if "rate" in self._summary else []
        return "\n".join([text_reports.format_estimate(self._summary), *under_load])

    __repr__ = __str__


def cost(
    program: Runnable,
    *,
    shapes: Mapping[str, Sequence[int] | int] = {},
    inputs: Mapping[str, Any] = {},
    workers: int | None = None,
    times: Mapping[str, str | float] = {},
    trips: Mapping[str, int] = {},
    rate: float | None = None,
    profile: Profile | None = None,
) -> Estimate:
    """Predict one call of `run_sync`, on an idle runtime, and with `rate` many. Nothing is run.

    Args:
        program: A program, or a decorated function. `Function` says which of its traces is used.
        shapes: By name, the shapes of inputs or the sizes of named dimensions. Sizes that only a
            run can tell go here too: under the dimension's name in a kernel's `results`, or as
            the shape of a result, under the op's name ("np.nonzero", "app.search[1]").
        inputs: By name, the values of inputs, or of a kernel's results. They matter where they
            steer loops and branches, or mask positions.
        workers: The runtime's workers. The default is that of the program's runtime.
        times: What if these kernels took another time: a number of seconds, a duration ("5ms")
            or a factor ("0.5x"). A key is a kernel's name, a node's or "FILE:LINE", in which `*`
            is a wildcard.
        trips: The trips of loops, each named by its body or its "FILE:LINE", or all by "*".
        rate: Also simulate so many requests a second, which arrive at random on one event loop.
            The estimate's properties are for the program as it is, and its report compares that
            with and without batching.
        profile: Measurements of this program, from calls that were made one at a time. They correct
            each kernel's time, and give any sizes and trips that the other arguments do not. With
            `rate`, calls vary as those did.

    Returns:
        The predicted latency and memory, with each kernel's part in them.

    Raises:
        InputError: A name is unknown, `rate` is not valid, the profile is of another program, or
            the program would fail with these shapes.
        DeadlockError: The program would deadlock.

    Example:
        >>> program = mlrt.trace(lambda x: np.tanh(x @ x), mlrt.TensorSpec(("n", "n"), "float32"))
        >>> small, large = (mlrt.cost(program, shapes={"n": n}) for n in (64, 1024))
        >>> small.predicted_s < large.predicted_s
        True
        >>> overloaded = mlrt.cost(program, shapes={"n": 1024}, workers=1, rate=1000)
        >>> overloaded.max_rate < 1000 and overloaded.p50_s is None
        True
    """
    return estimate(program, {}, rate, profile, shapes, inputs, workers, times, trips)


def estimate(
    program: Runnable,
    batching: Mapping[str, Any],
    rate: float | None,
    profile: Profile | None,
    *arguments: Any,
) -> Estimate:
    """Implement `cost`, whose other `arguments` are in order.

    `batching` has the options of `Program.batched` with which an unbatched program is compared.
    """
    rate = None if rate is None else load_report.check_rate(rate)
    entries, question = prepare_question(program, *arguments)
    if rate is not None and any(entry.is_placed for entry in entries):
        raise InputError("a load cannot be simulated on a device, whose speed is not known")
    note = ""
    if profile is not None:
        entry, question, note = measured_costs.with_measurements(
            check_profile("profile", profile), entries, question
        )
        entries = [entry]
    answer = cost_query.predict(entries, question)
    summary = answer.summary | _summarize(answer.prediction)
    summary["note"] = f"{note} {summary['note']}".strip()

    def batched_entries() -> list[Entry]:
        programs = resolve(program, *arguments[:2]).programs
        return [entry for each in programs for entry in entries_of(each.batched(**batching))]

    if batching and load_report.has_batching(answer.subject):
        raise InputError("the program batches by itself, with the options that it was saved with")
    if rate is not None:
        subject, machine = answer.subject, answer.machine
        summary |= load_report.summarize(subject, machine, question, rate, batched_entries)
    return Estimate(summary)


def _critical_path_ns(chain: Chain) -> Counter[OpId]:
    """Return each op's time on the critical path that ends at `chain`."""
    by_op: Counter[OpId] = Counter()
    while chain.before is not None:
        if chain.op_id is not None:
            by_op[chain.op_id] += round(chain.ns - chain.before.ns)
        chain = chain.before
    return by_op


def _summarize(prediction: Prediction) -> dict[str, Any]:
    interpreter, history = prediction.interpreter, prediction.history()
    critical_ns, path_ns = _critical_path_ns(prediction.chain), prediction.chain.ns
    by_cost = sorted(interpreter.totals.items(), key=lambda pair: -pair[1].work_ns)
    work_ns, waiting_ns = (
        sum(totals.work_ns for op_id, totals in by_cost if op_id.kind == kind)
        for kind in ("computes", "waits")
    )
    return {
        "predicted_s": prediction.ns / 1e9,
        "work_s": work_ns / 1e9,
        "waiting_s": waiting_ns / 1e9,
        "critical_path_s": path_ns / 1e9,
        "parallelism": (work_ns + waiting_ns) / path_ns if path_ns else 1.0,
        "peak_bytes": history.peak_bytes,
        "constant_bytes": interpreter.model.constant_bytes,
        "split": time_breakdown(history.critical_path),
        "kernels": [
            {
                "name": op_id.name,
                "location": op_id.location,
                "waits": op_id.kind == "waits",
                "runs": round(totals.count),
                "cost_s": totals.work_ns / 1e9,
                "critical_s": critical_ns[op_id] / 1e9,
                "flops": round(totals.flops),
                "bytes": round(totals.bytes),
            }
            for op_id, totals in by_cost
        ],
        "streams": [
            {
                "function": name,
                "runs": totals["runs"],
                "compute_s": totals["compute_ns"] / 1e9,
                "waiting_s": totals["wait_ns"] / 1e9,
            }
            for name, totals in interpreter.by_function.items()
        ],
        "assumptions": cost_query.assumptions_of(prediction),
    }
