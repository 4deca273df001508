"""Batch-axis analysis: whatever it accepts has independent rows, and it accepts real models."""

import random

import numpy as np
import pytest
import trio

import mlrt
from mlrt import nn
from mlrt_ops.kernels import KERNELS
from tests import helpers
from tests.helpers import floats

W = floats(4, 4, seed=1)
SPEC = mlrt.TensorSpec(("batch", 4, 4), "float32")


def row_indices(x):
    return np.arange(x.shape[0], like=x)


def recurrent(x):
    def step(state):
        return state[0] + 1, np.tanh(state[1] @ W + x[:, state[0]])

    return mlrt.while_loop(lambda state: state[0] < 4, step, (0, np.zeros_like(x[:, 0])))[1]


def with_zeros(x, key):
    x = x.copy()
    x[key] = 0
    return x


INDEPENDENT = {
    "dense": lambda x: nn.softmax(x @ W + W[0]),
    "from the left": lambda x: W @ x,
    "attention": lambda x: nn.attention(x, x, x, causal=True),
    "folded into rows": lambda x: (x.reshape(-1, 4) @ W).reshape(-1, 16),
    "batch in the middle": lambda x: (
        (x.transpose(1, 0, 2).reshape(-1, 4) @ W).reshape(4, -1, 4).transpose(1, 0, 2)
    ),
    "batch last": lambda x: x.T + 1,
    "class token": lambda x: np.concatenate(
        [np.broadcast_to(np.asarray(W[0], like=x), (x.shape[0], 1, 4)), x], 1
    ),
    "own column": lambda x: x[row_indices(x), x[:, 0].argmax(-1)],
    "einsum": lambda x: np.einsum("bij,jk->bki", x, W),
    "images": lambda x: nn.max_pool(nn.conv(x[:, None], W[None, None, :2, :2]), 2),
    "sorted": lambda x: np.sort(x, 1).cumsum(2)[:, ::-1],
    "lookup": lambda x: nn.embedding(x.argmax(1), W),
    "written": lambda x: with_zeros(x, np.s_[:, 1]),
    "recurrent": recurrent,
    "no rows at all": lambda x: np.asarray(W) + x.shape[1],
}
DEPENDENT = {
    "mean": lambda x: x - x.mean(0),
    "scale": lambda x: x / np.abs(x).max(),
    "softmax": lambda x: nn.softmax(x, 0),
    "count": lambda x: x / x.shape[0],
    "row index": lambda x: x + row_indices(x)[:, None, None],
    "row index as a column": lambda x: x[row_indices(x), row_indices(x)],
    "row index in a table": lambda x: x + nn.embedding(row_indices(x), W)[:, None],
    "neighbour": lambda x: x[(row_indices(x) + 1) % x.shape[0]],
    "strays from its row": lambda x: x.reshape(-1)[row_indices(x)[:, None] * 16 + np.arange(20)],
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: np.roll(x, 1, 0),
    "first": lambda x: x - x[0],
    "first written": lambda x: with_zeros(x, 0),
    "running sum": lambda x: x.cumsum(0),
    "sorted": lambda x: np.sort(x, 0),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T,
    "pairs, summed": lambda x: (x[:, None] - x).sum(1),
    "scrambled": lambda x: x.reshape(4, -1, 4).transpose(1, 0, 2),
    "scrambled back": lambda x: x.transpose(1, 0, 2).reshape(-1, 4, 4),
    "doubled": lambda x: np.concatenate([x, x]).reshape(-1, 8, 4),
    "chosen rows": lambda x: x[x[:, 0].argmax(-1)],
    "mask": lambda x: x[x[:, 0, 0] > 0],
    "fixed rows": lambda x: x + W[:, None],
    "branch": lambda x: mlrt.cond(x.sum() > 0, lambda: x, lambda: -x),
    "branch on size": lambda x: mlrt.cond(x.shape[0] > 1, lambda: x, lambda: -x),
    "loop": lambda x: mlrt.while_loop(lambda x: x.max() < 9, lambda x: abs(x) * 2 + 1, x),
    "late in a loop": lambda x: mlrt.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[2], s[2][::-1]), (0, x, x)
    )[1],
    "fallback": lambda x: mlrt.try_call(np.linalg.inv, lambda x: x, x),
    "sized by the batch": lambda x: np.tile(x, (1, 1, x.shape[0])).sum(-1),
}


