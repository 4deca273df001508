"""Generates the two transforms of Winograd's F(2x2, 3x3) convolution. See `cpu.winograd`.

Each row is one tile, and SIMD lanes run along the channels.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from mlrt_ops.core.dtypes import F32
from mlrt_ops.cpu.encoding import WinogradParams
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import (
    FunctionBuilder,
    Int,
    IntVariable,
    RecordPointer,
    Value,
    Variable,
)
from mlrt_ops.cpu.llvm.epilogue import Epilogue
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import WinogradKernel


def generate(kernel: WinogradKernel) -> ir.Module:
    module = MicrokernelModule(2 + Epilogue.ARRAYS * kernel.has_epilogue)
    (_emit_input if kernel.transform == "input" else _emit_output)(module, kernel)
    return module.finish()


@contextlib.contextmanager
def _each_tile(module: MicrokernelModule, params: WinogradParams) -> Iterator[Sequence[Int]]:
    """Loops over the rows. Yields each one's index, its image, and its first pixel's y and x."""
    fn = module.fn
    done = IntVariable(fn, 0)
    with fn.while_loop(lambda: done.current < module.rows):
        first, tile = done.current, module.first_row + done.current
        line, left = tile // params.tile_columns, tile % params.tile_columns
        image, y = line // params.tile_rows, line % params.tile_rows * 2
        end = (first + params.tile_columns - left).min(module.rows)
        with fn.range(first, end) as row:
            yield row, image, y, (left + row - first) * 2
        done.assign(end)


@contextlib.contextmanager
def _each_vector(module: MicrokernelModule, lanes: int) -> Iterator[Int]:
    """Loops over the channels, and yields a vector's first. The last overlaps the one before."""
    with module.fn.range(0, module.columns, lanes) as column:
        yield column.min(module.columns - lanes)


def _along_both_axes(transform: Callable[..., list[Value]], square: Sequence[Value]) -> list[Value]:
    """Applies a one-dimensional transform to the rows and then the columns of a 4x4 square."""
    rows = [transform(*square[start : start + 4]) for start in range(0, 16, 4)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _positions(start: Int, params: WinogradParams) -> list[Int]:
    """The addresses of a transformed tile's 16 positions."""
    addresses = [start]
    for _ in range(15):
        addresses.append(addresses[-1] + params.position_stride)
    return addresses


def _is_below(fn: FunctionBuilder, position: Int, size: Int) -> Value:
    """Whether `0 <= position < size`."""
    return fn.ir.icmp_unsigned("<", position.value, size.value)


def _emit_input(module: MicrokernelModule, kernel: WinogradKernel) -> None:
    """Transforms each 4x4 patch of the image, with zeros where it lies outside."""
    fn, (source, target) = module.fn, module.arrays
    params = RecordPointer(WinogradParams, module.params).load_all()
    vector = ir.VectorType(ir.FloatType(), kernel.lanes)
    zeros = fn.address_of(fn.stack(vector))
    fn.store(zeros, vector(None))

    def transform(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
        return [fn.ir.fsub(a, c), fn.ir.fadd(b, c), fn.ir.fsub(c, b), fn.ir.fsub(b, d)]

    with _each_tile(module, params) as (row, image, y, x):
        y, x = y - params.top, x - params.left
        corner = source.start + image * params.image_stride + y * params.line_stride
        corner = corner + x * params.pixel_stride
        has_lines = [_is_below(fn, y + i, params.height) for i in range(4)]
        has_pixels = [_is_below(fn, x + j, params.width) for j in range(4)]
        has_corners = (fn.ir.and_(has_lines[i], has_pixels[i]) for i in (0, 3))
        with fn.ir.if_else(fn.ir.and_(*has_corners)) as (interior, border):
            for branch in (interior, border):
                with branch, _each_vector(module, kernel.lanes) as column:
                    patch, offset = [], column * F32.itemsize
                    for i, j in itertools.product(range(4), repeat=2):
                        address = corner + offset + params.line_stride * i + params.pixel_stride * j
                        if branch is border:
                            exists = fn.ir.and_(has_lines[i], has_pixels[j])
                            address = fn.select(exists, address, zeros)
                        patch.append(fn.load(address, vector))
                    addresses = _positions(target.row(row) + offset, params)
                    for pair in zip(addresses, _along_both_axes(transform, patch), strict=True):
                        fn.store(*pair)


def _emit_output(module: MicrokernelModule, kernel: WinogradKernel) -> None:
    """Combines each tile's 16 products into 2x2 pixels. Fails the run if one is not finite."""
    fn, source, target = module.fn, module.arrays[0], module.arrays[-1]
    epilogue = Epilogue(module) if kernel.has_epilogue else None
    params = RecordPointer(WinogradParams, (epilogue or module).params).load_all()
    vector = ir.VectorType(ir.FloatType(), kernel.lanes)
    zeros = fn.splat(ir.FloatType()(0.0), kernel.lanes)
    check = Variable(fn, zeros)  # The sum of each result times 0.

    def transform(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
        return [fn.ir.fadd(fn.ir.fadd(b, c), a), fn.ir.fsub(fn.ir.fsub(b, c), d)]

    with _each_tile(module, params) as (row, image, y, x):
        # The rows of the result and of a residual are pixels, which the driver took for tiles.
        lines = [image * params.height + line for line in (y, (y + 1).min(params.height - 1))]
        xs = [x, (x + 1).min(params.width - 1)]
        pixels = [line * params.width + pixel - module.first_row for line in lines for pixel in xs]
        with _each_vector(module, kernel.lanes) as column:
            offset = column * F32.itemsize
            products = [fn.load(at, vector) for at in _positions(source.row(row) + offset, params)]
            values, total = _along_both_axes(transform, products), zeros
            for value in values:
                total = fn.intrinsic("fmuladd", value, zeros, total)
            check.set(fn.ir.fadd(check.get(), total))
            tile = [[Variable(fn, value)] for value in values]
            if epilogue is not None:
                epilogue.emit(tile, pixels, column)
            # Backwards, so that at an odd size the last real pixel overwrites those past it.
            for pixel, (result,) in zip(reversed(pixels), reversed(tile), strict=True):
                fn.store(target.row(pixel) + offset, result.get())
    is_nan = fn.ir.fcmp_unordered("!=", check.get(), zeros)
    with fn.ir.if_then(primitives.any_lane(fn, is_nan), likely=False):
        module.fail(Status.GUARD_FAILED)
