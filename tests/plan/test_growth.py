"""Caches that loops and variables append to in place, and attention on repeated heads."""

import numpy as np
import pytest

import mlrt
from mlrt.plan import thresholds
from mlrt_ops.host import growth
from tests.helpers import floats
from tests.ops.cpu.common import lower_whole

HEADS, WIDTH = 2, 8
CACHE = mlrt.TensorSpec((1, HEADS, "past", WIDTH), "float32")
WEIGHTS = floats(WIDTH, WIDTH, seed=1) / 3


@pytest.fixture(params=["numpy", "native"])
def stores(request, monkeypatch):
    """A list that gets the size of each new store, when appends run in NumPy and natively."""
    if request.param == "native":
        monkeypatch.setattr(thresholds, "MIN_REGION_NS", 0)
    sizes = []

    class Counted(growth._Store):
        def __new__(cls, size, dtype):
            sizes.append(size)
            return np.ndarray.__new__(cls, size, dtype)

    monkeypatch.setattr(growth, "_Store", Counted)
    return sizes


def attend(cache, x):
    cache = np.concatenate([cache, np.tanh(x @ WEIGHTS)], 2)
    return cache, mlrt.nn.softmax(x @ np.swapaxes(cache, 2, 3)) @ cache


def attend_repeatedly(cache, x, steps):
    for _ in range(steps):
        cache, x = attend(cache, x)
    return cache, x


def test_an_append_changes_no_existing_array():
    first = growth.append(np.zeros((2, 3)), np.ones((2, 1)), axis=-1)
    second = growth.append(first, np.full((2, 1), 2.0), axis=1)
    other = growth.append(first, np.full((2, 1), 3.0), axis=1)
    part = growth.append(second[:, 1:], np.full((2, 1), 4.0), axis=1)
    assert np.shares_memory(first, second) and not np.shares_memory(second, other)
    rows = [x[1].tolist() for x in (first, second, other, part)]
    assert rows == [[0, 0, 0, 1], [0, 0, 0, 1, 2], [0, 0, 0, 1, 3], [0, 0, 1, 2, 4]]
    assert not second.flags.writeable


@pytest.mark.parametrize("seed", range(5))
def test_random_appends_to_any_earlier_array_equal_concatenation(seed):
    rng, start = np.random.default_rng(seed), floats(2, 2, 2)
    pairs = [(start, start)]
    for _ in range(60):
        got, want = pairs[-1 if rng.random() < 0.7 else rng.integers(len(pairs))]
        if rng.random() < 0.15:
            order = rng.permutation(3)
            got, want = got.transpose(order), want.transpose(order)
        axis = int(rng.choice([1, 1, 1, -1, 0]))
        more = rng.random(want.take(range(rng.integers(2)), axis).shape, np.float32)
        pairs.append((growth.append(got, more, axis=axis), np.concatenate([want, more], axis)))
    for got, want in pairs:
        np.testing.assert_array_equal(got, want, strict=True)


def test_mixed_dtypes_and_wrong_shapes_act_as_in_concatenation():
    assert growth.append(np.int32([1]), np.float64([0.5]), axis=0).tolist() == [1, 0.5]
    with pytest.raises(ValueError, match="must match exactly"):
        growth.append(np.zeros((2, 3)), np.zeros((1, 1)), axis=0)


