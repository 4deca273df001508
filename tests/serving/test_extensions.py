"""Triton's extensions and server-sent events, and each of tritonclient's four clients."""

import asyncio
import contextlib
import inspect
import json

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

import mlrt
from tests.serving import wire
from tests.serving.fixtures import GOOD, ROWS, inputs_of, serving, triton_client, under_asyncio
from tests.serving.wire import ask, metrics, tensor

TICKS = "/v2/models/ticks/infer_stream"
RAW = {"inference-header-content-length": 0}


@pytest.fixture
def with_default(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        scale (float[batch, 2] x, float[1] factor) => (float[batch, 2] y)
        <float[1] factor = {10}> { y = Mul(x, factor) }""")
    onnx.save(model, tmp_path / "scale.onnx")
    return mlrt.load(tmp_path / "scale.onnx")


async def exercise(triton, address):
    """Call every method that a client of Triton needs. Only an asyncio client's are awaited."""
    is_grpc, client = "grpc" in triton.__name__, triton.InferenceServerClient(address)

    async def call(method, *args, **kwargs):
        as_json = {"as_json": True} if is_grpc and method.startswith("get_") else {}
        result = getattr(client, method)(*args, **kwargs, **as_json)
        return await result if inspect.isawaitable(result) else result

    try:
        assert await call("is_server_live") and await call("is_server_ready")
        assert await call("is_model_ready", "scale", "1")
        assert not await call("is_model_ready", "scale", "2")
        assert "statistics" in (await call("get_server_metadata"))["extensions"]
        metadata = await call("get_model_metadata", "scale")
        assert list(map(int, metadata["inputs"][0]["shape"])) == [-1, 2]

        config = await call("get_model_config", "scale")
        config = config.get("config", config)
        ports = [(x["name"], x["data_type"], x.get("optional", False)) for x in config["input"]]
        assert ports == [("x", "TYPE_FP32", False), ("factor", "TYPE_FP32", True)]
        config = await call("get_model_config", "ticks", "1")
        assert config.get("config", config)["model_transaction_policy"]["decoupled"]

        x, factor = np.float32([[1, 2]]), np.float32([3])
        for arrays, wanted in (({"x": x}, x * 10), ({"x": x, "factor": factor}, x * 3)):
            inputs = inputs_of(triton, arrays)
            result = await call("infer", "scale", inputs, priority=1, timeout=60_000_000)
            np.testing.assert_array_equal(result.as_numpy("y"), wanted)
        with pytest.raises(InferenceServerException, match="missing input 'x'"):
            await call("infer", "scale", inputs_of(triton, {"factor": factor}))

        (statistics,) = (await call("get_inference_statistics", "scale"))["model_stats"]
        totals = statistics["inference_stats"]
        assert [int(statistics[key]) for key in ("inference_count", "execution_count")] == [2, 2]
        assert [int(totals[key]["count"]) for key in ("success", "fail", "queue")] == [2, 1, 2]
        assert int(totals["success"]["ns"]) > int(totals["compute_infer"]["ns"]) > 0
        assert len((await call("get_inference_statistics"))["model_stats"]) == 4

        index = await call("get_model_repository_index")
        first = (index["models"] if is_grpc else index)[0]
        assert (first["name"], first["version"], first["state"]) == ("scale", "1", "READY")
        for method in ("load_model", "unload_model"):
            with pytest.raises(InferenceServerException, match="cannot load or unload"):
                await call(method, "scale")
    finally:
        await call("close")


@pytest.mark.parametrize("client", ["http", "http.aio", "grpc", "grpc.aio"])
@under_asyncio
async def test_tritonclient(client, with_default):
    triton = triton_client(client)
    async with serving({"scale": with_default}, grpc=True) as server:
        address = server.grpc if "grpc" in triton.__name__ else f"127.0.0.1:{server.port}"
        if "aio" in triton.__name__:
            await exercise(triton, address)
        else:
            await asyncio.to_thread(asyncio.run, exercise(triton, address))


@pytest.mark.parametrize(
    ("spec", "body", "wanted"),
    [
        ((("n", 2), "int16"), bytes(12), [3, 2]),
        (((2, "n"), "uint8"), bytes(12), [2, 6]),
        ((("batch", "length"), "int32"), bytes(12), [1, 3]),
        (((), "float32"), bytes(4), []),
        (((1,), "str"), "é".encode(), [1]),
        ((("n", 2), "int16"), bytes(10), "takes 8 bytes, but got 10"),
        ((("n", "h", "w"), "uint8"), bytes(4), "cannot tell its shape"),
    ],
)
@under_asyncio
async def test_a_raw_binary_request_takes_its_shape_from_its_size(spec, body, wanted):
    echo = mlrt.trace(lambda x: x, mlrt.TensorSpec(*spec))
    async with serving({"echo": echo}) as server, await wire.connect(server.port) as client:
        client.send(wire.message("/v2/models/echo/infer", body, RAW))
        status, response = await client.response()
    if isinstance(wanted, str):
        assert status == 400 and wanted in response["error"]
    else:
        head = json.loads(response[: int(client.headers[b"inference-header-content-length"])])
        assert head["outputs"][0]["shape"] == wanted and response.endswith(body)


@under_asyncio
async def test_a_raw_binary_request_needs_one_required_input(with_default):
    models = {"scale": with_default, "add": mlrt.trace(np.add, ROWS, ROWS)}
    async with serving(models) as server:
        body = np.float32([1, 2]).tobytes()
        status, response = await ask(server.port, "/v2/models/scale/infer", body, RAW)
        assert status == 200 and response.endswith(np.float32([10, 20]).tobytes())
        assert (await ask(server.port, "/v2/models/add/infer", body, RAW))[0] == 400


@under_asyncio
async def test_a_classifiers_dicts_are_served_as_a_matrix_with_keys(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        classify (float[batch, 2] x) => (seq(map(string, float)) scores)
        { scores = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog"]>(x) }""")
    onnx.save(model, tmp_path / "classify.onnx")
    program = mlrt.load(tmp_path / "classify.onnx")
    async with serving({"plain": program, "batched": program.batched()}) as server:
        for path in ("/v2/models/plain", "/v2/models/batched"):
            assert (await ask(server.port, path))[1]["outputs"][0]["keys"] == ["cat", "dog"]
            request = {"inputs": [tensor("x", [[0.25, 0.75]], "FP32")]}
            (scores,) = (await ask(server.port, f"{path}/infer", request))[1]["outputs"]
            assert (scores["shape"], scores["data"]) == ([1, 2], [0.25, 0.75])


@under_asyncio
async def test_only_a_model_that_reads_bytes_takes_strings_that_are_not_text():
    hashing = mlrt.parse("""
        func.func @main(%x: tensor<1x!mlrt.string>) -> (tensor<1xui64>, tensor<1x!mlrt.string>) {
          %hash = nn.string_fingerprint(%x) {key = [1, 2]}
          return %hash, %x
        }""")
    echo = mlrt.trace(lambda x: x, mlrt.TensorSpec((1,), "str"))
    async with serving({"hashing": hashing, "echo": echo}) as server:
        status, response = await ask(server.port, "/v2/models/hashing/infer", b"\xff\0", RAW)
        assert status == 200 and response.endswith(b"\2\0\0\0\xff\0")
        assert (await ask(server.port, "/v2/models/echo/infer", b"\xff\0", RAW))[0] == 400


def summary(event):
    tensors = {x["name"]: x["data"] for x in event["outputs"]}
    return tensors, event["parameters"]["triton_final_response"]


@under_asyncio
async def test_items_are_sent_as_events_and_then_the_outputs():
    async with serving() as server:
        server.go.set()
        status, events = await ask(server.port, TICKS, GOOD | {"id": "7"})
        assert status == 200 and {event["id"] for event in events} == {"7"}
        assert list(map(summary, events)) == [
            ({"tick": [1, 2], "word": ["first"]}, False),
            ({"item": [1, 2]}, False),
            ({"total": [3]}, True),
        ]
        _, events = await ask(server.port, "/v2/models/tens/versions/1/infer_stream", GOOD)
        assert list(map(summary, events)) == [({"y": [10, 20], "x": [1, 2]}, True)]
        _, response = await ask(server.port, "/v2/models/ticks/infer", GOOD)
        assert response["outputs"][0]["data"] == [3]


@under_asyncio
async def test_an_error_is_a_status_before_the_first_event_and_an_event_after_it():
    async with serving() as server:
        assert (await ask(server.port, TICKS, {"inputs": []}))[0] == 400
        status, events = await ask(server.port, TICKS, GOOD | {"parameters": {"timeout": 500_000}})
        assert (status, len(events)) == (200, 2) and "timeout of 0.5 s" in events[1]["error"]
        assert (await metrics(server.port))["mlrt_requests_total", "504", "ticks"] == 1


@under_asyncio
async def test_an_event_comes_while_the_call_runs_and_leaving_cancels_that():
    async with serving() as server:
        async with await wire.connect(server.port) as client:
            client.send(wire.message(TICKS, GOOD))
            async with contextlib.aclosing(client.parts()) as parts:
                assert (await anext(parts)).status_code == 200
                assert b'"tick"' in await anext(parts)
            await server.started.acquire()
        await server.left.acquire()
