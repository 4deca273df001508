"""Gradient rules: conv."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import dims
from mlrt_ops.core.gradient_rule import (
    Term,
    VJPRule,
    nn,
    xp,
)
from mlrt_ops.core.sliding_window import axes_of
from mlrt_ops.gradients.array_ops import (
    fitted,
    least,
    most,
    static,
)
from mlrt_ops.gradients.combinators import from_partials


def _of_weights(g: Term, x: Term, weights: Term, groups: int, **window: Any) -> Term:
    """For the convolution of `x` whose result has the gradient `g`."""
    shape = static("the shape of the weights", weights.shape)
    batch, depth, places = x.shape[0], math.prod(shape[1:]), dims.product(g.shape[2:])
    patches = nn.unfold(x, block=shape[2:], **window).reshape([batch, groups, depth, places])
    rows = g.reshape([batch, groups, shape[0] // groups, places])
    if isinstance(places, int) and places < depth:  # A product for each image would be the larger.
        rows, patches = (
            xp.transpose(t, axes=[1, 2, 0, 3]).reshape([*t.shape[1:3], batch * places])
            for t in (rows, patches)
        )
        return (rows @ patches.T).reshape(shape)
    return xp.sum(rows @ patches.T, axis=[0]).reshape(shape)


def conv(at: int, g: Term, y: Term, x: Term, weights: Term, **given: Any) -> Term:
    if at:
        return _of_weights(g, x, weights, **given)
    return nn.conv_transpose(g, weights, size=x.shape[2:], **given)


def conv_transpose(
    at: int,
    g: Term,
    y: Term,
    x: Term,
    weights: Term,
    groups: int,
    output_padding: Sequence[int] | None,
    size: Any,
    **window: Any,
) -> Term:
    """With what was cropped put back as zeros, it is a plain convolution."""
    taps = static("the shape of the weights", weights.shape[2:])
    for index, axis in enumerate(axes_of(x.shape, taps, **window), 2):
        whole = (x.shape[index] - 1) * axis.stride + axis.span
        before = axis.before
        if axis.padding != "explicit":
            extra = output_padding[index - 2] if output_padding else 0
            excess = x.number(whole + extra - y.shape[index])
            before = most((excess + int(axis.padding == "same_lower")) // 2, 0)
        g = fitted(g if before == 0 else g.padded(index, before, 0), index, whole)
    plain = {"strides": window["strides"], "dilations": window["dilations"], "groups": groups}
    return _of_weights(x, g, weights, **plain) if at else nn.conv(g, weights, **plain)


FOLD = from_partials(lambda g, y, x, size, **window: nn.unfold(g, **window))
UNFOLD = from_partials(lambda g, y, x, **window: nn.fold(g, size=x.shape[2:], **window))


def convolve_or_correlate(correlates: bool) -> VJPRule:
    def rule(at: int, g: Term, y: Term, a: Term, v: Term, mode: str) -> Term:
        first, second = a.length(0), v.length(0)
        shorter = least(first, second)
        # NumPy swaps the operands of a correlation if the second is longer, and reverses it.
        swapped = least(second - shorter, 1) if correlates else 0
        before = {"full": 0, "same": (shorter - 1 + swapped) // 2, "valid": shorter - 1}[mode]
        whole = g.padded(0, before, first + second - 1 - y.length(0) - before)
        if at == 0:
            return xp.correlate(whole, y.like(v[::-1].conj() if correlates else v), mode="valid")
        found = xp.correlate(whole, y.like(a), mode="valid")
        return found[::-1].conj() if correlates else found

    return rule
