"""Every .tflite file in the folder MLRT_TEST_ZOO, against LiteRT's reference kernels."""

import os
from pathlib import Path

import numpy as np
import pytest

import mlrt
from tests.frontends.tflite.model_builder import interpreter, invoke

FOLDER = os.environ.get("MLRT_TEST_ZOO")
PATHS = sorted(Path(FOLDER).glob("*.tflite")) if FOLDER else []
pytestmark = pytest.mark.skipif(not PATHS, reason="MLRT_TEST_ZOO names no folder of .tflite files")


def random_input(rng, detail):
    """Noise in patches, in which a detector finds more than it does in plain noise."""
    shape, dtype = detail["shape"], np.dtype(detail["dtype"])
    patches = rng.random(np.ceil(shape / np.where(shape > 64, 16, 1)).astype(int))
    x = patches[np.ix_(*(np.arange(size) // (16 if size > 64 else 1) for size in shape))]
    if dtype.kind == "f":
        return x.astype(dtype)
    return (np.iinfo(dtype).min + x * 255).astype(dtype)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_matches_litert_also_after_saving(path, tmp_path):
    program, reference = mlrt.load(path), interpreter(path.read_bytes())
    program.save(saved := tmp_path / "model.mlrt")
    programs, rng = [program, mlrt.load(saved)], np.random.default_rng(0)
    for _ in range(8 if program.variables else 2):  # A streaming model carries its state.
        inputs = [random_input(rng, detail) for detail in reference.get_input_details()]
        expected = invoke(reference, inputs)
        for outputs in (loaded.run_sync(*inputs) for loaded in programs):
            for (name, got), want in zip(outputs.items(), expected, strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), name
                got, want = got.astype(float), want.astype(float)
                np.testing.assert_allclose(got, want, 0, 1e-3 * np.ptp(want), err_msg=name)
