"""Fourier transforms and the mel scale.

In ONNX, a signal's last axis has size 1 for real numbers, or 2 for (real, imaginary) pairs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx import type_protos
from mlrt.frontends.onnx.branch_builder import emit_branches
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, require_last_dim, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.dtypes import F64, I64
from mlrt_ops.core.types import RuleError

_MEL_BREAK_HERTZ = 700  # By definition, mels are proportional to log1p(hertz / 700).


def _decode_signal(node: Node, x: Value) -> Value:
    """A signal as a tensor of real or complex numbers, without ONNX's last axis."""
    if require_last_dim(x) not in (1, 2):
        raise RuleError(f"the last dimension of a signal is 1 or 2, got {x.type}")
    if require_last_dim(x) == 2:
        x = node.emit("np.view", x, dtype=np.result_type(dtype(x), np.complex64))
    return node.index(x, "..., 0")


def _fft(
    node: Node, x: Value, length: Value | None, axis: int, inverse: int, onesided: int
) -> Value:
    """Transform real or complex numbers along `axis`, and give the result ONNX's last axis."""
    if onesided:
        kernel = "np.fft.irfft" if inverse else "np.fft.rfft"
    else:
        kernel = "np.fft.ifft" if inverse else "np.fft.fft"
    y = node.emit(kernel, x, length, axis=axis)
    parts = ["np.real"] if inverse and onesided else ["np.real", "np.imag"]
    return node.emit("np.stack", *(node.emit(part, y) for part in parts), axis=-1)


@operator("DFT", since=17, float32=True)
def dft_17(
    node: Node,
    x: Value,
    length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis = type_rules.normalize_axis(axis, len(require_shape(x)))
    return _fft(node, _decode_signal(node, x), length, axis, inverse, onesided)


@operator("DFT", since=20, float32=True)
def dft_20(
    node: Node,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Sequence[Value]:
    """Translate DFT with its axis as an input: a branch per axis, as kernels need a static one."""

    def emit_for_axis(static_axis: int, inner: Node) -> Sequence[Value]:
        return [_fft(inner, signal, length, static_axis, inverse, onesided)]

    ndim, signal = len(require_shape(x)), _decode_signal(node, x)
    if ndim < 2:
        raise RuleError(f"needs at least two dimensions, got {x.type}")
    axis = node.to_scalar(axis or node.constant(-2))
    axis = node.emit("np.where", node.emit("np.less", axis, 0), node.add(axis, ndim), axis)
    return emit_branches(
        node,
        axis,
        [functools.partial(emit_for_axis, static_axis) for static_axis in range(ndim - 1)],
    )


@operator("STFT", float32=True)
def stft(
    node: Node,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    """Translate STFT: gather overlapping frames, apply the window, and transform each frame."""
    # PyTorch leaves out the last axis.
    signal = x if len(require_shape(x)) == 2 else _decode_signal(node, x)
    signal_length = node.dim(signal, 1)
    length = length or (signal_length if window is None else node.dim(window, 0))
    length, step = (node.cast(node.to_scalar(v), I64) for v in (length, step))
    node.require(node.emit("np.greater", step, 0), "frame_step must be positive")
    starts = node.emit("np.arange", 0, node.add(node.subtract(signal_length, length), 1), step)
    indices = node.add(node.index(starts, ":, None"), node.arange(length))
    frames = node.emit("np.take", signal, indices, axis=1)
    if window is not None:
        frames = node.multiply(frames, node.reshape(window, length))
    return _fft(node, frames, length=None, axis=-1, inverse=0, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    node: Node,
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangular filters, with corners evenly spaced in mels and rounded down to whole bins."""
    bands, length = (node.cast(node.to_scalar(v), I64) for v in (bands, length))
    # The constant factor of the mel scale cancels, so it is left out.
    low, high = (
        node.emit("np.log1p", node.divide(node.cast(node.to_scalar(hertz), F64), _MEL_BREAK_HERTZ))
        for hertz in (lowest, highest)
    )
    count = node.add(bands, 2)
    step = node.divide(node.subtract(high, low), node.cast(count, F64))
    mels = node.add(node.multiply(node.cast(node.arange(count), F64), step), low)
    hertz = node.multiply(node.emit("np.expm1", mels), _MEL_BREAK_HERTZ)
    scaled = node.multiply(hertz, node.cast(node.add(length, 1), F64))
    corners = node.emit("np.floor_divide", scaled, node.cast(node.to_scalar(rate), F64))
    left, peak, right = (node.index(corners, key) for key in (":-2", "1:-1", "2:"))
    bins = node.index(node.cast(node.arange(node.add(node.divide(length, 2), 1)), F64), ":, None")
    foot = node.emit("np.where", node.emit("np.less", bins, peak), left, right)
    slope = node.emit(
        "np.fmax", node.divide(node.subtract(bins, foot), node.subtract(peak, foot)), 0
    )
    slope = node.emit("np.where", node.emit("np.less", slope, 1), slope, 0)
    weights = node.emit("np.where", node.emit("np.equal", bins, peak), 1, slope)
    return node.cast(weights, type_protos.dtype_of(output_datatype))
