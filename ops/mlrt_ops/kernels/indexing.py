"""Reads and writes through indices. A write gives a changed copy.

`np.getitem(x, operands...) {key}` is `x[key]`, and `np.setitem(x, values, operands...) {key}` is
`x[key] = values`; `keys` has the syntax. With `combine`, repeated indices all count.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr, type_rules, types
from mlrt_ops.core.attributes import BOOL, INT, STRING, Attributes, one_of
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType, Type
from mlrt_ops.core.work import Work, traffic
from mlrt_ops.gradients import indexing as gradients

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
_COMBINE = one_of("set", *COMBINERS)
_overlap = np.may_share_memory
_ROWS = np.array([[2, 0, -1], [0, 0, 1]])


def _check_count(key: str, indices: Sequence[Type]) -> None:
    if (count := index_expr.holes(index_expr.parse(key))) != len(indices):
        raise RuleError(f"key {key!r} needs {count} index operands, got {len(indices)}")


def _getitem_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    indices: Any = operands[1:]
    _check_count(attributes["key"], indices)
    rule = tensor_rule(lambda x, *_, key: index_expr.selected(x, key, indices))
    return rule(operands, attributes)


def _moved(x: TensorType, key: str, indices: Sequence[TensorType]) -> Dim:
    """How many elements the key selects. For a mask, the most that it can."""
    count = dims.product(index_expr.selected(x.shape, key, indices))
    return x.size if count is dims.UNKNOWN else count


def _getitem_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    x, *indices = operands
    if not any(index.rank for index in indices):
        return Work()
    lookups = dims.total(index.size for index in indices)
    return Work(lookups * 20, _moved(x, given["key"], indices) * x.dtype.itemsize * 2)


def _filler(x: TensorType, key: str, indices: Sequence[TensorType]) -> Callable[..., Any]:
    """As `keys.filler`, but where it is safe without the `...` that NumPy's fast loops refuse."""
    parts = index_expr.parse(key)
    if x.dtype == dtypes.STRING or not all(i.rank and i.dtype.kind in "ib" for i in indices):
        return index_expr.filler(key)
    if not indices:
        return lambda indices: parts
    return tuple if parts == (index_expr.HOLE,) * len(indices) else index_expr.filler(key)


def _prepare_getitem(x: TensorType, *indices: TensorType, key: str) -> Callable[..., Any] | None:
    if not x.rank:
        return None
    if not indices:
        return operator.itemgetter(index_expr.filler(key)(()))
    fill = _filler(x, key, indices)
    if fill is tuple and len(indices) == 1:
        return operator.getitem
    return lambda x, *indices: x[fill(indices)]


define(
    "np.getitem",
    run=lambda x, *indices, key: np.asarray(x)[index_expr.filler(key)(indices)],
    prepare=_prepare_getitem,
    rule=_getitem_rule,
    arity=(1, None),
    attributes={"key": STRING},
    work=_getitem_work,
    aliases=True,
    symbolic=slice(1),
    gradient=gradients.GETITEM,
    examples=[
        example((4, 5), key="None, ::-2, 1"),
        example((4, 5), np.int64(1), key="..., ?:"),
        example((3, 4, 5), _ROWS, np.array([1, 2, 3]), key="?, :, ?"),
        example((2, 3), np.array([True, False, True]), key=":, ?"),
    ],
)


def _is_basic(key: Any) -> bool:
    return not any(isinstance(part, np.ndarray | np.generic) for part in key)


def _write(x: Array, key: Any, values: Array, combine: str) -> Array:
    if combine == "set":
        x[key] = values
    elif _is_basic(key) and np.ndim(part := x[key]) >= max(1, values.ndim):
        COMBINERS[combine](part, values, out=part)  # No place repeats, and `at` is slow.
    else:
        COMBINERS[combine].at(x, key, values)
    return x


def _apart(x: Array, other: Array) -> Array:
    """`other`, safe from writes to `x`. NumPy sees to that for only some kinds of key."""
    return other.copy() if other is x or (other.base is not None and _overlap(x, other)) else other


def _setitem(x: Array, values: Array, *indices: Array, key: str, combine: str) -> Array:
    filled = index_expr.filler(key)(indices)
    # NumPy's fast loops take no `...`, but without one an array of strings would be nested.
    plain = filled[-1] is ... and x.dtype.kind != "O"
    return _write(np.array(x), filled[:-1] if plain else filled, values, combine)


def _setitem_into(
    position: int, x: TensorType, values: TensorType, *indices: TensorType, key: str, combine: str
) -> Callable[..., Any] | None:
    if position:
        return None
    fill = _filler(x, key, indices)
    fixed = None if indices else fill(())

    def assign(x: Array, values: Array) -> Array:
        x[fixed] = values if values.base is None and values is not x else _apart(x, values)
        return x

    def run(x: Array, values: Array, *indices: Array) -> Array:
        return _write(x, fill([_apart(x, i) for i in indices]), _apart(x, values), combine)

    return run if indices or combine != "set" else assign


