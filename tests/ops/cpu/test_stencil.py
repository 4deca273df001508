"""The stencil microkernel between guard pages, and the steps that are merged into convolutions."""

import random

import numpy as np
import pytest

import mlrt
from mlrt_ops.cpu import bands, epilogue, microkernels
from mlrt_ops.cpu.encoding import EpilogueParams
from mlrt_ops.kernels import KERNELS
from tests.helpers import floats
from tests.ops.cpu.common import fenced, native

pytestmark = pytest.mark.usefixtures("native_plans")

UNITS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}


@pytest.fixture(params=UNITS)
def unit(request, monkeypatch):
    chosen = microkernels.VectorUnit(*UNITS[request.param])
    monkeypatch.setattr(microkernels, "vector_unit", lambda: chosen)


def check_fenced(threads, name, x, *constants, **attributes):
    """Compares with NumPy, for an image that touches a guard page at one end and then the other."""
    with np.errstate(invalid="ignore"):
        want = KERNELS[name].bind((x, *constants), attributes)(x, *constants)
    positions = range(1, 1 + len(constants))
    for at_start in (False, True):
        for image in (
            np.moveaxis(fenced(np.moveaxis(x, 1, -1), at_start), -1, 1),
            fenced(x, at_start),
        ):
            got = native(threads, name, image, *constants, constant=positions, **attributes)
            tolerance = 1e-4 if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


# The spatial sizes, the taps and the attributes.
WINDOWS = [
    ([37], [5], {"pads": [7, 1], "dilations": [2]}),
    ([41], [22], {"pads": [0, 3], "strides": [2]}),
    ([21, 1], [3, 1], {"pads": [2, 0, 0, 0]}),
    ([5, 4], [5, 3], {}),
    ([7, 7], [3, 3], {"pads": [1, 1, 1, 1]}),
    ([1, 35], [5, 3], {"pads": [2, 0, 2, 1]}),
    ([9, 51], [3, 3], {"padding": "same_upper", "strides": [2, 2], "dilations": [2, 1]}),
    ([3, 5, 19], [2, 3, 3], {"pads": [1, 0, 2, 0, 2, 1], "strides": [2, 1, 1]}),
]


@pytest.mark.usefixtures("unit")
@pytest.mark.parametrize(("sizes", "taps", "attributes"), WINDOWS)
def test_stencils_stay_inside_the_image(threads, sizes, taps, attributes):
    x = floats(2, 19, *sizes)
    x.flat[random.Random(0).sample(range(x.size), 9)] = [np.nan, np.inf, -np.inf] * 3
    check_fenced(threads, "nn.conv", x, floats(19, 1, *taps), groups=19, **attributes)
    check_fenced(threads, "nn.max_pool", x, window=taps, **attributes)


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_stencils_over_bytes_are_exact(threads, dtype):
    integers, window = np.random.default_rng(0).integers, {"pads": [2, 1, 0, 2], "strides": [1, 2]}
    x, w = (integers(0, 256, shape).astype(dtype) for shape in [(2, 21, 6, 39), (21, 1, 3, 3)])
    zeros = np.array(200).astype(dtype), np.array(3, dtype)
    check_fenced(threads, "nn.conv_integer", x, w, *zeros, groups=21, **window)
    check_fenced(threads, "nn.max_pool", x, window=[3, 3], **window)


def test_an_infinite_weight_meets_the_zeros_of_the_padding(threads):
    weights = floats(4, 1, 3, 3)
    weights[1, 0, 0, 1] = np.inf
    check_fenced(threads, "nn.conv", floats(1, 4, 5, 6), weights, groups=4, pads=[1, 1, 1, 1])


@pytest.mark.parametrize("channels", [2, 3, 7])
def test_a_few_planes_are_interleaved(threads, channels):
    for pads in ([0, 0, 0, 0], [1, 2, 0, 1]):
        check_fenced(
            threads, "nn.conv", floats(2, channels, 5, 21), floats(9, channels, 3, 3), pads=pads
        )


