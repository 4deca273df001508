"""The child of a fork can use mlrt, whatever the parent's other threads were doing with it."""

import contextlib
import importlib
import signal
import sys
import threading
import time

import numpy as np
import pytest

import mlrt
from mlrt.batching import request_queue
from mlrt.runtime import entry
from mlrt_ops.cpu.llvm import jit
from mlrt_scheduler import forks
from tests.faults import needs_fork, run_script, succeeds_in_child
from tests.helpers import I64, floats

pytestmark = needs_fork
ROWS = mlrt.TensorSpec(("n", 8), "float32")


class Gate:
    """Holds the first thread that passes, and no other."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(60)

    def before(self, function):
        return lambda *args, **kwargs: self() or function(*args, **kwargs)

    @contextlib.contextmanager
    def holding(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        assert self.reached.wait(60)
        try:
            yield
        finally:
            self.opened.set()
            thread.join()


def test_while_another_thread_traces_the_same_function():
    gate = Gate()
    wait = gate.__call__

    @mlrt.function
    def double(x):
        wait()
        return x * 2

    def check():
        assert double(np.int64(3)) == 6

    with gate.holding(lambda: double(np.int64(1))):
        assert succeeds_in_child(check)


@pytest.mark.parametrize("doing", ["linking", "batching"])
def test_while_another_thread_holds_a_lock_of_the_program(doing, monkeypatch):
    gate, compiled = Gate(), mlrt.trace(lambda x: x * 2, ROWS).batched()
    owner, name = (
        (entry, "with_streaming_outputs")
        if doing == "linking"
        else (request_queue._RequestQueue, "enter")
    )
    monkeypatch.setattr(owner, name, gate.before(getattr(owner, name)))

    def check():
        promise, future = mlrt.promise()
        promise.set(x := floats(2, 8))
        np.testing.assert_array_equal(compiled.run_sync(future)["output_0"], x * 2)

    with gate.holding(check):
        assert succeeds_in_child(check)


def test_a_fork_waits_for_the_compiler(monkeypatch):
    monkeypatch.setenv("MLRT_CODE_CACHE", "0")
    gate, x = Gate(), floats(100_000)
    monkeypatch.setattr(jit, "compile", gate.before(jit.compile))
    compiled = mlrt.trace(lambda x: np.cos(np.cos(x) * x - x) / 3 + x, x)

    def check():
        want = np.cos(np.cos(x) * x - x) / 3 + x
        np.testing.assert_allclose(compiled.run_sync(x)["output_0"], want, atol=1e-5)

    with gate.holding(check):
        threading.Timer(0.05, gate.opened.set).start()
        assert succeeds_in_child(check)
        assert gate.opened.is_set()


@pytest.mark.parametrize("ends", [True, False], ids=["it waits", "it gives up"])
def test_while_another_thread_imports(ends, tmp_path, monkeypatch, caplog):
    name, gate = f"slow_to_import_{ends}", Gate()
    (tmp_path / f"{name}.py").write_text("import time\ntime.gate()\nWHOLE = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(time, "gate", gate, raising=False)
    monkeypatch.setattr(forks, "IMPORT_PATIENCE_S", 60 if ends else 0)

    def check():
        assert (name in sys.modules) == ends
        assert importlib.import_module(name).WHOLE

    with gate.holding(lambda: mlrt.trace(lambda x: x + importlib.import_module(name).WHOLE, I64)):
        if ends:
            threading.Timer(0.05, gate.opened.set).start()
        assert succeeds_in_child(check)
    assert (name in caplog.text) != ends


def test_an_import_that_mlrt_has_no_part_in_is_not_waited_for(tmp_path, monkeypatch, caplog):
    (tmp_path / "unrelated.py").write_text("import time\ntime.gate()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(time, "gate", gate := Gate(), raising=False)
    monkeypatch.setattr(forks, "IMPORT_PATIENCE_S", 0)
    with gate.holding(lambda: importlib.import_module("unrelated")):
        assert succeeds_in_child(int)
    assert "unrelated" not in caplog.text


def test_from_a_kernel_while_the_main_thread_is_in_a_call():
    handler, inner = signal.getsignal(signal.SIGINT), mlrt.trace(lambda x: x + 1, I64)

    def check():
        assert signal.getsignal(signal.SIGINT) is handler
        assert inner.with_options(timeout=20).run_sync(1)["output_0"] == 2

    fork = mlrt.kernel("test.fork", results=[I64])(lambda x: int(succeeds_in_child(check)))
    assert mlrt.trace(lambda x: fork(x), I64).with_options(timeout=60)(0)["output_0"] == 1


def test_all_through_a_processs_first_call():
    done = run_script(
        """
        import os, signal, threading, time, warnings
        import numpy as np, mlrt
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.ones((500, 128), np.float32)
        function = mlrt.function(lambda x: np.tanh(x @ x.T).sum(1)).with_options(timeout=100)
        first = threading.Thread(target=function, args=(x,))
        first.start()
        children = []
        while first.is_alive() and len(children) < 4:
            if not (child := os.fork()):
                signal.alarm(100)
                os._exit(int(function(x)[0] != 500))
            children.append(child)
            time.sleep(0.03)
        print(*[os.waitpid(child, 0)[1] for child in children])
        """
    )
    assert set(done.stdout.split()) == {"0"}, done.stderr
