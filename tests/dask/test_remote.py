"""Workers here are threads of this process, over TCP, except where one is killed."""

import contextlib
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import trio
from distributed import Client, Event, LocalCluster

import mlrt
import mlrt.dask
from mlrt.dask import serialisation
from tests.helpers import I64, floats, program

ROWS = mlrt.TensorSpec(("rows", 4), "float32")
WEIGHTS = floats(4, 3)


@contextlib.contextmanager
def cluster_of_two(processes):
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # Any port that is free.
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=processes, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with cluster_of_two(processes=False) as client:
        yield client


def layer():
    return mlrt.trace(lambda x: {"y": np.tanh(x @ WEIGHTS), "total": x.sum()}, ROWS)


def program_calling(function, **options):
    kernel = mlrt.kernel("test.f", results=[I64], **options)(function)
    return mlrt.trace(lambda x: kernel(x), I64)


def programs_per_worker(client):
    def count(dask_worker):
        return sum(name.startswith("mlrt-") for name in dask_worker.plugins)

    return list(client.run(count).values())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_worker_loses_and_repeats_no_result(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from tests.dask.kernels import pid

    @mlrt.kernel("test.fatal", results=[I64])
    def fatal(index):
        if index == 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    def work(index, x):
        return {"index": fatal(index), "pid": pid(index), "y": np.tanh(x @ WEIGHTS)}

    inputs = [(index, floats(1 + index % 5, 4, seed=index)) for index in range(60)]
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),  # To the dead worker.
        cluster_of_two(processes=True) as client,
        mlrt.dask.ship(mlrt.trace(work, I64, ROWS), client) as remote,
    ):
        before = client.run(os.getpid)
        results = list(remote.map(inputs, max_in_flight=8))
        assert int((tmp_path / "killed").read_text()) in before.values()
        assert [int(result["index"]) for result in results] == list(range(60))
        for result, (_, x) in zip(results, inputs, strict=True):
            np.testing.assert_allclose(result["y"], np.tanh(x @ WEIGHTS), atol=1e-6)
        assert set(before.values()) <= {int(result["pid"]) for result in results}

        client.wait_for_workers(2)  # Its nanny starts another, which gets the program too.
        after = client.run(os.getpid)
        (newcomer,) = after.keys() - before.keys()
        remote._options = {"workers": [newcomer]}
        assert remote.submit(*inputs[0]).result()["pid"] == after[newcomer]


def test_each_worker_links_a_program_once_and_frees_it(client, monkeypatch):
    linked, deserialise = [], serialisation.deserialise
    monkeypatch.setattr(serialisation, "deserialise", lambda x: linked.append(1) or deserialise(x))
    local, inputs = layer(), [floats(rows, 4) for rows in range(12)]
    with mlrt.dask.ship(local, client) as remote:
        for outputs, x in zip(remote.map(inputs), inputs, strict=True):
            np.testing.assert_equal(outputs, local.run_sync(x))
        pending = remote.submit(x=inputs[3])
        assert len(linked) == 2 and programs_per_worker(client) == [1, 1]
    assert pending.result()["y"].shape == (3, 3) and programs_per_worker(client) == [0, 0]
    with pytest.raises(mlrt.Error, match="closed"):
        remote.submit(inputs[0])


def test_a_client_that_leaves_takes_only_its_own_programs(client):
    with mlrt.dask.ship(layer(), client) as remote:
        with Client(client.scheduler.address, set_as_default=False) as other:
            mlrt.dask.ship(layer(), other)
            assert programs_per_worker(client) == [2, 2]
        eventually(lambda: programs_per_worker(client) == [1, 1])
        assert remote.submit(np.ones((1, 4), "f4")).result()["total"] == 4


def test_futures_go_in_and_come_out(client):
    negate = mlrt.trace(lambda key: -key, mlrt.TensorSpec((None, 3), "float32"))
    x = floats(5, 4)
    with mlrt.dask.ship(layer(), client) as first, mlrt.dask.ship(negate, client) as second:
        for source in (client.submit(np.copy, x), dask.delayed(np.copy)(x), da.from_array(x, 2)):
            negated = second.start(key=first.start(source)["y"])["output_0"]
            np.testing.assert_allclose(negated.result(), -np.tanh(x @ WEIGHTS), atol=1e-6)


