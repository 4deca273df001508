"""Models with onnxruntime's fused operators, beside their plain exports and onnxruntime.

MiniLM is optimised here. For the decoders, MLRT_TEST_DECODERS names the folder that
`export_decoders` has filled. Add these two to it, which have GroupQueryAttention:

    pip install onnxruntime-genai torch transformers onnx-ir
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -e cpu \\
        -p fp32 -o FOLDER/smol_gqa
    (and the same with `-p int4 -o FOLDER/smol_gqa_q4`)

Everything runs on one thread. Arguments select sections: encoder or decoder.
"""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.transformers import optimizer

import mlrt
from benchmarks import decoders, harness, masks
from benchmarks.decoders import Feed

HEADER = "| {} | fused | plain | onnxruntime, fused | fused / plain | fused / onnxruntime |"
DECODERS = {"float32": ("smol_gqa", "smol.onnx"), "4-bit": ("smol_gqa_q4", "smol_q4.onnx")}
OUTPUTS = ["logits", *(f"present.{name}" for name in decoders.CACHES)]


def print_row(label: str, times: Sequence[float]) -> None:
    ratios = (f"{times[0] / other:.2f}" for other in times[1:])
    print(f"| {' | '.join([label, *map(harness.seconds, times), *ratios])} |", flush=True)


def as_declared(program: mlrt.Program, feed: Feed) -> Feed:
    """The optimiser makes integer inputs int32, and the builder drops position_ids."""
    return {name: feed[name].astype(x.dtype, copy=False) for name, x in program.inputs.items()}


def encoder() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/minilm.onnx"
        # The default options give the same fused operators, but need PyTorch and SymPy.
        options = optimizer.FusionOptions("bert")
        options.enable_shape_inference = False
        model = optimizer.optimize_model(harness.minilm_path(), "bert", 0, 0, options, opt_level=0)
        counts = model.get_fused_operator_statistics()
        assert (counts["EmbedLayerNormalization"], counts["Attention"]) == (1, 6), counts
        model.save_model_to_file(path)
        session, loaded = harness.session(path, 1), mlrt.load(path)
    both = [loaded, mlrt.load(harness.minilm_path())]

    def measure(label: str, programs: list[mlrt.Program], feed: Feed, pools: bool) -> None:
        def peer(feed: Feed = as_declared(loaded, feed)) -> np.ndarray:  # noqa: B008
            (hidden,) = session.run(None, feed)
            return masks.mean_pool(hidden, feed["attention_mask"]) if pools else hidden

        with (
            harness.on_workers(programs[0], 1) as fused,
            harness.on_workers(programs[1], 1) as plain,
        ):
            runs = [partial(x.run_sync, as_declared(x, feed)) for x in (fused, plain)]
            np.testing.assert_allclose(*runs[0]().values(), peer(), atol=1e-4)
            repeat = max(1, 256 // feed["input_ids"].size)
            print_row(label, harness.compare(*runs, peer, repeat=repeat, rounds=9, settle_s=0))

    print(HEADER.format("MiniLM"))
    for batch, length in ((1, 16), (1, 128), (8, 128)):
        measure(f"{batch} x {length}", both, harness.minilm_inputs(batch, length), pools=False)
    pooled = list(map(with_mean_pooling, both))
    measure("pooled, 16 x 128, 47% full", pooled, masks.padded_inputs(masks.LENGTHS), pools=True)


def with_mean_pooling(program: mlrt.Program) -> mlrt.Program:
    def embed(
        input_ids: np.ndarray, attention_mask: np.ndarray, token_type_ids: np.ndarray
    ) -> np.ndarray:
        (hidden,) = program(input_ids, attention_mask, token_type_ids).values()
        return masks.mean_pool(hidden, attention_mask)

    dtype = program.inputs["input_ids"].dtype
    return mlrt.trace(embed, *[mlrt.TensorSpec(("rows", "length"), dtype)] * 3)


def step_of(program: mlrt.Program) -> Callable[[Feed], list[np.ndarray]]:
    names = list(program.inputs)

    def step(feed: Feed) -> list[np.ndarray]:
        outputs = program.run_sync({name: feed[name] for name in names})
        return [outputs[name] for name in OUTPUTS]

    return step


def compare_decoders(precision: str, fused_path: Path, plain_path: Path) -> None:
    ids, session = decoders.text(500), harness.session(str(fused_path), 1)
    names = [x.name for x in session.get_inputs()]
    with (
        harness.on_workers(mlrt.load(fused_path), 1) as fused,
        harness.on_workers(mlrt.load(plain_path), 1) as plain,
    ):
        runs = [
            step_of(fused),
            step_of(plain),
            lambda feed: session.run(OUTPUTS, {name: feed[name] for name in names}),
        ]
        for context in (20, 400):
            readers = [decoders.Reader(run, ids, context) for run in runs]
            times = harness.compare(*(x.step for x in readers), repeat=4, rounds=11, settle_s=0)
            # With 4-bit weights, the engines also round activations, each in its own way.
            error = readers[0].error(readers[2]) / np.std(readers[2].logits)
            assert error < (1e-4 if precision == "float32" else 0.1), error
            print_row(f"{precision}, a token after {context}", times)
        prompts = [partial(run, decoders.feed_of(ids[:, :200], decoders.EMPTY)) for run in runs]
        print_row(f"{precision}, a prompt of 200", harness.compare(*prompts, rounds=3, settle_s=0))


def decoder() -> None:
    folder = Path(os.environ.get("MLRT_TEST_DECODERS", ""))
    print(HEADER.format("SmolLM2-135M"))
    for precision, (fused, plain) in DECODERS.items():
        if (path := folder / fused / "model.onnx").exists():
            compare_decoders(precision, path, folder / plain)
        else:
            print(f"Skipped: MLRT_TEST_DECODERS has no {fused}. See this file's docstring.")


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    logging.getLogger("onnx_model").setLevel(logging.ERROR)
    sections = [encoder, decoder]
    for section in [x for x in sections if x.__name__ in sys.argv] or sections:
        section()
