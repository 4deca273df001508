"""Lowers matrix products, and gives convolution, pooling and reductions their calls too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.cpu import microkernels
from mlrt_ops.cpu.arena import LINE, to_line
from mlrt_ops.cpu.commands import Access, Call, CommandList
from mlrt_ops.cpu.elementwise import compute, contiguous, copy, reshape
from mlrt_ops.cpu.microkernels import Combining, Product
from mlrt_ops.lowering.data_movement import zero
from mlrt_ops.lowering.views import Buffer, Sizes, View, dense_strides, merged

I16, I32 = np.dtype(np.int16), np.dtype(np.int32)
_PANEL_BYTES = 24 << 10  # This much of a panel stays in the first-level cache.
FEW_COLUMNS = 3  # For so few, vectors run along the terms.
_WALK_AXES, _STREAMS = 3, 16
_LONG_SUM = 8192  # Over more terms, one running sum would lose too many digits.
_LARGE_PRODUCT, _CACHED, _USES = 1 << 30, 1 << 16, 24
_NS_PER_FMA, _NS_PER_RUN, _NS_PER_WEIGHT_BYTE = 0.185, 0.4, 0.03


@attrs.frozen
class Terms:
    """Where each row of A has its terms: runs of `length`, `step` bytes apart, from `starts`."""

    starts: Sequence[int]
    length: int
    step: int


def routine_for(combining: Combining, columns: int, dtype: DType = F32) -> Product:
    return _tiled(microkernels.vector_unit(), combining, columns, dtype)


@functools.lru_cache(1024)
def _tiled(
    unit: microkernels.VectorUnit, combining: Combining, columns: int, dtype: DType
) -> Product:
    """The tile of registers that wastes least on padding and on loads."""
    lanes = unit.lanes * 4 // dtype.itemsize
    if combining == "dots":
        return Product(combining, dtype, 8, 1, lanes)
    if combining not in ("matrix", "pairs"):
        vectors = 1 if -(-columns // lanes) % 2 else 2
        return Product(combining, dtype, 8 // vectors, vectors, lanes)
    spare = 1 + (combining == "pairs")
    choices = []
    for vectors in range(1, 5):
        height = min(8, (unit.registers - spare - vectors) // vectors)
        padded = -(-columns // (vectors * lanes)) * vectors
        loads = (height + vectors) / (height * vectors)
        if height >= 3:
            rate = max(1, loads + 0.1, 9 / (height * vectors)) + loads / 8 + 0.1 / height
            choices.append((padded * rate * (1 + 0.02 * (vectors % 2)), height, vectors))
    return Product(combining, dtype, *min(choices)[1:], lanes)


def aligned(shape: Sizes, dtype: DType) -> Array:
    """Zeros that start on a cache line."""
    memory = np.zeros((size := math.prod(shape) * dtype.itemsize) + LINE, np.uint8)
    skip = to_line(memory)
    return memory[skip : skip + size].view(dtype).reshape(shape)


def _pack(w: Array, lead: int, runs: int, routine: Product) -> Array:
    """From (lead axes..., terms..., columns) to (lead axes..., panels, terms, panel's columns)."""
    batch, columns = w.shape[:lead], w.shape[-1]
    w = w.reshape(*batch, runs, -1, columns)
    if routine.combining == "pairs":  # Two neighbouring terms move as one float.
        paired = np.zeros((*batch, runs, columns, -(-w.shape[-2] // 2) * 2), I16)
        paired[..., : w.shape[-2]] = w.swapaxes(-1, -2)
        w = paired.view(F32).swapaxes(-1, -2)
    w = w.reshape(*batch, -1, columns)
    width = routine.width
    whole, extra = divmod(columns, width)
    panels = aligned((*batch, whole + bool(extra), w.shape[-2], width), F32)
    full = w[..., : whole * width].reshape(*w.shape[:-1], whole, width)
    panels[..., :whole, :, :] = full.swapaxes(-2, -3)
    panels[..., whole:, :, :extra] = w[..., None, :, whole * width :]
    return panels


def _identity(x: View) -> object:
    whole: Any = x.buffer.constant
    small = whole.nbytes <= 8 * LINE  # Such a one may be worked out anew for each tape.
    same = (whole.tobytes(), whole.shape, whole.strides) if small else id(whole)
    return same, x.offset, x.dtype, x.shape, x.strides


@attrs.frozen
class _Centred:
    zero_point: View = attrs.field(eq=_identity)

    def __call__(self, w: Array) -> Any:
        return np.subtract(w, self.zero_point.value, dtype=I16)


def packed(
    w: View,
    change: Callable[[Array], Array],
    batch: Sizes,
    depth: int,
    columns: int,
    runs: int,
    routine: Product,
) -> View:
    """`change` of a constant, in panels. Tapes share it if their changes are equal."""
    shape = (*batch, -(-columns // routine.width), depth, routine.width)
    buffer = Buffer(math.prod(shape) * 4)
    buffer.constant = w.buffer.constant
    buffer.make = lambda: _pack(change(w.value), len(batch), runs, routine)
    buffer.key = _identity(w), change, len(batch), runs, routine
    return View(buffer, 0, F32, shape, dense_strides(shape, 4))


def in_panels(
    draft: CommandList, w: View, zero_point: View | None, lead: int, terms: Terms, routine: Product
) -> View:
    """B, as `_pack` lays it out. Constants are packed once, and anything else at each run."""
    batch, columns, runs, width = w.shape[:lead], w.shape[-1], len(terms.starts), routine.width
    shape = (*batch, -(-columns // width), runs * terms.length, width)
    if w.is_constant and (zero_point is None or zero_point.is_constant):
        change: Any = np.asarray if zero_point is None else _Centred(zero_point)
        return packed(w, change, batch, shape[-2], columns, runs, routine)
    if zero_point is not None:
        raise Unsupported("its weights are not constant")
    w = reshape(draft, w, (*batch, shape[-2], columns))
    if width == 1:
        across = w.transpose([*range(lead), -1, -2])
        across = across if across.strides[-1] == 4 else contiguous(draft, across)
        return across.as_strided(shape, (*across.strides, 4))
    panels, (whole, extra) = View.new(F32, shape), divmod(columns, width)
    *outer, down, step = w.strides
    source = w.as_strided(shape, (*outer, step * width, down, step))
    copy(draft, source.index(-3, slice(whole)), panels.index(-3, slice(whole)))
    if extra:
        last = panels.index(-3, whole)
        copy(draft, source.index(-3, whole).index(-1, slice(extra)), last.index(-1, slice(extra)))
        copy(draft, zero(w), last.index(-1, slice(extra, None)))  # Subnormals there would be slow.
    return panels


def _blocks(terms: Terms, most: int) -> list[list[tuple[int, int]]]:
    """The runs as (start, length), in blocks of at most `most` terms. Long ones are cut."""
    parts = -(-terms.length // most)
    length = -(-terms.length // (parts * 16)) * 16 if parts > 1 else terms.length
    runs = [
        (start + at * terms.step, min(length, terms.length - at))
        for start in terms.starts
        for at in range(0, terms.length, length)
    ]
    each = max(1, most // length)
    return [runs[at : at + each] for at in range(0, len(runs), each)]


def combine(
    draft: CommandList, routine: Product, a: View, terms: Terms, b: View | None, result: View
) -> View:
    """One call. `a` has the rows of `result`, and `b` has some leading ones and three more axes.

    The last axis of `a` is along its terms, or else along the columns where those keep apart.
    """
    *rows, columns = result.shape
    mixes = routine.combining in ("matrix", "pairs", "dots")
    a_strides = list(a.strides[:-1])
    if b is None:
        b, b_strides, column_step, b_step = a, [0] * len(rows), 0, 0
    else:
        b_strides = [*b.broadcast(b.shape).strides[:-3], *[0] * (len(rows) + 3 - len(b.shape))]
        column_step, b_step = b.strides[-3] // b.shape[-1], b.strides[-2]
    # The routine itself walks the last rows of A, where only A is uneven, so that a strip of rows
    # can span the lines of a small image.
    inner = len(rows)
    while inner and (rows[inner - 1] == 1 or not b_strides[inner - 1]):
        axes = slice(inner - 1, len(rows))
        uneven = len(merged(rows[axes], result.strides[axes])) > 1
        if uneven or len(merged(rows[axes], a_strides[axes])) > _WALK_AXES:
            break
        inner -= 1
    walk = merged(rows[inner:], a_strides[inner:])
    if walks := len(walk) > 1:
        a_strides[inner:] = [0] * (len(rows) - inner)
    walk = [*[(1, 0)] * _WALK_AXES, *(walk if walks else [])][-_WALK_AXES:]

    left = Access(a, "row" if mixes and not walks and list(terms.starts) == [0] else "any")
    left.strides, left.slides = tuple(a_strides), not mixes
    right = Access(b.as_strided(result.shape, (*b_strides, column_step)), "any")
    panel = routine.width
    most = _PANEL_BYTES // (4 * panel) if routine.combining in ("matrix", "pairs") else 1 << 62
    if not mixes and terms.length > _STREAMS and abs(terms.step) > 2 * LINE:
        most = _STREAMS  # Going down a whole column would take one line from each page.
    depth = len(terms.starts) * terms.length
    if depth > _LONG_SUM and routine.combining not in ("pairs", "max", "min"):
        routine, most = attrs.evolve(routine, blockwise=True), min(most, _LONG_SUM // 4)
    blocks = _blocks(terms, most)
    words = [*(size for size, _ in walk[::-1]), *(stride for _, stride in walk[::-1])]
    words += [0 if mixes else a.dtype.itemsize, terms.step, b_step, len(blocks)]
    for block in blocks:
        words += [len(block), sum(length for _, length in block)]
        words += [number for run in block for number in run]
    vectors = -(-columns // panel) * panel / routine.lanes
    ns = vectors * (depth * _NS_PER_FMA * (1 if routine.vectors > 1 else 1.3) + 1)
    ns = math.prod(rows) * (ns * (1 if mixes else 1.6) + len(terms.starts) * _NS_PER_RUN)
    reused = depth * columns * 4 if mixes else 0
    sets = math.prod(size for size, stride in zip(rows, b_strides, strict=True) if stride)
    arrays, grain = [left, right, Access(result, "cell")], (routine.height, math.lcm(panel, 16))
    ns += reused * sets * _NS_PER_WEIGHT_BYTE
    call = Call(routine, tuple(rows), columns, arrays, ns, words, grain=grain, reused=reused)
    if right.strides[-1]:  # The routine takes the rows of one B at a time.
        call.rows += (1,)
        for x in arrays:
            x.strides += (0,)
    draft.add(call)
    return result


def _centre(x: Expr, zero_point: Expr) -> Expr:
    return x.cast(I16) - zero_point.cast(I16)


def centre(draft: CommandList, x: View, zero_point: View, target: View) -> View:
    target.buffer.overread = True  # By half a pair, whose weight is zero.
    return compute(draft, _centre, target, x, zero_point)


def check_bytes(x: View, w: View, dtype: DType) -> None:
    if x.dtype.kind not in "iu" or w.dtype.kind not in "iu" or dtype != I32:
        raise Unsupported("native integer matmul takes only bytes")
    if x.dtype.itemsize > 1 or w.dtype.itemsize > 1:
        raise Unsupported("native integer matmul takes only bytes")


def multiply(draft: CommandList, a: View, b: View, zero_point: View | None = None) -> View:
    """Of matrices, or stacks of them. With a zero point for `b`, `a` is centred integers."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.shape[2:] else a.shape[:-2]
    (height, depth), columns, lead = a.shape[-2:], b.shape[-1], len(batch)
    b = b.as_strided(_at_rank(b.shape, lead + 2, 1), _at_rank(b.strides, lead + 2, 0))
    if zero_point is None or len(zero_point.shape) <= 2:
        b = _unrepeated(b, lead)
    if depth > 1 and a.strides[-1] != a.dtype.itemsize:
        a = contiguous(draft, _unrepeated(a, len(a.shape) - 1))
    a = a.broadcast((*batch, height, depth))
    order = list(range(lead + 2))
    if b.size == depth * columns and not a.is_constant:  # Then the rows may lie in any order.
        order[:-1] = [axis for axis in a.order if axis <= lead]
    a = a.transpose(order)
    few_rows = not b.is_constant and a.size // depth * depth * columns <= 4 * b.size
    if zero_point is not None:
        routine, terms = routine_for("pairs", columns), Terms([0], -(-depth // 2), 4)
    else:
        along = columns <= FEW_COLUMNS or (few_rows and b.strides[-2] == 4 and depth >= 8)
        routine, terms = routine_for("dots" if along else "matrix", columns), Terms([0], depth, 4)
    width = routine.width
    if few_rows and routine.combining == "matrix" and b.strides[-1] == 4 and not columns % width:
        # Packing would take longer than the product.
        routine = attrs.evolve(routine, strided=True)
        panels = b.as_strided(
            (*b.shape[:-2], columns // width, depth, width),
            (*b.strides[:-2], 4 * width, b.strides[-2], 4),
        )
    else:
        panels = in_panels(draft, b, zero_point, lead, terms, routine)
    result = View.new(F32 if zero_point is None else I32, (*batch, height, columns), order)
    combine(draft, routine, a, terms, panels, result.transpose(order))
    return result


def _unrepeated(x: View, axes: int) -> View:
    """Undoes broadcasting along the first `axes`, so that a matrix is copied just once."""
    sizes = [size if step else 1 for size, step in zip(x.shape[:axes], x.strides, strict=False)]
    return x.as_strided((*sizes, *x.shape[axes:]), x.strides)


def _at_rank(numbers: Sizes, rank: int, fill: int) -> Sizes:
    return (fill,) * (rank - len(numbers)) + numbers


def _matrices(draft: CommandList, a: View, b: View) -> tuple[View, View]:
    return (
        a if a.shape[1:] else reshape(draft, a, (1, a.size)),
        b if b.shape[1:] else reshape(draft, b, (b.size, 1)),
    )


def _suits_blas(a: View, b: View, alone: bool) -> bool:
    """BLAS packs as it goes. We pack first, which pays only in cache, or for many uses."""
    (rows, depth), columns = a.shape, b.shape[1]
    moved = b.size * (columns > FEW_COLUMNS) + a.size * (depth > 1 and a.strides[1] != 4)
    products = rows * depth * columns
    return alone or products > _LARGE_PRODUCT or (moved > _CACHED and products < _USES * moved)


def matmul(draft: CommandList, shape: Sizes, a: View, b: View) -> View:
    if not a.dtype == b.dtype == F32:
        raise Unsupported(f"native matmul has no {a.dtype} microkernel, so BLAS runs it")
    a, b = _matrices(draft, a, b)
    if not b.is_constant and len(a.shape) == len(b.shape) == 2 and _suits_blas(a, b, draft.alone):
        raise Unsupported("BLAS multiplies two large variable matrices sooner")
    return reshape(draft, multiply(draft, a, b), shape)


def matmul_integer(
    draft: CommandList, shape: Sizes, x: View, w: View, x_zero: View, w_zero: View, **given: Any
) -> View:
    check_bytes(x, w, given["dtype"])
    if len(w.shape) < 2:
        raise Unsupported("its weights are a vector")
    x, w = _matrices(draft, centre(draft, x, x_zero, View.new(I16, x.shape)), w)
    return reshape(draft, multiply(draft, x, w, w_zero), shape)
