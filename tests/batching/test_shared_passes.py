"""Calls of any sizes that merge by sharing their passes over the weights."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt_ops.cpu.arena import ArenaCache
from mlrt_ops.cpu.shared_passes import SharedWeights
from tests.helpers import assert_same, floats, gather

WIDTH = 256
TABLE = floats(50, WIDTH, seed=9)
LAYERS = [floats(WIDTH, WIDTH, seed=seed) / 16 for seed in range(6)]
IDS = mlrt.TensorSpec(("batch", "length"), "int64")


def encode(ids):
    x = mlrt.nn.embedding(ids, TABLE)
    for first, second in zip(LAYERS[::2], LAYERS[1::2], strict=True):
        attention = mlrt.nn.softmax(x @ first @ np.swapaxes(x, 1, 2))
        x = np.tanh(attention @ x @ second) + x
    return x


def ids(length, rows=1):
    return np.random.default_rng(length).integers(0, 50, (rows, length))


@pytest.fixture
def passes(monkeypatch):
    """A list that gets the number of calls in each lockstep run."""
    sizes, prepare = [], SharedWeights.prepare

    def spy(self, participants, *arguments):
        sizes.append(len(participants))
        return prepare(self, participants, *arguments)

    monkeypatch.setattr(SharedWeights, "prepare", spy)
    return sizes


async def assert_merges_exactly(function, spec, requests, passes, workers=1, **options):
    async with mlrt.open_runtime(workers) as runtime:
        program = mlrt.trace(function, spec).with_options(runtime=runtime)
        batched = program.batched(**{"max_delay": 0.05} | options)
        for _ in range(3):  # In the first rounds, planning keeps some of them apart.
            for got, x in zip(await gather(batched, requests), requests, strict=True):
                np.testing.assert_array_equal(got["output_0"], (await program.run(x))["output_0"])
    assert max(passes) > 1
    return batched


@pytest.mark.parametrize("workers", [1, 3])
async def test_calls_of_any_sizes_get_the_bits_that_they_get_alone(workers, passes):
    requests = [ids(4), ids(5), ids(7, rows=2), ids(16), ids(17), ids(30), ids(5, rows=3)]
    batched = await assert_merges_exactly(encode, IDS, requests, passes, workers)
    counts = batched.batch_statistics()
    assert counts.requests == 21 and counts.batches < 21 and not counts.failed_batches


async def test_padding_is_not_used_where_passes_can_be_shared(passes):
    requests = [ids(n) for n in range(4, 10)]  # Nothing masks a fill here, so it would be wrong.
    batched = await assert_merges_exactly(encode, IDS, requests, passes, pad={"length": 0})
    assert not batched.batch_statistics().padding_differs


async def test_max_batch_size_limits_the_calls_in_a_pass(passes):
    requests = [ids(n) for n in range(4, 12)]
    await assert_merges_exactly(encode, IDS, requests, passes, max_batch_size=3)
    assert max(passes) == 3


@mlrt.kernel("app.reverse", results=[mlrt.TensorSpec((None, None, WIDTH), "float32")])
def reverse(x):
    return x[::-1, ::-1].copy()


def three_layers(x):
    for weights in LAYERS[:3]:
        x = np.tanh(x @ weights)
    return x


def with_a_loop(ids):
    def step(state):
        return state[0] + 1, np.tanh(state[1] @ LAYERS[0])

    _, x = mlrt.while_loop(lambda state: state[0] < ids.shape[1], step, (0, encode(ids)))
    return three_layers(x)


NOT_INDEPENDENT = {
    "a mean over the batch": lambda ids: (x := encode(ids)) - x.mean(0),
    "a scale from all the rows": lambda ids: three_layers((x := encode(ids)) / np.abs(x).max()),
    "a kernel in NumPy": lambda ids: three_layers(np.cumsum(encode(ids), 0)),
    "a user's kernel": lambda ids: three_layers(reverse(encode(ids))),
    "try_call": lambda ids: mlrt.try_call(encode, lambda ids: mlrt.nn.embedding(ids, TABLE), ids),
    "a native loop": lambda ids: with_a_loop(ids).sum(0),
    "a convolution": lambda ids: mlrt.nn.conv(
        np.swapaxes(encode(ids[:1]), 1, 2), floats(32, WIDTH, 3)
    ),
    "only the last row": lambda ids: three_layers(encode(ids)[-1, -1]),
}


@pytest.mark.parametrize("function", NOT_INDEPENDENT.values(), ids=NOT_INDEPENDENT)
async def test_a_program_whose_rows_cannot_be_joined_still_merges(function, passes, caplog):
    caplog.set_level(logging.INFO, "mlrt")
    await assert_merges_exactly(function, IDS, [ids(n, rows=2) for n in range(5, 9)], passes)
    assert "calls share only their passes over weights, since" in caplog.text


async def test_a_program_with_no_batch_axis_merges(passes):
    spec = mlrt.TensorSpec((1, "length"), "int64")
    await assert_merges_exactly(encode, spec, [ids(n) for n in range(5, 9)], passes)


def channels_first(x):
    return np.swapaxes(x, 1, 2)


ODD = floats(WIDTH, 37, seed=7)
# Products whose rows are not plain rows of a dense matrix, in their operand or in their result.
ODD_LAYERS = {
    "one column": lambda x: x @ ODD[:, :1],
    "one term": lambda x: x[..., :1] @ ODD[:1],
    "part of each row": lambda x: x[..., 7:107] @ ODD[:100],
    "every other column": lambda x: x[..., ::2] @ ODD[: WIDTH // 2],
    "rows in reverse": lambda x: x[:, ::-1] @ ODD,
    "one row repeated": lambda x: np.broadcast_to(x[:, :1], x.shape) @ ODD,
    "a result inside another": lambda x: np.concatenate([x @ ODD, x @ ODD[:, :3], x], -1),
    "a 1x1 convolution": lambda x: mlrt.nn.conv(channels_first(x), ODD.T[..., None]),
    "a grouped convolution": lambda x: mlrt.nn.conv(channels_first(x), floats(36, 64, 1), groups=4),
}


@pytest.mark.parametrize("layer", ODD_LAYERS.values(), ids=ODD_LAYERS)
async def test_a_shared_product_finds_the_rows_of_any_layout(layer, passes):
    def function(x):  # The mean keeps the rows from being joined.
        return layer(three_layers(x)) + layer(x).mean(0)

    requests = [floats(1, length, WIDTH) for length in (5, 9, 13)]
    requests += [np.asfortranarray(floats(1, length, WIDTH)) for length in (6, 8)]
    spec = mlrt.TensorSpec(("batch", "length", WIDTH), "float32")
    await assert_merges_exactly(function, spec, requests, passes, workers=3)


NOT_SHAREABLE = {
    "einsum": lambda x: np.einsum("bnd,de->bne", x, LAYERS[0]),
    "float64": lambda x: x.astype(np.float64) @ LAYERS[0].astype(np.float64),
    "weights on the left": lambda x: LAYERS[0] @ np.swapaxes(x, 1, 2),
    "MLRT_NATIVE=0": three_layers,
}


@pytest.mark.parametrize("name", NOT_SHAREABLE)
async def test_rows_are_joined_where_no_pass_could_be_shared(name, monkeypatch):
    if name == "MLRT_NATIVE=0":
        monkeypatch.setenv("MLRT_NATIVE", "0")
    function, spec = NOT_SHAREABLE[name], mlrt.TensorSpec(("batch", "length", WIDTH), "float32")
    batched = mlrt.trace(function, spec).batched()
    requests = [floats(1, 5, WIDTH, seed=seed) for seed in range(4)]
    for got, x in zip(await gather(batched, requests), requests, strict=True):
        np.testing.assert_allclose(got["output_0"], function(x), atol=1e-4)
    assert batched.batch_statistics().batches == 1


def test_the_wait_for_company_is_on_the_clock_of_the_event_loop():
    batched = mlrt.trace(encode, IDS).batched(max_delay=5)

    async def time_a_lone_call(runtime):
        await gather(batched, [ids(5), ids(6), ids(7)])
        began = trio.current_time()
        await batched.run(ids(5))
        waited = trio.current_time() - began
        await gather(batched, [ids(5), ids(6), ids(7)])
        await trio.sleep(6)
        began = trio.current_time()
        await batched.run(ids(5))
        return waited, trio.current_time() - began

    mlrt.testing.replay(time_a_lone_call, seed=0)  # This makes the plans.
    first, second = mlrt.testing.explore(time_a_lone_call, [1, 1])
    assert first == second == pytest.approx((5, 0), abs=0.01)


async def test_a_step_of_a_pipeline_merges(passes):
    def pipeline(ids):
        return mlrt.batch_function(encode, ids % 7, max_delay=0.05).sum(0)

    program, requests = mlrt.trace(pipeline, IDS), [ids(n) for n in range(5, 10)]
    for _ in range(3):
        for got, x in zip(await gather(program, requests), requests, strict=True):
            np.testing.assert_allclose(got["output_0"], encode(x % 7).sum(0), atol=1e-3)
    assert max(passes) > 1


async def test_a_bad_call_harms_no_other(passes):
    program = mlrt.trace(encode, IDS)
    batched, requests = program.batched(max_delay=0.05), [ids(5), ids(6) + 50, ids(7)]
    with pytest.raises(mlrt.KernelError, match="out of"):
        await batched.run(requests[1])
    for _ in range(3):
        first, bad, last = await gather(batched, requests)
        assert isinstance(bad, mlrt.KernelError) and "out of" in str(bad)
        np.testing.assert_array_equal(first["output_0"], program(requests[0])["output_0"])
        np.testing.assert_array_equal(last["output_0"], program(requests[2])["output_0"])
    assert max(passes) == 3


async def test_a_call_that_is_cancelled_during_a_pass_harms_no_other(monkeypatch):
    program = mlrt.trace(encode, IDS)
    batched, scope, prepare = program.batched(max_delay=0.05), None, SharedWeights.prepare
    token, cancelled, answers = trio.lowlevel.current_trio_token(), [], []

    def cancel_one(self, participants, *arguments):
        if len(participants) == 3:
            trio.from_thread.run_sync(scope.cancel, trio_token=token)
            cancelled.append(True)
        return prepare(self, participants, *arguments)

    async def leave():
        with scope:
            await batched.run(ids(6))

    async def stay(length):
        answers.append((length, await batched.run(ids(length))))

    monkeypatch.setattr(SharedWeights, "prepare", cancel_one)
    for _ in range(4):
        scope = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stay, 5), nursery.start_soon(leave), nursery.start_soon(stay, 7)
    assert cancelled and len(answers) == 8
    for length, outputs in answers:
        np.testing.assert_array_equal(outputs["output_0"], program(ids(length))["output_0"])


@pytest.mark.parametrize("fate", ["fails", "is cancelled"])
async def test_a_call_that_leaves_a_pass_never_gives_its_arena_to_another(fate, monkeypatch):
    """The pass goes on writing that call's rows, so the arena's next user would be corrupted."""
    batched, token = (
        mlrt.trace(encode, IDS).batched(max_delay=0.05),
        trio.lowlevel.current_trio_token(),
    )
    prepare, give_back, abandoned, reused = SharedWeights.prepare, ArenaCache.give_back, [], []

    def note_leaver(self, participants, *arguments):
        for leaver in (x for x in participants if x.rows.max() == 6):
            abandoned.append((leaver.arrays[0], len(reused)))
            if fate == "is cancelled":
                trio.from_thread.run_sync(scope.cancel, trio_token=token)
                trio.from_thread.run(has_left.wait, trio_token=token)
        return prepare(self, participants, *arguments)

    async def leave():
        with scope, pytest.raises(mlrt.KernelError) if fate == "fails" else nullcontext():
            await batched.run(ids(6) + 50 * (fate == "fails"))
        has_left.set()

    monkeypatch.setattr(SharedWeights, "prepare", note_leaver)
    monkeypatch.setattr(
        ArenaCache, "give_back", lambda pool, x: (reused.append(x), give_back(pool, x))
    )
    for _ in range(3):
        scope, has_left = trio.CancelScope(), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gather, batched, [ids(5), ids(7)])
            nursery.start_soon(leave)
    assert abandoned and reused
    assert not any(x is arena for arena, since in abandoned for x in reused[since:])


def generate(prompt, count):
    def step(tokens):
        token = np.argmax(encode(tokens)[:, -1] @ TABLE.T - np.arange(50) % 3, -1)
        mlrt.emit(token)
        return np.concatenate([tokens, (token[:, None] + tokens.shape[1]) % 50], 1)

    return mlrt.while_loop(lambda tokens: tokens.shape[1] < prompt.shape[1] + count, step, prompt)


async def test_generations_that_begin_at_different_times_share_their_steps(passes):
    program = mlrt.trace(generate, IDS, np.int64(1))
    batched, streams = program.batched(max_delay=0.05), {}
    batched.warm_up([{"batch": 1, "length": 100}])

    async def client(nursery, length):
        streams[length] = []
        async with batched.stream(ids(length), 25) as items:
            async for token in items:
                streams[length].append(token)
                if len(streams[length]) == 2 and length < 22:  # The next starts only now.
                    nursery.start_soon(client, nursery, length + 1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(client, nursery, 20)
    for length, tokens in streams.items():
        with program.stream_sync(ids(length), 25) as alone:
            np.testing.assert_array_equal(tokens, list(alone))
    assert len(streams) == 3 and max(passes) > 1


async def test_calls_share_the_trips_of_a_loop_with_large_weights(passes):
    weights = floats(1100, 1100) / 33

    def iterate(x):
        step = lambda state: (state[0] + 1, np.tanh(state[1] @ weights))  # noqa: E731
        return mlrt.while_loop(lambda state: state[0] < 8, step, (0, x))[1].sum(0)

    spec = mlrt.TensorSpec(("n", 1100), "float32")
    await assert_merges_exactly(iterate, spec, [floats(n, 1100) for n in (2, 3, 4)], passes)
    assert len(passes) > 8


def test_threads_and_asyncio_tasks_merge(passes):
    program = mlrt.trace(encode, IDS)
    batched, requests = program.batched(max_delay=0.05), [ids(5 + n % 9) for n in range(60)]

    async def main():
        return await asyncio.gather(*map(batched.run, requests))

    with ThreadPoolExecutor(4) as threads:
        for run in (lambda: list(threads.map(batched, requests)), lambda: asyncio.run(main())):
            passes.clear()
            for got, x in zip(run(), requests, strict=True):
                np.testing.assert_array_equal(got["output_0"], program(x)["output_0"])
            assert max(passes) > 1


async def test_a_saved_program_merges_and_warm_up_makes_its_plans(
    tmp_path, templates, passes, monkeypatch
):
    mlrt.trace(encode, IDS).batched(max_delay=0.05).save(tmp_path / "encode.mlrt")
    batched = mlrt.load(tmp_path / "encode.mlrt")
    batched.warm_up([{"batch": 1, "length": 16}])
    templates.clear()
    monkeypatch.delattr(SharedWeights, "_lockstep_commands")  # The lockstep plan is made too.
    for _ in range(2):
        await gather(batched, [ids(n) for n in range(8, 13)])
    assert not templates and max(passes) > 1 and not batched.batch_statistics().failed_batches


async def assert_same_as_alone(program, requests):
    batched = program.batched(max_delay=0.05)
    for _ in range(3):
        for got, inputs in zip(await gather(batched, requests), requests, strict=True):
            assert_same(list(got.values()), list(program(*inputs).values()))


async def test_a_dynamically_quantized_model_merges(tmp_path, passes):
    import onnx

    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[batch, 512] x) => (float[batch, 512] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, weights, zero)
        wide = Cast <to = 1> (sums)
        y = Mul(wide, scale)
    }"""
    model = onnx.parser.parse_model(text)
    weights = np.random.default_rng(0).integers(-128, 128, (512, 512), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, tmp_path / "model.onnx")
    requests = [(floats(rows, 512) * rows,) for rows in (4, 5, 9)]
    await assert_same_as_alone(mlrt.load(tmp_path / "model.onnx"), requests)
    assert max(passes) > 1


