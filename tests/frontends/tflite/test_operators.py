"""Compares every stateless operator with LiteRT's reference kernels."""

import itertools
from functools import partial

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.cases import (
    CASES,
    FORMS,
    Bias,
    Constant,
    Weights,
    case,
    random_floats,
    random_ints,
)
from tests.frontends.tflite.model_builder import OPTIMIZED, assert_close, compare, load

I32, I64, F32 = np.int32, np.int64, np.float32
BYTES, SIGNED, ALL = "int8 uint8", "int8 int16", "int8 uint8 int16"
SAME, VALID = 0, 1
X, IMAGE = random_floats(2, 5, 4, 30), random_floats(2, 9, 8, 6)
POSITIVE, MASK = np.abs(X) + 0.1, random_floats(2, 5, 4, 30) > 0
# An operator that only selects or moves elements, so that its tensors share one scheme.
data_movement_case = partial(case, forms="int8", shared_scheme=True)

# Elementwise.
for name in ("CEIL", "COS", "FLOOR", "NEG", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE"):
    case(name, X)
case("ROUND", np.arange(-6, 6, dtype=F32) / 2)
case("ABS", X, forms=SIGNED)
case("EXP", X / 4, forms=SIGNED)
case("LOG", POSITIVE, forms=SIGNED)
case("SQRT", POSITIVE, forms=SIGNED)
case("RSQRT", POSITIVE, forms=SIGNED)
case("LOGICAL_NOT", MASK, out=bool)
for name in ("REAL", "IMAG", "COMPLEX_ABS"):
    case(name, X.view(np.complex64))
for name, activation in itertools.product(("ADD", "SUB", "MUL"), range(4)):
    other = [
        random_floats(2, 5, 4, 30),
        Constant(random_floats(30)),
        random_floats(5, 1, 1),
        random_floats(1),
    ][activation]
    case(name, X, other, fused_activation_function=activation, forms=ALL)
case("DIV", X, POSITIVE + 1, fused_activation_function=1, forms=BYTES, steps=1)
case("SQUARED_DIFFERENCE", X, random_floats(4, 1), forms="int8")
case("POW", POSITIVE, random_floats(30))
case("ATAN2", X, random_floats(*X.shape))
case("ADD_N", X, POSITIVE, random_floats(*X.shape))
for name in ("MAXIMUM", "MINIMUM"):
    data_movement_case(name, X, random_floats(30), forms=ALL)
for name in ("FLOOR_DIV", "FLOOR_MOD"):
    case(name, X, random_floats(30))
for name in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
    case(name, random_ints(-50, 50, 9, 4), I32([3, -7, 1, -2]), out=I32)
case("FLOOR_DIV", random_ints(-50, 50, 9), -4, out=I32)
case("ADD", random_ints(-9, 9, 9), 2, out=I32, fused_activation_function=3)
case("RIGHT_SHIFT", random_ints(-999, 999, 9, 4), I32([0, 3, 31, 7]), out=I32)
for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
    case(f"STABLEHLO_{name}", X, random_floats(*X.shape))
for name in ("AND", "SHIFT_LEFT"):
    case(f"STABLEHLO_{name}", random_ints(0, 99, 9), random_ints(0, 9, 9), out=I32)
for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(name, X.round(), random_floats(30).round(), out=bool, forms=BYTES, shared_scheme=True)
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    case(name, MASK, random_floats(30) > 0, out=bool)
for source, target in [
    (X, I32),
    (X, bool),
    (MASK, F32),
    (random_ints(-9, 300, 9, dtype=I64), np.uint8),
]:
    case("CAST", source, out=target)
case("CAST", X, out=np.float16)
case("BITCAST", X, out=I32)
case("BITCAST", X, out=np.uint8)
case("BITCAST", random_ints(0, 99, 3, 4, dtype=np.int8), out=I32)
data_movement_case("SELECT", MASK, X, POSITIVE)
data_movement_case("SELECT", np.array([True, False]), X, POSITIVE)
data_movement_case("SELECT_V2", random_floats(30) > 0, X, random_floats(4, 1))
case("BUCKETIZE", X.round(), out=I32, boundaries=[-1, 0, 0.5, 2])
case("FAKE_QUANT", X, min=-1.3, max=3.1, num_bits=8)
case("FAKE_QUANT", X, min=0.5, max=3, num_bits=3)
case("DEQUANTIZE", Constant(X.astype(np.float16)))

# Activations.
for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    case(name, X * 2, forms=BYTES)
case("RELU", X, forms="int16")
case("LEAKY_RELU", X, alpha=0.2, forms=ALL)
case("LEAKY_RELU", X, alpha=1.7)
case("PRELU", X, Constant(random_floats(1, 1, 30, spread=0.3)), forms=BYTES)
case("ELU", X, forms="int8")
case("PRELU", X, Weights(random_floats(30, spread=0.3)), forms="int16-per-tensor")
for spread in (0.05, 1, 20):
    case("HARD_SWISH", X * spread, forms=BYTES)
for approximate in (False, True):
    case("GELU", X, approximate=approximate, forms=ALL)
UNIT = {np.int8: (1 / 256, -128), np.uint8: (1 / 256, 0), np.int16: (2**-15, 0)}
CENTRED = {np.int8: (1 / 128, 0), np.uint8: (1 / 128, 128), np.int16: (2**-15, 0)}
case("LOGISTIC", X, forms=ALL, schemes=UNIT)
case("TANH", X, forms=ALL, schemes=CENTRED)
for beta in (1, 0.4):
    case("SOFTMAX", X, beta=beta, forms=ALL, schemes=UNIT)
case(
    "LOG_SOFTMAX",
    X,
    forms=BYTES,
    schemes={np.int8: (1 / 16, 127), np.uint8: (1 / 16, 255)},
    steps=1,
)
case("L2_NORMALIZATION", X, forms=BYTES, schemes=CENTRED, steps=1)
case("L2_NORMALIZATION", X * 0)
for radius in (2, 40):
    case("LOCAL_RESPONSE_NORMALIZATION", X, radius=radius, bias=1.5, alpha=0.1, beta=0.75)

# Layout.
case("SHAPE", X, out=I32, out_type=2)
case("SHAPE", X, out=I64, out_type=4)
case("RANK", X, out=I32)
case("FILL", I32([2, 3]), random_floats())
case("FILL", [2, 0], 7, out=I32)
case("RANGE", np.array(7, I32), -3, -2, out=I32)
case("RANGE", np.array(0, F32), 0.3, 0.1)
data_movement_case("RESHAPE", X, [4, -1, 6])
data_movement_case("RESHAPE", X, I32([-1, 8]))
data_movement_case("RESHAPE", X, new_shape=[30, 40])
case("RESHAPE", random_floats(1, 1), new_shape=[0])
data_movement_case("SQUEEZE", random_floats(2, 1, 3, 1), squeeze_dims=[-1])
case("SQUEEZE", random_floats(1, 3, 1))
data_movement_case("EXPAND_DIMS", X, -2)
data_movement_case("TRANSPOSE", X, [2, 0, 3, 1])
data_movement_case("BROADCAST_TO", random_floats(3, 1), I32([2, 3, 4]))
case("BROADCAST_ARGS", I32([3, 1]), I32([2, 1, 5]), out=I32)
data_movement_case("TILE", random_floats(2, 3), I32([2, 3]))
data_movement_case("CONCATENATION", X, random_floats(2, 5, 1, 30), axis=-2, forms=ALL)
case("CONCATENATION", X, random_floats(2, 5, 4, 3, spread=9), axis=3, forms="uint8")
data_movement_case("PACK", X, POSITIVE, axis=-2, values_count=2)
data_movement_case("UNPACK", X, axis=2, num=4, out=[F32] * 4)
data_movement_case("UNPACK", X, axis=0, num=2, out=[F32] * 2)
data_movement_case("SPLIT", -1, X, num_splits=3, out=[F32] * 3)
data_movement_case("SPLIT", 0, X, num_splits=2, out=[F32] * 2)
data_movement_case("SPLIT_V", X, [7, -1, 0, 3], 3, num_splits=4, out=[F32] * 4)
case("SPLIT_V", X, I32([-1, 2]), 1, num_splits=2, out=[F32] * 2)
WIDTHS = [[0, 1], [2, 0], [1, 3], [0, 0]]
data_movement_case("PAD", X, WIDTHS, forms=ALL)
case("PAD", X, I64(WIDTHS))
data_movement_case("PADV2", X, WIDTHS, Constant(F32([1.5])))
for mode in (0, 1):
    data_movement_case("MIRROR_PAD", X, WIDTHS, mode=mode)
data_movement_case("REVERSE_V2", X, [1, 2])
case("REVERSE_V2", X, [-1])
data_movement_case("SPACE_TO_DEPTH", random_floats(2, 4, 6, 3), block_size=2)
data_movement_case("DEPTH_TO_SPACE", random_floats(2, 2, 3, 18), block_size=3)
data_movement_case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [2, 2]])
case("SPACE_TO_BATCH_ND", random_floats(2, 7, 3), [4], [[0, 1]])
data_movement_case("BATCH_TO_SPACE_ND", random_floats(12, 3, 4, 2), [2, 3], [[1, 0], [2, 1]])
case("BATCH_TO_SPACE_ND", random_floats(8, 3, 2), [4], [[0, 1]])

