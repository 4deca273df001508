"""Emits a tree ensemble as one command, and packs its forest for the microkernel.

The packed forest is an array of *words*, which are as wide as its floats. It has three parts:

    trees     for each: its root's cursor, and the most steps that any tree of its group needs
    nodes     for each split, one record of 8 words with a copy of both its children; before
              those, records with the roots
    values    the leaves' weights, unless each leaf has only one

A *cursor* is the position of a node's first word. Its fields are 2 words apart, and its sibling's
lie between them, so a step is `cursor = next + (feature > threshold)`, and reads one cache line.
A leaf's threshold is NaN, which counts as exceeded, and so it leads to itself.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from mlrt_ops.core import forests, identity_cache
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.forests import FEATURE, LEFT, NAN_GOES_LEFT, RIGHT, Combine, Forest
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.types import RuleError
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.copy import contiguous
from mlrt_ops.cpu.encoding import TreeEntry, TreeNode, TreeParams, TreeRoot
from mlrt_ops.cpu.microkernels import TREE_PATHS, TREE_VALUE_LANES, LeafFormat, TreeKernel
from mlrt_ops.cpu.packing import aligned_zeros
from mlrt_ops.lowering.views import Buffer, Sizes, View

_RECORD_WORDS = 2 * len(TreeNode._fields)
_MAX_WORDS = 1 << 31  # A cursor has 32 bits.
# Dense leaves are added a vector at a time, which pays unless nearly all their weights are zero.
_MAX_DENSE_WASTE = 4

# The cost model, for the reference machine.
_NS_PER_STEP = 0.95
_LONGEST_PATH_FACTOR = 1.8  # Paths that are followed together all wait for the longest.
_NS_PER_LEAF = 0.5
_NS_PER_VALUE = 0.6  # An entry of a sparse leaf, or a vector of a dense one.
_CACHED_BYTES = 1 << 22  # A step in a larger forest waits for memory some of the time.
_UNCACHED_SLOWDOWN = 3


@attrs.frozen(eq=False)
class _Layout:
    """How a valid forest is packed. Positions and sizes count words."""

    microkernel: TreeKernel
    group_steps: Array  # For each tree. Trees that the microkernel follows together share a number.
    first_root: int
    first_split: int
    first_value: int
    size: int
    features: int  # The fewest columns that the rows must have.
    ns_per_row: float


def tree_ensemble(
    commands: CommandList, x: View, forest: Forest[View], combine: Combine, shape: Sizes
) -> View:
    """Emits `nn.tree_ensemble`. The microkernel checks nothing, so every index is checked here."""
    if not all(view.is_constant for view in forest):
        raise Unsupported("native code needs constant trees")
    arrays, targets = Forest(*(view.value for view in forest)), int(shape[1])
    try:
        layout = identity_cache.derived(_lay_out, arrays, targets, combine)
    except RuleError as error:
        raise Unsupported(str(error)) from None
    if x.shape[1] < layout.features:
        raise Unsupported("its trees read more features than its rows have")
    x = contiguous(commands, x) if x.has_strided_rows else x
    buffer = Buffer(layout.size * x.dtype.itemsize)
    buffer.constant = forest.splits.buffer.constant
    buffer.pack = lambda: _pack(arrays, layout, targets)
    buffer.pack_key = layout  # The same arrays give the same object.
    result = View.new(x.dtype, shape)
    accesses = [
        Access(x, "row"),
        Access(View(buffer, 0, x.dtype, shape, (0, 0)), "any"),
        Access(result, "row"),
    ]
    commands.add(
        Command(
            layout.microkernel,
            shape[:1],
            targets,
            accesses,
            shape[0] * layout.ns_per_row,
            TreeParams(trees=len(arrays.roots)),
            splits_columns=False,
            row_multiple=layout.microkernel.rows,
            reused_bytes=buffer.size,
        )
    )
    return result


def _lay_out(arrays: Sequence[Array], targets: int, combine: Combine) -> _Layout:
    """Checks a forest, and chooses its microkernel. Raises `RuleError` if it is invalid."""
    forest = Forest(*arrays)
    forests.check(forest, targets)
    trees, leaves = len(forest.roots), len(forest.leaf_starts) - 1
    children = forest.splits[:, LEFT : RIGHT + 1]
    most, expected = forests.depths(children, leaves, forests.levels(children))
    leaf_format, value_words, values_per_leaf = _choose_leaves(forest, targets, combine)
    group = TREE_PATHS if trees >= 4 * TREE_PATHS else _best_group(trees)
    microkernel = TreeKernel(
        forest.weights.dtype,
        trees=group,
        leaves=leaf_format,
        combine=combine,
        flips_signs=bool(forest.splits[:, NAN_GOES_LEFT].any()),
    )
    group_steps = np.maximum.reduceat(most[forest.roots], np.arange(0, trees, group))
    padded_trees = len(group_steps) * group
    first_root = ceil_div(padded_trees * len(TreeRoot._fields), _RECORD_WORDS) * _RECORD_WORDS
    first_split = first_root + ceil_div(trees + 1, 2) * _RECORD_WORDS
    first_value = first_split + len(forest.splits) * _RECORD_WORDS
    if (size := first_value + value_words) > _MAX_WORDS:
        raise RuleError("its trees are too large for native code")
    steps = min(_LONGEST_PATH_FACTOR * expected[forest.roots].sum(), group * group_steps.sum())
    is_cached = size * forest.weights.itemsize <= _CACHED_BYTES
    ns = steps * _NS_PER_STEP * (1 if is_cached else _UNCACHED_SLOWDOWN)
    ns += trees * (_NS_PER_LEAF + values_per_leaf * _NS_PER_VALUE)
    features = int(forest.splits[:, FEATURE].max()) + 1
    positions = first_root, first_split, first_value, size
    return _Layout(microkernel, np.repeat(group_steps, group), *positions, features, float(ns))


def _best_group(trees: int) -> int:
    """How many of a few trees to follow together: the most that leaves few paths idle."""
    groups = (TREE_PATHS >> shift for shift in range(TREE_PATHS.bit_length()))
    return next(group for group in groups if -trees % group <= trees // 8)


def _choose_leaves(
    forest: Forest[Array], targets: int, combine: Combine
) -> tuple[LeafFormat, int, float]:
    """The leaves' format, its size in words, and the additions for each leaf that is reached."""
    starts = forest.leaf_starts
    leaves, counts = len(starts) - 1, np.diff(starts)
    if combine == "sum" and targets == 1 and counts.max() <= 1:
        return "scalar", 0, 0
    entries = int(np.count_nonzero(_kept_entries(forest, combine)))
    vectors = ceil_div(targets, TREE_VALUE_LANES)
    is_dense = entries > leaves and leaves * vectors <= _MAX_DENSE_WASTE * entries
    if combine == "sum" and is_dense and _targets_ascend(forest):
        return "dense", (leaves + 1) * targets, vectors
    return "sparse", (entries + 1) * len(TreeEntry._fields), entries / leaves


