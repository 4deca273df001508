"""Single ONNX operators of detectors, graph networks and preprocessing, on one thread.

Most have no native form, so this shows where onnxruntime is still the faster.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from benchmarks import harness
from tests.frontends.onnx.builders import load, model_of

RNG = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def cases() -> Iterator[tuple[str, list[Any], list[Any], dict[str, Any]]]:
    """Yield a label that starts with an operator, its inputs, its constants and its attributes."""
    corners = RNG.random((1, 8400, 2), np.float32) * 600
    detections = [np.dstack([corners, corners + 50]), RNG.random((1, 80, 8400), np.float32) ** 400]
    limits = [np.array([100]), np.float32([0.5]), np.float32([0.25])]
    yield "NonMaxSuppression of 80 classes", detections, limits, {}
    rois = np.sort(RNG.random((100, 2, 2), np.float32) * 49, 1).reshape(100, 4)
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield "RoiAlign", [floats(1, 128, 50, 50), rois, np.zeros(100, np.int64)], [], bins
    yield "GridSample", [floats(8, 32, 64, 64), floats(8, 300, 12, 2) / 3], [], {}
    messages = [floats(5000, 64), RNG.integers(5000, size=(20000, 1)), floats(20000, 64)]
    yield "ScatterND that adds rows", messages, [], {"reduction": "add"}
    yield "TopK of short rows", [floats(4096, 64)], [np.array([2])], {}
    yield "CumSum along an outer axis", [floats(4, 512, 256)], [np.array(1)], {}
    sizes = [np.float32([]), np.float32([]), np.array([1, 3, 224, 224])]
    smooth = {"mode": "linear", "antialias": 1}
    yield "Resize with antialias", [floats(1, 3, 720, 1280)], sizes, smooth
    blocks = [np.array([64, 64]), np.array([3, 3])]
    yield "Col2Im", [floats(1, 288, 4096)], blocks, {"pads": [1] * 4}
    deformed = [floats(1, 64, 32, 32), floats(64, 64, 3, 3), floats(1, 18, 32, 32)]
    yield "DeformConv", deformed, [], {"pads": [1] * 4}
    groups = {"group": 32, "pads": [1] * 4}
    yield "Conv in groups of 4", [floats(1, 128, 56, 56)], [floats(128, 4, 3, 3)], groups
    window = {"kernel_shape": [9, 9], "pads": [4] * 4}
    yield "MaxPool of one channel", [floats(1, 1, 480, 640)], [], window
    scores = {"equation": "bqhd,bkhd->bhqk"}
    yield "Einsum of attention", [floats(2, 128, 8, 64), floats(2, 128, 8, 64)], [], scores


def main() -> None:
    for label, inputs, constants, attributes in cases():
        operator = label.split()[0]
        feed = {f"x{index}": x for index, x in enumerate(inputs)}
        weights = {f"w{index}": x for index, x in enumerate(constants)}
        outputs = "y indices" if operator == "TopK" else "y"
        node = helper.make_node(operator, [*feed, *weights], outputs.split(), **attributes)
        model = model_of([node], feed, outputs, weights, opset=19)
        peer = partial(harness.session(model.SerializeToString(), 1).run, None, feed)
        with harness.on_workers(load(model), 1) as program:
            ours, want = partial(program.run_sync, feed), peer()[0]
            np.testing.assert_allclose(ours()["y"], want, atol=1e-3 * np.abs(want).max())
            mine, theirs = harness.compare(ours, peer, repeat=2, rounds=5, settle_s=0)
        harness.report(label, mine, "onnxruntime", theirs)


if __name__ == "__main__":
    main()
