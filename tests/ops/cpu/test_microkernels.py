"""Generated code against NumPy, on awkward sizes, layouts and values."""

import math
import threading

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl

import mlrt
from mlrt_ops.core.threads import KernelCancelled
from mlrt_ops.cpu.thread_pool import IntraOpPool, Segment
from mlrt_ops.host import blas
from mlrt_ops.kernels import KERNELS, einsum, matmul
from mlrt_ops.kernels.matmul import shared_matmul
from mlrt_scheduler.pool import Pool
from tests.helpers import check, floats, function_of
from tests.ops.cpu.common import layouts, native

SPECIAL = [
    *(0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan),
    *(1e-40, 3e38, -3e38, 88.7, -103.0, 0.5, 2.5),
]
NEED_A_CONSTANT = ["power", "floor_divide", "remainder", "left_shift", "right_shift"]
TRANSCENDENTAL = [np.exp, np.expm1, np.log, np.log2, np.log1p, np.tanh, np.sin, np.cos, np.tan]
DTYPES = ["f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"]


def awkward(dtype):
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
def test_formula_means_what_the_kernel_does(threads, name):
    kernel = KERNELS[name]
    count = kernel.arity[0]
    mixes = [[dtype] * count for dtype in DTYPES] + [
        ["i1", "f4", "u1"][:count],
        ["u1", "i4", "i1"][:count],
    ]
    compiled = 0
    for mix in mixes:
        # Each operand varies along its own axis, so every combination of values occurs.
        operands = [awkward(d).reshape(-1, *[1] * axis) for axis, d in enumerate(mix)]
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
def test_formulas_that_need_a_constant(threads, name, dtype):
    x = np.concatenate([awkward(dtype), -awkward(dtype)])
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
        x = awkward(source)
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
    for name, operands, given in [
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
        want = KERNELS[name].bind(wide, given)(*wide)
        for view in layouts(x):
            got = native(threads, name, view, *operands, **given)
            np.testing.assert_allclose(got, want, 1e-5, 1e-4 if name == "np.sum" else 1e-5)
            assert got.shape == want.shape


def test_nan_and_infinity_in_rows(threads):
    x = np.tile(floats(40), (4, 1))
    x[0, 3], x[1, 39], x[2], x[3, :20] = np.nan, np.inf, -np.inf, -np.inf
    for name, given in [("nn.softmax", {}), ("np.max", {"axis": (1,), "keepdims": True})]:
        with np.errstate(all="ignore"):
            want = KERNELS[name].bind([x], given)(x)
        np.testing.assert_allclose(native(threads, name, x, **given), want, 1e-6)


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
def test_matrix_products(threads, native_plans, left, right):
    a, b = floats(*left), floats(*right, seed=1)
    want = a.astype(np.float64) @ b
    for x, y in zip(layouts(a), layouts(b), strict=True):
        for constant in ([], [1]):
            stack = (None,) * (x.ndim == 2)  # Two plain matrices would go to BLAS.
            got = native(threads, "np.matmul", x[stack], y, constant=constant).reshape(want.shape)
            np.testing.assert_allclose(got, want.astype("f4"), 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1030, 40), (40, 530)),
        ((5, 90, 200), (200, 199)),
        ((7, 7000), (7000, 350)),
        ((1100, 1999), (1999,)),
    ],
)
def test_blas_products_in_tiles(threads, left, right):
    a, b = floats(*left, dtype="f8"), floats(*right, seed=1, dtype="f8")
    np.testing.assert_allclose(shared_matmul(threads, a, b), a @ b, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "i4", "?"])
