"""Fourier transforms. One over several axes is a sequence of one-axis transforms."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.tracing.numpy.support.arrays import emit
from mlrt.tracing.numpy.support.checks import check_option
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import as_integer, as_integers, normalize_axes, normalize_axis

_OPPOSITE_NORM = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform_axis(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    check_option("norm", norm, *_OPPOSITE_NORM)
    size = None if n is None else [as_integer(n)]
    return emit(f"np.fft.{name}", a, n=size, axis=normalize_axis(axis, a.ndim), norm=norm)


def _multi_axis_transform(name: str, default_axes: Any) -> Any:
    """Implement the 2-D or the n-D form of the one-axis transform `np.fft.<name>`."""

    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        axes = list(axes)
        sizes = [None] * len(axes) if s is None else as_integers(s)
        lengths = [
            a.shape[axis] if isinstance(size, int) and size == -1 else size
            for size, axis in zip(sizes, axes, strict=True)
        ]
        # Only the last axis has the real transform. It runs first in `rfftn`, and last in `irfftn`.
        complex_name = name.replace("r", "")
        steps = range(len(axes))
        for step in steps if name == "irfft" else reversed(steps):
            step_name = name if step == steps[-1] else complex_name
            a = _transform_axis(step_name, a, lengths[step], axes[step], norm)
        return a

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, _name))(functools.partial(_transform_axis, _name))
    implements(getattr(np.fft, f"{_name}2"))(_multi_axis_transform(_name, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_multi_axis_transform(_name, None))


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _transform_axis("irfft", np.conj(a), n, axis, _OPPOSITE_NORM.get(norm, norm))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return np.conj(_transform_axis("rfft", a, n, axis, _OPPOSITE_NORM.get(norm, norm)))


def _shift(direction: int, x: Any, axes: Any = None) -> Any:
    for axis in normalize_axes(axes, x.ndim):
        x = np.roll(x, direction * (x.shape[axis] // 2), axis)
    return x


implements(np.fft.fftshift)(functools.partial(_shift, 1))
implements(np.fft.ifftshift)(functools.partial(_shift, -1))
