"""Reading and writing by index. Basic indexing gives views, as it does in NumPy."""

from __future__ import annotations

import functools
import operator
from typing import Any

import attrs
import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.common import (
    along,
    array,
    axis_of,
    cast,
    count_up,
    emit,
    ensure,
    flat,
    flat_or_along,
    implements,
    integer,
    integers,
    only,
    product,
    promote,
    reshaped,
    smaller,
    stretched,
)
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dims, dtypes, index_expr
from mlrt_ops.kernels.indexing import COMBINERS

_FAR = 2**63 - 1


@attrs.define
class _Key:
    """An index, as the kernels take it. It keeps its operands as they were when it was made."""

    parts: list[Any] = attrs.Factory(list)
    operands: list[Any] = attrs.Factory(list)
    copies: bool = False
    # A traced integer may stand for a NumPy scalar, which gives a view, or a 0-d array, which not.
    ambiguous: bool = False

    def add(self, part: Any) -> None:
        if part is None or part is ...:
            self.parts.append(part)
        elif isinstance(part, slice):
            self.parts.append(slice(*map(self._bound, (part.start, part.stop, part.step))))
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            self.parts.append(self._bound(part))
        else:
            empty = isinstance(part, list | tuple | range) and not len(part)
            index = array(part, dtypes.I64 if empty else None)
            scalar = isinstance(part, Tracer) and not index.ndim and index.dtype != dtypes.BOOL
            self.copies |= not scalar
            self.ambiguous |= not isinstance(part, WeakScalar)
            self.parts.append(self._operand(index))

    def _bound(self, bound: Any) -> Any:
        if isinstance(bound, Tracer):
            return self._operand(bound)
        return None if bound is None else max(-_FAR, min(operator.index(bound), _FAR))

    def _operand(self, index: Tracer) -> str:
        self.operands.append(tracer.copy(index))
        return index_expr.HOLE

    def read(self, x: Tracer) -> Any:
        return emit("np.getitem", x, *self.operands, key=index_expr.spell(self.parts))

    def has_read(self, x: Tracer, values: Tracer) -> bool:
        """Whether `values` are what this key selects from `x` now."""
        op = values.value.op
        return (
            op is not None
            and (op.name, op.attributes) == ("np.getitem", {"key": index_expr.spell(self.parts)})
            and op.operands == tuple(each.value for each in (x, *self.operands))
        )

    def written(self, x: Tracer, values: Any, combine: str | None = None) -> Any:
        key = index_expr.spell(self.parts)
        return emit("np.setitem", x, values, *self.operands, key=key, combine=combine)


class _Picked(tracer.IndexedItem):
    """`x[i]` for a traced integer, which NumPy may or may not make a view."""

    __slots__ = ("_base", "_key")

    def __init__(self, result: Tracer, base: Tracer, key: _Key) -> None:
        super().__init__(result.value, base)
        self._base, self._key = base, key

    def rejoin(self, x: Tracer, key: _Key) -> None:
        """In the last step of `x[i] += y`, it no longer matters whether `x` saw the write."""
        same_operands = [i.value for i in key.operands] == [i.value for i in self._key.operands]
        if x is not self._base or key.parts != self._key.parts or not same_operands:
            return
        self._revalidate(x)


def _key(given: Any) -> _Key:
    key = _Key()
    for part in given if isinstance(given, tuple) else (given,):
        key.add(part)
    return key


def _is_fixed_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == dtypes.BOOL and part.ndim > 0


@dispatch.method("__getitem__")
def getitem(x: Any, given: Any) -> Any:
    key = _key(given)
    result = key.read(x)
    parts = given if isinstance(given, tuple) else (given,)
    if any(map(_is_fixed_mask, parts)) and dims.static_size(x.dims) is not None:
        # The mask has been found to fit, and its positions give the result a known size.
        spread = (p.nonzero() if _is_fixed_mask(p) else (p,) for p in parts)
        result = _key(sum(spread, ())).read(x)
    if key.copies or not (result.ndim or ... in key.parts):
        return tracer.copy(result)
    return _Picked(result, x, key) if key.ambiguous else tracer.view(x, key.read, key.written)


@dispatch.method("__setitem__")
def setitem(x: Any, given: Any, values: Any) -> None:
    key = _key(given)
    if isinstance(values, _Picked):
        values.rejoin(x, key)
    values = cast(values, x.dtype)
    masks = key.parts == [index_expr.HOLE] and key.operands[0].dtype == dtypes.BOOL
    if key.has_read(x, values):
        x.write(tracer.copy(x))  # The last step of `x[key] += y`, whose view has done the work.
    elif masks and key.operands[0].dims == x.dims and not values.ndim:
        x.write(np.where(key.operands[0], values, x))  # Which fuses.
    else:
        x.write(key.written(x, values))


@dispatch.attribute("flat")
def _flat(x: Any) -> Any:
    """Stands for NumPy's iterator, as far as reading goes."""
    return tracer.view(x, flat)


def _at(combine: str, a: Any, indices: Any, b: Any) -> None:
    if not np.can_cast(dtype := tracer.result_type(a, b), a.dtype, "same_kind"):
        raise TypeError(f"cannot combine {dtype} into {a.dtype}")
    dispatch.store(a, _key(indices).written(a, cast(b, a.dtype), combine))


for _name, _ufunc in COMBINERS.items():
    dispatch.ufunc(_ufunc, method="at")(functools.partial(_at, _name))