# Indexing.
data_movement_case("SLICE", X, [1, 0, 2, 5], [1, -1, 2, 0 + 9])
case("SLICE", X, I32([0, 1, 2, 5]), I32([-1, 3, 0, -1]))
BOUNDS = [1, -1, 0], [2, 0, -1], [1, -2, 1]
for masks in (
    {},
    {"begin_mask": 3, "end_mask": 6},
    {"shrink_axis_mask": 5},
    {"ellipsis_mask": 1},
    {"new_axis_mask": 2, "ellipsis_mask": 4},
):
    data_movement_case("STRIDED_SLICE", X, *BOUNDS, **masks)
case("STRIDED_SLICE", X, *map(I32, BOUNDS), shrink_axis_mask=1)
case("STRIDED_SLICE", X, [0, 1, -3, 4], [1, 3, 2, 9], [1, 1, 1, 2], offset=True)
case("STRIDED_SLICE", X, [-9, 9, -9], [9, -9, -9], [1, -1, -1])
for axis, batch_dims in ((0, 0), (-2, 0), (1, 1), (3, 1), (3, -1)):
    data_movement_case("GATHER", X, random_ints(0, 2, 2, 5, 3), axis=axis, batch_dims=batch_dims)
case("GATHER", X, random_ints(0, 5, dtype=I64), axis=1)
for depth in (1, 3, 4):
    data_movement_case("GATHER_ND", X, random_ints(0, 2, 3, 2, depth))
