"""The microkernel of tree ensembles and their NumPy form, against a plain loop, bit for bit."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from mlrt_ops.core import forests, identity_cache
from mlrt_ops.core.threads import CancelFlag, KernelCancelled
from mlrt_ops.cpu import trees
from mlrt_ops.kernels import KERNELS
from tests.ops.cpu.common import fenced, layouts, native
from tests.ops.random_forests import random_forest, random_rows, tree_ensemble

NAME = "nn.tree_ensemble"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def packed_between_guard_pages(monkeypatch):
    pack = trees._pack
    monkeypatch.setattr(trees, "_pack", lambda *arguments: fenced(pack(*arguments)))


def run_native(threads, x, forest, **attributes):
    return native(threads, NAME, x, *forest, constant=range(1, 7), **attributes)


def run_numpy(x, forest, targets, combine="sum"):
    return KERNELS[NAME].run(x, *forest, targets=targets, combine=combine, steps=0)


def check(threads, x, forest, **attributes):
    want = tree_ensemble(x, *forest, **attributes)
    for got in (run_numpy(x, forest, **attributes), run_native(threads, x, forest, **attributes)):
        np.testing.assert_array_equal(got, want, strict=True)


def leaf_format(forest, targets, combine="sum"):
    return trees._lay_out(forest, targets, combine).microkernel.leaves


@pytest.mark.parametrize("count", [1, 2, 4, 5, 8, 15, 33])
def test_any_number_of_trees_and_rows(threads, rng, count, native_plans):
    forest = random_forest(rng, count, lambda: [0] * int(rng.random() < 0.9), missing=count % 2 / 2)
    assert leaf_format(forest, 1) == "scalar"
    for rows in (1, 7, 18):
        check(threads, fenced(random_rows(rng, rows)), forest, targets=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dense_leaves(threads, rng, dtype, native_plans):
    for targets in (2, 3, 8, 23):
        forest = random_forest(rng, 35, lambda: range(targets), dtype)  # noqa: B023
        assert leaf_format(forest, targets) == "dense"
        check(threads, random_rows(rng, 9, dtype), forest, targets=targets)


@pytest.mark.parametrize("combine", ["sum", "min", "max"])
def test_sparse_leaves_may_be_empty_or_repeat_a_target(threads, rng, combine, native_plans):
    forest = random_forest(rng, 7, lambda: rng.integers(5, size=rng.integers(4)))
    assert leaf_format(forest, 6, combine) == "sparse"
    check(threads, random_rows(rng, 30), forest, targets=6, combine=combine)


def test_any_layout_of_the_rows(threads, rng):
    forest, x = random_forest(rng, 8, lambda: [0]), random_rows(rng, 11)
    for same_rows in (*layouts(x), np.broadcast_to(x[0], x.shape)):
        check(threads, same_rows, forest, targets=1)


def test_workers_share_the_rows_without_changing_a_bit(threads, rng, launches):
    forest, x = random_forest(rng, 40, lambda: [0]), random_rows(rng, 6001)
    got = run_native(threads, x, forest, targets=1)
    assert max(launches) > 0
    np.testing.assert_array_equal(got, run_numpy(x, forest, 1))


@pytest.mark.parametrize(
    ("field", "position", "value"),
    [
        ("roots", 0, 80),
        ("splits", (0, forests.FEATURE), 6),
        ("splits", (0, forests.FEATURE), 2**32 - 1),
        ("splits", (0, slice(forests.LEFT, forests.RIGHT + 1)), 0),
        ("splits", (0, slice(forests.LEFT, forests.RIGHT + 1)), 80),
        ("leaf_starts", slice(1, None), 2**32 - 1),
        ("leaf_starts", slice(None), range(20, -1, -1)),
        ("targets", slice(None), 2),
    ],
)
def test_a_crafted_forest_never_reaches_native_code(threads, rng, field, position, value):
    forest, x = random_forest(rng, 8, lambda: [1]), random_rows(rng, 4)
    forest.roots[:] = 0
    getattr(forest, field)[position] = value
    assert run_native(threads, x, forest, targets=2) is None
    with pytest.raises((ValueError, IndexError)):
        run_numpy(x, forest, 2)


def test_the_numpy_form_stops_when_cancelled(rng):
    forest, x = random_forest(rng, 8, lambda: [0]), random_rows(rng, 4)
    run = KERNELS[NAME].tune([None] * 7, targets=1, combine="sum", steps=0)
    with pytest.raises(KernelCancelled):
        run(SimpleNamespace(cancel_flag=CancelFlag(1)), x, *forest)


def test_a_forest_is_analysed_once_and_its_analysis_dies_with_it(rng):
    forest = random_forest(rng, 8, lambda: [0])
    layout = weakref.ref(identity_cache.derived(trees._lay_out, forest, 1, "sum"))
    assert identity_cache.derived(trees._lay_out, forest, 1, "sum") is layout()
    del forest
    gc.collect()
    assert layout() is None
