"""Counts what a native command executes: multiply-adds, loads, rows, calls and so on.

A command's time on data that is in cache is the sum of each count times a calibrated rate. Counts
are named "family.event", where the family is a kind of microkernel. They follow the loops that
`mlrt_ops.cpu.llvm` generates, with their padding, so one set of rates serves every shape.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.scalar_expr import REDUCTIONS
from mlrt_ops.core.symbolic import actual
from mlrt_ops.cpu import caches
from mlrt_ops.cpu.commands import Command
from mlrt_ops.cpu.encoding import (
    EPILOGUE_RADIX,
    EpilogueParams,
    GatherParams,
    GemmBlock,
    GemmParams,
    GemmRun,
    NarrowGemmParams,
    PackParams,
    RoundBlocksParams,
    StencilAxis,
    StencilParams,
    Tiles,
)
from mlrt_ops.cpu.microkernels import (
    ElementwiseKernel,
    GatherKernel,
    GemmKernel,
    InterleaveKernel,
    NarrowGemmKernel,
    PackKernel,
    RoundBlocksKernel,
    StencilKernel,
    TransposeKernel,
    WinogradKernel,
    vector_unit,
)

_LOWER_HEIGHTS = (1, 2, 4)  # The register tiles that a GEMM has for its last rows.
_FMA_CHAINS = 8  # A register tile with fewer accumulators waits for each multiply-add.
_FEW_WIDENED_ROWS = 4  # So many take narrow weights straight from registers.
_BYTES_PER_NS = 16  # The most that a microkernel with no rule is taken to read of its constants.
_FREE_OPS = ("input", "literal", "bits", "row_length")
_OP_EVENTS = {"div": "division", "sqrt": "division", "mul_q31": "fixed_point", "cast": "cast"}
_OP_EVENTS |= dict.fromkeys(REDUCTIONS, "reduced")


class Counts(NamedTuple):
    """What one run of a command executes."""

    family: str
    events: dict[str, float]
    depth: int = 0  # The bytes that one row may read of an array that it reads anywhere.


class _Shape(NamedTuple):
    """A command's iteration space, as the driver cuts it up."""

    rows: int
    columns: int
    column_tiles: int
    calls: Sequence[tuple[int, int]]  # For one tile's columns: how many calls have so many rows.
    params: Sequence[int]  # Without those of an epilogue.
    epilogue_steps: int
    pads_columns: bool  # Whether the result goes to scratch memory, and so needs no masks.
    estimate_ns: float
    reused_bytes: int


