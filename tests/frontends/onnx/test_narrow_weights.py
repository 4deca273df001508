"""Large weights stay at their stored width, from the ONNX file to native code and saved files."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import mlrt
from mlrt_ops.core.dims import ceil_div
from tests.frontends.onnx.builders import graph_of, load, model_of, node, onnxruntime_session
from tests.helpers import floats, gather

K, N = 203, 130
X = floats(6, 11, K)
IDS = np.random.default_rng(0).integers(-N, N, (40, 50))
FLOATS = [np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4]


def codes(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max + 1, shape).astype(dtype)


def model_with(nodes, x, **initializers):
    model = model_of(nodes, {"x": x}, "y", initializers, opset=21)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def assert_close(got, want, tolerance=1e-5):
    np.testing.assert_allclose(got.astype("f8"), want, 0, tolerance * np.abs(want).max())


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a model's result, natively, saved and in NumPy, and that no weight is widened."""

    def check(model, x, want, tolerance=1e-5, bytes_per_weight=2):
        program = load(model)
        (got,) = program.run_sync(x).values()
        assert_close(got, want, tolerance)
        regions = program.explain(shapes={"x": (64, *x.shape[1:])}).regions
        computing = [region for region in regions if set(region.ops) != {"np.transpose"}]
        assert [(region.backend, region.reason) for region in computing] == [("native", None)]
        program.save(path := tmp_path / "model.mlrt")
        assert path.stat().st_size < K * N * bytes_per_weight + 5000
        np.testing.assert_array_equal(*mlrt.load(path).run_sync(x).values(), got)
        monkeypatch.setenv("MLRT_NATIVE", "0")
        assert_close(*load(model).run_sync(x).values(), want, tolerance)
        return program

    return check


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", ["MatMul", "Gemm", "Transpose", "left"])
def test_cast_weights(check, dtype, form):
    x, w = X.reshape(-1, K), floats(N, K, seed=1).astype(dtype)
    nodes = {
        "MatMul": [node("MatMul", "x c")],
        "Gemm": [node("Gemm", "x c", transB=1)],
        "Transpose": [node("Transpose", "c", "t"), node("MatMul", "x t")],
        "left": [node("Gemm", "c x", "p", transB=1), node("Transpose", "p")],
    }[form]
    cast = node("Cast", "w", "c", to=TensorProto.FLOAT)
    model = model_with([cast, *nodes], x, w=w.T if form == "MatMul" else w)
    check(model, x, x.astype("f8") @ w.astype("f8").T)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_model_wholly_in_16_bits(check, dtype):
    x, w, b = X.astype(dtype), floats(K, N, seed=1).astype(dtype), floats(N).astype(dtype)
    model = model_with([node("MatMul", "x w", "p"), node("Add", "p b")], x, w=w, b=b)
    want = x.astype("f8") @ w.astype("f8") + b.astype("f8")
    check(model, x, want, float(ml_dtypes.finfo(dtype).eps))


def dequantized(dtype, shape, axis, block_size, scale_dtype="f4"):
    """A DequantizeLinear that gives `w`, its initializers, and its result in float64."""
    q = codes(dtype, *shape)
    if block_size:
        sizes = [ceil_div(n, block_size) if i == axis else n for i, n in enumerate(shape)]
    else:
        sizes = [] if axis is None else [shape[axis]]
    scale, zero = np.asarray(floats(*sizes) / 8, scale_dtype), np.asarray(codes(dtype, *sizes))

    def expanded(x):
        x = x.astype("f8")
        if block_size:
            return x.take(np.arange(shape[axis]) // block_size, axis)
        return x[:, None] if axis == 0 else x

    options = {} if axis is None else {"axis": axis, "block_size": block_size}
    real = (q.astype("f8") - expanded(zero)) * expanded(scale)
    return node("DequantizeLinear", "q s z", "w", **options), {"q": q, "s": scale, "z": zero}, real


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("transposed", "axis", "block_size"),
    [(0, None, 0), (0, 1, 0), (1, 0, 0), (0, 0, 32), (1, 1, 50)],
)
def test_dequantized_weights(check, dtype, transposed, axis, block_size):
    x, shape = X.reshape(-1, K), (N, K) if transposed else (K, N)
    conversion, initializers, real = dequantized(dtype, shape, axis, block_size)
    model = model_with([conversion, node("Gemm", "x w", transB=transposed)], x, **initializers)
    size = ml_dtypes.iinfo(dtype).bits / 8 + (5 / block_size if block_size else 0)
    check(model, x, x @ (real.T if transposed else real), bytes_per_weight=size)


def test_dequantized_weights_with_float16_scales(check):
    x = X.astype("f2")
    conversion, initializers, real = dequantized(ml_dtypes.int4, (K, N), 0, 16, "f2")
    model = model_with([conversion, node("MatMul", "x w")], x, **initializers)
    check(model, x, x @ real, 1e-3, bytes_per_weight=0.5 + 3 / 16)


