"""One signature for each use of an operator, in a model for each family.

A case is a function and its inputs. The first axis of each input is left dynamic. An input that is
a tuple gives the case several calls, with each of its items in turn.
"""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.frontends.saved_model.oracle.recording import MODELS, example, floats, integers, strings
from tests.frontends.saved_model.oracle.tf2_models import save

raw, io, nn, image, math = tf.raw_ops, tf.io, tf.nn, tf.image, tf.math
X, Y, IMAGES, VOLUMES = floats(3, 4), floats(3, 4), floats(2, 7, 6, 4), floats(1, 4, 5, 4, 2)
UNIT, INTS, SQUARES = np.tanh(X), integers(19, 3, 4, dtype=np.int32) - 9, floats(2, 3, 3)
ODD, IDS, WORDS = INTS[::-1] | 1, np.int32([0, 0, 2]), strings([" Ab  ÇD,e ", "", "x,,y", b"\xffz"])
ROWS = np.float32([[1, 0, 2, 0], [0, 0, 0, 0], [0, 3, 4, 5]])  # As a sparse or a ragged tensor.
BOXES = np.float32([[0, 0, 0.5, 0.6], [0, 0.1, 0.5, 0.6], [0.9, 0.8, 0.2, 1.3]])
FILL_MODES = ("CONSTANT", "NEAREST", "REFLECT", "WRAP")


def family(name, **cases):
    def save_cases(folder):
        functions, calls = {}, []
        for key, (function, *inputs) in cases.items():
            count = max((len(x) for x in inputs if isinstance(x, tuple)), default=1)
            columns = [x if isinstance(x, tuple) else [x] * count for x in inputs]
            specs = [
                tf.TensorSpec([None, *x.shape[1:]][: x.ndim], x.dtype, f"x{position}")
                for position, x in enumerate(np.asarray(column[0]) for column in columns)
            ]
            functions[key] = (_flattened(function), *specs)
            calls += [(key, list(arguments)) for arguments in zip(*columns, strict=True)]
        save(folder, tf.Module(), functions)
        return calls

    MODELS[f"operators_{name}"] = (save_cases, True)


def _flattened(function):
    return lambda *inputs: tf.nest.flatten(function(*inputs), expand_composites=True)


def each(names):
    """A function that applies each of the named operators to its inputs."""
    return lambda *inputs: [getattr(raw, name).__wrapped__(*inputs) for name in names.split()]


def sparse(x):
    return tf.sparse.from_dense(x)


def ragged(x):
    return tf.ragged.boolean_mask(x, x != 0)


def complex_of(x):
    return tf.complex(x, x[::-1])


