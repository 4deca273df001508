"""Chooses the trips of a long loop that are simulated, and extrapolates what they carry.

Each trip that is simulated has a *weight*: the number of real trips that it stands for, by which
all its times are multiplied. Counters that go by a fixed step are extrapolated to the sampled
trips. So are shapes that grow by a fixed step, such as those of a decoder's cache.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.costmodel.abstract_interpreter import AbstractInterpreter
from mlrt.costmodel.abstract_values import MAX_LIST_ITEMS, AbstractValue, Buffer, size_of
from mlrt.costmodel.scenario import LOOPS
from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt_ops.core import types
from mlrt_ops.core.types import TensorList, TensorType

_UNSAMPLED_TRIPS = 12  # A `while` is simulated exactly for so many trips, before sampling starts.
_MIN_SAMPLES = 12  # Enough for a `while` whose trips all cost the same.
_MAX_SAMPLES = 512  # For a `while` whose trips may differ in cost.
# A trip with new shapes has to be lowered, which takes about a second for this many steps. A loop
# whose shapes grow may spend them on its first trips, and again on its samples.
_GROWING_STEPS = 3_000
_MIN_GROWING_SAMPLES = 2
_HISTORY = 3  # The states from which a fixed step is found, and confirmed.
# Modulo 1, the multiples of this spread evenly and fall in step with no period.
_GOLDEN_SECTION = (3 - 5**0.5) / 2
_MAX_PADDING_BYTES = 1 << 48  # Of the results of the trips that were not simulated.
_MAX_ELEMENTS = 1 << 40  # Of a tensor that grows. NumPy cannot make a placeholder for any size.


def sampled_trip(sample: int, samples: int, weight: float) -> int:
    """Return the trip that stands for the `sample`th of `samples` stretches of `weight` trips.

    Its offset within the stretch varies, so that periodic behaviour is sampled fairly. The offsets
    are symmetric about the middle of the loop, so that a cost that grows steadily is too.
    """
    offset = (0.5 + (sample - (samples - 1) / 2) * _GOLDEN_SECTION) % 1
    return int((sample + offset) * weight)


class WhileSampler:
    """Samples one run of a `while`.

    Attributes:
        simulated: How many trips have been simulated.
        covered: How many real trips the simulated ones represent.
        weight: The weight of the next trip. It is 1 until sampling starts, and then constant.
    """

    def __init__(
        self, interpreter: AbstractInterpreter, op: Op, body: str, carried: Sequence[AbstractValue]
    ) -> None:
        self.simulated, self.covered, self.weight = 0, 0.0, 1.0
        self._interpreter, self._op = interpreter, op
        self._trips_may_differ = _has_control_flow(interpreter, body)
        self._initial_steps_left = interpreter.steps_left
        self._initial_lengths = list(map(_list_length, carried))
        # The `_small_data` and the types of the last states that were simulated exactly.
        self._data = deque([_small_data(carried)], maxlen=_HISTORY)
        self._types = deque([_types_without_names(carried)], maxlen=_HISTORY)
        self._samples = self._samples_taken = 0
        self._trips_ahead = 0  # Of the latest sample, from the last exact state.
        self._growth: _Growth | None = None  # While sampled trips follow it.

    def before_trip(self, carried: list[AbstractValue], trips: int | None) -> list[AbstractValue]:
        """Set `weight` for the next simulated trip, and return the values to carry into it."""
        if trips is not None and self.weight == 1 and self.simulated:
            self._consider_sampling(trips - self.covered)
        if self.weight == 1 or len(self._data) < _HISTORY:
            return carried
        self._trips_ahead = sampled_trip(self._samples_taken, self._samples, self.weight)
        self._samples_taken += 1
        carried = [
            _extrapolate(value, history, self._trips_ahead)
            for value, *history in zip(carried, *self._data, strict=True)
        ]
        if self._trips_may_differ:
            note = "is sampled, so its rare trips may be missed"
            self._interpreter.assume(self._op, note, guess=False)
        if self._growth is None:
            return carried
        self._interpreter.has_guessed = True  # The real shapes may stop growing before this trip.
        return self._growth.apply(carried, self._trips_ahead)

    def after_trip(self, carried: Sequence[AbstractValue]) -> None:
        self.simulated += 1
        self.covered += self.weight
        if self.weight == 1:
            self._data.append(_small_data(carried))
            self._types.append(_types_without_names(carried))
        elif self._growth and not self._growth.fits(carried, self._trips_ahead + 1):
            self._growth = None  # As when a sliding window has filled.

    def results(self, carried: list[AbstractValue]) -> list[AbstractValue]:
        """Return the loop's results, given what the last simulated trip carried out.

        After sampling, elements are unknown. Lists and shapes grow as they would in all the trips.
        """
        if self.weight == 1:
            return carried
        results, grown = [], carried
        if self._growth is not None:
            grown = self._growth.apply(carried, round(self._samples * self.weight))
        for sampled, value, first_length in zip(carried, grown, self._initial_lengths, strict=True):
            if value.nbytes > sampled.nbytes:
                value = _with_padding(self._interpreter, value, value.nbytes - sampled.nbytes)
            added = (_list_length(value) - first_length) * self.covered / self.simulated
            length = round(first_length + added)
            results.append(pad_list(self._interpreter, value.without_elements(), length))
        return results

    def _consider_sampling(self, remaining_trips: float) -> None:
        """Start to sample the remaining trips, unless the next one is to be simulated exactly.

        While shapes change in no steady way, the loop is followed for as long as steps are left.
        """
        steps_left = self._interpreter.steps_left
        steps_spent = max(1, self._initial_steps_left - steps_left)
        is_changing, growth = self._types[-1] != self._types[-2], None
        if is_changing and not self._interpreter.compiles:  # `warm_up` needs real strides.
            growth = _Growth.of(self._types)
        if steps_left < 0:
            samples = 1
        elif growth is not None and steps_spent > _GROWING_STEPS:
            samples = max(_MIN_GROWING_SAMPLES, _GROWING_STEPS * self.simulated // steps_spent)
        elif is_changing or self.simulated < _UNSAMPLED_TRIPS:
            return
        elif self._trips_may_differ:  # Spend up to half of the steps that are left.
            affordable = steps_left // 2 * self.simulated // steps_spent
            samples = max(_MIN_SAMPLES, min(_MAX_SAMPLES, affordable))
        else:
            samples = _MIN_SAMPLES
        if remaining_trips > samples:
            self._samples, self._growth, self.weight = samples, growth, remaining_trips / samples


@attrs.frozen
class _Growth:
    """The shapes that change by a fixed step in each trip."""

    # By a carried value's position: its last exact shape, and the step of each size.
    shapes: dict[int, tuple[Any, Any]]

    @staticmethod
    def of(history: Sequence[Sequence[types.Type]]) -> _Growth | None:
        """Return the growth in the types of the last states, or None if it is not steady."""
        if len(history) < _HISTORY:
            return None
        shapes = {}
        for position, states in enumerate(zip(*history, strict=True)):
            if states[-1] == states[-2]:
                continue
            sizes = [x.shape for x in states if isinstance(x, TensorType)]
            if len(sizes) < _HISTORY or len(set(map(len, sizes))) > 1:
                return None
            first_step, step = np.diff(np.array(sizes, np.int64), axis=0)
            if (first_step != step).any():
                return None
            if step.any():
                shapes[position] = sizes[-1], step.tolist()
        return _Growth(shapes) if shapes else None

    def _shape(self, position: int, trips_ahead: int) -> tuple[int, ...]:
        sizes, steps = self.shapes[position]
        return tuple(max(0, x + step * trips_ahead) for x, step in zip(sizes, steps, strict=True))

    def apply(self, carried: Sequence[AbstractValue], trips_ahead: int) -> list[AbstractValue]:
        """Return `carried` with the shapes that it has `trips_ahead` of the last exact state."""
        values = list(carried)
        for position in self.shapes:
            value: Any = values[position]
            type = TensorType(value.type.dtype, self._shape(position, trips_ahead))
            if size_of(type) <= _MAX_ELEMENTS:
                values[position] = AbstractValue(type, memory=value.memory)
        return values

    def fits(self, carried: Sequence[AbstractValue], trips_ahead: int) -> bool:
        return all(
            types.shape_of(carried[position].type) == self._shape(position, trips_ahead)
            for position in self.shapes
        )


def _has_control_flow(interpreter: AbstractInterpreter, body: str) -> bool:
    """Whether the function `body`, or any that it calls, has a branch or a loop."""
    definitions = (control.COND, control.CASE, *LOOPS)
    functions = interpreter.model.reachable(body)
    return any(op.definition in definitions for function in functions for op in function.ops)


def _types_without_names(values: Sequence[AbstractValue]) -> list[types.Type]:
    return [types.erase_dim_names(value.type) for value in values]


def _small_data(values: Sequence[AbstractValue]) -> list[Any]:
    """Return each value's `data`, or None where it is too large to be worth extrapolating."""
    return [x.data if size_of(x.type) <= types.MAX_KNOWN_VALUES else None for x in values]


