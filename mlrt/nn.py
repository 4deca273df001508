"""Neural-network functions. Each takes traced values and plain arrays alike.

Images and signals are (batch, channel, spatial...). Floats narrower than float32 are computed in
float32 and rounded once, and integers become float64 where a function needs floats. The first
argument decides the dtype. A wrong argument raises `InputError`, or `TraceError` in traced code.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mlrt.autodiff.grad import stop_gradient
from mlrt.errors import InputError
from mlrt.tracing import dispatch, scope, tracer
from mlrt_ops.core import attributes, dtypes, types
from mlrt_ops.kernels import KERNELS

__all__ = [
    *("attention", "average_pool", "batch_norm", "conv", "conv_transpose", "elu", "embedding"),
    *("erf", "gelu", "glu", "group_norm", "hard_sigmoid", "hard_swish", "layer_norm", "leaky_relu"),
    *("linear", "log_sigmoid", "log_softmax", "logsumexp", "max_pool", "mish", "normalize"),
    *("one_hot", "relu", "relu6", "resize", "rms_norm", "selu", "sigmoid", "silu", "softmax"),
    *("softplus", "softsign", "top_k"),
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _public(function: _Function) -> _Function:
    """Decorate a public function, so that it reports wrong arguments as mlrt's errors.

    Like a program, the function then does not warn of overflow.
    """
    name = f"mlrt.nn.{function.__name__}"

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if _is_traced(*args, *named.values()):
            result = dispatch.call(name, function, args, named)
            return tracer.copy(result) if isinstance(result, tracer.Tracer) else result
        try:
            with np.errstate(all="ignore"):
                return function(*args, **named)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"{name}: {error}") from error

    return call  # type: ignore[return-value]


def _as_array(x: Any) -> Any:
    return tracer.asarray(x) if _is_traced(x) else np.asarray(x)


def _is_traced(*values: Any) -> bool:
    return scope.ACTIVE.get() is not None and tracer.holds_tracers(values)


def _cast(x: Any, dtype: Any) -> Any:
    x = _as_array(x)
    return x if x.dtype == dtype else x.astype(dtype)


def _on_floats(function: _Function) -> _Function:
    """Decorate a public function that computes in floats. This includes `_public`.

    The function gets its first argument as an array of at least float32, and its result is cast
    back to that argument's dtype, or to float64 for integers.
    """

    @functools.wraps(function)
    def call(x: Any, *args: Any, **named: Any) -> Any:
        x = _as_array(x)
        if x.dtype.kind in dtypes.COMPLEX_OR_STRING_KINDS:
            raise TypeError(f"needs real numbers, got {x.dtype}")
        dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.F64
        wide = _cast(x, dtypes.F32 if dtype.itemsize < 4 else dtype)
        return _cast(function(wide, *args, **named), dtype)

    return _public(call)  # type: ignore[return-value]


def _call_kernel(name: str, *operands: Any, **options: Any) -> Any:
    """Record the kernel `name` if any argument is traced, and otherwise run it now."""
    if _is_traced(*operands, *options.values()):
        return tracer.emit(name, *operands, **options)
    kernel, operand_types = KERNELS[name], list(map(types.type_of, operands))
    options = attributes.normalize(options, kernel.attributes)
    kernel.infer(operand_types, options)  # Checks the operands.
    return kernel.bind(operand_types, options)(*operands)


def _affine(x: Any, scale: Any, bias: Any, trailing: int = 0) -> Any:
    """Return `x * scale + bias`. Either may be None, and `trailing` axes of `x` follow theirs."""
    for combine, operand in ((operator.mul, scale), (operator.add, bias)):
        if operand is not None:
            operand = _cast(operand, x.dtype)
            x = combine(x, operand[(..., *[None] * trailing)] if trailing else operand)
    return x


@_public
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
    return _call_kernel("nn.relu", _as_array(x))


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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
    return _call_kernel("nn.erf", x)


@_on_floats
def gelu(x: Any, approximate: str = "none") -> Any:
    """The Gaussian error linear unit: `x` times the normal distribution's CDF at `x`.

    It is exact, or with `approximate="tanh"` as in GPT-2.

    Args:
        x: The input.
        approximate: "none" for the exact function, or "tanh" for the approximation in GPT-2.

    Returns:
        An array of the shape of `x`.

    Raises:
        InputError: `approximate` is neither of those.

    Example:
        >>> mlrt.nn.gelu([-1.0, 1.0]).round(3).tolist()
        [-0.159, 0.841]
    """
    return _call_kernel("nn.gelu", x, approximate=approximate)


@_on_floats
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
    return _call_kernel("nn.sigmoid", x)


@_on_floats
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


@_on_floats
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
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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


@_on_floats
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
    return _call_kernel("nn.softmax", x, axis=operator.index(axis))


def _finite_max(x: Any, axis: Any) -> Any:
    """Return the maximum, to subtract before `exp`. The shift cancels, so it needs no gradient."""
    shift = np.max(stop_gradient(x), axis, keepdims=True, initial=-math.inf)
    return np.where(np.isfinite(shift), shift, 0)


@_on_floats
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


@_on_floats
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


@_on_floats
def normalize(x: Any, axis: int = -1, epsilon: float = 1e-12) -> Any:
    """Scale the vectors along an axis to a Euclidean length of 1.

    Args:
        x: The input.
        axis: The axis of the vectors.
        epsilon: A vector that is shorter than this is divided by this instead.

    Returns:
        An array of the shape of `x`.

    Example:
        >>> mlrt.nn.normalize([3.0, 4.0]).tolist()
        [0.6, 0.8]
    """
    return x / np.maximum(
        _call_kernel("nn.root", _as_array(np.sum(x * x, axis, keepdims=True))), epsilon
    )


@_on_floats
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

    Example:
        >>> mlrt.nn.layer_norm([1.0, 3.0]).round(3).tolist()
        [-1.0, 1.0]
    """
    scale = _cast(1 if scale is None else scale, x.dtype)
    bias = _cast(0 if bias is None else bias, x.dtype)
    return _call_kernel(
        "nn.layer_norm", x, scale, bias, axis=operator.index(axis), epsilon=float(epsilon)
    )


