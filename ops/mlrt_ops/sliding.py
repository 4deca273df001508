"""How a window slides over a (batch, channel, spatial...) tensor, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.attributes import INTS, one_of
from mlrt_ops.dims import UNKNOWN, Dim, Shape
from mlrt_ops.dtypes import Array
from mlrt_ops.types import RuleError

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


def windows(x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """A view of shape (batch, channel, taps..., windows...) over `x` padded with `fill`."""
    sizes = x.shape[2:]
    margins = [axis.margins(size) for axis, size in zip(axes, sizes, strict=True)]
    if any(map(any, margins)):
        whole = [size + sum(margin) for size, margin in zip(sizes, margins, strict=True)]
        padded = np.full((*x.shape[:2], *whole), fill, x.dtype)
        inside: Any = (slice(at, at + size) for (at, _), size in zip(margins, sizes, strict=True))
        padded[(..., *inside)] = x
        x = padded
    steps = list(zip(axes, x.strides[2:], strict=True))
    shape: Any = (*x.shape[:2], *(axis.taps for axis in axes), *map(Axis.count, axes, sizes))
    strides = (
        *x.strides[:2],
        *(a.dilation * s for a, s in steps),
        *(a.stride * s for a, s in steps),
    )
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)
