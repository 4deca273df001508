"""Operators on strings. As in TensorFlow, most of them count bytes, and not characters."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32, dtype, rank, require_static_values
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import BOOL, F32, I64, STRING, DType
from mlrt_ops.core.types import RuleError

_U8 = np.dtype(np.uint8)
_REPLACEMENT_CHARACTER = 0xFFFD


def _text(node: Node, x: Value) -> str:
    return str(node.known(x).array.item())


def _encode(node: Node, x: Value, unit: str = "byte") -> tuple[Value, Value]:
    """The bytes or code points of all the strings, and how many each string has."""
    codes = node.emit("nn.string_encode", x, unit=unit)
    return codes, node.emit("nn.string_encode", x, unit=unit, part="lengths")


def _unit(name: str) -> str:
    return "byte" if name == "BYTE" else "character"


@operator("StringLower", "StringUpper")
def change_case(node: Node, x: Value, *, encoding: str = "") -> Value:
    case = node.op.removeprefix("String").lower()
    if encoding:
        return node.emit("nn.string_case", x, case=case)
    mapping = np.frombuffer(getattr(bytes(range(256)), case)(), _U8)
    codes, lengths = _encode(node, x)
    return node.emit("nn.string_decode", node.emit("np.take", mapping, codes), lengths)


@operator("StringLength")
def length(node: Node, x: Value, *, unit: str = "BYTE") -> Value:
    return node.cast(_encode(node, x, _unit(unit))[1], I32)


@operator("StringStrip")
def strip(node: Node, x: Value) -> Value:
    return node.emit("nn.regex_replace", x, pattern="^[[:space:]]+|[[:space:]]+$")


@operator("Substr")
def substring(node: Node, x: Value, start: Value, count: Value, *, unit: str = "BYTE") -> Value:
    """A negative `start` counts from the end, and a negative `count` takes all that is left."""
    codes, sizes = _encode(node, x, _unit(unit))
    start, count = node.to_int64(start), node.to_int64(count)
    start = node.emit(
        "np.where", node.emit("np.less", start, 0), node.emit("np.add", start, sizes), start
    )
    is_inside = node.emit("np.equal", start, node.emit("np.clip", start, 0, sizes))
    left = node.emit(
        "np.subtract", sizes, node.ensure(start, is_inside, "a position is out of range")
    )
    lengths = node.emit(
        "np.where", node.emit("np.less", count, 0), left, node.emit("np.minimum", count, left)
    )
    flat_sizes = node.reshape(sizes, [-1])
    offsets = node.emit(
        "np.reshape",
        node.emit("np.subtract", node.emit("np.cumsum", flat_sizes), flat_sizes),
        node.emit("np.shape", sizes),
    )
    firsts = node.reshape(node.emit("np.add", offsets, start), [-1])
    picked = node.emit("np.take", codes, rows.ranges(node, firsts, node.reshape(lengths, [-1])))
    return node.emit("nn.string_decode", picked, lengths)


@operator("StaticRegexReplace")
def replace(
    node: Node, x: Value, *, pattern: str, rewrite: str, replace_global: bool = True
) -> Value:
    return node.emit("nn.regex_replace", x, pattern=pattern, rewrite=rewrite, every=replace_global)


@operator("RegexReplace")
def replace_given(
    node: Node, x: Value, pattern: Value, rewrite: Value, *, replace_global: bool = True
) -> Value:
    texts = {"pattern": _text(node, pattern), "rewrite": _text(node, rewrite)}
    return replace(node, x, replace_global=replace_global, **texts)


@operator("StaticRegexFullMatch")
def full_match(node: Node, x: Value, *, pattern: str) -> Value:
    """Match with RE2, by marking the strings that match and comparing."""
    marked = node.emit(
        "nn.regex_replace", x, pattern=rf"\A(?:{pattern})\z", rewrite=r"\0+", every=False
    )
    return node.emit("np.not_equal", marked, x)


@operator("RegexFullMatch")
def full_match_given(node: Node, x: Value, pattern: Value) -> Value:
    return full_match(node, x, pattern=_text(node, pattern))


@operator("StringSplit", "StringSplitV2")
def split(
    node: Node, x: Value, separator: Value, *, maxsplit: int = -1, skip_empty: bool = False
) -> Sequence[Value]:
    x = node.with_rank(x, 1)
    if maxsplit == 0:  # To the kernel, 0 means no limit.
        return rows.as_sparse(node, x, node.emit("np.full", 1, node.emit("np.shape", x)))
    options = {
        "separator": _text(node, separator),
        "any_of": node.op == "StringSplit",
        "most": max(maxsplit, 0),
        "skip_empty": skip_empty,
    }
    pieces, lengths = (
        node.emit("nn.string_pieces", x, part=part, **options) for part in ("pieces", "lengths")
    )
    return rows.as_sparse(node, pieces, lengths)


def _joined(node: Node, parts: Sequence[Value], separator: str) -> Value:
    between = [node.constant(separator, STRING)] if separator else []
    pieces = [piece for part in parts for piece in (*between, part)][len(between) :]
    return functools.reduce(functools.partial(node.emit, "nn.string_concat"), pieces)


@operator("StringJoin")
def join(node: Node, *parts: Value, separator: str = "") -> Value:
    return _joined(node, parts, separator)


@operator("ReduceJoin")
def reduce_join(
    node: Node, x: Value, axes: Value, *, keep_dims: bool = False, separator: str = ""
) -> Value:
    """Join along each of `axes` in turn, so that the first varies fastest in the result."""
    joined_axes = list(
        type_rules.normalize_axes(require_static_values(axes, "axes"), rank(x)) or ()
    )
    kept_axes, sizes = [axis for axis in range(rank(x)) if axis not in joined_axes], node.sizes(x)
    count, length = (
        node.emit("np.prod", node.size_vector([sizes[axis] for axis in group]))
        for group in (kept_axes, joined_axes)
    )
    flat = node.reshape(node.transpose(x, [*kept_axes, *joined_axes[::-1]]), [-1])
    joined = rows.join_strings(
        node, flat, node.emit("np.full", length, node.size_vector([count])), separator
    )
    result = node.reshape(joined, [sizes[axis] for axis in kept_axes])
    return node.emit("np.expand_dims", result, axis=joined_axes) if keep_dims else result


@operator("UnsortedSegmentJoin")
def segment_join(node: Node, x: Value, ids: Value, count: Value, *, separator: str = "") -> Value:
    if rank(x) != rank(ids):
        raise RuleError("it needs a segment id for each string")
    flat_ids = node.reshape(ids, [-1])
    lengths = rows.lengths_from_ids(node, flat_ids, node.int_elements(count)[0])
    return rows.join_strings(
        node, node.emit("np.take", x, node.emit("np.argsort", flat_ids)), lengths, separator
    )


@operator("StringNGrams")
def ngrams(
    node: Node,
    tokens: Value,
    splits: Value,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> Sequence[Value]:
    """Each row's n-grams, by width and then by position. A `pad_width` of -1 pads fully."""
    lengths, starts = rows.lengths_of(node, splits), node.to_int64(splits)
    padded_tokens = node.emit("np.concatenate", tokens, np.array([left_pad, right_pad], STRING))
    all_grams, all_rows = [], []
    for width in ngram_widths:
        node.context.charge(width)
        padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        counts = node.emit("np.maximum", node.emit("np.add", lengths, 2 * padding - width + 1), 0)
        row_ids, positions = rows.coordinates(node, counts)
        first, size = (node.emit("np.take", x, row_ids) for x in (starts, lengths))
        parts = []
        for shift in range(-padding, width - padding):
            place = node.emit("np.add", positions, shift)
            index = node.emit("np.add", first, place)
            if padding:
                index = node.emit("np.where", node.emit("np.less", place, size), index, -1)
                index = node.emit("np.where", node.emit("np.less", place, 0), -2, index)
            parts.append(node.emit("np.take", padded_tokens, index))
        all_grams.append(_joined(node, parts, separator))
        all_rows.append(row_ids)
    if preserve_short_sequences and pad_width >= 0:  # A row too short for any width is one gram.
        node.context.charge(pad_width)
        is_short = node.emit(
            "np.less", node.emit("np.add", lengths, 2 * pad_width), min(ngram_widths)
        )
        is_short = node.emit("np.logical_and", is_short, node.emit("np.greater", lengths, 0))
        left, right = ([node.constant(pad, STRING)] * pad_width for pad in (left_pad, right_pad))
        whole = _joined(
            node, [*left, rows.join_strings(node, tokens, lengths, separator), *right], separator
        )
        all_grams.append(node.getitem(whole, [is_short]))
        all_rows.append(node.getitem(node.emit("np.nonzero", is_short), [0]))
    grams, row_ids = (node.emit("np.concatenate", *parts) for parts in (all_grams, all_rows))
    new_splits = rows.splits_of(node, rows.lengths_from_ids(node, row_ids, node.size(lengths, 0)))
    return [
        node.emit("np.take", grams, node.emit("np.argsort", row_ids)),
        node.cast(new_splits, dtype(splits)),
    ]