@pytest.mark.parametrize("name", INDEPENDENT)
async def test_independent_rows_merge_and_get_their_own_answers(name):
    program = mlrt.trace(INDEPENDENT[name], SPEC)
    batched, requests = program.batched(), [floats(n, 4, 4, seed=n) for n in (1, 4, 2)]
    for got, x in zip(await helpers.gather(batched, requests), requests, strict=True):
        helpers.assert_same(got.values(), program.run_sync(x).values(), 1e-5)
    assert (batched.batch_statistics().batches, batched.batch_statistics().failed_batches) == (1, 0)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_at_their_line(name):
    program = mlrt.trace(DEPENDENT[name], SPEC)
    with pytest.raises(mlrt.ProgramError, match=r"test_batch_axis.py:\d+.*(batch-mates|each row)"):
        program.batched()


STEPS = [
    lambda x, y, at: x + y,
    lambda x, y, at: x @ y,
    lambda x, y, at: x.sum(at, keepdims=True),
    lambda x, y, at: x.max(at),
    lambda x, y, at: x.cumsum(at),
    lambda x, y, at: np.flip(x, at),
    lambda x, y, at: np.moveaxis(x, at, 0),
    lambda x, y, at: x.T,
    lambda x, y, at: np.expand_dims(x, at),
    lambda x, y, at: x.reshape(*x.shape[:at], -1),
    lambda x, y, at: x.reshape(-1, *x.shape[at:]),
    lambda x, y, at: x.reshape(x.shape[::-1]),
    lambda x, y, at: x.reshape(y.shape),
    lambda x, y, at: np.concatenate([x, y], at),
    lambda x, y, at: np.stack([x, y], at),
    lambda x, y, at: np.take(x, [1, 0], at),
    lambda x, y, at: np.take(x, (y > 0) * 1, at),
    lambda x, y, at: np.take_along_axis(x, (y > 0) * 1, at),
    lambda x, y, at: x[(*[slice(None)] * at, None, (y > 0) * 1, ..., 0)],
    lambda x, y, at: x[(row_indices(x), *[slice(None)] * at, (y > 0) * 1)],
    lambda x, y, at: with_zeros(x, (*[slice(None)] * at, (y > 0) * 1)),
    lambda x, y, at: np.broadcast_to(x, y.shape),
    lambda x, y, at: np.ones_like(x),
    lambda x, y, at: np.repeat(x, 2, at),
]


def check_random_program(seed):
    """Return whether the program is accepted, and if so check that batching changes no answer."""

    def function(x):
        rng, values = random.Random(seed), [np.asarray(W[:2, :2], like=x), x]
        for _ in range(rng.randint(1, 5)):
            first = values[-1] if rng.random() < 0.8 else rng.choice(values)
            at = rng.randrange(max(first.ndim, 1))
            values.append(rng.choice(STEPS)(first, rng.choice(values), at))
        return values[-1]

    requests = [floats(n, 2, 2, seed=n) for n in (1, 2, 3)]
    try:
        program = mlrt.trace(function, mlrt.TensorSpec(("batch", 2, 2), "float32"))
        batched, wanted = program.batched(), list(map(program.run_sync, requests))
    except mlrt.Error:
        return False
    for got, alone in zip(trio.run(helpers.gather, batched, requests), wanted, strict=True):
        helpers.assert_same(got.values(), alone.values(), 1e-4)
    assert not batched.batch_statistics().failed_batches
    return True


def test_random_programs_that_are_accepted_are_independent():
    assert sum(map(check_random_program, range(60))) > 10


def test_state_is_refused():
    total = mlrt.Variable(np.float32(0))

    def counting(x):
        total.assign(total + 1)
        return x

    with pytest.raises(mlrt.ProgramError, match="changes what other requests see"):
        mlrt.trace(counting, SPEC).batched()


async def test_the_user_may_insist():
    batched = mlrt.trace(DEPENDENT["mean"], SPEC).batched(assume_independent=True)
    x = floats(2, 4, 4)
    first, _ = await helpers.gather(batched, [x[:1], x[1:]])
    np.testing.assert_allclose(first["output_0"], (x - x.mean(0))[:1])


