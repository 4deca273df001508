"""The kernel for an ensemble of decision trees. `core.forests` describes its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, forests, type_rules
from mlrt_ops.core.attributes import Attributes, at_least, one_of
from mlrt_ops.core.axis_maps import AxisMap, KernelUse
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.forests import FEATURE, INDEX, LEFT, NAN_GOES_LEFT, Combine, Forest
from mlrt_ops.core.gradient_rule import NotDifferentiable
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.threads import Threads, check_cancelled
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View

_BLOCK_PATHS = 1 << 14  # NumPy follows this many pairs of a row and a tree at a time.
_BLOCK_SCORES = 1 << 20  # And no more than could reach this many weights.
# NumPy's work: for its many small calls, and then for each split that a row passes.
_FIXED_FLOPS = 400_000
_FLOPS_PER_STEP = 40
_COMBINERS = {"sum": np.add, "min": np.fmin, "max": np.fmax}


def _shape(x: Shape, *operands: Shape, targets: int, **attributes: Any) -> Shape:
    forest = Forest(*operands)
    type_rules.require_vectors(forest.roots, *operands[2:])
    if len(x) != 2 or len(forest.splits) != 2:
        raise RuleError(f"needs matrices of rows and splits, got {list(x)}, {list(forest.splits)}")
    pairs = zip((*forest.splits, *forest.targets), (*forest.thresholds, 4, *forest.weights))  # noqa: B905
    if any(dims.differ(a, b) for a, b in pairs) or forest.leaf_starts == (0,):
        raise RuleError(f"the forest's shapes do not agree: {[list(shape) for shape in operands]}")
    return x[0], targets


def _dtype(x: DType, *operands: DType, **attributes: Any) -> DType:
    if x not in (dtypes.F32, dtypes.F64) or operands != (INDEX, INDEX, x, INDEX, INDEX, x):
        raise RuleError(
            "needs rows, thresholds and weights all of f32 or of f64, and indices of ui32, "
            f"got {type_rules.format_dtypes([x, *operands])}"
        )
    return x


def _find_leaves(x: Array, forest: Forest[Array]) -> Array:
    """The leaf that each row reaches in each tree, as one vector in that order."""
    splits, split_count = forest.splits, len(forest.splits)
    nodes = np.tile(forest.roots.astype(np.intp), len(x))
    paths = np.flatnonzero(nodes < split_count)
    current, rows = nodes[paths], paths // max(1, len(forest.roots))
    while len(paths):
        split = splits.take(current, axis=0)
        value = x[rows, split[:, FEATURE]]
        goes_left = value <= forest.thresholds.take(current)
        if (is_missing := np.isnan(value)).any():
            goes_left[is_missing] = split[is_missing, NAN_GOES_LEFT]
        child = np.where(goes_left, split[:, LEFT], split[:, LEFT + 1])
        if (child <= current).any():
            raise RuleError("a split's child does not come after it, so a tree may have a cycle")
        current = child
        if (is_leaf := current >= split_count).any():
            nodes[paths] = current
            going_on = np.flatnonzero(~is_leaf)
            paths, current, rows = paths[going_on], current[going_on], rows[going_on]
    return nodes - split_count


def _score_block(x: Array, forest: Forest[Array], combine: Combine, scores: Array) -> None:
    leaves = _find_leaves(x, forest)
    starts = forest.leaf_starts[leaves].astype(np.intp)
    counts = forest.leaf_starts[leaves + 1] - starts
    if (starts + counts > len(forest.weights)).any():
        raise RuleError(f"the leaves' starts must ascend from 0 to {len(forest.weights)}")
    entries = forests.ranges(starts, counts)
    rows = np.repeat(np.arange(len(x)), counts.reshape(len(x), -1).sum(1))
    positions = np.ravel_multi_index((rows, forest.targets[entries]), scores.shape)
    # `at` takes the weights in order, so a sum rounds exactly as it does in native code.
    _COMBINERS[combine].at(scores.reshape(-1), positions, forest.weights[entries])


def _run(
    x: Array,
    *operands: Array,
    targets: int,
    combine: Combine,
    steps: int,
    threads: Threads | None = None,
) -> Array:
    forest = Forest(*operands)
    _shape(x.shape, *(array.shape for array in operands), targets=targets)
    scores = np.full((len(x), targets), 0 if combine == "sum" else np.nan, x.dtype)
    paths = min(_BLOCK_PATHS, _BLOCK_SCORES // targets)
    block = max(1, paths // max(1, len(forest.roots)))
    for start in range(0, len(x), block):
        if threads is not None:
            check_cancelled(threads.cancel_flag)
        rows = slice(start, start + block)
        _score_block(x[rows], forest, combine, scores[rows])
    return scores


def _tune(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    """NumPy's form, which stops between blocks of rows if the call is cancelled."""
    return lambda threads, *operands: _run(*operands, **attributes, threads=threads)


def _work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    x, roots = operands[:2]
    steps = x.shape[0] * (roots.size + attributes["steps"])
    return Work(_FIXED_FLOPS + steps * _FLOPS_PER_STEP, traffic(x, result))


def _axis_map(use: KernelUse) -> list[AxisMap]:
    return [[0, None], *use.unmapped(1)]


def _lower(
    emitter: Emitter, shape: Sizes, x: View, *forest: View, combine: Combine, **_: Any
) -> View:
    return emitter.tree_ensemble(x, Forest(*forest), combine, shape)


_EXAMPLE = Forest(
    roots=np.array([0, 2, 4], INDEX),
    splits=np.array([[0, 1, 3, 0], [2, 4, 5, 1], [1, 5, 6, 0]], INDEX),
    thresholds=np.array([0.5, -0.25, 0], np.float32),
    leaf_starts=np.array([0, 1, 3, 4, 4], INDEX),
    targets=np.array([0, 0, 1, 1], INDEX),
    weights=np.array([1, -2, 0.5, 3], np.float32),
)

define(
    # For each row and target: the sum, in the trees' order, of the weights in the row's leaves.
    # The minimum or maximum of no weights is NaN. `steps` is only for pricing: the number of splits
    # that a row is expected to pass, in all the trees.
    "nn.tree_ensemble",
    kind=KernelKind.REDUCTION,
    run=_run,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(7, 7),
    attributes={
        "targets": at_least(1),
        "combine": one_of("sum", "min", "max"),
        "steps": at_least(0, default=0),
    },
    work=_work,
    axis_map=_axis_map,
    lowering=_lower,
    tune=_tune,
    gradient=NotDifferentiable("trees move in steps; use mlrt.stop_gradient on their inputs"),
    examples=[
        example((9, 3), *_EXAMPLE, targets=2, steps=3),
        example((9, 3), *_EXAMPLE, targets=2, steps=3, combine="max"),
    ],
)
