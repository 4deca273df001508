"""Trains a small classifier on scikit-learn's handwritten digits, on two replicas.

Each replica takes half of a batch, and an all-reduce adds up their gradients. The whole step, with
the update, is one program.

Needs an extra: pip install ".[examples]"
"""

import numpy as np
from rich.progress import Progress, TextColumn
from sklearn.datasets import load_digits

import mlrt

HIDDEN, BATCH, EPOCHS, RATE, MOMENTUM = 64, 64, 30, 0.1, 0.9

replicas = mlrt.Replicas(2)


def initial_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {
        "w1": rng.standard_normal((64, HIDDEN), np.float32) * (2 / 64) ** 0.5,
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": rng.standard_normal((HIDDEN, 10), np.float32) * (1 / HIDDEN) ** 0.5,
        "b2": np.zeros(10, np.float32),
    }


def scores(weights, images):
    hidden = np.maximum(images @ weights["w1"] + weights["b1"], 0)
    return hidden @ weights["w2"] + weights["b2"]


def total_loss(weights, images, labels):
    """A sum, not a mean, so that it adds up however the batch is split."""
    log_probabilities = mlrt.nn.log_softmax(scores(weights, images))
    return -np.take_along_axis(log_probabilities, labels[:, None], axis=1).sum()


def loss_and_gradients(group, weights, images, labels):
    def on_each_replica(images, labels):
        return group.all_reduce(mlrt.value_and_grad(total_loss)(weights, images, labels))

    return group.unpack(group.run(on_each_replica, *group.split((images, labels))))[0]


@mlrt.function
def step(weights, velocities, images, labels):
    loss, gradients = loss_and_gradients(replicas, weights, images, labels)
    velocities = {
        name: MOMENTUM * velocities[name] + gradients[name] / len(images) for name in weights
    }
    return {name: weights[name] - RATE * velocities[name] for name in weights}, velocities, loss


def main() -> None:
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    held_out, training = np.split(rng.permutation(len(images)), [len(images) // 4])
    weights = initial_weights(rng)
    velocities = {name: np.zeros_like(array) for name, array in weights.items()}

    one, two = (
        loss_and_gradients(group, weights, images[training], labels[training])[1]
        for group in (mlrt.Replicas(1), replicas)
    )
    error = max(np.abs(one[name] - two[name]).max() / np.abs(one[name]).max() for name in one)
    print(f"two replicas' gradients differ from one's by {error:.1e}")

    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")) as bar:
        task = bar.add_task("Training", total=EPOCHS, loss="")
        for _ in range(EPOCHS):
            total, order = 0.0, rng.permutation(training)
            for start in range(0, len(order) - BATCH + 1, BATCH):
                rows = order[start : start + BATCH]
                weights, velocities, loss = step(weights, velocities, images[rows], labels[rows])
                total += float(loss)
            bar.update(task, advance=1, loss=f"loss {total / (start + BATCH):.4f}")

    correct = scores(weights, images[held_out]).argmax(axis=1) == labels[held_out]
    print(f"accuracy on {len(held_out)} held-out digits: {correct.mean():.1%}")


if __name__ == "__main__":
    main()
