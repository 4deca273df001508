"""Ranks sentences for a query with MiniLM, which it downloads from Hugging Face (90 MB).

Needs the examples extra: pip install ".[examples]"
Usage: python examples/semantic_search.py ["a query" [FILE of sentences, one a line]]
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizing import BertTokenizer

import mlrt

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 32
SENTENCES = [
    "The stock market fell sharply after the interest rate decision.",
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "A goalkeeper saved two penalties in the final.",
    "Octopuses have three hearts and blue blood.",
    "The night train to Vienna leaves from platform four.",
    "A deadlock is a cycle of tasks that wait for one another.",
]


class Embedder:
    def __init__(self) -> None:
        self._model = mlrt.load(hf_hub_download(MODEL, "onnx/model.onnx"))
        self._tokenize = BertTokenizer(MODEL)

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """One unit vector for each sentence: the mean of its tokens' vectors."""
        inputs = self._tokenize(sentences)
        tokens = self._model.run_sync(inputs)["last_hidden_state"]
        sums = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(query: str = "How do I bake bread?", file: str | None = None) -> None:
    lines = Path(file).read_text("utf-8-sig").splitlines() if file else SENTENCES
    sentences = [line for line in lines if line.strip()]
    if not sentences:
        sys.exit(f"{file} has no sentences")
    embed = Embedder()
    vectors = [embed(sentences[i : i + BATCH]) for i in range(0, len(sentences), BATCH)]
    scores = np.concatenate(vectors) @ embed([query])[0]
    print(f"query: {query}")
    for index in np.argsort(-scores)[:10]:
        print(f"{scores[index]:6.3f}  {sentences[index]}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
