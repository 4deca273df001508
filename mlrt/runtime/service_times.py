"""Predicts the worker time of a call in microseconds, for a runtime that sheds load.

The cost model is too slow to ask for each call. Here the kernels' work rules are added up once, to
a polynomial in the inputs' named sizes. Measured calls then give a correction factor for each class
of input sizes, which covers the machine's speed and whatever the polynomial cannot see.

Where the polynomial has to guess, it guesses low: a call that is wrongly admitted gets measured,
but one that is wrongly shed does not.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrt.ir import control
from mlrt.ir.graph import Op
from mlrt.passes.nominal_costs import evaluate, work_ps_of
from mlrt.runtime.entry import Entry
from mlrt_ops.core import dims
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TensorType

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
        work_ps = evaluate(self._work_ps, sizes)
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


def _work_of(entry: Entry) -> tuple[Dim, int]:
    """Return the picoseconds of a call, and of its longest user's kernel that needs a worker.

    A loop counts as one trip, and a branch as its cheapest arm.
    """
    totals: dict[str, Dim] = {}
    longest = 0
    for function in entry.module.bottom_up([entry.name]):
        total: Dim = 0
        for op in function.ops:
            if not isinstance(kernel := op.definition, Kernel):
                total += _callee_ps(op, totals)
            elif kernel.effects.waits_on is not None:
                continue
            elif op.fixed_cost or kernel.cost is not None:
                total += op.cost * 1000
                longest = longest if kernel.builtin else max(longest, op.cost * 1000)
            else:
                total += _kernel_ps(op, kernel)
        totals[function.name] = total
    return totals[entry.name], longest


def _callee_ps(op: Op, totals: dict[str, Dim]) -> Dim:
    """Return the work of a control op: that of its cheapest arm, or else of its largest callee."""
    choose = min if op.definition in (control.COND, control.CASE) else max
    works = [totals.get(name, 0) for name in op.callees()]
    return choose(works or [0], key=lambda work: evaluate(work, {}))


def _kernel_ps(op: Op, kernel: Kernel) -> Dim:
    """Return what the kernel's work rule gives, with 1 for each size that has no name."""
    known = [
        TensorType(x.dtype, tuple(1 if dim is dims.UNKNOWN else dim for dim in x.shape))
        for x in (*op.operand_types, op.results[0].type)
        if isinstance(x, TensorType)
    ]
    work = work_ps_of(op, kernel, known[:-1], known[-1]) if len(known) > len(op.operands) else 0
    return 0 if work is dims.UNKNOWN else work
