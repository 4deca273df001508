"""Sparse tensors, which are a matrix of indices, a vector of values and a shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from mlrt.frontends.emitter import Size, dtype, rank, require_static_values
from mlrt.frontends.lowerings import indexing, reduction
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.reduction import count_in_rows
from mlrt.frontends.saved_model.operators.strings import as_string, fingerprint_bucket
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.dtypes import I64, STRING
from mlrt_ops.core.types import RuleError

_U64 = np.dtype(np.uint64)
_MIXING_FACTOR, _MIXING_SHIFT = np.uint64(0xC6A4A7935BD1E995), 47  # As in FingerprintCat64.


def _column(node: Node, indices: Value, axis: int) -> Value:
    return node.getitem(indices, [slice(None), axis])


def _with_columns(node: Node, indices: Value, sizes: Value) -> Value:
    """`indices` with as many columns as `sizes` has elements, if only the latter is known."""
    return node.reshape(indices, [node.size(indices, 0), node.size(sizes, 0)])


@operator("SparseToDense")
def to_dense(node: Node, indices: Value, sizes: Value, values: Value, default: Value) -> Value:
    indices = _with_columns(node, indices, sizes) if rank(indices) == 2 else indices
    return indexing.sparse_to_dense(node, indices, sizes, values, default)


def _strides(node: Node, sizes: Sequence[Size]) -> Value:
    return node.size_vector([node.product(sizes[axis + 1 :]) for axis in range(len(sizes))])


def _flat_indices(node: Node, indices: Value, sizes: Value) -> Value:
    return node.emit(
        "np.sum",
        node.emit("np.multiply", indices, _strides(node, node.int_elements(sizes))),
        axis=1,
    )


@operator("SparseReshape")
def reshape(node: Node, indices: Value, sizes: Value, wanted: Value) -> Sequence[Value]:
    total = node.emit("np.prod", sizes)
    given = node.emit("np.maximum", node.emit("np.abs", node.emit("np.prod", wanted)), 1)
    rest = node.compute_size("np.floor_divide", total, given)
    new_sizes = [node.replace_negative(size, rest) for size in node.int_elements(wanted)]
    new_shape = node.size_vector(new_sizes)
    fits = node.emit("np.equal", node.emit("np.prod", new_shape), total)
    flat = node.ensure(_flat_indices(node, indices, sizes), fits, "the new shape has another size")
    quotients = node.emit(
        "np.floor_divide", node.getitem(flat, [..., None]), _strides(node, new_sizes)
    )
    return [node.emit("np.remainder", quotients, new_shape), new_shape]


def _in_order(node: Node, keys: Value, *tensors: Value) -> list[Value]:
    order = node.emit("np.argsort", keys)
    return [node.emit("np.take", x, order, axis=0) for x in tensors]


@operator("SparseReorder")
def reorder(node: Node, indices: Value, values: Value, sizes: Value) -> Sequence[Value]:
    return _in_order(node, _flat_indices(node, indices, sizes), indices, values)


@operator("SparseConcat")
def concatenate(node: Node, *inputs: Value, concat_dim: int) -> Sequence[Value]:
    count = len(inputs) // 3
    all_indices, values, shapes = (inputs[part * count :][:count] for part in range(3))
    on_axis = np.zeros(len(node.int_elements(shapes[0])), I64)
    on_axis[concat_dim] = 1
    offset, shifted = node.constant(on_axis * 0), []
    for indices, sizes in zip(all_indices, shapes, strict=True):
        shifted.append(node.emit("np.add", indices, offset))
        offset = node.emit("np.add", offset, node.emit("np.multiply", sizes, on_axis))
    sizes = node.emit("np.where", on_axis == 1, offset, shapes[0])
    indices, joined = (node.emit("np.concatenate", *parts) for parts in (shifted, values))
    return [*reorder(node, indices, joined, sizes), sizes]


@operator("SparseSlice")
def slice_(
    node: Node, indices: Value, values: Value, sizes: Value, start: Value, size: Value
) -> Sequence[Value]:
    new_sizes = node.emit(
        "np.maximum", node.emit("np.minimum", size, node.emit("np.subtract", sizes, start)), 0
    )
    shifted = node.emit("np.subtract", indices, start)
    is_inside = node.emit(
        "np.logical_and",
        node.emit("np.greater_equal", shifted, 0),
        node.emit("np.less", shifted, new_sizes),
    )
    is_kept = node.emit("np.all", is_inside, axis=1)
    return [node.getitem(shifted, [is_kept]), node.getitem(values, [is_kept]), new_sizes]


@operator("SparseFillEmptyRows")
def fill_empty_rows(
    node: Node, indices: Value, values: Value, sizes: Value, default: Value
) -> Sequence[Value]:
    row_ids = indexing.check_non_negative(node, _column(node, indices, 0))
    is_empty = node.emit(
        "np.equal", rows.lengths_from_ids(node, row_ids, node.getitem(sizes, [0])), 0
    )
    empty_rows = indexing.where(node, is_empty)
    other_axes = node.size_vector([0, node.compute_size("np.subtract", node.size(indices, 1), 1)])
    new_indices = node.emit("np.pad", empty_rows, 0, np.array([0, 0]), other_axes)
    new_values = node.emit("np.full", default, node.size_vector([node.size(empty_rows, 0)]))
    all_indices = node.emit("np.concatenate", indices, new_indices)
    all_rows = _column(node, all_indices, 0)
    places = node.emit("np.argsort", node.emit("np.argsort", all_rows))
    return [
        *_in_order(node, all_rows, all_indices, node.emit("np.concatenate", values, new_values)),
        is_empty,
        node.getitem(places, [slice(node.size(values, 0))]),
    ]


@operator("SparseTensorDenseMatMul")
def matmul(
    node: Node,
    indices: Value,
    values: Value,
    sizes: Value,
    b: Value,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Value:
    if dtype(b).kind == "c" and (adjoint_a or adjoint_b):
        raise RuleError("the adjoint of a complex matrix is not supported")
    picked = indexing.gather(
        node, node.transpose(b, [1, 0]) if adjoint_b else b, _column(node, indices, 1 - adjoint_a)
    )
    terms = node.emit("np.multiply", picked, node.getitem(values, [..., None]))
    row_count = node.int_elements(sizes, 2)[adjoint_a]
    return reduction.reduce_segments(
        node, terms, _column(node, indices, int(adjoint_a)), row_count, "SUM"
    )


@operator("SparseReduceSum")
def reduce_sum(
    node: Node, indices: Value, values: Value, sizes: Value, axes: Value, *, keep_dims: bool = False
) -> Value:
    lengths = node.int_elements(sizes)
    reduced = type_rules.normalize_axes(require_static_values(axes, "axes"), len(lengths)) or ()
    is_kept = np.array([axis not in reduced for axis in range(len(lengths))], I64)
    kept_sizes = node.size_vector(
        [size if keep else 1 for size, keep in zip(lengths, is_kept, strict=True)]
    )
    sums = indexing.scatter_nd(node, node.emit("np.multiply", indices, is_kept), values, kept_sizes)
    return sums if keep_dims else node.emit("np.squeeze", sums, axis=list(reduced))


@operator("SparseBincount")
def bincount(
    node: Node,
    indices: Value,
    values: Value,
    sizes: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    row_count, *others = node.int_elements(sizes)
    if not others:
        return node.getitem(
            count_in_rows(node, node.constant(0), 1, values, size, weights, binary_output), [0]
        )
    return count_in_rows(
        node, _column(node, indices, 0), row_count, values, size, weights, binary_output
    )


def _cross(
    node: Node, inputs: Sequence[Value], convert: Callable[[Value], Value]
) -> tuple[list[Value], Value]:
    """Every combination of one value from each input, within each row.

    The inputs are the indices, the values and the shapes of N sparse matrices, and then dense ones.
    Returns each input's part of the combinations, after `convert`, and their number in each row.
    """
    count = node.step.node.attributes["N"]
    indices, values, shapes = (inputs[part * count :][:count] for part in range(3))
    dense = inputs[3 * count :]
    row_count = node.getitem(shapes[0], [0]) if shapes else node.size(dense[0], 0)
    lengths = [rows.lengths_from_ids(node, _column(node, x, 0), row_count) for x in indices]
    lengths += (node.emit("np.full", node.size(x, 1), node.size_vector([row_count])) for x in dense)
    features = [*values, *(node.reshape(x, [-1]) for x in dense)]
    totals = functools.reduce(functools.partial(node.emit, "np.multiply"), lengths)
    row_ids, rest = rows.coordinates(node, totals)
    parts = []
    for feature, own_lengths in zip(
        features[::-1], lengths[::-1], strict=True
    ):  # The last varies fastest.
        choices = node.emit("np.take", own_lengths, row_ids)
        starts = node.emit("np.take", rows.splits_of(node, own_lengths), row_ids)
        parts.append(
            node.emit(
                "np.take",
                convert(feature),
                node.emit("np.add", starts, node.emit("np.remainder", rest, choices)),
            )
        )
        rest = node.emit("np.floor_divide", rest, choices)
    return parts[::-1], totals


def _combine_fingerprints(node: Node, a: Value, b: Value) -> Value:
    """TensorFlow's FingerprintCat64."""

    def scale(x: Value) -> Value:
        return node.emit("np.multiply", x, _MIXING_FACTOR)

    def mix(x: Value) -> Value:
        return node.emit("np.bitwise_xor", x, node.emit("np.right_shift", x, _MIXING_SHIFT))

    joined = node.emit(
        "np.bitwise_xor", node.emit("np.bitwise_xor", a, _MIXING_FACTOR), scale(mix(scale(b)))
    )
    return mix(scale(mix(scale(joined))))


