"""The native gradients of convolution and pooling, against the NumPy kernels."""

import numpy as np
import pytest

import mlrt
from mlrt_ops.core.attributes import normalize
from mlrt_ops.kernels import KERNELS
from tests.helpers import floats
from tests.ops.cpu.common import fenced, native
from tests.ops.cpu.test_conv import channels_last, filters, windows, with_non_finite

pytestmark = pytest.mark.usefixtures("native_plans")


def in_numpy(name, *operands, **attributes):
    kernel = KERNELS[name]
    with np.errstate(invalid="ignore"):
        return kernel.bind(operands, normalize(attributes, kernel.attributes))(*operands)


@pytest.fixture
def check(threads):
    def check(name, *operands, **attributes):
        got = native(threads, name, *operands, single_kernel=False, **attributes)
        want = in_numpy(name, *operands, **attributes)
        np.testing.assert_allclose(got, want, 1e-4, 2e-3, strict=True, err_msg=str(attributes))

    return check


def test_weights_gradients(check):
    for rng, sizes, taps, layout, attributes in windows(50):
        groups, channels, filters_per_group = filters(rng)
        x = floats(rng.choice([1, 2, 7]), groups * channels, *sizes)
        weights = floats(groups * filters_per_group, channels, *taps)
        g = floats(*in_numpy("nn.conv", x, weights, groups=groups, **attributes).shape)
        operands = layout(g), layout(with_non_finite(rng, x))
        check("nn.conv_weights_gradient", *operands, block=taps, groups=groups, **attributes)


@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(3, 5, 1), (4, 16, 1), (20, 70, 1), (5, 5, 5), (4, 32, 2)]
)
def test_a_weights_gradient_reads_only_its_operands(check, channels, outputs, groups):
    # 11 images of this size are cut into chunks of 4, 4 and 3.
    g, x = fenced(floats(11, 18, 18, outputs)), fenced(floats(11, 20, 20, channels))
    operands = np.moveaxis(g, -1, 1), np.moveaxis(x, -1, 1)
    check("nn.conv_weights_gradient", *operands, block=[3, 3], groups=groups)


def test_transposed_convolutions_with_variable_weights(check):
    for rng, sizes, taps, layout, attributes in windows(25):
        groups, channels, filters_per_group = filters(rng)
        x = floats(2, groups * channels, *(max(9, size // 2) for size in sizes))
        weights = floats(groups * channels, filters_per_group, *taps)
        operands = layout(with_non_finite(rng, x)), layout(weights)
        check("nn.conv_transpose", *operands, groups=groups, **attributes)


@pytest.mark.parametrize(
    ("shape", "groups"), [((40, 25, 3, 3), 1), ((60, 40, 2, 2), 2), ((18, 1, 3, 3), 6)]
)
def test_large_variable_weights_and_depth_multipliers(check, shape, groups):
    x, weights = floats(2, shape[1] * groups, 9, 8), floats(*shape)
    attributes = {"groups": groups, "strides": [2, 1], "pads": [1, 0, 1, 1]}
    g = floats(*in_numpy("nn.conv", x, weights, **attributes).shape)
    check("nn.conv", x, weights, **attributes)
    check("nn.conv_transpose", g, weights, size=[9, 8], **attributes)
    check("nn.conv_weights_gradient", g, x, block=shape[2:], **attributes)


@pytest.mark.parametrize("groups", [1, 8])
def test_infinite_variable_weights_do_not_meet_the_padding(groups):
    def transposed(x, weights):
        return mlrt.nn.conv_transpose(x, weights, groups=groups) + 1

    x, weights = floats(4, 8, 30, 30), floats(8, 8 // groups, 3, 3)
    weights[0, 0, 0, 0] = np.inf
    got = mlrt.function(transposed)(x, weights)
    assert not np.isnan(got).any()
    np.testing.assert_allclose(got, transposed(x, weights), 1e-4, 1e-4)


def with_ties(rng, *shape):
    """Few distinct values, among them minus infinity, and a NaN or an infinity."""
    x = floats(*shape).round()
    return with_non_finite(rng, np.where(x < 0, -np.inf, x))


def test_max_pool_gradients(check):
    for rng, sizes, taps, layout, attributes in windows(30):
        x = with_ties(rng, 2, rng.choice([1, 5, 16]), *sizes).astype(rng.choice(["f4", "f4", "f8"]))
        attributes |= {"window": taps, "ceil_mode": rng.random() < 0.3}
        g = floats(*in_numpy("nn.max_pool", x, **attributes).shape).astype(x.dtype)
        check("nn.max_pool_gradient", layout(with_non_finite(rng, g)), layout(x), **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"window": [4, 6], "strides": [4, 6]},
        {"window": [24, 18]},
        {"window": [5, 5], "pads": [2] * 4},
        {"window": [5, 4], "strides": [5, 4]},
    ],
)
def test_large_windows(check, attributes):
    x = channels_last(floats(2, 6, 24, 18).round())
    g = floats(*in_numpy("nn.max_pool", x, **attributes).shape)
    check("nn.max_pool_gradient", g, x, **attributes)
    window = {name: value for name, value in attributes.items() if name != "window"}
    weights = floats(6, 1, *attributes["window"])
    check("nn.conv_transpose", g, weights, groups=6, size=[24, 18], **window)


def loss(x, dense, depthwise, pointwise):
    x = mlrt.nn.max_pool(mlrt.nn.relu(mlrt.nn.conv(x, dense, padding=1)), 3, 2, "same")
    x = x + mlrt.nn.conv(x, depthwise, padding="same", groups=8)
    x = mlrt.nn.conv(x, pointwise, stride=2)
    return np.tanh(mlrt.nn.average_pool(x, 2, padding=1)).sum()


WEIGHTS = [floats(*shape) / 4 for shape in [(8, 3, 3, 3), (8, 1, 3, 3), (12, 8, 1, 1)]]


def gradients(x, *weights):
    return mlrt.grad(lambda arguments: loss(*arguments))([x, *weights])


def curvatures(x, *weights):
    def norm(arguments):
        return sum((g * g).sum() for g in gradients(*arguments))

    return mlrt.grad(norm)([x, *weights])


@pytest.mark.parametrize("function", [gradients, curvatures])
def test_derivatives_of_a_network_at_several_shapes(function):
    images = mlrt.TensorSpec(("batch", 3, "height", "width"), "float32")
    program = mlrt.trace(function, images, *WEIGHTS)
    for shape in [(4, 3, 20, 20), (6, 3, 20, 20), (6, 3, 23, 18)]:
        x = floats(*shape)
        want = mlrt.function(function)(*(array.astype(np.float64) for array in (x, *WEIGHTS)))
        for got, expected in zip(program.run_sync(x, *WEIGHTS).values(), want, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())


def test_the_gradient_of_a_network_is_one_native_region():
    plan = mlrt.trace(gradients, floats(8, 3, 20, 20), *WEIGHTS).explain()
    assert [region.backend for region in plan.regions] == ["native"]
