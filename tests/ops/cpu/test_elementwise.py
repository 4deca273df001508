"""Elementwise microkernels against NumPy, on awkward sizes, layouts and values."""

import math

import ml_dtypes
import numpy as np
import pytest

import mlrt
from mlrt_ops.kernels import KERNELS
from tests.helpers import check, floats, function_of
from tests.ops.cpu.common import layouts, native

SPECIAL = [
    *(0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan),
    *(1e-40, 3e38, -3e38, 88.7, -103.0, 0.5, 2.5),
]
NEED_A_CONSTANT = ["power", "floor_divide", "remainder", "left_shift", "right_shift"]
TRANSCENDENTAL = [np.exp, np.expm1, np.log, np.log2, np.log1p, np.tanh, np.sin, np.cos, np.tan]
DTYPES = ["f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.array([*SPECIAL, *floats(23) * 5], dtype)
    if dtype.kind == "b":
        return np.arange(19) % 3 == 0
    info = np.iinfo(dtype)
    return np.array([info.min, info.max, info.min + 1, *range(17)], dtype)


@pytest.mark.parametrize(
    "name", [n for n, k in KERNELS.items() if k.scalar_expr and not k.attributes]
)
def test_a_scalar_expression_means_what_the_kernel_does(threads, name):
    kernel = KERNELS[name]
    count = kernel.arity[0]
    mixes = [[dtype] * count for dtype in DTYPES] + [
        ["i1", "f4", "u1"][:count],
        ["u1", "i4", "i1"][:count],
    ]
    compiled = 0
    for mix in mixes:
        # Each operand varies along its cancellable axis, so every combination of values occurs.
        operands = [edge_values(d).reshape(-1, *[1] * axis) for axis, d in enumerate(mix)]
        if (got := native(threads, name, *operands)) is not None:
            compiled += 1
            with np.errstate(all="ignore"):
                want = kernel.bind(operands, {})(*operands)
            if want.dtype.kind == "f":
                info = np.finfo(want.dtype)
                np.testing.assert_allclose(
                    got, want, 8 * info.eps, info.smallest_normal, strict=True
                )
            else:
                np.testing.assert_array_equal(got, want, strict=True)
    assert compiled or name[3:] in NEED_A_CONSTANT


@pytest.mark.parametrize("name", NEED_A_CONSTANT)
@pytest.mark.parametrize("dtype", ["i1", "i4", "u1", "u8"])
def test_scalar_expressions_that_need_a_constant(threads, name, dtype):
    x = np.concatenate([edge_values(dtype), -edge_values(dtype)])
    got = native(threads, f"np.{name}", x, np.array(3, dtype))
    np.testing.assert_array_equal(got, getattr(np, name)(x, 3), strict=True)
    assert (
        native(threads, f"np.{name}", x, np.array(0 if "shift" not in name else 64, dtype)) is None
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_read_rounded_and_written_exactly(threads, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    shuffled = np.random.default_rng(0).permutation(every)
    with np.errstate(all="ignore"):
        wide = every.astype("f4")
        between = wide[1:] / 2 + wide[:-1] / 2
        ties = np.concatenate([between, np.nextafter(between, np.inf), np.float32([65520, 3e38])])
        pairs = [
            (native(threads, "np.astype", every, dtype=wide.dtype), wide),
            (native(threads, "np.astype", ties, dtype=every.dtype), ties.astype(dtype)),
            (native(threads, "np.multiply", every, shuffled), every * shuffled),
            (native(threads, "np.less", every, shuffled), every < shuffled),
        ]
        for got, want in pairs:
            numbers = want == want
            assert got.dtype == want.dtype and np.array_equal(got == got, numbers)
            assert got[numbers].tobytes() == want[numbers].tobytes()
    assert (
        native(threads, "np.astype", np.ones(20), dtype=every.dtype) is None
    )  # It would round twice.


@pytest.mark.parametrize("target", DTYPES)
def test_casts(threads, target):
    for source in DTYPES:
        x = edge_values(source)
        if x.dtype == target:
            continue
        got = native(threads, "np.astype", x, dtype=np.dtype(target))
        if x.dtype.kind == "f" and target == "u8":
            assert got is None
            continue
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(got, x.astype(target), strict=True)


@pytest.mark.parametrize(
    ("name", "exact", "dtype"),
    [(f"np.{f.__name__}", f, d) for f in TRANSCENDENTAL for d in ("f4", "f8")]
    + [("nn.erf", np.vectorize(math.erf), d) for d in ("f4", "f8")]
    + [("np.log10", np.log10, "f4")],
)
def test_transcendentals_are_within_four_ulps(threads, name, exact, dtype):
    info = np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 20_000)
    x = np.concatenate([sizes, -sizes, np.linspace(-110, 110, 20_001), np.linspace(-5, 5, 20_001)])
    turns = np.geomspace(1, 1e6, 5000).round() * (np.pi / 2)  # Where reducing an angle cancels.
    x = np.concatenate([x, turns, np.linspace(-750, 750, 5000), [88.72, 709.78]]).astype(dtype)
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(
        native(threads, name, x), want, 4 * info.eps, 2 * info.smallest_subnormal
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_values_that_people_count_on_are_exact(threads, dtype):
    zeros = np.array([0.0, -0.0], dtype)
    for name in ("sin", "cos", "tan", "exp", "expm1", "log1p", "tanh"):
        assert native(threads, f"np.{name}", zeros).tobytes() == getattr(np, name)(zeros).tobytes()
    whole = np.arange(-120, 120).astype(dtype)
    assert np.array_equal(native(threads, "np.log2", 2**whole), whole)
    assert native(threads, "np.log10", np.float32(10) ** np.float32(range(11))).tolist() == [
        *range(11)
    ]


def test_a_long_sum_is_as_accurate_as_numpys(threads):
    x = np.full(4_000_000, 0.1)
    assert native(threads, "np.sum", x) == pytest.approx(math.fsum(x), rel=5e-14)


@pytest.mark.parametrize(
    "shape", [(1,), (15,), (3, 16), (5, 1), (9001, 3), (2, 3, 4, 33), (70_001,), (500, 301)]
)
def test_rows_of_any_length_and_layout(threads, native_plans, shape):
    x = floats(*shape) * 4
    scale, bias = floats(shape[-1], seed=1), floats(*shape[:-1], 1, seed=2)
    for name, operands, attributes in [
        ("nn.softmax", [], {}),
        ("nn.layer_norm", [scale, bias], {}),
        ("nn.gelu", [], {"approximate": "tanh"}),
        ("np.subtract", [bias], {}),
        *(
            (f"np.{r}", [], {"axis": (-1,), "keepdims": r in ("sum", "max")})
            for r in ("sum", "mean", "max", "min")
        ),
    ]:
        wide = [operand.astype(np.float64) for operand in (x, *operands)]
        want = KERNELS[name].bind(wide, attributes)(*wide)
        for view in layouts(x):
            got = native(threads, name, view, *operands, **attributes)
            np.testing.assert_allclose(got, want, 1e-5, 1e-4 if name == "np.sum" else 1e-5)
            assert got.shape == want.shape


def test_nan_and_infinity_in_rows(threads):
    x = np.tile(floats(40), (4, 1))
    x[0, 3], x[1, 39], x[2], x[3, :20] = np.nan, np.inf, -np.inf, -np.inf
    for name, attributes in [("nn.softmax", {}), ("np.max", {"axis": (1,), "keepdims": True})]:
        with np.errstate(all="ignore"):
            want = KERNELS[name].bind([x], attributes)(x)
        np.testing.assert_allclose(native(threads, name, x, **attributes), want, 1e-6)


def test_values_that_cross_several_reductions(launches):
    x, y = floats(300, 77), floats(77, seed=1)
    body = """
      %e = np.exp(%a)
      %t = np.tanh(%b)
      %s = np.sum(%e) {axis = [-1], keepdims = true}
      %u = np.add(%e, %t)
      %v = np.divide(%u, %s)
      %m = np.max(%v) {axis = [1], keepdims = true}
      %w = np.multiply(%v, %e)
      %k = np.mean(%m) {axis = [1], keepdims = true}
      %r = np.subtract(%w, %k)
      return %r"""
    check(function_of(body, x, y), x, y, tolerance=1e-5)
    assert launches


def test_large_kernels_are_split_and_small_ones_compile_nothing(launches):
    program = mlrt.parse(
        function_of("%e = np.exp(%a) %r = np.add(%e, %a) return %r", types=["tensor<?xf32>"])
    )
    program.run_sync(floats(100))
    assert launches == []
    program.run_sync(floats(1_000_000))
    assert launches == [1]


def test_erf_is_native_as_soon_as_going_element_by_element_is_slower(launches):
    program = mlrt.trace(mlrt.nn.gelu, mlrt.TensorSpec(("n",), "float32"))
    program.run_sync(floats(20))
    assert launches == []
    program.run_sync(floats(300))
    assert launches == [0]
