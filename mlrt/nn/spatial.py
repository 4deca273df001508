"""Convolution, pooling and resizing, along the spatial axes of images and signals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.nn.support import (
    affine,
    as_array,
    call_kernel,
    cast,
    check_rank,
    on_floats,
    public,
)
from mlrt.tracing import tracer


def _per_axis(sizes: Any, rank: int) -> list[Any]:
    """Return a list with an item for each of `rank` axes, from one item or from a sequence."""
    if isinstance(sizes, np.ndarray | np.generic):
        sizes = sizes.tolist()
    if isinstance(sizes, Sequence) or (isinstance(sizes, tracer.Tracer) and sizes.ndim):
        return [size.item() if isinstance(size, np.generic) else size for size in sizes]
    return [sizes] * rank


def _window_attributes(
    x: Any,
    stride: int | Sequence[int],
    padding: str | int | Sequence[int | tuple[int, int]],
    dilation: int | Sequence[int],
) -> dict[str, Any]:
    """Return the attributes of a convolution or a pooling kernel that describe its window."""
    check_rank(x, 3)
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


@on_floats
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
    result = call_kernel("nn.conv", x, cast(weight, x.dtype), groups=groups, **window)
    return affine(result, None, bias, x.ndim - 2)


@on_floats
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
    result = call_kernel("nn.conv_transpose", x, cast(weight, x.dtype), groups=groups, **window)
    return affine(result, None, bias, x.ndim - 2)


@public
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
    x = as_array(x)
    options = _window_attributes(x, window if stride is None else stride, padding, dilation)
    return call_kernel(
        "nn.max_pool", x, window=_per_axis(window, x.ndim - 2), ceil_mode=ceil_mode, **options
    )


@on_floats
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
    return call_kernel("nn.average_pool", x, window=_per_axis(window, x.ndim - 2), **options)


@on_floats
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
        size: The new length of all the spatial axes, or of each. It may be traced.
        mode: The kind of interpolation. "linear" is PyTorch's "bilinear" on an image, "cubic" its
            "bicubic", and "nearest" its "nearest-exact".
        align_corners: Whether to align the corner elements' centres, and not their outer edges.
        antialias: Whether to widen the filter when shrinking, as ONNX's Resize does. PyTorch and
            Pillow then differ from this at the borders, and for "cubic" everywhere.

    Returns:
        A (batch, channel, size...) array. It is float64 if `x` has integers.

    Raises:
        InputError: The mode is unknown, or there is not one size for each spatial axis.

    Example:
        >>> mlrt.nn.resize([[[0.0, 2.0]]], 3, align_corners=True).tolist()
        [[[0.0, 1.0, 2.0]]]
    """
    check_rank(x, 3)
    options = {"mode": mode, "antialias": antialias, "rounding": "round_prefer_ceil"}
    options["coordinates"] = "align_corners" if align_corners else "half_pixel"
    return call_kernel(
        "nn.resize", x, size=_per_axis(size, x.ndim - 2), axes=list(range(2, x.ndim)), **options
    )
