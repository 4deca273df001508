"""Padded batches, whose masked positions mlrt skips: a reranker, and mean pooling around MiniLM.

    python -m benchmarks.masks [CROSS_ENCODER.onnx]

The default cross-encoder is the hub's export of cross-encoder/ms-marco-MiniLM-L6-v2.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import mlrt
from benchmarks import harness

ROWS, LENGTH = 16, 128
LENGTHS = np.array([128, 23, 61, 88, 35, 47, 102, 19, 54, 71, 40, 96, 28, 66, 57, 48])  # 47% full.

Inputs = dict[str, np.ndarray]


def padded_inputs(lengths: np.ndarray) -> Inputs:
    inputs = harness.minilm_inputs(ROWS, LENGTH)
    mask = (np.arange(LENGTH) < lengths[:, None]).astype(np.int64)
    return inputs | {"input_ids": inputs["input_ids"] * mask, "attention_mask": mask}


def mean_pool(hidden: Any, mask: Any) -> Any:
    weights = mask[:, :, None].astype(np.float32)
    return (hidden * weights).sum(1) / np.maximum(weights.sum(1), 1e-9)


def with_mean_pooling(encoder: mlrt.Program) -> mlrt.Program:
    def embed(input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        (hidden,) = encoder.run_sync(input_ids, attention_mask, token_type_ids).values()
        return mean_pool(hidden, attention_mask)

    return mlrt.trace(embed, *[mlrt.TensorSpec(("rows", "length"), "int64")] * 3)


def peers_of(path: str, threads: int) -> dict[str, Callable[[Inputs], np.ndarray]]:
    session = harness.session(path, threads)
    peers = {"onnxruntime": lambda inputs: session.run(None, inputs)[0]}
    if importlib.util.find_spec("openvino"):
        import openvino

        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
        peers["OpenVINO"] = lambda inputs: request.infer(inputs)[0]
    return peers


def measure(name: str, path: str, pools: bool) -> None:
    """Time a padded batch and a full one, against the fastest peer."""
    loaded = with_mean_pooling(mlrt.load(path)) if pools else mlrt.load(path)

    def run_peer(peer: Callable[[Inputs], np.ndarray], inputs: Inputs) -> np.ndarray:
        return mean_pool(peer(inputs), inputs["attention_mask"]) if pools else peer(inputs)

    for threads in (1, 2):
        peers = peers_of(path, threads)
        with harness.on_workers(loaded, threads) as program:
            for lengths in (LENGTHS, np.full(ROWS, LENGTH)):
                inputs = {name: padded_inputs(lengths)[name] for name in program.input_names}
                runs = [partial(run_peer, peer, inputs) for peer in peers.values()]
                (result,) = program.run_sync(inputs).values()
                np.testing.assert_allclose(result, runs[0](), atol=1e-4)
                ours, *theirs = harness.compare(partial(program.run_sync, inputs), *runs, rounds=5)
                fastest, peer = min(zip(theirs, peers, strict=True))
                what = f"{lengths.mean() / LENGTH:.0%} full, {threads} thread{'s' * (threads > 1)}"
                harness.report(f"{name}, {what}", ours, peer, fastest)


if __name__ == "__main__":
    measure("MiniLM, pooled", harness.minilm_path(), pools=True)
    try:
        (reranker,) = sys.argv[1:] or [
            hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", "onnx/model.onnx")
        ]
    except OSError as error:
        print(f"The cross-encoder cannot be downloaded, so give the path of an export: {error}")
    else:
        measure("cross-encoder", reranker, pools=False)
