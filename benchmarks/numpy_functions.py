"""Everyday NumPy functions, traced against eager, on one thread at several sizes.

Each cell is our time over NumPy's. A `!` marks one that is over 1.1 times NumPy's plus 10 µs.
Arguments pick functions by name.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

import mlrt
from benchmarks.harness import on_workers
from mlrt import nn

SHAPES = [(4, 8), (32, 64), (128, 256), (1024, 1024)]
_TURNS = 7
_TURN_S = 0.001


def softmax(x, y):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def haversine(x, y):
    a = np.sin((y - x) / 2) ** 2 + np.cos(x) * np.cos(y) * np.sin(x / 2) ** 2
    return 12742 * np.arcsin(np.sqrt(abs(a) / 2))


def stencil(x, y):
    z = x.copy()
    z[1:-1, 1:-1] = 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])
    return z


def row_by_row(x, y):
    z = np.zeros_like(x)
    for row in range(min(len(x), 32)):
        z[row] = z[row - 1] * 0.5 + x[row]
    return z


def in_place(x, y):
    z = x * y
    z += x
    z[:, 0] = 0
    z[z < 0] = 0
    z[0] += 1
    return z


def nearest(x, y):
    return ((x[:, None, :8] - y[None, :16, :8]) ** 2).sum(-1).argmin(1)


def attention(x, y):
    return softmax(x[:256] @ y[:256].T / 8, None) @ y[:256]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "axpy": lambda x, y: 2 * x + y,
    "polynomial": lambda x, y: ((x * 3 + 1) * x - 2) * x + y,
    "transposed": lambda x, y: x.T * 2 + y.T,
    "strided": lambda x, y: x[:, ::2] * 2 + y[:, 1::2],
    "narrow": lambda x, y: x.reshape(-1, 2) * y[0, :2] + 1,
    "where": lambda x, y: np.where(x > 0, x, 0.1 * y),
    "clip": lambda x, y: np.clip(x, -1, 1),
    "quantise": lambda x, y: np.clip(np.round(x * 40), -128, 127).astype(np.int8),
    "integers": lambda x, y: ((x * 100).astype(np.int32) // 7 + 3) % 5,
    "exp": lambda x, y: np.exp(x),
    "log": lambda x, y: np.log(abs(x) + 1),
    "tanh": lambda x, y: np.tanh(x),
    "sigmoid": lambda x, y: 1 / (1 + np.exp(-x)),
    "softplus": lambda x, y: np.log1p(np.exp(x)),
    "waves": lambda x, y: np.sin(x) * np.cos(y) + 1,
    "power": lambda x, y: abs(x) ** 1.5 + y**2,
    "haversine": haversine,
    "gelu": lambda x, y: nn.gelu(x),
    "softmax": softmax,
    "standardise": lambda x, y: (x - x.mean(0)) / x.std(0),
    "layer_norm": lambda x, y: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5),
    "unit_rows": lambda x, y: x / np.linalg.norm(x, axis=1, keepdims=True),
    "sum": lambda x, y: x.sum(),
    "row_max": lambda x, y: x.max(1, keepdims=True),
    "squared_error": lambda x, y: np.mean((x - y) ** 2),
    "row_dots": lambda x, y: (x * y).sum(1),
    "argmax": lambda x, y: x.argmax(1),
    "count": lambda x, y: np.count_nonzero(x > 0),
    "nanmean": lambda x, y: np.nanmean(x, 1),
    "allclose": lambda x, y: np.allclose(x, y),
    "cumsum": lambda x, y: np.cumsum(x, 1),
    "sort": lambda x, y: np.sort(x),
    "top_k": lambda x, y: np.take_along_axis(x, np.argsort(-x)[:, :3], 1),
    "median": lambda x, y: np.median(x, 1),
    "percentile": lambda x, y: np.percentile(x, 90),
    "unique": lambda x, y: np.unique(np.round(x * 9), return_counts=True),
    "histogram": lambda x, y: np.histogram(x, 20, (-3, 3))[0],
    "digitize": lambda x, y: np.digitize(x, np.arange(-2.0, 3.0)),
    "mask": lambda x, y: x[x > y],
    "gather": lambda x, y: x[np.argsort(y[:, 0])],
    "view": lambda x, y: x[1:, ::-1].T,
    "concatenate": lambda x, y: np.concatenate([x, y], 1),
    "stack": lambda x, y: np.stack([x, y]).mean(0),
    "pad": lambda x, y: np.pad(x, 2),
    "roll": lambda x, y: np.roll(x, 1, 0) + np.roll(x, -1, 1),
    "diff": lambda x, y: np.diff(x),
    "gradient": lambda x, y: np.gradient(x),
    "stencil": stencil,
    "row_by_row": row_by_row,
    "in_place": in_place,
    "zeros": lambda x, y: np.zeros_like(x),
    "outer": lambda x, y: np.outer(x[0], y[:, 0]),
    "nearest": nearest,
    "matvec": lambda x, y: x @ y[0],
    "dot": lambda x, y: x.ravel() @ y.ravel(),
    "matmul": lambda x, y: x[:256] @ y.T,
    "gram": lambda x, y: x[:, :256].T @ x[:, :256],
    "einsum": lambda x, y: np.einsum("ij,ij->i", x, y),
    "attention": attention,
    "covariance": lambda x, y: np.cov(x[:64]),
    "solve": lambda x, y: np.linalg.solve(x[:128, : len(x[:128])], y[:128, 0]),
    "least_squares": lambda x, y: np.linalg.lstsq(x[:, :3], y[:, 0])[0],
    "spectrum": lambda x, y: abs(np.fft.rfft(x)) ** 2,
    "smooth": lambda x, y: np.convolve(x.ravel(), np.ones(5, x.dtype) / 5, "same"),
}


def _seconds(run: Callable[[], object], repeat: int) -> float:
    start = time.perf_counter()
    for _ in range(repeat):
        run()
    return (time.perf_counter() - start) / repeat


def _times(*sides: Callable[[], object]) -> list[float]:
    """Return each side's best time. There are too many cases to wait for a steady median."""
    repeat = 1 + int(_TURN_S / _seconds(sides[0], 1))
    turns = [[_seconds(side, repeat) for side in sides] for _ in range(_TURNS)]
    return list(np.min(turns, 0))


