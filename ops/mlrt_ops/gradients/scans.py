"""VJP rules of scans. The VJP of a scan is a linear recurrence that runs in reverse."""

from __future__ import annotations

import functools
from typing import Any

from mlrt_ops.core.gradient_rule import Term, VJPRule, rt, xp
from mlrt_ops.gradients.combinators import from_partials, holomorphic
from mlrt_ops.gradients.elementwise import UFUNCS
from mlrt_ops.gradients.reduction import Axes
from mlrt_ops.gradients.term_helpers import pad_or_crop, static_axes, zeros_like


def _flip(x: Term, axis: int) -> Term:
    return x.slice_axis(axis, step=-1)


def _shift_right(x: Term, axis: int) -> Term:
    """Move each element one position later, with a zero in front."""
    return x.pad_axis(axis, 1, 0).slice_axis(axis, stop=x.shape[axis])


def _reverse_recurrence(factors: Term, g: Term, axis: int) -> Term:
    """Solve `total[t] = g[t] + factors[t + 1] * total[t + 1]`."""
    shifted = _shift_right(_flip(factors, axis), axis)
    return _flip(rt.recur(shifted, _flip(g, axis), axis=axis), axis)


def _recur(position: int, g: Term, y: Term, factors: Term, addends: Term, axis: int) -> Term:
    """The rule of `y[t] = factors[t] * y[t - 1] + addends[t]`."""
    total = _reverse_recurrence(factors, g, axis)
    return total if position == 1 else total * _shift_right(y, axis)


def _accumulate(g: Term, y: Term, x: Term, axis: Axes, ufunc: str) -> Term | None:
    """The partial of `y[t] = ufunc(y[t - 1], x[t])`, where `y[0] = x[0]`."""
    (scan_axis,) = static_axes(axis, x.rank)
    if ufunc == "add":
        return _flip(xp.cumsum(_flip(g, scan_axis), axis=[scan_axis]), scan_axis)
    rule = UFUNCS[ufunc]
    # The result and the operands of all the steps with t >= 1, as one elementwise op.
    slices = (
        y.slice_axis(scan_axis, start=1),
        y.slice_axis(scan_axis, stop=-1),
        y.coerce(x).slice_axis(scan_axis, start=1),
    )
    shape = [*x.shape[:scan_axis], *slices[0].shape[scan_axis:]]
    # Reshaping tells type inference that the three have the same sizes.
    result, previous, item = (term.reshape(shape) for term in slices)

    def step_derivatives(position: int, at_first_step: int) -> Term:
        """The derivative of each `y[t]` by `y[t - 1]` (position 0) or by `x[t]` (position 1)."""
        later_steps: Any = None
        if callable(rule):
            later_steps = rule(position, zeros_like(result) + 1, result, previous, item)
        if later_steps is None:
            later_steps = zeros_like(result)
        before = [1 if index == scan_axis else 0 for index in range(x.rank)]
        all_steps = xp.pad(later_steps, at_first_step, before=before, after=[0] * x.rank)
        return pad_or_crop(all_steps, scan_axis, x.shape[scan_axis])  # The axis may be empty.

    total = _reverse_recurrence(step_derivatives(0, at_first_step=0), g, scan_axis)
    return total * step_derivatives(1, at_first_step=1)


def scan(ufunc: str) -> VJPRule:
    """The rule of a scan whose ufunc is fixed, such as `cumsum`."""
    return from_partials(functools.partial(_accumulate, ufunc=ufunc))


ACCUMULATE = from_partials(_accumulate)
RECUR = holomorphic(_recur)
