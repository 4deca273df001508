"""The routine behind matrix products, convolution, pooling and reductions across rows.

Its arrays are A, B and the result. A few rows of the result, as wide as a *panel* of B, stay in
registers while the terms go by in index order. The terms of a row of A lie in *runs*, at offsets
that are the same for every row, and the runs come in blocks whose part of a panel stays in cache.

Its words are the three sizes and then the three strides of a further walk over the rows of A,
innermost first; A's step for a column and for a term; B's step for a term; and the number of
blocks. Each block has its number of runs and of terms, and then each run's offset and length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from llvmlite import ir

from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import I32, I64, VOID, Counter, Index, Int, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import Frame
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, Product

_BLOCKS = 9  # The word that counts them.


class _Writer:
    def __init__(self, routine: Product) -> None:
        self._frame = frame = Frame(3)
        self._code, self._routine, self._kind = frame.code, routine, routine.combining
        self._scalar = primitives.element(routine.dtype)
        self._vector = ir.VectorType(self._scalar, routine.lanes)
        self._itemsize = routine.dtype.itemsize
        self._panel = routine.width
        self._parts = [at * routine.lanes * self._itemsize for at in range(routine.vectors)]
        self._multiplies = self._kind in ("matrix", "pairs")
        self._weighted = self._kind not in ("sum", "max", "min")
        dense = self._multiplies or self._kind == "dots"
        self._a_step: Index = 4 if dense else frame.own.word(7)
        self._b_step: Index = frame.own.word(8) if routine.strided else self._panel * 4
        # Unrolled, pairs would need more registers than there are.
        self._unroll, self._fetches = (1, 1) if self._kind == "pairs" else (4, 2)
        self._ahead = Counter(self._code, 0)  # What to fetch next, of the panel after this.

    def write(self) -> ir.Module:
        frame, code = self._frame, self._code
        table, (_, b, c), across = self._row_table(), frame.starts, frame.column_strides[1]
        block, done = Counter(code, frame.own + 8 * (_BLOCKS + 1)), Counter(code, 0)
        strips = (frame.rows + (self._routine.height - 1)) // self._routine.height
        # Each strip fetches its share of the next panel, so that the first never waits for it.
        self._pace = Int(code, I64(self._panel * 4 * self._unroll // self._fetches)) // strips
        self._pace = self._pace.min(64) + 1
        # Where columns keep apart there is little to read twice, so A is read as it lies.
        band = frame.rows if self._multiplies or self._kind == "dots" else self._routine.height
        with code.range(0, frame.own.word(_BLOCKS)):
            runs, terms, first = block.now + 16, block.now.word(1), b + done.now * self._b_step
            end = runs + block.now.word(0) * 16
            with (
                code.range(0, frame.rows, band) as top,
                code.range(0, frame.columns, self._panel) as column,
            ):
                self._band = top, (top + band).min(frame.rows)
                panel, last = first + column * across, frame.columns < column + (self._panel + 1)
                following = first + terms * self._b_step
                self._ahead.assign(code.choose(last, following, panel + across * self._panel))
                shift = column * frame.own.word(6)
                width = (frame.columns - column).min(self._panel)
                target = c + column * self._itemsize
                self._strips(table, shift, (runs, end), panel, target, width, done.now > 0)
            block.assign(end)
            done.assign(done.now + terms)
        return frame.finish()

    def _row_table(self) -> Int:
        """The address of each row of A."""
        frame, code = self._frame, self._code
        table = code.address_of(code.stack(ir.ArrayType(I64, MAX_TILE_ROWS)))
        sizes, steps = ([frame.own.word(at + axis) for axis in range(3)] for at in (0, 3))
        start, stride = frame.starts[0], frame.row_strides[0]
        with code.ir.if_else(sizes[0].equals(1)) as (even, uneven):
            with even, code.range(0, frame.rows) as row:
                code.store(table + row * 8, (start + row * stride).value)
            with uneven:
                filled = Counter(code, 0)
                with code.forever() as after:
                    line, x = (frame.row + filled.now) // sizes[0], frame.row + filled.now
                    x = x - line * sizes[0]
                    base = start + line % sizes[1] * steps[1]
                    base = base + line // sizes[1] % sizes[2] * steps[2] + x * steps[0]
                    first, count = filled.now, (sizes[0] - x).min(frame.rows - filled.now)
                    with code.range(0, count) as at:
                        code.store(table + (first + at) * 8, (base + at * steps[0]).value)
                    filled.assign(first + count)
                    code.leave_if(filled.now.equals(frame.rows), after)
        return table

    def _strips(
        self,
        table: Int,
        shift: Int,
        runs: tuple[Int, Int],
        panel: Int,
        target: Int,
        width: Int,
        resumes: Value,
    ) -> None:
        frame, code, tallest = self._frame, self._code, self._routine.height
        heights = [*(h for h in (1, 2, 4) if h < tallest and (self._multiplies or h < 2)), tallest]
        with code.range(*self._band, tallest) as top:
            left = (frame.rows - top).min(tallest)
            for lower, height in zip([0, *heights], heights, strict=False):
                with code.ir.if_then(code.ir.and_(left > lower, left < height + 1)):
                    # Rows past the last repeat it, which spares a variant for every height.
                    rows = [
                        top + (at if at <= lower else (left - 1).min(at)) for at in range(height)
                    ]
                    starts = [table.word(row) + shift for row in rows]
                    self._strip(starts, runs, panel, rows, target, width, resumes)

    def _strip(
        self,
        starts: Sequence[Int],
        runs: tuple[Int, Int],
        panel: Int,
        rows: Sequence[Int],
        target: Int,
        width: Int,
        resumes: Value,
    ) -> None:
        code, lanes = self._code, self._routine.lanes

        def results(masked: bool) -> Iterator[tuple[Variable, Int, Value]]:
            masks = [
                code.first_lanes(width - at * lanes, lanes) if masked else None
                for at in range(len(self._parts))
            ]
            totals = iter(sums)
            for row in rows:
                start = target + row * self._frame.row_strides[2]
                for skip, mask in zip(self._parts, masks, strict=True):
                    yield next(totals), start + skip, mask

        neutral = code.splat(
            self._scalar({"max": -math.inf, "min": math.inf}.get(self._kind, 0.0)), lanes
        )
        sums = [Variable(code, neutral) for _ in starts for _ in self._parts]
        blockwise = self._routine.blockwise
        if self._kind != "dots" and not blockwise:
            with code.ir.if_then(resumes):
                for total, address, mask in results(masked=True):
                    total.set(code.load(address, self._vector, mask))
        weights = Counter(code, panel)
        with code.range(*runs, 16) as run:
            (self._dots if self._kind == "dots" else self._run)(starts, run, weights, sums)
        if blockwise:
            with code.ir.if_then(resumes):  # A dot's result is one lane wide.
                for total, address, mask in results(masked=True):
                    total.set(code.ir.fadd(total.get(), code.load(address, self._vector, mask)))
        if self._kind == "dots":
            for total, address, _ in results(masked=False):
                code.store(address, code.across_lanes(total.get(), code.ir.fadd))
            return
        with code.ir.if_else(width.equals(self._panel)) as (whole, partial):
            for branch in (whole, partial):  # Masked stores are slow.
                with branch:
                    for total, address, mask in results(masked=branch is partial):
                        code.store(address, total.get(), mask)

    def _run(self, starts: Sequence[Int], run: Int, b: Counter, sums: Sequence[Variable]) -> None:
        code, step = self._code, self._a_step
        at, length = Counter(code, run.word(0)), run.word(1)

        def take(count: int) -> None:
            offset, weights = at.now, b.now
            for term in range(count):
                row = [
                    code.load(weights + skip, self._vector) if self._weighted else None
                    for skip in self._parts
                ]
                weights, totals = weights + self._b_step, iter(sums)
                for start in starts:
                    for x, weight in zip(self._terms(start, offset, term), row, strict=True):
                        total = next(totals)
                        total.set(self._combined(x, weight, total.get()))
            at.assign(offset + step * count)
            b.assign(weights)

        if not self._multiplies:
            with code.range(0, length):
                take(1)
            return
        end = at.now + length * 4
        with code.repeat(lambda: at.now < end - 4 * (self._unroll - 1)):
            for _ in range(0 if self._routine.strided else self._fetches):
                address = code.pointer(self._ahead.now, self._scalar)
                code.call("llvm.prefetch.p0", VOID, address, I32(0), I32(2), I32(1))
                self._ahead.assign(self._ahead.now + self._pace)
            take(self._unroll)
        if self._unroll > 1:
            with code.repeat(lambda: at.now < end):
                take(1)

    def _terms(self, start: Int, offset: Int, term: int) -> list[Value]:
        """What one row of A gives each of its vectors."""
        code = self._code
        if not self._multiplies:
            return [code.load_at(start, offset, skip, self._vector) for skip in self._parts]
        x = code.load_at(start, offset, 4 * term, self._scalar)
        return [code.splat(x, self._routine.lanes)] * len(self._parts)

    def _combined(self, x: Value, weights: Value, total: Value) -> Value:
        code, builder, kind = self._code, self._code.ir, self._kind
        if kind == "pairs":
            return self._add_pairs(x, weights, total)
        if self._weighted:
            return code.intrinsic("fmuladd", x, weights, total)
        if kind == "sum":
            return builder.fadd(total, x)
        wins = builder.fcmp_ordered(">" if kind == "max" else "<", x, total)
        return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", x, x)), x, total)

    def _add_pairs(self, x: Value, weights: Value, total: Value) -> Value:
        """As `fmuladd`, where each lane holds two int16, and the total's one int32."""
        code, count = self._code, 2 * self._routine.lanes
        short, wide = (ir.VectorType(ir.IntType(bits), count) for bits in (16, 32))
        terms = code.ir.mul(*(code.ir.sext(code.ir.bitcast(v, short), wide) for v in (x, weights)))
        sums = code.ir.add(*(code.shuffle(terms, range(at, count, 2)) for at in (0, 1)))
        sums = code.ir.add(code.ir.bitcast(total, sums.type), sums)
        # Else LLVM adds the terms up in another order, and runs out of registers.
        return code.intrinsic("arithmetic.fence", code.ir.bitcast(sums, total.type))

    def _dots(self, starts: Sequence[Int], run: Int, b: Counter, sums: Sequence[Variable]) -> None:
        code, lanes = self._code, self._routine.lanes
        offset, length = run.word(0), run.word(1)

        def take(term: Int, mask: Value) -> None:
            weights = code.load(b.now + term * 4, self._vector, mask)
            for total, start in zip(sums, starts, strict=True):
                x = code.load(start + (offset + term * 4), self._vector, mask)
                total.set(code.intrinsic("fmuladd", x, weights, total.get()))

        whole = length - length % lanes
        with code.range(0, whole, lanes) as term:
            take(term, None)
        with code.ir.if_then(whole < length):
            take(whole, code.first_lanes(length - whole, lanes))
        b.assign(b.now + length * 4)


def product(routine: Product) -> ir.Module:
    return _Writer(routine).write()
