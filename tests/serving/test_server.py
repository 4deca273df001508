import asyncio
import contextlib
import gzip
import json
import math
import struct

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import mlrt
from mlrt.serving import server, tensors
from tests import helpers
from tests.serving import fixtures, wire
from tests.serving.fixtures import GOOD, INFER, ROWS, SLOW, serving, triton_client, under_asyncio
from tests.serving.wire import ask, metrics, tensor


async def with_triton(port, use):
    triton = triton_client("http")

    def run():
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return use(client)

    return await asyncio.to_thread(run)


def inputs_of(arrays, binary):
    return fixtures.inputs_of(triton_client("http"), arrays, binary_data=binary)


@under_asyncio
async def test_tritonclient_gets_metadata_and_minilms_results(minilm):
    import onnxruntime

    session, name = onnxruntime.InferenceSession(minilm), "last_hidden_state"
    batched = mlrt.load(minilm).batched(pad={"sequence_length": 0})
    ids = np.array([[101, 7592, 2088, 999, 102, 0], [101, 2129, 2024, 2017, 1029, 102]])
    feed = {"input_ids": ids, "attention_mask": 1 * (ids > 0), "token_type_ids": 0 * ids}

    def use(client):
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("minilm") and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("minilm", "1")
        assert metadata["inputs"] == [
            {"name": n, "datatype": "INT64", "shape": [-1, -1]} for n in feed
        ]
        assert metadata["outputs"] == [{"name": name, "datatype": "FP32", "shape": [-1, -1, 384]}]
        for binary in (False, True):
            wanted = [triton_client("http").InferRequestedOutput(name, binary)]
            result = client.infer("minilm", inputs_of(feed, binary), outputs=wanted, request_id="7")
            assert result.get_response()["id"] == "7"
            assert ("data" in result.get_output(name)) != binary
            np.testing.assert_allclose(result.as_numpy(name), session.run(None, feed)[0], atol=1e-4)

    async with serving({"minilm": batched}) as service:
        await with_triton(service.port, use)


@under_asyncio
async def test_every_datatype_comes_back_unchanged():
    def extremes(dtype):
        if dtype.kind in "Ob":
            return np.array([["", "é☃\0"]] if dtype.kind == "O" else [[True, False]], dtype)
        if dtype.kind in "iu":
            return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
        return np.array([[0.1, ml_dtypes.finfo(dtype).max, -math.inf, math.nan]], dtype)

    arrays = {name: extremes(dtype) for name, dtype in tensors.DTYPES.items()}
    arrays |= {"scalar": np.array(3), "empty": np.zeros((0, 2))}
    echo = mlrt.trace(lambda **inputs: {name: x.T for name, x in inputs.items()}, **arrays)

    def use(client):
        for binary, compression in ((True, "gzip"), (False, "deflate")):
            # The client itself can do bfloat16 only in binary.
            inputs = [x for n in arrays for x in inputs_of({n: arrays[n]}, binary or n == "BF16")]
            wanted = [
                triton_client("http").InferRequestedOutput(n, binary or n == "BF16") for n in arrays
            ]
            result = client.infer(
                "echo", inputs, outputs=wanted, request_compression_algorithm=compression
            )
            for name, x in arrays.items():
                got = result.as_numpy(name)
                if name == "BYTES":
                    assert [s.decode() if binary else s for s in got.flat] == list(x.flat)
                else:
                    assert (got.dtype, got.shape, got.tobytes()) == (
                        x.dtype,
                        x.T.shape,
                        x.tobytes(),
                    )

    async with serving({"echo": echo}) as service:
        await with_triton(service.port, use)


def binary(size, data, datatype="INT64", shape=(1,)):
    head = {"name": "x", "shape": shape, "datatype": datatype}
    text = json.dumps({"inputs": [head | {"parameters": {"binary_data_size": size}}]}).encode()
    return text + data, {"inference-header-content-length": len(text)}


def request_with(**changes):
    return ({"inputs": [tensor("x", [1, 2]) | changes]},)


