import ctypes
import mmap
import threading

import numpy as np
import trio

from mlrt.plan.planner import plan_module
from mlrt_ops.core.attributes import normalize
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.kernels import KERNELS
from mlrt_ops.lowering import groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View


def native(threads, name, *operands, constant=(), single_kernel=True, **attributes):
    """One kernel's result from a native plan, or None if it gets no plan or that fails.

    Scalars are constants, as are the operands at `constant`.
    """
    kernel = KERNELS[name]
    member = Member(kernel, normalize(attributes, kernel.attributes), tuple(range(len(operands))))
    views = [
        View.of(x)
        if at in constant or not x.ndim
        else View.operand(at, x.dtype, x.shape, x.strides)
        for at, x in enumerate(operands)
    ]
    emitter = CpuEmitter(single_kernel)
    try:
        result, _ = groups.lower(emitter, groups.group_of([member]), views)
        if emitter.is_empty:
            return None
        emitter.output(result, len(operands), c_order=False)
        if (commands := emitter.finish()).host_callbacks:
            return None
        return run_frame(assemble(commands, threads.size)).run(threads, operands)[0]
    except NotNative:
        return None
    except NativeFailure as failure:
        if failure.kind is FailureKind.CANCELLED:
            raise KernelCancelled from None
        return None


def run_frame(frame):
    """Runs a generator to its end, and gives what it returns."""
    try:
        while True:
            next(frame)
    except StopIteration as returned:
        return returned.value


def lower_whole(module, *layouts):
    """The commands for the function `main` as one region."""
    return plan_module(module, ["main"]).functions["main"].whole.region.lower(layouts).commands


def layouts(x):
    yield x
    yield np.asfortranarray(x)
    yield np.repeat(x, 2, -1)[..., ::2]
    yield np.flip(np.flip(x).copy())
    yield x[::-1].copy()[::-1]
    yield np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)  # Misaligned.


def fenced(x, at_start=False):
    """A copy that lies against a page which cannot be touched."""
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for edge in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + edge)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0)
    result = np.ndarray(x.shape, x.dtype, memory, page if at_start else page + size - x.nbytes)
    result[...] = x
    return result


async def cancel_inside(monkeypatch, owner, name, program, x):
    """Cancels a call just as it reaches `owner.name`. Gives a list of what that returns."""
    original, returned = getattr(owner, name), []
    inside, cancelled = threading.Event(), threading.Event()

    def late(*arguments):
        inside.set()
        cancelled.wait()
        returned.append(original(*arguments))
        return returned[-1]

    monkeypatch.setattr(owner, name, late)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(program.run, x)
        await trio.to_thread.run_sync(inside.wait)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await trio.testing.wait_all_tasks_blocked()
        cancelled.set()
    return returned
