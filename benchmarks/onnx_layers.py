"""Single ONNX layers beside onnxruntime, on one thread; and how loading grows with the graph."""

from __future__ import annotations

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

import mlrt
from benchmarks import harness

_SAME = {"auto_pad": "SAME_UPPER"}
# The operator, the shapes of its input and its weights, and its attributes.
LAYERS: dict[str, tuple[str, list[tuple[int, ...]], dict[str, Any]]] = {
    "Conv 3x3, 64 channels of 56x56": ("Conv", [(1, 64, 56, 56), (64, 64, 3, 3)], _SAME),
    "Conv 3x3, 512 channels of 7x7": ("Conv", [(1, 512, 7, 7), (512, 512, 3, 3)], _SAME),
    "Conv 1x1, 256 channels of 56x56": ("Conv", [(1, 256, 56, 56), (64, 256, 1, 1)], {}),
    "Conv 7x7 by 2, 3 channels of 224x224": (
        "Conv",
        [(1, 3, 224, 224), (64, 3, 7, 7)],
        {"strides": [2, 2], **_SAME},
    ),
    "Conv depthwise, 144 channels of 56x56": (
        "Conv",
        [(1, 144, 56, 56), (144, 1, 3, 3)],
        {"group": 144, **_SAME},
    ),
    "Conv 7, 64 channels of 16,000": ("Conv", [(1, 64, 16000), (64, 64, 7)], _SAME),
    "ConvTranspose 16 by 8, 128 channels of 800": (
        "ConvTranspose",
        [(1, 128, 800), (128, 64, 16)],
        {"strides": [8]},
    ),
    "MaxPool 3x3 by 2, 64 channels of 112x112": (
        "MaxPool",
        [(1, 64, 112, 112)],
        {"kernel_shape": [3, 3], "strides": [2, 2], **_SAME},
    ),
    "LSTM, 200 steps of 256": (
        "LSTM",
        [(200, 1, 256), (1, 1024, 256), (1, 1024, 256)],
        {"hidden_size": 256},
    ),
    "GRU, 100 steps of 16x256": (
        "GRU",
        [(100, 16, 256), (1, 768, 256), (1, 768, 256)],
        {"hidden_size": 256, "linear_before_reset": 1},
    ),
}


def _save(path: Path, nodes: list[Any], shape: Any, weights: list[np.ndarray]) -> Path:
    stored = [numpy_helper.from_array(w, f"w{index}") for index, w in enumerate(weights)]
    inputs = [helper.make_tensor_value_info("x", 1, shape)]
    graph = helper.make_graph(
        nodes, "g", inputs, [ValueInfoProto(name=nodes[-1].output[0])], stored
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return path


def _time_layer(path: Path, what: str) -> None:
    operator, shapes, attributes = LAYERS[what]
    x, *weights = (np.random.default_rng(0).standard_normal(s, np.float32) / 16 for s in shapes)
    names = ["x", *(f"w{index}" for index in range(len(weights)))]
    _save(path, [helper.make_node(operator, names, ["y"], **attributes)], x.shape, weights)
    with harness.on_workers(mlrt.load(path), 1) as program:
        ours = partial(program.run_sync, x)
        theirs = partial(harness.session(str(path), 1).run, None, {"x": x})
        np.testing.assert_allclose(ours()["y"], theirs()[0], atol=1e-4, rtol=0)
        times = harness.compare(ours, theirs, repeat=3, rounds=5)
    harness.report(what, times[0], "onnxruntime", times[1])


def _time_loading(path: Path, count: int) -> None:
    names = ["x", *(f"v{index}" for index in range(count))]
    operators = ["Add", "MatMul", "Mul", "Sub"] * count
    nodes = [helper.make_node(operators[i], [names[i], "w0"], [names[i + 1]]) for i in range(count)]
    _save(path, nodes, ["batch", 4, 4], [np.eye(4, dtype=np.float32)])
    start = time.process_time()
    mlrt.load(path)
    per_node = harness.seconds((time.process_time() - start) / count)
    print(f"Loading {count:,} nodes: {per_node} a node")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for what in LAYERS:
            _time_layer(path, what)
        for count in (1_000, 16_000):
            _time_loading(path, count)


if __name__ == "__main__":
    main()