@pytest.mark.parametrize("method", ["map", "map_futures"])
def test_a_map_reads_only_so_far_ahead_and_lets_a_buffer_be_reused(client, method):
    taken = 0

    def endless():
        nonlocal taken
        buffer = np.empty((50_000, 4), np.float32)
        while True:
            buffer[:], taken = taken, taken + 1
            yield buffer

    with mlrt.dask.ship(mlrt.trace(lambda x: x.max(), ROWS), client) as remote:
        results = getattr(remote, method)(endless(), max_in_flight=3)
        for index, result in zip(range(8), results, strict=False):
            assert taken == index + 3
            assert method == "map" or result.done()
            assert (result if method == "map" else result.result())["output_0"] == index
        del result
        results.close()
        eventually(lambda: not client.cluster.scheduler.tasks)


def test_chunks_are_aligned_mapped_and_joined(client, capsys):
    def function(x, scale, weights):
        return {"y": x @ weights * scale[:, None], "kept": x[x[:, 0] > 0], "rows": np.sum(x == x)}

    x, scale = floats(23, 4), floats(23)
    traced = mlrt.trace(function, ROWS, mlrt.TensorSpec(("rows",), "float32"), WEIGHTS)
    with mlrt.dask.ship(traced, client) as remote:
        lazy, persisted = da.from_array(x, (5, 2)) * 1, client.persist(da.from_array(scale, 7))
        joined = remote.map_chunks((lazy, persisted, WEIGHTS), progress=True)
        with pytest.raises(mlrt.InputError, match="'scale' has 22 rows, but 'x' has 23"):
            remote.map_chunks({"x": lazy, "scale": persisted[1:], "weights": WEIGHTS})
        with pytest.raises(mlrt.InputError, match="needs dtype float32"):
            remote.map_chunks((lazy.astype("f8"), persisted, WEIGHTS))
    assert "5/5" in capsys.readouterr().err and joined["y"].chunks == ((5, 5, 5, 5, 3), (3,))
    got, want = client.compute(joined).result(), function(x, scale, WEIGHTS)
    np.testing.assert_allclose(got["y"], want["y"], atol=1e-5)
    np.testing.assert_array_equal(got["kept"], want["kept"], strict=True)
    assert got["rows"].tolist() == [20, 20, 20, 20, 12]


def test_persisted_chunks_are_taken_and_outputs_join_where_their_rows_are(client):
    x = floats(4, 4)
    persisted = client.persist(da.from_array(x, (2, 4)))
    with mlrt.dask.ship(mlrt.trace(lambda x: {"y": x.T}, ROWS), client) as remote:
        for source, wanted in (
            (persisted, x),
            (da.concatenate([persisted, persisted]), np.tile(x, (2, 1))),
        ):
            got = client.compute(remote.map_chunks(source)["y"]).result()
            np.testing.assert_array_equal(got, wanted.T, strict=True)


def test_outputs_that_do_not_join_are_refused(client):
    with (
        mlrt.dask.ship(mlrt.trace(lambda x: x @ x.T, ROWS), client) as remote,
        pytest.raises(mlrt.InputError, match=r"\[2, 2\] for chunk 0, but float32 \[1, 1\]"),
    ):
        remote.map_chunks(da.from_array(floats(3, 4), (2, 4)))


def test_errors_keep_their_class_place_and_cause(client):
    class Stubborn(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code} {reason}")
            self.lock = threading.Lock()

    async def fussy(x):
        await trio.sleep(60 * (x == 3))
        if x in (1, 2):
            raise KeyError("one") if x == 1 else Stubborn(503, "busy")
        return x

    with mlrt.dask.ship(program_calling(fussy).with_options(timeout=0.3), client) as remote:
        errors = [call.exception() for call in remote.map_futures([0, 1, 2, 3, "four"])]
        with pytest.raises(mlrt.KernelError, match="item 2 of a map"):
            list(remote.map([0, 0, 1, 0]))
    kinds = [type(None), mlrt.KernelError, mlrt.KernelError, mlrt.DeadlineError, mlrt.InputError]
    assert list(map(type, errors)) == kinds
    assert errors[1].kernel == "test.f" and "test_remote.py" in errors[1].location
    assert repr(errors[1].__cause__) == "KeyError('one')"
    assert str(errors[2].__cause__) == "Stubborn: 503 busy"
    assert "timeout of 0.3 s" in str(errors[3])


