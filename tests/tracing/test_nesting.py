"""Nested control flow is traced a few times, however deep it is, and gets the same types."""

import random

import numpy as np
import pytest

import mlrt
from mlrt.text.printer import print_module
from mlrt.tracing.control_flow.loop_types import LoopTypes
from tests.tracing.common import assert_alike, record

VECTOR = np.array([0.5, 0.25, 0.75], np.float32)


def once(step, start):
    return mlrt.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, step(s[1])), (0, start))[1]


def two_totals(inner, x):
    count, total = once(lambda s: (s[0] + x.argmax(), s[1] + inner(x + s[1])), (0, 0.0))
    return total * (count > 0)


LEVELS = {
    "number": lambda inner, x: once(lambda s: s / 2 + inner(x + s), 0.0),
    "float64": lambda inner, x: once(lambda s: s + inner(x.astype(float) + s), 0),
    "two dtypes": two_totals,
    "growth": lambda inner, x: once(lambda s: np.append(s, inner(s)), x[:2]).mean(),
    "condition": lambda inner, x: mlrt.while_loop(lambda s: inner(x + s) > 99, np.sin, x[0]),
    "branch": lambda inner, x: once(lambda s: s + mlrt.cond(x[0] > 0, inner, np.sum, x), 0.0),
    "map": lambda inner, x: once(lambda s: s + mlrt.map(inner, x[None]).sum(), 0.0),
}


def nested(level, depth, runs):
    def innermost(x):
        runs.append(1)
        return np.sin(x).sum()

    inner = nested(level, depth - 1, runs) if depth > 1 else innermost
    return lambda x: level(inner, x)


@pytest.mark.parametrize("transform", [lambda f: f, mlrt.grad], ids=["plain", "grad"])
@pytest.mark.parametrize("name", LEVELS)
def test_each_level_costs_one_more_run(name, transform):
    depth, runs = 6, []
    program = mlrt.trace(transform(nested(LEVELS[name], depth, runs)), VECTOR)
    assert len(runs) <= depth + 1
    assert len(program.text().splitlines()) < 500 * depth


@pytest.mark.parametrize("name", LEVELS)
def test_nested_loops_give_what_python_does(name):
    f = nested(LEVELS[name], 3, [])
    assert_alike(mlrt.function(f)(VECTOR), f(VECTOR))


def test_a_condition_sees_the_sizes_that_are_fixed_where_it_runs():
    def f(x):
        return mlrt.while_loop(lambda s: s.sum() < len(s), lambda s: x + s.sum(), x[:2])

    assert_alike(mlrt.function(f)(VECTOR), f(VECTOR))


def random_nest(rng, depth):
    """Loops whose Python numbers meet arrays of several dtypes, and the outer loops' state."""
    inner = random_nest(rng, depth - 1) if depth else lambda values: values[-1]
    starts = [rng.choice([0, 0.0]) for _ in range(2)]
    addends = [(rng.choice([np.abs, abs, abs]), rng.randrange(-4, 3)) for _ in starts]
    result = rng.randrange(2)

    def loop(values):
        def step(state):
            visible = [*values, *state]
            visible.append(inner(visible))
            return [
                s + apply(visible[index]) for s, (apply, index) in zip(state, addends, strict=True)
            ]

        return once(step, starts)[result]

    return loop


def outcome(seed):
    nest = random_nest(random.Random(seed), 2)
    try:
        module = record(lambda *arrays: nest(arrays), *(np.ones((), t) for t in ("f4", "f4", "i8")))
    except mlrt.TraceError:
        return None
    return [
        line.partition("(")[2] for line in print_module(module).splitlines() if "func.func" in line
    ]


@pytest.mark.parametrize("seed", range(30, 70))
def test_remembering_does_not_change_the_types(seed, monkeypatch):
    remembered = outcome(seed)
    monkeypatch.setattr(LoopTypes, "for_current_loop", lambda *_: LoopTypes(None))
    assert remembered == outcome(seed)
