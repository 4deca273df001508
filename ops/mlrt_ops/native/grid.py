"""The iteration space that native kernels share: blocks of a matrix, under outer dimensions.

`plan` writes the words of a plan and `tiles` emits the loop that reads them. Each tile is one
block of rows and columns at one outer index; a piece is a run of consecutive tiles.
"""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Iterator, Sequence

import attrs

from mlrt_ops.dtypes import Array
from mlrt_ops.native import jit, launch
from mlrt_ops.native.loops import Code, Counter, Int
from mlrt_ops.team import Team

KERNEL = "kernel"  # The name of the function in a library.
_TILES, _GRAIN, _ROWS, _COLUMNS, _BLOCK_ROWS, _BLOCK_COLUMNS, _RANK, _STRIDES = range(2, 10)


@attrs.frozen
class Axis:
    extent: int
    strides: tuple[int, ...]  # One for each array.


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same walk over fewer axes."""
    result: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if result and result[-1].strides == tuple(s * axis.extent for s in axis.strides):
            result[-1] = Axis(result[-1].extent * axis.extent, axis.strides)
        else:
            result.append(axis)
    return result


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> list[int]:
    own = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return [0] * (rank - len(own)) + own


def dense_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@attrs.frozen
class Plan:
    words: bytes
    pieces: int
    library: jit.Library  # The words hold an address in it, so it must stay loaded.

    def run(self, team: Team, *arrays: Array) -> None:
        team.launch(self.words, self.pieces, arrays)


def plan(
    library: jit.Library,
    axes: Sequence[Axis],
    block: tuple[int, int],
    grain: int,
    extra: Sequence[int] = (),
) -> Plan:
    """The last two axes are the rows and the columns."""
    *outer, rows, columns = axes
    counts = (-(-rows.extent // block[0]), -(-columns.extent // block[1]))
    tiles = math.prod(counts) * math.prod(axis.extent for axis in outer)
    pieces = -(-tiles // grain)
    words = [library.address(KERNEL), pieces, tiles, grain]
    words += [rows.extent, columns.extent, *block, len(outer)]
    words += [*rows.strides, *columns.strides, *extra]
    for axis in reversed(outer):
        words += [axis.extent, *axis.strides]
    return Plan(array.array("q", words).tobytes(), pieces, library)


@attrs.frozen
class Tile:
    rows: Int
    columns: Int
    origins: list[Int]  # For each array, the address of the tile's first element.
    row_strides: list[Int]
    column_strides: list[Int]
    extra: list[Int]


@contextlib.contextmanager
def tiles(code: Code, arrays: int, extra: int = 0) -> Iterator[Tile]:
    """Emit a kernel's loop over the tiles of its piece."""
    words, tuple_address, piece = code.parameters
    given = [words.word(_STRIDES + index) for index in range(2 * arrays + extra)]
    row_strides, column_strides = given[:arrays], given[arrays : 2 * arrays]
    first = piece * words.word(_GRAIN)
    with code.range(first, (first + words.word(_GRAIN)).min(words.word(_TILES))) as tile:
        rest = Counter(code, tile)
        origins = [Counter(code, launch.data_address(tuple_address, i)) for i in range(arrays)]

        def step(count: Int, scale: Int | int, strides: Sequence[Int]) -> Int:
            position = rest.now % count * scale
            rest.assign(rest.now // count)
            for origin, stride in zip(origins, strides, strict=True):
                origin.assign(origin.now + position * stride)
            return position

        def block(extent: Int, size: Int, strides: Sequence[Int]) -> Int:
            return size.min(extent - step((extent + size - 1) // size, size, strides))

        columns = block(words.word(_COLUMNS), words.word(_BLOCK_COLUMNS), column_strides)
        rows = block(words.word(_ROWS), words.word(_BLOCK_ROWS), row_strides)
        with code.range(0, words.word(_RANK)) as depth:
            axis = words + (depth * (arrays + 1) + _STRIDES + len(given)) * 8
            step(axis.word(0), 1, [axis.word(1 + index) for index in range(arrays)])
        starts = [origin.now for origin in origins]
        yield Tile(rows, columns, starts, row_strides, column_strides, given[2 * arrays :])
    code.ir.ret_void()
