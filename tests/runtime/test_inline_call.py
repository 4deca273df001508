"""Short blocking calls skip the scheduler, and nothing but their speed shows it."""

import numpy as np
import pytest

import mlrt
from mlrt.runtime import engine

COUNT = mlrt.TensorSpec((), "int64")


@pytest.fixture
def scheduled(monkeypatch):
    """A list that grows with each call that gets a scheduler."""
    calls, admit = [], engine.Engine.admit
    monkeypatch.setattr(engine.Engine, "admit", lambda *args: calls.append(1) or admit(*args))
    return calls


def test_a_loop_that_proves_long_starts_again_under_the_scheduler(scheduled):
    count = mlrt.trace(lambda n: mlrt.while_loop(lambda i: i < n, lambda i: i + 1, 0), COUNT)
    assert count(0)["output_0"] == 0 and not scheduled
    assert count(20_000)["output_0"] == 20_000 and len(scheduled) == 1


async def test_heavy_work_needs_a_seat_and_gives_it_back(scheduled, monkeypatch):
    x = np.arange(900_000.0)
    pick = mlrt.trace(lambda x, i: np.sqrt(x)[i], x, COUNT)
    async with mlrt.open_runtime(1) as runtime:
        pick, pool, seats = pick.with_options(runtime=runtime), runtime._engine.pool, []
        take = pool.try_acquire_slot
        monkeypatch.setattr(pool, "try_acquire_slot", lambda: seats.append(1) or take())
        assert pick(x, 9)["output_0"] == 3
        with pytest.raises(mlrt.KernelError, match="test_brief.py.*out of bounds"):
            pick(x, 10**9)
        assert (len(seats), pool.busy, scheduled) == (2, 0, [])
        monkeypatch.setattr(pool, "try_acquire_slot", lambda: False)
        assert pick(x, 16)["output_0"] == 4 and len(scheduled) == 1


def test_effects_and_deadlines_always_get_the_scheduler(scheduled):
    total = mlrt.Variable(0)
    mlrt.trace(total.assign_add, COUNT)(1)
    mlrt.trace(total.read).with_options(timeout=9)()
    assert len(scheduled) == 2
