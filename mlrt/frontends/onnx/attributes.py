"""Helpers with which translators decode a node's attributes."""

from __future__ import annotations

from typing import Any, TypeAlias

from mlrt.frontends.onnx import type_protos
from mlrt_ops.core.dtypes import DType

Ints: TypeAlias = list[int] | None  # An optional attribute that is a list of integers.


def decode_enum(name: str, value: Any, meanings: dict[Any, Any]) -> Any:
    """`meanings[value]`, for attribute `name`. The error for any other value lists the choices."""
    if value not in meanings:
        raise ValueError(f"{name} is {value!r}, not one of {', '.join(map(repr, meanings))}")
    return meanings[value]


def refuse_options(**options: object) -> None:
    """Refuse the first of these attributes or inputs that a node sets, since none is supported."""
    for name, value in options.items():
        if value:
            raise ValueError(f"{name} is not supported")


def dtype_attribute(default: DType, *, dtype: int | None = None) -> DType:
    """The dtype that a node's optional `dtype` attribute names, or else `default`."""
    return default if dtype is None else type_protos.dtype_of(dtype)
