"""On random programs, the regions that the simulator prices are the regions that run.

The long form: python -m tests.plan.test_priced_regions 1000
"""

import os
import random
import sys
from collections import Counter

import numpy as np
import pytest

import mlrt
from mlrt.costmodel import cost_query
from mlrt.ir.interpreter import interpret
from mlrt.plan.native_region import Extent
from tests.helpers import assert_same, floats
from tests.native_fixtures import spy_on_regions

WIDTH = 32
W = floats(WIDTH, WIDTH, seed=1) / 6


def random_function(seed):
    """Return a function whose control flow follows from shapes or its input `flag`, and a spec."""
    spec = mlrt.TensorSpec(("rows", WIDTH), "float32")
    mine = mlrt.kernel("test.mine", results=[spec])(lambda x: -x)
    scale, total = mlrt.Variable(W), mlrt.Variable(np.float32(0))
    model = mlrt.trace(lambda x: mlrt.cond(x.shape[0] > 9, lambda: np.sin(x @ W), lambda: x), spec)

    def repeat(x, trips, body):
        step = lambda state: (state[0] + 1, body(state[1]))  # noqa: E731
        return mlrt.while_loop(lambda state: state[0] < trips, step, (0, x))[1]

    def updated(a, b):
        a = a.copy()
        a[0] = b[-1]
        return a

    def function(x, flag):
        pure = [
            lambda a, b: np.tanh(a * b + 1),
            lambda a, b: np.sin(a @ W),
            lambda a, b: mlrt.nn.softmax(a @ scale.read()) + b,
            lambda a, b: a[::-1] - b.mean(0),
            lambda a, b: np.concatenate([a, b])[: a.shape[0]].reshape(x.shape),
        ]
        obstacles = [
            lambda a, b: mine(a),
            lambda a, b: (total.assign(a.sum()), b)[1],
            lambda a, b: np.sort(a, 0),
            lambda a, b: a + np.cumsum(b[0]),
            updated,
            lambda a, b: (a.astype("f8") @ W.astype("f8")).astype("f4"),
            lambda a, b: model(a)["output_0"],
            lambda a, b: mlrt.cond(flag > 0, lambda: np.cos(a @ W), lambda: b),
            lambda a, b: repeat(a, 4, lambda x: np.tanh(x @ W)),
            lambda a, b: repeat(a, 3, lambda x: np.sort(np.tanh(x @ W))),
            lambda a, b: repeat(a, flag, lambda x: np.sin(x @ W)),
            lambda a, b: mlrt.spawn(lambda x: np.cos(x @ W), a).result(),
        ]
        rng, values = random.Random(seed), [x]
        share = rng.choice([0, 0.1, 0.3])
        for _ in range(rng.choice([3, 10, 25])):
            move = rng.choice(obstacles if rng.random() < share else pure)
            values.append(move(rng.choice(values[-3:]), rng.choice(values)))
        return values[-1], rng.choice(values)

    return function, spec


def check(seed, region_runs):
    """Compare one program's priced regions with those that run, and return their extents."""
    function, spec = random_function(seed)
    rng, extents = random.Random(seed), []
    rows = rng.choice([2, 40, 300, 2000])
    x, flag = floats(rows, WIDTH, seed=seed), np.array(rng.choice([0, 3]))
    program = mlrt.trace(function, rng.choice([x, spec]), flag)
    question = cost_query.Question({}, {"x": x, "flag": flag}, 2, {}, {}, None)
    priced = cost_query.predict([program._entry], question).prediction.interpreter.placements
    results = []
    for _ in range(2):  # The first call plans under the scheduler; the second may run inline.
        region_runs.clear()
        results.append(list(program(x, flag).values()))
        # An inline attempt that gives up has run some regions once more.
        ran = Counter(region_runs)
        assert ran.keys() == priced.native_runs.keys(), f"seed {seed}"
        assert ran >= priced.native_runs, f"seed {seed}"
        extents += [region.extent for region in ran]
    assert_same(*results)
    assert_same(results[0], interpret(program._module, "main", [x, flag]), 1e-2)
    return extents


def test_the_regions_that_are_priced_are_those_that_run(region_runs):
    extents = Counter(extent for seed in range(60) for extent in check(seed, region_runs))
    assert all(extents[extent] >= 10 for extent in Extent), extents


if __name__ == "__main__":
    os.environ.update(MLRT_NATIVE="strict", MLRT_WORKERS="2")
    runs = spy_on_regions(pytest.MonkeyPatch())
    for seed in range(int(sys.argv[1])):
        check(seed, runs)
