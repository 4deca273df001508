"""Emits copies between layouts: as blocked transposes where that helps, else elementwise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import is_symbolic, same
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.elementwise import NS_PER_BYTE, compute
from mlrt_ops.cpu.microkernels import TRANSPOSE_BLOCK, InterleaveKernel, TransposeKernel
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View

# Copies move unsigned integers, so that all dtypes of one size share their microkernels.
_UNSIGNED_BY_SIZE = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_LINE_ELEMENTS = 16  # Tiles of a transpose then use whole cache lines on both sides.


def copy(commands: CommandList, source: View, target: View) -> View:
    """Broadcasts `source` to `target`, bit for bit, and returns `target`."""
    bits = _UNSIGNED_BY_SIZE.get(target.dtype.itemsize)
    if bits is None or target.dtype.hasobject:
        raise Unsupported(f"native code does not copy {target.dtype}")
    if not same(target.size, 0) and not _try_transpose(
        commands, source.broadcast(target.shape), target
    ):
        compute(commands, _identity, target.reinterpret(bits), source.reinterpret(bits))
    return target


def copy_to_new(commands: CommandList, x: View) -> View:
    """A copy of `x` in C order."""
    return copy(commands, x, View.new(x.dtype, x.shape))


def contiguous(commands: CommandList, x: View) -> View:
    return x if x.is_contiguous else copy_to_new(commands, x)


def reshape(commands: CommandList, x: View, shape: Sequence[int]) -> View:
    result = x.try_reshape(shape) or copy_to_new(commands, x).try_reshape(shape)
    assert result is not None
    return result


def _identity(x: Expr) -> Expr:
    return x


def _contiguous_axis(x: View) -> int | None:
    """The axis along which 4-byte elements are adjacent, if it may be as long as a block."""
    for axis, size in enumerate(x.shape):
        if same(x.strides[axis], 4) and (is_symbolic(size) or size >= TRANSPOSE_BLOCK):
            return axis
    return None


def _interleaved_axis(x: View, row_axis: int) -> int | None:
    """The short axis of 4-byte elements that exactly fills each step of `row_axis`, if any."""
    for axis, size in enumerate(x.shape):
        is_short = not is_symbolic(size) and 1 < size < TRANSPOSE_BLOCK
        if is_short and same(x.strides[axis], 4) and same(x.strides[row_axis], 4 * size):
            return axis
    return None


def _try_transpose(commands: CommandList, source: View, target: View) -> bool:
    """Emits a blocked transpose, if the two views are contiguous along different axes."""
    if source.dtype.itemsize != 4:
        return False
    row_axis, column_axis = _contiguous_axis(source), _contiguous_axis(target)
    microkernel: TransposeKernel | InterleaveKernel = TransposeKernel()
    if row_axis is not None and column_axis is None:
        column_axis = _interleaved_axis(target, row_axis)
        if column_axis is not None:
            microkernel = InterleaveKernel(target.shape[column_axis])
    if row_axis is None or column_axis is None or row_axis == column_axis:
        return False
    is_interleaved = isinstance(microkernel, InterleaveKernel)  # Its rows cannot be in scratch.
    inner = [row_axis, column_axis]
    order = [*(axis for axis in target.order if axis not in inner), *inner]
    source, target = source.transpose(order), target.transpose(order)
    commands.add(
        Command(
            microkernel,
            target.shape[:-1],
            target.shape[-1],
            [Access(source, "any"), Access(target, "any" if is_interleaved else "element")],
            target.size * 8 * NS_PER_BYTE,  # Four bytes are read, and four written.
            row_multiple=_LINE_ELEMENTS,
            column_multiple=_LINE_ELEMENTS,
        )
    )
    return True


def copy_or_decline(commands: CommandList, source: View, target: View) -> View:
    """Emits a copy, or raises `NotNative`: it is no kernel's, so no host callback can do it."""
    try:
        return copy(commands, source, target)
    except Unsupported as error:
        raise NotNative(error.reason) from None
