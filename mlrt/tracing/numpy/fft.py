"""Fourier transforms, one axis at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing.numpy.common import axes_of, axis_of, emit, implements, integer, integers, only

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _one(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    only("norm", norm, *_OPPOSITE)
    size = None if n is None else [integer(n)]
    return emit(f"np.fft.{name}", a, n=size, axis=axis_of(axis, a.ndim), norm=norm)


def _several(name: str, usual: Any) -> Any:
    def transform(a: Any, s: Any = None, axes: Any = usual, norm: Any = None) -> Any:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        sizes = [None] * len(axes) if s is None else integers(s)
        steps = [
            (a.shape[axis] if isinstance(size, int) and size == -1 else size, axis)
            for size, axis in zip(sizes, axes, strict=True)
        ]
        # The last axis has the real transform, which comes first going forward and last going back.
        names = [name.replace("r", "")] * (len(steps) - 1) + [name] * bool(steps)
        for each, step in list(zip(names, steps, strict=True))[:: 1 if name == "irfft" else -1]:
            a = _one(each, a, *step, norm)
        return a

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, _name))(functools.partial(_one, _name))
    implements(getattr(np.fft, f"{_name}2"))(_several(_name, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_several(_name, None))


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _one("irfft", np.conj(a), n, axis, _OPPOSITE.get(norm, norm))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return np.conj(_one("rfft", a, n, axis, _OPPOSITE.get(norm, norm)))


def _shift(direction: int, x: Any, axes: Any = None) -> Any:
    for axis in axes_of(axes, x.ndim):
        x = np.roll(x, direction * (x.shape[axis] // 2), axis)
    return x


implements(np.fft.fftshift)(functools.partial(_shift, 1))
implements(np.fft.ifftshift)(functools.partial(_shift, -1))
