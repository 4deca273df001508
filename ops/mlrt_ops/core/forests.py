"""`Forest`, the arrays that describe an ensemble of decision trees, and their analysis."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

MAX_DEPTH = 20_000  # Analysis takes a step in Python for each level.
INDEX = np.dtype(np.uint32)  # No index can then be negative.
FEATURE, LEFT, RIGHT, NAN_GOES_LEFT = range(4)  # The columns of `Forest.splits`.

Combine: TypeAlias = Literal["sum", "min", "max"]
Tensor = TypeVar("Tensor")


class Forest(NamedTuple, Generic[Tensor]):
    """Decision trees, whose leaves each add weights to some of the targets.

    Nodes are numbered with the splits first, and then the leaves. A split's children have higher
    numbers than it has, so there is no cycle. Several splits may share a child.
    """

    roots: Tensor  # A node for each tree.
    splits: Tensor  # A row for each: FEATURE, LEFT, RIGHT and NAN_GOES_LEFT.
    thresholds: Tensor  # A feature that is at most its split's threshold goes left.
    leaf_starts: Tensor  # Where each leaf's entries start in the next two, and then their end.
    targets: Tensor
    weights: Tensor


class Cycle(RuleError):
    """Some splits lead back to themselves. `split` is one of them."""

    def __init__(self, split: int) -> None:
        super().__init__(f"split {split} is on a cycle")
        self.split = split


def check(forest: Forest[Array], target_count: int) -> None:
    """Raise `RuleError` unless every index in `forest` is in range, and every child comes later."""
    roots, splits, _, starts, targets, _ = forest
    node_count = len(splits) + len(starts) - 1
    children = splits[:, LEFT : RIGHT + 1]
    if (roots >= node_count).any() or (children >= node_count).any():
        raise RuleError(f"a tree refers to a node beyond the {node_count} that exist")
    if (children <= np.arange(len(splits), dtype=INDEX)[:, None]).any():
        raise RuleError("a split's child does not come after it, so a tree may have a cycle")
    if starts[0] or starts[-1] != len(targets) or (starts[1:] < starts[:-1]).any():
        raise RuleError(f"the leaves' starts must ascend from 0 to {len(targets)}")
    if (targets >= target_count).any():
        raise RuleError(f"a leaf has a weight for a target beyond the {target_count} that exist")


def levels(children: Array) -> list[Array]:
    """Sort splits topologically: each level has the splits whose parents are all in earlier ones.

    `children` has a row for each split, and numbers beyond the splits are leaves. Neighbours in a
    level have neighbouring parents. Raises `Cycle`, or `RuleError` beyond `MAX_DEPTH`.
    """
    count = len(children)
    parents_left = np.bincount(children[children < count], minlength=count)
    last_edge = np.empty(count, np.intp)
    result: list[Array] = []
    level = np.flatnonzero(parents_left == 0)
    while len(level):
        if len(result) == MAX_DEPTH:
            raise RuleError(f"a tree is over {MAX_DEPTH:,} splits deep")
        result.append(level)
        below = children[level].ravel()
        below = below[below < count]
        np.subtract.at(parents_left, below, 1)
        below = below[parents_left[below] == 0]
        last_edge[below] = edges = np.arange(len(below))  # A shared child is listed only once.
        level = below[last_edge[below] == edges]
    if parents_left.any():
        raise Cycle(_split_on_cycle(children, np.flatnonzero(parents_left)))
    return result


def _split_on_cycle(children: Array, unsorted: Array) -> int:
    """Each of the `unsorted` splits has a parent among them, so going up long enough must cycle."""
    parent = np.zeros(len(children) + 1, np.intp)
    parent[np.minimum(children[unsorted], len(children))] = unsorted[:, None]
    for _ in range(len(unsorted).bit_length()):
        parent = parent[parent]
    return int(parent[unsorted[0]])


def depths(children: Array, leaf_count: int, by_level: list[Array]) -> tuple[Array, Array]:
    """For each node: the most splits on a path to a leaf, and the number that a row may expect.

    A branch is taken to be as likely as its share of the leaves.
    """
    size = len(children) + leaf_count
    most, expected, log_leaves = np.zeros(size, np.int32), np.zeros(size), np.zeros(size)
    for level in reversed(by_level):
        left, right = children[level].T
        most[level] = 1 + np.maximum(most[left], most[right])
        # Counted in logarithms, since shared children can make the paths too many for a float.
        log_leaves[level] = both = np.logaddexp(log_leaves[left], log_leaves[right])
        share = np.exp(log_leaves[left] - both)
        expected[level] = 1 + share * expected[left] + (1 - share) * expected[right]
    return most, expected


def ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of `range(start, start + count)` for each pair."""
    ends = np.cumsum(counts, dtype=np.intp)
    indices: Array = np.repeat(starts - (ends - counts), counts)
    indices += np.arange(len(indices))
    return indices
