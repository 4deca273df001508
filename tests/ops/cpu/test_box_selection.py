"""The microkernel of non-maximum suppression, against its NumPy form and onnxruntime."""

import numpy as np
import pytest

from mlrt_ops.kernels import KERNELS
from tests.ops.cpu.common import native

NAME = "nn.select_boxes"
SCORE_DTYPES = [np.float32, np.uint8, np.int8]


def random_boxes(rng, images, count):
    """Corners on a coarse grid, so that some boxes are empty, and some overlaps meet the limit."""
    low = rng.integers(0, 8, (images, count, 2))
    return np.concatenate([low, low + rng.integers(0, 6, low.shape)], 2).astype(np.float32)


def run_both(threads, boxes, scores, **limits):
    with np.errstate(invalid="ignore"):
        result = KERNELS[NAME].run(boxes, scores, **limits)
    got = native(threads, NAME, boxes, scores, **limits)
    np.testing.assert_array_equal(got, result, strict=True)
    return result


def cases_with_many_ties(dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        images, count, classes = rng.choice([1, 3]), rng.choice([1, 2, 70, 400]), rng.choice([1, 5])
        boxes = random_boxes(rng, images, count)
        scores = rng.integers(-20, 20, (images, count, classes + 1)).astype(dtype)[..., 1:]
        limits = {
            "count": int(rng.choice([1, 7, 200])),
            "per_class": int(rng.choice([1, 4, 1000])),
            "max_overlap": float(rng.choice([0, 0.25, 0.5, 1])),
            "min_score": float(rng.choice([-1000, -3.5, 10.5, 1000])),
        }
        yield boxes, scores, limits


@pytest.mark.parametrize("dtype", SCORE_DTYPES)
def test_any_sizes_and_limits(threads, dtype):
    for boxes, scores, limits in cases_with_many_ties(dtype):
        run_both(threads, boxes, scores, **limits)


@pytest.mark.parametrize("dtype", SCORE_DTYPES)
def test_the_numpy_form_agrees_with_onnxruntime(dtype):
    from tests.ops.references import select_boxes  # Emulated ARM has no onnxruntime.

    for boxes, scores, limits in cases_with_many_ties(dtype):
        with np.errstate(invalid="ignore"):
            result = KERNELS[NAME].run(boxes, scores, **limits)
        np.testing.assert_array_equal(result, select_boxes(boxes, scores, **limits))


def test_scores_that_are_not_ordinary_numbers(threads):
    scores = np.float32([-0.0, np.nan, 0.0, -np.inf, np.inf, -1e-40, -0.0]).reshape(1, 7, 1)
    boxes = np.zeros((1, 7, 4), np.float32)
    boxes[0, 4] = np.nan
    limits = {"count": 7, "per_class": 7, "max_overlap": 0.5, "min_score": -np.inf}
    assert run_both(threads, boxes, scores, **limits).tolist() == [[4, 0, 2, 6, 5, 3, -1]]