@pytest.mark.parametrize(
    ("function", "size", "failed"),
    [
        (lambda x: (x - x.mean(0)).T, None, 0),
        (lambda x: x.mean(0), None, 1),
        (lambda x: x @ x.T, "batch", 1),
    ],
)
async def test_insisting_cuts_no_result_along_another_axis_of_the_batchs_size(
    function, size, failed
):
    batched = mlrt.trace(function, mlrt.TensorSpec((size, 2), "float32")).batched(
        assume_independent=True
    )
    x = floats(1, 2)
    for outputs in await helpers.gather(batched, [x, x]):
        np.testing.assert_allclose(outputs["output_0"], function(x), 1e-6, strict=True)
    assert batched.batch_statistics().failed_batches == failed


def test_vouching_for_a_kernel_excuses_nothing_else():
    same = mlrt.kernel("app.same", results=[mlrt.TensorSpec((None, 4, 4), "float32")])(lambda x: x)
    with pytest.raises(mlrt.ProgramError, match=r"assume_independent=\['app.same'\]"):
        mlrt.trace(lambda x: same(x), SPEC).batched()
    mlrt.trace(lambda x: same(x), SPEC).batched(assume_independent=["app.same"])
    with pytest.raises(mlrt.ProgramError, match="np.cumsum works across"):
        mlrt.trace(lambda x: same(x).cumsum(0), SPEC).batched(assume_independent=["app.same"])


def test_streams_are_followed():
    helpers.program(helpers.SQUARE).batched()
    with pytest.raises(mlrt.ProgramError, match="np.cumsum"):
        helpers.program(helpers.SQUARE.replace("multiply(%x, %x)", "cumsum(%x)")).batched()


def test_a_kernel_with_no_axis_map_is_refused():
    assert KERNELS["np.linalg.solve"].axis_map is None
    with pytest.raises(mlrt.ProgramError, match="np.linalg.solve is not known to keep the rows"):
        mlrt.trace(lambda x: np.linalg.solve(x, x), SPEC).batched()


def test_sample_models(models):
    for file in ("cifar_resnet_int8.tflite", "basic_pitch.onnx"):
        assert "mlrt.batch_function" in helpers.op_names(mlrt.load(models / file).batched())


def test_a_program_with_no_batch_axis_and_no_weights_is_refused():
    with pytest.raises(mlrt.ProgramError, match="no input whose first size is free"):
        mlrt.trace(np.tanh, floats(1, 4)).batched()


def test_rows_are_not_joined_under_dynamic_quantization(tmp_path):
    import onnx

    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[batch, 4] x) => (float[batch, 4] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, scale, zero)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    with pytest.raises(mlrt.ProgramError, match="dynamic quantization"):
        mlrt.load(tmp_path / "model.onnx").batched()


@pytest.mark.parametrize(
    "gather",
    [
        """wide = Expand(row, shape)  columns = Expand(column, shape)
        a = Unsqueeze(wide, last)  b = Unsqueeze(columns, last)
        both = Concat <axis = -1> (a, b)  y = GatherND(mask, both)""",
        """flat = Reshape(mask, last)  start = Mul(row, length)  at = Add(column, start)
        y = Gather(flat, at)""",
    ],
    ids=["dynamo", "torchscript"],
)
async def test_masks_as_pytorch_exports_them(gather, tmp_path):
    import onnx

    text = f"""<ir_version: 9, opset_import: ["": 17]>
    g (float[batch, seq] mask) => (float[batch, seq] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{-1}}, int64[1] first = {{0}}> {{
        shape = Shape(mask)  count = Gather(shape, zero)  length = Gather(shape, one)
        rows = Range(zero, count, one)  places = Range(zero, length, one)
        row = Unsqueeze(rows, last)  column = Unsqueeze(places, first)
        {gather}
    }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    batched, requests = (
        mlrt.load(tmp_path / "model.onnx").batched(),
        [floats(1, 3), floats(2, 3) + 1],
    )
    helpers.assert_same([got["y"] for got in await helpers.gather(batched, requests)], requests)
