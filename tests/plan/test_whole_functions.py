"""Whole functions as native regions: what is precomputed, what is fused, and how they fail."""

import numpy as np
import pytest

import mlrt
import mlrt.nn
from mlrt_ops.core import bounded_cache
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.arena import ArenaCache
from mlrt_ops.cpu.memory_plan import plan_arena
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.cpu.thread_pool import IntraOpPool
from tests.heap import heap_use
from tests.helpers import assert_same, floats
from tests.ops.cpu.common import cancel_inside, lower_whole

W = floats(24, 24, seed=1) / 5


def assert_matches_numpy(function, *inputs, like=None):
    """Check that the traced function returns what it does on plain arrays."""
    got = list(mlrt.trace(function, *(like or inputs))(*inputs).values())
    want = function(*inputs)
    assert_same(got, [np.asarray(x) for x in (want if isinstance(want, tuple) else [want])], 1e-4)
    return got


def scheduled(function, *inputs, workers=1):
    layouts = [(x.dtype, x.shape, x.strides) for x in inputs]
    commands = lower_whole(mlrt.trace(function, *inputs)._module, *layouts)
    return schedule(commands.steps, workers)


def test_a_matmul_shares_its_loop_nest_with_bias_activation_and_norm():
    def layer(x):
        y = mlrt.nn.gelu(x @ W + W[0]) + x
        return mlrt.nn.softmax(y @ W)

    plan = scheduled(layer, floats(5000, 24))
    assert [len(nest.commands) for nest in loop_nests(plan)] == [4]
    assert plan_arena(plan)[1] == 0


@pytest.mark.parametrize("heads_apart", [True, False])
def test_attention_never_stores_its_scores(heads_apart):
    def attend(q, k, v, mask):
        if heads_apart:
            return mlrt.nn.softmax(q @ k.swapaxes(-1, -2) / 4 + mask) @ v
        q, k, v = (x.reshape(6, 300, 16) for x in (q / 2, k / 2, v))
        scores = (q @ k.swapaxes(-1, -2)).reshape(2, 3, 300, 300)
        weights = mlrt.nn.softmax(scores + mask)
        return np.where(np.isnan(weights), 0, weights).reshape(6, 300, 300) @ v

    inputs = *(floats(2, 3, 300, 16, seed=n) for n in range(3)), floats(2, 1, 1, 300)
    assert_matches_numpy(attend, *inputs)
    assert plan_arena(scheduled(attend, *inputs))[1] < 6 * 300 * 300 * 4 / 4


def test_independent_towers_run_in_one_phase(native_plans):
    def towers(x):
        a, b, c, d = (np.tanh(np.tanh(x @ (W * n)) @ W) for n in range(4))
        return a + b + c + d

    phases = scheduled(towers, floats(300, 24), workers=2)
    assert [len(phase.nests) for phase in phases] == [4, 1] and phases[0].parallel_tasks
    assert not scheduled(towers, floats(1, 24), workers=2)[0].parallel_tasks


