"""The encoder writes what the diagram in `encoding` says."""

import numpy as np

from mlrt_ops.cpu import encoding
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering.views import View
from tests.helpers import floats
from tests.ops.cpu.common import lower_kernel, operand_views, run_frame


def test_a_gemm_with_an_epilogue():
    emitter, (x,) = CpuEmitter(), operand_views([floats(5, 24)])
    product = lower_kernel(emitter, "np.matmul", x, View.of(floats(24, 40)))
    emitter.output(lower_kernel(emitter, "np.add", product, View.of(np.float32(1))), 1)
    plan = run_frame(assemble(emitter.finish(), 1))
    words = np.frombuffer(plan.encoding, np.int64).tolist()
    total = len(words)

    def take(count):
        return [words.pop(0) for _ in range(count)]

    def read(record):
        return record(*take(len(record._fields)))

    phase, nest = read(encoding.PhaseRecord), read(encoding.LoopNestRecord)
    assert (phase.length, phase.tasks, nest.length) == (total, 1, total - len(phase))
    tiles = read(encoding.Tiles)
    assert (tiles.tiles, tiles.tile_rows, tiles.tile_columns) == (1, 5, 40)

    gemm = read(encoding.CommandRecord)
    assert (gemm.arrays, gemm.columns, take(gemm.rank)) == (3, 40, [5])
    bases = [read(encoding.ArrayRecord).base for _ in range(gemm.arrays)]
    assert bases == [encoding.ARENA + 1, encoding.ABSOLUTE, encoding.SCRATCH]
    (a_row_stride, b_row_stride, _), (a_column_stride, _, c_column_stride) = take(3), take(3)
    assert (a_row_stride, b_row_stride, a_column_stride, c_column_stride) == (24 * 4, 0, 4, 4)
    params = read(encoding.GemmParams)
    assert (params.pixels, params.a_k_stride, params.blocks) == (0, 4, 1)
    assert read(encoding.GemmBlock) == encoding.GemmBlock(runs=1, steps=24)
    assert read(encoding.GemmRun) == encoding.GemmRun(offset=0, length=24)

    add = read(encoding.CommandRecord)
    assert (add.length, take(add.rank)) == (nest.length - len(nest) - len(tiles) - gemm.length, [5])
    bases = [read(encoding.ArrayRecord).base for _ in range(add.arrays)]
    assert bases == [encoding.SCRATCH, encoding.ARENA + 2]
    take(2 * add.arrays)  # The strides.
    assert words == [np.float32(1).view(np.int32)]  # The immediate.
