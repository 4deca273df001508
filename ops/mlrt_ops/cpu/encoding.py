"""The native command format: the records that `encoder` writes and the LLVM code reads.

Every field is one int64 *word*. Lengths count words, and offsets and strides count bytes. Each
record is defined once, here. The encoder builds it with keywords, and generated code reads it
through `llvm.builder.RecordPointer`, by the same names.

A plan's encoding is a flat sequence of phases. A `SegmentRecord` selects a range of them.

    PhaseRecord                 its loop nests are independent, and end before the next phase
    ├─ LoopNestRecord           each tile goes through all of its commands
    │  ├─ Tiles
    │  ├─ CommandRecord
    │  │  ├─ row sizes          [rank], outermost axis first
    │  │  ├─ ArrayRecord        [arrays], the output last
    │  │  ├─ row strides        [rank][arrays]       <- a microkernel is given the last of these,
    │  │  ├─ column strides     [arrays]                and reads on from there
    │  │  └─ parameters         by microkernel:
    │  │       elementwise        one word for each immediate
    │  │       transpose          none
    │  │       pack               PackParams
    │  │       gather             GatherParams
    │  │       trees              TreeParams
    │  │       box selection      BoxSelectionParams
    │  │       stage              StageParams
    │  │       round blocks       RoundBlocksParams
    │  │       narrow GEMM        NarrowGemmParams
    │  │       stencil            StencilParams, StencilAxis [3], StencilRun [runs]
    │  │       Winograd           WinogradParams
    │  │       GEMM               GemmParams
    │  │                          ├─ GemmBlock
    │  │                          │  └─ GemmRun [runs]
    │  │                          └─ GemmBlock ...
    │  ├─ CommandRecord ...
    │  └─ Bands, LoopNestRecord only if its tasks run its producer too
    └─ LoopNestRecord ...
    PhaseRecord ...

A microkernel with an epilogue has `EpilogueParams` before its own.

The last records here are not part of a plan. They are the driver's state while it runs one.
"""

from __future__ import annotations

import enum
from typing import Generic, NamedTuple, TypeVar

Field = TypeVar("Field")

WORD_BYTES = 8
UNLIMITED = 1 << 62  # Larger than any size, but safe to add a size to.
MAX_ARRAYS = 255  # Of one command. The driver has their addresses on its stack.
SCRATCH_BYTES = 320 << 10  # Each thread's memory for tiles that never leave their loop nest.
BAND_BYTES = 320 << 10  # What follows it, for a band of an image. See `bands`.


class SegmentRecord(NamedTuple):
    """The work of one call of the driver: a range of phases, repeated for a range of trips."""

    first_phase: int  # A position in the encoding, in words.
    end_phase: int
    first_trip: int
    end_trip: int
    # The offset in the arena of a boolean that has to be true for a trip to start, or NO_CONDITION.
    condition: int
    releases_gil: int
    # Only the rest of a segment that gave way has these. Its first trip goes on at this phase, of
    # which tasks `first_task` to `end_task` are left. `first_task` is then positive.
    resumed_phase: int = 0
    first_task: int = 0
    end_task: int = 0


NO_CONDITION = -1


class PhaseRecord(NamedTuple):
    """The header of a phase: independent loop nests, followed by a barrier."""

    length: int  # Including its loop nests.
    tasks: int  # Of all its loop nests.
    is_parallel: int  # Positive if helper threads may take some of them.
    counter: int  # The index of its profiling counter.


class LoopNestRecord(NamedTuple):
    """The header of a loop nest. Its `Tiles` follow, and then its commands."""

    length: int  # Including those, and any `Bands` and producer after them.
    commands_end: int  # From the record's start.


class Bands(NamedTuple):
    """How a stencil's loop nest is cut into tasks, each of which first runs the nest that follows.

    That nest is the producer of the stencil's image.
    """

    lines: int  # Of the result, in one band.
    per_image: int
    result_height: int
    result_width: int
    stride: int  # Of the window, in lines.
    before: int
    span: int
    height: int  # Of the image.
    line_bytes: int
    group_lines: int  # The producer writes each group of so many lines
    group_rows: int  # with so many of its rows.


