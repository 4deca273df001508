"""VJP rules of the kernels on tensor lists. A list's cotangent is a list of the same length."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import LinearRule, SparseCotangent, Term, rt, xp
from mlrt_ops.gradients.combinators import linear


def _index_constant(anchor: Term, index: int) -> Term:
    return anchor.coerce(index, dtypes.I64)


def _non_negative_index(items: Term, index: Term) -> Term:
    """Resolve a negative index against `items`, for use on a list of another length."""
    index = index.astype(dtypes.I64)
    return xp.where(index < 0, index + rt.list_length(items), index)


def _zero_item(items: Term, index: Term) -> Term:
    return rt.zeros_like(rt.list_get(items, index))


def _empty_result_partial(*_: Term, axis: int) -> None:
    """The partial for the operand that an empty list yields instead. It has no elements."""


def _new(position: int, g: Term, *_: Term, **attributes: Any) -> Term:
    return rt.list_get(g, _index_constant(g, position))


def _get(g: Term, y: Term, items: Term, index: Term) -> SparseCotangent:
    return SparseCotangent(
        lambda total: rt.list_set(total, index, rt.accumulate(rt.list_get(total, index), g))
    )


def _erase(g: Term, y: Term, items: Term, index: Term) -> Term:
    return rt.list_insert(g, _non_negative_index(items, index), _zero_item(items, index))


NEW = LinearRule(_new)
APPEND = linear(
    lambda g, *_: rt.list_erase(g, _index_constant(g, -1)),
    lambda g, *_: rt.list_get(g, _index_constant(g, -1)),
)
GET = linear(_get)
SET = linear(
    lambda g, y, items, index, item: rt.list_set(g, index, _zero_item(items, index)),
    None,
    lambda g, y, items, index, item: rt.list_get(g, index),
)
INSERT = linear(
    lambda g, y, items, index, item: rt.list_erase(g, _non_negative_index(items, index)),
    None,
    lambda g, y, items, index, item: rt.list_get(g, _non_negative_index(items, index)),
)
ERASE = linear(_erase)
SPLIT = linear(lambda g, y, x, sizes, axis: rt.list_concatenate(g, x, axis=axis))
UNSTACK = linear(lambda g, y, x: rt.list_stack(g, x))
STACK = linear(
    lambda g, y, *_, axis: rt.list_unstack(g.moveaxis(axis, 0) if axis else g),
    _empty_result_partial,
)
CONCATENATE = linear(
    lambda g, y, items, *_, axis: rt.list_split(g, rt.list_sizes(items, axis=axis), axis=axis),
    _empty_result_partial,
)
