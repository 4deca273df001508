"""Every kernel's examples on a device, and hard values in every dtype, against the interpreter.

The long form, with all dtypes and empty operands: MLRT_TEST_LONG=1 pytest tests/devices
"""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest

import mlrt
from mlrt.calibration.probes import Sketch
from mlrt.ir.interpreter import interpret
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.kernel import KernelKind
from mlrt_ops.kernels import KERNELS
from tests.devices.common import DEVICE, DEVICES, host_kernels
from tests.helpers import floats
from tests.ops.examples import cases_of

IS_LONG = os.environ.get("MLRT_TEST_LONG") == "1"
BF16 = ml_dtypes.bfloat16
ALL_DTYPES = ["f2", "f4", "f8", BF16, "i1", "i2", "i4", "i8", "u1", "u4", "u8", "?", "c8"]
DTYPES = list(map(np.dtype, ALL_DTYPES if IS_LONG else ["f4", "i8"]))
TOLERANCES = {"float64": 1e-12, "complex128": 1e-12, "float16": 2e-3, "bfloat16": 2e-2}
UFUNCS = [kernel for kernel in KERNELS.values() if isinstance(kernel.run, np.ufunc)]


def assert_close(got, want, label, scale=0):
    if not isinstance(want, np.ndarray | np.generic):
        want = want.items() if isinstance(want, types.TensorList) else want
        assert repr(got) == repr(want), label
    elif dtypes.is_float(want.dtype) or want.dtype.kind == "c":
        assert got.dtype == want.dtype, label
        tolerance = TOLERANCES.get(want.dtype.name, 2e-5)
        got, want = (
            np.asarray(x).astype("c16" if x.dtype.kind == "c" else "f8") for x in (got, want)
        )
        limit = tolerance * scale + 1e-37  # A device may flush subnormal numbers to zero.
        np.testing.assert_allclose(got, want, tolerance, limit, strict=True, err_msg=label)
    else:
        np.testing.assert_array_equal(got, np.asarray(want), strict=True, err_msg=label)


def compare(calls, device=DEVICE, scale=0):
    """Run the valid ones of `calls` as one placed program. Each is (kernel, operands, attributes).

    Returns the names of those that stayed on the host.
    """
    sketch, results, labels = Sketch(), [], []
    for name, operands, attributes in calls:
        try:
            alone = Sketch()
            result = alone.op(name, *map(alone.input, operands), **attributes)
            interpret(alone.module(result), "main", alone.inputs)
        except mlrt.Error:
            continue
        results.append(sketch.op(name, *map(sketch.input, operands), **attributes))
        labels.append(f"{name} {[str(types.type_of(x)) for x in operands]} {attributes}")
    if not results:
        return set()
    module = sketch.module(*results)
    placed = mlrt.Program(module).with_options(device=device)
    inputs = [x.items() if isinstance(x, types.TensorList) else x for x in sketch.inputs]
    wanted, failures = interpret(module, "main", sketch.inputs), []
    for got, want, label in zip(placed(*inputs).values(), wanted, labels, strict=True):
        try:
            assert_close(got, want, label, scale)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join(failures)
    return set(host_kernels(placed))


def examples_of(kind):
    cases = (case for k in KERNELS.values() if k.kind is kind for case in cases_of(k))
    return [(case.kernel.name, case.operands, case.attributes) for case in cases]


def hard_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        return np.array([0, 1, -2.5j, 3 - 4j], dtype)
    if dtypes.is_float(dtype):
        return np.array([0, -0.0, 0.1, 0.5, 1, -1, -2.5, 3, 7, 30, np.inf, -np.inf, np.nan]).astype(
            dtype
        )
    low, high = dtypes.limits(dtype)
    values = [0, 1, 2, 3, 7, 8, 64, 65, high - 1, high, *([-1, -2, -7, low] if low else [])]
    return np.array(values, dtype)


KINDS = sorted({kernel.kind for kernel in KERNELS.values()} - {KernelKind.RANDOM}, key=str)
# These have to run on the device. A kernel that is new need not.
CORE = """np.add np.power np.astype np.where np.clip nn.gelu nn.relu np.matmul np.einsum nn.conv
nn.conv_transpose nn.max_pool nn.average_pool nn.softmax nn.layer_norm np.take np.sum np.argmax
np.sort nn.top_k np.reshape nn.slice np.pad np.concatenate nn.resize nn.conv_integer np.cumsum
nn.matmul_quantized nn.conv_weights_gradient nn.max_pool_gradient np.fft.rfft""".split()  # noqa: SIM905


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_examples(kind):
    calls, device = examples_of(kind), DEVICES[kind.value % len(DEVICES)]
    numeric = [x for x in calls if all(getattr(y, "dtype", "O") != "O" for y in x[1])]
    numeric = [x for x in numeric if x[2].get("dtype") != "O"]
    compare([call for call in calls if not any(call is x for x in numeric)], device)
    assert compare(numeric, device, scale=10).isdisjoint(set(CORE) - {"np.astype"})


