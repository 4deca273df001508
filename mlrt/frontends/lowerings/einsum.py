"""Einstein sums, which is how Keras writes many dense layers.

One of two operands becomes a matrix product. Unlike `np.einsum`, that keeps 16-bit and 8-bit
weights narrow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.emitter import Emitter, Size, dtype, rank
from mlrt.ir.graph import Value
from mlrt_ops.kernels.einsum import labels


def einsum(node: Emitter, *operands: Value, equation: str) -> Value:
    terms, output = labels(equation, list(map(rank, operands)))
    if len(operands) > 2 or any(len(set(term)) < len(term) for term in terms):
        return node.emit("np.einsum", *operands, subscripts=equation)
    (a, a_labels), *others = (
        _sum_unused(node, x, term, [*output, *terms[1 - index]] if len(terms) == 2 else output)
        for index, (x, term) in enumerate(zip(operands, terms, strict=True))
    )
    if others:
        a, a_labels = _contract(node, a, a_labels, *others[0], output)
    return node.transpose(a, [a_labels.index(label) for label in output])


def _sum_unused(
    node: Emitter, x: Value, term: list[Any], used: Sequence[Any]
) -> tuple[Value, list[Any]]:
    """Sum `x` over the axes whose labels are not `used`. Returns it, with its remaining labels."""
    if axes := [axis for axis, label in enumerate(term) if label not in used]:
        x = node.cast(node.emit("np.sum", x, axis=axes), dtype(x))
    return x, [label for label in term if label in used]


def _contract(
    node: Emitter,
    a: Value,
    a_labels: list[Any],
    b: Value,
    b_labels: list[Any],
    output: Sequence[Any],
) -> tuple[Value, list[Any]]:
    """The product of two operands, summed over the labels not in `output`, and its axes' labels."""
    batch = [label for label in output if label in a_labels and label in b_labels]
    summed = [label for label in a_labels if label not in output]
    rows = [label for label in output if label not in b_labels]
    columns = [label for label in output if label not in a_labels]
    if not batch and a.constant is not None and b.constant is None:  # Weights go on the right.
        return _contract(node, b, b_labels, a, a_labels, output)

    def sizes(x: Value, term: list[Any], group: Sequence[Any]) -> list[Size]:
        return [node.size(x, term.index(label)) for label in group]

    def arranged(x: Value, term: list[Any], groups: Sequence[Sequence[Any]]) -> Value:
        """`x` with one axis for each group of labels."""
        moved = node.transpose(x, [term.index(label) for group in groups for label in group])
        if all(len(group) == 1 for group in groups):
            return moved
        return node.reshape(moved, [node.product(sizes(x, term, group)) for group in groups])

    # With no batch, the rows stay apart as leading axes, so that the first is not merged away.
    leading = [[label] for label in batch]
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    left = arranged(a, a_labels, [*leading, *row_groups, summed])
    product = node.emit("np.matmul", left, arranged(b, b_labels, [*leading, summed, columns]))
    if len(columns) != 1 or any(len(group) != 1 for group in row_groups):
        free_sizes = [*sizes(a, a_labels, rows), *sizes(b, b_labels, columns)]
        product = node.reshape(product, [*node.sizes(product)[: len(batch)], *free_sizes])
    return product, [*batch, *rows, *columns]
