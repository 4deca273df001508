"""An independent implementation of every built-in kernel, as the oracle for its results.

A reference takes the data operands, and every attribute by name. It is NumPy's function, one
operator of onnxruntime, or a few lines of loops. None of them calls into mlrt. Tensor lists are
Python lists here. Each covers the kernel's examples, and need not cover every attribute.
"""

import io
import itertools
import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from PIL import Image

from tests.ops.byte_string_references import BYTE_STRING_REFERENCES
from tests.ops.random_forests import tree_ensemble


def onnx_op(op_type, *inputs, outputs=1, **attributes):
    """The last of the first `outputs` results of one operator. None leaves an argument out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.array(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    attributes = {name: value for name, value in attributes.items() if value is not None}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [
        onnx.helper.make_opsetid("", 21),
        onnx.helper.make_opsetid("com.microsoft", 1),
        onnx.helper.make_opsetid("ai.onnx.ml", 3),
    ]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[-1]


def for_each_element(function, *operands, dtype):
    return np.vectorize(function, [dtype])(*operands)


# Sliding windows.


def onnx_window(padding, **window):
    return {**window, "auto_pad": None if padding == "explicit" else padding.upper()}


def window_positions(sizes, taps, strides, dilations, pads, padding):
    """The padded `range` of input positions under each window, for each spatial axis."""
    rank = len(sizes)
    axes = []
    for axis, (size, count) in enumerate(zip(sizes, taps, strict=True)):
        stride, dilation = (strides or [1] * rank)[axis], (dilations or [1] * rank)[axis]
        span = (count - 1) * dilation + 1
        before, after = (pads or [0] * 2 * rank)[axis::rank]
        if padding != "explicit":
            total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            before = total // 2 if padding == "same_upper" else total - total // 2
            after = total - before
        starts = range(-before, size + after - span + 1, stride)
        axes.append([range(start, start + span, dilation) for start in starts])
    return axes


def patches(x, taps, **window):
    """The windows of `x` as (batch, channel, taps..., windows...), with zeros for the padding."""
    axes = window_positions(x.shape[2:], taps, **window)
    result = np.zeros((*x.shape[:2], *taps, *map(len, axes)), x.dtype)
    for index in np.ndindex(*map(len, axes)):
        for tap in np.ndindex(*taps):
            position = [axis[i][t] for axis, i, t in zip(axes, index, tap, strict=True)]
            if all(
                0 <= coordinate < size
                for coordinate, size in zip(position, x.shape[2:], strict=True)
            ):
                result[:, :, *tap, *index] = x[:, :, *position]
    return result


def conv(x, weights, groups, **window):
    inputs = np.split(patches(x, weights.shape[2:], **window), groups, 1)
    summed = list(range(1, weights.ndim))
    outputs = [
        np.tensordot(filters, part, (summed, summed)).swapaxes(0, 1)
        for filters, part in zip(np.split(weights, groups), inputs, strict=True)
    ]
    return np.concatenate(outputs, 1)


def conv_weights_gradient(g, x, block, groups, **window):
    inputs = np.split(patches(x, block, **window), groups, 1)
    summed = [0, *range(2 - g.ndim, 0)]
    pairs = zip(np.split(g, groups, 1), inputs, strict=True)
    return np.concatenate([np.tensordot(rows, part, (summed, summed)) for rows, part in pairs])


def conv_transpose(x, weights, groups, size, **window):
    window = onnx_window(**window)
    return onnx_op("ConvTranspose", x, weights, group=groups, output_shape=size, **window)


def pool(op_type, x, window, ceil_mode, outputs=1, **others):
    attributes = onnx_window(**others, kernel_shape=window, ceil_mode=int(ceil_mode))
    return onnx_op(op_type, x, outputs=outputs, **attributes)


def select_boxes(boxes, scores, count, per_class, max_overlap, min_score):
    """onnxruntime's suppression of each class, merged by score."""
    limits = np.int64(per_class), np.float32(max_overlap), np.float32(min_score)
    by_class = scores.astype(np.float32).transpose(0, 2, 1)
    selected = onnx_op("NonMaxSuppression", boxes.astype(np.float32), by_class, *limits).tolist()
    result = np.full((len(boxes), count), -1)
    for image, row in enumerate(result):
        ranked = sorted((-by_class[i, c, box], c, box) for i, c, box in selected if i == image)
        row[: len(ranked)] = [box * scores.shape[2] + c for _, c, box in ranked[:count]]
    return result


