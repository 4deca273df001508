"""Programs whose costs are stated, so that what is predicted of them can be worked out by hand."""

import threading

import attrs
import numpy as np
import trio

import mlrt
from mlrt.costmodel.calibration_file import Calibration, Overheads, cpu_name
from tests.helpers import I64, program

MS = 1_000_000

#   slow ─┐
#   quick ┼─ sum
#   remote┘
FORK = """
func.func @main(%x: I) -> I {
  %a = app.slow(%x) loc("fork.py":3:0)
  %b = app.quick(%x) loc("fork.py":4:0)
  %c = app.remote(%x) loc("fork.py":5:0)
  %ab = np.add(%a, %b)
  %y = np.add(%ab, %c)
  return %y
}
"""

PROMISES = """
func.func @produce(%x: I, %p: P) {
  %y = app.remote(%x)
  mlrt.promise(%p, %y)
  return
}
func.func @consume(%f: F) {
  %y = mlrt.await(%f)
  %z = app.quick(%y)
  return
}
func.func @main(%x: I) -> I {
  %p, %f = mlrt.allocate_futures() {num = 1}
  %first = mlrt.async(%x, %p) {callee = @produce}
  %second = mlrt.async(%f) {callee = @consume}
  %y = mlrt.await(%f)
  mlrt.await_all_handle(%first, %second)
  return %y
}
"""


def register(slow=30 * MS, quick=10 * MS, remote=20 * MS):
    """Register the kernels with these costs. Returns the threads that the plain ones run on."""
    threads = []

    def plain(x):
        threads.append(threading.get_ident())
        threading.Event().wait(0.001)
        return x + 1

    async def waits(x):
        await trio.sleep(0.004)
        return x + 2

    mlrt.kernel("app.slow", results=[I64], cost=slow)(plain)
    mlrt.kernel("app.quick", results=[I64], cost=quick)(plain)
    mlrt.kernel("app.remote", results=[I64], cost=remote)(waits)
    return threads


def profile_of(text=FORK, calls=3):
    register()
    compiled = program(text)
    with mlrt.profile() as profile:
        for _ in range(calls):
            compiled.run_sync(np.int64(1))
    return profile


def ideal_machine():
    """No overheads, and kernels that take what their work rules say."""
    overheads = Overheads(*[0.0] * len(attrs.fields(Overheads)))
    from mlrt_ops.kernels import KERNELS

    dispatch = dict.fromkeys([*KERNELS, "native", "relayout"], (0.0, 0.0))
    return Calibration(cpu_name(), attrs.evolve(overheads, crowding=1), dispatch, [])


def with_times(profile, ms_by_name, **totals):
    """Give each kernel a time, and the calls `totals` in ms. Other kernels take no time."""
    subjects = profile._record.subjects
    kernels = [
        attrs.evolve(x, measured=ms_by_name.get(x.name, 0) * MS) for x in subjects[0].kernels
    ]
    totals = {"computing": [], "waiting": []} | totals
    totals = {name: [ms * MS for ms in times] for name, times in totals.items()}
    subjects[0] = attrs.evolve(
        subjects[0], kernels=kernels, totals=attrs.evolve(subjects[0].totals, **totals)
    )
    return profile
