"""VJP rules of the Fourier transforms: the opposite transform, with the opposite normalisation."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core import type_rules
from mlrt_ops.core.gradient_rule import Term, VJPRule, call_kernel, xp
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import arange, pad_or_crop

_OPPOSITE_NORM = {"backward": "forward", "forward": "backward"}


def fourier(name: str) -> VJPRule:
    """The rule of `np.fft.<name>`, for "fft", "ifft", "rfft" or "irfft"."""

    def partial(g: Term, y: Term, x: Term, n: Any, axis: int, norm: str) -> Term:
        norm = _OPPOSITE_NORM.get(norm, norm)
        if name == "irfft":
            cotangent = _irfft_cotangent(g, y, x, axis, norm)
        else:
            opposite = "np.fft.fft" if name == "ifft" else "np.fft.ifft"
            length = [x.shape[axis]] if n is None else n
            cotangent = call_kernel(opposite, g, n=length, axis=axis, norm=norm)
        return pad_or_crop(cotangent, axis, x.shape[axis])

    return from_partials(partial)


def _irfft_cotangent(g: Term, y: Term, x: Term, axis: int, norm: str) -> Term:
    """The cotangent of the spectrum that `irfft` reads.

    Every frequency but zero and Nyquist also represents its conjugate, and so counts twice.
    """
    spectrum = xp.fft.rfft(g, axis=axis, norm=norm)
    doubled_index = arange(x, spectrum.shape[axis]) * 2
    has_conjugate = (doubled_index > 0) & (doubled_index < y.length(axis))
    num_later_axes = x.rank - 1 - type_rules.normalize_axis(axis, x.rank)
    return xp.where(has_conjugate.reshape([-1, *[1] * num_later_axes]), spectrum * 2, spectrum)
