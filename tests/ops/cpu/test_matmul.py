"""Native matrix multiplication against NumPy."""

import numpy as np
import pytest

import mlrt
from tests.helpers import check, floats, function_of
from tests.ops.cpu.common import layouts, native


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((7, 5), (5, 17)),
        ((150, 385), (385, 33)),
        ((3, 1, 13), (13, 70)),
        ((2, 1, 11, 800), (3, 800, 16)),
        ((5, 9), (4, 9, 130)),
        ((4, 1, 9), (4, 9, 3)),
    ],
)
def test_matmul(threads, native_plans, left, right):
    a, b = floats(*left), floats(*right, seed=1)
    want = a.astype(np.float64) @ b
    for x, y in zip(layouts(a), layouts(b), strict=True):
        for constant in ([], [1]):
            stack = (None,) * (x.ndim == 2)  # Two plain matrices would go to BLAS.
            got = native(threads, "np.matmul", x[stack], y, constant=constant).reshape(want.shape)
            np.testing.assert_allclose(got, want.astype("f4"), 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("columns", [1, 5])
def test_a_long_reduction_axis_keeps_its_digits(threads, columns):
    a, b = (np.full(shape, 0.1, "f4") for shape in [(2, 500_003), (500_003, columns)])
    np.testing.assert_allclose(native(threads, "np.matmul", a, b, constant=[1]), 5000.03, 2e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
async def test_results_do_not_depend_on_the_workers(dtype):
    a, b = floats(700, 200, dtype=dtype), floats(200, 130, seed=1, dtype=dtype)
    body = """%m = np.matmul(%a, %b) %s = np.sum(%m) {axis = [1], keepdims = true}
        %r = np.add(%m, %s) return %r"""
    (want,) = check(function_of(body, a, b), a, b, tolerance=1e-3)
    for workers in (1, 3):
        async with mlrt.open_runtime(workers) as runtime:
            got = await runtime.run(mlrt.parse(function_of(body, a, b)), a, b)
        np.testing.assert_array_equal(got["output_0"], want)
