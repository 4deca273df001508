"""Remembers the names that kernels and called programs give to the sizes of their results.

Such a name is valid for one call only, so in the trace the size has a hidden symbol. The name is
kept beside the symbol, where `batch_function(pad=...)` finds it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from mlrt.ir.graph import Value
from mlrt.tracing.scope import current
from mlrt_ops.core import dims, types
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym
from mlrt_ops.core.types import TensorType, Type


def declare(results: Sequence[Value], declared: Sequence[Type]) -> None:
    """Remember the names that the `declared` types of a call's results give to their sizes."""
    size_names = current().trace.size_names
    for value, axis, (size,) in _symbolic_axes(results, [[type] for type in declared]):
        if name := dims.public_name(size):
            size_names.setdefault(_shape(value)[axis], set()).add(name)


def inherit(results: Sequence[Value], origins: Sequence[Sequence[Type]]) -> None:
    """Pass names on to the results of a control op.

    `origins` has, for each result, the types of the values that it can come from: one for each
    branch, for example.
    """
    size_names = current().trace.size_names
    for value, axis, sizes in _symbolic_axes(results, origins):
        for size in sizes:
            size_names.setdefault(_shape(value)[axis], set()).update(size_names.get(size, ()))


def equate(results: Sequence[Value], origins: Sequence[Sequence[Type]]) -> None:
    """Give one symbol to those new sizes of an op's results that are equal in all their origins.

    `origins` is as for `inherit`. Without this, a tokenizer's `ids` and `mask` would have different
    symbols for one length, and `ids * mask` would have a third, with no name.
    """
    sources = current().builder.sources
    symbols: dict[Hashable, Dim] = {}  # By the sizes in the origins.
    for value, axis, sizes in _symbolic_axes(results, origins):
        assert isinstance(value.type, TensorType)
        shape = list(value.type.shape)
        # A size is new if its symbol was created for this very axis of this result.
        is_new = sources.get(getattr(shape[axis], "name", None) or "") == (value, axis)
        if is_new and not any(size is UNKNOWN for size in sizes):
            shape[axis] = symbols.setdefault(sizes, shape[axis])
            value.type = TensorType(value.type.dtype, tuple(shape))


def _symbolic_axes(
    results: Sequence[Value], origins: Sequence[Sequence[Type]]
) -> Iterator[tuple[Value, int, tuple[Dim, ...]]]:
    """Yield `(result, axis, the axis's size in each origin)` for each axis of symbolic size."""
    for value, origin_types in zip(results, origins, strict=True):
        shapes = [types.shape_of(type) for type in origin_types]
        if all(len(shape) == len(_shape(value)) for shape in shapes):
            for axis, size in enumerate(_shape(value)):
                if isinstance(size, Sym):
                    yield value, axis, tuple(shape[axis] for shape in shapes)


def _shape(value: Value) -> tuple[Dim, ...]:
    return types.shape_of(value.type)