@pytest.mark.parametrize("columns", [1, 37])
async def test_a_statically_quantized_model_merges(columns, tmp_path, passes):
    import onnx

    text = f"""<ir_version: 9, opset_import: ["": 17]>
    g (uint8[batch, length, 501] x) => (uint8[batch, length, {columns}] y)
        <float scale = {{0.002}}, uint8 zero = {{120}}, int8 none = {{0}}> {{
        h = QLinearMatMul(x, scale, zero, first, scale, none, scale, zero)
        y = QLinearMatMul(h, scale, zero, second, scale, none, scale, zero)
    }}"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in {"first": (501, 601), "second": (601, columns)}.items():
        weights = rng.integers(-20, 20, shape, np.int8)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, tmp_path / "model.onnx")
    requests = [(rng.integers(0, 256, (1, length, 501), np.uint8),) for length in (4, 5, 9)]
    await assert_same_as_alone(mlrt.load(tmp_path / "model.onnx"), requests)
    assert max(passes) > 1


@pytest.mark.parametrize("level", [0, 4])
async def test_narrow_weights_merge(level, tmp_path, passes):
    import onnx

    text = f"""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
    g (float[batch, length, 500] x) => (float[batch, length, 70] y) {{
        h = com.microsoft.MatMulNBits <K = 500, N = 512, bits = 4, block_size = 32,
            accuracy_level = {level}> (x, codes, scales)
        wide = Cast <to = 1> (halves)
        y = MatMul(h, wide)
    }}"""
    model = onnx.parser.parse_model(text)
    weights = {
        "codes": np.random.default_rng(0).integers(0, 256, (512, 16, 16), np.uint8),
        "scales": floats(512 * 16),
        "halves": floats(512, 70, dtype=np.float16),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    onnx.save(model, tmp_path / "model.onnx")
    requests = [(floats(1, length, 500),) for length in (4, 5, 9)]
    await assert_same_as_alone(mlrt.load(tmp_path / "model.onnx"), requests)
    assert max(passes) > 1


async def test_silero_merges(models, passes):
    program = mlrt.load(models / "silero_vad.onnx")
    feeds = [
        {"input": floats(1, 576, seed=n) / 9, "state": floats(2, 1, 128, seed=n), "sr": 16000}
        for n in range(4)
    ]
    await assert_same_as_alone(program, [tuple(map(x.get, program.inputs)) for x in feeds])
    assert max(passes) > 1
