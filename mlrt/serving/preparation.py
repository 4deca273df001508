"""Turns a loaded program into the one that is served: entered, batched and sized for warm-up."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from mlrt.api.loading import load
from mlrt.api.program import Program, entries_of, first_entry, module_of
from mlrt.costmodel.open_results import OpenResults
from mlrt.errors import InputError, ProgramError
from mlrt.ir import control, dim_labels
from mlrt.plan import thresholds
from mlrt.serving.errors import one_line
from mlrt.serving.models import Model
from mlrt.serving.output_sizes import nominal_shapes
from mlrt.serving.service import Service, Shapes
from mlrt_ops.core import types

_KEEPS_ITS_BATCHING = "keeps the batching options that it was saved with"
_log = logging.getLogger("mlrt")


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The options of `mlrt serve` that apply to each model that it loads.

    A model takes those keys of `pad` and `warm_up` that name something in it. If no option is
    about batching, a model is batched only where that pays.
    """

    functions: Mapping[str, str] = attrs.Factory(dict)
    max_batch_size: int | None = None
    max_delay: float | None = None
    pad: Mapping[str, Any] = attrs.Factory(dict)
    independent_kernels: Collection[str] = ()
    warm_up: Shapes = attrs.Factory(dict)
    device: str | None = None

    def load(self, service: Service, name: str, version: str, path: Path) -> Model:
        """Load a model's file, and return it ready for `service`'s catalog."""
        program = load(path)
        if name in self.functions:
            program = program[self.functions[name]]
        program = program.with_options(device=self.device)
        labels = _dimension_labels(program)
        pad = {label: fill for label, fill in self.pad.items() if label in labels}
        is_asked = pad or self.independent_kernels or self._batch_options()
        names, is_light = _warm_up_keys(program), False
        if _batches_itself(program):
            if pad:
                raise ProgramError(f"{name} cannot be padded: it {_KEEPS_ITS_BATCHING}")
            if is_asked:
                _log.warning("%s %s", name, _KEEPS_ITS_BATCHING)
        elif is_light := not is_asked and _is_light(program):
            _log.info("%s is not batched, since a request takes less time than batching it", name)
        elif self.max_batch_size != 1:
            program = self._with_batching(name, program, pad)
        shapes = {key: shape for key, shape in self.warm_up.items() if key in names}
        model = service.prepare(name, version, program, shapes)
        model.is_too_light_to_batch = is_light
        return model

    def check_used(self, models: Iterable[Model]) -> None:
        """Raise `InputError` if an option names something that none of `models` has."""
        programs = {model.name: model.program for model in models}
        if unused := self.functions.keys() - programs.keys():
            raise InputError(f"--function: there is no model {min(unused)!r}")
        for problem, given, keys_of in (
            ("--pad: no input has a dimension", self.pad, _dimension_labels),
            ("--warm-up: no input or dimension is named", self.warm_up, _warm_up_keys),
        ):
            keys = set().union(*map(keys_of, programs.values()))
            if unused := given.keys() - keys:
                raise InputError(f"{problem} {min(unused)!r}; there are {sorted(keys)}")

    def _batch_options(self) -> dict[str, Any]:
        options = {"max_batch_size": self.max_batch_size, "max_delay": self.max_delay}
        return {name: value for name, value in options.items() if value is not None}

    def _with_batching(self, name: str, program: Program, pad: dict[str, Any]) -> Program:
        """Return `program` with batching.

        A model that cannot be batched is returned as it is, with a warning. If it was to be padded,
        that is an error instead.
        """
        try:
            return program.batched(
                **self._batch_options(),
                pad=pad,
                assume_independent="all" in self.independent_kernels or self.independent_kernels,
            )
        except ProgramError as error:
            reason = re.sub(  # Reword advice that names a Python argument, for the command line.
                r"assume_independent=(?:True|\['(.*)'\])",
                lambda match: f"--assume-independent {match[1] or 'all'}",
                str(error),
            )
            if pad:
                raise ProgramError(f"{name} cannot be padded: {reason}") from None
            _log.warning("%s", one_line(f"{name} is served as it is: {reason}"))
            return program


def _batches_itself(program: Program) -> bool:
    functions = module_of(program).bottom_up([first_entry(program).name])
    return any(op.definition is control.BATCH for function in functions for op in function.ops)


def _warm_up_keys(program: Program) -> set[str]:
    """Return the names of the inputs, and of the sizes of those and of its kernels' results."""
    entry = first_entry(program)
    results = OpenResults(entry.plan.op_ids([entry.name]))
    return {*program.input_names, *_dimension_labels(program), *results.examples()}


def _is_light(program: Program) -> bool:
    """Whether a call of one row is predicted to run inline, which a batched one never does."""
    entry = entries_of(program)[0]
    if entry.inline_form is None or entry.effects.user_code:
        return False
    try:
        regions = program.explain(shapes=nominal_shapes(program), workers=1).regions
    except InputError:  # It does not take these sizes.
        return False
    return sum(region.cost_s for region in regions) * 1e9 < thresholds.LIGHT_BUDGET_NS


def _dimension_labels(program: Program) -> set[str]:
    """Return the labels of the named dimensions of the program's inputs."""
    shapes = (types.shape_of(port.type) for port in first_entry(program).signature.params)
    return {name for shape in shapes for size in shape if (name := dim_labels.label_of(size))}
