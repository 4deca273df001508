"""Random programs as native regions, against the reference interpreter.

The long form: python -m tests.plan.test_random_programs 5000
"""

import contextlib
import os
import random
import sys

import numpy as np
import pytest

import mlrt
from mlrt import passes
from mlrt.calibration.probes import Sketch
from mlrt.ir.interpreter import interpret
from mlrt.passes.rejoin import unsplit
from mlrt.remat import rewriting
from mlrt.runtime.engine import Engine
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.thread_pool import IntraOpPool
from tests.helpers import floats
from tests.native_fixtures import fence_native_plans
from tests.ops.cpu.common import layouts

SIZES = [1, 2, 3, 7, 8, 16, 17, 24, 33, 50]


class ProgramBuilder:
    """Each `add_` method makes one more value from `x`, or fails if that has the wrong shape."""

    def __init__(self, seed):
        self.rng, self.sketch = random.Random(seed), Sketch()
        self.op = self.sketch.op
        shape = self.rng.choices(SIZES, k=self.rng.randint(1, 4))
        shape[0] *= self.rng.choice([1, 1, 9]) if np.prod(shape) < 20_000 else 1
        self.values = [self.input(*shape)]

    def array(self, *shape):
        return floats(*shape, seed=self.rng.randrange(99))

    def input(self, *shape):
        x = self.array(*shape)
        return self.sketch.input(self.rng.choice([x, x, *layouts(x)] if shape else [x]))

    def other(self, *shape, scale=1):
        alike = [value for value in self.values if value.type.shape == shape]
        if scale == 1 and self.rng.random() < 0.6:
            return self.rng.choice(alike) if alike else self.input(*shape)
        return self.sketch.constant(self.array(*shape) * np.float32(scale))

    def axis(self, x):
        return self.rng.randrange(x.type.rank)

    def add_binary(self, x):
        shape = [self.rng.choice([size, size, 1]) for size in x.type.shape]
        other = self.other(*shape[self.rng.randint(0, len(shape)) :])
        return self.op(self.rng.choice(["np.add", "np.maximum"]), x, other)

    def add_activation(self, x):
        return self.op(self.rng.choice(["nn.relu", "nn.softmax"]), x)

    def add_without_a_native_form(self, x):
        return self.op("np.arctan", x)

    def add_matmul(self, x):
        *batch, _, depth = x.type.shape
        batch = [self.rng.choice([n, n, 1]) for n in batch] * self.rng.randint(0, 1)
        scale = self.rng.choice([1, depth**-0.5])
        return self.op(
            "np.matmul", x, self.other(*batch, depth, self.rng.choice(SIZES), scale=scale)
        )

    def add_attention(self, x):
        turned = [*range(x.type.rank - 2), -1, -2]
        scores = self.op(
            "np.matmul", x, self.op("np.transpose", self.other(*x.type.shape), axes=turned)
        )
        return self.op("np.matmul", self.op("nn.softmax", self.op("nn.relu", scores)), x)

    def add_transpose(self, x):
        return self.op("np.transpose", x, axes=self.rng.sample(range(x.type.rank), x.type.rank))

    def add_reshape(self, x):
        at = self.axis(x)
        before, after = x.type.shape[:at], x.type.shape[at + 1 :]
        shape = self.rng.choice([[*before, -1, *after[1:]], [*before, -1, 2, *after]])
        return self.op("np.reshape", x, shape=shape)

    def add_index(self, x):
        parts = self.rng.choices([":", ":", "1:", "::2", "::-1", "0", ":-1"], k=self.axis(x) + 1)
        return self.op("np.getitem", x, key=", ".join(parts))

    def add_lookup(self, x):
        size = x.type.shape[axis := self.axis(x)]
        picks = np.array(self.rng.choices(range(-size, size), k=6), "i4").reshape(2, 3)
        return self.op(
            "np.take", x, self.sketch.input(self.rng.choice([picks, picks[0]])), axis=axis
        )

    def add_join(self, x):
        name = self.rng.choice(["np.concatenate", "np.stack"])
        return self.op(name, x, self.other(*x.type.shape), axis=self.axis(x))

    def add_pad(self, x):
        mode = self.rng.choice(["constant", "constant", "edge", "reflect", "symmetric", "wrap"])
        before, after = (self.rng.choices([0, 0, 1, 2], k=x.type.rank) for _ in "ab")
        fill = self.sketch.constant(np.float32(0.5))
        return self.op("np.pad", x, fill, before=before, after=after, mode=mode)

    def add_reduction(self, x):
        name, axes = self.rng.choice(["np.mean", "np.max"]), {self.axis(x), self.axis(x)}
        return self.op(name, x, axis=sorted(axes), keepdims=self.rng.random() < 0.5)

    def add_window(self, x):
        channels, taps = x.type.shape[1], self.rng.choices([1, 1, 3], k=x.type.rank - 2)
        given = {"strides": self.rng.choices([1, 1, 2], k=len(taps)), "padding": "same_upper"}
        if self.rng.random() < 0.3:
            return self.op("nn.max_pool", x, window=taps, **given)
        groups, made = self.rng.choice([(1, self.rng.choice(SIZES)), (channels, channels)])
        weights = self.other(made, channels // groups, *taps, scale=0.2)
        return self.op("nn.conv", x, weights, groups=groups, **given)

    def module(self):
        ways = [name for name in vars(ProgramBuilder) if name.startswith("add_")]
        for name in self.rng.choices([*ways, "add_binary", "add_matmul", "add_window"], k=14):
            with contextlib.suppress(mlrt.Error, ValueError, IndexError):
                made = getattr(self, name)(self.rng.choice(self.values[-2:]))
                if 0 < made.type.size < 300_000 and made.type.rank:
                    self.values.append(made)
        return self.sketch.module(*self.values[-2:], self.rng.choice(self.values))


def check(seed, engines):
    builder = ProgramBuilder(seed)
    module, inputs = builder.module(), builder.sketch.inputs
    entry = mlrt.Program(passes.optimize(module))._entry
    budgeted = mlrt.Program(
        rewriting.split_and_freeze(unsplit(entry.module), {"main": False})
    )._entry
    runs = [*((engine, entry) for engine in engines), (engines[0], budgeted)]
    first, *others = (list(e.run_sync(each, inputs, {}, None).values()) for e, each in runs)
    for got, want in zip(first, interpret(module, "main", inputs), strict=True):
        limit = 1e-3 * max(1, np.abs(want).max())
        np.testing.assert_allclose(got, want, 0, limit, strict=True, err_msg=f"seed {seed}")
        assert not any(np.shares_memory(got, x) for x in inputs)
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in first], f"seed {seed}"


def check_many(seeds, check=check):
    engines = [Engine(1), Engine(3)]
    try:
        for seed in seeds:
            check(seed, engines)
    finally:
        for engine in engines:
            engine.pool.close()


def test_results_are_right_and_the_same_however_they_are_scheduled(native_plans, region_runs):
    check_many(range(120))
    # A plan that fails is an error in strict mode, and these ran to their ends.
    assert sum(region.op_count > 4 for region in region_runs) > 250


def test_the_check_fails_if_native_plans_do(native_plans, monkeypatch):
    monkeypatch.setattr(IntraOpPool, "launch", lambda *_: Status.INDEX_OUT_OF_RANGE)
    with pytest.raises(mlrt.KernelError, match="failed where NumPy did not"):
        check_many(range(5))


if __name__ == "__main__":
    os.environ["MLRT_NATIVE"] = "strict"
    fence_native_plans(pytest.MonkeyPatch())
    check_many(range(int(sys.argv[1])))
