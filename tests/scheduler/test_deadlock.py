import asyncio

import pytest
import trio

import mlrt
from tests.helpers import I64, function_of, program

CYCLE = """
func.func @left(%from_right: F, %out: P) {
  %x = mlrt.await(%from_right)
  mlrt.promise(%out, %x)
  return
}
func.func @right(%from_left: F, %out: P) {
  %x = mlrt.await(%from_left)
  mlrt.promise(%out, %x)
  return
}
func.func @main(%a: I) -> I {
  %p, %q, %f, %g = mlrt.allocate_futures() {num = 2}
  %l = mlrt.async(%g, %p) {callee = @left}
  %r = mlrt.async(%f, %q) {callee = @right}
  %heavy = np.square(%a) {cost = 9000000}
  mlrt.await_all_handle(%l, %r)
  return %heavy
}"""
REPORT = [
    "deadlock: these streams wait in a cycle",
    "  @left (<text>:3:3) waits for future %from_right, which @right must provide",
    "  @right (<text>:8:3) waits for future %from_left, which @left must provide",
]


async def test_the_report_shows_the_cycle(tmp_path):
    program(CYCLE).save(tmp_path / "cycle.mlrt")
    for loaded in (program(CYCLE), mlrt.load(tmp_path / "cycle.mlrt")):
        with pytest.raises(mlrt.DeadlockError) as caught:
            loaded.run_sync(1)
        assert str(caught.value).splitlines() == REPORT
    with pytest.raises(mlrt.DeadlockError) as caught:
        async with mlrt.open_runtime() as runtime:
            runtime.start(loaded, 1)
    assert str(caught.value).splitlines() == REPORT


@pytest.mark.parametrize(
    "body",
    [
        "%p, %f = mlrt.allocate_futures() {num = 1} %r = mlrt.await(%f) mlrt.promise(%p, %a)",
        "%p, %f = mlrt.allocate_futures() {num = 1} mlrt.promise_future(%p, %f) "
        "%r = mlrt.await(%f)",
    ],
)
def test_a_stream_that_waits_for_itself(body):
    with pytest.raises(
        mlrt.DeadlockError, match=r"@main \(<text>:2:\d+\) waits for future %f, which @main"
    ):
        program(function_of(f"{body} return %r", types=["I"])).run_sync(1)


async def test_a_cycle_is_found_beside_a_stream_that_waits_for_the_outside():
    @mlrt.kernel("test.wait", results=[I64])
    async def wait(x):
        await trio.sleep_forever()

    with trio.fail_after(20), pytest.raises(mlrt.DeadlockError) as caught:
        await program(CYCLE.replace("np.square", "test.wait")).run(1)
    assert str(caught.value).splitlines() == REPORT


def test_a_cycle_is_found_beside_a_held_promise_on_a_thread_and_under_asyncio():
    loaded = program(CYCLE).with_options(timeout=20)
    _promise, future = mlrt.promise()
    for call in (lambda: loaded.run_sync(future), lambda: asyncio.run(loaded.run(future))):
        with pytest.raises(mlrt.DeadlockError) as caught:
            call()
        assert str(caught.value).splitlines() == REPORT


async def test_slow_kernels_and_held_promises_are_no_deadlock(autojump_clock):
    @mlrt.kernel("test.slow", results=[I64])
    async def slow(x):
        await trio.sleep(10**6)
        return x

    loaded = program(
        function_of("%x = test.slow(%a) %r = np.add(%x, %b) return %r", types=["I", "I"])
    )
    async with mlrt.open_runtime() as runtime:
        promise, future = mlrt.promise()
        result = runtime.start(loaded, 1, future)["output_0"]
        await trio.sleep(10**7)
        promise.set(2)
        assert await result == 3
