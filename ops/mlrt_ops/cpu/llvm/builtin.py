"""Wraps the driver's `run` as a built-in function, which is far quicker to call than ctypes.

    launch(encoding, arrays, segment, queue, cancel_flag, times, scratch) -> Status | bytes

If the run gives way, the result is the rest of its segment. `segment` is bytes, and `arrays` is a
tuple. The others are arrays, of NumPy or ctypes, or None. Nothing is checked, so only `thread_pool`
may call it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

SYMBOL = "launch"
_METH_FASTCALL = 0x80
# The functions of CPython that the wrapper calls, and then None. Their addresses are its `self`,
# since those would not hold for code from the cache.
HELPERS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyLong_FromLongLong",
    "PyBytes_FromStringAndSize",
)


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def make(address: int) -> tuple[Callable[..., Any], Any]:
    """Returns the function whose code is at `address`, and an object that has to outlive it."""
    api = ctypes.pythonapi
    addresses = [ctypes.cast(getattr(api, name), ctypes.c_void_p).value for name in HELPERS]
    table = bytes((ctypes.c_void_p * (len(HELPERS) + 1))(*addresses, id(None)))
    definition = _MethodDef(SYMBOL.encode(), address, _METH_FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return prototype(("PyCFunction_NewEx", api))(
        ctypes.addressof(definition), table, None
    ), definition
