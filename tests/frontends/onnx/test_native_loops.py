"""Loops and recurrent operators run natively, at any length."""

import numpy as np
import pytest

from tests.frontends.onnx.builders import assert_matches_onnxruntime, graph_of, model_of, node
from tests.helpers import floats

LENGTHS = [40, 17, 1, 2, 3, 128, 99, 16]
W = floats(24, 24, seed=1) / 5


def assert_is_native(model, feeds, region_runs, templates):
    """No trip is a run of its own, and lengths share their templates."""
    assert_matches_onnxruntime(model, *feeds)
    assert len(feeds) <= len(region_runs) <= 12 * len(feeds)
    templates.clear()
    assert_matches_onnxruntime(model, feeds[0])
    for_one_length = len(templates)
    assert_matches_onnxruntime(model, feeds[0], feeds[1], feeds[-2])
    assert len(templates) == 2 * for_one_length


def with_fixed_sizes(model, **shapes):
    """Declares the sizes in `shapes`, by input, that are not None."""
    for info in model.graph.input:
        for dim, size in zip(
            info.type.tensor_type.shape.dim, shapes.get(info.name, ()), strict=False
        ):
            if size is not None:
                dim.dim_value = size
    return model


@pytest.mark.parametrize("ends", ["n _", "n c", "_ c"])
def test_loop(ends, native_plans, region_runs, templates):
    steps = [
        node("MatMul", "v w", "product"),
        node("Gather", "xs i", "x"),
        node("Add", "product x", "sum"),
        node("Tanh", "sum", "next"),
        node("Sub", "left one", "fewer"),
        node("Greater", "fewer one", "again") if "c" in ends else node("Identity", "go", "again"),
        node("Neg", "next", "row"),
    ]
    state = {"v": W[:2], "left": np.float32(0)}
    body = graph_of(steps, {"i": 0, "go": True} | state, "again next fewer row")
    feeds = [
        {"n": n, "c": True, "xs": floats(n, 24), "h": W[:2], "fuel": np.float32(n * 0.8)}
        for n in LENGTHS
    ]
    nodes = [node("Loop", f"{ends} h fuel", "y rest rows", body=body)]
    model = model_of(nodes, feeds[0], "y rows", {"w": W, "one": np.float32(1)}, "dynamic")
    assert_is_native(
        with_fixed_sizes(model, xs=(None, 24), h=(2, 24)), feeds, region_runs, templates
    )


@pytest.mark.parametrize("direction", [0, 1])
def test_scan(direction, native_plans, region_runs, templates):
    steps = [
        node("MatMul", "v w", "product"),
        node("Add", "product x", "sum"),
        node("Tanh", "sum", "next"),
        node("Neg", "next", "row"),
    ]
    body = graph_of(steps, {"v": W[:2], "x": W[:2]}, "next row")
    options = {"scan_input_directions": [direction], "scan_output_directions": [direction]}
    nodes = [node("Scan", "h xs", "y rows", body=body, num_scan_inputs=1, **options)]
    feeds = [{"h": W[:2], "xs": floats(n, 2, 24)} for n in LENGTHS]
    model = model_of(nodes, feeds[0], "y rows", {"w": W}, "dynamic")
    model = with_fixed_sizes(model, xs=(None, 2, 24), h=(2, 24))
    assert_is_native(model, feeds, region_runs, templates)


@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_operators(name, gates, lengths, native_plans, region_runs, templates):
    weights = {key: floats(2, gates * 24, 24, seed=seed) / 7 for seed, key in enumerate("wr")}
    options = {"hidden_size": 24, "direction": "bidirectional"}
    nodes = [node(name, f"x w r _ {lengths}", "y h", **options)]
    feeds = [{"x": floats(n, 3, 24), "lengths": np.int32([n, 1, n // 2 + 1])} for n in LENGTHS]
    model = model_of(nodes, feeds[0], "y h", weights, "dynamic")
    assert_is_native(with_fixed_sizes(model, x=(None, None, 24)), feeds, region_runs, templates)
