"""Soaks `mlrt serve` on loopback with good requests, malformed ones, disconnects and a burst.

    python -m tests.serving.soak [REQUESTS]

Every request must get its own answer or a clear error, the server's memory must stay flat, its
latency must return to normal, and SIGTERM must end it cleanly.
"""

import collections
import contextlib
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
from pathlib import Path

import numpy as np
import trio

import mlrt
from tests.serving import wire

INFER = "/v2/models/sums/infer"
CAPACITY, CLIENTS = 32, 16  # Requests in flight: the server's limit, and the usual load.
TABLE = np.arange(1000)[:, None] * np.arange(1, 65) % 997  # Row 0 is zeros, so 0 pads.
_MOST_GROWTH_MB, _MOST_SLOWDOWN = 8, 1.5


@contextlib.contextmanager
def running_server():
    """Start a server in a process of its own, and yield its port."""
    ids = mlrt.TensorSpec(("batch", "length"), "int64")
    program = mlrt.trace(lambda ids: mlrt.nn.embedding(ids, TABLE).sum(2).cumsum(1), ids)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        program.save(path := Path(folder, "sums.mlrt"))
        flags = f"--port 0 --pad length=0 --max-requests {CAPACITY} --max-request-bytes 20000"
        command = [sys.executable, "-m", "mlrt", "serve", f"sums={path}", *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                yield int(server.stdout.readline().rpartition(":")[2])
            finally:
                server.send_signal(signal.SIGTERM)
                try:
                    server.wait(30)
                finally:
                    server.kill()
                log.seek(0)
                assert (server.returncode, text := log.read()) == (0, b""), text.decode()[:3000]


class Soak:
    def __init__(self, port):
        self.port, self.rng, self.numbers = port, random.Random(0), itertools.count()
        self.outcomes = collections.Counter()

    def request(self, last=None):
        """A random request's body, and the id and data that its response must have."""
        ids = [self.rng.randrange(1, 1000) for _ in range(self.rng.randint(5, 16))]
        sums, name = TABLE[ids].sum(1).cumsum().tolist(), str(next(self.numbers))
        ids[-1] = last or ids[-1]
        return {"id": name, "inputs": [wire.tensor("ids", [ids])]}, (name, sums)

    async def exchange(self, stream, kind, overloaded=False):
        """Make one request of this `kind`. Returns whether the connection is still usable."""
        body, answer = self.request(5000 if kind == "out of range" else None)
        if kind == "late":
            body["parameters"] = {"timeout": 1}
        sent = wire.message(INFER, body)
        if kind == "malformed":
            text = sent.partition(b"\r\n\r\n")[2]
            sent = wire.message(INFER, text[: self.rng.randrange(len(text))])
        elif kind in ("oversized", "not HTTP"):
            sent = wire.message(INFER, bytes(30_000)) if kind == "oversized" else b"\1\2\r\n\r\n"
        elif kind == "left while sending":
            sent = sent[: self.rng.randrange(1, len(sent))]
        await stream.send_all(sent)
        if kind.startswith("left"):
            if self.rng.random() < 0.5:  # A reset, and not a polite close.
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.outcomes[kind] += 1
            return False
        with trio.fail_after(60):
            status, got = await wire.response(stream)
        wanted = {"good": 200, "late": 504, "oversized": 413}.get(kind, 400)
        assert status == wanted or (overloaded and status == 503), (kind, status, got)
        if status == 200:
            assert (got["id"], got["outputs"][0]["data"]) == answer
        elif kind != "not HTTP":
            assert list(got) == ["error"] and got["error"]
        self.outcomes[f"{kind}: {status}"] += 1
        return kind != "not HTTP"

    async def load(self, count, clients, faults=0.0):
        """Make `count` requests, a fraction `faults` of them faulty. Returns the median latency."""
        remaining, latencies = iter(range(count)), []
        kinds = ["malformed", "out of range", "oversized", "late", "not HTTP"]
        kinds += ["left while sending", "left while waiting"]

        async def client():
            stream = await wire.connect(self.port)
            for _ in remaining:
                kind = self.rng.choice(kinds) if self.rng.random() < faults else "good"
                began = time.perf_counter()
                # A client that left holds its place until the server has noticed.
                if not await self.exchange(stream, kind, overloaded=faults > 0):
                    await stream.aclose()
                    stream = await wire.connect(self.port)
                latencies.append(time.perf_counter() - began)
            await stream.aclose()

        async with trio.open_nursery() as nursery:
            for _ in range(clients):
                nursery.start_soon(client)
        return statistics.median(latencies)

    async def idle_metrics(self):
        """The metrics that have no labels, once nothing is in flight."""
        with trio.fail_after(10):
            while True:
                lines = (await wire.ask(self.port, "/metrics"))[1].decode().splitlines()
                samples = {x.split()[0]: float(x.split()[1]) for x in lines if x[0] != "#"}
                if not samples["mlrt_requests_in_flight"]:
                    return samples


async def soak(port, count):
    """Returns the outcomes, the latency before and after, and the memory along the way."""
    run, tenth, memory = Soak(port), count // 10, []
    await run.load(tenth // 2, CLIENTS)
    before = await run.load(tenth // 2, CLIENTS)
    for phase in range(
        8
    ):  # The first burst sets the high-water mark; later ones must not raise it.
        await run.load(tenth, 5 * CAPACITY if phase % 3 == 0 else CLIENTS, faults=0.1)
        memory.append((await run.idle_metrics()).get("process_resident_memory_bytes", 0) / 1e6)
    after = await run.load(tenth, CLIENTS)
    assert run.outcomes.total() == tenth * 9 + tenth // 2 * 2
    return run.outcomes, before, after, memory


def main():
    with running_server() as port:
        outcomes, before, after, memory = trio.run(soak, port, int((sys.argv[1:] or [100_000])[0]))
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8} {outcome}")
    print(f"median latency: {before * 1e3:.1f} ms before, {after * 1e3:.1f} ms after")
    print("memory after each part, in MB:", *(f"{size:.0f}" for size in memory))
    assert outcomes["good: 503"], "the burst never overloaded the server"
    assert memory[-1] - memory[1] < _MOST_GROWTH_MB, "memory grew"
    assert after < before * _MOST_SLOWDOWN, "latency did not return to normal"


if __name__ == "__main__":
    main()
