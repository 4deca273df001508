"""Predicts a call of which the user has given only shapes, for `cost` and `explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mlrt.costmodel import input_shapes
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Prediction, Predictor
from mlrt.costmodel.scenario import make_scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import InputError
from mlrt.runtime.entry import Entry


@attrs.frozen
class Question:
    """The arguments of `mlrt.cost`, and the timeout of the program that it was given."""

    shapes: input_shapes.Shapes
    inputs: Mapping[str, Any]
    workers: int
    # Overrides of kernels' times, by kernel: seconds, a duration ("5ms") or a factor ("0.5x").
    times: Mapping[str, str | float]
    trips: Mapping[str, int]  # The trip counts to assume for loops, each named by its body.
    timeout: float | None


@attrs.frozen
class Answer:
    """A prediction, with the signature and the machine that it is for."""

    entry: Entry
    prediction: Prediction
    machine: Machine
    summary: dict[str, Any]  # What was predicted, as the first keys of the commands' JSON.


def predict(
    entries: Sequence[Entry], question: Question, native_unavailable: str | None = None
) -> Answer:
    """Predict a call of `run_sync` of the first of `entries` that the shapes fit.

    `native_unavailable` is the reason why native code cannot run, if there is one. Every native
    region is then predicted to fall back to NumPy, for that reason.
    """
    entry, inputs, assumed = input_shapes.match_signature(entries, question.inputs, question.shapes)
    model, machine = PlanModel(entry.plan, entry.name, native_unavailable), Machine.current()
    scenario = make_scenario(model.op_ids, question.times, question.trips)
    caller = Caller(timeout=question.timeout, function_waits=entry.effects.waits)
    try:
        prediction = Predictor(model, machine, scenario, question.workers, caller).predict(inputs)
    except InputError as error:
        raise input_shapes.with_hint(error, assumed) from None
    described = (input_shapes.describe(value.type) for value in inputs)
    summary = {
        "function": entry.name,
        "workers": question.workers,
        "inputs": dict(zip(entry.inputs, described, strict=True)),
        "assumed_inputs": assumed,
        "calibrated": machine.calibrated,
        "note": machine.note,
    }
    return Answer(entry, prediction, machine, summary)


def assumptions_of(prediction: Prediction) -> list[dict[str, Any]]:
    """Return the prediction's assumptions, as they appear in the commands' JSON."""
    return [
        {"name": a.name, "location": a.location, "what": a.what, "option": a.option or None}
        for a in prediction.interpreter.assumptions.values()
    ]
