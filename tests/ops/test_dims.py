"""Arithmetic on symbolic dimensions."""

from hypothesis import given
from hypothesis import strategies as st

from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN

SIZES = {"a": 3, "b": 5}
leaves = st.one_of(
    st.integers(-4, 4).map(lambda n: (n, n)),
    st.sampled_from(sorted(SIZES)).map(lambda name: (dims.symbol(name), SIZES[name])),
)
OPERATIONS = [lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y]
expressions = st.recursive(
    leaves,
    lambda inner: st.builds(
        lambda op, x, y: (op(x[0], y[0]), op(x[1], y[1])), st.sampled_from(OPERATIONS), inner, inner
    ),
    max_leaves=6,
)


@given(expressions)
def test_symbolic_arithmetic_agrees_with_integers(pair):
    assert dims.substitute(pair[0], SIZES) == pair[1]


def test_division_is_exact_or_unknown():
    a, b = dims.symbol("a"), dims.symbol("b")
    assert dims.exact_quotient(a * b * 6 + a * 2, a * 2) == b * 3 + 1
    assert dims.exact_quotient(a * 3, 2) is UNKNOWN
    assert dims.exact_quotient(a, b) is UNKNOWN


def test_growth_is_bounded():
    size = dims.symbol("a") + dims.symbol("b")
    for _ in range(100):
        size = size * size
    assert size is UNKNOWN
