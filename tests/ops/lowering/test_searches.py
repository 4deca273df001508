"""argmax, argmin, any and all in native code."""

import itertools

import numpy as np
import pytest

import mlrt
from tests.helpers import assert_same

AXES = [None, 0, 1, -1]
SPECIAL = {
    "f": [np.nan, np.inf, -np.inf, -0.0, 1e-42],
    "b": [True],
}


def with_ties(shape, dtype, seed):
    """Few distinct values, and some of the dtype's extremes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    x = rng.integers(0, 2 + seed % 2, shape).astype(dtype)
    if (special := SPECIAL.get(dtype.kind)) is None:
        limits = np.iinfo(dtype)
        special = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    chosen = rng.random(shape) < [0, 0.05, 0.9][seed % 3]
    x[chosen] = rng.choice(np.array(special, dtype), chosen.sum())
    return x


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "bool", "int8", "uint16", "int32", "int64"]
)
def test_searches_match_numpy_at_any_size(dtype, native_plans):
    def search(x):
        searches = itertools.product([np.argmax, np.argmin, np.any, np.all], AXES)
        results = [f(x, axis, keepdims=axis == 1) for f, axis in searches]
        return [*results, np.any(x, (0, 2)), np.all(x, (1, 2)), np.all(x, ()), np.argmax(x.T, 0)]

    program = mlrt.trace(search, mlrt.TensorSpec((None, None, None), dtype))
    shapes = [(2, 3, 5), (3, 2, 16), (5, 7, 9), (1, 1, 1), (2, 17, 33), (4, 40, 70), (3, 19, 17)]
    for seed, shape in enumerate(shapes):
        x = with_ties(shape, dtype, seed)
        assert_same(list(program(x).values()), list(map(np.asarray, search(x))))
    if dtype not in ("int64", "float16"):
        assert program.explain(inputs={"x": x}).native_share == 1 and len(native_plans) >= 7


def test_an_empty_axis_has_a_truth_but_no_extreme(native_plans):
    spec, x = mlrt.TensorSpec((None, None), "float32"), np.ones((3, 0), "f4")
    truths = mlrt.trace(lambda x: [np.any(x * 2, 1), np.all(x * 2, 1), np.argmax(x, 0)], spec)
    assert_same(list(truths(x).values()), [np.any(x, 1), np.all(x, 1), np.argmax(x, 0)])
    with pytest.raises(mlrt.KernelError, match="np.argmax"):
        mlrt.trace(lambda x: np.argmax(np.tanh(x), 1) + 1, spec)(x)
