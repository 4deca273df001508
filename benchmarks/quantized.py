"""MiniLM with 8-bit and 4-bit weights, and models in QDQ form: speed and accuracy.

ResNet-50 is exported from PyTorch, and kept in MLRT_EXPORTS if that is set.
"""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

import mlrt
from benchmarks import harness, peak_memory, peers
from tests.frontends.onnx import large_models

BLOCK = 32  # The 4-bit weights that share a scale.
# A peer may round differently or saturate, so this shows only that both sides ran the same model.
_MIN_CORRELATION = 0.8


def agreement(path: str) -> None:
    """Compare token vectors with onnxruntime's: mlrt's, and its own without optimization."""
    program, rng = mlrt.load(path), np.random.default_rng(1)
    peer, plain = harness.session(path, 1), harness.session(path, 1, optimize=False)
    cosines: dict[str, list[np.ndarray]] = {"mlrt": [], "onnxruntime, unoptimized": []}
    for _ in range(100):
        ids = rng.integers(1000, 30000, (1, rng.integers(8, 129)))
        inputs = harness.minilm_inputs(*ids.shape) | {"input_ids": ids}
        outputs = (
            *peer.run(None, inputs),
            *program.run_sync(inputs).values(),
            *plain.run(None, inputs),
        )
        want, *others = (y[0] / np.linalg.norm(y[0], axis=1, keepdims=True) for y in outputs)
        for per_input, got in zip(cosines.values(), others, strict=True):
            per_input.append(np.vecdot(got, want))
    for name, per_input in cosines.items():
        tokens, worst = np.concatenate(per_input), min(map(np.mean, per_input))
        print(
            f"{name}: cosine {tokens.min():.3f} at least, {tokens.mean():.4f} on average,", end=" "
        )
        print(f"{worst:.3f} on average for the worst input")


def with_4_bit_weights(folder: str, accuracy_level: int) -> str:
    """Save MiniLM with MatMulNBits for its products with weights, and return the file's path.

    As with onnxruntime's symmetric quantizer, a block's largest weight becomes -8 steps.
    """
    model = onnx.load(harness.minilm_path())
    initializers = {x.name: x for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type != "MatMul" or (name := node.input[1]) not in initializers:
            continue
        depth, columns = initializers[name].dims
        blocks = numpy_helper.to_array(initializers[name]).T.reshape(columns, -1, BLOCK)
        scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8
        codes = np.clip(np.rint(blocks / scales) + 8, 0, 15).astype(np.uint8)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        initializers[name].CopyFrom(numpy_helper.from_array(packed, name))
        model.graph.initializer.append(numpy_helper.from_array(scales[..., 0], f"{name}_scales"))
        node.op_type, node.domain = "MatMulNBits", "com.microsoft"
        node.input.append(f"{name}_scales")
        sizes = {"K": depth, "N": columns, "block_size": BLOCK, "accuracy_level": accuracy_level}
        node.attribute.extend(helper.make_attribute(*item) for item in sizes.items())
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    path = str(Path(folder) / f"minilm_4_bits_level_{accuracy_level}.onnx")
    onnx.save(model, path)
    return path


def speed(name: str, path: str, lengths: list[int]) -> None:
    """Time one input of each length, and compare each side's distance from the float32 model."""
    loaded, exact = mlrt.load(path), harness.session(harness.minilm_path(), 1)
    for threads in (1, 2):
        peer = harness.session(path, threads)
        with harness.on_workers(loaded, threads) as program:
            for length in lengths:
                inputs = harness.minilm_inputs(1, length)
                runs = partial(program.run_sync, inputs), partial(peer.run, None, inputs)
                ours, theirs = harness.compare(*runs, repeat=5)
                what = f"{name}, 1x{length}, {threads} thread{'s' * (threads > 1)}"
                harness.report(what, ours, "onnxruntime", theirs)
    errors = np.zeros(2)
    for length in range(8, 129, 8):
        inputs = harness.minilm_inputs(1, length)
        (want,) = exact.run(None, inputs)
        outputs = *loaded.run_sync(inputs).values(), *peer.run(None, inputs)
        errors += [np.square(y - want).sum() for y in outputs]
    print(f"{name}: {np.sqrt(errors[0] / errors[1]):.2f} times onnxruntime's error")


def qdq_speed(name: str, path: Path, feed: dict[str, np.ndarray]) -> None:
    loaded = mlrt.load(path)
    for threads in (1, 2):
        others = peers.all_for(path, feed, threads)
        with harness.on_workers(loaded, threads) as program:
            (got,), (want,) = program.run_sync(feed).values(), others["onnxruntime"]()
            assert np.corrcoef(got.ravel(), want.ravel())[0, 1] > _MIN_CORRELATION, name
            ours, *theirs = harness.compare(
                partial(program.run_sync, feed),
                *others.values(),
                repeat=3,
                settle_s=harness.SETTLE_S * (threads > 1),
            )
        best, peer = min(zip(theirs, others, strict=True))
        harness.report(f"{name}, {threads} thread{'s' * (threads > 1)}", ours, peer, best)


def qdq_models(folder: str) -> None:
    """Time MiniLM, and ResNet-50 with two of the settings of onnxruntime's quantizer."""
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    feed = harness.minilm_inputs(1, 128)
    products = {"op_types_to_quantize": ["MatMul"], **unsigned}
    path = peers.in_qdq_form(Path(harness.minilm_path()), feed, folder, **products)
    qdq_speed("MiniLM QDQ, 1x128", path, feed)
    try:
        resnet = peak_memory.resnet(Path(folder))
    except ImportError as error:
        print(f"ResNet-50 is left out: {error}")
        return
    feed = {"pixel_values": large_models.noise(1, 3, 224, 224)}
    for name, options in {
        "int8": {},
        "uint8 per channel": {"per_channel": True, **unsigned},
    }.items():
        path = peers.in_qdq_form(resnet, feed, folder, **options)
        qdq_speed(f"ResNet-50 QDQ, {name}", path, feed)


if __name__ == "__main__":
    speed("int8", harness.minilm_path("model_quantized"), [4, 16, 67, 128])
    with tempfile.TemporaryDirectory() as temporary:
        for level in (0, 4):
            speed(f"4-bit, accuracy level {level}", with_4_bit_weights(temporary, level), [16, 128])
        qdq_models(temporary)
    agreement(harness.minilm_path("model_quantized"))
