"""Fourier transforms and the mel scale. A complex number is a pair along the last axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.onnx import control_flow, tensors
from mlrt.frontends.onnx.registry import Node, dtype, last_size, operator, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.dtypes import F64, I64
from mlrt_ops.core.types import RuleError


def _numbers(node: Node, x: Value) -> Value:
    """The real or complex numbers that `x` holds."""
    if last_size(x) not in (1, 2):
        raise RuleError(f"the last dimension of a signal is 1 or 2, got {x.type}")
    if last_size(x) == 2:
        x = node.emit("np.view", x, dtype=np.result_type(dtype(x), np.complex64))
    return node.index(x, "..., 0")


def _transform(
    node: Node, x: Value, length: Value | None, axis: int, inverse: int, onesided: int
) -> Value:
    name = f"np.fft.{'i' * bool(inverse)}{'r' * bool(onesided)}fft"
    y = node.emit(name, x, length, axis=axis)
    parts = ["np.real"] if inverse and onesided else ["np.real", "np.imag"]
    return node.emit("np.stack", *(node.emit(part, y) for part in parts), axis=-1)


@operator("DFT", since=17, wide=True)
def dft_17(
    node: Node,
    x: Value,
    length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    axis = type_rules.normalize_axis(axis, len(shape(x)))
    return _transform(node, _numbers(node, x), length, axis, inverse, onesided)


@operator("DFT", since=20, wide=True)
def dft_20(
    node: Node,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Sequence[Value]:
    def along(at: int, inner: Node) -> Sequence[Value]:
        return [_transform(inner, numbers, length, at, inverse, onesided)]

    count, numbers = len(shape(x)), _numbers(node, x)
    if count < 2:
        raise RuleError(f"needs at least two dimensions, got {x.type}")
    axis = node.scalar(axis or node.constant(-2))
    axis = node.emit("np.where", node.emit("np.less", axis, 0), node.add(axis, count), axis)
    return control_flow.choose(
        node, axis, [functools.partial(along, at) for at in range(count - 1)]
    )


@operator("STFT", wide=True)
def stft(
    node: Node,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = x if len(shape(x)) == 2 else _numbers(node, x)  # PyTorch leaves out the last axis.
    total = node.size(signal, 1)
    length = length or (total if window is None else node.size(window, 0))
    length, step = (node.cast(node.scalar(v), I64) for v in (length, step))
    node.require(node.emit("np.greater", step, 0), "frame_step must be positive")
    starts = node.emit("np.arange", 0, node.add(node.subtract(total, length), 1), step)
    places = node.add(node.index(starts, ":, None"), node.arange(length))
    frames = node.emit("np.take", signal, places, axis=1)
    if window is not None:
        frames = node.multiply(frames, node.reshape(window, length))
    return _transform(node, frames, None, -1, 0, onesided)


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
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    bands, length = (node.cast(node.scalar(v), I64) for v in (bands, length))
    low, high = (
        node.emit("np.log1p", node.divide(node.cast(node.scalar(hertz), F64), 700))
        for hertz in (lowest, highest)
    )
    count = node.add(bands, 2)
    step = node.divide(node.subtract(high, low), node.cast(count, F64))
    mels = node.add(node.multiply(node.cast(node.arange(count), F64), step), low)
    hertz = node.multiply(node.emit("np.expm1", mels), 700)
    scaled = node.multiply(hertz, node.cast(node.add(length, 1), F64))
    corners = node.emit("np.floor_divide", scaled, node.cast(node.scalar(rate), F64))
    left, peak, right = (node.index(corners, key) for key in (":-2", "1:-1", "2:"))
    bins = node.index(node.cast(node.arange(node.add(node.divide(length, 2), 1)), F64), ":, None")
    foot = node.emit("np.where", node.emit("np.less", bins, peak), left, right)
    slope = node.emit(
        "np.fmax", node.divide(node.subtract(bins, foot), node.subtract(peak, foot)), 0
    )
    slope = node.emit("np.where", node.emit("np.less", slope, 1), slope, 0)
    weights = node.emit("np.where", node.emit("np.equal", bins, peak), 1, slope)
    return node.cast(weights, tensors.dtype_of(output_datatype))
