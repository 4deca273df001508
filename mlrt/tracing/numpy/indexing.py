"""`x[index]`, `x[index] = values` and `ufunc.at`. Basic indexing gives views, as in NumPy."""

from __future__ import annotations

import functools
import operator
from typing import Any

import attrs
import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import emit, flatten
from mlrt.tracing.numpy.support.casts import as_tracer, cast
from mlrt.tracing.tracer import Tracer, WeakScalar
from mlrt_ops.core import dims, dtypes, index_expr
from mlrt_ops.kernels.getitem_setitem import COMBINERS, GETITEM

_MAX_INDEX = 2**63 - 1  # Larger Python integers are clamped, to fit the int64 of a kernel.


@attrs.define
class ParsedIndex:
    """An index as the kernels take it: a static expression with holes, and traced operands.

    The operands are copies, so later writes to the index arrays do not affect a view.
    """

    parts: list[Any] = attrs.Factory(list)  # One for each item of the index tuple.
    operands: list[Any] = attrs.Factory(list)  # One for each hole in `parts`.
    is_advanced: bool = False  # Whether NumPy would certainly return a copy.
    # Whether NumPy might return a copy. A traced integer may be a NumPy scalar, which gives a view,
    # or a 0-d array, which gives a copy.
    may_copy: bool = False

    def append(self, part: Any) -> None:
        """Add one item of an index tuple. Its arrays and traced integers become operands."""
        if part is None or part is ...:
            self.parts.append(part)
        elif isinstance(part, slice):
            self.parts.append(slice(*map(self._static_or_hole, (part.start, part.stop, part.step))))
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            self.parts.append(self._static_or_hole(part))
        else:
            is_empty = isinstance(part, list | tuple | range) and not len(part)
            index = as_tracer(part, dtypes.I64 if is_empty else None)
            is_integer = isinstance(part, Tracer) and not index.ndim and index.dtype != dtypes.BOOL
            self.is_advanced |= not is_integer
            self.may_copy |= not isinstance(part, WeakScalar)
            self.parts.append(self._add_operand(index))

    def _static_or_hole(self, bound: Any) -> Any:
        """An integer or a slice bound for `parts`. A traced one becomes an operand."""
        if isinstance(bound, Tracer):
            return self._add_operand(bound)
        return None if bound is None else max(-_MAX_INDEX, min(operator.index(bound), _MAX_INDEX))

    def _add_operand(self, index: Tracer) -> str:
        self.operands.append(tracer.copy(index))
        return index_expr.HOLE

    def read(self, x: Tracer) -> Any:
        """Emit `x[index]`."""
        return emit("np.getitem", x, *self.operands, key=index_expr.format_key(self.parts))

    def is_read_result(self, x: Tracer, values: Tracer) -> bool:
        """Whether `values` is this index applied to the current contents of `x`."""
        op = values.value.op
        return (
            op is not None
            and op.definition is GETITEM
            and op.attributes == {"key": index_expr.format_key(self.parts)}
            and op.operands == tuple(operand.value for operand in (x, *self.operands))
        )

    def write(self, x: Tracer, values: Any, combine: str | None = None) -> Any:
        """The new contents of `x` after `x[index] = values`, or after combining them by a ufunc."""
        key = index_expr.format_key(self.parts)
        return emit("np.setitem", x, values, *self.operands, key=key, combine=combine)


class _TracedItem(tracer.IndexedItem):
    """`x[i]` for a traced integer `i`, where NumPy may give either a view or a copy."""

    __slots__ = ("_base", "_key")

    def __init__(self, result: Tracer, base: Tracer, key: ParsedIndex) -> None:
        super().__init__(result.value, base)
        self._base, self._key = base, key

    def note_write_back(self, x: Tracer, key: ParsedIndex) -> None:
        """Make `x` usable again if this item is being stored where it came from.

        That is the last step of `x[i] += y`, after which a view and a copy give the same result.
        """
        same_operands = [i.value for i in key.operands] == [i.value for i in self._key.operands]
        if x is not self._base or key.parts != self._key.parts or not same_operands:
            return
        self._revalidate(x)


def parse_index(index: Any) -> ParsedIndex:
    key = ParsedIndex()
    for part in index if isinstance(index, tuple) else (index,):
        key.append(part)
    return key


def _is_constant_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == dtypes.BOOL and part.ndim > 0


@dispatch.method("__getitem__")
def getitem(x: Any, index: Any) -> Any:
    key = parse_index(index)
    result = key.read(x)
    parts = index if isinstance(index, tuple) else (index,)
    if any(map(_is_constant_mask, parts)) and dims.static_size(x.dims) is not None:
        # The read above checked the mask's shape. Integer indices give the result a static size.
        expanded = (part.nonzero() if _is_constant_mask(part) else (part,) for part in parts)
        result = parse_index(sum(expanded, ())).read(x)
    is_scalar = result.ndim == 0 and ... not in key.parts
    if key.is_advanced or is_scalar:
        return tracer.copy(result)
    return _TracedItem(result, x, key) if key.may_copy else tracer.view(x, key.read, key.write)


@dispatch.method("__setitem__")
def setitem(x: Any, index: Any, values: Any) -> None:
    key = parse_index(index)
    if isinstance(values, _TracedItem):
        values.note_write_back(x, key)
    values = cast(values, x.dtype)
    is_mask = key.parts == [index_expr.HOLE] and key.operands[0].dtype == dtypes.BOOL
    if key.is_read_result(x, values):
        x.write(tracer.copy(x))  # The last step of `x[key] += y`, whose view has done the work.
    elif is_mask and key.operands[0].dims == x.dims and not values.ndim:
        x.write(np.where(key.operands[0], values, x))  # Unlike a scatter, this fuses.
    else:
        x.write(key.write(x, values))


@dispatch.attribute("flat")
def _flat(x: Any) -> Any:
    """Return `x.flat`, as a read-only view in place of NumPy's flat iterator."""
    return tracer.view(x, flatten)


def _ufunc_at(combine: str, a: Any, indices: Any, b: Any) -> None:
    if not np.can_cast(dtype := tracer.result_type(a, b), a.dtype, "same_kind"):
        raise TypeError(f"cannot combine {dtype} into {a.dtype}")
    dispatch.store(a, parse_index(indices).write(a, cast(b, a.dtype), combine))


for _name, _ufunc in COMBINERS.items():
    dispatch.ufunc(_ufunc, method="at")(functools.partial(_ufunc_at, _name))
