"""The event loops that run async kernels for callers that have none."""

import subprocess
import sys

# In a process of its own, since a crashed trio leaves coroutines that complain when collected.
SCRIPT = """
import os, numpy as np, trio, mlrt

@mlrt.kernel("app.nap", results=[mlrt.TensorSpec((), "bool")])
async def nap(crash):
    if crash:
        await trio.sleep(np.float32(0.01))
    return True

program = mlrt.trace(lambda crash: nap(crash), np.False_)
try:
    program.run_sync(True)
except mlrt.KernelError as error:
    print(error)
print(program.run_sync(False), flush=True)
os._exit(0)
"""


def test_a_kernel_that_crashes_the_trio_loop_fails_and_the_next_gets_a_new_loop():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert "a kernel crashed trio's loop" in result.stdout, result.stderr
    assert "{'output_0': array(True)}" in result.stdout
