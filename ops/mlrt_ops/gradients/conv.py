"""VJP rules of convolutions, of `fold` and `unfold`, and of NumPy's 1-D convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core.gradient_rule import Term, VJPRule, nn, xp
from mlrt_ops.core.sliding_window import axes_of
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import max_size, min_size, pad_or_crop, static_shape


def _weights_cotangent(g: Term, x: Term, weights: Term, groups: int, **window: Any) -> Term:
    """The cotangent of the weights of `conv(x, weights)`."""
    block = static_shape("the shape of the weights", weights.shape[2:])
    cotangent = nn.conv_weights_gradient(g, x, block=block, groups=groups, **window)
    return cotangent.reshape(weights.shape)


def conv_weights_gradient(
    position: int, g: Term, y: Term, cotangent: Term, x: Term, block: Any, **attributes: Any
) -> Term:
    """The rule of `nn.conv_weights_gradient`, whose result and so `g` are shaped like weights."""
    if position == 0:
        return nn.conv(x, g, **attributes)
    return nn.conv_transpose(cotangent, g, size=x.shape[2:], **attributes)


def conv(position: int, g: Term, y: Term, x: Term, weights: Term, **attributes: Any) -> Term:
    if position == 1:
        return _weights_cotangent(g, x, weights, **attributes)
    return nn.conv_transpose(g, weights, size=x.shape[2:], **attributes)


def conv_transpose(
    position: int,
    g: Term,
    y: Term,
    x: Term,
    weights: Term,
    groups: int,
    output_padding: Sequence[int] | None,
    size: Any,
    **window: Any,
) -> Term:
    """The rule of `nn.conv_transpose`.

    With `g` zero-padded where the kernel cropped its result, the VJP is a plain convolution.
    """
    window_shape = static_shape("the shape of the weights", weights.shape[2:])
    for index, axis in enumerate(axes_of(x.shape, window_shape, **window), 2):
        uncropped = (x.shape[index] - 1) * axis.stride + axis.span
        before = axis.before
        if axis.padding != "explicit":
            extra = output_padding[index - 2] if output_padding else 0
            cropped = x.dim_value(uncropped + extra - y.shape[index])
            before = max_size((cropped + int(axis.padding == "same_lower")) // 2, 0)
        g = pad_or_crop(g if before == 0 else g.pad_axis(index, before, 0), index, uncropped)
    unpadded = {"strides": window["strides"], "dilations": window["dilations"], "groups": groups}
    if position == 1:
        return _weights_cotangent(x, g, weights, **unpadded)
    return nn.conv(g, weights, **unpadded)


FOLD = from_partials(lambda g, y, x, size, **window: nn.unfold(g, **window))
UNFOLD = from_partials(lambda g, y, x, **window: nn.fold(g, size=x.shape[2:], **window))


def convolve_or_correlate(is_correlation: bool) -> VJPRule:
    """The rule of `np.correlate` or `np.convolve`. It pads `g` to the "full" mode's length."""

    def rule(position: int, g: Term, y: Term, a: Term, v: Term, mode: str) -> Term:
        a_length, v_length = a.length(0), v.length(0)
        shorter = min_size(a_length, v_length)
        # If `v` is longer, NumPy swaps a correlation's operands and reverses the result, which
        # moves the "same" window. This is 1 in that case, and otherwise 0.
        swapped = min_size(v_length - shorter, 1) if is_correlation else 0
        before = {"full": 0, "same": (shorter - 1 + swapped) // 2, "valid": shorter - 1}[mode]
        g_full = g.pad_axis(0, before, a_length + v_length - 1 - y.length(0) - before)
        if position == 0:
            taps = v[::-1].conj() if is_correlation else v
            return xp.correlate(g_full, y.coerce(taps), mode="valid")
        g_v = xp.correlate(g_full, y.coerce(a), mode="valid")
        return g_v[::-1].conj() if is_correlation else g_v

    return rule
