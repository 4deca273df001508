"""Operators on strings and tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64, STRING, Array


@operator("StringConcat")
def string_concat(node: Node, a: Value, b: Value) -> Value:
    return node.emit("nn.string_concat", a, b)


@operator("RegexFullMatch")
def regex_full_match(node: Node, x: Value, *, pattern: str) -> Value:
    return node.emit("nn.string_match", x, pattern=pattern)


@operator("StringSplit")
def string_split(
    node: Node, x: Value, *, delimiter: str = "", maxsplit: int = -1
) -> Sequence[Value]:
    attributes = {"delimiter": delimiter, "most": maxsplit}
    return [
        node.emit("nn.string_split", x, part=part, **attributes) for part in ("pieces", "counts")
    ]


@operator("StringNormalizer")
def string_normalizer(
    node: Node,
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: list[str] | None = None,
) -> Value:
    """Remove stopwords, and change case by Unicode's general rules, whatever the locale."""
    cases = {"NONE": None, "LOWER": "lower", "UPPER": "upper"}
    if stopwords:
        words = node.reshape(x, node.dim(x, -1))
        operands = [words, node.constant(stopwords, STRING)]
        if not is_case_sensitive:
            operands = [node.emit("nn.string_case", v) for v in operands]
        is_stopword = node.emit("np.isin", *operands)
        remaining = node.index(words, "?", node.emit("np.logical_not", is_stopword))
        # If nothing is left, the result is one empty string.
        count = node.emit("np.maximum", node.dim(remaining, 0), 1)
        remaining = node.index(
            node.emit("np.concatenate", remaining, node.constant([""], STRING)), ":?", count
        )
        x = node.reshape(remaining, node.shape_of(x, end=-1), count)
    case = decode_enum("case_change_action", case_change_action, cases)
    return node.emit("nn.string_case", x, case=case) if case else x


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    node: Node,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Ints = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
) -> Value:
    """Count the n-grams of a pool in each row of tokens.

    The pool holds the 1-grams, then the 2-grams, and so on, and `ngram_counts` says where each
    length starts. `ngram_indexes` gives the output column of each n-gram.
    """
    if (dtype(x) == STRING) != bool(pool_strings):
        raise ValueError(f"its pool does not hold the kind of token that {x.type} does")
    pool = np.array(pool_strings, STRING) if pool_strings else np.array(pool_int64s, I64)
    sizes = np.arange(1, len(ngram_counts) + 1)
    counts, remainders = np.divmod(np.diff([*ngram_counts, len(pool)]), sizes)
    if min(ngram_counts) < 0 or (counts < 0).any() or remainders.any():
        raise ValueError("ngram_counts does not divide its pool into whole n-grams")
    lengths = np.repeat(sizes, counts)
    columns = np.array(ngram_indexes, I64)
    if len(columns) < len(lengths) or columns.min() < 0:
        raise ValueError(f"ngram_indexes must have a column for each of {len(lengths)} n-grams")
    width = int(columns.max()) + 1
    counted = np.flatnonzero((min_gram_length <= lengths) & (lengths <= max_gram_length))
    firsts, lengths, columns = np.cumsum(lengths) - lengths, lengths[counted], columns[counted]
    tokens = ngram_counts[0] + firsts[counted, None] + np.arange(lengths.max(initial=0))
    grams = pool.take(tokens, mode="clip")  # Whatever follows a short n-gram pads it.
    result = _count_into_columns(node, x, grams, lengths, columns, width, max_skip_count)
    if decode_enum("mode", mode, {"TF": False, "IDF": True, "TFIDF": False}):
        result = node.emit("np.minimum", result, 1)
    return (
        node.multiply(result, node.constant(weights, F32)) if weights and mode != "TF" else result
    )


def _count_into_columns(
    node: Node, x: Value, grams: Array, lengths: Array, columns: Array, width: int, skip: int
) -> Value:
    """Add the count of each n-gram to its one of `columns`, among `width`."""
    has_own_columns = len(np.unique(columns)) == len(columns)
    if has_own_columns:  # As is usual. With the n-grams in that order, no count has to move.
        placed = np.full((width, grams.shape[1]), "" if grams.dtype == STRING else 0, grams.dtype)
        placed[columns] = grams
        grams, lengths = placed, np.bincount(columns, lengths, width)
    vocabulary = node.constant(grams, grams.dtype), node.constant(lengths)
    counts = node.emit("nn.count_ngrams", x, *vocabulary, skip=skip, dtype=F32)
    if has_own_columns:
        return counts
    zeros = node.emit("np.full", node.zero(F32), node.int_vector(node.shape_of(x, end=-1), width))
    return node.emit("np.setitem", zeros, counts, columns.tolist(), key="..., ?", combine="add")
