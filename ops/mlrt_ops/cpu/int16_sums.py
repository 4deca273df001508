"""Splits int8 weights so that their products with uint8 can be summed exactly in int16.

Without VNNI, x86's fastest way to multiply bytes is `pmaddubsw`, whose int16 sums saturate. A
"split_int8_gemm" adds the results of two steps before it widens them, so four weights of a column
share each int16. That is exact if the positive ones add up to at most 128, and so do the negative
ones. Nearly all real weights do. The rest move to *extra steps*, which repeat a position along k.

A panel starts with an `ExtraSteps`. Each of those has an `ExtraStep`, padding up to
`EXTRA_HEADER_BYTES`, and the weights of two steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.cpu.encoding import size_in_bytes
from mlrt_ops.cpu.packing import aligned_zeros

DEPTH = 8  # The elements along k that two steps take.
EXTRA_HEADER_BYTES = 32
_MAX_WEIGHT_SUM = 128  # 255 times this fits an int16.
_SAMPLED_STEPS, _SAMPLED_PANELS = 16, 8


class ExtraSteps(NamedTuple):
    """The addresses between which a panel's extra steps lie."""

    first: int
    stop: int


class ExtraStep(NamedTuple):
    """Where an extra step's elements are in a row of A."""

    run: int  # Always 0, unless the row is a window.
    offset: int  # In the run.


class Excess(NamedTuple):
    """Weights that have been taken out of their panels. Each array has an entry an extra step."""

    panel: Array
    position: Array  # Along k, in units of `DEPTH`.
    weights: Array


class _PanelsWithExtraSteps(np.ndarray[Any, Any]):
    """Panels that keep alive the memory that their headers point to."""

    extra_steps: Array


def _overflows(steps: Array) -> Array:
    """Whether each pair of steps has a sum that might not fit. They are int8, (..., 2, bytes)."""
    positive = np.maximum(steps, 0)
    largest = np.zeros(steps.shape[:-2], np.uint16)
    for magnitudes in (positive, positive - steps):
        pairs = magnitudes.view(np.uint16)
        sums = (pairs & 0xFF) + (pairs >> 8)
        largest = np.maximum(largest, (sums[..., 0, :] + sums[..., 1, :]).max(-1))
    return largest > _MAX_WEIGHT_SUM


def _take_excess(steps: Array) -> Array:
    """Zeroes the weights that do not fit in `steps`, (count, 2, bytes), and returns them."""
    excess, totals = np.zeros_like(steps), np.zeros((2, len(steps), steps.shape[2] // 2), np.int16)
    for member in (np.s_[:, step, first::2] for step in (0, 1) for first in (0, 1)):
        weights = steps[member].astype(np.int16)
        magnitudes = np.maximum([weights, -weights], 0)
        fits = (totals + magnitudes <= _MAX_WEIGHT_SUM).all(0)
        totals += magnitudes * fits
        excess[member] = steps[member] * ~fits
    steps -= excess
    return excess


def split(steps: Array, first_panel: int) -> list[Excess]:
    """Takes what does not fit out of `steps`, which is int8, (panels, pairs of steps, 2, bytes)."""
    panel, position = np.nonzero(_overflows(steps))
    if not len(panel):
        return []
    kept = steps[panel, position]
    parts = [Excess(panel + first_panel, position, _take_excess(kept))]
    steps[panel, position] = kept
    while (again := _overflows(parts[-1].weights)).any():
        last = parts[-1]
        kept = last.weights[again]
        parts.append(Excess(last.panel[again], last.position[again], _take_excess(kept)))
        last.weights[again] = kept
    return parts


def with_extra_steps(panels: Array, parts: list[Excess], run_length: int) -> Array:
    """Lays out the extra steps, and points the headers of `panels`, rows of bytes, to them."""
    if not parts:
        return panels
    counts = np.bincount(np.concatenate([part.panel for part in parts]), minlength=len(panels))
    step_bytes = EXTRA_HEADER_BYTES + parts[0].weights[0].size
    extra = aligned_zeros((int(counts.sum()), step_bytes), np.dtype(np.int8))
    ends = np.cumsum(counts)
    free = ends - counts  # The next of each panel's entries.
    headers = panels[:, : size_in_bytes(ExtraSteps)].view(np.int64)
    headers[...] = extra.ctypes.data + np.stack([free, ends], 1) * step_bytes
    for panel, position, weights in parts:  # Each is sorted by panel.
        entries = free[panel] + np.arange(len(panel)) - np.searchsorted(panel, panel)
        places = np.stack(np.divmod(position * DEPTH, run_length), 1)
        extra[:, : size_in_bytes(ExtraStep)].view(np.int64)[entries] = places
        extra[entries, EXTRA_HEADER_BYTES:] = weights.reshape(len(weights), -1)
        free += np.bincount(panel, minlength=len(panels))
    result = _PanelsWithExtraSteps(panels.shape, panels.dtype, panels.data)
    result.extra_steps = extra
    return result


def overflowing_share(weights: Array, panel_width: int) -> float:
    """Estimates the share of steps that need extra ones, for bytes that are (columns, k...)."""

    def sample(size: int, length: int, count: int) -> Array:
        starts: Array = np.arange(count) * max(1, size // length) // count * length
        return (starts[:, None] + np.arange(length)).clip(max=size - 1).ravel()

    columns = sample(weights.shape[0], panel_width, _SAMPLED_PANELS)
    positions = np.unravel_index(sample(weights[0].size, DEPTH, _SAMPLED_STEPS), weights.shape[1:])
    chosen = weights[columns[:, None], *positions]
    if chosen.dtype == np.uint8:
        chosen = (chosen ^ 0x80).view(np.int8)
    steps = chosen.reshape(_SAMPLED_PANELS, panel_width, -1, 2, 4).transpose(0, 2, 3, 1, 4)
    return float(_overflows(steps.reshape(-1, 2, 4 * panel_width)).mean())
