"""Serves MiniLM with `mlrt serve`, and sends it sentences at once with Triton's gRPC client.

It downloads the model from Hugging Face (90 MB).
Needs two extras: pip install ".[examples,serve]"
"""

import asyncio
import subprocess
import sys
import urllib.request

import numpy as np
import tritonclient.grpc.aio as triton
from huggingface_hub import hf_hub_download
from tokenizing import BertTokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "Which animals live in the sea?"
SENTENCES = [
    "The stock market fell sharply after the interest rate decision.",
    "Knead the dough, and let it rise for an hour.",
    "A goalkeeper saved two penalties in the final.",
    "Octopuses have three hearts and blue blood.",
    "The night train to Vienna leaves from platform four.",
    "A deadlock is a cycle of tasks that wait for one another.",
]


async def embed(address: str, texts: list[str]) -> np.ndarray:
    """One request for each text, unpadded. The server merges those that arrive together."""
    tokenize = BertTokenizer(MODEL)
    requests = [
        [
            triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
            for name, array in tokenize([text]).items()
        ]
        for text in texts
    ]
    async with triton.InferenceServerClient(address) as client:
        replies = await asyncio.gather(*(client.infer("minilm", inputs) for inputs in requests))
    sums = [reply.as_numpy("last_hidden_state")[0].sum(0) for reply in replies]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    model = hf_hub_download(MODEL, "onnx/model.onnx")
    command = [sys.executable, "-m", "mlrt", "serve", f"minilm={model}"]
    options = ["--port", "0", "--grpc-port", "0", "--pad", "sequence_length=0"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            # Port 0 is any free port. The server prints a line that ends in each address.
            http, grpc = (server.stdout.readline().rpartition(" ")[2].strip() for _ in range(2))
            if not grpc:
                sys.exit("the server did not start")
            query, *vectors = asyncio.run(embed(grpc.removeprefix("grpc://"), [QUERY, *SENTENCES]))
            print(QUERY, SENTENCES[np.argmax(vectors @ query)])
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{http}/metrics") as metrics:
                for line in metrics.read().decode().splitlines():
                    if line.startswith("mlrt_batche"):
                        print(line)
        finally:
            server.terminate()  # It answers what is in flight, and then exits.


if __name__ == "__main__":
    main()
