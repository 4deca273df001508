"""Kernels that reduce along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes, Kind
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import (
    Gradient,
    Kernel,
    KernelKind,
    Specializer,
    define,
    example,
    tensor_rule,
)
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Sweep, Work, WorkRule, per_operand
from mlrt_ops.gradients import reduction as gradients
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.lowering import reduction as lowering
from mlrt_ops.lowering.emitter_protocol import ReduceOp

Axes = tuple[int, ...] | None
_AXES = {"axis": SIZES(None), "keepdims": BOOL(False)}
_REDUCTION_WORK = per_operand(3)
# Hot paths call `reduce(x, axis, dtype, out, keepdims)` by position, which is faster than keywords.
_add_reduce: Callable[..., Any] = np.add.reduce


def reduced_shape(x: Shape, axis: Shape | int | None, keepdims: bool, **others: Any) -> Shape:
    """The shape rule of a reduction along `axis`, or along every axis if that is None."""
    requested = (axis,) if isinstance(axis, int) else axis
    if requested is None:
        requested = tuple(range(len(x)))
    axes = type_rules.normalize_axes(requested, len(x))
    if axes is None:
        return (UNKNOWN,) * (len(x) if keepdims else len(x) - len(requested))
    return tuple(1 if i in axes else dim for i, dim in enumerate(x) if keepdims or i not in axes)


def _define_reduction(
    name: str,
    run: Callable[..., Any],
    row_expr: Callable[[Expr], Expr] | None = None,
    *,
    attributes: Mapping[str, Kind] = _AXES,
    work: WorkRule = _REDUCTION_WORK,
    prepare: Specializer | None = None,
    symbolic_operands: slice | None = None,
    sweep: Sweep | None = None,
    lowering: Callable[..., Any] | None = None,
    gradient: Gradient | None = None,
) -> Kernel:
    """Define `np.<name>`. `row_expr` builds the scalar expression that reduces the last axis."""

    def dtype(x: DType, **attributes: Any) -> DType:
        return type_rules.probe_dtype(lambda x: run(x, **attributes | {"axis": None}), x)

    def scalar_expr(x: Expr, axis: Axes, keepdims: bool, **others: Any) -> Expr:
        assert row_expr is not None
        return row_expr(x.require_last_axis(*(range(x.rank) if axis is None else axis)))

    return define(
        f"np.{name}",
        kind=KernelKind.REDUCTION,
        run=run,
        type_rule=tensor_rule(reduced_shape, dtype),
        attributes=attributes,
        work=work,
        sweep=sweep,
        scalar_expr=scalar_expr if row_expr else None,
        lowering=lowering,
        widens_float16=True,
        prepare=prepare,
        symbolic_operands=symbolic_operands,
        axis_map=axis_maps.reduction,
        gradient=gradient,
        examples=[
            example((2, 3)),
            example((2, 3, 4), axis=-1, keepdims=True),
            example(np.arange(6, dtype=np.int16).reshape(2, 3), axis=0),
        ],
    )


def _sum(x: Array, axis: Axes, keepdims: bool) -> Any:
    total = _add_reduce(dtypes.widen(x), axis, keepdims=keepdims)
    return total.astype(x.dtype, copy=False) if dtypes.is_float(x.dtype) else total


def _mean(x: Array, axis: Axes, keepdims: bool) -> Any:
    dtype = dtypes.F64 if x.dtype.kind in "iub" else x.dtype
    total = _add_reduce(dtypes.widen(x.astype(dtype, copy=False)), axis, keepdims=keepdims)
    count = x.size if axis is None else math.prod(x.shape[i] for i in axis)
    return np.divide(total, count).astype(dtype, copy=False)


def _prepare_sum(x: TensorType, axis: Axes, keepdims: bool) -> Callable[..., Any] | None:
    if x.dtype == dtypes.BOOL and not keepdims and (axis is None or len(axis) == x.rank):
        return lambda x: np.int64(np.count_nonzero(x))
    if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4:
        return None
    return lambda x: _add_reduce(x, axis, None, None, keepdims)


def _prepare_mean(x: TensorType, axis: Axes, keepdims: bool) -> Callable[..., Any] | None:
    count = dims.static_size(x.shape if axis is None else tuple(x.shape[i] for i in axis))
    if count is None or x.dtype not in (dtypes.F32, dtypes.F64):
        return None
    divisor = x.dtype.type(count)
    return lambda x: _add_reduce(x, axis, None, None, keepdims) / divisor


def _arg_extreme_work(
    operands: Sequence[TensorType], result: TensorType, attributes: Attributes
) -> Work:
    """The cost rule of argmax and argmin. NumPy transposes first, except for the last axis."""
    along_rows = attributes["axis"] in (None, -1, operands[0].rank - 1)
    return per_operand(1 if along_rows else 25)(operands, result, attributes)


def _method(name: str) -> Callable[..., Any]:
    """A `run` that calls the array's method `name`, which is quicker than NumPy's function."""
    return lambda x, axis, keepdims: getattr(x, name)(axis, keepdims=keepdims)


def _define_extreme(name: ReduceOp, ufunc: Any, sweep: Sweep | None = None) -> None:
    """Define `np.max` or `np.min`. With `allow_empty`, reducing no elements gives the identity."""

    def run(x: Array, axis: Axes, keepdims: bool, allow_empty: bool) -> Any:
        if allow_empty and not x.size:
            identity = dtypes.extremes(x.dtype)[name == "min"]
            return ufunc.reduce(x, axis, None, None, keepdims, identity)
        return ufunc.reduce(x, axis, None, None, keepdims)

    attributes = {**_AXES, "allow_empty": BOOL(False)}
    _define_reduction(
        name,
        run,
        lambda x: x.apply(f"row_{name}"),
        attributes=attributes,
        sweep=sweep,
        lowering=lowering.rule_for(name),
        gradient=gradients.EXTREME,
    )


_define_reduction(
    "sum",
    _sum,
    lambda x: x.apply("row_sum"),
    prepare=_prepare_sum,
    sweep=Sweep.REDUCTION,
    lowering=lowering.rule_for("sum"),
    gradient=gradients.SUM,
)
_define_reduction(
    "mean",
    _mean,
    Expr.row_mean,
    prepare=_prepare_mean,
    lowering=lowering.mean,
    gradient=gradients.MEAN,
)
_define_extreme("max", np.maximum, Sweep.REDUCTION)
_define_extreme("min", np.minimum)
_define_reduction(
    "prod", np.multiply.reduce, symbolic_operands=slice(None), gradient=gradients.PROD
)
_define_reduction("any", _method("any"), lowering=lowering.truth_rule_for("max"))
ALL = _define_reduction("all", _method("all"), lowering=lowering.truth_rule_for("min"))
for _name in ("argmax", "argmin"):
    _define_reduction(
        _name,
        _method(_name),
        attributes={"axis": INT(None), "keepdims": BOOL(False)},
        work=_arg_extreme_work,
        lowering=lowering.arg_rule_for("max" if _name == "argmax" else "min"),
    )


@functools.cache
def _identities(dtype: DType) -> tuple[Any, Any]:
    """The identities of max and of min: the lowest and the highest value of `dtype`."""
    if dtypes.is_float(type_rules.require_real(dtype)):
        return -np.inf, np.inf
    return (False, True) if dtype == dtypes.BOOL else dtypes.limits(dtype)


def _define_onnx_extreme(name: ReduceOp, combine: np.ufunc, start: int) -> None:
    """Define `nn.reduce_max` or `nn.reduce_min`, which reduce no elements to the identity.

    `start` is the position of that identity in `_identities`.
    """

    def run(x: Array, axis: tuple[int, ...] | None, keepdims: bool) -> Any:
        initial = _identities(x.dtype)[start]
        extreme = combine.reduce(dtypes.widen(x), axis, keepdims=keepdims, initial=initial)
        return extreme.astype(x.dtype, copy=False)

    def scalar_expr(x: Expr, axis: tuple[int, ...] | None, keepdims: bool) -> Expr:
        if not keepdims:
            raise Unsupported("a reduction that drops its axis cannot be fused")
        return x.require_last_axis(*(range(x.rank) if axis is None else axis)).apply(f"row_{name}")

    define(
        f"nn.reduce_{name}",
        kind=KernelKind.REDUCTION,
        run=run,
        type_rule=tensor_rule(reduced_shape, type_rules.require_real),
        attributes={"axis": SIZES(None), "keepdims": BOOL(False)},
        work=_REDUCTION_WORK,
        scalar_expr=scalar_expr,
        lowering=lowering.rule_for(name),
        axis_map=axis_maps.reduction,
        gradient=gradients.EXTREME,
        examples=[example((2, 3), axis=-1, keepdims=True), example(np.zeros((2, 0), np.int8))],
    )


_define_onnx_extreme("max", np.maximum, 0)
_define_onnx_extreme("min", np.minimum, 1)


def _sum_to_shape(x: Shape, shape: Shape) -> Shape:
    pairs = zip(reversed(shape), reversed(x), strict=False)
    mismatch = any(dims.differ(size, 1) and dims.differ(size, x_size) for size, x_size in pairs)
    if len(shape) > len(x) or mismatch:
        raise RuleError(f"shape {list(shape)} does not broadcast to {list(x)}")
    return shape


def _sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + _sum_to_shape(x.shape, shape)
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1)
    return np.add.reduce(dtypes.widen(x), axes).astype(x.dtype, copy=False).reshape(shape)


define(
    "mlrt.sum_to",  # Adds up along the axes over which `shape` broadcasts to the operand's.
    kind=KernelKind.REDUCTION,
    run=_sum_to,
    type_rule=tensor_rule(_sum_to_shape, lambda x, shape: type_rules.require_numeric(x)[0]),
    attributes={"shape": SIZES},
    work=per_operand(1),
    aliases=True,
    identity_operand=lambda x, *shape: 0,
    size_attribute="shape",
    lowering=lowering.sum_to,
    gradient=from_partials(lambda cotangent, y, x, shape: cotangent.broadcast_like(x)),
    examples=[example((2, 3, 4), shape=[3, 1]), example((2, 3), np.array([2, 3]))],
)
