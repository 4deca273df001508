"""Serves MiniLM with `mlrt serve`, and sends it sentences at once with NVIDIA's Triton client.

It downloads the model from Hugging Face (90 MB).
Needs two extras: pip install ".[examples,serve]"
"""

import subprocess
import sys
import urllib.request

import numpy as np
import tritonclient.http as triton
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


def embed(address: str, texts: list[str]) -> np.ndarray:
    """One request for each text, unpadded. The server merges those that arrive together."""
    tokenize = BertTokenizer(MODEL)
    with triton.InferenceServerClient(address, concurrency=len(texts)) as client:
        names = [port["name"] for port in client.get_model_metadata("minilm")["inputs"]]
        pending = []
        for text in texts:
            arrays = tokenize([text])
            inputs = [
                triton.InferInput(name, arrays[name].shape, "INT64").set_data_from_numpy(
                    arrays[name]
                )
                for name in names
            ]
            pending.append(client.async_infer("minilm", inputs, timeout=60_000_000))
        sums = [reply.get_result().as_numpy("last_hidden_state")[0].sum(0) for reply in pending]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    model = hf_hub_download(MODEL, "onnx/model.onnx")
    command = ["serve", f"minilm={model}", "--port", "0", "--pad", "sequence_length=0"]
    with subprocess.Popen(
        [sys.executable, "-m", "mlrt", *command], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            if not (url := server.stdout.readline().rpartition(" ")[2].strip()):
                sys.exit("the server did not start")
            query, *vectors = embed(url.removeprefix("http://"), [QUERY, *SENTENCES])
            print(QUERY, SENTENCES[np.argmax(vectors @ query)])
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{url}/metrics") as metrics:
                for line in metrics.read().decode().splitlines():
                    if line.startswith("mlrt_batche"):
                        print(line)
        finally:
            server.terminate()  # It answers what is in flight, and then exits.


if __name__ == "__main__":
    main()
