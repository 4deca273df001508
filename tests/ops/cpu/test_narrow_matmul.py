"""Native products with narrow constant weights, against float64 and int64 arithmetic."""

import attrs
import ml_dtypes
import numpy as np
import pytest

from mlrt_ops.cpu import microkernels, narrow_matmul, narrow_packing
from mlrt_ops.cpu.emitter import CpuEmitter
from mlrt_ops.cpu.microkernels import RoundBlocksKernel, VectorUnit
from mlrt_ops.cpu.scheduling import loop_nests, schedule
from mlrt_ops.lowering.views import View
from tests.heap import heap_use
from tests.helpers import floats
from tests.ops.cpu.common import fenced, layouts, lower_kernel, native, operand_views

HOST = microkernels.vector_unit()
AVX2 = VectorUnit(8, 16, "pmadd", True)
UNITS = {"host": HOST, "avx2": AVX2, "portable": VectorUnit(4, 32)}
ROWS = (1, 2, 3, 5, 8, 23)


@pytest.fixture(params=UNITS)
def unit(request, monkeypatch):
    chosen = UNITS[request.param]
    if chosen is AVX2 and (not HOST.is_x86 or HOST == AVX2):
        pytest.skip("this CPU lacks AVX2, or has nothing wider")
    monkeypatch.setattr(microkernels, "vector_unit", lambda: chosen)


def integers(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max + 1, shape).astype(dtype)


def check_rows(threads, name, x, *weights, want, **attributes):
    """Each number of rows is close to `want`, and gives a row the same bits."""
    constant = range(1, len(weights) + 1)
    whole = native(threads, name, fenced(x), *weights, constant=constant, **attributes)
    np.testing.assert_allclose(whole, want, 0, 2e-6 * np.abs(want).max())
    for rows in ROWS:
        got = native(threads, name, fenced(x[-rows:]), *weights, constant=constant, **attributes)
        np.testing.assert_array_equal(got, whole[-rows:], strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats(threads, unit, dtype):
    for depth, columns in [(1, 64), (203, 125), (400, 192)]:
        x, w = floats(37, depth), floats(depth, columns, seed=1).astype(dtype)
        want = x.astype("f8") @ w.astype("f8")
        check_rows(threads, "np.matmul", x, fenced(w), want=want)
        check_rows(threads, "np.matmul", x, np.asfortranarray(w), want=want)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_widened_exactly(threads, unit, dtype):
    w = np.arange(1 << 16, dtype=np.uint16).view(dtype)[None]
    got = native(threads, "np.matmul", np.ones((1, 1), "f4"), w, constant=[1])
    with np.errstate(invalid="ignore"):  # ARM's conversion flags a signalling NaN.
        np.testing.assert_array_equal(got, w.astype("f4"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("left", "right", "constant"),
    [
        ((2, 7, 50), (50, 64), [1]),
        ((50,), (1, 50, 64), [1]),
        ((64, 50), (50,), [0]),
        ((64, 50), (3, 50, 7), [0]),
        ((7, 50), (50, 2), [1]),
        ((3, 7, 50), (3, 50, 16), [1]),
        ((3, 7, 50), (3, 50, 16), []),
    ],
)
def test_a_product_of_16_bit_floats_is_rounded_once(threads, dtype, left, right, constant):
    # Small integers, so that the sums are exact in float32 and only their rounding is tested.
    a, b = ((floats(*shape, seed=len(shape)) * 20).round().astype(dtype) for shape in (left, right))
    got = native(threads, "np.matmul", a, b, constant=constant)
    np.testing.assert_array_equal(got, (a.astype("f4") @ b.astype("f4")).astype(dtype), strict=True)


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "u1"), ("i1", "i1")])
def test_bytes_are_exact(threads, unit, left, right):
    for depth, columns in [(1, 64), (803, 125), (128, 192)]:
        x, w = integers(left, 37, depth), integers(right, depth, columns, seed=1)
        x[0], w[:, 0], w[:, 1] = np.iinfo(left).max, np.iinfo(right).max, np.iinfo(right).min
        zero_points = [
            (np.zeros((), left), np.zeros((), right)),
            (np.array(-128).astype(left), np.array(-128).astype(right)),
            (integers(left, 1), integers(right, columns, seed=2)),
            (integers(left, 37, 1), integers(right, 1, 1, seed=3)),
        ]
        for x_zero, w_zero in zero_points:
            want = (x.astype("i8") - x_zero) @ (w.astype("i8") - w_zero)
            for rows in (*ROWS, 37):
                zero = x_zero[:rows] if x_zero.ndim == 2 else x_zero
                operands = fenced(x[:rows]), w, zero, w_zero
                got = native(threads, "nn.matmul_integer", *operands, constant=[1, 3])
                np.testing.assert_array_equal(got, want[:rows].astype("i4"), strict=True)


