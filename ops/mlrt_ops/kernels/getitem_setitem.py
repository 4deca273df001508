"""Reads and writes through NumPy's index expressions. A write returns a changed copy.

`np.getitem(x, operands...) {key}` is `x[key]`, and `np.setitem(x, values, operands...) {key}` is
`x[key] = values`. `core.index_expr` has the syntax of `key`. With `combine`, a write accumulates as
`ufunc.at` does, so an index that repeats counts each time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, index_expr, type_rules, types
from mlrt_ops.core.attributes import STRING, Attributes, one_of
from mlrt_ops.core.axis_maps import AxisMap, ConstantKey, KernelUse
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import indexing as gradients
from mlrt_ops.lowering import indexing as lowering

COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "subtract": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMBINE = one_of("set", *COMBINERS)
_may_overlap = np.may_share_memory
# The key builder for a key of holes alone, which is just the tuple of the index operands.
_INDICES_AS_KEY: Callable[..., Any] = tuple
_ROWS = np.array([[2, 0, -1], [0, 0, 1]])
_MIN_FLATTENED = 2048  # Combining fewer elements would not repay the flat indices.
_FLAT_BLOCK = 1 << 13  # So many flat indices are made at a time, and stay in cache.
_LOOKUP_FLOPS = 20  # The cost of following an index.
_COMBINE_FLOPS = 60  # The cost of `ufunc.at` for each element.


def _check_count(key: str, indices: Sequence[Type]) -> None:
    if (count := index_expr.count_holes(index_expr.parse(key))) != len(indices):
        raise RuleError(f"key {key!r} needs {count} index operands, got {len(indices)}")


def _getitem_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    indices: Any = operands[1:]
    _check_count(attributes["key"], indices)
    rule = tensor_rule(lambda x, *_, key: index_expr.selection_shape(x, key, indices))
    return rule(operands, attributes)


def _selected_count(x: TensorType, key: str, indices: Sequence[TensorType]) -> Dim:
    """The number of elements that the key selects. For a mask, the most that it can select."""
    count = dims.product(index_expr.selection_shape(x.shape, key, indices))
    return x.size if count is dims.UNKNOWN else count


def _getitem_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    x, *indices = operands
    if not any(index.rank for index in indices):
        return Work()
    lookups = dims.total(index.size for index in indices)
    return Work(
        lookups * _LOOKUP_FLOPS,
        _selected_count(x, attributes["key"], indices) * x.dtype.itemsize * 2,
    )


def _fast_key_builder(x: TensorType, key: str, indices: Sequence[TensorType]) -> Callable[..., Any]:
    """A function that fills the key's holes, and omits `...` where safe, for NumPy's fast loops."""
    parts = index_expr.parse(key)
    if x.dtype == dtypes.STRING or not all(i.rank and i.dtype.kind in "ib" for i in indices):
        return index_expr.key_builder(key)
    if not indices:
        return lambda indices: parts
    has_only_holes = parts == (index_expr.HOLE,) * len(indices)
    return _INDICES_AS_KEY if has_only_holes else index_expr.key_builder(key)


def _prepare_getitem(x: TensorType, *indices: TensorType, key: str) -> Callable[..., Any] | None:
    if not x.rank:
        return None
    if not indices:
        return operator.itemgetter(index_expr.key_builder(key)(()))
    fill = _fast_key_builder(x, key, indices)
    if fill is _INDICES_AS_KEY and len(indices) == 1:
        return operator.getitem
    return lambda x, *indices: x[fill(indices)]


def _index_axes_position(key: Sequence[Any]) -> int | None:
    """The position in `key` at which the index arrays' axes enter the result.

    As in NumPy, those axes come first if the arrays and integers are not adjacent. Then, and if
    the key has neither, this returns None.
    """
    positions = [
        position
        for position, part in enumerate(key)
        if part == index_expr.HOLE or isinstance(part, int)
    ]
    adjacent = bool(positions) and positions[-1] - positions[0] < len(positions)
    return positions[0] if adjacent else None


def _keeps_whole_axis(part: slice) -> bool:
    """Whether `part` selects all of an axis, in order, whatever the size of that axis."""
    # The size 0 is a placeholder. `:0` would match it and count as whole, but selects nothing.
    return part.stop != 0 and index_expr.is_whole_slice(0, part.start, part.stop, part.step)


def _selection_axis_maps(use: KernelUse, first_index: int) -> list[AxisMap]:
    """Map the axes of `x`, and then those of each index operand, to the axes of `x[key]`.

    Batching uses these maps to prove that the rows of a batch stay independent (see
    `core.axis_maps`). The index operands start at position `first_index`.
    """
    key, indices = index_expr.parse(use.attributes["key"]), use.operands[first_index:]
    index_maps = use.unmapped(first_index)
    if any(index.dtype == dtypes.BOOL for index in indices):
        return [[None] * use.first_operand_rank, *index_maps]
    # From the position of an index array in the key to its position in `indices`.
    arrays = {
        key_position: index_expr.count_holes(key[:key_position])
        for key_position, part in enumerate(key)
        if part == index_expr.HOLE
    }
    index_rank = max((indices[index].rank for index in arrays.values()), default=0)
    index_position = _index_axes_position(key)
    ellipsis_rank = use.first_operand_rank - (len(key) - key.count(None) - key.count(...))
    x_map: AxisMap = []
    next_axis = index_end = index_rank if index_position is None else 0
    for position, part in enumerate(key if ... in key else (*key, ...)):
        if position == index_position:
            next_axis = index_end = next_axis + index_rank
        if position in arrays:
            index = arrays[position]
            index_maps[index] = axis_maps.right_aligned(indices[index].rank, index_end)
            counting_axis = use.counting_indices.get(first_index + index)
            x_map.append(None if counting_axis is None else index_maps[index][counting_axis])
        elif isinstance(part, int):
            x_map.append(None)
        elif isinstance(part, slice):
            x_map.append(next_axis if _keeps_whole_axis(part) else None)
            next_axis += 1
        elif part is None:
            next_axis += 1
        else:
            x_map += range(next_axis, next_axis + ellipsis_rank)
            next_axis += ellipsis_rank
    return [x_map, *index_maps]


def _getitem_constant_key(use: KernelUse) -> ConstantKey | None:
    """The key without `...`, if its only holes are indices whose elements are known."""
    x, *indices = use.operands
    key = index_expr.parse(use.attributes["key"])
    if key.count(index_expr.HOLE) != len(indices) or not all(index.values for index in indices):
        return None
    position = key.index(...) if ... in key else len(key)
    whole = [slice(None)] * (x.rank - (len(key) - key.count(None) - key.count(...)))
    parts = [*key[:position], *whole, *key[position + 1 :]]
    remaining = iter(indices)
    positions = (position for position, part in enumerate(parts) if part is not None)
    for position, size in zip(positions, x.shape, strict=True):
        if parts[position] == index_expr.HOLE:
            parts[position] = index_expr.constant_index(next(remaining), size)
            if parts[position] is None:
                return None
    return tuple(parts)


GETITEM = define(
    "np.getitem",
    kind=KernelKind.GATHER,
    run=lambda x, *indices, key: np.asarray(x)[index_expr.key_builder(key)(indices)],
    prepare=_prepare_getitem,
    type_rule=_getitem_rule,
    arity=(1, None),
    attributes={"key": STRING},
    work=_getitem_work,
    aliases=True,
    symbolic_operands=slice(1),
    shape_operands=slice(1, None),
    axis_map=lambda use: _selection_axis_maps(use, 1),
    constant_key=_getitem_constant_key,
    copies_elements=True,
    lowering=lowering.getitem,
    gradient=gradients.GETITEM,
    examples=[
        example((4, 5), key="None, ::-2, 1"),
        example((4, 5), np.int64(1), key="..., ?:"),
        example((3, 4, 5), _ROWS, np.array([1, 2, 3]), key="?, :, ?"),
        example((2, 3), np.array([True, False, True]), key=":, ?"),
    ],
)


def _is_basic(key: Any) -> bool:
    """Whether `key` has no index arrays, so that `x[key]` is a view."""
    return not any(isinstance(part, np.ndarray | np.generic) for part in key)


def write(x: Array, key: Any, values: Array, combine: str) -> Array:
    """Set `x[key]` to `values`, or combine the two, in place. Returns `x`."""
    if combine == "set":
        x[key] = values
    elif _is_basic(key) and np.ndim(part := x[key]) >= max(1, values.ndim):
        # A view selects no element twice, so the slow `at` is not needed.
        COMBINERS[combine](part, values, out=part)
    elif (rows := _whole_rows(x, key, values)) is not None:
        _combine_rows(COMBINERS[combine], x, rows, values)
    else:
        COMBINERS[combine].at(x, key, values)
    return x


def _whole_rows(x: Array, key: Any, values: Array) -> Array | None:
    """The rows that `key` selects, if it is one array of valid rows, and `values` fills many."""
    if x.ndim < 2 or values.size < _MIN_FLATTENED or not x.flags.c_contiguous:
        return None
    rows, *rest = key
    if (
        not isinstance(rows, np.ndarray)
        or rows.dtype.kind != "i"
        or any(y is not ... for y in rest)
    ):
        return None
    is_valid = values.shape == rows.shape + x.shape[1:] and 0 <= rows.min() <= rows.max() < len(x)
    return rows.astype(np.intp, copy=False).ravel() if is_valid else None


def _combine_rows(ufunc: np.ufunc, x: Array, rows: Array, values: Array) -> None:
    """`ufunc.at(x, rows, values)`, in the same order. NumPy's fast loop takes only vectors."""
    flat, width = x.reshape(-1), x.size // len(x)
    values, columns, count = values.reshape(-1, width), np.arange(width), 1 + _FLAT_BLOCK // width
    for start in range(0, len(rows), count):
        positions = rows[start : start + count, None] * width + columns
        ufunc.at(flat, positions.ravel(), values[start : start + count].ravel())