@pytest.mark.parametrize("kind", KINDS if IS_LONG else [KernelKind.SCAN], ids=lambda x: x.name)
@pytest.mark.parametrize("change", ["f2", "empty", "nan", *ALL_DTYPES[2:] * IS_LONG], ids=str)
def test_examples_with_other_operands(kind, change):
    def changed(x):
        if not isinstance(x, np.ndarray) or x.dtype != np.float32:
            return x
        if change == "empty":
            return x[:0] if x.ndim else x
        if change == "nan":
            return np.where(np.arange(x.size).reshape(x.shape) % 7 == 1, np.nan, x).astype(x.dtype)
        return np.rint(np.abs(x) * 2).astype(change)

    calls = [(name, list(map(changed, xs)), options) for name, xs, options in examples_of(kind)]
    # NumPy scales a transform of float16 in float16. For NaN weights, see docs/devices.md.
    different = {"f2": "np.fft", "nan": "nn.conv_transpose"}.get(change, "np.linalg")
    compare([x for x in calls if not x[0].startswith((different, "np.linalg"))], scale=10)


def gives_floats(ufunc, dtype):
    return ufunc is np.ldexp or ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))[-1].kind == "f"


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ufuncs_on_hard_values(dtype):
    x = hard_values(dtype)
    small = x[np.abs(x.astype("f8")) < 100] if dtype.kind in "iu" else x
    calls = [(k.name, [x] if k.run.nin == 1 else [x[:, None], x], {}) for k in UFUNCS]
    if dtype.kind in "iu":  # Huge integers would only test the sine of a huge float.
        calls = [call for call in calls if not gives_floats(KERNELS[call[0]].run, dtype)]
    calls += [
        ("np.divide", [small[:, None], small], {}),
        ("nn.divide", [x[:, None], x[x != 0]], {}),
    ]
    if dtype.kind != "c":
        calls += [("np.power", [x[:, None], x[x >= 0]], {})]
        calls += [("np.clip", [x[:, None, None], x[:, None], x], {})]
        calls += [(name, [x], {}) for name in ("nn.relu", "nn.sigmoid", "nn.erf")]
    compare(calls, scale=0.001)


def test_dtypes_are_promoted_as_in_numpy():
    pairs = itertools.permutations(
        ["i1", "u1", "i4", "u8", "f2", "f4", "?"] if IS_LONG else ["i4", "u8", "f4"], 2
    )
    compare(
        (name, [np.array([1, 100]).astype(a), np.array([3, 1]).astype(b)], {})
        for (a, b), name in itertools.product(
            pairs, ["np.add", "np.less", "np.floor_divide", "np.matmul", "np.concatenate"]
        )
    )


def test_casts():
    values = [0, -0.0, 0.9, -0.9, 2.5, -3.5, 200, -200, 70_000, np.nan, np.inf, -np.inf, 3e9, 1e19]
    with np.errstate(all="ignore"):
        sources = [np.array(values).astype(dtype) for dtype in ("f2", "f4", "f8")[not IS_LONG :]]
    sources += [hard_values(np.dtype(dtype)) for dtype in ("i8", "u8")]
    calls = []
    for x, dtype in itertools.product(sources, map(np.dtype, ALL_DTYPES)):
        # NumPy's own loops disagree on what does not fit a wide unsigned integer.
        is_undefined = x.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4
        x = x[np.abs(x.astype("f8")) < 2**32] if is_undefined else x
        calls.append(("np.astype", [x], {"dtype": dtype}))
    assert not compare(calls)


@pytest.mark.parametrize("length", [5, 5000])
def test_nan_and_ties_in_reductions_and_sorts(length):
    x = np.rint(floats(4, length))
    x[0, 3] = x[1, 0] = x[1, -1] = np.nan
    x[2, :4] = 0.0, -0.0, np.inf, -np.inf
    names = ["np.max", "np.min", "nn.reduce_max", "np.argmax", "np.argmin", "np.sort", "np.argsort"]
    calls = [(name, [x], {"axis": axis}) for name in names for axis in (0, 1)]
    calls += [("nn.top_k", [x], {"k": 4, "largest": largest}) for largest in (True, False)]
    calls += [("np.accumulate", [x], {"axis": 1, "ufunc": "maximum"}), ("nn.softmax", [x], {})]
    calls += [("nn.max_pool", [x[None]], {"window": [3]}), ("np.max", [x], {})]
    calls += [("np.searchsorted", [np.sort(x[0]), x[1]], {"side": "right"})]
    assert not compare(calls)