def count(command: Command, tiles: Tiles, in_scratch: bool) -> Counts:
    """Return the counts of `command`, in a nest with these `tiles`, whose sizes are integers."""
    kernel, params = command.microkernel, [actual(word) for word in command.params]
    steps = 0
    if getattr(kernel, "has_epilogue", False):
        code, params = params[0], params[len(EpilogueParams._fields) :]
        steps = math.ceil(math.log(code + 1, EPILOGUE_RADIX))
    rows, line = actual(command.row_count), max(1, actual(command.rows[-1]))
    height = min(line, tiles.tile_rows)
    calls = [(rows // line * (line // height), height), (rows // line, line % height)]
    calls = [(number, length) for number, length in calls if number and length]
    shape = _Shape(
        rows,
        actual(command.columns),
        tiles.column_tiles,
        calls,
        params,
        steps,
        in_scratch,
        actual(command.ns),
        actual(command.reused_bytes),
    )
    family, events, depth = _count(kernel, shape)
    call_count = sum(number for number, _ in calls) * tiles.column_tiles
    named = {f"{family}.{event}": number for event, number in events.items() if number}
    named["driver.tile"] = tiles.tiles
    named["driver.address"] = call_count * len(command.arrays) * len(command.rows)
    named[f"{family}.call"] = call_count
    return Counts(family, named, depth)


@functools.singledispatch
def _count(kernel: object, shape: _Shape) -> Counts:
    """The default rule: use the back end's own estimate of the time, in place of counted events."""
    depth = min(shape.reused_bytes, round(shape.estimate_ns / max(1, shape.rows) * _BYTES_PER_NS))
    return Counts(type(kernel).__name__, {"estimate": shape.estimate_ns}, depth)


def _register_tiles(shape: _Shape, full: int, lower: Sequence[int]) -> Counter[int]:
    """Return how many register tiles of each height cover the rows, for one panel."""
    heights: Counter[int] = Counter()
    for number, rows in shape.calls:
        heights[full] += number * (rows // full)
        if rest := rows % full:
            heights[next((x for x in lower if rest <= x < full), full)] += number
    return heights


def _tile_events(kernel: GemmKernel, shape: _Shape, steps: int, blocks: int) -> dict[str, float]:
    """Return the counts that all GEMMs have, for `steps` along k in so many `blocks`."""
    lower = _LOWER_HEIGHTS if kernel.is_outer_product else _LOWER_HEIGHTS[:1]
    heights = _register_tiles(shape, kernel.tile_rows, lower)
    width = kernel.tile_vectors
    panels = ceil_div(shape.columns, kernel.panel_width)
    across = panels * getattr(kernel, "panel_vectors", width) // width
    rows = sum(height * number for height, number in heights.items())
    idle = sum(max(0, _FMA_CHAINS - height * width) * n for height, n in heights.items())
    is_masked = shape.columns % kernel.panel_width and not shape.pads_columns
    return {
        "multiply_add": rows * across * width * steps,
        "broadcast": rows * across * steps if width < 3 else 0,  # Wider tiles hide these loads.
        "stall": idle * across * steps,
        "weight_load": heights.total() * across * width * steps,
        "register_tile": heights.total() * across * blocks,
        "store": rows * across * width * blocks,
        "masked_store": rows * width * blocks if is_masked else 0,
        "epilogue": rows * across * width * shape.epilogue_steps,
    }


def _rereads(shape: _Shape, weight_bytes: int) -> float:
    """Return the bytes of weights that later calls read again, from beyond the L1 cache."""
    again = sum(number for number, _ in shape.calls) - 1
    return again * weight_bytes if weight_bytes > caches.host().l1 else 0


@_count.register
def _gemm(kernel: GemmKernel, shape: _Shape) -> Counts:
    words = iter(shape.params)
    params = GemmParams(*(next(words) for _ in GemmParams._fields))
    lengths = []
    for _ in range(params.blocks):
        block = GemmBlock(next(words), next(words))
        lengths += [GemmRun(next(words), next(words)).length for _ in range(block.runs)]
    depth = steps = sum(lengths)
    if kernel.mode == "gemv":
        steps = sum(ceil_div(length, kernel.lanes) for length in lengths)
    events = _tile_events(kernel, shape, steps, params.blocks)
    events["run"] = events["register_tile"] / max(1, params.blocks) * len(lengths)
    events["row"] = shape.rows * shape.column_tiles
    if not kernel.is_contraction:
        return Counts("reduction", events, depth * shape.columns * kernel.dtype.itemsize)
    if kernel.unpacked_b or kernel.strided_a:
        events["unpacked"] = events["weight_load"]
    events["reread"] = _rereads(shape, depth * shape.columns * 4) * (not kernel.unpacked_b)
    groups = ceil_div(shape.columns, params.group_columns) if params.a_group_stride else 1
    return Counts(kernel.mode, events, depth * 4 * groups)


@_count.register
def _narrow_gemm(kernel: NarrowGemmKernel, shape: _Shape) -> Counts:
    params = NarrowGemmParams(*shape.params[: len(NarrowGemmParams._fields)])
    blocks = ceil_div(params.steps, max(1, params.block_steps))
    events = _tile_events(kernel, shape, params.steps, 1)
    panels = ceil_div(shape.columns, kernel.panel_width)
    events["block"] = events["store"] * blocks
    events["row"] = shape.rows * shape.column_tiles * kernel.windowed
    events["reread"] = _rereads(shape, panels * params.steps * kernel.step_bytes)
    if kernel.mode == "widening_gemm":
        vectors = panels * kernel.panel_vectors * params.steps
        for number, rows in shape.calls:
            route = "direct" if rows <= _FEW_WIDENED_ROWS else "buffered"
            event = f"{route}_{'float' if kernel.weights.float_dtype else 'integer'}"
            events[event] = events.get(event, 0) + number * vectors
    elif kernel.weights.bits < 8:
        events["nibbles"] = events["weight_load"]
    return Counts(kernel.mode, events, params.steps * 4)


@_count.register
def _stencil(kernel: StencilKernel, shape: _Shape) -> Counts:
    first, size = len(StencilParams._fields), len(StencilAxis._fields)
    params = StencilParams(*shape.params[:first])
    line = StencilAxis(*shape.params[first + 2 * size : first + 3 * size])
    vectors = ceil_div(shape.columns, kernel.lanes)
    depth = params.runs * kernel.taps * shape.columns * kernel.source.itemsize
    is_max = kernel.mode == "max"
    if kernel.is_planar:
        taps: float = shape.rows * params.runs * kernel.taps
        by_line = {
            "multiply_add": taps * vectors * (1 + is_max),
            "shuffle": taps * vectors * (kernel.stride - 1),
            "border": taps * min(vectors, 2),
            "run": shape.rows * vectors * params.runs,
            "row": shape.rows,
        }
        return Counts("planar_stencil", dict(by_line), depth)
    lines = shape.rows / max(1, line.windows)
    per_line = ceil_div(line.windows, kernel.pixels)
    blocks = lines * per_line * vectors
    loaded = min(
        kernel.pixels * kernel.taps,
        (kernel.pixels - 1) * kernel.stride + (kernel.taps - 1) * kernel.dilation + 1,
    )
    loads = blocks * params.runs * loaded
    borders = (line.before > 0) + (line.windows % kernel.pixels > 0 or line.before > 0)
    taps = blocks * params.runs * kernel.taps * kernel.pixels
    by_block = {
        "comparison" if is_max else "multiply_add": taps,
        "load": loads,
        "cast": loads * (kernel.source.kind != "f"),
        "border": loads * min(1, borders / max(1, per_line)),
        "register_tile": blocks,
        "epilogue": blocks * kernel.pixels * shape.epilogue_steps,
        "row": lines * shape.column_tiles,
    }
    return Counts("stencil", by_block, depth)


@_count.register
def _winograd(kernel: WinogradKernel, shape: _Shape) -> Counts:
    vectors = shape.rows * ceil_div(shape.columns, kernel.lanes)
    events = {
        kernel.transform: vectors,
        "row": shape.rows,
        "epilogue": vectors * 4 * shape.epilogue_steps,  # A tile has four pixels.
    }
    return Counts("winograd", dict(events), 16 * shape.columns * 4)


@functools.lru_cache(4096)
def _expression_events(kernel: ElementwiseKernel) -> tuple[Counter[str], Counter[str]]:
    """Return what a scalar expression executes for each vector, and for each row."""
    by_vector, by_row = Counter[str](), Counter(row=1)
    modes, levels = (
        iter(kernel.modes),
        list[int](),
    )  # 0 for once, 1 for each row, 2 for each vector.
    vector_bytes = 4 * vector_unit().lanes
    for op, args, dtype, _ in kernel.nodes:
        level = max((levels[arg] for arg in args), default=0)
        if op == "input":
            level = {"immediate": 0, "invariant": 0, "per_row": 1}.get(next(modes), 2)
        widest = max(dtype.itemsize, *(kernel.nodes[arg][2].itemsize for arg in args), 1)
        registers = ceil_div(kernel.lanes * widest, vector_bytes)
        if op == "quotient" and level == 2:  # It has no SIMD instruction.
            by_vector["integer_division"] += kernel.lanes
        elif op not in _FREE_OPS and level == 2:
            plain = "op" if dtype.kind == "f" else "comparison" if dtype.kind == "b" else "integer"
            by_vector[_OP_EVENTS.get(op, plain)] += registers
        elif op not in _FREE_OPS and level == 1:
            by_row["scalar"] += 1
        by_row["reduction"] += op in REDUCTIONS and level == 2
        levels.append(min(level, 1) if op.startswith("row_") else level)
    by_vector["load"] = kernel.modes.count("contiguous")
    by_vector["strided"] = kernel.modes.count("strided") * kernel.lanes
    return by_vector, by_row


@_count.register
def _elementwise(kernel: ElementwiseKernel, shape: _Shape) -> Counts:
    by_vector, by_row = _expression_events(kernel)
    rows, vectors = shape.rows * shape.column_tiles, ceil_div(shape.columns, kernel.lanes)
    events: dict[str, float] = {event: n * shape.rows * vectors for event, n in by_vector.items()}
    events |= {event: n * rows for event, n in by_row.items()}
    # The passes over a row wait for one another, so a short row cannot hide its latency.
    events["latency"] = rows * by_vector["op"] * (by_row["reduction"] > 0)
    return Counts("elementwise", events)


@_count.register
def _gather(kernel: GatherKernel, shape: _Shape) -> Counts:
    row_bytes = GatherParams(*shape.params).row_bytes
    events = {"element" if kernel.itemsize else "row": shape.rows, "byte": shape.rows * row_bytes}
    return Counts("gather", dict(events), row_bytes)


@_count.register
def _pack(kernel: PackKernel, shape: _Shape) -> Counts:
    depth, width = PackParams(*shape.params).depth, kernel.panel_width
    elements = shape.rows * depth * ceil_div(shape.columns, width) * width
    return Counts(
        "pack", {f"by_{kernel.contiguous}": elements}, depth * (shape.columns + width) * 4
    )


@_count.register(TransposeKernel)
@_count.register(InterleaveKernel)
def _transpose(kernel: TransposeKernel | InterleaveKernel, shape: _Shape) -> Counts:
    if isinstance(kernel, InterleaveKernel):
        return Counts("transpose", {"interleaved": shape.rows * shape.columns}, shape.columns * 4)
    whole = sum(n * (rows - rows % 8) for n, rows in shape.calls) * (shape.columns // 8 * 8)
    events = {"element": whole, "edge": shape.rows * shape.columns - whole}
    return Counts("transpose", dict(events), shape.columns * 4)


@_count.register
def _round_blocks(kernel: RoundBlocksKernel, shape: _Shape) -> Counts:
    elements = shape.rows * RoundBlocksParams(*shape.params).depth
    return Counts("rounding", {"element": elements, "block": elements / kernel.block_size})
