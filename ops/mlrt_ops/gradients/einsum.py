"""The VJP rule of `np.einsum`: an einsum of the other operands and the cotangent."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from mlrt_ops.core.dims import Dim
from mlrt_ops.core.gradient_rule import Term, VJPRule, nn, xp
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.combinators import holomorphic
from mlrt_ops.gradients.term_helpers import eye, sum_to_shape

# From the subscripts and the operands' ranks to the axis labels of each operand, and of the result.
SubscriptParser: TypeAlias = Callable[[str, Sequence[int]], tuple[list[list[Any]], list[Any]]]


def einsum(parse: SubscriptParser) -> VJPRule:
    """Make the rule. The kernel passes its parser in, since rules cannot import kernels."""

    def rule(position: int, g: Term, y: Term, *operands: Term, subscripts: str) -> Term:
        input_labels, output_labels = parse(subscripts, [x.rank for x in operands])
        labels = dict.fromkeys(label for axes in input_labels for label in axes)
        if len(labels) + len(input_labels[position]) > len(string.ascii_letters):
            raise RuleError("its gradient needs more subscripts than there are letters")
        unused_letters = iter(string.ascii_letters)
        letters = dict(zip(labels, unused_letters, strict=False))
        specs = ["".join(map(letters.__getitem__, axes)) for axes in (*input_labels, output_labels)]
        operand_spec = specs.pop(position)
        sizes = dict(zip(operand_spec, operands[position].shape, strict=True))
        others = [y.coerce(x) for index, x in enumerate(operands) if index != position]
        cotangent = _contract([*others, g], specs, sizes)
        if len(sizes) == len(operand_spec):
            return cotangent
        return _embed_diagonals(cotangent, y, operand_spec, sizes, unused_letters)

    return holomorphic(rule)


def _contract(factors: Sequence[Term], specs: Sequence[str], sizes: Mapping[str, Dim]) -> Term:
    """Contract `factors`, whose subscripts are `specs`, to a result with one axis for each size.

    A letter of `sizes` that no factor has was summed away by the primal, so its axis is broadcast.
    """
    shared = "".join(letter for letter in sizes if any(letter in spec for spec in specs))
    result = xp.einsum(*factors, subscripts=f"{','.join(specs)}->{shared}")
    result = result[tuple(slice(None) if letter in shared else None for letter in sizes)]
    shape = tuple(sizes.values())
    if result.shape == shape:
        return result
    result = nn.expand(result, shape=shape)
    return sum_to_shape(result, shape, result.shape)  # For axes that the primal broadcast.


def _embed_diagonals(
    cotangent: Term, y: Term, spec: str, sizes: Mapping[str, Dim], unused_letters: Iterator[str]
) -> Term:
    """Expand the cotangent of an operand whose `spec` repeats a letter, and so reads a diagonal.

    Each repetition gets a new letter, which an identity matrix ties to the original.
    """
    full_spec, identity_specs = "", []
    for letter in spec:
        if letter in full_spec:
            new_letter = next(unused_letters)
            identity_specs.append(letter + new_letter)
            full_spec += new_letter
        else:
            full_spec += letter
    identities = [y.coerce(eye(y, sizes[pair[0]])) for pair in identity_specs]
    inputs = ",".join(["".join(sizes), *identity_specs])
    return xp.einsum(cotangent, *identities, subscripts=f"{inputs}->{full_spec}")
