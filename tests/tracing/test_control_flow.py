import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt import TensorSpec
from tests.helpers import I64, SQUARE
from tests.tracing.common import ROWS, VECTOR, X, agree, assert_alike, reloaded

TALL = np.linspace(-1, 3, 15, dtype=np.float32).reshape(5, 3)


@pytest.fixture
def wait():
    """A kernel that returns its operand, after that many seconds."""

    @mlrt.kernel("test.wait", results=[I64])
    async def wait(seconds):
        await trio.sleep(int(seconds))
        return seconds

    return wait


def everywhere(function, tmp_path):
    """Checks fixed and named sizes, and programs loaded from both kinds of file."""
    calls = [(X,), (-X,), (TALL,)]
    agree(function, *calls)
    program = agree(function, *calls, signatures=[(ROWS,)]).program()
    for suffix in (".mlrt", ".mlir"):
        assert_alike(reloaded(program, tmp_path, suffix).run_sync(TALL), program.run_sync(TALL))


def test_cond_and_case(tmp_path):
    def f(x):
        shift = x.mean()
        inner = lambda y: mlrt.cond(y.max() > 2, lambda: y[1:] - shift, lambda: y * y.shape[0])  # noqa: E731
        a = mlrt.cond(x.sum() > 0, lambda y: {"y": inner(y), "n": 1}, lambda y: {"y": y, "n": 2}, x)
        return a["y"] * a["n"], mlrt.case(x[0].argmax(), [np.sin, np.cos, np.abs], x)

    everywhere(f, tmp_path)


def test_only_the_chosen_branch_runs():
    get = mlrt.function(lambda x, i: mlrt.cond(i < len(x), lambda: x[i], lambda: x[0] * 0))
    assert [get(X[1], np.int64(i)) for i in (2, 7)] == [3, 0]
    with pytest.raises(mlrt.KernelError, match="out of range"):
        mlrt.function(lambda i: mlrt.case(i, [lambda: 1]))(np.int64(-1))


def test_while_loop_with_sizes_that_change(tmp_path):
    def f(x):
        def step(state):
            state["rows"] = np.concatenate([state["rows"], state["rows"][-1:] + x.max()])
            state["total"] += state["rows"].sum()
            return state

        return mlrt.while_loop(lambda s: s["rows"].shape[0] < 7, step, {"rows": x, "total": 0})

    everywhere(f, tmp_path)


