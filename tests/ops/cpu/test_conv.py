"""Native convolution, pooling and reductions across rows, against the NumPy kernels."""

import random

import numpy as np
import pytest

import mlrt
from mlrt_ops.cpu import microkernels, winograd
from mlrt_ops.kernels import KERNELS
from tests.helpers import floats
from tests.ops.cpu.common import fenced, native

pytestmark = pytest.mark.usefixtures("native_plans")


@pytest.fixture
def check(threads):
    def check(name, *operands, constant=(), **attributes):
        got = native(threads, name, *operands, constant=constant, single_kernel=False, **attributes)
        with np.errstate(invalid="ignore"):
            want = KERNELS[name].bind(operands, attributes)(*operands)
        tolerances = (1e-4, 1e-3) if want.dtype.kind == "f" else (0, 0)
        np.testing.assert_allclose(got, want, *tolerances, strict=True, err_msg=str(attributes))

    return check


def windows(count):
    """Yields a generator, spatial sizes, taps, a layout function and window attributes."""
    rng = random.Random(0)
    for _ in range(count):
        rank = rng.randint(1, 3)
        taps, strides, dilations = (rng.choices([1, 1, 2, 3], k=rank) for _ in range(3))
        sizes = [rng.randint(7, [200, 25, 9][rank - 1]) for _ in range(rank)]
        pads = {"pads": rng.choices([0, 0, 1, 4], k=2 * rank)}
        attributes = rng.choice([pads, pads, {}, {"padding": "same_lower"}])
        layout = rng.choice([np.asarray, np.asfortranarray, np.flip, channels_last])
        yield rng, sizes, taps, layout, attributes | {"strides": strides, "dilations": dilations}


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def filters(rng):
    """The groups, and the channels and filters of each."""
    groups = rng.choice([1, 1, 3, 16])
    return groups, *rng.choice([(1, 1), (1, 1), (1, 2), (2, 7), (5, 3), (5, 17), (9, 24)])


def with_non_finite(rng, x):
    """Plants a NaN or an infinity, which must reach the same results as in NumPy and no others."""
    x.flat[rng.randrange(x.size)] = rng.choice([np.nan, np.inf])
    return x


def test_convolutions(check):
    for rng, sizes, taps, layout, attributes in windows(150):
        groups, channels, filters_per_group = filters(rng)
        x = with_non_finite(rng, floats(rng.randint(1, 2), groups * channels, *sizes))
        weights, constant = (
            layout(floats(groups * filters_per_group, channels, *taps)),
            rng.choice([(), [1]]),
        )
        check("nn.conv", layout(x), weights, constant=constant, groups=groups, **attributes)


