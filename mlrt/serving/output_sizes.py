"""Predicts the sizes of a request's outputs, where the values of its inputs decide them.

A few bytes can ask such a model for gigabytes, as the count of an `arange` or the target of a
resize does. So the response's limit is applied to the prediction, before anything is allocated.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt.api.program import Program, entries_of
from mlrt.costmodel.abstract_control import ControlInterpreter
from mlrt.costmodel.abstract_values import AbstractValue, is_fixed
from mlrt.costmodel.cost_query import Question, subject_of
from mlrt.costmodel.machine import Machine
from mlrt.costmodel.simulator import Frame, Simulation
from mlrt.errors import Error
from mlrt.serving import protocol
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import Array

_ASSUMED_LENGTH = 128  # For a free size other than the batch's, as in `warm_up`.
_MAX_REMEMBERED = 4096
_machine = functools.cache(Machine.current)  # Slow to read, and only sizes matter here.


def nominal_shapes(program: Program) -> dict[str, list[int]]:
    """Return the shapes of a typical request of one row, for the inputs of known rank."""
    return {
        name: [
            size if isinstance(size, int) else _ASSUMED_LENGTH if axis else 1
            for axis, size in enumerate(spec.shape)
        ]
        for name, spec in program.inputs.items()
        if spec.shape is not None
    }


class OutputSizes:
    """Checks the requests of one program. Making one blocks.

    Attributes:
        sizing_inputs: The inputs whose values decide sizes. With none, there is nothing to check.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._accepted: set[Hashable] = set()
        self.sizing_inputs = self._find_sizing_inputs()

    async def check(self, inputs: Mapping[str, Array], wanted: Collection[str], limit: int) -> None:
        """Raise a 413 if the `wanted` outputs would take over `limit` bytes."""
        values = {
            name: inputs[name]
            for name in self.sizing_inputs
            if name in inputs and _may_hold_sizes(inputs[name].dtype, inputs[name].shape)
        }
        shapes = {name: array.shape for name, array in inputs.items()}
        # A prediction takes milliseconds, so one stands for all sizes within a factor of two.
        key = (*map(_magnitudes, (*values.values(), *shapes.values())), *shapes, *wanted)
        if key in self._accepted:
            return
        sizes = await asyncio.to_thread(self._predict, shapes, values)
        if sizes is not None:
            protocol.check_response_size(sum(sizes[name] for name in wanted), limit)
        if len(self._accepted) >= _MAX_REMEMBERED:
            self._accepted.clear()
        self._accepted.add(key)

    def _find_sizing_inputs(self) -> list[str]:
        ports, shapes = entries_of(self._program)[0].signature, nominal_shapes(self._program)
        if all(is_fixed(port.type) for port in ports.results):
            return []
        ones = {
            name: np.ones(shapes[name], spec.dtype)
            for name, spec in self._program.inputs.items()
            if name in shapes and _may_hold_sizes(np.dtype(spec.dtype), shapes[name])
        }
        if not ones or self._predict(shapes, {}) or not self._predict(shapes, ones):
            return []
        needed = [
            name
            for name in ones
            if not self._predict(shapes, {key: x for key, x in ones.items() if key != name})
        ]

        def is_bounded(name: str) -> bool:
            """Whether large values give no larger outputs, as those of a mask do not."""
            small, large = (self._predict(shapes, ones | {name: ones[name] * n}) for n in (60, 120))
            return small is not None and small == large

        return [] if all(map(is_bounded, needed)) else needed

    def _predict(
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Any]
    ) -> dict[str, int] | None:
        """Return each output's bytes, or None if only a run can tell them."""
        shapes = {name: shape for name, shape in shapes.items() if name not in values}
        question = Question(shapes, values, workers=1, times={}, trips={}, timeout=None)
        machine, outputs = _machine(), list[AbstractValue]()
        simulation = Simulation(machine.overheads, 1, True)
        try:
            entry, model, inputs, _, scenario = subject_of(entries_of(self._program), question)
            interpreter = ControlInterpreter(model, machine, scenario, simulation, 0)

            def call() -> Frame:
                outputs.extend((yield interpreter.function(model.root, inputs)))

            simulation.run(call())
        except Error:  # The run will say what is wrong with these inputs.
            return None
        if not outputs or interpreter.has_guessed:
            return None
        return {name: value.nbytes for name, value in zip(entry.outputs, outputs, strict=True)}


def _may_hold_sizes(dtype: dtypes.DType, shape: Sequence[int]) -> bool:
    return dtype.kind in "iuf" and math.prod(shape) <= types.MAX_KNOWN_VALUES


def _magnitudes(numbers: Any) -> bytes:
    """Return the signs and the binary exponents of `numbers`."""
    fractions, exponents = np.frexp(np.asarray(numbers, float))
    return bytes(np.sign(fractions).tobytes() + exponents.tobytes())
