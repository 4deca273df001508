"""For each kernel, the axes along which it treats slices apart. One that is not here has none.

A rule gives, for each axis of each operand, the axis of the result whose slice `i` is made from
that operand's slice `i` alone and in the same way for every `i`; or None.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import TensorType
from mlrt_ops.kernels import einsum

Route: TypeAlias = list[int | None]


@attrs.frozen
class Use:
    operands: Sequence[TensorType]  # Without those that stand in for attributes.
    given: dict[str, Any]
    result: TensorType
    constants: Sequence[Array | None]
    numbered: dict[int, int]  # The operands that hold row numbers, and along which axis.

    @property
    def rank(self) -> int:
        return self.operands[0].rank

    def axes(self, name: str = "axis") -> list[int]:
        """Every axis, where the attribute is left out or is not known yet."""
        axes = self.given[name]
        axes = (axes,) if isinstance(axes, int) else axes
        if not isinstance(axes, tuple) or not all(isinstance(axis, int) for axis in axes):
            return list(range(self.rank))
        return [axis % max(self.rank, 1) for axis in axes]

    def closed(self, start: int) -> list[Route]:
        """The operands from `start` on are used whole."""
        return [[None] * x.rank for x in self.operands[start:]]


Rule: TypeAlias = Callable[[Use], list[Route]]
_RULES: dict[str, Rule] = {}


def rule_of(name: str) -> Rule | None:
    function = getattr(np, name.removeprefix("np."), None)
    if isinstance(function, np.ufunc) and function.signature is None:
        return _elementwise
    return _RULES.get(name)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _aligned(rank: int, end: int, but: Container[int] = ()) -> Route:
    """Broadcast against the first `end` axes of the result."""
    return [None if axis in but or axis < 0 else axis for axis in range(end - rank, end)]


def _leading(rank: int, count: int) -> Route:
    return [axis if axis < count else None for axis in range(rank)]


@_rule("np.tile")  # An axis that is repeated changes its size, which is refused.
@_rule(
    "np.astype np.clip np.imag np.real np.strings.add np.where np.broadcast_to nn.expand "
    "nn.divide nn.erf nn.gelu nn.multiply_fixed nn.relu nn.root nn.sigmoid nn.string_case "
    "nn.string_concat nn.string_match mlrt.stop_gradient"
)
def _elementwise(use: Use) -> list[Route]:
    return [_aligned(x.rank, use.result.rank) for x in use.operands]


@_rule(
    "np.all np.any np.argmax np.argmin np.max np.mean np.min np.prod np.reduce np.sum "
    "nn.reduce_max nn.reduce_min"
)
def _reduction(use: Use) -> list[Route]:
    gone, drops = use.axes(), use.result.rank < use.rank
    return [
        [None if at in gone else at - drops * sum(a < at for a in gone) for at in range(use.rank)]
    ]


@_rule(
    "np.accumulate np.argpartition np.argsort np.cumprod np.cumsum np.partition np.reduceat "
    "np.repeat np.sliding_window_view np.sort np.fft.fft np.fft.ifft np.fft.irfft np.fft.rfft "
    "nn.softmax nn.top_k"
)
def _along(use: Use) -> list[Route]:
    return [_aligned(use.rank, use.rank, use.axes()), *use.closed(1)]


@_rule("np.packbits np.unpackbits np.view")
def _along_last(use: Use) -> list[Route]:
    return [_leading(use.rank, use.rank - 1)]


@_rule(
    "np.diagonal np.tril np.triu np.linalg.cholesky np.linalg.det np.linalg.eigvalsh "
    "np.linalg.inv np.linalg.svdvals"
)
def _matrices(use: Use) -> list[Route]:
    return [_leading(use.rank, use.rank - 2)]


@_rule("nn.average_pool nn.max_pool nn.sum_pool")
def _pooling(use: Use) -> list[Route]:
    return [_leading(use.rank, 2)]


@_rule("nn.conv nn.conv_integer nn.conv_transpose nn.fold")
def _convolution(use: Use) -> list[Route]:
    zero_points = [_aligned(x.rank, use.rank, range(1, use.rank)) for x in use.operands[2:3]]
    return [_leading(use.rank, 1), *use.closed(1)[:1], *zero_points, *use.closed(3)]


@_rule("nn.sample")
def _sample(use: Use) -> list[Route]:
    return [_leading(x.rank, 1) for x in use.operands]


@_rule("np.searchsorted np.isin np.interp")
def _lookup(use: Use) -> list[Route]:
    routes, asked = use.closed(0), int("side" in use.given)
    routes[asked] = list(range(use.result.rank))
    return routes


@_rule("nn.layer_norm")
def _layer_norm(use: Use) -> list[Route]:
    return [_aligned(x.rank, use.rank, range(use.axes()[0], use.rank)) for x in use.operands]


@_rule("nn.quantize nn.dequantize")
def _quantization(use: Use) -> list[Route]:
    routes = _elementwise(use)
    if use.given["axis"] is None:
        return routes
    if use.given["block_size"] is not None:
        return [_aligned(x.rank, use.rank, use.axes()) for x in use.operands]
    along: Route = [*use.axes()]
    return [routes[0], *(along * x.rank for x in use.operands[1:])]


@_rule("np.matmul nn.matmul_integer")
def _product(use: Use) -> list[Route]:
    left, right = (x.rank for x in use.operands[:2])
    rank = use.result.rank
    stacked = rank - (left > 1) - (right > 1)
    sides: list[Route] = [
        [*_aligned(left - 2, stacked), stacked, None] if left > 1 else [None],
        [*_aligned(right - 2, stacked), None, rank - 1] if right > 1 else [None],
    ]
    zero_points = zip(sides, use.operands[2:], strict=False)
    return sides + [([None] * x.rank + side)[len(side) :] for side, x in zero_points]


@_rule("np.einsum")
def _einsum(use: Use) -> list[Route]:
    terms, result = einsum.labels(use.given["subscripts"], [x.rank for x in use.operands])
    return [[result.index(label) if label in result else None for label in term] for term in terms]


@_rule("np.transpose")
def _transpose(use: Use) -> list[Route]:
    order = use.axes("axes")[:: -1 if use.given["axes"] is None else 1]
    return [[order.index(axis) for axis in range(use.rank)]]


@_rule("np.concatenate")
def _concatenate(use: Use) -> list[Route]:
    joined = use.axes() if use.operands[1:] else []
    return [_aligned(use.rank, use.rank, joined) for _ in use.operands]


@_rule("np.stack")
def _stack(use: Use) -> list[Route]:
    new = use.given["axis"] % use.result.rank
    return [[axis + (axis >= new) for axis in range(use.rank)] for _ in use.operands]


@_rule("np.pad")
def _pad(use: Use) -> list[Route]:
    widths = zip(use.given["before"], use.given["after"], strict=True)
    return [[axis if pair == (0, 0) else None for axis, pair in enumerate(widths)], []]


@_rule("nn.resize nn.rescale")
def _resize(use: Use) -> list[Route]:
    """An axis that keeps its size is left alone, unless a scale or a region moves it."""
    axes = use.axes("axes")
    if use.operands[1:]:
        scales = use.constants[1]
        if scales is not None and use.given["coordinates"] != "tf_crop_and_resize":
            axes = [at for at, scale in zip(axes, scales.flat, strict=False) if scale != 1]
    else:
        axes = []
    return [_aligned(use.rank, use.rank, axes), *use.closed(1)]


def _whole(size: Dim, start: Any, stop: Any, step: Any) -> bool:
    endless = stop is None or (isinstance(stop, int) and stop > 2**62) or dims.same(stop, size)
    return start in (0, None) and step in (1, None) and endless


@_rule("nn.slice")
def _slice(use: Use) -> list[Route]:
    starts, ends, axes, steps = (use.given[key] for key in ("starts", "ends", "axes", "steps"))
    axes = range(len(starts)) if axes is None else axes
    if not all(isinstance(axis, int) for axis in axes):
        return use.closed(0)
    bounds = zip(axes, starts, ends, steps or [1] * len(starts), strict=True)
    cut = [at % use.rank for at, *rest in bounds if not _whole(use.operands[0].shape[at], *rest)]
    return [_aligned(use.rank, use.rank, cut)]


@_rule("np.take")
def _take(use: Use) -> list[Route]:
    count = use.operands[1].rank
    if use.given["axis"] is None:
        return [[None] * use.rank, list(range(count))]
    (at,) = use.axes()
    own = at + use.numbered[1] if 1 in use.numbered else None
    x = [*range(at), own, *range(at + count, use.result.rank)]
    return [x, list(range(at, at + count))]


@_rule("np.take_along_axis")
def _take_along(use: Use) -> list[Route]:
    return [_aligned(use.rank, use.rank, use.axes()), list(range(use.rank))]


@_rule("np.put_along_axis")
def _put_along(use: Use) -> list[Route]:
    # Without broadcasting, indices that are shorter than the tensor write to its first slices.
    shapes = zip(*(x.shape for x in use.operands[:2]), strict=True)
    short = [at for at, (a, b) in enumerate(shapes) if a != b and not use.given["broadcast"]]
    x = _aligned(use.rank, use.rank, use.axes() + short)
    return [x, x, ([None] * use.operands[2].rank + x)[use.rank :]]


def _selection(use: Use, first: int) -> tuple[Route, list[Route], int]:
    """The routes of a tensor and of its indices into `x[key]`, and the rank of that."""
    key, indices = index_expr.parse(use.given["key"]), use.operands[first:]
    rank = len(index_expr.selected(use.operands[0].shape, use.given["key"], indices))
    routes = use.closed(first)
    if any(index.dtype == dtypes.BOOL for index in indices):
        return [None] * use.rank, routes, rank
    arrays: dict[int, int] = {}  # From a place in the key to an index.
    for place, part in enumerate(key):
        if part == index_expr.HOLE:
            arrays[place] = index_expr.holes(key[:place])
    places = [place for place, part in enumerate(key) if place in arrays or isinstance(part, int)]
    width = max((indices[index].rank for index in arrays.values()), default=0)
    together = not places or places[-1] - places[0] < len(places)
    spare = use.rank - sum(part is not None and part is not ... for part in key)
    x: Route = []
    at = end = 0 if together else width
    for place, part in enumerate(key if ... in key else (*key, ...)):
        if together and places[:1] == [place]:
            at = end = at + width
        if place in arrays:
            index = arrays[place]
            routes[index] = _aligned(indices[index].rank, end)
            along = use.numbered.get(first + index)
            x.append(None if along is None else routes[index][along])
        elif isinstance(part, int):
            x.append(None)
        elif isinstance(part, slice):
            x.append(at if _whole(0, part.start, part.stop, part.step) and part.stop != 0 else None)
            at += 1
        elif part is None:
            at += 1
        else:
            x += range(at, at + spare)
            at += spare
    return x, routes, rank


@_rule("np.getitem")
def _getitem(use: Use) -> list[Route]:
    x, indices, _ = _selection(use, 1)
    return [x, *indices]


@_rule("np.setitem")
def _setitem(use: Use) -> list[Route]:
    x, indices, rank = _selection(use, 2)
    back = {to: axis for axis, to in enumerate(x) if to is not None and x.count(to) == 1}
    routes = [x, _aligned(use.operands[1].rank, rank), *indices]
    return [[None if to is None else back.get(to) for to in route] for route in routes]
