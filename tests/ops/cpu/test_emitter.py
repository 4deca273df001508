"""What the CPU emitter tells the planner: its reasons for declining, its summary, its loops."""

import numpy as np
import pytest

from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View
from tests.helpers import floats
from tests.ops.cpu.common import lower_kernel, operand_views, run_frame

X = floats(6, 8)
IMAGE = floats(1, 2, 6, 6)


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "reason"),
    [
        ("np.sort", [X], {}, "np.sort has no native form"),
        ("np.matmul", [X.T.astype("f8"), X.astype("f8")], {}, "no float64 microkernel, so BLAS"),
        ("np.power", [X, X], {}, "needs a constant exponent"),
        ("np.add", [X.astype("c8")] * 2, {}, "does not compute in complex64"),
        ("np.max", [X.astype("i4")], {"axis": [0]}, "no int32 microkernel"),
        ("np.exp", [X[:0]], {}, "empty operand"),
        ("np.concatenate", [X, X.astype("f8")], {"axis": 0}, "of one dtype"),
        ("np.getitem", [X, np.arange(2), np.arange(2)], {"key": "?, ?"}, "at most one array"),
        ("nn.conv", [IMAGE.astype("f8")] * 2, {}, "no float64 microkernel"),
        ("nn.conv_transpose", [IMAGE, floats(2, 1, 2, 2)], {"strides": [9, 9]}, "over 64"),
    ],
)
def test_a_host_callback_says_why_it_is_not_native(name, operands, attributes, reason):
    emitter = CpuEmitter()
    lower_kernel(emitter, name, *operand_views(operands), **attributes)
    commands = emitter.finish()
    (callback,) = commands.host_callbacks
    assert reason in callback.reason and commands.steps == [callback]


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "reason"),
    [
        ("np.getitem", [X, X > 0], {"key": "?"}, "its result's shape depends on the data"),
        ("np.matmul", [X, X], {}, "its operands are invalid: .*8"),
    ],
)
def test_a_kernel_that_ends_a_region_says_why(name, operands, attributes, reason):
    with pytest.raises(NotNative, match=reason):
        lower_kernel(CpuEmitter(), name, *operand_views(operands), **attributes)


def test_the_summary_counts_live_kernels_and_distinct_expressions():
    emitter, (x,) = CpuEmitter(), operand_views([X])
    lower_kernel(emitter, "np.exp", x)  # Nothing reads it.
    for emitter.origin, name in enumerate(["np.negative", "np.negative", "np.sort"], 1):
        x = lower_kernel(emitter, name, x)
    emitter.output(x, 1)
    commands = emitter.finish()
    assert (commands.native_kernel_count, commands.scalar_expr_nodes) == (2, 2)
    assert [callback.origin for callback in commands.host_callbacks] == [3]
    assert not commands.loops


def test_a_loop_updates_its_variables_together_and_stacks_its_trips(threads):
    emitter, operands = CpuEmitter(), [np.zeros((1, 4), "i4"), np.ones((1, 4), "i4")]
    with emitter.loop(7, operand_views(operands)) as loop:
        a, b = loop.variables
        loop.update(b, lower_kernel(emitter, "np.add", a, b))
        loop.update(a, b)
        fibonacci = loop.concatenate_trips(a)
    emitter.output(fibonacci, 2)
    emitter.output(b, 3)
    commands = emitter.finish()
    assert commands.loops
    stacked, last = run_frame(assemble(commands, threads.size)).run(threads, operands)
    assert stacked.T.tolist() == [[0, 1, 1, 2, 3, 5, 8]] * 4 and last.tolist() == [[21] * 4]


def test_a_loop_declines_a_host_callback_and_a_change_of_shape():
    emitter = CpuEmitter()
    with (
        pytest.raises(NotNative, match="np.sort has no native form"),
        emitter.loop(3, operand_views([X])) as loop,
    ):
        lower_kernel(emitter, "np.sort", *loop.variables)
    with (
        pytest.raises(NotNative, match="shape or dtype"),
        CpuEmitter().loop(3, operand_views([X])) as loop,
    ):
        loop.update(*loop.variables, View.of(X.T))