def _joined_cross(node: Node, inputs: Sequence[Value], separator: Value) -> Sequence[Value]:
    parts, lengths = _cross(node, inputs, lambda x: as_string(node, x))
    joined = functools.reduce(
        lambda a, b: node.emit("nn.string_concat", node.emit("nn.string_concat", a, separator), b),
        parts,
    )
    return rows.as_sparse(node, joined, lengths)


def _hashed_cross(
    node: Node, fingerprints: Sequence[Value], lengths: Value, buckets: int
) -> Sequence[Value]:
    combined = functools.reduce(functools.partial(_combine_fingerprints, node), fingerprints)
    return rows.as_sparse(node, fingerprint_bucket(node, combined, buckets or 2**63 - 1), lengths)


@operator("SparseCross")
def cross(
    node: Node, *inputs: Value, hashed_output: bool, num_buckets: int, hash_key: int
) -> Sequence[Value]:
    if not hashed_output:
        return _joined_cross(node, inputs, node.constant("_X_", STRING))

    def fingerprint(x: Value) -> Value:
        return node.emit("nn.string_fingerprint", x) if dtype(x) == STRING else node.cast(x, _U64)

    parts, lengths = _cross(node, inputs, fingerprint)
    return _hashed_cross(
        node, [node.constant(hash_key % 2**64, _U64), *parts], lengths, num_buckets
    )


@operator("SparseCrossV2")
def cross_v2(node: Node, *inputs: Value) -> Sequence[Value]:
    return _joined_cross(node, inputs[:-1], inputs[-1])


@operator("SparseCrossHashed")
def cross_hashed(node: Node, *inputs: Value) -> Sequence[Value]:
    buckets, is_strong, salt = (node.known(x).array.tolist() for x in inputs[-3:])
    key = salt if is_strong else None
    parts, lengths = _cross(
        node, inputs[:-3], lambda x: node.emit("nn.string_fingerprint", x, key=key)
    )
    return _hashed_cross(node, parts, lengths, buckets)
