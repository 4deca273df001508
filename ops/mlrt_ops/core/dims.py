"""Dimensions: integers, or polynomials over named sizes such as `batch * seq`.

Names that start with "?" are the compiler's own, given to sizes that the program leaves
anonymous. They mean something inside one function only, and are never printed or saved.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import attrs

Monomial: TypeAlias = tuple[str, ...]  # A product of named sizes, sorted.
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
Dim: TypeAlias = "int | Sym"
Shape: TypeAlias = "tuple[Dim, ...]"

# Larger polynomials become UNKNOWN, which keeps inference linear in the program's length.
_MAX_TERMS = 16
_MAX_DEGREE = 12
_MAX_COEFFICIENT = 2**63 - 1
_CACHED_RESULTS = 1024


@attrs.frozen(cache_hash=True, repr=False)
class Sym:
    """A size known only at run time: a sum of (monomial, coefficient) terms.

    UNKNOWN is the `Sym` with no terms. Arithmetic on it is UNKNOWN, except that times 0 is 0.
    """

    terms: Terms
    clamps: Sym | None = attrs.field(default=None, eq=False)  # The `dim` of `at_most(dim, limit)`.

    @property
    def name(self) -> str | None:
        """The name, if this is one bare symbol."""
        match self.terms:
            case (((name,), 1),):
                return name
        return None

    @property
    def names(self) -> set[str]:
        return {name for monomial, _ in self.terms for name in monomial}

    def __add__(self, other: Dim) -> Dim:
        if not self.terms or other is UNKNOWN:
            return UNKNOWN
        return _sum(self.terms, terms_of(other))

    def __mul__(self, other: Dim) -> Dim:
        if not self.terms or other is UNKNOWN:
            return 0 if other == 0 else UNKNOWN
        return _product(self.terms, terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return format_dim(self, {name: name for name in self.names}) if self.terms else "?"


UNKNOWN = Sym(())


def symbol(name: str) -> Sym:
    """The dimension that consists of one named size."""
    return Sym((((name,), 1),))


def terms_of(dim: Dim) -> Terms:
    """The (monomial, coefficient) terms of `dim`. An int is one term with an empty monomial."""
    return dim.terms if isinstance(dim, Sym) else (((), int(dim)),)


# A model's layers repeat the same few sizes, so most of these results have been computed before.
@functools.lru_cache(_CACHED_RESULTS)
def _sum(left: Terms, right: Terms) -> Dim:
    return _collect([*left, *right])


@functools.lru_cache(_CACHED_RESULTS)
def _product(left: Terms, right: Terms) -> Dim:
    return _collect((tuple(sorted(m + n)), a * b) for m, a in left for n, b in right)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of `terms` in normal form: an int if constant, or UNKNOWN if too large."""
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    nonzero = sorted(term for term in coefficients.items() if term[1])
    if len(nonzero) > _MAX_TERMS or any(
        len(monomial) > _MAX_DEGREE or abs(coefficient) > _MAX_COEFFICIENT
        for monomial, coefficient in nonzero
    ):
        return UNKNOWN
    return (
        Sym(tuple(nonzero)) if any(monomial for monomial, _ in nonzero) else coefficients.get((), 0)
    )


def format_dim(dim: Dim, names: Mapping[str, str]) -> str:
    """Write `dim` as a sum of products, with each symbol as `names` gives it."""
    terms = []
    for monomial, coefficient in terms_of(dim):
        factors = [names[name] for name in monomial]
        if coefficient != 1 or not factors:
            factors.insert(0, str(coefficient))
        terms.append("*".join(factors))
    return " + ".join(terms)


def public_name(dim: Dim) -> str | None:
    """The name that the program gave to `dim`, if any."""
    name = dim.name if isinstance(dim, Sym) else None
    return None if name is None or name.startswith("?") else name


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up. `divisor` is positive."""
    return (dividend + (divisor - 1)) // divisor


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def same(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` are equal in every run."""
    return a == b and a is not UNKNOWN


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` are certainly unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim` is provably at least 0, given that named sizes are."""
    if isinstance(dim, int):
        return dim >= 0
    return dim is not UNKNOWN and all(factor >= 0 for _, factor in terms_of(dim))


def exact_quotient(a: Dim, b: Dim) -> Dim:
    """`a / b` where `b` is one term that divides every term of `a`, else UNKNOWN."""
    if isinstance(a, int) and isinstance(b, int):
        return UNKNOWN if b == 0 or a % b else a // b
    if a is UNKNOWN or len(terms_of(b)) != 1 or b == 0:
        return UNKNOWN
    ((divisor, scale),) = terms_of(b)
    quotient = []
    for monomial, factor in terms_of(a):
        rest = list(monomial)
        for name in divisor:
            if name not in rest:
                return UNKNOWN
            rest.remove(name)
        if factor % scale:
            return UNKNOWN
        quotient.append((tuple(rest), factor // scale))
    return _collect(quotient)


def at_most(dim: Sym, limit: int) -> Sym:
    """`min(dim, limit)` for a positive limit: a symbol that broadcasts with `dim` to `dim`."""
    if any(name.startswith("?min") for name in dim.names):
        return UNKNOWN  # Names would grow with every step of a chain.
    return attrs.evolve(symbol(f"?min({dim.terms}, {limit})"), clamps=dim)


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of `a` and `b` if that is provable, else UNKNOWN."""
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else UNKNOWN


def substitute(dim: Dim, sizes: Mapping[str, Dim], default: Dim = UNKNOWN) -> Dim:
    """`dim` with each name replaced by its entry in `sizes`, or by `default` if it has none."""
    if isinstance(dim, int):
        return dim
    if dim is UNKNOWN:
        return default
    if dim.name is not None:
        return sizes.get(dim.name, default)
    return total(
        product(sizes.get(name, default) for name in monomial) * factor
        for monomial, factor in dim.terms
    )


def static_size(shape: Shape) -> int | None:
    """The number of elements, if every dimension is an integer."""
    sizes = [dim for dim in shape if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else None
