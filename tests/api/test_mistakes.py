"""The errors for mistakes that newcomers make."""

import math
import threading

import numpy as np
import pytest
import trio

import mlrt
from mlrt_scheduler import policy
from tests.helpers import I64

NEGATE = mlrt.trace(lambda x: {"y": -x}, np.int64(0))


async def test_a_context_manager_without_its_block_says_how_to_write_it():
    with pytest.raises(TypeError, match="async with mlrt.open_runtime"), mlrt.open_runtime():
        pass
    with pytest.raises(AttributeError, match="no 'run': write `async with mlrt.open_runtime"):
        await mlrt.open_runtime().run(NEGATE, 1)
    with pytest.raises(TypeError, match="async with program.stream"):
        [item async for item in NEGATE.stream(1)]
    with pytest.raises(TypeError, match="`with program.stream_sync"):
        list(NEGATE.stream_sync(1))
    with pytest.raises(TypeError, match="or use stream$"):
        async with NEGATE.stream_sync(1):
            pass


async def test_blocking_on_a_started_call_from_its_own_loop_is_an_error_and_not_a_hang():
    async with mlrt.open_runtime() as runtime:
        future = runtime.start(NEGATE, 1)["y"]
        with pytest.raises(mlrt.Error, match="would block the event loop.*`await future`"):
            future.result()
        with pytest.raises(mlrt.Error, match="would block the event loop.*await program.run"):
            NEGATE.run_sync(future)
        assert await trio.to_thread.run_sync(future.result) == -1
        assert NEGATE.run_sync(future)["y"] == 1 and future.result() == -1


async def test_blocking_on_a_call_that_a_worker_is_finishing_gets_its_value(monkeypatch):
    monkeypatch.setattr(
        policy, "SLICE_S", math.inf
    )  # Or the worker might leave the rest to the loop.
    entered, released = threading.Event(), threading.Event()

    @mlrt.kernel("app.slow", results=[I64])
    def slow(x):
        entered.set()
        return int(released.wait(60))

    async with mlrt.open_runtime() as runtime:
        future = runtime.start(mlrt.trace(lambda x: slow(x), np.int64(0)), 1)["output_0"]
        await trio.to_thread.run_sync(entered.wait)
        released.set()
        assert future.result() == 1


@pytest.mark.parametrize("timeout", ["1s", math.nan])
async def test_a_wait_refuses_a_timeout_that_is_no_number(timeout):
    _promise, future = mlrt.promise()
    async with mlrt.open_runtime() as runtime:
        for wait in (future.result, runtime.queue("jobs").get_sync):
            with pytest.raises(mlrt.InputError, match="timeout must be a number"):
                wait(timeout)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: NEGATE(None, {"x": 1}), "give the dict of inputs alone"),
        (lambda: NEGATE(["y"], {"x": 1}), "give the dict of inputs alone"),
        (lambda: NEGATE(1, keep_on_device=True), r"with_options\(keep_on_device"),
    ],
)
def test_a_wrong_argument_is_named(mistake, message):
    with pytest.raises(mlrt.InputError, match=message):
        mistake()


def test_a_program_is_not_made_from_a_path():
    with pytest.raises(TypeError, match="mlrt.load"):
        mlrt.Program("model.onnx")
