"""Stateless random operators, which give TensorFlow's own numbers for a seed.

They use the Philox generator, of four 32-bit words and ten rounds. Here each word is a uint64,
which also holds the product of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32, dtype, require_static_values
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64, DType
from mlrt_ops.core.types import RuleError

_U64 = np.dtype(np.uint64)
_WORD_MASK = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_SEED_KEY = (0x3EC8F720, 0x02461E29)  # With this key, a seed is scrambled into a key and a counter.
_PHILOX, _AUTOMATIC = 1, 3  # The values of `alg` that mean Philox on a CPU.
_FRACTION_BITS = 23


def _halves(node: Node, x: Value) -> list[Value]:
    """The low and the high word of a uint64."""
    return [node.emit("np.bitwise_and", x, _WORD_MASK), node.emit("np.right_shift", x, 32)]


def _whole(node: Node, low: Value, high: Value) -> Value:
    return node.emit("np.bitwise_or", low, node.emit("np.left_shift", high, 32))


def _philox(node: Node, counter: Sequence[Value], key: Sequence[Value]) -> Sequence[Value]:
    def xor(*words: Value) -> Value:
        return functools.reduce(functools.partial(node.emit, "np.bitwise_xor"), words)

    for _ in range(_ROUNDS):
        low0, high0 = _halves(node, node.emit("np.multiply", counter[0], _MULTIPLIERS[0]))
        low1, high1 = _halves(node, node.emit("np.multiply", counter[2], _MULTIPLIERS[1]))
        counter = [xor(high1, counter[1], key[0]), low1, xor(high0, counter[3], key[1]), low0]
        key = [
            _halves(node, node.emit("np.add", *pair))[0]
            for pair in zip(key, _KEY_STEPS, strict=True)
        ]
    return counter


@operator("StatelessRandomGetKeyCounter")
def key_and_counter(node: Node, seed: Value) -> Sequence[Value]:
    wide = node.cast(node.to_int64(seed), _U64)
    words = [word for index in (0, 1) for word in _halves(node, node.getitem(wide, [index]))]
    mixed = _philox(node, words, [node.constant(word, _U64) for word in _SEED_KEY])
    counter = node.emit("np.stack", node.constant(0, _U64), _whole(node, *mixed[2:]))
    return [node.reshape(_whole(node, *mixed[:2]), [1]), counter]


@operator("StatelessRandomGetAlg")
def algorithm(node: Node) -> Value:
    return node.constant(_PHILOX, I32)


def _random_words(node: Node, sizes: Value, state: Sequence[Value]) -> Sequence[Value]:
    """Four vectors of random words, which are enough for a tensor of `sizes` when interleaved.

    `state` is a seed, or for a V2 operator a key, a counter and an algorithm.
    """
    if len(state) > 1 and require_static_values(state[2], "algorithm")[0] not in (
        _PHILOX,
        _AUTOMATIC,
    ):
        raise RuleError("only the Philox generator is supported")
    key, counter = state[:2] if len(state) > 1 else key_and_counter(node, state[0])
    count = node.emit(
        "np.floor_divide", node.emit("np.add", node.emit("np.prod", node.to_int64(sizes)), 3), 4
    )
    first, high = (node.getitem(counter, [index]) for index in (0, 1))
    low = node.emit("np.add", first, node.cast(node.emit("np.arange", 0, count, 1), _U64))
    high = node.emit("np.add", high, node.cast(node.emit("np.less", low, first), _U64))
    return _philox(
        node, [*_halves(node, low), *_halves(node, high)], _halves(node, node.getitem(key, [0]))
    )


def _interleaved(node: Node, vectors: Sequence[Value], sizes: Value) -> Value:
    flat = node.reshape(node.emit("np.stack", *vectors, axis=1), [-1])
    return node.emit(
        "np.reshape", node.getitem(flat, [slice(node.emit("np.prod", node.to_int64(sizes)))]), sizes
    )


@operator(
    "StatelessRandomUniform",
    "StatelessRandomUniformV2",
    "StatelessRandomNormal",
    "StatelessRandomNormalV2",
)
def floats(node: Node, sizes: Value, *state: Value, dtype: DType) -> Value:
    if dtype != F32:
        raise RuleError("only float32 is supported")
    fractions = (
        node.emit("np.bitwise_and", x, 2**_FRACTION_BITS - 1)
        for x in _random_words(node, sizes, state)
    )
    samples = [node.emit("np.multiply", node.cast(x, F32), 2.0**-_FRACTION_BITS) for x in fractions]
    if "Normal" in node.op:
        samples = [*_box_muller(node, *samples[:2]), *_box_muller(node, *samples[2:])]
    return _interleaved(node, samples, sizes)


def _box_muller(node: Node, a: Value, b: Value) -> list[Value]:
    """Two normal samples, from two uniform ones."""
    radius = node.emit(
        "np.sqrt",
        node.emit("np.multiply", node.emit("np.log", node.emit("np.maximum", a, 1e-7)), -2),
    )
    angle = node.emit("np.multiply", b, 2 * math.pi)
    return [
        node.emit("np.multiply", node.emit(kernel, angle), radius)
        for kernel in ("np.sin", "np.cos")
    ]


@operator("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def integers(node: Node, sizes: Value, *inputs: Value) -> Value:
    *state, low, high = inputs
    if dtype(low) != I32:
        raise RuleError("only int32 is supported")
    words = node.cast(_interleaved(node, _random_words(node, sizes, state), sizes), I64)
    start = node.to_int64(low)
    count = node.emit("np.subtract", node.to_int64(high), start)
    count = node.ensure(count, node.emit("np.greater", count, 0), "the range is empty")
    return node.cast(node.emit("np.add", start, node.emit("np.remainder", words, count)), I32)