case(
    "EMBEDDING_LOOKUP",
    random_ints(0, 9, 5),
    Weights(random_floats(9, 6)),
    forms="hybrid hybrid-per-tensor hybrid-int4",
)
case("SCATTER_ND", random_ints(0, 2, 7, 2), random_floats(7, 3), [2, 4, 3])
case("SPARSE_TO_DENSE", I32([[0, 1], [2, 2]]), [3, 4], random_floats(2), random_floats())
case("SPARSE_TO_DENSE", I32([0, 3]), [5], random_floats(), random_floats())
data_movement_case("DYNAMIC_UPDATE_SLICE", X, random_floats(1, 2, 4, 7), I32([1, 4, 1, -3]))
for axis in (-1, 0, 1):
    case("ONE_HOT", random_ints(-1, 6, 2, 3), 5, 2.0, -1.0, axis=axis)
case("WHERE", MASK, out=I64)
case("WHERE", MASK & False, out=I64)
case("REVERSE_SEQUENCE", X, I32([5, 2]), seq_dim=1, batch_dim=0)
case("REVERSE_SEQUENCE", X, random_ints(1, 6, 30), seq_dim=1, batch_dim=3)
case("MATRIX_DIAG", random_floats(2, 3))
case("MATRIX_SET_DIAG", random_floats(2, 3, 4), random_floats(2, 3))
data_movement_case("TOPK_V2", X.round(), 7, out=[F32, I32], forms=BYTES)
case("TOPK_V2", X, np.array(3, I32), out=[F32, I32])
case("UNIQUE", random_floats(30).round() + 0.5, out=[F32, I32])
case("DILATE", random_floats(3, 4), I32([2, 3]), random_floats())
for low, high, gaps in (([1, 0], [2, 3], [0, 0]), ([-1, 2], [0, -3], [1, 2])):
    widths = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gaps}
    case("STABLEHLO_PAD", random_floats(3, 4), random_floats(), **widths)
