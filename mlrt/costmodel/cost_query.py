"""Predicts a call of which the user has given only shapes, for `cost` and `explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from mlrt.costmodel import abstract_devices, input_shapes
from mlrt.costmodel.abstract_values import AbstractValue
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.prediction import Caller, Prediction, Predictor
from mlrt.costmodel.scenario import Scenario, make_scenario
from mlrt.costmodel.step_features import PlanModel
from mlrt.errors import InputError, escape_controls
from mlrt.formatting import duration
from mlrt.runtime.entry import Entry

_MAX_LISTED_SHAPES = 6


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
    measured: Scenario | None = None  # From a profile.


@attrs.frozen
class Answer:
    """A prediction, with the call and the machine that it is for."""

    subject: Subject
    prediction: Prediction
    machine: Machine
    summary: dict[str, Any]  # What was predicted, as the first keys of the commands' JSON.


class Subject(NamedTuple):
    """The call that a question is about."""

    entry: Entry
    model: PlanModel
    inputs: list[AbstractValue]
    assumed_inputs: list[str]  # Those for which some size was assumed to be 1.
    scenario: Scenario


def subject_of(
    entries: Sequence[Entry], question: Question, native_unavailable: str | None = None
) -> Subject:
    """Return the call of the first of `entries` that the question's shapes and inputs fit.

    If none fits, raises the InputError of the first. `native_unavailable` is the reason why native
    code cannot run, if there is one. Every native region then falls back to NumPy, for that reason.
    """
    errors = []
    for entry in entries:
        try:
            return _subject(entry, PlanModel(entry.plan, entry.name, native_unavailable), question)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _subject(entry: Entry, model: PlanModel, question: Question) -> Subject:
    """Divide the question's keys between the inputs and the open results, and apply both."""
    results, dimensions = model.open_results, input_shapes.dimension_names(entry)
    shapes, inputs = dict(question.shapes), dict(question.inputs)
    result_shapes: dict[str, Any] = {}
    result_values: dict[str, Any] = {}
    for given, of_results in ((shapes, result_shapes), (inputs, result_values)):
        for key in [key for key in given if key not in entry.inputs]:
            if key in dimensions:  # A kernel may use the same name, and is taken to mean the same.
                of_results.update({key: given[key]} if key in results.dimensions else {})
            elif results.has_key(key):
                of_results[key] = given.pop(key)
            else:
                raise input_shapes.unknown_input(entry, key, results.examples())
    _, values, assumed = input_shapes.match_signature([entry], inputs, shapes)
    scenario = make_scenario(model.op_ids, question.times, question.trips)
    scenario = attrs.evolve(scenario, results=results.resolve(result_shapes, result_values))
    if question.measured is not None:
        scenario = scenario.on_top_of(question.measured, model.op_ids.values())
    return Subject(entry, model, values, assumed, scenario)


def predict(
    entries: Sequence[Entry], question: Question, native_unavailable: str | None = None
) -> Answer:
    """Predict a call of `run_sync`. The arguments are those of `subject_of`."""
    subject, machine = subject_of(entries, question, native_unavailable), Machine.current()
    entry, model, inputs, assumed, scenario = subject
    caller = Caller(timeout=question.timeout, function_waits=entry.effects.waits)
    try:
        prediction = Predictor(model, machine, scenario, question.workers, caller).predict(inputs)
    except InputError as error:
        raise input_shapes.with_hint(error, assumed) from None
    described = (input_shapes.describe(value.type) for value in inputs)
    assumed_shapes = prediction.interpreter.assumed_shapes
    notes = [machine.note, assumed_shapes_note(assumed_shapes)]
    notes += [abstract_devices.NOTE] if entry.is_placed else []
    if question.timeout is not None and prediction.ns > question.timeout * 1e9:
        notes.append(f"The call would overrun its timeout of {duration(question.timeout * 1e9)}.")
    summary = {
        "function": entry.name,
        "workers": question.workers,
        "inputs": dict(zip(entry.inputs, described, strict=True)),
        "assumed_inputs": assumed,
        "assumed_shapes": assumed_shapes,
        "calibrated": machine.calibrated,
        "note": " ".join(filter(None, notes)),
    }
    return Answer(subject, prediction, machine, summary)


def assumed_shapes_note(shapes: Mapping[str, int | list[int]]) -> str:
    """Return the sentences that say which open sizes were guessed, or "" if none was."""
    guesses = [
        f"{key}={'x'.join(map(str, shape)) if isinstance(shape, list) else shape}"
        for key, shape in list(shapes.items())[:_MAX_LISTED_SHAPES]
    ]
    more = " and more" if len(shapes) > len(guesses) else ""
    return "".join(guesses) and escape_controls(
        f"Only a run can tell some sizes, so these were guessed: {', '.join(guesses)}{more}. "
        "Give the real ones under those names, with --shape or `shapes`."
    )


def assumptions_of(prediction: Prediction) -> list[dict[str, Any]]:
    """Return the prediction's assumptions, as they appear in the commands' JSON."""
    return [
        {"name": a.name, "location": a.location, "what": a.what, "option": a.option or None}
        for a in prediction.interpreter.assumptions.values()
    ]
