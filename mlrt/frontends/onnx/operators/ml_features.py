"""The operators of `ai.onnx.ml` that prepare features, and onnxruntime's that do so for text."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.ml_scores import EMPTY, as_rows, one_given
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import constant_value, dtype, rank, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import F32, I32, I64, STRING, Array
from mlrt_ops.core.types import RuleError, TensorType

_MAX_COMPARED_KEYS = 8  # So few numbers are looked up by comparisons, which fuse into native code.
_MAX_DIRECT_KEY = 1 << 14  # Smaller integers index a table, which is native too. A search is not.
_MAX_ONE_HOT_TABLE = 64  # For so few categories, one kernel takes rows of an identity matrix.


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(node: Node, x: Value, indices: Value) -> Value:
    """Take elements along the last axis. From a vector, the result is a matrix of one row."""
    indices = node.reshape(indices, -1)
    indices = _checked(node, indices, "np.greater_equal", 0, "an index is negative")
    x = node.index(x, "None") if len(require_shape(x)) == 1 else x
    listed, width = constant_value(indices), require_shape(x)[-1]
    if listed is not None and isinstance(width, int) and len(listed):
        start, end = int(listed[0]), int(listed[0]) + len(listed)
        if end <= width and np.array_equal(listed, np.arange(start, end)):
            return node.index(x, f"..., {start}:{end}")  # A slice copies nothing.
    return node.emit("np.take", x, indices, axis=-1)


def _checked(node: Node, x: Value, comparison: str, bound: int, message: str) -> Value:
    """`x`, whose elements must pass a comparison. Unlike an assertion, this ends no native plan."""
    condition = node.emit(comparison, x, bound)
    if constant_value(condition) is None:
        return node.ensure(x, condition, message)
    node.require(condition, message)
    return x


@operator("ai.onnx.ml.Binarizer")
def binarizer(node: Node, x: Value, *, threshold: float = 0.0) -> Value:
    numbers = x if dtypes.is_float(dtype(x)) else node.cast(x, F32)
    return node.cast(node.emit("np.greater", numbers, threshold), dtype(x))


def _per_feature(node: Node, name: str, values: Array, x: Value) -> Value:
    """A constant with one value for all the features of `x`, or with one for each."""
    width = require_shape(x)[-1] if rank(x) else None
    if not len(values) or (isinstance(width, int) and len(values) not in (1, width)):
        raise RuleError(f"{name} has {len(values)} values, for the features of a {x.type}")
    return node.constant(values if len(values) > 1 else values[0], dtype(x))


@operator("ai.onnx.ml.Scaler")
def scaler(node: Node, x: Value, *, offset: Array = EMPTY, scale: Array = EMPTY) -> Value:
    x = x if dtypes.is_float(dtype(x)) else node.cast(x, F32)
    if len(offset):
        x = node.subtract(x, _per_feature(node, "offset", offset, x))
    if len(scale):
        x = node.multiply(x, _per_feature(node, "scale", scale, x))
    return node.cast(x, F32)


@operator("ai.onnx.ml.Imputer")
def imputer(
    node: Node,
    x: Value,
    *,
    imputed_value_floats: Array = EMPTY,
    imputed_value_int64s: Array = EMPTY,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if dtypes.is_float(dtype(x)):
        replaced, fills = replaced_value_float, ("imputed_value_floats", imputed_value_floats)
    else:
        replaced, fills = replaced_value_int64, ("imputed_value_int64s", imputed_value_int64s)
    return node.emit("np.where", _equals(node, x, replaced), _per_feature(node, *fills, x), x)


def _equals(node: Node, x: Value, number: Any) -> Value:
    """`x == number`, where NaN equals NaN."""
    return node.emit("np.isnan", x) if np.isnan(number) else node.emit("np.equal", x, number)


@operator("ai.onnx.ml.Normalizer")
def normalizer(node: Node, x: Value, *, norm: str = "MAX") -> Value:
    """Divide each row by its norm, unless that is 0. MAX is the highest element, with its sign."""
    if norm == "L1" and _is_softmax_of_rows(x):  # skl2onnx writes this for logistic regression.
        return x
    rows = as_rows(node, x)
    norms = {"MAX": (None, "np.max"), "L1": ("np.abs", "np.sum"), "L2": ("np.square", "np.sum")}
    term, reduction = decode_enum("norm", norm, norms)
    size = node.emit(reduction, node.emit(term, rows) if term else rows, axis=[1], keepdims=True)
    size = node.emit("np.sqrt", size) if norm == "L2" else size
    y = node.divide(rows, node.emit("np.where", node.emit("np.equal", size, 0), 1, size))
    return y if rank(x) == 2 else node.index(y, "0")


def _is_softmax_of_rows(x: Value) -> bool:
    is_softmax = x.op is not None and x.op.name == "nn.softmax" and x.op.attributes.get("axis") == 1
    return is_softmax and rank(x) == 2 and dtype(x) == F32


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(node: Node, *inputs: Value, inputdimensions: Array) -> Value:
    """Concatenate rows of features, each input's cut or padded with zeros to its stated width."""
    if len(inputdimensions) != len(inputs) or (inputdimensions < 0).any():
        raise ValueError(f"inputdimensions must have a width for each of its {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions.tolist(), strict=True):
        if len(require_shape(x)) > 2:
            x = node.reshape(x, node.shape_of(x, end=1), node.emit("np.prod", node.shape_of(x, 1)))
        rows = as_rows(node, x)
        size = require_shape(rows)[1]
        if not isinstance(size, int) or size < width:
            zeros = node.emit("np.full", node.zero(F32), node.int_vector(node.dim(rows, 0), width))
            rows = node.emit("np.concatenate", rows, zeros, axis=1)
        parts.append(node.index(rows, f":, :{width}"))
    return node.emit("np.concatenate", *parts, axis=1)


def _look_up(node: Node, x: Value, keys: Array, values: Array, default: Any) -> Value:
    """The value of each element's key, or `default`. The last of equal keys counts. NaN matches."""
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ValueError(f"it has {keys.size} keys, but {values.size} values")
    if (keys.dtype == STRING) != (dtype(x) == STRING) or (keys.dtype.kind, dtype(x).kind) == (
        "f",
        "i",
    ):
        raise RuleError(f"its keys are {dtypes.NAMES[keys.dtype]}, but its input is a {x.type}")
    if keys.dtype == STRING:
        positions = node.emit("nn.string_index", x, keys=tuple(keys.tolist()))
    else:
        x = node.cast(x, np.result_type(dtype(x), keys.dtype))
        keys, lasts = np.unique(keys[::-1].astype(dtype(x)), return_index=True)
        values = values[::-1][lasts]
        if len(keys) > _MAX_COMPARED_KEYS and _are_small_integers(keys):
            return _look_up_directly(node, x, keys, values, default)
        positions = _find_numbers(node, x, keys)
    table = np.append(values, np.array(default, values.dtype))
    if table.dtype == I64 and np.array_equal(table, np.arange(len(table))):
        return positions
    return node.emit("np.take", node.constant(table, table.dtype), positions, axis=0)


def _are_small_integers(keys: Array) -> bool:
    return keys.dtype.kind == "i" and max(-int(keys[0]), int(keys[-1])) < _MAX_DIRECT_KEY


def _look_up_directly(node: Node, x: Value, keys: Array, values: Array, default: Any) -> Value:
    """Index a table of every integer that the ascending `keys` span, with `default` at each end."""
    below, above = int(keys[0]) - 1, int(keys[-1]) + 1
    table = np.full(above - below + 1, default, values.dtype)
    table[keys.astype(I64) - below] = values
    x = node.emit("np.minimum", node.emit("np.maximum", node.cast(x, I64), below), above)
    return node.emit("np.take", node.constant(table, table.dtype), node.subtract(x, below), axis=0)


def _find_numbers(node: Node, x: Value, keys: Array) -> Value:
    """The position of each element among ascending `keys`, or else `len(keys)`."""
    positions = node.constant(len(keys))
    if len(keys) <= _MAX_COMPARED_KEYS:
        for position, key in enumerate(keys.tolist()):
            positions = node.emit("np.where", _equals(node, x, key), position, positions)
        return positions
    table = node.constant(keys, keys.dtype)
    first, end = (node.emit("np.searchsorted", table, x, side=side) for side in ("left", "right"))
    return node.emit("np.where", node.emit("np.less", first, end), first, positions)


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    node: Node,
    x: Value,
    *,
    cats_int64s: Array,
    cats_strings: Array,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    if dtype(x) == STRING:
        return _look_up(node, x, cats_strings, cats_int64s, default_int64)
    return _look_up(node, x, cats_int64s, cats_strings, default_string)


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder_1(
    node: Node,
    x: Value,
    *,
    classes_strings: Array,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    return category_mapper(
        node,
        x,
        cats_int64s=np.arange(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@operator("ai.onnx.ml.LabelEncoder", since=2)
def label_encoder_2(
    node: Node,
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Array = EMPTY,
    keys_int64s: Array = EMPTY,
    keys_strings: Array = EMPTY,
    keys_tensor: Array = EMPTY,
    values_floats: Array = EMPTY,
    values_int64s: Array = EMPTY,
    values_strings: Array = EMPTY,
    values_tensor: Array = EMPTY,
) -> Value:
    keys = one_given(
        keys_floats=keys_floats,
        keys_int64s=keys_int64s,
        keys_strings=keys_strings,
        keys_tensor=keys_tensor,
    )
    values = one_given(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    defaults = {"f": default_float, dtypes.STRING_KIND: default_string}
    default = defaults.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        default = default_tensor.item()
    return _look_up(node, x, keys[::-1], values[::-1], default)  # The first of equal keys counts.


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    node: Node, x: Value, *, cats_int64s: Array = EMPTY, cats_strings: Array = EMPTY, zeros: int = 1
) -> Value:
    """Add an axis with a column for each category. Floats are truncated to integers."""
    categories = one_given(cats_int64s=cats_int64s, cats_strings=cats_strings)
    count = len(categories)
    x = x if dtype(x) == STRING else node.cast(x, I64)
    if zeros and dtype(x) == categories.dtype == I64 and len(set(categories.tolist())) == count:
        return _one_hot(node, x, categories)
    positions = _look_up(node, x, categories, np.arange(count), count)
    if not zeros:
        message = "a value is not among the categories"
        positions = _checked(node, positions, "np.less", count, message)
    if count > _MAX_ONE_HOT_TABLE:
        return _one_hot(node, positions, np.arange(count))
    return node.emit("np.take", node.constant(np.eye(count + 1, count), F32), positions, axis=0)


def _one_hot(node: Node, x: Value, categories: Array) -> Value:
    matches = node.emit("np.equal", node.index(x, "..., None"), node.constant(categories))
    return node.cast(matches, F32)


# Maps are matrices inside a program: see `map_ports`.


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    node: Node, x: Value, *, classlabels_int64s: Array = EMPTY, classlabels_strings: Array = EMPTY
) -> Value:
    keys = one_given(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    return node.with_type(as_rows(node, x), TensorType(F32, (UNKNOWN, len(keys))))


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    node: Node, x: Value, *, int64_vocabulary: Array = EMPTY, string_vocabulary: Array = EMPTY
) -> Value:
    one_given(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary)
    return _columns_of_map(node, x)


@operator("ai.onnx.ml.CastMap")
def cast_map(
    node: Node, x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    decode_enum("map_form", map_form, dict.fromkeys(["DENSE", "SPARSE"]))
    target = decode_enum(
        "cast_to", cast_to, {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING}
    )
    values = _columns_of_map(node, x)
    if dtype(x) == STRING and target != STRING:  # A key that the map lacks has the empty string.
        is_absent = node.emit("np.equal", values, node.zero(STRING))
        values = node.emit("np.where", is_absent, node.constant("0", STRING), values)
    return node.cast(values, target)


def _columns_of_map(node: Node, x: Value) -> Value:
    """The columns of a map input that this node reads."""
    columns = node.scope.module.maps.columns_read_for(node.outputs[0])
    return x if columns is None else node.emit("np.take", x, columns, axis=1)


# Text.


@operator("com.microsoft.Tokenizer")
def tokenizer(
    node: Node,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None = None,
    tokenexp: str | None = None,
) -> Value:
    """Add an axis with each string's tokens: a pattern's matches, or what lies between some."""
    if not (separators or tokenexp):
        raise ValueError("one of separators and tokenexp must be set")
    if separators == [""] or (not separators and tokenexp == "."):  # Each character is a token.
        separators, tokenexp = None, "(?s)."
    return node.emit(
        "nn.tokenize",
        x,
        pattern=None if separators else tokenexp,
        separators=separators,
        shortest=mincharnum,
        marks=bool(mark),
        padding=pad_value,
    )


@operator("com.microsoft.MurmurHash3")
def murmur_hash_3(node: Node, x: Value, *, positive: int = 1, seed: int = 0) -> Value:
    hashes = node.emit("nn.murmur_hash", x, seed=seed % 2**32)
    return hashes if positive else node.cast(hashes, I32)
