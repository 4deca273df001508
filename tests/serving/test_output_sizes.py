"""A request whose values ask for too large a response is refused before the model runs."""

from unittest import mock

import numpy as np
import onnx
import pytest

import mlrt
from mlrt.serving.errors import RequestError
from mlrt.serving.output_sizes import OutputSizes
from tests.serving.fixtures import serving, under_asyncio
from tests.serving.wire import ask, tensor

IMAGE = np.ones((1, 3, 4, 4), np.float32)


def graph(tmp_path, text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
    onnx.save(model, tmp_path / "model.onnx")
    return mlrt.load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("text", "others", "small", "large"),
    [
        (
            "(float[b,3,h,w] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x,,s) }",
            {"x": IMAGE},
            np.float32([1, 1, 2, 2]),
            np.float32([1, 1, 1e5, 1e5]),
        ),
        (
            "(int64[2] s, float t) => (float[?,?] y) { z = ConstantOfShape(s) y = Add(z, t) }",
            {"t": np.float32(1)},
            np.array([500, 500]),
            np.array([1024, 500]),
        ),
    ],
)
@under_asyncio
async def test_sizes_are_predicted_from_values(tmp_path, text, others, small, large):
    sizes = OutputSizes(graph(tmp_path, text))
    assert sizes.sizing_inputs == ["s"]
    await sizes.check(others | {"s": small}, ["y"], 1_000_000)
    with pytest.raises(RequestError, match="over the limit of 1000000 bytes"):
        await sizes.check(others | {"s": large}, ["y"], 1_000_000)
    with mock.patch.object(sizes, "_predict") as predict:
        await sizes.check(others | {"s": small}, ["y"], 1_000_000)
    predict.assert_not_called()


@pytest.mark.parametrize("operator", ["Neg", "NonZero"])
def test_a_model_whose_outputs_are_bounded_by_its_inputs_is_not_checked(tmp_path, operator):
    shape = "?,?" if operator == "NonZero" else "n"
    text = f"(int64[n] x) => (int64[{shape}] y) {{ y = {operator}(x) }}"
    assert OutputSizes(graph(tmp_path, text)).sizing_inputs == []


@under_asyncio
async def test_a_loop_that_may_end_early_is_not_refused_for_its_most_trips(tmp_path):
    program = graph(
        tmp_path,
        """(int64 most, float[100] x) => (float[?,100] y) <bool yes = {1}> {
            y = Loop(most, yes) <body = b (int64 i, bool c) => (bool more, float[100] row) {
                total = ReduceSum<keepdims = 0>(x)
                trip = Cast<to = 1>(i)
                more = Less(trip, total)
                row = Neg(x)
            }>
        }""",
    )
    async with serving({"m": program}, max_response_bytes=1000) as server:
        request = {"inputs": [tensor("most", [10**9], shape=[]), tensor("x", [0] * 100, "FP32")]}
        status, body = await ask(server.port, "/v2/models/m/infer", request)
    assert (status, body["outputs"][0]["shape"]) == (200, [1, 100])


@under_asyncio
async def test_a_request_for_terabytes_gets_413_and_bad_values_400(tmp_path):
    zeros = graph(tmp_path, "(int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }")
    count = mlrt.trace(lambda n: np.arange(n[0], like=n) * 0.5, mlrt.TensorSpec((1,), "int64"))
    async with serving({"zeros": zeros, "count": count}) as server:
        for model, n, wanted in [("count", 10**13, 413), ("count", 3, 200), ("zeros", -1, 400)]:
            request = {"inputs": [tensor("n", [n])]}
            assert (await ask(server.port, f"/v2/models/{model}/infer", request))[0] == wanted