def _require_utf8(
    encoding: str, errors: str, replacement: int, replaces_controls: bool = False
) -> None:
    is_default = (errors, replacement, replaces_controls) == (
        "replace",
        _REPLACEMENT_CHARACTER,
        False,
    )
    if encoding.upper().replace("-", "") != "UTF8" or not is_default:
        raise RuleError("only UTF-8 is supported, with the default handling of errors")


@operator("UnicodeDecode")
def unicode_decode(
    node: Node,
    x: Value,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: DType = I64,
) -> Sequence[Value]:
    _require_utf8(input_encoding, errors, replacement_char, replace_control_characters)
    codes, lengths = _encode(node, x, "character")
    return [node.cast(rows.splits_of(node, node.reshape(lengths, [-1])), Tsplits), codes]


@operator("UnicodeEncode")
def unicode_encode(
    node: Node,
    codes: Value,
    splits: Value,
    *,
    output_encoding: str,
    errors: str,
    replacement_char: int,
) -> Value:
    _require_utf8(output_encoding, errors, replacement_char)
    return node.emit("nn.string_decode", codes, rows.lengths_of(node, splits))


@operator("AsString")
def as_string(
    node: Node,
    x: Value,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: str = "",
) -> Value:
    if dtype(x) == STRING and width < 0:
        return x
    if dtype(x) == BOOL:
        return node.emit(
            "np.where", x, *(node.constant(word, STRING) for word in ("true", "false"))
        )
    kind = "d" if dtypes.is_integer(dtype(x)) else "g" if shortest else "e" if scientific else "f"
    digits = f"{width if width >= 0 else ''}{f'.{precision}' if precision >= 0 else ''}"
    return node.emit("nn.format_number", x, format=f"%{fill}{digits}{kind}")


@operator("StringToNumber")
def to_number(node: Node, x: Value, *, out_type: DType = F32) -> Value:
    if dtypes.is_integer(out_type):  # A cast would round "1.5", which TensorFlow refuses.
        is_whole = node.emit("nn.string_match", x, pattern=r"\s*[-+]?[0-9]+\s*")
        x = node.ensure(x, is_whole, "a string is not an integer")
    else:  # Python would also read underscores, and the digits of other scripts.
        is_plain = node.emit("nn.string_match", x, pattern=r"[-+.\s0-9A-Za-z]*")
        x = node.ensure(x, is_plain, "a string is not a number")
    return node.cast(x, out_type)


def fingerprint_bucket(node: Node, fingerprints: Value, buckets: int) -> Value:
    if buckets < 1:
        raise RuleError("it needs at least one bucket")
    return node.cast(node.emit("np.remainder", fingerprints, buckets), I64)


@operator("StringToHashBucketFast", "StringToHashBucketStrong")
def hash_bucket(
    node: Node, x: Value, *, num_buckets: int, key: Sequence[int] | None = None
) -> Value:
    return fingerprint_bucket(node, node.emit("nn.string_fingerprint", x, key=key), num_buckets)
