"""How time grows with a program's length, and what fusion saves on a large tensor."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import numpy as np

import mlrt
from benchmarks import harness


def eager(names: list[str], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    for name in names:
        x = getattr(np, name)(x, y)
    return x


def operands(size: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.random.default_rng(0).random((2, size), np.float32)
    return x, y


def long_chains() -> None:
    x, y = operands(4)
    for length in (1_000, 10_000, 100_000):
        text, names = harness.chain(length, 4)
        with tempfile.TemporaryDirectory() as folder:
            marks = [time.perf_counter()]
            mlrt.parse(text).save(Path(folder, "chain.mlrt"))
            marks.append(time.perf_counter())
            program = mlrt.load(Path(folder, "chain.mlrt"))
            marks.append(time.perf_counter())
            result = program.run_sync(x, y)["output_0"]
            marks.append(time.perf_counter())
        np.testing.assert_array_equal(result, eager(names, x, y))
        build, load, run = (harness.seconds(taken / length) for taken in np.diff(marks))
        print(
            f"chain of {length:>7,}, for each op: compile and save {build}, load {load}, run {run}"
        )


def fusion() -> None:
    x, y = operands(4_000_000)
    text, names = harness.chain(12, x.size)
    with harness.on_workers(mlrt.parse(text), 1) as program:
        np.testing.assert_array_equal(program.run_sync(x, y)["output_0"], eager(names, x, y))
        ours, theirs = harness.compare(lambda: program.run_sync(x, y), lambda: eager(names, x, y))
    harness.report("12 elementwise ops on 4M floats, 1 thread", ours, "NumPy", theirs)


if __name__ == "__main__":
    long_chains()
    fusion()
