"""Generates the GEMM microkernels whose weights stay narrow. See `NarrowGemmKernel` for the layout.

    for each panel of columns
      for each chunk of k                  its part of the panel stays in the L1 cache
        for each register tile of rows     sums the chunk from zero, and adds that to C

So B is read once, in order, which is what bounds the time for a few rows. The chunks depend only on
the microkernel, and so a row's result does not depend on the other rows.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.cpu import int16_sums
from mlrt_ops.cpu.encoding import WORD_BYTES, NarrowGemmParams, RowWalk
from mlrt_ops.cpu.llvm import narrow_math
from mlrt_ops.cpu.llvm.builder import I8, I32, I64, Int, IntVariable, RecordPointer, Value, Variable
from mlrt_ops.cpu.llvm.gemm import Rows
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.llvm.narrow_math import FLOAT, I16, filled
from mlrt_ops.cpu.microkernels import NarrowGemmKernel, RoundBlocksKernel
from mlrt_ops.host.alignment import CACHE_LINE

Tile: TypeAlias = Sequence[Sequence[Variable]]  # By row, and then by vector.

_CHUNK_BYTES = 24 << 10
_PREFETCH_BYTES = 4 << 10  # How far ahead of its reader B is fetched.
_SHARE_BYTES = 16  # A register tile's share of the prefetching is counted in parts of this.
_LOWER_HEIGHTS = (1, 2, 4)  # Register tiles for the last rows.
_MAX_INT16_STEPS = 8  # 16 products of a 4-bit weight and an int8 always fit an int16.


class _Chunk(NamedTuple):
    """A range of steps of k, in one panel."""

    panel: Int  # Its address.
    first: Int
    end: Int
    column: Int  # The panel's first.
    c: Int  # The address of that column, in row 0.
    columns: Int  # Those from the panel's first to the last of C.


def generate(kernel: NarrowGemmKernel) -> ir.Module:
    generators = {
        "widening_gemm": _Widening,
        "int8_gemm": _Bytes,
        "split_int8_gemm": _SplitBytes,
        "block_gemm": _Blocks,
    }
    return generators[kernel.mode](kernel).generate()  # type: ignore[abstract]


class _Generator(abc.ABC):
    """Base class that emits the loop nest of a narrow GEMM. Subclasses emit its arithmetic."""

    def __init__(self, kernel: NarrowGemmKernel) -> None:
        self._module, self._kernel = MicrokernelModule(3 + kernel.has_offsets), kernel
        self._fn, (_, self._b, *_, self._c) = self._module.fn, self._module.arrays
        self._params = RecordPointer(NarrowGemmParams, self._module.params).load_all()
        after_params = RecordPointer(NarrowGemmParams, self._module.params).end
        walk = RecordPointer(RowWalk, after_params)  # Only a windowed kernel has these two.
        self._run_offsets = walk.end
        self._rows = Rows(self._module, kernel, walk if kernel.windowed else None)
        self._floats, self._words = (ir.VectorType(type, kernel.lanes) for type in (FLOAT, I32))
        self._vector_bytes = 4 * kernel.lanes
        self._ahead = IntVariable(self._fn, 0)  # The next address of B to prefetch.
        # The register tiles of a chunk share the work of prefetching.
        self._tiles = (self._module.rows + (kernel.tile_rows - 1)) // kernel.tile_rows
        self._share = (self._tiles + (_SHARE_BYTES - 1)) // self._tiles

    @abc.abstractmethod
    def _chunk_steps(self) -> int: ...

    @abc.abstractmethod
    def _emit_chunk(self, chunk: _Chunk) -> None: ...

    def generate(self) -> ir.Module:
        fn, columns, steps = self._fn, self._module.columns, self._params.steps
        with (
            fn.range(0, columns, self._kernel.panel_width) as column,
            fn.range(0, steps, self._chunk_steps()) as first,
        ):
            chunk = _Chunk(
                panel=self._b.start + column * self._b.column_stride,
                first=first,
                end=(first + self._chunk_steps()).min(steps),
                column=column,
                c=self._c.start + column * 4,
                columns=columns - column,
            )
            self._emit_chunk(chunk)
        return self._module.finish()

    def _for_register_tiles(self, height: int, emit: Callable[[Sequence[Int]], None]) -> None:
        """Covers the rows with tiles of `height`, and a lower one for the last rows."""
        fn, rows = self._fn, self._module.rows
        heights = [*(lower for lower in _LOWER_HEIGHTS if lower < height), height]
        with fn.range(0, rows, height) as top:
            count = (rows - top).min(height)
            for lower, upper in zip([0, *heights], heights, strict=False):
                with fn.ir.if_then(fn.ir.and_(count > lower, count < upper + 1)):
                    # Rows past the last repeat it, which spares a variant for every height.
                    emit([top + (i if i <= lower else (count - 1).min(i)) for i in range(upper)])

    def _new_tile(self, rows: int, vectors: int, type: Value) -> Tile:
        return [[Variable(self._fn, type(None)) for _ in range(vectors)] for _ in range(rows)]

    def _start_prefetching(self, b: Int) -> None:
        """Aims at the next chunk, or just ahead of `b` if there is only one register tile."""
        distance = self._fn.select(self._tiles > 1, _CHUNK_BYTES, _PREFETCH_BYTES)
        self._ahead.assign(b + distance)

    def _prefetch(self, bytes_read: int) -> None:
        """Prefetches one register tile's share, for so many bytes of B that it has read."""
        address = self._ahead.current
        for line in range(0, bytes_read, CACHE_LINE):
            self._fn.prefetch(address + self._share * (line // _SHARE_BYTES))
        self._ahead.assign(address + self._share * ceil_div(bytes_read, _SHARE_BYTES))

    def _add_to_c(self, chunk: _Chunk, rows: Sequence[Int], tile: Tile) -> None:
        """Adds a register tile to C, or stores it if the chunk is the panel's first."""
        fn, lanes, vectors = self._fn, self._kernel.lanes, len(tile[0])

        def outputs(is_partial: bool) -> Iterator[tuple[Variable, Int, Value]]:
            for index in range(vectors):
                mask = fn.mask_below(chunk.columns - index * lanes, lanes) if is_partial else None
                for row, totals in zip(rows, tile, strict=True):
                    start = chunk.c + self._rows.offset_in_c(row)
                    yield totals[index], start + index * self._vector_bytes, mask

        with fn.ir.if_else(chunk.columns < vectors * lanes) as (partial, full):
            for branch in (partial, full):  # Masked stores are slow, so a full tile has none.
                with branch:
                    with fn.ir.if_then(chunk.first > 0):
                        for total, address, mask in outputs(branch is partial):
                            value = total.get()
                            add = fn.ir.fadd if value.type == self._floats else fn.ir.add
                            total.set(add(value, fn.load(address, value.type, mask)))
                    for total, address, mask in outputs(branch is partial):
                        fn.store(address, total.get(), mask)

    def _load_parameters(self, block: Int, vector: int) -> tuple[Value, Value]:
        """The scales and the zero points of one vector of a block's columns, as float32."""
        fn, kernel = self._fn, self._kernel
        scale_dtype, zero_dtype = kernel.weights.scale_dtype, kernel.weights.zero_dtype
        assert scale_dtype is not None
        address = block + vector * kernel.lanes * scale_dtype.itemsize
        scales = narrow_math.load_as_floats(fn, address, scale_dtype, kernel.unit)
        if zero_dtype is None:
            return scales, fn.splat(
                fn.ir.sitofp(self._params.zero_point.value, FLOAT), kernel.lanes
            )
        zeros = block + kernel.panel_width * scale_dtype.itemsize
        address = zeros + vector * kernel.lanes * zero_dtype.itemsize
        return scales, narrow_math.load_as_floats(fn, address, zero_dtype, kernel.unit)

    def _broadcast(self, row: Int, index: Int, offset: int, type: Value) -> Value:
        """Loads four bytes of A into every lane."""
        return self._fn.splat(self._fn.load_indexed(row, index, offset, type), self._kernel.lanes)


class _Widening(_Generator):
    """Converts each weight to float32, and multiplies as a float32 GEMM does.

    A few rows take the weights straight from registers, a whole panel wide. For more rows, a chunk
    is converted once, into a buffer on the stack. Both give the same bits.
    """

    _UNROLL = 4

    def _chunk_steps(self) -> int:
        return _CHUNK_BYTES // (4 * self._kernel.panel_width)

    def _emit_chunk(self, chunk: _Chunk) -> None:
        fn, kernel = self._fn, self._kernel
        few_rows = min(_LOWER_HEIGHTS[-1], kernel.unit.registers // (2 * kernel.panel_vectors))
        with fn.ir.if_else(self._module.rows > few_rows) as (many, few):
            with few:
                self._for_register_tiles(few_rows, lambda rows: self._emit_direct(chunk, rows))
            with many:
                buffer = self._widen_to_buffer(chunk)
                self._for_register_tiles(
                    kernel.tile_rows, lambda rows: self._emit_buffered(chunk, rows, buffer)
                )

    def _for_steps(self, chunk: _Chunk, emit: Callable[[Int, Sequence[Value]], None]) -> None:
        """Calls `emit` with each step's offset in a row of A, and its weights as float32."""
        fn, kernel, block_steps = self._fn, self._kernel, self._params.block_steps
        has_scales = kernel.weights.scale_dtype is not None
        step, block = IntVariable(fn, chunk.first), IntVariable(fn, chunk.first // block_steps)
        with fn.while_loop(lambda: step.current < chunk.end):
            first, index = step.current, block.current
            end = ((index + 1) * block_steps).min(chunk.end)
            header = chunk.panel + index * (block_steps * kernel.step_bytes + kernel.header_bytes)
            for line in range(0, kernel.header_bytes, CACHE_LINE):
                fn.prefetch(header + (line + _PREFETCH_BYTES))
            vectors = range(kernel.panel_vectors if has_scales else 0)
            parameters = [self._load_parameters(header, vector) for vector in vectors]
            skipped = (first - index * block_steps) * kernel.step_bytes
            b = IntVariable(fn, header + skipped + kernel.header_bytes)
            with fn.range(first * 4, end * 4, 4) as offset:
                for line in range(0, kernel.step_bytes, CACHE_LINE):
                    fn.prefetch(b.current + (line + _PREFETCH_BYTES))
                emit(offset, self._load_weights(b.current, parameters))
                b.assign(b.current + kernel.step_bytes)
            step.assign(end)
            block.assign(index + 1)
        self._ahead.assign(b.current + _PREFETCH_BYTES)

    def _load_weights(self, b: Int, parameters: Sequence[tuple[Value, Value]]) -> list[Value]:
        fn, kernel, weights = self._fn, self._kernel, self._kernel.weights
        if weights.bits == 4:
            values = []
            for start in range(0, kernel.step_bytes, kernel.lanes):
                pairs = fn.ir.zext(fn.load(b + start, ir.VectorType(I8, kernel.lanes)), self._words)
                low = fn.ir.and_(pairs, filled(self._words, 15))
                high = fn.ir.lshr(pairs, filled(self._words, 4))
                values += [fn.ir.sitofp(half, self._floats) for half in (low, high)]
        else:
            dtype = np.dtype(np.uint8) if weights.float_dtype is None else weights.float_dtype
            starts = range(0, kernel.step_bytes, kernel.lanes * dtype.itemsize)
            values = [narrow_math.load_as_floats(fn, b + i, dtype, kernel.unit) for i in starts]
        if not parameters:
            return values
        return [
            fn.ir.fmul(fn.ir.fsub(value, zero), scale)
            for value, (scale, zero) in zip(values, parameters, strict=True)
        ]

    def _accumulate(
        self, tile: Tile, a_rows: Sequence[Int], index: Int, offset: int, weights: Sequence[Value]
    ) -> None:
        for a_row, totals in zip(a_rows, tile, strict=True):
            x = self._broadcast(a_row, index, offset, FLOAT)
            for total, vector in zip(totals, weights, strict=True):
                total.set(self._fn.intrinsic("fmuladd", x, vector, total.get()))

    def _emit_direct(self, chunk: _Chunk, rows: Sequence[Int]) -> None:
        tile = self._new_tile(len(rows), self._kernel.panel_vectors, self._floats)
        a_rows = list(map(self._rows.of_a, rows))
        self._for_steps(chunk, lambda at, weights: self._accumulate(tile, a_rows, at, 0, weights))
        self._add_to_c(chunk, rows, tile)

    def _widen_to_buffer(self, chunk: _Chunk) -> Int:
        fn = self._fn
        buffer = fn.stack_words(_CHUNK_BYTES // WORD_BYTES)
        target = IntVariable(fn, buffer)

        def store(_: Int, weights: Sequence[Value]) -> None:
            for index, vector in enumerate(weights):
                fn.store(target.current + index * self._vector_bytes, vector)
            target.assign(target.current + len(weights) * self._vector_bytes)

        self._for_steps(chunk, store)
        return buffer

    def _emit_buffered(self, chunk: _Chunk, rows: Sequence[Int], buffer: Int) -> None:
        fn, kernel = self._fn, self._kernel
        a_rows, end = list(map(self._rows.of_a, rows)), chunk.end * 4
        width, line_bytes = kernel.tile_vectors * kernel.lanes, 4 * kernel.panel_width
        with fn.range(0, chunk.columns.min(kernel.panel_width), width) as column:
            tile = self._new_tile(len(rows), kernel.tile_vectors, self._floats)
            index, b = IntVariable(fn, chunk.first * 4), IntVariable(fn, buffer + column * 4)

            def emit_steps(count: int) -> None:
                for step in range(count):
                    starts = range(0, 4 * width, self._vector_bytes)
                    line = b.current + step * line_bytes
                    weights = [fn.load(line + start, self._floats) for start in starts]
                    self._accumulate(tile, a_rows, index.current, 4 * step, weights)
                index.assign(index.current + 4 * count)
                b.assign(b.current + count * line_bytes)

            with fn.while_loop(lambda: index.current < end - 4 * (self._UNROLL - 1)):
                self._prefetch(self._UNROLL * width * kernel.weights.bits // 8)
                emit_steps(self._UNROLL)
            with fn.while_loop(lambda: index.current < end):
                emit_steps(1)
            part = chunk._replace(c=chunk.c + column * 4, columns=chunk.columns - column)
            self._add_to_c(part, rows, tile)


class _Bytes(_Generator):
    """Sums products of integers in int32. A step takes four bytes of each row of A."""

    _TRIP_STEPS = 1

    def _chunk_steps(self) -> int:
        return _CHUNK_BYTES // self._kernel.step_bytes

    def _emit_chunk(self, chunk: _Chunk) -> None:
        kernel = self._kernel
        start = chunk.panel + chunk.first * kernel.step_bytes + kernel.header_bytes
        first_run = chunk.first // self._params.block_steps
        self._start_prefetching(start)

        def emit_tile(rows: Sequence[Int]) -> None:
            tile, b = self._start_tile(chunk, len(rows)), IntVariable(self._fn, start)
            a_rows = list(map(self._rows.of_a, rows))
            with (
                self._runs(chunk, first_run) as (first, end),
                self._fn.range(first, end, 4 * self._TRIP_STEPS) as index,
            ):
                self._prefetch(self._TRIP_STEPS * kernel.step_bytes)
                self._emit_trip(tile, a_rows, index, b.current)
                b.assign(b.current + self._TRIP_STEPS * kernel.step_bytes)
            self._emit_extra_steps(chunk, tile, a_rows)
            self._add_to_c(chunk, rows, tile)

        self._for_register_tiles(kernel.tile_rows, emit_tile)

    def _start_tile(self, chunk: _Chunk, rows: int) -> Tile:
        """A register tile of zeros, or in a panel's first chunk of the columns' offsets."""
        fn, kernel, zeros = self._fn, self._kernel, self._words(None)
        if not kernel.has_offsets:
            return self._new_tile(rows, kernel.tile_vectors, self._words)
        address = self._module.arrays[2].start + chunk.column * 4
        offsets = [
            fn.ir.select(chunk.first > 0, zeros, fn.load(address + start, self._words))
            for start in range(0, 4 * kernel.panel_width, self._vector_bytes)
        ]
        return [[Variable(fn, vector) for vector in offsets] for _ in range(rows)]

    @contextlib.contextmanager
    def _runs(self, chunk: _Chunk, first_run: Int) -> Iterator[tuple[Int, Int]]:
        """Repeats the body for each run of a chunk, with its start and end in a row of A."""
        if not self._kernel.windowed:
            yield chunk.first * 4, chunk.end * 4
            return
        fn, run_steps = self._fn, self._params.block_steps
        step, run = IntVariable(fn, chunk.first), IntVariable(fn, first_run)
        with fn.while_loop(lambda: step.current < chunk.end):
            run_start = run.current * run_steps
            origin = self._run_offsets.word(run.current) - run_start * 4
            end = (run_start + run_steps).min(chunk.end)
            yield origin + step.current * 4, origin + end * 4
            step.assign(end)
            run.assign(run.current + 1)

    def _emit_trip(self, tile: Tile, a_rows: Sequence[Int], index: Int, b: Int) -> None:
        fn, kernel = self._fn, self._kernel
        stored = ir.VectorType(I8, kernel.lanes * kernel.step_depth)
        weights = [fn.load(b + at, stored) for at in range(0, kernel.step_bytes, stored.count)]
        if kernel.step_depth == 2:
            weights = [fn.ir.sext(w, ir.VectorType(I16, stored.count)) for w in weights]
        for a_row, totals in zip(a_rows, tile, strict=True):
            x = self._broadcast(a_row, index, 0, I32)
            for total, vector in zip(totals, weights, strict=True):
                total.set(self._add_products(total.get(), x, vector))

    def _emit_extra_steps(self, chunk: _Chunk, tile: Tile, a_rows: Sequence[Int]) -> None:
        """Only `_SplitBytes` has any."""

    def _add_products(self, total: Value, x: Value, weights: Value) -> Value:
        fn, how = self._fn, self._kernel.unit.integer_dot
        if how == "vnni":
            return narrow_math.add_byte_quads(fn, total, x, weights, how)
        if how == "sdot":
            return narrow_math.add_signed_quads(fn, total, weights, x)
        return fn.ir.add(total, narrow_math.dot_int16_pairs(fn, x, weights, how))


class _SplitBytes(_Bytes):
    """Sums two steps in int16 before it widens them, as `int16_sums` has made safe."""

    _TRIP_STEPS = 2

    def _emit_extra_steps(self, chunk: _Chunk, tile: Tile, a_rows: Sequence[Int]) -> None:
        fn, kernel, skip = self._fn, self._kernel, int16_sums.EXTRA_HEADER_BYTES
        extra = RecordPointer(int16_sums.ExtraSteps, chunk.panel)
        with (
            fn.ir.if_then(chunk.first.equals(0)),
            fn.range(extra.first, extra.stop, skip + 2 * kernel.step_bytes) as at,
        ):
            step = RecordPointer(int16_sums.ExtraStep, at)
            run_offset = self._run_offsets.word(step.run) if kernel.windowed else 0
            self._emit_trip(tile, a_rows, step.offset + run_offset, at + skip)

    def _emit_trip(self, tile: Tile, a_rows: Sequence[Int], index: Int, b: Int) -> None:
        fn, kernel, how = self._fn, self._kernel, self._kernel.unit.integer_dot
        starts = range(0, kernel.step_bytes, self._vector_bytes)
        weights = [
            [fn.load(b + (step * kernel.step_bytes + start), self._words) for start in starts]
            for step in (0, 1)
        ]
        ones = filled(ir.VectorType(I16, 2 * kernel.lanes), 1)
        for a_row, totals in zip(a_rows, tile, strict=True):
            products = []
            for step, vectors in enumerate(weights):
                x = self._broadcast(a_row, index, 4 * step, I32)
                products.append([narrow_math.dot_byte_pairs(fn, x, w, how) for w in vectors])
            for total, first, second in zip(totals, *products, strict=True):
                sums = narrow_math.dot_int16_pairs(fn, fn.ir.add(first, second), ones, how)
                total.set(fn.ir.add(total.get(), sums))


class _Blocks(_Generator):
    """Sums each block of k in integers, and adds it, scaled, to a float32 total.

    A is from a `RoundBlocksKernel`. Its block sums are negated, and multiplied by the weights' zero
    point if they have just one. The integers fill the registers, so the totals are on the stack.
    """

    def __init__(self, kernel: NarrowGemmKernel) -> None:
        super().__init__(kernel)
        self._block_steps = kernel.block_size // kernel.step_depth
        self._block_bytes = kernel.header_bytes + self._block_steps * kernel.step_bytes
        self._how = kernel.unit.integer_dot
        # With int32 sums, the high halves of bytes can stay in place, as 16 times their value.
        self._high_shift = 4 if kernel.weights.bits == 4 and self._how == "vnni" else 0
        tile_bytes = kernel.tile_rows * kernel.tile_vectors * self._vector_bytes
        self._totals = self._fn.stack_words(tile_bytes // WORD_BYTES)

    def _chunk_steps(self) -> int:
        return max(1, _CHUNK_BYTES // self._block_bytes) * self._block_steps

    def _emit_chunk(self, chunk: _Chunk) -> None:
        self._start_prefetching(chunk.panel + chunk.first // self._block_steps * self._block_bytes)
        self._for_register_tiles(self._kernel.tile_rows, lambda rows: self._emit_tile(chunk, rows))

    def _total(self, row: int, vector: int) -> Int:
        return self._totals + (row * self._kernel.tile_vectors + vector) * self._vector_bytes

    def _emit_tile(self, chunk: _Chunk, rows: Sequence[Int]) -> None:
        fn, kernel = self._fn, self._kernel
        a_rows, vectors = list(map(self._rows.of_a, rows)), range(kernel.tile_vectors)
        for row in range(len(rows)):
            for vector in vectors:
                fn.store(self._total(row, vector), self._floats(None))
        record_bytes = RoundBlocksKernel(kernel.block_size).record_bytes
        with fn.range(chunk.first // self._block_steps, chunk.end // self._block_steps) as block:
            header, record = chunk.panel + block * self._block_bytes, block * record_bytes
            self._prefetch(kernel.header_bytes)
            sums = self._sum_block(a_rows, record, header + kernel.header_bytes)
            self._add_scaled(sums, a_rows, record, header)
        totals = [
            [Variable(fn, fn.load(self._total(row, vector), self._floats)) for vector in vectors]
            for row in range(len(rows))
        ]
        self._add_to_c(chunk, rows, totals)

    def _shift_of(self, vector: int) -> int:
        """The bits by which a vector's weights, and so its sums, are too large."""
        return self._high_shift * (vector % 2)

    def _sum_block(self, a_rows: Sequence[Int], record: Int, b: Int) -> Tile:
        """The integer sums of one block. A zero point that all weights share is subtracted."""
        fn, kernel = self._fn, self._kernel
        sums = self._new_tile(len(a_rows), kernel.tile_vectors, self._words)
        if kernel.weights.zero_dtype is None:
            for a_row, totals in zip(a_rows, sums, strict=True):
                offset = self._broadcast(a_row, record, kernel.block_size + 4, I32)
                for vector, total in enumerate(totals):
                    total.set(fn.ir.shl(offset, filled(self._words, self._shift_of(vector))))
        if kernel.weights.bits == 8 or self._how in ("vnni", "sdot"):
            self._emit_steps(sums, a_rows, record, b, self._block_steps)
            return sums
        steps, pairs = (
            min(self._block_steps, _MAX_INT16_STEPS),
            ir.VectorType(I16, 2 * kernel.lanes),
        )

        def emit_part(first: Int) -> None:
            partial = self._new_tile(len(a_rows), kernel.tile_vectors, pairs)
            start = b + first * kernel.step_bytes
            self._emit_steps(partial, a_rows, record + first * 4, start, steps)
            for totals, parts in zip(sums, partial, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    wide = narrow_math.dot_int16_pairs(fn, part.get(), filled(pairs, 1), self._how)
                    total.set(fn.ir.add(total.get(), wide))

        if steps == self._block_steps:
            emit_part(Int(fn, I64(0)))
        else:
            with fn.range(0, self._block_steps, steps) as first:
                emit_part(first)
        return sums

    def _emit_steps(
        self, tile: Tile, a_rows: Sequence[Int], a_offset: Int, start: Int, steps: int
    ) -> None:
        """Adds the products of some steps to `tile`, whose lanes are int16 or int32."""
        fn, step_bytes = self._fn, self._kernel.step_bytes
        unroll = 1 if len(a_rows) > 2 else 4  # A taller tile would run out of registers.
        b = IntVariable(fn, start)
        with fn.range(a_offset, a_offset + 4 * steps, 4 * unroll) as index:
            self._prefetch(unroll * step_bytes)
            for step in range(unroll):
                weights = self._load_weights(b.current + step * step_bytes)
                for a_row, totals in zip(a_rows, tile, strict=True):
                    x = self._broadcast(a_row, index, 4 * step, I32)
                    for total, vector in zip(totals, weights, strict=True):
                        total.set(self._add_products(total.get(), vector, x))
            b.assign(b.current + unroll * step_bytes)

    def _load_weights(self, b: Int) -> list[Value]:
        fn, kernel, words = self._fn, self._kernel, self._words
        loaded = [fn.load(b + i, words) for i in range(0, kernel.step_bytes, self._vector_bytes)]
        if kernel.weights.bits == 8:
            return loaded
        weights = []
        for pairs in loaded:
            high = fn.ir.lshr(pairs, filled(words, 4 - self._high_shift))
            weights.append(fn.ir.and_(pairs, filled(words, 0x0F0F0F0F)))
            weights.append(fn.ir.and_(high, filled(words, 0x0F0F0F0F << self._high_shift)))
        return weights

    def _add_products(self, total: Value, weights: Value, x: Value) -> Value:
        fn = self._fn
        if self._how == "sdot" and self._kernel.weights.bits == 4:  # Such codes are int8 too.
            return narrow_math.add_signed_quads(fn, total, weights, x)
        if total.type == self._words:
            return narrow_math.add_byte_quads(fn, total, weights, x, self._how)
        return fn.ir.add(total, narrow_math.dot_byte_pairs(fn, weights, x, self._how))

    def _add_scaled(self, sums: Tile, a_rows: Sequence[Int], record: Int, header: Int) -> None:
        """Adds one block's sums, times both scales, to the totals."""
        fn, kernel, floats = self._fn, self._kernel, self._floats
        for vector in range(kernel.tile_vectors):
            scales, zeros = self._load_parameters(header, vector)
            excess = filled(floats, 2.0 ** self._shift_of(vector))
            scales, zeros = fn.ir.fdiv(scales, excess), fn.ir.fmul(zeros, excess)
            for row, a_row in enumerate(a_rows):
                value = fn.ir.sitofp(sums[row][vector].get(), floats)
                if kernel.weights.zero_dtype is not None:
                    negated = self._broadcast(a_row, record, kernel.block_size + 4, I32)
                    value = fn.intrinsic("fmuladd", zeros, fn.ir.sitofp(negated, floats), value)
                value = fn.ir.fmul(value, self._broadcast(a_row, record, kernel.block_size, FLOAT))
                total = self._total(row, vector)
                fn.store(total, fn.intrinsic("fmuladd", value, scales, fn.load(total, floats)))
