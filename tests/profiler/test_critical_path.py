"""Each part of the critical path, on real calls. `test_history` has the exact arithmetic."""

import gc
import hashlib
import os
import sys
import threading
import time

import numpy as np
import pytest
import trio
from pytest import approx

import mlrt
from mlrt.eventlog import host_monitor
from mlrt.eventlog.host_monitor import HostMonitor
from mlrt_ops.core.threads import GIVE_WAY
from mlrt_ops.cpu import assembler
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.cpu.native_plan import NativePlan
from tests.helpers import I64, floats

needs_linux = pytest.mark.skipif(
    not host_monitor.measures_threads(), reason="this system does not count waits for a CPU"
)
ROWS = mlrt.TensorSpec(("rows", 256), "float32")
WEIGHTS = floats(256, 256) / 16, floats(256, 256) / 32


def layers(x, weights=WEIGHTS):
    for matrix in weights:
        x = np.tanh(x @ matrix)
    return x


def calling(function, name="app.work", **options):
    return mlrt.trace(mlrt.kernel(name, results=[I64], **options)(function), np.int64(0))


def summary_of(program, *inputs):
    with mlrt.profile() as profile:
        program.run_sync(*inputs)
    return checked(profile)


def checked(profile):
    summary = profile.to_dict()
    assert sum(summary["split"].values()) == approx(summary["measured_s"], abs=1e-9)
    assert sum(summary["mean_split"].values()) == approx(summary["mean_s"], abs=1e-9)
    assert "unrecorded_s" not in summary["mean_split"]
    return summary


def lost_s(summary):
    """The time that the host took from the median call, which no kernel is charged."""
    return summary["split"]["off_cpu_s"] + summary["split"]["gc_s"]


def kinds(summary):
    return [finding["kind"] for finding in summary["findings"]]


def planning_in(program, x):
    with mlrt.profile() as profile:
        program.run_sync(x)
    checked(profile)
    return {
        span.what for span in profile._record.subjects[0].typical.path if span.state == "planning"
    }


@pytest.mark.parametrize("timeout", [None, 1000])
def test_a_built_in_kernel_that_fails_counts_for_as_long_as_it_ran(timeout):
    matrix = np.diag([1.0] * 600 + [-1])
    program = mlrt.trace(np.linalg.cholesky, matrix).with_options(timeout=timeout)
    with mlrt.profile() as profile, pytest.raises(mlrt.KernelError, match="cholesky failed on"):
        program.run_sync(matrix)
    summary = checked(profile)
    assert [(x["name"], x["runs"]) for x in summary["kernels"]] == [("np.linalg.cholesky", 1)]
    assert summary["split"]["compute_s"] > 0


def test_a_kernel_that_fails_after_its_call_has_timed_out_counts_in_full():
    began = threading.Event()

    def fail_late(x):
        began.set()
        time.sleep(0.15)
        raise ValueError("too late")

    program = calling(fail_late).with_options(timeout=0.1)
    while not began.is_set():  # On a busy host, a call may time out before its kernel starts.
        with mlrt.profile() as profile, pytest.raises(mlrt.Error):
            program.run_sync(0)
    summary = checked(profile)
    assert summary["split"]["compute_s"] + lost_s(summary) > 0.14


def test_a_first_call_compiles_a_new_shape_is_fitted_and_a_known_one_needs_neither():
    program = mlrt.trace(layers, ROWS)
    assert "planning and compiling" in planning_in(program, floats(40, 256))
    assert planning_in(program, floats(41, 256)) == {"fitting a plan to a new shape"}
    assert planning_in(program, floats(41, 256)) == set()


async def test_waiting_for_another_calls_plan_is_planning(monkeypatch):
    program, x, real = mlrt.trace(layers, ROWS), floats(40, 256), assembler.assemble

    def assemble_once_the_other_waits(*arguments):
        while "same native plan" not in str(runtime.statistics()):
            time.sleep(0.001)
        return real(*arguments)

    monkeypatch.setattr(assembler, "assemble", assemble_once_the_other_waits)
    with mlrt.profile() as profile:
        async with mlrt.open_runtime(workers=2) as runtime, trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(runtime.run, program, x)
    assert checked(profile)["mean_split"]["io_s"] == 0
    calls = profile._record.subjects[0].timelines.values()
    waits = [x for call in calls for x in call.path if "same native plan" in x.what]
    assert {span.state for span in waits} == {"planning"}


async def run_together(program, inputs):
    """Profile one call for each input, once the plans for such a batch exist."""
    async with mlrt.open_runtime(workers=1) as runtime:
        for _ in range(2):
            with mlrt.profile() as profile:
                async with trio.open_nursery() as nursery:
                    for x in inputs:
                        nursery.start_soon(runtime.run, program, x)
    return profile


