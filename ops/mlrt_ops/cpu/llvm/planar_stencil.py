"""Generates the stencil microkernel for float32 images whose lines are contiguous (NCHW).

Each row is one line of one channel of the result, and SIMD lanes run along it. A vector that
reaches past an end of its line is masked. Taps are taken in the same order as by `stencil`.
"""

from __future__ import annotations

import math

from llvmlite import ir

from mlrt_ops.core.dtypes import F32
from mlrt_ops.cpu.encoding import StencilRun, size_in_bytes
from mlrt_ops.cpu.llvm.builder import Int, IntVariable, RecordPointer, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.llvm.stencil import Window, accumulate, is_within
from mlrt_ops.cpu.microkernels import StencilKernel


def generate(kernel: StencilKernel) -> ir.Module:
    return _Generator(kernel).generate()


class _Generator:
    """Emits the loops of one planar `StencilKernel`, whose window has one run for each line."""

    def __init__(self, kernel: StencilKernel) -> None:
        self._module = module = MicrokernelModule(2 + (kernel.mode == "depthwise"))
        self._fn, self._kernel, self._window = module.fn, kernel, Window(module.params)
        identity = ir.FloatType()(-math.inf if kernel.mode == "max" else 0.0)
        self._identity = self._fn.splat(identity, kernel.lanes)
        self._loaded = kernel.lanes * kernel.stride  # The pixels that one tap's lanes span.

    def generate(self) -> ir.Module:
        fn, module, kernel = self._fn, self._module, self._kernel
        _, height, width = self._window.axes
        line = IntVariable(fn, module.first_row % height.windows)
        with fn.range(0, module.rows) as row:
            y, next_line = line.current * height.stride - height.before, line.current + 1
            line.assign(fn.select(next_line < height.windows, next_line, 0))
            with fn.range(0, module.columns, kernel.lanes) as column:
                x, total = column * kernel.stride - width.before, Variable(fn, self._identity)
                end_x = x + self._window.params.span + (self._loaded - 1)
                with fn.ir.if_else(fn.ir.or_(x < 0, end_x > width.size)) as (border, interior):
                    for branch in (border, interior):
                        with branch:
                            self._emit_window(row, y, x, total, masked=branch is border)
                target = module.arrays[-1].row(row) + column * F32.itemsize
                left = module.columns - column
                with fn.ir.if_else(left < kernel.lanes) as (partial, full):
                    with partial:
                        fn.store(target, total.get(), fn.mask_below(left, kernel.lanes))
                    with full:
                        fn.store(target, total.get())
        return module.finish()

    def _emit_window(self, row: Int, y: Int, x: Int, total: Variable, masked: bool) -> None:
        """Accumulates the windows of one vector, of which the first has its corner at `y`, `x`."""
        fn, kernel, window = self._fn, self._kernel, self._window
        (image, weights, *_), height = self._module.arrays, window.axes[1]
        distances = [tap * kernel.dilation for tap in range(kernel.taps)]
        masks = [self._mask(x + distance) if masked else None for distance in distances]
        corner = image.row(row) + y * height.byte_stride + x * F32.itemsize
        cursor, tap_stride = IntVariable(fn, weights.row(row)), window.params.tap_stride
        with fn.range(window.first_run, window.end_run, size_in_bytes(StencilRun)) as address:
            run = RecordPointer(StencilRun, address)
            with fn.ir.if_then(is_within(y + run.y, height), likely=True):
                start, factor = corner + run.offset, None
                for tap, (distance, mask) in enumerate(zip(distances, masks, strict=True)):
                    if kernel.mode == "depthwise":
                        weight = fn.load(cursor.current + tap_stride * tap, ir.FloatType())
                        factor = fn.splat(weight, kernel.lanes)
                    value = self._load(start + distance * F32.itemsize, mask)
                    total.set(accumulate(fn, kernel.mode, total.get(), value, factor))
            cursor.assign(cursor.current + tap_stride * kernel.taps)

    def _mask(self, x: Int) -> Value:
        """Which of the pixels from `x` on are in the line."""
        fn, count = self._fn, self._loaded
        # These are clamped so that they fit 32 bits.
        first, end = (x * -1).min(count), (self._window.axes[-1].size - x).min(count)
        first, end = (fn.select(bound < 0, 0, bound) for bound in (first, end))
        return fn.ir.and_(fn.ir.not_(fn.mask_below(first, count)), fn.mask_below(end, count))

    def _load(self, address: Int, mask: Value) -> Value:
        """One tap of each lane's window."""
        fn, lanes = self._fn, range(0, self._loaded, self._kernel.stride)
        value = fn.load(address, ir.VectorType(ir.FloatType(), self._loaded), mask)
        if mask is not None and self._kernel.mode == "max":
            value = fn.ir.select(mask, value, fn.shuffle(self._identity, [0] * self._loaded))
        return fn.shuffle(value, lanes)
