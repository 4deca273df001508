"""How a window slides over a (batch, channel, spatial...) tensor, for convolution and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.attributes import INTS, one_of
from mlrt_ops.core.dims import UNKNOWN, Dim, Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.layout_cache import PlanCache
from mlrt_ops.core.types import RuleError, Type

WINDOW = {
    "strides": INTS(None),
    "dilations": INTS(None),
    "pads": INTS(None),  # Before each axis, and then after each.
    "padding": one_of("explicit", "same_upper", "same_lower"),
}


@attrs.frozen
class Axis:
    """How the window moves along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    padding: str
    ceil_mode: bool

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: Dim) -> Dim:
        """The number of windows."""
        if self.padding != "explicit":
            slack = size - 1
        else:
            slack = size + (self.before + self.after - self.span)
        if not isinstance(slack, int) or not isinstance(size, int):
            return slack + 1 if self.stride == 1 and not self.ceil_mode else UNKNOWN
        if self.padding != "explicit":
            return slack // self.stride + 1
        count = (slack + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if count < min(size, 1):
            raise RuleError(
                f"a window of {self.span} does not fit a padded size of {slack + self.span}"
            )
        # Rounding up never adds a window that starts beyond the input.
        return count - (self.ceil_mode and (count - 1) * self.stride >= size + self.before)

    def margins(self, size: int) -> tuple[int, int]:
        """The padding that makes every window whole."""
        count = self.count(size)
        assert isinstance(count, int)
        needed = max(0, (count - 1) * self.stride + self.span - size)
        before = {"same_upper": needed // 2, "same_lower": needed - needed // 2}.get(
            self.padding, self.before
        )
        return before, max(0, needed - before)


def axes_of(
    x: Shape,
    window: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    padding: str,
    ceil_mode: bool = False,
) -> list[Axis]:
    rank = len(window)
    if rank < 1 or len(x) != rank + 2:
        raise RuleError(f"a window of {list(window)} needs {rank + 2} dimensions, got {list(x)}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise RuleError(f"needs {rank} strides, {rank} dilations and {2 * rank} pads")
    if min(*window, *strides, *dilations) < 1 or min(pads) < 0:
        raise RuleError("windows, strides and dilations must be positive, and pads not negative")
    each = zip(window, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Axis(*numbers, padding, ceil_mode) for numbers in each]


def windows(x: Array, axes: Sequence[Axis], fill: Any) -> Callable[[Array], Array]:
    """Views an array like `x`, padded with `fill`, as (batch, channel, taps..., windows...)."""
    sizes, dtype = x.shape[2:], x.dtype
    margins = [axis.margins(size) for axis, size in zip(axes, sizes, strict=True)]
    whole = (*x.shape[:2], *(size + sum(each) for size, each in zip(sizes, margins, strict=True)))
    inside: Any = (..., *(slice(at, at + n) for (at, _), n in zip(margins, sizes, strict=True)))
    dense = [dtype.itemsize * math.prod(whole[at + 1 :]) for at in range(x.ndim)]
    steps = list(zip(axes, dense[2:], strict=True))
    shape: Any = (*x.shape[:2], *(axis.taps for axis in axes), *map(Axis.count, axes, sizes))
    # A step that is never taken may be too large for NumPy.
    taps = (axis.dilation * step * (axis.taps > 1) for axis, step in steps)
    strides = (*dense[:2], *taps, *(min(axis.stride, max(whole)) * step for axis, step in steps))

    def view(x: Array) -> Array:
        if whole == x.shape:
            padded = np.ascontiguousarray(x)
        else:
            padded = np.full(whole, fill, dtype) if fill else np.zeros(whole, dtype)
            padded[inside] = x
        return (
            np.ndarray(shape, dtype, padded, 0, strides) if padded.size else np.empty(shape, dtype)
        )

    return view


@attrs.frozen
class Planner:
    """The `run` and `prepare` of a kernel whose geometry takes longer than a small input does.

    `plan(*operands, **attributes)` works out the geometry. It returns a function that computes the
    result from any operands of the same layout.
    """

    plan: Callable[..., Callable[..., Array]]

    def run(self, *operands: Array, **attributes: Any) -> Array:
        return self.plan(*operands, **attributes)(*operands)

    def prepare(self, *types: Type, **attributes: Any) -> Callable[..., Array]:
        """Like `run`, but the function keeps a plan for each layout that it has seen."""
        plans = PlanCache(functools.partial(self.plan, **attributes))
        return lambda *operands: plans.get(operands)(*operands)