def max_pool_indices(x, column_major, **window):
    return pool("MaxPool", x, outputs=2, storage_order=int(column_major), **window)


def max_pool_gradient(g, x, **window):
    indices = max_pool_indices(x, False, **window)
    return np.bincount(indices.ravel(), g.ravel(), x.size).reshape(x.shape).astype(x.dtype)


def sum_pool(x, window, ceil_mode, **others):
    assert not ceil_mode
    return patches(x, window, **others).sum(tuple(range(2, x.ndim)))


def unfold(x, block, **window):
    return patches(x, block, **window).reshape(len(x), x.shape[1] * math.prod(block), -1)


# Resampling.


def resize(x, scales=None, region=None, *, size, axes, **modes):
    """Resize with ONNX's own evaluator, as onnxruntime handles only some axes and modes."""
    from onnx.reference import ReferenceEvaluator

    node = onnx.helper.make_node(
        "Resize",
        ["x", "", "", "size"] if scales is None else ["x", "", "scales"],
        ["y"],
        axes=[axis % x.ndim for axis in axes or range(x.ndim)],
        mode=modes["mode"],
        coordinate_transformation_mode=modes["coordinates"],
        nearest_mode=modes["rounding"],
        antialias=int(modes["antialias"]),
        cubic_coeff_a=modes["cubic_coefficient"],
        exclude_outside=int(modes["exclude_outside"]),
    )
    feeds = {"x": x, "size": np.array(size), "scales": scales}
    return ReferenceEvaluator(node).run(None, feeds)[0].astype(x.dtype)


def rescale_transpose(cotangent, scales, region, size, **attributes):
    """The transpose, by its definition: each element is the dot product with one column."""
    columns = np.eye(math.prod(size), dtype=cotangent.dtype).reshape(-1, *size)
    resized = [resize(x, scales, region, size=cotangent.shape, **attributes) for x in columns]
    return np.reshape([np.vdot(column, cotangent) for column in resized], size)


def sample(x, points, mode, padding, align_corners):
    """Sample with GridSample, which needs 2+ axes and coordinates in [-1, 1], last axis first."""
    if x.ndim == 3:
        flat = np.concatenate([np.zeros_like(points), points], -1)
        return sample(x[:, :, None], flat, mode, padding, align_corners)
    sizes = np.float32(x.shape[2:])
    grid = points * 2 / (sizes - 1) - 1 if align_corners else (points * 2 + 1) / sizes - 1
    grid = grid[..., ::-1].reshape(len(x), -1, 1, 2)
    result = onnx_op(
        "GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners)
    )
    return result.reshape(*x.shape[:2], *points.shape[1:-1])


def roi_align(x, boxes, images, size, mode, samples, least):
    """RoIAlign by ONNX, whose half_pixel mode shifts corners by -0.5 and stretches no side."""
    assert least == -math.inf
    return onnx_op(
        "RoiAlign",
        *(x, boxes + np.float32(0.5), images),
        mode={"average": "avg", "max": "max"}[mode],
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=samples,
    )


def roi_max_pool(x, boxes, images, size):
    regions = np.column_stack([images, boxes]).astype(x.dtype)
    return onnx_op("MaxRoiPool", x, regions, pooled_shape=size)


# Quantization.


