"""Predicted latency beside measured, after a fresh calibration, on one worker and on two."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

import mlrt
from benchmarks import harness
from mlrt.api.program import entries_of
from mlrt.costmodel import input_shapes

RANDOM = np.random.default_rng(0)
Case = tuple[str, mlrt.Program, dict[str, Any]]


def floats(*shape: int) -> np.ndarray:
    return (RANDOM.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)


def traced_case(name: str, function: Any, x: np.ndarray) -> Case:
    return name, mlrt.trace(function, x), {"x": x}


def layers(x: Any, weights: list[np.ndarray]) -> Any:
    for matrix in weights:
        x = np.tanh(x @ matrix)
    return x


def synthetic_cases() -> Iterator[Case]:
    towers = [[floats(256, 256) for _ in range(4)] for _ in range(8)]
    yield traced_case("wide: 8 towers", lambda x: [layers(x, t) for t in towers], floats(64, 256))
    yield traced_case(
        "wide: 4 sorts", lambda x: [np.sort(x + n) for n in range(4)], floats(400, 900)
    )
    deep = [floats(32, 32) for _ in range(300)]
    yield traced_case("deep: 300 tiny layers", lambda x: layers(x, deep), floats(4, 32))
    large = [floats(160, 160) for _ in range(100)]
    yield traced_case("deep: 100 layers", lambda x: layers(x, large), floats(80, 160))

    def loop(x: Any) -> Any:
        return mlrt.while_loop(
            lambda s: s[0] < 500, lambda s: (s[0] + 1, layers(s[1], deep[:2])), (np.int64(0), x)
        )

    yield traced_case("a loop of 500 trips", loop, floats(4, 32))

    @mlrt.kernel("bench.lookup", results=[mlrt.TensorSpec((64, 256), "float32")], cost=20e6)
    async def lookup(x: np.ndarray) -> np.ndarray:
        await trio.sleep(0.02)
        return x

    def pipeline(x: Any) -> Any:
        query = layers(x, towers[0])
        return layers(lookup(query) + lookup(-query) + layers(query, towers[1]), towers[2])

    yield traced_case("I/O: two lookups at once", pipeline, floats(64, 256))
    yield traced_case("I/O: two lookups in turn", lambda x: lookup(lookup(x) * 2), floats(64, 256))


def model_cases() -> Iterator[Case]:
    minilm = mlrt.load(harness.minilm_path())
    for batch, length in ((1, 16), (1, 128), (8, 128)):
        yield f"MiniLM {batch}x{length}", minilm, harness.minilm_inputs(batch, length)
    folder = os.environ.get("MLRT_TEST_MODELS")
    for path in sorted(Path(folder).glob("*.*")) if folder else ():
        if path.suffix in (".onnx", ".tflite") and path.stat().st_size > 10_000:  # No toys.
            program = mlrt.load(path)
            inputs = {"sr": np.array(16000), "input": floats(1, 576)} if "vad" in path.name else {}
            match = input_shapes.match_signature(entries_of(program), inputs, {})
            pairs = zip(program.input_names, match.inputs, strict=True)
            generated = {name: input_shapes.generate_input(value, 1) for name, value in pairs}
            yield path.stem, program, generated | inputs


def run_repeatedly(program: mlrt.Program, inputs: dict[str, Any], count: int) -> None:
    for _ in range(count):
        program.run_sync(inputs)


def main() -> None:
    cases, tiny = [*model_cases(), *synthetic_cases()], floats(32)
    add_times: list[float] = []
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        os.environ["MLRT_CACHE_DIR"] = cache
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mlrt", "calibrate"], check=True)
        print(f"Calibration took {time.perf_counter() - start:.1f} s\n")
        sides = [
            (stack.enter_context(harness.on_workers(program, workers)), inputs)
            for _, program, inputs in cases
            for workers in (1, 2)
        ]
        predicted = [mlrt.cost(program, inputs=inputs).predicted_s for program, inputs in sides]
        counts = [max(1, int(0.01 / seconds)) for seconds in predicted]
        # The cases take turns, so that changes in the machine's speed affect them all alike.
        *totals, _ = harness.compare(
            *(
                partial(run_repeatedly, *side, count)
                for side, count in zip(sides, counts, strict=True)
            ),
            lambda: add_times.append(
                timeit.timeit(partial(np.add, tiny, tiny), number=9999) / 9999
            ),
            settle_s=0,
        )
    measured = [total / count for total, count in zip(totals, counts, strict=True)]
    errors = [
        predicted_s / measured_s - 1
        for predicted_s, measured_s in zip(predicted, measured, strict=True)
    ]
    cells = [
        f"{harness.seconds(predicted_s)} | {harness.seconds(measured_s)} | {error:+.0%}"
        for predicted_s, measured_s, error in zip(predicted, measured, errors, strict=True)
    ]
    for (name, *_), one, two in zip(cases, cells[::2], cells[1::2], strict=True):
        print(f"| {name} | {one} | {two} |")
    median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
    print(f"Error: median {median:.0%}, worst {worst:+.0%}")
    # On a shared host the machine's speed swings, which no calibration can predict.
    fastest, slowest = map(harness.seconds, (min(add_times), max(add_times)))
    print(f"Between rounds, one tiny np.add took from {fastest} to {slowest}")


if __name__ == "__main__":
    main()
