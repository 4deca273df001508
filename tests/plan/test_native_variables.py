"""Variables that are read and written inside native regions."""

import asyncio
import concurrent.futures

import numpy as np
import pytest
import trio

import mlrt
from mlrt.execution.compiled_region import CompiledRegion
from mlrt.plan import thresholds
from mlrt_ops.cpu.thread_pool import IntraOpPool
from tests.helpers import I64, assert_same, floats
from tests.ops.cpu.common import cancel_inside

W = floats(24, 24, seed=1) / 5
H = floats(5, 24)


@pytest.fixture(autouse=True)
def small_regions(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_REGION_NS", 0)


def assert_matches_eager(make, initial, *calls):
    """`make(*variables)` gives a function, which has to do the same when it is traced."""
    eager, traced = ([mlrt.Variable(x) for x in initial] for _ in "ab")
    program = mlrt.trace(make(*traced), *calls[0])
    for inputs in calls:
        want = [np.asarray(x) for x in make(*eager)(*inputs)]
        got = list(program(*inputs).values())
        assert_same(got, want, 1e-4)
        assert_same([v.read() for v in traced], [v.read() for v in eager], 1e-4)
        for variable in traced:
            value = variable.read()
            assert value.flags.c_contiguous and not value.flags.writeable
            assert not any(np.shares_memory(value, x) for x in (*got, *inputs))


def swap(a, b):
    def step(x):
        old = a.read()
        a.assign(b.read())
        b.assign(old)
        return old, np.tanh(x @ W) + a

    return step


def read_between_writes(a, b):
    def step(x):
        before = a.read()
        a.assign(np.tanh(x @ W))
        between = a.read()
        a.assign_add(before)
        b.assign(a * between)
        return before, between, a.read(), b.read()

    return step


def store_one_value_twice(a, b):
    def step(x):
        y = np.tanh(x @ W + a)
        a.assign(y)
        b.assign(y)
        return y, y[::-1]

    return step


def store_views(a, b):
    def step(x):
        y = np.tanh(W @ a.read().T).T
        a.assign(x)
        b.assign(y)
        a[1] = b[0]
        return (np.sin(y),)

    return step


def store_constants(a, b):
    def step(x):
        y = np.tanh((x + a) @ W) * b
        a.assign(H)
        b.assign(np.broadcast_to(x[0], (5, 24)))
        return (y,)

    return step


def write_around_a_branch(a, b):
    def step(x):
        a.assign(np.tanh(x @ W + b))
        y = mlrt.cond(x[0, 0] > 0, lambda: b.assign_add(np.sin(a @ W)), lambda: a * 2)
        a.assign(np.tanh(a @ W) + y)
        return (a + b,)

    return step


def write_in_a_loop(a, b):
    def step(x):
        def trip(at):
            a.assign(np.tanh(a @ W + x))
            b.assign_add(a)
            return at + 1

        mlrt.while_loop(lambda at: at < 9, trip, 0)
        return (np.tanh(a @ W) + b,)

    return step


@pytest.mark.parametrize(
    "make",
    [
        swap,
        read_between_writes,
        store_one_value_twice,
        store_views,
        store_constants,
        write_around_a_branch,
        write_in_a_loop,
    ],
)
def test_reads_and_writes_keep_their_order(make, region_runs):
    calls = [[floats(5, 24, seed=seed)] for seed in range(5)]
    assert_matches_eager(make, [floats(5, 24, seed=7), floats(5, 24, seed=8)], *calls)
    assert sum(bool(region.variables) for region in region_runs) >= 5


def test_a_variable_that_grows_is_planned_once_for_each_bucket(region_runs, templates):
    history = mlrt.Variable(floats(17, 24), shape=(None, 24))

    def attend(x):
        history.assign(np.concatenate([history.read(), np.tanh(x @ W)]))
        return mlrt.nn.softmax(x @ history.read().T) @ history

    program, rows = mlrt.trace(attend, H[:1]), floats(17, 24)
    for seed in range(60):
        x = floats(1, 24, seed=seed)
        rows = np.concatenate([rows, np.tanh(x @ W)])
        assert_same([program(x)["output_0"]], [mlrt.nn.softmax(x @ rows.T) @ rows], 1e-4)
    assert_same([history.read()], [rows], 1e-4)
    assert len(region_runs) == 60 and len(templates) == 1


def test_a_value_of_the_wrong_shape_is_refused(region_runs):
    state = mlrt.Variable(H)
    spec = mlrt.TensorSpec(("rows", 24), "float32")
    program = mlrt.trace(lambda x: (state.assign(np.tanh(x @ W)), x.sum())[1], spec)
    program(H)
    with pytest.raises(mlrt.KernelError, match="a variable"):
        program(H[:4])
    assert_same([state.read()], [np.tanh(H @ W)], 1e-4)
    assert len(region_runs) == 1


def counting(rows=5):
    """Returns a program that adds 1 to each of two variables, and those."""
    first, second = mlrt.Variable(0), mlrt.Variable(np.zeros(24))

    def step(x):
        count = first.assign_add(1)
        second.assign_add(1 + 0 * np.tanh(x @ W)[0])
        return count

    program = mlrt.trace(step, x := floats(rows, 24))
    program(x)
    return program, lambda: (int(first), int(second[0]))


def test_a_failed_call_makes_no_write_twice_and_none_after_the_failure(region_runs):
    before, after = mlrt.Variable(0), mlrt.Variable(H[0])

    def step(x, row):
        before.assign_add(1)
        after.assign(np.tanh(x @ W)[row])
        return before.read()

    program = mlrt.trace(step, H, I64)
    assert program(H, 2)["output_0"] == 1 and len(region_runs) == 1
    with pytest.raises(mlrt.KernelError, match="out of bounds"):
        program(H * 2, 5)
    assert before <= 2
    assert_same([after.read()], [np.tanh(H @ W)[2]], 1e-4)


async def test_a_call_that_is_cancelled_in_its_region_writes_nothing(monkeypatch):
    a, b = mlrt.Variable(0), mlrt.Variable(H[0])

    def step(x):
        a.assign(a + 1)
        b.assign(np.sin(x @ W).sum(0))
        return a.read()

    program = mlrt.trace(step, x := floats(9000, 24))
    assert await cancel_inside(monkeypatch, CompiledRegion, "finish", program, x) == [None]
    assert a == 0 and np.array_equal(b.read(), H[0])


async def test_a_call_in_a_cancelled_scope_writes_nothing():
    program, counts = counting()
    with trio.CancelScope() as scope:
        scope.cancel()
        await program.run(H)
    assert scope.cancelled_caught and counts() == (1, 1)
    with pytest.raises(mlrt.DeadlineError):
        await program.with_options(timeout=0).run(H)
    assert counts() == (1, 1)


def test_an_inline_call_that_has_written_is_not_cancelled_afterwards():
    program, counts = counting()

    async def main():
        task = asyncio.create_task(program.run(H))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert counts() == (1, 1) and asyncio.run(main()) == (counts() == (1, 1))


def test_an_update_runs_again_if_another_call_writes_first(monkeypatch):
    program, counts = counting()
    launch, meddled = IntraOpPool.launch, []

    def meddle(*arguments):
        if not meddled:
            meddled.append(1)
            next(iter(program.variables.values())).assign_add(10)
        return launch(*arguments)

    monkeypatch.setattr(IntraOpPool, "launch", meddle)
    assert program(H)["output_0"] == 12 and counts() == (12, 2)


@pytest.mark.parametrize("rows", [5, 3000])
def test_concurrent_updates_lose_no_count(rows):
    (program, counts), x = counting(rows), floats(rows, 24)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: int(program(x)["output_0"]), range(300)))
    assert sorted(seen) == list(range(2, 302)) and counts() == (301, 301)


def test_a_profiled_call_writes_once():
    program, counts = counting()
    with mlrt.profile():
        program(H)
    assert counts() == (2, 2)


def test_a_stream_sees_the_writes_before_it():
    state = mlrt.Variable(H)

    def step(x):
        state.assign(np.tanh(x @ W))
        other = mlrt.spawn(lambda: state.assign_add(np.tanh(state @ W)))
        return other.result(), np.tanh(state @ W)

    updated = np.tanh(H @ W) + np.tanh(np.tanh(H @ W) @ W)
    assert_same(list(mlrt.trace(step, H)(H).values()), [updated, np.tanh(updated @ W)], 1e-4)
