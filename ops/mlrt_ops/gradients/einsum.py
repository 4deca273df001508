"""Gradient rules: einsum."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core.gradient_rule import (
    Term,
    VJPRule,
    nn,
    xp,
)
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.array_ops import (
    eye,
    sum_to_shape,
)
from mlrt_ops.gradients.combinators import holomorphic


def einsum(labels: Callable[[str, Sequence[int]], tuple[list[list[Any]], list[Any]]]) -> VJPRule:
    """`labels` parses subscripts."""

    def rule(at: int, g: Term, y: Term, *operands: Term, subscripts: str) -> Term:
        inputs, output = labels(subscripts, [x.rank for x in operands])
        used = dict.fromkeys(label for term in inputs for label in term)
        if len(used) + len(inputs[at]) > len(string.ascii_letters):
            raise RuleError("its gradient needs more subscripts than there are letters")
        spare = iter(string.ascii_letters)
        letters = dict(zip(used, spare, strict=False))
        others = ["".join(letters[label] for label in term) for term in (*inputs, output)]
        own, x = others.pop(at), operands[at]
        sizes = dict(zip(own, x.shape, strict=True))
        met = "".join(letter for letter in sizes if any(letter in term for term in others))
        factors = [y.like(other) for index, other in enumerate(operands) if index != at]
        found = xp.einsum(*factors, g, subscripts=f"{','.join(others)}->{met}")
        found = found[tuple(slice(None) if letter in met else None for letter in sizes)]
        shape = tuple(sizes.values())
        if found.shape != shape:
            found = nn.expand(found, shape=shape)
            found = sum_to_shape(found, shape, found.shape)
        if len(sizes) == len(own):
            return found
        # A repeated subscript reads a diagonal.
        fresh = [c if c not in own[:index] else next(spare) for index, c in enumerate(own)]
        pairs = [c + new for c, new in zip(own, fresh, strict=True) if c != new]
        eyes = [y.like(eye(y, sizes[pair[0]])) for pair in pairs]
        terms = ",".join(["".join(sizes), *pairs])
        return xp.einsum(found, *eyes, subscripts=f"{terms}->{''.join(fresh)}")

    return holomorphic(rule)