async def test_a_batch_of_joined_rows_shows_its_kernels_and_memory_in_each_member():
    program = mlrt.trace(layers, ROWS).batched()
    summary = checked(await run_together(program, [floats(8, 256)] * 3))
    split = summary["mean_split"]
    assert summary["mean_batch_size"] == 3
    assert (
        split["compute_s"]
        == split["io_s"]
        == 0
        < min(split["batch_wait_s"], split["batch_compute_s"])
    )
    assert sum(x["total_s"] for x in summary["kernels"]) == approx(split["batch_compute_s"])
    assert [x["runs"] for x in summary["kernels"] if x["name"] == "np.matmul"] == [1, 1]
    assert summary["peak_bytes"] >= 3 * 8 * 256 * 4
    assert not summary["mispredictions"]  # The prediction is for a third of those rows.


async def test_a_shared_pass_is_divided_among_each_members_own_kernels():
    program = mlrt.trace(layers, mlrt.TensorSpec(("batch", "n", 256), "float32")).batched()
    inputs = [floats(1, n, 256) for n in (5, 6, 7, 8)]
    summary = checked(await run_together(program, inputs))
    assert summary["mean_batch_size"] > 1
    assert summary["mean_split"]["io_s"] == 0 < summary["mean_split"]["batch_compute_s"]
    assert sorted(x["name"] for x in summary["kernels"]) == ["np.matmul"] * 2 + ["np.tanh"] * 2
    assert all(x["runs"] == 1 and x["p50_s"] > 0 for x in summary["kernels"])
    in_kernels = summary["mean_split"]["compute_s"] + summary["mean_split"]["batch_compute_s"]
    assert summary["regions"][0]["critical_s"] == approx(in_kernels, rel=0.05)


async def test_a_shared_pass_that_has_a_template_is_fitted_and_not_planned():
    program = mlrt.trace(layers, mlrt.TensorSpec(("batch", "n", 256), "float32")).batched()
    for _ in range(2):
        profile = await run_together(program, [floats(1, n, 256) for n in (5, 6, 7, 8)])
    totals = profile._record.subjects[0].totals
    assert totals.patching == totals.parts["planning"].total > 0


async def test_a_batch_that_fails_is_a_fallback():
    @mlrt.kernel("app.picky", results=[mlrt.TensorSpec(("rows",), "int64")], pure=True)
    def picky(x):
        if len(x) > 1:
            raise ValueError("too many")
        return x

    program = mlrt.trace(picky, mlrt.TensorSpec(("rows",), "int64"))
    profile = await run_together(program.batched(assume_independent=True), [np.arange(1)] * 2)
    assert [(x["kind"], x["count"]) for x in checked(profile)["fallbacks"]] == [("batch", 2)]


async def test_a_plan_that_gives_way_waits_for_a_worker(monkeypatch):
    urgent = calling(lambda x: time.sleep(0.05) or x, cost=10**6).with_options(priority=1)
    bulk, x = mlrt.trace(layers, ROWS), floats(2000, 256)
    in_plan, real_advance = threading.Event(), NativePlan.advance

    def advance_once_asked_to_give_way(plan, threads, *arguments):
        if not in_plan.is_set():
            in_plan.set()
            while not threads.cancel_flag[GIVE_WAY]:
                time.sleep(0.001)
        return real_advance(plan, threads, *arguments)

    async with mlrt.open_runtime(workers=1) as runtime:
        await runtime.run(bulk, x)
        monkeypatch.setattr(NativePlan, "advance", advance_once_asked_to_give_way)
        with mlrt.profile() as profile:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(runtime.run, bulk, x)
                await trio.to_thread.run_sync(in_plan.wait)
                await runtime.run(urgent, 1)
    subject = next(x for x in profile._record.subjects if len(x.kernels) > 1)
    waited = subject.totals.parts["worker"].total
    assert waited + sum(subject.totals.parts[x].total for x in ("off_cpu", "gc")) >= 50_000_000
    assert 0 < sum(kernel.total for kernel in subject.kernels) <= subject.typical.wall - waited


def test_a_collection_is_not_the_time_of_the_kernel_that_it_interrupts():
    timed = []

    def collects(x):
        start = time.perf_counter()
        gc.collect()
        timed.append(time.perf_counter() - start)
        return x

    before = gc.callbacks.copy()
    summary = summary_of(calling(collects), 1)
    assert gc.callbacks == before
    assert summary["kernels"][0]["total_s"] < timed[0] / 2 < summary["split"]["gc_s"]
    assert "gc" in kinds(summary)


def test_the_collectors_callback_runs_no_python_in_which_ctrl_c_would_be_lost():
    monitor, frames = HostMonitor(), []
    gc.callbacks[:], others = gc.callbacks[-1:], gc.callbacks[:-1]
    gc.collect(0)
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    gc.collect(0)
    sys.setprofile(None)
    monitor.close()
    gc.callbacks[:] = others
    assert frames == [] and len(monitor.collections()) >= 2


