"""Packs narrow constant weights into the panels of a `NarrowGemmKernel`, which has their layout.

Weights come as (columns of the product, k). They are packed a slab of columns at a time, so that
packing takes little memory besides its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import I32, Array, DType
from mlrt_ops.core.quantized_weights import QuantizedWeights, unpack_codes
from mlrt_ops.cpu import int16_sums
from mlrt_ops.cpu.microkernels import NarrowGemmKernel
from mlrt_ops.cpu.packing import aligned_zeros, constant_key
from mlrt_ops.host import mapped_pages
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import Buffer, View

U8, I8 = np.dtype(np.uint8), np.dtype(np.int8)
SIGN_BIT = 0x80  # Flipping it turns a uint8 into an int8 that is this much less, and back.
_SLAB_ELEMENTS = 1 << 19


class Panels(NamedTuple):
    """Packed weights, and their extent along k."""

    view: View  # Bytes, as (panels, a panel's size).
    steps: int
    block_steps: int


class _Slab(NamedTuple):
    """Some columns of the weights, in the dtypes that the panels have."""

    elements: Array  # (columns, k)
    parameters: tuple[Array, ...] = ()  # Scales, and any zero points, as (columns, blocks).


@attrs.frozen
class _HeldConstant:
    """Identifies a constant in a key, and keeps it alive so that its `id` is not used again."""

    view: View = attrs.field(eq=constant_key)


def pack_floats(weights: View, kernel: NarrowGemmKernel) -> Panels:
    """Packs 16-bit floats."""

    def read(columns: slice) -> _Slab:
        return _Slab(weights.value[columns].view(np.uint16))

    return _pack([weights], read, kernel, weights.shape[1], weights.shape[1], 16)


def pack_bytes(weights: View, kernel: NarrowGemmKernel, runs: int = 1) -> Panels:
    """Packs int8, or uint8 less `SIGN_BIT`. k may have several axes, and is in `runs` equal runs.

    Each run is padded to whole steps, of which it has `block_steps`.
    """
    length = math.prod(weights.shape[1:]) // runs
    multiple = int16_sums.DEPTH if kernel.mode == "split_int8_gemm" else kernel.step_depth
    padded = length + -length % multiple

    def read(columns: slice) -> _Slab:
        elements = _as_bytes(weights.value[columns], I8)
        by_run = elements.reshape(-1, length)
        return _Slab(_padded(by_run, len(by_run), padded).reshape(len(elements), -1))

    panels = _pack([weights], read, kernel, runs * padded, runs * padded, 8, runs)
    return panels._replace(block_steps=padded // kernel.step_depth)


def pack_quantized(weights: QuantizedWeights[View], depth: int, kernel: NarrowGemmKernel) -> Panels:
    """Packs codes with their scales, and their zero points if the format has those.

    Signed codes and their zero points are made unsigned, by adding `SIGN_BIT`.
    """
    codes, zero_dtype = weights.codes, kernel.weights.zero_dtype
    shape = (codes.shape[0], ceil_div(depth, weights.block_size))

    def read(columns: slice) -> _Slab:
        elements = unpack_codes(_as_bytes(codes.value[columns], U8), weights.bits)[:, :depth]
        scales, zeros = (x.broadcast(shape).value[columns] for x in (weights.scale, weights.zero))
        if zero_dtype is None:
            return _Slab(elements, (scales,))
        zeros = zeros.astype(np.float32) + (SIGN_BIT if codes.dtype == I8 else 0)
        return _Slab(elements, (scales, zeros.astype(zero_dtype)))

    sources = codes, weights.scale, weights.zero
    return _pack(sources, read, kernel, depth, weights.block_size, weights.bits)


def column_sums(weights: View, zero_point: View, factor: int = 1, multiple: int = 1) -> View:
    """`factor` times the int32 sum over k of `weights - zero_point`, computed once like the panels.

    Its buffer is padded to a `multiple` of columns.
    """
    columns, *k_shape = weights.shape
    padded = columns + -columns % multiple

    def compute() -> Array:
        sums = aligned_zeros((padded,), I32)
        np.sum(weights.value, tuple(range(1, len(weights.shape))), I32, sums[:columns])
        sums[:columns] -= zero_point.value.astype(I32) * np.int32(math.prod(k_shape))
        sums *= factor
        return sums

    key = "column sums", factor, padded
    buffer = _packed_buffer([weights, zero_point], padded * I32.itemsize, compute, key)
    return View(buffer, 0, I32, (columns,), (I32.itemsize,))


def _as_bytes(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else (x.view(U8) ^ SIGN_BIT).view(dtype)


def _packed_buffer(
    sources: Sequence[View], size: int, pack: Callable[[], Array], key: Hashable
) -> Buffer:
    """A buffer that `pack` fills from constants. With those, `key` identifies its contents."""

    def pack_and_release() -> Array:
        packed = pack()
        for source in sources:
            mapped_pages.release(source.value)
        return packed

    buffer = Buffer(size)
    buffer.constant, buffer.pack = sources[0].buffer.constant, pack_and_release
    buffer.pack_key = *map(_HeldConstant, sources), key
    return buffer


def _pack(
    sources: Sequence[View],
    read: Callable[[slice], _Slab],
    kernel: NarrowGemmKernel,
    depth: int,
    block_size: int,
    source_bits: int,
    runs: int = 1,
) -> Panels:
    """The panels of what `read` takes from `sources`, of which the first has the elements."""
    columns, width = sources[0].shape[0], kernel.panel_width
    blocks, block_steps = ceil_div(depth, block_size), ceil_div(block_size, kernel.step_depth)
    block_bytes = kernel.header_bytes + block_steps * kernel.step_bytes
    shape = ceil_div(columns, width), ceil_div(blocks * block_bytes, CACHE_LINE) * CACHE_LINE

    def pack() -> Array:
        panels = aligned_zeros(shape, U8)
        by_block = panels[:, : blocks * block_bytes].reshape(-1, blocks, block_bytes)
        count = max(1, _SLAB_ELEMENTS // (width * depth))
        excess: list[int16_sums.Excess] = []
        for first in range(0, len(panels), count):
            slab = read(slice(first * width, (first + count) * width))
            steps = _fill(by_block[first : first + count], slab, kernel, block_steps)
            if kernel.mode == "split_int8_gemm":
                excess += int16_sums.split(steps.reshape(len(steps), -1, 2, 4 * width), first)
        return int16_sums.with_extra_steps(panels, excess, depth // runs)

    layout = attrs.evolve(kernel, windowed=False, has_offsets=False)
    key = (layout, depth, block_size, source_bits, runs)
    buffer = _packed_buffer(sources, shape[0] * shape[1], pack, key)
    steps = depth if kernel.mode == "widening_gemm" else blocks * block_steps
    return Panels(View(buffer, 0, U8, shape, (shape[1], 1)), steps, block_steps)


def _fill(target: Array, slab: _Slab, kernel: NarrowGemmKernel, block_steps: int) -> Array:
    """Writes a slab to `target`, bytes as (panels, blocks, a block's size). Returns its steps."""
    (panels, blocks, _), width, start = target.shape, kernel.panel_width, 0
    for parameter in slab.parameters:
        by_panel = _padded(parameter, panels * width, blocks).reshape(panels, width, blocks)
        end = start + width * parameter.itemsize
        target[..., start:end].view(parameter.dtype)[...] = by_panel.swapaxes(1, 2)
        start = end
    depth = kernel.step_depth
    elements = _padded(slab.elements, panels * width, blocks * block_steps * depth)
    if kernel.weights.bits == 4:
        pairs = elements.reshape(-1, 2, kernel.lanes, elements.shape[1])
        elements = pairs[:, 0] | pairs[:, 1] * np.uint8(16)
    source = elements.reshape(panels, -1, blocks, block_steps, depth).transpose(0, 2, 3, 1, 4)
    steps = target[..., kernel.header_bytes :].view(source.dtype).reshape(source.shape)
    for to, part in _copies(steps, source):
        to[...] = part
    return steps


def _copies(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Splits a copy so that NumPy's inner loop is not along the last axis, which is very short."""
    length = source.shape[-1]
    if source.strides[-1] == source.itemsize:
        whole = np.dtype(f"u{length * source.itemsize}")
        yield target.view(whole)[..., 0], source.view(whole)[..., 0]
    else:
        yield from ((target[..., index], source[..., index]) for index in range(length))


def _padded(x: Array, rows: int, columns: int) -> Array:
    """A matrix extended with zeros, in its own memory order."""
    if x.shape == (rows, columns):
        return x
    padded = np.zeros_like(x, shape=(rows, columns))
    padded[: x.shape[0], : x.shape[1]] = x
    return padded