def parameter_at(parameter, index, axis, block_size=None):
    """The scale or the zero point for the element at `index`."""
    if parameter.ndim == 0:
        return parameter.item()
    if block_size is None:
        return parameter[index[axis]].item()
    index = list(index)
    index[axis] //= block_size
    return parameter[*index].item()


def for_each_index(function, x, *parameters, dtype, **layout):
    results = [
        function(x[index].item(), *(parameter_at(each, index, **layout) for each in parameters))
        for index in np.ndindex(x.shape)
    ]
    return np.reshape(results, x.shape).astype(dtype)


def round_half_away(number):
    return int(math.copysign(math.floor(abs(number) + Fraction(1, 2)), number))


def quantize(x, scale, zero_point, rounding, saturate, **layout):
    limits = ml_dtypes.iinfo(zero_point.dtype)
    to_integer = round if rounding == "even" else round_half_away

    def element(x, scale, zero_point):
        return min(max(to_integer(x / scale) + zero_point, limits.min), limits.max)

    return for_each_index(element, x, scale, zero_point, dtype=zero_point.dtype, **layout)


def dequantize(x, scale, zero_point, **layout):
    def element(x, scale, zero_point):
        return (x - zero_point) * scale

    return for_each_index(element, x, scale, zero_point, dtype=scale.dtype, **layout)


