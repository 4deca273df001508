"""Emits a gather, as a copy of one contiguous row of a table for each index."""

from __future__ import annotations

import math

from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.core.symbolic import nominal, same
from mlrt_ops.cpu.commands import Access, Command, CommandList
from mlrt_ops.cpu.copy import contiguous, reshape
from mlrt_ops.cpu.encoding import GatherParams
from mlrt_ops.cpu.microkernels import GatherKernel
from mlrt_ops.lowering.views import Sizes, View

_MAX_COPIED_ELEMENTS = 1 << 12  # Copying a table this small costs less than a host callback.

# The cost model, for the reference machine.
_NS_PER_INDEX = 2.0
_NS_PER_BYTE = 0.06


def gather(commands: CommandList, x: View, indices: View, axis: int, shape: Sizes) -> View:
    """Emits `np.take(x, indices, axis)`.

    The axes that lie inside `axis` in memory become the columns, and are copied first if they are
    not contiguous.
    """
    order = x.order
    if order != sorted(order):  # The result keeps the table's memory order.
        index_axes, added = range(axis, axis + len(indices.shape)), len(indices.shape) - 1
        result_order = [
            new
            for old in order
            for new in (index_axes if old == axis else [old + added * (old > axis)])
        ]
        permuted_shape = tuple(shape[new] for new in result_order)
        result = _gather_rows(
            commands, x.transpose(order), indices, order.index(axis), permuted_shape
        )
        return result.transpose(sorted(range(len(shape)), key=result_order.__getitem__))
    return _gather_rows(commands, x, indices, axis, shape)


def _gather_rows(commands: CommandList, x: View, indices: View, axis: int, shape: Sizes) -> View:
    itemsize, outer, columns = x.dtype.itemsize, x.shape[:axis], math.prod(x.shape[axis + 1 :])
    table_shape = (*outer, x.shape[axis], columns)
    table = x.try_reshape(table_shape)
    if table is None or table.has_strided_rows:
        if nominal(x.size) > max(_MAX_COPIED_ELEMENTS, nominal(math.prod(shape))):
            raise Unsupported("its table is strided, and a copy would cost more than the lookups")
        table = reshape(commands, contiguous(commands, x), table_shape)
    rows = (*outer, *indices.shape)
    result = View.new(x.dtype, (*rows, columns))
    # For each row of the result: where its table starts, and its index.
    table_starts = table.as_strided(
        result.shape, (*table.strides[:axis], *[0] * (len(result.shape) - axis))
    )
    row_indices = indices.as_strided((*indices.shape, 1), (*indices.strides, 0))
    arrays = [
        Access(table_starts, "any"),
        Access(row_indices.broadcast(result.shape), "row"),
        Access(result, "row"),
    ]
    params = GatherParams(
        table_rows=x.shape[axis], table_stride=table.strides[axis], row_bytes=columns * itemsize
    )
    microkernel = GatherKernel(indices.dtype, itemsize if same(columns, 1) else None)
    ns = math.prod(rows) * _NS_PER_INDEX + result.buffer.size * _NS_PER_BYTE
    commands.add(Command(microkernel, rows, columns, arrays, ns, params, splits_columns=False))
    return reshape(commands, result, shape)
