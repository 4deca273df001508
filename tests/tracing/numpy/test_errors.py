"""What cannot be traced raises an error at the user's line, and is never ignored."""

import numpy as np
import pytest
from numpy.testing import overrides

import mlrt
import mlrt.tracing.numpy
from mlrt.tracing import dispatch

TABLE = np.arange(5.0)


def written_to(x):
    x[0] = 1


def through_a_reshape(x):
    y = x + 1
    y.reshape(-1)[0] = 1
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.roots(x[0]), "np.roots cannot be traced(?s:.*)@mlrt.kernel"),
        (lambda x: np.less.reduce(x), "np.less.reduce cannot be traced"),
        (lambda x: x.tobytes(), r"`\.tobytes` cannot be traced"),
        (lambda x: np.pad(x, 1, "linear_ramp"), "mode='linear_ramp' .* must be 'constant'"),
        (lambda x: np.pad(x, 1, "mean", stat_length=1), "stat_length"),
        (lambda x: np.quantile(x, 0.5, weights=x), "weights="),
        (lambda x: np.histogram(x, "auto"), "give a number of bins"),
        (lambda x: np.sqrt(x, where=x > 0), "use np.where"),
        (lambda x: np.zeros_like(x, order="F"), "order='F'"),
        (lambda x: np.squeeze(x), "give axis="),
        (lambda x: x.astype("datetime64[s]"), "no dtype"),
        (lambda x: x.astype("i1") + 300, "300 out of bounds for int8"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: x[:, 3], "index 3 is out of bounds"),
        (lambda x: x @ np.ones(4), "3 columns but the right has 4 rows"),
        (lambda x: TABLE[x.argmax(1)], r"np.asarray\(table, like=ids\)"),
        (lambda x: np.add(x[0], 1, out=np.zeros(3)), "like="),
        (lambda x: np.zeros(x.shape), "like="),
        (lambda x: np.vectorize(abs)(x), "cannot become a NumPy array"),
        (written_to, "writes to an argument"),
    ],
)
def test_the_error_names_the_line_and_a_remedy(function, message):
    with pytest.raises(mlrt.TraceError, match=message) as caught:
        mlrt.trace(function, mlrt.TensorSpec(("rows", 3), "float64"))
    line = function.__code__.co_firstlineno + (function is written_to)
    assert str(caught.value).startswith(f"test_errors.py:{line}")


def test_a_write_that_numpy_may_or_may_not_pass_on_is_refused():
    with pytest.raises(mlrt.TraceError, match="may share memory"):
        mlrt.trace(through_a_reshape, np.ones((2, 3)))


def test_an_argument_is_either_supported_or_refused():
    """No implementation takes `**options` only to drop them."""
    forward_kwargs = {np.piecewise, np.apply_along_axis, np.fromfunction}
    x = np.ones((2, 2))
    for function in dispatch.FUNCTIONS.keys() - forward_kwargs:
        with pytest.raises(mlrt.TraceError):
            options = {"unheard_of": 1}
            mlrt.trace(
                lambda x, f=function, o=options: dispatch.array_function(x, f, (), (x,), o), x
            )


def test_every_other_function_of_numpys_is_refused():
    for function in overrides.get_overridable_numpy_array_functions() - dispatch.FUNCTIONS.keys():
        with pytest.raises(mlrt.TraceError, match="cannot be traced"):
            mlrt.trace(lambda x, f=function: x.__array_function__(f, (), (x,), {}), TABLE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.split(x, 2), "does not split evenly"),
        (lambda x: x[:1].astype("i1") + x.size * 100, "out of bounds for int8"),
        (lambda x: x[x.size], "out of bounds"),
        (lambda x: np.linalg.inv(np.outer(x, x * 0)), "Singular"),
    ],
)
def test_a_run_time_error_names_the_line(function, message):
    program = mlrt.trace(function, mlrt.TensorSpec(("n",), "float64"))
    with pytest.raises(mlrt.KernelError, match=message) as caught:
        program.run_sync(TABLE)
    assert caught.value.location.startswith(f"test_errors.py:{function.__code__.co_firstlineno}")


def test_degenerate_operands_give_numpys_results_and_pass_the_numerics_check():
    def f(singular):
        return np.linalg.pinv(singular), np.lexsort(singular[0])

    singular = np.diag([2.0, 0.0])
    checked = mlrt.function(f).with_options(check_numerics=True)
    for got, want in zip(checked(singular), f(singular), strict=True):
        np.testing.assert_allclose(got, want, strict=True)
