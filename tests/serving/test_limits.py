"""What bounds a request's time and memory, and how requests compete."""

import asyncio
import gzip
import logging
import socket
import threading
import time

import numpy as np
import pytest

import mlrt
from mlrt.serving import connections, http_exchange, pacing
from tests.serving import wire
from tests.serving.fixtures import GOOD, INFER, ROWS, SLOW, serving, under_asyncio, until
from tests.serving.wire import ask, metrics, tensor

COUNT = "/v2/models/count/infer"


def counting():
    return {"count": mlrt.trace(lambda n: np.arange(n, like=n) * 0.1, mlrt.TensorSpec((), "int64"))}


def count_to(n, **parameters):
    return {"inputs": [tensor("n", [n], shape=[])], "parameters": parameters}


@under_asyncio
async def test_a_burst_is_refused_at_once_while_the_loop_is_busy():
    iterations = 0

    async def count_iterations():
        nonlocal iterations
        while True:
            iterations += 1
            await asyncio.sleep(0)

    async with serving() as server:
        await ask(server.port, "/v2")
        burst = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(100)]
        for client in burst:
            client.sendall(wire.message(SLOW, GOOD))
        counter = asyncio.create_task(count_iterations())
        assert (await ask(server.port, "/v2/health/ready"))[0] == 200
        counter.cancel()
        assert iterations < 30  # It did not wait for the burst to be accepted one by one.
        assert (await metrics(server.port))["mlrt_requests_total", "503", "slow"] == 92
        for client in burst:
            client.close()


@pytest.mark.parametrize(("timeout", "idle_s", "wanted"), [(0.05, 30, 504), (None, 0.05, 408)])
@under_asyncio
async def test_a_trickling_upload_loses_its_place(timeout, idle_s, wanted, monkeypatch):
    monkeypatch.setattr(http_exchange, "IDLE_TIMEOUT_S", idle_s)
    async with (
        serving(timeout=timeout, max_requests=1) as server,
        await wire.connect(server.port) as slow,
    ):
        slow.send(wire.message(INFER, b"{", {"content-length": 100_000}))
        response = asyncio.create_task(slow.response())
        while not response.done():
            slow.send(b" ")
            await asyncio.sleep(0.01)
        assert response.result()[0] == wanted and slow.headers[b"connection"] == b"close"
        assert not server.service.admission.in_flight


