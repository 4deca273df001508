"""TFLite_Detection_PostProcess by itself, at the sizes of real detectors, beside LiteRT."""

from __future__ import annotations

import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mlrt
from benchmarks import harness, peers
from tests.frontends.tflite.test_detection_postprocess import detector

# Anchors, classes, the most detections, and the lowest score.
DETECTORS = {
    "SSD MobileNet": (1917, 90, 10, 1e-8),
    "SSD, 100 boxes": (1917, 90, 100, 0.3),
    "SSD of faces": (2034, 1, 50, 1e-8),
    "EfficientDet-Lite0": (19206, 90, 25, -np.inf),
}


def main(folder: Path) -> None:
    for name, regular, quantized in itertools.product(DETECTORS, (False, True), (False, True)):
        boxes, classes, count, min_score = DETECTORS[name]
        model, (encodings, scores) = detector(
            boxes,
            classes + 1,
            quantized=quantized,
            num_classes=classes,
            max_detections=count,
            nms_score_threshold=min_score,
            nms_iou_threshold=0.6,
            use_regular_nms=regular,
        )
        # As in a real image, few scores are high.
        skewed = np.random.default_rng(1).beta(0.1, 10, scores.shape)
        scores = (skewed * (256 if quantized else 1)).astype(scores.dtype)
        (path := folder / "detector.tflite").write_bytes(model.bytes())
        with harness.on_workers(mlrt.load(path), 1) as program:
            feed = dict(zip(program.input_names, (encodings, scores), strict=True))
            ours, theirs = partial(program.run_sync, feed), peers.litert(path, feed, 1)
            found = int(theirs()[3][0])
            for got, want in zip(ours().values(), theirs(), strict=True):
                rows = (0, slice(found))[: got.ndim]  # LiteRT leaves the others uninitialised.
                np.testing.assert_allclose(got[rows], want[rows], 1e-6)
            mine, litert = harness.compare(ours, theirs, repeat=3, rounds=7, settle_s=0)
        kind = f"{'regular' if regular else 'fast'}, {'uint8' if quantized else 'float'}"
        harness.report(f"{name}, {kind}", mine, "LiteRT", litert)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
