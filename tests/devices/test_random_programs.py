"""Random programs on devices, against the reference interpreter."""

import numpy as np
import pytest

import mlrt
from mlrt import passes
from mlrt.ir.interpreter import interpret
from mlrt.text.parser import parse
from tests import random_programs
from tests.devices.common import DEVICES
from tests.devices.test_kernels import IS_LONG
from tests.plan.test_random_programs import ProgramBuilder


@pytest.mark.parametrize("seed", range(300 if IS_LONG else 12))
def test_tensor_programs(seed, traffic):
    builder = ProgramBuilder(seed)
    module, inputs = builder.module(), builder.sketch.inputs
    placed = mlrt.Program(passes.optimize(module)).with_options(device=DEVICES[seed % 4])
    wanted = interpret(module, "main", inputs)
    for _ in range(2):
        traffic.clear()
        for got, want in zip(placed(*inputs).values(), wanted, strict=True):
            limit = 1e-3 * max(1, np.abs(want).max())
            np.testing.assert_allclose(got, want, 0, limit, strict=True)
            assert not any(np.shares_memory(got, x) for x in inputs)
    assert len(traffic.launches) == 1 and len(traffic.downloads) <= len(wanted) + 1


@pytest.mark.parametrize("seed", range(200 if IS_LONG else 8))
def test_concurrent_programs(seed):
    random_programs.register_kernels()
    text, x = random_programs.generate(seed), np.int64([1, -2, 2**40])
    placed = mlrt.parse(text).with_options(device=DEVICES[seed % 4], timeout=120)
    for fault in map(np.int64, (-1, 1, 3)):
        try:
            wanted = interpret(parse(text), "main", [x, fault])
        except mlrt.KernelError:
            continue
        np.testing.assert_array_equal(list(placed(x, fault).values()), wanted, strict=True)