SLICES = {"collapsed_slice_dims": [0], "start_index_map": [1, 0], "slice_sizes": [1, 2, 4, 7]}
for offsets in ([2, 3, 4], [0, 2, 3]):
    layout = {"index_vector_dim": 2, "offset_dims": offsets, "shape": [1] * 5}
    case("STABLEHLO_GATHER", X, random_ints(0, 7, 6, 3, 2), **layout, **SLICES)

# Detection.
BOXES, SCORES = np.abs(random_floats(60, 4)), random_floats(60)
for limits in ((20, 0.3, -1.0), (50, 0.1, 0.5), (5, 0.5, 99.0)):
    case("NON_MAX_SUPPRESSION_V4", BOXES, SCORES, *limits, out=[I32, I32])
    for sigma in (0.0, 0.4):
        case("NON_MAX_SUPPRESSION_V5", BOXES, np.abs(SCORES), *limits, sigma, out=[I32, F32, I32])
case(
    "NON_MAX_SUPPRESSION_V4",
    F32([[0, 0, 1, 1], [0, 0, 1, 2]]),
    random_floats(2),
    2,
    0.5,
    -9.0,
    out=[I32] * 2,
)

# Reductions.
for axes, keep_dims in (([1, 2], True), ([1, 2], False), ([-1, 3, 0], False), (3, True)):
    case("MEAN", X, axes, keep_dims=keep_dims, forms=ALL)
    case("SUM", X, axes, keep_dims=keep_dims, forms=SIGNED)
    for name in ("REDUCE_MAX", "REDUCE_MIN"):
        data_movement_case(name, X, axes, keep_dims=keep_dims)
case("SUM", X, I32([0, 2]))
case("SUM", X, Constant(I32([])))
for name in ("MEAN", "SUM", "REDUCE_PROD"):
    case(name, random_ints(-9, 9, 5, 4), [1], out=I32)
