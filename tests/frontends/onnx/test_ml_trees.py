"""The tree ensembles of `ai.onnx.ml`, against onnxruntime, and the errors for broken trees."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import mlrt
from mlrt_ops.core import forests
from tests.frontends.onnx.builders import load
from tests.frontends.onnx.ml_builders import (
    ALL_MODES,
    EDGES,
    FEATURES,
    TRANSFORMS,
    assert_same_outputs,
    check_with_onnxruntime,
    edge_rows,
    ml_model,
    ml_node,
    random_trees,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def weights_for(rng, targets, low=-1.0, high=1.0):
    """Leaves with a weight for each of `targets(tree)`, or of a fixed list."""
    choose = targets if callable(targets) else lambda tree: targets
    return lambda tree: {int(target): rng.uniform(low, high) for target in choose(tree)}


def regressor(x, trees, n_targets=1, **options):
    node = ml_node("TreeEnsembleRegressor", n_targets=n_targets, **trees, **options)
    return ml_model(node, {"x": x})


def classifier(x, trees, labels, **options):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    options[f"classlabels_{kind}"] = labels
    node = ml_node("TreeEnsembleClassifier", "x", "label y", **trees, **options)
    return ml_model(node, {"x": x}, "label y")


@pytest.mark.parametrize("modes", [*([mode] for mode in ALL_MODES), ALL_MODES], ids="+".join)
def test_every_comparison_gives_onnxruntimes_bits(rng, modes):
    trees = random_trees(rng, "target", weights_for(rng, [0]), trees=40, modes=modes)
    x = edge_rows(rng, 200)
    check_with_onnxruntime(regressor(x, trees), tolerance=0, x=x)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 4])
def test_aggregates_with_targets_that_get_no_weight(rng, aggregate, targets):
    leaves = weights_for(rng, lambda tree: rng.integers(targets, size=1))
    trees, x = random_trees(rng, "target", leaves, trees=3), edge_rows(rng, 50)
    options = {"aggregate_function": aggregate, "base_values": [0.5, 1.0, -3.0, 2.0][:targets]}
    check_with_onnxruntime(regressor(x, trees, targets, **options), x=x)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 3])
def test_regressors_post_transforms(rng, transform, targets):
    leaves = weights_for(rng, lambda tree: rng.integers(targets, size=1), 0.05, 0.3)
    trees, x = random_trees(rng, "target", leaves, trees=3), edge_rows(rng, 50)
    check_with_onnxruntime(regressor(x, trees, targets, post_transform=transform), 1e-4, x=x)


def test_a_single_target_takes_only_the_first_weight_of_a_leaf(rng):
    trees, x = random_trees(rng, "target", weights_for(rng, [0, 1])), edge_rows(rng, 20)
    trees["target_ids"] = [0] * len(trees["target_ids"])
    check_with_onnxruntime(regressor(x, trees), x=x)


def test_float64_thresholds_are_not_rounded(rng):
    trees = random_trees(rng, "target", weights_for(rng, [0]), modes=ALL_MODES)
    for name in ("nodes_values", "target_weights"):
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)) + 1e-12)
    x = edge_rows(rng, 200, np.float64) + rng.choice([0, 1e-12, 2e-12], (200, FEATURES))
    check_with_onnxruntime(regressor(x, trees), tolerance=0, x=x)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("base", [[], [0.1], [0.1, -0.2]], ids=len)
def test_binary_classifiers_follow_onnxruntimes_conventions(rng, transform, base):
    x = edge_rows(rng, 40)
    options = {"post_transform": transform} | ({"base_values": base} if base else {})
    for classes, low in itertools.product([[0], [1], [0, 1]], [0.0, -0.3]):
        trees = random_trees(rng, "class", weights_for(rng, classes, low, 0.3), trees=3, depth=2)
        check_with_onnxruntime(classifier(x, trees, ["b", "a"], **options), x=x)


@pytest.mark.parametrize("layout", ["all", "by tree", "any"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_class_without_any_weight_never_wins(rng, layout, dtype):
    classes = {
        "all": range(4),
        "by tree": lambda tree: [tree % 4],
        "any": lambda tree: rng.integers(4, size=1),
    }[layout]
    trees = random_trees(rng, "class", weights_for(rng, classes, -1, 0.2), trees=4)
    x = rng.integers(-3, 4, (60, FEATURES)).astype(dtype)
    check_with_onnxruntime(classifier(x, trees, [7, 3, 5, 1], post_transform="SOFTMAX"), x=x)


def test_one_vector_of_features_is_one_row(rng):
    trees, x = random_trees(rng, "class", weights_for(rng, range(3))), edge_rows(rng, 1)[0]
    vector, matrix = (load(classifier(a, trees, [0, 1, 2])).run_sync(a) for a in (x, x[None]))
    assert_same_outputs(vector.values(), matrix.values(), tolerance=0)


def stumps_with_sets(x, sets, **changes):
    """A TreeEnsemble whose target `i` is 1 where feature 0 is in `sets[i]`."""
    count, tensor = len(sets), lambda values: numpy_helper.from_array(np.array(values, x.dtype))
    attributes = {
        "n_targets": count,
        "tree_roots": range(count),
        "nodes_modes": numpy_helper.from_array(np.full(count, 6, np.uint8)),
        "nodes_featureids": [0] * count,
        "nodes_splits": tensor([0] * count),
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "nodes_truenodeids": range(count),
        "nodes_falsenodeids": [count] * count,
        "nodes_missing_value_tracks_true": [index % 2 for index in range(count)],
        "membership_values": tensor([value for members in sets for value in (*members, np.nan)]),
        "leaf_targetids": [*range(count), 0],
        "leaf_weights": tensor([1] * count + [0]),
    }
    return ml_model(ml_node("TreeEnsemble", **attributes | changes), {"x": x}, version=5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(over="ignore")
def test_sets_of_any_size_and_members(rng, dtype):
    sets = [rng.choice(EDGES, size).astype(dtype) for size in (0, 0, 1, 1, 2, 3, 5, 8, 9, 30)]
    sets.append(np.arange(0, 2000, 3).astype(dtype))
    x = np.r_[edge_rows(rng, 100)[:, 0], np.arange(0, 2000, 0.5)].astype(dtype)[:, None]
    want = [np.isin(x, members) | (np.isnan(x) & i % 2) for i, members in enumerate(sets)]
    got = load(stumps_with_sets(x, sets)).run_sync(x)["y"]
    np.testing.assert_array_equal(got, np.hstack(want).astype(dtype), strict=True)


def chain(depth):
    """One tree in which split `i` sends a feature of at most `i` to a leaf of that weight."""
    splits, zeros = np.arange(depth), [0] * (2 * depth + 1)
    return {
        "nodes_treeids": zeros,
        "nodes_featureids": zeros,
        "nodes_nodeids": range(2 * depth + 1),
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * (depth + 1),
        "nodes_values": [*map(float, splits), *[0.0] * (depth + 1)],
        "nodes_truenodeids": [*(splits + depth), *zeros[depth:]],
        "nodes_falsenodeids": [*splits[1:], 2 * depth, *zeros[depth:]],
        "target_treeids": zeros[depth:],
        "target_ids": zeros[depth:],
        "target_nodeids": range(depth, 2 * depth + 1),
        "target_weights": [*map(float, range(depth + 1))],
    }


def test_depth_is_limited_only_far_beyond_pythons_recursion(monkeypatch):
    x = np.float32([[0], [1234], [1e9]])
    assert load(regressor(x, chain(1500))).run_sync(x)["y"].tolist() == [[0], [1234], [1500]]
    monkeypatch.setattr(forests, "MAX_DEPTH", 100)
    with pytest.raises(mlrt.ProgramError, match="over 100 splits deep"):
        load(regressor(x, chain(101)))


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("nodes_falsenodeids", 2, 2, "has a cycle, through node 2 of tree 0"),
        ("nodes_truenodeids", 2, 1, "has a cycle, through node [12] of tree 0"),
        ("nodes_truenodeids", 1, 0, "has a cycle, through node [01] of tree 0"),
        ("nodes_truenodeids", 1, 99, "refers to node 99 of tree 0, which does not exist"),
        ("nodes_falsenodeids", 1, -1, "refers to node -1 of tree 0"),
        ("nodes_nodeids", 1, 0, "node 0 of tree 0 is listed twice"),
        ("nodes_featureids", 1, -1, "node 1 of tree 0 reads feature -1"),
        ("nodes_featureids", 1, 2**32, "reads feature 4294967296"),
        ("nodes_modes", 1, "BRANCH", "nodes_modes has 'BRANCH', not one of"),
        ("target_ids", 0, 1, "target_ids has 1, which is not between 0 and 0"),
        ("target_treeids", 0, 5, "refers to node 4 of tree 5"),
        ("nodes_values", slice(2), [], r"nodes_values has shape \[7\]"),
    ],
)
def test_a_broken_tree_is_refused_with_the_cause(name, position, value, message):
    trees = {key: list(values) for key, values in chain(4).items()}
    trees[name][position] = value
    with pytest.raises(mlrt.ProgramError, match=f"TreeEnsembleRegressor: .*{message}"):
        load(regressor(np.float32([[0]]), trees))


def test_a_cycle_is_refused_in_the_newer_operator():
    x = np.float32([[0]])
    model = stumps_with_sets(x, [[1], [2]], nodes_trueleafs=[0, 0], nodes_truenodeids=[1, 0])
    with pytest.raises(mlrt.ProgramError, match="a tree has a cycle, through node [01]"):
        load(model)


def test_rows_with_too_few_features_are_refused(rng):
    trees, x = random_trees(rng, "target", weights_for(rng, [0])), edge_rows(rng, 50)
    with pytest.raises(mlrt.KernelError, match="feature 4"):
        load(regressor(x, trees)).run_sync(x[:, :2])
    node = ml_node("TreeEnsembleRegressor", **trees)
    with pytest.raises(mlrt.ProgramError, match="read feature 4, which its input"):
        load(ml_model(node, {"x": x[:, :2]}, shape_info="static"))
