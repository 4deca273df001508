"""Native convolution against the plain kernel."""

import random

import numpy as np
import pytest

from mlrt_ops import attributes
from mlrt_ops.kernels import KERNELS, window
from mlrt_ops.team import Team
from mlrt_scheduler.pool import Pool
from tests.helpers import floats

CONV = KERNELS["nn.conv"]


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(window, "_NATIVE_PRODUCTS", 1)
    pool = Pool(2)

    def check(x, weights, **given):
        given = attributes.with_defaults(given, CONV.attributes)
        got = CONV.tune([None, None], **given)(Team(pool), x, weights)
        with np.errstate(invalid="ignore"):
            want = CONV.run(x, weights, **given)
        np.testing.assert_allclose(got, want, 1e-4, 1e-3, strict=True, err_msg=str(given))

    yield check
    pool.close()


def test_random_windows_and_layouts(check, launches):
    chance = random.Random(0)
    for seed in range(300):
        rank, groups = chance.randint(1, 3), chance.choice([1, 1, 3])
        taps, strides, dilations = (chance.choices([1, 1, 2, 3], k=rank) for _ in range(3))
        sizes = [chance.randint(7, [200, 25, 12][rank - 1]) for _ in range(rank)]
        channels, filters = chance.choice([1, 2, 5]), chance.choice([1, 2, 3, 7])
        x = floats(2, groups * channels, *sizes, seed=seed)
        x.flat[chance.randrange(x.size)] = np.nan  # It must reach the same results and no others.
        weights = floats(groups * filters, channels, *taps, seed=seed)
        layout = chance.choice([np.asarray, np.asfortranarray, np.flip])
        pads = {"pads": chance.choices([0, 0, 1, 4], k=2 * rank)}
        given = chance.choice([pads, pads, {}, {"padding": "same_lower"}])
        given |= {"groups": groups, "strides": strides, "dilations": dilations}
        check(layout(x), layout(weights), **given)
    assert len(launches) > 200


def test_many_blocks_of_filters_channels_and_windows(check, launches):
    check(floats(1, 90, 30, 31), floats(151, 90, 3, 3), pads=[1, 1, 1, 1])
    check(floats(2, 3, 400, 500), floats(3, 1, 3, 3), groups=3)
    assert min(launches) > 1


def test_an_input_that_is_smaller_than_its_padding(check, launches):
    check(floats(1, 2, 1), floats(3, 2, 4), pads=[20, 21], strides=[3])
    assert len(launches) == 1