@pytest.mark.parametrize(("axis", "block_size"), [(0, 0), (1, 32), (0, 2)])
def test_scales_that_change_along_k_are_folded_or_applied_at_each_call(axis, block_size):
    conversion, initializers, real = dequantized(ml_dtypes.int4, (K, N), axis, block_size)
    model = model_with([conversion, node("MatMul", "x w")], X, **initializers)
    assert_close(*load(model).run_sync(X).values(), X @ real)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize("gather_axis", [0, 1])
@pytest.mark.parametrize(("axis", "block_size"), [(None, 0), (0, 0), (1, 0), (0, 32), (1, 32)])
def test_a_gather_dequantizes_only_what_it_selects(check, dtype, gather_axis, axis, block_size):
    conversion, initializers, real = dequantized(dtype, (K, N), axis, block_size)
    model = model_with([conversion, node("Gather", "w x", axis=gather_axis)], IDS, **initializers)
    program = check(model, IDS, real.take(IDS, gather_axis), bytes_per_weight=1.2)
    with pytest.raises(mlrt.KernelError, match="out of"):
        program.run_sync(IDS + K)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gather_casts_only_what_it_selects(check, dtype):
    w = floats(K, N).astype(dtype)
    nodes = [node("Cast", "w", "c", to=TensorProto.FLOAT), node("Gather", "c x")]
    check(model_with(nodes, IDS, w=w), IDS, w.astype("f8")[IDS], 0)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("scale_dtype", ["f4", "f2"])
def test_gather_block_quantized(check, dtype, scale_dtype):
    width, zeros = (64, 2) if dtype is np.uint8 else (128, 4)
    tensors = {"q": codes(dtype, K, width), "z": codes(dtype, K, zeros)}
    tensors["s"] = floats(K, 4).astype(scale_dtype)
    gather = node("GatherBlockQuantized", "q x s z", domain="com.microsoft", block_size=32)
    model = model_with([gather], IDS, **tensors)
    (want,) = onnxruntime_session(model).run(None, {"x": IDS})
    check(model, IDS, want, 1e-3 if scale_dtype == "f2" else 1e-6, bytes_per_weight=1.2)


