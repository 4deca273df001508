"""Kernels of classical machine learning: categories, tokens, hashes and class probabilities."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, STRING, STRINGS, at_least
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.gradient_rule import NotDifferentiable
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import Work, per_operand_read, per_result
from mlrt_ops.kernels.strings import compile_pattern, string_dtype_rule

_WORDS = np.array([["a bc", "Cd"], ["", "e, fg hij"]], object)
_U32 = np.dtype(np.uint32)


def _prepare_index(*types: Any, keys: Sequence[str]) -> Callable[[Array], Array]:
    find, absent = {key: position for position, key in enumerate(keys)}.get, len(keys)

    def run(x: Array) -> Array:
        positions = map(find, x.ravel().tolist(), itertools.repeat(absent))
        return np.fromiter(positions, dtypes.I64, x.size).reshape(x.shape)

    return run


define(
    "nn.string_index",  # The last position of each string among `keys`, or else their number.
    kind=KernelKind.ELEMENTWISE,
    run=lambda x, keys: _prepare_index(keys=keys)(x),
    prepare=_prepare_index,
    type_rule=tensor_rule(type_rules.same_shape, string_dtype_rule(dtypes.I64)),
    attributes={"keys": STRINGS},
    work=per_result(500),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, keys=["Cd", "", "x", "Cd"])],
)


def _matches(texts: list[str], pattern: str, shortest: int) -> list[list[str]]:
    compiled = compile_pattern(pattern)
    if compiled.groups:  # `findall` would give the groups.
        rows = [[match[0] for match in compiled.finditer(text)] for text in texts]
    else:
        rows = list(map(compiled.findall, texts))
    if shortest == 1:  # The usual case needs no Python for each token.
        return [row if all(row) else list(filter(None, row)) for row in rows]
    return [[token for token in row if len(token) >= shortest] for row in rows]


def _pieces(text: str, separators: Sequence[str], shortest: int) -> list[str]:
    tokens = [text]
    for separator in map(compile_pattern, separators):
        # `split` puts each of a separator's groups among the pieces.
        pieces = (p for token in tokens for p in separator.split(token)[:: separator.groups + 1])
        tokens = [piece for piece in pieces if len(piece) >= shortest]
    return tokens


def _tokenize(
    x: Array, pattern: str, separators: Sequence[str], shortest: int, marks: bool, padding: str
) -> Array:
    texts = x.ravel().tolist()
    if pattern:
        rows = _matches(texts, pattern, shortest)
    else:
        rows = [_pieces(text, separators, shortest) for text in texts]
    if marks and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    width = max(map(len, rows), default=0)
    tokens: list[str] = []
    for row in rows:
        tokens += row
        tokens += [padding] * (width - len(row))
    return np.fromiter(tokens, object, len(tokens)).reshape(*x.shape, width)


def _tokens_dtype(x: DType, pattern: str, separators: Sequence[str], **_: Any) -> DType:
    for expression in (pattern, *separators):
        compile_pattern(expression)
    return string_dtype_rule(dtypes.STRING)(x)


define(
    # The matches of `pattern` in each string or, without one, the pieces between the matches of
    # each of `separators` in turn. `marks` puts the characters STX and ETX around them.
    "nn.tokenize",
    kind=KernelKind.CODING,
    run=_tokenize,
    type_rule=tensor_rule(lambda x, **_: (*x, UNKNOWN), _tokens_dtype),
    attributes={
        "pattern": STRING(""),
        "separators": STRINGS(()),
        "shortest": at_least(1, default=1),
        "marks": BOOL(False),
        "padding": STRING(""),
    },
    work=per_operand_read(100_000),
    shape_operands=slice(1),
    examples=[
        example(_WORDS, pattern="[a-z]+", padding="#"),
        example(_WORDS, separators=[" ", ","], shortest=2, marks=True),
    ],
)


def _rotate(x: Array, bits: int) -> Array:
    rotated: Array = x << bits | x >> (32 - bits)
    return rotated


def _hash_equal_lengths(data: Array, seed: int) -> Array:
    """The 32-bit MurmurHash3 of each row of bytes."""
    length = data.shape[1]
    words = np.ascontiguousarray(np.pad(data, [(0, 0), (0, -length % 4)])).view("<u4")
    words = _rotate(words * _U32.type(0xCC9E2D51), 15) * _U32.type(0x1B873593)
    hashes = np.full(len(data), seed, _U32)
    for position, word in enumerate(words.T):
        hashes ^= word
        if position < length // 4:
            hashes = _rotate(hashes, 13) * 5 + _U32.type(0xE6546B64)
    hashes ^= _U32.type(length % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * _U32.type(factor)
    return hashes


def _murmur_hash(x: Array, seed: int) -> Array:
    seed %= 2**32
    if x.dtype != dtypes.STRING:
        data = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
        return _hash_equal_lengths(data, seed).reshape(x.shape)
    encoded = np.array([text.encode() for text in x.flat], object)
    lengths, hashes = np.fromiter(map(len, encoded), np.intp, x.size), np.empty(x.size, _U32)
    for length in np.unique(lengths):
        group = encoded[is_member := lengths == length]
        data = np.frombuffer(b"".join(group), np.uint8).reshape(len(group), length)
        hashes[is_member] = _hash_equal_lengths(data, seed)
    return hashes.reshape(x.shape)


define(
    "nn.murmur_hash",  # Of each string's UTF-8, or of each number's bytes.
    kind=KernelKind.ELEMENTWISE,
    run=_murmur_hash,
    type_rule=tensor_rule(type_rules.same_shape, lambda x, seed: _U32),
    attributes={"seed": at_least(0, default=0)},
    work=per_result(3000),
    axis_map=axis_maps.elementwise,
    examples=[example(_WORDS, seed=7), example(np.array([3, -4], np.int32))],
)

# LIBSVM's limits. It stops well short of convergence, so its very steps decide the result.
_MAX_SWEEPS = 100
_TOLERANCE = 0.005
_BLOCK_ELEMENTS = 1 << 18
_MAX_SCALAR_ELEMENTS = 32  # Up to this many rows times classes, Python's floats beat NumPy's calls.


def _coupled_shape(x: Shape, classes: int) -> Shape:
    if len(x) != 2 or dims.differ(x[1], classes * (classes - 1) // 2):
        raise RuleError(f"needs a column for each pair of {classes} classes, got {list(x)}")
    return x[0], classes


def _couple_block(pairs: Array, classes: int) -> Array:
    """Minimise `p @ q @ p` by coordinate descent. The examples lie along the last axis."""
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros((classes, classes, pairs.shape[1]), pairs.dtype)
    wins[first, second], wins[second, first] = pairs, 1 - pairs
    q, diagonal = -wins * wins.swapaxes(0, 1), np.square(wins).sum(0)
    q[range(classes), range(classes)] = diagonal
    p = np.full(diagonal.shape, 1 / classes, pairs.dtype)
    for _ in range(_MAX_SWEEPS):
        qp = (q * p).sum(1)
        pqp = (p * qp).sum(0)
        is_active = np.abs(qp - pqp).max(0) >= _TOLERANCE / classes
        if not is_active.any():
            break
        for i in range(classes):
            step = np.where(is_active, (pqp - qp[i]) / diagonal[i], 0)
            total = 1 + step
            p[i] += step
            pqp = (pqp + step * (step * diagonal[i] + 2 * qp[i])) / total / total
            qp = (qp + step * q[i]) / total
            p /= total
    return p


def _couple_row(pairs: Sequence[float], classes: int) -> list[float]:
    """The steps of `_couple_block`, for one example."""
    q = [[0.0] * classes for _ in range(classes)]
    for (i, j), win in zip(itertools.combinations(range(classes), 2), pairs, strict=True):
        loss = 1 - win
        q[i][j] = q[j][i] = -win * loss
        q[i][i] += loss * loss
        q[j][j] += win * win
    p, tolerance = [1 / classes] * classes, _TOLERANCE / classes
    for _ in range(_MAX_SWEEPS):
        qp = [sum(map(operator.mul, row, p)) for row in q]
        pqp = sum(map(operator.mul, p, qp))
        if max(max(qp) - pqp, pqp - min(qp)) < tolerance:
            break
        for i, row in enumerate(q):
            step = (pqp - qp[i]) / row[i]
            total = 1 + step
            p[i] += step
            pqp = (pqp + step * (step * row[i] + 2 * qp[i])) / total / total
            for j, entry in enumerate(row):
                qp[j] = (qp[j] + step * entry) / total
                p[j] /= total
    return p


def _couple_pairs(x: Array, classes: int) -> Array:
    _coupled_shape(x.shape, classes)
    if 0 < len(x) * classes <= _MAX_SCALAR_ELEMENTS:
        rows = x.tolist()
        if all(0 < win < 1 for row in rows for win in row):  # Python would raise on dividing by 0.
            return np.array([_couple_row(row, classes) for row in rows], x.dtype)
    result, block = np.empty((len(x), classes), x.dtype), 1 + _BLOCK_ELEMENTS // classes**2
    for start in range(0, len(x), block):
        part = slice(start, start + block)
        result[part] = _couple_block(x[part].T.astype(dtypes.F64), classes).T
    return result


define(
    # The probability of each class, from that of its beating each later class. This is the second
    # method of Wu, Lin and Weng, "Probability Estimates for Multi-class Classification by Pairwise
    # Coupling" (2004).
    "nn.couple_pairs",
    kind=KernelKind.LINEAR_ALGEBRA,
    run=_couple_pairs,
    type_rule=tensor_rule(_coupled_shape, type_rules.require_one_float),
    attributes={"classes": at_least(2)},
    work=lambda operands, result, _: Work(200_000 + operands[0].size * 1000),
    axis_map=axis_maps.along_last_axis,
    gradient=NotDifferentiable("it is an iteration that stops early"),
    examples=[example(np.array([[0.9, 0.6, 0.2], [0.5, 0.01, 0.3]], np.float32), classes=3)],
)
