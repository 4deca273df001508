"""Fits the rates of `mlrt.costmodel.native_rates` to the measured times of native commands.

It minimises relative errors by Gauss-Newton steps on the rates' logarithms, which keeps them
positive. Each rate is drawn weakly to its usual value, which decides where the times cannot.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrt.costmodel import native_rates
from mlrt.costmodel.native_features import CommandFeatures
from mlrt_ops.core.dtypes import Array

_STEPS = 25
_MAX_STEP = 0.5  # In a rate's logarithm.
_PRIOR_WEIGHT = 0.01  # As much as one time that is 10% off, for a rate that is e times off.
_OUTLIER = 0.1  # Larger relative errors count linearly, so that a disturbed time does little harm.
_MAX_OVERLAP = 6


class Timing(NamedTuple):
    """The measured time of some commands, and of some other events."""

    ns: float
    weight: float
    commands: Sequence[tuple[CommandFeatures, float]]  # Each with how often it ran.
    footprint: float
    others: Mapping[str, float]
    known_ns: float = 0  # The part of `ns` that needs no explaining.


class _Columns(dict[str, int]):
    """Numbers the rates in order of first use."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))

    def matrix(self, rows: Sequence[Mapping[str, float]]) -> Array:
        matrix = np.zeros((len(rows), len(self)))
        for row, counts in zip(matrix, rows, strict=True):
            row[[self[name] for name in counts]] = list(counts.values())
        return matrix


def fit(timings: Sequence[Timing]) -> dict[str, float]:
    """Return the rates of all the events in `timings`."""
    runs = [(i, x, n, t.footprint) for i, t in enumerate(timings) for x, n in t.commands]
    event_counts = [x.counts.events for _, x, _, _ in runs]
    byte_counts = [native_rates.transfer_counts(x, footprint) for _, x, _, footprint in runs]
    other_counts = [timing.others for timing in timings]
    columns = _Columns()
    for counts in (*event_counts, *byte_counts, *other_counts):
        for name in counts:
            columns[name]
    factors, overlaps = (
        np.array([columns[f"{x.transfer_family}.{name}"] for _, x, _, _ in runs], int)
        for name in ("transfers", "overlap")
    )
    events, transfers = columns.matrix(event_counts), columns.matrix(byte_counts)
    others = columns.matrix(other_counts)
    owners, each = np.array([run[0] for run in runs], int), np.arange(len(runs))
    repeats, known = np.array([run[2] for run in runs]), [timing.known_ns for timing in timings]

    def model(rates: Array) -> tuple[Array, Array]:
        compute, moved = events @ rates + 1e-3, (transfers @ rates + 1e-3) * rates[factors]
        overlap = np.minimum(rates[overlaps], _MAX_OVERLAP)
        ns = native_rates.overlapped(compute, moved, overlap)
        by_compute, by_transfer = (compute / ns) ** overlap, (moved / ns) ** overlap
        slopes = events * by_compute[:, None] + transfers * (by_transfer * rates[factors])[:, None]
        slopes *= rates
        slopes[each, factors] = by_transfer * moved
        slopes[each, overlaps] = (
            native_rates.overlapped(compute, moved, overlap * 1.01) - ns
        ) * 100
        jacobian, totals = others * rates, others @ rates + known
        np.add.at(jacobian, owners, slopes * repeats[:, None])
        np.add.at(totals, owners, ns * repeats)
        return totals, jacobian

    usual = np.array([native_rates.usual_rate(name) for name in columns])
    rates = _minimise(model, usual, timings)
    rates[overlaps] = np.minimum(rates[overlaps], _MAX_OVERLAP)
    return {name: float(f"{rate:.4g}") for name, rate in sorted(zip(columns, rates, strict=True))}


def _minimise(
    model: Callable[[Array], tuple[Array, Array]], usual: Array, timings: Sequence[Timing]
) -> Any:
    """Return the best rates. `model` gives the times, and their slopes in the rates' logarithms."""
    measured = np.log([max(1, timing.ns) for timing in timings])
    weights, offsets = np.array([timing.weight for timing in timings]), np.zeros(len(usual))
    for _ in range(_STEPS):
        predicted, jacobian = model(usual * np.exp(offsets))
        errors, jacobian = np.log(predicted) - measured, jacobian / predicted[:, None]
        weighted = jacobian.T * (weights * _OUTLIER / np.maximum(np.abs(errors), _OUTLIER))
        # The second part of the diagonal damps the step.
        curvature = weighted @ jacobian + 2 * _PRIOR_WEIGHT * np.eye(len(usual))
        step = np.linalg.solve(curvature, weighted @ errors + _PRIOR_WEIGHT * offsets)
        offsets -= step.clip(-_MAX_STEP, _MAX_STEP)
    return usual * np.exp(offsets)
