"""NumPy's index expressions as text, such as `"1:, ?, None"`, and the shapes that they select.

Each `?` is a hole that an operand fills: a bound of a slice or, by itself, an index array or a
mask. A parsed expression is called a key, as in `x[key]`.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape, Sym
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.slice_bounds import positions_of
from mlrt_ops.core.types import RuleError, TensorType

HOLE = "?"
PAST_THE_END = 2**62  # Exporters write "to the end" as a number past this, which no size reaches.
_TOKENS = {"None": None, "...": ..., HOLE: HOLE}
_INTEGER = re.compile(r"-?[0-9]{1,19}")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Any, ...]:
    """The key as a tuple of Python indices, with HOLE for each operand."""

    def parse_integer(token: str) -> int | str:
        if token != HOLE and not _INTEGER.fullmatch(token):
            raise RuleError(f'key {text[:80]!r} is not an index, such as "1:, ?, None, ..."')
        return token if token == HOLE else int(token)

    def parse_part(token: str) -> Any:
        if 1 <= token.count(":") <= 2:
            return slice(
                *(
                    parse_integer(part.strip()) if part.strip() else None
                    for part in token.split(":")
                )
            )
        return _TOKENS[token] if token in _TOKENS else parse_integer(token)

    return tuple(parse_part(token.strip()) for token in text.split(",")) if text.strip() else ()


def format_key(key: Sequence[Any]) -> str:
    """The text of `key`: the inverse of `parse`."""

    def format_part(part: Any) -> str:
        if not isinstance(part, slice):
            return "..." if part is ... else str(part)
        bounds = _bounds(part)[: 2 if part.step is None else 3]
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    return ", ".join(map(format_part, key))


def _bounds(part: slice) -> tuple[Any, Any, Any]:
    return part.start, part.stop, part.step


def count_holes(key: Sequence[Any]) -> int:
    return sum(_bounds(p).count(HOLE) if isinstance(p, slice) else p == HOLE for p in key)


def as_index_array(index: Array) -> Array:
    """`index` in a dtype that NumPy indexes with correctly.

    NumPy would wrap large uint64 values around, and refuses the integers of ml_dtypes.
    """
    if index.dtype.kind in "ib":
        return index
    if not dtypes.is_integer(index.dtype):
        raise RuleError(f"indices must be integers, got {type_rules.format_dtypes([index.dtype])}")
    if index.dtype == np.uint64 and index.size and index.max() >= 2**63:
        raise IndexError(f"index {index.max()} is out of bounds")
    return index.astype(np.intp)


@functools.lru_cache(maxsize=4096)
def key_builder(text: str) -> Callable[[Sequence[Array]], tuple[Any, ...]]:
    """A function that fills the key's holes with operands.

    The filled key always includes `...`, so that indexing returns an array and never a scalar.
    """
    key = parse(text)
    key = key if ... in key else (*key, ...)
    parts_with_holes = [
        (position, part) for position, part in enumerate(key) if count_holes([part])
    ]

    def fill(operands: Sequence[Array]) -> tuple[Any, ...]:
        filled, remaining = list(key), iter(operands)
        for position, part in parts_with_holes:
            if isinstance(part, slice):
                filled[position] = slice(
                    *[int(next(remaining)) if b == HOLE else b for b in _bounds(part)]
                )
            else:
                index = as_index_array(next(remaining))
                # A Python integer selects a view, where a 0-d array would copy.
                filled[position] = (
                    index if index.ndim or index.dtype.kind == "b" else operator.index(index)
                )
        return tuple(filled)

    return fill


def _slice_bound(operand: TensorType) -> Dim:
    if operand.rank or not dtypes.is_integer(operand.dtype):
        raise RuleError(f"the bounds of a slice must be integers, got {operand}")
    return UNKNOWN if operand.values is None else operand.values[0]


def slice_length(size: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Dim:
    """The length of a Python slice of an axis of `size`, or UNKNOWN."""
    if step == 0:
        raise RuleError("a step cannot be 0")
    if not any(isinstance(number, Sym) for number in (size, start, stop, step)):
        return positions_of(size, slice(start, stop, step)).length  # type: ignore[arg-type]
    if step == -1 and start in (None, -1) and stop is None:
        return size
    if step in (None, 1) and start in (None, 0):
        if stop is None or dims.same(stop, size):
            return size
        if dims.is_nonnegative(stop) and dims.is_nonnegative(size - stop):
            return stop
        if (length := clamped_length(size, stop)) is not None:
            return length
    if step in (None, 1):
        # Where the bounds are provably inside the axis and in order, nothing is clamped.
        low, high = _offset(size, start, 0), _offset(size, stop, size)
        if all(map(dims.is_nonnegative, (low, high - low, size - high))):
            return high - low
    return UNKNOWN


def clamped_length(size: Dim, stop: Dim) -> Dim | None:
    """The length of `[:stop]` if one of `size` and `stop` is symbolic and one is not, else None."""
    for symbolic, limit in ((size, stop), (stop, size)):
        if isinstance(symbolic, Sym) and dims.is_nonnegative(symbolic) and isinstance(limit, int):
            return dims.at_most(symbolic, limit) if limit > 0 else UNKNOWN
    return None


def is_whole_slice(size: Dim, start: Any, stop: Any, step: Any) -> bool:
    """Whether `start:stop:step` certainly selects all of an axis of `size`, in order."""
    to_end = (
        stop is None or (isinstance(stop, int) and stop > PAST_THE_END) or dims.same(stop, size)
    )
    return start in (0, None) and step in (1, None) and to_end


def constant_index(index: TensorType, size: Dim) -> int | tuple[int, ...] | None:
    """The known value of a scalar index into an axis of `size`, or the elements of an array.

    `size - 1` counts as -1. Returns None if an element is known only at run time.
    """
    values = [
        -1 if isinstance(x, Sym) and dims.same(x, size - 1) else x for x in index.values or ()
    ]
    known = tuple(value for value in values if isinstance(value, int) and abs(value) < PAST_THE_END)
    if not known or len(known) < len(values):
        return None
    return known if index.rank else known[0]


def _offset(size: Dim, bound: Dim | None, default: Dim) -> Dim:
    """A slice's bound counted from the start of the axis, before clamping."""
    if bound is None:
        return default
    if isinstance(bound, int) and bound < 0:
        return size + bound
    return bound if dims.is_nonnegative(bound) else UNKNOWN