def _within(indices: Any, size: Any, mode: Any) -> Any:
    only("mode", mode, "raise", "wrap", "clip")
    indices = array(indices, dtypes.I64 if isinstance(indices, list) and not indices else None)
    if is_mask := indices.dtype == dtypes.BOOL or (mode != "raise" and indices.dtype.kind in "iu"):
        indices = cast(indices, dtypes.I64)
    if mode == "raise" or not is_mask:
        return indices
    return indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = flat_or_along(a, axis)
    return emit("np.take", a, _within(indices, a.shape[axis], mode), axis=axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = flat_or_along(arr, axis)
    return emit("np.take_along_axis", arr, indices, axis=axis)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, axis = flat_or_along(arr, axis)
    changed = emit("np.put_along_axis", x, indices, cast(values, x.dtype), axis=axis)
    dispatch.store(arr, reshaped(changed, arr.shape))


def _put_flat(target: Any, places: Any, values: Any, picks: Any) -> None:
    """Write `values[picks]`, with the values repeated as often as it takes."""
    x, values = flat(target), flat(cast(values, target.dtype))
    values = values if values.dims == (1,) else take(values, picks, mode="wrap")
    dispatch.store(target, reshaped(_key(places).written(x, values), target.shape))


@implements(np.put, method="put")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    places = flat(_within(ind, a.size, mode))
    _put_flat(a, places, v, count_up(places.size))


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    places = np.flatnonzero(reshaped(array(mask), [a.size]))
    _put_flat(a, places, values, places)


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    put(arr, np.flatnonzero(reshaped(array(mask), [arr.size])), vals)


@implements(method="fill")
def fill(x: Any, value: Any) -> None:
    x.write(emit("np.full", cast(value, x.dtype), shape=x.shape))


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    only("wrap", wrap, False)
    if a.ndim != 2:
        raise ValueError("only a matrix's diagonal can be filled; index the others")
    put(a, count_up(smaller(*a.shape)) * (a.shape[1] + 1), val)


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Any, ...]:
    if not a.ndim:
        raise ValueError("nonzero is not defined for 0-d arrays; use np.atleast_1d")
    return tuple(emit("np.nonzero", a))


implements(np.flatnonzero)(lambda a: nonzero(flat(a))[0])
implements(np.argwhere)(lambda a: emit("np.nonzero", a).T)
implements(np.extract)(lambda condition, arr: take(arr, np.flatnonzero(array(condition))))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError("the condition must have one dimension")
    traced = tracer.holds_tracers(condition)
    return take(a, np.flatnonzero(array(condition) if traced else condition), axis)


implements(method="compress")(lambda a, condition, axis=None: compress(condition, a, axis))


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = promote(*choices)
    index = _within(a, len(options), mode)
    index = ensure(index, (index >= 0) & (index < len(options)), "invalid entry in choice array")
    result = np.where(index == 0, options[0], options[-1])
    for number, option in enumerate(options[1:-1], 1):
        result = np.where(index == number, option, result)
    return result


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = flat_or_along(arr, axis)
    size = arr.shape[axis]
    traced = tracer.holds_tracers(
        [size, obj.start, obj.stop, obj.step] if isinstance(obj, slice) else [size, obj]
    )
    keep = np.ones(size, bool, like=arr) if traced else np.ones(size, bool)
    keep[obj] = False
    return take(arr, np.flatnonzero(keep), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = flat_or_along(arr, axis)
    size = arr.shape[axis]
    at = count_up(size)[obj] if isinstance(obj, slice) else array(obj)
    if at.ndim > 1 or not dtypes.is_integer(at.dtype):
        raise ValueError("the places must be an integer, a slice or a list of integers")
    at = cast(at, dtypes.I64)
    at = ensure(at, (at >= -size) & (at <= size), "an index is out of bounds")
    at = np.where(at < 0, at + size, at)
    values = np.array(values, arr.dtype, ndmin=arr.ndim, like=arr)
    if not at.ndim:
        values = np.moveaxis(values, 0, axis)
    count = values.shape[axis] if at.dims in ((), (1,)) else at.size
    values = stretched(values, [*arr.shape[:axis], count, *arr.shape[axis + 1 :]])
    # Each new element sorts just before the old one whose place it names.
    order = np.argsort(np.concatenate([stretched(at, [count]), count_up(size)]), stable=True)
    return along(np.concatenate([values, arr], axis), axis, order)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    only("order", order, "C", "F")
    sizes, step = integers(shape), 1 if order == "F" else -1
    rest = array(indices).astype(dtypes.I64, casting="same_kind")
    rest = ensure(rest, (rest >= 0) & (rest < product(sizes)), "an index is out of bounds")
    places = []
    for size in sizes[::step]:
        rest, place = np.divmod(rest, size)
        places.append(place)
    return tuple(places[::step])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Any:
    only("order", order, "C", "F")
    result = 0
    for index, size in list(zip(multi_index, integers(dims), strict=True))[
        :: 1 if order == "C" else -1
    ]:
        index = _within(array(index).astype(dtypes.I64, casting="same_kind"), size, mode)
        index = ensure(index, (index >= 0) & (index < size), "a coordinate is out of bounds")
        result = result * size + index
    return result


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    vectors = [nonzero(x)[0] if x.dtype == dtypes.BOOL else x for x in map(array, args)]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError("each index must have one dimension")
    return tuple(np.meshgrid(*vectors, indexing="ij", sparse=True))


implements(np.diag_indices_from)(lambda arr: (count_up(arr.shape[0]),) * arr.ndim)
implements(np.tril_indices_from)(lambda arr, k=0: _triangle(np.tril, arr, k))
implements(np.triu_indices_from)(lambda arr, k=0: _triangle(np.triu, arr, k))


def _triangle(keep: Any, arr: Any, k: Any) -> Any:
    axis_of(1, arr.ndim)
    static = not tracer.holds_tracers([*arr.shape, integer(k)])
    ones = np.ones(arr.shape, bool) if static else np.ones_like(arr, bool)
    return tuple(map(array, np.nonzero(keep(ones, k))))
