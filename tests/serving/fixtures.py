"""Runs a server on a test's own event loop."""

import asyncio
import contextlib
import functools
import importlib
import types
from unittest import mock

import numpy as np
import pytest
from tritonclient.utils import np_to_triton_dtype

import mlrt
from mlrt.serving import server
from mlrt.serving.admission import Limits
from mlrt.serving.service import Service
from tests.serving import wire

INFER, SLOW = "/v2/models/tens/infer", "/v2/models/slow/infer"
GOOD = {"inputs": [wire.tensor("x", [1, 2])]}
ROWS = mlrt.TensorSpec(("batch",), "int64")


def triton_client(name):
    """Import a client, such as "http" or "grpc.aio". Skips the test where it is not installed."""
    pytest.importorskip("grpc" if name.startswith("grpc") else "geventhttpclient")
    return importlib.import_module(f"tritonclient.{name}")


def under_asyncio(test):
    """Run an async test under asyncio, where pytest would choose trio."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


@contextlib.asynccontextmanager
async def serving(models=None, *, grpc=False, workers=2, drain_timeout=30, keep_alive=60, **limits):
    """Besides `models`, "tens" looks numbers up, and "slow" waits to be let go."""
    started, left = asyncio.Semaphore(0), asyncio.Semaphore(0)
    state = types.SimpleNamespace(started=started, left=left, go=asyncio.Event())

    @mlrt.kernel("app.slow", results=[mlrt.TensorSpec((None,), "int64")], loop="asyncio")
    async def slow(x):
        started.release()
        try:
            await state.go.wait()
        finally:
            left.release()
        return x[:: int(x[0])]

    @mlrt.function(signatures=[(ROWS,)])
    def ticks(x):
        mlrt.emit({"tick": x, "word": "first"})
        mlrt.emit(y := slow(x))
        return {"total": y.sum()}

    models = (models or {}) | {
        "tens": mlrt.trace(lambda x: {"y": mlrt.nn.embedding(x, np.arange(9) * 10), "x": x}, ROWS),
        "slow": mlrt.trace(lambda x: slow(x), ROWS),
        "ticks": ticks,
    }
    limits = Limits(**{"max_requests": 8, "max_request_bytes": 1 << 20} | limits)
    state.service = service = Service(limits, workers, access_log=True)
    with mock.patch.object(mlrt.Program, "warm_up"):  # It would be most of a test's time.
        for name, program in models.items():
            service.catalog.served[name] = service.prepare(name, "1", program, {})
    settings = server.Settings(
        host="127.0.0.1",
        port=0,
        grpc_port=0 if grpc else None,
        keep_alive=keep_alive,
        drain_timeout=drain_timeout,
    )
    urls, state.stop = asyncio.Queue(), asyncio.Event()
    state.task = asyncio.create_task(
        server.serve(service, None, settings, urls.put_nowait, state.stop.wait)
    )
    try:
        state.port = int((await urls.get()).rpartition(":")[2])
        state.grpc = (await urls.get()).removeprefix("grpc://") if grpc else None
        yield state
    finally:
        state.go.set()
        state.stop.set()
        await state.task


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def inputs_of(triton, arrays, **options):
    """Return `arrays` as the inputs of the module `triton`: tritonclient's for HTTP or gRPC."""
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, **options
        )
        for name, x in arrays.items()
    ]
