import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt import TensorSpec, Variable
from tests.helpers import I64, op_names
from tests.tracing.common import VECTOR, X, assert_alike, reloaded


def slow_kernel():
    """Returns its operand. It is costly enough for a stream and a worker of its own."""
    return mlrt.kernel("test.slow", results=[I64], cost=10**7, pure=True)(lambda x: x)


def test_traced_code_does_what_eager_code_does():
    def run(wrap):
        mean, recent = Variable(np.zeros(3, np.float32)), Variable([0.0], shape=(None,))

        @wrap
        def step(x):
            before = mean.read()
            mean.assign_add(0.5 * (x.mean(axis=0) - mean))
            mean[0] = mean[1]
            recent.update(lambda old: np.append(old, x.sum())[-3:])
            mlrt.cond(x.sum() > 0, lambda: mean.assign(mean * 2), lambda: None)
            return before, mean.assign_sub(1), recent.sum()

        return [step(X * k) for k in (1, -2, 3, 4)], mean.read(), recent.read()

    assert_alike(run(mlrt.function), run(lambda step: step))


async def test_a_thousand_concurrent_calls_add_a_thousand():
    count = Variable(0)
    add = mlrt.function(lambda: count.assign_add(1))
    counts = []

    async def call():
        counts.append(int(await add.run()))

    async with trio.open_nursery() as nursery:
        for _ in range(1000):
            nursery.start_soon(call)
    assert count.read() == 1000 and sorted(counts) == list(range(1, 1001))


def test_updates_from_threads_are_atomic_even_while_they_compute():
    counts = Variable(np.zeros(200_000, np.int32))  # Adding to these lets go of the GIL.
    add = mlrt.trace(lambda: counts.assign_add(1)[0])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: add() if i % 10 else counts.assign_add(1), range(1000)))
    assert (counts.read() == 1000).all()


def test_reads_and_writes_keep_program_order_across_streams():
    slow, v = slow_kernel(), Variable(0)

    def f(x):
        v.assign(slow(slow(x)))
        first = slow(v)
        v.assign(slow(x + 1))
        second = slow(v + 0)
        v.assign_add(slow(x * 10))
        return first, second, v.read()

    program = mlrt.trace(f, I64)
    assert "mlrt.await_control" in program.text()

    async def test(runtime):
        started = [int(await future) for future in runtime.start(program, 2).values()]
        return [*map(int, (await runtime.run(program, 1)).values()), *started]

    for results in mlrt.testing.explore(test, 40):
        assert results == [1, 2, 12, 2, 3, 23]


def test_rows_and_spawned_streams_that_write_are_ordered():
    slow, digits = slow_kernel(), Variable(0)

    def push(digit):
        digits.assign(digits * 10 + slow(digit))

    def f(row):
        digits.assign(0)
        mlrt.map(push, row)
        mlrt.spawn(push, 9).result()
        return digits

    program = mlrt.trace(f, np.arange(4))

    async def test(runtime):
        return int((await runtime.run(program, [1, 2, 3, 4]))["output_0"])

    assert set(mlrt.testing.explore(test, 20)) == {12349}


def test_an_immutable_variable_folds_and_a_mutable_one_does_not():
    fixed, free = Variable(X, mutable=False), Variable(X)
    assert op_names(mlrt.trace(lambda x: x + np.exp(fixed).sum(0), X)) == ["np.add"]
    program = mlrt.trace(lambda x: x + free, X)
    free.assign(X * 2)
    assert_alike(program(X)["output_0"], X * 3)
    for write in (lambda: fixed.assign(X), lambda: mlrt.trace(lambda x: fixed.assign_add(x), X)):
        with pytest.raises(mlrt.Error, match="not mutable"):
            write()


def test_nothing_shares_a_variables_memory():
    source = X.copy()
    v = Variable(source)
    swap = mlrt.function(lambda x: (v.read(), v.assign(x), v.update(lambda old: x))[::2])
    for result in swap(source):
        result[...] = 7
    source[...] = 9
    assert_alike(v.read(), X)
    with pytest.raises(ValueError, match="read-only"):
        v.read()[0] = 1
    copy.deepcopy(v).assign(source)
    assert_alike(v.read(), X)


def test_a_write_that_does_not_fit_changes_nothing():
    v = Variable([1, 2], "int32", name="pair")
    at_run_time = mlrt.trace(v.assign, TensorSpec((None,), "int32"))
    for write in (
        lambda: v.assign([1, 2, 3]),
        lambda: v.assign(np.ones(2)),
        lambda: v.assign_add(0.5),
        lambda: mlrt.trace(lambda x: v.assign(x), VECTOR),
        lambda: at_run_time([1]),
    ):
        with pytest.raises(mlrt.Error, match="pair"):
            write()
    assert v.read().tolist() == [1, 2]


def test_an_update_may_only_compute():
    noisy, v = mlrt.kernel("test.noisy", results=[I64])(lambda x: x), Variable(0)
    with pytest.raises(mlrt.TraceError, match="test_variables.py"):
        mlrt.trace(lambda: v.update(noisy))


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_a_saved_program_has_variables_of_its_own(tmp_path, suffix):
    count = Variable(5, name="count")
    functions = {"add": lambda: count.assign_add(1), "get": count.read}
    loaded = reloaded(
        mlrt.export({k: mlrt.function(f) for k, f in functions.items()}), tmp_path, suffix
    )
    loaded["add"]()
    mlrt.function(lambda: [loaded["add"](), loaded["add"]()])()
    assert loaded["get"]()["output_0"] == loaded.variables["count"] == 8 and count == 5