class Tiles(NamedTuple):
    """How a loop nest is cut into tiles and tasks.

    Tiles are numbered in C order over (period, row of tiles, column of tiles).
    """

    tasks: int
    tiles: int
    tiles_per_task: int
    period: int  # No tile spans a multiple of this many rows.
    tile_rows: int
    row_tiles: int  # In each period.
    tile_columns: int  # UNLIMITED if each command does its whole rows.
    column_tiles: int


class CommandRecord(NamedTuple):
    """The header of a command: one microkernel, and the size of its iteration space."""

    length: int  # Up to the end of its parameters.
    microkernel: int  # The function's address.
    counter: int  # The index of its profiling counter.
    arrays: int
    rank: int  # The number of row axes.
    columns: int
    column_multiple: int  # A tile's columns are rounded up to this, so that it stores whole panels.


# Values of `ArrayRecord.base`. Those from ARENA up are positions among a run's arrays.
BAND, SCRATCH, ABSOLUTE, ARENA = -3, -2, -1, 0


class ArrayRecord(NamedTuple):
    """Where one array of a command is in memory."""

    base: int  # What `offset` counts from.
    offset: int
    column_stride: int  # Times the tile's first column, it is added to the address.
    trip_stride: int  # Times the trip's number, likewise.


class PackParams(NamedTuple):
    """The parameters of the microkernel that packs panels: the matrices' reduction axis."""

    depth: int
    k_stride: int


class GatherParams(NamedTuple):
    """The parameters of the gather microkernel."""

    table_rows: int
    table_stride: int
    row_bytes: int


class BoxSelectionParams(NamedTuple):
    """The parameters of the microkernel of non-maximum suppression."""

    boxes: int
    classes: int
    selected: int  # The most boxes to select.
    per_class: int
    max_overlap: int  # The bits of a float32, as is `min_score`.
    min_score: int


class TreeParams(NamedTuple):
    """The parameters of the microkernel of tree ensembles."""

    trees: int


class TreeRoot(NamedTuple, Generic[Field]):
    """One tree of a packed forest, whose words are as wide as its floats: see `trees`."""

    cursor: Field
    steps: Field


class TreeNode(NamedTuple, Generic[Field]):
    """A split or a leaf of a packed forest."""

    threshold: Field
    feature: Field
    next: Field  # The cursor of its first child.
    # A split's is a sign bit, to flip the feature's. A leaf's is its weight, or where they start.
    payload: Field


class TreeEntry(NamedTuple, Generic[Field]):
    """One weight of a sparse leaf of a packed forest."""

    weight: Field
    target: Field
    is_last: Field


class RoundBlocksParams(NamedTuple):
    """The parameters of the microkernel that rounds rows to int8."""

    depth: int
    sum_factor: int


class NarrowGemmParams(NamedTuple):
    """The parameters of a GEMM with narrow weights."""

    steps: int  # Along all of k.
    block_steps: int
    zero_point: int  # That of all the weights, unless each block has its own.


class RowWalk(NamedTuple):
    """Where the rows of A are, as in `GemmParams`, if a GEMM with narrow weights reads windows.

    It follows `NarrowGemmParams`. After it comes the offset in a row of each run of `block_steps`.
    """

    pixels: int
    lines: int
    images: int
    pixel_stride: int
    line_stride: int
    image_stride: int


class GemmParams(NamedTuple):
    """The parameters of the GEMM microkernel. `blocks` records of `GemmBlock` follow them."""

    # Unless `pixels` is 0, the rows of A are not evenly spaced. They are then numbered in C order
    # over (images, lines, pixels), with these strides.
    pixels: int
    lines: int
    images: int
    pixel_stride: int
    line_stride: int
    image_stride: int
    # Each group of this many columns reads its own part of a row of A, this much further on.
    group_columns: int
    a_group_stride: int
    a_k_stride: int
    b_k_stride: int  # Read only if B is not packed.
    blocks: int


