"""Scans along an axis, and reductions by any binary ufunc."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, index_expr, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes, Kind, one_of
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.gradient_rule import VJPRule
from mlrt_ops.core.kernel import KERNELS, Example, KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_result
from mlrt_ops.gradients import reduction as reduction_gradients
from mlrt_ops.gradients import scans as gradients
from mlrt_ops.kernels.reduction import reduced_shape

UFUNCS = (  # The binary ufuncs that can accumulate and reduce.
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power"),
    *("maximum", "minimum", "fmax", "fmin", "logaddexp", "logaddexp2", "hypot", "gcd", "lcm"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("equal", "not_equal", "left_shift", "right_shift", "arctan2", "copysign", "float_power"),
)
_SMALL = np.arange(6, dtype=np.int16).reshape(2, 3)


def _scan_shape(x: Shape, axis: Shape, **attributes: Any) -> Shape:
    type_rules.normalize_axes([type_rules.single_size("axis", axis)], len(x))
    return x


def _ufunc_work(x: TensorType, attributes: Attributes, overhead_flops: int) -> Work:
    """The work of applying the ufunc to each element of `x`, plus `overhead_flops` for each."""
    one_pass = KERNELS[f"np.{attributes.get('ufunc', 'add')}"].work([x], x, {})
    return Work(one_pass.flops + x.size * overhead_flops, one_pass.bytes)


def _scan_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    along_rows = attributes["axis"] in ((-1,), (result.rank - 1,))
    return _ufunc_work(operands[0], attributes, overhead_flops=25 if along_rows else 70)


def _define_scan(
    name: str,
    run: Callable[..., Any],
    gradient: VJPRule,
    examples: Sequence[Example],
    **attributes: Kind,
) -> None:
    define(
        name,
        kind=KernelKind.SCAN,
        run=run,
        type_rule=tensor_rule(
            _scan_shape,
            lambda x, axis, **others: type_rules.probe_dtype(lambda x: run(x, (0,), **others), x),
        ),
        attributes={"axis": SIZES((0,)), **attributes},
        work=_scan_work,
        axis_map=axis_maps.along_axis,
        gradient=gradient,
        examples=examples,
    )


def _accumulate(x: Array, axis: Shape, ufunc: str) -> Any:
    return getattr(np, ufunc).accumulate(x, type_rules.single_size("axis", axis))


for _name, _ufunc in (("np.cumsum", "add"), ("np.cumprod", "multiply")):
    _define_scan(
        _name,
        lambda x, axis, ufunc=_ufunc: _accumulate(x, axis, ufunc),
        gradients.scan(_ufunc),
        [example((2, 3), axis=-1), example(_SMALL, np.int64(1))],
    )
_define_scan(
    "np.accumulate",
    _accumulate,
    gradients.ACCUMULATE,
    [example((2, 3), ufunc="maximum")],
    ufunc=one_of(*UFUNCS),
)


def _reduce_at(x: Array, starts: Array, axis: int, ufunc: str) -> Any:
    return getattr(np, ufunc).reduceat(x, index_expr.as_index_array(starts), axis)


def _reduce_at_shape(x: Shape, starts: Shape, axis: int, ufunc: str) -> Shape:
    axis = type_rules.normalize_axis(axis, len(x))
    if len(starts) != 1:
        raise RuleError(f"the indices must have one dimension, got shape {list(starts)}")
    return (*x[:axis], *starts, *x[axis + 1 :])


define(
    "np.reduceat",
    kind=KernelKind.REDUCTION,
    run=_reduce_at,
    type_rule=tensor_rule(
        _reduce_at_shape,
        lambda x, starts, axis, ufunc: type_rules.probe_dtype(
            getattr(np, ufunc).reduce, type_rules.require_integer_indices(x, starts)
        ),
    ),
    arity=(2, 2),
    attributes={"axis": INT(0), "ufunc": one_of(*UFUNCS)},
    work=lambda operands, result, attributes: _ufunc_work(
        operands[0], attributes, overhead_flops=15
    ),
    axis_map=axis_maps.along_axis,
    gradient=reduction_gradients.REDUCE_AT,
    examples=[example((5, 3), np.array([0, 3, 1])), example(_SMALL, np.array([1]), axis=1)],
)


def _reduce(x: Array, axis: Shape | None, keepdims: bool, ufunc: str) -> Any:
    return getattr(np, ufunc).reduce(x, axis, keepdims=keepdims)


define(
    "np.reduce",
    kind=KernelKind.REDUCTION,
    run=_reduce,
    type_rule=tensor_rule(
        reduced_shape,
        lambda x, ufunc, **_: type_rules.probe_dtype(getattr(np, ufunc).reduce, x),
    ),
    attributes={"axis": SIZES(None), "keepdims": BOOL(False), "ufunc": one_of(*UFUNCS)},
    work=lambda operands, result, attributes: _ufunc_work(
        operands[0], attributes, overhead_flops=3
    ),
    axis_map=axis_maps.reduction,
    gradient=reduction_gradients.REDUCE,
    examples=[example((2, 3), ufunc="fmax"), example(_SMALL, axis=0, ufunc="bitwise_xor")],
)


def _recur_shape(factors: Shape, addends: Shape, axis: int) -> Shape:
    type_rules.normalize_axis(axis, len(addends))
    if len(factors) != len(addends) or any(map(dims.differ, factors, addends)):
        raise RuleError(f"needs operands of one shape, got {list(factors)} and {list(addends)}")
    return addends


def _recur(factors: Array, addends: Array, axis: int) -> Array:
    """Solve the linear recurrence by a parallel scan, whose reach doubles in each round."""
    _recur_shape(factors.shape, addends.shape, axis)
    dtype = type_rules.promote(factors.dtype, addends.dtype)
    result = dtypes.widen(addends.astype(dtype))
    a, total = factors.astype(result.dtype).swapaxes(0, axis), result.swapaxes(0, axis)
    distance = 1
    while distance < len(total):
        total[distance:] += a[distance:] * total[:-distance]
        a[distance:] = a[distance:] * a[:-distance]
        distance *= 2
    return result.astype(dtype, copy=False)


define(
    "mlrt.recur",  # y[t] = factors[t] * y[t - 1] + addends[t], where y[0] = addends[0].
    kind=KernelKind.SCAN,
    run=_recur,
    type_rule=tensor_rule(
        _recur_shape, lambda *both, axis: type_rules.promote(*type_rules.require_numeric(*both))
    ),
    arity=(2, 2),
    attributes={"axis": INT(0)},
    work=per_result(100),
    gradient=gradients.RECUR,
    examples=[example((5, 2), (5, 2)), example((2, 3), (2, 3), axis=-1)],
)
