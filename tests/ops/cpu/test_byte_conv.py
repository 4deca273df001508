"""Dense convolutions of bytes, with each way of multiplying them that this CPU can run."""

import numpy as np
import pytest

from mlrt_ops.cpu import microkernels, narrow_matmul
from mlrt_ops.cpu.assembler import assemble
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.microkernels import NarrowGemmKernel, VectorUnit
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.kernels import KERNELS
from mlrt_ops.lowering.views import View
from tests.ops.cpu.common import fenced, lower_kernel, native, operand_views, run_frame

HOST = microkernels.vector_unit()
AVX2 = VectorUnit(8, 16, "pmadd", True)
# Each has a unit, and the largest share of extra steps for which sums are in int16.
METHODS = {"host": (HOST, 0.3)}
if HOST.is_x86:
    METHODS |= {"avx2": (AVX2, -1), "avx2_split": (AVX2, 1)}


@pytest.fixture(params=METHODS)
def method(request, monkeypatch):
    unit, share = METHODS[request.param]
    monkeypatch.setattr(microkernels, "vector_unit", lambda: unit)
    monkeypatch.setattr(narrow_matmul, "_MAX_EXTRA_STEPS", share)


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(fenced(np.moveaxis(x, 1, -1)), -1, 1)


def check(threads, *operands, constant=(1, 3), **attributes):
    got = native(threads, "nn.conv_integer", *operands, constant=constant, **attributes)
    want = KERNELS["nn.conv_integer"].bind(operands, attributes)(*operands)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "u1")])
def test_windows_are_exact(threads, method, left, right):
    for channels, taps, attributes in [
        (3, 5, {"pads": [2, 1, 0, 2], "strides": [2, 1]}),
        (19, 3, {"dilations": [1, 2]}),
        (200, 3, {"pads": [1, 1, 1, 1]}),  # Chunks of k end inside its runs.
        (16, 1, {"strides": [2, 2]}),
        (21, 1, {}),
        (8, 1, {"pads": [0, 1, 2, 0]}),
    ]:
        x, w = random_bytes(left, 2, channels, 7, 6), random_bytes(right, 61, channels, taps, taps)
        x[0], w[0], w[1] = np.iinfo(left).max, np.iinfo(right).max, np.iinfo(right).min
        check(threads, channels_last(x), w, np.array(9, left), np.array(0, right), **attributes)


def test_zero_points_for_each_image_and_each_filter(threads, method):
    x, w = random_bytes("i1", 3, 5, 9), random_bytes("i1", 61, 5, 3)
    zero_points = random_bytes("i1", 3, 1, 1), random_bytes("i1", 61, 1, 1)
    check(threads, fenced(x), w, *zero_points, pads=[2, 1])


def test_zero_points_for_each_channel(threads):
    x, w = random_bytes("u1", 3, 5, 9), random_bytes("i1", 61, 5, 3)
    check(threads, x, w, random_bytes("u1", 5, 1), np.array(0, "i1"), pads=[2, 1])


def test_weights_stay_bytes():
    x, w = random_bytes("u1", 1, 64, 9, 9), random_bytes("i1", 128, 64, 3, 3)
    emitter, constants = CpuEmitter(), map(View.of, (w, np.array(3, "u1"), np.array(0, "i1")))
    emitter.output(lower_kernel(emitter, "nn.conv_integer", *operand_views([x]), *constants), 1)
    (product,) = (command for command in emitter.finish().steps if command.is_contraction)
    assert isinstance(product.microkernel, NarrowGemmKernel)
    assert product.microkernel.unit == HOST
    assert product.weights.buffer.size <= 1.01 * w.size


def test_the_layer_before_writes_the_padded_input(threads, method):
    x, w = random_bytes("i1", 2, 32, 7, 6), random_bytes("i1", 61, 32, 3, 3)
    x, zeros, emitter = channels_last(x), (np.array(-5, "i1"), np.array(0, "i1")), CpuEmitter()
    bias = random_bytes("i1", 32, 1, 1)
    layer = lower_kernel(emitter, "np.add", *operand_views([x]), View.of(bias))
    operands = layer, *map(View.of, (w, *zeros))
    emitter.output(lower_kernel(emitter, "nn.conv_integer", *operands, pads=[1] * 4), 1)
    commands = emitter.finish()
    scheduled = [step for nest in loop_nests(schedule(commands.steps, 1)) for step in nest.commands]
    assert not any(step.output.buffer is layer.buffer for step in scheduled)
    operands = x + bias, w, *zeros
    want = KERNELS["nn.conv_integer"].bind(operands, {"pads": (1, 1, 1, 1)})(*operands)
    (got,) = run_frame(assemble(commands, threads.size)).run(threads, [x])
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("filters", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 8])
def test_few_filters_with_a_zero_point_that_comes_at_run_time(threads, method, filters, channels):
    x, w = random_bytes("u1", 2, channels, 9), random_bytes("i1", filters, channels, 3)
    check(threads, x, w, np.array([7], "u1"), np.array(-2, "i1"), pads=[1, 1])
