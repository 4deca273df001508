"""A buffer is written to in place only where nothing else can read it."""

import numpy as np
import pytest

import mlrt
from tests.heap import heap_use
from tests.helpers import floats

SIZE = 5000  # Enough that ufuncs reuse their operands too.


def fill_rows(x):
    z = x + 1
    for row in range(1, 9):
        z[row] = z[row - 1] * 2
        z[row] += z[0]
        np.add.at(z, [row, row], x[0])
    return z


def fill_in_a_loop(x):
    def step(state):
        row, z = state
        return row + 1, with_item(z, row, z[row - 1] * 2)

    return mlrt.while_loop(lambda state: state[0] < 9, step, (1, x))[1]


def loop_with_alias(x, carry):
    """A loop that updates one buffer, and carries a second value that may alias it.

    `carry(before, after, other)` gives that value, from the buffer before and after the update.
    """

    def step(state):
        index, z, other = state
        new = with_item(z, index, other[-1 - index] + other[index - 1])
        return index + 1, new, carry(z, new, other)

    start = np.arctan(x)
    return start, *mlrt.while_loop(lambda state: state[0] < 4, step, (1, start, start))[1:]


@pytest.mark.parametrize(
    "function", [fill_rows, fill_in_a_loop, lambda x: np.cbrt(np.arctan(np.sinh(x)))]
)
def test_a_chain_of_changes_needs_one_buffer(function):
    x = floats(500, 500)
    x.flags.writeable = False
    program = mlrt.trace(function, x)
    np.testing.assert_allclose(program.run_sync(x)["output_0"], function(x), 1e-5, 1e-3)
    assert heap_use(lambda: program.run_sync(x)).peak < 1.5 * x.nbytes


def with_item(z, key=0, values=7):
    z = z.copy()  # A traced copy is free, so the kernel below gets the original buffer.
    z[key] = values
    return z


def retain_in_a_user_kernel(x):
    retained = []

    @mlrt.kernel("test.hold", results=[mlrt.TensorSpec((), "float32")])
    def hold(z):
        retained.append(z)
        return np.float32(1)

    @mlrt.kernel("test.held", results=[mlrt.TensorSpec((SIZE,), "float32")])
    def give_back(_):
        return retained.pop().copy()

    z = np.arctan(x)
    return give_back(with_item(z, 0, hold(z)))


def permute_by_itself(x):
    z = np.argsort(x)
    return with_item(z, z.copy(), np.arange(SIZE))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (with_item(x), np.cbrt(x[::-1])),
        lambda x: (z := np.arctan(x), with_item(z), np.cbrt(z)),
        lambda x: (view := np.arctan(x)[::-1].reshape(-1, 2).T, with_item(view.T.ravel()[::-1])),
        lambda x: (lambda z: (z[:9], np.cbrt(z)))(np.arctan(x)),
        lambda x: (lambda z: (lambda head: head + with_item(z)[:9])(z[:9]))(np.arctan(x)),
        lambda x: (lambda z: with_item(z, slice(None, None, 2), z[: SIZE // 2]))(np.arctan(x)),
        lambda x: (lambda z: np.hypot(z, z[::-1]))(np.arctan(x)),
        lambda x: with_item(np.arange(SIZE, dtype="f4", like=x), 0, x[0]),
        lambda x: loop_with_alias(x, lambda before, after, other: other),
        lambda x: loop_with_alias(x, lambda before, after, other: before),
        lambda x: loop_with_alias(x, lambda before, after, other: after),
        lambda x: loop_with_alias(x, lambda before, after, other: after[::-1]),
        permute_by_itself,
        retain_in_a_user_kernel,
    ],
)
def test_what_is_still_needed_is_left_alone(function):
    x = floats(SIZE)
    x.flags.writeable = False
    program, wanted = mlrt.trace(function, x), function(x)
    for _ in range(2):
        got = program.run_sync(x).values()
        for left, right in zip(got, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
            np.testing.assert_array_equal(left, right, strict=True)
