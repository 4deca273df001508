"""Fourier transforms, and the audio front end of TensorFlow's speech models."""

from __future__ import annotations

import math

from mlrt.frontends.emitter import Size
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.types import RuleError

_LEAST_ENERGY = 1e-12  # The floor of a mel channel, before its logarithm.
_MEL_FACTOR, _MEL_CORNER_HZ = 1127, 700


def _transformed_axes(op: str) -> range:
    return range(-int(op[-2]) if op.endswith("D") else -1, 0)


@operator(*(f"{name}{axes}" for name in ("FFT", "IFFT") for axes in ("", "2D", "3D")))
def fft(node: Node, x: Value) -> Value:
    for axis in _transformed_axes(node.op):
        x = node.emit("np.fft.ifft" if node.op.startswith("I") else "np.fft.fft", x, axis=axis)
    return x


@operator("RFFT", "RFFT2D", "RFFT3D")
def real_fft(node: Node, x: Value, lengths: Value) -> Value:
    axes = _transformed_axes(node.op)
    for axis, length in reversed(
        list(zip(axes, node.int_elements(lengths, len(axes)), strict=True))
    ):
        x = node.emit("np.fft.rfft" if axis == -1 else "np.fft.fft", x, length, axis=axis)
    return x


@operator("IRFFT", "IRFFT2D", "IRFFT3D")
def inverse_real_fft(node: Node, x: Value, lengths: Value) -> Value:
    axes = _transformed_axes(node.op)
    for axis, length in zip(axes, node.int_elements(lengths, len(axes)), strict=True):
        x = node.emit("np.fft.irfft" if axis == -1 else "np.fft.ifft", x, length, axis=axis)
    return x


@operator("AudioSpectrogram")
def spectrogram(
    node: Node, x: Value, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Value:
    """From (sample, channel) to (channel, frame, frequency), with a periodic Hann window."""
    if min(window_size - 1, stride) < 1:
        raise RuleError("its window or its stride is too small")
    spare = node.compute_size("np.subtract", node.size(x, 0), window_size - stride)
    count = node.compute_size("np.maximum", node.compute_size("np.floor_divide", spare, stride), 0)
    offsets = indexing.iota(node, window_size, 0)
    places = node.emit(
        "np.add", node.emit("np.multiply", indexing.iota(node, count, 1), stride), offsets
    )
    frames = node.emit("np.take", node.transpose(x, [1, 0]), places, axis=1)
    window = node.emit(
        "np.square",
        node.emit(
            "np.sin", node.emit("np.multiply", node.cast(offsets, F32), math.pi / window_size)
        ),
    )
    spectra = node.emit(
        "np.fft.rfft",
        node.emit("np.multiply", frames, window),
        n=1 << (window_size - 1).bit_length(),
    )
    magnitudes = node.emit("np.abs", spectra)
    return node.emit("np.square", magnitudes) if magnitude_squared else magnitudes


@operator("Mfcc")
def mfcc(
    node: Node,
    powers: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    limits, channels = (lower_frequency_limit, upper_frequency_limit), filterbank_channel_count
    filters = _mel_filters(node, node.size(powers, -1), sample_rate, limits, channels)
    energies = node.emit("np.matmul", node.emit("np.sqrt", powers), node.cast(filters, F32))
    logs = node.emit("np.log", node.emit("np.maximum", energies, _LEAST_ENERGY))
    middles = node.emit("np.add", node.cast(indexing.iota(node, channels, 1), F64), 0.5)
    steps = node.emit(
        "np.multiply",
        node.cast(indexing.iota(node, dct_coefficient_count, 0), F64),
        math.pi / channels,
    )
    cosines = node.emit(
        "np.multiply",
        node.emit("np.cos", node.emit("np.multiply", middles, steps)),
        math.sqrt(2 / channels),
    )
    return node.emit("np.matmul", logs, node.cast(cosines, F32))


def _mel_filters(
    node: Node, bins: Size, sample_rate: Value, limits: tuple[float, float], channels: int
) -> Value:
    """A (frequency bin, channel) matrix of triangles, evenly spaced in mels between `limits`."""
    low, high = (_MEL_FACTOR * math.log1p(hertz / _MEL_CORNER_HZ) for hertz in limits)
    numbers = node.cast(indexing.iota(node, bins, 1), F64)
    bin_hertz = node.emit(
        "np.divide",
        node.emit("np.divide", node.cast(sample_rate, F64), 2),
        node.emit("np.max", numbers),
    )
    mels = node.emit(
        "np.log1p",
        node.emit("np.divide", node.emit("np.multiply", numbers, bin_hertz), _MEL_CORNER_HZ),
    )
    places = node.emit(
        "np.multiply",
        node.emit("np.subtract", node.emit("np.multiply", mels, _MEL_FACTOR), low),
        (channels + 1) / (high - low),
    )
    centres = node.cast(node.emit("np.arange", 1, channels + 1, 1), F64)
    triangles = node.emit(
        "nn.relu",
        node.emit("np.subtract", 1, node.emit("np.abs", node.emit("np.subtract", places, centres))),
    )
    # TensorFlow also leaves out the first bin above the lower limit, if that is within half a bin.
    first = node.emit(
        "np.floor", node.emit("np.add", node.emit("np.divide", limits[0], bin_hertz), 1.5)
    )
    return node.emit("np.where", node.emit("np.less", numbers, first), 0, triangles)
