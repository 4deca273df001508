"""Traffic in which every request has a new shape, and models with state or loops, on one thread.

MLRT_TEST_ZOO names a folder with ppocr_v2_det.onnx, ppocr_rec.onnx, gtcrn.onnx and mww_vad.tflite.
Without it, their rows are left out. Arguments select the rows whose labels contain them.
"""

from __future__ import annotations

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import trio

import mlrt
from benchmarks import harness

Feed = dict[str, np.ndarray]
ROUNDS = 3  # Each loads the model anew, and so plans anew.
RNG = np.random.default_rng(0)


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def are_close(got: np.ndarray, want: np.ndarray) -> bool:
    return got.shape == want.shape and bool(np.abs(got - want).max() < 1e-3)


def are_correlated(got: np.ndarray, want: np.ndarray) -> bool:
    """A loose check for quantized models, in which one different rounding grows with each layer."""
    return got.shape == want.shape and bool(np.corrcoef(got.ravel(), want.ravel())[0, 1] > 0.98)


def print_row(label: str, ours: float, theirs: float, *others: str) -> None:
    cells = [label, harness.seconds(ours), harness.seconds(theirs), f"{ours / theirs:.2f}", *others]
    print(f"| {' | '.join(cells)} |", flush=True)


def new_shapes(
    label: str,
    path: str,
    first: Feed,
    feeds: Sequence[Feed],
    warm_up: Sequence[Any] = (),
    agrees: Callable[..., bool] = are_close,
) -> None:
    """Time `feeds` after one call on `first`, or after `warm_up`. Each feed is then timed again."""
    session, rounds = harness.session(path, 1), []
    for _ in range(ROUNDS):
        with harness.on_workers(mlrt.load(path), 1) as program:
            program.warm_up(warm_up) if warm_up else program.run_sync(first)
            session.run(None, first)
            times = []
            for feed in feeds:
                new, outputs = timed(program.run_sync, feed)
                theirs, wanted = timed(session.run, None, feed)
                times.append((new, theirs, timed(program.run_sync, feed)[0]))
                assert all(map(agrees, outputs.values(), wanted)), label
        extra = statistics.median(new - repeated for new, _, repeated in times)
        rounds.append((*np.mean(times, 0), extra))
    new, theirs, repeated, extra = np.median(rounds, 0)
    print_row(label, new, theirs, f"{repeated / theirs:.2f}", harness.seconds(extra))


def one_shape(label: str, path: str, feed: Feed) -> None:
    session = harness.session(path, 1)
    with harness.on_workers(mlrt.load(path), 1) as program:
        assert all(map(are_close, program.run_sync(feed).values(), session.run(None, feed))), label
        sides = partial(program.run_sync, feed), partial(session.run, None, feed)
        print_row(label, *harness.compare(*sides, repeat=5, settle_s=0), "", "")