BAD = [
    ((b"",), "not valid JSON"),
    ((b"\xff\xfe{",), "not valid JSON"),
    ((b"[" * 100_000,), "not valid JSON"),
    ((b"9" * 10_000,), "not valid JSON"),
    (([],), "must be an object"),
    (({},), "needs a list as its 'inputs'"),
    (({"inputs": []},), "missing input 'x'"),
    (({"inputs": [3]},), "an input must be an object"),
    (({"inputs": GOOD["inputs"] * 2},), "given twice"),
    ((GOOD | {"id": 3},), "a string as its 'id'"),
    ((GOOD | {"outputs": [{"name": "z"}]},), "no output 'z'"),
    ((GOOD | {"outputs": [{"name": "y", "parameters": {"classification": 3}}]},), "lacks"),
    ((GOOD | {"parameters": {"timeout": -1}},), "'timeout'"),
    ((GOOD | {"parameters": {"priority": "high"}},), "'priority'"),
    (request_with(data=[1, -(2**63) - 1]), "cannot be converted"),
    (request_with(datatype="FP32", data=[1, 1e39]), "cannot be converted"),
    (request_with(data=[1, True]), "True is not"),
    (request_with(name="\ud800"), "unknown input"),
    (request_with(datatype="FP32"), "needs dtype int64"),
    (request_with(datatype=["INT64"]), "is not one of"),
    (request_with(shape=[3]), "has 3 elements, but its data has 2"),
    (request_with(shape=[-1]), "not a list of sizes"),
    (request_with(shape=[1, 2]), "expected tensor<?xi64"),
    (request_with(shape=[0, 2**40], data=[]), "too large"),
    (request_with(shape=[2, 2], data=[[1, 2, 3], [4]]), "not nested as"),
    (request_with(data=[1, 2.5]), "2.5 cannot be converted"),
    (request_with(data=[1, 2**63]), "cannot be converted"),
    (request_with(data=[1, "2"]), "'2' is not of datatype INT64"),
    (request_with(data=[1, None]), "None is not"),
    (request_with(data=[1, 99]), "index 99 is out of bounds"),
    (binary(8, bytes(7)), "7 bytes are left"),
    (binary(7, bytes(7)), "takes 8 bytes"),
    (binary(8, bytes(9)), "belong to no input"),
    (binary(1, b"\2", "BOOL"), "0 or 1"),
    (binary(5, struct.pack("<I", 2) + b"a", "BYTES"), "runs past the end"),
    (binary(5, struct.pack("<I", 1) + b"\xff", "BYTES"), "not UTF-8"),
    ((GOOD, {"inference-header-content-length": 999}), "but the body has"),
    ((GOOD, {"content-encoding": "gzip"}), "not valid gzip"),
    ((gzip.compress(b"{}")[:-9], {"content-encoding": "gzip"}), "cut short"),
]


@under_asyncio
async def test_bad_requests_get_400_and_leave_the_connection_usable():
    async with serving() as service, await wire.connect(service.port) as stream:
        for request, reason in BAD:
            stream.send(wire.message(INFER, *request))
            status, body = await stream.response()
            assert (status, list(body)) == (400, ["error"]) and reason in body["error"]
        stream.send(wire.message(INFER, GOOD | {"outputs": [{"name": "y"}]}))
        wanted = {"model_name": "tens", "model_version": "1", "outputs": [tensor("y", [10, 20])]}
        assert await stream.response() == (200, wanted)
        assert (await metrics(service.port))["mlrt_requests_total", "400", "tens"] == len(BAD)


@under_asyncio
async def test_other_errors_have_the_protocols_form(caplog):
    large = bytes(8 << 20)
    async with serving() as service:
        service.go.set()
        for wanted, *request in [
            (404, "/v2/models/other/infer", GOOD),
            (404, "/v2/models/tens/versions/2"),
            (404, "/nowhere", bytes(1 << 20)),
            (405, INFER),
            (413, INFER, large),
            (413, INFER, gzip.compress(large), {"content-encoding": "gzip"}),
            (415, INFER, GOOD, {"content-encoding": "br"}),
            (500, SLOW, *request_with(data=[0, 0])),
        ]:
            status, body = await ask(service.port, *request)
            assert (status, list(body)) == (wanted, ["error"])
        assert (await metrics(service.port))["mlrt_requests_total", "404", ""] == 2
        assert "POST to /v2/models/NAME/infer" in (await ask(service.port, "/"))[1]["error"]
        assert "takes POST, not GET" in (await ask(service.port, INFER))[1]["error"]
    assert "app.slow failed" in caplog.text


@under_asyncio
async def test_overload_gets_503_until_a_client_leaves_which_cancels_its_work():
    async with serving(max_requests=1) as service:
        async with await wire.connect(service.port) as stream:
            stream.send(wire.message(SLOW, GOOD))
            await service.started.acquire()
            status, body = await ask(service.port, INFER, bytes(1 << 20))
            assert status == 503 and "overloaded" in body["error"]
            assert (await ask(service.port, INFER, bytes(2 << 20)))[0] == 413  # Not worth a retry.
            assert (await ask(service.port, "/v2/health/live"))[0] == 200
        await service.left.acquire()
        async with await wire.connect(service.port) as stream:
            stream.send(wire.message(INFER, GOOD)[:-5])
        while sum(n for key, n in (await metrics(service.port)).items() if "tens" in key[2:]) < 3:
            pass
        assert (await ask(service.port, INFER, GOOD))[0] == 200
        samples = await metrics(service.port)
        assert samples["mlrt_requests_total", "499", "slow"] == 1
        assert samples[("mlrt_requests_in_flight",)] == 0


