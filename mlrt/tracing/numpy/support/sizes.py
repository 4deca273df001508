"""Axes, and arithmetic on sizes. A size is a Python integer, or a traced one if it varies."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mlrt.tracing import tracer
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import UNKNOWN

normalize_axis = normalize_axis_index


def normalize_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """An `axis=` argument as a tuple of non-negative axes. None means all."""
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def as_integer(size: Any) -> Any:
    """Like `operator.index`, but a traced integer stays traced, and symbolic if it can."""
    if not isinstance(size, Tracer):
        return operator.index(size)
    if size.ndim or not dtypes.is_integer(size.dtype):
        raise TypeError(f"an integer is needed, not {size.type}")
    dim = tracer.dim_of(size)
    if dim is UNKNOWN:
        return WeakScalar(tracer.asarray(size, dtypes.I64).value)
    return tracer.size_of(dim)


def as_integers(sizes: Any) -> tuple[Any, ...]:
    """One integer or a sequence of them, such as a `shape=` argument, as a tuple."""
    is_sequence = isinstance(sizes, Sequence) or getattr(sizes, "ndim", 0) > 0
    return tuple(map(as_integer, sizes if is_sequence else [sizes]))


def size_product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, sizes, 1)


def max_size(a: Any, b: Any) -> Any:
    """The larger of two sizes. It emits an op only if the sizes' symbols do not decide."""
    for first, second in ((a, b), (b, a)):
        if dims.is_nonnegative(tracer.dim_of(first) - tracer.dim_of(second)):
            return first
    return as_integer(np.maximum(a, b))


def min_size(a: Any, b: Any) -> Any:
    return -max_size(-a, -b)