class RowAddresses(NamedTuple):
    """Where one row of an indirect GEMM is, in A and in C."""

    a: int
    c: int


class GemmBlock(NamedTuple):
    """A part of the reduction axis k whose share of a panel of B stays in cache."""

    runs: int
    steps: int  # Along k: the sum of the runs' lengths.


class GemmRun(NamedTuple):
    """Steps of k that are evenly spaced in every row of A."""

    offset: int  # From the row's address.
    length: int


class StencilParams(NamedTuple):
    """The parameters of the stencil microkernel."""

    image_stride: int
    tap_stride: int  # Of the weights.
    zero_point: int  # Of an image of integers.
    runs: int
    span: int  # Of the whole window along a line, in pixels.


class StencilAxis(NamedTuple):
    """One spatial axis of a stencil: depth, height or width."""

    size: int  # Of the image.
    byte_stride: int
    windows: int
    stride: int  # From window to window, in pixels.
    before: int  # The padding.


class StencilRun(NamedTuple):
    """Where some adjacent taps of one line start, from the window's corner."""

    z: int
    y: int
    x: int
    offset: int


class WinogradParams(NamedTuple):
    """The parameters of either of Winograd's transforms."""

    tile_rows: int  # Of one image.
    tile_columns: int
    position_stride: int  # Between the 16 positions of a transformed tile.
    height: int  # Of the image that is read, or of the one that is written.
    width: int
    # The rest are for the image that is read.
    top: int = 0  # The padding.
    left: int = 0
    image_stride: int = 0
    line_stride: int = 0
    pixel_stride: int = 0


class EpilogueStep(enum.IntEnum):
    """What an epilogue does to a result. All but the residual take a constant for each column."""

    ADD = 1
    MAXIMUM = 2
    MINIMUM = 3
    MULTIPLY = 4
    ADD_RESIDUAL = 5


EPILOGUE_RADIX = 8


class EpilogueParams(NamedTuple):
    """The parameters of an epilogue."""

    steps: int  # Each digit in `EPILOGUE_RADIX` is an `EpilogueStep`. The lowest is the first.
    table_stride: int  # From one step's constants to the next's.


class StageParams(NamedTuple):
    """The parameters of the microkernel that runs a stage of several calls: see `shared_passes`."""

    stage: int  # Its number, which is also that of the product after it.
    has_product: int  # 0 for the last stage.


class CallRecord(NamedTuple):
    """One call of a lockstep run. Its first row in each shared product follows."""

    encoding: int  # Addresses, as `run` takes them.
    arrays: int
    stages: int  # The address of its first `StageRecord`.
    cancel_flag: int
    times: int
    status: int


class StageRecord(NamedTuple):
    """One stage of a call's plan. The `SegmentRecord` of its phases follows."""

    product: int  # The position of the `CommandRecord` of the product after it, in words.


class RunState(NamedTuple):
    """What all threads of one segment share. An address for each `base` follows, BAND first."""

    cancel_flag: int  # The flag's address.
    status: int  # A `failure.Status`.
    trip: int
    times: int  # The address of the profiling counters, or 0.


class QueueSlot(NamedTuple):
    """One entry of the work queue, where a segment's owner offers its current phase to helpers."""

    is_owned: int
    unclaimed: int  # The number of tasks that no thread has claimed yet.
    helpers_done: int  # The number of tasks that helpers have finished.
    helpers_next: int  # Helpers take tasks from the back. The next one is this, less 1.
    phase: int  # The address of the `PhaseRecord`.
    state: int  # The address of the `RunState`.


QUEUE_SLOTS = 16  # Any further segment that runs at the same time gets no helpers.
QUEUE_SLOT_BYTES = 128  # So that slots share no cache line, nor a prefetched pair of them.


def size_in_bytes(record: type[NamedTuple]) -> int:
    """The size of a record's own fields, without what follows them."""
    return WORD_BYTES * len(record._fields)