def matmul_quantized(x, codes, scale, zero, indices=None, *, depth, bits, block_size, round_input):
    assert not round_input
    weights = np.empty((len(codes), depth))
    for row, k in np.ndindex(weights.shape):
        code = int(codes[row, k * bits // 8])
        code = code if bits == 8 else (code >> k * bits % 8) % 2**bits
        block = k // (block_size or depth) if indices is None else indices[k]
        s, z = (float(p[row % len(p), block % p.shape[1]] if p.ndim else p) for p in (scale, zero))
        weights[row, k] = s * (code - z)
    return (x @ weights.T).astype(x.dtype)


def dequantize_range(x, low, high, mode, narrow_range, axis):
    """The formulas in the documentation of TensorFlow's Dequantize, for signed integers."""
    limits = np.iinfo(x.dtype)

    def element(x, low, high):
        if mode == "scaled":
            return x * max(low / (limits.min + narrow_range), high / limits.max)
        step = (high - low) / (limits.max - limits.min)
        start = round_half_away(low / step) * step if mode == "min_first" else low
        return start + (x - limits.min) * step

    return for_each_index(element, x, low, high, dtype=low.dtype, axis=axis)


def multiply_fixed(x, multiplier, shift, rounding):
    def element(x, multiplier, shift):
        first = shift if rounding == "once" else min(shift, 31)
        value = math.floor(Fraction(x * multiplier, 2**first) + Fraction(1, 2))
        return round_half_away(Fraction(value, 2 ** (shift - first)))

    operands = (operand.astype(object) for operand in (x, multiplier, shift))
    return for_each_element(element, *operands, dtype=np.int32)


def extent(x, axis):
    keepdims = axis is not None
    return np.stack([end(x, axis, keepdims=keepdims, initial=0) for end in (np.min, np.max)])


def on_integers(product):
    def reference(x, w, x_zero, w_zero, dtype, **attributes):
        return product(x.astype(int) - x_zero, w.astype(int) - w_zero, **attributes).astype(dtype)

    return reference


def decode_gguf(data, format):
    values = []
    for block in data.reshape(-1, {"q4_0": 18, "q8_0": 34}[format]):
        scale, codes = float(block[:2].view("<f2")[0]), block[2:].tolist()
        if format == "q4_0":
            codes = [byte % 16 - 8 for byte in codes] + [byte // 16 - 8 for byte in codes]
        else:
            codes = [byte - 256 * (byte > 127) for byte in codes]
        values += [scale * code for code in codes]
    return np.float32(values)


# Indexing.


def python_key(key, indices):
    """Let Python itself parse the index expression."""
    numbers = itertools.count()
    source = re.sub(r"\?", lambda _: f"indices[{next(numbers)}]", key)
    return eval(f"np.s_[{source}]", {"np": np, "indices": indices})


def write_each(x, key, values, combine):
    """`x` with `values` combined into `x[key]`, one element at a time."""
    operation = {"set": lambda old, new: new, "add": np.add, "max": max}[combine]
    result, targets = x.flatten(), np.arange(x.size).reshape(x.shape)[key]
    for target, value in np.broadcast(targets, values):
        result[target] = operation(result[target], value)
    return result.reshape(x.shape)


def take_along_axis(x, indices, axis, broadcast):
    if broadcast:
        return np.take_along_axis(x, indices, axis)
    return onnx_op("GatherElements", x, indices, axis=axis)


def put_along_axis(x, indices, values, axis, broadcast, combine):
    targets = take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis, broadcast)
    return write_each(x.ravel(), targets, values, combine).reshape(x.shape)


# Everything else that takes more than a line.


def flattened_factors(function):
    def reference(x, **attributes):
        factors = [factor.reshape(*x.shape[:-2], -1) for factor in function(x, **attributes)]
        return np.concatenate(factors, -1)

    return reference


def lstsq(a, b, rcond):
    solution, residuals, rank, singular_values = np.linalg.lstsq(a, b, float(rcond))
    residuals = list(residuals) or [0] * b.shape[1]
    return np.array([*solution.flat, *residuals, rank, *singular_values], a.dtype)


def fourier(function):
    return lambda x, n, axis, norm: function(x, n and n[0], axis, norm)


def pad(x, fill, before, after, mode):
    options = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, np.transpose([before, after]), mode, **options)


def splice(x, rows, starts):
    result = np.zeros_like(x)
    for entry, position in np.ndindex(len(x), x.shape[-2]):
        if (row := position - starts[entry]) < rows.shape[-2]:
            source = x[entry, ..., position, :] if row < 0 else rows[entry, ..., row, :]
            result[entry, ..., position, :] = source
    return result


def unique(x, part, axis, equal_nan):
    parts = np.unique(x, True, True, True, axis, equal_nan=equal_nan)
    result = parts[["values", "index", "inverse", "counts"].index(part)]
    return result.ravel() if part == "inverse" else result


def reduce_with_identity(function, end):
    def reference(x, axis, keepdims):
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        ends = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        return function(x, axis, keepdims=keepdims, initial=ends[end])

    return reference


def sum_to(x, shape):
    result = np.zeros(math.prod(shape), x.dtype)
    for target, value in np.broadcast(np.arange(result.size).reshape(shape), x):
        result[target] += value
    return result.reshape(shape)


def recur(factors, terms, axis):
    result = np.moveaxis(terms, axis, 0).copy()
    for step in range(1, len(result)):
        result[step] += np.moveaxis(factors, axis, 0)[step] * result[step - 1]
    return np.moveaxis(result, 0, axis)


def dims(*operands, sizes, scalar):
    names = {f"d{index}": size for index, size in enumerate(sum((x.shape for x in operands), ()))}
    values = [eval(size, {}, names) for size in sizes]
    return np.int64(values[0] if scalar else values)


def random(shape, distribution, seed):
    generator = np.random.RandomState(seed)
    return generator.rand(*shape) if distribution == "uniform" else generator.randn(*shape)


def decode_image(data, gray):
    if not data.size:
        return np.empty((0, 0, 3), np.uint8)
    pixels = np.array(Image.open(io.BytesIO(data.tobytes())))
    return np.rint(pixels @ [[0.299], [0.587], [0.114]]).astype(np.uint8) if gray else pixels


def string_split(x, delimiter, most, part):
    assert most < 0
    rows = [
        re.split(re.escape(delimiter), s) if delimiter else re.findall(r"\S+", s) for s in x.flat
    ]
    if part == "counts":
        return np.reshape(list(map(len, rows)), x.shape)
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    return np.array(columns, object).T.reshape(*x.shape, -1)


def tokenize(x, pattern, separators, shortest, marks, padding):
    options = {"tokenexp": pattern} if pattern else {"separators": separators}
    options |= {"mincharnum": shortest, "mark": int(marks), "pad_value": padding}
    return onnx_op("Tokenizer", x, domain="com.microsoft", **options)


def string_index(x, keys):
    def last_position(text):
        return max((i for i, key in enumerate(keys) if key == text), default=len(keys))

    return for_each_element(last_position, x, dtype=np.int64)


def couple_pairs(x, classes):
    """By an SVM whose margin for pair i is feature i, so that Platt's scaling gives back `x`."""
    pairs = list(itertools.combinations(range(classes), 2))
    coefficients = np.zeros((classes - 1, classes, len(pairs)))
    for index, (first, second) in enumerate(pairs):
        coefficients[second - 1, first, index] = 1
    return onnx_op(
        "SVMClassifier",
        np.log(x / (1 - x)),
        outputs=2,
        domain="ai.onnx.ml",
        classlabels_ints=range(classes),
        vectors_per_class=[len(pairs)] * classes,
        support_vectors=np.tile(np.eye(len(pairs)), (classes, 1)).ravel(),
        coefficients=coefficients.ravel(),
        kernel_params=[0.0] * 3,
        rho=[0.0] * len(pairs),
        prob_a=[-1.0] * len(pairs),
        prob_b=[0.0] * len(pairs),
    )


def count_ngrams(x, grams, lengths=None, *, skip, dtype):
    def count(row, gram):
        steps = range(1, skip + 2 if len(gram) > 1 else 2)
        candidates = itertools.product(range(len(row)), steps)
        return sum(row[start::step][: len(gram)] == gram for start, step in candidates if gram)

    grams = grams.tolist()
    if lengths is not None:
        grams = [gram[:length] for gram, length in zip(grams, lengths, strict=True)]
    return np.array([[count(row, gram) for gram in grams] for row in x.tolist()], dtype)


def edit_list(method):
    def reference(items, index, *item):
        getattr(items := list(items), method)(int(index), *item)
        return items

    return reference


def list_split(x, sizes, axis):
    edges = np.cumsum(sizes)[:-1] if sizes.ndim else range(sizes, x.shape[axis], sizes)
    return np.split(x, edges, axis)


def map_items(function):
    def reference(*operands):
        is_list = isinstance(operands[0], list)
        return list(map(function, *operands)) if is_list else function(*operands)

    return reference


def concatenate_strings(a, b):
    return for_each_element(lambda a, b: a + b, a, b, dtype=object)


# NumPy's function of the same name takes these kernels' attributes as they are.
_SAME_SIGNATURE = """
    all any argmax argmin argpartition argsort bincount clip convolve correlate expand_dims imag
    isin matmul mean partition prod real repeat searchsorted sort squeeze sum take tile transpose
"""
_SAME_SIGNATURE_IN_LINALG = "cholesky det eigvalsh inv solve svdvals"
_TENSOR_PROTOS = {"0x08031204120208033A020102": np.int32([1, 2, 2])}

REFERENCES = {
    **BYTE_STRING_REFERENCES,
    **{f"np.{name}": getattr(np, name) for name in _SAME_SIGNATURE.split()},
    **{f"np.linalg.{name}": getattr(np.linalg, name) for name in _SAME_SIGNATURE_IN_LINALG.split()},
    **{
        f"np.linalg.{name}": flattened_factors(getattr(np.linalg, name))
        for name in ("eigh", "qr", "slogdet", "svd")
    },
    **{
        f"np.fft.{name}": fourier(getattr(np.fft, name))
        for name in ("fft", "ifft", "rfft", "irfft")
    },
    "np.accumulate": lambda x, axis, ufunc: getattr(np, ufunc).accumulate(x, *axis),
    "np.arange": lambda start, stop, step: np.array(range(start, stop, step)),
    "np.astype": lambda x, dtype: x.astype(str if dtype.kind == "O" else dtype).astype(dtype),
    "np.concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "np.const": lambda value: value,
    "np.cumprod": lambda x, axis: np.cumprod(x, *axis),
    "np.cumsum": lambda x, axis: np.cumsum(x, *axis),
    "np.diagonal": lambda x, offset: np.diagonal(x, offset, -2, -1),
    "np.einsum": lambda *operands, subscripts: np.einsum(subscripts, *operands),
    "np.frexp": lambda x, part: np.frexp(x)[part == "exponent"],
    "np.full": lambda fill, shape: np.full(shape, fill),
    "np.getitem": lambda x, *indices, key: x[python_key(key, indices)],
    "np.histogram": lambda x, edges, weights=None: np.histogram(x, edges, weights=weights)[0],
    "np.linalg.eig": lambda x: flattened_factors(np.linalg.eig)(x) + 0j,
    "np.linalg.eigvals": lambda x: np.linalg.eigvals(x) + 0j,
    "np.linalg.lstsq": lstsq,
    "np.max": lambda x, axis, keepdims, allow_empty: np.max(x, axis, keepdims=keepdims),
    "np.min": lambda x, axis, keepdims, allow_empty: np.min(x, axis, keepdims=keepdims),
    "np.modf": lambda x, part: np.modf(x)[part == "whole"],
    "np.nonzero": lambda x: np.argwhere(x).T,
    "np.packbits": lambda x, bitorder: np.packbits(x, -1, bitorder=bitorder),
    "np.pad": pad,
    "np.put_along_axis": put_along_axis,
    "np.reduce": lambda x, ufunc, **attributes: getattr(np, ufunc).reduce(x, **attributes),
    "np.reduceat": lambda x, starts, axis, ufunc: getattr(np, ufunc).reduceat(x, starts, axis),
    "np.reshape": lambda x, shape, copy_zeros: onnx_op(
        "Reshape", x, shape, allowzero=int(not copy_zeros)
    ),
    "np.setitem": lambda x, values, *indices, key, combine: write_each(
        x, python_key(key, indices), values, combine
    ),
    "np.shape": lambda x: np.array(np.shape(x), np.int64),
    "np.sliding_window_view": lambda x, size, axis: np.lib.stride_tricks.sliding_window_view(
        x, size, axis
    ),
    "np.stack": lambda *parts, axis: np.stack(parts, axis),
    "np.strings.add": concatenate_strings,
    "np.take_along_axis": take_along_axis,
    "np.tril": lambda x, k: np.tril(x, *k),
    "np.triu": lambda x, k: np.triu(x, *k),
    "np.unique": unique,
    "np.unpackbits": lambda x, bitorder: np.unpackbits(x, -1, bitorder=bitorder),
    "np.view": lambda x, dtype: np.frombuffer(x.tobytes(), dtype).reshape(*x.shape[:-1], -1),
    "nn.average_pool": lambda x, count_padding, **window: pool(
        "AveragePool", x, count_include_pad=int(count_padding), **window
    ),
    "nn.conv": conv,
    "nn.conv_integer": on_integers(conv),
    "nn.conv_transpose": conv_transpose,
    "nn.conv_weights_gradient": conv_weights_gradient,
    "nn.count_ngrams": count_ngrams,
    "nn.couple_pairs": couple_pairs,
    "nn.decode_gguf": decode_gguf,
    "nn.decode_image": decode_image,
    "nn.dequantize": dequantize,
    "nn.dequantize_range": dequantize_range,
    "nn.divide": lambda a, b: (a / b).astype(a.dtype),
    "nn.erf": lambda x: onnx_op("Erf", x),
    "nn.expand": lambda x, shape: onnx_op("Expand", x, shape),
    "nn.extent": extent,
    "nn.fold": lambda x, size, block, **window: onnx_op(
        "Col2Im", x, size, block, **onnx_window(**window)
    ),
    "nn.gelu": lambda x, approximate: onnx_op("Gelu", x, approximate=approximate),
    "nn.layer_norm": lambda *operands, **attributes: onnx_op(
        "LayerNormalization", *operands, **attributes
    ),
    "nn.matmul_integer": on_integers(np.matmul),
    "nn.matmul_quantized": matmul_quantized,
    "nn.splice": splice,
    "nn.max_pool": lambda x, **window: pool("MaxPool", x, **window),
    "nn.max_pool_gradient": max_pool_gradient,
    "nn.max_pool_indices": max_pool_indices,
    "nn.multiply_fixed": multiply_fixed,
    "nn.murmur_hash": lambda x, seed: onnx_op("MurmurHash3", x, seed=seed, domain="com.microsoft"),
    "nn.non_max_suppression": lambda *operands: onnx_op("NonMaxSuppression", *operands),
    "nn.quantize": quantize,
    "nn.random": random,
    "nn.reduce_max": reduce_with_identity(np.max, 0),
    "nn.reduce_min": reduce_with_identity(np.min, 1),
    "nn.relu": lambda x: x * (x > 0),
    "nn.rescale": resize,
    "nn.rescale_transpose": rescale_transpose,
    "nn.resize": resize,
    "nn.select_boxes": select_boxes,
    "nn.roi_align": roi_align,
    "nn.roi_max_pool": roi_max_pool,
    "nn.root": lambda x, degree: np.exp(np.log(x) / degree),
    "nn.sample": sample,
    "nn.sigmoid": lambda x: onnx_op("Sigmoid", x),
    "nn.slice": lambda x, starts, ends, axes, steps: onnx_op("Slice", x, starts, ends, axes, steps),
    "nn.softmax": lambda x, axis: onnx_op("Softmax", x, axis=axis),
    "nn.string_case": lambda x, case: getattr(np.char, case)(x.astype(str)).astype(object),
    "nn.string_concat": concatenate_strings,
    "nn.string_index": string_index,
    "nn.string_match": lambda x, pattern: onnx_op("RegexFullMatch", x, pattern=pattern),
    "nn.string_split": string_split,
    "nn.sum_pool": sum_pool,
    "nn.tokenize": tokenize,
    "nn.tree_ensemble": tree_ensemble,
    "nn.top_k": lambda x, k, axis, largest: onnx_op(
        "TopK", x, k, outputs=2, axis=axis, largest=int(largest)
    ),
    "nn.unfold": unfold,
    "mlrt.accumulate": map_items(np.add),
    "mlrt.assert": lambda condition, message: np.True_,
    "mlrt.const_tensor_proto": lambda tensor_proto: _TENSOR_PROTOS[tensor_proto],
    "mlrt.dims": dims,
    "mlrt.ensure": lambda x, condition, message: x,
    "mlrt.list": lambda *items, element: list(items),
    "mlrt.list_append": lambda items, item: [*items, item],
    "mlrt.list_concatenate": np.concatenate,
    "mlrt.list_erase": edit_list("pop"),
    "mlrt.list_get": lambda items, index: items[index],
    "mlrt.list_insert": edit_list("insert"),
    "mlrt.list_length": lambda items: np.int64(len(items)),
    "mlrt.list_set": edit_list("__setitem__"),
    "mlrt.list_sizes": lambda items, axis: np.array([np.size(item, axis) for item in items]),
    "mlrt.list_split": list_split,
    "mlrt.list_stack": np.stack,
    "mlrt.list_unstack": list,
    "mlrt.optional": lambda content=None, *, element: content,
    "mlrt.optional_get": lambda content, default=None: default if content is None else content,
    "mlrt.optional_has": lambda content: np.bool_(content is not None),
    "mlrt.recur": recur,
    "mlrt.select": lambda condition, *choices: choices[not condition],
    "mlrt.stop_gradient": lambda x: x,
    "mlrt.sum_to": sum_to,
    "mlrt.zeros_like": map_items(np.zeros_like),
}
