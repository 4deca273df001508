"""Decoders beside onnxruntime: a token, a prompt, and generations that share their steps.

MLRT_TEST_DECODERS names the folder that `export_decoders` has filled. Arguments select sections:
tokens, prompts, whisper or generations, and precisions such as int8.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import trio

import mlrt
from benchmarks import harness

Feed = dict[str, np.ndarray]
# For each precision: its file, and the bytes that it stores for a weight, with its scales.
PRECISIONS = {
    "float32": ("smol.onnx", 4),
    "float16": ("smol_f16.onnx", 2),
    "int8": ("smol_int8.onnx", 1),
    "4-bit": ("smol_q4.onnx", 0.5 + 4 / 32),
}
WEIGHTS = 134_479_872  # In SmolLM2-135M's matrix products.
LAYERS, HEADS, WIDTH = 30, 3, 64
CACHES = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
EMPTY = [np.zeros((1, HEADS, 0, WIDTH), np.float32)] * len(CACHES)
STEPS, ROUNDS = 4, 7  # Each round of each side takes so many steps, all with new shapes.


def text(length: int) -> np.ndarray:
    """Return the first tokens of this project's architecture notes."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    manual = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
    tokenizer = Tokenizer.from_file(path)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    return np.array([list(tokenizer.encode(manual).ids)[:length]])


def feed_of(ids: Any, cache: list[Any]) -> Feed:
    past, count = cache[0].shape[2], ids.shape[1]
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, past + count), np.int64, like=ids),
        "position_ids": (np.arange(count, like=ids) + past)[None],
    } | {f"past_key_values.{name}": x for name, x in zip(CACHES, cache, strict=True)}


def outputs_of(program: mlrt.Program) -> Callable[[Feed], list[np.ndarray]]:
    return lambda feed: list(program.run_sync(feed).values())


class Reader:
    """Takes a text through a decoder, a token at a time after the first `context`."""

    def __init__(self, run: Callable[[Feed], list[np.ndarray]], ids: np.ndarray, context: int):
        self._run, self._ids, self.logits = run, ids, []
        _, *self._cache = run(feed_of(ids[:, :context], EMPTY))

    def step(self) -> None:
        position = self._cache[0].shape[2]
        feed = feed_of(self._ids[:, position : position + 1], self._cache)
        logits, *self._cache = self._run(feed)
        self.logits.append(logits[0, 0])

    def error(self, exact: Reader) -> float:
        return float(np.sqrt(np.mean(np.square(np.subtract(self.logits, exact.logits)))))


