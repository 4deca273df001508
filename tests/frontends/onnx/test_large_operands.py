"""Operators whose kernels take another route for large operands, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper

import mlrt
from tests.frontends.onnx.builders import assert_matches_onnxruntime, load, model_of
from tests.helpers import floats


def one_node(op_type, inputs, outputs="y", **attributes):
    node = helper.make_node(op_type, list(inputs), outputs.split(), **attributes)
    return model_of([node], inputs, outputs, opset=18)


def check(op_type, inputs, outputs="y", **attributes):
    assert_matches_onnxruntime(one_node(op_type, inputs, outputs, **attributes), inputs)


@pytest.mark.parametrize("count", [0, 1, 70, 10**12])
def test_suppression_of_many_boxes_in_several_classes(count):
    rng = np.random.default_rng(0)
    corners = rng.random((2, 900, 2), np.float32) * 100
    sides = rng.choice(np.float32([-20, 10, 20]), corners.shape)  # Either corner may come first.
    scores = rng.permutation(2 * 3 * 900).reshape(2, 3, 900).astype(np.float32)
    scores[0, 1] = 0
    inputs = {"boxes": np.concatenate([corners, corners + sides], 2), "scores": scores}
    limits = {"count": np.array([count]), "overlap": np.float32([0.4]), "score": np.float32([1000])}
    check("NonMaxSuppression", inputs | limits)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("boxes", "samples"), [(1, 2), (30, 2), (30, 0)])
def test_roi_align_of_few_and_many_boxes(mode, boxes, samples):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.random((boxes, 2, 2), np.float32) * 26 - 3, 1).reshape(boxes, 4)
    inputs = {"x": floats(2, 5, 20, 23), "rois": corners, "images": rng.integers(2, size=boxes)}
    check("RoiAlign", inputs, mode=mode, output_height=3, output_width=4, sampling_ratio=samples)


def test_a_nan_reaches_only_the_bins_that_sample_it():
    x = np.ones((1, 1, 16, 16), np.float32)
    x[0, 0, 1, 1] = np.nan
    inputs = {"x": x, "rois": np.float32([[0, 0, 16, 16]]), "images": np.array([0])}
    pooled = load(one_node("RoiAlign", inputs, output_height=2, output_width=2))(inputs)["y"]
    assert np.isnan(pooled).ravel().tolist() == [True, False, False, False]


@pytest.mark.parametrize("reduction", ["add", "mul", "max"])
@pytest.mark.parametrize("lowest", [0, -50])
def test_scattering_many_rows_that_repeat(reduction, lowest):
    rows = np.random.default_rng(0).integers(lowest, 50, (20, 30, 1))
    inputs = {"x": floats(50, 4, 8), "rows": rows, "updates": floats(20, 30, 4, 8)}
    check("ScatterND", inputs, reduction=reduction)


def test_a_row_out_of_range_among_many_is_named():
    inputs = {"x": floats(50, 32), "rows": np.arange(51).repeat(2)[:, None], "u": floats(102, 32)}
    with pytest.raises(mlrt.KernelError, match="index 50 is out of bounds"):
        load(one_node("ScatterND", inputs, reduction="add"))(inputs)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_many_short_rows_with_ties(largest):
    x = np.random.default_rng(0).integers(8, size=(300, 16)).astype(np.float32)
    check("TopK", {"x": x, "k": np.array([3])}, "values indices", largest=largest)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 16, 20, 21), {"kernel_shape": [5, 5], "pads": [2, 2, 2, 2]}),
        ((1, 1, 60, 70), {"kernel_shape": [9, 7], "pads": [4, 0, 1, 3], "dilations": [1, 2]}),
        ((1, 8, 30, 30), {"kernel_shape": [6, 6], "auto_pad": "SAME_LOWER"}),
        ((1, 4, 9, 12, 12), {"kernel_shape": [3, 3, 3], "pads": [1] * 6}),
    ],
)
def test_large_max_pools(shape, attributes):
    inputs = {"x": floats(*shape)}
    check("MaxPool", inputs, **attributes)
    assert load(one_node("MaxPool", inputs, **attributes)).explain(inputs=inputs).native_share == 1
