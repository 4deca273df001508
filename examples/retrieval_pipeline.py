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


pipeline = mlrt.parse("""
func.func @archive(%vector: tensor<256xf32>) -> (tensor<?xi64>, tensor<?x256xf32>) {
  %ids, %rows = app.search_archive(%vector)
  return %ids, %rows
}

func.func @nothing(%vector: tensor<256xf32>) -> (tensor<?xi64>, tensor<?x256xf32>) {
  %ids = np.const() {value = dense<> : tensor<0xi64>}
  %rows = np.const() {value = dense<> : tensor<0x256xf32>}
  return %ids, %rows
}

func.func @main(%query: tensor<!mlrt.string>)
    -> (tensor<i64> {mlrt.name = "best"}, tensor<?xf32> {mlrt.name = "scores"}) {
  %counts = app.tokenize(%query)
  %weights = np.sqrt(%counts)
  %total = np.sum(%counts)
  %length = np.sqrt(%total)
  %vector = np.divide(%weights, %length)

  // Nothing says that the lookups overlap: the compiler sees that neither needs the other.
  %new_ids, %new_rows = app.search_recent(%vector)
  %old_ids, %old_rows = mlrt.try_call(%vector)
      {callee = @archive, fallback = @nothing, timeout = 0.25}

  %ids = np.concatenate(%new_ids, %old_ids)
  %rows = np.concatenate(%new_rows, %old_rows)
  %scores = np.matmul(%rows, %vector)
  %place = np.argmax(%scores)
  %best = np.take(%ids, %place)
  return %best, %scores
}
""").with_options(timeout=0.6)


async def ask(situation: str, **delays: float) -> None:
    store.delays = delays
    began = time.perf_counter()
    try:
        outputs = await pipeline.run(np.array("how to bake bread"))
        answer = f"best of {len(outputs['scores'])}: {DOCUMENTS[outputs['best']]}"
    except mlrt.DeadlineError as error:
        answer = f"DeadlineError: {error}"
    print(f"{situation}: {(time.perf_counter() - began) * 1000:.0f} ms\n  {answer}")


async def main() -> None:
    with store.serving():
        await ask("both lookups take 100 ms", recent=0.1, archive=0.1)
        await ask("the archive hangs, and its fallback answers", recent=0.1, archive=30)
        await ask("both hang, and the deadline ends the call", recent=30, archive=30)


if __name__ == "__main__":
    trio.run(main)
