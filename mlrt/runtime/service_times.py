"""Predicts the worker time of a call in microseconds, for a runtime that sheds load.

The cost model is too slow to ask for each call. Here the kernels' work rules are added up once, to
a polynomial in the inputs' named sizes. Measured calls then give a correction factor for each class
of input sizes, which covers the machine's speed and whatever the polynomial cannot see.
A call of a batched function costs less in company, so its class also says how much company it had.

Where a prediction has to guess, it guesses low: a call that is wrongly admitted gets measured, but
one that is wrongly shed does not.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlrt.errors import ProgramError
from mlrt.ir import control, dim_labels
from mlrt.ir.graph import Function, Module, Op
from mlrt.passes.tie_dims import tied_function
from mlrt.plan.fusion_groups import declared_work_ps
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dims
from mlrt_ops.core.dims import Monomial
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

# Each monomial's coefficient. A `Dim` cannot have so many terms.
_Polynomial: TypeAlias = Counter[Monomial]

_MAX_QUICK_OPS = 64  # Adding up their work takes about 40 µs for each.
_SAMPLES = 7  # A median of these ignores a call that had to compile, or met a busy host.
_CLASSES_PER_OCTAVE = 4  # Inputs in one class differ in size by under a fifth.
_MIN_PS = 1_000_000  # So that a factor can correct the polynomial of any program.
# The guess for each doubling of a call's company: a whole burst costs little more than one call.
_SHARE_IN_MORE_COMPANY = 1 / 4
# A factor is stale after this long without a sample, or after so many times the cost of taking one.
_STALE_S, _STALE_COSTS = 1.0, 20


class _Class(NamedTuple):
    """Identifies calls that are expected to cost about the same."""

    size: int  # The sum of the inputs' `_size_class`.
    company: int  # The bit length of the number of calls that it might be batched with.


class _Correction:
    """What has been measured of one class of calls.

    Attributes:
        factor: The ratio of measured to nominal time. It is a guess until `is_measured`.
        shed_since: When one was first shed after the last measurement.
        kernel_times: The seconds that each user's kernel last took, or else its declared cost.
    """

    def __init__(self, nominal_s: float, kernel_times: dict[str, float]) -> None:
        self.nominal_s, self.kernel_times = nominal_s, kernel_times
        self.is_measured, self.sampled_at, self.shed_since = False, -math.inf, math.inf
        self.restart(1.0)

    def restart(self, factor: float, discount: float = 1) -> None:
        """Forget the samples, so that the next one replaces `factor` if it is lower.

        `discount` applies only until then.
        """
        self.factor, self.samples = factor * discount, deque([factor], _SAMPLES)


class ServiceTime(NamedTuple):
    """The prediction for one call. It follows later measurements of similar calls."""

    nominal_s: float
    correction: _Correction

    @property
    def seconds(self) -> float:
        return self.nominal_s * self.correction.factor

    def is_stale(self, now: float, timeout: float = math.inf) -> bool:
        """Whether no similar call has been measured for a long time, or ever."""
        return now - self.correction.sampled_at > self._stale_after_s(timeout)

    def has_long_been_shed(self, now: float, timeout: float) -> bool:
        return now - self.correction.shed_since > self._stale_after_s(timeout)

    def note_shed(self, now: float) -> None:
        self.correction.shed_since = min(self.correction.shed_since, now)

    def retest(self, now: float) -> None:
        """Let the next measurement replace the earlier ones, if it is lower."""
        correction = self.correction
        correction.restart(correction.factor)
        correction.sampled_at, correction.shed_since = now, math.inf

    def record(self, service_s: float, now: float) -> None:
        correction = self.correction
        correction.samples.append(service_s / self.nominal_s)
        correction.factor = statistics.median_low(correction.samples)
        correction.is_measured, correction.sampled_at, correction.shed_since = True, now, math.inf

    def _stale_after_s(self, timeout: float) -> float:
        return max(_STALE_S, _STALE_COSTS * min(self.seconds, timeout))


class Work(NamedTuple):
    """What the kernels' work rules say of a call.

    Attributes:
        kernel_times: The seconds of each user's kernel that needs a worker.
    """

    picoseconds: _Polynomial
    kernel_times: dict[str, float]
    has_batches: bool


UNKNOWN_WORK = Work(Counter(), {}, False)
_works: weakref.WeakKeyDictionary[Function, Work] = weakref.WeakKeyDictionary()


def work_of(entry: Entry) -> Work:
    """Return the work of a call. For a large model, the first time takes a part of a second."""
    function = entry.module.functions[entry.name]
    return _works.get(function) or _works.setdefault(function, _sum_work(entry))


def is_work_at_hand(entry: Entry) -> bool:
    """Whether `work_of` is quick enough for an event loop's thread."""
    module = entry.module
    if module.functions[entry.name] in _works:
        return True
    return sum(len(function.ops) for function in module.bottom_up([entry.name])) <= _MAX_QUICK_OPS


