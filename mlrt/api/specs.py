"""How users describe a tensor that is not there yet."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mlrt.errors import InputError, ProgramError, printable
from mlrt.frontends.input_shapes import InputShapes
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.types import TensorType, Type, UnrankedType


def _as_shape(shape: Any) -> tuple[int | str | None, ...] | None:
    def valid(dim: Any) -> bool:
        if isinstance(dim, str):
            return bool(dim) and not dim.startswith("?")
        return dim is None or (isinstance(dim, numbers.Integral) and int(dim) >= 0)

    if shape is None:
        return None
    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise ProgramError(
            f"a shape is a tuple of sizes, names and None, such as (None, 4), not {shape!r}"
        )
    return tuple(dim if dim is None or isinstance(dim, str) else int(dim) for dim in shape)


def _as_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(object if dtype == "string" else dtype)
    except TypeError:
        raise ProgramError(f"{dtype!r} is not a dtype") from None
    found = dtypes.STRING if found.kind in "UT" else found
    if dtype is None or found not in dtypes.NAMES:
        raise ProgramError(f"dtype {dtype!r} is not supported")
    return found


@attrs.frozen
class TensorSpec:
    """A tensor's shape and dtype. A dimension is a size, a name, or None for any size.

    Dimensions that share a name are equal. A shape of None allows any rank.
    """

    shape: tuple[int | str | None, ...] | None = attrs.field(converter=_as_shape)
    dtype: np.dtype[Any] = attrs.field(converter=_as_dtype)


def type_of_spec(spec: TensorSpec) -> Type:
    if spec.shape is None:
        return UnrankedType(spec.dtype)
    return TensorType(spec.dtype, _symbolic(spec.shape))


def input_shapes(given: Any) -> InputShapes:
    """Checks the `shapes` of `mlrt.load`."""
    if not isinstance(given, Mapping):
        raise InputError(
            f'shapes maps the names of inputs to shapes, as in {{"x": (None, 4)}}, not {given!r}'
        )
    shapes = {}
    for name, sizes in given.items():
        try:
            # LiteRT gives its shapes as arrays.
            shape = _as_shape(sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)
        except ProgramError as error:
            raise InputError(printable(f"shapes: input {name!r}: {error}")) from None
        shapes[name] = None if shape is None else _symbolic(shape)
    return InputShapes(shapes)


def _symbolic(shape: tuple[int | str | None, ...]) -> Shape:
    return tuple(
        dims.UNKNOWN if d is None else dims.symbol(d) if isinstance(d, str) else d for d in shape
    )
