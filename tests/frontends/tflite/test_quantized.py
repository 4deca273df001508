"""Quantized operators where a random sample is too weak a check, and unusual weights."""

import ml_dtypes
import numpy as np
import pytest

from tests.frontends.tflite.cases import random_floats, random_ints
from tests.frontends.tflite.model_builder import (
    OPTIMIZED,
    Model,
    assert_close,
    compare,
    load,
    make_table,
    schema,
)

I8, I16, F32 = np.int8, np.int16, np.float32


@pytest.mark.parametrize("max_abs", [0.7, 8, 16, 45.3])
@pytest.mark.parametrize("dtype", [I8, I16])
@pytest.mark.parametrize(
    "name", ["LOGISTIC", "TANH", "EXP", "LOG", "SQRT", "RSQRT", "GELU", "LEAKY_RELU"]
)
def test_a_lookup_table_is_exact_at_every_integer(name, dtype, max_abs, tmp_path):
    half = -np.iinfo(dtype).min
    zero = 0 if dtype == I16 else -128 if "SQRT" in name else 11
    x = np.arange(zero if "SQRT" in name else -half, half).astype(dtype)
    options = {"alpha": 0.2} if name == "LEAKY_RELU" else {}
    output_schemes = {
        "TANH": (1 / half, 0),
        "LOGISTIC": (1 / 256, -128) if dtype == I8 else (1 / half, 0),
    }
    graph = Model().graph()
    x_tensor = graph.input(dtype, x.shape, (max_abs / half, zero))
    y = graph.op(
        name, x_tensor, dtype=dtype, scheme=output_schemes.get(name, (9.1 / half, zero)), **options
    )
    compare(graph.returns(y), tmp_path, x)


@pytest.mark.parametrize("max_abs", [0.5, 6, 90])
@pytest.mark.parametrize(
    ("source", "target", "scheme"),
    [(I8, I8, (2**-8, -128)), (I8, I16, (2**-16, -(2**15))), (I16, I16, (2**-15, 0))],
)
def test_softmax_is_exact_over_many_rows(source, target, scheme, max_abs, tmp_path):
    half = -np.iinfo(source).min
    x, graph = random_ints(-half, half, 3000, 12, dtype=source), Model().graph()
    x_tensor = graph.input(source, x.shape, (max_abs / half, 0))
    y = graph.op("SOFTMAX", x_tensor, dtype=target, scheme=scheme, beta=1)
    compare(graph.returns(y), tmp_path, x, steps=int(source != target))


@pytest.mark.parametrize(
    ("source", "target"), [(I8, I8), (np.uint8, I8), (I8, np.uint8), (I16, I8), (I8, I16)]
)
def test_quantize_requantize_and_dequantize(source, target, tmp_path):
    x, graph = np.arange(-600, 600, dtype=F32) / 8, Model().graph()
    first, second = (0.25, 3 * (source != I16)), (0.37, 9 * (target != I16))
    a = graph.op("QUANTIZE", graph.input(F32, x.shape), dtype=source, scheme=first)
    b = graph.op("QUANTIZE", a, dtype=target, scheme=second)
    compare(graph.returns(a, b, graph.op("DEQUANTIZE", b)), tmp_path, x)


def test_scales_along_an_axis(tmp_path):
    x, graph, scheme = random_floats(2, 3, 4), Model().graph(), ([0.1, 0.02, 0.3], [0, 5, -7], 1)
    q = graph.op("QUANTIZE", graph.input(F32, x.shape), dtype=I8, shape=x.shape, scheme=scheme)
    compare(graph.returns(q, graph.op("DEQUANTIZE", q)), tmp_path, x)


def test_a_tensor_that_is_always_zero_may_have_a_scale_of_zero(tmp_path):
    x, graph = random_ints(-999, 999, 2, 4, dtype=I16), Model().graph()
    zeros, weights = (
        graph.constant(x * 0, (0, 0)),
        graph.constant(random_ints(-9, 9, 4, 4, dtype=I8), (1, 0)),
    )
    product = graph.op("FULLY_CONNECTED", zeros, weights, -1, dtype=I16, scheme=(3e-43, 0))
    y = graph.op("ADD", product, graph.input(I16, x.shape, (0.1, 0)), dtype=I16, scheme=(0.1, 0))
    np.testing.assert_array_equal(compare(graph.returns(y), tmp_path, x), [x])


def test_each_row_of_a_hybrid_matmul_has_its_own_scale(tmp_path):
    x, w, graph = (
        random_floats(2, 3, 4, 8) * np.abs(random_floats(2, 3, 4, 1)),
        random_ints(-99, 99, 8, 5, dtype=I8),
        Model().graph(),
    )
    y = graph.op("BATCH_MATMUL", graph.input(F32, x.shape), graph.constant(w, (0.5, 0)))
    assert_close(load(graph.returns(y), tmp_path).run_sync(x), [x @ w / 2], tolerance=0.01)


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_weights_with_a_scale_for_each_block(name, tmp_path):
    graph = Model().graph()
    scales = graph.constant(np.abs(random_floats(8, 3)).astype(np.float16))
    details = make_table("BlockwiseQuantization", scales=scales, zero_points=-1, block_size=32)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    scheme = make_table("QuantizationParameters", details_type=kind, details=details)
    w = graph.constant(random_ints(-8, 8, 8, 96, dtype=ml_dtypes.int4), quantization=scheme)
    x = random_floats(5, 96) if name == "FULLY_CONNECTED" else random_ints(0, 8, 5)
    bias = [graph.constant(random_floats(8))] if name == "FULLY_CONNECTED" else []
    model = graph.returns(graph.op(name, graph.input(x.dtype, x.shape), w, *bias))
    compare(model, tmp_path, x, kernels=OPTIMIZED)  # There is no reference kernel.


@pytest.mark.parametrize("blocked", [False, True])
def test_sparse_weights(blocked, tmp_path):
    def compressed(*vectors):
        fields = {"format": schema.DimensionType.SPARSE_CSR}
        for name, values in zip(("array_segments", "array_indices"), vectors, strict=True):
            fields[name] = make_table("Int32Vector", values=values)
            fields[f"{name}_type"] = schema.SparseIndexVector.Int32Vector
        return make_table("DimensionMetadata", **fields)

    levels = [make_table("DimensionMetadata", dense_size=3), compressed([0, 2, 2, 3], [0, 2, 1])]
    levels += [make_table("DimensionMetadata", dense_size=2)] * blocked
    order, graph = list(range(len(levels))), Model().graph()
    sparsity = make_table(
        "SparsityParameters", traversal_order=order, block_map=[1] * blocked, dim_metadata=levels
    )
    w = graph.constant(random_floats(3 + 3 * blocked), shape=[3, 6], sparsity=sparsity)
    y = graph.op("ADD", graph.op("DENSIFY", w, shape=[3, 6]), graph.input(F32, [1]))
    (dense,) = compare(graph.returns(y), tmp_path, F32([0]))
    assert np.count_nonzero(dense) == 3 + 3 * blocked
