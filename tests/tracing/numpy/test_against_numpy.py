"""Every function that can be traced gives what NumPy gives."""

import contextlib
import operator

import numpy as np
import pytest

import mlrt
import mlrt.tracing.numpy
from mlrt.tracing import dispatch
from mlrt.tracing.numpy.array_api import NAMESPACE
from tests.tracing.common import record
from tests.tracing.numpy import cases, oracle

# The functions of the Array API standard, 2024.12.
STANDARD = {
    "": """
        arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones
        ones_like tril triu zeros zeros_like astype can_cast finfo iinfo result_type
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_invert
        bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp
        expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less
        less_equal log log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor
        maximum minimum multiply negative nextafter not_equal positive pow real reciprocal remainder
        round sign signbit sin sinh square sqrt subtract tan tanh trunc take take_along_axis
        matmul matrix_transpose tensordot vecdot broadcast_arrays broadcast_to concat expand_dims
        flip moveaxis permute_dims repeat reshape roll squeeze stack tile unstack
        argmax argmin count_nonzero nonzero searchsorted where unique_all unique_counts
        unique_inverse unique_values argsort sort cumulative_prod cumulative_sum max mean min prod
        std sum var all any diff""",
    "fft.": "fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft fftfreq rfftfreq fftshift"
    " ifftshift",
    "linalg.": """
        cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank
        matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot
        vector_norm""",
}


@oracle.parametrize(cases.ALL)
def test_values_dtypes_and_shapes(case):
    oracle.check(case)


@oracle.parametrize(cases.FUSING)
def test_fused_and_unfused_agree(case):
    oracle.check_large(case)


def test_the_large_operands_reach_native_code(launches):
    for case in cases.MIXED:
        launches.clear()
        oracle.check_large(case)
        assert launches, case.code


def test_a_large_histogram_puts_values_on_edges_where_numpy_does():
    x = np.round(np.random.default_rng(0).standard_normal(140_000), 1)
    for bins in (np.linspace(-2, 2, 41), np.array([-1, 0, 0.3, 2]), np.zeros(3)):
        (got,) = oracle.run_traced(lambda x, bins=bins: np.histogram(x, bins)[0], [x])
        np.testing.assert_array_equal(got, np.histogram(x, bins)[0], strict=True)


def test_everything_that_can_be_traced_has_a_case(monkeypatch):
    used, call, inside = set(), dispatch.call, []

    def spy(label, implementation, args, kwargs):
        if not inside:  # What an implementation calls for itself does not count.
            used.add(label)
        inside.append(label)
        try:
            return call(label, implementation, args, kwargs)
        finally:
            inside.pop()

    monkeypatch.setattr(dispatch, "call", spy)
    for case in cases.ALL:
        arrays, _ = oracle.draw(case, np.random.default_rng(1), plain=True)
        with contextlib.suppress(mlrt.TraceError):
            record(lambda *traced, case=case: oracle.leaves(case.function()(*traced)), *arrays)
    registered = {
        *(f"{f.__module__}.{f.__name__}".replace("numpy", "np", 1) for f in dispatch.FUNCTIONS),
        *(f"np.{f.__name__}.{how}".removesuffix(".__call__") for f, how in dispatch.UFUNCS),
        *("indexing" if name.endswith("item__") else f"`.{name}`" for name in dispatch.METHODS),
    }
    assert sorted(registered - used) == []


@pytest.mark.parametrize("prefix", STANDARD)
def test_the_array_api_standard_is_covered(prefix):
    space = operator.attrgetter(prefix.strip("."))(NAMESPACE) if prefix else NAMESPACE
    for name in STANDARD[prefix].split():
        function = operator.attrgetter(prefix + name)(np)
        traced = function in dispatch.FUNCTIONS or (function, "__call__") in dispatch.UFUNCS
        assert traced or name in vars(space), name