@_on_floats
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
    return _affine(x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon), scale, None)


@_on_floats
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
    factor = _affine(1 / np.sqrt(_cast(variance, x.dtype) + epsilon), scale, None)
    centred = _affine(x, None, -_cast(mean, x.dtype), x.ndim - 2)
    return _affine(centred, factor, bias, x.ndim - 2)


@_on_floats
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
    if isinstance(x.shape[1], int) and x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {groups} groups")
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return _affine(layer_norm(rows, epsilon=epsilon).reshape(x.shape), scale, bias, x.ndim - 2)


@_on_floats
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`. The weight is (outputs, inputs), as PyTorch stores it.

    Args:
        x: A (..., inputs) array.
        weight: An (outputs, inputs) array.
        bias: An offset for each output, or None.

    Returns:
        A (..., outputs) array.

    Raises:
        InputError: The shapes do not fit together.

    Example:
        >>> mlrt.nn.linear([1.0, 2.0], weight=[[3, 4]], bias=[5]).tolist()
        [16.0]
    """
    return _affine(x @ _cast(weight, x.dtype).T, None, bias)


@_public
def embedding(ids: Any, table: Any) -> Any:
    """`table[ids]`. Unlike indexing, this can be traced when only the ids are traced.

    Args:
        ids: Integers, in any shape.
        table: An array with a row for each id.

    Returns:
        An array with a row of `table` in place of each id.

    Raises:
        InputError: An id is out of range.

    Example:
        >>> mlrt.nn.embedding([1, 0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """
    return _call_kernel("np.take", _as_array(table), _as_array(ids), axis=0)


@_public
def one_hot(ids: Any, classes: int, dtype: Any = np.float32) -> Any:
    """Encode each id as a row with a single 1. An id outside `range(classes)` gives zeros.

    Args:
        ids: Integers, in any shape.
        classes: The length of a row.
        dtype: The dtype of the result.

    Returns:
        An array of shape `(*ids.shape, classes)`.

    Raises:
        InputError: The ids are not integers.

    Example:
        >>> mlrt.nn.one_hot([1, 5], classes=2).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    ids = _as_array(ids)
    if not dtypes.is_integer(ids.dtype):
        raise TypeError(f"ids must be integers, got {ids.dtype}")
    return (ids[..., None] == np.arange(classes, like=ids)).astype(dtype)


@_public
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """Find the `k` largest elements along an axis, in descending order.

    Of equal elements the earlier comes first, and NaN comes last.

    Args:
        x: The input.
        k: How many elements to find. It may be traced.
        axis: The axis to search.

    Returns:
        The elements and their indices. Both have length `k` along `axis`.

    Example:
        >>> mlrt.nn.top_k([1, 9, 4], 2)
        (array([9, 4]), array([1, 2]))
    """
    x, axis = _as_array(x), operator.index(axis)
    indices = _call_kernel("nn.top_k", x, k=[k if _is_traced(k) else operator.index(k)], axis=axis)
    return np.take_along_axis(x, indices, axis), indices


@_on_floats
def attention(
    query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: Any = None
) -> Any:
    """Scaled dot-product attention over (..., position, feature) arrays.

    A boolean mask is true where a query may look, and any other is added to the scores. With
    `causal`, query i sees the keys up to i.

    Args:
        query: A (..., queries, features) array.
        key: A (..., keys, features) array.
        value: A (..., keys, outputs) array.
        mask: An array that broadcasts to (..., queries, keys), or None.
        causal: Whether to hide later keys from each query.
        scale: The factor for the scores. By default it is `features ** -0.5`.

    Returns:
        A (..., queries, outputs) array.

    Raises:
        InputError: The shapes do not fit together.

    Example:
        >>> query = key = np.ones((2, 4))
        >>> mlrt.nn.attention(query, key, value=[[2.0], [4.0]], causal=True).tolist()
        [[2.0], [3.0]]
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ _cast(key, query.dtype).mT * scale
    if mask is not None and (mask := _as_array(mask)).dtype == dtypes.BOOL:
        scores = np.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + _cast(mask, scores.dtype)
    if causal:
        scores = np.where(
            np.tri(*scores.shape[-2:], dtype=dtypes.BOOL, like=scores), scores, -math.inf
        )
    return softmax(scores) @ _cast(value, query.dtype)


def _per_axis(sizes: Any, rank: int) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank


def _window_attributes(
    x: Any,
    stride: int | Sequence[int],
    padding: str | int | Sequence[int | tuple[int, int]],
    dilation: int | Sequence[int],
) -> dict[str, Any]:
    """Return the attributes of a convolution or a pooling kernel that describe its window."""
    rank = x.ndim - 2
    window: dict[str, Any] = {
        "strides": _per_axis(stride, rank),
        "dilations": _per_axis(dilation, rank),
    }
    if not isinstance(padding, str):
        pairs = [_per_axis(pair, 2) for pair in _per_axis(padding, rank)]
        # The kernels take all the axes' leading pads, and then all the trailing ones.
        return window | {"pads": [pair[side] for side in (0, 1) for pair in pairs]}
    if padding not in ("same", "valid"):
        raise ValueError(f'padding must be "same", "valid" or sizes, got {padding!r}')
    return window | {"padding": "same_upper" if padding == "same" else "explicit"}


@_on_floats
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """Convolve, in any number of spatial dimensions. As in PyTorch, the weight is not flipped.

    The weight is (outputs, inputs / groups, window...).

    Args:
        x: A (batch, inputs, spatial...) array.
        weight: An (outputs, inputs / groups, window...) array.
        bias: An offset for each output channel, or None.
        stride: The step between windows, for all the spatial axes or for each.
        padding: "same", "valid", a size for both ends of every spatial axis, or for each axis a
            size or a (before, after) pair.
        dilation: The step between a window's elements, for all the spatial axes or for each.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        A (batch, outputs, spatial...) array.

    Raises:
        InputError: The shapes and the options do not fit together.

    Example:
        >>> mlrt.nn.conv([[[1.0, 2.0, 4.0]]], weight=[[[-1, 1]]]).tolist()
        [[[1.0, 2.0]]]
    """
    window = _window_attributes(x, stride, padding, dilation)
    result = _call_kernel("nn.conv", x, _cast(weight, x.dtype), groups=groups, **window)
    return _affine(result, None, bias, x.ndim - 2)


@_on_floats
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | tuple[int, int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """The transpose of `conv`, which adds a weighted window to the result for each element.

    The weight is (inputs, outputs / groups, window...).

    Args:
        x: A (batch, inputs, spatial...) array.
        weight: An (inputs, outputs / groups, window...) array.
        bias: An offset for each output channel, or None.
        stride: The step between windows, for all the spatial axes or for each.
        padding: As for `conv`, but it is cut from the result.
        output_padding: Extra length at the end of all the spatial axes, or of each.
        dilation: The step between a window's elements, for all the spatial axes or for each.
        groups: The number of groups of channels that are convolved separately.

    Returns:
        A (batch, outputs, spatial...) array.

    Raises:
        InputError: The shapes and the options do not fit together.

    Example:
        >>> mlrt.nn.conv_transpose([[[1.0, 2.0]]], weight=[[[1, 1]]], stride=2).tolist()
        [[[1.0, 1.0, 2.0, 2.0]]]
    """
    window = _window_attributes(x, stride, padding, dilation)
    window["output_padding"] = _per_axis(output_padding, x.ndim - 2)
    result = _call_kernel("nn.conv_transpose", x, _cast(weight, x.dtype), groups=groups, **window)
    return _affine(result, None, bias, x.ndim - 2)


@_public
def max_pool(
    x: Any,
    window: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: str | int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Any:
    """The largest element of each window. The stride is the window's size unless given.

    Args:
        x: A (batch, channel, spatial...) array.
        window: The window's size, for all the spatial axes or for each.
        stride: The step between windows, in the same form. By default it is the window's size.
        padding: "same", "valid", a size for both ends of every spatial axis, or for each axis a
            size or a (before, after) pair.
        dilation: The step between a window's elements, for all the spatial axes or for each.
        ceil_mode: Whether to round the number of windows up, so that the last may be partial.

    Returns:
        A (batch, channel, spatial...) array, with an element for each window.

    Raises:
        InputError: The shapes and the options do not fit together.

    Example:
        >>> mlrt.nn.max_pool([[[1.0, 3.0, 4.0, 2.0]]], 2).tolist()
        [[[3.0, 4.0]]]
    """
    x = _as_array(x)
    options = _window_attributes(x, window if stride is None else stride, padding, dilation)
    return _call_kernel(
        "nn.max_pool", x, window=_per_axis(window, x.ndim - 2), ceil_mode=ceil_mode, **options
    )


@_on_floats
def average_pool(
    x: Any,
    window: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: str | int | Sequence[int | tuple[int, int]] = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Any:
    """The mean of each window. The stride is the window's size unless given.

    Args:
        x: A (batch, channel, spatial...) array.
        window: The window's size, for all the spatial axes or for each.
        stride: The step between windows, in the same form. By default it is the window's size.
        padding: "same", "valid", a size for both ends of every spatial axis, or for each axis a
            size or a (before, after) pair.
        ceil_mode: Whether to round the number of windows up, so that the last may be partial.
        count_padding: Whether the padding counts in the means, as zeros.

    Returns:
        A (batch, channel, spatial...) array, with an element for each window.

    Raises:
        InputError: The shapes and the options do not fit together.

    Example:
        >>> mlrt.nn.average_pool([[[1.0, 3.0, 4.0, 2.0]]], 2).tolist()
        [[[2.0, 3.0]]]
    """
    options = _window_attributes(x, window if stride is None else stride, padding, 1)
    options |= {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _call_kernel("nn.average_pool", x, window=_per_axis(window, x.ndim - 2), **options)


@_on_floats
def resize(
    x: Any,
    size: int | Sequence[int],
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    """Stretch the spatial axes to `size`, by "nearest", "linear" or "cubic" interpolation.

    Args:
        x: A (batch, channel, spatial...) array.
        size: The new length of all the spatial axes, or of each.
        mode: The kind of interpolation.
        align_corners: Whether to align the corner elements' centres, and not their outer edges.
        antialias: Whether to widen the filter when shrinking.

    Returns:
        A (batch, channel, size...) array.

    Raises:
        InputError: The mode is unknown, or there is not one size for each spatial axis.

    Example:
        >>> mlrt.nn.resize([[[0.0, 2.0]]], 3, align_corners=True).tolist()
        [[[0.0, 1.0, 2.0]]]
    """
    options = {"mode": mode, "antialias": antialias, "rounding": "round_prefer_ceil"}
    options["coordinates"] = "align_corners" if align_corners else "half_pixel"
    return _call_kernel(
        "nn.resize", x, size=_per_axis(size, x.ndim - 2), axes=list(range(2, x.ndim)), **options
    )
