"""`mlrt.cost`: what a call would cost, worked out without running it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mlrt.api.program import prepare_question
from mlrt.api.runtime import Runnable
from mlrt.costmodel import cost_query
from mlrt.costmodel.prediction import Prediction
from mlrt.costmodel.simulator import Chain
from mlrt.ir.op_ids import OpId
from mlrt.profiler import text_reports
from mlrt.profiler.records import time_breakdown


class Estimate:
    """A prediction from `mlrt.cost`. Printing it gives the tables of the command `mlrt cost`."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self._summary = summary

    @property
    def predicted_s(self) -> float:
        """The call's latency, in seconds."""
        return float(self._summary["predicted_s"])

    def to_dict(self) -> dict[str, Any]:
        """Return the prediction as JSON-compatible data, as `mlrt cost --json` prints it."""
        return copy.deepcopy(self._summary)

    def __str__(self) -> str:
        return text_reports.format_estimate(self._summary)

    __repr__ = __str__


def cost(
    program: Runnable,
    *,
    shapes: Mapping[str, Sequence[int] | int] = {},
    inputs: Mapping[str, Any] = {},
    workers: int | None = None,
    times: Mapping[str, str | float] = {},
    trips: Mapping[str, int] = {},
) -> Estimate:
    """Predict one call of `run_sync`, on an otherwise idle runtime. Nothing is run.

    Args:
        program: A program, or a decorated function. `Function` says which of its traces is used.
        shapes: By name, the shapes of inputs or the sizes of named dimensions. Sizes that only a
            run can tell go here too: under the dimension's name in a kernel's `results`, or as
            the shape of a result, under the op's name ("np.nonzero", "app.search[1]").
        inputs: By name, the values of inputs, or of a kernel's results. They matter where they
            steer loops and branches, or mask positions.
        workers: The runtime's workers. The default is that of the program's runtime.
        times: What if these kernels took another time: a number of seconds, a duration ("5ms")
            or a factor ("0.5x").
        trips: The trips of loops, each named by its body.

    Returns:
        The predicted latency and memory, with each kernel's part in them.

    Raises:
        InputError: A name is unknown, or the program would fail with these shapes.
        DeadlockError: The program would deadlock.

    Example:
        >>> program = mlrt.trace(lambda x: np.tanh(x @ x), mlrt.TensorSpec(("n", "n"), "float32"))
        >>> small, large = (mlrt.cost(program, shapes={"n": n}) for n in (64, 1024))
        >>> small.predicted_s < large.predicted_s
        True
    """
    answer = cost_query.predict(*prepare_question(program, shapes, inputs, workers, times, trips))
    return Estimate(answer.summary | _summarize(answer.prediction))


def _critical_path_ns(chain: Chain) -> Counter[OpId]:
    """Return each op's time on the critical path that ends at `chain`."""
    by_op: Counter[OpId] = Counter()
    while chain.before is not None:
        if chain.op_id is not None:
            by_op[chain.op_id] += round(chain.ns - chain.before.ns)
        chain = chain.before
    return by_op


def _summarize(prediction: Prediction) -> dict[str, Any]:
    interpreter, history = prediction.interpreter, prediction.history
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
        "split": time_breakdown(history.timeline.critical_path()),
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
