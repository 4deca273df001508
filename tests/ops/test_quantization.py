"""The quantization kernels against exact arithmetic, and values that TensorFlow 2.22 gave."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import mlrt
from mlrt_ops.core.types import type_of
from mlrt_ops.kernels.quantization import multiply_fixed
from tests.helpers import check, floats, function_of
from tests.ops.cpu.common import native

F32, I8, U8 = np.float32, np.int8, np.uint8


def run(kernel, *operands, attributes="", fixed=()):
    """Run a compiled kernel, and check it against the interpreter. `fixed` are constants."""
    arrays = [np.asarray(x) for x in operands]
    names, lines = [f"%{chr(97 + i)}" for i in range(len(arrays))], []
    for i in fixed:
        names[i], type = f"%k{i}", type_of(arrays[i])
        lines.append(
            f'%k{i} = np.const() {{value = dense<"0x{arrays[i].tobytes().hex()}"> : {type}}}'
        )
    lines += [f"%y = {kernel}({', '.join(names)}) {{{attributes}}}", "return %y"]
    return check(function_of("\n".join(lines), *arrays), *arrays)[0]


def random_integers(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max + 1, shape).astype(dtype)


@pytest.mark.parametrize("repeats", [1, 50_000])
@pytest.mark.parametrize(
    ("rounding", "want"),
    [("even", [-1, 1, 1, 1, 3, 127, -128, -128]), ("away", [-1, 0, 1, 2, 4, 127, -128, -128])],
)
def test_ties_and_saturation(rounding, want, repeats):
    x = np.tile(F32([-3, -1, 0.99999994, 1, 5, np.inf, -1e30, np.nan]), repeats)
    got = run("nn.quantize", x, F32(2), I8(1), attributes=f'rounding = "{rounding}"')
    assert got.tolist() == want * repeats


@pytest.mark.parametrize("dtype", [I8, U8, np.int16, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("layout", "shape"), [("", ()), ("axis = 0", (4,)), ("axis = 1, block_size = 4", (4, 2))]
)
def test_a_round_trip_loses_nothing(dtype, layout, shape):
    q, zeros, scales = (
        random_integers(dtype, 4, 7),
        random_integers(dtype, *shape),
        np.abs(floats(*shape)) + F32(0.1),
    )
    spread = (
        x.reshape(4, -1).repeat(4 if len(shape) > 1 else 7, 1)[:, :7] if shape else x
        for x in (zeros, scales)
    )
    zero, scale = spread
    real = run("nn.dequantize", q, scales, zeros, attributes=layout)
    np.testing.assert_array_equal(real, (q.astype(F32) - zero.astype(F32)) * scale)
    np.testing.assert_array_equal(run("nn.quantize", real, scales, zeros, attributes=layout), q)


def test_scales_that_do_not_fit_are_refused():
    with pytest.raises(mlrt.ProgramError, match=r"shape \[3\] does not fit shape \[2, 3\]"):
        run("nn.quantize", floats(2, 3), floats(3), I8(0), attributes="axis = 0")


@pytest.mark.parametrize(
    ("dtype", "attributes", "want"),
    [
        (I8, 'mode = "min_combined"', [-3.3, 0.2764709, 0.7]),
        (I8, 'mode = "min_first"', [-3.2941179, 0.2823529, 0.7058823]),
        (I8, 'mode = "scaled"', [-3.3, 2.578125, 3.2742188]),
        (I8, 'mode = "scaled", narrow_range = true', [-3.3259842, 2.5984251, 3.3]),
        (U8, 'mode = "min_combined"', [-3.3, -1.7313724, 0.7]),
        (U8, 'mode = "min_first"', [-3.2941179, -1.7254903, 0.7058821]),
        (U8, 'mode = "scaled"', [0.0, 0.2745098, 0.7]),
    ],
)
def test_tensorflows_modes(dtype, attributes, want):
    q = np.array([np.iinfo(dtype).min, 100, np.iinfo(dtype).max], dtype)
    got = run("nn.dequantize_range", q, F32(-3.3), F32(0.7), attributes=attributes)
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("shift", [0, 5, 31, 32, 40, 62])
@pytest.mark.parametrize("rounding", ["once", "twice"])
def test_fixed_point_products(rounding, shift):
    x, multiplier = np.arange(-600, 600, dtype=np.int32), min(3 << shift >> 3, 3 << 28) or 1

    def exact(number):
        first = shift if rounding == "once" else min(shift, 31)
        value = math.floor(Fraction(number * multiplier, 2**first) + Fraction(1, 2))
        size = math.floor(Fraction(abs(value), 2 ** (shift - first)) + Fraction(1, 2))
        return size if value > 0 else -size

    want = list(map(exact, x.tolist()))
    for shifts, rows in ((np.int32(shift), 1), (np.full(x.shape, shift), 200)):
        operands = np.tile(x, (rows, 1)), np.int32(multiplier), shifts
        assert (
            run("nn.multiply_fixed", *operands, attributes=f'rounding = "{rounding}"')[-1].tolist()
            == want
        )


@pytest.mark.parametrize("lowest_shift", [31, 32])
@pytest.mark.parametrize("columns", [1, 3, 40])
def test_native_requantization_of_any_int32(threads, lowest_shift, columns):
    rng = np.random.default_rng(columns)
    x = rng.integers(-(2**31), 2**31, (600, columns), np.int32) >> rng.integers(
        0, 32, (600, 1), "i4"
    )
    x[0], x[1] = -(2**31), 2**31 - 1
    multiplier, shift = rng.integers(0, 2**31, columns, "i4"), rng.integers(32, 63, columns, "i4")
    multiplier[0], shift[0], multiplier[1::2], shift[2::3] = 2**31 - 1, lowest_shift, 2**30, 33
    operands = x, multiplier, shift
    got = native(threads, "nn.multiply_fixed", *operands, constant=[1, 2], rounding="twice")
    np.testing.assert_array_equal(got, multiply_fixed(*operands, "twice"), strict=True)


@pytest.mark.parametrize("fixed", [(), (1, 3)])
@pytest.mark.parametrize(
    ("left", "right"), [(U8, I8), (I8, U8), (np.int16, I8), (I8, ml_dtypes.int4)]
)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(3, 4, 5), (7, 1801, 45), (0, 300, 300), (3, 0, 2)]
)
def test_integer_matmuls_are_exact(left, right, rows, depth, columns, fixed):
    x, w = random_integers(left, 2, rows, depth), random_integers(right, depth, columns)
    x_zero, w_zero = random_integers(left, rows, 1), random_integers(right, columns)
    got = run("nn.matmul_integer", x, w, x_zero, w_zero, fixed=fixed if depth else ())
    want = (x.astype(int) - x_zero) @ (w.astype(int) - w_zero.astype(int))
    np.testing.assert_array_equal(got, want.astype(np.int32), strict=True)


@pytest.mark.parametrize("fixed", [(), (1, 3)])
def test_the_largest_sums_are_exact(fixed):
    x, w = np.full((1, 3001, 1, 1), 255, U8), np.full((24, 3001, 1, 1), 127, I8)
    assert (run("nn.conv_integer", x, w, U8(0), I8(-128), fixed=fixed) == 255**2 * 3001).all()
    matrices = x[..., 0, 0], w[..., 0, 0].T
    assert (
        run("nn.matmul_integer", *matrices, U8(0), I8(-128), fixed=fixed) == 255**2 * 3001
    ).all()
