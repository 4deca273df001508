"""Moves blocks of pixels into the channel axis or the batch axis, and back."""

from __future__ import annotations

import itertools

import numpy as np

from mlrt.frontends.emitter import (
    Emitter,
    rank,
    require_static_values,
)
from mlrt.frontends.lowerings.pad import pad_axes
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


def _check_block_sides(*sides: int) -> None:
    if min(sides, default=0) < 1:
        raise RuleError(f"the sides of a block must be positive, got {list(sides)}")


def space_to_depth(node: Emitter, x: Value, *, block_size: int) -> Value:
    _check_block_sides(block_size)
    batch, height, width, channels = node.sizes(x)
    rows, columns = (
        node.compute_size("np.floor_divide", size, block_size) for size in (height, width)
    )
    blocks = node.reshape(x, [batch, rows, block_size, columns, block_size, channels])
    depth = node.compute_size("np.multiply", channels, block_size * block_size)
    return node.reshape(node.transpose(blocks, [0, 1, 3, 2, 4, 5]), [batch, rows, columns, depth])


def depth_to_space(node: Emitter, x: Value, *, block_size: int) -> Value:
    _check_block_sides(block_size)
    batch, rows, columns, depth = node.sizes(x)
    channels = node.compute_size("np.floor_divide", depth, block_size * block_size)
    blocks = node.reshape(x, [batch, rows, columns, block_size, block_size, channels])
    height, width = (node.compute_size("np.multiply", size, block_size) for size in (rows, columns))
    return node.reshape(
        node.transpose(blocks, [0, 1, 3, 2, 4, 5]), [batch, height, width, channels]
    )


def space_to_batch(node: Emitter, x: Value, block: Value, widths: Value, fill: Value) -> Value:
    """Pad the spatial axes, split each as (blocks, side), and move the sides into the batch."""
    sides = require_static_values(block, "block shape")
    _check_block_sides(*sides)
    spatial_rank = len(sides)
    x = pad_axes(
        node,
        x,
        fill,
        [0, 0, *node.int_elements(widths), *[0, 0] * (rank(x) - spatial_rank - 1)],
    )
    batch, *sizes = node.sizes(x)
    block_counts = [
        node.compute_size("np.floor_divide", *pair) for pair in zip(sizes, sides, strict=False)
    ]
    split_sizes = itertools.chain(*zip(block_counts, sides, strict=True))
    x = node.reshape(x, [batch, *split_sizes, *sizes[spatial_rank:]])
    end = 2 * spatial_rank + 1
    x = node.transpose(x, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, rank(x))])
    batch = node.compute_size("np.multiply", batch, int(np.prod(sides)))
    return node.reshape(x, [batch, *block_counts, *sizes[spatial_rank:]])


def batch_to_space(node: Emitter, x: Value, block: Value, crops: Value) -> Value:
    """Split the block's sides off the batch, merge each into its spatial axis, and crop."""
    sides = require_static_values(block, "block shape")
    _check_block_sides(*sides)
    spatial_rank, crop_widths = len(sides), node.int_elements(crops)
    batch, *sizes = node.sizes(x)
    batch = node.compute_size("np.floor_divide", batch, int(np.prod(sides)))
    x = node.reshape(x, [*sides, batch, *sizes])
    interleaved_axes = itertools.chain(
        *((spatial_rank + 1 + axis, axis) for axis in range(spatial_rank))
    )
    x = node.transpose(x, [spatial_rank, *interleaved_axes, *range(2 * spatial_rank + 1, rank(x))])
    uncropped = [
        node.compute_size("np.multiply", *pair) for pair in zip(sizes, sides, strict=False)
    ]
    ends = (
        node.compute_size("np.subtract", *pair)
        for pair in zip(uncropped, crop_widths[1::2], strict=True)
    )
    x = node.reshape(x, [batch, *uncropped, *sizes[spatial_rank:]])
    return node.getitem(x, [slice(None), *map(slice, crop_widths[::2], ends)])
