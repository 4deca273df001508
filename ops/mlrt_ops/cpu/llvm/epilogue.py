"""Generates an epilogue: elementwise steps that a microkernel applies to its register tile.

The steps are read at run time, and so one microkernel serves every epilogue. Choosing a step costs
little beside applying it to a whole tile. `cpu.epilogue` finds the steps.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlrt_ops.core.dtypes import F32
from mlrt_ops.cpu.encoding import EPILOGUE_RADIX, EpilogueParams, EpilogueStep
from mlrt_ops.cpu.llvm.builder import Int, IntVariable, RecordPointer, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule


class Epilogue:
    """The epilogue of a microkernel, whose last inputs are a table of constants and a residual."""

    ARRAYS = 2

    def __init__(self, module: MicrokernelModule) -> None:
        record = RecordPointer(EpilogueParams, module.params)
        self._fn, self._record = module.fn, record
        self._table, self._residual = module.arrays[-3:-1]
        self.params = record.end  # The address of the microkernel's own parameters.

    def emit(self, tile: Sequence[Sequence[Variable]], rows: Sequence[Int], column: Int) -> None:
        """Applies the steps to `tile`, which has the vectors from `column` on of each of `rows`."""
        fn, vector = self._fn, tile[0][0].get().type
        offsets = [index * vector.count * F32.itemsize for index in range(len(tile[0]))]
        steps = IntVariable(fn, self._record.steps)
        constants = IntVariable(fn, self._table.start + column * F32.itemsize)
        with fn.while_loop(lambda: steps.current > 0):
            operands = [fn.load(constants.current + offset, vector) for offset in offsets]
            done = fn.ir.append_basic_block()
            switch = fn.ir.switch((steps.current % EPILOGUE_RADIX).value, done)
            for step in EpilogueStep:
                switch.add_case(int(step), block := fn.ir.append_basic_block())
                fn.ir.position_at_end(block)
                for row, totals in zip(rows, tile, strict=True):
                    others = operands
                    if step is EpilogueStep.ADD_RESIDUAL:
                        start = self._residual.row(row) + column * F32.itemsize
                        others = [fn.load(start + offset, vector) for offset in offsets]
                    for total, other in zip(totals, others, strict=True):
                        total.set(self._apply(step, total.get(), other))
                fn.ir.branch(done)
            fn.ir.position_at_end(done)
            steps.assign(steps.current // EPILOGUE_RADIX)
            constants.assign(constants.current + self._record.table_stride)

    def _apply(self, step: EpilogueStep, x: Value, operand: Value) -> Value:
        builder = self._fn.ir
        if step is EpilogueStep.MULTIPLY:
            return builder.fmul(x, operand)
        if step in (EpilogueStep.ADD, EpilogueStep.ADD_RESIDUAL):
            return builder.fadd(x, operand)
        # In this form, a bound is one instruction and keeps a NaN.
        wins = builder.fcmp_ordered(">" if step is EpilogueStep.MAXIMUM else "<", operand, x)
        return builder.select(wins, operand, x)
