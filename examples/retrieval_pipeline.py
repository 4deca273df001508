"""Embeds a query, looks it up in two places at once, and reranks, all under one deadline.

One lookup has a timeout and a fallback. Both go to a real HTTP server (see document_store.py).
"""

import time

import numpy as np
import trio
from document_store import DOCUMENTS, WIDTH, DocumentStore, count_trigrams

import mlrt

HITS = [mlrt.TensorSpec(("hits",), "int64"), mlrt.TensorSpec(("hits", WIDTH), "float32")]
store = DocumentStore()


@mlrt.kernel("app.tokenize", results=[mlrt.TensorSpec((WIDTH,), "float32")], pure=True)
def tokenize(query):
    return count_trigrams(query.item())


@mlrt.kernel("app.search_recent", results=HITS, cost=50_000_000)
async def search_recent(vector):
    return await store.search("recent", vector)


@mlrt.kernel("app.search_archive", results=HITS, cost=50_000_000)
async def search_archive(vector):
    return await store.search("archive", vector)


@mlrt.function(signatures=[(mlrt.TensorSpec((), "string"),)])
def answer(query):
    counts = tokenize(query)
    vector = np.sqrt(counts / counts.sum())

    # Nothing says that the lookups overlap: the compiler sees that neither needs the other.
    new_ids, new_rows = search_recent(vector)
    nothing = np.zeros(0, np.int64), np.zeros((0, WIDTH), np.float32)
    old_ids, old_rows = mlrt.try_call(search_archive, nothing, vector, timeout=0.25)

    ids = np.concatenate([new_ids, old_ids])
    scores = np.concatenate([new_rows, old_rows]) @ vector
    return {"best": ids[scores.argmax()], "scores": scores}


pipeline = answer.with_options(timeout=0.6)


async def ask(situation: str, **delays: float) -> None:
    store.delays = delays
    began = time.perf_counter()
    try:
        outputs = await pipeline.run("how to bake bread")
        outcome = f"best of {len(outputs['scores'])}: {DOCUMENTS[outputs['best']]}"
    except mlrt.DeadlineError as error:
        outcome = f"DeadlineError: {error}"
    print(f"{situation}: {(time.perf_counter() - began) * 1000:.0f} ms\n  {outcome}")


async def main() -> None:
    print("One program embeds a query, searches two shelves over HTTP, and reranks the hits.\n")
    with store.serving():
        await answer.run("bread")  # The first call traces and compiles, so it gets no deadline.
        await ask("each lookup takes 100 ms, and they overlap", recent=0.1, archive=0.1)
        await ask("the archive hangs, and its fallback answers", recent=0.1, archive=30)
        await ask("both hang, and the deadline ends the call", recent=30, archive=30)


if __name__ == "__main__":
    trio.run(main)
