"""Neural-network functions. Each takes traced values and plain arrays alike.

Images and signals are (batch, channel, spatial...). Floats narrower than float32 are computed in
float32 and rounded once, and integers become float64 where a function needs floats.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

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
_Sizes: TypeAlias = int | Sequence[int]
_Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]


def _public(function: _Function) -> _Function:
    """Reports mistakes as mlrt's errors, and like a program does not warn of overflow."""
    name = f"mlrt.nn.{function.__name__}"

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if scope.ACTIVE.get() is not None and tracer.holds_tracers([*args, *named.values()]):
            result = dispatch.call(name, function, args, named)
            return tracer.copy(result) if isinstance(result, tracer.Tracer) else result
        try:
            with np.errstate(all="ignore"):
                return function(*args, **named)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"{name}: {error}") from error

    return call  # type: ignore[return-value]


def _array(x: Any) -> Any:
    return tracer.asarray(x) if _is_traced(x) else np.asarray(x)


def _is_traced(*values: Any) -> bool:
    return scope.ACTIVE.get() is not None and tracer.holds_tracers(values)


def _cast(x: Any, dtype: Any) -> Any:
    x = _array(x)
    return x if x.dtype == dtype else x.astype(dtype)


def _on_floats(function: _Function) -> _Function:
    """The first argument decides the dtype."""

    @functools.wraps(function)
    def call(x: Any, *args: Any, **named: Any) -> Any:
        x = _array(x)
        if x.dtype.kind in "cO":
            raise TypeError(f"needs real numbers, got {x.dtype}")
        dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.F64
        return _cast(
            function(_cast(x, dtypes.F32 if dtype.itemsize < 4 else dtype), *args, **named), dtype
        )

    return _public(call)  # type: ignore[return-value]


def _kernel(name: str, *operands: Any, **given: Any) -> Any:
    if _is_traced(*operands, *given.values()):
        return tracer.emit(name, *operands, **given)
    kernel, kinds = KERNELS[name], list(map(types.type_of, operands))
    given = attributes.normalize(given, kernel.attributes)
    kernel.infer(kinds, given)
    return kernel.bind(kinds, given)(*operands)


def _affine(x: Any, scale: Any, bias: Any, trailing: int = 0) -> Any:
    """`trailing` axes follow the one that `scale` and `bias` run along."""
    for combine, operand in ((operator.mul, scale), (operator.add, bias)):
        if operand is not None:
            operand = _cast(operand, x.dtype)
            x = combine(x, operand[(..., *[None] * trailing)] if trailing else operand)
    return x


@_public
def relu(x: Any) -> Any:
    return _kernel("nn.relu", _array(x))


@_on_floats
def relu6(x: Any) -> Any:
    return np.clip(x, 0, 6)


@_on_floats
def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return np.where(x < 0, x * negative_slope, x)


@_on_floats
def elu(x: Any, alpha: Any = 1.0) -> Any:
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)  # An overflow has no gradient.


@_on_floats
def selu(x: Any) -> Any:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_on_floats
def erf(x: Any) -> Any:
    return _kernel("nn.erf", x)


@_on_floats
def gelu(x: Any, approximate: str = "none") -> Any:
    """Exact, or with `approximate="tanh"` as in GPT-2."""
    return _kernel("nn.gelu", x, approximate=approximate)


@_on_floats
def sigmoid(x: Any) -> Any:
    return _kernel("nn.sigmoid", x)


@_on_floats
def silu(x: Any) -> Any:
    return x * sigmoid(x)


@_on_floats
def softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@_on_floats
def log_sigmoid(x: Any) -> Any:
    return -softplus(-x)


@_on_floats
def mish(x: Any) -> Any:
    return x * np.tanh(softplus(x))


@_on_floats
def softsign(x: Any) -> Any:
    return x / (abs(x) + 1)


@_on_floats
def hard_sigmoid(x: Any) -> Any:
    return relu6(x + 3) / 6


@_on_floats
def hard_swish(x: Any) -> Any:
    return x * hard_sigmoid(x)


@_on_floats
def glu(x: Any, axis: int = -1) -> Any:
    """The first half along `axis`, gated by the second."""
    values, gates = np.split(x, 2, axis)
    return values * sigmoid(gates)


@_on_floats
def softmax(x: Any, axis: int = -1) -> Any:
    return _kernel("nn.softmax", x, axis=operator.index(axis))


def _peak(x: Any, axis: Any) -> Any:
    """A shift that cancels out, and so needs no gradient."""
    peak = np.max(stop_gradient(x), axis, keepdims=True, initial=-math.inf)
    return np.where(np.isfinite(peak), peak, 0)