def test_each_program_keeps_its_own_kernels(client):
    old, new = program_calling(lambda x: x + 1), program_calling(lambda x: x + 2, blocking=True)
    with mlrt.dask.ship(old, client) as first, mlrt.dask.ship(new, client) as second:
        assert [r.submit(0).result()["output_0"] for r in (first, second)] == [1, 2]
    with pytest.raises(mlrt.ProgramError, match="two kernels"):
        mlrt.dask.ship(mlrt.trace(lambda x: old(new(x)["output_0"]), I64), client)


def test_kernels_that_cannot_travel_are_named(client):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("a_module_that_workers_lack",)

    for captured, message in ((threading.Lock(), "cannot be sent"), (Unloadable(), "workers_lack")):
        with pytest.raises(mlrt.ProgramError, match=f"kernel test.f.*{message}"):
            mlrt.dask.ship(program_calling(lambda x, captured=captured: x), client)
        assert programs_per_worker(client) == [0, 0]
        assert "mlrt" not in "".join(client.cluster.scheduler.worker_plugins)


def test_a_batched_program_ships(client):
    batched = mlrt.trace(lambda x: x @ WEIGHTS, ROWS).batched(8)
    with mlrt.dask.ship(batched, client) as remote:
        got = remote.submit(x := floats(2, 4)).result()["output_0"]
    np.testing.assert_allclose(got, x @ WEIGHTS, atol=1e-6)


def test_mutable_state_is_refused_only_where_it_is_reached(client):
    count, fixed = mlrt.Variable(np.int64(1), name="count"), mlrt.Variable(2, mutable=False)
    both = mlrt.export(
        {
            "reads": mlrt.trace(lambda x: x + count, I64),
            "pure": mlrt.function(lambda x: x * fixed, signatures=[(I64,), (ROWS,)]),
        }
    )
    queued = program('func.func @main(%x: I) { mlrt.enqueue(%x) {queue = "q"} return }')
    hidden = program_calling(lambda x: x + np.asarray(count))
    for stateful in (both["reads"], queued, hidden):
        with pytest.raises(mlrt.ProgramError, match="""uses (variable "count"|queue 'q')"""):
            mlrt.dask.ship(stateful, client)
    with mlrt.dask.ship(both["pure"], client) as remote:
        doubled = [r["output_0"].sum() for r in remote.map([4, np.ones((1, 4), "f4")])]
        assert doubled == [8, 8]


def test_a_block_that_raises_cancels_its_calls(client):
    gate = Event(client=client)
    with pytest.raises(KeyError), mlrt.dask.ship(layer(), client) as remote:
        waiting = remote.submit(client.submit(gate.wait))
        raise KeyError
    gate.set()
    assert waiting.cancelled() and programs_per_worker(client) == [0, 0]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "mlrt.dask.remote")
    with pytest.raises(mlrt.Error, match="pip install .*'distributed>="):
        runpy.run_path(mlrt.dask.__file__)


def test_the_example_takes_a_schedulers_address(client, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", client.scheduler.address])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/many_machines.py"))["main"]()
    assert capsys.readouterr().out.endswith("centres find themselves: [3 4 5]\n")


def test_a_decorated_function_is_shipped_with_all_its_signatures(client):
    negate = mlrt.function(lambda x: {"y": -x}, signatures=[(ROWS,), (I64,)])
    with mlrt.dask.ship(negate, client) as remote:
        assert remote.submit(2).result()["y"] == -2
        np.testing.assert_equal(remote.submit(x := floats(2, 4)).result(), {"y": -x})
