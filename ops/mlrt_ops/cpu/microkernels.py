"""Descriptions of the native routines. Each is compiled once, and serves every size."""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import Node

ROW_LANES = 16  # The same on every CPU, so that a row's sum is taken in the same order.
MAX_TILE_ROWS = 1024


@attrs.frozen
class VectorUnit:
    """Only speed depends on it: LLVM builds vectors of any width from those that the CPU has."""

    lanes: int  # Of 32 bits.
    registers: int


@functools.cache
def vector_unit() -> VectorUnit:
    features = getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]
    if features.get("AVX512_SKX"):
        return VectorUnit(16, 32)
    if features.get("ASIMD"):
        return VectorUnit(4, 32)
    return VectorUnit(8 if features.get("AVX", not features) else 4, 16)


# How a formula reads an input: from the call's own words, once, once for each row, as vectors,
# or element by element.
Reading: TypeAlias = Literal["given", "once", "row", "dense", "gaps"]


@attrs.frozen(cache_hash=True)
class Formula:
    """Its arrays are the inputs that are not given, and then the result."""

    nodes: tuple[Node, ...]
    readings: tuple[Reading, ...]  # For each input node, and then the result.
    lanes: int  # With no reduction, rows are at least this long.


# What a product does with each term. The last four keep each column to itself.
Combining: TypeAlias = Literal["matrix", "pairs", "dots", "taps", "sum", "max", "min"]


@attrs.frozen
class Product:
    """Combines runs of terms from each row of A with the columns of B. See `native.products`."""

    combining: Combining
    dtype: DType
    height: int  # The rows,
    vectors: int  # and the vectors of each, that it keeps in registers.
    lanes: int
    strided: bool = False  # B is as it was given, and not in panels.
    blockwise: bool = False  # Each block of terms is summed apart, and then added to the result.

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return 1 if self.combining == "dots" else self.vectors * self.lanes


@attrs.frozen
class Transpose:
    """Copies 4-byte elements from a source whose rows, not columns, are side by side."""


@attrs.frozen
class Gather:
    """Copies the row of a table that each index names. An index out of range fails the tape."""

    index: DType
    itemsize: int | None  # If a row is a single element.


Routine: TypeAlias = Formula | Product | Transpose | Gather
