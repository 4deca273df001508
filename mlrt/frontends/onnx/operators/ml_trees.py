"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt.frontends.onnx import ml_scores
from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.forest_builder import Branches, Leaves, Mode, build_forest
from mlrt.frontends.onnx.ml_scores import EMPTY, as_rows, one_given, transform_scores
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import forests
from mlrt_ops.core.dtypes import F32, F64, Array, DType
from mlrt_ops.core.forests import INDEX, Forest

# The kernel's `combine` for each `aggregate_function`, in the order of TreeEnsemble's numbers.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
_MODE_NUMBERS = {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
_ID_BITS = 31


@attrs.frozen
class _Ensemble:
    """A forest, and the rows that it is applied to."""

    node: Node
    x: Value
    forest: Forest[Array]
    steps: int

    def scores(self, targets: int, aggregate: str = "SUM", **changes: Array) -> Value:
        """Emit the scores. `changes` replaces some of the forest's arrays."""
        node, forest = self.node, self.forest._replace(**changes)
        combine = decode_enum("aggregate_function", aggregate, _AGGREGATES)
        highest = int(forest.splits[:, forests.FEATURE].max(initial=0))
        node.require(
            node.emit("np.greater", node.dim(self.x, 1), highest),
            f"its trees read feature {highest}, which its input's rows are too short to have",
        )
        operands = [node.scope.constant(array, node.location) for array in forest]
        options = {"targets": targets, "combine": combine, "steps": self.steps}
        y = node.emit("nn.tree_ensemble", self.x, *operands, **options)
        if aggregate == "AVERAGE":
            return node.divide(y, max(1, len(forest.roots)))
        return y if combine == "sum" else node.emit("np.where", node.emit("np.isnan", y), 0, y)

    def where_scored(self, scores: Value, targets: int, otherwise: float) -> Value:
        """`scores`, with `otherwise` for each target to which no leaf of the row gives a weight."""
        if _scores_every_target(self.forest, targets):
            return scores
        counts = self.scores(targets, weights=np.ones_like(self.forest.weights))
        return self.node.emit(
            "np.where", self.node.emit("np.greater", counts, 0), scores, otherwise
        )


def _check_lengths(**attributes: Array) -> None:
    (first, wanted), *others = ((name, array.shape) for name, array in attributes.items())
    for name, shape in others:
        if shape != wanted or len(shape) != 1:
            raise ValueError(f"{name} has shape {list(shape)}, but {first} has {list(wanted)}")


def _check_range(name: str, indices: Array, count: int) -> Array:
    if indices.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers")
    if (is_bad := (indices < 0) | (indices >= count)).any():
        raise ValueError(f"{name} has {indices[is_bad][0]}, which is not between 0 and {count - 1}")
    return indices


def _flags(flags: Array, count: int) -> Array:
    """An optional list of booleans, which some exporters cut short."""
    return np.pad(flags[:count] != 0, (0, max(0, count - len(flags))))


def _floats(listed: Array, tensor: Array | None) -> Array:
    """The value of an attribute that has a second form, as a tensor, for float64."""
    return listed.astype(F32, copy=False) if tensor is None or not tensor.size else tensor.ravel()


def _precision(x: Value, *arrays: Array) -> DType:
    """The dtype in which trees compare and add."""
    return F64 if any(element == F64 for element in (dtype(x), *(a.dtype for a in arrays))) else F32


@operator("ai.onnx.ml.TreeEnsemble", since=5)
def tree_ensemble(
    node: Node,
    x: Value,
    *,
    leaf_targetids: Array,
    leaf_weights: Array,
    nodes_falseleafs: Array,
    nodes_falsenodeids: Array,
    nodes_featureids: Array,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Array,
    nodes_truenodeids: Array,
    tree_roots: Array,
    aggregate_function: int = 1,
    membership_values: Array = EMPTY,
    n_targets: int | None = None,
    nodes_hitrates: Array = EMPTY,
    nodes_missing_value_tracks_true: Array = EMPTY,
    post_transform: int = 0,
) -> Value:
    """Trees whose interior nodes and leaves are numbered apart, each leaf with one weight."""
    _check_lengths(
        nodes_modes=nodes_modes,
        nodes_featureids=nodes_featureids,
        nodes_splits=nodes_splits,
        nodes_trueleafs=nodes_trueleafs,
        nodes_truenodeids=nodes_truenodeids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_falsenodeids=nodes_falsenodeids,
    )
    _check_lengths(leaf_weights=leaf_weights, leaf_targetids=leaf_targetids)
    count, leaf_count = len(nodes_modes), len(leaf_weights)
    element = _precision(x, nodes_splits)
    targets = int(leaf_targetids.max(initial=0)) + 1 if n_targets is None else n_targets

    def children(name: str, ids: Array, is_leaf: Array) -> Array:
        _check_range(name, ids[is_leaf == 0], count)
        _check_range(name, ids[is_leaf != 0], leaf_count)
        return np.where(is_leaf, ids + count, ids)

    if_true = children("nodes_truenodeids", nodes_truenodeids, nodes_trueleafs)
    if_false = children("nodes_falsenodeids", nodes_falsenodeids, nodes_falseleafs)
    branches = Branches(
        nodes_featureids,
        _check_range("nodes_modes", nodes_modes, Mode.LEAF),
        nodes_splits.astype(element),
        np.stack([if_true, if_false], 1),
        _flags(nodes_missing_value_tracks_true, count),
        *_read_members(nodes_modes, membership_values.astype(element).ravel()),
    )
    _check_range("leaf_targetids", leaf_targetids, targets)
    leaves = Leaves(leaf_count, np.arange(leaf_count), leaf_targetids, leaf_weights.astype(element))
    roots = _check_range("tree_roots", tree_roots, count)
    forest, steps = build_forest(roots, branches, leaves, "node {}".format)
    aggregate = decode_enum("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    scores = _Ensemble(node, as_rows(node, x, element), forest, steps).scores(targets, aggregate)
    names = dict(enumerate(ml_scores.POST_TRANSFORMS))
    scores = transform_scores(node, scores, decode_enum("post_transform", post_transform, names))
    return node.narrow(scores, dtype(x))


def _read_members(modes: Array, values: Array) -> tuple[Array, Array]:
    """The node and the value of each member of a set. In `values`, NaN ends a set."""
    nodes, is_end = np.flatnonzero(modes == Mode.BRANCH_MEMBER), np.isnan(values)
    set_count = int(is_end.sum()) + int(len(values) and not is_end[-1])
    if set_count != len(nodes):
        raise ValueError(f"membership_values has {set_count} sets, for {len(nodes)} nodes")
    return nodes[np.cumsum(is_end)[~is_end]], values[~is_end]


class _NodeIndex:
    """Finds the positions of nodes from their tree's id and their own."""

    def __init__(self, tree_ids: Array, node_ids: Array) -> None:
        for name, ids in (("nodes_treeids", tree_ids), ("nodes_nodeids", node_ids)):
            _check_range(name, ids, 1 << _ID_BITS)
        self._tree_ids, self._node_ids = tree_ids, node_ids
        keys = tree_ids << _ID_BITS | node_ids
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        if (is_repeated := self._keys[1:] == self._keys[:-1]).any():
            raise ValueError(f"{self.describe(self._order[is_repeated.argmax()])} is listed twice")

    def describe(self, position: Any) -> str:
        return f"node {self._node_ids[position]} of tree {self._tree_ids[position]}"

    def find(self, name: str, tree_ids: Array, node_ids: Array) -> Array:
        keys = tree_ids << _ID_BITS | node_ids
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        is_missing = (self._keys[places] != keys) | ((tree_ids | node_ids) >> _ID_BITS != 0)
        if is_missing.any():
            tree, missing = (ids[is_missing.argmax()] for ids in (tree_ids, node_ids))
            raise ValueError(
                f"{name} refers to node {missing} of tree {tree}, which does not exist"
            )
        positions: Array = self._order[places]
        return positions


def _mode_numbers(names: Array) -> Array:
    try:
        return np.fromiter(map(_MODE_NUMBERS.__getitem__, names.tolist()), np.int8, len(names))
    except KeyError as error:
        choices = ", ".join(_MODE_NUMBERS)
        raise ValueError(f"nodes_modes has {error!s:.60}, not one of {choices}") from None


def _read_listed_trees(
    node: Node,
    x: Value,
    weight_lists: dict[str, Array],
    targets: int,
    *,
    nodes_falsenodeids: Array,
    nodes_featureids: Array,
    nodes_modes: Array,
    nodes_nodeids: Array,
    nodes_treeids: Array,
    nodes_truenodeids: Array,
    nodes_hitrates: Array = EMPTY,
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Array = EMPTY,
    nodes_values: Array = EMPTY,
    nodes_values_as_tensor: Array | None = None,
) -> _Ensemble:
    """Read the trees of the older operators, which list all nodes together, by id.

    `weight_lists` has four attributes by name: each weight's tree, node, target and value.
    """
    values = _floats(nodes_values, nodes_values_as_tensor)
    _check_lengths(
        nodes_nodeids=nodes_nodeids,
        nodes_treeids=nodes_treeids,
        nodes_modes=nodes_modes,
        nodes_featureids=nodes_featureids,
        nodes_values=values,
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
    )
    _check_lengths(**weight_lists)
    if not len(values):
        raise ValueError("it has no trees")
    _, nodes_name, targets_name, _ = weight_lists
    weight_trees, weight_nodes, weight_targets, weights = weight_lists.values()
    index, modes = _NodeIndex(nodes_treeids, nodes_nodeids), _mode_numbers(nodes_modes)
    element, is_leaf = _precision(x, values, weights), modes == Mode.LEAF
    interior = np.flatnonzero(~is_leaf)
    numbers = np.where(is_leaf, len(interior) + np.cumsum(is_leaf), np.cumsum(~is_leaf)) - 1
    sides = {"nodes_truenodeids": nodes_truenodeids, "nodes_falsenodeids": nodes_falsenodeids}
    trees = nodes_treeids[interior]
    children = [numbers[index.find(name, trees, ids[interior])] for name, ids in sides.items()]
    branches = Branches(
        features=nodes_featureids[interior],
        modes=modes[interior],
        values=values[interior].astype(element),
        children=np.stack(children, 1),
        nan_is_true=_flags(nodes_missing_value_tracks_true, len(modes))[interior],
        member_owners=EMPTY,
        member_values=EMPTY.astype(element),
    )
    _check_range(targets_name, weight_targets, targets)
    owners = numbers[index.find(nodes_name, weight_trees, weight_nodes)] - len(interior)
    used = owners >= 0  # Old exporters gave weights to interior nodes too.
    if targets == 1:  # onnxruntime reads only a leaf's first weight then, and skl2onnx repeats it.
        used &= np.isin(np.arange(len(owners)), _first_of_each(owners))
    leaf_count = len(modes) - len(interior)
    leaves = Leaves(leaf_count, owners[used], weight_targets[used], weights[used].astype(element))
    roots = numbers[_first_of_each(nodes_treeids)]
    forest, steps = build_forest(roots, branches, leaves, lambda n: index.describe(interior[n]))
    return _Ensemble(node, as_rows(node, x, element), forest, steps)


def _first_of_each(ids: Array) -> Array:
    """The position at which each id first occurs, in ascending order."""
    changes = np.flatnonzero(np.diff(ids, prepend=ids[:1] - 1))
    firsts: Array = changes[np.sort(np.unique(ids[changes], return_index=True)[1])]
    return firsts


def _add_base(node: Node, scores: Value, base: Array) -> Value:
    count = require_shape(scores)[1]
    if len(base) not in (0, count):
        raise ValueError(f"it has {len(base)} base_values for {count} scores")
    return node.add(scores, node.constant(base, dtype(scores))) if base.any() else scores


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    node: Node,
    x: Value,
    *,
    target_ids: Array,
    target_nodeids: Array,
    target_treeids: Array,
    aggregate_function: str = "SUM",
    base_values: Array = EMPTY,
    base_values_as_tensor: Array | None = None,
    n_targets: int | None = None,
    post_transform: str = "NONE",
    target_weights: Array = EMPTY,
    target_weights_as_tensor: Array | None = None,
    **nodes: Array,
) -> Value:
    weight_lists = {
        "target_treeids": target_treeids,
        "target_nodeids": target_nodeids,
        "target_ids": target_ids,
        "target_weights": _floats(target_weights, target_weights_as_tensor),
    }
    targets = int(target_ids.max(initial=0)) + 1 if n_targets is None else n_targets
    ensemble = _read_listed_trees(node, x, weight_lists, targets, **nodes)
    scores = ensemble.scores(targets, aggregate_function)
    base = _floats(base_values, base_values_as_tensor)
    scores = _add_base(node, scores, base)
    if targets > 1 and base.any():  # In onnxruntime, a target without weights gets no base either.
        scores = ensemble.where_scored(scores, targets, 0)
    return node.cast(transform_scores(node, scores, post_transform), F32)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    node: Node,
    x: Value,
    *,
    class_ids: Array,
    class_nodeids: Array,
    class_treeids: Array,
    base_values: Array = EMPTY,
    base_values_as_tensor: Array | None = None,
    class_weights: Array = EMPTY,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Array = EMPTY,
    classlabels_strings: Array = EMPTY,
    post_transform: str = "NONE",
    **nodes: Array,
) -> Sequence[Value]:
    labels = one_given(
        classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
    )
    weight_lists = {
        "class_treeids": class_treeids,
        "class_nodeids": class_nodeids,
        "class_ids": class_ids,
        "class_weights": _floats(class_weights, class_weights_as_tensor),
    }
    ensemble = _read_listed_trees(node, x, weight_lists, len(labels), **nodes)
    base = _floats(base_values, base_values_as_tensor)
    if len(labels) == 2:
        label, scores = _classify_binary(ensemble, labels, base, post_transform)
    else:
        scores = _add_base(node, ensemble.scores(len(labels)), base)
        # A class that gets no weight cannot win, even if all the others' scores are negative.
        is_plain = len(base) or (ensemble.forest.weights > 0).all()
        candidates = scores if is_plain else ensemble.where_scored(scores, len(labels), -np.inf)
        label = ml_scores.best_label(node, labels, candidates)
        scores = transform_scores(node, scores, post_transform)
    return label, node.cast(scores, F32)


