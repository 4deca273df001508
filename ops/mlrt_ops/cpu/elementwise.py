"""Calls that compute a formula, with their loops in the order that the operands lie in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import REDUCTIONS, Expr, Node, Unsupported, flatten
from mlrt_ops.cpu.commands import Access, Call, CommandList
from mlrt_ops.cpu.encoding import MAX_ARRAYS
from mlrt_ops.cpu.microkernels import ROW_LANES, Formula, Reading, Transpose
from mlrt_ops.lowering.views import Sizes, View

_NARROW = 4  # Shorter rows would leave most lanes idle.
_BLOCK = 8  # `Transpose` moves squares of this side.
# Relative to one vector addition.
_WEIGHTS = {"literal": 0, "bits": 0, "div": 8, "sqrt": 10, "row_sum": 8, "row_max": 5, "row_min": 5}
_NS_PER_STEP, _NS_PER_BYTE, _NS_PER_ROW, _NS_PER_GAP = 0.017, 0.02, 1.0, 0.4


@attrs.frozen(eq=False)
class Recipe:
    """A formula, with what planning needs to know of it."""

    nodes: tuple[Node, ...]
    positions: tuple[int, ...]  # Of the operands that it reads.
    reductions: int
    steps: float  # For each element.

    @staticmethod
    def of(root: Expr) -> Recipe:
        return _recipe(flatten(root))


@functools.lru_cache(1024)
def _recipe(nodes: tuple[Node, ...]) -> Recipe:
    return Recipe(
        nodes,
        tuple(detail for op, _, _, detail in nodes if op == "input"),
        sum(node[0] in REDUCTIONS for node in nodes),
        sum(_WEIGHTS.get(op, 1) * max(1, dtype.itemsize // 4) for op, _, dtype, _ in nodes),
    )


def uniform_nodes(nodes: Sequence[Node], readings: Sequence[Reading]) -> list[bool]:
    """Which nodes are the same all along a row."""
    inputs = iter(readings)
    result: list[bool] = []
    for op, args, _, _ in nodes:
        if op == "input":
            result.append(next(inputs) in ("given", "once", "row"))
        else:
            result.append(op.startswith("row_") or all(result[arg] for arg in args))
    return result


@functools.lru_cache(4096)
def _routine(recipe: Recipe, readings: tuple[Reading, ...], lanes: int) -> Formula:
    return Formula(recipe.nodes, readings, lanes)


def _layout(inputs: Sequence[View], space: Sizes) -> Sequence[int]:
    """The order of axes of the first whole input that the tape made, or else that of them all."""
    whole = [
        x
        for x in inputs
        if all(step or size == 1 for size, step in zip(space, x.strides, strict=True))
    ]
    orders = [x.order for x in whole if x.buffer.is_temporary][:1] or [x.order for x in whole]
    return orders[0] if orders and orders[1:] == orders[:-1] else range(len(space))


def _as_rows(arrays: list[View]) -> list[View]:
    """For a formula with no reduction: the arrays with the best axis for columns last."""
    first = arrays[-1]
    axes: list[list[int]] = []  # A size, and then each array's stride.
    for axis in first.order:
        size, strides = first.shape[axis], [x.strides[axis] for x in arrays]
        if size > 1 and axes and axes[-1][1:] == [stride * size for stride in strides]:
            axes[-1] = [axes[-1][0] * size, *strides]
        elif size > 1:
            axes.append([size, *strides])
    axes = axes or [[1, *(x.dtype.itemsize for x in arrays)]]
    length, *steps = axes[-1]
    # In the rows that an input was written in, the two calls may share a stage.
    width = max((x.buffer for x in arrays), key=lambda b: b.size * (b.width >= _NARROW)).width
    if _NARROW <= width < length and not length % width:
        axes[-1:] = [length // width, *(step * width for step in steps)], [width, *steps]
    elif length < _NARROW and len(axes) > 1 and axes[-2][0] >= ROW_LANES:
        axes[-2:] = axes[:-3:-1]
    shape, *each = zip(*axes, strict=True)
    return [x.as_strided(shape, strides) for x, strides in zip(arrays, each, strict=True)]


def _reading(x: View) -> Reading:
    step = x.strides[-1]
    if step:
        return "dense" if step == x.dtype.itemsize else "gaps"
    return "row" if any(x.strides) else "once"


def _word(x: View) -> int:
    return int.from_bytes(x.value.tobytes().ljust(8, b"\0"), "little", signed=True)


def _call(draft: CommandList, recipe: Recipe, inputs: Sequence[View], result: View) -> None:
    """The inputs are those that the recipe reads, broadcast to one shape, as is `result`."""
    given = [x.is_constant and x.buffer.size <= 8 and not any(x.strides) for x in inputs]
    arrays = [*(x for x, fixed in zip(inputs, given, strict=True) if not fixed), result]
    if len(arrays) > MAX_ARRAYS:
        raise Unsupported("it has too many operands")
    if not recipe.reductions:
        arrays = _as_rows(arrays)
    *rows, columns = arrays[-1].shape
    found = iter(map(_reading, arrays))
    readings: tuple[Reading, ...] = (*("given" if g else next(found) for g in given), next(found))
    lanes = ROW_LANES if recipe.reductions else min(ROW_LANES, 1 << columns.bit_length() - 1)
    if lanes == 1:  # One routine then serves however the inputs lie.
        readings = tuple(r if r == "given" else "gaps" for r in readings)
    count = math.prod(rows)
    moved = sum(x.dtype.itemsize for x in arrays if x.strides[-1] and x.size > columns)
    each = recipe.steps * _NS_PER_STEP * max(1, 8 // lanes) + moved * _NS_PER_BYTE
    each += readings.count("gaps") * _NS_PER_GAP
    draft.add(
        Call(
            _routine(recipe, readings, lanes),
            tuple(rows),
            columns,
            [Access(x, "row" if recipe.reductions else "cell") for x in arrays],
            count * (columns * each + _NS_PER_ROW * (1 + 10 * recipe.reductions)),
            [_word(x.as_strided((), ())) for x, g in zip(inputs, given, strict=True) if g],
            by_columns=not recipe.reductions,
        )
    )


def apply(
    draft: CommandList, recipe: Recipe, operands: Sequence[View], dtype: DType, shape: Sizes
) -> View:
    """`shape` is the result's. Where a reduction gives it, its last axis has size 1."""
    inputs = [operands[position] for position in recipe.positions]
    space = shape
    if recipe.reductions:
        lengths = {shape[-1], *(x.shape[-1] for x in inputs if x.shape)} - {1}
        if len(lengths) > 1:
            raise Unsupported(
                "its rows differ in length"
            )  # A reduction's rows have another length than the rest.
        space = (*shape[:-1], *(lengths or [1]))
        # Such a row is read several times, and one that repeats an element has no length.
        inputs = [
            contiguous(draft, x)
            if x.shape and x.shape[-1] > 1 and x.strides[-1] != x.dtype.itemsize
            else x
            for x in inputs
        ]
    inputs = [x.broadcast(space) for x in inputs]
    order = _layout(inputs, space)
    if recipe.reductions:
        order = [*(axis for axis in order if axis < len(space) - 1), len(space) - 1]
    result = View.new(dtype, shape, order)
    target = result.broadcast(space)
    if recipe.reductions:
        inputs, target = [x.transpose(order) for x in inputs], target.transpose(order)
    _call(draft, recipe, inputs, target)
    return result


