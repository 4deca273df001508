import contextlib
import inspect

import numpy as np
import pytest

import mlrt
from mlrt.tracing.record import module_of, trace_of
from mlrt.values import pytrees

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
ROWS = mlrt.TensorSpec(("rows", 3), "float32")
VECTOR = mlrt.TensorSpec(("n",), "float32")


def assert_alike(got, want):
    (got, nesting), (want, wanted) = pytrees.flatten(got), pytrees.flatten(want)
    assert nesting == wanted
    for left, right in zip(got, want, strict=True):
        if isinstance(right, np.ndarray | np.generic) and right.dtype.kind == "f":
            np.testing.assert_allclose(left, right, 1e-5, 1e-6, strict=True)
        elif isinstance(right, np.ndarray | np.generic):
            np.testing.assert_array_equal(left, right, strict=True)
        else:
            assert type(left) is type(right) and left == right


def agree(function, *calls, **options):
    """The decorated function must give what the plain one does, for each tuple of arguments."""
    compiled = mlrt.function(function, **options)
    for arguments in calls:
        assert_alike(compiled(*arguments), function(*arguments))
    return compiled


@contextlib.contextmanager
def refused(function, match):
    """The error must name the line of `function` that is marked `# here`."""
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + i for i, text in enumerate(lines) if text.rstrip().endswith("# here")]
    with pytest.raises(mlrt.TraceError, match=f"(?s){match}") as caught:
        yield
    assert f".py:{line}: " in str(caught.value).partition("\n")[0]


def record(function, *examples):
    """The module of `function` as it was traced, before any pass."""
    return module_of(trace_of(function, *examples))


def reloaded(program, folder, suffix=".mlrt"):
    program.save(path := folder / f"program{suffix}")
    return mlrt.load(path)
