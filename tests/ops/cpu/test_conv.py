"""Native convolution and pooling against the plain kernels."""

import random

import numpy as np
import pytest

import mlrt
from mlrt_ops.cpu import microkernels
from mlrt_ops.kernels import KERNELS
from tests.helpers import floats
from tests.ops.cpu.common import native

pytestmark = pytest.mark.usefixtures("native_plans")


@pytest.fixture
def check(threads):
    def check(name, *operands, constant=(), **given):
        got = native(threads, name, *operands, constant=constant, single_kernel=False, **given)
        with np.errstate(invalid="ignore"):
            want = KERNELS[name].bind(operands, given)(*operands)
        tolerances = (1e-4, 1e-3) if want.dtype.kind == "f" else (0, 0)
        np.testing.assert_allclose(got, want, *tolerances, strict=True, err_msg=str(given))

    return check


def windows(count):
    """Images, and the taps and attributes of a window for each."""
    chance = random.Random(0)
    for _ in range(count):
        rank = chance.randint(1, 3)
        taps, strides, dilations = (chance.choices([1, 1, 2, 3], k=rank) for _ in range(3))
        sizes = [chance.randint(7, [200, 25, 9][rank - 1]) for _ in range(rank)]
        pads = {"pads": chance.choices([0, 0, 1, 4], k=2 * rank)}
        given = chance.choice([pads, pads, {}, {"padding": "same_lower"}])
        layout = chance.choice([np.asarray, np.asfortranarray, np.flip, channels_last])
        yield chance, sizes, taps, layout, given | {"strides": strides, "dilations": dilations}


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def filters(chance):
    groups = chance.choice([1, 1, 3, 16])
    return groups, *chance.choice([(1, 1), (1, 1), (1, 2), (2, 7), (5, 3), (5, 17), (9, 24)])


def spoiled(chance, x):
    """What is not a number must reach the same results, and no others."""
    x.flat[chance.randrange(x.size)] = chance.choice([np.nan, np.inf])
    return x


def test_convolutions(check):
    for chance, sizes, taps, layout, given in windows(150):
        groups, channels, made = filters(chance)
        x = spoiled(chance, floats(chance.randint(1, 2), groups * channels, *sizes))
        weights, constant = layout(floats(groups * made, channels, *taps)), chance.choice([(), [1]])
        check("nn.conv", layout(x), weights, constant=constant, groups=groups, **given)


def test_transposed_convolutions(check):
    for chance, sizes, taps, layout, given in windows(60):
        groups, channels, made = filters(chance)
        x = spoiled(chance, floats(2, groups * channels, *(max(9, size // 2) for size in sizes)))
        weights, constant = floats(groups * channels, made, *taps), [1]
        given["output_padding"] = [chance.randrange(stride) for stride in given["strides"]]
        check("nn.conv_transpose", layout(x), weights, constant=constant, groups=groups, **given)


def test_integer_convolutions_are_exact(check):
    noise = np.random.default_rng(0).integers
    for chance, sizes, taps, layout, given in windows(60):
        groups, channels, made = filters(chance)
        kinds = chance.choices(["i1", "u1"], k=2)
        x = noise(0, 256, (2, groups * channels, *sizes)).astype(kinds[0])
        w = noise(0, 256, (groups * made, channels, *taps)).astype(kinds[1])
        per_filter = w[(slice(None), *[slice(1)] * (w.ndim - 1))]
        zeros = np.array(x.flat[0]), chance.choice([np.array(w.flat[1 % w.size]), per_filter])
        check("nn.conv_integer", layout(x), w, *zeros, constant=[1, 3], groups=groups, **given)


@pytest.mark.parametrize("name", ["nn.max_pool", "nn.sum_pool", "nn.average_pool"])
def test_pooling(check, name):
    for chance, sizes, taps, layout, given in windows(40):
        x = floats(2, chance.choice([1, 3, 16, 21]), *sizes, dtype=chance.choice(["f4", "f8"]))
        given |= {"window": taps, "ceil_mode": chance.random() < 0.5}
        if name == "nn.average_pool":
            given["count_padding"] = chance.random() < 0.5
        check(name, layout(spoiled(chance, x)), **given)


@pytest.mark.parametrize("name", ["np.sum", "np.max", "np.min", "np.mean"])
@pytest.mark.parametrize("shape", [(17, 40), (600, 77), (3, 1100, 48), (70_000, 5)])
def test_long_reductions_across_rows(check, name, shape):
    check(name, spoiled(random.Random(0), floats(*shape)), axis=(-2,))


def test_a_long_depthwise_window(check):
    check("nn.conv", floats(2, 70, 90), floats(70, 1, 37), constant=[1], groups=70, pads=[3, 9])


def test_pooling_bytes(check):
    x = np.random.default_rng(0).integers(-128, 128, (2, 5, 9, 8)).astype("i1")
    check("nn.max_pool", x, window=[3, 2], pads=[1, 1, 1, 0])


@pytest.mark.parametrize("size", [(12, 12), (13, 17), (7, 40)])
@pytest.mark.parametrize("odd", [0.0, np.nan, np.inf, 3e38])
def test_winograds_method_keeps_what_is_not_finite(size, odd, native_plans):
    x, w = floats(1, 50, *size), floats(49, 50, 3, 3) / 20
    x[0, 3, 4:6, 4:6] = odd
    program = mlrt.trace(lambda x: mlrt.nn.conv(x, w, padding=1), x)
    with np.errstate(all="ignore"):
        want = KERNELS["nn.conv"].bind([x, w], {"pads": (1, 1, 1, 1)})(x, w)
    np.testing.assert_allclose(program(x)["output_0"], want, 1e-4, 1e-4)
    assert len(native_plans[0].counter_origins) > 36  # The calls of its transforms and products.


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
