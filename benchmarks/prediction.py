"""Predicted latency beside measured, after a fresh calibration, on one worker and on two.

Besides its own programs, it takes the models in MLRT_TEST_MODELS, MLRT_TEST_ZOO and
MLRT_TEST_NETWORKS, and the decoders in MLRT_TEST_DECODERS. Arguments choose the programs whose
names contain them.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import numpy as np
import trio

import mlrt
from benchmarks import decoders, harness, masks, real_models

RANDOM = np.random.default_rng(0)
ROUNDS = 4  # Before the calibration, and again after it.
TURN_S = 0.01
SHAPES = {"dnsmos_p808": (1, 900, 120), "sklearn_tree": (500, 20)}  # Of the first input.


@attrs.frozen
class Case:
    name: str
    program: mlrt.Program
    inputs: dict[str, Any]
    shapes: dict[str, Any] = attrs.Factory(dict)  # What `mlrt.cost` is told besides the inputs.
    results: dict[str, Any] = attrs.Factory(dict)  # Of its kernels.


def floats(*shape: int) -> np.ndarray:
    return (RANDOM.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)


def traced_case(name: str, function: Any, x: np.ndarray) -> Case:
    return Case(name, mlrt.trace(function, x), {"x": x})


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


def pipeline_cases() -> Iterator[Case]:
    """Tokenize a query, embed it, find 8 documents, tokenize each with the query, and rerank."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    words = (Path(__file__).parents[1] / "README.md").read_text("utf-8").split()
    encoder, reranker = (mlrt.load(harness.minilm_path()) for _ in range(2))
    index, head = floats(2000, 384), floats(384)

    def encode(text: str) -> list[int]:
        return [token for token in tokenizer.encode(text).ids if token]

    documents = [encode(" ".join(words[start : start + 90]))[1:] for start in range(0, 80, 10)]
    query_spec, pair_spec = (
        mlrt.TensorSpec(shape, "int64") for shape in ((1, "length"), ("pairs", "tokens"))
    )

    @mlrt.kernel("bench.tokenize", results=[query_spec], cost=100e3)
    def tokenize(text: np.ndarray) -> np.ndarray:
        return np.array([encode(text.item())])

    @mlrt.kernel("bench.pair", results=[pair_spec, pair_spec], cost=100e3)
    def pair(query: np.ndarray, hits: np.ndarray, lengths: np.ndarray) -> tuple[Any, Any]:
        ids = np.zeros((len(hits), lengths.max()), np.int64)
        for row, hit, length in zip(ids, hits, lengths, strict=True):
            row[:length] = np.resize([*query[0], *documents[hit % len(documents)]], length)
        return ids, (ids > 0).astype(np.int64)

    def rerank(ids: Any, mask: Any) -> Any:
        (hidden,) = reranker(ids, mask, 0 * ids).values()
        return hidden[:, 0] @ head

    scorer = mlrt.trace(rerank, pair_spec, pair_spec)

    def answer(text: Any, lengths: Any) -> Any:
        ids = tokenize(text)
        (hidden,) = encoder(ids, np.ones_like(ids), 0 * ids).values()
        hits = np.argsort(-(index @ hidden[0].mean(0)))[:8]
        (scores,) = scorer(*pair(ids, hits, lengths)).values()
        return hits[np.argsort(-scores)]

    text, full = "how does a runtime overlap lookups with its models?", np.full(8, 96)
    program, ids = mlrt.trace(answer, text, full), tokenize(np.array(text))
    shapes = {"length": ids.shape[1], "pairs": 8, "tokens": 96}
    yield Case("pipeline, given its sizes", program, {"text": text, "lengths": full}, shapes)
    lengths = masks.LENGTHS[:8]
    results = {"bench.pair": pair(ids, np.arange(8), lengths)}
    inputs = {"text": text, "lengths": lengths}
    yield Case("pipeline, padded, given its mask", program, inputs, shapes, results)


def minilm_cases() -> Iterator[Case]:
    minilm = mlrt.load(harness.minilm_path())
    for batch, length in ((1, 16), (1, 128), (8, 128)):
        yield Case(f"MiniLM {batch}x{length}", minilm, harness.minilm_inputs(batch, length))
    quantized = mlrt.load(harness.minilm_path("model_quantized"))
    yield Case("MiniLM int8 1x64", quantized, harness.minilm_inputs(1, 64))


