"""A failed run of a native plan says which kind of failure it was."""

import numpy as np
import pytest

from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.lowering.views import View
from tests.helpers import floats
from tests.ops.cpu.common import lower_kernel, operand_views, run_frame

X = floats(6, 8)


@pytest.fixture(params=Allocation)
def failure(request, threads):
    """Runs the plan that `build(emitter, *views)` emits, and returns its failure."""

    def run(build, *operands, threads=threads):
        emitter = CpuEmitter()
        emitter.output(build(emitter, *operand_views(operands)), len(operands))
        plan = run_frame(assemble(emitter.finish(), threads.size, request.param))
        with pytest.raises(NativeFailure) as raised:
            plan.run(threads, operands)
        assert str(raised.value) == raised.value.reason
        return raised.value

    return run


def take(emitter, x, indices):
    return lower_kernel(emitter, "np.take", x, indices, axis=0)


def winograd(emitter, x):
    return lower_kernel(emitter, "nn.conv", x, View.of(floats(48, 48, 3, 3)))


def image_with_infinity():
    x = floats(1, 48, 14, 14)
    x[0, 0, 1, 1] = np.inf
    return x


def test_cancellation(failure, threads):
    threads = threads.for_one_call()
    threads.cancel_flag[0] = 1
    assert failure(take, X, np.arange(3), threads=threads).kind is FailureKind.CANCELLED


@pytest.mark.parametrize("rows", [2**50, 2**60], ids=["too many pages", "an overflowing size"])
def test_a_result_that_cannot_be_allocated(failure, rows):
    def broadcast(emitter, x):
        return x.broadcast((rows, *x.shape))

    assert failure(broadcast, X[0]).kind is FailureKind.OUT_OF_MEMORY


def test_an_index_out_of_range(failure):
    error = failure(take, X, np.array([0, 6]))
    assert error.kind is FailureKind.KERNEL_ERROR and "out of range" in error.reason


def test_winograd_hands_back_what_is_not_finite(failure):
    error = failure(winograd, image_with_infinity())
    assert error.kind is FailureKind.HAND_BACK and "not finite" in error.reason


def test_a_hand_back_is_not_hidden_by_an_index_error_that_follows_from_it(failure):
    def index_by_result(emitter, x, table):
        indices = lower_kernel(emitter, "np.astype", winograd(emitter, x), dtype=np.dtype("i4"))
        return take(emitter, table, indices)

    error = failure(index_by_result, image_with_infinity(), floats(1000))
    assert error.kind is FailureKind.HAND_BACK


@pytest.mark.parametrize(
    ("error", "kind", "reason"),
    [
        (ValueError("singular"), FailureKind.KERNEL_ERROR, "ValueError: singular"),
        (MemoryError(), FailureKind.OUT_OF_MEMORY, "memory"),
        (KernelCancelled(), FailureKind.CANCELLED, "cancelled"),
        (None, FailureKind.INTERNAL, "gave float32[8, 6], but its type rule says float32[6, 8]"),
    ],
)
def test_a_host_callback(failure, error, kind, reason):
    def run(threads, x):
        if error is not None:
            raise error
        return x.T

    def build(emitter, x):
        emitter.host_callback(run, [x], result := View.new(x.dtype, x.shape), 0, "it is a test")
        return result

    raised = failure(build, X)
    assert raised.kind is kind and reason in raised.reason
