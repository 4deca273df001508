"""Measured costs correct a partition into streams, from a profile or while a runtime runs."""

import threading

import numpy as np
import trio

import mlrt
from mlrt.runtime import feedback
from tests.helpers import I64, floats, program
from tests.profiler.programs import MS, register

PAIR = """
func.func @main(%x: I) -> I {
  %a = app.slow(%x)
  %b = app.quick(%x)
  %y = np.add(%a, %b)
  return %y
}
"""


def count_streams(text):
    return text.count("mlrt.async(")


def profile_of(compiled, *inputs):
    with mlrt.profile() as profile:
        for _ in range(5):
            compiled.run_sync(*inputs)
    return profile


def test_kernels_that_claim_to_be_cheap_get_streams_which_saving_keeps(tmp_path):
    register(slow=1, quick=1)
    wrong = program(PAIR)
    profile_of(wrong, 1).repartition(wrong).save(tmp_path / "tuned.mlrt")
    tuned = mlrt.load(tmp_path / "tuned.mlrt")
    assert (count_streams(wrong.text()), count_streams(tuned.text())) == (0, 1)
    assert tuned.run_sync(1) == wrong.run_sync(1) == {"output_0": 4}
    # It is still the same program.
    assert count_streams(profile_of(tuned, 1).repartition(wrong).text()) == 1


def test_kernels_that_claim_to_be_costly_lose_their_streams():
    for name in ("app.slow", "app.quick"):
        mlrt.kernel(name, results=[I64], cost=50 * MS)(lambda x: x)
    wrong = program(PAIR)
    tuned = profile_of(wrong, 1).repartition(wrong)
    assert (count_streams(wrong.text()), count_streams(tuned.text())) == (1, 0)


def test_a_profile_of_small_inputs_does_not_fix_the_costs_of_large_ones():
    compiled = mlrt.trace(lambda x: (np.sort(x), np.tanh(x @ x)), mlrt.TensorSpec(("n", "n"), "f4"))
    tuned = profile_of(compiled, floats(2, 2)).repartition(compiled)
    assert not any(op.fixed_cost for f in tuned._module.functions.values() for op in f.ops)
    x = floats(300, 300)
    np.testing.assert_equal(tuned.run_sync(x), compiled.run_sync(x))


async def wait_for_recompilation(runtime):
    while runtime._engine.feedback.compiling:
        await trio.sleep(0.001)


async def test_a_runtime_learns_while_a_call_in_flight_keeps_its_code():
    gate, threads = trio.Event(), {}

    def work(name):
        def run(x):
            threads.setdefault(int(x), {})[name] = threading.current_thread().name
            threading.Event().wait(0.001)
            return x + 1

        mlrt.kernel(name, results=[I64], cost=1)(run)

    @mlrt.kernel("app.gate", results=[I64])
    async def wait_if_zero(x):
        if x == 0:
            await gate.wait()
        return x

    work("app.slow"), work("app.quick")
    gated = PAIR.replace("(%x)", "(%g)").replace("  %a =", "  %g = app.gate(%x)\n  %a =")
    compiled, caller = program(gated), threading.current_thread().name
    async with mlrt.open_runtime(workers=2, feedback=True) as runtime:
        early = runtime.start(compiled, 0)
        await wait_for_recompilation(runtime)
        for number in range(1, feedback.SAMPLES + 1):
            assert await runtime.run(compiled, number) == {"output_0": 2 * number + 2}
        await wait_for_recompilation(runtime)
        assert await runtime.run(compiled, 100) == {"output_0": 202}
        gate.set()
        assert await early["output_0"] == 2
    # Work that is believed to be light stays on the event loop.
    assert set(threads[0].values()) == set(threads[1].values()) == {caller}
    assert set(threads[100].values()) == {"mlrt-worker"}
    assert count_streams(compiled.text()) == 0
