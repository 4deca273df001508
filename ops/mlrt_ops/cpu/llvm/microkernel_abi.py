"""The calling convention of microkernels: `void f(addresses, strides, first_row, rows, columns)`.

`addresses` has the address of each array's first element for these rows and columns, and then those
of the run's status and the thread's scratch memory. `strides` points into the command (see
`encoding`): at each array's row stride, followed by each array's column stride, and then the
microkernel's parameters. `first_row` is the number of the first row within the whole command.
"""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from mlrt_ops.cpu.encoding import WORD_BYTES
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm.builder import I64, VOID, FunctionBuilder, Int
from mlrt_ops.cpu.microkernels import MICROKERNEL_SYMBOL

_PARAMETERS = 5
FUNCTION_TYPE = ir.FunctionType(VOID, [I64] * _PARAMETERS)


def report_failure(fn: FunctionBuilder, status_address: Int, status: Status) -> None:
    """Sets a run's status, unless it has failed already: a later failure may be a consequence."""
    earlier = fn.load_word(status_address)
    fn.store(status_address, fn.select(earlier.equals(Status.OK), status, earlier).value)


class ArrayArgument(NamedTuple):
    """One array of a microkernel call: its first element's address, and its strides."""

    start: Int
    row_stride: Int
    column_stride: Int

    def row(self, index: Int) -> Int:
        """The address of a row."""
        return self.start + index * self.row_stride


class MicrokernelModule:
    """A module with one microkernel, whose arguments are unpacked. Emit its body with `fn`."""

    def __init__(self, array_count: int) -> None:
        self._module = ir.Module()
        self.fn = FunctionBuilder(self._module, MICROKERNEL_SYMBOL, _PARAMETERS)
        addresses, strides, self.first_row, self.rows, self.columns = self.fn.parameters
        starts = [addresses.word(index) for index in range(array_count)]
        row_strides = [strides.word(index) for index in range(array_count)]
        column_strides = [strides.word(array_count + index) for index in range(array_count)]
        self.arrays = list(map(ArrayArgument, starts, row_strides, column_strides))
        self._status_address = addresses.word(array_count)
        self.scratch = addresses.word(array_count + 1)
        self.params = strides + 2 * array_count * WORD_BYTES

    def fail(self, status: Status) -> None:
        """Emits code that fails the run. The driver stops before its next tile."""
        report_failure(self.fn, self._status_address, status)

    def finish(self) -> ir.Module:
        self.fn.ir.ret_void()
        return self._module
