"""Chooses a GEMM microkernel's register tile, and emits its command.

Matmul, convolution and reductions across rows all come here. They differ in the
microkernel's mode, and in where a row of A has its elements along the reduction axis, k.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import attrs

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, DType
from mlrt_ops.core.symbolic import all_same, is_symbolic, minimum, nominal, same
from mlrt_ops.cpu import caches, microkernels
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.encoding import UNLIMITED, GemmBlock, GemmParams, GemmRun, RowWalk
from mlrt_ops.cpu.microkernels import ROW_LANES, GemmKernel, GemmMode, VectorUnit
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import View, coalesce_axes

MAX_GEMV_COLUMNS = 3  # With so few columns, it is faster to vectorise along k.
# The largest register tile.
_MAX_REGISTER_ROWS = 8
_MAX_REGISTER_VECTORS = 4
_ANY_COLUMNS = 256  # The columns that a tile is chosen for if their number is symbolic.
_FMA_CHAINS = 9  # Independent accumulators that it takes to hide the latency of an FMA.
_WALK_AXES = 3  # The axes of A's rows that `GemmParams` has room for.
_MAX_STREAMS = 16  # Distant rows of A that a pass reads side by side.
_MAX_RUNNING_SUM = 8192  # Over a longer k, a single running sum would lose too many digits.

# The cost model, for the reference machine.
NS_PER_FMA = 0.185  # For one vector multiply-add.
_NS_PER_RUN = 0.4  # For starting each run of the reduction axis.
NS_PER_WEIGHT_BYTE = 0.03
_ONE_VECTOR_PENALTY = 1.3  # Such a tile uses each element of A only once.
_COLUMNWISE_PENALTY = 1.6  # A mode that is no contraction loads a vector of A for every step.
_MIN_REGISTER_ROWS = 3  # Lower register tiles are not considered for a contraction.
# The small terms of `_tile_cost`, relative to one FMA.
_LOAD_BOUND_MARGIN = 0.1  # A tile counts as bound by loads this much before it is.
_TIE_PER_LOAD = 1 / 8  # Breaks ties in favour of fewer loads.
_TIE_FEW_ROWS = 0.1  # Breaks ties in favour of more rows.
_TIE_ODD_VECTORS = 0.02  # Breaks ties in favour of an even number of vectors.


@attrs.frozen
class ReductionAxis:
    """Where a row of A has its elements along k: in runs of `length`, `stride` bytes apart.

    A matmul has one run. A convolution has about one for each line of its window.
    """

    run_offsets: Sequence[int]  # In bytes, from the row's address.
    length: int
    stride: int

    @property
    def size(self) -> int:
        return len(self.run_offsets) * self.length

    def in_int16_pairs(self) -> ReductionAxis:
        """This axis of contiguous int16, in steps of a pair. An odd run reads one extra element."""
        return ReductionAxis(self.run_offsets, ceil_div(self.length, 2), 4)


def choose_microkernel(mode: GemmMode, columns: int, dtype: DType = F32) -> GemmKernel:
    """The microkernel whose register tile suits a result of this many columns."""
    if is_symbolic(columns):  # One tile then serves every bucket, and is compiled once.
        columns = _ANY_COLUMNS
    return _choose_register_tile(microkernels.vector_unit(), mode, columns, dtype)


@functools.lru_cache(1024)
def _choose_register_tile(
    unit: VectorUnit, mode: GemmMode, columns: int, dtype: DType
) -> GemmKernel:
    """The microkernel for `mode` whose tile fits the registers of `unit` and costs least."""
    lanes = unit.lanes * 4 // dtype.itemsize
    if mode == "gemv":
        return GemmKernel(mode, dtype, _MAX_REGISTER_ROWS, 1, lanes)
    if mode not in ("gemm", "int16_gemm"):
        vectors = 1 if ceil_div(columns, lanes) % 2 else 2
        return GemmKernel(mode, dtype, _MAX_REGISTER_ROWS // vectors, vectors, lanes)
    # Registers hold the tile, a row of B, an element of A, and for int16 a product.
    temporaries = 2 if mode == "int16_gemm" else 1
    candidates = []
    for vectors in range(1, _MAX_REGISTER_VECTORS + 1):
        rows = min(_MAX_REGISTER_ROWS, (unit.registers - temporaries - vectors) // vectors)
        if rows >= _MIN_REGISTER_ROWS:
            padded_vectors = ceil_div(columns, vectors * lanes) * vectors
            candidates.append((_tile_cost(rows, vectors, padded_vectors), rows, vectors))
    _, rows, vectors = min(candidates)
    return GemmKernel(mode, dtype, rows, vectors, lanes)


def _tile_cost(rows: int, vectors: int, padded_vectors: int) -> float:
    """The relative time for a row of `padded_vectors` with this register tile.

    An FMA is bound by its own throughput, by loads, or by latency. The small terms break ties in
    favour of fewer loads, more rows, and an even number of vectors.
    """
    loads_per_fma = (rows + vectors) / (rows * vectors)
    bound = max(1, loads_per_fma + _LOAD_BOUND_MARGIN, _FMA_CHAINS / (rows * vectors))
    per_fma = bound + loads_per_fma * _TIE_PER_LOAD + _TIE_FEW_ROWS / rows
    return padded_vectors * per_fma * (1 + _TIE_ODD_VECTORS * (vectors % 2))


def emit(
    commands: CommandList,
    microkernel: GemmKernel,
    a: View,
    k: ReductionAxis,
    b: View | None,
    result: View,
    takes_epilogue: bool = False,
    groups: int = 1,
) -> View:
    """Adds one command that writes `result`, and returns `result`.

    `a` has the rows of `result`. Its last axis is along k for a contraction, and otherwise along
    the columns. `b` is (some leading row axes..., panels, k, panel's columns), or None if unused.
    With `groups`, the columns of `a` and `result` are those of as many products, side by side.
    """
    rows, columns = result.shape[:-1], result.shape[-1]
    is_contraction = microkernel.is_contraction
    if b is None:
        b, b_row_strides, b_column_stride, b_k_stride = a, (0,) * len(rows), 0, 0
    else:
        leading_strides = b.broadcast(b.shape).strides[:-3]
        b_row_strides = leading_strides + (0,) * (len(rows) - len(leading_strides))
        b_column_stride, b_k_stride = b.strides[-3] // b.shape[-1], b.strides[-2]
    a_row_strides, walk = plan_row_walk(a, b_row_strides, result)

    reads_own_row = is_contraction and not walk and all_same(k.run_offsets, [0])
    a_access = Access(a, "row" if reads_own_row else "any")
    a_access.row_strides, a_access.follows_columns = a_row_strides, not is_contraction
    if (
        reads_own_row
        and groups == 1
        and not same(ceil_div(a.shape[-1] * a.dtype.itemsize, 4), k.length)
    ):
        a_access.columns = k.length * 4 // a.dtype.itemsize  # A window spans several pixels.
    b_access = Access(b.as_strided(result.shape, (*b_row_strides, b_column_stride)), "any")

    if k.size > _MAX_RUNNING_SUM and microkernel.mode not in ("int16_gemm", "max", "min"):
        microkernel = attrs.evolve(microkernel, blockwise=True)
    blocks = _split_into_blocks(k, _block_size(microkernel, k))
    group = (1, 0 if is_contraction else a.dtype.itemsize)
    if groups > 1:
        group = (columns // groups, k.length * k.stride)
    reused_bytes = k.size * columns * 4 if is_contraction else 0
    weight_sets = math.prod(
        n for n, stride in zip(rows, b_row_strides, strict=True) if not same(stride, 0)
    )
    ns = math.prod(rows) * _row_ns(microkernel, k, columns)
    command = Command(
        microkernel,
        rows,
        columns,
        [a_access, b_access, Access(result, "element")],
        ns + reused_bytes * weight_sets * NS_PER_WEIGHT_BYTE,
        _encode_params(walk, group, k.stride, b_k_stride, blocks),
        splits_columns=groups == 1,
        joins_producer=groups > 1,
        row_multiple=microkernel.tile_rows,
        column_multiple=math.lcm(microkernel.panel_width, ROW_LANES),
        reused_bytes=reused_bytes,
        takes_epilogue=takes_epilogue and microkernel.mode == "gemm",
    )
    if not same(
        b_access.row_strides[-1], 0
    ):  # The rows of one call of the microkernel must share their B.
        command.rows += (1,)
        for access in command.arrays:
            access.row_strides += (0,)
    commands.add(command)
    return result


def plan_row_walk(
    a: View, b_row_strides: Sequence[int], result: View
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """Finds the inner row axes that are evenly spaced in B and the result, but not in A.

    The microkernel walks those axes of A itself, so that a register tile can span the lines of a
    small image. Returns the row strides that are left for the driver, and the walk as (size,
    stride) axes. The walk is empty if the rows of A are evenly spaced too.
    """
    rows, a_strides = result.shape[:-1], a.strides[:-1]
    first = len(rows)
    while first and (same(rows[first - 1], 1) or same(b_row_strides[first - 1], 0)):
        axes = slice(first - 1, len(rows))
        is_even = len(coalesce_axes(rows[axes], result.strides[axes])) <= 1
        if not is_even or len(coalesce_axes(rows[axes], a_strides[axes])) > _WALK_AXES:
            break
        first -= 1
    walk = coalesce_axes(rows[first:], a_strides[first:])
    if len(walk) <= 1:
        return a_strides, []
    return a_strides[:first] + (0,) * (len(rows) - first), walk


def _block_size(microkernel: GemmKernel, k: ReductionAxis) -> int:
    """The most steps of k to take before going on to other rows and columns."""
    has_distant_steps = nominal(k.length) > _MAX_STREAMS and abs(nominal(k.stride)) > 2 * CACHE_LINE
    if microkernel.is_outer_product:
        # A blockwise sum rounds at the end of each block, so its blocks are the same everywhere.
        sizes = caches.REFERENCE if microkernel.blockwise else caches.host()
        size = sizes.l1_budget // (4 * microkernel.panel_width)
    elif has_distant_steps and not microkernel.is_contraction:
        size = _MAX_STREAMS  # Going down a whole column would use one line of each page.
    else:
        size = UNLIMITED
    return min(size, _MAX_RUNNING_SUM // 4) if microkernel.blockwise else size


def _split_into_blocks(k: ReductionAxis, block_size: int) -> list[list[GemmRun]]:
    """Groups the runs into blocks of about `block_size` steps at most. Longer runs are cut."""
    # A symbolic length is cut into as many runs as its nominal value. Some may then be empty.
    cuts = max(1, ceil_div(nominal(k.length), block_size))
    length = ceil_div(k.length, cuts * ROW_LANES) * ROW_LANES if cuts > 1 else k.length
    ends = [0, *(minimum(length * cut, k.length) for cut in range(1, cuts)), k.length]
    runs = [
        GemmRun(offset=offset + start * k.stride, length=end - start)
        for offset in k.run_offsets
        for start, end in itertools.pairwise(ends)
        if not same(start, end)
    ]
    per_block = max(1, block_size // max(1, nominal(length)))
    return [runs[start : start + per_block] for start in range(0, len(runs), per_block)]


def encode_walk(walk: Sequence[tuple[int, int]]) -> RowWalk:
    padded_walk = [*[(1, 0)] * (_WALK_AXES - len(walk)), *walk]
    (images, image_stride), (lines, line_stride), (pixels, pixel_stride) = padded_walk
    return RowWalk(pixels if walk else 0, lines, images, pixel_stride, line_stride, image_stride)


def _encode_params(
    walk: Sequence[tuple[int, int]],
    group: tuple[int, int],
    a_k_stride: int,
    b_k_stride: int,
    blocks: Sequence[Sequence[GemmRun]],
) -> list[int]:
    """The words of `GemmParams`, followed by those of each block and its runs."""
    params = list(
        GemmParams(
            **encode_walk(walk)._asdict(),
            group_columns=group[0],
            a_group_stride=group[1],
            a_k_stride=a_k_stride,
            b_k_stride=b_k_stride,
            blocks=len(blocks),
        )
    )
    for runs in blocks:
        params += GemmBlock(runs=len(runs), steps=sum(run.length for run in runs))
        for run in runs:
            params += run
    return params


def _row_ns(microkernel: GemmKernel, k: ReductionAxis, columns: int) -> float:
    """The estimated time for one row of the result, with the weights in cache."""
    width = microkernel.panel_width
    vectors = ceil_div(columns, width) * width / microkernel.lanes
    tile_penalty = 1 if microkernel.tile_vectors > 1 else _ONE_VECTOR_PENALTY
    mode_penalty = 1 if microkernel.is_contraction else _COLUMNWISE_PENALTY
    ns = vectors * (k.size * NS_PER_FMA * tile_penalty + 1)
    return ns * mode_penalty + len(k.run_offsets) * _NS_PER_RUN
