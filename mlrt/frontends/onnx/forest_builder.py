"""Rewrites ONNX's trees, with their seven kinds of test, as a `Forest`, which has only `x <= t`.

An order comparison becomes that by moving its threshold one float down, or by swapping its
branches. A test for membership in a set becomes a binary search of the set. Every step is a
whole-array operation, since a model can have millions of nodes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlrt_ops.core import forests
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.forests import INDEX, Forest
from mlrt_ops.core.types import RuleError


class Mode(enum.IntEnum):
    """A node's test, as TreeEnsemble numbers them. In the older operators, leaves are nodes."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


class Branches(NamedTuple):
    """The interior nodes of ONNX's trees. A child's number beyond these is a leaf."""

    features: Array
    modes: Array
    values: Array
    children: Array  # A row for each: where to go if its test is true, and if it is false.
    nan_is_true: Array
    member_owners: Array  # For each member of a set: its BRANCH_MEMBER node,
    member_values: Array  # and its value.


class Leaves(NamedTuple):
    """The leaves of ONNX's trees: their number, and the leaf, target and value of each weight."""

    total: int
    owners: Array
    targets: Array
    weights: Array


class _Splits(NamedTuple):
    """Tests of the form `x <= threshold`, in any order."""

    features: Array
    thresholds: Array
    children: Array
    nan_goes_left: Array


def build_forest(
    roots: Array, branches: Branches, leaves: Leaves, describe: Callable[[int], str]
) -> tuple[Forest[Array], int]:
    """Return the forest, and the number of splits that a row is expected to pass in it.

    Children, roots and owners must be in range. `describe(branch)` names a node for an error.
    """
    if (is_bad := (branches.features < 0) | (branches.features >= 2**31)).any():
        bad = int(is_bad.argmax())
        raise RuleError(f"{describe(bad)} reads feature {branches.features[bad]}")
    try:
        levels = forests.levels(branches.children)
    except forests.Cycle as cycle:
        raise RuleError(f"a tree has a cycle, through {describe(cycle.split)}") from None
    splits = _order_comparisons(branches)
    if (branches.modes >= Mode.BRANCH_EQ).any():
        splits, roots = _replace_set_tests(splits, roots, branches, leaves.total)
        levels = forests.levels(splits.children)
    steps = forests.depths(splits.children, leaves.total, levels)[1][roots].sum()

    order = np.concatenate([*levels, np.empty(0, np.intp)])
    numbers = np.arange(len(order) + leaves.total, dtype=INDEX)
    numbers[order] = np.arange(len(order))
    table = np.empty((len(order), 4), INDEX)
    table[:, forests.FEATURE] = splits.features[order]
    table[:, forests.LEFT : forests.RIGHT + 1] = numbers[splits.children[order]]
    table[:, forests.NAN_GOES_LEFT] = splits.nan_goes_left[order]
    by_leaf = np.argsort(leaves.owners, kind="stable")
    starts = np.r_[0, np.cumsum(np.bincount(leaves.owners, minlength=leaves.total))]
    forest = Forest(
        roots=numbers[roots],
        splits=table,
        thresholds=splits.thresholds[order],
        leaf_starts=starts.astype(INDEX),
        targets=leaves.targets[by_leaf].astype(INDEX),
        weights=leaves.weights[by_leaf],
    )
    return forest, round(steps)