def _kept_entries(forest: Forest[Array], combine: Combine) -> Array:
    """Which weights can change a score. A sum that starts at zero is never -0."""
    return forest.weights != 0 if combine == "sum" else np.ones(len(forest.weights), bool)


def _leaf_of_entries(forest: Forest[Array]) -> Array:
    return np.repeat(np.arange(len(forest.leaf_starts) - 1), np.diff(forest.leaf_starts))


def _targets_ascend(forest: Forest[Array]) -> bool:
    """Whether each leaf's targets ascend. Then none has two weights, which would round apart."""
    ascends = np.r_[True, forest.targets[1:] > forest.targets[:-1], True]
    ascends[forest.leaf_starts] = True
    return bool(ascends.all())


def _pack(forest: Forest[Array], layout: _Layout, targets: int) -> Array:
    word = np.dtype(f"u{forest.weights.itemsize}")
    words = aligned_zeros((layout.size,), word)
    trees, split_count = len(forest.roots), len(forest.splits)
    payloads = _pack_leaves(forest, layout, targets, words)
    # The last leaf has no weights. The trees that fill up the last group consist of it.
    empty_leaf = split_count + len(payloads) - 1
    roots = np.full(2 * ceil_div(trees + 1, 2), empty_leaf)
    roots[:trees] = forest.roots
    records, children = _describe_splits(forest, layout, word)
    nodes = np.concatenate([roots.reshape(-1, 2), children])
    is_leaf = nodes >= split_count
    cursors = layout.first_root + np.arange(len(nodes), dtype=word)[:, None] * _RECORD_WORDS
    cursors = cursors + np.arange(2, dtype=word)
    leaves = TreeNode(
        threshold=np.array(np.nan, forest.weights.dtype).view(word),
        feature=word.type(0),
        next=cursors - word.type(1),
        payload=payloads.take(nodes - split_count, mode="clip"),
    )
    table = words[layout.first_root : layout.first_value].reshape(-1, len(TreeNode._fields), 2)
    for field, (of_leaf, of_split) in enumerate(zip(leaves, records, strict=True)):
        table[:, field] = np.where(is_leaf, of_leaf, of_split.take(nodes, mode="clip"))
    padded_trees = np.minimum(np.arange(len(layout.group_steps)), trees)
    root_records = TreeRoot(cursor=cursors.ravel()[padded_trees], steps=layout.group_steps)
    words[: len(padded_trees) * len(root_records)] = np.stack(root_records, 1).ravel()
    return words


