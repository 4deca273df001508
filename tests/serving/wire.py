"""A small HTTP client that, unlike a real one, will send anything and leave at any point."""

import json

import h11
import numpy as np
import trio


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


async def connect(port):
    return await trio.open_tcp_stream("127.0.0.1", port)


async def response(stream):
    """The status, and the body: parsed, if it is JSON."""
    reader, body = h11.Connection(h11.CLIENT), b""
    reader.send(h11.Request(method="GET", target="/", headers=[("host", "localhost")]))
    while not isinstance(event := reader.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            reader.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Response):
            head = event
        else:
            body += event.data
    is_json = dict(head.headers).get(b"content-type") == b"application/json"
    return head.status_code, json.loads(body) if is_json else body


async def ask(port, *parts):
    async with await connect(port) as stream:
        await stream.send_all(message(*parts))
        return await response(stream)