def _just_below(values: Array) -> Array:
    """Thresholds `t` for which `x <= t` means `x < value`. No x is at most NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        below = np.nextafter(values, -np.inf, dtype=values.dtype)
    return np.where(values == -np.inf, np.nan, below)


def _order_comparisons(branches: Branches) -> _Splits:
    """A split for each branch. Those for the tests of equality are only placeholders."""
    modes, values, children = branches.modes, branches.values, branches.children
    thresholds = values.copy()
    is_moved = (modes == Mode.BRANCH_LT) | (modes == Mode.BRANCH_GTE)
    thresholds[is_moved] = _just_below(values[is_moved])
    # A comparison with a threshold of NaN is false, and so needs no negation.
    is_negated = ((modes == Mode.BRANCH_GT) | (modes == Mode.BRANCH_GTE)) & ~np.isnan(values)
    if is_negated.any():
        children = np.where(is_negated[:, None], children[:, ::-1], children)
    return _Splits(branches.features, thresholds, children, branches.nan_is_true ^ is_negated)


def _replace_set_tests(
    splits: _Splits, roots: Array, branches: Branches, leaf_count: int
) -> tuple[_Splits, Array]:
    """Replace the tests of equality and membership with searches. Returns the new roots too."""
    count, is_set = len(branches.modes), branches.modes >= Mode.BRANCH_EQ
    is_negated = branches.modes == Mode.BRANCH_NEQ  # NaN differs from everything.
    children = np.where(is_negated[:, None], branches.children[:, ::-1], branches.children)
    head, otherwise = _merge_chains(is_set, branches.features, children, roots)
    heads = np.flatnonzero(is_set & (head == np.arange(count)))
    set_of = np.searchsorted(heads, head)  # It is meaningful only where `is_set`.
    singles = np.flatnonzero(is_set & (branches.modes != Mode.BRANCH_MEMBER))
    owners, bounds = _set_bounds(
        set_of[np.r_[singles, branches.member_owners]],
        np.r_[branches.values[singles], branches.member_values],
        len(heads),
        np.unique(set_of[is_set & branches.nan_is_true & ~is_negated]),
    )

    # The new order is the other splits, then the bounds, then the leaves.
    kept = np.flatnonzero(~is_set)
    starts = np.searchsorted(owners, np.arange(len(heads) + 1))
    numbers = np.arange(count + leaf_count) + (len(kept) + len(bounds) - count)
    numbers[kept] = np.arange(len(kept))
    numbers[heads] = len(kept) + (starts[:-1] + starts[1:]) // 2
    outcomes = numbers[np.stack([otherwise[heads], children[heads, 0]], 1)]
    searches = _search_trees(starts, outcomes, first_number=len(kept))
    replaced = _Splits(
        features=np.r_[splits.features[kept], splits.features[heads[owners]]],
        thresholds=np.r_[splits.thresholds[kept], bounds],
        children=np.concatenate([numbers[splits.children[kept]], searches]),
        nan_goes_left=np.r_[splits.nan_goes_left[kept], np.zeros(len(bounds), bool)],
    )
    return replaced, numbers[roots]


def _merge_chains(
    is_set: Array, features: Array, children: Array, roots: Array
) -> tuple[Array, Array]:
    """Find the chains `if x == a or x == b or ...`, which is how exporters write a set.

    Returns the first test of each branch's chain; and, for those, where to go if all are false.
    """
    count = len(is_set)
    uses = np.bincount(np.r_[children.ravel(), roots], minlength=count)
    links = np.flatnonzero(is_set & (children[:, 1] < count))
    after = children[links, 1]
    is_chained = (
        is_set[after]
        & (uses[after] == 1)
        & (features[after] == features[links])
        & (children[after, 0] == children[links, 0])
    )
    head = np.arange(count)
    head[after[is_chained]] = links[is_chained]
    while not np.array_equal(head, further := head[head]):
        head = further
    is_last = is_set.copy()
    is_last[links[is_chained]] = False
    otherwise = children[:, 1].copy()
    otherwise[head[is_last]] = children[is_last, 1]
    return head, otherwise


def _set_bounds(sets: Array, members: Array, count: int, with_nan: Array) -> tuple[Array, Array]:
    """Ascending bounds for each set, such that its members exceed an odd number of them.

    Returns each bound's set, and its value. NaN exceeds every bound, and every number exceeds NaN.
    """
    empty = np.flatnonzero(np.bincount(sets, minlength=count) == 0)
    sets, members = np.r_[sets, empty], np.r_[members, np.full(len(empty), np.nan, members.dtype)]
    order = np.lexsort((members, ~np.isnan(members), sets))
    sets, members = sets[order], members[order]
    is_new = np.r_[True, (sets[1:] != sets[:-1]) | (members[1:] != members[:-1])]
    sets, members = sets[is_new], members[is_new]
    owners = np.r_[np.repeat(sets, 2), with_nan]
    pairs = np.stack([_just_below(members), members], 1).ravel()
    bounds = np.r_[pairs, np.full(len(with_nan), np.inf, members.dtype)]
    order = np.argsort(owners, kind="stable")
    return owners[order], bounds[order]


def _search_trees(starts: Array, outcomes: Array, first_number: int) -> Array:
    """The children of the bounds, as a balanced search tree for each set, rooted at its middle.

    A search ends at `outcomes[set, n % 2]`, if its value exceeds `n` of the set's bounds.
    """
    children = np.empty((starts[-1], 2), np.int64)
    sets, low, high = np.arange(len(outcomes)), starts[:-1], starts[1:]
    while len(sets):
        middle = (low + high) // 2
        sets = np.stack([sets, sets], 1)
        low, high = np.stack([low, middle + 1], 1), np.stack([middle, high], 1)
        goes_on = low < high
        outcome = outcomes[sets, (low - starts[sets]) % 2]
        children[middle] = np.where(goes_on, first_number + (low + high) // 2, outcome)
        sets, low, high = sets[goes_on], low[goes_on], high[goes_on]
    return children
