"""Builds models of `ai.onnx.ml`, random trees among them, and compares them with onnxruntime."""

import itertools

import numpy as np
from onnx import helper

from tests.frontends.onnx.builders import graph_of, load, node, onnxruntime_session

ORDER_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]
ALL_MODES = [*ORDER_MODES, "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
FEATURES = 5
# Features and thresholds both come from these, so that they are often equal.
EDGES = np.float32([-np.inf, -2, -0.5, -0.0, 0, 1e-45, 1, 1.0000001, 2, 3, 40, 3e38, np.inf])


def ml_node(name, inputs="x", outputs="y", domain="ai.onnx.ml", **attributes):
    return node(name, inputs, outputs, domain=domain, **attributes)


def ml_model(nodes, inputs, outputs="y", version=3, shape_info="dynamic", **options):
    """A model of one node, or of a list. `inputs` maps names to examples."""
    nodes = nodes if isinstance(nodes, list) else [nodes]
    versions = {"": 17, "ai.onnx.ml": version, "com.microsoft": 1}
    return helper.make_model(
        graph_of(nodes, inputs, outputs, shape_info=shape_info, **options),
        opset_imports=list(itertools.starmap(helper.make_opsetid, versions.items())),
        ir_version=10,
    )


def assert_same_outputs(got, want, tolerance=1e-5):
    """Compares lists of outputs. Floats may differ by `tolerance`, absolutely or relatively."""
    for x, y in zip(got, want, strict=True):
        if isinstance(y, list):
            assert [row.keys() for row in x] == [row.keys() for row in y]
            x, y = (np.array([[row[key] for key in y[0]] for row in rows]) for rows in (x, y))
        if y.dtype.kind == "f":
            np.testing.assert_allclose(x, y, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(x, y, strict=True)


def check_with_onnxruntime(model, tolerance=1e-5, **feed):
    got = list(load(model).run_sync(**feed).values())
    assert_same_outputs(got, onnxruntime_session(model).run(None, feed), tolerance)


def edge_rows(rng, count, dtype=np.float32):
    return rng.choice(np.r_[EDGES, np.nan, -np.nan, 0.5], (count, FEATURES)).astype(dtype)


def random_trees(rng, prefix, leaf_weights, trees=5, depth=4, modes=ORDER_MODES, missing=0.5):
    """The attributes of a TreeEnsembleRegressor or Classifier, whose `prefix` is target or class.

    `leaf_weights(tree)` gives a dict from targets to weights. A test of equality is written as
    LightGBM's exporter writes a set: as a chain of tests that share their true branch.
    """
    nodes, weights = [], []

    def grow(tree, ids, levels):
        mine = next(ids)
        if not levels or rng.random() < 0.15:
            nodes.append([tree, mine, "LEAF", 0, 0.0, 0, 0, 0])
            weights.extend([tree, mine, *pair] for pair in leaf_weights(tree).items())
            return mine
        mode, feature = str(rng.choice(modes)), int(rng.integers(FEATURES))
        links = [mine, *itertools.islice(ids, rng.integers(4) if mode == "BRANCH_EQ" else 0)]
        nan_is_true = int(rng.random() < missing)
        rows = [[tree, n, mode, feature, float(rng.choice(EDGES)), nan_is_true] for n in links]
        nodes.extend(rows)
        if_true, if_false = (grow(tree, ids, levels - 1) for _ in range(2))
        for row, otherwise in zip(rows, [*links[1:], if_false], strict=True):
            row += if_true, otherwise
        return mine

    for tree in range(trees):
        grow(tree, itertools.count(), depth)
    nodes.sort()
    fields = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    names = [f"nodes_{field}" for field in (*fields.split(), "falsenodeids")]
    names += [f"{prefix}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))
