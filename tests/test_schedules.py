"""Random programs, with injected errors, cancellations, Ctrl-C and forks, against the interpreter.

For a long run: python -m tests.test_schedules 100000
"""

import gc
import os
import random
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import mlrt
import mlrt.testing
from mlrt.execution.context import FREE_THREADED
from mlrt.ir.interpreter import interpret
from mlrt.runtime.engine import Engine
from mlrt.text import parser
from mlrt_ops.core.dims import ceil_div
from tests import random_programs
from tests.faults import Strike, handling, succeeds_in_child
from tests.random_programs import Injected

X = np.array([5, -7, 11])
SCHEDULES_PER_PROGRAM = 40
ENDINGS = {"right result", "injected error", "cancelled", "timed out"}
# Each way to run schedules, with the outcomes that even a short run must meet.
MODES = {
    "seeded": ENDINGS,
    "threads": ENDINGS,
    "disturbed": {"interrupted", "forked"} if hasattr(os, "fork") else {"interrupted"},
}


class Case:
    """A random program, with the interpreter's results by fault number: None where it fails."""

    def __init__(self, seed):
        text = random_programs.generate(seed)
        self.program, module = mlrt.parse(text), parser.parse(text)
        self.expected = {}
        for fault in {0, *random.Random(seed).choices(range(1, 12), k=3)}:
            try:
                self.expected[fault] = interpret(module, "main", [X, np.int64(fault)])
            except mlrt.KernelError as error:
                assert isinstance(error.__cause__, Injected)
                self.expected[fault] = None

    async def call(self, runtime, rng, outcomes):
        """One call, made in a random way, which may fail or be cut short."""
        fault = rng.choice(sorted(self.expected))
        limit = rng.choice([None, None, rng.random() * 1e-3])
        style = rng.choice(["run", "timeout", "start", "thread"])
        program = self.program.with_options(
            runtime=runtime, timeout=None if style == "run" else limit
        )
        try:
            if style == "start":
                promise, future = mlrt.promise()
                futures = runtime.start(program, X, future)
                await trio.sleep(rng.random() * 1e-4)
                promise.set(fault)
                outputs = {name: await future for name, future in futures.items()}
                if self.expected[fault] is None or limit is not None:
                    outcomes["outputs came first"] += 1  # The rest of the call may still fail.
                    return
            elif style == "thread" and runtime._engine.choose is None:
                outputs = await trio.to_thread.run_sync(program.run_sync, X, fault)
            else:
                with trio.move_on_after(limit if style == "run" and limit else np.inf) as scope:
                    outputs = await program.run(X, fault)
                if scope.cancelled_caught:
                    outcomes["cancelled"] += 1
                    return
        except mlrt.DeadlineError:
            assert limit is not None
            outcomes["timed out"] += 1
        except mlrt.KernelError as error:
            assert self.expected[fault] is None, error
            assert isinstance(error.__cause__, Injected) and error.__cause__.args == (fault,)
            outcomes["injected error"] += 1
        else:
            np.testing.assert_equal(list(outputs.values()), self.expected[fault])
            outcomes["right result"] += 1

    async def scenario(self, runtime, seed, outcomes):
        rng = random.Random(seed)

        async def bystander():
            outputs = await runtime.run(self.program, X, 0)
            np.testing.assert_equal(list(outputs.values()), self.expected[0])

        tasks = trio.lowlevel.current_statistics().tasks_living
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bystander)
            nursery.start_soon(self.call, runtime, random.Random(rng.random()), outcomes)
        await runtime._drain()
        assert not random_programs.running
        await trio.testing.wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        for error in runtime._unseen.values():  # Those of calls whose outputs came first.
            assert isinstance(error, mlrt.DeadlineError) or isinstance(error.__cause__, Injected)
        runtime._unseen.clear()

    def disturb(self, seed, outcomes):
        """Ctrl-C or a fork on the main thread, while another thread's call shares the runtime."""
        rng, engine = random.Random(seed), Engine(1 + seed % 4)
        program = self.program.with_options(timeout=rng.choice([None, 60]))
        program._engine = engine
        fault = rng.choice(sorted(self.expected))

        def check(run=program.run_sync):
            np.testing.assert_equal(list(run(X, 0).values()), self.expected[0])

        def in_child():
            random_programs.forget_other_threads()
            check()

        async def under_trio(strike):
            with strike:
                return await program.run(X, fault)

        with ThreadPoolExecutor(1) as other, handling(signal.SIGINT, signal.default_int_handler):
            run = rng.choice([program.run_sync, lambda *inputs: trio.run(program.run, *inputs)])
            bystander = other.submit(check, run)
            strike = Strike(int(2 ** rng.uniform(0, 11)))
            try:
                if hasattr(os, "fork") and rng.random() < 0.1:
                    threading.Event().wait(rng.random() * 1e-3)
                    assert succeeds_in_child(in_child)
                    outcomes["forked"] += 1
                elif rng.random() < 0.3:
                    trio.run(under_trio, strike)
                else:
                    with strike:
                        program.run_sync(X, fault)
            except KeyboardInterrupt:
                assert strike.struck_at
                outcomes["interrupted"] += 1
            except mlrt.KernelError as error:
                assert self.expected[fault] is None and isinstance(error.__cause__, Injected)
                assert not strike.struck_at, f"swallowed at {strike.struck_at}"
            else:
                assert not strike.struck_at, f"swallowed at {strike.struck_at}"
            bystander.result(60)
        assert not engine.calls and not random_programs.running, strike.struck_at
        check()
        engine.pool.close()
        assert (engine.pool.busy, engine.pool.queued) == (0, 0)


def run_schedules(first_program, programs, mode):
    random_programs.register_kernels()
    outcomes = Counter()
    for number in range(first_program, first_program + programs):
        case = Case(number)
        threads = workers_alive()
        random_programs.buffers.clear()
        for seed in range(number * SCHEDULES_PER_PROGRAM, (number + 1) * SCHEDULES_PER_PROGRAM):

            async def scenario(runtime, case=case, seed=seed):
                await case.scenario(runtime, seed, outcomes)

            async def threaded(scenario=scenario, seed=seed):
                with trio.fail_after(60):
                    async with mlrt.open_runtime(workers=1 + seed % 4) as runtime:
                        await scenario(runtime)

            if mode == "seeded":
                mlrt.testing.explore(scenario, [seed])
            elif mode == "threads":
                trio.run(threaded)
            else:
                case.disturb(seed, outcomes)
        assert workers_alive() == threads
        # Without a GIL, what another thread let go of may take more than one collection.
        for _ in range(50 if FREE_THREADED else 1):
            gc.collect()
            left = sum(ref() is not None and ref() is not X for ref in random_programs.buffers)
            if not left:
                break
        assert not left
    return outcomes


def workers_alive():
    return sum(thread.name == "mlrt-worker" for thread in threading.enumerate())


@pytest.mark.parametrize("mode", MODES)
def test_random_programs_under_random_schedules(mode):
    assert MODES[mode] <= run_schedules(0, 10 if mode == "disturbed" else 20, mode).keys()


if __name__ == "__main__":
    programs_per_mode = ceil_div(int(sys.argv[1]), SCHEDULES_PER_PROGRAM * len(MODES))
    for index, mode in enumerate(MODES):
        print(
            f"{mode}:",
            dict(run_schedules(index * programs_per_mode, programs_per_mode, mode)),
            flush=True,
        )
