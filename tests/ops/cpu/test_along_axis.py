"""Native reads and writes along an axis, against NumPy."""

import numpy as np
import pytest

import mlrt
from tests.helpers import floats
from tests.ops.cpu.common import layouts, native

pytestmark = pytest.mark.usefixtures("native_plans")


def indices_into(size, *shape):
    return np.random.default_rng(0).integers(-size, size, shape)


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [
        ((6, 10), (6, 1), 1),
        ((6, 10), (9, 10), 0),
        ((3, 5, 4), (1, 7, 4), -2),
        ((1, 5, 4), (3, 5, 2), 2),
        ((7,), (3,), 0),
    ],
)
def test_takes(threads, shape, index_shape, axis):
    indices = indices_into(shape[axis], *index_shape).astype(np.int32)
    for x in layouts(floats(*shape)):
        got = native(threads, "np.take_along_axis", x, indices, axis=axis)
        np.testing.assert_array_equal(got, np.take_along_axis(x, indices, axis), strict=True)


def test_a_take_without_broadcasting_reads_a_corner(threads):
    x, indices = floats(5, 6), indices_into(6, 3, 2)
    got = native(threads, "np.take_along_axis", x, indices, axis=1, broadcast=False)
    np.testing.assert_array_equal(got, np.take_along_axis(x[:3], indices, 1), strict=True)


@pytest.mark.parametrize("combine", ["set", "add"])
@pytest.mark.parametrize(("index_shape", "axis"), [((3, 5, 1), -1), ((3, 1, 4), 1)])
def test_puts(threads, index_shape, axis, combine):
    x, values = floats(3, 5, 4), floats(*index_shape)
    indices, want = indices_into(x.shape[axis], *index_shape), x.copy()
    old = np.take_along_axis(x, indices, axis)
    np.put_along_axis(want, indices, values + old if combine == "add" else values, axis)
    got = native(threads, "np.put_along_axis", x, indices, values, axis=axis, combine=combine)
    np.testing.assert_array_equal(got, want, strict=True)


def loss(x, labels):
    return -np.take_along_axis(mlrt.nn.log_softmax(x), labels[:, None], 1).mean()


@pytest.mark.parametrize("function", [loss, mlrt.grad(loss)])
def test_a_cross_entropy_is_native_and_checks_its_labels(function):
    x, labels = floats(600, 100), indices_into(100, 600)
    program = mlrt.trace(function, x, labels)
    assert [region.backend for region in program.explain().regions] == ["native"]
    for label in (100, -101):
        labels[3] = label
        with pytest.raises(mlrt.KernelError, match=f"index {label} is out of bounds"):
            program.run_sync(x, labels)
