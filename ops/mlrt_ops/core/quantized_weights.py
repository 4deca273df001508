"""A matrix of quantized weights, as `nn.matmul_quantized` takes it, and the rounding of its input.

The matrix has a row for each column of the product, and its reduction axis k comes last.
"""

from __future__ import annotations

from typing import Generic, TypeVar

import attrs
import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import Array, DType

Tensor = TypeVar("Tensor")

MIN_NARROW_ELEMENTS = 1 << 14  # Smaller weights are in cache at any width, so they may be widened.
MAX_ROUNDED = 127  # The largest element of a block is rounded to this, or its negative.
MIN_BLOCK_MAGNITUDE = 2.0**-100  # A block counts as at least this large, so its scale is normal.


@attrs.frozen
class QuantizedWeights(Generic[Tensor]):
    """Weights that stand for `scale * (code - zero)`.

    Attributes:
        codes: Bytes. With under 8 `bits`, each holds several codes along k, the low bits first.
        scale, zero: Each is a scalar, or is (rows, blocks), where either size may be 1.
        block_size: The codes along k that share a scale and a zero point.
    """

    codes: Tensor
    scale: Tensor
    zero: Tensor
    bits: int
    block_size: int


def unpack_codes(packed: Array, bits: int) -> Array:
    """Cuts each byte along the last axis into fields of `bits` bits, the low bits first."""
    if bits == 8:
        return packed
    count = 8 // bits
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * count), np.uint8)
    for field in range(count):
        codes[..., field::count] = (packed >> field * bits) & ((1 << bits) - 1)
    return codes


def dequantize(
    weights: QuantizedWeights[Array], dtype: DType, depth: int, block_indices: Array | None = None
) -> Array:
    """The real weights, as (rows, `depth`). `block_indices` may give the block of each k."""
    if block_indices is None:
        block_indices = np.arange(depth) // weights.block_size

    def for_each_code(parameter: Array) -> Array:
        parameter = parameter.astype(dtype)
        if parameter.shape[-1:] in ((), (1,)):
            return parameter
        return parameter.take(block_indices, axis=1)

    real = unpack_codes(weights.codes, weights.bits)[:, :depth].astype(dtype, order="C")
    real -= for_each_code(weights.zero)
    real *= for_each_code(weights.scale)
    return real


def round_blocks(x: Array, block_size: int) -> Array:
    """`x` with each block of its last axis rounded to 255 even steps, which span its magnitude."""
    *rows, depth = x.shape
    count = ceil_div(depth, block_size)
    blocks = np.zeros((*rows, count * block_size), x.dtype)
    blocks[..., :depth] = x
    blocks = blocks.reshape(*rows, count, block_size)
    limit = np.abs(blocks).max(-1, keepdims=True, initial=MIN_BLOCK_MAGNITUDE)
    rounded: Array = np.rint(blocks * (MAX_ROUNDED / limit)) * (limit / MAX_ROUNDED)
    return rounded.reshape(*rows, count * block_size)[..., :depth]
