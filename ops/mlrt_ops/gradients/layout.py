"""Gradient rules: layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import (
    NotDifferentiable,
    Term,
    VJPRule,
    along,
    xp,
)
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.array_ops import (
    indices,
    moved,
    sum_to,
)
from mlrt_ops.gradients.combinators import from_partials, linear


def moves(name: str) -> VJPRule:
    def rule(g: Term, y: Term, x: Term, /, *others: Term, **given: Any) -> Term:
        return moved(lambda places: x.emitter.emit(name, [places, *others], given), g, x)

    return from_partials(rule)


_BITS = "it reads the bits of floats as another kind of number"


def _reshaped(g: Term, y: Term, x: Term, **given: Any) -> Term:
    is_uniform = g.core.is_ranked and not g.core.rank
    return g.core.broadcast_like(x) if is_uniform else g.reshape(x.extent)


def _transposed(g: Term, y: Term, x: Term, axes: Sequence[int] | None) -> Term:
    order = axes and np.argsort([axis % len(axes) for axis in axes]).tolist()
    return xp.transpose(g, axes=order)


RESHAPE = linear(_reshaped)
TRANSPOSE = linear(_transposed)
BROADCAST = linear(lambda g, y, x, shape: sum_to(g, x, y.shape if y.is_ranked else None))
FULL = from_partials(lambda g, y, fill, shape: xp.sum(g))
ARANGE = from_partials(
    lambda g, *_: xp.sum(g), None, lambda g, y, *_: xp.sum(g * g.like(indices(g, y.shape[0])))
)


def concatenate(at: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    sizes = [part.shape[axis] if part.is_ranked else dims.UNKNOWN for part in parts[: at + 1]]
    end: Any = dims.total(sizes)
    if end is not dims.UNKNOWN:
        return g.part(axis, end - sizes[-1], end)
    end = sum(part.length(axis) for part in parts[: at + 1])
    return g.part(axis, end - parts[at].length(axis), end)


def stack(at: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    return g[along(axis, at)]


def _view(g: Term, y: Term, x: Term, dtype: dtypes.DType) -> Term:
    if dtypes.real_part(x.dtype) != dtypes.real_part(dtype):
        raise RuleError(_BITS)
    return xp.view(g, dtype=x.dtype)


WINDOWS = moves("np.sliding_window_view")
VIEW = NotDifferentiable(_BITS, unless=from_partials(_view))