for name in ("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
    case(name, random_floats(0, 3), [0])
case("REDUCE_PROD", X, [2])
for name in ("REDUCE_ANY", "REDUCE_ALL"):
    case(name, MASK, [2], out=bool)
case("ARG_MAX", X.round(), -1, out=I64, output_type=4, forms=BYTES)
case("ARG_MIN", X.round(), [1], out=I32, output_type=2)
for exclusive, reverse in itertools.product((False, True), repeat=2):
    case("CUMSUM", X, 1, exclusive=exclusive, reverse=reverse)
case("CUMSUM", random_ints(0, 9, 3, 4), -1, out=I32)
case("SEGMENT_SUM", random_floats(5, 3), I32([0, 0, 1, 2, 2]))
for kind in ("SUM", "PROD", "MAX", "MIN"):
    case(f"UNSORTED_SEGMENT_{kind}", random_floats(2, 3, 4), I32([[3, 0, -1], [0, -5, 3]]), 4)
case("RFFT2D", random_floats(2, 5, 12), [4, 16], out=np.complex64)
case("RFFT2D", random_floats(7, 1, 16), [1, 16], out=np.complex64)

# Matmul, convolution, pooling and resizing.
INTEGER = "int8 int8-per-tensor uint8 int16 int4"
HYBRID = "hybrid hybrid-per-tensor"
DENSE = Weights(random_floats(7, 30)), Bias(random_floats(7))
case("FULLY_CONNECTED", X, *DENSE, forms=f"{INTEGER} {HYBRID} hybrid-int4")
case("FULLY_CONNECTED", X, DENSE[0], None, keep_num_dims=True, forms=f"{INTEGER} {HYBRID}")
case("FULLY_CONNECTED", X, *DENSE, fused_activation_function=3, forms=INTEGER)
case("FULLY_CONNECTED", X + 1, *DENSE, asymmetric_quantize_inputs=True, forms=HYBRID)
case("FULLY_CONNECTED", random_floats(3, 10, 6), random_floats(7, 30))
case(
    "FULLY_CONNECTED",
    random_floats(40, 3000),
    Weights(random_floats(50, 3000)),
    None,
    forms="int8 uint8 int16",
)
# Inputs that were quantized earlier land on rounding ties when they are quantized again.
TIES, EYE = F32(random_ints(-17, 18, 400, 8) * random_floats(400, 1)), Weights(np.eye(8, dtype=F32))
for asymmetric in (False, True):
    case("FULLY_CONNECTED", TIES, EYE, None, asymmetric_quantize_inputs=asymmetric, forms=HYBRID)
for adj_x, adj_y in itertools.product((False, True), repeat=2):
    case(
        "BATCH_MATMUL",
        random_floats(2, 1, 6, 6),
        random_floats(3, 6, 6),
        adj_x=adj_x,
        adj_y=adj_y,
        forms=SIGNED,
    )
for asymmetric in (False, True):
    weights = Weights(
        random_floats(30, 8)
    )  # With two batch axes, LiteRT mixes up the rows' scales.
    case(
        "BATCH_MATMUL",
        X[0],
        weights,
        asymmetric_quantize_inputs=asymmetric,
        forms="hybrid-per-tensor",
    )
for window in (
    {"padding": SAME, "stride_h": 1, "stride_w": 1},
    {"padding": SAME, "stride_h": 2, "stride_w": 3, "fused_activation_function": 3},
    {"padding": VALID, "stride_h": 2, "stride_w": 1, "fused_activation_function": 1},
):
    for dilation in ({}, {"dilation_h_factor": 2, "dilation_w_factor": 3}):
        conv_options = {**window, **dilation, "forms": f"{INTEGER} hybrid"}
        case(
            "CONV_2D",
            IMAGE,
            Weights(random_floats(4, 3, 2, 6)),
            Bias(random_floats(4)),
            **conv_options,
        )
        case(
            "DEPTHWISE_CONV_2D",
            IMAGE,
            Weights(random_floats(1, 3, 2, 12), 3),
            Bias(random_floats(12)),
            **conv_options,
        )
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        data_movement_case(name, IMAGE, filter_height=3, filter_width=2, forms=ALL, **window)
    case("L2_POOL_2D", IMAGE, filter_height=2, filter_width=4, **window)
    volume = random_floats(2, 4, 6, 5, 2)
    case(
        "CONV_3D",
        volume,
        Constant(random_floats(2, 3, 2, 2, 3)),
        Bias(random_floats(3)),
        stride_d=2,
        **window,
    )
    strides = window["stride_h"], window["stride_w"]
    sides = [9 * strides[0] + window["padding"], 8 * strides[1] + window["padding"]]
    filters = Weights(random_floats(4, 3, 2, 6))
    forms = "int8 uint8 int16 hybrid"
    case(
        "TRANSPOSE_CONV",
        [2, *sides, 4],
        filters,
        IMAGE,
        Bias(random_floats(4)),
        forms=forms,
        **window,
    )
    sizes = I32([2, 2, *sides, 3])
    case(
        "CONV_3D_TRANSPOSE",
        sizes,
        Constant(random_floats(1, 3, 2, 3, 6)),
        IMAGE[:, None].copy(),
        stride_d=2,
        **window,
    )
UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}
case(
    "CONV_2D",
    IMAGE,
    Weights(random_floats(4, 3, 3, 3)),
    Bias(random_floats(4)),
    forms="int8 hybrid",
    **UNIT_STRIDES,
)
case(
    "CONV_2D",
    IMAGE,
    Weights(random_floats(4, 3, 3, 6)),
    Bias(random_floats(4)),
    forms="hybrid-per-tensor",
    **UNIT_STRIDES,
)
case(
    "CONV_2D",
    random_floats(1, 6, 6, 600),
    Weights(random_floats(8, 3, 3, 600)),
    Bias(random_floats(8)),
    forms=ALL,
    **UNIT_STRIDES,
)
case(
    "TRANSPOSE_CONV",
    I32([2, 17, 15, 4]),
    Weights(random_floats(4, 4, 5, 6)),
    IMAGE,
    stride_h=2,
    stride_w=2,
)
for size, style in itertools.product(
    ([27, 13], [4, 1], [6, 20]), ("align_corners", "half_pixel_centers", "")
):
    options = {style: True} if style else {}
    data_movement_case("RESIZE_NEAREST_NEIGHBOR", IMAGE, size, **options)
    data_movement_case("RESIZE_BILINEAR", IMAGE, size, forms=SIGNED, **options)
