"""Packs the B operand of a GEMM into the panels that the microkernel reads in order.

A *panel* has all of the reduction axis k for as many columns as a register tile. So packing turns
(batch axes..., k axes..., columns) into (batch axes..., panels, k, panel's columns), and pads the
last panel with zeros. Constants are packed once, when a plan is assembled, and anything else by a
command at each run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core import subnormals
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, Array, DType
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.symbolic import same
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.copy import contiguous, reshape
from mlrt_ops.cpu.elementwise import NS_PER_BYTE
from mlrt_ops.cpu.encoding import PackParams
from mlrt_ops.cpu.gemm import ReductionAxis
from mlrt_ops.cpu.microkernels import ROW_LANES, GemmKernel, PackKernel
from mlrt_ops.host import huge_pages
from mlrt_ops.lowering.views import Buffer, Sizes, View, dense_strides

# A constant this small may be folded anew for each plan, so it is compared by value.
_SMALL_CONSTANT_BYTES = 512


def pack(
    commands: CommandList,
    b: View,
    zero_point: View | None,
    batch_rank: int,
    k: ReductionAxis,
    microkernel: GemmKernel,
) -> View:
    """Returns `b` packed into panels, after subtracting its zero point if it has one."""
    batch, columns = b.shape[:batch_rank], b.shape[-1]
    if b.is_constant and (zero_point is None or zero_point.is_constant):
        transform: Any = np.asarray if zero_point is None else _SubtractZeroPoint(zero_point)
        return pack_constant(b, transform, batch, k, columns, microkernel)
    if zero_point is not None:
        raise Unsupported("native integer kernels need constant weights and weight zero points")
    matrices = reshape(commands, b, (*batch, k.size, columns))
    return _pack_at_run_time(commands, matrices, microkernel.panel_width)


def pack_constant(
    b: View,
    transform: Callable[[Array], Array],
    batch: Sizes,
    k: ReductionAxis,
    columns: int,
    microkernel: GemmKernel,
) -> View:
    """`transform` of a constant, in panels. Plans share the copy if their transforms are equal."""
    width, runs = microkernel.panel_width, len(k.run_offsets)
    shape = (*batch, ceil_div(columns, width), k.size, width)
    buffer = Buffer(math.prod(shape) * F32.itemsize)
    buffer.constant = b.buffer.constant
    buffer.pack = lambda: _pack_array(transform(b.value), len(batch), runs, microkernel)
    buffer.pack_key = constant_key(b), transform, len(batch), runs, microkernel
    return View(buffer, 0, F32, shape, dense_strides(shape, F32.itemsize))


def constant_key(x: View) -> object:
    """A key that is equal for views of the same constant elements."""
    base: Any = x.buffer.constant
    is_small = base.nbytes <= _SMALL_CONSTANT_BYTES
    identity = (base.tobytes(), base.shape, base.strides) if is_small else id(base)
    return identity, x.offset, x.dtype, x.shape, x.strides


@attrs.frozen
class _SubtractZeroPoint:
    """A transform for `pack_constant`, which is equal to another for an equal zero point."""

    zero_point: View = attrs.field(eq=constant_key)

    def __call__(self, weights: Array) -> Any:
        return np.subtract(weights, self.zero_point.value, dtype=np.int16)


def aligned_zeros(shape: Sizes, dtype: DType) -> Array:
    return huge_pages.zeros(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _pack_array(b: Array, batch_rank: int, runs: int, microkernel: GemmKernel) -> Array:
    """Packs a constant into panels with NumPy. `runs` is the number of runs along k."""
    batch, columns = b.shape[:batch_rank], b.shape[-1]
    b = b.reshape(*batch, runs, -1, columns)
    if microkernel.mode == "int16_gemm":
        # Each run is padded to an even length, and two neighbours along k move as one float32.
        run_length = b.shape[-2]
        pairs = np.zeros((*batch, runs, columns, ceil_div(run_length, 2) * 2), np.int16)
        pairs[..., :run_length] = b.swapaxes(-1, -2)
        b = pairs.view(F32).swapaxes(-1, -2)
    b = b.reshape(*batch, -1, columns)
    width = microkernel.panel_width
    full, remainder = divmod(columns, width)
    panels = aligned_zeros((*batch, ceil_div(columns, width), b.shape[-2], width), F32)
    by_panel = b[..., : full * width].reshape(*b.shape[:-1], full, width)
    panels[..., :full, :, :] = by_panel.swapaxes(-2, -3)
    panels[..., full:, :, :remainder] = b[..., None, :, full * width :]
    if microkernel.mode != "int16_gemm" and subnormals.has_dead_weights(panels):
        subnormals.flush(panels)
    return panels


def view_as_panels(b: View, width: int) -> View:
    """Matrices (..., k, columns) in the shape of panels, without moving them.

    If `width` does not divide the columns, the last panel runs past them.
    """
    *batch, depth, columns = b.shape
    *batch_strides, k_stride, column_stride = b.strides
    return b.as_strided(
        (*batch, ceil_div(columns, width), depth, width),
        (*batch_strides, column_stride * width, k_stride, column_stride),
    )


def _pack_at_run_time(commands: CommandList, b: View, width: int) -> View:
    """Emits the command that packs float32 matrices (..., k, columns)."""
    if width == 1:  # A GEMV needs only that each column is contiguous.
        by_column = b.transpose([*range(len(b.shape) - 2), -1, -2])
        if not same(by_column.strides[-1], F32.itemsize):
            by_column = contiguous(commands, by_column)
        return by_column.as_strided((*by_column.shape, 1), (*by_column.strides, F32.itemsize))
    *batch, depth, columns = b.shape
    *batch_strides, k_stride, column_stride = b.strides
    panels = View.new(F32, view_as_panels(b, width).shape)
    # The command's rows are whole matrices, and its columns are theirs.
    source = b.as_strided((1, *batch, columns), (0, *batch_strides, column_stride))
    target = panels.as_strided(source.shape, (0, *panels.strides[:-3], depth * F32.itemsize))
    if same(column_stride, F32.itemsize):
        microkernel = PackKernel(width, "columns")
    else:
        microkernel = PackKernel(width, "k" if same(k_stride, F32.itemsize) else "neither")
    commands.add(
        Command(
            microkernel,
            source.shape[:-1],
            columns,
            [Access(source, "any"), Access(target, "any")],
            panels.buffer.size * 2 * NS_PER_BYTE,
            PackParams(depth=depth, k_stride=k_stride),
            column_multiple=math.lcm(width, ROW_LANES),
        )
    )
    return panels
