"""Every dtype goes through the kernels, the file and the text."""

import warnings

import numpy as np
import pytest

import mlrt
from mlrt_ops.core import dtypes
from tests.tracing.numpy import oracle


def sample(dtype):
    values = np.array([[1, 0.5, 2, 1], [4, 1, 0.5, 2], [1, 2, 2, 0.5]])
    if dtype == dtypes.STRING:
        return np.array([f"é{value}" for value in values.flat], object).reshape(values.shape)
    return (values % 2 if dtypes.is_integer(dtype) else values).astype(dtype)


def rearrange(x, fixed):
    z = np.concatenate([x, fixed]).T.copy()
    z[0, ::2] = x[:, 1]
    picked = np.where(x == fixed, x, x[::-1])
    return z, picked, np.tile(x[[2, 0]], 2), np.pad(x, 1, "edge"), x[x != fixed], np.sort(x)


def compute(x, fixed):
    exact = x + fixed, x * x, np.maximum(x, fixed), abs(x), x < fixed, x.astype("c16")
    return *exact, x.max(0), x.argmax(1), x[:, :2].sum(1), np.cumsum(x[:2], 0)


@pytest.mark.parametrize("dtype", dtypes.BY_NAME.values(), ids=str)
@pytest.mark.parametrize("function", [rearrange, compute])
def test_results_are_numpys(function, dtype, tmp_path):
    x = sample(dtype)
    fixed = x[::-1, ::-1].copy()
    if dtype == dtypes.STRING and function is compute:
        with pytest.raises(mlrt.TraceError, match="needs numbers, got strings"):
            mlrt.trace(lambda x: function(x, fixed), x)
        return
    with warnings.catch_warnings(action="ignore"):
        wanted = function(x, fixed)
    program = mlrt.trace(lambda x: function(x, fixed), x)
    program.save(tmp_path / "saved.mlrt")
    for each in (program, mlrt.load(tmp_path / "saved.mlrt"), mlrt.parse(program.text())):
        for got, want in zip(each.run_sync(x).values(), wanted, strict=True):
            if dtype.name == "float8_e8m0fnu" and want.dtype == dtype and np.isnan(want).all():
                continue  # ml_dtypes 0.5 starts a sum from zero, which this type lacks.
            assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


@pytest.mark.parametrize("source", [d for d in dtypes.NAMES if d != dtypes.STRING], ids=str)
def test_casts_between_all_numbers_and_through_text(source):
    targets = [dtype for dtype in dtypes.NAMES if dtype != dtypes.STRING]
    x = np.ones(3, source)

    def casts(x):
        return [x.astype(dtype) for dtype in targets], x.astype("f4").astype(str).astype(source)

    results = oracle.run_traced(casts, [x])
    assert [y.dtype for y in results] == [*targets, source]
    assert all(y.tolist() == [1, 1, 1] for y in results)