family(
    "elementwise",
    unary=(each("Abs Ceil Cos Cosh Exp Expm1 Floor Rint Round Sign Sin Sinh Square Tan Tanh"), X),
    unit=(each("Acos Asin Asinh Atan Atanh Erf Erfc Inv Log1p Neg Reciprocal Snapshot"), UNIT),
    tails=(lambda x: math.log(math.erfc(x)), np.float32([-2, 0, 1, 4, 9])),
    truncation=(each("TruncateDiv"), X * 5, Y),
    positive=(each("Acosh Log Rsqrt Sqrt StopGradient PreventGradient L2Loss"), X * X + 1),
    activations=(each("Elu LeakyRelu LogSoftmax Relu Relu6 Selu Sigmoid Softmax"), X * 5),
    soft=(each("Softplus Softsign"), X * 60),
    special=(each("IsFinite IsInf IsNan"), np.float32([1, np.inf, np.nan])),
    binary=(each("Add AddV2 Atan2 Div Maximum Minimum Mul NextAfter RealDiv Sub"), X, Y[0]),
    rounding=(each("FloorDiv FloorMod Mod SquaredDifference ApproximateEqual"), X, Y),
    power=(each("Pow Xlogy Xlog1py Xdivy DivNoNan MulNoNan"), ROWS, ROWS * ROWS[2]),
    comparisons=(each("Equal Greater GreaterEqual Less LessEqual NotEqual"), INTS, ODD),
    division=(each("Div FloorDiv FloorMod TruncateDiv TruncateMod"), INTS, (ODD, ODD * 0)),
    bits=(each("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"), INTS, ODD * 5),
    bit_counts=(each("Invert PopulationCount Round Sign"), INTS),
    logic=(lambda a, b: [a & b, a | b, ~a], X > 0, Y > 0),
    select=(lambda x, y: [each("Select")(x[:, 0] > 0, x, y), tf.where(x > y, x, 0)], X, Y),
    casts=(lambda x: [tf.cast(x, t) for t in ("int32", "bool", "float16", "float64")], X * 3),
    bitcast=(lambda x: tf.bitcast(x, tf.uint8), INTS),
    complex=(lambda x: each("Angle ComplexAbs Conj Imag Real")(complex_of(x)), X),
    others=(lambda x: [tf.add_n([x, x, x]), each("ClipByValue")(x, -0.5, 0.5)], X),
    bucketize=(lambda x: raw.Bucketize(input=x, boundaries=[0.0, 2.0, 3.5]), ROWS),
    fake_quantize=(
        lambda x: [
            tf.quantization.fake_quant_with_min_max_args(x, -1.1, 0.9, 4),
            tf.quantization.fake_quant_with_min_max_vars(x, 0.1, 2.0, narrow_range=True),
            tf.quantization.fake_quant_with_min_max_vars_per_channel(x, -(x[0] ** 2), x[1] ** 2),
        ],
        X,
    ),
    checks=(
        lambda x: tf.ensure_shape(tf.debugging.check_numerics(x, "x"), (3, 4)),
        (X, X[:2], X * np.float32(np.inf)),
    ),
)
family(
    "layout",
    shapes=(lambda x: [each("Shape Size Rank ZerosLike OnesLike")(x), tf.shape_n([x, x[0]])], X),
    creation=(
        lambda n: [tf.fill([n, 2], 1.5), tf.range(n), tf.range(0.5, tf.cast(n, "float32"), 0.3)],
        np.int32(3),
    ),
    spaced=(lambda n: each("LinSpace")(1.0, 2.0, n), (np.int32(4), np.int32(1))),
    empty=(lambda n: raw.Empty(shape=[n], dtype=tf.float32, init=True), np.int32(2)),
    reshape=(lambda x: tf.squeeze(tf.reshape(x, [tf.shape(x)[0], 1, -1, 2])[..., None], 1), X),
    broadcast=(lambda x: tf.broadcast_to(x, each("BroadcastArgs")(tf.shape(x), [2, 1, 1])[0]), X),
    joins=(
        lambda x, y: [tf.concat([x, y], -1), tf.stack([x, y], 1), each("Concat")(0, [x, y])],
        X,
        Y,
    ),
    splits=(lambda x: [tf.split(x, 2, 1), tf.split(x, [1, -1]), tf.unstack(x, axis=1)], X),
    moves=(lambda x: [tf.tile(x, [2, 3]), tf.reverse(x, [0]), tf.roll(x, [1, -5], [0, 1])], X),
    transposes=(
        lambda x: [tf.transpose(tf.expand_dims(x, 0)), tf.linalg.adjoint(complex_of(x))],
        X,
    ),
    permutation=(math.invert_permutation, np.int32([2, 0, 1])),
    pads=(
        lambda x: [
            *(tf.pad(x, [[1, 0], [2, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
            tf.pad(x, [[0, tf.shape(x)[0]], [0, 0]], constant_values=2),
        ],
        X,
    ),
    blocks=(lambda x: [nn.space_to_depth(x[:, 1:], 2), nn.depth_to_space(x, 2)], IMAGES),
    batch_blocks=(
        lambda x: tf.batch_to_space(
            tf.space_to_batch(x, [2, 3], [[1, 0], [0, 0]]), [2, 3], [[0, 1], [1, 0]]
        ),
        IMAGES,
    ),
)
family(
    "indexing",
    slices=(
        lambda x, n: [x[1:, ::-2], x[..., None, -1], x[n:], tf.slice(x, [n, 1], [-1, 2])],
        X,
        IDS[2],
    ),
    gathers=(
        lambda x, i: [
            tf.gather(x, i),
            tf.gather(x, i, axis=1, batch_dims=1),
            raw.Gather(params=x, indices=i),
        ],
        X,
        (IDS, IDS - 1, IDS + 5),
    ),
    gather_nd=(tf.gather_nd, IMAGES, np.int32([[1, 2], [0, 6]])),
    scatter=(lambda i, x: tf.scatter_nd(i[:, None], x, [4, 4]), IDS, X),
    tensor_scatter=(
        each(" ".join(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Min", "Max"))),
        X,
        np.int32([[2], [0]]),
        Y[:2],
    ),
    slice_updates=(
        lambda x, n: [
            each("TensorStridedSliceUpdate")(x, [0, 1], [3, 4], [2, 2], x[:2, :2]),
            xla.dynamic_slice(x, tf.stack([n, n]), [2, 1]),
            xla.dynamic_update_slice(x, x[:2, :1] * 9, tf.stack([n, n])),
        ],
        X,
        IDS[2],
    ),
    one_hot=(lambda i: [tf.one_hot(i - 1, 3), tf.one_hot(i, 2, 5, -1, axis=0)], IDS),
    masks=(lambda x: [tf.where(x > 0), tf.boolean_mask(x, x[:, 0] > 0)], X),
    sorting=(lambda x: [math.top_k(x, 2), tf.argsort(x), tf.sort(x, 0)], X),
    in_top_k=(lambda x, i: math.in_top_k(i, x, 2), X, (IDS, IDS + 2)),
    unique=(lambda x: [tf.unique(x[0] // 5), tf.unique_with_counts(x[:, 1] % 2)], INTS),
    difference=(each("ListDiff"), INTS[0], INTS[0, 1:3]),
    search=(
        lambda x, y: [tf.searchsorted(tf.sort(x), y), tf.searchsorted([0.0, 2.0], x[0], "right")],
        ROWS,
        ROWS[::-1],
    ),
    partition=(lambda x, i: tf.dynamic_partition(x, i, 3), X, IDS),
    stitch=(lambda x, y: tf.dynamic_stitch([[4, 0, 2], 1, [[3]]], [x, y[0], y[None, 1:2]]), X, Y),
    sequences=(lambda x, n: tf.reverse_sequence(x, n + 1, 1, 0), X, IDS),
    bands=(lambda x: [tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 2)], X),
    diagonals=(
        lambda x: [
            tf.linalg.diag(x, k=-1),
            tf.linalg.diag_part(x, k=1),
            tf.linalg.set_diag(x, x[:, 0]),
            each("MatrixSetDiag")(x, x[:, 1]),
            tf.eye(tf.shape(x)[0]),
            each("MatrixDiag MatrixDiagPart")(x),
        ],
        X,
    ),
)
family(
    "reduction",
    floats=(lambda x: each("Sum Mean Prod Max Min EuclideanNorm ArgMax ArgMin")(x, -1), X),
    integers=(lambda x: each("Sum Mean Prod Max Min")(x, [0]), INTS),
    empty=(lambda x: each("Sum Max Min")(x, [0]), X[:0]),
    booleans=(lambda x: [tf.reduce_all(x, 1, True), tf.reduce_any(x)], X > -1),
    scans=(lambda x: [tf.cumsum(x, 1, reverse=True), math.cumprod(x, 0, exclusive=True)], X),
    sorted=(each("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd"), X, IDS),
    unsorted=(
        each("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin"),
        X,
        np.int32([1, -1, 1]),
        np.int32(2),
    ),
    sparse=(each("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN"), X, IDS[::-1], IDS),
    counted=(lambda x, i: tf.sparse.segment_mean(x, i, i, num_segments=4), X, IDS),
    counts=(
        lambda i, x: [
            math.bincount(i, maxlength=6),
            math.bincount(i, x, axis=-1),
            math.bincount(i[0], binary_output=True),
        ],
        abs(INTS),
        X,
    ),
    losses=(
        lambda x, i: [
            each("SoftmaxCrossEntropyWithLogits")(x, nn.softmax(-x)),
            each("SparseSoftmaxCrossEntropyWithLogits")(x, i),
        ],
        X,
        IDS,
    ),
    products=(lambda x, y: [tf.matmul(x, y, True), tf.matmul(x, y, False, True)], X, Y),
    batched=(
        lambda a: [tf.matmul(a, a[0], adjoint_a=True), tf.einsum("bij,bkj->bik", a, a)],
        SQUARES,
    ),
    einsums=(
        lambda x, y: [
            tf.einsum("abcd,ed->abce", x, y),
            tf.einsum("de,abcd->eca", floats(4, 2), x),
            tf.einsum("abcd,aecd->acbe", x, x),
            tf.einsum("...cd,...ed->...", x, x[:1]),
            tf.einsum("abcd,cdef->abef", x, floats(6, 4, 2, 3)),
            tf.einsum("a,b->ba", y[0], y[:, 0]),
            tf.einsum("ab->b", y),
            tf.einsum("aa->a", y[:3, :3]),
        ],
        IMAGES,
        X,
    ),
    tensordot=(lambda x, y: tf.tensordot(x, y, [[3], [1]]), IMAGES, X),
    cross=(each("Cross"), X[:, :3], Y[:, :3]),
    solvers=(
        lambda a: [
            each("MatrixInverse MatrixDeterminant")(a),
            each("MatrixSolve MatrixTriangularSolve")(a, a * a),
            tf.linalg.cholesky(tf.matmul(a, a, True)),
        ],
        SQUARES + np.eye(3, dtype=np.float32) * 3,
    ),
)
family(
    "images",
    conv=(
        lambda x: [
            nn.conv2d(x, floats(2, 3, 4, 3), 2, "SAME"),
            nn.conv2d(x, floats(2, 2, 2, 4), 1, [[0, 0], [1, 2], [0, 1], [0, 0]], dilations=2),
            nn.depthwise_conv2d(x, floats(3, 3, 4, 2), [1, 2, 2, 1], "VALID"),
            nn.bias_add(x, floats(7), "NCHW"),
        ],
        IMAGES,
    ),
    transposed=(
        lambda x: [
            nn.conv2d_transpose(x, floats(3, 3, 2, 4), [2, 13, 12, 2], 2, "SAME"),
            nn.conv2d_transpose(x, floats(2, 3, 2, 4), [2, 15, 13, 2], 2, "VALID"),
        ],
        IMAGES,
    ),
    volumes=(
        lambda x: [
            nn.conv3d(x, floats(2, 2, 2, 2, 3), [1] * 5, "SAME"),
            nn.conv3d_transpose(x, floats(2, 2, 2, 3, 2), [1, 5, 6, 5, 3], 1, "VALID"),
            nn.max_pool3d(x, 2, 2, "SAME"),
            nn.avg_pool3d(x, 2, 1, "VALID"),
        ],
        VOLUMES,
    ),
    pools=(
        lambda x: [
            nn.max_pool2d(x, 3, 2, "SAME"),
            nn.avg_pool2d(x, 3, 2, "SAME"),
            raw.MaxPoolV2(input=x, ksize=[1, 2, 1, 1], strides=[1] * 4, padding="VALID"),
            image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME"),
        ],
        IMAGES,
    ),
    norms=(
        lambda x: [
            tf.compat.v1.nn.fused_batch_norm(x, *X[:2], X[2], Y[0] ** 2, is_training=False)[0],
            tf.compat.v1.nn.fused_batch_norm(x, *X[:2]),
            nn.lrn(x, 1, 2.0, 0.5, 0.75),
        ],
        IMAGES,
    ),
    resize=(
        lambda x: [image.resize(x, (4, 9), how) for how in ("bilinear", "nearest", "area")],
        IMAGES,
    ),
    old_resize=(
        lambda x: [
            resize(images=x, size=(9, 4), align_corners=align)
            for resize in (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
            for align in (False, True)
        ],
        (IMAGES * 40).astype(np.uint8),
    ),
    bicubic=(
        lambda x: [image.resize(x, (9, 5), "bicubic"), each("ResizeBicubic")(x, (9, 5))],
        IMAGES,
    ),
    filtered=(
        lambda x: [
            image.resize(x, (3, 9), how, antialias=True)
            for how in ("bilinear", "bicubic", "lanczos3", "gaussian", "mitchellcubic")
        ],
        IMAGES,
    ),
    crops=(
        lambda x, boxes: [
            image.crop_and_resize(x, boxes, [1, 0, 1], (3, 4), extrapolation_value=7),
            image.crop_and_resize(x, boxes, [1, 0, 1], (1, 4), "nearest"),
        ],
        IMAGES,
        BOXES,
    ),
    suppression=(
        lambda boxes, scores: [
            image.non_max_suppression(boxes, scores, 5),
            image.non_max_suppression_with_scores(boxes, scores, 5, 0.9, 0.2),
            raw.NonMaxSuppressionV4(
                boxes=boxes,
                scores=scores,
                max_output_size=3,
                iou_threshold=0.5,
                score_threshold=0.0,
                pad_to_max_output_size=True,
            ),
        ],
        BOXES,
        np.float32([0.3, 0.8, 0.1]),
    ),
    warps=(
        lambda x, matrices: [
            raw.ImageProjectiveTransformV3(
                images=x,
                transforms=matrices,
                output_shape=(5, 8),
                fill_value=2.0,
                interpolation=how,
                fill_mode=mode,
            )
            for how, mode in [("NEAREST", "CONSTANT"), *(("BILINEAR", x) for x in FILL_MODES)]
        ],
        IMAGES,
        np.float32([[2.1, -1.3, -3.2, 0.7, 1.9, -2.4, 0, 0], [1, 0.2, 0.3, 0, 1, 4, 0.01, 0.03]]),
    ),
    colours=(
        lambda x: [each("RGBToHSV HSVToRGB")(x), image.adjust_contrast(x, 1.5)],
        np.round(abs(np.tanh(IMAGES[..., :3])), 1),
    ),
    combined_suppression=(
        lambda boxes, scores: [
            image.combined_non_max_suppression(boxes[:, :, :1], scores, 2, 4, 0.3, 0.1),
            image.combined_non_max_suppression(boxes, scores, 1, 9, pad_per_class=True),
        ],
        np.concatenate([abs(floats(2, 6, 3, 2)) / 4, abs(floats(2, 6, 3, 2)) / 2 + 0.7], -1),
        floats(2, 6, 3),
    ),
    decode_image=(
        lambda x: [io.decode_png(x[0], 3), io.decode_image(x[0], 3, tf.float32)],
        (strings([io.encode_png((IMAGES[0] * 40).astype(np.uint8)).numpy()]), WORDS),
    ),
    decode_wav=(
        lambda x: [tf.audio.decode_wav(x[0]), tf.audio.decode_wav(x[0], 5, 4)],
        (strings([tf.audio.encode_wav(UNIT, 8000).numpy()]), WORDS),
    ),
    seeded=(
        lambda seed: [
            tf.random.stateless_uniform([3, 5], seed),
            tf.random.stateless_normal([7], seed),
            tf.random.stateless_uniform([6], seed, -3, 40, tf.int32),
            each("StatelessRandomUniform StatelessRandomNormal")([2], seed),
            each("StatelessRandomUniformV2")(
                [2], *raw.StatelessRandomGetKeyCounter(seed=seed), raw.StatelessRandomGetAlg()
            ),
            each("StatelessRandomUniformInt")([2], seed, 0, 9),
        ],
        np.int32([-5, 77]),
    ),
    fourier=(lambda x: each("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D")(complex_of(x)), SQUARES),
    real_fourier=(
        lambda x: [
            tf.signal.irfft(tf.signal.rfft(x, [8]), [6]),
            tf.signal.irfft2d(tf.signal.rfft2d(x)),
            tf.signal.irfft3d(tf.signal.rfft3d(x)),
        ],
        IMAGES,
    ),
    mfcc=(
        lambda x: [
            powers := raw.AudioSpectrogram(
                input=x, window_size=200, stride=90, magnitude_squared=True
            ),
            raw.Mfcc(spectrogram=powers, sample_rate=16000, filterbank_channel_count=20),
        ],
        floats(400, 2),
    ),
)
family(
    "strings",
    cases=(lambda x: [each("StringLower StringUpper StringStrip StringLength")(x)], WORDS),
    unicode=(
        lambda x: [
            tf.strings.lower(x, "utf-8"),
            tf.strings.length(x, "UTF8_CHAR"),
            tf.strings.substr(x, 0, 6, "UTF8_CHAR"),
            tf.strings.unicode_split(x, "UTF-8"),
        ],
        WORDS[:3],
    ),
    invalid_unicode=(lambda x: tf.strings.unicode_decode(x, "UTF-8"), WORDS),
    substring=(lambda x, at: tf.strings.substr(x, at, 2), WORDS[2:], (IDS[2], -IDS[2], IDS[2] * 9)),
    patterns=(
        lambda x: [
            tf.strings.regex_replace(x, r"([[:alpha:]])\pL", r"<\1\\>"),
            tf.strings.regex_replace(x, " *", "_"),
            tf.strings.regex_replace(x, tf.constant(","), tf.constant(""), False),
            tf.strings.regex_full_match(x, "x|x,.*|"),
            tf.strings.regex_full_match(x, tf.constant(".*e ")),
        ],
        WORDS[:3],
    ),
    split=(
        lambda x: [
            tf.strings.split(x),
            tf.strings.split(x, ",", 1),
            tf.strings.split(x, maxsplit=1),
            tf.strings.split(x, maxsplit=0),
            tf.strings.split(x, ",", 0),
            tf.strings.bytes_split(x),
            raw.StringSplit(input=x, delimiter=" ,"),
            raw.StringSplit(input=x, delimiter=",", skip_empty=False),
        ],
        WORDS,
    ),
    join=(
        lambda x: [
            x + "!",
            tf.strings.join([x, "a", x], "-"),
            tf.strings.reduce_join(x, 0, True, "+"),
            tf.strings.reduce_join(x),
            tf.strings.reduce_join(tf.strings.split(x[0]), 1, separator="é"),
        ],
        WORDS.reshape(2, 2),
    ),
    ngrams=(
        lambda x: [
            tf.strings.ngrams(tf.strings.split(x), [1, 2]),
            tf.strings.ngrams(tf.strings.split(x), 3, "_", ("<", ">")),
            tf.strings.ngrams(tf.strings.split(x), 4, "_", "#", 1, preserve_short_sequences=True),
        ],
        WORDS,
    ),
    format=(
        lambda x, n: [
            *map(tf.strings.as_string, (x, n, x > 0)),
            tf.strings.as_string(x, 2, scientific=True),
            tf.strings.as_string(x, shortest=True),
            tf.strings.as_string(n, width=4, fill="0"),
        ],
        X[0],
        INTS[0],
    ),
    numbers=(
        lambda x: [tf.strings.to_number(x), tf.strings.to_number(x, tf.int64)],
        (strings(["12", " -3"]), strings(["1.5"]), strings(["one"])),
    ),
    floats=(tf.strings.to_number, tuple(map(strings, [[" 1e-2 ", "-inf"], ["1_0"], ["\u0661"]]))),
    hashes=(
        lambda x: [
            tf.strings.to_hash_bucket_fast(x, 2**62),
            tf.strings.to_hash_bucket_strong(x, 1000, [5, 2**63 - 1]),
        ],
        np.concatenate([WORDS, WORDS * 4, WORDS * 30]),
    ),
    base64=(
        io.decode_base64,
        (
            io.encode_base64(WORDS, pad=True).numpy(),
            io.encode_base64(WORDS).numpy(),
            strings(["a b!"]),
        ),
    ),
    raw=(
        lambda x: [io.decode_raw(x, tf.int16), io.decode_raw(x, tf.int32, little_endian=False)],
        strings([b"\x00\x01\xfe\x00", b"abcd"]),
    ),
)

RECORDS = strings(
    [
        example(f=[1.0, 2.0], i=[5, -6, 7, 8], s=["a", b"\xff"]),
        example(f=[3.0, 4.0]),
        example(f=[0.0, 0.5], i=[1, 2], s=["c"]),
    ]
)
FEATURES = {
    "f": io.FixedLenFeature([2], tf.float32),
    "absent": io.FixedLenFeature([], tf.string, "none"),
    "i": io.FixedLenSequenceFeature([2], tf.int64, True, -1),
    "s": io.VarLenFeature(tf.string),
}
family(
    "sparse",
    parse=(lambda x: io.parse_example(x, FEATURES), (RECORDS, RECORDS[:0], strings([example()]))),
    parse_one=(lambda x: io.parse_single_example(x[0], FEATURES), RECORDS),
    parse_ragged=(lambda x: io.parse_example(x, {"i": io.RaggedFeature(tf.int64)}), RECORDS),
    parse_v1=(
        lambda x: [
            raw.ParseExample(
                serialized=x,
                names=[],
                sparse_keys=["i"],
                dense_keys=["f"],
                dense_defaults=[tf.zeros(2)],
                sparse_types=[tf.int64],
                dense_shapes=[[2]],
            ),
            raw.ParseSingleExample(
                serialized=x[0],
                dense_defaults=[tf.zeros(2)],
                num_sparse=1,
                sparse_keys=["s"],
                dense_keys=["f"],
                sparse_types=[tf.string],
                dense_shapes=[[2]],
            ),
        ],
        RECORDS,
    ),
    layout=(
        lambda x: [
            tf.sparse.to_dense(tf.sparse.reshape(sparse(x), [-1, 2, 3]), -1),
            tf.sparse.transpose(sparse(x)),
            tf.sparse.concat(1, [sparse(x), sparse(x[::-1])]),
            tf.sparse.slice(sparse(x), [1, 1], [5, 2]),
            tf.sparse.fill_empty_rows(sparse(x), 9),
        ],
        (ROWS, ROWS * 0),
    ),
    sums=(
        lambda x, y: [
            tf.sparse.sparse_dense_matmul(sparse(x), y, adjoint_b=True),
            tf.sparse.sparse_dense_matmul(sparse(x), y, adjoint_a=True),
            tf.sparse.reduce_sum(sparse(x), 1),
            math.bincount(sparse(tf.cast(x, tf.int32)), axis=-1),
            nn.safe_embedding_lookup_sparse(floats(6, 2), sparse(tf.cast(x, tf.int64))),
        ],
        ROWS,
        Y,
    ),
    crosses=(
        lambda x, words: [
            tf.sparse.cross([ids := tf.sparse.map_values(tf.as_string, sparse(x)), words]),
            tf.sparse.cross([ids, words], separator="-"),
            tf.sparse.cross_hashed([sparse(x), words, ids], 1000),
            tf.sparse.cross_hashed([x, words]),
            raw.SparseCrossHashed(
                indices=[],
                values=[],
                shapes=[],
                dense_inputs=[words, words],
                num_buckets=99,
                strong_hash=True,
                salt=[1, 2],
            ),
        ],
        ROWS.astype(np.int64),
        np.stack([WORDS[:3], WORDS[1:]], 1),
    ),
    ragged=(
        lambda x: [
            ragged(x).to_tensor(-1),
            ragged(x).to_tensor(shape=[4, 2]),
            ragged(x).to_sparse(),
            tf.gather(ragged(x), [[2, 0], [1, 2]]),
            tf.reduce_mean(ragged(x) + 1, 0),
            tf.ragged.range(ragged(x).row_lengths()),
            math.bincount(tf.cast(ragged(x), tf.int32), axis=-1),
            ragged(x)[:, :1],
        ],
        ROWS,
    ),
    nested=(
        lambda x, i: [
            (
                nested := tf.RaggedTensor.from_value_rowids(
                    tf.RaggedTensor.from_value_rowids(x, i), i
                )
            ).to_tensor(),
            nested.to_sparse(),
        ],
        X,
        IDS,
    ),
)


def _array_loop(x, index_of, **options):
    """Write each row of `x` to the slot that `index_of` gives for its number."""
    count = tf.shape(x)[0]
    array = tf.TensorArray(x.dtype, **{"size": count, **options})
    write = lambda i, array: (i + 1, array.write(index_of(i, count), x[i] * 2))  # noqa: E731
    return tf.while_loop(lambda i, _: i < count, write, (0, array))[1]


def _stack_of_rows(x):
    items = raw.EmptyTensorList(element_shape=[4], max_num_elements=-1, element_dtype=x.dtype)
    for row in (x[0], x[1], x[2]):
        items = raw.TensorListPushBack(input_handle=items, tensor=row)
    items, last = raw.TensorListPopBack(
        input_handle=items, element_shape=[4], element_dtype=x.dtype
    )
    sizes = raw.TensorListElementShape(input_handle=items, shape_type=tf.int32)
    return (
        last,
        sizes,
        raw.TensorListStack(input_handle=items, element_shape=[4], element_dtype=x.dtype),
    )


def _asserted(x):
    tf.debugging.assert_positive(x, "x must be positive")
    tf.print("never printed", output_stream="file:///dev/null")
    return x


def _prefix_sums(x):
    """A loop that reads back what it has written."""
    step = lambda i, array: (i + 1, array.write(i, array.read(i - 1) + x[i]))  # noqa: E731
    first = tf.TensorArray(x.dtype, tf.shape(x)[0], clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (1, first))[1].stack()


def _array_in_branch(x):
    array = tf.TensorArray(x.dtype, 2, element_shape=[4])
    return tf.cond(x[0, 0] > 0, lambda: array.write(1, x[1]), lambda: array).stack()


family(
    "control_flow",
    cond=(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x + 1, lambda: x[1:]), (X, -X)),
    case=(
        lambda x, i: tf.switch_case(i, [lambda: x, lambda: -x, lambda: x * x]),
        X,
        tuple(np.int32([1, 0, 7, -1])),
    ),
    until=(lambda x: tf.while_loop(lambda y: tf.reduce_max(y) < 50, lambda y: [y * 2], [x]), X),
    growing=(
        lambda x: tf.while_loop(
            lambda y: tf.shape(y)[0] < 9, lambda y: [tf.concat([y, x], 0)], [x]
        ),
        X,
    ),
    map=(lambda x: tf.map_fn(lambda row: tf.map_fn(tf.sin, row), x), (X, X[:1])),
    no_trips=(lambda x: tf.map_fn(tf.sin, x), X[:0]),
    scans=(
        lambda x: [tf.scan(tf.add, x), tf.scan(tf.add, x, reverse=True), tf.foldl(tf.add, x)],
        X,
    ),
    backwards=(lambda x: _array_loop(x, lambda i, n: n - 1 - i).stack(), X),
    gaps=(lambda x: _array_loop(x, lambda i, n: i * 2, size=7).stack(), (X, floats(5, 4))),
    early_end=(lambda x: _array_loop(x, lambda i, n: i, size=5).stack(), (X, floats(6, 4))),
    one_slot=(lambda x: (y := _array_loop(x, lambda i, n: 0, size=1)).stack() + y.read(0), X),
    dynamic_size=(
        lambda x: [
            (y := _array_loop(x, lambda i, n: i, size=0, dynamic_size=True)).concat(),
            y.size(),
        ],
        X,
    ),
    read_back=(_prefix_sums, X),
    in_branch=(_array_in_branch, (X, -X)),
    unstacked=(
        lambda x, i: [
            tf.TensorArray(x.dtype, 3).unstack(x).write(1, x[0]).gather(i),
            tf.TensorArray(x.dtype, 4).scatter([3, 0, 1], x).stack(),
            tf.TensorArray(x.dtype, 2, infer_shape=False).split(x, [1, 2]).read(1),
        ],
        X,
        IDS,
    ),
    scattered=(
        lambda x: raw.TensorListStack(
            input_handle=each("TensorListScatterV2")(x, [3, 0, 1], [4], 5)[0],
            element_shape=[4],
            element_dtype=x.dtype,
        ),
        X,
    ),
    by_device=(
        lambda x: tf.__internal__.execute_fn_for_device(
            {"GPU": lambda: x, "CPU": lambda: -x}, lambda: x
        ),
        X,
    ),
    push_and_pop=(_stack_of_rows, X),
    asserted=(_asserted, (X * X, X)),
    unknown_rank=(
        lambda x, sizes: tf.reduce_sum(tf.reshape(x, sizes)[1:], -1),
        X,
        (np.int32([2, 6]), np.int32([2, 3, 2])),
    ),
)