def test_hard_values_in_large_tensors():
    """XLA's CPU back end gives large operations to a library, which has rules of its own."""
    values = hard_values(np.dtype("f4"))
    x, y = (np.random.default_rng(seed).choice(values, (256, 256)) for seed in (0, 1))
    sparse = np.where(np.eye(256, dtype=bool), x, np.float32(1))
    calls = [(f"np.{name}", [x, y], {}) for name in ("maximum", "minimum", "divide", "power")]
    calls += [(name, [x], {}) for name in ("nn.relu", "nn.sigmoid", "np.exp", "np.log", "np.tanh")]
    calls += [("np.matmul", [sparse, np.eye(256, dtype="f4")], {}), ("nn.softmax", [sparse], {})]
    calls += [("nn.conv", [sparse.reshape(1, 16, 64, 64), np.ones((16, 16, 3, 3), "f4")], {})]
    calls += [("nn.max_pool", [sparse[None, None]], {"window": [32, 32], "strides": [32, 32]})]
    calls += [("np.accumulate", [sparse], {"axis": 1, "ufunc": "minimum"})]
    calls += [("np.sum", [sparse], {"axis": 0}), ("np.argmax", [sparse], {})]
    assert not compare(calls)


def test_empty_tensors():
    empty, none = np.zeros((0, 3), "f4"), np.zeros(0, "i8")
    calls = [(name, [empty], {"axis": 0}) for name in ("np.sum", "np.mean", "nn.reduce_max")]
    calls += [(name, [empty], {}) for name in ("nn.softmax", "np.sort", "np.cumsum", "np.exp")]
    calls += [("np.matmul", [empty.T, empty], {}), ("np.concatenate", [empty, floats(2, 3)], {})]
    calls += [("np.take", [empty, none], {"axis": 0}), ("np.take", [floats(3), none], {})]
    calls += [("np.setitem", [floats(3), floats(1), none], {"key": "?"})]
    assert not compare(calls)


def test_the_last_of_equal_indices_wins():
    indices, x = np.arange(3000) % 7 - 3, floats(8, 2)
    calls = [
        ("np.setitem", [x, floats(3000, 2), indices], {"key": "?", "combine": combine})
        for combine in ("set", "add", "max")
    ]
    assert not compare(calls, scale=100)


@pytest.mark.parametrize("index", [3, -4, 2**40, np.uint64(2**64 - 1)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[..., None, i[1], :],
        lambda x, i: np.take(x, i, 0),
        lambda x, i: np.take_along_axis(x, i[:, None], 0),
        lambda x, i: (y := x.copy(), np.add.at(y, i, 1))[0],
        lambda x, i: (y := x.copy(), y.__setitem__(i, 1))[0],
    ],
)
def test_an_index_out_of_range_is_an_error_at_its_line(function, index):
    x, good = floats(3, 2), np.array([0, 2], np.asarray(index).dtype)
    program = mlrt.trace(function, x, good)
    placed = program.with_options(device=DEVICE)
    assert not host_kernels(placed)
    for _ in range(2):  # The second call finds the code, and needs no scheduler.
        with pytest.raises(
            mlrt.KernelError, match=f"test_kernels.py.*index {index} is out"
        ) as info:
            placed(x, np.array([0, index], good.dtype))
        assert isinstance(info.value.__cause__, IndexError)
    np.testing.assert_array_equal(placed(x, good)["output_0"], program(x, good)["output_0"])


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "message"),
    [
        ("nn.divide", [np.int32([1, 2]), np.int32([1, 0])], {}, "division by zero"),
        ("np.power", [np.int32([1, 2]), np.int32([1, -1])], {}, "negative integer powers"),
        ("mlrt.assert", [np.array([True, False])], {"message": "not so"}, "not so"),
        ("np.take", [floats(0), np.int64([0])], {}, "out of bounds"),
    ],
)
def test_elements_that_a_kernel_rejects(name, operands, attributes, message):
    sketch = Sketch()
    module = sketch.module(sketch.op(name, *map(sketch.input, operands), **attributes))
    with pytest.raises(mlrt.KernelError, match=f"{name} failed.*{message}"):
        mlrt.Program(module).with_options(device=DEVICE)(*operands)


def test_xla_does_not_rewrite_the_arithmetic():
    def exact(x):
        rounded = (x + np.float32(3 * 2**22)) - np.float32(3 * 2**22)
        return x / 3, x / x.max(1, keepdims=True), rounded, x.astype(BF16).astype("f4"), x.mean(0)

    x = np.rint(floats(3, 200) * 64) / 8 + np.float32(2**-10)
    for got, want in zip(
        mlrt.function(exact).with_options(device=DEVICE)(x), exact(x), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_xla_cpu_flushes_subnormals_as_the_docs_say_and_leaves_the_thread_alone():
    tiny = np.float32([1e-40])
    assert mlrt.function(lambda x: x * x.size + x).with_options(device=DEVICE)(tiny) == 0
    assert tiny + tiny > 0
