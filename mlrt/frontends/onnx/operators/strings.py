"""Operators on strings and tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx.registry import Ints, Node, choice, dtype, operator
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
    given = {"delimiter": delimiter, "most": maxsplit}
    return [node.emit("nn.string_split", x, part=part, **given) for part in ("pieces", "counts")]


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
    """Case follows Unicode's general rules, whatever the locale."""
    cases = {"NONE": None, "LOWER": "lower", "UPPER": "upper"}
    if stopwords:
        words = node.reshape(x, node.size(x, -1))
        both = [words, node.constant(stopwords, STRING)]
        compared = both if is_case_sensitive else [node.emit("nn.string_case", v) for v in both]
        kept = node.index(words, "?", node.emit("np.logical_not", node.emit("np.isin", *compared)))
        # If nothing is left, the result is one empty string.
        count = node.emit("np.maximum", node.size(kept, 0), 1)
        kept = node.index(
            node.emit("np.concatenate", kept, node.constant([""], STRING)), ":?", count
        )
        x = node.reshape(kept, node.sizes(x, end=-1), count)
    case = choice("case_change_action", case_change_action, cases)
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
    if (dtype(x) == STRING) != bool(pool_strings):
        raise ValueError(f"its pool does not hold the kind of token that {x.type} does")
    pool = np.array(pool_strings, STRING) if pool_strings else np.array(pool_int64s, I64)
    rows = node.sizes(x, end=-1)
    result = node.emit("np.full", node.zero(F32), node.vector(rows, max(ngram_indexes) + 1))
    first = 0
    for size, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, size)
        places = ngram_indexes[first : (first := first + len(grams))]
        if min_gram_length <= size <= max_gram_length and len(grams):
            sought = node.constant(grams, grams.dtype)
            counts = node.cast(node.emit("nn.count_ngrams", x, sought, skip=max_skip_count), F32)
            result = node.emit("np.setitem", result, counts, places, key="..., ?", combine="add")
    if choice("mode", mode, {"TF": False, "IDF": True, "TFIDF": False}):
        result = node.emit("np.minimum", result, 1)
    return (
        node.multiply(result, node.constant(weights, F32)) if weights and mode != "TF" else result
    )
