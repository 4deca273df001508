"""Users' kernels: their declarations, results, errors and order."""

import asyncio
import contextvars
import threading

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from tests.helpers import I64, function_of, program


def program_of(body, results=1):
    return program(function_of(body, types=["I"], results=results))


ONE = "%r = test.f(%a) return %r"
THREE = "%x = test.f(%a) %y = test.f(%a) %z = test.f(%a) %r = np.stack(%x, %y, %z) return %r"


def as_async(function):
    async def wrapper(*operands):
        return function(*operands)

    return wrapper


KINDS = {
    "plain": lambda f, **options: mlrt.kernel("test.f", **options)(f),
    "blocking": lambda f, **options: mlrt.kernel("test.f", blocking=True, **options)(f),
    "trio": lambda f, **options: mlrt.kernel("test.f", **options)(as_async(f)),
    "asyncio": lambda f, **options: mlrt.kernel("test.f", loop="asyncio", **options)(as_async(f)),
}
CALLERS = {
    "sync": lambda loaded, *inputs: loaded.run_sync(*inputs),
    "trio": lambda loaded, *inputs: trio.run(loaded.run, *inputs),
    "asyncio": lambda loaded, *inputs: asyncio.run(loaded.run(*inputs)),
}
every_kind = pytest.mark.parametrize("register", KINDS.values(), ids=KINDS)
every_caller = pytest.mark.parametrize("call", CALLERS.values(), ids=CALLERS)


@every_kind
@every_caller
def test_kernels_see_the_callers_context(register, call):
    offset = contextvars.ContextVar("offset")

    def add_offset(x):
        result = x + offset.get()
        offset.set(0)  # This reaches neither the caller nor another kernel.
        return result

    register(add_offset, results=[I64])
    offset.set(10)
    assert call(program_of(THREE), 1)["output_0"].tolist() == [11, 11, 11]
    assert offset.get() == 10


@every_kind
@every_caller
@pytest.mark.parametrize(
    "raised", [ValueError("no"), TimeoutError(), mlrt.InputError("inner"), StopIteration()]
)
def test_any_exception_becomes_a_kernel_error(register, call, raised):
    def fail(x):
        raise raised

    register(fail, results=[I64])
    with pytest.raises(
        mlrt.KernelError, match=r"<text>:2:\d+: test.f failed on \(tensor<i64>\)"
    ) as caught:
        call(program_of(THREE), 1)
    # Python itself wraps a StopIteration that leaves a coroutine.
    assert raised in (caught.value.__cause__, caught.value.__cause__.__cause__)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ((np.zeros(2), [1, 2]), "result 0: expected tensor<.xf32.*got tensor<2xf64>"),
        (([1, 2], [1]), 'result 1: .* named "n", which is 2'),
        (([1], [1.5]), "1.5 cannot be converted"),
        (np.zeros(2), "declares 2 results, but returned 1"),
        (None, "declares 2 results, but returned 0"),
    ],
)
def test_results_are_checked(returned, message):
    specs = [mlrt.TensorSpec(("n",), "float32"), mlrt.TensorSpec(("n",), "int64")]
    mlrt.kernel("test.f", results=specs)(lambda x: returned)
    with pytest.raises(mlrt.KernelError, match=message):
        program_of("%r, %s = test.f(%a) return %r").run_sync(1)


def test_a_kernel_can_neither_write_its_operands_nor_change_its_results():
    buffer = np.zeros((), "i8")

    @mlrt.kernel("test.f", results=[I64])
    def reuse(x):
        assert not x.flags.writeable
        buffer[...] = x
        return buffer

    loaded = program_of(ONE)
    assert [outputs["output_0"] for outputs in [loaded.run_sync(1), loaded.run_sync(2)]] == [1, 2]


def test_strings_and_no_results():
    logged = []
    mlrt.kernel("test.f", results=[mlrt.TensorSpec((None,), str)])(lambda n: ["ab"] * int(n))
    mlrt.kernel("test.log", results=[])(lambda words: logged.extend(words))
    assert (
        program_of("%r = test.f(%a) test.log(%r) return %r").run_sync(2)["output_0"].tolist()
        == logged
        == ["ab"] * 2
    )


def test_registering_again_affects_only_later_programs():
    mlrt.kernel("test.f", results=[I64])(lambda x: 1)
    first = program_of(ONE)
    mlrt.kernel("test.f", results=[I64])(lambda x: 2)
    assert (first.run_sync(0)["output_0"], program_of(ONE).run_sync(0)["output_0"]) == (1, 2)


@pytest.mark.parametrize(
    ("name", "options", "function", "message"),
    [
        ("np.add", {}, abs, "cannot start with"),
        ("lookup", {}, abs, "app.lookup"),
        ("test.f", {"results": I64}, abs, "list of mlrt.TensorSpec"),
        ("test.f", {"cost": -1}, abs, "nanoseconds"),
        ("test.f", {"loop": "curio"}, abs, "loop must be"),
        ("test.f", {"loop": "asyncio"}, abs, "is for `async def`"),
        ("test.f", {"blocking": True}, as_async(abs), "is for plain functions"),
    ],
)
def test_bad_declarations(name, options, function, message):
    with pytest.raises(mlrt.ProgramError, match=message):
        mlrt.kernel(name, **{"results": [I64], **options})(function)