def bandwidth(threads: int) -> float:
    """Return the bytes a second at which so many threads read memory."""
    arrays = [np.ones(1 << 26, np.int64) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        (seconds,) = harness.compare(lambda: list(pool.map(np.max, arrays)), rounds=5, settle_s=0)
    return sum(x.nbytes for x in arrays) / seconds


def tokens(folder: Path, precisions: list[str]) -> None:
    steps, exact = (STEPS + 1) * ROUNDS, {}
    ids, rates = text(400 + steps), {threads: bandwidth(threads) for threads in (1, 2)}
    print(f"Memory is read at {rates[1] / 1e9:.1f} GB/s, or {rates[2] / 1e9:.1f} on two threads.")
    reference = partial(harness.session(str(folder / "smol.onnx"), 2).run, None)
    for context in (20, 400):
        exact[context] = Reader(reference, ids, context)
        for _ in range(steps):
            exact[context].step()
    del reference
    print("| weights | threads | context | mlrt | peer | ratio | of bandwidth | error ratio |")
    for precision in precisions:
        file, weight_bytes = PRECISIONS[precision]
        loaded = mlrt.load(folder / file)
        for threads in (1, 2):
            session = harness.session(str(folder / file), threads)
            with harness.on_workers(loaded, threads) as program:
                for context in (20, 400):
                    runs = outputs_of(program), partial(session.run, None)
                    ours, theirs = (Reader(run, ids, context) for run in runs)
                    times = harness.compare(ours.step, theirs.step, repeat=STEPS, rounds=ROUNDS)
                    if precision == "float32":
                        assert np.array_equal(*(np.argmax(x.logits, 1) for x in (ours, theirs)))
                        error = "same tokens"
                    else:
                        error = f"{ours.error(exact[context]) / theirs.error(exact[context]):.2f}"
                    share = WEIGHTS * weight_bytes / times[0] / rates[threads]
                    print_row([precision, threads, context], times, f"{share:.0%}", error)


def print_row(labels: list[Any], times: list[float], *others: str) -> None:
    cells = [*labels, *map(harness.seconds, times), f"{times[0] / times[1]:.2f}", *others]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def prompts(folder: Path, precisions: list[str]) -> None:
    feed = feed_of(text(400), EMPTY)
    print("| weights | threads | mlrt, 400 tokens | peer | ratio |")
    for precision, threads in itertools.product(precisions, (1, 2)):
        path = str(folder / PRECISIONS[precision][0])
        with harness.on_workers(mlrt.load(path), threads) as program:
            runs = outputs_of(program), partial(harness.session(path, threads).run, None)
            assert np.corrcoef(*(run(feed)[0][0, -32:].ravel() for run in runs))[0, 1] > 0.8
            times = harness.compare(*(partial(run, feed) for run in runs), rounds=3)
        print_row([precision, threads], times)


def whisper(folder: Path, _: list[str]) -> None:
    rng, path = np.random.default_rng(0), str(folder / "whisper_decoder.onnx")
    loaded = mlrt.load(path)
    first = {"input_ids": np.array([[440]])} | {
        name: rng.standard_normal((1, 6, 1500 if "encoder" in name else 20, 64), np.float32)
        for name in loaded.inputs
        if name != "input_ids"
    }

    def stepper(run: Callable[[Feed], list[np.ndarray]]) -> Callable[[], np.ndarray]:
        feed, growing = dict(first), [name for name in first if ".decoder." in name]

        def step() -> np.ndarray:
            logits, *cache = run(feed)
            feed.update(zip(growing, cache, strict=True))
            return logits

        return step

    for threads in (1, 2):
        with harness.on_workers(loaded, threads) as program:
            runs = outputs_of(program), partial(harness.session(path, threads).run, None)
            sides = list(map(stepper, runs))
            times = harness.compare(*sides, repeat=STEPS)
            np.testing.assert_allclose(*(step() for step in sides), atol=0.02)
        print_row(["whisper-tiny's decoder", threads], times)


def greedy_step(decoder: mlrt.Program, ids: Any, cache: list[Any]) -> tuple[Any, list[Any]]:
    logits, *cache = decoder(feed_of(ids, cache)).values()
    return np.argmax(logits[:, -1:], -1), cache


def as_one_program(decoder: mlrt.Program) -> mlrt.Program:
    def generate(prompt: Any, count: Any) -> Any:
        def step(state: Any) -> Any:
            token, cache = greedy_step(decoder, *state[1:])
            mlrt.emit(token)
            return state[0] + 1, token, cache

        token, cache = greedy_step(decoder, prompt, EMPTY)
        mlrt.emit(token)
        return mlrt.while_loop(lambda state: state[0] < count, step, (1, token, cache))[0]

    return mlrt.trace(generate, mlrt.TensorSpec((1, "length"), "int64"), np.int64(1))


async def streamed(program: mlrt.Program, prompt: np.ndarray, count: int) -> list[int]:
    async with program.stream(prompt, count) as items:
        return [token.item() async for token in items]


async def stepped(decoder: mlrt.Program, ids: np.ndarray, count: int) -> list[int]:
    cache, made = EMPTY, []
    for _ in range(count):
        logits, *cache = (await decoder.run(feed_of(ids, cache))).values()
        made.append((ids := np.argmax(logits[:, -1:], -1)).item())
    return made


async def compare_generations(label: str, client: Any, program: mlrt.Program, workers: int) -> None:
    """Time eight generations, of different prompts and lengths: in turn, and all at once."""
    ids, merged = text(200), {}
    jobs = [(ids[:, 20 * n : 20 * n + 17 + 2 * n], 40 + 3 * n) for n in range(8)]

    async def run_merged(index: int) -> None:
        merged[index] = await client(batched, *jobs[index])

    async with mlrt.open_runtime(workers) as runtime:
        program = program.with_options(runtime=runtime)
        batched = program.batched()
        for _ in range(2):  # The first round plans.
            start = time.perf_counter()
            async with trio.open_nursery() as nursery:
                for index in range(len(jobs)):
                    nursery.start_soon(run_merged, index)
            merged_s = time.perf_counter() - start
        await client(program, jobs[0][0], 3)
        start = time.perf_counter()
        alone = [await client(program, *job) for job in jobs]
        alone_s = time.perf_counter() - start
    assert alone == [merged[index] for index in range(len(jobs))]
    count = sum(map(len, alone))
    rates = f"{count / merged_s:.0f} | {count / alone_s:.0f} | {alone_s / merged_s:.1f}"
    print(f"| {label} | {workers} | {rates} |", flush=True)


def generations(folder: Path, precisions: list[str]) -> None:
    print("| eight generations | threads | tokens a second, merged | in turn | times |")
    for precision in precisions:
        decoder = mlrt.load(folder / PRECISIONS[precision][0])
        forms = [("one program", streamed, as_one_program(decoder))]
        forms += [("a call for each step", stepped, decoder)] * (precision == "float32")
        for (form, client, program), workers in itertools.product(forms, (1, 2)):
            trio.run(compare_generations, f"{precision}, {form}", client, program, workers)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    if not (folder := os.environ.get("MLRT_TEST_DECODERS")):
        print("Skipped: set MLRT_TEST_DECODERS to a folder that export_decoders has filled.")
        sys.exit()
    sections = [tokens, prompts, whisper, generations]
    for section in [x for x in sections if x.__name__ in sys.argv] or sections:
        section(Path(folder), [name for name in PRECISIONS if name in sys.argv] or list(PRECISIONS))
