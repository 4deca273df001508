"""Kernels that slide a window over (batch, channel, spatial...) tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops import dims, dtypes, rules
from mlrt_ops.attributes import BOOL, INTS, Attributes, at_least, one_of
from mlrt_ops.dims import UNKNOWN, Dim, Shape
from mlrt_ops.dtypes import Array, DType
from mlrt_ops.kernel import Tuned, define, example, tensor_rule
from mlrt_ops.kernels.linalg import TunedMatmul, matmul
from mlrt_ops.team import Team
from mlrt_ops.types import RuleError, TensorType
from mlrt_ops.work import Work, traffic

_WINDOW = {
    "strides": INTS(None),
    "dilations": INTS(None),
    "pads": INTS(None),
    "padding": one_of("explicit", "same_upper", "same_lower"),
}
_POOL = {"window": INTS, **_WINDOW, "ceil_mode": BOOL(False)}
_PATCH_ELEMENTS = 1 << 22  # A convolution unfolds about this much of its input at a time.


@attrs.frozen
class _Axis:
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
        if count < 1:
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


def _axes(
    x: Shape,
    window: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    padding: str,
    ceil_mode: bool = False,
) -> list[_Axis]:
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
    return [_Axis(*numbers, padding, ceil_mode) for numbers in each]


def _windows(x: Array, axes: Sequence[_Axis], fill: Any) -> Array:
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
    shape: Any = (*x.shape[:2], *(axis.taps for axis in axes), *map(_Axis.count, axes, sizes))
    strides = (
        *x.strides[:2],
        *(a.dilation * s for a, s in steps),
        *(a.stride * s for a, s in steps),
    )
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def _conv_shape(x: Shape, weights: Shape, groups: int, **window: Any) -> Shape:
    if len(x) != len(weights) or len(x) < 3:
        raise RuleError(f"cannot convolve shape {list(x)} with weights {list(weights)}")
    if dims.differ(x[1], weights[1] * groups) or (
        isinstance(weights[0], int) and weights[0] % groups
    ):
        raise RuleError(
            f"weights {list(weights)} in {groups} group(s) do not fit {x[1]} input channels"
        )
    taps = [dim for dim in weights[2:] if isinstance(dim, int)]
    if len(taps) < len(x) - 2:
        return (x[0], weights[0], *[UNKNOWN] * (len(x) - 2))
    return (x[0], weights[0], *map(_Axis.count, _axes(x, taps, **window), x[2:]))


def _conv(
    x: Array, weights: Array, groups: int, multiply: Callable[..., Any] = matmul, **window: Any
) -> Array:
    shape: Any = _conv_shape(x.shape, weights.shape, groups, **window)
    result = np.empty(shape, rules.one_float(x.dtype, weights.dtype))
    if not result.size:
        return result
    patches = _windows(x, _axes(x.shape, weights.shape[2:], **window), 0)
    depth = math.prod(weights.shape[1:])
    filters = weights.reshape(groups, shape[1] // groups, depth)
    # Unfolding multiplies memory by the window's size, so take a few images or lines at a time.
    lines = max(1, _PATCH_ELEMENTS // max(1, groups * depth * math.prod(shape[3:])))
    images = max(1, lines // shape[2])
    whole = [slice(None)] * (x.ndim - 1)
    for image, line in itertools.product(range(0, shape[0], images), range(0, shape[2], lines)):
        batch, band = slice(image, image + images), slice(line, line + lines)
        target = result[batch, :, band]
        columns = patches[(batch, *whole, band)].reshape(
            len(target), groups, depth, math.prod(target.shape[2:])
        )
        target[...] = multiply(filters, columns).reshape(target.shape)
    return result


def _tune_conv(constants: Sequence[Array | None], **attributes: Any) -> Tuned:
    tuned = TunedMatmul(None)

    def conv(team: Team, x: Array, weights: Array) -> Array:
        def multiply(a: Array, b: Array) -> Any:
            product = tuned(team, a, b)
            return matmul(a, b) if product is None else product

        return _conv(x, weights, multiply=multiply, **attributes)

    return conv


def _conv_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    depth = dims.product(operands[1].shape[1:])
    unfolded = depth * dims.product(result.shape[2:]) * result.shape[0] * attributes["groups"]
    moved = traffic(*operands, result) + unfolded * 4 * result.dtype.itemsize
    return Work(result.size * depth * 2, moved, "matrix")


define(
    "nn.conv",
    run=_conv,
    rule=tensor_rule(_conv_shape, rules.one_float),
    arity=(2, 2),
    attributes={**_WINDOW, "groups": at_least(1)(1)},
    work=_conv_work,
    tune=_tune_conv,
    examples=[
        example((2, 4, 7, 6), (6, 2, 3, 2), groups=2, strides=[2, 1], pads=[1, 0, 0, 2]),
        example((1, 2, 9), (3, 2, 3), dilations=[2], padding="same_lower"),
    ],
)


def _pool_shape(x: Shape, column_major: bool = False, **window: Any) -> Shape:
    return (*x[:2], *map(_Axis.count, _axes(x, **window), x[2:]))


def _real(x: DType, **attributes: Any) -> DType:
    if not (dtypes.is_float(x) or dtypes.is_integer(x)):
        raise RuleError(f"needs real numbers, got {rules.listed([x])}")
    return x


def _taps(x: Array, fill: Any, **window: Any) -> Iterator[Array]:
    """For each position in the window, what it sees in every window."""
    patches = _windows(x, _axes(x.shape, **window), fill)
    return (patches[:, :, *tap] for tap in np.ndindex(window["window"]))


def _lowest(dtype: DType) -> Any:
    return -np.inf if dtypes.is_float(_real(dtype)) else dtypes.limits(dtype)[0]


def _max_pool(x: Array, **window: Any) -> Array:
    taps = _taps(x, _lowest(x.dtype), **window)
    best = next(taps).copy()
    for tap in taps:
        np.maximum(best, tap, out=best)
    return best


def _max_pool_indices(x: Array, column_major: bool, **window: Any) -> Array:
    order = (0, 1, *range(x.ndim - 1, 1, -1)) if column_major else tuple(range(x.ndim))
    places = np.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    best = _max_pool(x, **window)
    result = np.full(best.shape, -1, dtypes.I64)
    for tap, place in zip(_taps(x, 0, **window), _taps(places, -1, **window), strict=True):
        np.copyto(result, place, where=(result < 0) & ((tap == best) | (tap != tap)))
    return result


def _pool_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    return Work(result.size * math.prod(attributes["window"]) * 10, traffic(*operands, result))


define(
    "nn.max_pool",
    run=_max_pool,
    rule=tensor_rule(_pool_shape, _real),
    attributes=_POOL,
    work=_pool_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], strides=[2, 2], ceil_mode=True)],
)
define(
    "nn.max_pool_indices",
    run=_max_pool_indices,
    rule=tensor_rule(_pool_shape, lambda x, **_: dtypes.I64),
    attributes={**_POOL, "column_major": BOOL(False)},
    work=_pool_work,
    examples=[example((2, 3, 7, 6), window=[2, 3], pads=[1, 1, 0, 0], column_major=True)],
)
