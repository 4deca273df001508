"""Soaks `mlrt serve` on loopback, over HTTP and gRPC, while new versions of its model arrive.

    python -m tests.serving.soak [REQUESTS]

There are good requests, malformed ones, disconnects and bursts, and some versions are first left
half copied. Every request must get a clear error, or its own answer from the one version that the
response names. The server's memory must stay flat, its latency must return to normal, and SIGTERM
must end it cleanly.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import random
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

import mlrt
from tests.serving import wire

INFER = "/v2/models/sums/infer"
CAPACITY, CLIENTS = 32, 16  # Requests in flight: the server's limit, and the usual load.
# Row 0 is zeros, so 0 pads. The table is 4 MB, so that a version which is never freed shows.
TABLE = np.arange(8000)[:, None] * np.arange(1, 65) % 997
FAULTS = ["malformed", "out of range", "oversized", "late", "left while waiting"]
HTTP_FAULTS = [*FAULTS, "not HTTP", "left while sending"]
STATUSES = {"good": 200, "streamed": 200, "late": 504, "oversized": 413}  # The others get 400.
GRPC_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_MOST_GROWTH_MB, _MOST_SLOWDOWN = 8, 1.5


def model_file(version):
    """A model whose first and last steps both depend on its version."""

    def sums(ids):
        return mlrt.nn.embedding(ids, TABLE * version).sum(2).cumsum(1) + version

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlrt")
        mlrt.trace(sums, mlrt.TensorSpec(("batch", "length"), "int64")).save(path)
        return path.read_bytes()


def write_version(repository, version, data):
    (folder := Path(repository, "sums", str(version))).mkdir(parents=True, exist_ok=True)
    (folder / "model.mlrt").write_bytes(data)


@contextlib.contextmanager
def running_server():
    """Start a server in a process of its own, and yield its ports and its repository."""
    with tempfile.TemporaryDirectory() as repository, tempfile.TemporaryFile("w+") as log:
        write_version(repository, 1, model_file(1))
        flags = f"--port 0 --grpc-port 0 --pad length=0 --max-requests {CAPACITY}"
        flags += " --max-request-bytes 20000 --poll-interval 0.05 --repository"
        command = [sys.executable, "-m", "mlrt", "serve", *flags.split(), repository]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                port, grpc_port = (int(server.stdout.readline().rpartition(":")[2]) for _ in "12")
                yield types.SimpleNamespace(port=port, grpc_port=grpc_port, repository=repository)
            finally:
                server.send_signal(signal.SIGTERM)
                try:
                    server.wait(30)
                finally:
                    server.kill()
                log.seek(0)
                unexpected = "".join(line for line in log if "sums cannot be served" not in line)
                assert (server.returncode, unexpected) == (0, ""), unexpected[:3000]


class Soak:
    def __init__(self, server, channel):
        self.server, self.rng, self.numbers = server, random.Random(0), itertools.count()
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self.untyped = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self.outcomes = collections.Counter()
        self.newest = 1  # The highest version that has answered.
        self.versions = set()  # All that have.

    async def over_http(self, connection, kind, name, ids):
        """Returns the status, and then the id, version and data or else the error's message."""
        body = {"id": name, "inputs": [wire.tensor("ids", [ids])]}
        if kind == "late":
            body["parameters"] = {"timeout": 1}
        sent = wire.message(INFER + "_stream" * (kind == "streamed"), body)
        if kind == "malformed":
            text = sent.partition(b"\r\n\r\n")[2]
            sent = wire.message(INFER, text[: self.rng.randrange(len(text))])
        elif kind in ("oversized", "not HTTP"):
            sent = wire.message(INFER, bytes(30_000)) if kind == "oversized" else b"\1\2\r\n\r\n"
        elif kind == "left while sending":
            sent = sent[: self.rng.randrange(1, len(sent))]
        connection.send(sent)
        if kind.startswith("left"):
            if self.rng.random() < 0.5:  # A reset, and not a polite close.
                options = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                connection.writer.get_extra_info("socket").setsockopt(*options)
            return None, None
        status, got = await connection.response()
        if status != 200:
            return status, got if kind == "not HTTP" else got["error"]
        (got,) = got if kind == "streamed" else [got]
        return status, (got["id"], got["model_version"], got["outputs"][0]["data"])

    async def over_grpc(self, kind, name, ids):
        """Like `over_http`."""
        request = service_pb2.ModelInferRequest(
            model_name="sums",
            id=name * 30_000 if kind == "oversized" else name,
            parameters={"timeout": {"int64_param": 1}} if kind == "late" else {},
            inputs=[{"name": "ids", "datatype": "INT64", "shape": [1, len(ids)]}],
            raw_input_contents=[np.array(ids, "<i8").tobytes()],
        )
        try:
            if kind == "streamed":
                (reply,) = [reply async for reply in self.stub.ModelStreamInfer(iter([request]))]
                if reply.error_message:
                    return 503 if "overloaded" in reply.error_message else 500, reply.error_message
                got = reply.infer_response
            elif kind == "malformed":
                got = await self.untyped(request.SerializeToString()[:-3])
            elif kind == "left while waiting":
                call = self.stub.ModelInfer(request)
                await asyncio.sleep(self.rng.random() / 200)
                call.cancel()
                return None, None
            else:
                got = await self.stub.ModelInfer(request)
        except grpc.aio.AioRpcError as error:
            return GRPC_STATUSES.get(error.code(), 500), error.details()
        data = np.frombuffer(got.raw_output_contents[0], "<i8").tolist()
        return 200, (got.id, got.model_version, data)

    async def exchange(self, protocol, ask, kind, may_overload):
        """Make one request of this `kind` through `ask`, and check its answer."""
        ids = [self.rng.randrange(1, len(TABLE)) for _ in range(self.rng.randint(5, 16))]
        name, oldest = str(next(self.numbers)), self.newest
        async with asyncio.timeout(60):
            status, got = await ask(kind, name, [*ids, 9999] if kind == "out of range" else ids)
        self.outcomes[f"{protocol} {kind}" + (f": {status}" if status else "")] += 1
        if status is not None:
            is_refused = may_overload and status == 503 and "overloaded" in got
            assert got and (status == STATUSES.get(kind, 400) or is_refused), (kind, status, got)
        if status == 200:
            version = int(got[1])
            assert version >= oldest, "an older version answered after a newer one"
            assert got[::2] == (name, ((TABLE[ids].sum(1).cumsum() + 1) * version).tolist())
            self.newest = max(self.newest, version)
            self.versions.add(version)

    async def load(self, count, clients, faults=0.0, until=lambda: True):
        """Make at least `count` requests, a share `faults` of them faulty.

        Returns the median latency.
        """
        numbers, latencies = itertools.count(), []

        async def client(protocol):
            connection = await wire.connect(self.server.port)
            while next(numbers) < count or not until():
                kind = self.rng.choice(["good", "good", "good", "streamed"])
                if self.rng.random() < faults:
                    kind = self.rng.choice(HTTP_FAULTS if protocol == "HTTP" else FAULTS)
                ask = functools.partial(self.over_http, connection)
                began = time.perf_counter()
                # A client that left holds its place until the server has noticed.
                ask = ask if protocol == "HTTP" else self.over_grpc
                await self.exchange(protocol, ask, kind, may_overload=faults > 0)
                latencies.append(time.perf_counter() - began)
                if kind == "not HTTP" or kind.startswith("left"):
                    await connection.close()
                    connection = await wire.connect(self.server.port)
            await connection.close()

        async with asyncio.TaskGroup() as tasks:
            for number in range(clients):
                tasks.create_task(client("gRPC" if number % 2 else "HTTP"))
        return statistics.median(latencies)

    async def release(self, version):
        """Publish a version, and return once it has answered. Every other is at first cut short."""
        data = await asyncio.to_thread(model_file, version)
        if version % 2:
            write_version(self.server.repository, version, data[: len(data) // 2])
            while not any(
                entry["version"] == str(version) and entry["state"] == "UNAVAILABLE"
                for entry in (await wire.ask(self.server.port, "/v2/repository/index", b""))[1]
            ):
                await asyncio.sleep(0.02)
        write_version(self.server.repository, version, data)
        while self.newest < version:
            await asyncio.sleep(0.02)

    async def idle_memory_mb(self):
        """The server's memory, once nothing is in flight and it has freed the last version."""
        async with asyncio.timeout(10):
            while (await wire.metrics(self.server.port))[("mlrt_requests_in_flight",)]:
                pass
        await asyncio.sleep(0.15)
        samples = await wire.metrics(self.server.port)
        return samples.get(("process_resident_memory_bytes",), 0) / 1e6


async def soak(server, count, versions):
    """Make at least `count` requests, while the model changes its version `versions` times."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        run, tenth = Soak(server, channel), count // 10
        await run.load(tenth // 2, CLIENTS)
        run.before, run.memory = await run.load(tenth // 2, CLIENTS), []
        # The first bursts set the high-water mark, and later ones must not raise it.
        for phase in range(versions):
            release = asyncio.create_task(asyncio.wait_for(run.release(phase + 2), 60))
            clients = 5 * CAPACITY if phase % 3 == 0 else CLIENTS
            await run.load(8 * tenth // versions, clients, faults=0.1, until=release.done)
            await release
            run.memory.append(await run.idle_memory_mb())
        run.after = await run.load(tenth, CLIENTS)
    assert run.outcomes.total() == next(run.numbers) and len(run.versions) == versions + 1
    return run


def main():
    with running_server() as server:
        run = asyncio.run(soak(server, int((sys.argv[1:] or [100_000])[0]), versions=20))
    for outcome, count in sorted(run.outcomes.items()):
        print(f"{count:8} {outcome}")
    print(f"{run.outcomes.total():8} in all, answered by {len(run.versions)} versions")
    print(f"median latency: {run.before * 1e3:.1f} ms before, {run.after * 1e3:.1f} ms after")
    print("memory after each new version, in MB:", *(f"{size:.0f}" for size in run.memory))
    assert run.outcomes["HTTP good: 503"] and run.outcomes["gRPC good: 503"], "no overload"
    growth = statistics.median(run.memory[-5:]) - statistics.median(run.memory[:5])
    assert growth < _MOST_GROWTH_MB, "memory grew"
    assert run.after < run.before * _MOST_SLOWDOWN, "latency did not return to normal"


if __name__ == "__main__":
    main()
