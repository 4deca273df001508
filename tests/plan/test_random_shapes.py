"""Random programs of symbolic shapes, each run at many shapes in a random order.

A result has to match the reference interpreter's, and to have the same bits as from a program that
has seen no other shape. The long form: python -m tests.plan.test_random_shapes 0 2000
"""

import contextlib
import os
import random
import sys

import numpy as np
import pytest

import mlrt
from mlrt.ir.interpreter import interpret
from mlrt.passes.rejoin import unsplit
from tests.helpers import floats
from tests.native_fixtures import fence_native_plans
from tests.ops.cpu.common import fenced, layouts
from tests.plan.test_random_programs import check_many

# Around 0 and 1, the widths of vectors and panels, and the ends of buckets.
SMALL = [0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33]
LARGE = [127, 128, 129, 513, 1024, 1025]
FIXED = [1, 2, 3, 8, 12, 16, 24, 48]
MAX_ELEMENTS = 60_000


class Steps:
    """Each `add_` method makes a tracer from `x`, or fails if that has the wrong shape."""

    def __init__(self, seed, *inputs):
        self.rng, self.values = random.Random(seed), list(inputs)

    def weights(self, *shape):
        return (
            floats(*shape, seed=self.rng.randrange(99)) / np.float32(max(shape, default=1)) ** 0.5
        )

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def key(self, x, *choices):
        return (*[slice(None)] * self.axis(x), self.rng.choice(choices))

    def add_binary(self, x):
        other = self.rng.choice([x[self.key(x, slice(1), slice(None, None, -1))], *self.values])
        return self.rng.choice([np.add, np.maximum])(x, other)

    def add_activation(self, x):
        return self.rng.choice([mlrt.nn.relu, mlrt.nn.softmax, np.tanh, np.arctan])(x)

    def add_bytes(self, x):
        return ((x > 0).astype(np.int8) * np.int8(3)).astype(np.float32) * x

    def add_matmul(self, x):
        return x @ self.weights(fixed(x.shape[-1]), self.rng.choice(FIXED))

    def add_attention(self, x):
        return mlrt.nn.softmax(np.tanh(x @ np.swapaxes(x, -1, -2))) @ x

    def add_transpose(self, x):
        return np.transpose(x, self.rng.sample(range(x.ndim), x.ndim))

    def add_reshape(self, x):
        shape, at = list(x.shape), self.axis(x)
        merged, split = [shape[at] * shape[at - 1]], [shape[at] // 2, 2]
        if at and self.rng.random() < 0.7:
            return x.reshape(*shape[: at - 1], *merged, *shape[at + 1 :])
        return x[(*[slice(None)] * at, slice(split[0] * 2))].reshape(
            *shape[:at], *split, *shape[at + 1 :]
        )

    def add_slice(self, x):
        slices = (
            slice(1, None),
            slice(None, None, 2),
            slice(None, None, -1),
            slice(-5, -1),
            slice(9),
        )
        return x[self.key(x, *slices, 0, -1)]

    def add_lookup(self, x):
        return np.take(x, np.array(self.rng.choice([[0, -1, 0], [[0, 1], [1, 0]]])), self.axis(x))

    def add_write(self, x):
        key, x = self.key(x, slice(1), slice(1, None, 2), -1), np.tanh(x)
        x[key] = x[key] * 2 if self.rng.random() < 0.7 else 1
        return x

    def add_join(self, x):
        if self.rng.random() < 0.3:
            return np.tile(x, self.rng.choices([1, 2], k=x.ndim))
        return self.rng.choice([np.concatenate, np.stack])([x, np.tanh(x)], self.axis(x))

    def add_pad(self, x):
        widths = [self.rng.choices([0, 0, 1, 2], k=2) for _ in x.shape]
        return np.pad(x, widths, self.rng.choice(["constant", "constant", "edge", "reflect"]))

    def add_reduction(self, x):
        axes = tuple({self.axis(x), self.axis(x)})
        return self.rng.choice([np.mean, np.max])(x, axes, keepdims=self.rng.random() < 0.5)

    def add_sizes(self, x):
        size = x.shape[-1]
        ramp = (np.arange(size, like=x) / size).astype(np.float32)
        return mlrt.cond(size > 8, lambda: x + ramp, lambda: x - ramp)

    def add_window(self, x):
        channels, taps = fixed(x.shape[1]), self.rng.choices([1, 2, 3, 3], k=x.ndim - 2)
        options = {"stride": self.rng.choice([1, 1, 2]), "padding": self.rng.choice(["same", 1, 0])}
        kind = self.rng.choice(["pool", "conv", "conv", "depthwise", "transpose"])
        if kind == "pool":
            options["padding"] = self.rng.choice(["same", 0])
            return self.rng.choice([mlrt.nn.max_pool, mlrt.nn.average_pool])(x, taps, **options)
        if kind == "depthwise":
            return mlrt.nn.conv(x, self.weights(channels, 1, *taps), groups=channels, **options)
        if kind == "transpose":
            return mlrt.nn.conv_transpose(x, self.weights(channels, 8, *taps), stride=2)
        return mlrt.nn.conv(x, self.weights(self.rng.choice(FIXED), channels, *taps), **options)

    def add_resize(self, x):
        size = [self.rng.choice([n * 2, n + 3, 5]) for n in x.shape[2:]]
        return mlrt.nn.resize(x, size, mode=self.rng.choice(["nearest", "linear", "cubic"]))

    def add_loop(self, x):
        backwards, length = self.rng.random() < 0.4, x.shape[0]

        def trip(state):
            at, total, rows = state
            row = length - 1 - at if backwards else at
            total, rows = np.tanh(total * 0.5 + x[row]), rows.copy()
            rows[row] = total
            return at + 1, total, rows

        initial = (0, np.tanh(x.sum(0)), x)
        return mlrt.while_loop(lambda state: state[0] < length, trip, initial)[2]

    def add_conditional_loop(self, x):
        collects, length = self.rng.random() < 0.5, x.shape[0]

        def trip(state):
            at, left, total, rows = state
            total = np.tanh(total * 0.5 + x[at])
            if collects:
                rows.append(total)
            return at + 1, left - 1, total, rows

        # Rounding cannot change `left`, and so the trips. As an integer, it is a counter.
        left = (self.values[0] > 0.5).sum().astype(self.rng.choice(["f4", "f4", "f4", "i8"]))
        initial = (0, left, np.tanh(x.sum(0)), mlrt.TensorList([x.sum(0)]))
        test = lambda state: (state[0] < length) & (state[1] > 0)  # noqa: E731
        if collects:
            return mlrt.while_loop(test, trip, initial)[3].stack()
        return mlrt.while_loop(test, lambda s: trip((*s, None))[:3], initial[:3])[2] + x

    def add_search(self, x):
        exact = self.rng.choice(self.values[:2])  # Rounding could move another's extreme.
        search = self.rng.choice([np.argmax, np.argmin, np.any, np.all])
        exact = exact if search in (np.argmax, np.argmin) else exact > self.rng.choice([-2, 2])
        return search(exact, self.axis(exact), keepdims=True).astype(np.float32) / 99 + x

    def outputs(self):
        ways = [name for name in vars(Steps) if name.startswith("add_")]
        for name in self.rng.choices([*ways, "add_matmul", "add_window", "add_window"], k=9):
            with contextlib.suppress(mlrt.Error, ValueError, IndexError, TypeError):
                made = getattr(self, name)(self.rng.choice(self.values[-2:]))
                if 0 < made.ndim < 6:
                    self.values.append(made)
        return [value * 1.5 for value in self.values[-2:]]


def fixed(size):
    if type(size) is not int:
        raise ValueError("the size is symbolic")
    return size


def random_inputs(rng, dims):
    while True:
        sizes = {
            name: rng.choice(rng.choice([SMALL[2:], SMALL, SMALL[2:], LARGE])) for name in "abc"
        }
        shape = [sizes.get(dim, dim) for dim in dims]
        if np.prod(shape) * max(shape) <= MAX_ELEMENTS * 40 and np.prod(shape) <= MAX_ELEMENTS:
            break
    arrays = [floats(*shape, seed=seed) for seed in (1, 2)]
    return [
        rng.choice(
            [fenced(x), fenced(x, at_start=True), x, *layouts(x)][: 9 if rng.random() < 0.3 else 3]
        )
        if x.size
        else x
        for x in arrays
    ]


def run(engine, program, inputs):
    return list(engine.run_sync(program._entry, inputs, {}, None).values())


def check(seed, engines, shapes=8):
    rng = random.Random(seed)
    dims = [
        rng.choice([*"abc", rng.choice(FIXED), rng.choice(FIXED)]) for _ in range(rng.randint(1, 4))
    ]
    dims[rng.choice([0, -1])] = "a"
    if len(dims) > 2 and rng.random() < 0.7:
        dims[1] = rng.choice(FIXED)
    spec = mlrt.TensorSpec(tuple(dims), "float32")
    program = mlrt.trace(lambda x, y: Steps(seed, x, y).outputs(), spec, spec)
    module, engine = program._module, rng.choice(engines)
    for _ in range(shapes):
        inputs = random_inputs(rng, dims)
        where = f"seed {seed}, shape {inputs[0].shape}"
        if program_is_large(program, inputs):
            continue
        try:
            with np.errstate(all="ignore"):
                wanted = interpret(unsplit(module), "main", inputs)
        except mlrt.Error:
            with pytest.raises(mlrt.Error):
                run(engine, program, inputs)
            continue
        results = run(engine, program, inputs)
        for got, want in zip(results, wanted, strict=True):
            limit = 1e-3 * max(1, np.abs(np.nan_to_num(want)).max(initial=0))
            np.testing.assert_allclose(got, want, 0, limit, strict=True, err_msg=where)
        fresh = run(rng.choice(engines), mlrt.Program(module), inputs)
        assert [x.tobytes() for x in fresh] == [x.tobytes() for x in results], where


def program_is_large(program, inputs):
    """Whether the call would take too long for a test, as repeated attention can."""
    with contextlib.suppress(mlrt.Error):
        return (
            program.explain(inputs=dict(zip("xy", inputs, strict=True))).to_dict()["predicted_s"]
            > 0.05
        )
    return False


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_results_do_not_depend_on_earlier_shapes(native_plans, region_runs, templates):
    check_many(range(30), check)
    # Every fresh program plans. Of the others' runs, a good part only patch.
    assert len(region_runs) > 180 and sum(region.op_count > 4 for region in templates) > 90
    assert any(plan.has_conditional_loop for plan in native_plans)


if __name__ == "__main__":
    os.environ["MLRT_NATIVE"] = "strict"
    fence_native_plans(pytest.MonkeyPatch())
    check_many(range(int(sys.argv[1]), int(sys.argv[2])), check)
