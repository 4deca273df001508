"""The server's peer: FastAPI on uvicorn, with uvloop and httptools, calling onnxruntime directly.

    python benchmarks/serving_peer.py MODEL THREADS

With 0 threads it runs the model on the event loop, which is cheapest for a tiny one. It checks
nothing, and has no limits, metrics or timeouts.
"""

import asyncio
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

DTYPES = {"FP32": np.float32, "INT64": np.int64}
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
pool = ThreadPoolExecutor(threads) if (threads := int(sys.argv[2])) else None
app = FastAPI()


@app.post("/v2/models/m/infer")
async def infer(request: Request) -> Response:
    body = await request.json()
    feed = {
        x["name"]: np.array(x["data"], DTYPES[x["datatype"]]).reshape(x["shape"])
        for x in body["inputs"]
    }
    if pool is None:
        y = session.run(None, feed)[0]
    else:
        y = (await asyncio.get_running_loop().run_in_executor(pool, session.run, None, feed))[0]
    output = {"name": "y", "datatype": "FP32", "shape": y.shape}
    if "parameters" not in body:
        return JSONResponse({"outputs": [output | {"data": y.ravel().tolist()}]})
    head = json.dumps({"outputs": [output]}).encode()
    return Response(head + y.tobytes(), headers={"inference-header-content-length": str(len(head))})


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(
        app, loop="uvloop", http="httptools", log_level="error", timeout_keep_alive=600
    )
    uvicorn.Server(config).run([listener])