def frames(label: str, path: str) -> None:
    """Stream frames through a model that keeps its state in variables."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def stream_of(kernels: Any) -> Callable[[], list[np.ndarray]]:
        peer = Interpreter(path, num_threads=1, experimental_op_resolver_type=kernels)
        peer.allocate_tensors()
        source, target = peer.get_input_details()[0]["index"], peer.get_output_details()[0]["index"]

        def step(x: np.ndarray) -> np.ndarray:
            peer.set_tensor(source, x)
            peer.invoke()
            return peer.get_tensor(target)

        return lambda: list(map(step, stream))

    stream = list(RNG.integers(-128, 128, (1000, 1, 3, 40), np.int8))
    with harness.on_workers(mlrt.load(path), 1) as program:
        # LiteRT's default kernels round integers in their own way.
        got = [program.run_sync(x).popitem()[1] for x in stream]
        assert np.array_equal(got, stream_of(OpResolverType.BUILTIN_REF)())
        sides = lambda: list(map(program.run_sync, stream)), stream_of(OpResolverType.AUTO)
        ours, theirs = harness.compare(*sides, settle_s=0)
    print_row(label, ours / len(stream), theirs / len(stream), "", "")


async def lateness() -> None:
    """How late another task is, while a new program gets a new shape with every request."""
    program, late, timeouts = mlrt.load(harness.minilm_path()), [], 0
    gc.collect()  # Loading has made a collection due, whatever runs next.

    async def tick() -> None:
        while True:
            due = trio.current_time() + 0.002
            await trio.sleep_until(due)
            late.append(trio.current_time() - due)

    async def look_up() -> None:
        nonlocal timeouts
        while True:
            with trio.move_on_after(0.05) as scope:
                for _ in range(3):
                    await trio.sleep(0.005)
            timeouts += scope.cancelled_caught

    shapes = RNG.permutation([(b, n) for b in (1, 2, 3) for n in range(4, 140, 2)]).tolist()
    async with mlrt.open_runtime(1) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        nursery.start_soon(look_up)
        for shape in shapes:
            await runtime.run(program, harness.minilm_inputs(*shape))
        nursery.cancel_scope.cancel()
    p99, worst = map(harness.seconds, np.percentile(late, [99, 100]))
    print(
        f"Over {len(shapes)} new shapes from cold, a timer is {p99} late at p99 and {worst} at "
        f"worst. {timeouts} lookups of 15 ms ran out of their 50 ms."
    )


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def memory() -> None:
    weights = RNG.standard_normal((32, 32), np.float32) / 6

    def attend(x: Any) -> Any:
        for _ in range(4):
            x = np.tanh(mlrt.nn.softmax(x @ weights @ np.swapaxes(x, 1, 2)) @ x @ weights)
        return x

    program = mlrt.trace(attend, mlrt.TensorSpec(("batch", "length", 32), "float32"))
    shapes, sizes = RNG.permutation([(b, n) for b in range(1, 101) for n in range(1, 101)]), []
    for part in np.split(shapes, 10):
        for batch, length in part:
            program.run_sync(np.ones((batch, length, 32), np.float32))
        sizes.append(f"{resident_mb():.0f}")
    print(f"Resident MB after each 1,000 of 10,000 shapes: {', '.join(sizes)}.")


def images(*shape: int) -> Feed:
    return {"x": RNG.random(shape, np.float32)}


def sentence(phonemes: int) -> Feed:
    no_noise = np.array([0, 1, 0], np.float32)  # So that both sides give the same sound.
    ids = RNG.integers(1, 100, (1, phonemes))
    return {"input": ids, "input_lengths": np.array([phonemes]), "scales": no_noise}


def piper(label: str) -> None:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    feeds = list(map(sentence, RNG.permutation(np.arange(25, 175, 5)).tolist()))
    new_shapes(label, hf_hub_download("rhasspy/piper-voices", voice), sentence(62), feeds)


def rows() -> Iterator[tuple[str, Callable[[str], object]]]:
    """Yield each row's label, and a function that takes it and prints the row."""
    queries = [harness.minilm_inputs(1, n) for n in RNG.permutation(np.arange(4, 68))]
    minilm = partial(new_shapes, first=harness.minilm_inputs(1, 70), feeds=queries)
    lengths = [{"batch_size": 1, "sequence_length": 100}]
    path, quantized = harness.minilm_path(), harness.minilm_path("model_quantized")
    yield "MiniLM, 64 lengths from 4 to 67", partial(minilm, path=path)
    yield "MiniLM, after `warm_up`", partial(minilm, path=path, warm_up=lengths)
    yield (
        "MiniLM int8, after `warm_up`",
        partial(minilm, path=quantized, warm_up=lengths, agrees=are_correlated),
    )
    yield "a piper voice, 30 lengths from 25 to 170", piper
    if not (zoo := os.environ.get("MLRT_TEST_ZOO")):
        return
    sides = range(160, 321, 32)
    sizes = RNG.permutation([(height, width) for height in sides for width in sides])
    feeds, path = [images(1, 3, *size) for size in sizes], f"{zoo}/ppocr_v2_det.onnx"
    yield (
        "ppocr_v2_det, 36 sizes from 160 to 320",
        partial(new_shapes, path=path, first=images(1, 3, 352, 352), feeds=feeds),
    )
    feed = images(6, 3, 32, 317)
    yield "ppocr_rec, with LSTMs", partial(one_shape, path=f"{zoo}/ppocr_rec.onnx", feed=feed)
    specs = mlrt.load(path := f"{zoo}/gtcrn.onnx").inputs
    feed = {name: RNG.random(spec.shape, np.float32) for name, spec in specs.items()}
    yield "gtcrn, with GRUs", partial(one_shape, path=path, feed=feed)
    yield "mww_vad, with variables", partial(frames, path=f"{zoo}/mww_vad.tflite")


def is_selected(label: str) -> bool:
    return not sys.argv[1:] or any(word in label for word in sys.argv[1:])


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    if is_selected("lateness"):  # It goes first, while the process is cold.
        trio.run(lateness)
    print("| work | mlrt | peer | ratio | repeated | a new shape adds |\n|---|---|---|---|---|---|")
    for label, run in rows():
        if is_selected(label):
            run(label)
    if is_selected("memory"):
        memory()
