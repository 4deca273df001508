"""Activation functions, and softmax with its relatives."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.autodiff.grad import stop_gradient
from mlrt.nn.support import as_array, call_kernel, cast, on_floats, public


@public
def relu(x: Any) -> Any:
    """`max(x, 0)`, elementwise. Integers keep their dtype.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.relu([-1.0, 2.0]).tolist()
        [0.0, 2.0]
    """
    return call_kernel("nn.relu", as_array(x))


@on_floats
def relu6(x: Any) -> Any:
    """`x` clipped to the range from 0 to 6.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.relu6([-1.0, 2.0, 7.0]).tolist()
        [0.0, 2.0, 6.0]
    """
    return np.clip(x, 0, 6)


@on_floats
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        x: The input.
        negative_slope: The factor for negative elements.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.leaky_relu([-1.0, 2.0]).tolist()
        [-0.01, 2.0]
    """
    return np.where(x < 0, x * negative_slope, x)


@on_floats
def elu(x: Any, alpha: Any = 1.0) -> Any:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x: The input.
        alpha: The result tends to `-alpha` as `x` falls.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.elu([-1.0, 2.0]).round(3).tolist()
        [-0.632, 2.0]
    """
    # Without the minimum, an overflow on the unused side would make the gradient NaN.
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


@on_floats
def selu(x: Any) -> Any:
    """The scaled `elu`, with the constants that make a network self-normalising.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.selu([-1.0, 2.0]).round(3).tolist()
        [-1.111, 2.101]
    """
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@on_floats
def erf(x: Any) -> Any:
    """The error function, elementwise.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.erf([0.0, 1.0]).round(3).tolist()
        [0.0, 0.843]
    """
    return call_kernel("nn.erf", x)


@on_floats
def gelu(x: Any, approximate: str = "none") -> Any:
    """The Gaussian error linear unit: `x` times the normal distribution's CDF at `x`.

    Args:
        x: The input.
        approximate: "none" for the exact function, or "tanh" for the approximation in GPT-2.

    Returns:
        An array of the shape of `x`.

    Raises:
        InputError: `approximate` is neither "none" nor "tanh".

    Example:
        >>> mlrt.nn.gelu([-1.0, 1.0]).round(3).tolist()
        [-0.159, 0.841]
    """
    return call_kernel("nn.gelu", x, approximate=approximate)


@on_floats
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, elementwise.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.sigmoid([0.0, 2.0]).round(3).tolist()
        [0.5, 0.881]
    """
    return call_kernel("nn.sigmoid", x)


@on_floats
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`, also called swish.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.silu([0.0, 2.0]).round(3).tolist()
        [0.0, 1.762]
    """
    return x * sigmoid(x)


@on_floats
def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, computed without overflow.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.softplus([0.0, 1000.0]).round(3).tolist()
        [0.693, 1000.0]
    """
    # Like `relu`, this takes 0 for a negative number. With `abs`, derivatives at 0 would be wrong.
    minus_abs = x * (1 - 2 * cast(x > 0, x.dtype))
    return relu(x) + np.log1p(np.exp(minus_abs))


@on_floats
def log_sigmoid(x: Any) -> Any:
    """`log(sigmoid(x))`, computed without overflow.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.log_sigmoid([0.0, -1000.0]).round(3).tolist()
        [-0.693, -1000.0]
    """
    return -softplus(-x)


@on_floats
def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`, elementwise.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.mish([0.0, 1.0]).round(3).tolist()
        [0.0, 0.865]
    """
    return x * np.tanh(softplus(x))


@on_floats
def softsign(x: Any) -> Any:
    """`x / (abs(x) + 1)`, elementwise.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.softsign([-1.0, 3.0]).tolist()
        [-0.5, 0.75]
    """
    return x / (abs(x) + 1)


@on_floats
def hard_sigmoid(x: Any) -> Any:
    """`relu6(x + 3) / 6`, a piecewise linear sigmoid.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.hard_sigmoid([-4.0, 0.0, 4.0]).tolist()
        [0.0, 0.5, 1.0]
    """
    return relu6(x + 3) / 6


@on_floats
def hard_swish(x: Any) -> Any:
    """`x * hard_sigmoid(x)`, elementwise.

    Args:
        x: The input.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.hard_swish([1.5, 4.0]).tolist()
        [1.125, 4.0]
    """
    return x * hard_sigmoid(x)


@on_floats
def glu(x: Any, axis: int = -1) -> Any:
    """The gated linear unit: the first half of `x` times the sigmoid of the second half.

    Args:
        x: The input.
        axis: The axis to cut in halves.

    Returns:
        An array that is half as long as `x` along `axis`.

    Raises:
        InputError: The length of `axis` is odd.

    Example:
        >>> mlrt.nn.glu([4.0, 0.0]).tolist()
        [2.0]
    """
    values, gates = np.split(x, 2, axis)
    return values * sigmoid(gates)


@on_floats
def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along an axis.

    Args:
        x: The input.
        axis: The axis to normalise.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.softmax([0.0, np.log(3)]).round(3).tolist()
        [0.25, 0.75]
    """
    return call_kernel("nn.softmax", x, axis=operator.index(axis))


def _finite_max(x: Any, axis: Any) -> Any:
    """Return the maximum, to subtract before `exp`. The shift cancels, so it needs no gradient."""
    shift = np.max(stop_gradient(x), axis, keepdims=True, initial=-math.inf)
    return np.where(np.isfinite(shift), shift, 0)


@on_floats
def log_softmax(x: Any, axis: int = -1) -> Any:
    """`log(softmax(x))`, computed without overflow.

    Args:
        x: The input.
        axis: The axis to normalise.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.log_softmax([0.0, 1000.0]).tolist()
        [-1000.0, 0.0]
    """
    shifted = x - _finite_max(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@on_floats
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, computed without overflow.

    Args:
        x: The input.
        axis: The axis or axes to sum over, or None for all.
        keepdims: Whether to keep those axes, with size 1.

    Returns:
        The reduced array.

    Example:
        >>> mlrt.nn.logsumexp([[1000.0, 1000.0]], axis=1).round(3).tolist()
        [1000.693]
    """
    shift = _finite_max(x, axis)
    result = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return result if keepdims else np.squeeze(result, axis)
