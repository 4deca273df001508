"""An encoder of fused operators gets what the planner gives to a plain export."""

import numpy as np
import pytest

from mlrt.batching.batch_axis import infer_result_axes
from tests.frontends.onnx.builders import load, model_of, node, onnxruntime_session
from tests.frontends.onnx.contrib_builders import floats
from tests.helpers import assert_same

WIDTH, ROWS, LENGTH = 256, 8, 128
MASK = (np.arange(LENGTH) < np.arange(10, 10 + 9 * ROWS, 9)[:, None]).astype(np.int32)
FEED = {"ids": np.random.default_rng(0).integers(0, 50, MASK.shape, np.int32), "mask": MASK}


def encoder(mask, dtype=np.float32):
    """Two layers, of which the first position is read. `mask` names the one that they take."""
    contrib = {"domain": "com.microsoft"}
    embedding = "ids _ words positions _ gamma beta mask"
    nodes = [node("EmbedLayerNormalization", embedding, "x0 lengths", **contrib)]
    for at in range(2):
        options = {"num_heads": 4, "mask_filter_value": -3e38, **contrib}
        nodes += [
            node("Attention", f"x{at} w bias {mask}", f"a{at}", **options),
            node("SkipLayerNormalization", f"a{at} x{at} gamma beta", f"x{at + 1}", **contrib),
        ]
    nodes += [node("Gather", "x2 first", axis=1)]
    weights = {"words": floats(50, WIDTH), "positions": floats(LENGTH, WIDTH)}
    weights |= {"w": floats(WIDTH, 3 * WIDTH) / 16, "bias": floats(3 * WIDTH)}
    weights |= {"gamma": floats(WIDTH), "beta": floats(WIDTH, seed=1)}
    weights = {name: x.astype(dtype) for name, x in weights.items()} | {"first": np.int64(0)}
    model = model_of(nodes, FEED, "y", weights)
    for info in model.graph.input:
        for dim, name in zip(info.type.tensor_type.shape.dim, ("rows", "length"), strict=True):
            dim.dim_param = name
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("mask", ["mask", "lengths"])
def test_masked_positions_are_skipped(mask):
    program = load(model := encoder(mask))
    plan = program.explain(shapes=dict.fromkeys(FEED, (4 * ROWS, LENGTH)))
    assert [region.reason for region in plan.regions] == [None]
    assert "skips the positions that are masked by mask" in " ".join(str(plan).split())
    feed = {name: np.tile(x, (4, 1)) for name, x in FEED.items()}
    want = onnxruntime_session(model).run(None, FEED)
    assert_same([program.run_sync(feed)["y"][:ROWS]], want, 1e-3)


@pytest.mark.parametrize("mask", ["mask", "lengths"])
def test_rows_are_proved_independent(mask):
    (result,) = infer_result_axes(load(encoder(mask))._module, "main", [0, 0])
    assert result.axis == 0


def test_float16_weights_stay_narrow(tmp_path):
    load(encoder("mask", np.float16)).save(path := tmp_path / "model.mlrt")
    assert path.stat().st_size < 4 * WIDTH * 3 * WIDTH
