"""Divides the rows of a batch into groups, each of which runs at the length of its longest row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlrt_ops.core.dtypes import Array

MIN_LENGTH = 4  # Each shorter length would need a template of its own.


class Group(NamedTuple):
    """Rows that run together. Positions that it does not need fill up a shorter one."""

    rows: Array
    positions: Array  # For each row, in order.


class Costs(NamedTuple):
    """A group takes `group_ns`, and `row_ns(length)` for each row."""

    row_ns: Callable[[int], float]
    group_ns: float

    def of(self, groups: Sequence[Group]) -> float:
        shapes = (group.positions.shape for group in groups)
        return sum(self.group_ns + rows * self.row_ns(length) for rows, length in shapes)


def form_groups(needed: Array, costs: Costs, shares_positions: bool) -> list[Group]:
    """Return cheap groups, given which positions each row needs.

    With `shares_positions`, all the rows of a group have the same positions.
    """
    groups = []
    for rows in _by_length(needed.sum(1).clip(MIN_LENGTH), costs):
        if shares_positions:
            union = np.broadcast_to(needed[rows].any(0), needed[rows].shape)
            apart = [_group(row, needed[row]) for row in rows[:, None]]
            groups += min([_group(rows, union)], apart, key=costs.of)
        else:
            groups.append(_group(rows, needed[rows]))
    return groups


def _group(rows: Array, needed: Array) -> Group:
    length = max(MIN_LENGTH, needed.sum(1).max())
    return Group(rows, np.sort(np.argsort(~needed, axis=1, kind="stable")[:, :length], axis=1))


def _by_length(counts: Array, costs: Costs) -> list[Array]:
    """Return the cheapest division of the rows, by dynamic programming over their lengths."""
    lengths, rows_of_length = np.unique(counts, return_counts=True)
    ends = np.concatenate([[0], rows_of_length.cumsum()])
    # For the rows of the first few lengths: their least cost, and where their last group starts.
    least, starts = np.zeros(len(ends)), [0]
    for last, length in enumerate(lengths.tolist(), 1):
        options = least[:last] + (ends[last] - ends[:last]) * float(costs.row_ns(length))
        starts.append(int(options.argmin()))
        least[last] = options.min() + costs.group_ns
    order, division, last = np.argsort(counts, kind="stable"), [], len(lengths)
    while last:
        division.append(order[ends[starts[last]] : ends[last]])
        last = starts[last]
    return division
