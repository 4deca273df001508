"""When batches form, and what a request can and cannot do to the others."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import mlrt
import mlrt.testing
from mlrt.batching import batcher
from tests import helpers
from tests.helpers import floats, gather

ROWS = mlrt.TensorSpec(("batch",), "int64")
ANY_ROWS = mlrt.TensorSpec((None,), "int64")


class Remote:
    """Doubles its rows in a second, and logs each batch."""

    def __init__(self, **options):
        self.log, self.cancelled = [], []

        @mlrt.kernel("app.double", results=[ANY_ROWS])
        async def double(x):
            self.log.append((trio.current_time(), sorted(x.tolist())))
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                self.cancelled.append(sorted(x.tolist()))
                raise
            if (x < 0).any():
                raise ValueError(f"{x.min()} is negative")
            return x * 2

        traced = mlrt.trace(lambda x: double(x), ROWS)
        self.program = traced.batched(assume_independent=["app.double"], **options)

    async def ask(self, number, after=0, timeout=None):
        await trio.sleep(after)
        outputs = await self.program.with_options(timeout=timeout).run([number])
        assert outputs["output_0"].tolist() == [2 * number]


async def test_an_idle_runtime_adds_no_delay_and_a_busy_one_at_most_max_delay(autojump_clock):
    remote = Remote(max_delay=0.25)
    async with trio.open_nursery() as nursery:
        for number, after in enumerate([0, 0.25, 0.375, 0.625, 5]):
            nursery.start_soon(remote.ask, number, after)
    assert remote.log == [(0, [0]), (0.5, [1, 2]), (0.875, [3]), (5, [4])]


async def test_a_full_batch_does_not_wait_and_none_is_too_large(autojump_clock):
    remote = Remote(max_batch_size=4, max_delay=0.5)
    answers = await gather(remote.program, [[n] for n in range(10)])
    assert [answer["output_0"].tolist() for answer in answers] == [[2 * n] for n in range(10)]
    assert [(when, len(rows)) for when, rows in remote.log] == [(0, 4), (0, 4), (0.5, 2)]


async def test_large_and_empty_requests_run_alone(autojump_clock):
    remote = Remote(max_batch_size=4)
    answers = await gather(remote.program, [[1] * 9, np.zeros(0, int), [2], [3, 4]])
    assert [len(answer["output_0"]) for answer in answers] == [9, 0, 1, 2]
    assert sorted(rows for _, rows in remote.log) == [[], [1] * 9, [2, 3, 4]]


async def test_a_bad_request_fails_alone(autojump_clock):
    remote = Remote()
    good, bad, wrong, also = await gather(remote.program, [[1], [-7], [[1]], [3]])
    assert (good["output_0"].tolist(), also["output_0"].tolist()) == ([2], [6])
    assert isinstance(bad, mlrt.KernelError) and "-7 is negative" in str(bad)
    assert isinstance(wrong, mlrt.InputError)
    assert remote.program.batch_statistics().failed_batches == 1


@pytest.mark.parametrize("leaver", range(3))
async def test_a_request_that_leaves_neither_delays_nor_repeats_the_batch(leaver, autojump_clock):
    remote = Remote()

    async def leave():
        with pytest.raises(mlrt.DeadlineError):
            await remote.ask(leaver, timeout=0.5)
        assert trio.current_time() == 0.5

    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(*([leave] if number == leaver else [remote.ask, number]))
    assert (remote.log, remote.cancelled, trio.current_time()) == ([(0, [0, 1, 2])], [], 1)


async def test_work_that_nobody_wants_is_cancelled_or_never_started(autojump_clock):
    remote = Remote(max_delay=10)
    with trio.move_on_after(0.5):
        async with trio.open_nursery() as nursery:
            for number, after in enumerate([0, 0, 0.25]):
                nursery.start_soon(remote.ask, number, after)
    assert (remote.log, remote.cancelled) == ([(0, [0, 1])], [[0, 1]])
    await wait_all_tasks_blocked()
    assert not any(x.queues for by_key in batcher._batchers.values() for x in by_key.values())


def gated_program():
    """A program whose first batch holds its worker until the gate opens."""
    entered, gate, sizes = threading.Event(), threading.Event(), []

    @mlrt.kernel("app.gated", results=[ANY_ROWS], cost=1_000_000)
    def kernel(x):
        sizes.append(len(x))
        entered.set()
        assert gate.wait(30)
        return x + 1

    traced = mlrt.trace(lambda x: kernel(x), ROWS)
    return traced.batched(max_delay=0, assume_independent=["app.gated"]), entered, gate, sizes


async def test_threads_merge_while_the_workers_are_busy():
    program, entered, gate, sizes = gated_program()
    async with mlrt.open_runtime(workers=1) as runtime:
        with ThreadPoolExecutor(6) as pool:
            run = program.with_options(runtime=runtime).run_sync
            futures = [pool.submit(run, [0])]
            assert entered.wait(30)
            futures += [pool.submit(run, [n]) for n in range(1, 6)]
            while program.batch_statistics().requests < 6:
                await trio.sleep(0.001)
            gate.set()
    assert [future.result()["output_0"].tolist() for future in futures] == [
        [n + 1] for n in range(6)
    ]
    assert sizes == [1, 5]


def test_asyncio_merges_on_its_own_loop_and_survives_a_cancelled_task():
    batches = []

    async def main():
        loop, started, go = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

        @mlrt.kernel("app.wait", results=[ANY_ROWS], loop="asyncio")
        async def wait(x):
            batches.append((asyncio.get_running_loop() is loop, len(x)))
            started.set()
            await go.wait()
            return -x

        program = mlrt.trace(lambda x: wait(x), ROWS).batched(assume_independent=True)
        first, *rest = [asyncio.create_task(program.run([n])) for n in range(4)]
        await started.wait()
        first.cancel()
        await asyncio.wait([first])
        go.set()
        return [answer["output_0"].item() for answer in await asyncio.gather(*rest)]

    assert asyncio.run(main()) == [-1, -2, -3] and batches == [(True, 4)]


@pytest.mark.parametrize("iterations", range(9))
def test_an_asyncio_loop_may_end_at_any_point(iterations):
    program = mlrt.trace(lambda x: -x, ROWS).batched()

    async def main():
        tasks = [asyncio.create_task(program.run([n])) for n in range(3)]
        for _ in range(iterations):
            await asyncio.sleep(0)
        return tasks

    assert all(task.done() for task in asyncio.run(main()))
    assert program.run_sync([1])["output_0"].tolist() == [-1]


def test_any_schedule_gives_each_its_own_answer_or_error():
    table = np.arange(10) * 10
    program = mlrt.trace(lambda x: mlrt.nn.embedding(x, table), ROWS).batched(3, 1e-5)

    async def test(runtime):
        async def ask(number):
            await trio.sleep(number % 4 * 1e-5)
            with trio.move_on_after(number * 1e-5 if number % 3 == 0 else 1):
                try:
                    assert (await program.run([number]))["output_0"] == number * 10
                except mlrt.KernelError:
                    assert number >= 10
                answered.add(number)

        answered = set()
        async with trio.open_nursery() as nursery:
            for number in range(12):
                nursery.start_soon(ask, number)
        assert answered >= {number for number in range(12) if number % 3}

    mlrt.testing.explore(test, 25)
    counts = program.batch_statistics()
    assert counts.batches < counts.requests and counts.failed_batches


async def test_inputs_without_rows_merge_only_where_they_are_equal():
    table = mlrt.TensorSpec(("entries", 2), "float32")
    query = mlrt.TensorSpec(("batch", 2), "float32")
    program = mlrt.trace(lambda k, q, t: k * (q @ t.T), np.float32(1), query, table)
    tables = [floats(3, 2), floats(3, 2, seed=1)]
    calls = [(k, floats(1, 2, seed=n), t.copy()) for k in (1, 2) for t in tables for n in (3, 4)]
    batched = program.batched()
    for got, inputs in zip(await gather(batched, calls), calls, strict=True):
        helpers.assert_same(got.values(), program.run_sync(*inputs).values(), 1e-6)
    assert batched.batch_statistics().batches == 4


async def test_answers_share_no_memory():
    program = mlrt.trace(lambda x: (x, np.arange(3)), ROWS).batched()
    arrays = [x for answer in await gather(program, [[1], [2]]) for x in answer.values()]
    assert all(x.base is None and x.flags.writeable for x in arrays)
    assert len(set(map(id, arrays))) == 4


async def test_a_kernel_that_loses_rows_gives_no_wrong_answers():
    first = mlrt.kernel("app.first", results=[ANY_ROWS])(lambda x: x[:1])
    program = mlrt.trace(lambda x: first(x), ROWS).batched(assume_independent=["app.first"])
    assert [x["output_0"].tolist() for x in await gather(program, [[1], [2]])] == [[1], [2]]


TEXT = """
func.func @total(%x: tensor<?x?xi64, ["batch", "n"]>, %k: I) -> tensor<?xi64, ["batch"]> {
  %s = np.sum(%x) {axis = [1]}
  %y = np.multiply(%s, %k)
  return %y
}
func.func @main(%x: tensor<?x?xi64>, %k: I) -> tensor<?xi64> {
  %fill = np.const() {value = dense<0> : I}
  %y = mlrt.batch_function(%x, %k, %fill) {callee = @total, axes = [0, -1], pad = ["n"]}
  return %y
}
"""


@pytest.mark.parametrize("suffix", [".mlrt", ".mlir"])
async def test_the_op_is_written_and_saved(suffix, tmp_path):
    assert helpers.check(TEXT, np.array([[1, 2]]), np.int64(2))[0].tolist() == [6]
    helpers.program(TEXT).save(tmp_path / f"saved{suffix}")
    loaded = mlrt.load(tmp_path / f"saved{suffix}")
    answers = await gather(loaded, [([[1, 2, 3]], 2), ([[1, 2, 3, 4]], 2)])
    assert [answer["output_0"].tolist() for answer in answers] == [[12], [20]]
    assert loaded.batch_statistics().batches == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("axis = [1]", "axis = [0]", "batch-mates"),
        ("axes = [0, -1]", "axes = [0]", "an axis for each parameter"),
        ("axes = [0, -1]", "axes = [0, 0]", "cannot hold a batch"),
        ('pad = ["n"]', 'pad = ["m"]', "no parameter of @total has a dimension named 'm'"),
        ('pad = ["n"]', 'pad = ["batch"]', "cannot be padded"),
        ('pad = ["n"]', 'pad = ["n"], max_delay = -1.0', "max_delay"),
        ('"batch", "n"', '"n", "n"', "also that of another axis"),
        ("%k, %fill)", "%k)", "takes 3 operands"),
        ("np.sum(%x) {axis = [1]}", "mlrt.call(%x, %k) {callee = @main}", "inside itself"),
    ],
)
def test_a_wrong_op_is_refused_at_load(old, new, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        helpers.program(TEXT.replace(old, new))


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_delay": float("nan")},
        {"pad": ["batch"]},
        {"pad": {"length": 0}},
        {"assume_independent": "yes"},
    ],
)
def test_wrong_options(options):
    with pytest.raises(mlrt.InputError, match=next(iter(options))):
        mlrt.trace(lambda x: x, ROWS).batched(**options)


async def test_one_step_of_a_traced_function(tmp_path):
    weights = mlrt.Variable(floats(3, 3))

    def pipeline(x):
        centred = x - x.mean()  # It mixes rows, but only those of one request.
        return mlrt.batch_function(lambda d: {"y": d["x"] @ weights}, {"x": centred})["y"].sum(0)

    mlrt.trace(pipeline, floats(2, 3)).save(tmp_path / "saved.mlrt")
    program, calls = mlrt.load(tmp_path / "saved.mlrt"), [floats(2, 3, seed=n) for n in range(5)]
    for got, x in zip(await gather(program, calls), calls, strict=True):
        np.testing.assert_allclose(got["output_0"], pipeline(x), atol=1e-5)
    assert program.batch_statistics().batches == 1


def test_gradients_pass_through():
    spec, x = mlrt.TensorSpec(("batch", "n"), "float32"), floats(2, 3)
    program = mlrt.trace(lambda x: x * x, spec).batched(pad={"n": 0})
    for square in (lambda x: program(x)["output_0"], lambda x: mlrt.batch_function(np.square, x)):
        np.testing.assert_allclose(mlrt.grad(lambda x, f=square: f(x).sum())(x), 2 * x)


async def test_started_profiled_and_predicted_calls():
    program = mlrt.trace(lambda x: x + 1, ROWS).batched()
    async with mlrt.open_runtime(workers=1) as runtime:
        started = [runtime.start(program, [n])["output_0"] for n in range(3)]
        assert [(await future).item() for future in started] == [1, 2, 3]
        with mlrt.profile() as profile:
            await gather(program.with_options(runtime=runtime), [[1], [2]])
    assert program.batch_statistics().batches == 2 and "Critical path" in str(profile)
    assert mlrt.cost(program, shapes={"x": [4]}).predicted_s > 0


def test_a_dropped_program_is_freed():
    gc.collect()
    before = len(batcher._batchers)
    mlrt.trace(lambda x: x + 1, ROWS).batched().run_sync([1])
    gc.collect()
    assert len(batcher._batchers) <= before
