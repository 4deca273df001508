"""Normalisation layers."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.nn.support import (
    affine,
    as_array,
    call_kernel,
    cast,
    check_rank,
    on_floats,
)


@on_floats
def normalize(x: Any, axis: int = -1, epsilon: float = 1e-12) -> Any:
    """Scale the vectors along an axis to a Euclidean length of 1.

    Args:
        x: The input.
        axis: The axis of the vectors.
        epsilon: The smallest divisor, so that a vector of zeros stays zeros.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.normalize([3.0, 4.0]).tolist()
        [0.6, 0.8]
    """
    return x / np.maximum(
        call_kernel("nn.root", as_array(np.sum(x * x, axis, keepdims=True))), epsilon
    )


@on_floats
def layer_norm(
    x: Any, scale: Any = None, bias: Any = None, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    """Normalise to mean 0 and variance 1 over `axis` and all the axes that follow it.

    Args:
        x: The input.
        scale: Factors for the normalised elements, or None.
        bias: Offsets to add after that, or None.
        axis: The first axis to normalise over.
        epsilon: What to add to the variance.

    Returns:
        An array of the shape of `x`.

    Raises:
        InputError: `scale` or `bias` does not broadcast to `x`.

    Example:
        >>> mlrt.nn.layer_norm([1.0, 3.0]).round(3).tolist()
        [-1.0, 1.0]
    """
    if isinstance(scale, tuple) and scale and all(type(size) is int for size in scale):
        # PyTorch's second argument. It would broadcast, and silently scale by the width.
        raise TypeError(f"`scale` takes factors, not the shape {scale}; `axis` chooses the axes")
    scale = cast(1 if scale is None else scale, x.dtype)
    bias = cast(0 if bias is None else bias, x.dtype)
    return call_kernel(
        "nn.layer_norm", x, scale, bias, axis=operator.index(axis), epsilon=float(epsilon)
    )


@on_floats
def rms_norm(x: Any, scale: Any = None, axis: int = -1, epsilon: float = 1e-6) -> Any:
    """Divide by the root mean square over `axis` and all the axes that follow it.

    Args:
        x: The input.
        scale: Factors for the normalised elements, or None.
        axis: The first axis to normalise over.
        epsilon: What to add to the mean square.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.rms_norm([1.0, 7.0]).round(3).tolist()
        [0.2, 1.4]
    """
    axes = tuple(range(np.lib.array_utils.normalize_axis_index(axis, x.ndim), x.ndim))
    return affine(x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon), scale, None)


@on_floats
def batch_norm(
    x: Any, mean: Any, variance: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Normalise each channel by the statistics given, as in inference.

    Args:
        x: A (batch, channel, spatial...) array.
        mean: The mean of each channel.
        variance: The variance of each channel.
        scale: A factor for each channel, or None.
        bias: An offset for each channel, or None.
        epsilon: What to add to the variance.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.batch_norm([[5.0, 5.0]], mean=[1, 3], variance=[4, 4]).round(3).tolist()
        [[2.0, 1.0]]
    """
    check_rank(x, 2)
    factor = affine(1 / np.sqrt(cast(variance, x.dtype) + epsilon), scale, None)
    centred = affine(x, None, -cast(mean, x.dtype), x.ndim - 2)
    return affine(centred, factor, bias, x.ndim - 2)


@on_floats
def group_norm(
    x: Any, groups: int, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Normalise each group of channels, in each item of the batch.

    With as many groups as channels, this is instance normalisation.

    Args:
        x: A (batch, channel, spatial...) array.
        groups: The number of groups of consecutive channels.
        scale: A factor for each channel, or None.
        bias: An offset for each channel, or None.
        epsilon: What to add to the variance.

    Returns:
        An array of the shape of `x`.

    Raises:
        InputError: The channels do not divide into that many groups.

    Example:
        >>> mlrt.nn.group_norm([[1.0, 3.0, 10.0, 30.0]], groups=2).round(3).tolist()
        [[-1.0, 1.0, -1.0, 1.0]]
    """
    check_rank(x, 2)
    if operator.index(groups) < 1 or (isinstance(x.shape[1], int) and x.shape[1] % groups):
        raise ValueError(f"{x.shape[1]} channels do not divide into {groups} groups")
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return affine(layer_norm(rows, epsilon=epsilon).reshape(x.shape), scale, bias, x.ndim - 2)
