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
from mlrt_ops.core.forests import Combine
from mlrt_ops.core.scalar_expr import Node

ROW_LANES = 16  # The same on every CPU, so that a row's sum is taken in the same order.
MAX_TILE_ROWS = 1024  # The GEMM microkernel has a table of row addresses on its stack.
MICROKERNEL_SYMBOL = "microkernel"  # The function's name in its object code.
TRANSPOSE_BLOCK = 8  # The side of the squares that are transposed in registers.
TREE_PATHS = 8  # Paths through trees that are followed at once. Each takes one integer register.
TREE_VALUE_LANES = 8  # The weights of a dense leaf that are added at once.


# How lanes of small integers are multiplied and summed.
IntegerDot: TypeAlias = Literal[
    "vnni",  # AVX-512's `vpdpbusd`.
    "pmadd",  # `pmaddwd` and `pmaddubsw`, of AVX2 or AVX-512.
    "sdot",  # ARM's dot product of signed bytes.
    "portable",  # Plain LLVM IR.
]


@attrs.frozen
class VectorUnit:
    """The CPU's SIMD registers and optional instructions.

    Only speed depends on the registers: LLVM legalises any vector width.
    """

    lanes: int  # Of 32 bits.
    registers: int
    integer_dot: IntegerDot = "portable"
    converts_float16: bool = False

    @property
    def is_x86(self) -> bool:
        """Whether it has the integer instructions of AVX2, or more."""
        return self.integer_dot in ("vnni", "pmadd")


def host_features() -> dict[str, bool]:
    """Returns NumPy's table of the instruction sets that the host CPU has or lacks."""
    return getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]


@functools.cache
def vector_unit() -> VectorUnit:
    """Returns the host CPU's SIMD width and number of registers.

    It asks NumPy and not LLVM, so that a plan's cost can be predicted without llvmlite.
    """
    features = host_features()
    if features.get("AVX512_SKX"):
        return VectorUnit(16, 32, "vnni" if features.get("AVX512VNNI") else "pmadd", True)
    if features.get("ASIMD"):
        return VectorUnit(4, 32, "sdot" if features.get("ASIMDDP") else "portable", True)
    if features.get("AVX2"):
        return VectorUnit(8, 16, "pmadd", bool(features.get("F16C")))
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
    # The modes of `NarrowGemmKernel`.
    "widening_gemm",  # As "gemm", with each weight converted to float32 first.
    "int8_gemm",  # Bytes into int32. See `NarrowGemmKernel.input_dtype` for A.
    "split_int8_gemm",  # Bytes into int32, by way of int16. A is uint8. See `int16_sums`.
    "block_gemm",  # A and B are integers with a scale for each block of k, and C is float32.
    # In the rest, each column of C reads its own column of A.
    "depthwise",  # The sum of A[i, k, j] * B[k, j].
    "sum",  # The sum, maximum or minimum of A[i, k, j]. B is unused.
    "max",
    "min",
]


@attrs.frozen
class GemmKernel:
    """Accumulates a register tile of C over a reduction axis. Its arrays are A, B and C.

    Besides matmul it serves convolution, and reductions across rows.
    """

    mode: GemmMode
    dtype: DType
    tile_rows: int
    tile_vectors: int  # SIMD vectors in each row of the register tile.
    lanes: int
    unpacked_b: bool = False  # B has its original layout, and is not packed into panels.
    strided_a: bool = False  # In a "gemm", the elements of a row of A are not adjacent.
    blockwise: bool = False  # Each block of k is summed apart, and then added to C, for accuracy.
    has_epilogue: bool = False  # See `epilogue`. It adds two arrays before C.
    indirect: bool = False  # In place of both A and C, it gets a table of `RowAddresses`.

    @property
    def panel_width(self) -> int:
        """The number of columns in a register tile, and so in a packed panel of B."""
        return 1 if self.mode == "gemv" else self.tile_vectors * self.lanes

    @property
    def is_contraction(self) -> bool:
        """Whether all columns of C read the same elements of A."""
        return self.mode not in ("depthwise", "sum", "max", "min")

    @property
    def is_outer_product(self) -> bool:
        """Whether each step of k broadcasts elements of A against a row of B's panel."""
        return self.is_contraction and self.mode != "gemv"


StencilMode: TypeAlias = Literal["depthwise", "sum", "max"]


@attrs.frozen
class StencilKernel:
    """Slides a window over each channel of an image. Its arrays are that, any weights, the result.

    Integers are accumulated in float32, so the caller must know that this is exact.
    """

    mode: StencilMode
    source: DType
    result: DType
    lanes: int
    # Along a line of the image:
    pixels: int  # Those of the result that are held in registers.
    taps: int  # Those of one run.
    stride: int
    dilation: int
    is_planar: bool = False  # Whether SIMD lanes run along a line, and not along the channels.
    has_epilogue: bool = False  # As for `GemmKernel`.


