import json
import sys
from collections import UserDict

import numpy as np
import pytest
import trio.testing

import mlrt
from mlrt import TensorSpec
from mlrt.cli import main
from tests.tracing.common import ROWS, VECTOR, X, agree, assert_alike, reloaded

IDS = TensorSpec((None,), "int64")


def centre(x):
    return (x - x.sum(axis=0) / x.shape[0]).reshape(x.size)


def test_one_trace_serves_every_size():
    calls = [(np.ones((n, 3), np.float32).cumsum(0),) for n in (1, 2, 50, 2)]
    assert agree(centre, *calls, signatures=[(ROWS,)]).cached_traces == 1


def test_sizes_that_share_a_name_must_be_equal():
    add = mlrt.function(lambda a, b: a + b, signatures=[(VECTOR, VECTOR)])
    assert add([1, 2], b=[3, 4]).tolist() == [4, 6]
    for call in (add, add.program().run_sync):
        with pytest.raises(mlrt.InputError, match="b"):
            call(X[0], X[0, :1])  # NumPy would broadcast.


def test_the_first_signature_that_fits_wins(tmp_path):
    @mlrt.function(signatures=[(TensorSpec((2, 3), "float32"),), (ROWS,), (IDS,)])
    def which(x):
        return x.sum() * 0 + (3 if x.ndim == 1 else 1 if type(x.shape[0]) is int else 2)

    program = reloaded(which.program(), tmp_path)
    for x, want in [(X, 1), (X[:1], 2), (np.arange(4), 3)] * 2:
        assert which(x) == program.run_sync(x)["output_0"] == want
    for call in (which, program.run_sync):
        with pytest.raises(mlrt.InputError, match=r"(?s)signature.*2x3xf32.*\?x3xf32.*\?xi64"):
            call(X.astype(float))


async def test_a_runtime_chooses_among_signatures_too():
    program = mlrt.function(np.negative, signatures=[(ROWS,), (IDS,)]).program()
    async with mlrt.open_runtime(1) as runtime:
        assert (await runtime.run(program, np.arange(2)))["output_0"].tolist() == [0, -1]
        assert (await runtime.start(program, np.arange(2))["output_0"]).tolist() == [0, -1]


def test_signatures_nest_and_may_go_by_name():
    @mlrt.function(signatures=[{"batch": {"x": ROWS, "ids": IDS}}])
    def pick(batch):
        return batch["x"][batch["ids"]]

    assert_alike(pick({"ids": [1], "x": X}), X[[1]])
    assert_alike(pick(batch=UserDict(x=X, ids=[0, 0])), X[[0, 0]])
    with pytest.raises(
        mlrt.InputError, match="takes batch.x, batch.ids, but the call gives batch.x$"
    ):
        pick({"x": X})


def test_an_optional_argument_takes_two_signatures():
    def f(x, mask=None):
        return x if mask is None else x * mask

    agree(f, (X,), (X, None), (X, X), signatures=[(ROWS,), (ROWS, ROWS)])


def test_zeros_and_empty_take_traced_sizes():
    def f(x):
        rows, positive = x.shape[0], (x > 0).sum()
        filled = np.empty(shape=[rows, 3], dtype=x.dtype, like=x)
        filled[:] = x
        from_vector = np.zeros(np.stack([positive, rows]), like=x)
        return (
            np.zeros(rows * 2, like=x),
            np.zeros((positive, rows), int, like=x),
            from_vector,
            filled,
        )

    agree(f, (X,), (X[:0],), (np.tile(X, (3, 1)),), signatures=[(ROWS,)])


def test_round_gives_what_python_gives():
    def f(x):
        half = x.shape[0] * 0.5
        return round(half), round(half / 3, 2), round(x.sum() / 2), x[: round(half)] * round(half)

    agree(f, (X,), (np.ones((5, 3), np.float32),), signatures=[(ROWS,)])


def test_any_rank():
    spec = TensorSpec(None, "float32")
    agree(lambda x: np.exp(x) + 1, (X,), (X[0],), (X[0, 0],), signatures=[(spec,)])
    with pytest.raises(mlrt.TraceError, match="known number of dimensions"):
        mlrt.trace(lambda x: x.ndim, spec)


def test_a_signature_holds_inside_another_trace():
    inner = mlrt.function(lambda x: x + 1, signatures=[(ROWS,)])
    agree(lambda x: inner(x) * 2, (X,))
    with pytest.raises(mlrt.TraceError, match="fit no signature"):
        mlrt.trace(lambda x: inner(x), X.T)


def test_exported_names_share_a_file_and_info_shows_them(tmp_path, monkeypatch, capsys):
    table = np.random.default_rng(0).random((5000, 3), np.float32)
    score = mlrt.function(lambda x: x @ table.T, signatures=[(ROWS,), (TensorSpec((3,), "f4"),)])
    look = mlrt.trace(lambda ids: np.asarray(table, like=ids)[ids], IDS)
    program = reloaded(mlrt.export({"model.look": look, "score": score}), tmp_path)
    assert_alike(program["model.look"].run_sync([7])["output_0"], table[[7]])
    assert_alike(program["score"].run_sync(X[0])["output_0"], table @ X[0])
    with pytest.raises(mlrt.InputError, match="choose a function"):
        program.run_sync(X)

    def info(*options):
        monkeypatch.setattr(sys, "argv", ["mlrt", "info", str(tmp_path / "program.mlrt"), *options])
        with pytest.raises(SystemExit):
            main()
        return capsys.readouterr().out

    shown = info()
    for part in ("@model.look", "@score#1", "float32[rows, 3]", "int64[?]"):
        assert part in shown
    summary = json.loads(info("--json"))
    assert summary["functions"]["score"]["outputs"][0]["shape"] == ["rows", 5000]


def test_exported_functions_store_a_constant_once(tmp_path):
    weights = np.random.default_rng(0).random((3, 10_000), np.float32)
    first = mlrt.function(lambda x: x @ weights, signatures=[(ROWS,)])
    second = mlrt.function(lambda x: -x @ weights, signatures=[(ROWS,)])
    mlrt.export({"a": first, "b": second}).save(path := tmp_path / "both.mlrt")
    assert path.stat().st_size < 1.1 * weights.nbytes
    with pytest.raises(mlrt.InputError, match="give it `signatures`"):
        mlrt.export({"a": mlrt.function(centre)})


@pytest.mark.parametrize("first", [0, 1])
async def test_an_output_does_not_wait_for_an_input_that_only_shares_a_size(first):
    program = mlrt.trace(lambda a, b: (a / a.shape[0], b / b.shape[0]), VECTOR, VECTOR)
    promises, futures = zip(mlrt.promise(), mlrt.promise(), strict=True)
    async with mlrt.open_runtime(1) as runtime:
        outputs = list(runtime.start(program, *futures).values())
        promises[first].set([2, 4])
        await trio.testing.wait_all_tasks_blocked()
        early = [output.done() for output in outputs]
        promises[1 - first].set([2, 4])
        assert [(await output).tolist() for output in outputs] == [[1, 2], [1, 2]]
    assert early == [first == 0, first == 1]
