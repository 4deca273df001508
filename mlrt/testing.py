"""Runs async tests under seeded schedules, to find and replay bugs that depend on order.

A test gets a runtime on which one thread runs one kernel at a time, from a stream that the seed
picks. The seed also orders trio's tasks, and moves a mock clock a little at every step, so that
timeouts strike at different points and sleeping takes no real time.
"""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

import trio
import trio.testing

from mlrt.api.runtime import Runtime, open_runtime_on
from mlrt.errors import InputError
from mlrt.runtime import engine

__all__ = ["explore", "replay"]

Result = TypeVar("Result")

_MAX_STEP_S = 1e-5  # The most that the clock moves in one step.


def replay(test: Callable[[Runtime], Awaitable[Result]], seed: int) -> Result:
    """Run an async test under trio, in the order that `seed` determines.

    Call it from plain code, since it starts trio itself. The test uses trio's nurseries and
    sleeps, not asyncio's. Blocking and asyncio kernels run on real threads, which no seed controls.

    Args:
        test: An async function of a runtime. While it runs, that runtime is also the default one.
        seed: Picks the order of kernels and of trio's tasks, and the steps of the mock clock.

    Returns:
        What `test` returns. Any exception of the test is raised as it is.

    Example:
        >>> import mlrt.testing
        >>> double = mlrt.trace(lambda x: {"y": x * 2}, np.int64(0))
        >>> async def test(runtime):
        ...     return int((await runtime.run(double, 21))["y"])
        >>> mlrt.testing.replay(test, seed=7)
        42
    """
    seed = operator.index(seed)  # `random` refuses NumPy's integers.
    rng = random.Random(seed)
    clock = trio.testing.MockClock(autojump_threshold=0)

    def choose(count: int) -> int:
        clock.jump(rng.random() * _MAX_STEP_S)
        return rng.randrange(count)

    async def main() -> Result:
        seeded = engine.Engine(workers=1)
        seeded.choose = choose
        engine.substitute.set(seeded)
        async with open_runtime_on(seeded) as runtime:
            return await test(runtime)

    with _seeded_trio(seed):
        return trio.run(main, clock=clock)


def explore(
    test: Callable[[Runtime], Awaitable[Result]], seeds: int | Iterable[int] = 100
) -> list[Result]:
    """Run an async test once for each of many seeds, with `replay`.

    Args:
        test: An async function of a runtime. It runs under trio.
        seeds: The seeds to use, or how many to use, counting from 0.

    Returns:
        What `test` returned for each seed.

    Raises:
        InputError: There are no seeds.
        BaseException: The first exception of the test, with a note that names its seed.

    Example:
        >>> import mlrt.testing
        >>> double = mlrt.trace(lambda x: {"y": x * 2}, np.int64(0))
        >>> async def test(runtime):
        ...     return int((await runtime.run(double, 21))["y"])
        >>> mlrt.testing.explore(test, seeds=3)
        [42, 42, 42]
    """
    results = []
    for seed in seeds if isinstance(seeds, Iterable) else range(seeds):
        try:
            results.append(replay(test, seed))
        except BaseException as error:
            error.add_note(f"To see it again: mlrt.testing.replay(test, seed={seed})")
            raise
    if not results:
        raise InputError("there are no seeds, so the test would pass without running")
    return results


@contextlib.contextmanager
def _seeded_trio(seed: int) -> Iterator[None]:
    """Seed the shuffle that trio gives its tasks, through the hook that it has for Hypothesis."""
    internals = vars(trio._core._run)
    allowed, state = internals["_ALLOW_DETERMINISTIC_SCHEDULING"], internals["_r"].getstate()
    internals["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    internals["_r"].seed(seed)
    try:
        yield
    finally:
        internals["_ALLOW_DETERMINISTIC_SCHEDULING"] = allowed
        internals["_r"].setstate(state)
