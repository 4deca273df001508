import asyncio
import contextlib

import numpy as np
import pytest

pytest.importorskip("grpc")

import grpc
import tritonclient.grpc
import tritonclient.grpc.aio as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import mlrt
from mlrt.serving import tensors
from tests.serving import wire
from tests.serving.fixtures import GOOD, ROWS, SLOW, inputs_of, serving, under_asyncio, until
from tests.serving.wire import ask, metrics

Code = grpc.StatusCode
X = inputs_of(triton, {"x": np.array([1, 2])})


def request(model="tens", data=(1, 2), datatype="INT64", field="int64_contents", **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": [len(data)], "contents": {field: data}}
    return service_pb2.ModelInferRequest(**{"model_name": model, "inputs": [tensor]} | fields)


@contextlib.asynccontextmanager
async def with_stub(*args, **kwargs):
    async with (
        serving(*args, grpc=True, **kwargs) as server,
        grpc.aio.insecure_channel(server.grpc) as channel,
    ):
        server.channel = channel
        yield server, service_pb2_grpc.GRPCInferenceServiceStub(channel)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value.code(), raised.value.details()


def summary(message):
    response = message.infer_response
    names = message.error_message or [output.name for output in response.outputs]
    return response.id, names, response.parameters["triton_final_response"].bool_param


@under_asyncio
async def test_every_datatype_comes_back_unchanged():
    arrays = {name: np.array([[0, 1, 1]]).astype(dtype) for name, dtype in tensors.DTYPES.items()}
    arrays |= {"BYTES": np.array(["", "é\0☃"], object), "scalar": np.array(3), "empty": np.ones(0)}
    echo = mlrt.trace(lambda **inputs: {name: x.T for name, x in inputs.items()}, **arrays)
    async with (
        serving({"echo": echo}, grpc=True) as server,
        triton.InferenceServerClient(server.grpc) as client,
    ):
        result = await client.infer("echo", inputs_of(triton, arrays), compression_algorithm="gzip")
    assert [item.decode() for item in result.as_numpy("BYTES")] == list(arrays.pop("BYTES"))
    for name, x in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(name), x.T, strict=True)


@under_asyncio
async def test_typed_contents():
    cases = [
        ("INT8", "int_contents", [-128, 127], b"\x80\x7f"),
        ("UINT64", "uint64_contents", [2**64 - 1], b"\xff" * 8),
        ("BOOL", "bool_contents", [True, False], b"\1\0"),
        ("FP32", "fp32_contents", [0.5] * 40_000, np.full(40_000, 0.5, "<f4").tobytes()),
        ("BYTES", "bytes_contents", [b"ab"], b"\2\0\0\0ab"),
    ]
    specs = {name: mlrt.TensorSpec(("n",), tensors.DTYPES[name]) for name, *_ in cases}
    async with with_stub({n: mlrt.trace(lambda x: x, x) for n, x in specs.items()}) as (_, stub):
        for datatype, field, data, wanted in cases:
            response = await stub.ModelInfer(request(datatype, data, datatype, field))
            assert response.raw_output_contents == [wanted]


@under_asyncio
async def test_errors_have_their_codes():
    raw = [{"name": "x", "datatype": "INT64", "shape": [2]}]
    invalid = [
        (request(data=[99]), "out of bounds"),
        (request(datatype="INT8", field="int_contents", data=[300]), "cannot be converted"),
        (request(field="fp32_contents"), "belongs in int64_contents"),
        (request(datatype="é☃" * 999), "is not one of"),
        (request(raw_input_contents=[bytes(16)]), "both contents and raw"),
        (request(inputs=raw, raw_input_contents=[bytes(15)]), "takes 16 bytes"),
        (request(inputs=raw, raw_input_contents=[b"", b""]), "but 2 raw contents"),
        (request(inputs=raw), "its data has 0"),
        (request(outputs=[{"name": "z"}]), "no output 'z'"),
        (request(parameters={"sequence_id": {"int64_param": 4}}), "lacks"),
    ]
    others = [
        (request("☃" * 9999), Code.NOT_FOUND),
        (request(model_version="2"), Code.NOT_FOUND),
        (request("slow", [0]), Code.INTERNAL),
        (request(parameters={"timeout": {"int64_param": 1}}), Code.DEADLINE_EXCEEDED),
        (request(data=[1] * 200), Code.RESOURCE_EXHAUSTED),
        (request(id="x" * (2 << 20)), Code.RESOURCE_EXHAUSTED),
    ]
    async with with_stub(max_response_bytes=1000) as (server, stub):
        server.go.set()
        for message, reason in invalid:
            code, details = await failure(stub.ModelInfer(message))
            assert code == Code.INVALID_ARGUMENT and reason in details
        for message, wanted in others:
            assert (await failure(stub.ModelInfer(message)))[0] == wanted
        untyped = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        assert (await failure(untyped(b"\xff")))[0] == Code.INVALID_ARGUMENT
        samples = await metrics(server.port)
    assert samples["mlrt_requests_total", "400", "tens"] == len(invalid)
    assert samples[("mlrt_requests_in_flight",)] == 0


@pytest.mark.parametrize(("timeout", "status"), [(None, "499"), (0.5, "504")])
@pytest.mark.parametrize("streams", [False, True])
@under_asyncio
async def test_a_cancellation_or_a_deadline_cancels_the_work(timeout, status, streams):
    async with with_stub() as (server, stub):
        if streams:
            call = stub.ModelStreamInfer(iter([request("slow")]), timeout=timeout)
        else:
            call = stub.ModelInfer(request("slow"), timeout=timeout)
        await server.started.acquire()
        if timeout is None:
            call.cancel()
        await server.left.acquire()
        await until(lambda: not server.service.admission.in_flight)
        assert (await metrics(server.port))["mlrt_requests_total", status, "slow"] == 1


