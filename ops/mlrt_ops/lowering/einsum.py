"""The lowering rule for Einstein sums, which become matrix products of pairs of operands.

Diagonals and transposes are views. Axes are merged in the order that they have in memory, so an
operand is copied only if its summed axes, or its kept ones, are not adjacent there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from mlrt_ops.core.dtypes import F32
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.symbolic import nominal
from mlrt_ops.lowering.data_movement import reshape
from mlrt_ops.lowering.emitter_protocol import Emitter
from mlrt_ops.lowering.views import Sizes, View, coalesce_axes

# NumPy's loop multiplies and sums in one pass. That is faster for a sum of more terms than this,
_MAX_SUMMED_TERMS = 1 << 18
# and for over this many matrices, if each takes fewer multiplications than that.
_MAX_TINY_MATRICES, _MIN_MATRIX_PRODUCTS = 1 << 10, 16


class _Term(NamedTuple):
    """An operand, with a different label for each axis."""

    view: View
    labels: Sequence[Hashable]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.view.shape, strict=True))

    def in_memory_order(self, labels: Collection[Hashable]) -> list[Hashable]:
        return [self.labels[axis] for axis in self.view.order if self.labels[axis] in labels]

    def expanded(self, labels: Sequence[Hashable]) -> View:
        """The view with an axis for each of `labels`, of size 1 where it has none."""
        sizes, strides = self.sizes, dict(zip(self.labels, self.view.strides, strict=True))
        return self.view.as_strided(
            [sizes.get(label, 1) for label in labels], [strides.get(label, 0) for label in labels]
        )

    def can_merge(self, labels: Sequence[Hashable]) -> bool:
        axes = self.expanded(labels)
        return len(coalesce_axes(axes.shape, axes.strides)) <= 1

    def grouped(self, emitter: Emitter, groups: Sequence[Sequence[Hashable]]) -> View:
        """The view with one axis for each group of labels."""
        sizes = self.sizes
        shape = tuple(math.prod(sizes.get(label, 1) for label in group) for group in groups)
        return reshape(emitter, shape, self.expanded([*itertools.chain(*groups)]))


def rule(parse: Callable[..., Any]) -> Callable[..., View]:
    """The rule. `parse(subscripts, ranks)` gives the labels of each operand and of the result."""

    def einsum(emitter: Emitter, shape: Sizes, *operands: View, subscripts: str) -> View:
        for x in operands:
            if x.dtype != F32:
                raise Unsupported(f"native einsum takes float32, not {x.dtype}")
        labels, output = parse(subscripts, [len(x.shape) for x in operands])
        terms = list(map(_as_term, operands, labels))
        while len(terms) > 1:
            first, second = _cheapest_pair(terms)
            b, a = terms.pop(second), terms.pop(first)
            kept = [*output, *(label for term in terms for label in term.labels)]
            a, b = _sum(emitter, a, [*kept, *b.labels]), _sum(emitter, b, [*kept, *a.labels])
            terms.append(_contract(emitter, a, b, kept))
        return _sum(emitter, terms[0], output).expanded(output).broadcast(shape)

    return einsum


def _as_term(x: View, labels: Sequence[Hashable]) -> _Term:
    """Takes the diagonal where a label repeats, and drops the axes of size 1, which broadcast."""
    sizes: dict[Hashable, int] = {}
    strides: dict[Hashable, int] = {}
    for label, size, stride in zip(labels, x.shape, x.strides, strict=True):
        if size != 1:
            sizes[label], strides[label] = size, strides.get(label, 0) + stride
    return _Term(x.as_strided([*sizes.values()], [*strides.values()]), [*sizes])


def _cheapest_pair(terms: Sequence[_Term]) -> tuple[int, int]:
    def multiplications(pair: tuple[int, int]) -> int:
        return math.prod(map(nominal, (terms[pair[0]].sizes | terms[pair[1]].sizes).values()))

    return min(itertools.combinations(range(len(terms)), 2), key=multiplications)


def _sum(emitter: Emitter, x: _Term, kept: Collection[Hashable]) -> _Term:
    """Sums over the labels that are not in `kept`."""
    if not (axes := [axis for axis, label in enumerate(x.labels) if label not in kept]):
        return x
    if nominal(x.view.size) > _MAX_SUMMED_TERMS:
        raise Unsupported("NumPy's plain loop is faster for so large a sum")
    return _Term(emitter.reduce("sum", x.view, axes), [name for name in x.labels if name in kept])


def _contract(emitter: Emitter, a: _Term, b: _Term, kept: Sequence[Hashable]) -> _Term:
    """The product of two terms, summed over the labels that both have and `kept` has not."""
    shared = set(a.labels) & set(b.labels)
    if shared <= set(kept) or len(shared) == len(a.labels) == len(b.labels):
        return _sum(emitter, _multiply(emitter, a, b), kept)
    if _is_better_on_the_right(a, b, kept):
        a, b = b, a
    batch = a.in_memory_order(shared & set(kept))
    # Weights that had to be copied would no longer be constant, and so be packed in every run.
    summed = (b if b.view.is_constant else a).in_memory_order(shared - set(kept))
    rows, columns = (x.in_memory_order(set(x.labels) - shared) for x in (a, b))
    while len(columns) > 1 and not b.can_merge(columns):
        batch.append(columns.pop(0))  # `a` is broadcast along it.
    sizes, labels = a.sizes | b.sizes, [*batch, *rows, *columns]
    stack_size, total = (math.prod(nominal(sizes[x]) for x in group) for group in (batch, sizes))
    if stack_size > _MAX_TINY_MATRICES and total < stack_size * _MIN_MATRIX_PRODUCTS:
        raise Unsupported("NumPy's plain loop is faster for so many tiny matrices")
    stack = [[label] for label in batch]
    # Rows that all meet one matrix need not be merged, which might take a copy.
    row_groups = [[label] for label in rows] if rows and not batch else [rows]
    product = emitter.matmul(
        a.grouped(emitter, [*stack, *row_groups, summed]),
        b.grouped(emitter, [*stack, summed, columns]),
    )
    return _Term(reshape(emitter, tuple(sizes[label] for label in labels), product), labels)


def _is_better_on_the_right(a: _Term, b: _Term, kept: Sequence[Hashable]) -> bool:
    """Whether `a` should be the operand that is packed, and that gives the product's columns."""
    if a.view.is_constant != b.view.is_constant:
        return a.view.is_constant
    if set(a.labels) <= set(b.labels) or set(b.labels) <= set(a.labels):
        # One is a vector. The matrix is read in place, along its innermost axis.
        matrix = a if len(a.labels) > len(b.labels) else b
        is_innermost_kept = matrix.in_memory_order(matrix.labels)[-1] in kept
        return is_innermost_kept == (matrix is a)
    last = next(label for label in reversed(kept) if (label in a.labels) != (label in b.labels))
    return last in a.labels


def _multiply(emitter: Emitter, a: _Term, b: _Term) -> _Term:
    """The elementwise product, in the memory order of the term with more axes."""
    if len(b.labels) > len(a.labels):
        a, b = b, a
    sizes = b.sizes | a.sizes
    labels = [*a.in_memory_order(sizes), *b.in_memory_order(sizes.keys() - set(a.labels))]
    product = View.new(F32, tuple(sizes[label] for label in labels))
    emitter.elementwise_into(Expr.__mul__, product, a.expanded(labels), b.expanded(labels))
    return _Term(product, labels)