@needs_linux
def test_a_kernel_that_sleeps_keeps_its_time_and_is_told_to_say_so():
    summary = summary_of(calling(lambda x: time.sleep(0.2) or x), 1)
    assert summary["kernels"][0]["total_s"] + lost_s(summary) >= 0.19
    finding = next(x for x in summary["findings"] if x["kind"] == "sleeping_kernel")
    assert "app.work" in finding["text"] and "blocking=True" in finding["advice"]


@needs_linux
def test_a_kernel_that_shares_its_cpu_is_charged_only_its_own_time():
    cpus, stop = os.sched_getaffinity(0), threading.Event()

    def compete():  # It holds no GIL while it hashes.
        os.sched_setaffinity(0, {min(cpus)})
        hashlib.pbkdf2_hmac("sha256", b"", b"", 1)
        while not stop.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)

    def work(x):
        os.sched_setaffinity(0, {min(cpus)})
        until = time.thread_time() + 0.06
        while time.thread_time() < until:
            pass
        os.sched_setaffinity(0, cpus)
        return x

    program, rival = calling(work), threading.Thread(target=compete)
    rival.start()
    try:
        with mlrt.profile() as profile:
            program.run_sync(1)
    finally:
        stop.set()
        rival.join()
    summary, totals = checked(profile), profile._record.subjects[0].totals
    assert summary["split"]["off_cpu_s"] > 0 and "off_cpu" in kinds(summary)
    assert (totals.critical[0] - totals.asleep[0]) / 1e9 == approx(0.06, rel=0.25)


def test_where_the_system_cannot_tell_time_off_the_cpu_the_profile_says_so(monkeypatch):
    monkeypatch.setattr(host_monitor, "measures_threads", lambda: False)
    summary = summary_of(calling(lambda x: x), 1)
    assert summary["split"]["off_cpu_s"] == 0
    assert any("off the CPU" in note for note in summary["notes"])


def test_a_try_call_that_falls_back_is_listed_with_what_its_attempt_cost():
    @mlrt.kernel("app.hangs", results=[I64])
    async def hangs(x):
        await trio.sleep_forever()

    program = mlrt.trace(lambda x: mlrt.try_call(hangs, lambda x: x, x, timeout=0.1), np.int64(0))
    summary = summary_of(program, 1)
    (fallback,) = summary["fallbacks"]
    assert (fallback["kind"], fallback["cause"], fallback["count"]) == ("try_call", "timeout", 1)
    assert fallback["critical_s"] >= 0.1 and "fallback" in kinds(summary)


def test_a_fallback_beside_the_critical_path_is_listed_with_little_of_the_latency():
    released = threading.Event()
    fails = mlrt.kernel("app.fails", results=[I64])(lambda x: 1 / 0)
    spare = mlrt.kernel("app.spare", results=[I64])(lambda x: released.set() or x)
    slow = mlrt.kernel("app.slow", results=[I64], blocking=True, pure=True)(
        lambda x: (released.wait(), time.sleep(0.1), x)[-1]
    )
    program = mlrt.trace(lambda x: slow(x) + mlrt.try_call(fails, spare, x), np.int64(0))
    summary = summary_of(program, 1)
    assert [x["cause"] for x in summary["fallbacks"]] == ["ZeroDivisionError"]
    assert summary["fallbacks"][0]["critical_s"] < summary["split"]["io_s"]


def test_native_code_that_hands_its_work_back_shows_as_a_fallback_and_as_numpy(monkeypatch):
    program, x = mlrt.trace(layers, ROWS), floats(40, 256)
    assert [region["backend"] for region in summary_of(program, x)["regions"]] == ["native"]

    def hand_back(*arguments):
        raise NativeFailure(FailureKind.HAND_BACK, "a value was unusual")

    monkeypatch.setattr(NativePlan, "advance", hand_back)
    summary = summary_of(program, x)
    assert {(x["kind"], x["cause"]) for x in summary["fallbacks"]} == {
        ("native", "a value was unusual")
    }
    assert "numpy" in {region["backend"] for region in summary["regions"]}


def test_a_plan_that_failed_to_compile_shows_in_every_later_profile(monkeypatch):
    monkeypatch.setenv("MLRT_NATIVE", "1")
    monkeypatch.setattr(assembler, "assemble", lambda *arguments: 1 / 0)
    program, x = mlrt.trace(layers, ROWS), floats(40, 256)
    program.run_sync(x)
    causes = {fallback["cause"] for fallback in summary_of(program, x)["fallbacks"]}
    assert causes == {"it failed to compile: ZeroDivisionError('division by zero')"}
