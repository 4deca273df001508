import numpy as np
import pytest

import mlrt
from mlrt.testing import explore


async def count_workers(runtime):
    return runtime.statistics().workers


@pytest.mark.parametrize("seeds", [2, np.int64(2), np.arange(2), [5, 9]])
def test_seeds_are_a_count_or_any_integers(seeds):
    assert explore(count_workers, seeds) == [1, 1]


@pytest.mark.parametrize("seeds", [0, -1, []])
def test_a_test_cannot_pass_without_running(seeds):
    with pytest.raises(mlrt.InputError, match="no seeds"):
        explore(count_workers, seeds)