@pytest.mark.parametrize("spread", [5, 24, 1000])
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_sums_in_int16_never_saturate(threads, monkeypatch, spread, dtype):
    if not HOST.is_x86:
        pytest.skip("this CPU lacks AVX2")
    monkeypatch.setattr(narrow_matmul, "_MAX_EXTRA_STEPS", 1)
    monkeypatch.setattr(narrow_packing, "_SLAB_ELEMENTS", 1 << 15)
    for unit in {AVX2, attrs.evolve(HOST, integer_dot="pmadd")}:
        monkeypatch.setattr(microkernels, "vector_unit", lambda unit=unit: unit)
        w = (floats(803, 125) * spread).clip(-128, 127).astype("i1")
        w[:, 3], w[:, -1], w[:, 40], w[:, 41] = 127, -128, 32, -32
        w_zero = np.array(0 if dtype == "i1" else 128, dtype)
        stored, x = (w + w_zero.astype("i4")).astype(dtype), integers("u1", 23, 803)
        x[0], x[1], x[2] = 255, 255 * (w[:, 7] > 0), 255 * (w[:, 7] < 0)
        operands = stored, np.array(9, "u1"), w_zero
        assert product_of("nn.matmul_integer", x, *operands).microkernel.mode == "split_int8_gemm"
        for rows in ROWS:
            got = native(threads, "nn.matmul_integer", fenced(x[:rows]), *operands, constant=[1])
            np.testing.assert_array_equal(got, (x[:rows].astype("i4") - 9) @ w, strict=True)


@pytest.mark.parametrize(("spread", "mode"), [(15, "split_int8_gemm"), (60, "int8_gemm")])
def test_sums_are_in_int16_only_if_few_weights_are_too_large(monkeypatch, spread, mode):
    monkeypatch.setattr(microkernels, "vector_unit", lambda: AVX2)
    w, x = (floats(300, 200) * spread).clip(-128, 127).astype("i1"), integers("u1", 2, 300)
    assert product_of("nn.matmul_integer", x, w, np.uint8(0), np.int8(0)).microkernel.mode == mode


def test_byte_sums_wrap_as_int32_does(threads, unit):
    x, w = np.full((2, 70_001), 255, "u1"), np.full((70_001, 64), 255, "u1")
    zero = np.zeros((), "u1")
    got = native(threads, "nn.matmul_integer", x, w, zero, zero, constant=[1])
    assert (got == np.array(255 * 255 * 70_001).astype("i4")).all()


def test_any_layout_of_the_operands(threads):
    x, w, zero = integers("u1", 2, 5, 33), integers("i1", 33, 64, seed=1), np.array(3, "u1")
    real, scale = floats(2, 5, 33), np.array(0.5, "f4")
    for a, b, c in zip(layouts(x), layouts(w), layouts(real), strict=True):
        got = native(threads, "nn.matmul_integer", a, b, zero, zero.view("i1"), constant=[1])
        np.testing.assert_array_equal(got, (x.astype("i4") - 3) @ (w.astype("i4") - 3))
        operands = c, b.T, scale, zero.view("i1")
        got = native(threads, "nn.matmul_quantized", *operands, constant=[1], depth=33)
        np.testing.assert_allclose(got, real @ ((w - 3.0) / 2), 0, 1e-3)


