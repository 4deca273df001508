import numpy as np
import pytest

import mlrt
from tests.helpers import floats


def branches(a, b):
    return np.sort(a) @ b, np.cumsum(np.sort(b), 1), np.sort(a + 1)


@pytest.mark.parametrize("shape", [(None, None), ("n", "n")])
def test_small_inputs_skip_the_streams_that_large_ones_get(shape):
    compiled = mlrt.trace(branches, *[mlrt.TensorSpec(shape, "float32")] * 2)
    for side, split in ((0, False), (4, False), (400, True), (4, False)):
        a, b = floats(side, side), floats(side, side) + 1
        with mlrt.profile() as profile:
            results = list(compiled.run_sync(a, b).values())
        for result, expected in zip(results, branches(a, b), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
        assert (profile.to_dict()["streams"] > 1) == split
        foreseen = mlrt.cost(compiled, shapes={"a": a.shape, "b": b.shape}).to_dict()
        assert (len(foreseen["streams"]) > 1) == split
