"""Generates the stencil microkernel, for depthwise convolution and pooling.

SIMD lanes run along the channels. A *block* of adjacent pixels of the result stays in registers
while the window goes by, so neighbouring windows share their loads. The loops, from the outside in:

    for each line of the result that the tile touches
      for each block of the line
        for each vector of channels
          for each run of the window         skipped if its line is outside the image

A block that reaches past an end of its line reads the padding from a vector on the stack.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from mlrt_ops.core.dtypes import F32, F64, I32
from mlrt_ops.cpu.encoding import StencilAxis, StencilParams, StencilRun, size_in_bytes
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import (
    FunctionBuilder,
    Int,
    IntVariable,
    RecordPointer,
    Value,
    Variable,
    raw,
)
from mlrt_ops.cpu.llvm.epilogue import Epilogue
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import StencilKernel, StencilMode

_PREFETCH_BLOCKS = 3  # How far ahead along a line the image is prefetched.
_MAX_PREFETCH_STRIDE = 2


class _Corner(NamedTuple):
    """The first tap of a block's first window, which may be outside the image."""

    address: Int
    z: Int
    y: Int
    x: Int


class Window:
    """A stencil's parameters, loaded from `address`."""

    def __init__(self, address: Int) -> None:
        record = RecordPointer(StencilParams, address)
        self.params, self.axes = record.load_all(), []
        for _ in "zyx":
            record = RecordPointer(StencilAxis, record.end)
            self.axes.append(record.load_all())
        self.first_run = record.end
        self.end_run = record.end + self.params.runs * size_in_bytes(StencilRun)


def generate(kernel: StencilKernel) -> ir.Module:
    return _Generator(kernel).generate()


