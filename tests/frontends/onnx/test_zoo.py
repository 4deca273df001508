"""Every .onnx file in the folder MLRT_TEST_ZOO, against onnxruntime."""

import os
from pathlib import Path

import numpy as np
import pytest

import mlrt
from tests.frontends.onnx.builders import onnxruntime_session

FOLDER = os.environ.get("MLRT_TEST_ZOO")
PATHS = sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else []
pytestmark = pytest.mark.skipif(not PATHS, reason="MLRT_TEST_ZOO names no folder of .onnx files")
OPEN_SIZES = (2, 20, 32, 96)  # For each axis that a model leaves open.
# onnxruntime's sigmoid is off by this much near 0, where a detector that finds nothing has all its
# scores. There mlrt is a thousand times closer to the result in float64.
SIGMOID_ERROR = 2e-7


def random_input(rng, spec):
    sizes = zip(spec.shape, OPEN_SIZES + (1,) * len(spec.shape), strict=False)
    shape = [size if isinstance(size, int) else default for size, default in sizes]
    return np.asarray(rng.random(shape), spec.dtype)


def as_array(output):
    """A classifier's list of dicts becomes a matrix, with its columns in the order of the keys."""
    return (
        np.array([sorted(row.items()) for row in output])[..., 1]
        if type(output) is list
        else output
    )


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_matches_onnxruntime_also_after_saving(path, tmp_path):
    program, rng = mlrt.load(path), np.random.default_rng(0)
    program.save(saved := tmp_path / "model.mlrt")
    feed = {name: random_input(rng, spec) for name, spec in program.inputs.items()}
    expected = list(map(as_array, onnxruntime_session(path).run(None, feed)))
    for outputs in (program.run_sync(feed), mlrt.load(saved).run_sync(feed)):
        for (name, got), want in zip(outputs.items(), expected, strict=True):
            tolerance = 1e-3 * np.ptp(want) + SIGMOID_ERROR
            np.testing.assert_allclose(as_array(got), want, 0, tolerance, err_msg=name, strict=True)
