"""Converts what users pass into values of a declared type, without changing its meaning.

An array keeps its dtype, so the wrong dtype is an error. Python numbers and lists have no dtype,
and convert if every element is preserved; floats may round, as they do when written in source.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlrt.errors import InputError
from mlrt.values import dlpack
from mlrt_ops.core import byte_strings, dtypes, types
from mlrt_ops.core.device_tensor import DeviceTensor
from mlrt_ops.core.dtypes import BOOL, STRING, Array, DType
from mlrt_ops.core.types import ListType, OptionalType, RuleError, TensorList, Type
from mlrt_ops.kernels import tensor_proto

# Sets of NumPy's `dtype.kind` codes.
_TEXT_OR_OBJECT_KINDS = dtypes.NUMPY_TEXT_KINDS + dtypes.STRING_KIND + "S"
_NON_NUMERIC_KINDS = "OUSMm"  # Objects, text, bytes, datetimes and timedeltas.
# What may be converted to the declared dtype. An array must already have that dtype.
_LITERALS = (np.generic, list, tuple, range, int, float, complex, str, bytes)


def convert(argument: Any, declared: Type, sizes: dict[str, int]) -> Any:
    """Return `argument` as a value of type `declared`, or raise RuleError.

    `sizes` has the sizes of the named dimensions that are bound so far, and gains those of this
    value.
    """
    value: Any
    if isinstance(declared, OptionalType):
        return None if argument is None else convert(argument, declared.element, {})
    if isinstance(declared, ListType):
        if not isinstance(argument, list | tuple):
            raise RuleError(f"expected a list for {declared}, got {_describe(argument)}")
        value = TensorList([convert(item, declared.element, {}) for item in argument])
    else:
        value = _to_array(argument, types.dtype_of(declared))
    types.check(value, declared, sizes)
    return value


def from_tensor_proto(data: bytes) -> NDArray[Any]:
    """Decode a serialized TensorFlow `TensorProto`. TensorFlow need not be installed.

    Args:
        data: The result of the proto's `SerializeToString()`.

    Returns:
        The tensor, as a read-only NumPy array.

    Raises:
        InputError: If `data` is not bytes, or is not a valid `TensorProto` of a supported dtype.

    Example:
        >>> mlrt.from_tensor_proto(bytes.fromhex("0803 120412020802 3a020407"))
        array([4, 7], dtype=int32)
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"expected a TensorProto's SerializeToString(), got {_describe(data)}")
    try:
        return tensor_proto.decode(bytes(data))
    except RuleError as error:
        raise InputError(str(error)) from None


def _describe(argument: Any) -> str:
    return "None" if argument is None else f"a {type(argument).__name__}"


def _to_array(argument: Any, dtype: DType | None) -> Array:
    """Return `argument` as an array. Only Python data and NumPy scalars are cast to `dtype`."""
    if not isinstance(argument, np.ndarray):
        if type(argument) is DeviceTensor:  # Only a placed program's inputs are in this form.
            return argument  # type: ignore[return-value]
        # NumPy's scalars have `__dlpack__` in recent releases, but convert as numbers do.
        if hasattr(argument, "__dlpack__") and not isinstance(argument, np.generic):
            argument = dlpack.borrow(argument)
    is_literal = isinstance(argument, _LITERALS)
    if not is_literal and not hasattr(argument, "__array__"):
        raise RuleError(f"expected an array, a number or a list, got {_describe(argument)}")
    if type(argument).__name__ == "MaskedArray":  # By name, since `numpy.ma` is slow to import.
        raise RuleError("a masked array would lose its mask; pass its .filled(value)")
    try:
        array = np.asarray(argument)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _not_an_array(error, is_literal) from None
    if array.ndim > types.MAX_RANK:
        raise RuleError(f"it has {array.ndim} dimensions; the limit is {types.MAX_RANK}")
    # NumPy reads None as its default dtype, so `dtype != None` would be false for float64.
    if is_literal and dtype is not None:
        if dtype == STRING:
            return _to_strings(argument)
        return _cast_numbers(argument, array, dtype)
    if array.dtype.kind in _TEXT_OR_OBJECT_KINDS:
        return _to_strings(argument if is_literal else array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in dtypes.NAMES:
        raise RuleError(f"arrays of dtype {array.dtype} are not supported")
    return array


def _not_an_array(error: Exception, is_literal: bool) -> RuleError:
    is_ragged = is_literal and "inhomogeneous" in str(error)
    return RuleError("its rows differ in length" if is_ragged else str(error))


def _to_strings(argument: Any) -> Array:
    # Convert to objects, because NumPy would otherwise turn the number in ["a", 1] into text.
    array = np.asarray(argument, object)
    items = array.ravel().tolist()
    kinds = set(map(type, items))  # No Python for each item.
    if all(issubclass(kind, str) for kind in kinds):
        return array
    if kinds == {bytes}:
        return np.array(byte_strings.all_from_bytes(items), object).reshape(array.shape)
    for item in items:
        if not isinstance(item, str | bytes):
            raise RuleError(
                f"expected only numbers or only strings, but it holds {_describe(item)}"
            )
    texts = [byte_strings.from_bytes(x) if isinstance(x, bytes) else x for x in items]
    return np.array(texts, object).reshape(array.shape)


def _cast_numbers(argument: Any, array: Array, dtype: DType) -> Array:
    """Cast `array`, which NumPy made from `argument`, to `dtype`, unless a value would be lost."""
    if array.dtype == dtype:
        return array
    to_integers = dtype == BOOL or dtypes.is_integer(dtype)
    if array.dtype.kind in _NON_NUMERIC_KINDS or (to_integers and array.dtype.kind not in "iub"):
        # NumPy may have rounded large integers to floats, so go back to the original elements.
        array = np.asarray(argument, object)
        for item in array.flat:
            if not isinstance(item, int | float | np.bool_ | np.integer | np.floating):
                raise _lossy_conversion(item, dtype)
            if (
                to_integers
                and isinstance(item, float | np.floating)
                and not float(item).is_integer()
            ):
                raise _lossy_conversion(item, dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _lossy_conversion(array.flat[0], dtype)
    return _cast_to_integers(array, dtype) if to_integers else _cast_to_floats(array, dtype)


def _cast_to_integers(array: Array, dtype: DType) -> Array:
    low, high = (0, 1) if dtype == BOOL else dtypes.limits(dtype)
    if array.size:
        for extreme in (array.min(), array.max()):
            if not low <= int(extreme) <= high:
                raise _lossy_conversion(extreme, dtype)
    return array.astype(dtype)


def _cast_to_floats(array: Array, dtype: DType) -> Array:
    """Cast `array` to a float dtype. Rounding is allowed, but a finite number must stay finite."""
    try:
        wide = array.astype(np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError:
        raise RuleError(f"an integer is too large for {dtype}") from None
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
    if (overflowed := np.isfinite(wide) != np.isfinite(result)).any():
        raise _lossy_conversion(wide[overflowed][0], dtype)
    return result


def _lossy_conversion(item: Any, dtype: DType) -> RuleError:
    text = repr(item.item() if isinstance(item, np.generic) else item)[:60]
    return RuleError(f"{text} cannot be converted to {dtype} without changing its meaning")
