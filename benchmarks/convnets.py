"""Small convolutional networks for `training`, each written once for both mlrt and PyTorch.

A network is a function of a `Layers` and a batch of images, which returns the logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import mlrt

CLASSES = 10


class Layers:
    """mlrt's layers. Each takes its parameters from `take(shape)`, in the order of the calls."""

    def __init__(self, take: Callable[[tuple[int, ...]], Any]) -> None:
        self.take = take

    def conv(self, x: Any, filters: int, size: int, bias: bool = True, **options: int) -> Any:
        channels = x.shape[1] // options.get("groups", 1)
        weights = self.take((filters, channels, *[size] * (x.ndim - 2)))
        return self._conv(x, weights, self.take((filters,)) if bias else None, **options)

    def dense(self, x: Any, width: int) -> Any:
        x = x.reshape(x.shape[0], -1)
        return x @ self.take((width, x.shape[1])).T + self.take((width,))

    def batch_norm(self, x: Any) -> Any:
        return self._batch_norm(x, 1 + self.take(x.shape[1:2]), self.take(x.shape[1:2]))

    def _conv(self, x: Any, weights: Any, bias: Any, **options: Any) -> Any:
        return mlrt.nn.conv(x, weights, bias, **options)

    def _batch_norm(self, x: Any, scale: Any, bias: Any) -> Any:
        axes = (0, *range(2, x.ndim))
        return mlrt.nn.batch_norm(x, x.mean(axes), x.var(axes), scale, bias)

    def relu(self, x: Any) -> Any:
        return mlrt.nn.relu(x)

    def max_pool(self, x: Any, *options: int) -> Any:
        return mlrt.nn.max_pool(x, *options)

    def average_pool(self, x: Any, size: int) -> Any:
        return mlrt.nn.average_pool(x, size)


class TorchLayers(Layers):
    def __init__(self, torch: Any, parameters: Iterator[Any]) -> None:
        super().__init__(lambda shape: next(parameters))
        self.functional = torch.nn.functional

    def _for_rank(self, name: str, x: Any) -> Any:
        return getattr(self.functional, f"{name}{x.ndim - 2}d")

    def _conv(self, x: Any, weights: Any, bias: Any, **options: Any) -> Any:
        return self._for_rank("conv", x)(x, weights, bias, **options)

    def _batch_norm(self, x: Any, scale: Any, bias: Any) -> Any:
        return self.functional.batch_norm(x, None, None, scale, bias, training=True)

    def relu(self, x: Any) -> Any:
        return self.functional.relu(x)

    def max_pool(self, x: Any, *options: int) -> Any:
        return self._for_rank("max_pool", x)(x, *options)

    def average_pool(self, x: Any, size: int) -> Any:
        return self._for_rank("avg_pool", x)(x, size)


Network = Callable[[Layers, Any], Any]


def initial_parameters(network: Network, x: np.ndarray) -> list[np.ndarray]:
    rng, parameters = np.random.default_rng(0), []

    def take(shape: tuple[int, ...]) -> np.ndarray:
        scale = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        parameters.append(scale * rng.standard_normal(shape, np.float32))
        return parameters[-1]

    network(Layers(take), x[:2])
    return parameters


def lenet(nn: Layers, x: Any) -> Any:
    x = nn.average_pool(nn.relu(nn.conv(x, 6, 5, padding=2)), 2)
    x = nn.average_pool(nn.relu(nn.conv(x, 16, 5)), 2)
    return nn.dense(nn.relu(nn.dense(nn.relu(nn.dense(x, 120)), 84)), CLASSES)


def mnist(nn: Layers, x: Any) -> Any:
    for filters in (16, 32):
        x = nn.max_pool(nn.relu(nn.conv(x, filters, 3, padding=1)), 2)
    return nn.dense(x, CLASSES)


def cifar(nn: Layers, x: Any) -> Any:
    for filters in (32, 64, 128):
        x = nn.max_pool(nn.relu(nn.conv(x, filters, 3, padding=1)), 2)
    return nn.dense(nn.relu(nn.dense(x, 128)), CLASSES)


def _normalized_conv(nn: Layers, x: Any, filters: int, size: int, **options: int) -> Any:
    return nn.batch_norm(nn.conv(x, filters, size, bias=False, padding=size // 2, **options))


def resnet(nn: Layers, x: Any) -> Any:
    x = nn.relu(_normalized_conv(nn, x, 16, 3))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        y = _normalized_conv(
            nn, nn.relu(_normalized_conv(nn, x, filters, 3, stride=stride)), filters, 3
        )
        x = nn.relu(y + (x if stride == 1 else _normalized_conv(nn, x, filters, 1, stride=stride)))
    return nn.dense(x.mean((2, 3)), CLASSES)


def separable(nn: Layers, x: Any) -> Any:
    x = nn.max_pool(nn.relu(nn.conv(x, 32, 3, padding=1)), 3, 2, 1)
    for filters, stride in ((64, 1), (128, 2), (128, 1)):
        x = nn.relu(nn.conv(x, x.shape[1], 3, padding=1, stride=stride, groups=x.shape[1]))
        x = nn.relu(nn.conv(x, filters, 1))
    return nn.dense(nn.average_pool(x, 8), CLASSES)


def dilated_1d(nn: Layers, x: Any) -> Any:
    for dilation, groups in ((1, 1), (2, 1), (4, 4)):
        x = nn.relu(nn.conv(x, 64, 5, padding=2 * dilation, dilation=dilation, groups=groups))
    return nn.dense(nn.max_pool(x, x.shape[2]), CLASSES)


# Each network, with the shape of its batch.
NETWORKS: list[tuple[Network, tuple[int, ...]]] = [
    (lenet, (64, 1, 28, 28)),
    (mnist, (64, 1, 28, 28)),
    (cifar, (32, 3, 32, 32)),
    (resnet, (32, 3, 32, 32)),
    (separable, (32, 3, 32, 32)),
    (dilated_1d, (32, 8, 256)),
]
