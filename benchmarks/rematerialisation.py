"""The gradient of a deep network, as compiled and within a budget of a third of its memory."""

import tracemalloc

import numpy as np

import mlrt
from benchmarks.harness import compare, on_workers, seconds

LAYERS, WIDTH, BATCH = 64, 256, 1024
REDUCTION = 3.1  # The budget is the original peak over this.


def loss(layers, x):
    for weights, bias in layers:
        x = np.tanh(x @ weights + bias)
    return np.mean(x * x)


def peak_bytes(program: mlrt.Program, inputs: list[np.ndarray]) -> int:
    """Return a call's peak allocation, which includes activations, scratch space and gradients."""
    program(*inputs)
    tracemalloc.start()
    program(*inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCH, WIDTH), np.float32)
    layers = [
        (rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5, np.zeros(WIDTH, "f"))
        for _ in range(LAYERS)
    ]
    inputs = [*(array for layer in layers for array in layer), x]
    program = mlrt.grad(loss).program(layers, x)
    fitted, report = mlrt.fit_memory(program, peak_bytes(program, inputs) / REDUCTION)
    print(report)
    for workers in (1, 2):
        with on_workers(program, workers) as before, on_workers(fitted, workers) as after:
            pairs = list(zip(before(*inputs).values(), after(*inputs).values(), strict=True))
            error = max(np.abs(a - b).max() / np.abs(a).max() for a, b in pairs)
            assert error < 1e-5, error
            peaks = [peak_bytes(side, inputs) for side in (before, after)]
            times = compare(lambda: before(*inputs), lambda: after(*inputs), rounds=5)
        print(
            f"workers={workers}: peak {peaks[0] / 1e6:.1f} MB to {peaks[1] / 1e6:.1f} MB, "
            f"{peaks[0] / peaks[1]:.2f} times less; "
            f"time {seconds(times[0])} to {seconds(times[1])}, "
            f"ratio {times[1] / times[0]:.2f}; largest difference {error:.1g}"
        )


if __name__ == "__main__":
    main()
