"""Every function that can be traced gives what NumPy gives."""

import numpy as np

import mlrt.nn  # noqa: F401
from tests.tracing.numpy import cases, oracle


@oracle.each(cases.ALL)
def test_values_dtypes_and_shapes(case):
    oracle.check(case)
