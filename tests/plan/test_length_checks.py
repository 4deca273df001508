"""The light work on lengths around a decoder stays inside its native region."""

import numpy as np
import pytest

import mlrt
from tests.helpers import floats

WEIGHTS = floats(256, 256)
X = floats(512, 256)


def reasons(program, *arguments):
    inputs = dict(zip(program.inputs, arguments, strict=True))
    return [region.reason for region in program.explain(inputs=inputs).regions]


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "bool"])
def test_a_few_integers_are_summed_exactly(dtype, axis):
    """Sums of int64 wrap around, as NumPy's do."""
    integers = np.random.default_rng(0).integers(-(2**63), 2**63, (7, 37)).astype(dtype)
    program = mlrt.trace(lambda x, n: (x @ WEIGHTS, n.sum(axis)), X, integers)
    assert reasons(program, X, integers) == [None]
    _, total = program.run_sync(X, integers).values()
    np.testing.assert_array_equal(total, integers.sum(axis), strict=True)


def test_an_elementwise_check_is_native_and_keeps_its_message(caplog):
    program = mlrt.parse("""
    func.func @main(%x: tensor<?x256xf32>, %w: tensor<256x256xf32>, %n: tensor<?xf32>)
        -> (tensor<?x256xf32>, tensor<?xf32>) {
      %y = np.matmul(%x, %w)
      %finite = np.isfinite(%n)
      %checked = mlrt.ensure(%n, %finite) {message = "not finite"}
      return %y, %checked
    }""")
    good = floats(5)
    assert reasons(program, X, WEIGHTS, good) == [None]
    np.testing.assert_array_equal(program.run_sync(X, WEIGHTS, good)["output_1"], good)
    with pytest.raises(mlrt.KernelError, match="not finite"):
        program.run_sync(X, WEIGHTS, np.float32([1, 2, np.inf]))
    assert not caplog.records


def test_an_empty_view_or_copy_needs_no_host_callback():
    def join(x, cache):
        return np.concatenate([np.tile(cache.T, (1, 2)), x @ WEIGHTS], 1)

    program = mlrt.trace(join, X, empty := floats(0, len(X)))
    assert reasons(program, X, empty) == [None]
    np.testing.assert_allclose(*program.run_sync(X, empty).values(), join(X, empty), atol=1e-4)