def _classify_binary(
    ensemble: _Ensemble, labels: Array, base: Array, post_transform: str
) -> tuple[Value, Value]:
    """The label and the two scores, by onnxruntime's conventions: the standard has none.

    Exporters give weights to class 0 alone, and mean them for the second label. Their sum is a
    probability if none is negative, and otherwise a margin.
    """
    node, forest = ensemble.node, ensemble.forest
    has_first, has_second = ((forest.targets == target).any() for target in (0, 1))
    is_probability = has_first != has_second and bool((forest.weights >= 0).all())
    threshold = 0.5 if is_probability else 0
    if not has_second and len(base) < 2:
        score = _add_base(node, ensemble.scores(1), base)
        scores = ml_scores.two_scores(node, score, post_transform, is_probability)
        return ml_scores.label_above(node, labels, score, threshold), scores
    scores = ensemble.scores(2)
    if has_second and len(base) == 2:
        margin = _add_base(node, node.index(scores, ":, :1"), base[1:])
        scores = node.multiply(margin, node.constant([-int(has_first), 1], dtype(margin)))
    elif has_first and len(base):
        scores = _add_base(node, scores, np.r_[base[0], 0])
    score = node.index(scores, ":, 1:" if has_second else ":, :1")
    label = ml_scores.label_above(node, labels, score, threshold)
    return label, transform_scores(node, scores, post_transform)


def _scores_every_target(forest: Forest[Array], targets: int) -> bool:
    """Whether every row surely gets a weight for every target, as in the two usual layouts.

    Either each leaf lists all the targets, or each target is first in all the leaves of a tree.
    """
    counts = np.diff(forest.leaf_starts)
    if (counts == targets).all():
        return bool((forest.targets.reshape(-1, targets) == np.arange(targets, dtype=INDEX)).all())
    firsts = np.r_[forest.targets, targets][forest.leaf_starts[:-1]]
    # The target that is first in all the leaves below a node, or else `targets`.
    common = np.r_[np.zeros(len(forest.splits), int), np.where(counts, firsts, targets)]
    children = forest.splits[:, forests.LEFT : forests.RIGHT + 1]
    for level in reversed(forests.levels(children)):
        left, right = common[children[level].T]
        common[level] = np.where(left == right, left, targets)
    return bool(np.isin(np.arange(targets), common[forest.roots]).all())
