"""Operators that round a position or a scale to an integer, where the last bits decide.

The inputs are round numbers, which put many results on a tie. Random numbers almost never do.
"""

from fractions import Fraction

import numpy as np
import pytest
from onnx import helper

import mlrt
from tests.frontends.onnx.builders import assert_matches_onnxruntime, load, model_of, node

F32 = np.float32
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
COORDINATES = ["asymmetric", "half_pixel", "half_pixel_symmetric", "align_corners"]
SCALES = [n / d for d in (3, 7, 10) for n in range(1, 3 * d) if n != d]


def check(name, feeds, inputs=None, opset=20, **attributes):
    nodes = [node(name, inputs or " ".join(feeds[0]), **attributes)]
    model = model_of(nodes, feeds[0], opset=opset, shape_info="unranked")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_matches_onnxruntime(model, *feeds)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=F32).reshape(shape)


def nearest(coordinates, rounding):
    return {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}


@pytest.mark.parametrize("scale", [Fraction(1, 5), Fraction(1, 3), Fraction(4, 5)], ids=str)
def test_a_constant_scale_and_its_gradient_pick_the_pixels_that_were_meant(scale):
    x, indices = ramp(60), [position // scale for position in range(int(60 * scale))]
    nodes = [node("Resize", "x _ s", **nearest("asymmetric", "floor"))]
    program = load(model_of(nodes, {"x": x}, initializers={"s": F32([float(scale)])}))
    np.testing.assert_array_equal(program.run_sync(x)["y"], x[indices])
    gradient = mlrt.grad(lambda x: program(x)["y"].sum())(x)
    np.testing.assert_array_equal(gradient, np.bincount(indices, minlength=60))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_resize_by_scales(coordinates, rounding):
    feeds = [{"x": ramp(1, n), "s": F32([1, scale])} for scale in SCALES for n in (30, 77)]
    check("Resize", feeds, "x _ s", **nearest(coordinates, rounding))


@pytest.mark.parametrize(("name", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_resize(name, opset):
    scales = [scale for scale in SCALES if scale > 1 or name == "Resize"]
    check(name, [{"x": ramp(1, 90), "s": F32([1, scale])} for scale in scales], opset=opset)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_that_keeps_the_aspect_ratio(policy):
    sizes = np.random.default_rng(0).integers(4, 30, (150, 2, 2))
    feeds = [{"x": ramp(*old), "s": new} for old, new in sizes]
    check("Resize", feeds, "x _ _ s", keep_aspect_ratio_policy=policy)


@pytest.mark.parametrize("attributes", [{"nearest_mode": "ceil"}, {"mode": "linear"}])
def test_crop_and_resize(attributes):
    feeds = [
        {"x": ramp(1, 31), "r": F32([0, start / 10, 1, end / 10]), "s": np.array([1, size])}
        for start in range(-2, 5)
        for end in range(6, 13)
        for size in (1, 7, 13)
    ]
    check(
        "Resize",
        feeds,
        "x r _ s",
        coordinate_transformation_mode="tf_crop_and_resize",
        **attributes,
    )


def test_resize_to_sizes_is_exact():
    """onnxruntime divides by a float32 scale, so that from 14 to 2 it takes pixel 6 for 7."""
    nodes = [node("Resize", "x _ _ s", **nearest("asymmetric", "floor"))]
    program = load(model_of(nodes, {"x": ramp(1), "s": np.array([1])}, shape_info="dynamic"))
    for old in (2, 14, 62):
        for new in range(1, 100):
            y = program.run_sync(ramp(old), [new])["y"]
            np.testing.assert_array_equal(y, np.arange(new) * old // new + 1)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_between_pixels(padding, corners):
    sizes = np.array([7, 10])
    position = np.random.default_rng(0).integers(-40, 60, (1, 1, 500, 2)) / 2
    grid = 2 * position / (sizes - 1) - 1 if corners else (2 * position + 1) / sizes - 1
    feed = {"x": ramp(1, 1, 10, 7), "grid": F32(grid)}
    check("GridSample", [feed], mode="nearest", padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("sides", [(3, 5), (2, 4, 3)])
def test_affine_grid_of_any_batch(sides, corners):
    feeds = [
        {"theta": ramp(batch, len(sides), len(sides) + 1), "size": np.array([batch, 1, *sides])}
        for batch in (1, 3)
    ]
    check("AffineGrid", feeds, align_corners=corners)


@pytest.mark.parametrize("samples", [0, 2, 3])
def test_roi_align_at_the_edge_of_the_image(samples):
    rng = np.random.default_rng(0)
    corner = rng.integers(-3, 12, (3000, 2))
    boxes = F32(np.hstack([corner, corner + rng.integers(0, 22, corner.shape)]) / 2)
    feed = {"x": ramp(1, 1, 7, 7), "boxes": boxes, "images": np.zeros(len(boxes), np.int64)}
    check("RoiAlign", [feed], output_height=7, output_width=3, sampling_ratio=samples)


def test_range_has_the_same_length():
    feeds = [
        {"start": F32(0.3), "limit": F32(0.3 + count * step), "step": F32(step)}
        for count in range(1, 30)
        for step in (0.1, 1 / 3, -0.7)
    ]
    check("Range", feeds)


@pytest.mark.parametrize("float_type", [F32, np.float16])
@pytest.mark.parametrize("integer_type", [np.int8, np.uint16])
def test_quantize_on_ties(float_type, integer_type):
    steps = np.arange(-130, 3000) + 0.5
    feeds = [
        {"x": float_type(steps * s), "s": float_type(s), "zero": integer_type(3)}
        for s in (0.01, 0.03, 0.07)
    ]
    check("QuantizeLinear", feeds, opset=21)


@pytest.mark.parametrize("last", [0, 1])
def test_quantized_global_average_pool_on_ties(last):
    x = np.random.default_rng(0).integers(0, 256, (200, 4, 2, 4), np.uint8)
    feeds = [
        {"x": x, "a": F32(a), "x_zero": np.uint8(9), "b": F32(b), "y_zero": np.uint8(4)}
        for a, b in ((0.03, 0.03), (0.07, 0.06), (0.02, 0.05))
    ]
    check("QLinearGlobalAveragePool", feeds, domain="com.microsoft", channels_last=last)