def n_bits(x, bits=4, block_size=32, zeros=None, groups=None, level=0):
    """A model of one MatMulNBits, and its result in float64."""
    blocks, shifts = ceil_div(K, block_size), np.arange(0, 8, bits, dtype="u1")

    def unpacked(packed):
        return (packed[..., None] >> shifts & 2**bits - 1).reshape(N, -1).astype("f8")

    tensors = {"q": codes("u1", N, blocks, block_size * bits // 8), "b": floats(N).astype(x.dtype)}
    tensors["s"] = (floats(N, blocks) / 8).astype(x.dtype)
    zero = np.full((N, blocks), 2.0 ** (bits - 1))
    if zeros == "packed":
        tensors["z"] = codes("u1", N, ceil_div(blocks * bits, 8))
        zero = unpacked(tensors["z"])
    elif zeros == "floats":
        zero = tensors["z"] = (floats(N, blocks) + 8).astype(x.dtype)
    if groups is not None:
        tensors["g"] = groups
    block = np.arange(K) // block_size if groups is None else groups
    real = (unpacked(tensors["q"])[:, :K] - zero[:, block]) * tensors["s"][:, block]
    names = " ".join(name if name in tensors else "_" for name in "qszgb")
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block_size, "accuracy_level": level}
    product = node("MatMulNBits", f"x {names}", domain="com.microsoft", **sizes)
    return model_with([product], x, **tensors), x @ real.T + tensors["b"]


@pytest.mark.parametrize(
    ("dtype", "bits", "block_size", "zeros", "level"),
    [
        ("f4", 4, 32, None, 0),
        ("f4", 4, 16, "floats", 1),
        ("f2", 4, 64, "packed", 2),
        ("f4", 8, 256, "packed", 3),
        ("f4", 2, 128, None, 0),
    ],
)
def test_matmul_n_bits(check, dtype, bits, block_size, zeros, level):
    x = X.astype(dtype)
    model, want = n_bits(x, bits, block_size, zeros, level=level)
    size = (bits / 8 + 8 / block_size) * ceil_div(K, block_size) * block_size / K
    check(model, x, want, 1e-3 if dtype == "f2" else 1e-5, size)


@pytest.mark.parametrize(("block_size", "zeros"), [(16, None), (32, "packed"), (256, None)])
def test_accuracy_level_4_errs_no_more_than_onnxruntime(check, block_size, zeros):
    model, want = n_bits(X, 4, block_size, zeros, level=4)
    (ours,) = check(model, X, want, 0.02, 1).run_sync(X).values()
    (theirs,) = onnxruntime_session(model).run(None, {"x": X})
    limit = np.abs(X).max() / 254 * np.std(want)  # For a build that does not round its input.
    errors = [np.std(y - want) for y in (ours, theirs)]
    assert 1e-4 < errors[0] < (1.05 * errors[1] if errors[1] > 1e-4 else limit)


def test_a_block_for_each_column_is_right_and_says_why_it_is_not_native():
    groups = np.random.default_rng(0).permutation(K).astype("i4") // 32
    model, want = n_bits(X, zeros="packed", groups=groups)
    program = load(model)
    assert_close(*program.run_sync(X).values(), want)
    assert "not stored block by block" in program.explain(shapes={"x": X.shape}).regions[0].reason


def test_weights_that_do_not_fit_their_sizes_are_refused():
    model, _ = n_bits(X)
    next(a for a in model.graph.node[0].attribute if a.name == "block_size").i = 16
    with pytest.raises(mlrt.ProgramError, match=r"broadcasts to shape \[130, 13\]"):
        load(model)


def test_weights_converted_outside_a_loop_stay_narrow_inside_it(tmp_path):
    conversion, initializers, real = dequantized(np.int8, (K, K), 1, 0)
    x = X[0] / 1000
    body = graph_of(
        [node("MatMul", "h w", "next"), node("Identity", "go", "more")],
        {"i": np.int64(0), "go": np.True_, "h": x},
        "more next",
        shape_info="dynamic",
    )
    nodes = [conversion, node("MatMul", "x w", "p"), node("Loop", "trips _ p", body=body)]
    program = load(model_with(nodes, x, trips=np.int64(3), **initializers))
    assert_close(*program.run_sync(x).values(), x @ np.linalg.matrix_power(real, 4))
    program.save(tmp_path / "model.mlrt")
    assert (tmp_path / "model.mlrt").stat().st_size < K * K * 1.2


def test_another_user_of_the_weights_gets_them_wide():
    w = floats(K, N).astype("f2")
    nodes = [
        node("Cast", "w", "c", to=TensorProto.FLOAT),
        node("MatMul", "x c", "p"),
        node("ReduceMax", "c", "m"),
        node("Add", "p m"),
    ]
    want = X @ w.astype("f8") + w.max()
    assert_close(*load(model_with(nodes, X, w=w)).run_sync(X).values(), want)


def test_gradients_and_batching_pass_through_quantized_weights():
    model, _ = n_bits(X, zeros="packed", level=4)
    program, exact = load(model), load(n_bits(X, zeros="packed")[0])
    rows = np.zeros((K + 1, 11, K), "f4")
    rows[:K, 0] = np.eye(K)
    (y,) = exact.run_sync(rows).values()
    got = mlrt.grad(lambda x: program(x)["y"].sum())(X)
    assert_close(got, np.broadcast_to((y[:K, 0] - y[K, 0]).sum(1), X.shape))
    assert_close(*program.batched().run_sync(X).values(), *program.run_sync(X).values())


@pytest.mark.parametrize("kind", ["float16", "bytes", "blocks"])
async def test_merged_calls_get_the_bits_that_they_get_alone(kind):
    size, nodes, tensors = 1024, [], {"s": floats(1024, 32) / 99, "one": np.float32(1 / 999)}
    sizes = {"K": size, "N": size, "block_size": 32, "accuracy_level": 4}
    for i, (x, y) in enumerate(itertools.pairwise(["x", "h1", "h2", "y"])):
        if kind == "float16":
            tensors[f"w{i}"] = (floats(size, size, seed=i) / 32).astype("f2")
            nodes += node("Cast", f"w{i}", f"c{i}", to=1), node("MatMul", f"{x} c{i}", y)
        elif kind == "bytes":
            tensors[f"w{i}"] = codes("u1", size, size)
            nodes += [node("DynamicQuantizeMatMul", f"{x} w{i} one", y, domain="com.microsoft")]
        else:
            tensors[f"w{i}"] = codes("u1", size, 32, 16)
            nodes += [node("MatMulNBits", f"{x} w{i} s", y, domain="com.microsoft", **sizes)]
    program = load(model_with(nodes, floats(1, size), **tensors))
    batched, requests = program.batched(max_delay=0.05), [floats(n, size) for n in (1, 1, 2, 3, 9)]
    for _ in range(3):
        for got, x in zip(await gather(batched, requests), requests, strict=True):
            np.testing.assert_array_equal(got["y"], (await program.run(x))["y"])
    counts = batched.batch_statistics()
    assert counts.batches < counts.requests


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("x_dtype", [np.float32, None])
def test_traced_numpy_with_16_bit_weights(tmp_path, dtype, x_dtype):
    w, x = floats(N, K).astype(dtype), X.astype(x_dtype or dtype)
    program = mlrt.trace(lambda x: x @ w.T, x)
    (got,) = program.run_sync(x).values()
    assert_close(got, x.astype("f8") @ w.astype("f8").T, 1e-5 if x_dtype else 1e-2)
    assert program.explain().native_share == 1
    program.save(tmp_path / "model.mlrt")
    assert (tmp_path / "model.mlrt").stat().st_size < w.nbytes + 5000
