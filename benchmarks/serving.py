"""`mlrt serve` over loopback, beside FastAPI with onnxruntime: CPU time, throughput and health.

python -m benchmarks.serving [cpu] [minilm] [health]
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import http.client
import json
import multiprocessing
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import psutil

import mlrt
from benchmarks import harness

CPU_ROUNDS, CPU_REQUESTS = 7, 2000
CLIENTS, QUERIES, MINILM_ROUNDS = 64, 768, 3
BURST, LARGE_BODIES, LARGE_BYTES = 1000, 4, 50_000_000


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Reply(NamedTuple):
    status: int
    head: bytes
    body: bytes
    latency_s: float

    def array(self) -> np.ndarray:
        """Return the first output, flat."""
        assert self.status == 200, self.body
        if length := re.search(rb"inference-header-content-length: (\d+)", self.head):
            return np.frombuffer(self.body[int(length[1]) :], np.float32)
        return np.array(json.loads(self.body)["outputs"][0]["data"], np.float32)


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[Server]:
    """Start a server, and yield it as soon as it has printed its address."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield Server(int(child.stdout.readline().rpartition(":")[2]), psutil.Process(child.pid))
        finally:
            child.kill()


def ours(model: object) -> contextlib.AbstractContextManager[Server]:
    return running("-m", "mlrt", "serve", f"m={model}", "--port", 0, "--workers", 2)


def theirs(model: object, threads: int) -> contextlib.AbstractContextManager[Server]:
    return running(Path(__file__).with_name("serving_peer.py"), model, threads)


def message(inputs: dict[str, np.ndarray], binary_output: bool = False) -> bytes:
    datatypes = {"float32": "FP32", "int64": "INT64"}
    request: dict[str, Any] = {"parameters": {"binary_data_output": True}} if binary_output else {}
    request["inputs"] = [
        {"name": name, "datatype": datatypes[x.dtype.name], "shape": x.shape, "data": x.tolist()}
        for name, x in inputs.items()
    ]
    body = json.dumps(request).encode()
    head = f"POST /v2/models/m/infer HTTP/1.1\r\nhost: bench\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def send_all(port: int, messages: list[bytes], clients: int) -> list[Reply]:
    """Share `messages` among clients, each of which sends one when its last is answered."""
    pending, replies = iter(enumerate(messages)), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        for index, request in pending:
            asked = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"\ncontent-length: (\d+)", head)[1]))
            replies[index] = Reply(int(head[9:12]), head, body, time.perf_counter() - asked)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return [replies[index] for index in range(len(messages))]


def tiny_model(path: Path) -> Path:
    """Save a dense layer with four inputs and three outputs."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        tiny (float[batch, 4] x) => (float[batch, 3] y)
        <float[4, 3] w = {1, 2, 3, 4, 5, 6, -7, 8, -9, 1, 0, 2}, float[3] b = {1, 0, -1}>
        { z = Gemm(x, w, b) y = Relu(z) }""")
    onnx.save(model, path)
    return path


def cpu(folder: Path) -> None:
    model = tiny_model(folder / "tiny.onnx")
    rows = np.random.default_rng(0).random((CPU_REQUESTS, 1, 4), np.float32)
    messages = [message({"x": row}) for row in rows]
    with ours(model) as server, theirs(model, threads=0) as peer:
        for clients in (1, 16):
            seconds, answers = collections.defaultdict(list), {}
            for _ in range(CPU_ROUNDS):
                for side in (server, peer):
                    before = sum(side.process.cpu_times()[:2])
                    replies = asyncio.run(send_all(side.port, messages, clients))
                    seconds[side].append((sum(side.process.cpu_times()[:2]) - before) / len(rows))
                    answers[side] = [reply.array() for reply in replies]
            np.testing.assert_allclose(answers[server], answers[peer], atol=1e-5)
            mine, peers = (statistics.median(seconds[side]) for side in (server, peer))
            harness.report(
                f"server CPU for a tiny request, {clients} at once", mine, "FastAPI", peers
            )


def minilm_messages(count: int, seed: int, binary_output: bool) -> list[bytes]:
    rng = np.random.default_rng(seed)
    ids = [rng.integers(1000, 30000, (1, rng.integers(5, 61))) for _ in range(count)]
    feeds = [{"input_ids": x, "attention_mask": x // x, "token_type_ids": 0 * x} for x in ids]
    return [message(feed, binary_output) for feed in feeds]


def minilm(folder: Path) -> None:
    """Each round starts both servers afresh, and measures from their first request."""
    model = harness.minilm_path()
    for outputs, rounds in (("binary", MINILM_ROUNDS), ("JSON", 1)):
        rates, p99s = [[], []], [[], []]
        for seed in range(rounds):
            messages, answers = minilm_messages(QUERIES, seed, outputs == "binary"), []
            for side, starting in enumerate([ours(model), theirs(model, threads=2)]):
                with starting as server:
                    began = time.perf_counter()
                    replies = asyncio.run(send_all(server.port, messages, CLIENTS))
                    rates[side].append(QUERIES / (time.perf_counter() - began))
                p99s[side].append(np.percentile([reply.latency_s for reply in replies], 99))
                answers.append(np.concatenate([reply.array() for reply in replies]))
            np.testing.assert_allclose(*answers, atol=1e-4)
        rate, peer_rate, p99, peer_p99 = map(statistics.median, [*rates, *p99s])
        print(
            f"MiniLM, {CLIENTS} clients, {outputs} outputs, queries a second: {rate:.0f}, "
            f"FastAPI {peer_rate:.0f}, ratio {rate / peer_rate:.2f}"
        )
        harness.report(f"MiniLM, {outputs} outputs, 99th percentile", p99, "FastAPI", peer_p99)


def probe(port: int, started: Any, done: Any) -> list[float]:
    """Time health checks, each on a new connection, until `done` is set."""
    waits = []
    while not done.wait(0.02):
        began = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/v2/health/ready")
            assert connection.getresponse().status == 200
        waits.append(time.perf_counter() - began)
        started.set()
    return waits


def probe_during(what: str, server: Server, messages: list[bytes]) -> list[Reply]:
    """Send all of `messages` at once, while another process checks the server's health."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        started, done = manager.Event(), manager.Event()
        probing = pool.submit(probe, server.port, started, done)
        started.wait()
        began = time.perf_counter()
        replies = asyncio.run(send_all(server.port, messages, len(messages)))
        taken = time.perf_counter() - began
        done.set()
        waits = probing.result()
    statuses = dict(collections.Counter(reply.status for reply in replies))
    print(
        f"health {what}: at most {harness.seconds(max(waits))} in {len(waits)} checks; "
        f"statuses {statuses} in {harness.seconds(taken)}"
    )
    return replies


def health(folder: Path) -> None:
    with ours(harness.minilm_path()) as server:
        probe_during(f"during a burst of {BURST}", server, minilm_messages(BURST, 0, False))
    mlrt.trace(lambda x: -x, mlrt.TensorSpec(("rows", 100), "float32")).save(folder / "neg.mlrt")
    x = np.random.default_rng(0).standard_normal((LARGE_BYTES // 2060, 100), np.float32)
    large = message({"x": x})
    what = f"beside {LARGE_BODIES} JSON bodies of {len(large) / 1e6:.0f} MB each way"
    with ours(folder / "neg.mlrt") as server:
        replies = probe_during(what, server, [large] * LARGE_BODIES)
    np.testing.assert_array_equal(replies[0].array(), -x.ravel())


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * BURST, most_files), most_files))
    parts = {"cpu": cpu, "minilm": minilm, "health": health}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
