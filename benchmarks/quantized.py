"""Quantized MiniLM beside onnxruntime, and the TFLite models of MLRT_TEST_MODELS beside LiteRT."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from huggingface_hub import hf_hub_download

import mlrt
from benchmarks import harness


def invoke(peer: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
    peer.reset_all_variables()
    for detail, x in zip(peer.get_input_details(), inputs, strict=True):
        peer.set_tensor(detail["index"], x)
    peer.invoke()
    return [peer.get_tensor(detail["index"]) for detail in peer.get_output_details()]


def tflite(path: Path) -> None:
    reference, default = peers = [
        Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
        for kernels in (OpResolverType.BUILTIN_REF, OpResolverType.AUTO)
    ]
    for peer in peers:
        peer.allocate_tensors()
    noise = np.random.default_rng(0).uniform
    inputs = [np.asarray(noise(0, 99, d["shape"]), d["dtype"]) for d in default.get_input_details()]
    with harness.on_workers(mlrt.load(path), 1) as program:
        ours = partial(program.run_sync, *inputs)
        for got, want in zip(ours().values(), invoke(reference, inputs), strict=True):
            np.testing.assert_allclose(got, want, 0, 1e-3 * np.abs(want).max())
        sides = ours, *(partial(invoke, peer, inputs) for peer in peers)
        taken, *theirs = harness.compare(*sides, repeat=2, rounds=7, settle_s=0)
    for name, time in zip(("reference kernels", "LiteRT"), theirs, strict=True):
        harness.report(path.stem, taken, name, time)


def agreement(path: str) -> None:
    """How near to onnxruntime's tokens ours are, and its own are when it does not optimize."""
    program, chance = mlrt.load(path), np.random.default_rng(1)
    peer, plain = harness.session(path, 1), harness.session(path, 1, optimize=False)
    cosines: dict[str, list[np.ndarray]] = {"mlrt": [], "onnxruntime, unoptimized": []}
    for _ in range(100):
        ids = chance.integers(1000, 30000, (1, chance.integers(8, 129)))
        inputs = harness.minilm_inputs(*ids.shape) | {"input_ids": ids}
        outputs = (
            *peer.run(None, inputs),
            *program.run_sync(inputs).values(),
            *plain.run(None, inputs),
        )
        want, *others = (y[0] / np.linalg.norm(y[0], axis=1, keepdims=True) for y in outputs)
        for found, got in zip(cosines.values(), others, strict=True):
            found.append(np.vecdot(got, want))
    for name, found in cosines.items():
        tokens, worst = np.concatenate(found), min(map(np.mean, found))
        print(
            f"{name}: cosine {tokens.min():.3f} at least, {tokens.mean():.4f} on average,", end=" "
        )
        print(f"{worst:.3f} on average for the worst input")


def minilm(path: str) -> None:
    peer = harness.session(path, 1)
    with harness.on_workers(mlrt.load(path), 1) as program:
        for length in (16, 128):
            inputs = harness.minilm_inputs(1, length)
            ours, theirs = partial(program.run_sync, inputs), partial(peer.run, None, inputs)
            (got,), (want,) = ours().values(), theirs()
            assert np.corrcoef(got.ravel(), want.ravel())[0, 1] > 0.99  # Roundings may differ.
            times = harness.compare(ours, theirs, repeat=3, settle_s=0)
            harness.report(f"quantized MiniLM 1x{length}", times[0], "onnxruntime", times[1])


def main() -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    agreement(model)
    minilm(model)
    if folder := os.environ.get("MLRT_TEST_MODELS"):
        for path in sorted(Path(folder).glob("*.tflite")):
            tflite(path)


if __name__ == "__main__":
    main()