@under_asyncio
async def test_connections_that_are_idle_or_never_finish_a_head_are_closed(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_TIMEOUT_S", 1)
    async with serving(keep_alive=1) as server:
        silent, stalled, idle, busy = [await wire.connect(server.port) for _ in range(4)]
        busy.send(wire.message(SLOW, GOOD))
        for client in (stalled, idle):
            client.send(wire.message(INFER, GOOD))
            assert (await client.response())[0] == 200
        stalled.send(b"GET /v2 HT")
        for client in (silent, stalled, idle):
            async with client:
                assert await client.reader.read() == b""
        server.go.set()
        async with busy:
            assert (await busy.response())[0] == 200


@under_asyncio
async def test_a_response_over_the_limit_is_refused():
    async with serving(counting(), max_response_bytes=100_000) as server:
        for n, binary, wanted in [(12_000, True, 200), (13_000, True, 413), (12_000, False, 413)]:
            status, _ = await ask(server.port, COUNT, count_to(n, binary_data_output=binary))
            assert status == wanted
        status, body = await ask(server.port, COUNT, count_to(10**6))
        assert (status, body) == (413, {"error": "the response is over the limit of 100000 bytes"})


@under_asyncio
async def test_clients_that_do_not_read_hold_bounded_memory():
    request = wire.message(COUNT, count_to(2 << 20, binary_data_output=True))
    async with serving(counting(), max_response_bytes=17 << 20) as server:
        clients, statuses = [await wire.connect(server.port) for _ in range(9)], []
        for client in clients:
            client.send(request)
            statuses.append((await client.reader.readline()).split()[1])
        assert statuses == [b"200"] * 8 + [b"503"]
        assert (await ask(server.port, INFER, GOOD))[0] == 200
        for client in clients:
            await client.close()
        while (await ask(server.port, COUNT, count_to(2 << 20, binary_data_output=True)))[0] != 200:
            pass


@under_asyncio
async def test_large_bodies_go_both_ways_and_let_others_through(monkeypatch):
    monkeypatch.setattr(pacing, "_SLICE_S", 0)
    negate = mlrt.trace(lambda x: -x, mlrt.TensorSpec(("n", 100), "float32"))
    x = np.random.default_rng(0).standard_normal((1500, 100), np.float32)
    body = wire.message("", {"inputs": [tensor("x", x.tolist(), "FP32")]}).partition(b"\r\n\r\n")[2]
    async with serving({"negate": negate}, max_request_bytes=8 << 20) as server:
        large = asyncio.create_task(
            ask(
                server.port,
                "/v2/models/negate/infer",
                gzip.compress(body, 1),
                {"content-encoding": "gzip"},
            )
        )
        await until(lambda: server.service.admission.in_flight)
        others = 0
        while not large.done():
            others += (await ask(server.port, INFER, GOOD))[0] == 200
        assert large.result()[1]["outputs"][0]["data"] == (-x).ravel().tolist()
        assert others >= 5


@under_asyncio
async def test_a_timeout_stops_the_encoding_of_a_response():
    async with serving(counting()) as server:
        assert (await ask(server.port, COUNT, count_to(8 << 20, timeout=100_000)))[0] == 504
        assert server.service.catalog.served["count"].durations["compute_output"].count == 0


def blocking_model(order, gate):
    """A model that holds a worker until `gate` is set, and notes its requests in `order`."""

    @mlrt.kernel("app.note", results=[ROWS], cost=0.5e9)
    def note(x):
        order.append(int(x[0]))
        give_up = time.monotonic() + 20
        while not gate.is_set() and time.monotonic() < give_up:
            np.ones(1000).sum()  # A kernel that only slept would be relieved of its worker.
        return x

    return {"note": mlrt.trace(lambda x: note(x), ROWS)}


async def ask_to_note(port, number, **parameters):
    request = {"inputs": [tensor("x", [number])], "parameters": parameters}
    return await ask(port, "/v2/models/note/infer", request)


@under_asyncio
async def test_priorities_and_deadlines_order_the_queue():
    order, gate = [], threading.Event()
    schedules = [{}, {"priority": 2**64 - 1}, {"priority": 6}, {}, {"timeout": 10**8}]
    schedules += [{"priority": 2}, {"priority": 1}]
    async with serving(blocking_model(order, gate), workers=1) as server:
        requests = []
        for number, parameters in enumerate(schedules):
            requests.append(asyncio.create_task(ask_to_note(server.port, number, **parameters)))
            await until(lambda: order and len(server.service.admission.in_flight) == len(requests))
            await asyncio.sleep(0.002)
        gate.set()
        await asyncio.gather(*requests)
        samples = await metrics(server.port)
    assert order == [0, 6, 5, 4, 3, 2, 1]
    assert samples["mlrt_queue_duration_seconds_count", "note"] == 7
    assert samples["mlrt_queue_duration_seconds_sum", "note"] > 0.01


@under_asyncio
async def test_a_request_that_cannot_meet_its_deadline_is_shed():
    order, gate = [], threading.Event()
    async with serving(blocking_model(order, gate), workers=1) as server:
        first = asyncio.create_task(ask_to_note(server.port, 0))
        await until(lambda: order)
        status, body = await ask_to_note(server.port, 1, timeout=200_000)
        gate.set()
        assert status == 503 and "cannot meet its timeout" in body["error"]
        assert (await first)[0] == 200 and order == [0]
        assert (await metrics(server.port))["mlrt_shed_requests_total", "note"] == 1


@under_asyncio
async def test_fallbacks_are_counted_and_requests_logged(caplog):
    caplog.set_level(logging.INFO, "mlrt.access")

    def look_up(x):
        return mlrt.try_call(lambda x: mlrt.nn.embedding(x, np.arange(2)), np.negative, x)

    async with serving({"look_up": mlrt.trace(look_up, ROWS)}) as server:
        assert (await ask(server.port, "/v2/models/look_up/infer", GOOD))[0] == 200
        await ask(server.port, "/v2/models/a%0Ab/infer", GOOD)
        samples = await metrics(server.port)
    assert [n for key, n in samples.items() if key[0] == "mlrt_try_call_fallbacks_total"] == [1]
    lines = [r.getMessage().split()[1:4] for r in caplog.records if r.name == "mlrt.access"]
    assert lines == [["HTTP", "look_up/1", "200"], ["HTTP", r"'a\nb'", "404"]]


@under_asyncio
async def test_a_result_does_not_queue_behind_arrivals():
    async with serving() as server:
        asking = asyncio.create_task(ask(server.port, SLOW, GOOD))
        await server.started.acquire()
        arrivals = [asyncio.create_task(server.service.pacer.run(busy_steps())) for _ in range(300)]
        server.go.set()
        assert (await asking)[0] == 200
        assert sum(task.done() for task in arrivals) < len(arrivals) / 2
        for task in arrivals:
            task.cancel()


def busy_steps():
    """Take a whole turn, and end."""
    yield from ()
    time.sleep(0.004)
