"""NumPy's index expressions as text, such as `"1:, ?, None"`, and the shapes that they select.

Each `?` stands for an operand: a bound of a slice, or by itself an index array or a mask.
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
from mlrt_ops.core.types import RuleError, TensorType

HOLE = "?"
PAST_THE_END = 2**62  # Exporters write "to the end" as a number past this, which no size reaches.
_WORDS = {"None": None, "...": ..., HOLE: HOLE}
_INTEGER = re.compile(r"-?[0-9]{1,19}")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Any, ...]:
    """The key as Python has it, with HOLE for each operand."""

    def number(word: str) -> int | str:
        if word != HOLE and not _INTEGER.fullmatch(word):
            raise RuleError(f'key {text[:80]!r} is not an index, such as "1:, ?, None, ..."')
        return word if word == HOLE else int(word)

    def item(word: str) -> Any:
        if 1 <= word.count(":") <= 2:
            return slice(
                *(number(part.strip()) if part.strip() else None for part in word.split(":"))
            )
        return _WORDS[word] if word in _WORDS else number(word)

    return tuple(item(word.strip()) for word in text.split(",")) if text.strip() else ()


def spell(key: Sequence[Any]) -> str:
    def item(part: Any) -> str:
        if not isinstance(part, slice):
            return "..." if part is ... else str(part)
        bounds = _bounds(part)[: 2 if part.step is None else 3]
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    return ", ".join(map(item, key))


def _bounds(part: slice) -> tuple[Any, Any, Any]:
    return part.start, part.stop, part.step


def holes(key: Sequence[Any]) -> int:
    return sum(_bounds(p).count(HOLE) if isinstance(p, slice) else p == HOLE for p in key)


def positions(index: Array) -> Array:
    """An index array that NumPy reads rightly: it wraps uint64, and refuses ml_dtypes' types."""
    if index.dtype.kind in "ib":
        return index
    if not dtypes.is_integer(index.dtype):
        raise RuleError(f"indices must be integers, got {type_rules.listed([index.dtype])}")
    if index.dtype == np.uint64 and index.size and index.max() >= 2**63:
        raise IndexError(f"index {index.max()} is out of bounds")
    return index.astype(np.intp)


@functools.lru_cache(maxsize=4096)
def filler(text: str) -> Callable[[Sequence[Array]], tuple[Any, ...]]:
    """A function from the operands to the key. It ends in `...`, so that arrays come out."""
    key = parse(text)
    key = key if ... in key else (*key, ...)
    open_parts = [(at, part) for at, part in enumerate(key) if holes([part])]

    def fill(operands: Sequence[Array]) -> tuple[Any, ...]:
        filled, rest = list(key), iter(operands)
        for at, part in open_parts:
            if isinstance(part, slice):
                filled[at] = slice(*[int(next(rest)) if b == HOLE else b for b in _bounds(part)])
            else:
                index = positions(next(rest))
                # As a Python integer it selects a view, where an array would copy.
                filled[at] = (
                    index if index.ndim or index.dtype.kind == "b" else operator.index(index)
                )
        return tuple(filled)

    return fill


def _scalar(operand: TensorType) -> Dim:
    if operand.rank or not dtypes.is_integer(operand.dtype):
        raise RuleError(f"the bounds of a slice must be integers, got {operand}")
    return UNKNOWN if operand.values is None else operand.values[0]


def sliced(size: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Dim:
    """The length of a Python slice."""
    if step == 0:
        raise RuleError("a step cannot be 0")
    if not any(isinstance(number, Sym) for number in (size, start, stop, step)):
        return len(range(size)[start:stop:step])  # type: ignore[arg-type, index]
    if step == -1 and start in (None, -1) and stop is None:
        return size
    if step in (None, 1) and start in (None, 0):
        if stop is None or dims.same(stop, size):
            return size
        if dims.nonnegative(stop) and dims.nonnegative(size - stop):
            return stop
        for loose, limit in ((size, stop), (stop, size)):
            if isinstance(loose, Sym) and dims.nonnegative(loose) and isinstance(limit, int):
                return dims.at_most(loose, limit) if limit > 0 else UNKNOWN
    if step in (None, 1):
        # Where the bounds are provably inside the axis and in order, nothing is clamped.
        low, high = _offset(size, start, 0), _offset(size, stop, size)
        if all(map(dims.nonnegative, (low, high - low, size - high))):
            return high - low
    return UNKNOWN


def is_whole_slice(size: Dim, start: Any, stop: Any, step: Any) -> bool:
    """Whether `start:stop:step` certainly selects all of an axis of `size`, in order."""
    to_end = (
        stop is None or (isinstance(stop, int) and stop > PAST_THE_END) or dims.same(stop, size)
    )
    return start in (0, None) and step in (1, None) and to_end


def _offset(size: Dim, bound: Dim | None, default: Dim) -> Dim:
    if bound is None:
        return default
    if isinstance(bound, int) and bound < 0:
        return size + bound
    return bound if dims.nonnegative(bound) else UNKNOWN


def _typed(key: Sequence[Any], operands: Iterator[TensorType]) -> Iterator[Any]:
    for part in key:
        if isinstance(part, slice):
            yield slice(*[_scalar(next(operands)) if b == HOLE else b for b in _bounds(part)])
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


def selected(x: Shape, text: str, operands: Sequence[TensorType]) -> Shape:
    """The shape of `x[key]`."""
    key = list(_typed(parse(text), iter(operands)))
    spare = len(x) - sum(map(_axes_used, key))
    if spare < 0:
        raise RuleError(f"too many indices for shape {list(x)}: {len(x) - spare} were given")
    if key.count(...) > 1:
        raise RuleError("an index can have only one '...'")
    kept: list[Dim] = []
    arrays: list[Shape] = []
    places: list[int] = []  # Of the index arrays and integers, in the key.
    axis = first = 0
    for place, part in enumerate(key):
        used = spare if part is ... else _axes_used(part)
        sizes, axis = x[axis : axis + used], axis + used
        if part is None or part is ...:
            kept += sizes if part is ... else [1]
        elif isinstance(part, slice):
            kept.append(sliced(sizes[0], *_bounds(part)))
        else:
            first = first if places else len(kept)
            places.append(place)
            arrays.append(_picked(part, sizes))
    kept += x[axis:]
    if not arrays:
        return tuple(kept)
    # Index arrays that stand apart put their dimensions first.
    at = first if places[-1] - places[0] < len(places) else 0
    return (*kept[:at], *type_rules.broadcast(*arrays), *kept[at:])


def _picked(index: int | TensorType, sizes: Shape) -> Shape:
    if isinstance(index, int):
        if isinstance(sizes[0], int) and not -sizes[0] <= index < sizes[0]:
            raise RuleError(f"index {index} is out of bounds for an axis of size {sizes[0]}")
        return ()
    if index.dtype != dtypes.BOOL:
        return index.shape
    if any(map(dims.differ, index.shape, sizes)):
        raise RuleError(f"a mask of shape {list(index.shape)} does not fit axes {list(sizes)}")
    return (UNKNOWN,)