data_movement_case("RESIZE_BILINEAR", IMAGE, [27, 13], forms="uint8", steps=1)
for name in ("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"):
    data_movement_case(name, IMAGE, I32([5, 11]), align_corners=True)


@pytest.mark.parametrize(
    ("test_case", "form"),
    [
        pytest.param(test_case, form, id=f"{test_case.name}-{number}-{form}")
        for number, test_case in enumerate(CASES)
        for form in test_case.forms
    ],
)
def test_operator(test_case, form, tmp_path):
    # LRN's reference kernel omits the window's last channel, unlike the optimized kernel and TF.
    use_reference = test_case.name != "LOCAL_RESPONSE_NORMALIZATION"
    kernels = "BUILTIN_REF" if use_reference else OPTIMIZED
    for dynamic in (False, True) if form in test_case.forms[:2] else (False,):
        model, inputs = test_case.build(FORMS[form], dynamic)
        compare(
            model,
            tmp_path,
            *inputs,
            kernels=kernels,
            steps=0 if form == "float" else test_case.steps,
        )


NEED_FIXED_SIZES = (
    "LOCAL_RESPONSE_NORMALIZATION",
    "SCATTER_ND",
    "TRANSPOSE_CONV",
    "CONV_3D_TRANSPOSE",
)


@pytest.mark.parametrize(
    "test_case", {test_case.name: test_case for test_case in CASES}.values(), ids=lambda x: x.name
)
def test_operator_on_an_input_of_unknown_rank(test_case, tmp_path):
    model, inputs = test_case.build()
    ranked = load(model, tmp_path)
    unranked = partial(
        mlrt.load, tmp_path / "model.tflite", shapes=dict.fromkeys(ranked.input_names[:1])
    )
    if test_case.name in NEED_FIXED_SIZES:
        with pytest.raises(mlrt.ProgramError, match=f"{test_case.name}.* fixed"):
            unranked()
    else:
        assert_close(unranked().run_sync(*inputs), list(ranked.run_sync(*inputs).values()))