def test_transposed_convolutions(check):
    for rng, sizes, taps, layout, attributes in windows(60):
        groups, channels, filters_per_group = filters(rng)
        x = with_non_finite(
            rng, floats(2, groups * channels, *(max(9, size // 2) for size in sizes))
        )
        weights, constant = floats(groups * channels, filters_per_group, *taps), [1]
        attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
        check(
            "nn.conv_transpose", layout(x), weights, constant=constant, groups=groups, **attributes
        )


def test_integer_convolutions_are_exact(check):
    integers = np.random.default_rng(0).integers
    for rng, sizes, taps, layout, attributes in windows(60):
        groups, channels, filters_per_group = filters(rng)
        kinds = rng.choices(["i1", "u1"], k=2)
        x = integers(0, 256, (2, groups * channels, *sizes)).astype(kinds[0])
        w = integers(0, 256, (groups * filters_per_group, channels, *taps)).astype(kinds[1])
        per_filter = w[(slice(None), *[slice(1)] * (w.ndim - 1))]
        zeros = np.array(x.flat[0]), rng.choice([np.array(w.flat[1 % w.size]), per_filter])
        check("nn.conv_integer", layout(x), w, *zeros, constant=[1, 3], groups=groups, **attributes)


@pytest.mark.parametrize("name", ["nn.max_pool", "nn.sum_pool", "nn.average_pool"])
def test_pooling(check, name):
    for rng, sizes, taps, layout, attributes in windows(40):
        x = floats(2, rng.choice([1, 3, 16, 21]), *sizes, dtype=rng.choice(["f4", "f8"]))
        attributes |= {"window": taps, "ceil_mode": rng.random() < 0.5}
        if name == "nn.average_pool":
            attributes["count_padding"] = rng.random() < 0.5
        check(name, layout(with_non_finite(rng, x)), **attributes)


@pytest.mark.parametrize("name", ["np.sum", "np.max", "np.min", "np.mean"])
@pytest.mark.parametrize("shape", [(17, 40), (600, 77), (3, 1100, 48), (70_000, 5)])
def test_long_reductions_across_rows(check, name, shape):
    check(name, with_non_finite(random.Random(0), floats(*shape)), axis=(-2,))


def test_a_long_depthwise_window(check):
    check("nn.conv", floats(2, 70, 90), floats(70, 1, 37), constant=[1], groups=70, pads=[3, 9])


@pytest.mark.parametrize("name", ["nn.max_pool", "nn.sum_pool"])
def test_pooling_with_large_windows(check, name):
    check(name, floats(2, 5, 70, 41), window=[33, 35], pads=[2, 0, 1, 3], dilations=[2, 1])
    check(name, floats(2, 1, 3000), window=[1100], strides=[700])


def test_pooling_bytes(check):
    x = np.random.default_rng(0).integers(-128, 128, (2, 5, 9, 8)).astype("i1")
    check("nn.max_pool", x, window=[3, 2], pads=[1, 1, 1, 0])


@pytest.fixture
def transforms(monkeypatch):
    """Records each of Winograd's transforms that is emitted."""
    emitted = []

    def record(transform, lanes):
        emitted.append(transform)
        return microkernels.WinogradKernel(transform, lanes)

    monkeypatch.setattr(winograd, "WinogradKernel", record)
    return emitted


@pytest.mark.parametrize(("channels", "filters"), [(21, 24), (40, 17), (100, 70)])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 3, 1, 0], [0, 0, 0, 0]])
def test_winograds_method_stays_inside_the_image(check, transforms, channels, filters, pads):
    x, w = floats(2, 11, 16, channels), floats(filters, channels, 3, 3) / 20
    for at_start in (False, True):
        check("nn.conv", np.moveaxis(fenced(x, at_start), -1, 1), w, constant=[1], pads=pads)
    assert len(transforms) == 4


def test_winograds_method_on_a_single_tile(check, transforms):
    check("nn.conv", floats(1, 32, 4, 4), floats(32, 32, 3, 3), constant=[1])
    assert transforms


@pytest.mark.parametrize("size", [(12, 12), (13, 17), (7, 40)])
@pytest.mark.parametrize("unusual", [0.0, np.nan, np.inf, 3e38])
def test_winograds_method_keeps_what_is_not_finite(size, unusual, transforms):
    x, w = floats(1, 50, *size), floats(49, 50, 3, 3) / 20
    x[0, 3, 4:6, 4:6] = unusual
    program = mlrt.trace(lambda x: mlrt.nn.conv(x, w, padding=1), x)
    with np.errstate(all="ignore"):
        want = KERNELS["nn.conv"].bind([x, w], {"pads": (1, 1, 1, 1)})(x, w)
    np.testing.assert_allclose(program(x)["output_0"], want, 1e-4, 1e-4)
    assert transforms == ["input", "output"]


def test_many_blocks_of_filters_channels_and_windows(check, launches):
    check("nn.conv", floats(1, 190, 30, 31), floats(151, 190, 3, 2), pads=[1, 1, 1, 1])
    check("nn.conv", floats(2, 3, 400, 500), floats(3, 1, 3, 3), groups=3)
    assert min(launches) == 2


def test_an_input_that_is_smaller_than_its_padding(check):
    check("nn.conv", floats(1, 2, 1), floats(3, 2, 4), pads=[20, 21], strides=[3])


@pytest.mark.parametrize("unit", [(16, 32), (4, 32), (4, 16)], ids=["avx512", "neon", "sse"])
def test_tiles_for_other_vector_units(check, monkeypatch, unit):
    monkeypatch.setattr(microkernels, "vector_unit", lambda: microkernels.VectorUnit(*unit))
    x = floats(1, 20, 9, 11)
    for shape, groups in (((70, 20, 3, 2), 1), ((20, 1, 3, 3), 20), ((2, 20, 3, 3), 1)):
        check("nn.conv", x, floats(*shape), constant=[1], groups=groups)
