"""Generates the microkernel that runs one stage of each call's own plan. See `shared_passes`.

Its rows are calls. Its arrays are the next product's table of `RowAddresses`, which it fills in,
and a table with a `CallRecord` for each call.
"""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.cpu.encoding import (
    WORD_BYTES,
    ArrayRecord,
    CallRecord,
    CommandRecord,
    RowAddresses,
    SegmentRecord,
    StageParams,
    StageRecord,
    size_in_bytes,
)
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import driver
from mlrt_ops.cpu.llvm.builder import FunctionBuilder, Index, Int, RecordPointer, raw
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule


def generate() -> ir.Module:
    module = MicrokernelModule(2)
    fn, params = module.fn, RecordPointer(StageParams, module.params)
    row_table, calls = module.arrays
    run, _ = driver.emit_run(fn.function.module)
    stage_bytes = size_in_bytes(StageRecord) + size_in_bytes(SegmentRecord)
    with fn.range(0, module.rows) as index:
        call = RecordPointer(CallRecord, calls.row(index))
        stage = RecordPointer(StageRecord, call.stages + params.stage * stage_bytes)
        # A call that has failed goes no further. The products still work on its stale rows, in
        # buffers that the batch keeps alive and that a failed call never gives back for reuse.
        with fn.ir.if_then(call.status.equals(Status.OK)):
            no_queue = no_rest = 0
            arguments: list[Index] = [call.encoding, call.arrays, stage.end, no_queue]
            arguments += call.cancel_flag, call.times, module.scratch, no_rest
            call.store(status=Int(fn, fn.ir.call(run.function, list(map(raw, arguments)))))
        with fn.ir.if_then(params.has_product > 0):
            product = RecordPointer(CommandRecord, call.encoding + stage.product * WORD_BYTES)
            first_row = call.end.word(params.stage)
            _list_rows(fn, call, product, row_table.start + first_row * size_in_bytes(RowAddresses))
    return module.finish()


def _list_rows(
    fn: FunctionBuilder, call: RecordPointer, product: RecordPointer, table: Int
) -> None:
    """Stores at `table` the `RowAddresses` of a call's own `product`, which has one row axis."""
    rows, records = product.end.word(0), product.end + WORD_BYTES
    strides = records + product.arrays * size_in_bytes(ArrayRecord)

    def start_and_stride(position: Index) -> tuple[Int, Int]:
        array = RecordPointer(ArrayRecord, records + position * size_in_bytes(ArrayRecord))
        start = driver.array_address(fn, call.arrays, array.base) + array.offset
        return start, strides.word(position)

    (a, a_stride), (c, c_stride) = start_and_stride(0), start_and_stride(product.arrays - 1)
    with fn.range(0, rows) as row:
        record = RecordPointer(RowAddresses, table + row * size_in_bytes(RowAddresses))
        record.store(a=a + row * a_stride, c=c + row * c_stride)
