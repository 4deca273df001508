"""Helpers for the CPU back end's tests: they lower kernels, run plans and vary layouts."""

import ctypes
import mmap
import threading

import numpy as np
import trio

from mlrt.plan.planner import plan_module
from mlrt_ops.core.attributes import normalize
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.fusion import Member
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.kernels import KERNELS
from mlrt_ops.lowering import fusion_groups
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View


def operand_views(operands):
    """Views of variable operands that have the layouts of these arrays."""
    return [View.operand(slot, x.dtype, x.shape, x.strides) for slot, x in enumerate(operands)]


def lower_kernel(emitter, name, *views, **attributes):
    kernel = KERNELS[name]
    member = Member(kernel, normalize(attributes, kernel.attributes), tuple(range(len(views))))
    return fusion_groups.lower(emitter, fusion_groups.group_of([member]), views)[0]


def native(threads, name, *operands, constant=(), single_kernel=True, **attributes):
    """One kernel's result from a native plan, or None if it gets no plan or that fails.

    Scalars are constants, as are the operands whose positions are in `constant`.
    """
    views = operand_views(operands)
    for position, x in enumerate(operands):
        if position in constant or not x.ndim:
            views[position] = View.of(x)
    emitter = CpuEmitter(single_kernel)
    try:
        result = lower_kernel(emitter, name, *views, **attributes)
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
    """Runs a generator to its end, and returns its value."""
    try:
        while True:
            next(frame)
    except StopIteration as returned:
        return returned.value


def lower_whole(module, *layouts):
    """The commands for the function `main` as one region."""
    return plan_module(module, ["main"]).functions["main"].whole.region.lower_for(layouts).commands


def layouts(x):
    """Yields arrays that equal `x`, with various strides and alignments."""
    yield x
    yield np.asfortranarray(x)
    yield np.repeat(x, 2, -1)[..., ::2]
    yield np.flip(np.flip(x).copy())
    yield x[::-1].copy()[::-1]
    yield np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)  # Misaligned.


def fenced(x, at_start=False):
    """A copy of `x` that ends, or starts, at a guard page, so that an overrun crashes."""
    page = mmap.PAGESIZE
    size = ceil_div(x.nbytes, page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for edge in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + edge)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0)
    result = np.ndarray(x.shape, x.dtype, memory, page if at_start else page + size - x.nbytes)
    result[...] = x
    return result


async def cancel_inside(monkeypatch, owner, name, program, x):
    """Cancels a call just as it reaches `owner.name`. Returns that function's results."""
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