def _describe_splits(
    forest: Forest[Array], layout: _Layout, word: np.dtype[np.generic]
) -> tuple[TreeNode[Array], Array]:
    """The fields of each split, and its two children in the order that they are packed.

    NaN always takes the second child. Where it should go left, the split tests the feature's
    negation, and its children swap.
    """
    splits, thresholds = forest.splits, forest.thresholds
    children = splits[:, LEFT : RIGHT + 1].astype(np.int64)
    flips = splits[:, NAN_GOES_LEFT] != 0
    if layout.microkernel.flips_signs:
        # x > t is -x <= the float below -t. No x is above infinity, and every x is "above" NaN.
        with np.errstate(over="ignore"):
            flipped = np.nextafter(-thresholds, -np.inf, dtype=thresholds.dtype)
        flipped[thresholds == np.inf] = np.nan
        flipped[np.isnan(thresholds)] = np.inf
        thresholds = np.where(flips, flipped, thresholds)
        children = np.where(flips[:, None], children[:, ::-1], children)
    records = TreeNode(
        threshold=thresholds.view(word),
        feature=splits[:, FEATURE].astype(word),
        next=(layout.first_split + np.arange(len(splits)) * _RECORD_WORDS).astype(word),
        payload=np.where(flips, -0.0, 0.0).astype(thresholds.dtype).view(word),
    )
    return records, children


def _pack_leaves(forest: Forest[Array], layout: _Layout, targets: int, words: Array) -> Array:
    """Writes the values to `words`. Returns each leaf's payload, and then an empty leaf's."""
    kernel, values = layout.microkernel, words[layout.first_value :]
    leaves, owners = len(forest.leaf_starts) - 1, _leaf_of_entries(forest)
    if kernel.leaves == "scalar":
        payloads = np.zeros(leaves + 1, words.dtype)
        payloads[owners] = forest.weights.view(words.dtype)
        return payloads
    if kernel.leaves == "dense":
        values[owners * targets + forest.targets] = forest.weights.view(words.dtype)
        return (layout.first_value + np.arange(leaves + 1) * targets).astype(words.dtype)
    kept = _kept_entries(forest, kernel.combine)
    owners, width = owners[kept], len(TreeEntry._fields)
    neutral = 0 if kernel.combine == "sum" else np.nan  # The weight of the empty leaves' entry.
    entries = TreeEntry(
        weight=np.append(forest.weights[kept], kernel.dtype.type(neutral)).view(words.dtype),
        target=np.pad(forest.targets[kept], (0, 1)),
        is_last=np.diff(owners, append=[leaves, leaves + 1]) != 0,
    )
    for field, column in enumerate(entries):
        values[field : (len(owners) + 1) * width : width] = column
    counts = np.bincount(owners, minlength=leaves + 1)
    firsts = np.where(counts, np.cumsum(counts) - counts, len(owners))
    return np.asarray(layout.first_value + firsts * width, words.dtype)
