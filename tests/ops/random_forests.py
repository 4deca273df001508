"""Random operands for `nn.tree_ensemble`, and its reference, which needs no onnxruntime."""

import numpy as np

from mlrt_ops.core.forests import INDEX, Forest

FEATURES = 6
# Features and thresholds both come from these, so that they are often equal.
EDGES = [-np.inf, -3e38, -1, -1e-45, -0.0, 0, 1e-45, 0.5, 1, 3e38, np.inf, np.nan, -np.nan]


def tree_ensemble(x, *operands, targets, combine="sum", steps=0):
    roots, splits, thresholds, starts, leaf_targets, weights = operands
    splits = splits.tolist()
    scores = np.full((len(x), targets), 0 if combine == "sum" else np.nan, x.dtype)
    merge = {"sum": np.add, "min": np.fmin, "max": np.fmax}[combine]
    for row, totals in zip(x, scores, strict=True):
        for node in roots.tolist():
            while node < len(splits):
                feature, left, right, nan_goes_left = splits[node]
                is_left = (
                    nan_goes_left if np.isnan(row[feature]) else row[feature] <= thresholds[node]
                )
                node = left if is_left else right
            for entry in range(*starts[node - len(splits) :][:2]):
                totals[leaf_targets[entry]] = merge(totals[leaf_targets[entry]], weights[entry])
    return scores


def random_rows(rng, count, dtype=np.float32):
    return rng.choice(EDGES, (count, FEATURES)).astype(dtype)


def random_forest(rng, trees, leaf_targets, dtype=np.float32, missing=0.5, splits=60, leaves=20):
    """Trees of any depth that share splits. `leaf_targets()` lists the targets of one leaf."""
    later = np.arange(1, splits + 1)
    table = [
        rng.integers(FEATURES, size=splits),
        rng.integers(later, splits + leaves),
        np.minimum(later + rng.integers(4, size=splits), splits + leaves - 1),
        rng.random(splits) < missing,
    ]
    targets = [leaf_targets() for _ in range(leaves)]
    starts = np.cumsum([0, *map(len, targets)])
    weights = rng.normal(size=starts[-1]) * (rng.random(starts[-1]) < 0.9)
    return Forest(
        roots=rng.integers(splits + leaves, size=trees).astype(INDEX),
        splits=np.stack(table, 1).astype(INDEX),
        thresholds=rng.choice(EDGES, splits).astype(dtype),
        leaf_starts=starts.astype(INDEX),
        targets=np.concatenate(targets).astype(INDEX),
        weights=weights.astype(dtype),
    )
