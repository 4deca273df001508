"""The kernel that counts n-grams in rows of tokens, for bag-of-words models."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.attributes import DTYPE, at_least
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, Tuned, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import Work, traffic


def _shape(x: Shape, grams: Shape, lengths: Shape | None = None, **_: Any) -> Shape:
    if not x or len(grams) != 2:
        raise RuleError(f"needs rows of tokens and a matrix, got {list(x)} and {list(grams)}")
    if lengths is not None and (len(lengths) != 1 or dims.differ(lengths[0], grams[0])):
        raise RuleError(f"needs a length for each of {grams[0]} n-grams, got {list(lengths)}")
    return (*x[:-1], grams[0])


def _dtype(x: DType, grams: DType, lengths: DType = dtypes.I64, *, dtype: DType, **_: Any) -> DType:
    if lengths != dtypes.I64 or dtype not in (dtypes.I64, dtypes.F32):
        raise RuleError("needs lengths of i64, and counts in i64 or f32")
    return dtype


class _Trie:
    """A vocabulary of n-grams, which all the positions of a batch search together.

    Tokens are numbered from 1, and those are also the nodes of the first level. A deeper level is
    the sorted keys of its edges, `parent * base + token`, and a node is its edge's position.
    """

    def __init__(self, grams: Array, lengths: Array | None = None) -> None:
        lengths = np.full(len(grams), grams.shape[1]) if lengths is None else lengths
        if ((lengths < 0) | (lengths > grams.shape[1])).any():
            raise RuleError(f"an n-gram's length is not between 0 and {grams.shape[1]}")
        distinct = dict.fromkeys(grams[np.arange(grams.shape[1]) < lengths[:, None]].tolist())
        self._numbers = dict(zip(distinct, range(1, len(distinct) + 1), strict=True))
        self._base, self._width = len(distinct) + 1, len(grams)
        self._edges: list[Array] = []
        self._columns: list[Array] = []  # By level and node: an n-gram that ends there, or -1.
        counted_as = np.arange(len(grams))  # Equal n-grams are counted once, and then copied.
        nodes = np.zeros(len(grams), dtypes.I64)
        for level in range(lengths.max(initial=0)):
            longer = np.flatnonzero(lengths > level)
            keys, size = nodes[longer] * self._base + self._number(grams[longer, level]), self._base
            if level:
                edges, keys = np.unique(keys, return_inverse=True)
                self._edges.append(edges)
                size = len(edges)
            nodes[longer] = keys
            columns, ending = np.full(size, -1), np.flatnonzero(lengths == level + 1)
            columns[nodes[ending]] = ending
            counted_as[ending] = columns[nodes[ending]]
            self._columns.append(columns)
        self._copies = np.flatnonzero(counted_as != np.arange(len(grams)))
        self._originals = counted_as[self._copies]

    def _number(self, tokens: Array) -> Array:
        """Each token's number, in a vector. A token that no n-gram has gets 0."""
        numbers = map(self._numbers.get, tokens.ravel().tolist(), repeat(0))
        return np.fromiter(numbers, dtypes.I64, tokens.size)

    def _prefixes(self, x: Array, skip: int) -> Iterator[tuple[int, Array, Array]]:
        """Yield a level, the flat positions in `x` at which paths to it start, and their nodes."""
        tokens, length = self._number(x), x.shape[-1]
        (known,) = tokens.nonzero()
        yield 0, known, (firsts := tokens[known])
        for step in range(1, min(skip + 2, length)) if self._edges else ():
            starts, nodes = known, firsts
            for level, edges in enumerate(self._edges, 1):
                keys = nodes * self._base + tokens.take(starts + level * step, mode="clip")
                nodes = edges.searchsorted(keys)
                is_in_row = starts % length < length - level * step
                goes_on = (edges.take(nodes, mode="clip") == keys) & is_in_row
                starts, nodes = starts[goes_on], nodes[goes_on]
                yield level, starts, nodes

    def count(self, x: Array, skip: int, dtype: DType) -> Array:
        rows = math.prod(x.shape[:-1])
        counts, one = np.zeros((rows, self._width), dtype), dtype.type(1)
        for level, starts, nodes in self._prefixes(x, skip) if self._columns else ():
            columns = self._columns[level][nodes]
            positions = columns if rows == 1 else starts // x.shape[-1] * self._width + columns
            np.add.at(counts.reshape(-1), positions[columns >= 0], one)
        if len(self._copies):
            counts[:, self._copies] = counts[:, self._originals]
        return counts.reshape(*x.shape[:-1], self._width)


def _count_ngrams(
    x: Array, *vocabulary: Array, skip: int, dtype: DType, trie: _Trie | None = None
) -> Array:
    _shape(x.shape, *(array.shape for array in vocabulary))
    return (trie or _Trie(*vocabulary)).count(x, skip, dtype)


def _tune(constants: Sequence[Any], **attributes: Any) -> Tuned:
    """A form that indexes a constant vocabulary only once."""
    is_constant = all(array is not None for array in constants[1:])
    index = functools.cache(lambda: _Trie(*constants[1:]) if is_constant else None)
    return lambda threads, *operands: _count_ngrams(*operands, **attributes, trie=index())


_TOKENS = np.array([[1, 2, 1, 2], [2, 2, 3, 1]])

define(
    # How often each row of the second operand occurs in each row of the first, with its tokens
    # evenly spaced and up to `skip` others between them. A third operand has the number of tokens
    # that count in each of those rows. One with none never occurs.
    "nn.count_ngrams",
    kind=KernelKind.REDUCTION,
    run=_count_ngrams,
    tune=_tune,
    type_rule=tensor_rule(_shape, _dtype),
    arity=(2, 3),
    attributes={"skip": at_least(0, default=0), "dtype": DTYPE(dtypes.I64)},
    work=lambda operands, result, _: Work(100_000 + operands[0].size * 1000, traffic(result)),
    examples=[
        example(_TOKENS, np.array([[1, 2], [1, 1], [1, 2]]), skip=1),
        example(_TOKENS, np.array([[2, 9], [2, 2], [1, 1]]), np.array([1, 2, 0]), dtype=dtypes.F32),
    ],
)