def measure(function: Callable[..., Any], x: Any, y: Any) -> tuple[float, float]:
    with on_workers(mlrt.trace(function, x, y), 1) as program:
        wanted = function(x, y)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        for got, want in zip(program.run_sync(x, y).values(), wanted, strict=True):
            scale = np.max(abs(want * 1.0), initial=1)
            np.testing.assert_allclose(got, want, 1e-3, 1e-4 * scale, strict=True)
        ours, theirs = _times(lambda: program.run_sync(x, y), lambda: function(x, y))
    return ours, theirs


def main(names: list[str]) -> None:
    rng = np.random.default_rng(0)
    operands = [
        rng.standard_normal((2, *shape)).astype(dtype) for dtype in "fd" for shape in SHAPES
    ]
    print(" " * 14, *(f"{f'{x.dtype} {x.size}':>16}" for x, _ in operands))
    ratios, slow = [], 0
    for name in names or FUNCTIONS:
        cells = []
        for x, y in operands:
            ours, theirs = measure(FUNCTIONS[name], x, y)
            ratios.append(ours / theirs)
            slow += (over := ours > 1.1 * theirs + 10e-6)
            cells.append(f"{theirs * 1e6:7.0f} us {ours / theirs:4.2f}{'!' if over else ' '}")
        print(f"{name:14}", *cells, flush=True)
    print(f"{slow} of {len(ratios)} cases are slow")
    by_size = np.exp(np.log(ratios).reshape(-1, len(operands)).mean(0))
    print(f"{'geometric mean':14}", *(f"{ratio:15.2f} " for ratio in by_size))


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1):
        main(sys.argv[1:])