def copy_if_overlapping(x: Array, other: Array) -> Array:
    """`other`, or a copy if writing to `x` could change it. NumPy copies for only some keys."""
    return (
        other.copy() if other is x or (other.base is not None and _may_overlap(x, other)) else other
    )


def _setitem(x: Array, values: Array, *indices: Array, key: str, combine: str) -> Array:
    filled = index_expr.key_builder(key)(indices)
    # NumPy's fast loops take no `...`, but without one an array of strings would be nested.
    can_drop_ellipsis = filled[-1] is ... and x.dtype.kind != dtypes.STRING_KIND
    return write(np.array(x), filled[:-1] if can_drop_ellipsis else filled, values, combine)


def _setitem_in_place(
    position: int, x: TensorType, values: TensorType, *indices: TensorType, key: str, combine: str
) -> Callable[..., Any] | None:
    """A `run` of `np.setitem` that writes into `x`. None for any other operand `position`."""
    if position != 0:
        return None
    fill = _fast_key_builder(x, key, indices)
    fixed = None if indices else fill(())

    def assign(x: Array, values: Array) -> Array:
        x[fixed] = (
            values if values.base is None and values is not x else copy_if_overlapping(x, values)
        )
        return x

    def run(x: Array, values: Array, *indices: Array) -> Array:
        return write(
            x,
            fill([copy_if_overlapping(x, i) for i in indices]),
            copy_if_overlapping(x, values),
            combine,
        )

    return run if indices or combine != "set" else assign