def decoder_cases() -> Iterator[Case]:
    folder = os.environ.get("MLRT_TEST_DECODERS")
    cache = [floats(1, decoders.HEADS, 200, decoders.WIDTH) for _ in decoders.CACHES]
    for precision, (file, _) in decoders.PRECISIONS.items() if folder else ():
        program = mlrt.load(Path(folder or "") / file)
        yield Case(f"decoder step, {precision}", program, decoders.feed_of(np.array([[7]]), cache))


def model_paths() -> Iterator[Path]:
    for variable in ("MLRT_TEST_MODELS", "MLRT_TEST_ZOO", "MLRT_TEST_NETWORKS"):
        if folder := os.environ.get(variable):
            yield from sorted(x for x in Path(folder).iterdir() if x.suffix in (".onnx", ".tflite"))
            yield from sorted(x.parent for x in Path(folder).glob("*/*/saved_model.pb"))


def file_cases(is_chosen: Callable[[str], bool]) -> Iterator[Case]:
    for path in model_paths():
        if is_chosen(path.stem) and not path.stem.startswith(real_models.TOYS):
            try:
                program = mlrt.load(path)
                inputs = real_models.feed_for(path, program)
                if path.stem in SHAPES:
                    inputs[program.input_names[0]] = floats(*SHAPES[path.stem])
                program.run_sync(inputs)
            except mlrt.Error as error:
                print(f"{path.name} is left out: {error}", file=sys.stderr)
            else:
                yield Case(path.stem, program, inputs)


def chosen_cases(words: list[str]) -> list[Case]:
    def is_chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    groups = {"MiniLM": minilm_cases, "decoder": decoder_cases, "pipeline": pipeline_cases}
    cases = [case for name, group in groups.items() if is_chosen(name) for case in group()]
    return [*cases, *file_cases(is_chosen), *(x for x in synthetic_cases() if is_chosen(x.name))]


def predict(case: Case) -> float:
    return mlrt.cost(
        case.program, shapes=case.shapes, inputs=case.inputs | case.results
    ).predicted_s


def take_turn(case: Case) -> float:
    """Return the median time of the later half of some calls. The earlier ones warm the caches."""
    times: list[float] = []
    while sum(times) < 2 * TURN_S or (len(times) < 2 and times[0] < 10 * TURN_S):
        start = time.perf_counter()
        case.program.run_sync(case.inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :])


@contextlib.contextmanager
def fresh_calibration() -> Iterator[None]:
    """Calibrate as a new user would, and predict with the result inside the block."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, MLRT_CACHE_DIR=cache):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mlrt", "calibrate"], check=True)
        print(f"Calibration took {time.perf_counter() - start:.1f} s\n")
        yield


def main() -> None:
    cases, tiny, add_times = chosen_cases(sys.argv[1:]), floats(32), []
    with contextlib.ExitStack() as stack:
        sides = [
            attrs.evolve(
                case, program=stack.enter_context(harness.on_workers(case.program, workers))
            )
            for case in cases
            for workers in (1, 2)
        ]
        times: list[list[float]] = [[] for _ in sides]
        for side in sides:
            side.program.run_sync(side.inputs)
        # The cases take turns, on both sides of the calibration, since the machine's speed drifts.
        for round_number in range(2 * ROUNDS):
            if round_number == ROUNDS:
                stack.enter_context(fresh_calibration())
            for side, side_times in zip(sides, times, strict=True):
                side_times.append(take_turn(side))
            add_times.append(timeit.timeit(partial(np.add, tiny, tiny), number=9999) / 9999)
        pairs = [(predict(x), statistics.median(t)) for x, t in zip(sides, times, strict=True)]
    errors = [predicted_s / measured_s - 1 for predicted_s, measured_s in pairs]
    cells = [
        f"{harness.seconds(predicted_s)} | {harness.seconds(measured_s)} | {error:+.0%}"
        for (predicted_s, measured_s), error in zip(pairs, errors, strict=True)
    ]
    for case, one, two in zip(cases, cells[::2], cells[1::2], strict=True):
        print(f"| {case.name} | {one} | {two} |")
    median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
    print(f"Error: median {median:.0%}, worst {worst:+.0%}")
    # On a shared host the machine's speed swings, which no calibration can predict.
    fastest, slowest = map(harness.seconds, (min(add_times), max(add_times)))
    print(f"Between rounds, one tiny np.add took from {fastest} to {slowest}")


if __name__ == "__main__":
    main()
