"""Every dtype works in kernels, and survives saving and printing."""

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


def rearrange(x, constant):
    z = np.concatenate([x, constant]).T.copy()
    z[0, ::2] = x[:, 1]
    picked = np.where(x == constant, x, x[::-1])
    return z, picked, np.tile(x[[2, 0]], 2), np.pad(x, 1, "edge"), x[x != constant], np.sort(x)


def compute(x, constant):
    exact = x + constant, x * x, np.maximum(x, constant), abs(x), x < constant, x.astype("c16")
    return *exact, x.max(0), x.argmax(1), x[:, :2].sum(1), np.cumsum(x[:2], 0)


@pytest.mark.parametrize("dtype", dtypes.BY_NAME.values(), ids=str)
@pytest.mark.parametrize("function", [rearrange, compute])
def test_results_are_numpys(function, dtype, tmp_path):
    x = sample(dtype)
    constant = x[::-1, ::-1].copy()
    if dtype == dtypes.STRING and function is compute:
        with pytest.raises(mlrt.TraceError, match="needs numbers, got strings"):
            mlrt.trace(lambda x: function(x, constant), x)
        return
    with warnings.catch_warnings(action="ignore"):
        expected = function(x, constant)
    program = mlrt.trace(lambda x: function(x, constant), x)
    program.save(tmp_path / "saved.mlrt")
    for variant in (program, mlrt.load(tmp_path / "saved.mlrt"), mlrt.parse(program.text())):
        for got, want in zip(variant.run_sync(x).values(), expected, strict=True):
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