@under_asyncio
async def test_a_deadline_cancels_the_work():
    def use(client):
        with pytest.raises(InferenceServerException, match=r"\[504\].*timeout of 0.05 s"):
            client.infer("slow", inputs_of({"x": np.array([1])}, True), timeout=50_000)

    async with serving(timeout=0.1) as service:
        await with_triton(service.port, use)
        status, body = await ask(service.port, SLOW, GOOD | {"parameters": {"timeout": 10**9}})
        assert status == 504 and "0.1 s" in body["error"] and not service.started.locked()
        while not service.started.locked():  # Each kernel that began has been cancelled.
            await service.started.acquire()
            assert not service.left.locked()
            await service.left.acquire()


@pytest.mark.parametrize(("seconds", "wanted"), [(30, 200), (0, 503)])
@under_asyncio
async def test_draining_closes_the_port_and_answers_what_is_in_flight(seconds, wanted):
    async with (
        serving(drain_timeout=seconds) as service,
        await wire.connect(service.port) as stream,
    ):
        stream.send(wire.message(SLOW, GOOD))
        await service.started.acquire()
        service.stop.set()
        with contextlib.suppress(OSError):
            while True:
                await (await wire.connect(service.port)).close()
        if seconds:
            service.go.set()
        assert (await stream.response())[0] == wanted


@under_asyncio
async def test_a_client_that_does_not_read_cannot_hold_up_the_drain(monkeypatch):
    monkeypatch.setattr(server, "_CLOSE_GRACE_S", 0)
    large = {"large": mlrt.trace(lambda x: np.tile(x, 1 << 20), ROWS)}
    request = GOOD | {"parameters": {"binary_data_output": True}}
    async with contextlib.AsyncExitStack() as outliving:
        async with serving(large, drain_timeout=0) as service:
            stream = await outliving.enter_async_context(await wire.connect(service.port))
            stream.send(wire.message("/v2/models/large/infer", request))
            assert b" 200 " in await stream.reader.read(20)
        with contextlib.suppress(ConnectionResetError):
            assert len(await stream.reader.read()) < 16 << 20


@under_asyncio
async def test_a_connection_that_breaks_the_http_layer_harms_no_other():
    upgrade = {"connection": "upgrade"}
    messages = [
        (b"200", wire.message(INFER, GOOD, upgrade | {"upgrade": "h2c", "http2-settings": "A"})),
        (b"200", wire.message("/v2", None, upgrade | {"upgrade": "websocket"})),
        (b"400", b"\1\2\r\n\r\n"),
        (b"431", b"GET /v2 HTTP/1.1\r\nendless: " + b"x" * 70_000),
    ]
    async with serving() as service, await wire.connect(service.port) as waiting:
        waiting.send(wire.message(SLOW, GOOD))
        for status, message in messages:
            async with await wire.connect(service.port) as stream:
                stream.send(message)
                assert (await stream.reader.readline()).split()[1] == status
        service.go.set()
        assert (await waiting.response())[0] == 200


@under_asyncio
async def test_a_client_cannot_forge_a_line_of_the_log(caplog):
    @mlrt.kernel("app.quote", results=[ROWS])
    def quote(text):
        raise ValueError(text[0])

    quoting = mlrt.trace(lambda x: quote(x), mlrt.TensorSpec(("batch",), "str"))
    async with serving({"quote": quoting}) as service:
        request = {"inputs": [tensor("x", ["\x1b[2J\nforged"], "BYTES")]}
        assert (await ask(service.port, "/v2/models/quote/infer", request))[0] == 500
    assert caplog.messages[0].endswith(r"\x1b[2J\nforged")


@under_asyncio
async def test_a_program_that_the_protocol_cannot_carry_is_refused():
    listed = "func.func @main(%x: !mlrt.list<I>) -> !mlrt.list<I> {\n return %x\n}"
    with pytest.raises(mlrt.ProgramError, match="no type for 'x'"):
        async with serving({"listed": helpers.program(listed)}):
            pass


@under_asyncio
async def test_a_decorated_function_is_served_as_a_program():
    negate = mlrt.function(lambda x: -x, signatures=[(ROWS,)])

    def use(client):
        result = client.infer("negate", inputs_of({"x": np.array([1, 2])}, binary=True))
        assert result.as_numpy("output_0").tolist() == [-1, -2]

    async with serving({"negate": negate}) as service:
        await with_triton(service.port, use)
