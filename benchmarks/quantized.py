"""How closely quantized MiniLM's results follow onnxruntime's."""

from __future__ import annotations

import numpy as np

import mlrt
from benchmarks import harness


def agreement(path: str) -> None:
    """Compare token vectors with onnxruntime's: mlrt's, and its own without optimization."""
    program, rng = mlrt.load(path), np.random.default_rng(1)
    peer, plain = harness.session(path, 1), harness.session(path, 1, optimize=False)
    cosines: dict[str, list[np.ndarray]] = {"mlrt": [], "onnxruntime, unoptimized": []}
    for _ in range(100):
        ids = rng.integers(1000, 30000, (1, rng.integers(8, 129)))
        inputs = harness.minilm_inputs(*ids.shape) | {"input_ids": ids}
        outputs = (
            *peer.run(None, inputs),
            *program.run_sync(inputs).values(),
            *plain.run(None, inputs),
        )
        want, *others = (y[0] / np.linalg.norm(y[0], axis=1, keepdims=True) for y in outputs)
        for per_input, got in zip(cosines.values(), others, strict=True):
            per_input.append(np.vecdot(got, want))
    for name, per_input in cosines.items():
        tokens, worst = np.concatenate(per_input), min(map(np.mean, per_input))
        print(
            f"{name}: cosine {tokens.min():.3f} at least, {tokens.mean():.4f} on average,", end=" "
        )
        print(f"{worst:.3f} on average for the worst input")


if __name__ == "__main__":
    agreement(harness.minilm_path("model_quantized"))
