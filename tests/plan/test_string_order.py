"""Kernels on strings move together, so that the arithmetic around them is one native region."""

import numpy as np

from tests.frontends.onnx.builders import load
from tests.frontends.onnx.ml_builders import check_with_onnxruntime, ml_model, ml_node
from tests.helpers import floats


def test_a_linear_model_on_columns_of_strings_is_one_region_even_for_one_row():
    feed = {f"x{column}": np.array(["b"], object) for column in range(3)}
    nodes = [ml_node("OneHotEncoder", x, f"{x}_hot", cats_strings=["a", "b"]) for x in feed]
    nodes.append(ml_node("Concat", " ".join(f"{x}_hot" for x in feed), "rows", "", axis=1))
    weights = {"coefficients": floats(18).tolist(), "intercepts": [0.0, 0.1, 0.2]}
    options = {"classlabels_strings": ["p", "q", "r"], "post_transform": "SOFTMAX"}
    nodes.append(ml_node("LinearClassifier", "rows", "label scores", **weights, **options))
    model = ml_model(nodes, feed, "label scores")
    check_with_onnxruntime(model, **feed)
    regions = load(model).explain(shapes=dict.fromkeys(feed, (1,))).regions
    assert [region.backend for region in regions] == ["numpy", "native", "numpy"]
    assert (set(regions[0].ops), list(regions[2].ops)) == ({"nn.string_index"}, ["np.take"])
