"""Generates the microkernel that runs one stage of each call's own plan. See `shared_passes`.

Its rows are calls. Its arrays are the earlier product's result, the next product's operands, and a
table with a `CallRecord` for each call.
"""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.cpu.encoding import (
    WORD_BYTES,
    ArrayRecord,
    CallRecord,
    CommandRecord,
    SegmentRecord,
    StagedArray,
    StageParams,
    StageRecord,
    size_in_bytes,
)
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import driver
from mlrt_ops.cpu.llvm.builder import I64, FunctionBuilder, Index, Int, RecordPointer, raw
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import StageKernel


def generate(kernel: StageKernel) -> ir.Module:
    count = kernel.results + kernel.operands
    module = MicrokernelModule(count + 1)
    fn, params = module.fn, RecordPointer(StageParams, module.params)
    run, _ = driver.emit_run(fn.function.module)
    stage_bytes = size_in_bytes(StageRecord) + size_in_bytes(SegmentRecord)
    with fn.range(0, module.rows) as row:
        call = RecordPointer(CallRecord, module.arrays[-1].row(row))

        def copy(index: int, product: Int, is_result: bool) -> None:
            staged = RecordPointer(StagedArray, params.end + index * size_in_bytes(StagedArray))
            position = RecordPointer(StageRecord, call.stages + product * stage_bytes).product
            command = RecordPointer(CommandRecord, call.encoding + position * WORD_BYTES)
            common = module.arrays[index].start + call.end.word(product) * staged.pitch
            _copy_rows(fn, call, command, staged, common, is_result)

        # A call that has failed goes no further. The products then read stale rows for it.
        with fn.ir.if_then(call.status.equals(Status.OK)):
            for index in range(kernel.results):
                copy(index, params.stage - 1, is_result=True)
            segment = RecordPointer(StageRecord, call.stages + params.stage * stage_bytes).end
            no_queue = no_rest = 0
            arguments: list[Index] = [call.encoding, call.arrays, segment, no_queue]
            arguments += call.cancel_flag, call.times, module.scratch, no_rest
            status = fn.ir.call(run.function, list(map(raw, arguments)))
            call.store(status=Int(fn, status))
            for index in range(kernel.results, count):
                copy(index, params.stage, is_result=False)
    return module.finish()


def _copy_rows(
    fn: FunctionBuilder,
    call: RecordPointer,
    command: RecordPointer,
    staged: RecordPointer,
    common: Int,
    is_result: bool,
) -> None:
    """Copies between one array of a call's own product, which has one row axis, and `common`."""
    rows, records = command.end.word(0), command.end + WORD_BYTES
    array = RecordPointer(ArrayRecord, records + staged.position * size_in_bytes(ArrayRecord))
    stride = (records + command.arrays * size_in_bytes(ArrayRecord)).word(staged.position)
    own = driver.array_address(fn, call.arrays, array.base) + array.offset
    with fn.range(0, rows) as row:
        ends = (own + row * stride).value, (common + row * staged.pitch).value
        fn.call("memcpy", I64, *(ends if is_result else ends[::-1]), staged.row_bytes.value)