def test_calls_take_turns_at_one_arena(monkeypatch):
    take, taken = ArenaCache.take, []
    monkeypatch.setattr(ArenaCache, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    program = mlrt.trace(lambda x: np.tanh(x @ W)[::-1] @ W, mlrt.TensorSpec(("n", 24), "f4"))
    x = floats(10_000, 24)
    first = program(x)["output_0"]
    kept = first.copy()
    program(x[1000:])
    assert np.shares_memory(*taken) and np.array_equal(first, kept)


def test_weights_in_a_mapped_file_outlive_their_pages(tmp_path):
    weights, x = floats(300, 300), floats(50, 300)
    mlrt.trace(lambda x: (np.sin(x @ weights), weights + x[0]), x).save(tmp_path / "p.mlrt")
    program = mlrt.load(tmp_path / "p.mlrt", mmap=True)
    for _ in range(2):
        assert_same(list(program(x).values()), [np.sin(x @ weights), weights + x[0]], 1e-3)


def test_a_place_in_the_arena_is_used_again():
    def deep(x):
        for _ in range(30):
            x = np.tanh(x[::-1] @ W)
        return x

    program = mlrt.trace(deep, x := floats(10_000, 24))
    held, peak = heap_use(lambda: program(x))
    assert held < x.nbytes / 10 and peak < 3.2 * x.nbytes


@pytest.mark.parametrize("trips", [0, 1, 2, 3, 40])
def test_a_counted_loop_is_part_of_the_region(trips, native_plans, launches):
    def recur(xs, a, b):
        def trip(state):
            index, a, b = state
            # Each is read after it is replaced.
            return index + 1, b[::-1], np.tanh(a @ W + xs[index])

        _, a, b = mlrt.while_loop(lambda state: state[0] < trips, trip, (0, a, b))
        return np.sin(a) @ W, b

    assert_matches_numpy(recur, floats(40, 5, 24), floats(5, 24, seed=2), floats(5, 24, seed=3))
    assert len(native_plans) == 1 and len(launches) <= 3  # Before the loop, in it, and after it.


def test_a_loop_that_the_data_ends_is_left_to_ordinary_code(native_plans):
    def halve(x):
        return mlrt.while_loop(lambda x: x.max() > 1, lambda x: np.abs(x @ W) / 9, x)

    assert_matches_numpy(halve, floats(5, 24) * 1000)
    assert len(native_plans) > 1  # Its body has one.


@pytest.mark.parametrize("rows", [3, 4])
def test_branches_on_shapes_are_decided_in_lowering(rows, native_plans):
    def choose(x):
        return mlrt.cond(x.shape[0] > 3, lambda: np.sin(x @ W), lambda: np.cos(x @ W)) @ W

    assert_matches_numpy(choose, floats(rows, 24), like=[mlrt.TensorSpec(("rows", 24), "float32")])
    assert len(native_plans) == 1


@pytest.mark.parametrize("index", [24, -25, 2**40, -(2**63)])
def test_an_index_out_of_range_is_reported_at_its_place(index, native_plans):
    program = mlrt.trace(
        lambda ids: np.sin(np.take(np.asarray(W, like=ids), ids, 0) @ W), np.arange(5)
    )
    assert program(np.array([0, -24, 23, 1, 1]))
    with pytest.raises(mlrt.KernelError, match=r"test_whole_functions.py.*np.take.*out of bounds"):
        program(np.array([0, 1, index, 1, 1]))
    assert len(native_plans) >= 2


def test_results_share_memory_with_nothing(native_plans):
    def aliases(x):
        y = np.sin(x @ W)
        return y, y, y.T, y[1:], x, x[0], np.take(x, 1, 0), W

    got = assert_matches_numpy(aliases, x := floats(5, 24))
    assert native_plans
    for index, one in enumerate(got):
        assert one.flags.writeable and one.flags.c_contiguous
        assert not any(np.shares_memory(one, other) for other in (x, W, *got[:index]))


def test_variables_are_read_at_each_call(native_plans):
    weights = mlrt.Variable(W)
    program = mlrt.trace(lambda x: np.sin(x @ weights.read()), x := floats(5, 24))
    for scale in (1, 2):
        weights.assign(W * scale)
        np.testing.assert_allclose(program(x)["output_0"], np.sin(x @ (W * scale)), atol=1e-5)
    assert len(native_plans) == 2


def test_a_gradient_needs_no_host_callback_to_undo_broadcasting(native_plans):
    def slope(x, bias):
        return mlrt.grad(lambda bias: np.sum(np.sin(x @ W + bias) * bias))(bias)

    x, bias = floats(5, 24), floats(1, 24, seed=2)
    program = mlrt.trace(slope, *(mlrt.TensorSpec((None, 24), "float32") for _ in "xb"))
    want = np.sum(np.cos(x @ W + bias) * bias + np.sin(x @ W + bias), 0, keepdims=True)
    np.testing.assert_allclose(program(x, bias)["output_0"], want, atol=1e-5)
    assert "mlrt.sum_to" in program.text() and [len(plan.parts) for plan in native_plans] == [1]


def test_the_least_recently_used_plans_are_forgotten(monkeypatch, native_plans):
    monkeypatch.setattr(bounded_cache, "MAX_ENTRIES", 8)
    program = mlrt.trace(lambda x: np.sin(x @ W), mlrt.TensorSpec(("rows", 24), "float32"))

    def plan_for(rows):
        np.testing.assert_allclose(program(W[:rows])["output_0"], np.sin(W[:rows] @ W), atol=1e-5)
        return native_plans[-1]

    oldest, unused = plan_for(2), plan_for(3)
    for rows in range(4, 20):
        plan_for(rows)
        assert plan_for(2) is oldest
    assert plan_for(3) is not unused


async def test_cancellation_stops_a_region_within_its_native_call(monkeypatch):
    program = mlrt.trace(lambda x: np.sin(x @ W), x := floats(9000, 24))
    outcomes = await cancel_inside(monkeypatch, IntraOpPool, "launch", program, x)
    assert outcomes == [1]


@pytest.mark.parametrize("kernel", ["fused group", "matmul", "convolution"])
async def test_cancellation_stops_a_single_kernel_and_nothing_runs_in_its_place(
    kernel, monkeypatch
):
    filters = floats(24, 24, 3)
    function = {
        "fused group": lambda x: np.exp(x * x).sum(1),
        "matmul": lambda x: x @ W,
        "convolution": lambda x: mlrt.nn.conv(x.reshape(-1, 24, 30), filters),
    }[kernel]
    program, instead = mlrt.trace(function, x := floats(9000, 24)), []
    monkeypatch.setattr(IntraOpPool, "parallel_for", lambda *_: instead.append(1))
    assert (
        await cancel_inside(monkeypatch, IntraOpPool, "launch", program, x) == [1] and not instead
    )


def test_a_cancelled_pool_starts_no_more_tiles(threads):
    threads, started = threads.for_one_call(), []

    def task(index):
        started.append(index)
        threads.cancel_flag[0] = 1

    with pytest.raises(KernelCancelled):
        threads.parallel_for(task, 1000)
    assert 1 <= len(started) <= threads.size


async def test_a_started_call_with_one_output_uses_the_same_plan(native_plans):
    program = mlrt.trace(lambda x: np.sin(x @ W), x := floats(5, 24))
    async with mlrt.open_runtime(2) as runtime:
        want = (await runtime.run(program, x))["output_0"]
        assert (await runtime.start(program, x)["output_0"]).tobytes() == want.tobytes()
    assert native_plans == [native_plans[0]] * 2


def test_a_profile_names_every_kernel_of_a_region(launches):
    program = mlrt.trace(lambda x: np.tanh(np.sin(x @ W).T @ x), x := floats(900, 24))
    plain = program(x)["output_0"]
    with mlrt.profile() as taken:
        assert program(x)["output_0"].tobytes() == plain.tobytes()
    times = {}
    for op_id, each in taken._calls[0].history().times.items():
        times.setdefault(op_id.name, []).extend(time > 0 for time in each)
    assert times == {
        "np.matmul": [True, True],
        "np.sin": [True],
        "np.transpose": [False],
        "np.tanh": [True],
    }
    assert len(launches) == 2
