"""Short calls skip the scheduler, and nothing but their speed shows it."""

import asyncio
import contextlib

import numpy as np
import pytest
import trio

import mlrt
from mlrt.plan import thresholds
from mlrt.runtime import engine
from tests.helpers import floats

COUNT = mlrt.TensorSpec((), "int64")


@pytest.fixture
def scheduled(monkeypatch):
    """A list that grows with each call that gets a scheduler."""
    calls, admit = [], engine.Engine.admit
    monkeypatch.setattr(engine.Engine, "admit", lambda *args: calls.append(1) or admit(*args))
    return calls


@pytest.fixture
def stopped_clock(monkeypatch):
    """Inline code linked from now on never finds that time has passed."""
    for module in ("function_writer", "control_writer"):
        monkeypatch.setattr(f"mlrt.codegen.{module}.perf_counter_ns", lambda: 0)


def counter():
    """A loop to `n`, whose trips the planner cannot count."""
    return mlrt.trace(lambda n: mlrt.while_loop(lambda i: i * i < n * n, lambda i: i + 1, 0), COUNT)


def test_a_loop_that_proves_long_starts_again_under_the_scheduler(scheduled):
    count = counter()
    count.warm_up()  # Planning is always scheduled.
    assert count(0)["output_0"] == 0 and not scheduled
    assert count(500_000)["output_0"] == 500_000 and len(scheduled) == 1


def test_attempts_that_waste_work_become_rare(monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCKING_BUDGET_NS", 200_000)
    count, attempts = counter(), []
    form = count._entry.inline_form
    count._entry.inline_form = lambda *arguments: attempts.append(1) or form(*arguments)
    for _ in range(40):
        assert count(2_000)["output_0"] == 2_000
    assert 2 <= len(attempts) <= 8


async def test_heavy_work_needs_a_worker_slot_and_gives_it_back(scheduled, monkeypatch):
    x = np.arange(900_000.0)
    pick = mlrt.trace(lambda x, i: np.sqrt(x)[i], x, COUNT)
    async with mlrt.open_runtime(1) as runtime:
        pick, pool, slots = pick.with_options(runtime=runtime), runtime._engine.pool, []
        pick(x, 0)  # Planning is always scheduled.
        scheduled.clear()
        acquire = pool.try_acquire_slot
        monkeypatch.setattr(pool, "try_acquire_slot", lambda: slots.append(1) or acquire())
        assert pick(x, 9)["output_0"] == 3
        assert (len(slots), pool.busy, scheduled) == (1, 0, [])
        with pytest.raises(mlrt.KernelError, match="test_inline_call.py.*out of bounds"):
            pick(x, 10**9)
        assert (len(slots), pool.busy) == (2, 0)
        scheduled.clear()
        monkeypatch.setattr(pool, "try_acquire_slot", lambda: False)
        assert pick(x, 16)["output_0"] == 4 and len(scheduled) == 1


def test_effects_always_get_the_scheduler(scheduled):
    total = mlrt.Variable(0)
    mlrt.trace(total.assign_add, COUNT)(1)
    assert len(scheduled) == 1 and total.read() == 1


@pytest.mark.parametrize("timeout", [None, 9])
def test_every_kind_of_call_runs_light_work_inline(timeout, scheduled, stopped_clock):
    def choose(x, n):
        doubled = mlrt.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, x))[1]
        return mlrt.cond(x[0] > 0, lambda: doubled, lambda: -doubled)

    program = mlrt.trace(choose, x := np.ones(3), COUNT).with_options(timeout=timeout)
    results = [program(x, 2), trio.run(program.run, x, 2), asyncio.run(program.run(x, 2))]
    assert [result["output_0"].tolist() for result in results] == [[4, 4, 4]] * 3
    assert not scheduled


async def test_an_inline_await_is_a_checkpoint(scheduled):
    program = mlrt.trace(np.negative, x := np.ones(3))
    with trio.testing.assert_checkpoints():
        await program.run(x)
    with trio.CancelScope() as scope:
        scope.cancel()
        await program.run(x)
    assert scope.cancelled_caught and not scheduled


async def test_heavy_work_never_runs_on_the_event_loop(scheduled):
    program = mlrt.trace(np.sort, x := floats(20_000))
    program(x)
    assert not scheduled
    await program.run(x)
    assert len(scheduled) == 1


def test_a_timeout_keeps_work_that_might_outlast_it_cancellable(scheduled, stopped_clock):
    x = floats(20_000)
    known = mlrt.trace(np.sort, x)
    known.with_options(timeout=60)(x)
    assert not scheduled
    with contextlib.suppress(mlrt.DeadlineError):
        known.with_options(timeout=0.001)(x)
    assert len(scheduled) == 1
    # The work of these depends on the data, so no size of input is known to be safe.
    unknown = mlrt.trace(lambda n: np.arange(n, like=n), COUNT)
    unknown(3)
    assert len(scheduled) == 1
    unknown.with_options(timeout=60)(3)
    assert len(scheduled) == 2


def test_a_profile_measures_the_path_that_the_call_would_take(scheduled, launches):
    weights = floats(64, 64)
    program = mlrt.trace(lambda x: np.tanh(x @ weights) @ weights, x := floats(400, 64))
    program(x)
    program(x)
    assert len(scheduled) == 1 and len(launches) == 2
    with mlrt.profile() as profile:
        program(x)
    # It neither planned again nor took the scheduler.
    assert len(scheduled) == 1 and len(launches) == 3
    assert {kernel["name"] for kernel in profile.to_dict()["kernels"]} == {"np.matmul", "np.tanh"}


@pytest.mark.parametrize("trips", [3, 50_000], ids=["inline", "scheduled"])
def test_an_error_in_an_inline_callee_names_its_own_op(trips):
    def walk(x, n):
        def trip(state):
            at, total = state
            return at + 1, total + x[at // (n - 1) * 9]

        return mlrt.while_loop(lambda state: state[0] < n, trip, (0, 0.0))

    with pytest.raises(mlrt.KernelError, match="out of bounds") as raised:
        mlrt.trace(walk, x := np.ones(4), COUNT)(x, trips)
    assert raised.value.kernel == "np.getitem"