@pytest.mark.parametrize("calls_a_program", [False, True])
@pytest.mark.parametrize("past", [0, 5])
def test_a_loop_copies_its_cache_only_when_the_store_is_full(stores, past, calls_a_program):
    x, cache = floats(1, HEADS, 1, WIDTH), floats(1, HEADS, past, WIDTH)
    step = mlrt.function(attend) if calls_a_program else attend

    def decode(cache, x, steps):
        body = lambda state: (state[0] + 1, *step(*state[1:]))  # noqa: E731
        return mlrt.while_loop(lambda state: state[0] < steps, body, (0, cache, x))[1:]

    outputs = list(mlrt.trace(decode, CACHE, x, np.int64(0))(cache, x, 100).values())
    for got, want in zip(outputs, attend_repeatedly(cache, x, 100), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
        assert got.flags.c_contiguous and got.flags.writeable and not growth.is_grown(got)
    assert 1 <= len(stores) <= 20  # The call may start inline, and again under the scheduler.


def lengthen(x):
    return np.concatenate([x, np.tanh(x[-1:]) + 1])


def repeat_body(body, state, trips):
    step = lambda state: (state[0] + 1, body(state[1]))  # noqa: E731
    return mlrt.while_loop(lambda state: state[0] < trips, step, (0, state))[1]


# A loop's body, and the rank of what it carries.
BODIES = {
    "vstack": (lambda x: np.vstack([x, np.tanh(x[-1]) + 1]), 2),
    "hstack": (lambda x: np.hstack([x, np.tanh(x[-1]) + 1]), 1),
    "append": (lambda x: np.append(x, np.tanh(x[-1]) + 1), 1),
    "cond": (lambda x: mlrt.cond(x[-1, 0] > 0, lengthen, lambda x: x, x), 2),
    "after an inner loop": (lambda x: lengthen(repeat_body(lengthen, x, 3)), 2),
}


@pytest.mark.parametrize(("body", "rank"), BODIES.values(), ids=BODIES)
def test_other_ways_to_append_are_in_place(stores, body, rank):
    x, loop = np.ones((2,) * rank, np.float32), lambda x, trips: repeat_body(body, x, trips)
    program = mlrt.trace(loop, mlrt.TensorSpec(("n", 2)[:rank], "float32"), np.int64(0))
    np.testing.assert_allclose(program(x, 60)["output_0"], loop(x, 60), rtol=1e-5)
    assert 1 <= len(stores) <= 30  # Copying at every trip would make 60 or more.


def test_a_short_body_with_independent_caches_appends_in_place(stores):
    def loop(x, trips):
        return repeat_body(lambda pair: (lengthen(pair[0]), lengthen(pair[1])), (x, x * 2), trips)

    x = floats(2, 64)
    program = mlrt.trace(loop, mlrt.TensorSpec(("n", 64), "float32"), np.int64(0))
    for got, want in zip(program(x, 60).values(), loop(x, 60), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert 2 <= len(stores) <= 30


def test_values_from_earlier_trips_are_kept(stores):
    def prefixes(x):
        def body(state):
            index, row, sums = state
            longer = np.concatenate([row, row[-1:] * 2])
            changed = row.copy()
            changed[0] = -1
            return index + 1, longer, sums + changed.sum() + np.tanh(longer).sum()

        return mlrt.while_loop(lambda state: state[0] < 9, body, (0, x, np.float32(0)))[1:]

    x = np.float32([1, 0.5])
    got = mlrt.trace(prefixes, mlrt.TensorSpec(("n",), "float32"))(x)
    for actual, expected in zip(got.values(), prefixes(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("how", ["assign", "update"])
def test_a_variable_is_appended_to_in_place(stores, how, tmp_path):
    start, x = floats(1, HEADS, 0, WIDTH), floats(1, HEADS, 1, WIDTH)
    cache = mlrt.Variable(start, shape=(1, HEADS, None, WIDTH), name="cache")

    def step(x):
        if how == "assign":
            longer, result = attend(cache.read(), x)
            cache.assign(longer)
            return result
        longer = cache.update(lambda old: np.concatenate([old, np.tanh(x @ WEIGHTS)], 2))
        return mlrt.nn.softmax(x @ np.swapaxes(longer, 2, 3)) @ longer

    program, y = mlrt.trace(step, x), x
    for count in range(60):
        y = program(y)["output_0"]
        if count == 20:
            early = cache.read()
    want, _ = attend_repeatedly(start, x, 60)
    np.testing.assert_allclose(cache.read(), want, atol=1e-4)
    np.testing.assert_allclose(early, want[:, :, :21], atol=1e-4)
    assert 1 <= len(stores) <= 6
    program.save(tmp_path / "step.mlrt")
    np.testing.assert_allclose(
        mlrt.load(tmp_path / "step.mlrt")(y)["output_0"], program(y)["output_0"], atol=1e-5
    )


def test_writing_to_a_result_changes_no_variable(stores):
    log = mlrt.Variable(np.zeros(0, np.float32), shape=(None,))

    def record(x):
        log.assign(longer := np.concatenate([log.read(), np.tanh(x) + 1]))
        return longer

    program = mlrt.trace(record, np.zeros(1, np.float32))
    for _ in range(6):
        program(np.zeros(1, np.float32))["output_0"][:] = 7
    assert log.read().tolist() == [1] * 6


def test_a_failed_call_leaves_the_cache_as_it_was(stores):
    log = mlrt.Variable(np.zeros(0, np.float32), shape=(None,))

    def record(x, index):
        longer = np.concatenate([log.read(), np.tanh(x) * 0 + x])
        picked = longer[index]
        log.assign(np.concatenate([longer, picked[None]]))
        return picked

    program = mlrt.trace(record, np.zeros(1, np.float32), np.int64(0))
    program(np.float32([1]), 0), program(np.float32([2]), 2)
    with pytest.raises(mlrt.KernelError):
        program(np.float32([9]), 99)
    program(np.float32([3]), 0)
    assert log.read().tolist() == [1, 1, 2, 2, 3, 1]


def expand(x, count):
    batch, heads, length, width = x.shape
    wide = np.broadcast_to(x[:, :, None], (batch, heads, count, length, width))
    return wide.reshape(batch, heads * count, length, width)


REPEATS = {"expand": expand, "repeat": lambda x, count: np.repeat(x, count, 1)}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
@pytest.mark.parametrize(("batch", "queries", "scale"), [(1, 1, 1), (2, 1, 0.5), (2, 9, 0.5)])
def test_grouped_query_attention_does_not_copy_each_head(repeat, batch, queries, scale):
    def attention(q, keys, values):
        scores = q @ (np.swapaxes(repeat(keys, 4), 2, 3) * np.float32(scale))
        return mlrt.nn.softmax(scores) @ repeat(values, 4)

    q = floats(batch, 8, queries, 32)
    keys, values = (floats(batch, 2, 300, 32, seed=seed) for seed in (1, 2))
    program = mlrt.trace(attention, q, keys, values)
    got = program(q, keys, values)["output_0"]
    np.testing.assert_allclose(got, attention(q, keys, values), atol=1e-4)
    commands = lower_whole(
        program._module, *((x.dtype, x.shape, x.strides) for x in (q, keys, values))
    )
    assert max(step.output.buffer.size for step in commands.steps) < 2 * keys.nbytes


def test_a_repeat_that_is_also_read_otherwise_is_still_made(native_plans):
    def both(q, keys):
        repeated = expand(keys, 2)
        return (
            q @ np.swapaxes(repeated, 2, 3),
            repeated[:, 1:] + 1,
            np.exp(repeated),
            q[0] @ repeated[0].mT,
        )

    q, keys = floats(1, 4, 3, 16), floats(1, 2, 20, 16, seed=1)
    for got, want in zip(mlrt.trace(both, q, keys)(q, keys).values(), both(q, keys), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    assert native_plans
