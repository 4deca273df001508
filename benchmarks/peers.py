"""The other runtimes that can run a model file: onnxruntime, OpenVINO and LiteRT.

OpenVINO is optional. Install it without its telemetry: `pip install --no-deps openvino`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness

Feed = dict[str, np.ndarray]
Peer = Callable[[], list[np.ndarray]]  # Runs the model on one feed, and returns its outputs.


def litert(path: Path, feed: Feed, threads: int, reference: bool = False) -> Peer:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    peer = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    peer.allocate_tensors()
    ports = [port["index"] for port in peer.get_input_details()]
    inputs = list(zip(ports, feed.values(), strict=True))
    outputs = [port["index"] for port in peer.get_output_details()]
    resets = "lstm" in path.stem  # mlrt starts each call of a fused LSTM from zeros.

    def invoke() -> list[np.ndarray]:
        if resets:
            peer.reset_all_variables()
        for index, x in inputs:
            peer.set_tensor(index, x)
        peer.invoke()
        return [peer.get_tensor(index) for index in outputs]

    return invoke


def openvino(path: Path, feed: Feed, threads: int) -> Peer:
    """OpenVINO in float32, compiled for exactly the shapes of `feed`."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({index: list(x.shape) for index, x in enumerate(feed.values())})
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    options |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    request, inputs = (
        core.compile_model(model, "CPU", options).create_infer_request(),
        [*feed.values()],
    )
    return lambda: list(request.infer(inputs, share_inputs=True).values())


def oracle(path: Path, feed: Feed) -> list[np.ndarray]:
    """The right outputs. LiteRT's default kernels round integers in their own way."""
    if path.suffix == ".tflite":
        return litert(path, feed, 1, reference=True)()
    return harness.session(str(path), 1).run(None, feed)


def in_qdq_form(source: Path, feed: Feed, folder: str | Path, **options: Any) -> Path:
    """Quantize a model with onnxruntime. Calibrating on noise spoils only its accuracy."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    quantization.quantize_static(source, path := Path(folder) / "qdq.onnx", Reader(), **options)
    return path


def all_for(path: Path, feed: Feed, threads: int) -> dict[str, Peer]:
    """Return the format's own runtime, and OpenVINO if it runs the model and roughly agrees."""
    if path.suffix == ".tflite":
        name, own = "LiteRT", litert(path, feed, threads)
    else:
        name, own = "onnxruntime", partial(harness.session(str(path), threads).run, None, feed)
    try:
        other = openvino(path, feed, threads)
        pairs = list(zip(other(), own(), strict=True))
    except (ImportError, RuntimeError) as error:
        print(f"OpenVINO is left out for {path.name}: {str(error)[:60]!r}", file=sys.stderr)
        return {name: own}
    for got, want in pairs:
        want = want.astype(float)
        if got.shape != want.shape or np.abs(got - want).mean() > 0.05 * np.abs(want).max():
            print(f"OpenVINO is left out for {path.name}: its results differ", file=sys.stderr)
            return {name: own}
    return {name: own, "OpenVINO": other}
