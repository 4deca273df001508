"""Fuses a stencil's loop nest with the one that writes its image, by overlapped tiling.

A stencil reads several lines for each of its own, so the two nests cannot share tiles. Instead each
task takes a *band* of the stencil's lines. It first runs the producer on the lines that those read,
into the thread's scratch memory. A large image then never leaves the cache. Lines that two bands
read are computed twice, with the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping

from mlrt_ops.core import symbolic
from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.symbolic import all_same, nominal, same
from mlrt_ops.cpu import tiling
from mlrt_ops.cpu.caches import REFERENCE
from mlrt_ops.cpu.commands import Command, StencilLines
from mlrt_ops.cpu.encoding import BAND_BYTES, Bands
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.lowering.views import Buffer, dense_strides

_MIN_IMAGE_BYTES = 2 * REFERENCE.l2  # Much of a smaller image stays in the cache anyway.
_NS_PER_IMAGE_BYTE = 0.05  # To write it to the L3 cache and read it back.


def try_fuse(producer: LoopNest, nest: LoopNest, users: Mapping[Buffer, int], workers: int) -> bool:
    """Makes `producer`, the tiled nest just before `nest`, run band by band in it, if that pays."""
    stencil, writer = nest.commands[0], producer.commands[-1]
    lines, image = stencil.stencil_lines, writer.output.buffer
    if lines is None or image is not stencil.inputs[0].buffer or users[image] != 2:
        return False
    if not (_only_writes_image(producer) and _writes_by_pixel(writer, lines)):
        return False
    group = 1 if writer.stored_image is None else 2  # Winograd's tiles are 2x2 pixels.
    line_bytes = lines.width * lines.pixel_bytes
    # The lines that one line of the result needs, after rounding to groups at both ends.
    span = lines.span + 2 * (group - 1)
    if not _pays(producer, nest, lines, span) or span * line_bytes > BAND_BYTES:
        return False
    ns = producer.ns + nest.ns if workers > 1 else 0
    sizes = (lines.images, lines.result_height, line_bytes, span, lines.stride, ns, workers)
    key = (_band_height, *symbolic.key_of(sizes))
    height = symbolic.defer(_band_height, *sizes, key=key)
    bands = Bands(
        lines=height,
        per_image=ceil_div(lines.result_height, height),
        result_height=lines.result_height,
        result_width=lines.result_width,
        stride=lines.stride,
        before=lines.before,
        span=lines.span,
        height=lines.height,
        line_bytes=line_bytes,
        group_lines=group,
        group_rows=ceil_div(lines.width, group),
    )
    nest.take_producer(producer, bands, tasks=lines.images * bands.per_image)
    return True


def _only_writes_image(producer: LoopNest) -> bool:
    """Whether nothing else would notice if the nest ran some rows twice, or not at all."""
    *others, writer = producer.commands
    image = writer.output.buffer
    return (
        producer.producer is None
        and image.is_temporary
        and not (image.loop_carried or writer.runs_alone)
        and all(command.output.buffer in producer.scratch_tiles for command in others)
    )


def _writes_by_pixel(writer: Command, lines: StencilLines) -> bool:
    """Whether the rows that `writer` stores are all the image's pixels, in order."""
    output, rows = writer.output, writer.rows
    if writer.stored_image is None:
        stored_bytes = writer.row_count * lines.pixel_bytes
        is_by_row = output.reach != "any" and same(stored_bytes, output.buffer.size)
    else:
        is_by_row = all_same(writer.stored_image, (lines.images, lines.height, lines.width))
    return (
        is_by_row
        and same(output.columns * output.itemsize, lines.pixel_bytes)
        and all_same((output.offset, output.column_stride), (0, output.itemsize))
        and all_same(output.row_strides, dense_strides(rows, lines.pixel_bytes))
    )


def _pays(producer: LoopNest, nest: LoopNest, lines: StencilLines, span: int) -> bool:
    """Whether keeping the image in cache saves more than the overlap of the bands costs."""
    line_bytes = nominal(lines.width) * nominal(lines.pixel_bytes)
    image_bytes = nominal(lines.images) * nominal(lines.height) * line_bytes
    if image_bytes < _MIN_IMAGE_BYTES or span * line_bytes > BAND_BYTES:
        return False
    if nominal(producer.reused_bytes) + nominal(nest.reused_bytes) > tiling.L2_BYTES:
        return False  # Each band reads the weights again.
    height = min(_most_lines(line_bytes, span, lines.stride), nominal(lines.result_height))
    if height * lines.stride * nominal(lines.width) < tiling.TALL_ROWS:
        return False
    overlap = (span - lines.stride) / (height * lines.stride)
    return bool(overlap * nominal(producer.ns) < image_bytes * _NS_PER_IMAGE_BYTE)


def _most_lines(line_bytes: int, span: int, stride: int) -> int:
    """The most lines of the result whose part of the image fits scratch memory."""
    return (BAND_BYTES // line_bytes - span) // stride + 1


def _band_height(
    images: int, height: int, line_bytes: int, span: int, stride: int, ns: float, workers: int
) -> int:
    """The result's lines in a band. This runs for every new shape, on plain numbers."""
    tasks = tiling.wanted_tasks(ns, tiling.TASK_NS, workers)
    bands = max(ceil_div(height, _most_lines(line_bytes, span, stride)), ceil_div(tasks, images))
    return ceil_div(height, bands)