def _written(x: DType, values: DType, combine: str) -> DType:
    if x != values:
        raise RuleError(
            f"the target and the values need one type, got {type_rules.listed([x, values])}"
        )
    if combine != "set":
        type_rules.probed(COMBINERS[combine], x, x)
    return x


def _check_fit(values: Shape, place: Shape) -> None:
    extra = max(0, len(values) - len(place))
    pairs = zip(reversed(values), reversed((1,) * extra + place), strict=False)
    if any(dims.differ(given, 1) and dims.differ(given, room) for given, room in pairs):
        raise RuleError(f"cannot write values of shape {list(values)} into shape {list(place)}")


def _setitem_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    indices: Any = operands[2:]
    _check_count(attributes["key"], indices)

    def shape(x: Shape, values: Shape, *_: Shape, key: str, combine: str) -> Shape:
        _check_fit(values, index_expr.selected(x, key, indices))
        return x

    rule = tensor_rule(shape, lambda x, values, *_, key, combine: _written(x, values, combine))
    (result,) = rule(operands, attributes)
    return (result if isinstance(result, TensorType) else types.map_dims(operands[0], lambda d: d),)


def _setitem_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    x, _, *indices = operands
    each = 60 if given["combine"] != "set" else 20 if any(i.rank for i in indices) else 1
    return Work(_moved(x, given["key"], indices) * each, traffic(x, x))


define(
    "np.setitem",
    run=_setitem,
    overwrite=_setitem_into,
    rule=_setitem_rule,
    arity=(2, None),
    attributes={"key": STRING, "combine": _COMBINE},
    work=_setitem_work,
    gradient=gradients.setitem,
    examples=[
        example((4, 5), (5,), key="1:3"),
        example((3, 4), (2, 3), _ROWS, np.array([1, 2, 3]), key="?, ?", combine="add"),
    ],
)


def _along(x: Shape, indices: Shape, axis: int, broadcast: bool) -> Shape:
    """The shape that is picked. Without `broadcast` it is that of the indices, as in ONNX."""
    if len(x) != len(indices):
        raise RuleError(f"indices of shape {list(indices)} do not have the rank of {list(x)}")
    axis = type_rules.normalize_axis(axis, len(x))
    return type_rules.broadcast((*x[:axis], 1, *x[axis + 1 :]), indices) if broadcast else indices


def _key_along(x: Array, indices: Array, axis: int, broadcast: bool) -> tuple[Array, ...]:
    rank = x.ndim
    if indices.ndim != rank or indices.dtype.kind == "b":
        type_rules.indexed(x.dtype, indices.dtype)
        _along(x.shape, indices.shape, axis, broadcast)
    key = [
        np.arange(size).reshape((size,) + (1,) * (rank - 1 - at))
        for at, size in enumerate(x.shape if broadcast else indices.shape)
    ]
    key[axis] = index_expr.positions(indices)
    return tuple(key)


define(
    "np.take_along_axis",
    run=lambda x, indices, axis, broadcast: x[_key_along(x, indices, axis, broadcast)],
    rule=tensor_rule(_along, type_rules.indexed),
    arity=(2, 2),
    attributes={"axis": INT(-1), "broadcast": BOOL(True)},
    work=lambda operands, result, _: Work(result.size * 40, traffic(result, result)),
    gradient=gradients.TAKE_ALONG,
    examples=[example((2, 3), _ROWS[:1]), example((4, 5), _ROWS, axis=0, broadcast=False)],
)


def _put_along(x: Array, indices: Array, values: Array, combine: str, **along: Any) -> Array:
    return _write(np.array(x), _key_along(x, indices, **along), values, combine)


def _put_along_into(position: int, *types: TensorType, combine: str, **along: Any) -> Any:
    def run(x: Array, indices: Array, values: Array) -> Array:
        return _write(x, _key_along(x, _apart(x, indices), **along), _apart(x, values), combine)

    return None if position else run


def _put_shape(x: Shape, indices: Shape, values: Shape, combine: str, **along: Any) -> Shape:
    _check_fit(values, _along(x, indices, **along))
    return x


def _put_dtype(x: DType, indices: DType, values: DType, combine: str, **along: Any) -> DType:
    return _written(type_rules.indexed(x, indices), values, combine)


define(
    "np.put_along_axis",
    run=_put_along,
    overwrite=_put_along_into,
    rule=tensor_rule(_put_shape, _put_dtype),
    arity=(3, 3),
    attributes={"axis": INT(-1), "broadcast": BOOL(True), "combine": _COMBINE},
    work=lambda operands, result, _: Work(operands[1].size * 80, traffic(result, result)),
    gradient=gradients.put_along,
    examples=[
        example((2, 3), _ROWS, ()),
        example((4, 5), _ROWS, (2, 3), axis=0, broadcast=False, combine="max"),
    ],
)
