"""A placement applies to one call from traced code, and not to the program that is called."""

import functools

import numpy as np

import mlrt
from tests.devices.common import DEVICE


def test_a_program_that_is_traced_within_placed_code_is_not_placed(traffic):
    x = np.ones(2, "f4")
    lazy_program = functools.cache(lambda: mlrt.trace(lambda y: y * 3, x))
    placed = mlrt.function(lambda y: lazy_program()(y)["output_0"]).with_options(device=DEVICE)
    assert mlrt.function(lambda y: placed(y))(x).tolist() == [3, 3]
    assert len(traffic.launches) == 1
    assert lazy_program()(x)["output_0"].tolist() == [3, 3]
    assert len(traffic.launches) == 1
