"""The public application, mounted in another."""

import asyncio
import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import fastapi
import numpy as np
import pytest
import uvicorn

import mlrt
from mlrt.serving import InferenceApp, app, pacing
from mlrt_ops.cpu import assembler
from tests.serving.fixtures import GOOD, ROWS, under_asyncio
from tests.serving.test_repository import publish
from tests.serving.wire import ask, metrics, tensor

KEY = {"authorization": "Bearer test"}


@contextlib.asynccontextmanager
async def hosting(site):
    """Serve `site` with a plain uvicorn, and yield the port."""
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving


@under_asyncio
async def test_it_is_mounted_behind_authentication(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "POLL_INTERVAL_S", 0.01)
    publish(tmp_path, "times/1/model.mlrt", 1)
    rows = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), ROWS)
    site = fastapi.FastAPI()
    site.mount("/teams/{version}", InferenceApp({"rows": rows}, repository=tmp_path, timeout=60))

    @site.middleware("http")
    async def authenticate(request, call_next):
        is_known = request.headers.get("authorization") == KEY["authorization"]
        return await call_next(request) if is_known else fastapi.Response(status_code=401)

    async with hosting(site) as port:
        base = "/teams/blue/v2/models"
        assert (await ask(port, f"{base}/times/infer", GOOD))[0] == 401
        assert (await ask(port, f"{base}/times/infer", GOOD, KEY))[1]["model_version"] == "1"
        status, events = await ask(port, f"{base}/rows/infer_stream", GOOD, KEY)
        assert (status, [x["outputs"][0]["data"] for x in events[:2]]) == (200, [[1], [2]])
        for path, body, wanted in [("times/infer", b"{", 400), ("times/what", None, 404)]:
            status, response = await ask(port, f"{base}/{path}", body, KEY)
            assert (status, list(response)) == (wanted, ["error"])
        publish(tmp_path, "times/2/model.mlrt", 2)
        infer = f"{base}/times/infer"
        while (await ask(port, infer, GOOD, KEY))[1]["outputs"][0]["data"] != [2, 4]:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("threads", [1, 3])
def test_it_serves_many_event_loops(threads, monkeypatch):
    monkeypatch.setattr(pacing, "_SLICE_S", 0)  # So that requests queue for their turns.
    site = InferenceApp({"m": mlrt.trace(lambda x: -x, ROWS)})
    scope = {"type": "http", "method": "POST", "path": "/v2/models/m/infer", "headers": []}

    async def post():
        inbox, sent = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(GOOD).encode()})
        await site(scope, inbox.get, sent.put)
        return sent.get_nowait()["status"]

    async def burst():
        return await asyncio.gather(*(post() for _ in range(8)))

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(lambda _: asyncio.run(burst()), range(6))) == [[200] * 8] * 6


@under_asyncio
async def test_it_is_warm_before_its_first_request(monkeypatch):
    weights = np.ones((256, 256), np.float32)
    spec = mlrt.TensorSpec(("batch", "length", 256), "float32")
    plans, assemble = [], assembler.assemble
    monkeypatch.setattr(assembler, "assemble", lambda *a, **k: plans.append(1) or assemble(*a, **k))
    site = InferenceApp({"m": mlrt.trace(lambda x: np.tanh(x @ weights).sum(), spec)})
    assert (made := len(plans))
    async with hosting(site) as port:
        request = {"inputs": [tensor("x", np.ones((1, 100, 256)).tolist(), "FP32")]}
        assert (await ask(port, "/v2/models/m/infer", request))[1]["outputs"][0]["data"] == [25600]
        assert (await metrics(port))["mlrt_requests_total", "200", "m"] == 1
    assert len(plans) == made


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": mlrt.function(np.negative)}, "must map names"),
        ({"models": {"a": "model.onnx"}}, "model 'a' must be an mlrt.Program"),
        ({"models": {"a/b": mlrt.function(np.negative, signatures=[(ROWS,)])}}, "a model's name"),
        ({"timeout": "1"}, "a timeout must be"),
        ({"max_requests": 0}, "max_requests must be"),
        ({"repository": "absent"}, "cannot read the repository"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(mlrt.InputError, match=message):
        InferenceApp(**arguments)