def quantized(columns, depth, bits, block_size, scale_dtype, zero):
    """The operands of `nn.matmul_quantized`, and the float64 weights that they stand for."""
    rng, blocks = np.random.default_rng(depth), -(-depth // block_size)
    codes = rng.integers(0, 1 << bits, (columns, blocks * block_size))
    codes[0] = (1 << bits) - 1
    packed = (codes.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype("u1")
    scale = rng.uniform(-1, 1, (columns, blocks)).astype(scale_dtype)
    zeros = {
        "one": np.array(1 << bits - 1, "u1"),
        "integers": rng.integers(0, 1 << bits, scale.shape).astype("u1"),
        "floats": rng.uniform(0, 1 << bits, scale.shape).astype(scale_dtype),
    }[zero]
    centred = codes.reshape(columns, blocks, -1) - zeros.astype("f8")[..., None]
    real = (centred * scale.astype("f8")[..., None]).reshape(columns, -1)[:, :depth]
    return (packed, scale, zeros), real


def rounded(x, block_size):
    result = x.astype("f8")
    for start in range(0, x.shape[-1], block_size):
        block = x[:, start : start + block_size]
        limit = np.abs(block).max(-1, keepdims=True)
        result[:, start : start + block_size] = np.rint(block * (127 / limit)) * (limit / 127)
    return result


@pytest.mark.parametrize("round_input", [False, True])
@pytest.mark.parametrize(
    ("bits", "block_size", "scale_dtype", "zero"),
    [
        (4, 32, "f4", "one"),
        (4, 16, "f2", "floats"),
        (4, 256, "f4", "integers"),
        (8, 64, ml_dtypes.bfloat16, "integers"),
        (2, 32, "f4", "one"),
    ],
)
def test_quantized_blocks(threads, unit, bits, block_size, scale_dtype, zero, round_input):
    attributes = {"bits": bits, "block_size": block_size, "round_input": round_input}
    for depth, columns in [(5, 64), (1387, 125), (256, 192)]:
        operands, real = quantized(columns, depth, bits, block_size, scale_dtype, zero)
        x = floats(37, depth)
        x[-1], x[-2] = 1, -1  # With the largest codes, these give the largest integer sums.
        want = (rounded(x, block_size) if round_input else x) @ real.T
        name = "nn.matmul_quantized"
        check_rows(threads, name, x, *operands, want=want, depth=depth, **attributes)


def test_rounding_keeps_zeros_and_spreads_what_is_not_finite(threads):
    operands, _ = quantized(64, 64, 4, 32, "f4", "one")
    x = np.zeros((4, 64), "f4")
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 1e-42
    attributes = {"depth": 64, "bits": 4, "block_size": 32, "round_input": True}
    got = native(threads, "nn.matmul_quantized", x, *operands, constant=[1, 2], **attributes)
    assert not got[0].any()
    assert not np.isfinite(got[1:3]).any()
    assert np.abs(got[3]).max() < 1e-30


def product_of(name, x, *constants, **attributes):
    emitter = CpuEmitter()
    views = *operand_views([x]), *map(View.of, constants)
    emitter.output(lower_kernel(emitter, name, *views, **attributes), 1)
    return max(emitter.finish().steps, key=lambda step: step.reused_bytes)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_all_row_counts_share_one_copy_that_is_packed_in_slabs(bits):
    depth, columns, attributes, dtype = 1024, 16384, {}, "f4"
    if bits == 16:
        name, constants = "np.matmul", [np.ones((depth, columns), "f2")]
    elif bits == 8:
        name, dtype = "nn.matmul_integer", "u1"
        constants = [np.full((depth, columns), 130, "u1"), np.uint8(1), np.uint8(2)]
    else:
        name, attributes = "nn.matmul_quantized", {"depth": depth, "bits": 4, "block_size": 128}
        constants = [np.ones((columns, 512), "u1"), np.ones((columns, 8), "f2"), np.uint8(8)]
    few, many = (
        product_of(name, np.ones((rows, depth), dtype), *constants, **attributes)
        for rows in (1, 300)
    )
    assert few.weights.buffer.pack_key == many.weights.buffer.pack_key
    assert 1 <= few.reused_bytes / (depth * columns * bits / 8) < 1.05
    assert few.weights.buffer.pack().nbytes == few.reused_bytes
    assert heap_use(few.weights.buffer.pack).peak < few.reused_bytes + (3 << 20)


def decoder_step():
    """The commands for one row through two 4-bit products of one input, and then a third."""
    emitter, (x,) = CpuEmitter(), operand_views([floats(1, 576)])

    def product(x):
        weights = map(View.of, quantized(576, 576, 4, 32, "f4", "one")[0])
        attributes = {"depth": 576, "bits": 4, "block_size": 32, "round_input": True}
        return lower_kernel(emitter, "nn.matmul_quantized", x, *weights, **attributes)

    gated = lower_kernel(emitter, "np.multiply", product(x), product(x))
    emitter.output(product(gated), 1)
    return emitter.finish().steps


def test_products_of_one_input_round_it_once():
    rounding = [x for x in decoder_step() if isinstance(x.microkernel, RoundBlocksKernel)]
    assert len(rounding) == 2


def test_workers_share_the_weights_for_one_row():
    nests = loop_nests(schedule(decoder_step(), workers=2))
    tasks = [nest.tiles.tasks for nest in nests for x in nest.commands if x.is_contraction]
    assert len(tasks) == 3
    assert min(tasks) > 1