@functools.cache
def _small(function: Callable[..., Expr], *dtypes: DType) -> Recipe:
    return Recipe.of(function(*(Expr.input(at, dtype, 1) for at, dtype in enumerate(dtypes))))


def compute(
    draft: CommandList, function: Callable[..., Expr], result: View, *operands: View
) -> View:
    """Writes an elementwise function of `operands` to `result`. It is remembered by identity."""
    recipe = _small(function, *(x.dtype for x in operands))
    _call(draft, recipe, [operands[at].broadcast(result.shape) for at in recipe.positions], result)
    return result


def reduce_rows(draft: CommandList, function: Callable[..., Expr], x: View) -> View:
    return apply(draft, _small(function, x.dtype), [x], x.dtype, (*x.shape[:-1], 1))


def _same(x: Expr) -> Expr:
    return x


def _transpose(draft: CommandList, source: View, target: View) -> bool:
    """Copies by squares, if the two have their elements side by side along different axes."""
    sides = [
        [axis for axis, size in enumerate(x.shape) if x.strides[axis] == 4 and size >= _BLOCK]
        for x in (source, target)
    ]
    if source.dtype.itemsize != 4 or not all(sides) or sides[0][0] == sides[1][0]:
        return False
    inner = [sides[0][0], sides[1][0]]
    order = [*(axis for axis in target.order if axis not in inner), *inner]
    source, target = source.transpose(order), target.transpose(order)
    arrays = [Access(source, "any"), Access(target, "cell")]
    ns = target.size * 8 * _NS_PER_BYTE
    draft.add(Call(Transpose(), target.shape[:-1], target.shape[-1], arrays, ns, grain=(16, 16)))
    return True


def copy(draft: CommandList, source: View, target: View) -> View:
    if target.dtype.itemsize not in (1, 2, 4, 8) or target.dtype.hasobject:
        raise Unsupported(f"native code does not copy {target.dtype}")
    if target.size and not _transpose(draft, source.broadcast(target.shape), target):
        bits = np.dtype(f"u{target.dtype.itemsize}")
        compute(draft, _same, target.retyped(bits), source.retyped(bits))
    return target


def contiguous(draft: CommandList, x: View) -> View:
    return x if x.is_contiguous else copy(draft, x, View.new(x.dtype, x.shape))


def reshape(draft: CommandList, x: View, shape: Sequence[int]) -> View:
    result = x.reshaped(shape) or contiguous(draft, x).reshaped(shape)
    assert result is not None
    return result
