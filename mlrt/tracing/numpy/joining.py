"""Functions that join, split, repeat and pad."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.common import (
    along,
    array,
    axes_of,
    axis_of,
    cast,
    emit,
    ensure,
    flat,
    flat_or_along,
    implements,
    integer,
    integers,
    larger,
    only,
    reshaped,
    smaller,
    stretched,
)
from mlrt_ops.core import dtypes


def _parts(arrays: Any, dtype: Any, casting: Any) -> list[Any]:
    parts = list(map(array, arrays))
    if not parts:
        raise ValueError("at least one array is needed")
    wanted = tracer.result_type(*parts) if dtype is None else dtype
    return (
        parts
        if dtype is None and casting == "same_kind"
        else [x.astype(wanted, casting=casting) for x in parts]
    )


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = _parts(arrays, dtype, casting)
    if axis is None:
        parts, axis = list(map(flat, parts)), 0
    return emit("np.concatenate", *parts, axis=operator.index(axis))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return emit("np.stack", *_parts(arrays, dtype, casting), axis=operator.index(axis))


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([np.atleast_2d(array(x)) for x in tup], 0, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_1d(array(x)) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


implements(np.dstack)(lambda tup: concatenate([np.atleast_3d(array(x)) for x in tup], 2))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else flat(x)[:, None] for x in map(array, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def leaves(item: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(item, tuple):
            raise TypeError("only lists can be used to arrange blocks")
        if not isinstance(item, list):
            return [(item, depth)]
        return [leaf for part in item for leaf in leaves(part, depth + 1)]

    found = leaves(arrays, 0)
    if len(depths := {depth for _, depth in found}) != 1:
        raise ValueError("the lists must be nested equally deep")
    rank = max(*depths, *(array(leaf).ndim for leaf, _ in found))

    def joined(item: Any, depth: int) -> Any:
        if depth:
            return concatenate([joined(part, depth - 1) for part in item], -depth)
        return array(item)[(None,) * (rank - array(item).ndim)]

    return joined(arrays, *depths)


def _split(ary: Any, cuts: Any, axis: int, evenly: bool) -> list[Any]:
    ary = array(ary)
    axis = axis_of(axis, ary.ndim)
    size = ary.shape[axis]
    if isinstance(cuts, list | tuple) or np.ndim(cuts):
        edges = [0, *integers(cuts), None]
    elif (count := operator.index(cuts)) < 1:
        raise ValueError("the number of sections must be positive")
    else:
        each = size // count
        extra = size - each * count
        each = (
            integer(ensure(each, extra == 0, "the array does not split evenly")) if evenly else each
        )
        edges = [i * each + (0 if evenly else smaller(i, extra)) for i in range(count + 1)]
    return [along(ary, axis, slice(*pair)) for pair in itertools.pairwise(edges)]


@implements(np.split, shares=True)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return _split(ary, indices_or_sections, axis, evenly=True)


@implements(np.array_split, shares=True)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return _split(ary, indices_or_sections, axis, evenly=False)


def _split_along(function: Any, axis: int) -> None:
    @implements(function, shares=True)
    def split_along(ary: Any, indices_or_sections: Any) -> list[Any]:
        return split(ary, indices_or_sections, 0 if (axis, ary.ndim) == (1, 1) else axis)


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    _split_along(_function, _axis)
implements(np.unstack, shares=True)(lambda x, /, *, axis=0: tuple(np.moveaxis(x, axis, 0)))
implements(np.tile)(lambda A, reps: emit("np.tile", A, reps=integers(reps)))


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = flat_or_along(a, axis)
    counts = array(repeats)
    counts = cast(counts, dtypes.I64) if counts.dtype == dtypes.BOOL else counts
    result = emit("np.repeat", a, counts, axis=axis)
    if (
        isinstance(repeats, np.ndarray | list)
        and np.size(repeats) > 1
        and not tracer.holds_tracers(repeats)
    ):
        return reshaped(result, [*a.shape[:axis], int(np.sum(repeats)), *a.shape[axis + 1 :]])
    return result


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshaped(roll(flat(a), sum(integers(shift)), 0), a.shape)
    shifts, axes, shape = integers(shift), integers(axis), a.shape
    shifts, axes = (x * max(len(shifts), len(axes)) if len(x) == 1 else x for x in (shifts, axes))
    for steps, each in zip(shifts, axes, strict=True):
        each = axis_of(each, a.ndim)
        cut = -steps % larger(shape[each], 1)
        a = concatenate([along(a, each, slice(cut, None)), along(a, each, slice(cut))], each)
    return reshaped(a, shape)


def _pairs(given: Any, rank: int) -> list[Any]:
    """A value before and after each axis, from any of np.pad's ways to write them."""

    def several(item: Any) -> bool:
        return isinstance(item, list | tuple) or bool(np.ndim(item))

    rows = list(given) if several(given) else [given]
    rows = [list(row) for row in rows] if several(rows[0]) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"needs one pair, or one for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}


@implements(np.pad)
def pad(
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str = "even",
) -> Any:
    x = array
    only("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap", "empty", *_STATISTICS)
    only("reflect_type", reflect_type, "even")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"mode {mode!r} takes no constant_values")
    if isinstance(pad_width, dict):
        given = dict(zip(axes_of(list(pad_width), x.ndim), pad_width.values(), strict=True))
        pad_width = [_pairs(given.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    if not x.ndim:
        return x
    widths = [integers(pair) for pair in _pairs(pad_width, x.ndim)]
    blank = "" if x.dtype == dtypes.STRING else 0
    fills = _pairs(blank if constant_values is None else constant_values, x.ndim)
    if mode in _STATISTICS or any(fill is not fills[0][0] for pair in fills for fill in pair):
        for axis in range(x.ndim):
            sides = [_statistic(x, mode, axis)] * 2 if mode in _STATISTICS else fills[axis]
            extend = functools.partial(_margin, x, axis)
            before, after = map(extend, sides, widths[axis])
            x = concatenate([before, x, after], axis)
        return x
    before, after = zip(*widths, strict=True)
    mode = "constant" if mode == "empty" else mode
    return emit("np.pad", x, cast(fills[0][0], x.dtype), before=before, after=after, mode=mode)


def _statistic(x: Any, mode: str, axis: int) -> Any:
    value = _STATISTICS[mode](x, axis, keepdims=True)
    return np.round(value) if dtypes.is_integer(x.dtype) else value


def _margin(x: Any, axis: int, value: Any, width: Any) -> Any:
    return stretched(cast(value, x.dtype), [*x.shape[:axis], width, *x.shape[axis + 1 :]])


@implements(np.trim_zeros, shares=True)
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    only("trim", trim.lower(), "fb", "bf", "f", "b")
    if filt.ndim != 1:
        raise ValueError("only one dimension can be trimmed")
    places = np.flatnonzero(filt)
    start = np.min(places, initial=filt.size) if "f" in trim.lower() else None
    stop = np.max(places, initial=-1) + 1 if "b" in trim.lower() else None
    return filt[start:stop]