WinogradTransform: TypeAlias = Literal["input", "output"]


@attrs.frozen
class WinogradKernel:
    """Transforms an image's patches for Winograd's method, or their products into its result."""

    transform: WinogradTransform
    lanes: int
    has_epilogue: bool = False  # As for `GemmKernel`.


@attrs.frozen
class WeightFormat:
    """How narrow weights are held in their panels."""

    bits: int
    float_dtype: DType | None = None  # None for integers, which are unsigned if they have scales.
    scale_dtype: DType | None = None
    zero_dtype: DType | None = None  # None unless each block has its own zero point.


@attrs.frozen(kw_only=True)
class NarrowGemmKernel(GemmKernel):
    """A GEMM whose B is a constant matrix of under 32 bits an element.

    A panel of B is a sequence of blocks along k. A block has each column's scale and zero point,
    if the format has those, and then its steps. A step has `step_depth` adjacent elements of each
    column in turn. With 4 bits, two SIMD vectors share their bytes: the first has the low halves.
    """

    weights: WeightFormat
    unit: VectorUnit
    panel_vectors: int  # A multiple of `tile_vectors`.
    block_size: int = 0  # For "block_gemm". The other modes read it at run time.
    # These two are for the modes that sum in int32.
    windowed: bool = False  # The rows of A are a convolution's windows. See `encoding.RowWalk`.
    has_offsets: bool = False  # An array between B and C has an int32 to add to each column.

    @property
    def panel_width(self) -> int:
        return self.panel_vectors * self.lanes

    @property
    def step_depth(self) -> int:
        """The elements along k that one step takes."""
        if self.mode == "widening_gemm":
            return 1
        return 4 // self.input_dtype.itemsize

    @property
    def input_dtype(self) -> DType:
        """The elements of A, in a mode that multiplies integers."""
        if self.mode != "int8_gemm":
            return np.dtype(np.int8 if self.mode == "block_gemm" else np.uint8)
        return np.dtype({"vnni": np.uint8, "sdot": np.int8}.get(self.unit.integer_dot, np.int16))

    @property
    def step_bytes(self) -> int:
        return self.panel_width * self.step_depth * self.weights.bits // 8

    @property
    def header_bytes(self) -> int:
        """The size of a block's scales and zero points, or of an `int16_sums.ExtraSteps`."""
        if self.mode == "split_int8_gemm":
            return 4 * self.lanes  # It is padded to a vector, so that the steps are aligned.
        parameters = (self.weights.scale_dtype, self.weights.zero_dtype)
        return self.panel_width * sum(dtype.itemsize for dtype in parameters if dtype is not None)


@attrs.frozen
class RoundBlocksKernel:
    """Rounds each block of a float32 row to int8, as the A operand of a "block_gemm".

    Each block is followed by its scale, a float32, and by an int32: its sum times a parameter.
    """

    block_size: int

    @property
    def record_bytes(self) -> int:
        return self.block_size + 8


@attrs.frozen
class TransposeKernel:
    """Copies 4-byte elements from a column-major source to a row-major target."""


@attrs.frozen
class InterleaveKernel:
    """A `TransposeKernel` for a few columns, such as an image's colours, into a dense target."""

    columns: int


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


# How a packed forest holds the weights of a leaf.
LeafFormat: TypeAlias = Literal[
    "scalar",  # There is one target, whose weight is in the leaf's node.
    "dense",  # A weight for every target.
    "sparse",  # One or more of `encoding.TreeEntry`.
]


@attrs.frozen
class TreeKernel:
    """Scores rows with an ensemble of trees. Its arrays are those, the forest and the scores."""

    dtype: DType
    trees: int  # Those that it follows together: a divisor of `TREE_PATHS`.
    leaves: LeafFormat
    combine: Combine
    flips_signs: bool  # Whether any split tests the negation of its feature.

    @property
    def rows(self) -> int:
        """The rows that it takes through those trees together."""
        return TREE_PATHS // self.trees


@attrs.frozen
class BoxSelectionKernel:
    """Non-maximum suppression of each row. Its arrays are the boxes, the scores and the output."""

    dtype: DType  # Of the scores.


@attrs.frozen
class StageKernel:
    """Runs each merged call's own work between two shared matmuls. See `shared_passes`.

    It then lists the `RowAddresses` of the call's rows, for the next matmul.
    """


Microkernel: TypeAlias = (
    ElementwiseKernel
    | GemmKernel
    | StencilKernel
    | WinogradKernel
    | TransposeKernel
    | InterleaveKernel
    | PackKernel
    | GatherKernel
    | TreeKernel
    | BoxSelectionKernel
    | RoundBlocksKernel
    | StageKernel
)
