"""The parsing of serialized tf.train.Example records."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.frontends.emitter import dtype, rank, shape
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dims
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError
from mlrt_ops.kernels.example_protos import KINDS

_KIND_NAMES = {dtype: kind for kind, (_, _, dtype) in KINDS.items()}


@attrs.frozen
class _Feature:
    """The values that a vector of records has under one key."""

    key: str
    values: Value
    counts: Value  # For each record. It is -1 where the feature is absent.


def _parse(
    node: Node, records: Value, keys: Sequence[str], value_dtypes: Sequence[DType]
) -> list[_Feature]:
    serialized = node.emit("nn.example_features", records, keys=keys)
    features = []
    for index, (key, element) in enumerate(zip(keys, value_dtypes, strict=True)):
        column, options = (
            node.getitem(serialized, [..., index]),
            {"key": key, "kind": _KIND_NAMES[element]},
        )
        parts = (
            node.emit("nn.feature_values", column, part=part, **options)
            for part in ("values", "counts")
        )
        features.append(_Feature(key, *parts))
    return features


def _lengths(node: Node, feature: _Feature) -> Value:
    return node.emit("np.maximum", feature.counts, 0)


def _dense(node: Node, feature: _Feature, sizes: Any, default: Value) -> Value:
    """A row of shape `sizes` for each record. An empty `default` makes the feature required."""
    count, records = math.prod(sizes), node.size(feature.counts, 0)
    is_present = node.emit("np.equal", feature.counts, count)
    problem = f"the feature {feature.key!r} must have {count} value{'s' * (count != 1)}"
    if dims.static_size(shape(default)) == 0:
        values = node.ensure(feature.values, is_present, f"{problem} in every record")
        return node.reshape(values, [records, *sizes])
    is_valid = node.emit("np.logical_or", is_present, node.emit("np.less", feature.counts, 0))
    values = node.reshape(node.ensure(feature.values, is_valid, problem), [-1, *sizes])
    choices = node.emit("np.concatenate", node.reshape(default, [1, *sizes]), values)
    return node.emit(
        "np.take",
        choices,
        node.emit("np.multiply", node.emit("np.cumsum", is_present), is_present),
        axis=0,
    )


def _padded(node: Node, feature: _Feature, sizes: Any, fill: Value) -> Value:
    """A feature with any number of rows of shape `sizes` for each record, padded to the most."""
    count, lengths = math.prod(sizes), _lengths(node, feature)
    problem = f"the feature {feature.key!r} must have a multiple of {count} values"
    lengths = node.ensure(
        lengths, node.emit("np.equal", node.emit("np.remainder", lengths, count), 0), problem
    )
    lengths = node.emit("np.floor_divide", lengths, count)
    values, index = node.reshape(feature.values, [-1, *sizes]), rows.coordinates(node, lengths)
    return rows.scatter_cropped(
        node,
        values,
        index,
        [node.size(lengths, 0), rows.longest(node, lengths)],
        node.reshape(fill, []),
    )


def _parse_examples(
    node: Node, records: Value, keys: Sequence[str], defaults: Sequence[Value]
) -> Sequence[Value]:
    """The outputs of a parsing node, whose `keys` are the sparse ones, the dense and the ragged."""
    given = node.step.node.attributes
    sparse_types, ragged_types = given["sparse_types"], given.get("ragged_value_types", [])
    if rank(records) > 1:
        raise RuleError(f"needs one record or a vector of them, got {records.type}")
    value_dtypes = [*sparse_types, *map(dtype, defaults), *ragged_types]
    features = iter(
        _parse(node, node.reshape(records, node.sizes(records) or [1]), keys, value_dtypes)
    )
    sparse = [
        rows.as_sparse(node, x.values, _lengths(node, x))
        for x in itertools.islice(features, len(sparse_types))
    ]
    dense = [
        _padded(node, next(features), sizes[1:], default)
        if sizes[:1] == (UNKNOWN,)
        else _dense(node, next(features), sizes, default)
        for sizes, default in zip(given["dense_shapes"], defaults, strict=True)
    ]
    ragged = list(features)
    splits = [
        node.cast(rows.splits_of(node, _lengths(node, x)), element)
        for x, element in zip(ragged, given.get("ragged_split_types", []), strict=True)
    ]
    if not rank(records):  # A single record gives results with no batch axis.
        rest = slice(1, None)
        sparse = [
            [node.getitem(indices, [..., rest]), x, node.getitem(sizes, [rest])]
            for indices, x, sizes in sparse
        ]
        dense = [node.getitem(x, [0]) for x in dense]
    return [
        *itertools.chain(*zip(*sparse, strict=True)),
        *dense,
        *(x.values for x in ragged),
        *splits,
    ]


def _keys(node: Node, tensors: Sequence[Value]) -> list[str]:
    return [key for x in tensors for key in node.known(x).array.flat]


@operator("ParseExampleV2")
def parse_example_v2(node: Node, records: Value, names: Value, *others: Value) -> Sequence[Value]:
    return _parse_examples(node, records, _keys(node, others[:3]), others[3:])


@operator("ParseExample")
def parse_example(
    node: Node, records: Value, names: Value, *others: Value, Nsparse: int, Ndense: int
) -> Sequence[Value]:
    count = Nsparse + Ndense
    return _parse_examples(
        node, node.with_rank(records, 1), _keys(node, others[:count]), others[count:]
    )


@operator("ParseSingleExample")
def parse_single_example(
    node: Node,
    record: Value,
    *defaults: Value,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
) -> Sequence[Value]:
    return _parse_examples(node, node.with_rank(record, 0), [*sparse_keys, *dense_keys], defaults)
