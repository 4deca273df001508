"""VJP rules of the kernels that reshape, view, broadcast, join and fill arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import NotDifferentiable, Term, axis_index, xp
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.combinators import from_partials, linear
from mlrt_ops.gradients.term_helpers import arange, gather_vjp, sum_to

_REINTERPRETS_BITS = "it reads the bits of floats as another kind of number"


def _reshape(g: Term, y: Term, x: Term, **attributes: Any) -> Term:
    return g.unbroadcast.broadcast_like(x) if g.is_uniform else g.reshape(x.shape_attribute())


def _transpose(g: Term, y: Term, x: Term, axes: Sequence[int] | None) -> Term:
    inverse = np.argsort([axis % len(axes) for axis in axes]).tolist() if axes else axes
    return xp.transpose(g, axes=inverse)


def concatenate(position: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    """Slice out the operand's range of `g`, with bounds computed at run time only if necessary."""
    so_far = parts[: position + 1]
    sizes = [part.shape[axis] if part.is_ranked else dims.UNKNOWN for part in so_far]
    end: Any = dims.total(sizes)
    if end is not dims.UNKNOWN:
        return g.slice_axis(axis, end - sizes[-1], end)
    end = sum(part.length(axis) for part in so_far)
    return g.slice_axis(axis, end - parts[position].length(axis), end)


def stack(position: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    return g[axis_index(axis, position)]


def _view(g: Term, y: Term, x: Term, dtype: dtypes.DType) -> Term:
    """The partial of `np.view`, which exists only between complex numbers and their parts."""
    if dtypes.real_part(x.dtype) != dtypes.real_part(dtype):
        raise RuleError(_REINTERPRETS_BITS)
    return xp.view(g, dtype=x.dtype)


def _sliding_windows(g: Term, y: Term, x: Term, /, **attributes: Any) -> Term:
    return gather_vjp(lambda indices: xp.sliding_window_view(indices, **attributes), g, x)


RESHAPE = linear(_reshape)
TRANSPOSE = linear(_transpose)
BROADCAST = linear(lambda g, y, x, shape: sum_to(g, x, y.shape if y.is_ranked else None))
FULL = from_partials(lambda g, y, fill, shape: xp.sum(g))
# The operands are the start, the stop and the step.
ARANGE = from_partials(
    lambda g, *_: xp.sum(g), None, lambda g, y, *_: xp.sum(g * g.coerce(arange(g, y.shape[0])))
)
WINDOWS = from_partials(_sliding_windows)
VIEW = NotDifferentiable(_REINTERPRETS_BITS, unless=from_partials(_view))
