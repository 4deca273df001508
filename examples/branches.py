"""Three branches of a plain NumPy function run at the same time, without any annotation."""

import time

import numpy as np
import trio

import mlrt

rng = np.random.default_rng(0)
TEXT, IMAGE = rng.standard_normal((2, 512, 512), np.float32) / 16


@mlrt.kernel("app.popularity", results=[mlrt.TensorSpec((None,), "float32")], cost=20_000_000)
async def popularity(ids):
    await trio.sleep(0.02)  # Stands for a feature store.
    return (1 / (1 + ids)).astype(np.float32)


def tower(x, weights):
    for _ in range(4):
        x = np.tanh(x @ weights)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


async def score(ids, text, image):
    match = (tower(text, TEXT) * tower(image, IMAGE)).sum(axis=1)
    return match + 0.1 * await popularity(ids)


async def main() -> None:
    inputs = (np.arange(512), *rng.standard_normal((2, 512, 512), np.float32))
    compiled = mlrt.function(score)
    print(compiled.program(*inputs).text().count("mlrt.async("), "streams start beside the root")
    results = []
    for label, function in (("mlrt", compiled), ("NumPy, step by step", score)):
        await function(*inputs)
        began = time.perf_counter()
        results.append(await function(*inputs))
        print(f"{label}: {(time.perf_counter() - began) * 1000:.0f} ms")
    np.testing.assert_allclose(*results, atol=1e-4)


if __name__ == "__main__":
    trio.run(main)