def written_dtype(x: DType, values: DType, combine: str) -> DType:
    """The dtype rule of a write of `values` into `x`."""
    if x != values:
        raise RuleError(
            f"the target and the values need one type, got {type_rules.format_dtypes([x, values])}"
        )
    if combine != "set":
        type_rules.probe_dtype(COMBINERS[combine], x, x)
    return x


def check_values_fit(values: Shape, target: Shape) -> None:
    """Raise `RuleError` unless shape `values` broadcasts to `target`, ignoring leading 1s."""
    extra = max(0, len(values) - len(target))
    pairs = zip(reversed(values), reversed((1,) * extra + target), strict=False)
    if any(dims.differ(size, 1) and dims.differ(size, target_size) for size, target_size in pairs):
        raise RuleError(f"cannot write values of shape {list(values)} into shape {list(target)}")


def _setitem_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    indices: Any = operands[2:]
    _check_count(attributes["key"], indices)

    def shape(x: Shape, values: Shape, *_: Shape, key: str, combine: str) -> Shape:
        check_values_fit(values, index_expr.selection_shape(x, key, indices))
        return x

    rule = tensor_rule(shape, lambda x, values, *_, key, combine: written_dtype(x, values, combine))
    (result,) = rule(operands, attributes)
    return (result if isinstance(result, TensorType) else types.forget_values(operands[0]),)


def _setitem_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    x, _, *indices = operands
    if attributes["combine"] != "set":
        flops = _COMBINE_FLOPS
    else:
        flops = _LOOKUP_FLOPS if any(index.rank for index in indices) else 1
    return Work(_selected_count(x, attributes["key"], indices) * flops, traffic(x, x))


def _setitem_axis_map(use: KernelUse) -> list[AxisMap]:
    """Map each operand into `x[key]`, and from there back into `x`."""
    x, values, *indices = use.operands
    selection_rank = len(index_expr.selection_shape(x.shape, use.attributes["key"], indices))
    x_map, *index_maps = _selection_axis_maps(use, 2)
    inverse: dict[int | None, int] = {
        selection_axis: axis
        for axis, selection_axis in enumerate(x_map)
        if selection_axis is not None and x_map.count(selection_axis) == 1
    }
    maps = [x_map, axis_maps.right_aligned(values.rank, selection_rank), *index_maps]
    return [[inverse.get(selection_axis) for selection_axis in axis_map] for axis_map in maps]


define(
    "np.setitem",
    kind=KernelKind.SCATTER,
    run=_setitem,
    in_place=_setitem_in_place,
    type_rule=_setitem_rule,
    arity=(2, None),
    attributes={"key": STRING, "combine": COMBINE},
    work=_setitem_work,
    axis_map=_setitem_axis_map,
    lowering=lowering.setitem,
    gradient=gradients.setitem,
    examples=[
        example((4, 5), (5,), key="1:3"),
        example((3, 4), (2, 3), _ROWS, np.array([1, 2, 3]), key="?, ?", combine="add"),
    ],
)