def test_loops_nest_and_may_make_no_trip():
    def collatz(n):
        def step(s):
            return mlrt.cond(s[0] % 2 == 0, lambda: s[0] // 2, lambda: 3 * s[0] + 1), s[1] + 1

        return mlrt.while_loop(lambda s: s[0] != 1, step, (n, 0))[1]

    assert agree(collatz, (np.int64(27),), (np.int64(1),))(np.int64(27)) == 111
    agree(lambda ns: mlrt.map(collatz, ns), (np.arange(1, 40),))


def test_a_deadline_ends_an_endless_loop():
    endless = mlrt.function(lambda x: mlrt.while_loop(lambda y: True, np.negative, x))
    with pytest.raises(mlrt.DeadlineError):
        endless.with_options(timeout=0.02)(X)


def test_map(tmp_path):
    def f(x):
        return mlrt.map(lambda r: {"dot": x @ r[0], "n": r[1] + 1}, (x, x.argmax(axis=1)))

    everywhere(f, tmp_path)
    empty = mlrt.trace(f, ROWS).run_sync(X[:0])
    assert empty["dot"].shape == (0, 0) and empty["n"].shape == (0,)
    pairs = mlrt.trace(lambda a, b: mlrt.map(sum, [a, b]), VECTOR, TensorSpec((None,), "f4"))
    with pytest.raises(mlrt.KernelError):
        pairs.run_sync([1, 2], [1, 2, 3])


def test_tensor_lists(tmp_path):
    def f(x):
        def step(state):
            i, positives = state
            positives.append(x[i][x[i] > 0])
            return i + 1, positives

        empty = mlrt.TensorList(element=TensorSpec((None,), "float32"))
        positives = mlrt.while_loop(lambda s: s[0] < x.shape[0], step, (0, empty))[1]
        return (
            positives.concatenate(),
            positives.length(),
            empty.length(),
            mlrt.map(np.sum, positives),
        )

    everywhere(f, tmp_path)

    def longer(items):
        items = items.copy()
        items.append(items[0] * 2)
        return items

    ragged = mlrt.TensorList([X[0], X[1, :1]])
    assert_alike(list(mlrt.function(longer)(ragged)), list(longer(ragged)))
    program = reloaded(mlrt.trace(longer, ragged), tmp_path)
    assert_alike(program.run_sync([X[0, :2]])["output_0"], [X[0, :2], X[0, :2] * 2])


async def test_kernels_and_rows_overlap_with_no_annotation(wait, autojump_clock):
    assert await mlrt.function(lambda a, b: wait(a) + wait(wait(b))).run(*np.array([5, 2])) == 7
    assert trio.current_time() == 5
    await mlrt.function(lambda xs: mlrt.map(wait, xs, limit=3)).run(np.full(6, 10))
    assert trio.current_time() == 25


async def test_a_timeout_or_an_error_falls_back(wait, autojump_clock):
    f = mlrt.function(lambda x: mlrt.try_call(wait, -1, x, timeout=3))
    assert [await f.run(np.int64(s)) for s in (2, 50)] == [2, -1]
    assert trio.current_time() == 5
    with pytest.raises(mlrt.DeadlineError):
        await f.with_options(timeout=1).run(np.int64(2))
    get = mlrt.function(lambda x, i: mlrt.try_call(lambda: x[i], lambda: x[0]))
    assert [await get.run(X[1], np.int64(i)) for i in (2, 7)] == [3, 1]


def test_spawn_promise_and_await(wait, tmp_path):
    async def f(x):
        promise, future = mlrt.promise(I64)
        consumer = mlrt.spawn(lambda: {"y": wait(future.result()) * 10})
        mlrt.spawn(lambda n: promise.set(wait(n) + 1), x)
        return (await consumer)["y"] + await future

    program = reloaded(mlrt.trace(f, I64), tmp_path)

    async def test(runtime):
        return int((await runtime.run(program, 2))["output_0"])

    assert set(mlrt.testing.explore(test, 10)) == {33}


def test_a_promise_is_set_exactly_once_and_cycles_are_reported():
    def never(x):
        return mlrt.promise(ROWS)[1].result()

    def twice(x):
        promise = mlrt.promise()[0]
        promise.set(x), promise.set(x)

    def cycle(x):
        promise, future = mlrt.promise(ROWS)
        promise.set(future.result())

    for function in (never, twice):
        with pytest.raises(mlrt.TraceError, match="test_control_flow.py.*promise"):
            mlrt.trace(function, X)
    with pytest.raises(mlrt.DeadlockError, match="test_control_flow.py"):
        mlrt.function(cycle)(X)


def test_loaded_programs_and_kernels_compile_into_one(tmp_path):
    @mlrt.kernel("test.halves", results=[VECTOR, VECTOR])
    def halves(x, scale=1):
        return x[::2] * scale, x[1::2]

    square = reloaded(mlrt.parse(SQUARE), tmp_path)
    norm = mlrt.trace(lambda v: {"unit": v / np.linalg.norm(v)}, VECTOR)

    def f(x):
        even, odd = halves(np.tile(x.ravel(), 2), scale=np.float32(2))
        return norm(v=square(even)["y"] + square.run_sync({"x": odd})["y"])["unit"]

    everywhere(f, tmp_path)
    with pytest.raises(mlrt.TraceError, match="test_control_flow.py.*f32.*f64"):
        mlrt.trace(lambda x: square(x), np.ones(2))
    with pytest.raises(mlrt.TraceError, match="mlrt.try_call"):
        mlrt.trace(lambda x: square.with_options(timeout=1)(x), VECTOR)


def test_a_called_programs_checks_still_run():
    add = mlrt.trace(np.add, VECTOR, VECTOR)
    outer = mlrt.trace(lambda a, b: add(a, b), *[TensorSpec((None,), "float32")] * 2)
    assert outer.run_sync([1], [2])["output_0"] == 3
    with pytest.raises(mlrt.Error, match="is 1 elsewhere"):
        outer.run_sync([1], [2, 3])


def test_an_onnx_model_inside_a_traced_function(minilm):
    model = mlrt.load(minilm)

    def embed(ids):
        outputs = model(ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
        return outputs["last_hidden_state"].mean(axis=1)

    ids = np.array([[101, 7592, 2088, 102]])
    compiled = mlrt.function(embed, signatures=[(TensorSpec(("texts", "length"), "int64"),)])
    np.testing.assert_allclose(compiled(ids), embed(ids), atol=1e-5)


def test_branches_and_fallbacks_may_give_different_strings():
    names = np.array(["a", "b"], object)

    @mlrt.function
    def label(i):
        name = mlrt.try_call(lambda: np.asarray(names, like=i)[i], "unknown")
        return name, mlrt.cond(i > 0, lambda: ("up", "same"), lambda: ("down", "same"))

    assert label(np.array(0)) == ("a", ("down", "same"))
    assert label(np.array(5)) == ("unknown", ("up", "same"))
    assert label.cached_traces == 1
