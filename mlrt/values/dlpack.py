"""Shares tensors with other libraries through DLPack, without a copy.

NumPy does the work, but it knows no bfloat16 or float8. Those cross as unsigned integers of the
same width: the type code in the capsule is changed on the way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from mlrt.errors import InputError
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

_HOST = (1, 3, 11)  # The CPU's memory: plain, or pinned for CUDA or ROCm.
_DEVICES = {2: "CUDA", 4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 13: "CUDA", 14: "oneAPI"}
_UNSIGNED = 1
_CODES = {
    code: dtypes.BY_NAME[name]
    for code, name in [
        *[(4, "bf16"), (10, "f8E4M3FN"), (11, "f8E4M3FNUZ")],
        *[(12, "f8E5M2"), (13, "f8E5M2FNUZ"), (14, "f8E8M0FNU")],
    ]
}


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _tensor_in(capsule: Any) -> Any:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address)
    if name == b"dltensor_versioned" and _Versioned.from_address(address).version[0] == 1:
        return _Versioned.from_address(address).tensor
    raise BufferError("this is not a DLPack 1 capsule")


class _Relabelled:
    """Exports `source` with another type code: `code`, or else unsigned, if it has one of ours."""

    def __init__(self, source: Any, code: int | None = None) -> None:
        self._source, self._code = source, code
        self.dtype: Any = None  # What the source said that it held.

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if self._code is not None:
            tensor.code = self._code
        elif tensor.code in _CODES and tensor.bits == 8 * _CODES[tensor.code].itemsize:
            self.dtype, tensor.code = _CODES[tensor.code], _UNSIGNED
        return capsule


def borrow(given: Any) -> Array:
    """An array over the memory of another library's tensor. Raises RuleError."""
    try:
        device, number = given.__dlpack_device__()
        if device not in _HOST:
            place = _DEVICES.get(device, f"DLPack type {int(device)}")
            raise RuleError(
                f"it is on {place} device {number}, and mlrt computes on the CPU: "
                "move it there first, as with `.cpu()` or `jax.device_get`"
            )
        if hasattr(given, "resolve_neg") and (given.is_neg() or given.is_conj()):
            given = given.resolve_conj().resolve_neg()  # PyTorch's pending signs would be lost.
        return _imported(given)
    except RuleError:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RuleError(f"a {type(given).__name__} cannot be shared: {error}") from None


def _imported(given: Any) -> Array:
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError, TypeError):
        pass
    try:
        array = np.from_dlpack(source := _Relabelled(given))
    except (BufferError, RuntimeError, TypeError):
        if not hasattr(given, "__array__"):
            raise
        return np.asarray(given)  # It holds what DLPack cannot, such as strings or int4.
    return array.view(source.dtype or array.dtype)


def to_dlpack(array: Array) -> Any:
    """`array` in a form that `torch.from_dlpack` and its like take, without a copy.

    Only bfloat16 and float8 need this: any other result can be passed to them as it is.
    """
    if not isinstance(array, np.ndarray):
        raise InputError(f"to_dlpack takes an array, not a {type(array).__name__}")
    for code, dtype in _CODES.items():
        if array.dtype == dtype:
            return _Relabelled(array.view(f"u{dtype.itemsize}"), code)
    if array.dtype.kind not in "biufc" or array.dtype.type.__module__ != "numpy":
        raise InputError(f"DLPack cannot carry an array of dtype {array.dtype}")
    return array
