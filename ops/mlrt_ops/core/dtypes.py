"""The element types, and the names they have in text and in bytecode."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

# NumPy's `dtype.kind` codes, beyond the familiar "b", "i", "u", "f" and "c".
STRING_KIND = "O"  # mlrt holds strings as Python objects.
NUMPY_TEXT_KINDS = "UT"  # NumPy's own strings: fixed-width Unicode, and `StringDType`.
COMPLEX_OR_STRING_KINDS = "c" + STRING_KIND
BOOL_OR_STRING_KINDS = "b" + STRING_KIND

_SMALL_FLOATS = (
    *("8E4M3FN", "8E4M3FNUZ", "8E5M2", "8E5M2FNUZ", "8E8M0FNU"),
    *("6E2M3FN", "6E3M2FN", "4E2M1FN"),
)
BY_NAME: dict[str, DType] = {
    "i1": BOOL,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"i{bits}": np.dtype(getattr(ml_dtypes, f"int{bits}")) for bits in (2, 4)},
    **{f"ui{bits}": np.dtype(getattr(ml_dtypes, f"uint{bits}")) for bits in (2, 4)},
    **{
        f"f{name}": np.dtype(getattr(ml_dtypes, f"float{name[0]}_{name[1:].lower()}"))
        for name in _SMALL_FLOATS
    },
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
    "!mlrt.string": STRING,
}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
_FLOATS = {dtype for dtype, name in NAMES.items() if name.startswith(("f", "bf"))}
_INTEGERS = {dtype for dtype, name in NAMES.items() if name.startswith(("i", "ui"))} - {BOOL}


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a real float. NumPy's `kind` misses those of ml_dtypes."""
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype in _INTEGERS


def is_extension(dtype: DType) -> bool:
    """Whether `dtype` comes from ml_dtypes, so that NumPy has only some loops for it."""
    return dtype.isbuiltin == 2


def real_part(dtype: DType) -> DType:
    """The dtype of the real part of a `dtype` number."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """The lowest and highest finite values of a float or integer type."""
    info: Any = ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo
    number = int if is_integer(dtype) else float
    return number(info(dtype).min), number(info(dtype).max)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values of `dtype` that sort first and last, not counting NaN."""
    if dtype == BOOL:
        return False, True
    if dtype.kind == "c":
        return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    has_infinity = is_float(dtype) and np.isinf(np.array(np.inf).astype(dtype))
    return (-np.inf, np.inf) if has_infinity else limits(dtype)


def widen(x: Array) -> Array:
    """`x` in float32 if it is a narrower float, whose sums would round badly."""
    return x.astype(F32) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def collapse_broadcast(array: Array) -> Array:
    """Return the one element that `array` broadcasts, as a 0-d array, or else `array` itself."""
    repeats = array.size > 1 and all(
        stride == 0 or size == 1 for stride, size in zip(array.strides, array.shape, strict=True)
    )
    return array[(0,) * array.ndim + (...,)] if repeats else array
