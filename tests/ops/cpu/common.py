import ctypes
import mmap
import threading

import numpy as np
import trio

from mlrt_ops.core import attributes
from mlrt_ops.core.fusion import Member
from mlrt_ops.cpu.single_kernel import Lone
from mlrt_ops.kernels import KERNELS


def native(threads, name, *operands, constant=(), **given):
    """One kernel as a tape. Scalars are constants, as are the operands at `constant`."""
    kernel = KERNELS[name]
    given = attributes.normalize(given, kernel.attributes)
    member = Member(kernel, given, tuple(range(len(operands))))
    known = [x if at in constant or not x.ndim else None for at, x in enumerate(operands)]
    return Lone([member], known)(threads, *operands)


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
