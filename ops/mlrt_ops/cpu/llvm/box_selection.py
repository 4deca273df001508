"""Generates the microkernel of non-maximum suppression.

The candidates go into a binary heap, each as one word that sorts by score, then class, then box.
They are popped until enough have been selected, so most are never put in order. A row of the output
holds the selected positions, then their boxes' addresses, then their classes, and then the heap.
"""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.cpu.encoding import WORD_BYTES, BoxSelectionParams
from mlrt_ops.cpu.llvm.builder import I8, I32, I64, Int, IntVariable, RecordPointer, Value
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import BoxSelectionKernel

_FLOAT = ir.FloatType()
_FLOAT_BYTES = 4
_LOW_BITS = 2**31 - 1  # Of a key. They count down, so that the earliest candidate is the greatest.


def generate(kernel: BoxSelectionKernel) -> ir.Module:
    """Returns the LLVM module of the microkernel that selects detection boxes."""
    return _Generator(kernel).generate()


class _Generator:
    """Emits the selection for each row in turn."""

    def __init__(self, kernel: BoxSelectionKernel) -> None:
        self._dtype, self._module = kernel.dtype, MicrokernelModule(3)
        self._fn = self._module.fn
        self._params = RecordPointer(BoxSelectionParams, self._module.params).load_all()

    def generate(self) -> ir.Module:
        fn, params = self._fn, self._params
        with fn.range(0, self._module.rows) as row:
            boxes, scores, output = (array.row(row) for array in self._module.arrays)
            heap = output + params.selected * (3 * WORD_BYTES)
            size = self._collect(scores, heap)
            parents = size.current // 2
            with fn.range(0, parents) as step:
                self._sift_down(heap, parents - step - 1, size.current)
            with fn.range(self._select(boxes, heap, size, output), params.selected) as missing:
                output.set_word(missing, -1)
        return self._module.finish()

    def _as_float(self, bits: Int) -> Value:
        return self._fn.ir.bitcast(self._fn.ir.trunc(bits.value, I32), _FLOAT)

    def _load_score(self, address: Int) -> Value:
        fn = self._fn
        if self._dtype.kind == "f":
            return fn.load(address, _FLOAT)
        convert = fn.ir.uitofp if self._dtype.kind == "u" else fn.ir.sitofp
        return convert(fn.load(address, I8), _FLOAT)

    def _collect(self, scores: Int, heap: Int) -> IntVariable:
        """Writes the key of each score that is high enough. Returns how many there are."""
        fn, params, itemsize = self._fn, self._params, self._dtype.itemsize
        size, min_score = IntVariable(fn, 0), self._as_float(params.min_score)
        with fn.range(0, params.boxes) as box, fn.range(0, params.classes) as label:
            score = self._load_score(scores + (box * params.classes + label) * itemsize)
            with fn.ir.if_then(fn.ir.fcmp_ordered(">=", score, min_score), likely=False):
                bits = Int(fn, fn.ir.sext(fn.ir.bitcast(score, I32), I64))
                magnitude = bits & _LOW_BITS
                rank = fn.select(bits < 0, magnitude * -1, magnitude)  # Both zeros give 0.
                heap.set_word(size.current, rank * 2**32 + _LOW_BITS - (label * params.boxes + box))
                size.assign(size.current + 1)
        return size

    def _sift_down(self, heap: Int, start: Int, size: Int) -> None:
        """Moves the key at `start` down, until it is greater than its children."""
        fn = self._fn
        key, hole = heap.word(start), IntVariable(fn, start)
        with fn.endless_loop() as after:
            left = hole.current * 2 + 1
            fn.break_if(left > size - 1, after)
            right = (left + 1).min(size - 1)
            child = fn.select(heap.word(right) > heap.word(left), right, left)
            fn.break_if(heap.word(child) < key, after)
            heap.set_word(hole.current, heap.word(child))
            hole.assign(child)
        heap.set_word(hole.current, key)

    def _select(self, boxes: Int, heap: Int, size: IntVariable, output: Int) -> Int:
        """Pops candidates, and keeps those that no earlier one rules out. Returns their number."""
        fn, params = self._fn, self._params
        addresses, labels = (output + params.selected * (n * WORD_BYTES) for n in (1, 2))
        found = IntVariable(fn, 0)
        with fn.while_loop(lambda: fn.ir.and_(size.current > 0, found.current < params.selected)):
            candidate = Int(fn, I64(_LOW_BITS)) - (heap.word(0) & _LOW_BITS)
            size.assign(size.current - 1)
            heap.set_word(0, heap.word(size.current))
            self._sift_down(heap, Int(fn, I64(0)), size.current)
            label, box = candidate // params.boxes, candidate % params.boxes
            address = boxes + box * (4 * _FLOAT_BYTES)
            # It drops to 0 once the class is full, or one of its boxes suppresses this one.
            room, earlier = IntVariable(fn, params.per_class), IntVariable(fn, 0)
            with fn.while_loop(
                lambda: fn.ir.and_(earlier.current < found.current, room.current > 0)
            ):
                with fn.ir.if_then(labels.word(earlier.current).equals(label)):
                    overlaps = self._overlaps(addresses.word(earlier.current), address)
                    room.assign(fn.select(overlaps, 0, room.current - 1))
                earlier.assign(earlier.current + 1)
            with fn.ir.if_then(room.current > 0):
                output.set_word(found.current, box * params.classes + label)
                addresses.set_word(found.current, address)
                labels.set_word(found.current, label)
                found.assign(found.current + 1)
        return found.current

    def _overlaps(self, first: Int, second: Int) -> Value:
        """Whether two boxes' intersection over union is too high. It rounds as NumPy does."""
        fn, build = self._fn, self._fn.ir
        pair = ir.VectorType(_FLOAT, 2)
        (a_low, a_high), (b_low, b_high) = (
            [fn.load(box + offset * _FLOAT_BYTES, pair) for offset in (0, 2)]
            for box in (first, second)
        )

        def extreme(comparison: str, x: Value, y: Value) -> Value:
            return build.select(build.fcmp_ordered(comparison, x, y), x, y)

        def area(sides: Value) -> Value:
            return fn.reduce_lanes(sides, build.fmul)

        sides = build.fsub(extreme("<", a_high, b_high), extreme(">", a_low, b_low))
        intersection = area(extreme(">", sides, pair(None)))
        total = build.fadd(area(build.fsub(a_high, a_low)), area(build.fsub(b_high, b_low)))
        ratio = build.fdiv(intersection, build.fsub(total, intersection))
        return build.fcmp_ordered(">", ratio, self._as_float(self._params.max_overlap))
