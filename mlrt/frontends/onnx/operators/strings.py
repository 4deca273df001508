"""Operators on strings and tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64, STRING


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
    rows = node.shape_of(x, end=-1)
    parts = [node.emit("np.full", node.zero(F32), node.int_vector(rows, 1))]
    counted: list[int] = []
    first = 0
    for gram_length, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, gram_length)
        columns = ngram_indexes[first : first + len(grams)]
        first += len(grams)
        if min_gram_length <= gram_length <= max_gram_length and len(grams):
            patterns = node.constant(grams, grams.dtype)
            counts = node.emit("nn.count_ngrams", x, patterns, skip=max_skip_count)
            parts.append(node.cast(counts, F32))
            counted += columns
    result = _sum_into_columns(node, parts, counted, max(ngram_indexes) + 1)
    if decode_enum("mode", mode, {"TF": False, "IDF": True, "TFIDF": False}):
        result = node.emit("np.minimum", result, 1)
    return (
        node.multiply(result, node.constant(weights, F32)) if weights and mode != "TF" else result
    )


def _sum_into_columns(node: Node, parts: list[Value], columns: list[int], width: int) -> Value:
    """Join a column of zeros and some counts, and move each count to its one of `columns`."""
    counts = node.emit("np.concatenate", *parts, axis=-1)
    if len(set(columns)) == len(columns):  # As is usual. A gather is much faster than a scatter.
        sources = np.zeros(width, I64)
        sources[columns] = np.arange(1, len(columns) + 1)
        return node.emit("np.take", counts, node.constant(sources), axis=-1)
    shape = node.int_vector(node.shape_of(counts, end=-1), width)
    zeros = node.emit("np.full", node.zero(F32), shape)
    return node.emit("np.setitem", zeros, counts, [0, *columns], key="..., ?", combine="add")