class _Generator:
    """Emits the loops of one `StencilKernel`, as the module's docstring lays them out."""

    def __init__(self, kernel: StencilKernel) -> None:
        self._has_weights = kernel.mode == "depthwise"
        arrays = 2 + self._has_weights + Epilogue.ARRAYS * kernel.has_epilogue
        self._module = module = MicrokernelModule(arrays)
        self._fn, self._kernel = module.fn, kernel
        self._epilogue = Epilogue(module) if kernel.has_epilogue else None
        self._window = Window((self._epilogue or module).params)
        self._params, self._axes = self._window.params, self._window.axes
        self._dtype = F64 if kernel.source == F64 else F32  # Of the accumulators.
        identity = primitives.element_type(self._dtype)(-math.inf if kernel.mode == "max" else 0.0)
        self._identity = self._fn.splat(identity, kernel.lanes)
        self._zero_point = self._splat_zero_point(I32)
        self._padding = self._emit_padding()

    def _splat_zero_point(self, dtype: np.dtype[np.generic]) -> Value:
        fn, type = self._fn, ir.IntType(8 * min(4, dtype.itemsize))
        return fn.splat(fn.ir.trunc(self._params.zero_point.value, type), self._kernel.lanes)

    def _emit_padding(self) -> Int:
        """Puts a vector of the image's padding on the stack, and returns its address."""
        fn, source = self._fn, self._kernel.source
        if source.kind == "f":
            vector = self._identity
        elif self._kernel.mode == "max":
            lowest = primitives.element_type(source)(np.iinfo(source.name).min)
            vector = fn.splat(lowest, self._kernel.lanes)
        else:
            vector = self._splat_zero_point(source)
        address = fn.address_of(fn.stack(vector.type))
        fn.store(address, vector)
        return address

    def generate(self) -> ir.Module:
        fn, module, width = self._fn, self._module, self._axes[-1].windows
        done = IntVariable(fn, 0)
        with fn.while_loop(lambda: done.current < module.rows):
            first = done.current
            end = first + (width - (module.first_row + first) % width).min(module.rows - first)
            corner = self._locate(module.first_row + first)
            with fn.range(first, end, self._kernel.pixels) as row:
                advance = (row - first) * self._kernel.stride
                address = corner.address + advance * self._axes[-1].byte_stride
                self._emit_block(corner._replace(address=address, x=corner.x + advance), row, end)
            done.assign(end)
        return module.finish()

    def _locate(self, pixel: Int) -> _Corner:
        """The corner of the window of the result's pixel with this number."""
        address, positions = self._module.arrays[0].start, []
        for axis in reversed(self._axes):
            positions.append(pixel % axis.windows * axis.stride - axis.before)
            address, pixel = address + positions[-1] * axis.byte_stride, pixel // axis.windows
        return _Corner(address + pixel * self._params.image_stride, *reversed(positions))

    def _emit_block(self, corner: _Corner, first_row: Int, end_row: Int) -> None:
        """Emits all the channels of one block."""
        fn, kernel, columns = self._fn, self._kernel, self._module.columns
        rows = [(first_row + pixel).min(end_row - 1) for pixel in range(kernel.pixels)]
        targets = [self._module.arrays[-1].row(row) for row in rows]
        end_x = corner.x + self._params.span + (kernel.pixels - 1) * kernel.stride
        crosses_border = fn.ir.or_(corner.x < 0, end_x > self._axes[-1].size)
        with fn.range(0, columns, kernel.lanes) as start:
            column = start.min(columns - kernel.lanes)  # The last vector overlaps the one before.
            if kernel.stride <= _MAX_PREFETCH_STRIDE:
                self._emit_prefetches(corner, column)
            totals = [Variable(fn, self._identity) for _ in rows]
            with fn.ir.if_else(crosses_border) as (border, interior):
                for branch in (border, interior):
                    with branch:
                        self._emit_window(corner, column, totals, checks_x=branch is border)
            if self._epilogue is not None:
                self._epilogue.emit([[total] for total in totals], rows, column)
            # Backwards, so that the line's last pixel overwrites those past it.
            for target, total in zip(reversed(targets), reversed(totals), strict=True):
                value = total.get()
                if kernel.result.kind != "f":
                    value = primitives.convert(fn, value, self._dtype, kernel.result)
                fn.store(target + column * kernel.result.itemsize, value)

    def _emit_prefetches(self, corner: _Corner, column: Int) -> None:
        """Prefetches, for a later block, the lines that no earlier line of the result has read."""
        fn, kernel, (_, height, width) = self._fn, self._kernel, self._axes
        pixels = kernel.pixels * kernel.stride
        last_run = RecordPointer(StencilRun, self._window.end_run - size_in_bytes(StencilRun))
        start = corner.address + last_run.offset + column * kernel.source.itemsize
        start = start + width.byte_stride * (_PREFETCH_BLOCKS * pixels)
        with fn.range(0, height.stride.min(_MAX_PREFETCH_STRIDE)) as line:
            address = start - line * height.byte_stride
            for _ in range(pixels):
                fn.prefetch(address)
                address = address + width.byte_stride

    def _emit_window(
        self, corner: _Corner, column: Int, totals: Sequence[Variable], checks_x: bool
    ) -> None:
        """Accumulates every run of the window, for one vector of channels."""
        fn, kernel, (depth, height, _) = self._fn, self._kernel, self._axes
        origin = corner.address + column * kernel.source.itemsize
        weights = IntVariable(fn, self._module.arrays[1].start + column * F32.itemsize)
        first_run, end_run = self._window.first_run, self._window.end_run
        with fn.range(first_run, end_run, size_in_bytes(StencilRun)) as address:
            run = RecordPointer(StencilRun, address)
            inside = is_within(corner.z + run.z, depth), is_within(corner.y + run.y, height)
            with fn.ir.if_then(fn.ir.and_(*inside), likely=True):
                x = corner.x + run.x if checks_x else None
                self._emit_run(origin + run.offset, x, weights.current, totals)
            weights.assign(weights.current + self._params.tap_stride * kernel.taps)

    def _emit_run(
        self, start: Int, x: Int | None, weights: Int, totals: Sequence[Variable]
    ) -> None:
        """Accumulates one run. `x` is its first tap's position, unless the block is interior."""
        fn, kernel, width = self._fn, self._kernel, self._axes[-1]
        factors = [
            fn.load(weights + self._params.tap_stride * tap, self._identity.type)
            for tap in range(kernel.taps * self._has_weights)
        ]
        uses: dict[int, list[tuple[Variable, int]]] = {}  # By the distance from `start`, in pixels.
        for pixel, total in enumerate(totals):
            for tap in range(kernel.taps):
                distance = pixel * kernel.stride + tap * kernel.dilation
                uses.setdefault(distance, []).append((total, tap))
        cursor, previous = start, 0
        for distance in sorted(uses):
            address = cursor = cursor + width.byte_stride * (distance - previous)
            if x is not None:
                address = fn.select(is_within(x + distance, width), address, self._padding)
            value, previous = self._load(address), distance
            for total, tap in uses[distance]:
                factor = factors[tap] if factors else None
                total.set(accumulate(fn, kernel.mode, total.get(), value, factor))

    def _load(self, address: Int) -> Value:
        fn, source = self._fn, self._kernel.source
        value = primitives.load(fn, address, source, self._kernel.lanes)
        if source.kind == "f":
            return value
        value = primitives.convert(fn, value, source, I32)
        if self._has_weights:
            value = fn.ir.sub(value, self._zero_point)
        return primitives.convert(fn, value, I32, F32)


def accumulate(
    fn: FunctionBuilder, mode: StencilMode, total: Value, x: Value, factor: Value
) -> Value:
    """Returns `total` after one more tap."""
    if mode == "depthwise":
        return fn.intrinsic("fmuladd", x, factor, total)
    if mode == "sum":
        return fn.ir.fadd(total, x)
    # The first choice is one instruction, and keeps a total that is NaN.
    larger = fn.ir.select(fn.ir.fcmp_ordered(">", x, total), x, total)
    return fn.ir.select(fn.ir.fcmp_unordered("!=", x, x), x, larger)


def is_within(position: Int, axis: StencilAxis) -> Value:
    """Whether the image has this position. As unsigned, a negative one is too large."""
    return position.fn.ir.icmp_unsigned("<", position.value, raw(axis.size))
