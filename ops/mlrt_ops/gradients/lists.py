"""Gradient rules: lists."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core import dtypes
from mlrt_ops.core.gradient_rule import (
    LinearRule,
    SparseCotangent,
    Term,
    rt,
    xp,
)
from mlrt_ops.gradients.combinators import linear


def _position(x: Term, index: int) -> Term:
    return x.like(index, dtypes.I64)


def _from_start(items: Term, index: Term) -> Term:
    index = index.astype(dtypes.I64)
    return xp.where(index < 0, index + rt.list_length(items), index)


def _blank(items: Term, index: Term) -> Term:
    return rt.zeros_like(rt.list_get(items, index))


def _unused(*_: Term, axis: int) -> None:
    """For the operand that stands in for an empty list's result, and has no elements."""


def _new(at: int, g: Term, *_: Term, **given: Any) -> Term:
    return rt.list_get(g, _position(g, at))


def _get(g: Term, y: Term, items: Term, index: Term) -> SparseCotangent:
    return SparseCotangent(
        lambda total: rt.list_set(total, index, rt.accumulate(rt.list_get(total, index), g))
    )


NEW = LinearRule(_new)
APPEND = linear(
    lambda g, *_: rt.list_erase(g, _position(g, -1)), lambda g, *_: rt.list_get(g, _position(g, -1))
)
GET = linear(_get)
SET = linear(
    lambda g, y, items, index, item: rt.list_set(g, index, _blank(items, index)),
    None,
    lambda g, y, items, index, item: rt.list_get(g, index),
)
INSERT = linear(
    lambda g, y, items, index, item: rt.list_erase(g, _from_start(items, index)),
    None,
    lambda g, y, items, index, item: rt.list_get(g, _from_start(items, index)),
)
ERASE = linear(
    lambda g, y, items, index: rt.list_insert(g, _from_start(items, index), _blank(items, index))
)
SPLIT = linear(lambda g, y, x, sizes, axis: rt.list_concatenate(g, x, axis=axis))
UNSTACK = linear(lambda g, y, x: rt.list_stack(g, x))
STACK = linear(lambda g, y, *_, axis: rt.list_unstack(g.moveaxis(axis, 0) if axis else g), _unused)
CONCATENATE = linear(
    lambda g, y, items, *_, axis: rt.list_split(g, rt.list_sizes(items, axis=axis), axis=axis),
    _unused,
)
