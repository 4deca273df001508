"""`TensorSpec`, by which users describe a tensor, and its conversions to and from IR types."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mlrt.errors import InputError, ProgramError, escape_controls
from mlrt.frontends.input_shapes import InputShapes
from mlrt.ir import dim_labels
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.types import TensorType, Type, UnrankedType


def _is_valid_dim(dim: Any) -> bool:
    if isinstance(dim, str):
        return bool(dim) and not dim.startswith("?")  # "?" marks the compiler's own symbols.
    return dim is None or (isinstance(dim, numbers.Integral) and int(dim) >= 0)


def _as_shape(shape: Any) -> tuple[int | str | None, ...] | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple | list) or not all(map(_is_valid_dim, shape)):
        raise ProgramError(
            f"a shape is a tuple of sizes, names and None, such as (None, 4), not {shape!r}"
        )
    return tuple(dim if dim is None or isinstance(dim, str) else int(dim) for dim in shape)


def _as_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        parsed: np.dtype[Any] = np.dtype(object if dtype == "string" else dtype)
    except TypeError:
        raise ProgramError(f"{dtype!r} is not a dtype") from None
    parsed = dtypes.STRING if parsed.kind in dtypes.NUMPY_TEXT_KINDS else parsed
    if parsed not in dtypes.NAMES:
        raise ProgramError(f"dtype {dtype!r} is not supported")
    return parsed


@attrs.frozen
class TensorSpec:
    """A tensor's shape and dtype, without its elements.

    Attributes:
        shape: For each dimension, a size, a name, or None for any size. Dimensions that share a
            name are equal. A shape of None allows any rank.
        dtype: Given as anything that `np.dtype` takes, or as "string". It is None only in
            `TensorSpec(None, None)`, which matches any tensor, and cannot be traced.

    Raises:
        ProgramError: The shape is malformed, or the dtype is not supported.

    Example:
        >>> mlrt.TensorSpec(("batch", 3), "float32")
        TensorSpec(shape=('batch', 3), dtype=dtype('float32'))
    """

    shape: tuple[int | str | None, ...] | None = attrs.field(converter=_as_shape)
    dtype: np.dtype[Any] | None = attrs.field(converter=_as_dtype)

    def __attrs_post_init__(self) -> None:
        if self.dtype is None and self.shape is not None:
            raise ProgramError("dtype None is not supported, unless the shape is None too")


def type_of_spec(spec: TensorSpec) -> Type:
    if spec.dtype is None:
        return types.TENSOR
    if spec.shape is None:
        return UnrankedType(spec.dtype)
    return TensorType(spec.dtype, _symbolic_shape(spec.shape))


def spec_of_type(type: Type) -> TensorSpec:
    """Return the spec of a tensor type, or of the tensors inside a list or an optional."""
    tensor = types.innermost_type(type)
    if not isinstance(tensor, TensorType):
        return TensorSpec(None, types.dtype_of(tensor))
    return TensorSpec(tuple(map(_spec_dim, tensor.shape)), tensor.dtype)


def _spec_dim(dim: dims.Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    label = dim_labels.label_of(dim)
    return None if label is None or label.startswith("#") else label  # "#0" is the compiler's.


def parse_input_shapes(shapes: Any) -> InputShapes:
    """Check and convert the option `shapes` of `mlrt.load`."""
    if not isinstance(shapes, Mapping):
        raise InputError(
            f'shapes maps the names of inputs to shapes, as in {{"x": (None, 4)}}, not {shapes!r}'
        )
    by_name = {}
    for name, sizes in shapes.items():
        try:
            # LiteRT gives its shapes as arrays.
            shape = _as_shape(sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)
        except ProgramError as error:
            raise InputError(escape_controls(f"shapes: input {name!r}: {error}")) from None
        by_name[name] = None if shape is None else _symbolic_shape(shape)
    return InputShapes(by_name)


def _symbolic_shape(shape: tuple[int | str | None, ...]) -> Shape:
    return tuple(map(_symbolic_dim, shape))


def _symbolic_dim(dim: int | str | None) -> dims.Dim:
    if dim is None:
        return dims.UNKNOWN
    return dims.symbol(dim) if isinstance(dim, str) else dim
