"""A small HTTP client that, unlike a real one, will send anything and leave at any point."""

import asyncio
import contextlib
import json

import h11
import numpy as np
from prometheus_client.parser import text_string_to_metric_families


def tensor(name, data, datatype="INT64", **others):
    return {
        "name": name,
        "shape": list(np.shape(data)),
        "datatype": datatype,
        "data": data,
    } | others


def message(path, body=None, headers=None):
    body = json.dumps(body).encode() if isinstance(body, dict | list) else body
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "host: localhost"]
    fields = {"content-length": len(body or b"")} | (headers or {})
    lines += [f"{key}: {value}" for key, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()

    async def close(self):
        self.writer.transport.abort()
        with contextlib.suppress(OSError):
            await self.writer.wait_closed()

    async def parts(self):
        """Yield the head of one response, and then the chunks of its body."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "localhost")]))
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await self.reader.read(1 << 20))
            else:
                yield event if isinstance(event, h11.Response) else event.data

    async def response(self):
        """The status, and the body: parsed, if it is JSON or events. Sets `headers`."""
        head, *chunks = [part async for part in self.parts()]
        self.headers, body = dict(head.headers), b"".join(chunks)
        kind = self.headers.get(b"content-type", b"")
        if kind.startswith(b"text/event-stream"):
            *events, rest = body.split(b"\n\n")
            assert not rest and all(event.startswith(b"data: ") for event in events)
            return head.status_code, [json.loads(event[6:]) for event in events]
        return head.status_code, json.loads(body) if kind == b"application/json" else body


async def connect(port):
    return Connection(*await asyncio.open_connection("127.0.0.1", port))


async def ask(port, *parts):
    async with await connect(port) as connection:
        connection.send(message(*parts))
        return await connection.response()


async def metrics(port, prefix=""):
    """Each sample's value, by a tuple of its name and its labels' values."""
    families = text_string_to_metric_families((await ask(port, f"{prefix}/metrics"))[1].decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
