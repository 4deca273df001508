"""Finds outliers in a stream of readings, keeps its state in variables, and resumes when restarted.

python examples/streaming.py state.safetensors 40     # the first 40 chunks
python examples/streaming.py state.safetensors 100    # goes on from there, even if killed
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import mlrt

CHANNELS, CHUNK, SAVE_EVERY = 4, 250, 10

state = {
    "chunks": mlrt.Variable(0),
    "mean": mlrt.Variable(np.zeros(CHANNELS)),
    "variance": mlrt.Variable(np.ones(CHANNELS)),
    "outliers": mlrt.Variable(np.zeros(CHANNELS, np.int64)),
}


@mlrt.function
def observe(readings):
    deviation = readings - state["mean"]
    unusual = np.abs(deviation) > 4 * np.sqrt(state["variance"])
    state["outliers"] += unusual.sum(axis=0)
    state["mean"] += 0.1 * deviation.mean(axis=0)
    state["variance"] += 0.1 * ((deviation**2).mean(axis=0) - state["variance"])
    state["chunks"] += 1


def chunk(number: int) -> np.ndarray:
    """Stands for a log that can be read again from any position."""
    return np.random.default_rng(number).standard_t(8, (CHUNK, CHANNELS)) + number / 100


def run(checkpoint: Path, until: int) -> None:
    if checkpoint.exists():
        mlrt.load_checkpoint(checkpoint, state)
        print(f"resuming at chunk {state['chunks']}")
    for number in range(int(state["chunks"]), until):
        observe(chunk(number))
        if (number + 1) % SAVE_EVERY == 0:
            mlrt.save_checkpoint(checkpoint, state)
    print(f"after {state['chunks']} chunks: outliers {state['outliers']}, mean {state['mean']}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder, "state.safetensors"), 45)  # The last five chunks are not saved.
            run(Path(folder, "state.safetensors"), 100)