def test_a_deep_product_is_summed_in_steps_that_can_be_cancelled(threads, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_STEP_PRODUCTS", 1)
    monkeypatch.setattr(matmul, "_STEP_INTEGER_PRODUCTS", 1)
    a, b = floats(2, 9, 700, dtype=dtype), floats(700, 5, seed=1, dtype=dtype)
    matmul._in_steps(threads := threads.for_one_call(), a, b, out := np.empty((2, 9, 5), dtype))
    np.testing.assert_allclose(out, a @ b, 1e-9, 1e-9)
    threads.cancel_flag[0] = 1
    with pytest.raises(KernelCancelled):
        matmul._in_steps(threads, a, b, out)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("ij,kj->ik", (23, 4), (6, 4)),
        ("ij,kj", (6, 4), (23, 4)),
        ("bij,bjk->kbi", (23, 3, 4), (1, 4, 5)),
        ("...j,j...->...", (2, 23, 4), (4, 23)),
        ("ii,j->ji", (23, 23), (3,)),
        (",i", (), (23,)),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i4"])
def test_einsum_in_pieces(threads, subscripts, left, right, dtype, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_STEPS", 1)
    monkeypatch.setattr(einsum, "_TASK_ROWS", 5)
    a, b = floats(*left, dtype=dtype), floats(*right, seed=1, dtype=dtype)
    tuned = KERNELS["np.einsum"].tune([None, None], subscripts=subscripts)
    want = np.einsum(subscripts, a, b)
    np.testing.assert_allclose(tuned(threads, a, b), want, 1e-2, 1e-2, strict=True)


@pytest.mark.parametrize("subscripts", ["ij,kj->ik", "ji,jk->ki", "ij,jk->ik", "ij,kj->ij"])
def test_einsum_of_a_matrix_with_itself(threads, subscripts, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_STEPS", 1)
    a = floats(400, 400)
    tuned = KERNELS["np.einsum"].tune([None, None], subscripts=subscripts)
    np.testing.assert_allclose(tuned(threads, a, a), np.einsum(subscripts, a, a), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk,kl->li", [(40, 30), (30, 50), (50, 20)]),
        ("...ij,...jk,k", [(6, 1, 40, 30), (5, 30, 50), (50,)]),
        ("ij,jk,ki,ll->", [(40, 30), (30, 50), (50, 40), (3, 3)]),
        ("bi,ijk,bj->bk", [(60, 20), (20, 30, 40), (1, 30)]),
    ],
)
def test_einsum_of_several_operands_in_pieces(threads, subscripts, shapes, monkeypatch):
    monkeypatch.setattr(einsum, "_TASK_STEPS", 1)
    monkeypatch.setattr(einsum, "_TASK_ROWS", 7)
    operands = [floats(*shape, seed=at, dtype="f8") for at, shape in enumerate(shapes)]
    tuned = KERNELS["np.einsum"].tune([None] * len(shapes), subscripts=subscripts)
    want = np.einsum(subscripts, *operands)
    np.testing.assert_allclose(tuned(threads, *operands), want, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize(
    ("kernel", "options", "operands"),
    [
        ("np.einsum", {"subscripts": "ij,jk,kl"}, [floats(60, 60)] * 3),
        (
            "nn.non_max_suppression",
            {},
            [floats(1, 9, 4), floats(1, 1, 9), np.int64(9), np.float32(0.5), np.float32(-9)],
        ),
    ],
)
def test_kernels_of_many_steps_stop_when_cancelled(threads, kernel, options, operands):
    tuned, own = KERNELS[kernel].tune([None] * len(operands), **options), threads.for_one_call()
    np.testing.assert_allclose(
        tuned(own, *operands), KERNELS[kernel].run(*operands, **options), 1e-3, 1e-3
    )
    own.cancel_flag[0] = 1
    with pytest.raises(KernelCancelled):
        tuned(own, *operands)


def test_a_matrix_times_its_transpose_is_exactly_symmetric(threads):
    a = floats(1100, 20)
    got = shared_matmul(threads, a, a.T)
    np.testing.assert_allclose(got, a @ a.T, 1e-4, 1e-4)
    assert np.array_equal(got, got.T)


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


def test_an_error_in_a_shared_piece_reaches_the_owner(threads):
    def piece(index):
        if index == 5:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(piece, 40)


def test_blas_is_limited_only_while_in_use():
    def blas_threads():
        return {
            entry["num_threads"]
            for entry in threadpoolctl.threadpool_info()
            if entry["user_api"] == "blas"
        }

    if not blas_threads():
        pytest.skip("this NumPy's BLAS cannot be controlled")
    with threadpoolctl.threadpool_limits(2):
        with blas.one_thread:
            assert blas_threads() == {1}
        seen = []

        def use():
            with blas.one_thread:
                seen.append(blas_threads())

        worker = threading.Thread(target=use)  # threadpoolctl itself ignores a second thread.
        worker.start()
        worker.join()
        assert seen == [{1}]
        a = floats(200, 200, dtype="f8")
        check(function_of("%r = np.matmul(%a, %a) return %r", a), a, tolerance=1e-9)
        assert blas_threads() == {2}


def test_a_helper_that_is_leaving_comes_back_for_the_next_tape(monkeypatch):
    pool, served = Pool(2), []
    threads, leaving, asked, back = IntraOpPool(pool), *(threading.Event() for _ in range(3))

    def serve(*_):
        served.append(1)
        (back if served[1:] else leaving).set()
        asked.wait()

    monkeypatch.setattr("mlrt_ops.cpu.thread_pool._entry_points", lambda: (lambda *_: 0, serve))
    threads.launch(b"", (), Segment(b"", 1, 0, range(0)), None)
    leaving.wait()
    threads.launch(b"", (), Segment(b"", 1, 0, range(0)), None)
    asked.set()
    assert back.wait(60)
    pool.close()
    assert served == [1, 1]