def convolve(x, filters, taps=1, groups=1):
    shape = (filters, x.shape[1] // groups, taps, taps)
    weights = np.random.default_rng(0).standard_normal(shape, np.float32) / 8
    return mlrt.nn.conv(x, weights, padding=taps // 2, groups=groups)


def channel(size, seed):
    return np.random.default_rng(seed).standard_normal((size, 1, 1), np.float32)


def inverted_residual(x):
    x = convolve(x, 21) + channel(21, 0)
    y = np.clip(convolve(x, 70) + channel(70, 1), 0, 6)
    y = np.maximum((convolve(y, 70, 3, groups=70) - channel(70, 2)) * channel(70, 3), 0)
    return np.maximum(convolve(y, 21) + channel(21, 4) + x, -1)


def joined_and_padded(x):
    parts = [np.maximum(convolve(x, size) + channel(size, 0), 0) for size in (5, 40)]
    y = np.minimum(convolve(np.concatenate(parts, 1), 45), 1)
    return convolve(y, 33, 5) * 2  # Its reduction axis has several blocks.


def winograd_residual(x):
    x = convolve(x, 24)
    y = np.maximum(convolve(x, 150, 3) + channel(150, 0), 0)
    y = np.maximum(convolve(y, 24, 3) + channel(24, 1), 0)
    return np.concatenate([convolve(y, 24, 3) + x, y], 1)


def groups_of_one_pixel(x):
    y = np.maximum(convolve(x, 48), 0).max((0, 2, 3), keepdims=True)
    return convolve(y, 96, groups=2)  # It could share the first one's microkernel.


def not_chains(x):
    y = convolve(x, 21)
    y = convolve(y * y, 21)
    y = convolve(np.maximum(y, 0) + y, 21)
    return channel(21, 0) - convolve(np.maximum(1 - y, 0), 21)


@pytest.mark.usefixtures("unit")
@pytest.mark.parametrize(
    ("function", "epilogues"),
    [
        (inverted_residual, 4),
        (joined_and_padded, 4),
        (winograd_residual, 3),
        (groups_of_one_pixel, 1),
        (not_chains, 0),
    ],
)
def test_merging_commands_changes_no_value(monkeypatch, function, epilogues):
    x, merge, merged = floats(2, 9, 11, 53), epilogue.merge, []
    x[1, 2, 3, 4] = 0 if function in (winograd_residual, groups_of_one_pixel) else np.nan

    def run(replacement):
        monkeypatch.setattr(epilogue, "merge", replacement)
        return mlrt.trace(function, x)(x)["output_0"]

    def recording(*arguments):
        merged[:] = merge(*arguments)
        return merged

    got = run(recording)
    np.testing.assert_array_equal(got, run(lambda steps, *_: steps))
    np.testing.assert_allclose(got, function(x), 1e-4, 1e-4)
    commands = [step for step in merged if getattr(step.microkernel, "has_epilogue", False)]
    assert sum(EpilogueParams(*command.params[:2]).steps > 0 for command in commands) == epilogues


def pooled(x):
    return mlrt.nn.max_pool(np.maximum(convolve(x, 40), 0), 2)


def pooled_winograd(x):
    y = convolve(np.tanh(convolve(x, 24)), 24, 3) + channel(24, 0)
    return mlrt.nn.max_pool(y, 3, stride=2, padding=1)


def expanded(x):
    weights = channel(70 * 15, 0).reshape(70, 1, 5, 3)
    y = mlrt.nn.conv(np.tanh(convolve(x, 70)), weights, stride=(3, 1), padding=(7, 1), groups=70)
    return convolve(y, 8)


@pytest.mark.parametrize("function", [pooled, pooled_winograd, expanded])
def test_bands_change_no_bit(monkeypatch, function):
    spec, try_fuse, fused = (
        mlrt.TensorSpec((2, 5, "height", "width"), "float32"),
        bands.try_fuse,
        [],
    )
    images = [floats(2, 5, *size) for size in [(131, 140), (150, 133), (129, 301)]]

    def run(replacement):
        monkeypatch.setattr(bands, "try_fuse", replacement)
        program = mlrt.trace(function, spec)
        return [program(x)["output_0"] for x in images]

    def recording(*arguments):
        fused.append(try_fuse(*arguments))
        return fused[-1]

    monkeypatch.setattr(bands, "_pays", lambda *_: True)
    for got, want in zip(run(recording), run(lambda *_: False), strict=True):
        np.testing.assert_array_equal(got, want)
    assert any(fused)
