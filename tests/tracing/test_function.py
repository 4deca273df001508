import asyncio
import collections
import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlrt
from tests.tracing.common import ROWS, X, agree, assert_alike, reloaded

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: np.ndarray
    axis: int


@mlrt.function
def doubled(x):
    return x * 2


def test_results_nest_as_the_python_functions_do():
    def f(batch, extra):
        x = batch["x"] + extra[0][0]
        return {"pair": Pair(x.min(), x.max()), "list": [x, (x.T, None)], "n": len(x), "s": "a"}

    agree(f, ({"x": X}, ([X],)), ({"x": X[:1]}, [(X[:1] * 2, X)]))
    agree(lambda b: Batch(b.values.sum(b.axis), 0), (Batch(X, 0),), (Batch(X, 1),))
    agree(lambda x: None, (X,))
    agree(lambda x: ((), {}, [x]), (X,))


def test_arguments_by_name_and_defaults():
    def f(a, b=2, *rest, c=X, **more):
        return a * b - c + sum(rest) + more.get("d", 0)

    compiled = mlrt.function(f)
    for args, kwargs in [
        ((X,), {}),
        ((), {"b": X + 1, "a": X}),
        ((), {"a": X + 1, "b": X}),
        ((X, 3, X, X), {"c": X * 3, "d": 0.5}),
    ]:
        assert_alike(compiled(*args, **kwargs), f(*args, **kwargs))
    with pytest.raises(mlrt.InputError, match="missing a required argument: 'a'"):
        compiled(b=1)


def test_a_new_float_costs_no_trace_unless_python_needs_it():
    assert agree(lambda x, s: (x * s, s + 1), (X, 0.5), (X, 2.5), (X, -0.0)).cached_traces == 1
    branchy = agree(lambda x, s: x * s if s > 1 else -x, (X, 0.5), (X, 2.5), (X, 0.5))
    assert branchy.cached_traces == 2


def test_traced_numbers_do_pythons_arithmetic():
    agree(lambda x, s: (x * (1 - s), s // 2, (s > 1) + (s > 0), np.sqrt(s) * x), (X, 2.5), (X, 0.5))
    agree(lambda x, s: x * len(f"{s}") + len(str(s)), (X, 2.5), (X, 0.125))
    agree(lambda x: (x / x.shape[0], x.shape[0] ** -1), (X,), signatures=[(ROWS,)])


def test_equal_values_of_different_types_are_told_apart():
    x = np.arange(3, dtype=np.int8)
    agree(lambda x, n: (x > 0) * n, (x, 1), (x, True), (x, 1.0), (x, np.int16(1)), (x, np.array(1)))
    agree(lambda x, how: getattr(np, how)(x), (X, "sum"), (X, "abs"))
    agree(lambda x, part: x[part], (X, slice(1)), (X, slice(1, 2)), (X, 1), (X, (0, 1)))
    agree(lambda x, f: f(x), (X, np.sin), (X, np.cos), (X, lambda y: y + 1), (X, lambda y: y - 1))


def test_the_cache_is_bounded_and_keeps_what_was_used_last(caplog):
    traced = []

    @mlrt.function(max_traces=3)
    def total(x):
        traced.append(x.shape[0])
        return x.sum()

    for n in [1, 2, 3, 1, 4, 1, 2, 5, 1]:
        assert total(np.ones(n)) == n
    assert traced == [1, 2, 3, 4, 2, 5] and total.cached_traces == 3
    assert caplog.text.count("more than 3 times") == 1


def test_threads_share_one_trace():
    traced = []
    f = mlrt.function(lambda x: traced.append(1) or x + 1)
    with ThreadPoolExecutor(8) as pool:
        assert [int(y) for y in pool.map(f, np.arange(64))] == list(range(1, 65))
    assert traced == [1]


def test_results_are_the_callers_own():
    constant = np.ones(3)
    f = mlrt.function(lambda x: (x, x, x.T, constant))
    argument = X.copy()
    for result in f(argument):
        result[...] = 9
    assert_alike(f(argument), (X, X, X.T, np.ones(3)))


def test_methods_follow_their_instance():
    class Layer:
        def __init__(self, scale):
            self.scale = scale

        @mlrt.function
        def __call__(self, x):
            return x * self.scale

    first, second = Layer(2), Layer(np.float32(3))
    assert_alike([first(X), second(X), first(X)], [X * 2, X * 3, X * 2])
    first.scale = 5
    assert_alike([first(X), copy.deepcopy(first)(X)], [X * 5, X * 5])


async def test_it_can_be_awaited_under_trio():
    @mlrt.function
    async def outer(x):
        return {"y": await doubled.run(x) + doubled(x)}

    assert_alike(await outer(X), {"y": X * 4})
    assert_alike(await doubled.run(X), X * 2)
    async with mlrt.open_runtime(1) as runtime:
        assert_alike(await runtime.run(outer, x=X), {"y": X * 4})
        assert_alike(await runtime.start(outer.program(ROWS), X)["y"], X * 4)
        assert_alike(await runtime.start(outer, X)["y"], X * 4)


def test_it_can_be_awaited_under_asyncio():
    assert_alike(asyncio.run(doubled.run(X)), X * 2)


def test_it_pickles():
    assert_alike(pickle.loads(pickle.dumps(doubled))(X), X * 2)
    assert_alike(pickle.loads(pickle.dumps(mlrt.function(np.negative)))(X), -X)
    with pytest.raises(mlrt.DeadlineError):
        pickle.loads(pickle.dumps(doubled.with_options(timeout=0)))(X)


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
def test_a_program_names_its_leaves_and_takes_them_flat_or_nested(tmp_path, suffix):
    def f(batch, scale):
        return {"sum": batch["a"] + batch["b"][0], "more": (batch["a"] * scale, 7)}

    program = reloaded(mlrt.trace(f, {"a": ROWS, "b": [ROWS]}, 1.0), tmp_path, suffix)
    assert program.input_names == ("batch.a", "batch.b.0", "scale")
    want = {"sum": X + 1, "more.0": X * 3, "more.1": np.array(7)}
    ones = np.ones_like(X)
    assert_alike(program.run_sync(X, ones, 3), want)
    assert_alike(program.run_sync({"b": [ones], "a": X}, scale=3), want)
    assert_alike(program.run_sync({"batch.a": X, "batch.b.0": ones, "scale": 3}), want)


def test_an_error_at_run_time_names_the_python_line(tmp_path):
    def pick(x, i):
        return x[i]

    line = pick.__code__.co_firstlineno + 1
    with pytest.raises(mlrt.KernelError, match=f"test_function.py:{line}"):
        reloaded(mlrt.trace(pick, X, 0), tmp_path).run_sync(X, 5)


def test_what_cannot_be_an_argument():
    nested = X
    for _ in range(100):
        nested = {"in": nested}
    for argument, message in [
        (nested, "more than 64 deep"),
        (np.ma.array(X), "mask"),
        (X.view(np.matrix), "np.matrix"),
        (np.array(["2020"], "M8[Y]"), "not supported"),
        (ROWS, "belongs in `signatures`"),
    ]:
        with pytest.raises(mlrt.InputError, match=message):
            doubled(argument)
