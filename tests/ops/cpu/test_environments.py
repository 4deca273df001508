"""Native code in processes that are short of stack, may not run it, or compile for a long time."""

import gc
import sys
import weakref

import numpy as np
import pytest

from mlrt_ops.cpu import microkernels
from mlrt_ops.cpu.llvm import jit, library
from tests.faults import run_script

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

MODEL = """
import sys, threading
import numpy as np, mlrt
from mlrt_ops.cpu.thread_pool import IntraOpPool
launches, launch = [], IntraOpPool.launch
IntraOpPool.launch = lambda *arguments: launches.append(1) or launch(*arguments)
rng = np.random.default_rng(0)
shapes = (384, 1536), (1536, 384), (256, 384)
a, b, x = (rng.standard_normal(shape, np.float32) / 20 for shape in shapes)

def check():
    for plain in (lambda x: np.tanh(x @ a) @ b, lambda x: x @ a, lambda x: np.exp(x) * x + 1):
        np.testing.assert_allclose(mlrt.function(plain)(x), plain(x), atol=1e-4)
    print("native" if launches else "NumPy")
    launches.clear()
"""


def test_compiling_and_running_fit_a_stack_of_128_kb():
    script = f"""{MODEL}
threading.stack_size(128 << 10)
(thread := threading.Thread(target=check)).start()
thread.join()
"""
    process = run_script(script, MLRT_CODE_CACHE="0")
    assert process.stdout.split() == ["native"], process.stderr


def test_the_process_may_exit_while_another_thread_is_in_native_code():
    script = f"""{MODEL}
import time
f, rows = mlrt.function(lambda x: np.tanh(x @ a) @ b), np.tile(x, (20, 1))
f(rows)
threading.Thread(target=lambda: [f(rows) for _ in range(10_000)], daemon=True).start()
time.sleep(0.1)
print(bool(launches))
"""
    assert run_script(script).stdout.split() == ["True"]  # It also checks the exit status.


@only_linux
@pytest.mark.parametrize("before", ["", "check()"], ids=["from the start", "after a first call"])
def test_without_executable_memory_it_warns_once_and_uses_numpy(before):
    script = f"""{MODEL}
import ctypes
{before}
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # As systemd's MemoryDenyWriteExecute, for this process.
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(print("unsupported"))
check()
check()
"""
    process = run_script(script, MLRT_NATIVE="1")
    if "unsupported" in process.stdout:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert process.stdout.split() == ["native"] * bool(before) + ["NumPy"] * 2
    assert process.stderr.count("cannot allocate executable memory") == 1


def test_a_library_is_unloaded_once_it_is_dropped_and_not_before():
    code = jit.compile(
        library.generate_microkernel(microkernels.GatherKernel(np.dtype("int64"), 4))
    )
    kept, dropped = (
        jit.Library(code, microkernels.MICROKERNEL_SYMBOL),
        jit.Library(code, microkernels.MICROKERNEL_SYMBOL),
    )
    engine, watcher = dropped.engine, weakref.ref(dropped)
    del dropped
    gc.collect()
    jit.Library(code, microkernels.MICROKERNEL_SYMBOL)
    assert watcher() is None and engine.closed and not kept.engine.closed


@only_linux
def test_a_large_plan_releases_the_compiler_which_still_works():
    script = f"""{MODEL}
import ctypes, llvmlite.binding as llvm
from mlrt_ops.host import mapped_pages
released, release = [], mapped_pages.release_code
mapped_pages.release_code = lambda addresses: released.append(addresses) or release(addresses)
check()
assert not released
large = np.ones((384, 12_000), np.float32) * np.arange(12_000, dtype=np.float32)
np.testing.assert_allclose(mlrt.function(lambda x: np.abs(x) @ large)(x), np.abs(x) @ large, 1e-4)
entry = ctypes.cast(llvm.ffi.lib._lib.LLVMPY_ParseAssembly, ctypes.c_void_p).value
assert any(entry in addresses for addresses in released)
np.testing.assert_allclose(mlrt.function(lambda x: np.sin(x) * x)(x), np.sin(x) * x, atol=1e-6)
check()
"""
    process = run_script(script, MLRT_CODE_CACHE="0")
    assert process.stdout.split() == ["native", "native"], process.stderr


def test_only_loading_code_imports_llvmlite():
    run_script("""
        import importlib, pkgutil, sys
        from mlrt_ops import cpu
        for module in pkgutil.iter_modules(cpu.__path__):
            importlib.import_module(f"mlrt_ops.cpu.{module.name}")
        assert "llvmlite" not in sys.modules
        assert cpu.availability.unavailable_reason() is None and "llvmlite" in sys.modules
    """)