@_on_floats
def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = x - _peak(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@_on_floats
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    peak = _peak(x, axis)
    result = np.log(np.sum(np.exp(x - peak), axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, axis)


@_on_floats
def normalize(x: Any, axis: int = -1, epsilon: float = 1e-12) -> Any:
    """Vectors of length 1 along `axis`. Those shorter than `epsilon` are divided by that."""
    return x / np.maximum(_kernel("nn.root", _array(np.sum(x * x, axis, keepdims=True))), epsilon)


@_on_floats
def layer_norm(
    x: Any, scale: Any = None, bias: Any = None, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    """Normalises over `axis` and all that follow it."""
    scale, bias = (
        _cast(1 if scale is None else scale, x.dtype),
        _cast(0 if bias is None else bias, x.dtype),
    )
    return _kernel(
        "nn.layer_norm", x, scale, bias, axis=operator.index(axis), epsilon=float(epsilon)
    )


@_on_floats
def rms_norm(x: Any, scale: Any = None, axis: int = -1, epsilon: float = 1e-6) -> Any:
    """Normalises over `axis` and all that follow it."""
    axes = tuple(range(np.lib.array_utils.normalize_axis_index(axis, x.ndim), x.ndim))
    return _affine(x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon), scale, None)


@_on_floats
def batch_norm(
    x: Any, mean: Any, variance: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Normalises each channel by the statistics given, as in inference."""
    factor = _affine(1 / np.sqrt(_cast(variance, x.dtype) + epsilon), scale, None)
    return _affine(_affine(x, None, -_cast(mean, x.dtype), x.ndim - 2), factor, bias, x.ndim - 2)


@_on_floats
def group_norm(
    x: Any, groups: int, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """With as many groups as channels, this is instance normalisation."""
    if isinstance(x.shape[1], int) and x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {groups} groups")
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return _affine(layer_norm(rows, epsilon=epsilon).reshape(x.shape), scale, bias, x.ndim - 2)


@_on_floats
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`: the weight is (outputs, inputs), as PyTorch stores it."""
    return _affine(x @ _cast(weight, x.dtype).T, None, bias)


@_public
def embedding(ids: Any, table: Any) -> Any:
    """`table[ids]`, which NumPy cannot hand to us when only the ids are traced."""
    return _kernel("np.take", _array(table), _array(ids), axis=0)


@_public
def one_hot(ids: Any, classes: int, dtype: Any = np.float32) -> Any:
    """An id outside `range(classes)` gives a row of zeros."""
    ids = _array(ids)
    if not dtypes.is_integer(ids.dtype):
        raise TypeError(f"ids must be integers, got {ids.dtype}")
    return (ids[..., None] == np.arange(classes, like=ids)).astype(dtype)


@_public
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Any, Any]:
    """The `k` largest elements in descending order, and their indices.

    Of equal elements the earlier wins, and NaN comes last.
    """
    x, axis = _array(x), operator.index(axis)
    indices = _kernel("nn.top_k", x, k=[k if _is_traced(k) else operator.index(k)], axis=axis)
    return np.take_along_axis(x, indices, axis), indices


@_on_floats
def attention(
    query: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: Any = None
) -> Any:
    """Scaled dot-product attention over (..., position, feature) arrays.

    A boolean mask is true where a query may look, and any other is added to the scores. With
    `causal`, query i sees the keys up to i.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ _cast(key, query.dtype).mT * scale
    if mask is not None and (mask := _array(mask)).dtype == dtypes.BOOL:
        scores = np.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + _cast(mask, scores.dtype)
    if causal:
        scores = np.where(
            np.tri(*scores.shape[-2:], dtype=dtypes.BOOL, like=scores), scores, -math.inf
        )
    return softmax(scores) @ _cast(value, query.dtype)


def _each(sizes: Any, rank: int) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank


def _window(x: Any, stride: _Sizes, padding: _Padding, dilation: _Sizes) -> dict[str, Any]:
    rank = x.ndim - 2
    window: dict[str, Any] = {"strides": _each(stride, rank), "dilations": _each(dilation, rank)}
    if not isinstance(padding, str):
        pairs = [_each(pair, 2) for pair in _each(padding, rank)]
        return window | {"pads": [pair[side] for side in (0, 1) for pair in pairs]}
    if padding not in ("same", "valid"):
        raise ValueError(f'padding must be "same", "valid" or sizes, got {padding!r}')
    return window | {"padding": "same_upper" if padding == "same" else "explicit"}


@_on_floats
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: _Sizes = 1,
    padding: _Padding = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Any:
    """In any number of dimensions. The weight is (outputs, inputs / groups, taps...)."""
    window = _window(x, stride, padding, dilation)
    result = _kernel("nn.conv", x, _cast(weight, x.dtype), groups=groups, **window)
    return _affine(result, None, bias, x.ndim - 2)


@_on_floats
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: _Sizes = 1,
    padding: _Padding = 0,
    output_padding: _Sizes = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Any:
    """The weight is (inputs, outputs / groups, taps...)."""
    window = _window(x, stride, padding, dilation)
    window["output_padding"] = _each(output_padding, x.ndim - 2)
    result = _kernel("nn.conv_transpose", x, _cast(weight, x.dtype), groups=groups, **window)
    return _affine(result, None, bias, x.ndim - 2)


@_public
def max_pool(
    x: Any,
    window: _Sizes,
    stride: _Sizes | None = None,
    padding: _Padding = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
) -> Any:
    """The stride is the window's size unless given."""
    x = _array(x)
    moves = _window(x, window if stride is None else stride, padding, dilation)
    return _kernel("nn.max_pool", x, window=_each(window, x.ndim - 2), ceil_mode=ceil_mode, **moves)


@_on_floats
def average_pool(
    x: Any,
    window: _Sizes,
    stride: _Sizes | None = None,
    padding: _Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Any:
    """The stride is the window's size unless given."""
    moves = _window(x, window if stride is None else stride, padding, 1)
    moves |= {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _kernel("nn.average_pool", x, window=_each(window, x.ndim - 2), **moves)


@_on_floats
def resize(
    x: Any, size: _Sizes, mode: str = "linear", align_corners: bool = False, antialias: bool = False
) -> Any:
    """Stretches the spatial axes to `size`, by "nearest", "linear" or "cubic" interpolation."""
    options = {"mode": mode, "antialias": antialias, "rounding": "round_prefer_ceil"}
    options["coordinates"] = "align_corners" if align_corners else "half_pixel"
    return _kernel(
        "nn.resize", x, size=_each(size, x.ndim - 2), axes=list(range(2, x.ndim)), **options
    )
