"""What the driver hands a routine: `void routine(addresses, words, row, rows, columns)`.

`addresses` has each array's first element for these rows and columns, and then the address of
the run's failure flag. `words` has each array's row stride, then each one's column stride, then
the routine's own parameters. `row` numbers the first row within the whole call.
"""

from __future__ import annotations

from llvmlite import ir

from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm.builder import FunctionBuilder, Int

NAME = "routine"
PARAMETERS = 5


def report(code: FunctionBuilder, address: Int, status: Status) -> None:
    """Stores a run's status, unless it has failed already: a later failure may be a consequence."""
    earlier = address.word(0)
    code.store(address, code.choose(earlier.equals(Status.OK), status, earlier).value)


class Frame:
    def __init__(self, arrays: int) -> None:
        self.module = ir.Module()
        self.code = FunctionBuilder(self.module, NAME, PARAMETERS)
        addresses, words, self.row, self.rows, self.columns = self.code.parameters
        self.starts = [addresses.word(index) for index in range(arrays)]
        self.row_strides = [words.word(index) for index in range(arrays)]
        self.column_strides = [words.word(arrays + index) for index in range(arrays)]
        self.failed: Int = addresses.word(arrays)
        self.own: Int = words + 16 * arrays

    def finish(self) -> ir.Module:
        self.code.ir.ret_void()
        return self.module