def test_the_number_of_operands_is_checked_at_load():
    mlrt.kernel("test.f", results=[I64])(lambda x, y: x)
    with pytest.raises(mlrt.ProgramError, match="test.f: takes 2 operands, got 1"):
        program_of(ONE)


@pytest.mark.parametrize("cost", [None, 0])
async def test_independent_async_kernels_overlap(cost, autojump_clock):
    @mlrt.kernel("test.f", results=[I64], cost=cost)
    async def wait(x):
        await trio.sleep(1)
        return x

    await program_of(THREE).run(1)
    assert trio.current_time() == 1


async def test_waiting_overlaps_with_compute_on_one_worker():
    computing, waited = threading.Event(), threading.Event()

    @mlrt.kernel("test.wait", results=[I64])
    async def wait(x):
        await trio.to_thread.run_sync(computing.wait, 20)
        waited.set()
        return x

    mlrt.kernel("test.compute", results=[I64])(lambda x: computing.set() or int(waited.wait(20)))
    async with mlrt.open_runtime(workers=1) as runtime:
        outputs = await runtime.run(
            program_of("%x = test.compute(%a) %y = test.wait(%a) return %x, %y", 2), 5
        )
    assert list(outputs.values()) == [1, 5]


async def test_blocking_kernels_are_outside_the_budget():
    everyone = threading.Barrier(3, timeout=20)
    mlrt.kernel("test.f", results=[I64], blocking=True)(lambda x: everyone.wait())
    async with mlrt.open_runtime(workers=1) as runtime:
        assert sorted((await runtime.run(program_of(THREE), 0))["output_0"]) == [0, 1, 2]


async def test_a_resource_keeps_program_order_and_excludes_other_calls(autojump_clock):
    log = []

    @mlrt.kernel("test.slow", results=[I64])
    async def slow(x):
        await trio.sleep(5)
        return x

    @mlrt.kernel("test.use", results=[], resource="tokenizer")
    async def use(x):
        log.append(int(x))
        await trio.sleep(1)
        log.append(int(x))

    loaded = program_of(
        "%late = test.slow(%a) test.use(%late) %soon = np.negative(%a) test.use(%soon) return %a"
    )
    async with trio.open_nursery() as nursery:
        for x in (1, 2, 3):
            nursery.start_soon(loaded.run, x)
    assert log[::2] == log[1::2] and trio.current_time() == 5 + 6
    assert all(log.index(x) < log.index(-x) for x in (1, 2, 3))


async def test_an_abandoned_kernel_keeps_its_resource_and_its_operands():
    entered, release, log = threading.Event(), threading.Event(), []

    @mlrt.kernel("test.f", results=[I64], blocking=True, resource="socket")
    def stuck(x):
        entered.set()
        release.wait(20)
        log.append(int(x))
        return x

    loaded, x = program_of(ONE), np.array(1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(loaded.run, x)
        await trio.to_thread.run_sync(entered.wait, 20)
        nursery.cancel_scope.cancel()
    assert log == []  # The caller is back, and the kernel is still stuck.
    x[...] = 99
    async with mlrt.open_runtime() as runtime:
        second = runtime.start(loaded, 2)
        await trio.testing.wait_all_tasks_blocked()
        assert "resource 'socket'" in str(runtime.statistics())
        release.set()
        assert await second["output_0"] == 2
    assert log == [1, 2]


def test_control_futures_order_effects_even_after_splitting():
    log = []

    @mlrt.kernel("test.log", results=[])
    async def record(x):
        await trio.sleep(float(x) / 10)
        log.append(int(x))

    loaded = program("""
    func.func @second(%go: F, %x: I) { mlrt.await_control(%go) test.log(%x) return }
    func.func @main(%x: I, %y: I, %z: I) {
      %p, %f = mlrt.allocate_control_futures() {num = 1}
      %h = mlrt.async(%f, %z) {callee = @second}
      test.log(%x)
      test.log(%y)
      mlrt.promise_control(%p)
      mlrt.await_handle(%h)
      return
    }""")
    mlrt.testing.explore(lambda runtime: runtime.run(loaded, 3, 2, 1), seeds=20)
    assert log == [2, 3, 1] * 20


async def test_a_kernel_may_run_another_program_on_a_full_runtime():
    inner = program_of(
        "%x = np.negative(%a) {cost = 9000000} %y = np.square(%a) {cost = 9000000} "
        "%r = np.add(%x, %y) return %r"
    )
    async with mlrt.open_runtime(workers=1) as runtime:
        nested = inner.with_options(runtime=runtime)
        mlrt.kernel("test.f", results=[I64])(lambda x: nested.run_sync(x)["output_0"])
        assert (await runtime.run(program_of(ONE), 3))["output_0"] == 6
