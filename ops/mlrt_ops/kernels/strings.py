"""Kernels on strings, and on sequences of tokens."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlrt_ops.core import axis_maps, dtypes, type_rules
from mlrt_ops.core.attributes import INT, STRING, at_least, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import Work, per_operand, per_result, traffic

_WORDS = np.array([["a b", "Cd"], ["", "e  f g"]], object)


def string_dtype_rule(result: DType) -> Callable[..., DType]:
    """The dtype rule of a kernel from strings to `result`."""

    def dtype(*operands: DType, **attributes: Any) -> DType:
        if set(operands) != {dtypes.STRING}:
            raise RuleError(f"needs strings, got {type_rules.format_dtypes(operands)}")
        return result

    return dtype


def _map_strings(function: Callable[[str], Any], x: Array, dtype: DType) -> Array:
    return np.fromiter(map(function, x.flat), dtype, x.size).reshape(x.shape)


define(
    "nn.string_concat",
    kind=KernelKind.ELEMENTWISE,
    run=lambda a, b: np.asarray(np.add(a, b), object),
    type_rule=tensor_rule(type_rules.broadcast, string_dtype_rule(dtypes.STRING)),
    arity=(2, 2),
    work=per_result(400),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, _WORDS[0])],
)
define(
    "nn.string_case",
    kind=KernelKind.ELEMENTWISE,
    run=lambda x, case: _map_strings(getattr(str, case), x, dtypes.STRING),
    type_rule=tensor_rule(type_rules.same_shape, string_dtype_rule(dtypes.STRING)),
    attributes={"case": one_of("lower", "upper")},
    work=per_result(700),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, case="upper")],
)


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern`. Classes such as `\\w` match only ASCII, as in RE2."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):  # Python would read these as plain characters.
        raise RuleError("named classes such as [:alpha:] are not supported")
    try:
        return re.compile(pattern, re.ASCII)
    except (re.error, RecursionError, OverflowError) as error:
        raise RuleError(f"pattern {pattern[:80]!r} is not supported: {error}") from None


def _match_dtype(x: DType, pattern: str) -> DType:
    compile_pattern(pattern)
    return string_dtype_rule(dtypes.BOOL)(x)


define(
    "nn.string_match",  # Whether the whole string matches.
    kind=KernelKind.ELEMENTWISE,
    run=lambda x, pattern: _map_strings(compile_pattern(pattern).fullmatch, x, dtypes.BOOL),
    type_rule=tensor_rule(type_rules.same_shape, _match_dtype),
    attributes={"pattern": STRING},
    work=per_result(3000),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, pattern=r"\w+")],
)


def _split(x: Array, delimiter: str, most: int, part: str) -> Array:
    rows = [item.split(delimiter or None, most) for item in x.flat]
    counts = np.array(list(map(len, rows)), dtypes.I64)
    if part == "counts":
        return counts.reshape(x.shape)
    pieces = np.full((x.size, counts.max(initial=0)), "", object)
    for target, row in zip(pieces, rows, strict=True):
        target[: len(row)] = row
    return pieces.reshape(*x.shape, pieces.shape[1])


define(
    "nn.string_split",  # With no delimiter, at runs of white space. Short rows end in "".
    kind=KernelKind.CODING,
    run=_split,
    type_rule=tensor_rule(
        lambda x, part, **_: x if part == "counts" else (*x, UNKNOWN),
        lambda x, part, **_: string_dtype_rule(dtypes.I64 if part == "counts" else x)(x),
    ),
    attributes={"delimiter": STRING(""), "most": INT(-1), "part": one_of("pieces", "counts")},
    work=per_operand(16000),
    shape_operands=slice(1),
    examples=[example(_WORDS), example(_WORDS, delimiter=" ", part="counts")],
)


def _ngram_counts_shape(x: Shape, grams: Shape, skip: int) -> Shape:
    if not x or len(grams) != 2:
        raise RuleError(f"needs rows of tokens and a matrix, got {list(x)} and {list(grams)}")
    return (*x[:-1], grams[0])


_GramColumns: TypeAlias = dict[tuple[Any, ...], list[int]]


def _columns_by_gram(grams: Array) -> _GramColumns:
    columns: _GramColumns = {}
    for index, gram in enumerate(grams.tolist()):
        columns.setdefault(tuple(gram), []).append(index)
    return columns


def _count_ngrams(x: Array, grams: Array, skip: int, columns: _GramColumns | None = None) -> Array:
    shape: Any = _ngram_counts_shape(x.shape, grams.shape, skip)
    size, find = grams.shape[1], (columns or _columns_by_gram(grams)).get
    counts = np.zeros((math.prod(shape[:-1]), len(grams)), dtypes.I64)
    for target, row in zip(counts, x.reshape(len(counts), x.shape[-1]).tolist(), strict=True):
        for step in range(1, min(skip, len(row)) + 2 if size > 1 else 2):
            found = map(find, zip(*(row[token * step :] for token in range(size)), strict=False))
            np.add.at(target, list(itertools.chain.from_iterable(filter(None, found))), 1)
    return counts.reshape(shape)


def _tune_ngrams(constants: Sequence[Array | None], skip: int) -> Tuned:
    """A form that indexes a constant vocabulary only once."""
    index = functools.cache(
        lambda: None if constants[1] is None else _columns_by_gram(constants[1])
    )
    return lambda threads, x, grams: _count_ngrams(x, grams, skip, index())


define(
    # How often each row of the second operand occurs in each row of the first, with its tokens
    # evenly spaced and up to `skip` others between them.
    "nn.count_ngrams",
    kind=KernelKind.REDUCTION,
    run=_count_ngrams,
    tune=_tune_ngrams,
    type_rule=tensor_rule(_ngram_counts_shape, lambda *both, skip: dtypes.I64),
    arity=(2, 2),
    attributes={"skip": at_least(0, default=0)},
    work=lambda operands, result, _: Work(50_000 + operands[0].size * 2000, traffic(result)),
    examples=[example(np.array([[1, 2, 1, 2]]), np.array([[1, 2], [1, 1]]), skip=1)],
)
