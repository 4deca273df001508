"""Symbolic sizes, the replay of their record, and the cache that holds what it gives."""

import math
import operator
import random

import pytest

from mlrt_ops.core import bounded_cache, symbolic
from mlrt_ops.core.size_program import MISS, SizeProgram
from mlrt_ops.core.symbolic import ShapeEnv, actual, nominal, pack, quotient, same


def sizes(*values):
    env = ShapeEnv()
    return env, *[env.input(value, 6) for value in values]


def compute(seed, *inputs):
    """Random arithmetic, whose branches depend on its values."""
    rng, values = random.Random(seed), list(inputs)
    ops = [operator.add, operator.sub, operator.mul, symbolic.minimum, symbolic.maximum]
    tests = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    for _ in range(10):
        a, b = rng.choice(values), rng.choice([*values, rng.randint(-4, 9)])
        a, b = rng.choice([(a, b), (b, a)])
        kind, op, test = rng.random(), rng.choice(ops), rng.choice(tests)
        divide = rng.choice([operator.floordiv, operator.mod])
        if kind < 0.3:
            values.append(divide(a, b) if b else abs(a))
        elif kind < 0.45:
            values.append(a + 1 if test(a, b) else -b)
        else:
            values.append(op(a, b))
    return pack(values)


def test_a_replay_gives_what_plain_integers_would_or_misses():
    rng, hits = random.Random(0), 0
    for seed in range(300):
        env, *inputs = sizes(*(first := rng.choices(range(7), k=3)))
        program = SizeProgram(env, compute(seed, *inputs))
        assert program.run(first) == compute(seed, *first)
        for other in (rng.choices(range(7), k=3) for _ in range(20)):
            if (replayed := program.run(other)) is not MISS:
                assert replayed == compute(seed, *other), (seed, first, other)
                hits += 1
    assert 1500 < hits < 5000


def test_equal_polynomials_are_the_same_without_a_guard():
    env, a, b = sizes(4, 4)
    assert (a + b) * (a - b) is a * a - b * b and type(a - a) is int
    assert same((6 * a + 7) // 3, 2 * a + 2) and same(quotient(a * b + a, a), b + 1)
    assert not same(a, b) and quotient(a, 2) is None and not env.guards


def test_a_guard_of_equality_makes_two_sizes_the_same():
    env, a, b = sizes(4, 8)
    assert 2 * a == b and same(b * 3, a * 6)
    program = SizeProgram(env, a + b)
    assert program.run([5, 10]) == 15 and program.run([5, 11]) is MISS


@pytest.mark.parametrize("read", [int, float, range, lambda n: [0] * n, math.sqrt])
def test_reading_a_value_pins_it(read):
    env, a, b = sizes(4, 5)
    assert read(a) == read(4)
    program = SizeProgram(env, b)
    assert program.run([4, 9]) == 9 and program.run([5, 5]) is MISS


def test_a_size_cannot_be_a_key():
    with pytest.raises(TypeError):
        hash(sizes(4)[1])


def test_nominal_values_do_not_depend_on_the_first_sizes():
    for first in (3, 16):
        env, a = sizes(first)
        tiles = symbolic.derive(math.isqrt, a * a + 1) // 2
        assert (actual(tiles), nominal(tiles), env.guards) == (first // 2, 3, [])


def test_a_derived_function_gets_only_sizes_that_passed_the_guards_before_it():
    env, a = sizes(4)
    assert a > 3
    low, high = symbolic.unpack(symbolic.derive(divmod, 99, a - 3))
    program = SizeProgram(env, low + high)
    assert program.run([13]) == 18 and program.run([3]) is MISS


def test_a_full_cache_drops_what_was_used_least_recently(monkeypatch):
    monkeypatch.setattr(bounded_cache, "MAX_ENTRIES", 4)
    cache = bounded_cache.LruCache()
    for key in range(9):
        cache.put(key, key or None)
        assert cache.get(0, MISS) is None
    assert [key for key in range(9) if cache.get(key, MISS) is not MISS] == [0, 6, 7, 8]
