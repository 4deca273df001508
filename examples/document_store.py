"""A small vector store behind HTTP on 127.0.0.1, with its client, for retrieval_pipeline.py."""

import contextlib
import json
import threading
import zlib
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import trio

WIDTH = 256
DOCUMENTS = [
    "A bakery on the corner now sells rye bread.",
    "The stock market fell after the rate decision.",
    "The night train to Vienna is running again.",
    "How to bake bread at home: knead, wait, and bake.",
    "Octopuses have three hearts and blue blood.",
    "How to mend a bicycle tyre.",
]
SHELVES = {"recent": np.arange(3), "archive": np.arange(3, 6)}


def count_trigrams(text: str) -> np.ndarray:
    padded = f"  {text.lower()} "
    slots = [zlib.crc32(padded[i : i + 3].encode()) % WIDTH for i in range(len(padded) - 2)]
    return np.bincount(slots, minlength=WIDTH).astype(np.float32)


VECTORS = np.sqrt([counts / counts.sum() for counts in map(count_trigrams, DOCUMENTS)])


class DocumentStore:
    def __init__(self) -> None:
        self.delays: dict[str, float] = {}  # How many seconds each shelf takes to answer.
        self._port = 0

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        store, closing = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                shelf = self.path.lstrip("/")
                vector = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                ids = SHELVES[shelf][np.argsort(-(VECTORS[SHELVES[shelf]] @ vector))[:2]]
                closing.wait(store.delays.get(shelf, 0))
                with contextlib.suppress(ConnectionError):  # The client has given up.
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps([ids.tolist(), VECTORS[ids].tolist()]).encode())

            def log_message(self, *arguments: object) -> None:
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self._port = server.server_port
            threading.Thread(target=server.serve_forever, args=(0.05,)).start()
            try:
                yield
            finally:
                closing.set()
                server.shutdown()

    async def search(self, shelf: str, vector: np.ndarray) -> tuple[list, list]:
        """The ids and vectors of the two nearest documents. Cancelling closes the connection."""
        body = json.dumps(vector.tolist())
        async with await trio.open_tcp_stream("127.0.0.1", self._port) as stream:
            request = f"POST /{shelf} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            await stream.send_all(request.encode())
            response = b"".join([chunk async for chunk in stream])
        ids, rows = json.loads(response.partition(b"\r\n\r\n")[2])
        return ids, rows