@under_asyncio
async def test_the_protocols_share_their_places():
    async with with_stub(max_requests=1) as (server, stub):
        async with await wire.connect(server.port) as client:
            client.send(wire.message(SLOW, GOOD))
            await server.started.acquire()
            assert (await failure(stub.ModelInfer(request())))[0] == Code.UNAVAILABLE
            assert (await stub.ServerReady(service_pb2.ServerReadyRequest())).ready
        await until(lambda: not server.service.admission.in_flight)
        call = stub.ModelInfer(request("slow"))
        await server.started.acquire()
        assert (await ask(server.port, SLOW, GOOD))[0] == 503
        call.cancel()


@under_asyncio
async def test_the_protocols_share_batches():
    batches, go = [], asyncio.Event()

    @mlrt.kernel("app.rows", results=[ROWS], loop="asyncio")
    async def rows(x):
        batches.append(sorted(x))
        await go.wait()
        return x

    batched = mlrt.trace(lambda x: rows(x), ROWS).batched(3, 60, assume_independent=True)
    async with with_stub({"rows": batched}) as (server, stub):
        first = stub.ModelInfer(request("rows", [0]))
        await until(lambda: batches)
        stream = stub.ModelStreamInfer(iter([request("rows", [1])]))
        unary = stub.ModelInfer(request("rows", [2]))
        body = {"inputs": [wire.tensor("x", [3])]}
        http = asyncio.create_task(ask(server.port, "/v2/models/rows/infer", body))
        await until(lambda: len(batches) == 2)
        go.set()
        await asyncio.gather(first, stream.read(), unary, http)
    assert batches == [[0], [1, 2, 3]]


@under_asyncio
async def test_a_stream_keeps_the_order_of_requests_but_items_come_at_once():
    messages = [request("slow", id="a"), request("none", id="b"), request(id="c")]
    async with with_stub() as (server, stub):
        call = stub.ModelStreamInfer(iter([*messages, request("ticks", id="d")]))
        assert summary(await call.read()) == ("d", ["tick", "word"], False)
        server.go.set()
        rest = []
        while (message := await call.read()) is not grpc.aio.EOF:
            rest.append(summary(message))
    assert [x for x in rest if x[0] == "d"] == [("d", ["item"], False), ("d", ["total"], True)]
    a, b, c = (x for x in rest if x[0] != "d")
    assert (a, c) == (("a", ["output_0"], True), ("c", ["y", "x"], True))
    assert b[0] == "b" and "no model 'none'" in b[1]


@under_asyncio
async def test_a_long_stream_is_read_no_faster_than_it_is_answered():
    async with with_stub(max_requests=2) as (_, stub):
        call = stub.ModelStreamInfer(request(id=str(n)) for n in range(50))
        assert [summary(x) async for x in call] == [(str(n), ["y", "x"], True) for n in range(50)]


@pytest.mark.parametrize("wants_final", [False, True])
@under_asyncio
async def test_tritonclient_streams(wants_final):
    def each(x):
        mlrt.map(mlrt.emit, x)

    def use_sync_client(address):
        results = []
        with tritonclient.grpc.InferenceServerClient(address) as client:
            client.start_stream(lambda result, error: results.append(error or result))
            client.async_stream_infer("each", X, enable_empty_final_response=wants_final)
            client.stop_stream()
        return results

    async def requests():
        yield {"model_name": "each", "inputs": X}
        yield {"model_name": "each", "inputs": []}

    async with serving({"each": mlrt.trace(each, ROWS)}, grpc=True) as server:
        results = await asyncio.to_thread(use_sync_client, server.grpc)
        assert [x.as_numpy("item") for x in results] == [1, 2] + [None] * wants_final
        async with triton.InferenceServerClient(server.grpc) as client:
            pairs = [pair async for pair in client.stream_infer(requests())]
    assert [result.as_numpy("item") for result, _ in pairs if result] == [1, 2]
    assert [type(error) for _, error in pairs if error] == [InferenceServerException]


@pytest.mark.parametrize("seconds", [30, 0])
@under_asyncio
async def test_draining_answers_what_is_in_flight_and_ends_open_streams(seconds):
    async with with_stub(drain_timeout=seconds) as (server, stub):
        unary, stream = stub.ModelInfer(request("slow")), stub.ModelStreamInfer()
        await stream.write(request("slow", id="a"))
        await server.started.acquire()
        await server.started.acquire()
        server.stop.set()
        if seconds:
            await asyncio.sleep(0.05)
            server.go.set()
            assert (await unary).outputs
        else:
            assert await failure(unary) == (Code.UNAVAILABLE, "the server is shutting down")
        wanted = ["output_0"] if seconds else "the server is shutting down"
        assert summary(await stream.read()) == ("a", wanted, True)
        assert (await failure(stream.read()))[0] == Code.UNAVAILABLE
        await server.task


@under_asyncio
async def test_health_does_not_wait_behind_a_burst():
    answered = []
    async with with_stub() as (_, stub):
        await stub.ServerLive(service_pb2.ServerLiveRequest())
        calls = [stub.ModelInfer(request()) for _ in range(200)]
        for call in calls:
            call.add_done_callback(answered.append)
        await stub.ServerReady(service_pb2.ServerReadyRequest())
        assert len(answered) < len(calls) / 2
        await asyncio.gather(*calls, return_exceptions=True)
