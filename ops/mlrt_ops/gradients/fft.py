"""Gradient rules: fft."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core import type_rules
from mlrt_ops.core.gradient_rule import (
    Term,
    VJPRule,
    call,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    fitted,
    indices,
)
from mlrt_ops.gradients.combinators import from_partials


def fourier(name: str) -> VJPRule:
    def rule(g: Term, y: Term, x: Term, n: Any, axis: int, norm: str) -> Term:
        norm = {"backward": "forward", "forward": "backward"}.get(norm, norm)
        if name != "irfft":
            points = [x.shape[axis]] if n is None else n
            back = call(
                f"np.fft.{'fft' if name == 'ifft' else 'ifft'}", g, n=points, axis=axis, norm=norm
            )
            return fitted(back, axis, x.shape[axis])
        back = xp.fft.rfft(g, axis=axis, norm=norm)
        # All but the first and the middle frequency stand for two.
        twice = indices(x, back.shape[axis]) * 2
        mirrored = (twice > 0) & (twice < y.length(axis))
        after = x.rank - 1 - type_rules.normalize_axis(axis, x.rank)
        back = xp.where(mirrored.reshape([-1, *[1] * after]), back * 2, back)
        return fitted(back, axis, x.shape[axis])

    return from_partials(rule)
