"""Hash tables. Their contents are fixed at import, so signatures can only read them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from mlrt.frontends.lowerings import tables
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.variables import shared_resource
from mlrt.frontends.saved_model.registry import operator
from mlrt.frontends.saved_model.values import Output, Resource, Table
from mlrt.ir.graph import Value
from mlrt_ops.core import byte_strings
from mlrt_ops.core.dtypes import I64, STRING, Array, DType
from mlrt_ops.core.types import RuleError

_WHOLE_LINE, _LINE_NUMBER = -2, -1  # The columns of a vocabulary file that are not fields.


@operator("HashTableV2", "HashTable", "AnonymousHashTable", handles=True)
@operator("MutableHashTableV2", "MutableHashTableOfTensorsV2", handles=True)
def hash_table(node: Node, *, key_dtype: DType, value_dtype: DType) -> Resource:
    return shared_resource(node, lambda name: Table(name, key_dtype, value_dtype))


@operator("MutableDenseHashTableV2", handles=True)
def dense_hash_table(
    node: Node, empty_key: Output, deleted_key: Output, *, key_dtype: DType, value_dtype: DType
) -> Resource:
    absent_keys = node.known(empty_key), node.known(deleted_key)
    return shared_resource(
        node, lambda name: Table(name, key_dtype, value_dtype, absent_keys=absent_keys)
    )


def _table_of(handle: Output) -> Table:
    if not isinstance(handle, Table):
        raise RuleError("its first input must be a table")
    return handle


def _fill(node: Node, handle: Output, read: Callable[[], tuple[Array, Array]]) -> None:
    """Give a table the keys and values that `read` returns. For a repeated key, the last counts."""
    if not node.scope.is_initializer:
        raise RuleError("a table can be filled only by the model's initialiser")
    table = _table_of(handle)

    @functools.cache
    def entries() -> tuple[Array, Array]:
        keys, values = read()
        if table.absent_keys:  # Such a table saves its slots, with a scalar as a row of one.
            keys, values = (
                keys.reshape(len(values)),
                values[:, 0] if values.shape[1:] == (1,) else values,
            )
        values = values.reshape(keys.size, *values.shape[keys.ndim :])
        positions = {key: position for position, key in enumerate(keys.ravel().tolist())}
        for absent in table.absent_keys:
            positions.pop(absent.array.item(), None)
        kept = np.fromiter(positions.values(), I64)
        return keys.ravel()[kept], values[kept]

    table.entries, table.failure = entries, None


@operator("LookupTableImportV2", "LookupTableImport", handles=True, effects=True)
@operator("InitializeTableV2", "InitializeTable", handles=True, effects=True)
def import_entries(node: Node, handle: Output, keys: Output, values: Output) -> None:
    stored_keys, stored_values = node.known(keys), node.known(values)
    _fill(node, handle, lambda: (stored_keys.array, stored_values.array))


@operator(
    "InitializeTableFromTextFileV2", "InitializeTableFromTextFile", handles=True, effects=True
)
def import_text_file(
    node: Node,
    handle: Output,
    filename: Output,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: str = "\t",
    offset: int = 0,
) -> None:
    """Fill a table from a vocabulary file, which must be one of the model's assets."""
    path, folder = node.known(filename).array.item(), node.context.folder
    if path not in node.context.assets.values():
        raise RuleError(f"{path!r} is not an asset of the model, and mlrt reads no other file")
    table = _table_of(handle)

    def read() -> tuple[Array, Array]:
        # TensorFlow drops every carriage return, and keeps a byte order mark as part of a key.
        text = byte_strings.from_bytes(folder.read_asset(path)).replace("\r", "")
        lines = text.removesuffix("\n").split("\n") if text else []
        if len(lines) < vocab_size:
            raise folder.error(path, f"it is truncated: it has {len(lines)} of {vocab_size} lines")
        lines = lines[:vocab_size] if vocab_size >= 0 else lines

        def column(index: int, element: DType) -> Array:
            if index == _LINE_NUMBER:
                return np.arange(offset, offset + len(lines), dtype=element)
            items = lines if index == _WHOLE_LINE else [x.split(delimiter)[index] for x in lines]
            return np.array(items, STRING).astype(element)

        try:
            return column(key_index, table.key_dtype), column(value_index, table.value_dtype)
        except (ValueError, IndexError, OverflowError) as error:
            raise folder.error(path, f"a line does not fit the table: {error}") from None

    _fill(node, handle, read)


def _entries(handle: Output) -> tuple[Array, Array]:
    table = _table_of(handle)
    if table.failure is not None:
        raise RuleError(f"the table {table.name!r} cannot be filled: {table.failure.reason}")
    if table.entries is None:
        raise RuleError(f"the model's initialiser does not fill the table {table.name!r}")
    return table.entries()


@operator("LookupTableFindV2", "LookupTableFind", handles=True)
def find(node: Node, handle: Output, queries: Output, default: Output) -> Value:
    return tables.find(node, *_entries(handle), node.tensor(queries), node.tensor(default))


@operator("LookupTableSizeV2", "LookupTableSize", handles=True)
def size(node: Node, handle: Output) -> Value:
    return node.constant(len(_entries(handle)[0]), I64)


@operator("LookupTableExportV2", handles=True)
def export_entries(node: Node, handle: Output) -> Sequence[Value]:
    return list(map(node.constant, _entries(handle)))