class ServiceTimes:
    """Predicts the calls of one exported function. The caller provides the locking."""

    def __init__(self, entry: Entry, work: Work | None = None) -> None:
        self._work_ps, self._declared_kernel_times, self._is_batched = work or work_of(entry)
        # For each size that an input names: that input's position, and the axis.
        self._size_sources = {
            dim.name: (position, axis)
            for position, port in enumerate(entry.signature.params)
            if isinstance(port.type, TensorType)
            for axis, dim in enumerate(port.type.shape)
            if isinstance(dim, dims.Sym) and dim.name is not None
        }
        self._corrections: dict[_Class, _Correction] = {}  # Classes are logarithms, and so few.

    def predict(self, arguments: Sequence[Any], others: int = 0) -> ServiceTime:
        """Predict a call that may share a batch with so many `others`, if the function batches."""
        sizes = {
            name: arguments[position].shape[axis]
            for name, (position, axis) in self._size_sources.items()
            if isinstance(arguments[position], np.ndarray)  # It may be a future.
        }
        work_ps = sum(
            factor * math.prod(sizes.get(name, 1) for name in monomial)
            for monomial, factor in self._work_ps.items()
        )
        nominal_s = max(work_ps, _MIN_PS) * 1e-12
        key = _Class(sum(map(_size_class, arguments)), others.bit_length() * self._is_batched)
        if (correction := self._corrections.get(key)) is None:
            correction = _Correction(nominal_s, self._declared_kernel_times.copy())
            self._corrections[key] = correction
        if not correction.is_measured:
            correction.restart(*self._guess(key, nominal_s))
        return ServiceTime(nominal_s, correction)

    def _guess(self, key: _Class, nominal_s: float) -> tuple[float, float]:
        """Return a factor and a discount for a class, from the nearest that has been measured."""
        nearest = min(
            (other for other, correction in self._corrections.items() if correction.is_measured),
            key=lambda other: (abs(other.size - key.size), abs(other.company - key.company)),
            default=None,
        )
        if nearest is None:
            return 1, _SHARE_IN_MORE_COMPANY**key.company
        known = self._corrections[nearest]
        factor = known.factor
        if key.size < nearest.size:
            # The work that the polynomial missed there may well shrink with the inputs.
            size_ratio: float = 2 ** ((key.size - nearest.size) / _CLASSES_PER_OCTAVE)
            factor = min(factor, max(1, factor * known.nominal_s * size_ratio / nominal_s))
        return factor, _SHARE_IN_MORE_COMPANY ** max(0, key.company - nearest.company)


def _size_class(argument: Any) -> int:
    """Return a logarithm of the size of an input. An integer alone may be a count of trips."""
    if isinstance(argument, np.ndarray | np.generic):
        is_count = argument.size == 1 and argument.dtype.kind in "iub"
        size = abs(argument.item()) if is_count else argument.size
    else:
        size = len(argument) if isinstance(argument, list) else 0
    return round(math.log2(1 + size) * _CLASSES_PER_OCTAVE)


def _sum_work(entry: Entry) -> Work:
    """A loop counts as one trip, and a branch as its cheapest arm."""
    totals: dict[str, _Polynomial] = {}
    kernel_times, is_batched = {}, False
    for function in entry.module.bottom_up([entry.name]):
        total: _Polynomial = Counter()
        for op in _ops_with_tied_sizes(entry.module, function):
            if not isinstance(kernel := op.definition, Kernel):
                is_batched |= kernel is control.BATCH
                choose = min if kernel in (control.COND, control.CASE) else max
                works = [totals.get(name, Counter()) for name in op.callees()]
                total.update(choose(works or [Counter()], key=lambda work: work.total()))
            elif not op.fixed_cost and kernel.cost is None:
                total.update(dict(dims.terms_of(declared_work_ps(op))))
            elif kernel.effects.waits_on is None:
                total[()] += op.cost * 1000
                if not kernel.builtin:
                    kernel_times[kernel.name] = op.cost * 1e-9
        totals[function.name] = total
    return Work(totals[entry.name], kernel_times, is_batched)


def _ops_with_tied_sizes(module: Module, function: Function) -> Sequence[Op]:
    """Assume that sizes with one label are equal. Otherwise few sizes follow from the inputs'."""
    if dim_labels.has_repeats(function.signature):
        with contextlib.suppress(ProgramError):  # They cannot be, and the guess stays low.
            return tied_function(module, function.name).ops
    return function.ops
