"""A training step of small dense and convolutional networks, beside eager PyTorch.

Both have as many threads. A step is the cross-entropy loss, its gradient, and plain gradient
descent on every parameter.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

import mlrt
from benchmarks import convnets, harness

RATE = 0.01
# The batch, the widths of the layers, and how many steps make a turn.
NETWORKS = [
    (32, (64, 128, 10), 200),
    (128, (784, 256, 256, 10), 20),
    (256, (784, 1024, 1024, 10), 3),
]


def cross_entropy(logits: Any, labels: Any) -> Any:
    return -np.mean(np.take_along_axis(mlrt.nn.log_softmax(logits), labels[:, None], 1))


def loss(layers: Any, x: Any, labels: Any) -> Any:
    for weights, bias in layers[:-1]:
        x = mlrt.nn.relu(x @ weights + bias)
    return cross_entropy(x @ layers[-1][0] + layers[-1][1], labels)


@mlrt.function
def step(layers: Any, x: Any, labels: Any) -> Any:
    value, gradients = mlrt.value_and_grad(loss)(layers, x, labels)
    pairs = zip(layers, gradients, strict=True)
    return value, [(w - RATE * dw, b - RATE * db) for (w, b), (dw, db) in pairs]


def measure(torch: Any, function: Any, batch: int, widths: Any, repeat: int) -> list[float]:
    rng = np.random.default_rng(0)
    x, labels = rng.random((batch, widths[0]), np.float32), rng.integers(0, 10, batch)
    linear = [torch.nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    model = torch.nn.Sequential(*[m for layer in linear for m in (layer, torch.nn.ReLU())][:-1])
    descent = torch.optim.SGD(model.parameters(), RATE)
    inputs, targets = torch.from_numpy(x), torch.from_numpy(labels)

    def copy_parameters() -> Any:
        return [
            (m.weight.detach().numpy().T.copy(), m.bias.detach().numpy().copy()) for m in linear
        ]

    layers = copy_parameters()

    def ours() -> Any:
        value, layers[:] = function(layers, x, labels)
        return value

    def theirs() -> Any:
        descent.zero_grad()
        value = torch.nn.functional.cross_entropy(model(inputs), targets)
        value.backward()
        descent.step()
        return value.item()

    for _ in range(3):
        np.testing.assert_allclose(ours(), theirs(), 1e-4)
    for got, want in zip(
        itertools.chain(*layers), itertools.chain(*copy_parameters()), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5, rtol=0)
    return harness.compare(ours, theirs, repeat=repeat)


def convnet_step(network: convnets.Network) -> Any:
    def convnet_loss(parameters: Any, x: Any, labels: Any) -> Any:
        remaining = iter(parameters)
        return cross_entropy(network(convnets.Layers(lambda shape: next(remaining)), x), labels)

    @mlrt.function
    def step(parameters: Any, x: Any, labels: Any) -> Any:
        value, gradients = mlrt.value_and_grad(convnet_loss)(parameters, x, labels)
        return value, [p - RATE * g for p, g in zip(parameters, gradients, strict=True)]

    return step


def measure_convnet(
    torch: Any, function: Any, network: convnets.Network, shape: tuple[int, ...]
) -> list[float]:
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal(shape, np.float32), rng.integers(0, convnets.CLASSES, shape[0])
    parameters = convnets.initial_parameters(network, x)
    initial = list(parameters)
    tensors = [torch.tensor(p, requires_grad=True) for p in parameters]
    descent = torch.optim.SGD(tensors, RATE)
    inputs, targets = torch.from_numpy(x), torch.from_numpy(labels)

    def ours() -> Any:
        value, parameters[:] = function(parameters, x, labels)
        return value

    def theirs() -> Any:
        descent.zero_grad()
        logits = network(convnets.TorchLayers(torch, iter(tensors)), inputs)
        value = torch.nn.functional.cross_entropy(logits, targets)
        value.backward()
        descent.step()
        return value.item()

    np.testing.assert_allclose(ours(), theirs(), 1e-4)
    for before, after, tensor in zip(initial, parameters, tensors, strict=True):
        want = tensor.grad.numpy()
        np.testing.assert_allclose((before - after) / RATE, want, atol=5e-3 * np.abs(want).max())
    return harness.compare(ours, theirs, repeat=3)


def main() -> None:
    try:
        import torch
    except ImportError:
        print("training: skipped, since PyTorch is not installed (pip install torch)")
        return
    for threads in map(int, sys.argv[1:] or (1, 2)):
        torch.set_num_threads(threads)
        with harness.on_workers(step, threads) as function:
            for batch, widths, repeat in NETWORKS:
                times = measure(torch, function, batch, widths, repeat)
                what = f"{batch} x {'-'.join(map(str, widths))}, {threads} thread(s)"
                harness.report(what, times[0], "PyTorch", times[1])
        for network, shape in convnets.NETWORKS:
            with harness.on_workers(convnet_step(network), threads) as function:
                times = measure_convnet(torch, function, network, shape)
            what = f"{network.__name__} on {'x'.join(map(str, shape))}, {threads} thread(s)"
            harness.report(what, times[0], "PyTorch", times[1])


if __name__ == "__main__":
    main()
