"""How native kernels are called, and how their pieces reach helper threads without the GIL.

A kernel is `void kernel(plan, arrays, piece)`. `arrays` is the address of a Python tuple of
NumPy arrays. `plan` is an array of 64-bit words: the kernel's address, the number of pieces,
and then the kernel's own (see `grid`).

A team's *board* has a few slots. The thread that owns a kernel posts it in a free slot, and it
and any helpers take pieces by counting the slot's LEFT word down. The owner returns only when
DONE equals the number of pieces, so a helper that holds a piece can trust the slot's other
words, and the arrays are alive.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from mlrt_ops.native import jit
from mlrt_ops.native.loops import I32, I64, VOID, Code, Counter, Index, Int, raw
from mlrt_ops.team import BOARD_WORDS

_OWNED, _LEFT, _DONE, _PLAN, _ARRAYS = range(0, 40, 8)
_SLOT_BYTES = 128
# A helper waits this many looks at the board (some 200 µs) for the next kernel, then sleeps.
_PATIENCE = 300

# Where CPython keeps a tuple's items, and NumPy an array's data pointer.
_ITEMS, _DATA = tuple.__basicsize__, object.__basicsize__


def data_address(arrays: Int, index: int) -> Int:
    return ((arrays + _ITEMS).word(index) + _DATA).word(0)


def _check_object_layout() -> None:
    probe = (np.empty(1),)
    item = ctypes.c_uint64.from_address(id(probe) + _ITEMS).value
    if (
        item != id(probe[0])
        or ctypes.c_uint64.from_address(item + _DATA).value != probe[0].ctypes.data
    ):
        raise RuntimeError("native kernels need 64-bit CPython")


def _read(code: Code, address: Int) -> Int:
    return Int(code, code.ir.load_atomic(code.pointer(address, I64), "acquire", 8))


def _write(code: Code, address: Int, value: Index) -> None:
    code.ir.atomic_rmw("xchg", code.pointer(address, I64), raw(value), "seq_cst")


def _swap(code: Code, address: Int, old: Index, new: Index) -> object:
    result = code.ir.cmpxchg(code.pointer(address, I64), raw(old), raw(new), "seq_cst")
    return code.ir.extract_value(result, 1)


def _run_piece(code: Code, plan: Int, arrays: Int, piece: Int) -> None:
    kernel = code.pointer(plan.word(0), ir.FunctionType(VOID, [I64] * 3))
    code.ir.call(kernel, [plan.value, arrays.value, piece.value])


def _pause(code: Code) -> None:
    """Wait a little, and let a thread with real work have the core if they share one."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        with code.range(0, 8):
            code.call("llvm.x86.sse2.pause", VOID)
    if sys.platform != "win32":
        code.call("sched_yield", I32)


def _take_piece(code: Code, slot: Int, left: Int) -> None:
    with code.ir.if_then(_swap(code, slot + _LEFT, left, left - 1)):
        plan = _read(code, slot + _PLAN)
        _run_piece(code, plan, _read(code, slot + _ARRAYS), plan.word(1) - left)
        code.ir.atomic_rmw("add", code.pointer(slot + _DONE, I64), I64(1), "seq_cst")


def _emit_run(code: Code) -> None:
    plan, arrays, board = code.parameters
    pieces = plan.word(1)
    with (
        code.ir.if_then(board > 0),
        code.range(board, board + BOARD_WORDS * 8, _SLOT_BYTES) as slot,
        code.ir.if_then(_swap(code, slot + _OWNED, 0, 1)),
    ):
        for word, value in ((_PLAN, plan), (_ARRAYS, arrays), (_DONE, 0), (_LEFT, pieces)):
            _write(code, slot + word, value)
        with code.forever() as after:
            left = _read(code, slot + _LEFT)
            code.leave_if(left < 1, after)
            _take_piece(code, slot, left)
        with code.forever() as after:
            code.leave_if(_read(code, slot + _DONE).equals(pieces), after)
            _pause(code)
        _write(code, slot + _OWNED, 0)
        code.ir.ret_void()
    with code.range(0, pieces) as piece:
        _run_piece(code, plan, arrays, piece)
    code.ir.ret_void()


def _emit_serve(code: Code) -> None:
    board, demand = code.parameters
    idle = Counter(code, 0)
    with code.forever() as after:
        code.leave_if(_read(code, demand) > 0, after)
        code.leave_if(idle.now > _PATIENCE, after)
        idle.assign(idle.now + 1)
        with code.range(board, board + BOARD_WORDS * 8, _SLOT_BYTES) as slot:
            left = _read(code, slot + _LEFT)
            with code.ir.if_then(left > 0):
                _take_piece(code, slot, left)
                idle.assign(0)
        with code.ir.if_then(idle.now > 0):
            _pause(code)
    code.ir.ret_void()


@jit.once
def entry_points() -> tuple[Callable[..., None], Callable[..., None]]:
    """`run(plan, arrays, board)` for a kernel's owner, and `serve(board, demand)` for helpers."""
    _check_object_layout()
    module = ir.Module()
    _emit_run(Code(module, "run", 3))
    _emit_serve(Code(module, "serve", 2))
    library = jit.Library(module, "run", "serve")
    # A helper may still be in this code while the interpreter exits, so it is never unloaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    address = ctypes.c_void_p
    return (
        ctypes.CFUNCTYPE(None, ctypes.c_char_p, address, address)(library.address("run")),
        ctypes.CFUNCTYPE(None, address, address)(library.address("serve")),
    )
