"""Descriptions of the microkernels: the SIMD functions that commands call, and `llvm` generates.

A description holds all that is compiled in, and is the key of the code cache. Sizes and strides
are read at run time, so one microkernel serves every shape.
"""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import Node

ROW_LANES = 16  # The same on every CPU, so that a row's sum is taken in the same order.
MAX_TILE_ROWS = 1024  # The GEMM microkernel has a table of row addresses on its stack.
MICROKERNEL_SYMBOL = "microkernel"  # The function's name in its object code.
TRANSPOSE_BLOCK = 8  # The side of the squares that are transposed in registers.


@attrs.frozen
class VectorUnit:
    """The CPU's SIMD registers. Only speed depends on them: LLVM legalises any vector width."""

    lanes: int  # Of 32 bits.
    registers: int


@functools.cache
def vector_unit() -> VectorUnit:
    """Returns the host CPU's SIMD width and number of registers.

    It asks NumPy and not LLVM, so that a plan's cost can be predicted without llvmlite.
    """
    features = getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]
    if features.get("AVX512_SKX"):
        return VectorUnit(16, 32)
    if features.get("ASIMD"):
        return VectorUnit(4, 32)
    return VectorUnit(8 if features.get("AVX", not features) else 4, 16)


AccessMode: TypeAlias = Literal[
    "immediate",  # A scalar constant in the command's parameters.
    "invariant",  # One element of an array, loaded once.
    "per_row",  # One element for each row.
    "contiguous",  # SIMD loads or stores along the row.
    "strided",  # Element by element along the row.
]


@attrs.frozen(cache_hash=True)
class ElementwiseKernel:
    """Evaluates a scalar expression. Its arrays are the non-immediate inputs and the result."""

    nodes: tuple[Node, ...]
    modes: tuple[AccessMode, ...]  # For each input node, and then for the result.
    lanes: int
    # Whether rows may be shorter than `lanes`. With a reduction in the expression, they always may.
    short_rows: bool = False


# How C[i, j] accumulates over the reduction axis k.
GemmMode: TypeAlias = Literal[
    "gemm",  # The sum of A[i, k] * B[k, j], with SIMD lanes along j.
    "int16_gemm",  # The same into int32, as dot products of int16 pairs. A pair is one step of k.
    "gemv",  # As "gemm", but with SIMD lanes along k, for a B of very few columns.
    # In the rest, each column of C reads its own column of A.
    "depthwise",  # The sum of A[i, k, j] * B[k, j].
    "sum",  # The sum, maximum or minimum of A[i, k, j]. B is unused.
    "max",
    "min",
]


@attrs.frozen
class GemmKernel:
    """Accumulates a register tile of C over a reduction axis. Its arrays are A, B and C.

    Besides matmul it serves convolution, pooling, and reductions across rows.
    """

    mode: GemmMode
    dtype: DType
    tile_rows: int
    tile_vectors: int  # SIMD vectors in each row of the register tile.
    lanes: int
    unpacked_b: bool = False  # B has its original layout, and is not packed into panels.
    blockwise: bool = False  # Each block of k is summed apart, and then added to C, for accuracy.

    @property
    def panel_width(self) -> int:
        """The number of columns in a register tile, and so in a packed panel of B."""
        return 1 if self.mode == "gemv" else self.tile_vectors * self.lanes

    @property
    def is_contraction(self) -> bool:
        """Whether all columns of C read the same elements of A."""
        return self.mode in ("gemm", "int16_gemm", "gemv")

    @property
    def is_outer_product(self) -> bool:
        """Whether each step of k broadcasts elements of A against a row of B's panel."""
        return self.mode in ("gemm", "int16_gemm")


@attrs.frozen
class TransposeKernel:
    """Copies 4-byte elements from a column-major source to a row-major target."""


@attrs.frozen
class PackKernel:
    """Copies float32 matrices to the panels of a GEMM, and pads the last panel with zeros."""

    panel_width: int
    # The axis of a matrix along which its elements are adjacent, if either.
    contiguous: Literal["columns", "k", "neither"]


@attrs.frozen
class GatherKernel:
    """Copies the row of a table that each index selects. An index out of range fails the run."""

    index_dtype: DType
    itemsize: int | None  # Set if a row is a single element, which needs no call of memcpy.


@attrs.frozen
class StageKernel:
    """Runs a stage of each of several calls, and copies the rows of shared products."""

    results: int  # The arrays to copy from the product before the stage,
    operands: int  # and to the one after it.


Microkernel: TypeAlias = (
    ElementwiseKernel | GemmKernel | TransposeKernel | PackKernel | GatherKernel | StageKernel
)