def _extrapolate(value: AbstractValue, history: Sequence[Any], trips_ahead: int) -> AbstractValue:
    """Return a carried value as it is `trips_ahead` trips after the last of three in `history`.

    A constant is kept, and a counter with a fixed step is advanced. Other elements become unknown.
    """
    if not all(isinstance(data, np.ndarray) for data in history):
        return value
    first, second, third = history
    if np.array_equal(first, second) and np.array_equal(second, third):
        return value
    is_number = third.dtype.kind in "iuf" and first.size == second.size == third.size == 1
    with np.errstate(all="ignore"):
        if is_number and np.isclose(step := third - second, second - first):
            counter = np.asarray(third + step * float(trips_ahead)).astype(third.dtype)
            return AbstractValue.of(counter, value.memory)
    return value.without_elements()


def _list_length(value: AbstractValue) -> int:
    return len(value.data) if isinstance(value.data, TensorList) else 0


def _with_padding(
    interpreter: AbstractInterpreter, value: AbstractValue, size: int
) -> AbstractValue:
    """Return `value` with `size` more bytes of memory, which are logged as one allocation."""
    type = TensorType(np.dtype(np.uint8), (min(size, _MAX_PADDING_BYTES),))
    interpreter.log_allocation(padding := AbstractValue(type, memory=Buffer()))
    return attrs.evolve(value, memory=[value.memory, padding.memory])


def pad_list(interpreter: AbstractInterpreter, value: AbstractValue, length: int) -> AbstractValue:
    """Extend a list to `length` with copies of its last item, for the trips not simulated.

    Any value but a shorter, non-empty list is unchanged.
    """
    if not isinstance(value.data, TensorList) or not 0 < len(value.data) < length:
        return value
    items, missing = value.data.items(), length - len(value.data)
    padded = TensorList(items + items[-1:] * min(missing, MAX_LIST_ITEMS))
    longer = AbstractValue(value.type, padded, value.memory)
    return _with_padding(interpreter, longer, missing * items[-1].nbytes)
