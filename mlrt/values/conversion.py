"""Turns what users pass into values of a declared type, never changing a meaning.

An array keeps its dtype, so the wrong one is an error. Python numbers and lists have none, and
convert if every element survives; floats may round, as they do when written in source.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.errors import InputError
from mlrt.values import dlpack
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorList, Type
from mlrt_ops.kernels import tensor_proto


def convert(given: Any, declared: Type, sizes: dict[str, int]) -> Any:
    """Raises RuleError. Named sizes are bound in `sizes`."""
    value: Any
    if isinstance(declared, OptionalType):
        return None if given is None else convert(given, declared.element, {})
    if isinstance(declared, ListType):
        if not isinstance(given, list | tuple):
            raise RuleError(f"expected a list for {declared}, got {_kind(given)}")
        value = TensorList([convert(item, declared.element, {}) for item in given])
    else:
        value = _tensor(given, types.dtype_of(declared))
    types.check(value, declared, sizes)
    return value


def from_tensor_proto(data: bytes) -> Array:
    """The read-only array that a serialized TensorFlow `TensorProto` holds."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"expected a TensorProto's SerializeToString(), got {_kind(data)}")
    try:
        return tensor_proto.decode(bytes(data))
    except RuleError as error:
        raise InputError(str(error)) from None


def _kind(given: Any) -> str:
    return "None" if given is None else f"a {type(given).__name__}"


def _tensor(given: Any, dtype: DType | None) -> Array:
    if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__"):
        given = dlpack.borrow(given)
    plain = isinstance(given, np.generic | list | tuple | range | int | float | complex | str)
    if not plain and not hasattr(given, "__array__"):
        raise RuleError(f"expected an array, a number or a list, got {_kind(given)}")
    if type(given).__name__ == "MaskedArray":
        raise RuleError("a masked array would lose its mask; pass its .filled(value)")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        ragged = plain and "inhomogeneous" in str(error)
        raise RuleError("its rows differ in length" if ragged else str(error)) from None
    if array.ndim > types.MAX_RANK:
        raise RuleError(f"it has {array.ndim} dimensions; the limit is {types.MAX_RANK}")
    if plain and dtype is not None and dtype != STRING:  # To NumPy, float64 equals None.
        return _numbers(given, array, dtype)
    if array.dtype.kind in "UTO" or (plain and dtype == STRING):
        # NumPy would turn the number in ["a", 1] into text, so look at what was given.
        array = np.asarray(given if plain else array, object)
        for item in array.flat:
            if not isinstance(item, str):
                raise RuleError(
                    f"expected only numbers or only strings, but it holds {_kind(item)}"
                )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in dtypes.NAMES:
        raise RuleError(f"arrays of dtype {array.dtype} are not supported")
    return array


def _numbers(given: Any, array: Array, dtype: DType) -> Array:
    whole = dtype == BOOL or dtypes.is_integer(dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OUSMm" or (whole and array.dtype.kind not in "iub"):
        # NumPy may have rounded large integers to floats, so go back to the elements.
        array = np.asarray(given, object)
        for item in array.flat:
            number = isinstance(item, int | float | np.bool_ | np.integer | np.floating)
            if not number or (
                whole and isinstance(item, float | np.floating) and not float(item).is_integer()
            ):
                raise _lost(item, dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _lost(array.flat[0], dtype)
    if whole:
        low, high = (0, 1) if dtype == BOOL else dtypes.limits(dtype)
        for item in (array.min(), array.max()) if array.size else ():
            if not low <= int(item) <= high:
                raise _lost(item, dtype)
        return array.astype(dtype)
    try:
        wide = array.astype(np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError:
        raise RuleError(f"an integer is too large for {dtype}") from None
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
    if (overflowed := np.isfinite(wide) != np.isfinite(result)).any():
        raise _lost(wide[overflowed][0], dtype)
    return result


def _lost(item: Any, dtype: DType) -> RuleError:
    shown = repr(item.item() if isinstance(item, np.generic) else item)[:60]
    return RuleError(f"{shown} cannot be converted to {dtype} without changing its meaning")