def _with_operand_types(key: Sequence[Any], operands: Iterator[TensorType]) -> Iterator[Any]:
    """The key, with each hole replaced by its operand's type, or by its value in a slice."""
    for part in key:
        if isinstance(part, slice):
            yield slice(*[_slice_bound(next(operands)) if b == HOLE else b for b in _bounds(part)])
        elif part != HOLE:
            yield part
        elif (index := next(operands)).dtype == dtypes.BOOL or dtypes.is_integer(index.dtype):
            yield index
        else:
            raise RuleError(f"indices must be integers or booleans, got {index}")


def _axes_used(part: Any) -> int:
    if isinstance(part, TensorType) and part.dtype == dtypes.BOOL:
        return part.rank
    return 0 if part is None or part is ... else 1


def selection_shape(x: Shape, text: str, operands: Sequence[TensorType]) -> Shape:
    """The shape of `x[key]`."""
    key = list(_with_operand_types(parse(text), iter(operands)))
    ellipsis_rank = len(x) - sum(map(_axes_used, key))
    if ellipsis_rank < 0:
        raise RuleError(
            f"too many indices for shape {list(x)}: {len(x) - ellipsis_rank} were given"
        )
    if key.count(...) > 1:
        raise RuleError("an index can have only one '...'")
    basic_dims: list[Dim] = []
    index_shapes: list[Shape] = []
    index_positions: list[int] = []  # Where the index arrays and integers are in the key.
    axis = first_index_axis = 0
    for position, part in enumerate(key):
        used = ellipsis_rank if part is ... else _axes_used(part)
        sizes, axis = x[axis : axis + used], axis + used
        if part is None or part is ...:
            basic_dims += sizes if part is ... else [1]
        elif isinstance(part, slice):
            basic_dims.append(slice_length(sizes[0], *_bounds(part)))
        else:
            first_index_axis = first_index_axis if index_positions else len(basic_dims)
            index_positions.append(position)
            index_shapes.append(_index_shape(part, sizes))
    basic_dims += x[axis:]
    if not index_shapes:
        return tuple(basic_dims)
    # As in NumPy, the index arrays' dimensions come first unless the arrays are adjacent.
    insert_axis = (
        first_index_axis if index_positions[-1] - index_positions[0] < len(index_positions) else 0
    )
    return (
        *basic_dims[:insert_axis],
        *type_rules.broadcast(*index_shapes),
        *basic_dims[insert_axis:],
    )


def _index_shape(index: int | TensorType, sizes: Shape) -> Shape:
    """The shape that one integer, index array or mask selects from axes of these `sizes`."""
    if isinstance(index, int):
        if isinstance(sizes[0], int) and not -sizes[0] <= index < sizes[0]:
            raise RuleError(f"index {index} is out of bounds for an axis of size {sizes[0]}")
        return ()
    if index.dtype != dtypes.BOOL:
        return index.shape
    if any(map(dims.differ, index.shape, sizes)):
        raise RuleError(f"a mask of shape {list(index.shape)} does not fit axes {list(sizes)}")
    return (UNKNOWN,)
