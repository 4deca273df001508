"""`@mlrt.function` beside the same Python function run by NumPy, both on one thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

import mlrt
from benchmarks.harness import compare, on_workers, report
from mlrt.values import pytrees

_rng = np.random.default_rng(0)
_ROUND_S = 0.02


def floats(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def add(x, y):
    return x + y


def scale(x, factor):
    return x * factor


def chain(x, y):
    x = (x * y + 0.5) * x - y
    x = np.abs(x * 0.25 + y)
    return np.maximum(np.sqrt(x) - y, 0) / 3 + y


def softmax(x):
    shifted = np.exp(x - x.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


def standardize(batch):
    x = batch["x"]
    return {"z": (x - x.mean(axis=0)) / x.std(axis=0), "kept": batch["mask"].sum()}


def perceptron(width: int) -> Callable[..., Any]:
    layers = [(floats(width, width) / width**0.5, floats(width)) for _ in range(3)]

    def apply(x):
        for weights, bias in layers:
            x = np.maximum(x @ weights + bias, 0)
        return x

    return apply


def attention(q, k, v):
    return softmax(np.einsum("hqd,hkd->hqk", q, k, optimize=True) / 8) @ v


def nearest(table, query):
    return np.argsort(np.linalg.norm(table - query, axis=1), stable=True)[:10]


def newton(x):
    def step(state):
        return state[0] + 1, 0.5 * (state[1] + x / state[1])

    return mlrt.while_loop(lambda state: state[0] < 20, step, (0, x))[1]


CASES = [
    ("12 elementwise ops, 4M floats", chain, floats(4_000_000), floats(4_000_000)),
    ("12 elementwise ops, 10,000 floats", chain, floats(10_000), floats(10_000)),
    ("12 elementwise ops, 8 floats", chain, floats(8), floats(8)),
    ("one addition, 8 floats", add, floats(8), floats(8)),
    ("one addition, 1M floats", add, floats(1_000_000), floats(1_000_000)),
    ("times a Python float, 8 floats", scale, floats(8), 0.5),
    ("softmax, 1x10", softmax, floats(1, 10)),
    ("softmax, 512x1024", softmax, floats(512, 1024)),
    ("dicts in and out, 16x4", standardize, {"x": floats(16, 4), "mask": floats(16) > 0}),
    ("3-layer perceptron, 1x16", perceptron(16), floats(1, 16)),
    ("3-layer perceptron, 128x512", perceptron(512), floats(128, 512)),
    ("attention, 8x128x64", attention, *floats(3, 8, 128, 64)),
    ("nearest 10 of 20,000x64", nearest, floats(20_000, 64), floats(64)),
    ("loop of 20 trips, 8 floats", newton, floats(8) ** 2 + 1),
    ("one matmul, 512x512", np.matmul, *floats(2, 512, 512)),
    ("sort, 100,000 floats", np.sort, floats(100_000)),
]


def measure(label: str, function: Callable[..., Any], *arguments: Any) -> None:
    with on_workers(mlrt.function(function), 1) as compiled:
        sides = [lambda: compiled(*arguments), lambda: function(*arguments)]
        for got, want in zip(*(pytrees.flatten(side())[0] for side in sides), strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-3, strict=True)
        repeat = max(1, int(_ROUND_S / compare(sides[1], repeat=3, rounds=1)[0]))
        ours, theirs = compare(*sides, repeat=repeat, rounds=9)
    report(label, ours, "NumPy", theirs)
    if ours > 1.1 * theirs + 10e-6:
        print("  which is more than 10% plus 10 us slower")


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1):
        for case in CASES:
            measure(*case)
