"""Native plans on unusual operands, and on work that is far larger one way than the others."""

import sys

import numpy as np
import pytest

import mlrt
from mlrt.calibration.probes import Sketch
from mlrt.passes.rejoin import unsplit
from mlrt.remat import rewriting
from mlrt_ops.cpu.encoding import SCRATCH_BYTES
from mlrt_ops.cpu.failure import FailureKind, NativeFailure
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.lowering import fusion_groups
from tests.heap import heap_use
from tests.helpers import floats
from tests.ops.cpu.common import cancel_inside, lower_whole, native
from tests.plan.test_whole_functions import W, assert_matches_numpy, scheduled


def layer():
    sketch = Sketch()
    product = sketch.op("np.matmul", sketch.input(floats(5, 24)), sketch.constant(W))
    return sketch, sketch.op("np.sin", product)


def test_constant_strings_are_not_copied_as_bits(native_plans):
    sketch, y = layer()
    labels = sketch.constant(np.array([f"label {n}" for n in range(3)], object))
    program, references = mlrt.Program(sketch.module(y, labels)), [labels.constant[0]] * 9
    before = sys.getrefcount(references[0])
    assert program(*sketch.inputs)["y1"].tolist() == ["label 0", "label 1", "label 2"]
    after = sys.getrefcount(references[0])
    assert after >= before


def test_an_unsigned_index_past_int64_is_reported_at_its_place(native_plans):
    sketch, y = layer()
    row = sketch.op("np.getitem", y, sketch.constant(np.uint64(2**63)), key="?")
    with pytest.raises(mlrt.KernelError, match="np.getitem failed"):
        mlrt.Program(sketch.module(row))(*sketch.inputs)


def test_an_empty_result_does_not_fail_the_plan(native_plans, threads):
    sketch, y = layer()
    none = sketch.op("np.exp", sketch.op("np.getitem", y, key=":0"))
    mlrt.Program(sketch.module(y, none))(*sketch.inputs)
    assert native_plans[0].run(threads, sketch.inputs)[1].shape == (0, 24)


def test_a_kernels_result_is_not_cast_to_fit(native_plans, threads, monkeypatch):
    monkeypatch.setattr(
        fusion_groups, "_link_callback", lambda *_: lambda threads, x: x.astype("f8")
    )
    monkeypatch.setenv("MLRT_NATIVE", "1")
    sketch, y = layer()
    module = sketch.module(y, sketch.op("np.arctan", sketch.input(W[:1])))
    assert np.array_equal(mlrt.Program(module)(*sketch.inputs)["y1"], np.arctan(W[:1]))
    with pytest.raises(NativeFailure, match="gave float64") as raised:
        native_plans[0].run(threads, sketch.inputs)
    assert raised.value.kind is FailureKind.INTERNAL


def test_a_wide_row_with_many_live_values_fits_scratch_memory():
    sketch = Sketch()
    values = [sketch.op("np.matmul", sketch.input(W[:1]), sketch.constant(floats(24, 32768)))]
    for _ in range(30):
        values.append(sketch.op("np.sin", values[-1]))
    total = values.pop()
    for value in values:
        total = sketch.op("np.add", total, value)
    layout = W.dtype, (1, 24), W.strides
    commands = lower_whole(sketch.module(total), layout)
    (nest,) = loop_nests(schedule(commands.steps, 1))
    ends = [
        offset + stride * nest.tiles.tile_rows for offset, stride in nest.scratch_tiles.values()
    ]
    assert len(ends) > 1 and max(ends) <= SCRATCH_BYTES


def test_a_phase_has_few_loop_nests():
    plan = scheduled(lambda x: np.stack([*np.sin(x)][::-1]), floats(200, 8), workers=2)
    assert len(list(loop_nests(plan))) > 200 and max(len(phase.nests) for phase in plan) <= 64


def test_a_broadcast_matrix_is_packed_once(native_plans):
    def product(x, w):
        return np.sin(x @ np.broadcast_to(w, (200, 64, 50)))

    inputs = floats(200, 1, 64), floats(64, 50) / 8
    assert_matches_numpy(product, *inputs)
    assert native_plans[0].arena_bytes < 4 * inputs[1].nbytes


@pytest.mark.parametrize("budgeted", [False, True])
def test_a_loops_body_uses_its_memory_again(budgeted):
    def trip(state):
        at, x = state
        for _ in range(12):
            x = np.tanh(x[::-1] @ W)
        return at + 1, x

    def repeat(x):
        return mlrt.while_loop(lambda state: state[0] < 3, trip, (0, x))[1]

    program = mlrt.trace(repeat, x := floats(5000, 24))
    if budgeted:
        module = unsplit(program._module)
        program = mlrt.Program(
            rewriting.split_and_freeze(module, dict.fromkeys(module.functions, False))
        )
    np.testing.assert_allclose(program(x)["output_0"], repeat(x), atol=1e-4)
    assert heap_use(lambda: program(x)).peak < 6 * x.nbytes


def test_a_large_window_keeps_its_digits(threads):
    x = np.full((1, 500, 600, 2), 0.1, "f4").transpose(0, 3, 1, 2)
    np.testing.assert_allclose(native(threads, "nn.sum_pool", x, window=[500, 600]), 30_000, 5e-5)


async def test_cancellation_stops_planning_and_forgets_it(monkeypatch, native_plans):
    def deep(x):
        for _ in range(40):
            x = np.tanh(x @ W)
        return x

    program = mlrt.trace(deep, x := floats(5, 24))
    lowered = await cancel_inside(monkeypatch, fusion_groups, "lower", program, x)
    assert len(lowered) == 1 and not native_plans
    await program.run(x)
    assert len(native_plans) == 1
