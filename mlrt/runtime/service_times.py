"""Predicts the worker time of a call in microseconds, for a runtime that sheds load.

The cost model is too slow to ask for each call. Here the kernels' work rules are added up once, to
a polynomial in the inputs' named sizes. Measured calls then give a correction factor for each class
of input sizes, which covers the machine's speed and whatever the polynomial cannot see.

Where the polynomial has to guess, it guesses low: a call that is wrongly admitted gets measured,
but one that is wrongly shed does not.
"""

from __future__ import annotations

import contextlib
import math
import statistics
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
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dims import Monomial
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

# Each monomial's coefficient. A `Dim` cannot have so many terms.
_Polynomial: TypeAlias = Counter[Monomial]

_SAMPLES = 7  # A median of these ignores a call that had to compile, or met a busy host.
_CLASSES_PER_OCTAVE = 4  # Inputs in one class differ in size by under a fifth.
_MIN_PS = 1_000_000  # So that a factor can correct the polynomial of any program.
# A factor is stale after this long without a sample, or after so many times the call's own cost.
_STALE_S, _STALE_COSTS = 1.0, 20


class _Correction:
    """The ratio of measured to nominal time, for one class of input sizes."""

    __slots__ = ("factor", "samples", "sampled_at")

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.samples = deque([factor], _SAMPLES)
        self.sampled_at = -math.inf


class ServiceTime(NamedTuple):
    """The prediction for one call. It follows later measurements of similar calls."""

    owner: ServiceTimes
    nominal_s: float
    correction: _Correction

    @property
    def seconds(self) -> float:
        return self.nominal_s * self.correction.factor

    def is_stale(self, now: float) -> bool:
        """Whether no similar call has been measured for a long time, or ever."""
        return now - self.correction.sampled_at > max(_STALE_S, _STALE_COSTS * self.seconds)

    def retest(self, now: float) -> None:
        """Let the next measurement replace the earlier ones, if it is lower."""
        correction = self.correction
        correction.samples, correction.sampled_at = deque([correction.factor], _SAMPLES), now

    def record(self, service_s: float, now: float) -> None:
        correction = self.correction
        correction.samples.append(service_s / self.nominal_s)
        correction.factor = self.owner.last_factor = statistics.median_low(correction.samples)
        correction.sampled_at = now


class ServiceTimes:
    """Predicts the calls of one exported function. The caller provides the locking.

    Attributes:
        last_factor: That of the class that was measured last. A new class starts from it.
    """

    def __init__(self, entry: Entry) -> None:
        self._work_ps, self._longest_user_kernel_ps = _work_of(entry)
        # For each size that an input names: that input's position, and the axis.
        self._size_sources = {
            dim.name: (position, axis)
            for position, port in enumerate(entry.signature.params)
            if isinstance(port.type, TensorType)
            for axis, dim in enumerate(port.type.shape)
            if isinstance(dim, dims.Sym) and dim.name is not None
        }
        self._corrections: LruCache[_Correction] = LruCache()
        self.last_factor = 1.0

    def predict(self, arguments: Sequence[Any]) -> ServiceTime:
        sizes = {
            name: arguments[position].shape[axis]
            for name, (position, axis) in self._size_sources.items()
            if isinstance(arguments[position], np.ndarray)  # It may be a future.
        }
        work_ps = sum(
            factor * math.prod(sizes.get(name, 1) for name in monomial)
            for monomial, factor in self._work_ps.items()
        )
        key = tuple(map(_size_class, arguments))
        correction = self._corrections.get(key) or self._corrections.put(
            key, _Correction(self.last_factor)
        )
        return ServiceTime(self, max(work_ps, _MIN_PS) * 1e-12, correction)

    def longest_user_kernel_s(self, call: ServiceTime) -> float:
        """Return the time of the call's longest step that cannot give way."""
        return self._longest_user_kernel_ps * 1e-12 * call.correction.factor


def _size_class(argument: Any) -> int:
    """Return a logarithm of the size of an input. An integer alone may be a count of trips."""
    if isinstance(argument, np.ndarray | np.generic):
        is_count = argument.size == 1 and argument.dtype.kind in "iub"
        size = abs(argument.item()) if is_count else argument.size
    else:
        size = len(argument) if isinstance(argument, list) else 0
    return round(math.log2(1 + size) * _CLASSES_PER_OCTAVE)


def _work_of(entry: Entry) -> tuple[_Polynomial, int]:
    """Return the picoseconds of a call, and of its longest user's kernel that needs a worker.

    A loop counts as one trip, and a branch as its cheapest arm.
    """
    totals: dict[str, _Polynomial] = {}
    longest = 0
    for function in entry.module.bottom_up([entry.name]):
        total: _Polynomial = Counter()
        for op in _ops_with_tied_sizes(entry.module, function):
            if not isinstance(kernel := op.definition, Kernel):
                choose = min if kernel in (control.COND, control.CASE) else max
                works = [totals.get(name, Counter()) for name in op.callees()]
                total.update(choose(works or [Counter()], key=lambda work: work.total()))
            elif not op.fixed_cost and kernel.cost is None:
                total.update(dict(dims.terms_of(declared_work_ps(op))))
            elif kernel.effects.waits_on is None:
                total[()] += op.cost * 1000
                longest = longest if kernel.builtin else max(longest, op.cost * 1000)
        totals[function.name] = total
    return totals[entry.name], longest


def _ops_with_tied_sizes(module: Module, function: Function) -> Sequence[Op]:
    """Assume that sizes with one label are equal. Otherwise few sizes follow from the inputs'."""
    if dim_labels.has_repeats(function.signature):
        with contextlib.suppress(ProgramError):  # They cannot be, and the guess stays low.
            return tied_function(module, function.name).ops
    return function.ops
