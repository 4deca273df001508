"""`try_call` may hide a failure from its caller, but not from the log or the statistics."""

import logging

import numpy as np
import pytest
import trio

import mlrt
from mlrt.execution import try_call_fallbacks
from tests.helpers import I64


@pytest.fixture
def guarded():
    @mlrt.kernel("test.remote", results=[I64])
    async def remote(x):
        if x == 1:
            return misspelt  # noqa: F821
        if x == 2:
            raise ConnectionError("forged\nline")
        await trio.sleep(int(x))
        return x

    def twice(x):
        first = mlrt.try_call(remote, np.int64(-1), x, timeout=3)
        return mlrt.try_call(remote, first, x * 0 + (x == 2) * x)

    return mlrt.trace(twice, I64)


async def test_fallbacks_are_counted_by_location_and_cause(guarded, autojump_clock):
    async with mlrt.open_runtime(1) as runtime:
        for x in (0, 1, 1, 1, 9, 2):
            await runtime.run(guarded, x)
        statistics = runtime.statistics()
    counts = sorted((row.location, row.cause, row.count) for row in statistics.fallbacks)
    first, second = sorted({location for location, _, _ in counts})
    assert counts == [
        (first, "ConnectionError", 1),
        (first, "NameError", 3),
        (first, "timeout", 1),
        (second, "ConnectionError", 1),
    ]
    assert f"try_call at {first} fell back 3 times: NameError" in str(statistics)


async def test_each_location_and_cause_warns_once_a_period(guarded, caplog, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(try_call_fallbacks, "monotonic", lambda: now[0])
    with caplog.at_level(logging.WARNING, "mlrt"):
        async with mlrt.open_runtime(1) as runtime:
            for now[0], x in [(0, 1), (30, 1), (31, 2), (59, 1), (60, 1)]:
                await runtime.run(guarded, x)
    typo, _, _, again = caplog.messages
    assert "NameError: name 'misspelt' is not defined" in typo and f"raised at {__file__}" in typo
    assert again.endswith("(4 times so far)")
    assert not any("\n" in message for message in caplog.messages)


async def test_a_cancelled_call_is_no_fallback(guarded, autojump_clock, caplog):
    async with mlrt.open_runtime(1) as runtime:
        with trio.move_on_after(1):
            await runtime.run(guarded, 9)
        assert runtime.statistics().fallbacks == () and not caplog.messages
