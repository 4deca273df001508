"""Shares tensors with other libraries through DLPack, without a copy.

NumPy does the work, but it supports neither bfloat16 nor float8. Those pass through NumPy as
unsigned integers of the same width, by rewriting the type code in the DLPack capsule.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlrt.errors import InputError
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError

# The numbers below are DLDeviceType and DLDataTypeCode values from dlpack.h.
_HOST_DEVICES = (1, 3, 11)  # The CPU's memory: plain, or pinned for CUDA or ROCm.
_DEVICE_NAMES = {
    2: "CUDA",
    4: "OpenCL",
    7: "Vulkan",
    8: "Metal",
    10: "ROCm",
    13: "CUDA",
    14: "oneAPI",
}
_UINT_CODE = 1
_EXTENDED_DTYPES = {  # The dtypes that NumPy's own DLPack support lacks.
    4: dtypes.BY_NAME["bf16"],
    10: dtypes.BY_NAME["f8E4M3FN"],
    11: dtypes.BY_NAME["f8E4M3FNUZ"],
    12: dtypes.BY_NAME["f8E5M2"],
    13: dtypes.BY_NAME["f8E5M2FNUZ"],
    14: dtypes.BY_NAME["f8E8M0FNU"],
}


class _DLTensor(ctypes.Structure):
    """The leading fields of dlpack.h's `DLTensor`, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _capsule_tensor(capsule: Any) -> Any:
    """Return a writable view of the `DLTensor` in a capsule."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, name)
    if name == b"dltensor":
        return _DLTensor.from_address(address)
    if (
        name == b"dltensor_versioned"
        and _DLManagedTensorVersioned.from_address(address).version[0] == 1
    ):
        return _DLManagedTensorVersioned.from_address(address).tensor
    raise BufferError("this is not a DLPack 1 capsule")


class _RetypedTensor:
    """A DLPack exporter that forwards to `source`, and rewrites the type code.

    With `code`, the tensor gets that type code. Without it, a bfloat16 or float8 tensor becomes
    unsigned integers, and `dtype` records its real dtype.
    """

    def __init__(self, source: Any, code: int | None = None) -> None:
        self._source, self._code = source, code
        self.dtype: Any = None

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        tensor = _capsule_tensor(capsule)
        if self._code is not None:
            tensor.code = self._code
        elif (
            tensor.code in _EXTENDED_DTYPES
            and tensor.bits == 8 * _EXTENDED_DTYPES[tensor.code].itemsize
        ):
            self.dtype, tensor.code = _EXTENDED_DTYPES[tensor.code], _UINT_CODE
        return capsule


def borrow(tensor: Any) -> Array:
    """Return an array over the memory of another library's tensor. Raises RuleError."""
    try:
        device, device_id = tensor.__dlpack_device__()
        if device not in _HOST_DEVICES:
            device_name = _DEVICE_NAMES.get(device, f"DLPack type {int(device)}")
            raise RuleError(
                f"it is on {device_name} device {device_id}, and mlrt computes on the CPU: "
                "move it there first, as with `.cpu()` or `jax.device_get`, or place the program "
                "with with_options(device=...)"
            )
        if hasattr(tensor, "resolve_neg") and (tensor.is_neg() or tensor.is_conj()):
            # PyTorch negates and conjugates lazily, and DLPack would drop those flags.
            tensor = tensor.resolve_conj().resolve_neg()
        return _import_tensor(tensor)
    except RuleError:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RuleError(f"a {type(tensor).__name__} cannot be shared: {error}") from None


def _import_tensor(tensor: Any) -> Array:
    """Try plain DLPack, then DLPack with a rewritten type code, then `__array__`."""
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        pass
    try:
        array = np.from_dlpack(source := _RetypedTensor(tensor))
    except (BufferError, RuntimeError, TypeError):
        if not hasattr(tensor, "__array__"):
            raise
        return np.asarray(tensor)  # For dtypes that DLPack lacks, such as strings or int4.
    return array.view(source.dtype or array.dtype)


def to_dlpack(array: NDArray[Any]) -> Any:
    """Return `array` in a form that any `from_dlpack` function accepts, without a copy.

    Only bfloat16 and float8 arrays need this. Any other result can be passed to `torch.from_dlpack`
    and its like as it is.

    Args:
        array: A NumPy array, such as a program's result.

    Returns:
        An object with `__dlpack__` and `__dlpack_device__` that shares the array's memory.

    Raises:
        InputError: If `array` is not an array, or DLPack has no type for its dtype.

    Example:
        >>> x = np.arange(3, dtype=np.float32)
        >>> np.shares_memory(np.from_dlpack(mlrt.to_dlpack(x)), x)
        True
    """
    if not isinstance(array, np.ndarray):
        raise InputError(f"to_dlpack takes an array, not a {type(array).__name__}")
    for code, dtype in _EXTENDED_DTYPES.items():
        if array.dtype == dtype:
            return _RetypedTensor(array.view(f"u{dtype.itemsize}"), code)
    if array.dtype.kind not in "biufc" or array.dtype.type.__module__ != "numpy":
        raise InputError(f"DLPack cannot carry an array of dtype {array.dtype}")
    return array
