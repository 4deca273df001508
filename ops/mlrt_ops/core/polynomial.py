"""Polynomials with integer coefficients, the normal form of a symbolic size.

Each variable is a prime number, so a monomial is the product of its variables, and multiplying or
dividing monomials takes one operation. `dims.Sym` does this job for the IR, with names. Planning
makes thousands of polynomials, for which it is too slow.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TypeAlias

Polynomial: TypeAlias = dict[int, int]  # From monomial to coefficient, which is never 0.
CONSTANT = 1  # The monomial of the constant term.


@functools.cache
def next_variable(variable: int) -> int:
    """The first variable after `variable`, or the very first after `CONSTANT`."""
    candidates = itertools.count(variable + 1)
    return next(n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))


def add(a: Polynomial, b: Polynomial, scale: int = 1) -> Polynomial:
    """`a + scale * b`."""
    total = a.copy()
    for monomial, coefficient in b.items():
        if value := total.pop(monomial, 0) + scale * coefficient:
            total[monomial] = value
    return total


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, b, -1)


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for monomial, coefficient in b.items():
        shifted = {other * monomial: factor * coefficient for other, factor in a.items()}
        product = add(product, shifted) if product else shifted
    return product


def divide(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """`a / b`, if that is a polynomial. `b` is not 0."""
    # Multiplication keeps the order of monomials, so long division goes from the largest down.
    leading, quotient = max(b), {}
    while a:
        highest = max(a)
        if highest % leading or a[highest] % b[leading]:
            return None
        term = {highest // leading: a[highest] // b[leading]}
        quotient.update(term)
        a = subtract(a, multiply(b, term))
    return quotient
